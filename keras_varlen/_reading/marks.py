"""Follows the axes of rows and steps through one operation.

An axis whose size differs between two traces holds rows or steps, and a value has a `Mark` for
each of those that it holds. An operation may carry a mark to another axis, shift it by a fixed
amount, or drop it.

    x                      (3, 7, 4)  (5, 12, 4)    rows on axis 0, steps on axis 1
    reshape(x, (-1, 4))    (21, 4)    (60, 4)       both on axis 0, rows outermost
    pad(x, 2 at the front) (3, 9, 4)  (5, 14, 4)    entry i reads step i - 2
    max(x, axis=1)         (3, 4)     (5, 4)        the steps are dropped
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_varlen._backend.programs.values import Shift, Value

SIZES = "uses the width or the number of rows"
AHEAD = "reads later steps"

Key = tuple[Any, int, int]
"""Where a mark is in an operation: the result's axis or else a label, its size and its `inner`."""


class Mixes(Exception):
    """Its message completes a sentence about the operation."""

    @classmethod
    def within(cls, value: Value) -> "Mixes":
        how = "without a mask" if value.kind == "given" else f"in `{value.name}`"
        return cls(f"mixes steps or rows, {how}")


class Mark(NamedTuple):
    """Entry `i` along `axis` belongs to the row or step `i // inner % size`."""

    axis: int
    size: int
    inner: int = 1
    is_row: bool = False
    lag: float = 0  # It may read so many steps before its own, or tell that there are none.
    ahead: float = 0  # It may read so many steps after its own.
    short: float = 0  # By how much `size` falls short of the width. Infinite if that is unknown.
    is_blank: bool = False  # Whether all entries along the axis are alike, as after a broadcast
    is_moved: bool = False  # Whether a layer has moved the valid steps to the front

    @property
    def key(self) -> Key:
        return self.axis, self.size, self.inner


class Move(NamedTuple):
    """What an operation does with one mark of one operand."""

    operand: int
    mark: Mark
    result: Mark | None  # None if it is dropped
    key: Key | None  # None if an entry reads other steps than its own
    overruns: bool = False  # Whether an entry lies or reads beyond the last step
    takes_first: bool = False  # Whether a slice takes only the first step, which every row has


def varying(wide: Value, narrow: Value) -> list[int]:
    return np.flatnonzero(np.not_equal(wide.shape, narrow.shape)).tolist()


def steps(marks: Sequence[Mark]) -> list[Mark]:
    """Those along which padded entries may differ from valid ones."""
    return [mark for mark in marks if not (mark.is_row or mark.is_blank)]


def moves(wide: Value, narrow: Value, operand: int, marks: Sequence[Mark]) -> Iterator[Move]:
    """What an operation does with the marks of one operand."""
    x, other = wide.operands[operand], narrow.operands[operand]
    for mark in marks:
        route, other_route = wide.routes[operand][mark.axis], narrow.routes[operand][mark.axis]
        size = x.shape[mark.axis]
        starts = route == other_route == Shift(mark.axis, 0, 0) and not mark.is_row
        takes_first = starts and wide.shape[mark.axis] == 1 and size == mark.size
        if wide.kind == "reshape":
            moved = _reshaped(mark, wide, varying(wide, narrow))
            yield Move(operand, mark, moved, moved.key)
        elif isinstance(route, int) and size == wide.shape[route]:
            yield Move(operand, mark, moved := mark._replace(axis=route), moved.key)
        elif isinstance(route, Shift) and not takes_first:
            growth = wide.shape[route.axis] - narrow.shape[route.axis]
            is_even = route == other_route and growth == size - other.shape[mark.axis]
            if not is_even or route.stride != 1 or mark.size != size:
                raise Mixes.within(wide)
            yield _shifted(operand, mark, route, wide.shape[route.axis])
        else:
            label = wide.labels[operand][mark.axis] if wide.labels else mark.axis
            key = ("dropped", label), mark.size, mark.inner
            yield Move(operand, mark, None, key, takes_first=takes_first)


def cut_axes(wide: Value, narrow: Value, marks: Sequence[Sequence[Mark]]) -> Iterator[int]:
    """The axes along which a slice or a window makes steps of what had none, such as a table."""
    for own, routes, others in zip(marks, wide.routes, narrow.routes, strict=False):
        for axis, (route, other) in enumerate(zip(routes, others, strict=True)):
            is_bare = wide.kind != "join" and not any(mark.axis == axis for mark in own)
            if is_bare and isinstance(route, Shift):
                if route != other:
                    raise Mixes(SIZES)
                if wide.shape[route.axis] != narrow.shape[route.axis]:
                    yield route.axis


def merged(marks: Sequence[Mark]) -> list[Mark]:
    """One mark for each place where the operands have theirs."""
    filled = {mark.axis for mark in marks if not mark.is_blank}
    groups: dict[Key, list[Mark]] = {}
    for mark in marks:
        if not (mark.is_blank and mark.axis in filled):
            groups.setdefault(mark.key, []).append(mark)
    return [
        group[0]._replace(
            lag=max(mark.lag for mark in group),
            ahead=max(mark.ahead for mark in group),
            short=min(mark.short for mark in group),
            is_moved=any(mark.is_moved for mark in group),
        )
        for group in groups.values()
    ]


def _reshaped(mark: Mark, value: Value, axes: list[int]) -> Mark:
    """The steps keep their stride in memory, and must all lie along one axis."""
    stride = mark.inner * math.prod(value.operands[0].shape[mark.axis + 1 :])
    for axis in axes:
        below, span = math.prod(value.shape[axis + 1 :]), math.prod(value.shape[axis:])
        if span and stride % below == 0 and span % (stride * mark.size) == 0:
            return mark._replace(axis=axis, inner=stride // below)
    raise Mixes.within(value)


def _shifted(operand: int, mark: Mark, shift: Shift, size: int) -> Move:
    overruns = size + shift.last > mark.size
    # An entry that is added after the last step tells where the row ends.
    ahead = max(mark.ahead, mark.short) if overruns else mark.ahead
    result = mark._replace(
        size=size,
        lag=mark.lag + max(-shift.first, 0),
        ahead=ahead + shift.last,
        short=mark.short + mark.size - size,
        is_blank=False,
    )
    return Move(operand, mark, result, None, overruns)
