"""Connectionist temporal classification (Graves et al.): its loss, and its two searches.

Greedy decoding and prefix beam search use only operations that every runtime has.
"""

from typing import NamedTuple

from keras import ops

from keras_varlen._backend import HAS_EXACT_CTC, native, staged
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core import masking
from keras_varlen._engine.labelling import alignments, logspace
from keras_varlen._engine.labelling.logspace import NEVER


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


def search(
    logits: Tensor, mask: Tensor | None, blank: int, beam_width: int | None
) -> tuple[Tensor, ...]:
    """The tokens, lengths and scores of the best labels. `beam_width=None` decodes greedily."""
    blank, (batch, time) = blank_index(blank, logits), ops.shape(logits)[:2]
    logits, valid = to_front(ops.stop_gradient(logits), mask)
    scores = logspace.normalized(logspace.finite(masking.fill(logits, valid)))
    sizes: tuple[Size, ...] = batch, time
    if beam_width is None:
        tokens, *rest = _greedy(scores, valid, blank=blank)
    else:
        tokens, *rest = _beam_search(scores, valid, blank=blank, width=beam_width)
        sizes = batch, beam_width, time
    return masking.crop(tokens, sizes), *(masking.crop(y, (batch,)) for y in rest)


@staged
def _greedy(scores: Tensor, valid: Tensor, blank: int) -> tuple[Tensor, Tensor, Tensor]:
    classes = native.argmax(scores)
    before = ops.concatenate([ops.zeros_like(classes[:, :1]) + blank, classes[:, :-1]], axis=1)
    kept = valid & (classes != blank) & (classes != before)
    tokens = native.take_steps(classes, masking.valid_first(kept))
    score = ops.sum(masking.fill(native.peak(scores)[..., 0], valid), axis=1)
    return masking.fill(tokens, masking.prefix_mask(kept)), masking.count(kept), score


class _Prefixes(NamedTuple):
    """Distinct prefixes of a label. Each field starts with the axes `(batch, beams)`."""

    tokens: Tensor  # With an axis of time
    lengths: Tensor
    last: Tensor  # The last token, or the blank for the empty prefix
    shared: Tensor  # For each other beam, the number of leading tokens that both have in common
    after_blank: Tensor  # The log-probability of the alignments that end in a blank
    after_token: Tensor  # That of the alignments that end in the last token


