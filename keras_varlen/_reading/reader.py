"""Traces a call at several sizes, and says what all of them show."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import keras

from keras_varlen._backend.programs.values import Value, behind
from keras_varlen._core import pure
from keras_varlen._keras import takes_training
from keras_varlen._reading import tracing
from keras_varlen._reading.facts import Fact
from keras_varlen._reading.flow import Flow
from keras_varlen._reading.marks import AHEAD, SIZES
from keras_varlen._reading.reading import OutputReading, Padding, Place, Reading, layout_of
from keras_varlen._reading.stand_ins import origin
from keras_varlen._reading.tracing import Call, Spec, Trace, Untraceable

# The first pair of widths that the call takes is read first. Both are small, as a loop over the
# steps or a table in NumPy would show there before it costs much.
_PAIRS = (7, 12), (48, 64), (960, 1024), (16_000, 20_480)
# A threshold lies between the narrowest and the widest, such as `x[:, -48_000:]` on a waveform.
_NARROWEST, _WIDEST = 2, (2**20 + 7, 10_007, 1009, 127, 31)
_PADDINGS: tuple[Padding, ...] = "anything", "zeros", "a valid step"  # The cheapest first
_SINGULAR = "may have no value or no derivative in"
_NOT_ARITHMETIC = "cast", "convolution", "cumsum", "join", "move", "pad", "where"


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
        tried = {}
        for padding in paddings:
            tried[padding] = found = Reading(call.specs, padding=padding, path=(*call.owners[:1],))
            for flag in training:
                if not found.problem:
                    reader.read(found, flag)
            if found.problem in (None, SIZES) or not found.outputs:
                return found
        return tried.get("zeros", found)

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


def own_gradients(call: Call) -> int | None:
    """How many gradients a call defines or cuts off by itself, which symbols would not show."""
    found = pure.outside_traces(lambda: next(tracing.widening(call, True, gradients=True), None))
    return found and len(found.gradients) + sum(x.is_detached for x in behind(found.outputs))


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
    """Chooses the sizes of the traces, and which of them to compare."""

    def __init__(self, call: Call, rows: bool, steps: bool, losses: bool, gradients: bool) -> None:
        self._call, self._rows, self._steps = call, rows, steps
        self._losses, self._gradients = losses, gradients
        self._trace = functools.cache(self._traced)

    def _traced(self, rows: int, width: int, training: bool) -> Trace | Untraceable:
        call, rows = self._call, rows if self._rows else 3
        widths = call.widths(width) if width > 1 else [1] * len(call.widths(1))
        return tracing.trace(call, rows, widths, training, self._gradients)

    def read(self, found: Reading, training: bool) -> None:
        """Adds to `found` what the call does at one value of `training`."""

        def compare(wide: Trace, narrow: Trace) -> _Comparison:
            return _Comparison(found, wide, narrow, training).judge(self._losses, self._gradients)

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
            if pair := self._at_own_widths(training):
                found.is_fixed, found.lag = True, math.inf
                compare(*pair).describe()
            else:
                found.problem, found.path = _why_untraceable(failures[0].error), failures[0].path
            return
        wide, narrow, high = traced
        (usual := compare(wide, narrow)).describe()
        # Strides soon make sizes of 1 from the narrowest, and those change a program harmlessly.
        if not found.problem and not usual.flow.is_opaque:
            least = self._trace(2, _NARROWEST if self._steps else high, training)
            if isinstance(least, Trace):
                compare(wide, least)
            one = self._trace(2, 1, training) if self._steps and not found.problem else None
            if isinstance(one, Trace) and _arithmetic(one) != _arithmetic(wide):
                found.problem = SIZES
        most_steps = min(usual.flow.most_steps, usual.pooled.most_steps, _WIDEST[0])
        for width in () if found.problem else self._widest(high, most_steps):
            if isinstance(most := self._trace(131, width, training), Trace):
                compare(most, wide)
                break

    def _at_own_widths(self, training: bool) -> tuple[Trace, Trace] | None:
        """A pair of traces for a call that takes only the widths of its specs."""
        call, own = self._call, self._call.own_widths
        if not own or any(width is None or width < 2 for width in own.values()):
            return None
        widths = [own.get(time) or 0 for time in range(max(own) + 1)]
        a, b = (tracing.trace(call, n if self._rows else 3, widths, training) for n in (5, 3))
        return (a, tracing.narrowed(b)) if isinstance(a, Trace) and isinstance(b, Trace) else None

    def _widest(self, above: int, most: float) -> list[int]:
        """The widths to try in turn. A table of positions ends at one of its own sizes.

        A slice of all of it would be no slice, so that width is one less.
        """
        if not self._steps:
            return [above]
        shapes = [x.shape for x in (*self._call.variables, *self._call.specs)]
        sizes = {*_WIDEST, most, *(size - 1 for shape in shapes for size in shape if size)}
        return sorted({int(size) for size in sizes if above < size <= most}, reverse=True)


class _Comparison:
    """Notes in `found` what one pair of traces shows of all that a call gives or leaves behind.

    `flow` follows the outputs. `pooled` follows losses and statistics, in which rows meet.
    """

    def __init__(self, found: Reading, wide: Trace, narrow: Trace, training: bool) -> None:
        self._found, self._wide, self._narrow = found, wide, narrow
        self._new_flow = functools.partial(Flow, wide, narrow, found.padding)
        self.pooled = self._new_flow(pools_rows=True)
        # A wrapper lets training normalise the outputs by a statistic that the layer keeps.
        is_normalised = training and wide.writes and found.padding != "as given"
        self.flow = self.pooled if is_normalised else self._new_flow()

    def judge(self, effects: bool, gradients: bool) -> Self:
        """Finds why padding may change the outputs and, if they are asked for, the rest."""
        found, wide, narrow = self._found, self._wide, self._narrow
        flow, pooled = self.flow, self.pooled
        problems = [*map(_problem, self._facts(flow, wide.outputs, narrow.outputs))]
        for fact in self._facts(pooled, wide.losses, narrow.losses) if effects else ():
            # Keras adds the entries of a loss up.
            problems += _problem(fact), None if fact.pads_with(0) else "counts padding in a loss"
        for fact in self._facts(pooled, *self._state()) if effects else ():
            has_steps = not all(mark.is_row for mark in fact.marks)
            problems += _problem(fact), "keeps steps in a variable" if has_steps else None
        if gradients and (hazards := flow.hazards + pooled.hazards):
            problems.append(f"{_SINGULAR} the padding, in `{hazards[0].name}`")
        found.problem = next(filter(None, problems), None) or self._own_gradients()
        found.looks_back |= flow.looks_back
        found.mixes |= flow.mixes or pooled.mixes
        found.is_declared |= flow.is_declared
        found.takes_mask |= flow.reads_mask or pooled.reads_mask or wide.hands_masks
        found.path = (found.problem and self._culprit()) or found.path
        return self

    def _facts(self, flow: Flow, ours: Sequence[Value], theirs: Sequence[Value]) -> list[Fact]:
        facts = list(map(flow.fact, ours, theirs))
        lags = (mark.lag for each in facts for mark in each.marks)
        self._found.lag = max(self._found.lag, flow.lag, *lags)
        return facts if len(ours) == len(theirs) else [Fact(problem=SIZES)]

    def _state(self) -> list[list[Value]]:
        """An attribute whose shape varies is no state, but a table or scores to look at later."""
        a, b = self._wide.kept, self._narrow.kept
        keys = [key for key in a if key in b and list(a[key].shape) == list(b[key].shape)]
        return [[*x.writes, *(x.kept[key] for key in keys)] for x in (self._wide, self._narrow)]

    def _own_gradients(self) -> str | None:
        """The gradient of a weight pools the rows, and that of a sequence must not."""
        flows = self._new_flow(pools_rows=True), self._new_flow()
        ours, theirs = self._wide.gradients, self._narrow.gradients
        for pair in zip(ours, theirs, strict=False):
            flow = flows[list(pair[0].shape) != list(pair[1].shape)]
            if problem := _problem(flow.fact(*pair)) or (flow.hazards and "may be NaN"):
                return f"has a gradient of its own, which {problem}"
        return None if len(ours) == len(theirs) else SIZES

    def _calls(self) -> Iterator[tuple[tuple[Any, ...], Iterator[Fact]]]:
        for (path, values), (_, others) in zip(self._wide.calls, self._narrow.calls, strict=False):
            yield path, map(self.flow.fact, values, others)

    def _culprit(self) -> tuple[Any, ...]:
        """The first call to end with a problem. If it reads ahead, a later one may undo that."""
        for shows in (lambda fact: fact.problem, _problem):
            if path := next((path for path, facts in self._calls() if any(map(shows, facts))), ()):
                return path
        return ()

    def describe(self) -> None:
        """Finds the outputs, and what a wrapper must do."""
        found, wide, narrow = self._found, self._wide, self._narrow
        outputs = map(self._output, wide.outputs, narrow.outputs, wide.specs)
        found.outputs, found.structure = found.outputs or list(outputs), wide.structure
        found.effects.append(wide.effects)
        if found.problem or found.padding == "as given":
            return
        if path := self._note_layouts():
            found.problem = "has statistics or a penalty over steps that no mask describes"
            found.path = path
        elif found.mixes or found.lag:
            empty = self._new_flow(pools_rows=True, is_empty=True)
            for pair in zip(*(x.outputs + x.losses for x in (wide, narrow)), strict=True):
                empty.fact(*pair)
            found.lends_rows |= bool(empty.hazards)
            # A lent row would count in a loss or a statistic, and an inner sequence cannot be lent.
            if empty.hazards and (
                wide.losses or wide.writes or any(x.axes[1:] for x in found.specs)
            ):
                found.problem = f"{_SINGULAR} an empty row, in `{empty.hazards[0].name}`"

    def _note_layouts(self) -> tuple[Any, ...]:
        """Does so for each layer that adds up a tensor. Gives the path of one that has none."""
        for index, ((*outer, layer), outputs) in enumerate(self._calls()):
            folds = [origin(x) for x in outer if isinstance(x, keras.layers.TimeDistributed)]
            normalises = isinstance(layer, keras.layers.BatchNormalization)
            adds_up = normalises or getattr(layer, "activity_regularizer", None) is not None
            facts = list(outputs) if adds_up and "keras_varlen" not in folds else []
            has_mask = index in self._wide.masked and not folds
            for fact in facts:
                is_plain = not (fact.problem or folds or (has_mask and facts[1:]))
                layout = layout_of(fact.marks, self._wide.widths) if is_plain else None
                is_known = has_mask or layout is not None
                if not is_known or self._found.layouts.setdefault(id(layer), layout) != layout:
                    return *outer, layer
        return ()

    def _output(self, y: Value, other: Value, spec: Spec) -> OutputReading:
        fact, sizes = self.flow.fact(y, other), list(zip(y.shape, other.shape, strict=False))
        widths = list(zip(self._wide.widths, self._narrow.widths, strict=True))
        free = [axis for axis, (a, b) in enumerate(sizes) if axis and a != b]
        has_rows = sizes[:1] == [(self._wide.rows, self._narrow.rows)]
        inner = [axis for axis in free if sizes[axis] in widths[1::2]]  # Those of inner steps
        has_two_levels = free == [1, 2] and (spec.mask_rank > 2 or 2 in inner)
        place: Place = "front" if spec.mask_rank else "own"
        if not has_rows or 1 in inner or not (free in ([], [1]) or has_two_levels):
            place = "elsewhere"
        elif not free:
            place = None
        elif sizes[1] in widths and not any(mark.is_moved for mark in fact.marks):
            place = widths.index(sizes[1])
        dtype, rank = spec.dtype, spec.mask_rank
        return OutputReading(place, dtype, rank, len(free), spec.has_logits, fact.has_data)


def _why_untraceable(error: Exception) -> str:
    text = re.sub(r"\x1b\[\d+m|Exception encountered.*", "", str(error))
    cause = next(filter(None, map(str.strip, text.splitlines())), "")
    return f"cannot be traced at other sizes ({type(error).__name__}: {cause})"


def _problem(fact: Fact) -> str | None:
    """Besides its own, what may hold of a value on the way, but not of a result."""
    if any(mark.axis == 0 and mark.is_row and mark.lag for mark in fact.marks):
        return fact.problem or "tells the rows apart by their place"
    return fact.problem or (AHEAD if any(mark.ahead > 0 for mark in fact.marks) else None)


def _arithmetic(trace: Trace) -> tuple[int, set[str]]:
    """The inputs that a call reads, and what it does to them. Sizes of 1 change only the rest."""
    has_data: dict[Value, bool] = {}
    found = set()
    for y in behind([*trace.outputs, *trace.losses]):
        has_data[y] = y.kind == "given" or any(map(has_data.get, y.operands))
        numbers = [x.detail.item() for x in y.operands if x.kind == "constant" and not x.shape]
        is_product = y.labels or (y.op == "mul" and not numbers)  # A small matmul becomes a `mul`.
        if has_data[y] and "float" in y.dtype and not is_product and y.op not in _NOT_ARITHMETIC:
            found.add(y.op and f"{y.op} {numbers}")
    return sum(y.kind == "given" and not y.detail.is_mask for y in has_data), found - {""}
