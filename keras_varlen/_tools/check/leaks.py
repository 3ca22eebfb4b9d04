"""Finds the layer of a model at which padding first changes a result."""

import functools
from dataclasses import replace

import keras
import numpy as np
from keras import ops

from keras_varlen._core.values import difference, host, is_float
from keras_varlen._inputs.examples import Batch, Examples
from keras_varlen._inputs.feeder import Feeder
from keras_varlen._reading.shapes import max_width
from keras_varlen._tools.check import advice
from keras_varlen._tools.check.advice import RecordedCall
from keras_varlen._tools.check.alone import change, valid_values
from keras_varlen._tools.check.direct import HostTensor
from keras_varlen._tools.check.state import untouched
from keras_varlen._tools.check.verdict import COUNTS, judge

Calls = list[RecordedCall]  # Of one run. The call of the model itself is the last.


class Finder:
    """Looks for a leak: runs each example alone and in padded batches, and reads the model."""

    def __init__(self, model: keras.Model, examples: Examples, tolerance: float) -> None:
        self.model, self.examples, self.tolerance = model, examples, tolerance
        self.rows, self.left = examples.filled(), examples.signature.pads_left
        self.feeder = Feeder(model, examples.signature, as_given=True)
        self.alone: list[Calls] = []
        self._leak, self._reading = judge(model, examples.signature, training=True)
        self._has_moved = False

    def move_padding_left(self) -> bool:
        """After `find`, prepares a search with padding on the left, if the model can take that."""
        signature = self.examples.signature.on_the_left()
        if signature is None or not self.alone:
            return False
        self.batches, self.examples = self.batches[1:2], replace(self.examples, signature=signature)
        self.feeder.signature, self.left, self._has_moved = signature, True, True
        return True

    def find(self) -> str | None:
        """Describes the first leak, and what to do about it."""
        if self._reading.is_fixed:  # No row runs alone, so the reading must do.
            cure = advice.needs_width(self.model)
            return self._leak and f"Padding can change the results: {self._leak}. {cure}"
        if not self.alone and (problem := self._run_alone()):
            return problem
        tight = self._run(self.examples.batch(self.rows))
        problems = (self._compare(batch, tight) for batch in self.batches)
        return next(filter(None, problems), None) or self._read(tight)

    def _run(self, batch: Batch, calls: Calls | None = None) -> Calls:
        calls = [] if calls is None else calls
        with untouched(self.model) as scope, advice.recording(self.model, calls):
            self.feeder(batch, training=False)
        calls[-1].losses = [host(ops.sum(y)) for y in scope.losses]
        for call, *same in zip(calls, *self.alone, strict=False):
            call.alone = [each.outputs for each in same]
        return calls

    def _run_alone(self) -> str | None:
        """Runs each row alone, and says why if that gives nothing to compare with."""
        for row in self.rows:
            calls: Calls = []
            batch = self.examples.batch([row])
            try:
                self.alone.append(self._run(batch, calls))
            except Exception as error:  # A user's model may raise anything.
                where = f"It fails in {calls[-1]}." if calls else advice.summary(error)
                return (
                    f"The model cannot run a sequence of {self._steps(batch)} steps without "
                    f"padding, so its results depend on the padded width. {where} "
                    + advice.without_width(self.model)
                )
        for index, same in enumerate(zip(*map(_scored, self.alone), strict=False)):
            found = np.concatenate([y.array[valid_values(y, [y], self.left)] for y in same])
            if is_float(found.dtype) and found.size and np.isnan(found).all():
                return (
                    f"Result {index} of the model is all NaN on the rows alone, so nothing can be "
                    "compared. Look for a NaN in the data or in the weights."
                )
        return None

    @functools.cached_property
    def batches(self) -> list[Batch]:
        """Padded batches, none wider than a row that the model could take."""
        if not self.examples.width:
            return [self.examples.batch(self.rows)]
        # Strides may need a width that they divide, and a table of positions ends somewhere.
        little, _ = max_width(self._longer, (1, 2, 4, 8, 16, 32, 0))
        wanted = (self.examples.width + 4) // max(little, 1) * little
        much, _ = max_width(self._longer, (*filter(None, (wanted, wanted // 3, 2 * little)), 0))
        paddings = (little, 0), (much or little, 1000), (little, np.nan)
        return [self.examples.repadded(self.rows, *each) for each in paddings]

    def _longer(self, extra: int) -> list[np.ndarray]:
        """The outputs for a longer row, unless a NaN in them would say nothing of its length."""
        if not extra:
            return []
        lengths = {level: [int(n.max()) + extra] for level, n in self.examples.longest.items()}
        outputs = self._run(self.examples.cut(1, lengths).batch([0]))[-1].outputs
        known = (y.array for calls in self.alone for y in calls[-1].outputs)
        has_nan = any(is_float(y.dtype) and np.isnan(y).any() for y in known)
        return [] if has_nan else [y.array for y in outputs]

    def _compare(self, batch: Batch, tight: Calls) -> str | None:
        calls, case = self._run(batch), self.case(batch)
        if change(_scored(calls), map(_scored, self.alone), self.left, self.tolerance):
            for index, call in enumerate(calls):
                if found := change(call.outputs, call.alone, self.left, self.tolerance):
                    what = f"Padding changes the outputs of {call} {found[1]}, {case}."
                    if self._has_moved:
                        return f"{what} It takes only padding that follows the valid steps."
                    return f"{what} {advice.for_last(calls[: index + 1])}"
            return f"Padding changes the model's outputs, {case}."
        losses = np.array(calls[-1].losses), np.array(tight[-1].losses)
        if difference(*losses, self.tolerance, like=np.ones(1)):
            return f"Padding changes `model.losses`, {case}. {advice.for_losses(calls)}"
        return advice.counted_in_training(calls) or advice.unmasked_output(calls)

    def _read(self, calls: Calls) -> str | None:
        """A leak that other data would show."""
        what, reading = "can change the results, though not on these rows", self._reading
        # A layer that takes the mask may count steps in a way that padding cannot shift.
        if self._has_moved and reading.lag and not (reading.mixes or reading.looks_back):
            return f"Padding on the left {what}: {COUNTS}."
        if self._leak:
            cure = advice.for_culprit(reading.path[-1], calls) if reading.path else ""
            return f"Padding {what}: {self._leak}. {cure}"
        return advice.repeated_to_width(self.model) if advice.has_masks(calls) else None

    def _steps(self, batch: Batch) -> str:
        return " and ".join(map(str, batch.widths(self.examples.signature).values()))

    def case(self, batch: Batch) -> str:
        if not batch.lengths:
            return "in a batch"
        return f"with rows padded {'on the left ' * self.left}to {self._steps(batch)} steps"


def _scored(calls: Calls) -> list[HostTensor]:
    """The model's outputs. Integers may hide a change, so the floats behind them count too."""
    *inner, last = calls
    if all(y.array.dtype.kind not in "iub" for y in last.outputs):
        return last.outputs
    rounded = [y for call in inner for y in call.rounded]
    floats = [call.outputs for call in inner if any(is_float(y.array.dtype) for y in call.outputs)]
    return [*last.outputs, *rounded, *(floats[-1] if floats else [])]
