"""What masked losses and metrics share: naming a loss, and hiding padded targets."""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import dtype_of, sizes_agree, to_tensor
from keras_varlen._keras import LossFunctionWrapper, get_mask, map_predictions
from keras_varlen.losses._ragged import on_valid_steps

OVERLAPS = (keras.losses.Dice, keras.losses.Tversky)


class Scores(NamedTuple):
    values: Tensor  # For each step, for each row, or a scalar for the batch
    valid: Tensor  # Which of the values count, along their leading axes
    steps: Tensor | None = None  # Those whose labels give a row its value, and so share a weight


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


@keras.saving.register_keras_serializable("keras_varlen")
def accuracy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    return getattr(keras.metrics, f"{label_kind(y_true, y_pred)}_accuracy")(y_true, y_pred)


def filled_rows(mask: Tensor) -> Tensor:
    return ops.any(masking.steps_of(mask), axis=1)


def prediction_mask(y_pred: Tensor) -> Tensor | None:
    """The checked mask of the predictions: `(batch, time)` or `(batch, time, inner)`."""
    mask = get_mask(y_pred)
    return None if mask is None else _lengths.choose_mask(y_pred, None, None, mask, depth=2)


def dense_predictions(y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor | None]:
    """The predictions, not ragged, and their mask. With ragged labels there always is one."""
    if native.is_ragged(y_pred):
        dense = map_predictions(lambda y: y.to_tensor(), y_pred)
        valid = _lengths.mask_from_lengths(y_pred.row_lengths(), *ops.shape(dense)[:2])
        mask = get_mask(y_pred)
        return dense, valid if mask is None else valid & mask.to_tensor()
    mask = prediction_mask(y_pred)
    if mask is None and native.is_ragged(y_true):
        y_pred = to_tensor(y_pred)
        return y_pred, masking.full_mask(y_pred)
    is_nested = native.is_ragged(y_true) and native.is_ragged(y_true.values)
    if is_nested and tuple(get_mask(y_pred).shape[2:]) == tuple(y_pred.shape[2:]) == (1,):
        mask = ops.expand_dims(mask, 2)  # The labels show that this axis of one is a level.
    return y_pred, mask


def all_steps(y_pred: Tensor, name: str) -> Tensor:
    """The mask of predictions that have none, for a loss or metric that needs one."""
    if len(y_pred.shape) < 2:
        raise ValueError(
            f"{name!r} needs predictions of shape (batch, time, ...). Received shape "
            f"{tuple(y_pred.shape)}."
        )
    return masking.full_mask(y_pred)


