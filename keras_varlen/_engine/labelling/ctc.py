"""The likelihood of a label under connectionist temporal classification (Graves et al.)."""

from keras import ops

from keras_varlen._backend import HAS_EXACT_CTC, native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._engine.labelling import alignments, logspace


def blank_index(blank: int, logits: Tensor) -> int:
    """`blank` counted from the start, once the shape of the logits has been checked."""
    if len(logits.shape) != 3 or logits.shape[2] is None:
        raise ValueError(
            "CTC needs logits of shape (batch, time, classes), with a known number of classes. "
            f"Received shape {tuple(logits.shape)}."
        )
    if not -logits.shape[2] <= blank < logits.shape[2]:
        raise ValueError(f"The logits have {logits.shape[2]} classes, so blank={blank} is none.")
    return blank % logits.shape[2]


def to_front(logits: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The logits, padded on the right with any values and with no empty axis, and their mask."""
    in_place = mask is None or masking.prefix_lengths(mask) is not None
    mask = masking.full_mask(logits) if mask is None else mask
    logits, mask = masking.never_empty(logits), masking.never_empty(mask)
    if in_place:
        return logits, mask
    return native.take_steps(logits, masking.valid_first(mask)), masking.prefix_mask(mask)


def steps_needed(labels: Tensor, lengths: Tensor) -> Tensor:
    """The fewest steps that can hold each label: a repeated token needs a blank in between."""
    inside = masking.first_steps(lengths, ops.shape(labels)[1])[:, 1:]
    return lengths + masking.count(inside & (labels[:, 1:] == labels[:, :-1]))


def loss(logits: Tensor, steps: Tensor, labels: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Minus the log-likelihood of labels that fit their rows.

    The logits come from `to_front`. The labels too are padded on the right, and not empty.
    """
    if HAS_EXACT_CTC:
        valid = masking.first_steps(steps, ops.shape(logits)[1])
        logits = logspace.finite(masking.fill(logits, valid))
        return ops.ctc_loss(labels, logits, lengths, steps, blank)
    found = alignments.log_likelihood(logits, steps, labels, lengths, blank)
    return masking.fill(-found, steps > 0)
