"""The messages of a chain: for each step and tag, the score of the ways to arrive there.

Each step subtracts its maximum before it passes a message on, so long rows lose no precision.
The scores are `(batch, time, tags)`, finite, and padded on the right.
"""

import functools
from collections.abc import Callable

import keras
from keras import ops

from keras_varlen._backend import LOOPS_WAIT_FOR_HOST, XLA_BRANCHES_TO_LOOPS, native, target
from keras_varlen._backend.types import Nest, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._core.masking import Prefix
from keras_varlen._core.values import is_float
from keras_varlen._engine.labelling import logspace
from keras_varlen._engine.pieces import sized
from keras_varlen._engine.recurrent.fused import layout_for
from keras_varlen._engine.recurrent.fused.any_kernels import AnyKernels
from keras_varlen._engine.recurrent.fused.recurrence import BatchSteps, Layout, Operands
from keras_varlen._engine.recurrent.packed import Packing

# From these numbers of tags on, a step's arithmetic costs more than leaving out the ended rows.
_MANY_FOR_PAIRS, _MANY_FOR_PRODUCTS = 24, 128
# Terms below 1e-38 underflow, which a sum above exp(-60) does not feel. The least sum keeps
# the logarithm of a smaller one, and its gradient, finite.
_SAFE_LOG_SUM, _LEAST_SUM = -60, 1e-35

Step = Callable[..., Tensor]
"""`step(x, state, *shared)` returns the next state. It reads only its arguments."""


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
    if target.runtime() or not can_choose or native.rounds_matmuls() or _is_fused():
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


def _by_pairs(step: Step, scores: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    if XLA_BRANCHES_TO_LOOPS:
        # XLA allocates what a branch saves for its gradient even if the branch is not taken.
        step = keras.remat(step)
    return _run(step, scores, lengths, (ops.transpose(transitions),), _MANY_FOR_PAIRS)


def _run(step: Step, scores: Tensor, lengths: Tensor, shared: Tensors, many: int) -> Tensor:
    """The message that each step passes on."""
    start, shrink = ops.zeros_like(scores[:, 0]), scores.shape[2] >= many
    return accumulate(step, scores, lengths, start, shared, shrink)


def _is_fused() -> bool:
    """Whether the steps run in the fused engine's kernels, which never wait for the host."""
    is_here = LOOPS_WAIT_FOR_HOST and not target.runtime()
    return is_here and native.on_accelerator() and not native.xla_obstacle()


def accumulate(
    step: Step, x: Tensor, lengths: Tensor, start: Tensor, shared: Tensors, shrink: bool = False
) -> Tensor:
    """Runs `step` along `x` differentiably, and returns the state after each step.

    `x` is `(batch, time, features)`, padded on the right with finite values, and neither axis is
    empty. `start` is `(batch, size)`. What the result holds beyond a row's length is arbitrary.
    `shared` are the values that all rows and steps read.

    Where shapes may vary, the loop ends with the longest row. With `shrink`, it also leaves
    out the rows that have ended. That pays if a step is costly.
    """
    (batch, time), operands = ops.shape(x)[:2], Operands((x,), (start,), (), shared)
    if _is_fused():
        states = _fused(step, operands, masking.first_steps(lengths, time))
    elif native.shapes_are_static() or target.runtime():
        states = _every_row(step, operands)
    elif shrink:
        packing = Packing(Prefix(lengths, None, None), time)
        packed, _ = native.shrinking_scan(
            lambda x, state: (step(x, *state, *shared),),
            packing.pack(x),
            packing.running,
            (packing.sort(start),),
        )
        states = packing.unpack(packed)
    else:
        longest = ops.maximum(ops.max(lengths), 1)
        states = _every_row(step, operands._replace(x=(x[:, :longest],)))
        states = masking.extend(states, time - longest)
    return ops.reshape(states, (batch, time, ops.shape(start)[1]))


def _every_row(step: Step, operands: Operands) -> Tensor:
    (x,), (start,), _, shared = operands

    def advance(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        state = step(x, state, *shared)
        return state, state

    return ops.swapaxes(native.scan(advance, start, ops.swapaxes(x, 0, 1), start, [])[1], 0, 1)


def _fused(step: Step, operands: Operands, mask: Tensor) -> Tensor:
    def reference(operands: Operands, *_: Nest) -> Nest:
        states = _every_row(step, operands)
        return (masking.fill(states, mask),), (masking.take_last(states, mask),)

    [start], kernels = operands.state, _kernels(step, len(operands.variables), layout_for(mask))
    args = operands, BatchSteps.of(mask, [False]), (sized(ops.shape(start)[1], start.dtype),)
    [states], _ = kernels(*args, reference) if is_float(start.dtype) else kernels.infer(*args)
    return states


@functools.cache
def _kernels(step: Step, shared: int, layout: Layout) -> AnyKernels:
    def as_cell(operands: Operands, turn: Tensor) -> tuple[Tensors, Tensors]:
        state = step(*operands.x, *operands.state, *operands.variables)
        return (state,), (state,)

    return AnyKernels(as_cell, Operands((0,), (0,), (), tuple(range(shared))), False, layout)
