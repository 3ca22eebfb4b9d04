"""The fused engine's forward and backward passes: loops over the chunks in use.

On TensorFlow these loops stay outside XLA unless the caller compiles them. The
kernels then never see the padded width, and only real steps take memory.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._engine.fused import schedule
from keras_varlen._engine.fused.equations import Tensors
from keras_varlen._engine.fused.kernels import Chunk, Kernels, Saving, Weights
from keras_varlen._engine.fused.projection import Projection


class Inputs(NamedTuple):
    """What has a gradient."""

    x: Tensor  # (batch, time, features)
    state: Tensors
    kernels: Tensors  # The input's, then the parts of the recurrent one
    bias: Tensors


class Constants(NamedTuple):
    mask: Tensor  # (batch, time)
    dropout: tuple[Tensors, ...]  # The masks of each kernel


@functools.lru_cache(maxsize=256)
def build(kernels: Kernels, reverse: bool, saving: Saving) -> Callable[[Inputs, Constants], Nest]:
    """A differentiable function that returns `(outputs, state)`, both tuples.

    `outputs` is empty unless `kernels.sequences`. Neither batch nor time may be 0.
    """
    infer = xla.staged(functools.partial(_forward, kernels, reverse, "nothing"))
    return xla.with_gradient(
        lambda inputs, constants: infer(inputs, constants)[0],
        xla.staged(functools.partial(_forward, kernels, reverse, saving)),
        xla.staged(functools.partial(_backward, kernels, saving)),
    )


@functools.lru_cache(maxsize=1024)
def _compiled(kernels: Kernels, name: str, *options: Any) -> Callable[..., Nest]:
    """A kernel, compiled once for all layers and directions that have its shapes."""

    def kernel(*args: Nest) -> Nest:
        return getattr(kernels, name)(*options, *args)

    kernel.__name__ = kernel.__qualname__ = f"fused_{name}"
    return xla.jit(kernel)


class _Batch:
    """Moves values between a padded batch and the shapes that the kernels take."""

    def __init__(self, kernels: Kernels, inputs: Inputs, constants: Constants) -> None:
        self.size, self.time, _ = ops.shape(inputs.x)
        self.rows, self.slots = schedule.chunk_shape(
            self.size, inputs.kernels[0].shape[1], kernels.narrow
        )
        self.x = self.flat(inputs.x)
        first, *recurrent = (
            Projection(kernel, self.table(masks))
            for kernel, masks in zip(inputs.kernels, constants.dropout, strict=True)
        )
        self.weights = Weights(first, tuple(recurrent), inputs.bias)

    def table(self, tensors: Tensors) -> Tensors:
        if self.rows is self.size:
            return tensors
        extra = [(0, self.rows - self.size), (0, 0)]
        return tuple(ops.reshape(ops.pad(x, extra), (self.rows, x.shape[1])) for x in tensors)

    def from_table(self, tensors: Tensors) -> Tensors:
        return tuple(x[: self.size] for x in tensors)

    def flat(self, x: Tensor) -> Tensor:
        return ops.reshape(x, (self.size * self.time, x.shape[2]))

    def new_sink(self, plan: schedule.Schedule, features: int) -> Any:
        """Collects the slots of each chunk into a padded batch."""
        count, rows = ops.shape(plan.source)[0], self.size * self.time
        return xla.new_sink(count, (self.slots, features), rows, self.x.dtype)

    def drain(self, plan: schedule.Schedule, sink: Any, features: int) -> Tensor:
        positions, shape = ops.maximum(plan.source, 0), (self.size * self.time, features)
        flat = xla.drain(sink, positions, plan.chunks, shape, self.x.dtype)
        return ops.reshape(flat, (self.size, self.time, features))

    def chunk(self, plan: schedule.Schedule, index: Tensor) -> tuple[Chunk, Tensor]:
        """A chunk, and the positions of its slots. Idle ones repeat a valid position."""
        source = xla.take_rows(plan.source, index)
        position = ops.where(source < 0, ops.max(source), source)
        steps_left = plan.steps - index * (self.slots // plan.lanes)
        return Chunk(source // self.time, plan.choice, steps_left), position


def _forward(
    kernels: Kernels, reverse: bool, saving: Saving, inputs: Inputs, constants: Constants
) -> tuple[Nest, Nest]:
    batch = _Batch(kernels, inputs, constants)
    plan = schedule.plan(constants.mask, reverse, batch.rows, batch.slots, kernels.narrow)
    project, steps = _compiled(kernels, "project"), _compiled(kernels, "forward", saving)

    def body(index: Tensor, carry: Nest) -> Nest:
        table, outputs, stores = carry
        chunk, position = batch.chunk(plan, index)
        projected = project(batch.weights, chunk.row, xla.take_rows(batch.x, position))
        table, chunk_outputs, saved = steps(batch.weights, chunk, projected, table)
        return (
            table,
            tuple(
                xla.put(y, index, position, values)
                for y, values in zip(outputs, chunk_outputs, strict=True)
            ),
            tuple(xla.store(s, index, x) for s, x in zip(stores, saved, strict=True)),
        )

    outputs = (batch.new_sink(plan, kernels.units),) if kernels.sequences else ()
    stores = tuple(
        xla.new_store(ops.shape(plan.source)[0], (batch.slots, size), inputs.x.dtype)
        for size in kernels.saved_sizes(saving, inputs.state)
    )
    start = batch.table(inputs.state), outputs, stores
    table, outputs, stores = xla.repeat(plan.chunks, body, start)
    result = tuple(batch.drain(plan, y, kernels.units) for y in outputs), batch.from_table(table)
    return result, (plan, stores)


def _backward(
    kernels: Kernels,
    saving: Saving,
    inputs: Inputs,
    constants: Constants,
    kept: Nest,
    d_result: Nest,
) -> Inputs:
    batch = _Batch(kernels, inputs, constants)
    plan, stores = kept
    weights, dtype = batch.weights, inputs.x.dtype
    transposed = tuple(p.transposed() for p in (weights.input, *weights.recurrent))
    d_outputs = [batch.flat(d) for d in d_result[0]]
    sizes = kernels.saved_sizes(saving, inputs.state)
    run = functools.partial(_compiled, kernels)

    def body(done: Tensor, carry: Nest) -> Nest:
        d_table, d_x, totals = carry
        index = plan.chunks - 1 - done
        chunk, position = batch.chunk(plan, index)
        saved = tuple(
            xla.load(s, index, (batch.slots, size), dtype)
            for s, size in zip(stores, sizes, strict=True)
        )
        state, gates = saved[: len(d_table)], saved[len(d_table) :]
        x = xla.take_rows(batch.x, position)
        saved = state, gates or run("recompute")(weights, chunk.row, x, state[0])
        d_chunk = tuple(xla.take_rows(d, position) for d in d_outputs)
        d_table, d_gates = run("backward")(transposed[1:], chunk, saved, d_chunk, d_table)
        d_chunk_x = run("input_gradient")(transposed[0], chunk.row, d_gates)
        totals = run("weight_gradients")(weights, chunk.row, x, saved, d_gates, totals)
        return d_table, xla.put(d_x, index, position, d_chunk_x), totals

    # Sums over many chunks would lose their last terms in 16 bits.
    precise = "float64" if "float64" in str(dtype) else "float32"
    totals = tuple(ops.zeros(w.shape, precise) for w in (*inputs.kernels, *inputs.bias))
    start = batch.table(d_result[1]), batch.new_sink(plan, kernels.features), totals
    d_table, d_x, totals = xla.repeat(plan.chunks, body, start)
    totals = tuple(ops.cast(total, dtype) for total in totals)
    count = len(inputs.kernels)
    return Inputs(
        batch.drain(plan, d_x, kernels.features),
        batch.from_table(d_table),
        totals[:count],
        totals[count:],
    )
