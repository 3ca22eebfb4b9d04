"""The compiled kernels for Keras' three cells, each of which serves one chunk.

Only the recurrent matmul runs step by step. Every other matmul covers the whole
chunk, in a kernel of its own that can run beside another chunk's steps.

Idle slots compute on zeros or on copies of valid steps. Their outputs and gradients
are zeroed, and their states dropped.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from keras import ops, tree

from keras_varlen._backend import xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.sums import add_to
from keras_varlen._engine.fused.equations import Equations, Tensors
from keras_varlen._engine.fused.projection import Projection, Transposed
from keras_varlen._engine.fused.stepping import Chunk, RowMajorSlots, Slots, run_steps

Saving = Literal["nothing", "states", "gates"]
_P = TypeVar("_P", Projection, Transposed)


class Weights(NamedTuple):
    input: Projection
    recurrent: tuple[Projection, ...]
    bias: Tensors  # Empty, the input's bias, or the input's bias and the recurrent one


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
        return _for(self._whole(row), weights.input)(x)

    def forward(
        self, saving: Saving, weights: Weights, chunk: Chunk, projected: Tensor, table: Tensors
    ) -> tuple[Tensors, Tensors, Tensors]:
        """Returns the new table, the slots' outputs if wanted, and what was saved.

        That is each slot's previous state, followed by its gates.
        """

        def step(lanes: Slots, projected: Nest, state: Tensors) -> tuple[Tensors, Tensors]:
            gates = self._gates(weights, lanes, projected, state[0])
            new_state = self.equations.update(gates, state)
            outputs = (lanes.or_zero(new_state[0]),) if self.sequences else ()
            return new_state, (*outputs, *self.saved(saving, state, gates))

        sizes = (self.units,) * self.sequences + self.saved_sizes(saving, table)
        specs = [(size, projected.dtype) for size in sizes]
        table, written, _ = run_steps(step, chunk, projected, table, specs, narrow=self.narrow)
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

        def step(lanes: Slots, copies: Nest, d_new: Tensors) -> tuple[Tensors, Tensors]:
            (state, gates), _ = copies[0]
            d_gates, d_state = local(copies[0], d_new)
            if len(copies) > 1:
                d_gates, d_state = tuple(map(xla.barrier, d_gates)), local(copies[1], d_new)[1]
            d_gates, d_h = self.equations.backward(
                gates, d_gates, state[0], [_for(lanes, t) for t in transposed]
            )
            return (d_state[0] + d_h, *d_state[1:]), tuple(map(lanes.or_zero, d_gates))

        specs = [(gate.shape[1], gate.dtype) for gate in saved[1]]
        copies = [(saved, d_outputs)]
        if not self.narrow and len(d_table) > 1:
            # An LSTM's gates and state share the gradient of `c`, for which an accelerator would
            # launch a kernel. So each is computed from a copy that XLA cannot see through.
            copies.append(tree.map_structure(xla.barrier, copies[0]))
        return run_steps(step, chunk, copies, d_table, specs, narrow=self.narrow, reverse=True)[:2]

    def input_gradient(self, transposed: Transposed, row: Tensor, d_gates: Tensors) -> Tensor:
        return _for(self._whole(row), transposed)(self.equations.input_gradient(d_gates))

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
        projections = [_for(whole, p) for p in (weights.input, *weights.recurrent)]
        d_kernels = [
            p.kernel_gradient(*pair) for p, pair in zip(projections, products, strict=True)
        ]
        d_biases = [ops.sum(d, axis=0) for _, d in products[: len(weights.bias)]]
        return add_to(totals, (*d_kernels, *d_biases))

    @staticmethod
    def saved(saving: Saving, state: Tensors, gates: Tensors) -> Tensors:
        return {"nothing": (), "states": state, "gates": (*state, *gates)}[saving]

    def saved_sizes(self, saving: Saving, state: Tensors) -> tuple[int, ...]:
        units = state[0].shape[1]
        gates = tuple(size * units for size in self.equations.gate_sizes)
        return self.saved(saving, (units,) * len(state), gates)

    def _whole(self, row: Tensor) -> Slots:
        """All slots of a chunk at once."""
        return Slots(row) if self.narrow else RowMajorSlots(row)

    def _gates(self, weights: Weights, lanes: Slots, projected: Tensor, h: Tensor) -> Tensors:
        # Added here, the bias costs no pass of its own over the chunk.
        projected = sum(weights.bias[:1], projected)
        recurrent = [_for(lanes, p) for p in weights.recurrent]
        return self.equations.gates(projected, h, recurrent, weights.bias[1:])


def _for(slots: Slots, projection: _P) -> _P:
    """The projection with the dropout masks of these slots."""
    return projection._replace(masks=tuple(map(slots.read, projection.masks)))
