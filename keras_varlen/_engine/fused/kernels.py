"""The compiled kernels of the fused engine, each of which serves one chunk.

Only the recurrent matmul runs step by step. Every other matmul covers the whole
chunk, in a kernel of its own that can run beside another chunk's steps. States wait
between steps in a table with a row for each row of the batch.

Idle slots compute on zeros or on copies of valid steps. Their outputs and gradients
are zeroed, and their states dropped.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from keras import ops, tree

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core.values import dtype_of
from keras_varlen._engine.fused.equations import Equations, Tensors
from keras_varlen._engine.fused.projection import Projection, Transposed
from keras_varlen._engine.fused.schedule import lane_counts

Saving = Literal["nothing", "states", "gates"]
_P = TypeVar("_P", Projection, Transposed)


class Weights(NamedTuple):
    input: Projection
    recurrent: tuple[Projection, ...]
    bias: Tensors  # None, the input's, or the input's and the recurrent one


class Chunk(NamedTuple):
    row: Tensor  # (slots,): each slot's row of the batch, -1 if idle
    choice: Tensor  # Index into `lane_counts`
    steps_left: Tensor  # Of the whole schedule, at the chunk's start


@dataclass(frozen=True)
class Kernels:
    """The options that shape the compiled code."""

    equations: Equations
    features: int
    units: int
    narrow: bool
    sequences: bool

    def project(self, weights: Weights, row: Tensor, x: Tensor) -> Tensor:
        """The input's product, for an `x` of shape `(slots, features)`."""
        return self._whole(row).select(weights.input)(x)

    def forward(
        self, saving: Saving, weights: Weights, chunk: Chunk, projected: Tensor, table: Tensors
    ) -> tuple[Tensors, Tensors, Tensors]:
        """Returns the new table, the slots' outputs if wanted, and what was saved.

        That is each slot's previous state, followed by its gates.
        """

        def step(lanes: _Lanes, projected: Nest, state: Tensors) -> tuple[Tensors, Tensors]:
            gates = self._gates(weights, lanes, projected, state[0])
            new_state = self.equations.update(gates, state)
            outputs = (lanes.or_zero(new_state[0]),) if self.sequences else ()
            return new_state, (*outputs, *self.saved(saving, state, gates))

        sizes = (self.units,) * self.sequences + self.saved_sizes(saving, table)
        table, written = self._run(step, chunk, projected, table, sizes, reverse=False)
        return table, written[: self.sequences], written[self.sequences :]

    def recompute(self, weights: Weights, row: Tensor, x: Tensor, h: Tensor) -> Tensors:
        """The gates of all slots at once, from their saved states."""
        return self._gates(weights, self._whole(row), self.project(weights, row, x), h)

    def backward(
        self,
        transposed: tuple[Transposed, ...],
        chunk: Chunk,
        saved: tuple[Tensors, Tensors],
        d_outputs: Tensors,
        d_table: Tensors,
    ) -> tuple[Tensors, Tensors]:
        """From the slots' states and gates, the gradients of the earlier table and the gates."""

        def local(inputs: Nest, d_new: Tensors) -> tuple[Tensors, Tensors]:
            (state, gates), d_outputs = inputs
            d_new = (sum(d_outputs, d_new[0]), *d_new[1:])
            return xla.vjp(self.equations.update, (gates, state), d_new)

        def step(lanes: _Lanes, copies: Nest, d_new: Tensors) -> tuple[Tensors, Tensors]:
            (state, gates), _ = copies[0]
            d_gates, d_state = local(copies[0], d_new)
            if len(copies) > 1:
                d_gates, d_state = tuple(map(xla.barrier, d_gates)), local(copies[1], d_new)[1]
            d_gates, d_h = self.equations.backward(
                gates, d_gates, state[0], [lanes.select(t) for t in transposed]
            )
            return (d_state[0] + d_h, *d_state[1:]), tuple(map(lanes.or_zero, d_gates))

        sizes = tuple(gate.shape[1] for gate in saved[1])
        copies = [(saved, d_outputs)]
        if not self.narrow and len(d_table) > 1:
            # An LSTM's gates and state share the gradient of `c`, for which an accelerator would
            # launch a kernel. So each is computed from a copy that XLA cannot see through.
            copies.append(tree.map_structure(xla.barrier, copies[0]))
        return self._run(step, chunk, copies, d_table, sizes, reverse=True)

    def input_gradient(self, transposed: Transposed, row: Tensor, d_gates: Tensors) -> Tensor:
        return self._whole(row).select(transposed)(self.equations.input_gradient(d_gates))

    def weight_gradients(
        self,
        weights: Weights,
        row: Tensor,
        x: Tensor,
        saved: tuple[Tensors, Tensors],
        d_gates: Tensors,
        totals: Tensors,
    ) -> Tensors:
        """Adds to `totals`, which lists the kernels, the input's first, and then the biases."""
        whole, (state, gates) = self._whole(row), saved
        products = [
            (x, self.equations.input_gradient(d_gates)),
            *self.equations.products(gates, d_gates, state[0]),
        ]
        projections = [whole.select(p) for p in (weights.input, *weights.recurrent)]
        d_kernels = [
            p.kernel_gradient(*pair) for p, pair in zip(projections, products, strict=True)
        ]
        d_biases = [ops.sum(d, axis=0) for _, d in products[: len(weights.bias)]]
        pairs = zip(totals, (*d_kernels, *d_biases), strict=True)
        return tuple(total + ops.cast(d, total.dtype) for total, d in pairs)

    @staticmethod
    def saved(saving: Saving, state: Tensors, gates: Tensors) -> Tensors:
        return {"nothing": (), "states": state, "gates": (*state, *gates)}[saving]

    def saved_sizes(self, saving: Saving, state: Tensors) -> tuple[int, ...]:
        units = state[0].shape[1]
        gates = tuple(size * units for size in self.equations.gate_sizes)
        return self.saved(saving, (units,) * len(state), gates)

    def _whole(self, row: Tensor) -> "_Lanes":
        """All slots of a chunk at once."""
        return _Lanes(row, direct=False) if self.narrow else _RowMajor(row, direct=False)

    def _gates(self, weights: Weights, lanes: "_Lanes", projected: Tensor, h: Tensor) -> Tensors:
        # Added here, the bias costs no pass of its own over the chunk.
        projected = sum(weights.bias[:1], projected)
        recurrent = [lanes.select(p) for p in weights.recurrent]
        return self.equations.gates(projected, h, recurrent, weights.bias[1:])

    def _run(
        self,
        step: Callable[["_Lanes", Nest, Tensors], tuple[Tensors, Tensors]],
        chunk: Chunk,
        inputs: Nest,
        table: Tensors,
        sizes: tuple[int, ...],
        reverse: bool,
    ) -> tuple[Tensors, Tensors]:
        """Steps through a chunk, at the number of lanes that the schedule chose.

        `step` returns the lanes' new states, and one output for each of `sizes`.
        """
        rows, slots = ops.shape(table[0])[0], ops.shape(chunk.row)[0]
        # On an accelerator each buffer that a step writes is a kernel launch, so all share one.
        widths = sizes if self.narrow or not sizes else (sum(sizes),)

        def run(count: Size, direct: bool) -> tuple[Tensors, Tensors]:
            def by_step(x: Tensor) -> Tensor:
                if self.narrow:
                    return ops.reshape(x, (slots // count, count, *x.shape[1:]))
                return ops.swapaxes(ops.reshape(x, (count, slots // count, *x.shape[1:])), 0, 1)

            def by_slot(x: Tensor) -> Tensor:
                return ops.reshape(
                    x if self.narrow else ops.swapaxes(x, 0, 1), (slots, x.shape[-1])
                )

            def body(t: Tensor, carry: Nest) -> Nest:
                table, written = carry
                t = steps - 1 - t if reverse else t
                row, step_inputs = tree.map_structure(lambda x: xla.take_block(x, t), blocks)
                lanes = _Lanes(row, direct)
                state, outputs = step(lanes, step_inputs, tuple(map(lanes.read, table)))
                if widths != sizes:
                    outputs = (ops.concatenate(outputs, axis=1),)
                return (
                    tuple(map(lanes.write, table, state)),
                    tuple(
                        xla.set_block(buffer, t, output)
                        for buffer, output in zip(written, outputs, strict=True)
                    ),
                )

            # A dynamic trip count would make an accelerator wait for the host.
            steps = slots // count
            if self.narrow:
                steps = ops.minimum(steps, chunk.steps_left)
            blocks = tree.map_structure(by_step, (chunk.row, inputs))
            empty = tuple(ops.zeros((slots // count, count, n), table[0].dtype) for n in widths)
            end, written = xla.repeat(steps, body, (table, empty))
            if widths != sizes:
                written = [written[0][..., a:b] for a, b in pairwise(accumulate((0, *sizes)))]
            return end, tuple(map(by_slot, written))

        branches = [
            functools.partial(run, count, direct=index == 0)
            for index, count in enumerate(lane_counts(rows) if self.narrow else [rows])
        ]
        return ops.switch(chunk.choice, branches) if len(branches) > 1 else branches[0]()


class _Lanes:
    """The rows of the batch that some slots serve."""

    def __init__(self, row: Tensor, direct: bool) -> None:
        self.row = row  # -1 where idle
        self.busy = ops.expand_dims(row >= 0, 1)
        self.direct = direct  # Whether slot `i` serves row `i`, so nothing is gathered

    def or_zero(self, x: Tensor) -> Tensor:
        return native.where(self.busy, x, np.zeros((), dtype_of(x)))

    def select(self, projection: _P) -> _P:
        """The projection with the dropout masks of these slots."""
        return projection._replace(masks=tuple(map(self.read, projection.masks)))

    def read(self, table: Tensor) -> Tensor:
        return table if self.direct else xla.take_rows(table, self.row)

    def write(self, table: Tensor, state: Tensor) -> Tensor:
        if self.direct:
            return native.where(self.busy, state, table)
        return xla.set_rows(table, self.row, state)


class _RowMajor(_Lanes):
    """The slots of a whole chunk in the `Rows` layout. A gather would cross the shards."""

    def read(self, table: Tensor) -> Tensor:
        (rows, size), slots = ops.shape(table), ops.shape(self.row)[0]
        repeated = ops.broadcast_to(ops.expand_dims(table, 1), (rows, slots // rows, size))
        return ops.reshape(repeated, (slots, size))
