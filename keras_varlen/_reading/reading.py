"""What the reader says of a call."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import pure
from keras_varlen._reading.marks import Mark
from keras_varlen._reading.tracing import Spec

Padding = Literal["as given", "anything", "zeros", "a valid step"]
"""What the padding of the inputs holds."""

Place = int | Literal["front", "own", "elsewhere"] | None
"""Where an output's steps are. A number is that axis of time of the inputs. Steps of its own are
at the `"front"` of each row if a mask says so, and otherwise `"own"`. With `"elsewhere"`, its
rows are not on axis 0, or its steps not on axis 1 alone. With None, it has a value for each row."""


class OutputReading(NamedTuple):
    place: Place
    dtype: str
    mask_rank: int  # Of the mask that it carries, or 0
    levels: int  # Its number of axes of time
    has_logits: bool = False
    has_data: bool = True  # False if positions alone decide it


class LayoutPart(NamedTuple):
    """A `Mark` at any size. Its `inner` is `factor` times the sizes of the parts after it."""

    axis: int
    time: int | None  # The number of its axis of time, or None for the rows
    factor: int


Layout = tuple[LayoutPart, ...]
"""Where the rows and steps are in a tensor that a layer adds up, for a statistic or a penalty.
The parts go by their axes, and on one axis from the outermost in."""


@dataclass
class Reading:
    """What a call does. Unless there is a `problem`, right padding cannot change its results."""

    specs: Sequence[Spec]  # With the axes of time that the call lets differ
    problem: str | None = None  # Completes a sentence that starts with the last of `path`
    path: tuple[Any, ...] = ()  # The operation with the problem, after those that it is inside
    lag: float = 0  # How many earlier steps a step reads. Infinite if it may know its place.
    looks_back: bool = False  # Whether it reads the data of those steps, and not only its place
    mixes: bool = False  # Whether it mixes steps beyond reading earlier ones, without the padding
    is_declared: bool = False  # Whether that rests on what Keras or `time_behaviour` says
    takes_mask: bool = False
    is_fixed: bool = False  # Whether it takes only the widths of `specs`
    outputs: list[OutputReading] = field(default_factory=list)  # Empty if it cannot be traced
    structure: Nest = None
    effects: list[pure.Effects] = field(default_factory=list)  # Of inference, then of training
    padding: Padding = "as given"  # What the padding must hold, for values and for gradients
    lends_rows: bool = False  # Whether an empty row must be replaced by one with steps
    # By the `id` of each layer that has statistics or a penalty. With None, its own mask serves.
    layouts: dict[int, Layout | None] = field(default_factory=dict)

    @property
    def filler(self) -> str | None:
        """What a wrapper puts into the padding, as `grouping/whole.py` names it."""
        if self.padding == "a valid step":
            return "copy" if self.is_stepwise else "step"
        return None if self.is_stepwise else "zero"

    @property
    def has_effects(self) -> bool:
        return any(each.updated or each.losses for each in self.effects)

    @property
    def is_stepwise(self) -> bool:
        """Whether each output step reads that step of its row alone, wherever it stands."""
        return self.is_causal and not self.lag

    @property
    def is_causal(self) -> bool:
        in_place = all(isinstance(each.place, int) for each in self.outputs)
        return not self.problem and not self.mixes and in_place

    @property
    def runs_in_front(self) -> bool:
        """Whether it is exact on rows whose valid steps come first, with zeros after them."""
        is_placed = all(each.place not in ("own", "elsewhere") for each in self.outputs)
        is_deep = any(len(spec.axes) > 1 for spec in self.specs)  # Only axis 1 can be moved.
        return not self.problem and is_placed and not (is_deep and self.lag)

    def numbered(self) -> tuple[list[int | None], list[Place]]:
        """The time axis of each input and the place of each output, with axes numbered from 0."""
        axes = [spec.axes[0] if spec.axes else None for spec in self.specs]
        used = list(dict.fromkeys(axis for axis in axes if axis is not None))
        places = [each.place for each in self.outputs]
        return (
            [None if axis is None else used.index(axis) for axis in axes],
            [used.index(place) if isinstance(place, int) else place for place in places],
        )

    @property
    def finding(self) -> str:
        """The problem, with the operation that has it."""
        problem = self.problem or "moves steps, and gives no mask that says where"
        if not self.path:
            return f"it {problem}"
        *outer, last = self.path
        kind = "layer" if isinstance(last, keras.Layer) else "operation"
        inside = [each for each in outer if not isinstance(each, keras.Function | keras.Sequential)]
        within = f" inside {inside[-1].name!r}" if inside else ""
        return f"{kind} {last.name!r} ({type(last).__name__}){within} {problem}"


def layout_of(marks: Sequence[Mark], widths: Sequence[int]) -> Layout | None:
    """None if it has steps that the masks of the call do not describe."""
    found = []
    for mark in sorted(marks, key=lambda mark: (mark.axis, -mark.inner)):
        if not mark.is_row and (mark.size not in widths or mark.is_moved or mark.ahead > 0):
            return None
        within = [m.size for m in marks if m.axis == mark.axis and m.inner < mark.inner]
        time = None if mark.is_row else widths.index(mark.size)
        found.append(LayoutPart(mark.axis, time, mark.inner // math.prod(within)))
    return tuple(found) if [part.time for part in found].count(None) == 1 or not found else None


def is_leading(layout: Layout) -> bool:
    """Whether it is that of a mask: the rows, and then one axis for each level of steps."""
    is_plain = all((part.axis, part.factor) == (axis, 1) for axis, part in enumerate(layout))
    levels = [part.time if part.time is None else part.time % 2 for part in layout]
    return is_plain and levels == [None, 0, 1][: len(levels)]


def valid_entries(layout: Layout, x: Tensor, masks: Mapping[int, Tensor]) -> Tensor:
    """Which entries of `x` belong to valid steps. `masks` are `(rows, steps)`, by axis of time."""
    rows, rank = ops.shape(next(iter(masks.values())))[0], len(x.shape)

    def size(part: LayoutPart) -> Any:
        return rows if part.time is None else ops.shape(masks[part.time])[1]

    def index(place: int, part: LayoutPart) -> Tensor:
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
