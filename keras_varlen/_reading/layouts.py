"""Where the rows and steps are in a tensor that a layer adds up, for a statistic or a penalty."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_varlen._backend.types import Tensor
from keras_varlen._reading.marks import Mark


class Part(NamedTuple):
    """A `Mark` at any size. Its `inner` is `factor` times the sizes of the parts after it."""

    axis: int
    time: int | None  # The number of its axis of time, or None for the rows
    factor: int


Layout = tuple[Part, ...]
"""The parts by their axes, and on one axis from the outermost in."""


def layout_of(marks: Sequence[Mark], widths: Sequence[int]) -> Layout | None:
    """None if it has steps that the masks of the call do not describe."""
    found = []
    for mark in sorted(marks, key=lambda mark: (mark.axis, -mark.inner)):
        if not mark.is_row and (mark.size not in widths or mark.is_moved or mark.ahead > 0):
            return None
        within = [m.size for m in marks if m.axis == mark.axis and m.inner < mark.inner]
        time = None if mark.is_row else widths.index(mark.size)
        found.append(Part(mark.axis, time, mark.inner // math.prod(within)))
    return tuple(found) if [part.time for part in found].count(None) == 1 or not found else None


def is_leading(layout: Layout) -> bool:
    """Whether it is that of a mask: the rows, and then one axis for each level of steps."""
    is_plain = all((part.axis, part.factor) == (axis, 1) for axis, part in enumerate(layout))
    levels = [part.time if part.time is None else part.time % 2 for part in layout]
    return is_plain and levels == [None, 0, 1][: len(levels)]


def valid_entries(layout: Layout, x: Tensor, masks: Mapping[int, Tensor]) -> Tensor:
    """Which entries of `x` belong to valid steps. `masks` are `(rows, steps)`, by axis of time."""
    rows, rank = ops.shape(next(iter(masks.values())))[0], len(x.shape)

    def size(part: Part) -> Any:
        return rows if part.time is None else ops.shape(masks[part.time])[1]

    def index(place: int, part: Part) -> Tensor:
        within = (size(each) for each in layout[place + 1 :] if each.axis == part.axis)
        entries = ops.arange(ops.shape(x)[part.axis], dtype="int32")
        found = entries // math.prod(within, start=part.factor) % size(part)
        return ops.reshape(found, [-1 if axis == part.axis else 1 for axis in range(rank)])

    pairs = [(part, index(place, part)) for place, part in enumerate(layout)]
    row = next(found for part, found in pairs if part.time is None)
    valid = ops.take(ops.any(ops.concatenate(list(masks.values()), axis=1), axis=1), row)
    for part, step in pairs:
        if part.time is not None:
            valid = valid & ops.take(ops.reshape(masks[part.time], (-1,)), row * size(part) + step)
    return valid
