"""The sum over a label's CTC alignments, with a hand-written gradient.

Place `i` of a label has two states: the blank before token `i`, and that token. The place after
the last token has only its blank. In one step, an alignment stays or follows an arrow:

    blank 0 --> token 0 --> blank 1 --> token 1 --> blank 2
                   '-----------------------^  if the two tokens differ

The forward pass adds up the ways into each state, in logarithms, and keeps the *odds* between
them. The backward pass starts with a probability of 1 at the end, and splits it by those odds.
That gives the *visits* of each state, which are the gradient for what it emits.

Both passes compile a chunk of steps, whose shape is the same for any width of the batch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_varlen._backend import native, staged, target, xla
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import masking
from keras_varlen._engine.labelling import logspace
from keras_varlen._engine.recurrent.fused.rows import in_pieces
from keras_varlen._engine.recurrent.fused.slots import Tensors, power_of_two, sized

_CHUNK = 32
_UNROLLED = 4  # The steps in a turn of an accelerator's loop. A CPU is fastest with one.
_FEWEST_TOKENS = 16  # Outside XLA, shorter labels share one compile.


class Labels(NamedTuple):
    """Each field is `(batch, places)`."""

    tokens: Tensor
    has_token: Tensor
    may_skip: Tensor  # Whether the token differs from the one before it
    is_end: Tensor

    @classmethod
    def of(cls, tokens: Tensor, lengths: Tensor) -> "Labels":
        tokens, lengths = masking.extend(tokens, 1), ops.expand_dims(lengths, 1)
        place = ops.arange(ops.shape(tokens)[1], dtype="int32")
        differs = ops.not_equal(tokens, masking.previous(tokens))
        return cls(tokens, place < lengths, differs, ops.equal(place, lengths))


class Ways(NamedTuple):
    """The log-probability of the steps so far, by the state in which they end."""

    blank: Tensor  # (batch, places)
    token: Tensor
    offset: Tensor  # (batch, 1), taken out of both so that long rows lose no precision

    @classmethod
    def start(cls, labels: Labels, dtype: str) -> "Ways":
        zeros = ops.zeros_like(labels.tokens, dtype)
        never = zeros + logspace.NEVER
        return cls(ops.concatenate([zeros[:, :1], never[:, 1:]], axis=1), never, zeros[:, :1])

    def rescaled(self) -> "Ways":
        peak = native.peak(ops.maximum(self.blank, self.token))
        return Ways(self.blank - peak, self.token - peak, self.offset + peak)

    def before_tokens(self) -> tuple[Tensor, Tensor]:
        """The ways that end in a place's blank or in the token before it, and the latter's odds."""
        never = ops.zeros_like(self.offset) + logspace.NEVER
        return _merge(self.blank, ops.concatenate([never, self.token[:, :-1]], axis=1))

    def total(self, labels: Labels) -> Tensor:
        ends = masking.fill(self.before_tokens()[0], labels.is_end)
        return ops.sum(ends, axis=1) + self.offset[:, 0]


def _merge(stay: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the sum of two ways, and that of the odds for `move`."""
    odds = move - stay
    # At a tie, `maximum` and `abs` would give wrong derivatives.
    larger, gap = native.where(odds > 0, move, stay), native.where(odds > 0, -odds, odds)
    return larger + native.log(1 + native.exp(gap)), odds


def _split(visits: Tensor, odds: Tensor) -> tuple[Tensor, Tensor]:
    """The visits that stayed, and those that moved."""
    moved = visits * ops.sigmoid(odds)
    return visits - moved, moved


def _step(labels: Labels, ways: Ways, emitted: Tensors) -> tuple[Ways, Tensors]:
    either, blank_odds = ways.before_tokens()
    token, token_odds = _merge(ways.token, native.where(labels.may_skip, either, ways.blank))
    return Ways(either + emitted[0], token + emitted[1], ways.offset), (blank_odds, token_odds)


def _step_back(labels: Labels, visits: Tensors, odds: Tensors) -> tuple[Tensors, Tensors]:
    stayed, entered = _split(visits[1], odds[1])
    blank, token = _before_tokens_back(visits[0] + masking.fill(entered, labels.may_skip), odds[0])
    return (blank + masking.fill(entered, ~labels.may_skip), token + stayed), visits[1:]


def _before_tokens_back(visits: Tensor, odds: Tensor) -> Tensors:
    blank, token = _split(visits, odds)
    return blank, masking.extend(token[:, 1:], 1)


def _emitted(logits: Tensor, valid: Tensor, labels: Labels, blank: int) -> Tensors:
    """The log-probability of the blank and of each token. Padding is surely a blank.

    Here and below, time is the first axis.
    """
    scores = logspace.normalized(logspace.finite(masking.fill(logits, valid)))
    tokens = native.take_steps(ops.transpose(scores, (1, 2, 0)), labels.tokens)
    possible = ops.expand_dims(valid, 2) & labels.has_token
    return (
        masking.fill(scores[:, :, blank : blank + 1], valid),
        masking.fill(ops.transpose(tokens, (2, 0, 1)), possible, logspace.NEVER),
    )


