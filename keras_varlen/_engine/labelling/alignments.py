"""The sum over a label's CTC alignments, and its gradient.

Each *place* of a label has two states: a token, and the blank after it. Place 0 has only its
blank. In one step, an alignment stays in its state or follows an arrow:

    blank 0 --> token 1 --> blank 1 --> token 2 --> blank 2
                   '-----------------------^  if the two tokens differ

The forward pass adds up the ways into each state, in logarithms, and keeps the *odds* between
them. The backward pass starts with a probability of 1 at the end, and splits it by those odds.
That gives the *visits* of each state, which are the gradient for what the state emits.

Only a *chunk* of steps is compiled, whose shape does not depend on the width of the batch. A CPU
takes the rows in *groups* of similar length, and each group ends with its longest row.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from keras import ops, tree

from keras_varlen._backend import native, staged, target, xla
from keras_varlen._backend.types import Nest, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32
from keras_varlen._engine.labelling.logspace import NEVER
from keras_varlen._engine.pieces import can_round, in_pieces, pieces, power_of_two, resized, sized

_CHUNK = 32
_UNROLLED = 4  # The steps in a turn of an accelerator's loop. A CPU is fastest with one.
_GROUP_TOKENS = 512  # The room for tokens in a group. With less, a step is mostly overhead.
_FEWEST_TOKENS = 8  # Outside XLA, shorter labels share one compile.


class _Labels(NamedTuple):
    """What the steps need to know of each place, `(batch, places)`."""

    has_token: Tensor
    may_skip: Tensor  # Whether the next token differs
    is_end: Tensor

    @classmethod
    def of(cls, classes: Tensor, lengths: Tensor) -> "_Labels":
        place, last = ops.arange(ops.shape(classes)[1], dtype="int32"), ops.expand_dims(lengths, 1)
        differs = ops.not_equal(classes, _of_next(classes))
        return cls((place > 0) & (place <= last), differs, ops.equal(place, last))

    def emitted(self, scores: Tensor, valid: Tensor) -> Tensors:
        """The blank's and the tokens' part of scores `(time, batch, places)`.

        Padding is a certain blank, so it changes no total.
        """
        possible = ops.expand_dims(valid, 2) & self.has_token
        return masking.fill(scores[:, :, :1], valid), masking.fill(scores, possible, NEVER)


class _Ways(NamedTuple):
    """The log-sum of the alignments so far, by the state in which they end."""

    token: Tensor  # (batch, places)
    blank: Tensor
    offset: Tensor  # (batch, 1), taken out of both so that long rows lose no precision

    @classmethod
    def start(cls, labels: _Labels, dtype: str) -> "_Ways":
        zeros = ops.zeros_like(labels.is_end, dtype)
        return cls(zeros + NEVER, _of_previous(zeros + NEVER, 0), zeros[:, :1])

    def rescaled(self) -> "_Ways":
        peak = native.peak(ops.maximum(self.token, self.blank))
        return _Ways(self.token - peak, self.blank - peak, self.offset + peak)

    def end(self, labels: _Labels) -> tuple[Tensor, Tensors]:
        """The total of each label, and the visits from which the way back starts."""
        either, odds = _merge(self.token, self.blank)
        total = ops.sum(masking.fill(either, labels.is_end), axis=1) + self.offset[:, 0]
        return total, _split(ops.cast(labels.is_end, odds.dtype), odds)


def _step(labels: _Labels, ways: _Ways, emitted: Tensors) -> tuple[_Ways, Tensors]:
    either, blank_odds = _merge(ways.token, ways.blank)
    leaving = native.where(labels.may_skip, either, ways.blank)
    token, token_odds = _merge(ways.token, _of_previous(leaving, NEVER))
    return _Ways(token + emitted[1], either + emitted[0], ways.offset), (blank_odds, token_odds)


def _step_back(labels: _Labels, visits: Tensors, odds: Tensors) -> tuple[Tensors, Tensors]:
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


class _Targets(NamedTuple):
    steps: Tensor
    classes: Tensor  # (batch, places): the blank, and then the tokens
    lengths: Tensor


class _Emissions(NamedTuple):
    # A step's best class scores exactly 0. Its log-probability could be lost in a large sum.
    scores: Tensor  # (batch, classes, time)
    chances: Tensor
    excess: Tensor  # (batch,): an alignment's scores less its log-probability
    is_fixed: Tensor  # The logits that have no gradient

    @classmethod
    def of(cls, logits: Tensor, rows: _Targets) -> "_Emissions":
        valid = masking.first_steps(rows.steps, ops.shape(logits)[1])
        is_fixed = ops.expand_dims(~valid, 2) | (logits < NEVER)
        logits = native.where(is_fixed, masking.constant(NEVER, logits), logits)
        scores = ops.swapaxes(logits - native.peak(logits), 1, 2)
        powers = native.exp(scores)
        sums = ops.sum(powers, axis=1)
        excess = ops.sum(masking.fill(native.log(sums), valid), axis=1)
        return cls(scores, powers / ops.expand_dims(sums, 1), excess, is_fixed)


def log_likelihood(
    logits: Tensor, steps: Tensor, tokens: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The log-probability of each row's label. Both are padded on the right, and not empty."""
    classes = ops.concatenate([ops.zeros_like(tokens[:, :1]) + blank, tokens], axis=1)
    logits, rows = at_least_float32(logits), _Targets(steps, classes, lengths)
    if target.runtime() or native.xla_obstacle() or not can_round(ops.shape(logits)):
        return _by_autodiff(logits, rows)
    return xla.with_slope(_by_hand, _by_autodiff, logits, rows)


