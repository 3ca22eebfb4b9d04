"""Labels that have lengths of their own, as those of CTC and of a decoder do."""

from typing import Any

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_steps
from keras_varlen._core.values import sizes_agree, to_tensor
from keras_varlen.layers._base import leave_xla_for_ragged


def has_lengths(y_true: Any) -> bool:
    """Whether the labels are ragged, or the pair `(labels, lengths)` that `kv.pad` returns."""
    is_pair = isinstance(y_true, tuple) and len(y_true) == 2
    return native.is_ragged(y_true) or (is_pair and len(to_tensor(y_true[0]).shape) == 2)


def read(y_true: Any, batch: Size) -> tuple[Tensor, Tensor]:
    """The labels `(batch, width)` as given, and which entries their lengths or signs allow."""
    lengths = None
    if native.is_ragged(y_true):
        leave_xla_for_ragged()
        y_true, lengths = native.to_dense(y_true), y_true.row_lengths()
    elif has_lengths(y_true):
        y_true, lengths = y_true
    labels = to_tensor(y_true)
    if len(labels.shape) != 2 or not sizes_agree(labels.shape, (batch,)):
        raise ValueError(
            "`y_true` must hold integer labels of shape (batch, label width), with a row for "
            f"each row of the predictions. Received shape {tuple(labels.shape)}."
        )
    labels = _lengths.with_sizes(labels, (batch,), "`y_true`")
    if lengths is not None:
        return labels, _lengths.mask_from_lengths(lengths, *ops.shape(labels))
    return labels, ops.greater_equal(labels, 0)


def without_padding(
    labels: Tensor, valid: Tensor, padding_id: int | None, name: str = "`y_true`"
) -> tuple[Tensor, Tensor]:
    """The entries of `valid` that are not `padding_id`, and the rows in which those come first.

    Padding before a token shows that its id is a token too, so it raises where anything can.
    Only a negative id may also pad on the left.
    """
    tokens = valid if padding_id is None else valid & ops.not_equal(labels, padding_id)
    seen = masking.running_count(tokens)
    is_after = seen == ops.expand_dims(masking.count(tokens), 1)
    in_place = tokens | is_after | (~valid & (seen == 0))
    problem = (
        "which marks padding, but tokens follow it. Check `blank` and `padding_id`, and pad with "
        "an id that is no token, such as -1."
    )
    return checked_steps(tokens, in_place, name, labels, problem), ops.all(in_place, axis=1)


def to_front(tokens: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The valid tokens as int32, padded on the right with zeros, and their number."""
    tokens = masking.never_empty(ops.cast(masking.fill(tokens, valid), "int32"))
    valid = masking.never_empty(valid)
    return native.take_steps(tokens, masking.valid_first(valid)), masking.count(valid)


def unknown_padding(taker: str, why: str) -> ValueError:
    return ValueError(
        f"{taker} cannot tell where a label ends: {why} Say what pads the labels with "
        "`padding_id`. If 0 is a token, use `padding_id=-1`, and pad with "
        "`kv.data.Batches(..., target_padding_value=-1)` or `kv.pad(labels, -1)`."
    )
