"""The messages of a chain: for each step and tag, the score of the ways to arrive there.

Each step subtracts its maximum before it passes a message on, so long rows lose no precision.
The scores are `(batch, time, tags)`, finite, and padded on the right.
"""

import keras
from keras import ops

from keras_varlen._backend import XLA_BRANCHES_TO_LOOPS, native, target
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._engine.labelling import logspace, recursion

# From these numbers of tags on, a step's arithmetic costs more than leaving out the ended rows.
_MANY_FOR_PAIRS, _MANY_FOR_PRODUCTS = 24, 128
# Terms below 1e-38 underflow, which a sum above exp(-60) does not feel. The least sum keeps
# the logarithm of a smaller one, and its gradient, finite.
_SAFE_LOG_SUM, _LEAST_SUM = -60, 1e-35


def maxima(scores: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """The score of the best way."""
    return masking.previous(_by_pairs(_best_pair, scores, transitions, lengths))


def totals(scores: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """The logarithm of the sum over all ways.

    A matmul of exponentials is several times as fast as an exponential for each pair of tags.
    It is exact unless all ways to some tag underflow, so a batch in which they do takes the pairs.
    Where the graph cannot make that choice, where matmuls are rounded, and in the fused engine's
    kernels, all batches take them.
    """

    def by_pairs() -> Tensor:
        return _by_pairs(_all_pairs, scores, transitions, lengths)

    can_choose = XLA_BRANCHES_TO_LOOPS or not native.shapes_are_static()
    if target.runtime() or not can_choose or native.rounds_matmuls() or recursion.is_fused():
        return masking.previous(by_pairs())
    offsets = native.peak(ops.transpose(transitions))[:, 0]
    shared = ops.exp(transitions - offsets), offsets
    found = _run(_product, scores, lengths, shared, _MANY_FOR_PRODUCTS)
    padding = ~masking.first_steps(lengths, ops.shape(scores)[1])
    is_exact = ops.all(ops.all(found - offsets > _SAFE_LOG_SUM, axis=2) | padding)
    return masking.previous(ops.cond(is_exact, lambda: found, by_pairs))


def _product(score: Tensor, message: Tensor, factors: Tensor, offsets: Tensor) -> Tensor:
    here = score + message
    sums = native.exp(here - native.peak(here)) @ factors + _LEAST_SUM
    # The second derivative of a plain logarithm, 1 / sums**2, would overflow.
    scale = native.stop_gradient(sums)
    return native.log(sums / scale) + (native.log(scale) + offsets)


def _pairs(score: Tensor, message: Tensor, arriving: Tensor) -> Tensor:
    """`(batch, next, previous)`, as `arriving` is `(next, previous)`."""
    here = score + message
    return native.expand_dims(here - native.peak(here), 1) + arriving


def _best_pair(*operands: Tensor) -> Tensor:
    return native.peak(_pairs(*operands))[..., 0]


def _all_pairs(*operands: Tensor) -> Tensor:
    return logspace.total(_pairs(*operands))


def _by_pairs(step: recursion.Step, scores: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    if XLA_BRANCHES_TO_LOOPS:
        # XLA allocates what a branch saves for its gradient even if the branch is not taken.
        step = keras.remat(step)
    return _run(step, scores, lengths, (ops.transpose(transitions),), _MANY_FOR_PAIRS)


def _run(
    step: recursion.Step, scores: Tensor, lengths: Tensor, shared: tuple[Tensor, ...], many: int
) -> Tensor:
    """The message that each step passes on."""
    start, shrink = ops.zeros_like(scores[:, 0]), scores.shape[2] >= many
    return recursion.accumulate(step, scores, lengths, start, shared=shared, shrink=shrink)