@staged
def _by_autodiff(logits: Tensor, rows: _Targets) -> Tensor:
    """The totals from a plain loop, for other runtimes and for second derivatives."""
    labels = _Labels.of(rows.classes, rows.lengths)

    def advance(ways: _Ways, emitted: Tensors) -> tuple[_Ways, Tensors]:
        return _step(labels, ways.rescaled(), emitted)[0], ()

    softmax = _Emissions.of(logits, rows)
    emitted = labels.emitted(*_time_first(native.take_steps(softmax.scores, rows.classes), rows))
    ways, _ = native.scan(advance, _Ways.start(labels, logits.dtype), emitted, (), [])
    return ways.end(labels)[0] - softmax.excess


@staged
def _by_hand(logits: Tensor, rows: _Targets) -> tuple[Tensor, Tensor]:
    """The totals, and their gradients: each class's visits less its probability."""
    if not xla.shapes_are_static():  # The kernels then compile for a few sizes only.
        width = power_of_two(ops.maximum(ops.max(rows.lengths), _FEWEST_TOKENS))
        rows = rows._replace(classes=resized(rows.classes, width + 1, 1))
    scores, chances, excess, is_fixed = _Emissions.of(logits, rows)
    totals, visits = _in_groups(native.take_steps(scores, rows.classes), rows)
    [by_class] = xla.vjp(lambda x: native.take_steps(x, rows.classes), (scores,), visits)
    slope = ops.swapaxes(by_class - chances, 1, 2)
    return totals - excess, native.where(is_fixed, masking.constant(0, slope), slope)


def _in_groups(scores: Tensor, rows: _Targets) -> tuple[Tensor, Tensor]:
    """The totals, and the visits, of scores `(batch, places, time)`."""
    batch, places, time = ops.shape(scores)
    size = batch if xla.shapes_are_static() else power_of_two(batch)
    if native.on_accelerator() or xla.may_shard():
        totals, visits = _in_chunks(*tree.map_structure(lambda x: resized(x, size), (scores, rows)))
        return totals[:batch], visits[:batch]

    def group(carry: Nest, members: Tensors) -> tuple[Nest, Tensors]:
        own = tree.map_structure(lambda x: xla.take_rows(x, members[0][:, 0]), (scores, rows))
        return carry, tuple(ops.reshape(y, (size, 1, -1)) for y in _in_chunks(*own))

    most = pieces(_GROUP_TOKENS, places - 1)
    size = (
        pieces(batch, pieces(batch, most)) if xla.shapes_are_static() else ops.minimum(size, most)
    )
    count, order = pieces(batch, size), ops.cast(ops.argsort(-rows.steps), "int32")
    # The shortest row fills the last group.
    members = ops.take(order, ops.minimum(ops.arange(count * size, dtype="int32"), batch - 1))
    like = sized(1, scores.dtype), sized(places * time, scores.dtype)
    _, found = in_pieces(group, (), (ops.expand_dims(members, 1),), like, size, count, False)
    totals, visits = (xla.take_rows(y, ops.argsort(order)) for y in found)
    return totals[:, 0, 0], ops.reshape(visits, (batch, places, time))


def _in_chunks(scores: Tensor, rows: _Targets) -> tuple[Tensor, Tensor]:
    time, labels = ops.shape(scores)[2], _Labels.of(rows.classes, rows.lengths)
    count = room = pieces(ops.maximum(ops.max(rows.steps), 1), _CHUNK)
    if xla.shapes_are_static():
        room = pieces(time, _CHUNK)
        count = room if native.on_accelerator() else count  # A fixed count needs no host.
    kernels = _kernels(_UNROLLED if native.on_accelerator() else 1)
    forward, backward = (functools.partial(kernel, labels) for kernel in kernels)

    x = _time_first(resized(scores, room * _CHUNK, 2), rows)
    ways = _Ways.start(labels, scores.dtype)
    ways, odds = in_pieces(forward, ways, x, ways[:2], _CHUNK, count, False)
    totals, last = ways.end(labels)
    _, [visits] = in_pieces(backward, last, odds, last[:1], _CHUNK, count, True)
    return totals, resized(ops.transpose(visits, (1, 2, 0)), time, 2)


@functools.cache
def _kernels(unrolled: int) -> tuple[Callable[..., Nest], ...]:
    def scan(step: Callable[..., Nest], carry: Nest, x: Tensors, like: Tensors, back: bool) -> Nest:
        turn = functools.partial(xla.unrolled, step, reverse=back)
        return in_pieces(turn, carry, x, like, unrolled, _CHUNK // unrolled, back)

    def ctc_forward(labels: _Labels, ways: _Ways, chunk: Tensors) -> tuple[_Ways, Tensors]:
        step = functools.partial(_step, labels)
        return scan(step, ways.rescaled(), labels.emitted(*chunk), ways[:2], False)

    def ctc_backward(labels: _Labels, visits: Tensors, odds: Tensors) -> tuple[Tensors, Tensors]:
        step = functools.partial(_step_back, labels)
        visits, [tokens] = scan(step, visits, odds, visits[:1], True)
        blanks = 1 - ops.sum(tokens[:, :, 1:], axis=2, keepdims=True)
        return visits, (ops.concatenate([blanks, tokens[:, :, 1:]], axis=2),)

    return xla.jit(ctc_forward), xla.jit(ctc_backward)


def _time_first(scores: Tensor, rows: _Targets) -> Tensors:
    """The scores as `(time, batch, places)`, and their mask."""
    valid = masking.first_steps(rows.steps, ops.shape(scores)[2])
    return ops.transpose(scores, (2, 0, 1)), ops.transpose(valid)
