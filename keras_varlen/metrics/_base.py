"""What the metrics share: the predictions' mask, and a ratio of two sums over rows."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import is_traced
from keras_varlen._keras import in_symbolic_scope
from keras_varlen.losses._unmasked import UnmaskedWarning


def note_missing_mask(name: str, y_pred: Tensor, warning: UnmaskedWarning) -> None:
    """Warns about predictions without a mask, or raises where Keras may have lost it."""
    if native.LOSES_METRIC_MASKS and is_traced(y_pred) and not in_symbolic_scope():
        raise ValueError(
            f"Metric {name!r} received no mask. On JAX, Keras loses it in `fit` unless "
            "that same output has a loss that is a `kv.losses.Masked`, `CRF` or `CTC`."
        )
    warning.consider(name, y_pred, is_sequence=True)


class Ratio(keras.metrics.Metric):
    """One weighted sum over all rows seen, divided by another."""

    def __init__(self, name: str, dtype: Any) -> None:
        super().__init__(name=name, dtype=dtype)
        self.sums = self.add_variable(shape=(2,), initializer="zeros", name="sums")
        self._unmasked = UnmaskedWarning("Metric")

    def _add(self, above: Tensor, below: Tensor, weights: Tensor) -> None:
        terms = [ops.sum(ops.cast(term, self.dtype) * weights) for term in (above, below)]
        self.sums.assign_add(ops.stack(terms))
