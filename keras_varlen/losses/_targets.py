"""What masked losses and metrics share: naming a loss, and hiding padded targets."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend import LossFunctionWrapper, get_mask, map_predictions
from keras_varlen._backend.types import Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import sizes_agree, to_tensor

OVERLAPS = (keras.losses.Dice, keras.losses.Tversky)


def as_loss(identifier: Any) -> keras.losses.Loss:
    """A loss object from a name, a function or a loss object."""
    loss = crossentropy if identifier in ("crossentropy", "ce") else keras.losses.get(identifier)
    if isinstance(loss, keras.losses.Loss):
        return loss
    classes = {
        keras.losses.dice: keras.losses.Dice,
        keras.losses.tversky: keras.losses.Tversky,
        keras.losses.ctc: keras.losses.CTC,
        keras.losses.circle: keras.losses.Circle,
    }
    return (
        classes[loss]() if loss in classes else LossFunctionWrapper(loss, name=name_of(identifier))
    )


def name_of(identifier: Any) -> str:
    return identifier if isinstance(identifier, str) else getattr(identifier, "__name__", "loss")


def label_kind(y_true: Tensor, y_pred: Tensor) -> str:
    """The prefix of the Keras functions that suit these labels, chosen as `compile` does."""
    if y_pred.shape[-1] == 1:
        return "binary"
    sparse = len(y_true.shape) < len(y_pred.shape) or y_true.shape[-1] == 1
    return "sparse_categorical" if sparse else "categorical"


@keras.saving.register_keras_serializable("keras_varlen")
def crossentropy(y_true: Tensor, y_pred: Tensor, from_logits: bool = False) -> Tensor:
    function = getattr(keras.losses, f"{label_kind(y_true, y_pred)}_crossentropy")
    return function(y_true, y_pred, from_logits=from_logits)


def prediction_mask(y_pred: Tensor) -> Tensor | None:
    mask = get_mask(y_pred)
    return None if mask is None else _lengths.tensor_mask(mask, *ops.shape(y_pred)[:2])


def hide_padding(y_true: Any, y_pred: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Gives padded steps the label and prediction of a valid one, which any loss can take."""
    y_true = to_tensor(y_true)
    if len(y_true.shape) < 2 or not sizes_agree(y_true.shape, mask.shape):
        raise ValueError(
            f"`y_true` must have a label for each step, like predictions of shape "
            f"{tuple(y_pred.shape)}. Received shape {tuple(y_true.shape)}. Pad the labels "
            "to the width of the predictions."
        )

    def hide(x: Tensor) -> Tensor:
        x = masking.fill_with_valid(masking.never_empty(x), masking.never_empty(mask))
        x = masking.crop(x, ops.shape(mask))
        # Keras would take time for the axis of features, and reduce it.
        return x[:, :, None] if len(x.shape) == 2 and tuple(y_pred.shape[2:]) in ((), (1,)) else x

    # With no valid step at all, zero is the one label that is always in range.
    anything = ops.broadcast_to(ops.any(mask), ops.shape(mask)[:1])
    return masking.fill(hide(y_true), anything), map_predictions(hide, y_pred)


def step_weights(sample_weight: Any, mask: Tensor, dtype: str) -> Tensor:
    """The weights of each step, `(batch, time, ...)`, from those of rows or steps."""
    if sample_weight is None:
        return ops.cast(mask, dtype)
    weights = ops.cast(to_tensor(sample_weight), dtype)
    if len(weights.shape) == 3 and weights.shape[2] == 1:
        weights = weights[:, :, 0]
    return masking.fill(weights[:, None] if len(weights.shape) == 1 else weights, mask)
