"""Finds the layer of a model at which padding first changes a result."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import to_tensor
from keras_varlen._models import kinds
from keras_varlen._models.examples import Batch
from keras_varlen._models.feeder import Feeder
from keras_varlen._models.inputs import ModelInputs
from keras_varlen._models.reading import read_examples
from keras_varlen.testing._observe import observer, probe
from keras_varlen.testing._recording import Call, recording


def assert_padding_invariant(
    model: keras.Model, sequences: Any, *, tolerance: float = 1e-4, axes: Any = None
) -> None:
    """Checks that padding changes neither a model's outputs nor its weight gradients.

    Each sequence runs alone, and then all run in batches of several widths. If the
    model takes lengths, the padding holds several values, NaN among them. Otherwise
    it holds the value that the model masks, or zero. The model is not changed.

    Args:
        model: Any built Keras model, of stock layers or of this package's.
        sequences: A few unpadded sequences of different lengths. For a model with
            several inputs, a dict or tuple of such, as for `kv.predict`.
        tolerance: Relative to the largest value compared, and at least absolute.
            Mixed precision needs about 1e-2.
        axes: What each input is, where the model does not show it, as in `kv.predict`.

    Raises:
        AssertionError: Naming the first layer whose valid outputs change, by how much,
            where the mask was lost, and what to use instead.

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D()])
        >>> kv.testing.assert_padding_invariant(model, [[[-3.0], [-1.0]]])
        Traceback (most recent call last):
        AssertionError: Padding changes the outputs of layer 'global_max_pooling1d...' ...
    """
    examples = read_examples(ModelInputs(model), sequences, axes)
    rows = examples.filled()
    if not len(rows):
        raise ValueError("`sequences` must hold at least one sequence that is not empty.")
    longest = max((int(n.max()) for n in examples.longest.values()), default=0)
    if not longest and len(rows) < 2:
        raise ValueError("The model pads its own batches, so give it texts of several lengths.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not support masking.*")
        finder = _Finder(Feeder(model, examples.signature, as_given=True), tolerance)
        alone = [finder.alone(examples.batch([row])) for row in rows]
        paddings = (1, 0), (longest + 4, 1000), (2, np.nan)
        for extra, value in paddings if longest else paddings[:1]:
            finder.compare(examples.repadded(rows, extra, value), alone)


_Run = tuple[list[Call], list[np.ndarray]]  # The calls, the model's last; weight gradients


class _Finder:
    def __init__(self, feeder: Feeder, tolerance: float) -> None:
        self.feeder, self.tolerance = feeder, tolerance
        self.model, self.left = feeder.model, feeder.signature.pads_left

    def _run(self, batch: Batch, valid: list[np.ndarray] | None = None) -> _Run:
        def loss(index: int, y: Tensor) -> Tensor:
            if valid is None:
                return ops.sum(probe(y))
            chosen = to_tensor(valid[index])
            return ops.sum(ops.where(chosen, probe(ops.where(chosen, y, 0)), 0))

        def call(inputs: list[Tensor]) -> Any:
            with recording(self.model, calls):
                return self.feeder(batch._replace(x=inputs), training=False)

        calls: list[Call] = []
        return calls, observer(call, self.model.trainable_weights, loss)(batch.x).d_weights

    def alone(self, batch: Batch) -> _Run:
        try:
            calls, _ = self._run(batch)
        except Exception as error:
            raise AssertionError(
                f"The model cannot run a sequence of {self._steps(batch)} steps without padding, "
                "so its results depend on the padded width. Look for `Flatten`, `Reshape`, or "
                "a stock window that is longer than the sequence."
            ) from error
        return self._run(batch, [y.valid([y], self.left) for y in calls[-1].outputs])

    def _steps(self, batch: Batch) -> str:
        return " and ".join(map(str, batch.widths(self.feeder.signature).values()))

    def _change(self, batch: Call, alone: list[Call]) -> float:
        """The largest change in a call's valid outputs, or 0 if it is within tolerance."""
        worst = 0.0
        for index, value in enumerate(batch.outputs):
            rows = [call.outputs[index] for call in alone]
            if value.array.dtype.kind in "OSU" or value.array.shape[:1] != (len(rows),):
                continue
            worst = max(worst, self._difference(*value.beside(rows, self.left)))
        return worst

    def _difference(self, actual: np.ndarray, expected: np.ndarray) -> float:
        if actual.shape != expected.shape or (np.isnan(actual) != np.isnan(expected)).any():
            return np.inf
        actual, expected = (np.nan_to_num(a.astype("float64")) for a in (actual, expected))
        change = np.abs(actual - expected).max(initial=0)
        return change if change > self.tolerance * np.abs(expected).max(initial=1) else 0.0

    def compare(self, batch: Batch, alone: list[_Run]) -> None:
        calls, _ = self._run(batch)
        rows = [list(same) for same in zip(*(run[0] for run in alone), strict=False)]
        case = f"with rows padded to {self._steps(batch)} steps" if batch.lengths else "in a batch"
        if self._change(calls[-1], [run[0][-1] for run in alone]):
            for index, (call, same) in enumerate(zip(calls, rows, strict=False)):
                if change := self._change(call, same):
                    size = f"by up to {change:.3g}" if change < np.inf else "to NaN, or in number"
                    what = f"Padding changes the outputs of {call} {size}, {case}."
                    raise AssertionError(f"{what} {_advice(calls[: index + 1], rows)}")
            raise AssertionError(f"Padding changes the model's outputs, {case}.")

        for index, (call, same) in enumerate(zip(calls, rows, strict=False)):
            normalizes = isinstance(call.operation, keras.layers.BatchNormalization)
            if normalizes and call.operation.trainable and _unmasked_sequence(call, same):
                what = f"In training, padding enters the statistics of {call}."
                raise AssertionError(f"{what} {_advice(calls[: index + 1], rows)}")

        outputs = zip(calls[-1].outputs, *(run[0][-1].outputs for run in alone), strict=True)
        _, gradients = self._run(batch, [y.valid(own, self.left) for y, *own in outputs])
        totals = [sum(parts) for parts in zip(*(run[1] for run in alone), strict=True)]
        for weight, actual, expected in zip(
            self.model.trainable_weights, gradients, totals, strict=True
        ):
            if change := self._difference(actual, np.asarray(expected)):
                size = f"by up to {change:.3g}" if change < np.inf else "to NaN"
                raise AssertionError(
                    f"Padding changes the gradient of {weight.path!r} {size}, {case}. Its layer "
                    "reads the padding: put `kv.layers.SequenceMask` before it, or wrap it in "
                    "`kv.layers.KeepMask`."
                )


