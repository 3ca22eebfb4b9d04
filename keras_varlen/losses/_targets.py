"""Lines up labels and weights with the predictions' mask, and hides those that do not count.

A mask here is `(batch, time)`, `(batch, time, inner)` or, for one vector a row, `(batch,)`.
"""

import math
from typing import Any, NamedTuple

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows
from keras_varlen._core.lengths import with_sizes
from keras_varlen._core.values import sizes_agree, to_tensor
from keras_varlen._keras import map_predictions
from keras_varlen.layers._base import leave_xla_for_ragged


class Scores(NamedTuple):
    """What a loss makes of a batch, before weights and the reduction."""

    values: Tensor  # For each step, for each row, or a scalar for the batch
    valid: Tensor  # Which of the values count, along their leading axes
    by_row: bool = False  # Whether a value stands for all the steps of a row
    steps: Tensor | None = None  # Those whose labels give a row its value, and so share a weight

    @classmethod
    def of_rows(cls, values: Tensor, mask: Tensor, steps: Tensor | None = None) -> "Scores":
        """One value a row, in which the empty rows do not count."""
        return cls(values, ops.any(masking.steps_of(mask), axis=1), True, steps)

    def weights(self, sample_weight: Any, dtype: str) -> Tensor:
        """The weight of each step or row, and zero where it does not count."""
        if self.by_row:
            return ops.where(self.valid, row_weights(sample_weight, self.steps, dtype), 0)
        return step_weights(sample_weight, self.valid, dtype)


def step_labels(y_true: Any, mask: Tensor, advice: str = "Pad them to that width.") -> Tensor:
    """Labels for each step as a dense tensor, checked against the mask's shape."""
    y_true = on_valid_steps(y_true, mask, "y_true")
    if len(y_true.shape) < len(mask.shape) or not sizes_agree(y_true.shape, mask.shape):
        raise ValueError(
            f"`y_true` must have a label for each step, in the shape {tuple(mask.shape)} of the "
            f"predictions' mask. The labels have shape {tuple(y_true.shape)}. {advice}"
        )
    return with_sizes(y_true, ops.shape(mask), "`y_true`")


def hide_padding(y_true: Any, y_pred: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Gives padded steps the label and prediction of a valid one, which any loss can take."""
    rank, one_row = len(mask.shape), (1, math.prod(ops.shape(mask)))
    flat_mask = masking.never_empty(ops.reshape(mask, one_row))

    def hide(x: Tensor) -> Tensor:
        flat = masking.never_empty(ops.reshape(x, (*one_row, *ops.shape(x)[rank:])))
        x = masking.select(mask, x, masking.first_valid(flat, flat_mask)[0, 0])
        # Keras would take time for the axis of features, and reduce it.
        lacks_features = len(x.shape) == rank and tuple(y_pred.shape[rank:]) in ((), (1,))
        return ops.expand_dims(x, -1) if lacks_features else x

    # With no valid step at all, zero is the one label that is always in range.
    y_true = masking.fill(hide(step_labels(y_true, mask)), ops.any(flat_mask, axis=1))
    return y_true, map_predictions(hide, y_pred)


def step_weights(sample_weight: Any, mask: Tensor, dtype: str) -> Tensor:
    """Weights that start with the mask's axes, from those of rows, steps or inner steps."""
    if sample_weight is None:
        return ops.cast(mask, dtype)
    weights = ops.cast(on_valid_steps(sample_weight, mask, "sample_weight"), dtype)
    rank = len(mask.shape)
    if tuple(weights.shape[rank:]) == (1,):
        weights = ops.squeeze(weights, rank)
    return masking.fill(masking.to_rank(weights, rank), mask)


def counted(mask: Tensor, sample_weight: Any) -> Tensor:
    """The valid steps whose weight is not 0. The labels of all others may hold anything."""
    if sample_weight is None:
        return mask
    has_weight = ops.not_equal(step_weights(sample_weight, mask, "float32"), 0)
    features = tuple(range(len(mask.shape), len(has_weight.shape)))
    return ops.any(has_weight, axis=features) if features else has_weight


def row_weights(sample_weight: Any, mask: Tensor | None, dtype: str) -> Tensor:
    """One weight a row. Weights for steps, as `Batches` makes them, repeat it and mark padding.

    With the `mask` of those steps, weights that differ within a row are an error.
    """
    given = 1 if sample_weight is None else sample_weight
    is_ragged = native.is_ragged(given)
    weights = ops.cast(native.to_dense(given) if is_ragged else to_tensor(given), dtype)
    if len(weights.shape) < 2:
        return weights
    if mask is None or (tuple(weights.shape[1:]) == (1,) and not is_ragged):
        return _largest(weights)
    weights = step_weights(given, mask, dtype)
    row = _largest(weights)
    uneven = masking.steps_of(mask & (weights != masking.to_rank(row, len(mask.shape))))
    even = ~ops.any(uneven, axis=1)
    problem = (
        "differs between its steps, but here a row has one value and so one weight. "
        "Give one weight a row, and no `class_weight`."
    )
    return masking.fill(checked_rows(row, even, "`sample_weight`", problem), even, math.nan)


def _largest(weights: Tensor) -> Tensor:
    padded = masking.extend(weights, masking.shortfall(ops.shape(weights)[1]))
    return ops.max(padded, axis=tuple(range(1, len(weights.shape))))


def on_valid_steps(values: Any, mask: Tensor, name: str) -> Tensor:
    """`values` as a tensor. Those of a ragged one go to the valid steps, wherever they lie."""
    if not native.is_ragged(values):
        return to_tensor(values)
    leave_xla_for_ragged()
    subject = f"The ragged `{name}`"
    advice = "Check the lengths, and that the mask reaches the model's output."
    valid, flat, splits = ops.cast(mask, "int32"), values.values, values.row_splits
    if len(mask.shape) > 2:
        if not native.is_ragged(flat):
            raise ValueError(
                f"The predictions have two levels, so a ragged `{name}` needs two ragged axes. "
                f"Received shape {values.shape}."
            )
        flat, splits = flat.values, ops.take(flat.row_splits, splits)
    given = with_sizes(ops.cast(splits[1:] - splits[:-1], "int32"), ops.shape(mask)[:1], subject)
    needed = ops.sum(valid, axis=tuple(range(1, len(mask.shape))))
    problem = "has", given, "entries for", needed, "valid steps.", advice
    valid = checked_rows(valid, given == needed, subject, *problem)
    if len(mask.shape) > 2:  # Each entry must land at its own place of its inner sequence.
        starts = ops.cast(ops.take(values.values.row_splits, values.values.value_rowids()), "int32")
        own = _deal(ops.arange(ops.shape(starts)[0], dtype="int32") - starts, valid)
        same = ops.all((own == ops.cumsum(valid, axis=2) - 1) | ~mask, axis=(1, 2))
        valid = checked_rows(valid, same, subject, "has other inner lengths than the mask.", advice)
    # `tf.ragged.constant` makes the axes of features ragged too.
    return _deal(native.to_dense(flat) if native.is_ragged(flat) else flat, valid)


def _deal(flat: Tensor, valid: Tensor) -> Tensor:
    """Deals the entries of `flat` out to the valid steps, in order."""
    index = ops.maximum(ops.cumsum(ops.reshape(valid, (-1,))) - 1, 0)
    placed = ops.take(masking.extend(flat, 1, 0), index, axis=0)
    return ops.reshape(placed, (*ops.shape(valid), *ops.shape(flat)[1:]))
