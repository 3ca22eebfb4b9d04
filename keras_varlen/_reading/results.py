"""Judges all that a call gives or leaves behind, in one pair of its traces."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_varlen._backend.programs.values import Value, behind
from keras_varlen._reading import tracing
from keras_varlen._reading.facts import Fact
from keras_varlen._reading.flow import Flow
from keras_varlen._reading.marks import AHEAD, SIZES
from keras_varlen._reading.reading import Layout, OutputReading, Place, layout_of
from keras_varlen._reading.sources import Padding
from keras_varlen._reading.stand_ins import origin
from keras_varlen._reading.tracing import Spec, Trace

_SINGULAR = "may have no value or no derivative in"
_NOT_ARITHMETIC = "cast", "convolution", "cumsum", "join", "move", "pad", "where"


class Results:
    """`flow` follows the outputs. `pooled` follows losses and statistics, in which rows meet."""

    def __init__(self, wide: Trace, narrow: Trace, padding: Padding, training: bool) -> None:
        self._traces, self._padding = (wide, narrow), padding
        self.pooled = Flow(wide, narrow, padding, pools_rows=True)
        # A wrapper lets training normalise the outputs by a statistic that the layer keeps.
        is_normalised = training and wide.writes and padding != "as given"
        self.flow = self.pooled if is_normalised else Flow(wide, narrow, padding)
        self.lag = 0.0

    @property
    def most_steps(self) -> float:
        return min(self.flow.most_steps, self.pooled.most_steps)

    def problem(self, effects: bool, gradients: bool) -> str | None:
        """Why padding may change the outputs and, if they are asked for, the other results."""
        wide, narrow = self._traces
        found = [*map(_problem, self._facts(self.flow, wide.outputs, narrow.outputs))]
        for fact in self._facts(self.pooled, wide.losses, narrow.losses) if effects else ():
            # Keras adds the entries of a loss up.
            found += _problem(fact), None if fact.pads_with(0) else "counts padding in a loss"
        for fact in self._facts(self.pooled, *self._state()) if effects else ():
            has_steps = not all(mark.is_row for mark in fact.marks)
            found += _problem(fact), "keeps steps in a variable" if has_steps else None
        if gradients and (hazards := self.flow.hazards + self.pooled.hazards):
            found.append(f"{_SINGULAR} the padding, in `{hazards[0].name}`")
        return next(filter(None, found), None) or self._own_gradients()

    def _facts(self, flow: Flow, ours: Sequence[Value], theirs: Sequence[Value]) -> list[Fact]:
        facts = list(map(flow.fact, ours, theirs))
        self.lag = max(self.lag, flow.lag, *(mark.lag for each in facts for mark in each.marks))
        return facts if len(ours) == len(theirs) else [Fact(problem=SIZES)]

    def _state(self) -> list[list[Value]]:
        """An attribute whose shape varies is no state, but a table or scores to look at later."""
        a, b = (each.kept for each in self._traces)
        keys = [key for key in a if key in b and list(a[key].shape) == list(b[key].shape)]
        return [[*each.writes, *(each.kept[key] for key in keys)] for each in self._traces]

    def _own_gradients(self) -> str | None:
        """The gradient of a weight pools the rows, and that of a sequence must not."""
        flows = [Flow(*self._traces, self._padding, pools_rows) for pools_rows in (True, False)]
        ours, theirs = (each.gradients for each in self._traces)
        for pair in zip(ours, theirs, strict=False):
            flow = flows[list(pair[0].shape) != list(pair[1].shape)]
            if problem := _problem(flow.fact(*pair)) or (flow.hazards and "may be NaN"):
                return f"has a gradient of its own, which {problem}"
        return None if len(ours) == len(theirs) else SIZES

    def hazard_of_empty_rows(self) -> str | None:
        empty = Flow(*self._traces, self._padding, pools_rows=True, is_empty=True)
        for pair in zip(*(each.outputs + each.losses for each in self._traces), strict=True):
            empty.fact(*pair)
        return f"{_SINGULAR} an empty row, in `{empty.hazards[0].name}`" if empty.hazards else None

    def _calls(self) -> Iterator[tuple[tuple[Any, ...], Iterator[Fact]]]:
        for (path, values), (_, others) in zip(*(t.calls for t in self._traces), strict=False):
            yield path, map(self.flow.fact, values, others)

    def culprit(self) -> tuple[Any, ...]:
        """The first call to end with a problem. If it reads ahead, a later one may undo that."""
        for shows in (lambda fact: fact.problem, _problem):
            if path := next((path for path, facts in self._calls() if any(map(shows, facts))), ()):
                return path
        return ()

    def layouts(self) -> Iterator[tuple[tuple[Any, ...], Layout | None, bool]]:
        """For each layer that adds up a tensor: its path, the layout, and whether that will do."""
        wide = self._traces[0]
        for index, ((*outer, layer), outputs) in enumerate(self._calls()):
            folds = [origin(x) for x in outer if isinstance(x, keras.layers.TimeDistributed)]
            normalises = isinstance(layer, keras.layers.BatchNormalization)
            adds_up = normalises or getattr(layer, "activity_regularizer", None) is not None
            facts = list(outputs) if adds_up and "keras_varlen" not in folds else []
            has_mask = index in wide.masked and not folds
            for fact in facts:
                is_plain = not (fact.problem or folds or (has_mask and facts[1:]))
                layout = layout_of(fact.marks, wide.widths) if is_plain else None
                yield (*outer, layer), layout, has_mask or layout is not None

    def outputs(self) -> list[OutputReading]:
        def output(y: Value, other: Value, spec: Spec) -> OutputReading:
            levels = sum(a != b for a, b in zip(y.shape[1:], other.shape[1:], strict=False))
            place, has_data = self._place(y, other, spec), self.flow.fact(y, other).has_data
            return OutputReading(
                place, spec.dtype, spec.mask_rank, levels, spec.has_logits, has_data
            )

        wide, narrow = self._traces
        return list(map(output, wide.outputs, narrow.outputs, tracing.specs_of(wide)))

    def _place(self, y: Value, other: Value, spec: Spec) -> Place:
        wide, narrow = self._traces
        sizes = list(zip(y.shape, other.shape, strict=False))
        widths = list(zip(wide.widths, narrow.widths, strict=True))
        free = [axis for axis, (a, b) in enumerate(sizes) if axis and a != b]
        has_inner = spec.mask_rank > 2 or sizes[2:3] in ([each] for each in widths[1::2])
        has_rows = sizes[:1] == [(wide.rows, narrow.rows)]
        if not has_rows or free not in (
            [],
            [1],
            [1, 2][: 1 + has_inner],
        ):
            return "elsewhere"
        if not free:
            return None
        if sizes[1] in widths[1::2]:
            return "elsewhere"  # It has the inner steps alone.
        if sizes[1] in widths and not any(m.is_moved for m in self.flow.fact(y, other).marks):
            return widths.index(sizes[1])
        return "front" if spec.mask_rank else "own"


def _problem(fact: Fact) -> str | None:
    """Besides its own, what may hold of a value on the way, but not of a result."""
    if any(mark.axis == 0 and mark.is_row and mark.lag for mark in fact.marks):
        return fact.problem or "tells the rows apart by their place"
    return fact.problem or (AHEAD if any(mark.ahead > 0 for mark in fact.marks) else None)


def arithmetic(trace: Trace) -> tuple[int, set[str]]:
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
