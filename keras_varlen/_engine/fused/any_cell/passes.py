"""The forward and backward passes for any cell: loops over the chunks in use.

Autodiff through a loop would make a gradient of every weight at every step. Here the
backward pass has two phases for each chunk. The first steps back through it, and
differentiates only for the state. That gives every slot the gradient of its results. The
second calls the cell once on all slots as one batch, and takes the gradients of the
weights, the constants and the inputs from that, in a few large matmuls.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.sums import cast_like, new_totals
from keras_varlen._core.values import is_float, pick, replaced
from keras_varlen._engine.fused.any_cell.kernels import Kernels
from keras_varlen._engine.fused.any_cell.step import Operands
from keras_varlen._engine.fused.equations import Tensors
from keras_varlen._engine.fused.layouts import Lanes

# A chunk's size follows from the widest tensor of a step, taken to be that of an LSTM's gates.
_GATES_PER_STATE = 2


class Fixed(NamedTuple):
    """The arguments of a pass that have no gradient."""

    operands: Operands  # All operands. The pass's first argument replaces their floats.
    mask: Tensor
    like: Tensors  # (0, size): an empty tensor with each output's size and dtype


def build(
    kernels: Kernels, reverse: bool, reference: Callable[..., Nest] | None
) -> Callable[..., Nest]:
    """A differentiable function from the float operands and `Fixed` to outputs and state."""
    infer, forward = (
        functools.partial(_forward, kernels, reverse, saves) for saves in (False, True)
    )
    backward = functools.partial(_backward, kernels)
    return xla.with_gradient(lambda *args: infer(*args)[0], forward, backward, reference)


def _arrange(kernels: Kernels, floats: Operands, fixed: Fixed) -> tuple[Lanes, Operands]:
    operands = Operands(*map(replaced, fixed.operands, kernels.floats, floats))
    layout = Lanes(fixed.mask, _GATES_PER_STATE * sum(s.shape[1] for s in operands.state))
    return layout, operands._replace(
        state=layout.table(operands.state), rows=layout.table(operands.rows)
    )


def _forward(
    kernels: Kernels, reverse: bool, saves: bool, floats: Operands, fixed: Fixed
) -> tuple[Nest, Nest]:
    layout, operands = _arrange(kernels, floats, fixed)
    plan, kernel = (
        layout.plan(fixed.mask, False, reverse),
        kernels.forward if saves else kernels.infer,
    )

    def body(index: Tensor, carry: Nest) -> Nest:
        table, sinks, stores = carry
        chunk, position = layout.chunk(plan, index)
        x = tuple(layout.take(x, position) for x in operands.x)
        table, outputs, saved = kernel(operands._replace(x=x, state=table), chunk, fixed.like)
        return (
            table,
            tuple(layout.put(s, index, position, y) for s, y in zip(sinks, outputs, strict=True)),
            tuple(xla.store(s, index, x) for s, x in zip(stores, saved, strict=True)),
        )

    count = ops.shape(plan.source)[0]
    sinks = tuple(layout.new_sink(plan, ops.shape(y)[1], y.dtype) for y in fixed.like)
    stores = tuple(
        xla.new_store(count, (layout.slots, s.shape[1]), s.dtype) for s in operands.state if saves
    )
    table, sinks, stores = xla.repeat(plan.chunks, body, (operands.state, sinks, stores))
    pairs = zip(sinks, fixed.like, strict=True)
    outputs = tuple(layout.drain(plan, sink, ops.shape(y)[1], y.dtype) for sink, y in pairs)
    return (outputs, layout.from_table(table)), (plan, stores)


def _backward(
    kernels: Kernels, floats: Operands, fixed: Fixed, kept: Nest, d_result: Nest
) -> Operands:
    (layout, operands), (plan, stores) = _arrange(kernels, floats, fixed), kept
    d_outputs = [d for d, y in zip(d_result[0], fixed.like, strict=True) if is_float(y.dtype)]

    def body(done: Tensor, carry: Nest) -> Nest:
        d_table, sinks, totals = carry
        index = plan.chunks - 1 - done
        chunk, position = layout.chunk(plan, index)
        given = operands._replace(
            x=tuple(layout.take(x, position) for x in operands.x),
            state=tuple(
                xla.load(store, index, (layout.slots, s.shape[1]), s.dtype)
                for store, s in zip(stores, operands.state, strict=True)
            ),
        )
        d_chunk = tuple(layout.take(d, position) for d in d_outputs)
        if kernels.is_noisy:
            d_table, d_x, totals = kernels.backward(given, chunk, d_chunk, d_table, totals)
        else:
            d_table, d_new, _ = kernels.backward(given, chunk, d_chunk, d_table, ())
            d_x, totals = kernels.gradients(given, chunk.row, d_chunk, d_new, totals)
        pairs = zip(sinks, d_x, strict=True)
        return d_table, tuple(layout.put(s, index, position, d) for s, d in pairs), totals

    shared = *pick(operands.rows, kernels.floats.rows), *floats.variables
    start = (
        layout.table(pick(d_result[1], kernels.floats.state)),
        tuple(layout.new_sink(plan, x.shape[2], x.dtype) for x in floats.x),
        new_totals(shared),
    )
    d_table, sinks, totals = xla.repeat(plan.chunks, body, start)
    totals, count = cast_like(totals, shared), len(floats.rows)
    return Operands(
        tuple(
            layout.drain(plan, s, x.shape[2], x.dtype) for s, x in zip(sinks, floats.x, strict=True)
        ),
        layout.from_table(d_table),
        layout.from_table(totals[:count]),
        totals[count:],
    )
