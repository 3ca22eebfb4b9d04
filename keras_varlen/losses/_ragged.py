"""Puts ragged labels and weights where the predictions have their valid steps."""

from typing import Any

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows
from keras_varlen._core.lengths import with_sizes
from keras_varlen._core.values import to_tensor
from keras_varlen.layers._base import leave_xla_for_ragged


def on_valid_steps(values: Any, mask: Tensor, name: str) -> Tensor:
    """`values` as a tensor. Those of a ragged one go to the valid steps, wherever they lie."""
    if not native.is_ragged(values):
        return to_tensor(values)
    leave_xla_for_ragged()
    valid = ops.cast(mask, "int32")
    flat, splits = values.values, values.row_splits
    if len(mask.shape) > 2:
        if not native.is_ragged(flat):
            raise ValueError(
                f"The predictions have two levels, so a ragged `{name}` needs two ragged axes. "
                f"Received shape {values.shape}."
            )
        flat, splits = flat.values, ops.take(flat.row_splits, splits)
    given = ops.cast(splits[1:] - splits[:-1], "int32")
    given = with_sizes(given, ops.shape(mask)[:1], f"`{name}`")
    needed = ops.sum(valid, axis=tuple(range(1, len(mask.shape))))
    valid = _checked(valid, given == needed, name, given, "entries for", needed, "valid steps.")
    if len(mask.shape) > 2:
        same = _misplaced(values.values, valid) == 0
        valid = _checked(valid, same, name, "other inner lengths than the predictions.")
    if native.is_ragged(flat):  # `tf.ragged.constant` makes the axes of features ragged too.
        flat = native.to_dense(flat)
    return _place(flat, valid)


def _place(flat: Tensor, valid: Tensor) -> Tensor:
    """Deals the entries of `flat` out to the valid steps, in order."""
    index = ops.maximum(ops.cumsum(ops.reshape(valid, (-1,))) - 1, 0)
    placed = ops.take(masking.extend(flat, 1, 0), index, axis=0)
    return ops.reshape(placed, (*ops.shape(valid), *ops.shape(flat)[1:]))


def _misplaced(inner: Any, valid: Tensor) -> Tensor:
    """How many entries of each row would land at another place of their inner sequence."""
    starts = ops.cast(inner.row_splits, "int32")
    entry = ops.arange(ops.shape(inner.values)[0], dtype="int32")
    own = entry - ops.take(starts, ops.searchsorted(starts, entry, side="right") - 1)
    differs = ops.not_equal(_place(own, valid), ops.cumsum(valid, axis=2) - 1)
    return ops.sum(ops.cast(differs, "int32") * valid, axis=(1, 2))


def _checked(x: Tensor, ok: Tensor, name: str, *problem: Any) -> Tensor:
    advice = "Check the lengths, and that the mask reaches the model's output."
    return checked_rows(x, ok, f"The ragged `{name}`", "has", *problem, advice)
