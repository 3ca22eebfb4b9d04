"""The fused engine's forward and backward passes: loops over the chunks in use.

On TensorFlow these loops stay outside XLA unless the caller compiles them. The
kernels then never see the padded width, and only real steps take memory.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from keras import ops

from keras_varlen._backend import native, session_cache, xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.sums import cast_like, new_totals
from keras_varlen._engine.fused.cells import Constants, Inputs
from keras_varlen._engine.fused.kernels import Kernels, Saving, Weights
from keras_varlen._engine.fused.layouts import Lanes, Layout, Rows
from keras_varlen._engine.fused.projection import Projection


class Pass(NamedTuple):
    """The options that shape a pass."""

    kernels: Kernels
    is_prefix: bool  # Whether each row's valid steps are known to come first
    reverse: bool


def build(options: Pass, is_portable: bool) -> Callable[[Inputs, Constants], Nest]:
    """A differentiable function that returns `(outputs, state)`, both tuples.

    `outputs` is empty unless `kernels.sequences`. Neither batch nor time may be 0. With
    `is_portable`, inference takes the layout that suits the device on which the graph runs.
    """
    # Under XLA a store is filled with zeros up to its worst case. On a CPU that
    # costs more than computing the gates again.
    saving: Saving = "states" if options.kernels.narrow and xla.shapes_are_static() else "gates"

    def infer(inputs: Inputs, constants: Constants) -> Nest:
        def on(options: Pass) -> Nest:
            return _staged(_forward, options, "nothing")(inputs, constants)[0]

        if not is_portable:
            return on(options)
        wide = options._replace(kernels=replace(options.kernels, narrow=False))
        return xla.by_device(lambda: on(options), lambda: on(wide))

    forward, backward = (_staged(each, options, saving) for each in (_forward, _backward))
    return xla.with_gradient(infer, forward, backward)


@session_cache(768)
def _staged(function: Callable[..., Nest], options: Pass, saving: Saving) -> Callable[..., Nest]:
    return xla.staged(functools.partial(function, options, saving))


# TensorFlow keeps each XLA program until the process ends. To forget a kernel there would
# free little, and would make the next model of the same size compile a second copy.
_kernel_cache = session_cache if native.FREES_PROGRAMS else functools.lru_cache


@_kernel_cache(1024)
def _compiled(kernels: Kernels, name: str, *options: Any) -> Callable[..., Nest]:
    """A kernel, compiled once for all layers and directions that have its shapes."""

    def kernel(*args: Nest) -> Nest:
        return getattr(kernels, name)(*options, *args)

    kernel.__name__ = kernel.__qualname__ = f"fused_{name}"
    return xla.jit(kernel)


def _arrange(kernels: Kernels, inputs: Inputs, constants: Constants) -> tuple[Layout, Weights]:
    mask = constants.mask
    layout = Lanes(mask, inputs.kernels[0].shape[1]) if kernels.narrow else Rows(mask)
    first, *recurrent = (
        Projection(kernel, layout.table(masks))
        for kernel, masks in zip(inputs.kernels, constants.dropout, strict=True)
    )
    return layout, Weights(first, tuple(recurrent), inputs.bias)


def _forward(
    options: Pass, saving: Saving, inputs: Inputs, constants: Constants
) -> tuple[Nest, Nest]:
    kernels, dtype = options.kernels, inputs.x.dtype
    layout, weights = _arrange(kernels, inputs, constants)
    plan = layout.plan(constants.mask, options.is_prefix, options.reverse)
    project, steps = _compiled(kernels, "project"), _compiled(kernels, "forward", saving)

    def body(index: Tensor, carry: Nest) -> Nest:
        table, outputs, stores = carry
        chunk, position = layout.chunk(plan, index)
        projected = project(weights, chunk.row, layout.take(inputs.x, position))
        table, chunk_outputs, saved = steps(weights, chunk, projected, table)
        return (
            table,
            tuple(
                layout.put(y, index, position, values)
                for y, values in zip(outputs, chunk_outputs, strict=True)
            ),
            tuple(xla.store(s, index, x) for s, x in zip(stores, saved, strict=True)),
        )

    outputs = (layout.new_sink(plan, kernels.units, dtype),) if kernels.sequences else ()
    stores = tuple(
        xla.new_store(ops.shape(plan.source)[0], (layout.slots, size), dtype)
        for size in kernels.saved_sizes(saving, inputs.state)
    )
    start = layout.table(inputs.state), outputs, stores
    table, outputs, stores = xla.repeat(plan.chunks, body, start)
    result = (
        tuple(layout.drain(plan, y, kernels.units, dtype) for y in outputs),
        layout.from_table(table),
    )
    return result, (plan, stores)


def _backward(
    options: Pass,
    saving: Saving,
    inputs: Inputs,
    constants: Constants,
    kept: Nest,
    d_result: Nest,
) -> Inputs:
    kernels, (plan, stores), dtype = options.kernels, kept, inputs.x.dtype
    layout, weights = _arrange(kernels, inputs, constants)
    transposed = tuple(p.transposed() for p in (weights.input, *weights.recurrent))
    sizes = kernels.saved_sizes(saving, inputs.state)
    run = functools.partial(_compiled, kernels)

    def body(done: Tensor, carry: Nest) -> Nest:
        d_table, d_x, totals = carry
        index = plan.chunks - 1 - done
        chunk, position = layout.chunk(plan, index)
        saved = tuple(
            xla.load(s, index, (layout.slots, size), dtype)
            for s, size in zip(stores, sizes, strict=True)
        )
        state, gates = saved[: len(d_table)], saved[len(d_table) :]
        x = layout.take(inputs.x, position)
        saved = state, gates or run("recompute")(weights, chunk.row, x, state[0])
        d_chunk = tuple(layout.take(d, position) for d in d_result[0])
        d_table, d_gates = run("backward")(transposed[1:], chunk, saved, d_chunk, d_table)
        d_chunk_x = run("input_gradient")(transposed[0], chunk.row, d_gates)
        totals = run("weight_gradients")(weights, chunk.row, x, saved, d_gates, totals)
        return d_table, layout.put(d_x, index, position, d_chunk_x), totals

    shared = *inputs.kernels, *inputs.bias
    totals = new_totals(shared)
    start = layout.table(d_result[1]), layout.new_sink(plan, kernels.features, dtype), totals
    d_table, d_x, totals = xla.repeat(plan.chunks, body, start)
    totals = cast_like(totals, shared)
    count = len(inputs.kernels)
    return Inputs(
        layout.drain(plan, d_x, kernels.features, dtype),
        layout.from_table(d_table),
        totals[:count],
        totals[count:],
    )
