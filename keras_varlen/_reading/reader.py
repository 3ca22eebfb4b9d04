"""Traces a call at several sizes, and says what all of them show."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import tree

from keras_varlen._backend.programs.values import Value
from keras_varlen._backend.types import Tensor
from keras_varlen._core import pure
from keras_varlen._keras import takes_training
from keras_varlen._reading import fixed, tracing
from keras_varlen._reading.flow import Flow, Padding
from keras_varlen._reading.layouts import Layout, layout_of
from keras_varlen._reading.marks import AHEAD, SIZES, varying
from keras_varlen._reading.reading import Output, Place, Reading
from keras_varlen._reading.stand_ins import origin
from keras_varlen._reading.tracing import Call, Spec, Trace, Untraceable

# The first pair of widths that the call takes is read first. Both are small, as a loop over the
# steps or a table in NumPy would show there before it costs much.
_PAIRS = (7, 12), (48, 64), (960, 1024), (16_000, 20_480)
# A threshold lies between the narrowest and the widest, such as `x[:, -48_000:]` on a waveform.
_NARROWEST, _WIDEST = 2, (2**20 + 7, 10_007, 1009, 127, 31)
_PADDINGS: tuple[Padding, ...] = "anything", "zeros", "a valid step"  # The cheapest first
_SINGULAR = "may have no value or no derivative in the padding"


def read(
    call: Call,
    *,
    training: Sequence[bool] = (False, True),
    rows: bool = True,
    steps: bool = True,
    losses: bool = True,
    paddings: Sequence[Padding] = ("as given",),
) -> Reading:
    """Reads a call.

    Args:
        call: What to read. Its layers must be built.
        training: The values of `training` at which to read it. With True, gradients count too.
        rows: Whether to read along the rows. Otherwise their number stays the same.
        steps: Whether to read along time. Otherwise the widths stay the same.
        losses: Whether what it gives to `add_loss` or puts into a variable counts as a result.
        paddings: What the padding may be made to hold. The first that is exact is chosen.
    """
    reader = _Reader(call, rows, steps, losses, True in training)
    if call.owners and not any(map(takes_training, call.operations)):
        training = training[:1]

    def best() -> Reading:
        found = {}
        for padding in paddings:
            found[padding] = reading = reader.reading(training, padding)
            if reading.problem in (None, SIZES) or not reading.outputs:
                return reading
        return found.get("zeros", reading)

    return pure.outside_traces(best)


def read_wrapped(call: Call, parts: bool = False) -> Reading:
    """Reads a call for a wrapper, which may hand it the masks or hold them back.

    With `parts`, it also finds out which sequences may have widths of their own.
    """

    def tried(specs: Sequence[Spec]) -> Reading:
        # A wrapper could not tell a mask of floats from the data that it fills.
        paddings = _PADDINGS[: 2 if any(s.is_mask and "float" in s.dtype for s in specs) else 3]
        found = read(replace(call, specs=specs), paddings=paddings)
        if parts and not (found.is_causal and len(found.outputs) == 1):
            finer = (read(replace(call, specs=s), paddings=paddings) for s in ways_to_part(specs))
            found = next((each for each in finer if each.outputs and not each.is_fixed), found)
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
        return Flow(a, b).is_total(a.outputs[0], b.outputs[0], len(spec.axes))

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
    def __init__(self, call: Call, rows: bool, steps: bool, losses: bool, gradients: bool) -> None:
        self._call, self._rows, self._steps = call, rows, steps
        self._losses, self._gradients = losses, gradients
        self._trace = functools.cache(self._traced)

    def reading(self, flags: Sequence[bool], padding: Padding) -> Reading:
        self._found = Reading(self._call.specs, padding=padding)
        for training in flags:
            self._read(training)
            if self._found.problem:
                break
        return self._found

    def _traced(self, rows: int, width: int, training: bool) -> Trace | Untraceable:
        widths = self._call.widths(width) if width > 1 else [1] * len(self._call.widths(1))
        return tracing.trace(
            self._call, rows if self._rows else 3, widths, training, self._gradients
        )

    def _read(self, training: bool) -> None:
        failures: list[Any] = []
        traced = None
        for low, high in _PAIRS:
            if not (traced or self._call.may_need(high)):
                break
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
        flow = self._compare(wide, narrow, training)
        self._note_training(wide, narrow, flow)
        # Strides soon make sizes of 1 from the narrowest, and those change a program harmlessly.
        if not self._found.problem and not flow.is_opaque:
            least = self._trace(2, _NARROWEST if self._steps else high, training)
            if isinstance(least, Trace):
                self._compare(wide, least, training)
            one = self._trace(2, 1, training) if self._steps and not self._found.problem else None
            if isinstance(one, Trace) and _arithmetic(one) != _arithmetic(wide):
                self._found = replace(self._found, problem=SIZES)
        for width in self._widest(high, flow) if not self._found.problem else ():
            if isinstance(most := self._trace(131, width, training), Trace):
                self._compare(most, wide, training)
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
        self._note_training(*pair, self._compare(*pair, training))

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
        found, flow = self._found, Flow(wide, narrow, self._found.padding)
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

    def _compare(self, wide: Trace, narrow: Trace, training: bool) -> Flow:
        found = self._found
        # Rows meet in a loss or a statistic, and in outputs that training normalises by one.
        pooled = Flow(wide, narrow, found.padding, pools_rows=True)
        is_normalised = training and wide.writes and found.padding != "as given"
        flow = pooled if is_normalised else Flow(wide, narrow, found.padding)
        problem, lag = None, found.lag
        names = "outputs", *("losses", "writes") * self._losses
        results = {name: (getattr(wide, name), getattr(narrow, name)) for name in names}
        # An attribute with steps is a table, or scores to look at later. Any other may be state.
        kept = [
            k
            for k, x in wide.kept.items()
            if k in narrow.kept and list(x.shape) == list(narrow.kept[k].shape)
        ]
        results["kept"] = [wide.kept[k] for k in kept], [narrow.kept[k] for k in kept]
        for name, (ours, theirs) in results.items():
            problem = problem or (None if len(ours) == len(theirs) else SIZES)
            for pair in zip(ours, theirs, strict=False):
                fact = (flow if name == "outputs" else pooled).fact(*pair)
                problem = problem or fact.problem or _at_the_end(fact.marks)
                if name in ("losses", "writes") and not all(mark.is_row for mark in fact.marks):
                    is_sum = name == "losses" and fact.pads_with(0)  # Keras adds its entries up.
                    problem = problem or (None if is_sum else f"counts padding in its {name}")
                lag = max(lag, flow.lag, pooled.lag, *(mark.lag for mark in fact.marks))
        if self._gradients and (flow.hazards or pooled.hazards):
            problem = problem or f"{_SINGULAR}, in `{[*flow.hazards, *pooled.hazards][0].name}`"
        problem = problem or _own_gradients(wide, narrow, found.padding)
        self._found = replace(
            found,
            problem=problem,
            lag=lag,
            looks_back=found.looks_back or flow.looks_back,
            mixes=found.mixes or flow.mixes or pooled.mixes,
            trusts=found.trusts or flow.is_declared,
            takes_mask=found.takes_mask or flow.reads_mask or pooled.reads_mask or wide.hands_masks,
            path=(problem and _culprit(wide, narrow, flow)) or tuple(self._call.owners[:1]),
        )
        flow.most_steps = min(flow.most_steps, pooled.most_steps)
        return flow

    def _note_training(self, wide: Trace, narrow: Trace, flow: Flow) -> None:
        """Finds what else a wrapper must do, so that gradients and statistics are exact."""
        found = self._found
        if found.problem or found.padding == "as given":
            return
        layouts = dict(found.layouts)
        for path, layout, is_known in _layouts(wide, narrow, flow):
            if not is_known or layouts.setdefault(id(path[-1]), layout) != layout:
                problem = "has statistics or a penalty over steps that no mask describes"
                self._found = replace(found, problem=problem, path=path)
                return
        empty = Flow(wide, narrow, found.padding, pools_rows=True, is_empty=True)
        for pair in zip(wide.outputs + wide.losses, narrow.outputs + narrow.losses, strict=True):
            empty.fact(*pair) if found.mixes or found.lag else None
        self._found = replace(
            found, layouts=layouts, lends_rows=found.lends_rows or bool(empty.hazards)
        )
        is_deep = any(len(spec.axes) > 1 for spec in found.specs)
        if empty.hazards and (wide.losses or wide.writes or is_deep):  # A lent row would count.
            self._found = replace(
                found, problem=f"{_SINGULAR} of an empty row, in `{empty.hazards[0].name}`"
            )


def _own_gradients(wide: Trace, narrow: Trace, padding: Padding) -> str | None:
    """Why padding may change a gradient that the call defines. That of a weight pools the rows."""
    flows = [Flow(wide, narrow, padding, pools_rows) for pools_rows in (True, False)]
    for pair in zip(wide.gradients, narrow.gradients, strict=False):
        flow = flows[bool(varying(*pair))]
        fact = flow.fact(*pair)
        if problem := fact.problem or _at_the_end(fact.marks) or (flow.hazards and _SINGULAR):
            return f"has a gradient of its own, which {problem}"
    return None if len(wide.gradients) == len(narrow.gradients) else SIZES


def _layouts(wide: Trace, narrow: Trace, flow: Flow) -> Iterator[tuple[Any, Layout | None, bool]]:
    """For each layer that adds up a tensor: its path, the layout, and whether that will do."""
    for index, ((path, values), (_, others)) in enumerate(
        zip(wide.calls, narrow.calls, strict=False)
    ):
        *outer, layer = path
        folds = [origin(each) for each in outer if isinstance(each, keras.layers.TimeDistributed)]
        normalises = isinstance(layer, keras.layers.BatchNormalization)
        if (
            not (normalises or getattr(layer, "activity_regularizer", None))
            or "keras_varlen" in folds
        ):
            continue
        for pair in zip(values, others, strict=False):
            fact = flow.fact(*pair)
            layout = None if fact.problem or folds else layout_of(fact.marks, wide.widths)
            if index in wide.masked and not folds and (layout is None or values[1:]):
                yield path, None, True
            else:
                yield path, layout, layout is not None


def _arithmetic(trace: Trace) -> set[Any]:
    """What is done to the data. Sizes of 1 change the rest of a program, but never this."""
    has_data: dict[Value, bool] = {}
    pending, found = [*trace.outputs, *trace.losses], set()
    while pending:
        if unknown := [x for x in pending[-1].operands if x not in has_data]:
            pending += unknown
            continue
        value = pending.pop()
        has_data[value] = value.kind == "given" or any(map(has_data.get, value.operands))
        is_elementwise = has_data[value] and value.op and not value.labels
        if is_elementwise and value.op not in _NOT_ARITHMETIC and "float" in value.dtype:
            numbers = [
                x.detail.item() for x in value.operands if x.kind == "constant" and not x.shape
            ]
            found.add((value.op, repr(numbers)) if numbers or value.op != "mul" else None)
    return (found - {None}) | {
        sum(value.kind == "given" and not value.detail.is_mask for value in has_data)
    }


_NOT_ARITHMETIC = "cast", "convolution", "cumsum", "join", "move", "pad", "where"


def _at_the_end(marks: Any) -> str | None:
    """What may hold of a value on the way, but not of a result."""
    if any(mark.axis == 0 and mark.is_row and mark.lag for mark in marks):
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
    for shows in (lambda fact: fact.problem, lambda fact: _at_the_end(fact.marks)):
        for (path, values), (_, others) in calls:
            if any(shows(flow.fact(*pair)) for pair in zip(values, others, strict=False)):
                return path
    return ()
