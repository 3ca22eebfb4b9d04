"""Runs the steps of `ctc_steps.py` over a batch, for CTC's likelihood and its gradient.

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
from keras_varlen._engine.labelling import ctc_steps, logspace
from keras_varlen._engine.labelling.ctc_steps import Labels, Ways
from keras_varlen._engine.pieces import can_round, in_pieces, pieces, power_of_two, resized, sized

_CHUNK = 32
_UNROLLED = 4  # The steps in a turn of an accelerator's loop. A CPU is fastest with one.
_GROUP_TOKENS = 512  # The room for tokens in a group. With less, a step is mostly overhead.
_FEWEST_TOKENS = 8  # Outside XLA, shorter labels share one compile.


class _Rows(NamedTuple):
    steps: Tensor
    classes: Tensor  # (batch, places): the blank, and then the tokens
    lengths: Tensor


class _Softmax(NamedTuple):
    # A step's best class scores exactly 0. Its log-probability could be lost in a large sum.
    scores: Tensor  # (batch, classes, time)
    chances: Tensor
    excess: Tensor  # (batch,): an alignment's scores less its log-probability
    is_fixed: Tensor  # The logits that have no gradient

    @classmethod
    def of(cls, logits: Tensor, rows: _Rows) -> "_Softmax":
        valid = masking.first_steps(rows.steps, ops.shape(logits)[1])
        is_fixed = ops.expand_dims(~valid, 2) | (logits < logspace.NEVER)
        logits = native.where(is_fixed, masking.constant(logspace.NEVER, logits), logits)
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
    logits, rows = at_least_float32(logits), _Rows(steps, classes, lengths)
    if target.runtime() or native.xla_obstacle() or not can_round(ops.shape(logits)):
        return _by_autodiff(logits, rows)
    return xla.with_slope(_by_hand, _by_autodiff, logits, rows)


@staged
def _by_autodiff(logits: Tensor, rows: _Rows) -> Tensor:
    """The totals from a plain loop, for other runtimes and for second derivatives."""
    labels = Labels.of(rows.classes, rows.lengths)

    def advance(ways: Ways, emitted: Tensors) -> tuple[Ways, Tensors]:
        return ctc_steps.step(labels, ways.rescaled(), emitted)[0], ()

    softmax = _Softmax.of(logits, rows)
    emitted = labels.emitted(*_time_first(native.take_steps(softmax.scores, rows.classes), rows))
    ways, _ = native.scan(advance, Ways.start(labels, logits.dtype), emitted, (), [])
    return ways.end(labels)[0] - softmax.excess


@staged
def _by_hand(logits: Tensor, rows: _Rows) -> tuple[Tensor, Tensor]:
    """The totals, and their gradients: each class's visits less its probability."""
    if not xla.shapes_are_static():  # The kernels then compile for a few sizes only.
        width = power_of_two(ops.maximum(ops.max(rows.lengths), _FEWEST_TOKENS))
        rows = rows._replace(classes=resized(rows.classes, width + 1, 1))
    scores, chances, excess, is_fixed = _Softmax.of(logits, rows)
    totals, visits = _in_groups(native.take_steps(scores, rows.classes), rows)
    [by_class] = xla.vjp(lambda x: native.take_steps(x, rows.classes), (scores,), visits)
    slope = ops.swapaxes(by_class - chances, 1, 2)
    return totals - excess, native.where(is_fixed, masking.constant(0, slope), slope)


def _in_groups(scores: Tensor, rows: _Rows) -> tuple[Tensor, Tensor]:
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


def _in_chunks(scores: Tensor, rows: _Rows) -> tuple[Tensor, Tensor]:
    time, labels = ops.shape(scores)[2], Labels.of(rows.classes, rows.lengths)
    count = room = pieces(ops.maximum(ops.max(rows.steps), 1), _CHUNK)
    if xla.shapes_are_static():
        room = pieces(time, _CHUNK)
        count = room if native.on_accelerator() else count  # A fixed count needs no host.
    kernels = _kernels(_UNROLLED if native.on_accelerator() else 1)
    forward, backward = (functools.partial(kernel, labels) for kernel in kernels)

    x, ways = (
        _time_first(resized(scores, room * _CHUNK, 2), rows),
        Ways.start(labels, scores.dtype),
    )
    ways, odds = in_pieces(forward, ways, x, ways[:2], _CHUNK, count, False)
    totals, last = ways.end(labels)
    _, [visits] = in_pieces(backward, last, odds, last[:1], _CHUNK, count, True)
    return totals, resized(ops.transpose(visits, (1, 2, 0)), time, 2)


@functools.cache
def _kernels(unrolled: int) -> tuple[Callable[..., Nest], ...]:
    def scan(step: Callable[..., Nest], carry: Nest, x: Tensors, like: Tensors, back: bool) -> Nest:
        turn = functools.partial(xla.unrolled, step, reverse=back)
        return in_pieces(turn, carry, x, like, unrolled, _CHUNK // unrolled, back)

    def ctc_forward(labels: Labels, ways: Ways, chunk: Tensors) -> tuple[Ways, Tensors]:
        step = functools.partial(ctc_steps.step, labels)
        return scan(step, ways.rescaled(), labels.emitted(*chunk), ways[:2], False)

    def ctc_backward(labels: Labels, visits: Tensors, odds: Tensors) -> tuple[Tensors, Tensors]:
        step = functools.partial(ctc_steps.step_back, labels)
        visits, [tokens] = scan(step, visits, odds, visits[:1], True)
        blanks = 1 - ops.sum(tokens[:, :, 1:], axis=2, keepdims=True)
        return visits, (ops.concatenate([blanks, tokens[:, :, 1:]], axis=2),)

    return xla.jit(ctc_forward), xla.jit(ctc_backward)


def _time_first(scores: Tensor, rows: _Rows) -> Tensors:
    """The scores as `(time, batch, places)`, and their mask."""
    valid = masking.first_steps(rows.steps, ops.shape(scores)[2])
    return ops.transpose(scores, (2, 0, 1)), ops.transpose(valid)
