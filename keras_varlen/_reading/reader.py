"""Traces a call at several sizes, and says what all of them show."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from keras import tree

from keras_varlen._backend.programs.values import behind
from keras_varlen._backend.types import Tensor
from keras_varlen._core import pure
from keras_varlen._keras import takes_training
from keras_varlen._reading import fixed, tracing
from keras_varlen._reading.flow import Flow
from keras_varlen._reading.marks import SIZES
from keras_varlen._reading.reading import Reading
from keras_varlen._reading.results import Results, arithmetic
from keras_varlen._reading.sources import Padding
from keras_varlen._reading.tracing import Call, Spec, Trace, Untraceable

# The first pair of widths that the call takes is read first. Both are small, as a loop over the
# steps or a table in NumPy would show there before it costs much.
_PAIRS = (7, 12), (48, 64), (960, 1024), (16_000, 20_480)
# A threshold lies between the narrowest and the widest, such as `x[:, -48_000:]` on a waveform.
_NARROWEST, _WIDEST = 2, (2**20 + 7, 10_007, 1009, 127, 31)
_PADDINGS: tuple[Padding, ...] = "anything", "zeros", "a valid step"  # The cheapest first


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


def own_gradients(call: Call) -> int | None:
    """How many gradients a call defines or cuts off by itself, which symbols would not show."""

    def count() -> int | None:
        declared = [spec.shape[1] for spec in call.specs if spec.axes and spec.shape[1]]
        for width in filter(call.may_need, (*declared[:1], *(high for _, high in _PAIRS))):
            if isinstance(found := tracing.trace(call, 5, call.widths(width), True, True), Trace):
                detached = (x.is_detached and x.kind != "given" for x in behind(found.outputs))
                return len(found.gradients) + sum(detached)
        return None

    return pure.outside_traces(count)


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
        results = self._describe(wide, narrow, training)
        # Strides soon make sizes of 1 from the narrowest, and those change a program harmlessly.
        if not self._found.problem and not results.flow.is_opaque:
            least = self._trace(2, _NARROWEST if self._steps else high, training)
            if isinstance(least, Trace):
                self._compare(wide, least, training)
            one = self._trace(2, 1, training) if self._steps and not self._found.problem else None
            if isinstance(one, Trace) and arithmetic(one) != arithmetic(wide):
                self._found = replace(self._found, problem=SIZES)
        for width in self._widest(high, results.most_steps) if not self._found.problem else ():
            if isinstance(most := self._trace(131, width, training), Trace):
                self._compare(most, wide, training)
                break

    def _read_fixed(self, training: bool, failure: Untraceable) -> None:
        """Reads a call that takes only the widths of its specs, if they have widths."""
        pair = fixed.traces(self._call, (5, 3) if self._rows else (3, 3), training)
        if pair is None:
            text = re.sub(r"\x1b\[\d+m|Exception encountered.*", "", str(failure.error))
            cause = next(filter(None, map(str.strip, text.splitlines())), "")
            problem = f"cannot be traced at other sizes ({type(failure.error).__name__}: {cause})"
            self._found = replace(self._found, problem=problem, path=failure.path)
            return
        self._found = replace(self._found, is_fixed=True, lag=math.inf)
        self._describe(*pair, training)

    def _widest(self, above: int, most: float) -> list[int]:
        """The widths to try in turn. A table of positions ends at one of its own sizes.

        A slice of all of it would be no slice, so that width is one less.
        """
        if not self._steps:
            return [above]
        shapes = [x.shape for x in (*self._call.variables, *self._call.specs)]
        sizes = {*_WIDEST, most, *(size - 1 for shape in shapes for size in shape if size)}
        most = min(most, _WIDEST[0])
        return sorted({int(size) for size in sizes if above < size <= most}, reverse=True)

    def _compare(self, wide: Trace, narrow: Trace, training: bool) -> Results:
        found = self._found
        results = Results(wide, narrow, found.padding, training)
        problem = results.problem(self._losses, self._gradients)
        flow, pooled = results.flow, results.pooled
        self._found = replace(
            found,
            problem=problem,
            lag=max(found.lag, results.lag),
            looks_back=found.looks_back or flow.looks_back,
            mixes=found.mixes or flow.mixes or pooled.mixes,
            is_declared=found.is_declared or flow.is_declared,
            takes_mask=found.takes_mask or flow.reads_mask or pooled.reads_mask or wide.hands_masks,
            path=(problem and results.culprit()) or tuple(self._call.owners[:1]),
        )
        return results

    def _describe(self, wide: Trace, narrow: Trace, training: bool) -> Results:
        """The first comparison, which also finds the outputs and what a wrapper must do."""
        results = self._compare(wide, narrow, training)
        self._found = found = replace(
            self._found,
            outputs=self._found.outputs or results.outputs(),
            structure=tree.map_structure(lambda _: 0, wide.structure),
            effects=[*self._found.effects, wide.effects],
        )
        if found.problem or found.padding == "as given":
            return results
        layouts = dict(found.layouts)
        for path, layout, is_known in results.layouts():
            if not is_known or layouts.setdefault(id(path[-1]), layout) != layout:
                problem = "has statistics or a penalty over steps that no mask describes"
                self._found = replace(found, problem=problem, path=path)
                return results
        hazard = results.hazard_of_empty_rows() if found.mixes or found.lag else None
        # A lent row would count in a loss or a statistic, and an inner sequence cannot be lent.
        may_lend = not (wide.losses or wide.writes or any(s.axes[1:] for s in found.specs))
        lends_rows = found.lends_rows or bool(hazard)
        self._found = replace(
            found, layouts=layouts, lends_rows=lends_rows, problem=None if may_lend else hazard
        )
        return results
