"""The linear-chain CRF: the likelihood of a path of tags, the marginals, and the best path.

A path's score is the sum of `scores[row, step, tag]` over the valid steps, plus
`transitions[previous, next]` for each two that follow one another.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_varlen._backend import native, staged
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_ids
from keras_varlen._core.lengths import with_sizes
from keras_varlen._core.masking import Prefix
from keras_varlen._core.values import sizes_agree, to_tensor
from keras_varlen._engine.labelling import logspace, messages
from keras_varlen._keras import get_tensor_attr, set_tensor_attr


class Chain(NamedTuple):
    scores: Tensor  # (batch, time, tags): zero at padding, and never minus infinity
    transitions: Tensor  # (tags, tags)
    mask: Tensor  # (batch, time)
    is_decoded: bool = False  # Whether the outputs that carry this chain are its best path

    @classmethod
    def of(cls, scores: Tensor, transitions: Any, mask: Tensor | None) -> "Chain":
        transitions = to_tensor(transitions)
        if len(scores.shape) != 3 or scores.shape[2] in (None, 0):
            raise ValueError(
                "`scores` must have shape (batch, time, tags), with a known number of tags. "
                f"Received shape {tuple(scores.shape)}."
            )
        if tuple(transitions.shape) != (scores.shape[2],) * 2:
            raise ValueError(
                f"`transitions` must have shape {(scores.shape[2],) * 2}, for the "
                f"{scores.shape[2]} tags of `scores`. Received shape {tuple(transitions.shape)}."
            )
        mask = masking.full_mask(scores) if mask is None else mask
        scores = logspace.finite(masking.fill(scores, mask))
        return cls(scores, logspace.finite(ops.cast(transitions, scores.dtype)), mask)

    def attach_to(self, outputs: Tensor) -> Tensor:
        """Hands the chain to the loss, in the way that Keras hands it a softmax's logits."""
        set_tensor_attr(outputs, "_varlen_chain", self)
        return outputs

    @staticmethod
    def attached_to(outputs: Tensor) -> "Chain | None":
        return get_tensor_attr(outputs, "_varlen_chain")

    def log_likelihood(self, tags: Any, name: str = "tags") -> Tensor:
        """The log-probability of each row's tags: 0 if it is empty, `-inf` if it is forbidden."""
        tags, count = to_tensor(tags), self.scores.shape[2]
        if len(tags.shape) == 3 and tags.shape[2] == 1:
            tags = ops.squeeze(tags, 2)
        if len(tags.shape) != 2 or not sizes_agree(tags.shape, self.mask.shape):
            raise ValueError(
                f"`{name}` must hold one integer tag for each step, in the shape "
                f"{tuple(self.mask.shape)}. Received shape {tuple(tags.shape)}."
            )
        tags = masking.fill(with_sizes(tags, ops.shape(self.mask), f"`{name}`"), self.mask)
        ids, known = checked_ids(tags, count, f"`{name}`", "tags")
        found = self._run(_log_likelihood, ids)
        return masking.fill(masking.crop(found, ops.shape(ids)[:1]), known, math.nan)

    def marginals(self) -> Tensor:
        """The probability of each tag at each step, `(batch, time, tags)`."""
        return masking.crop(self._run(_marginals), ops.shape(self.mask))

    def viterbi(self) -> tuple[Tensor, Tensor]:
        """The best path's int32 tags, `(batch, time)`, and its score. Without one, tags are -1."""
        tags, scores = self._run(_viterbi)
        batch, time = ops.shape(self.mask)
        return masking.crop(tags, (batch, time)), masking.crop(scores, (batch,))

    def _run(self, function: Callable[..., Any], *more: Tensor) -> Any:
        scores, mask, *others = map(masking.never_empty, (self.scores, self.mask, *more))
        is_prefix = masking.prefix_lengths(self.mask) is not None
        return function(scores, self.transitions, mask, *others, is_prefix=is_prefix)


@staged
def _log_likelihood(
    scores: Tensor, transitions: Tensor, mask: Tensor, tags: Tensor, is_prefix: bool
) -> Tensor:
    front, valid = Prefix.of(mask, is_prefix, reverse=False), masking.prefix_mask(mask)
    scores, tags = front.to_front(scores), front.to_front(tags)
    forward = scores + messages.totals(scores, transitions, front.lengths)
    peaks = native.peak(forward)

    pairs = masking.previous(tags) * scores.shape[2] + tags
    moves = masking.fill(ops.take(ops.reshape(transitions, (-1,)), pairs), masking.previous(valid))
    batch, time, size = ops.shape(scores)
    places = tags + size * ops.arange(time, dtype="int32")
    emitted = native.take_steps(ops.reshape(scores, (batch, time * size)), places)
    own = masking.fill(emitted + moves, valid)
    # All paths together score the sum of the peaks, plus what is left at the last step.
    left = logspace.total(masking.take_last(forward - peaks, valid))
    found = ops.sum(masking.fill(own - peaks[..., 0], valid), axis=1) - left
    forbidden = ops.any(own < logspace.NEVER / 2, axis=1)
    return masking.fill(masking.fill(found, front.lengths > 0), ~forbidden, -math.inf)


@staged
def _marginals(scores: Tensor, transitions: Tensor, mask: Tensor, is_prefix: bool) -> Tensor:
    both = scores
    for reverse, table in ((False, transitions), (True, ops.transpose(transitions))):
        order = Prefix.of(mask, is_prefix, reverse)
        arriving = messages.totals(order.to_front(scores), table, order.lengths)
        both = both + order.to_places(arriving)
    has_path = ~ops.any(mask & (native.peak(both)[..., 0] < logspace.NEVER / 2), axis=1)
    return masking.fill(masking.fill(ops.exp(logspace.normalized(both)), has_path, math.nan), mask)


@staged
def _viterbi(
    scores: Tensor, transitions: Tensor, mask: Tensor, is_prefix: bool
) -> tuple[Tensor, Tensor]:
    scores, transitions = ops.stop_gradient(scores), ops.stop_gradient(transitions)
    front, back = (Prefix.of(mask, is_prefix, reverse) for reverse in (False, True))
    scores, count = front.to_front(scores), scores.shape[2]
    best = scores + messages.maxima(scores, transitions, front.lengths)
    score = ops.sum(masking.fill(native.peak(best)[..., 0], masking.prefix_mask(mask)), axis=1)

    # The way back starts from an extra tag, to which any may lead.
    arriving = masking.extend(ops.transpose(transitions), 1, axis=0)
    start = ops.zeros_like(ops.expand_dims(front.lengths, 1)) + count
    last_first = Prefix.of(masking.prefix_mask(mask), True, True).to_front(best)
    path = messages.accumulate(_step_back, last_first, front.lengths, start, (arriving,))[..., 0]
    score = logspace.infinite(score)
    # A row without a best path has a NaN or is wholly forbidden, and must not look right.
    path = masking.fill(back.to_places(path), ops.abs(score) < math.inf, -1)
    return masking.fill(path, mask), score


def _step_back(best: Tensor, following: Tensor, arriving: Tensor) -> Tensor:
    """Finds the predecessor anew, which is cheaper than to keep an argmax for every tag."""
    previous = native.argmax(best + native.gather_rows(arriving, following[:, 0]))
    return native.expand_dims(previous, 1)
