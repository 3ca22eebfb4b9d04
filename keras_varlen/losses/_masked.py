"""The wrapper that shows a loss only the valid steps."""

from typing import Any

import keras

from keras_varlen._backend import keep_mask_for_metrics
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import to_tensor
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._keras import in_symbolic_scope
from keras_varlen.losses import _scoring, _targets
from keras_varlen.losses._base import MaskedLoss
from keras_varlen.losses._ctc import CTC


@keras.saving.register_keras_serializable("keras_varlen", "MaskedLoss")
class Masked(MaskedLoss):
    """Makes a loss see only the steps that the predictions' Keras mask marks as valid.

    Padded labels and weights may hold anything, and ragged ones go to the valid steps.
    The loss keeps its own reduction, in which a mean divides by the number of valid steps
    on all replicas. Predictions without a mask count in full, and give one
    `kv.PaddingWarning` if they have steps. With a `(batch, time, inner)` mask each inner
    step counts, and weights may be given for rows, steps or inner steps.

    A loss that takes `(y_true, y_pred)` must return a value for each step, except that `Dice`
    and `Tversky` pool the valid steps, and Keras' `CTC` becomes `kv.losses.CTC`.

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

    def _score(self, y_true: Any, y_pred: Tensor, mask: Tensor) -> _scoring.Scores:
        if not self._by_row and getattr(Chain.attached_to(y_pred), "is_decoded", False):
            raise ValueError(
                f"Loss {self.name!r} received the best path of a CRF, which has no gradient. "
                "Train with `kv.losses.CRF()`, or give the layer output_mode='marginals'."
            )
        return self._scorer(y_true, y_pred, mask)

    def _without_mask(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        if self._by_row:
            return super()._without_mask(y_true, y_pred, sample_weight)
        if len(getattr(y_pred, "shape", ())) > 2:
            keep_mask_for_metrics(y_pred, masking.full_mask(y_pred))
        return self.loss(y_true, y_pred, self._aligned(y_true, y_pred, sample_weight))

    def _aligned(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
        """The weights for predictions without a mask, which Keras would align from the right."""
        if sample_weight is None or in_symbolic_scope():
            return None  # Keras' symbolic build drops the mask, and wants no values.
        if not hasattr(y_pred, "shape"):
            return sample_weight
        weights = to_tensor(sample_weight)
        if not 0 < len(weights.shape) < len(y_pred.shape) - 1:
            return sample_weight
        pair = (keras.ops.cast(to_tensor(y), self.dtype) for y in (y_true, y_pred))
        return masking.to_rank(weights, len(self.loss.call(*pair).shape))

    def get_config(self) -> dict[str, Any]:
        loss = keras.saving.serialize_keras_object(self.loss)
        return {"loss": loss, "name": self.name, "per_step": self.per_step}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Masked":
        return cls(**config | {"loss": keras.saving.deserialize_keras_object(config["loss"])})
