"""One step of the sum over a label's CTC alignments, and of its gradient.

Each *place* of a label has two states: a token, and the blank after it. Place 0 has only its
blank. In one step, an alignment stays in its state or follows an arrow:

    blank 0 --> token 1 --> blank 1 --> token 2 --> blank 2
                   '-----------------------^  if the two tokens differ

The forward pass adds up the ways into each state, in logarithms, and keeps the *odds* between
them. The backward pass starts with a probability of 1 at the end, and splits it by those odds.
That gives the *visits* of each state, which are the gradient for what the state emits.
"""

from typing import NamedTuple

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._engine.labelling.logspace import NEVER


class Labels(NamedTuple):
    """What the steps need to know of each place, `(batch, places)`."""

    has_token: Tensor
    may_skip: Tensor  # Whether the next token differs
    is_end: Tensor

    @classmethod
    def of(cls, classes: Tensor, lengths: Tensor) -> "Labels":
        place, last = ops.arange(ops.shape(classes)[1], dtype="int32"), ops.expand_dims(lengths, 1)
        differs = ops.not_equal(classes, _of_next(classes))
        return cls((place > 0) & (place <= last), differs, ops.equal(place, last))

    def emitted(self, scores: Tensor, valid: Tensor) -> Tensors:
        """The blank's and the tokens' part of scores `(time, batch, places)`.

        Padding is a certain blank, so it changes no total.
        """
        possible = ops.expand_dims(valid, 2) & self.has_token
        return masking.fill(scores[:, :, :1], valid), masking.fill(scores, possible, NEVER)


class Ways(NamedTuple):
    """The log-sum of the alignments so far, by the state in which they end."""

    token: Tensor  # (batch, places)
    blank: Tensor
    offset: Tensor  # (batch, 1), taken out of both so that long rows lose no precision

    @classmethod
    def start(cls, labels: Labels, dtype: str) -> "Ways":
        zeros = ops.zeros_like(labels.is_end, dtype)
        return cls(zeros + NEVER, _of_previous(zeros + NEVER, 0), zeros[:, :1])

    def rescaled(self) -> "Ways":
        peak = native.peak(ops.maximum(self.token, self.blank))
        return Ways(self.token - peak, self.blank - peak, self.offset + peak)

    def end(self, labels: Labels) -> tuple[Tensor, Tensors]:
        """The total of each label, and the visits from which the way back starts."""
        either, odds = _merge(self.token, self.blank)
        total = ops.sum(masking.fill(either, labels.is_end), axis=1) + self.offset[:, 0]
        return total, _split(ops.cast(labels.is_end, odds.dtype), odds)


def step(labels: Labels, ways: Ways, emitted: Tensors) -> tuple[Ways, Tensors]:
    either, blank_odds = _merge(ways.token, ways.blank)
    leaving = native.where(labels.may_skip, either, ways.blank)
    token, token_odds = _merge(ways.token, _of_previous(leaving, NEVER))
    return Ways(token + emitted[1], either + emitted[0], ways.offset), (blank_odds, token_odds)


def step_back(labels: Labels, visits: Tensors, odds: Tensors) -> tuple[Tensors, Tensors]:
    """The visits of tokens and blanks one step earlier, and those of this step's tokens."""
    stayed, entered = _split(visits[0], odds[1])
    leaving = _of_next(entered)
    token, blank = _split(visits[1] + masking.fill(leaving, labels.may_skip), odds[0])
    return (token + stayed, blank + masking.fill(leaving, ~labels.may_skip)), visits[:1]


def _merge(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the sum of two ways, and that of the odds for the second."""
    odds = second - first
    # At a tie, `maximum` and `abs` would give wrong derivatives.
    larger, gap = native.where(odds > 0, second, first), native.where(odds > 0, -odds, odds)
    return larger + native.log(1 + native.exp(gap)), odds


def _split(visits: Tensor, odds: Tensor) -> tuple[Tensor, Tensor]:
    second = visits / (1 + native.exp(-odds))
    return visits - second, second


def _of_previous(x: Tensor, first: float) -> Tensor:
    return ops.concatenate([ops.zeros_like(x[:, :1]) + first, x[:, :-1]], axis=1)


def _of_next(x: Tensor) -> Tensor:
    return masking.extend(x[:, 1:], 1)