def cast(y_true: Any, y_pred: Tensor, mask: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """Labels for each step and their predictions, as dense tensors of `dtype`."""
    if dtype_of(y_pred) != dtype:
        y_pred = map_predictions(lambda y: ops.cast(y, dtype), y_pred)
    return ops.cast(on_valid_steps(y_true, mask, "y_true"), dtype), y_pred


def zeros_at_padding(y_true: Any, mask: Tensor, dtype: str, advice: str = "") -> Tensor:
    """Labels for each step, checked against the mask's shape."""
    y_true = ops.cast(on_valid_steps(y_true, mask, "y_true"), dtype)
    if len(y_true.shape) < len(mask.shape) or not sizes_agree(y_true.shape, mask.shape):
        raise ValueError(
            f"`y_true` must have a label for each step, in the shape {tuple(mask.shape)} of the "
            f"predictions' mask. Received shape {tuple(y_true.shape)}. {advice}"
        )
    return masking.fill(_lengths.with_sizes(y_true, ops.shape(mask), "`y_true`"), mask)


def hide_padding(y_true: Any, y_pred: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Gives padded steps the label and prediction of a valid one, which any loss can take."""
    y_true, sizes = on_valid_steps(y_true, mask, "y_true"), ops.shape(mask)
    rank = len(sizes)
    if len(y_true.shape) < rank or not sizes_agree(y_true.shape, mask.shape):
        step = "step" if rank == 2 else "inner step"
        raise ValueError(
            f"`y_true` must have a label for each {step}, like predictions of shape "
            f"{tuple(y_pred.shape)}. Received shape {tuple(y_true.shape)}. Pad the labels "
            "to the width of the predictions."
        )

    def one_level(x: Tensor) -> Tensor:
        if rank == 2:
            return x
        batch, time, inner, *features = ops.shape(x)
        return ops.reshape(x, (batch, time * inner, *features))

    steps = one_level(mask)

    def hide(x: Tensor) -> Tensor:
        x = masking.fill_with_valid(masking.never_empty(one_level(x)), masking.never_empty(steps))
        x = masking.crop(x, ops.shape(steps))
        if rank > 2:
            x = ops.reshape(x, (*sizes, *ops.shape(x)[2:]))
        # Keras would take time for the axis of features, and reduce it.
        lacks_features = len(x.shape) == rank and tuple(y_pred.shape[rank:]) in ((), (1,))
        return ops.expand_dims(x, -1) if lacks_features else x

    if rank > 2:  # Merging two axes would hide a mismatch between them.
        y_true = _lengths.with_sizes(y_true, sizes, "`y_true`")
    # With no valid step at all, zero is the one label that is always in range.
    anything = ops.broadcast_to(ops.any(mask), sizes[:1])
    return masking.fill(hide(y_true), anything), map_predictions(hide, y_pred)


def step_weights(sample_weight: Any, mask: Tensor, dtype: str) -> Tensor:
    """Weights that start with the mask's axes, from those of rows, steps or inner steps."""
    if sample_weight is None:
        return ops.cast(mask, dtype)
    weights = ops.cast(on_valid_steps(sample_weight, mask, "sample_weight"), dtype)
    rank = len(mask.shape)
    if len(weights.shape) == rank + 1 and weights.shape[rank] == 1:
        weights = ops.squeeze(weights, rank)
    return masking.fill(masking.to_rank(weights, rank), mask)


def counted(mask: Tensor, sample_weight: Any) -> Tensor:
    """The valid steps whose weight is not 0. The labels of all others may hold anything."""
    if sample_weight is None:
        return mask
    has_weight = ops.not_equal(step_weights(sample_weight, mask, "float32"), 0)
    features = tuple(range(len(mask.shape), len(has_weight.shape)))
    return ops.any(has_weight, axis=features) if features else has_weight


def weighted_rows(sample_weight: Any, batch: Size) -> Tensor:
    """The rows that have any weight."""
    weights = native.to_dense(sample_weight) if native.is_ragged(sample_weight) else sample_weight
    return counted(ops.ones((batch,), "bool"), weights)


def weighted_labels(y_true: Tensor, weights: Tensor) -> Tensor | None:
    """Without a mask, the labels that have a weight. None if those do not follow their axes."""
    while len(weights.shape) > 1 and weights.shape[-1] == 1:
        weights = ops.squeeze(weights, -1)
    weights, rank = masking.to_rank(weights, 1), max(len(weights.shape), 1)
    shape = tuple(None if size == 1 else size for size in weights.shape)
    if rank > len(y_true.shape) or not sizes_agree(shape, y_true.shape):
        return None
    return ops.broadcast_to(ops.not_equal(weights, 0), ops.shape(y_true)[:rank])


def hide_labels(y_true: Tensor, kept: Tensor) -> Tensor:
    """Gives the labels that are not `kept` the value of one that is, or else zero."""
    shape, rank = ops.shape(y_true), len(kept.shape)
    sizes = (1, math.prod(shape[:rank]))
    flat = masking.never_empty(ops.reshape(y_true, (*sizes, *shape[rank:])))
    flat = masking.fill_with_valid(flat, masking.never_empty(ops.reshape(kept, sizes)))
    return ops.reshape(masking.crop(masking.fill(flat, ops.any(kept)), sizes), shape)
