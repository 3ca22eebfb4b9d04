"""What the metrics share: the predictions' mask, and weighted sums over all batches."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import is_traced
from keras_varlen._keras import get_mask
from keras_varlen.losses._base import find_mask


class MaskedMetric(keras.metrics.Metric):
    _reads_mask = True  # It marks our losses and metrics.

    def _find_mask(
        self, y_true: Any, y_pred: Any, takes_vectors: bool = False
    ) -> tuple[Tensor, Tensor]:
        is_lost = native.LOSES_METRIC_MASKS and is_traced(y_pred) and get_mask(y_pred) is None
        if is_lost and not (takes_vectors and len(y_pred.shape) < 3):
            raise ValueError(
                f"Metric {self.name!r} received no mask. On JAX, Keras loses it in `fit` unless "
                "that same output has a loss that is a `kv.losses.Masked`, `CRF` or `CTC`."
            )
        return find_mask(self.name, y_true, y_pred, takes_vectors)


class Ratio(MaskedMetric):
    """One weighted sum over all batches, divided by another."""

    def __init__(self, name: str, dtype: Any, terms: int = 2) -> None:
        super().__init__(name=name, dtype=dtype)
        self.sums = self.add_variable(shape=(terms,), initializer="zeros", name="sums")

    def _add(self, *terms: Tensor, weights: Tensor) -> None:
        self.sums.assign_add(ops.stack([ops.sum(ops.cast(x, self.dtype) * weights) for x in terms]))

    def result(self) -> Tensor:
        return ops.divide_no_nan(*ops.unstack(self.sums.value))