def _unmasked_sequence(call: Call, alone: list[Call]) -> bool:
    """Whether a call returns a padded sequence without a mask."""
    return any(
        y.mask is None and y.array.shape[1:] != own.array.shape[1:]
        for y, own in zip(call.outputs, alone[0].outputs, strict=False)
    )


def _advice(calls: list[Call], rows: list[list[Call]]) -> str:
    """Where the mask of the last call was lost, and what to change."""
    *earlier, culprit = calls
    advice = []
    if not culprit.input_masked:
        pairs = reversed(list(zip(earlier, rows, strict=False)))
        lost = next(
            (c for c, same in pairs if c.input_masked and _unmasked_sequence(c, same)), None
        )
        if lost:
            advice.append(f"The mask was lost at {lost}. {_remedy(lost.operation)}")
        else:
            advice.append(
                "No mask reaches it. Start the model with `kv.layers.SequenceMask`, or mask "
                "the padding id in `kv.layers.Embedding`."
            )
    else:
        advice.append("It receives the mask, but does not honour it.")
    if culprit.input_masked or type(culprit.operation) in kinds.NAMESAKES:
        advice.append(_remedy(culprit.operation))
    return " ".join([*advice, "`kv.convert` makes most such changes for you."])


def _remedy(operation: Any) -> str:
    name = type(operation).__name__
    if type(operation) in kinds.NAMESAKES:
        return f"Use `kv.layers.{name}` for {operation.name!r}."
    return (
        f"If {operation.name!r} works step by step, wrap it in `kv.layers.KeepMask`; if it "
        "mixes steps, it has to use the mask."
    )