def _in_turns(
    step: Callable[..., Nest], carry: Nest, x: Tensors, like: Tensors, size: int, reverse: bool
) -> tuple[Nest, Tensors]:
    turn = functools.partial(xla.unrolled, step, reverse=reverse)
    return in_pieces(turn, carry, x, like, size, x[0].shape[0] // size, reverse)


@functools.cache
def _kernels(blank: int, unrolled: int) -> tuple[Callable[..., Nest], ...]:
    def ctc_forward(labels: Labels, ways: Ways, chunk: Tensors) -> tuple[Ways, Tensors]:
        (logits, valid), step = chunk, functools.partial(_step, labels)
        emitted = _emitted(logits, valid, labels, blank)
        return _in_turns(step, ways.rescaled(), emitted, ways[:2], unrolled, False)

    def ctc_backward(labels: Labels, visits: Tensors, chunk: Tensors) -> tuple[Tensors, Tensors]:
        (logits, valid, *odds), step = chunk, functools.partial(_step_back, labels)
        visits, [tokens] = _in_turns(step, visits, tuple(odds), visits[1:], unrolled, True)
        d_emitted = 1 - ops.sum(tokens, axis=2, keepdims=True), tokens
        return visits, xla.vjp(lambda x: _emitted(x, valid, labels, blank), (logits,), d_emitted)

    return xla.jit(ctc_forward), xla.jit(ctc_backward)


def _in_chunks(logits: Tensor, given: Tensors, blank: int) -> Nest:
    (steps, tokens, lengths), (batch, time, classes) = given, ops.shape(logits)
    rows, longest = batch, time
    if not xla.shapes_are_static():  # The kernels then compile for a few sizes only.
        rows, longest = power_of_two(batch), ops.maximum(ops.max(steps), 1)
        width = power_of_two(ops.maximum(ops.max(lengths), _FEWEST_TOKENS))
        tokens = _resized(tokens, rows, width)
        steps, lengths = _resized(steps, rows), _resized(lengths, rows)
    count, labels = (longest + _CHUNK - 1) // _CHUNK, Labels.of(tokens, lengths)
    x = (
        ops.swapaxes(_resized(logits, rows, count * _CHUNK), 0, 1),
        ops.transpose(masking.first_steps(steps, count * _CHUNK)),
    )
    kernels = _kernels(blank, _UNROLLED if native.on_accelerator() else 1)
    forward, backward = (functools.partial(kernel, labels) for kernel in kernels)

    ways = Ways.start(labels, logits.dtype)
    ways, odds = in_pieces(forward, ways, x, ways[:2], _CHUNK, count, False)
    total = masking.crop(ways.total(labels), (batch,))
    visits = _before_tokens_back(ops.cast(labels.is_end, logits.dtype), ways.before_tokens()[1])
    like = (sized(classes, logits.dtype),)
    _, [slope] = in_pieces(backward, visits, (*x, *odds), like, _CHUNK, count, True)
    return total, _resized(ops.swapaxes(slope, 0, 1), batch, time)


def _resized(x: Tensor, *sizes: Size) -> Tensor:
    """Cuts the leading axes to `sizes`, or appends zeros."""
    x = x[tuple(slice(size) for size in sizes)]
    missing = [(0, size - now) for size, now in zip(sizes, ops.shape(x), strict=False)]
    return native.pad(x, missing + [(0, 0)] * (len(x.shape) - len(sizes)))


def _by_autodiff(logits: Tensor, given: Tensors, blank: int) -> Tensor:
    steps, labels = given[0], Labels.of(*given[1:])
    valid = ops.transpose(masking.first_steps(steps, ops.shape(logits)[1]))

    def advance(ways: Ways, emitted: Tensors) -> tuple[Ways, Tensors]:
        return _step(labels, ways.rescaled(), emitted)[0], ()

    emitted = _emitted(ops.swapaxes(logits, 0, 1), valid, labels, blank)
    return native.scan(advance, Ways.start(labels, logits.dtype), emitted, (), [])[0].total(labels)


@staged
def log_likelihood(
    logits: Tensor, steps: Tensor, tokens: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The log-probability of each row's label. Both are padded on the right, and not empty."""
    given, reference = (steps, tokens, lengths), functools.partial(_by_autodiff, blank=blank)
    # JAX's symbolic sizes, met during export, cannot be cut into chunks.
    known = all(isinstance(n, int) or ops.is_tensor(n) for n in ops.shape(logits))
    if target.runtime() or native.xla_obstacle() or not known:
        return reference(logits, given)
    return xla.with_slope(functools.partial(_in_chunks, blank=blank), reference, logits, given)
