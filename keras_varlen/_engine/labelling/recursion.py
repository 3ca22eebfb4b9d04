"""The loop of a dynamic programme, such as a CRF's forward pass, which has no cell."""

import functools
from collections.abc import Callable

from keras import ops

from keras_varlen._backend import LOOPS_WAIT_FOR_HOST, native, target
from keras_varlen._backend.types import Nest, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._core.masking import Prefix
from keras_varlen._core.values import is_float
from keras_varlen._engine.pieces import sized
from keras_varlen._engine.recurrent.fused import layout_for
from keras_varlen._engine.recurrent.fused.any_kernels import AnyKernels
from keras_varlen._engine.recurrent.fused.recurrence import (
    BatchSteps,
    Layout,
    Operands,
)
from keras_varlen._engine.recurrent.packed import Packing

Step = Callable[..., Tensor]
"""`step(x, state, *shared)` returns the next state. It reads only its arguments."""


def is_fused() -> bool:
    """Whether the steps run in the fused engine's kernels, which never wait for the host."""
    is_here = LOOPS_WAIT_FOR_HOST and not target.runtime()
    return is_here and native.on_accelerator() and not native.xla_obstacle()


def accumulate(
    step: Step,
    x: Tensor,
    lengths: Tensor,
    start: Tensor,
    *,
    shared: Tensors = (),
    shrink: bool = False,
) -> Tensor:
    """Runs `step` along `x` differentiably, and returns the state after each step.

    `x` is `(batch, time, features)`, padded on the right with finite values, and neither axis is
    empty. `start` is `(batch, size)`. What the result holds beyond a row's length is arbitrary.
    `shared` are the values that all rows and steps read.

    Where shapes may vary, the loop ends with the longest row. With `shrink`, it also leaves
    out the rows that have ended. That pays if a step is costly.
    """
    (batch, time), operands = ops.shape(x)[:2], Operands((x,), (start,), (), shared)
    if is_fused():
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