@staged
def _beam_search(
    scores: Tensor, valid: Tensor, blank: int, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    batch, time = ops.shape(valid)
    zeros = ops.zeros((batch, width), "int32")
    certain = ops.cast(zeros, scores.dtype)
    start = _Prefixes(
        tokens=ops.zeros((batch, width, time), "int32"),
        lengths=zeros,
        last=zeros + blank,
        shared=ops.zeros((batch, width, width), "int32"),
        after_blank=masking.fill(certain, zeros + ops.arange(width, dtype="int32") == 0, NEVER),
        after_token=certain + NEVER,
    )
    # After its last step a row emits certain blanks, which change no prefix and no score.
    only_blank = ops.arange(scores.shape[2], dtype="int32") == blank
    idle = masking.fill(ops.zeros(only_blank.shape, scores.dtype), only_blank, NEVER)
    scores = ops.swapaxes(masking.select(valid, scores, idle), 0, 1)
    longest = ops.max(masking.count(valid))
    shapes = list(map(ops.shape, start))

    def advance(step: Tensor, beams: _Prefixes) -> tuple[Tensor, _Prefixes]:
        after = _advance(_Prefixes(*beams), ops.take(scores, step, axis=0), blank)
        # A TensorFlow loop refuses a state whose static shape differs from that at the start.
        return step + 1, _Prefixes(*map(ops.reshape, after, shapes))

    beams = ops.while_loop(
        lambda step, _: step < longest, advance, (ops.zeros_like(longest), start)
    )[1]
    total = logspace.add(beams.after_blank, beams.after_token)
    lengths = masking.fill(beams.lengths, _alive(total))
    inside = masking.first_steps(lengths, time)
    return masking.fill(beams.tokens, inside), lengths, logspace.infinite(total)


def _alive(scores: Tensor) -> Tensor:
    return ~(scores < NEVER / 2)


def _advance(beams: _Prefixes, scores: Tensor, blank: int) -> _Prefixes:
    """The best prefixes after one more step, whose log-probabilities are `(batch, classes)`."""
    width, size = beams.last.shape[1], scores.shape[1]
    total = logspace.add(beams.after_blank, beams.after_token)
    classes = ops.arange(size, dtype="int32")
    is_last = ops.expand_dims(beams.last, 2) == classes  # (batch, beams, classes)

    # A prefix grows by any token, but by its last one only after a blank.
    before = native.where(is_last, ops.expand_dims(beams.after_blank, 2), ops.expand_dims(total, 2))
    grown = ops.reshape(before + ops.expand_dims(scores, 1), (-1, width * size))

    # A prefix that is already in the beam takes over what its parent would have grown into it.
    own, other = ops.expand_dims(beams.lengths, 2), ops.expand_dims(beams.lengths, 1)
    both_alive = ops.expand_dims(_alive(total), 2) & ops.expand_dims(_alive(total), 1)
    is_child = both_alive & (own == other + 1) & (beams.shared == other)  # (batch, child, parent)
    links = ops.cast(is_child, scores.dtype)
    inherited = native.take_steps(grown, native.argmax(links) * size + beams.last)
    inherited = masking.fill(inherited, ops.any(is_child, axis=2), NEVER)
    taken = ops.matmul(ops.swapaxes(links, 1, 2), ops.cast(is_last, scores.dtype)) > 0
    repeated = beams.after_token + native.take_steps(scores, beams.last)
    after_token = logspace.add(repeated, inherited)
    after_blank = total + scores[:, blank : blank + 1]

    # Among the candidates, a beam's blank stands for the beam as it is.
    grown = masking.fill(ops.reshape(grown, (-1, width, size)), ~taken, NEVER)
    unchanged = ops.expand_dims(logspace.add(after_blank, after_token), 2)
    candidates = native.where(classes == blank, unchanged, grown)
    found, best = ops.top_k(ops.reshape(candidates, (-1, width * size)), width)
    parents, token = ops.cast(best, "int32") // size, ops.cast(best, "int32") % size
    grows = token != blank

    def of_parent(x: Tensor) -> Tensor:
        return native.take_steps(x, parents)

    place = ops.arange(ops.shape(beams.tokens)[2], dtype="int32")
    at_end = place == ops.expand_dims(of_parent(beams.lengths), 2)
    tokens = native.where(at_end, ops.expand_dims(token, 2), of_parent(beams.tokens))
    lengths = of_parent(beams.lengths) + ops.cast(grows, "int32")
    return _Prefixes(
        tokens=tokens,
        lengths=lengths,
        last=native.where(grows, token, of_parent(beams.last)),
        shared=_shared(of_parent(ops.swapaxes(of_parent(beams.shared), 1, 2)), tokens, lengths),
        after_blank=logspace.finite(masking.fill(of_parent(after_blank), ~grows, NEVER)),
        after_token=logspace.finite(native.where(grows, found, of_parent(after_token))),
    )


def _shared(of_parents: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
    """Two prefixes share what their parents did, and at most one token more."""
    width, time = lengths.shape[1], ops.shape(tokens)[2]
    offsets = ops.expand_dims(time * ops.arange(width, dtype="int32"), 1)
    places = ops.reshape(offsets + ops.minimum(of_parents, time - 1), (-1, width * width))
    following = native.take_steps(ops.reshape(tokens, (-1, width * time)), places)
    following = ops.reshape(following, (-1, width, width))
    shortest = ops.minimum(ops.expand_dims(lengths, 2), ops.expand_dims(lengths, 1))
    agree = (following == ops.swapaxes(following, 1, 2)) & (of_parents < shortest)
    return of_parents + ops.cast(agree, "int32")
