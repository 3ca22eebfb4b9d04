"""Finds the layer of a model at which padding first changes a result."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import target
from keras_varlen._backend.types import Nest
from keras_varlen._checking import advice
from keras_varlen._checking.direct import EAGER_STEPS, Value, keeping_state
from keras_varlen._checking.recording import Call, recording
from keras_varlen._core.values import host, is_float
from keras_varlen._feeding.examples import Batch, Examples
from keras_varlen._feeding.feeder import Feeder
from keras_varlen._host.signature import Axes


class Run(NamedTuple):
    calls: list[Call]  # The call of the model itself is the last.
    losses: np.ndarray


class Finder:
    """Looks for a leak: runs each example alone, and then all in batches of several widths.

    If `model` is a converted copy, `original` is the model that it came from, whose declared
    widths count.
    """

    def __init__(
        self,
        model: keras.Model,
        examples: Examples,
        tolerance: float,
        original: keras.Model | None = None,
    ) -> None:
        self.model, self.examples, self.tolerance = model, examples, tolerance
        self.feeder = Feeder(model, examples.signature, as_given=True)
        self.left, self.rows = examples.signature.pads_left, examples.filled()
        self.longest = max((int(n.max()) for n in examples.longest.values()), default=0)
        self.alone: list[Run] = []
        self._original = original or model

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        engine = "loop" if self.longest <= EAGER_STEPS or self._original is not self.model else None
        with warnings.catch_warnings(), keeping_state(self.model), target.running_on(engine):
            warnings.filterwarnings(
                "ignore", message=".*(does not support masking|softmax over axis).*"
            )
            yield

    def find(self) -> str | None:
        """Describes the first leak, and what to do about it."""
        with self.running():
            for row in self.rows:
                calls: list[Call] = []
                try:
                    self.alone.append(self._run(self.examples.batch([row]), calls))
                except Exception as error:
                    return advice.cannot_run_alone(
                        self._steps(self.examples.batch([row])), calls, error
                    )
            if found := self._all_nan():
                return found
            tight = self._run(self.examples.batch(self.rows))
            problems = (self._compare(self._run(batch), tight, batch) for batch in self.batches)
            return next(filter(None, problems), None) or advice.repeated_to_width(
                self._original, tight.calls
            )

    @functools.cached_property
    def batches(self) -> list[Batch]:
        """Padded batches, none wider than a row that the model could take."""
        if not self.longest:
            return [self.examples.batch(self.rows)]
        # Strides may need a width that they divide, and a table of positions ends somewhere.
        little = next(filter(self._takes, (1, 2, 4, 8, 16, 32)), 0)
        wanted = (self.longest + 4) // max(little, 1) * little
        much = next((n for n in (wanted, wanted // 3, 2 * little) if n and self._takes(n)), little)
        paddings = (little, 0), (much, 1000), (little, np.nan)
        return [self.examples.repadded(self.rows, *each) for each in paddings]

    def _takes(self, extra: int) -> bool:
        """Whether the model runs on a longer row, which a table of positions may not allow."""
        outer: dict[Axes, list[int]] = {
            a: [int(n.max()) + extra] for a, n in self.examples.longest.items() if len(a) == 1
        }
        try:
            outputs = self._run(self.examples.cut(1, outer).batch([0])).calls[-1].outputs
        except Exception:  # Each backend refuses in its own way, and JAX with NaN.
            return False
        known = [y for run in self.alone for y in run.calls[-1].outputs]
        return not _has_nan(outputs) or _has_nan(known)

    def _run(self, batch: Batch, calls: list[Call] | None = None) -> Run:
        calls = [] if calls is None else calls
        with recording(self.model, calls):
            self.call(batch)
        return Run(
            calls, np.array([host(ops.stop_gradient(ops.sum(loss))) for loss in self.model.losses])
        )

    def call(self, batch: Batch) -> Nest:
        return self.feeder(batch, training=False)

    def _steps(self, batch: Batch) -> str:
        return " and ".join(map(str, batch.widths(self.examples.signature).values()))

    def case(self, batch: Batch) -> str:
        return f"with rows padded to {self._steps(batch)} steps" if batch.lengths else "in a batch"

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
        rows = [list(same) for same in zip(*(own.calls for own in self.alone), strict=False)]
        if self._change(_scored(calls), [_scored(own.calls) for own in self.alone]):
            for index, (call, same) in enumerate(zip(calls, rows, strict=False)):
                if change := self._change(call.outputs, [each.outputs for each in same]):
                    size = f"by up to {change:.3g}" if change < np.inf else "to NaN, or in number"
                    what = f"Padding changes the outputs of {call} {size}, {case}."
                    return f"{what} {advice.for_last(calls[: index + 1], rows)}"
            return f"Padding changes the model's outputs, {case}."
        if self.difference(run.losses, tight.losses):
            return f"Padding changes `model.losses`, {case}. {advice.for_losses(calls)}"
        searches = advice.counted_in_training, advice.mixed_without_mask, advice.unmasked_output
        return next(filter(None, (search(calls, rows) for search in searches)), None)

    def _change(self, batch: list[Value], alone: list[list[Value]]) -> float:
        """The largest change in valid values, or 0 if it is within tolerance."""
        worst = 0.0
        for value, *rows in zip(batch, *alone, strict=False):
            if value.array.dtype.kind not in "OSU" and value.array.shape[:1] == (len(rows),):
                worst = max(worst, self.difference(*value.beside(rows, self.left)))
        return worst

    def difference(self, actual: np.ndarray, expected: np.ndarray) -> float:
        if actual.shape != expected.shape or (np.isnan(actual) != np.isnan(expected)).any():
            return np.inf
        actual, expected = (np.nan_to_num(a.astype("float64")) for a in (actual, expected))
        change = np.abs(actual - expected).max(initial=0)
        return change if change > self.tolerance * np.abs(expected).max(initial=1) else 0.0


def _scored(calls: list[Call]) -> list[Value]:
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


def _has_nan(values: list[Value]) -> bool:
    return any(is_float(y.array.dtype) and np.isnan(y.array).any() for y in values)
