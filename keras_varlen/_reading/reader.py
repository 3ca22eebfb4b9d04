"""Traces a call at several sizes, and says what all of them show."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import keras
from keras import tree

from keras_varlen._backend.programs.values import Value
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import pure
from keras_varlen._keras import takes_training
from keras_varlen._reading import fixed, tracing, trial
from keras_varlen._reading.flow import AHEAD, SIZES, Flow
from keras_varlen._reading.tracing import Call, Spec, Trace, Untraceable

# The first pair of widths that the call takes is read first. Both are small, as a loop over the
# steps or a table in NumPy would show there before it costs much.
_PAIRS = (7, 12), (48, 64), (960, 1024), (16_000, 20_480)
# A threshold lies between the narrowest and the widest, such as `x[:, -48_000:]` on a waveform.
_NARROWEST, _WIDEST = 2, (2**20 + 7, 10_007, 1009, 127, 31)

Place = int | Literal["front", "own", "elsewhere"] | None
"""Where an output's steps are. A number is that axis of time of the inputs. Steps of its own are
at the `"front"` of each row if a mask says so, and otherwise `"own"`. With `"elsewhere"`, its
rows are not on axis 0, or its steps not on axis 1 alone. With None, it has a value for each row."""


class Output(NamedTuple):
    place: Place
    dtype: str
    mask_rank: int  # Of the mask that it carries, or 0
    levels: int  # Its number of axes of time
    has_logits: bool = False
    has_data: bool = True  # False if positions alone decide it


@dataclass(frozen=True)
class Reading:
    """What a call does. Unless there is a `problem`, right padding cannot change its results."""

    specs: Sequence[Spec]  # With the axes of time that the call lets differ
    problem: str | None = None  # Completes a sentence that starts with the last of `path`
    path: tuple[Any, ...] = ()  # The operation with the problem, after those that it is inside
    lag: float = 0  # How many earlier steps a step reads. Infinite if it may know its place.
    looks_back: bool = False  # Whether it reads the data of those steps, and not only its place
    mixes: bool = False  # Whether it mixes steps under the mask, or sums the zeros of the padding
    trusts: bool = False  # Whether that is exact only if a layer uses its mask rightly
    takes_mask: bool = False
    is_fixed: bool = False  # Whether it takes only the widths of `specs`
    outputs: list[Output] = field(default_factory=list)  # Empty if it cannot be traced
    structure: Nest = None
    effects: list[pure.Effects] = field(default_factory=list)  # Of inference, then of training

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


def read(
    call: Call,
    *,
    training: Sequence[bool] = (False, True),
    rows: bool = True,
    steps: bool = True,
    losses: bool = True,
) -> Reading:
    """Reads a call.

    Args:
        call: What to read. Its layers must be built.
        training: The values of `training` at which to read it.
        rows: Whether to read along the rows. Otherwise their number stays the same.
        steps: Whether to read along time. Otherwise the widths stay the same.
        losses: Whether what it gives to `add_loss` counts as a result.
    """
    if call.owners and not any(map(takes_training, call.operations)):
        training = training[:1]
    return pure.outside_traces(lambda: _Reader(call, rows, steps, losses).reading(training))


def read_wrapped(call: Call, parts: bool = False) -> Reading:
    """Reads a call for a wrapper, which may hand it the masks or hold them back.

    With `parts`, it also finds out which sequences may have widths of their own.
    """

    def tried(specs: Sequence[Spec]) -> Reading:
        found = read(replace(call, specs=specs))
        if parts and not (found.is_causal and len(found.outputs) == 1):
            finer = (read(replace(call, specs=each)) for each in ways_to_part(specs))
            found = next((each for each in finer if each.outputs and not each.is_fixed), found)
        if found.trusts and not found.problem and not found.is_fixed:
            refuted = pure.outside_traces(lambda: trial.refutes(replace(call, specs=found.specs)))
            found = replace(found, problem=refuted, path=tuple(call.owners[:1]))
        return found

    found = tried(call.specs)
    if found.runs_in_front or (found.outputs and not found.takes_mask):
        return found
    bare = tried([spec._replace(mask_rank=0) for spec in call.specs])
    return replace(bare, takes_mask=False) if bare.runs_in_front or not found.outputs else found


def adds_up(function: Callable[[Tensor], Tensor], spec: Spec) -> bool:
    """Whether a function of a batch is the sum of its values on each step of each row."""
    call = Call(lambda x, _: function(x[0]), [spec._replace(mask_rank=0, is_zeroed=False)])

    def check() -> bool:
        a, b = (tracing.trace(call, *size, False) for size in ((131, [1009, 67]), (2, [3, 4])))
        if not (isinstance(a, Trace) and isinstance(b, Trace)):
            return False
        return Flow(131).is_total(a.outputs[0], b.outputs[0], len(spec.axes))

    return pure.outside_traces(check)


def ways_to_part(specs: Sequence[Spec]) -> list[list[Spec]]:
    """The ways to give the sequences more than one axis of time, the finest first."""
    timed = [index for index, spec in enumerate(specs) if spec.time_axes]
    ways = {tuple(range(len(timed)))} if len(timed) > 1 else set()
    for way in itertools.product(range(2), repeat=len(timed)) if 2 < len(timed) < 6 else ():
        ways |= {way} if way[0] == 0 and any(way) else set()

    def parted(way: tuple[int, ...]) -> Iterator[Spec]:
        own = dict(zip(timed, way, strict=True))
        for index, spec in enumerate(specs):  # Even numbers leave the odd ones to inner axes.
            axes = (None if level is None else 2 * own[index] + level for level in spec.axes)
            yield spec._replace(axes=tuple(axes))

    return [list(parted(way)) for way in sorted(ways, key=lambda way: (-len(set(way)), way))]


class _Reader:
    def __init__(self, call: Call, rows: bool, steps: bool, losses: bool) -> None:
        self._call, self._rows, self._steps, self._losses = call, rows, steps, losses
        self._found = Reading(call.specs)

    def reading(self, flags: Sequence[bool]) -> Reading:
        for training in flags:
            self._read(training)
            if self._found.problem:
                break
        return self._found

    def _trace(self, rows: int, width: int, training: bool) -> Trace | Untraceable:
        widths = self._call.widths(width)
        return tracing.trace(self._call, rows if self._rows else 3, widths, training)

    def _read(self, training: bool) -> None:
        failures: list[Any] = []
        traced = None
        for low, high in _PAIRS:
            first = self._trace(5, high, training)
            low = low if self._steps else high
            second = first if isinstance(first, Untraceable) else self._trace(3, low, training)
            if not (isinstance(first, Trace) and isinstance(second, Trace)):
                failures.append(second)
                continue
            traced = first, second, high
            if not second.is_thin:  # After strides, it may take wider rows for time to show.
                break
        if traced is None:
            self._read_fixed(training, failures[0])
            return
        wide, narrow, high = traced
        self._note_outputs(wide, narrow)
        flow = self._compare(wide, narrow)
        # Sizes of 1 change a program harmlessly, and strides soon make them from the narrowest.
        if not self._found.problem and not flow.mixes:
            least = self._trace(2, _NARROWEST if self._steps else high, training)
            if isinstance(least, Trace):
                self._compare(wide, least)
        for width in self._widest(high, flow) if not self._found.problem else ():
            if isinstance(most := self._trace(131, width, training), Trace):
                self._compare(most, wide)
                break

    def _read_fixed(self, training: bool, failure: Untraceable) -> None:
        """Reads a call that takes only the widths of its specs, if they have widths."""
        pair = fixed.traces(self._call, (5, 3) if self._rows else (3, 3), training)
        if pair is None:
            lines = re.sub(r"\x1b\[\d+m|Exception encountered.*", "", str(failure.error)).split(
                "\n"
            )
            cause = next(filter(None, map(str.strip, lines)), "")
            problem = f"cannot be traced at other sizes ({type(failure.error).__name__}: {cause})"
            self._found = replace(self._found, problem=problem, path=failure.path)
            return
        self._found = replace(self._found, is_fixed=True, lag=math.inf)
        self._note_outputs(*pair)
        self._compare(*pair)

    def _widest(self, above: int, flow: Flow) -> list[int]:
        """The widths to try in turn. A table of positions ends at one of its own sizes.

        A slice of all of it would be no slice, so that width is one less.
        """
        if not self._steps:
            return [above]
        shapes = [x.shape for x in (*self._call.variables, *self._call.specs)]
        sizes = {
            *_WIDEST,
            *(size - 1 for shape in shapes for size in shape if size),
            flow.most_steps,
        }
        most = min(flow.most_steps, _WIDEST[0])
        return sorted({int(size) for size in sizes if above < size <= most}, reverse=True)

    def _note_outputs(self, wide: Trace, narrow: Trace) -> None:
        found, flow = self._found, Flow(wide.rows)
        pairs = zip(wide.outputs, narrow.outputs, tracing.specs_of(wide), strict=False)
        outputs = [
            Output(
                _place(y, other, spec.mask_rank, wide, narrow, flow),
                spec.dtype,
                spec.mask_rank,
                sum(a != b for a, b in zip(y.shape[1:], other.shape[1:], strict=False)),
                spec.has_logits,
                flow.fact(y, other).has_data,
            )
            for y, other, spec in pairs
        ]
        self._found = replace(
            found,
            outputs=found.outputs or outputs,
            structure=tree.map_structure(lambda _: 0, wide.structure),
            effects=[*found.effects, wide.effects],
        )

    def _compare(self, wide: Trace, narrow: Trace) -> Flow:
        flow, found = Flow(wide.rows), self._found
        ours, theirs = ([*t.outputs, *(t.losses if self._losses else [])] for t in (wide, narrow))
        problem, lag = None if len(ours) == len(theirs) else SIZES, found.lag
        for pair in zip(ours, theirs, strict=False):
            fact = flow.fact(*pair)
            problem = problem or fact.problem or _at_the_end(fact.marks, wide)
            lag = max(lag, flow.lag, *(mark.lag for mark in fact.marks))
        self._found = replace(
            found,
            problem=problem,
            lag=lag,
            looks_back=found.looks_back or flow.looks_back,
            mixes=found.mixes or flow.mixes,
            trusts=found.trusts or flow.trusts,
            takes_mask=found.takes_mask or flow.reads_mask or wide.hands_masks,
            path=(problem and _culprit(wide, narrow, flow)) or tuple(self._call.owners[:1]),
        )
        return flow


def _at_the_end(marks: Any, trace: Trace) -> str | None:
    """What may hold of a value on the way, but not of a result."""
    if any(mark.axis == 0 and mark.size == trace.rows and mark.lag for mark in marks):
        return "tells the rows apart by their place"
    return AHEAD if any(mark.ahead > 0 for mark in marks) else None


def _place(y: Value, other: Value, mask_rank: int, wide: Trace, narrow: Trace, flow: Flow) -> Place:
    sizes = list(zip(y.shape, other.shape, strict=False))
    widths = list(zip(wide.widths, narrow.widths, strict=True))
    varying = [axis for axis, (a, b) in enumerate(sizes) if axis and a != b]
    has_inner = mask_rank > 2 or sizes[2:3] in ([each] for each in widths[1::2])
    if sizes[:1] != [(wide.rows, narrow.rows)] or varying not in ([], [1], [1, 2][: 1 + has_inner]):
        return "elsewhere"
    if not varying:
        return None
    if sizes[1] in widths[1::2]:
        return "elsewhere"  # It has the inner steps alone.
    if sizes[1] in widths and not any(mark.is_moved for mark in flow.fact(y, other).marks):
        return widths.index(sizes[1])
    return "front" if mask_rank else "own"


def _culprit(wide: Trace, narrow: Trace, flow: Flow) -> tuple[Any, ...]:
    """The first call to end with a problem. If it only reads ahead, a later one may undo that."""
    calls = list(zip(wide.calls, narrow.calls, strict=False))
    for shows in (lambda fact: fact.problem, lambda fact: _at_the_end(fact.marks, wide)):
        for (path, values), (_, others) in calls:
            if any(shows(flow.fact(*pair)) for pair in zip(values, others, strict=False)):
                return path
    return ()
