"""Finds the layer of a model at which padding first changes a result."""

import contextlib
import copy
import functools
from dataclasses import replace
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import target
from keras_varlen._core.values import difference, host, is_float
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.examples import Batch, Examples
from keras_varlen._inputs.feeder import Feeder
from keras_varlen._reading.shapes import max_width
from keras_varlen._tools.check import advice
from keras_varlen._tools.check.alone import change
from keras_varlen._tools.check.direct import EAGER_STEPS, HostTensor
from keras_varlen._tools.check.recording import Call, recording
from keras_varlen._tools.check.state import untouched
from keras_varlen._tools.check.verdict import COUNTS, Verdict, judge


class Run(NamedTuple):
    calls: list[Call]  # The call of the model itself is the last.
    losses: np.ndarray


class Finder:
    """Looks for a leak: runs each example alone and in padded batches, and reads the model."""

    def __init__(self, model: keras.Model, examples: Examples, tolerance: float) -> None:
        self.model, self.examples, self.tolerance = model, examples, tolerance
        self._is_mirrored = False
        self.feeder = Feeder(model, examples.signature, as_given=True)
        self.left, self.rows = examples.signature.pads_left, examples.filled()
        self.longest = max((int(n.max()) for n in examples.longest.values()), default=0)
        self.alone: list[Run] = []
        self.verdict = judge(model, examples.signature, training=True)

    def on_the_left(self) -> "Finder | None":
        """After `find`, the same search with padding on the left, if the model can take that."""
        signature = self.examples.signature.on_the_left()
        if signature is None or not self.alone:
            return None
        other = copy.copy(self)
        other.examples = replace(self.examples, signature=signature)
        other.feeder = Feeder(self.model, signature, as_given=True)
        other.left, other.batches, other._is_mirrored = True, self.batches[1:2], True
        # A layer that takes the mask may count steps in a way that padding cannot shift.
        reading = self.verdict.reading
        counts = reading.lag and not (reading.mixes or reading.looks_back)
        other.verdict = Verdict(COUNTS if counts else None, reading)
        return other

    def running(self) -> contextlib.AbstractContextManager[None]:
        return target.running_on("loop" if self.longest <= EAGER_STEPS else None)

    def find(self) -> str | None:
        """Describes the first leak, and what to do about it."""
        if self.verdict.reading.is_fixed:  # No row runs alone, so the reading must do.
            leak = self.verdict.leak
            return (
                leak and f"Padding can change the results: {leak}. {advice.needs_width(self.model)}"
            )
        with self.running():
            for row in self.rows[len(self.alone) :]:
                calls: list[Call] = []
                batch = self.examples.batch([row])
                try:
                    self.alone.append(self._run(batch, calls))
                except Exception as error:
                    return advice.cannot_run_alone(self.model, self._steps(batch), calls, error)
            if found := self._all_nan():
                return found
            tight = self._run(self.examples.batch(self.rows))
            problems = (self._compare(self._run(batch), tight, batch) for batch in self.batches)
            return next(filter(None, problems), None) or self._read(tight.calls)

    def _read(self, calls: list[Call]) -> str | None:
        """A leak that other data would show."""
        leak, reading = self.verdict
        if leak and self._is_mirrored:
            return f"Padding on the left can change the results, though not on these rows: {leak}."
        if leak:
            cure = (
                advice.for_reading(reading.path[-1], calls, self._by_call()) if reading.path else ""
            )
            return f"Padding can change the results, though not on these rows: {leak}. {cure}"
        masks = any(y.mask is not None for call in calls for y in call.outputs)
        return advice.repeated_to_width(self.model) if masks else None

    def _by_call(self) -> list[list[Call]]:
        return [list(same) for same in zip(*(own.calls for own in self.alone), strict=False)]

    @functools.cached_property
    def batches(self) -> list[Batch]:
        """Padded batches, none wider than a row that the model could take."""
        if not self.longest:
            return [self.examples.batch(self.rows)]
        # Strides may need a width that they divide, and a table of positions ends somewhere.
        little, _ = max_width(self._longer, (1, 2, 4, 8, 16, 32, 0))
        wanted = (self.longest + 4) // max(little, 1) * little
        much, _ = max_width(self._longer, (*filter(None, (wanted, wanted // 3, 2 * little)), 0))
        paddings = (little, 0), (much or little, 1000), (little, np.nan)
        return [self.examples.repadded(self.rows, *each) for each in paddings]

    def _longer(self, extra: int) -> list[np.ndarray]:
        """The outputs for a longer row, unless a NaN in them would say nothing of its length."""
        if not extra:
            return []
        outer: dict[Axes, list[int]] = {
            a: [int(n.max()) + extra] for a, n in self.examples.longest.items() if len(a) == 1
        }
        outputs = self._run(self.examples.cut(1, outer).batch([0])).calls[-1].outputs
        known = [y for run in self.alone for y in run.calls[-1].outputs]
        return [] if _has_nan(known) else [y.array for y in outputs]

    def _run(self, batch: Batch, calls: list[Call] | None = None) -> Run:
        calls = [] if calls is None else calls
        with untouched(self.model) as scope, recording(self.model, calls):
            self.feeder(batch, training=False)
        return Run(calls, np.array([host(ops.stop_gradient(ops.sum(y))) for y in scope.losses]))

    def _steps(self, batch: Batch) -> str:
        return " and ".join(map(str, batch.widths(self.examples.signature).values()))

    def case(self, batch: Batch) -> str:
        padded = "padded on the left" if self.left else "padded"
        return (
            f"with rows {padded} to {self._steps(batch)} steps" if batch.lengths else "in a batch"
        )

    def _all_nan(self) -> str | None:
        for index, same in enumerate(
            zip(*(_scored(run.calls) for run in self.alone), strict=False)
        ):
            found = np.concatenate([y.array[y.valid([y], self.left)] for y in same])
            if is_float(found.dtype) and found.size and np.isnan(found).all():
                return (
                    f"Result {index} of the model is all NaN on the rows alone, so nothing can be "
                    "compared. Look for a NaN in the data or in the weights."
                )
        return None

    def _compare(self, run: Run, tight: Run, batch: Batch) -> str | None:
        calls, case = run.calls, self.case(batch)
        rows = self._by_call()
        alone = [_scored(own.calls) for own in self.alone]
        if change(_scored(calls), alone, self.left, self.tolerance):
            for index, (call, same) in enumerate(zip(calls, rows, strict=False)):
                alone = [each.outputs for each in same]
                if found := change(call.outputs, alone, self.left, self.tolerance):
                    what = f"Padding changes the outputs of {call} {found[1]}, {case}."
                    if self._is_mirrored:
                        return f"{what} It takes only padding that follows the valid steps."
                    return f"{what} {advice.for_last(calls[: index + 1], rows)}"
            return f"Padding changes the model's outputs, {case}."
        if difference(run.losses, tight.losses, self.tolerance, like=np.ones(1)):
            return f"Padding changes `model.losses`, {case}. {advice.for_losses(calls)}"
        searches = advice.counted_in_training, advice.unmasked_output
        return next(filter(None, (search(calls, rows) for search in searches)), None)


def _scored(calls: list[Call]) -> list[HostTensor]:
    """The model's outputs. Integers may hide a change, so the floats behind them count too."""
    *inner, last = calls
    if all(y.array.dtype.kind not in "iub" for y in last.outputs):
        return last.outputs
    floats = [call.outputs for call in inner if any(is_float(y.array.dtype) for y in call.outputs)]
    return [
        *last.outputs,
        *(y for call in inner for y in call.rounded),
        *(floats[-1] if floats else []),
    ]


def _has_nan(values: list[HostTensor]) -> bool:
    return any(is_float(y.array.dtype) and np.isnan(y.array).any() for y in values)
