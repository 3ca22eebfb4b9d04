"""The wrapper that shows a loss only the valid steps."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend import keep_mask_for_metrics
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import to_tensor
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._keras import compiled, get_mask, in_symbolic_scope
from keras_varlen.losses import _functions, _last_axis, _scoring, _targets
from keras_varlen.losses._base import MaskedLoss
from keras_varlen.losses._ctc import CTC


@keras.saving.register_keras_serializable("keras_varlen", "MaskedLoss")
class Masked(MaskedLoss):
    """Makes a loss see only the steps that the predictions' Keras mask marks as valid.

    Padded labels and weights may hold anything, as may labels whose weight is 0. Ragged ones
    go to the valid steps.
    The loss keeps its own reduction, in which a mean divides by the number of valid steps
    on all replicas. Predictions without a mask count in full, and give one
    `kv.PaddingWarning` if they have steps. With a `(batch, time, inner)` mask each inner
    step counts, and weights may be given for rows, steps or inner steps.

    A loss that takes `(y_true, y_pred)` must return a value for each step, except that `Dice`
    and `Tversky` pool the valid steps, and Keras' `CTC` becomes `kv.losses.CTC`.
    On scores of shape `(batch, time)`, a Keras loss that compares the entries of the last axis,
    as the categorical ones do, compares the valid steps and has one value a row. A sparse label
    is then a position among the row's valid steps.

    A loss that takes `(y_true, y_pred, mask)` returns one value a row. It receives the boolean
    mask, and zeros at the padding of both tensors. Empty rows are left out of the mean.

    Args:
        loss: A Keras loss: a name, a function or an object.
        name: By default the loss's own.
        per_step: For a loss that takes the mask, whether labels with more than one axis have
            an entry for each step. With False, they reach the loss as they were given. By default
            they have one if the loss pairs them with the steps.

    Examples:
        >>> y_pred = kv.layers.SequenceMask()(np.array([[[1.0], [3.0], [0.0]]]), [2])
        >>> float(kv.losses.Masked("mse")(np.array([[[1.0], [1.0], [np.nan]]]), y_pred))
        2.0
    """

    def __init__(self, loss: Any, name: str | None = None, *, per_step: bool | None = None) -> None:
        self.loss, self.per_step = _targets.as_loss(loss), per_step
        super().__init__(name or self.loss.name, self.loss.reduction, self.loss.dtype)
        own = CTC(dtype=self.dtype) if isinstance(self.loss, keras.losses.CTC) else self.loss
        is_ours = isinstance(own, MaskedLoss)
        self._scorer = own._score if is_ours else _scoring.scorer_of(own, per_step)
        self._by_row = own._by_row if is_ours else _scoring.takes_mask(own)

    def _has_row_values(self, label_shape: tuple[int | None, ...]) -> bool:
        """Whether masked predictions and a batch of such labels give one value a row."""
        return self._by_row or _last_axis.applies(_functions.of_loss(self.loss), label_shape)

    def _score(self, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any) -> _targets.Scores:
        if not self._by_row and getattr(Chain.attached_to(y_pred), "is_decoded", False):
            raise ValueError(
                f"Loss {self.name!r} received the best path of a CRF, which has no gradient. "
                "Train with `kv.losses.CRF()`, or give the layer output_mode='marginals'."
            )
        return self._scorer(y_true, y_pred, mask, weights)

    def _without_mask(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        if self._by_row:
            return super()._without_mask(y_true, y_pred, sample_weight)
        if len(getattr(y_pred, "shape", ())) > 2:
            keep_mask_for_metrics(y_pred, masking.full_mask(y_pred))
        if sample_weight is None or in_symbolic_scope():  # A symbolic build wants no values.
            return self.loss(y_true, y_pred)
        if not (hasattr(y_true, "shape") and hasattr(y_pred, "shape")):
            return self.loss(y_true, y_pred, sample_weight)
        y_true, weights = ops.cast(to_tensor(y_true), self.dtype), to_tensor(sample_weight)
        scores = ops.cast(to_tensor(y_pred), self.dtype)
        y_true = self._without_unweighted(y_true, scores, weights)
        if 0 < len(weights.shape) < len(y_pred.shape) - 1:  # Keras would align them from the right.
            weights = masking.to_rank(weights, len(self.loss.call(y_true, scores).shape))
        return self.loss(y_true, y_pred, weights)

    def _without_unweighted(self, y_true: Tensor, y_pred: Tensor, weights: Tensor) -> Tensor:
        """Replaces the labels whose weight is 0, unless other values or the divisor read them."""
        kept = _targets.weighted_labels(y_true, weights)
        if kept is None or isinstance(self.loss, _targets.OVERLAPS):
            return y_true
        if _functions.mixing(self.loss, (y_true, y_pred), kept):
            return y_true
        if (ignored := compiled.loss_options(self.loss).get("ignore_class")) is not None:
            other = masking.fill(y_true, kept, int(ignored == 0))
            return ops.where(y_true == ignored, y_true, other)
        hidden = _targets.hide_labels(y_true, kept)
        is_known = _functions.is_known(_functions.of_loss(self.loss))
        return hidden if is_known or get_mask(self.loss.call(hidden, y_pred)) is None else y_true

    def get_config(self) -> dict[str, Any]:
        loss = keras.saving.serialize_keras_object(self.loss)
        return {"loss": loss, "name": self.name, "per_step": self.per_step}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Masked":
        return cls(**config | {"loss": keras.saving.deserialize_keras_object(config["loss"])})
