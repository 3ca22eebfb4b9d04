"""The passes of Keras' three cells over one chunk.

Only the recurrent matmul runs step by step. Every other matmul covers the whole chunk.

Idle slots compute on zeros or on copies of valid steps. Their outputs and gradients
are zeroed, and their states dropped.
"""

import itertools
from typing import Any, NamedTuple, TypeVar

from keras import layers, ops

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Function, Nest, Pair, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._engine.pieces import sized
from keras_varlen._engine.recurrent import keras_cells
from keras_varlen._engine.recurrent.fused import equations
from keras_varlen._engine.recurrent.fused.equations import (
    Equations,
    Projection,
    Transposed,
    by_direction,
)
from keras_varlen._engine.recurrent.fused.recurrence import (
    Layout,
    Operands,
    Recurrence,
    Slots,
    Stepped,
)
from keras_varlen._engine.recurrent.request import Request

_P = TypeVar("_P", Projection, Transposed)


class Form(NamedTuple):
    """All that shapes a cell's traced code, but for its sizes.

    The operands' `variables` are the input's kernel, the parts of the recurrent one, and the
    biases. Their `rows` are the dropout masks of each kernel in turn. Their `x` are the input and,
    if the call has any, the resets, with a column for each direction.
    """

    equations: Equations
    masks: tuple[int, ...]  # The number of dropout masks of each kernel
    biases: int  # None, the input's, or that and the recurrent one
    sequences: bool


def read_cell(request: Request) -> tuple[Form, Operands]:
    """A request's cell as equations, weights and dropout masks."""
    cell, (x, state) = request.cell, keras_cells.operands(request)
    rules = _equations(cell)
    # The range of gates that each part of the recurrent kernel feeds
    parts = list(itertools.pairwise([0, *itertools.accumulate(rules.recurrent_sizes)]))
    recurrent = [keras_cells.read(cell, cell.recurrent_kernel)]
    if len(parts) > 1:
        recurrent = [recurrent[0][:, a * cell.units : b * cell.units] for a, b in parts]
    bias = [keras_cells.read(cell, cell.bias)] if cell.use_bias else []
    if bias and cell.bias.ndim == 2:
        bias = ops.unstack(bias[0])
    variables = keras_cells.read(cell, cell.kernel), *recurrent, *bias
    masks, recurrent_masks = keras_cells.dropout_masks(request, x, state[0])
    dropout = masks, *(recurrent_masks[a:b] for a, b in parts)
    form = Form(rules, tuple(map(len, dropout)), len(bias), request.sequences)
    flags = () if request.resets is None else (ops.expand_dims(request.resets, 2),)
    return form, Operands((x, *flags), state, tuple(itertools.chain(*dropout)), variables)


def _equations(cell: Any) -> Equations:
    if isinstance(cell, layers.SimpleRNNCell):
        return equations.SimpleEquations(cell.activation, cell.activation)
    if isinstance(cell, layers.LSTMCell):
        return equations.LSTMEquations(cell.activation, cell.recurrent_activation)
    gru = equations.GRUResetAfter if cell.reset_after else equations.GRUResetBefore
    return gru(cell.activation, cell.recurrent_activation)


class KerasKernels(Recurrence):
    def __init__(self, form: Form, layout: Layout) -> None:
        self._form, self._rules = form, form.equations
        state, variables = range(self._rules.states), range(len(form.masks) + form.biases)
        super().__init__(layout, Operands((0,), tuple(state), (), tuple(variables)), "fused")
        self._back = layout.scan("fused_backward", self._step_back, True)

    def saved_like(self, state: Tensors) -> Tensors:
        """A slot saves its previous state, and then its gates."""
        sizes = (1,) * len(state) + self._rules.gate_sizes
        return tuple(sized(n * state[0].shape[1], state[0].dtype) for n in sizes)

    def _before_steps(self, saves: bool, chunk: Slots, operands: Operands) -> Pair:
        (first, *recurrent), bias = self._weights(operands)
        lanes = ops.shape(chunk.busy)[1]
        bias = tuple(b if len(b.shape) == 1 else _for_each_lane(b, lanes) for b in bias)
        projected = _for(chunk, first)(operands.x[0])
        return (recurrent, bias), (projected, tuple(map(_own_column, operands.x[1:])))

    def backward(self, operands: Operands) -> Function:
        rules, (projections, bias) = self._rules, self._weights(operands)
        first, *recurrent = (p.transposed() for p in projections)

        def gradient(chunk: Slots, x: Nest, saved: Nest, d_outputs: Nest, d_table: Nest) -> Nest:
            state, gates = saved[: rules.states], saved[rules.states :]
            like = self.saved_like(d_table)[rules.states :]
            inputs = state, gates, d_outputs, tuple(map(_own_column, x[1:]))
            d_table, d_gates, _ = self._back(recurrent, chunk, inputs, d_table, like, ())
            d_projected = rules.input_gradient(d_gates)
            products = [(x[0], d_projected), *rules.products(gates, d_gates, state[0])]
            pairs = zip(projections, products, strict=True)
            d_kernels = [_for(chunk, p).kernel_gradient(*product) for p, product in pairs]
            d_biases = [_bias_gradient(d, b) for (_, d), b in zip(products, bias, strict=False)]
            d_x = _for(chunk, first)(d_projected)
            return Operands((d_x,), d_table, (), (*d_kernels, *d_biases))

        return gradient

    def _weights(self, operands: Operands) -> tuple[list[Projection], Tensors]:
        masks, counts = iter(operands.rows), self._form.masks
        projections = [
            Projection(kernel, tuple(next(masks) for _ in range(count)))
            for kernel, count in zip(operands.variables, counts, strict=False)
        ]
        return projections, operands.variables[len(counts) :]

    def _step(self, saves: bool, shared: Nest, lanes: Slots, x: Nest, state: Tensors) -> Stepped:
        recurrent, bias = [_for(lanes, p) for p in shared[0]], shared[1]
        (projected, resets), h = x, state[0]
        # A reset clears the product with `h`, since clearing `h` first would be another launch.
        products = [lambda h, p=p: _cleared(resets, p(h)) for p in recurrent]
        state = tuple(_cleared(resets, s) for s in state)
        # Added here, the bias costs no pass of its own over the chunk.
        gates = self._rules.gates(sum(bias[:1], projected), h, products, bias[1:])
        update = self._rules.update if saves or lanes.row is None else self._rules.infer_on_cpu
        new, _ = lanes.settle(update(gates, state), state)
        results = (*new[: self._form.sequences], *((*state, *gates) if saves else ()))
        return new, tuple(map(lanes.or_zero, results)), ()

    def _step_back(self, transposed: Nest, lanes: Slots, inputs: Nest, d_new: Tensors) -> Stepped:
        state, gates, d_outputs, resets = inputs
        d_results = sum(d_outputs, d_new[0]), *d_new[1:]
        d_gates, d_state = xla.vjp(self._rules.update, (gates, state), d_results)
        d_state, d_gates = lanes.settle(d_state, d_new, *d_gates)
        transposed = [_for(lanes, t) for t in transposed]
        d_gates, d_h = self._rules.backward(gates, d_gates, state[0], transposed)
        d_state = d_state[0] + d_h, *d_state[1:]
        return tuple(_cleared(resets, d) for d in d_state), d_gates, ()


def _own_column(resets: Tensor) -> Tensor:
    """For each slot of a chunk, the flag of its lane's direction."""
    if resets.shape[2] == 1:
        return resets
    first, second = ops.split(resets, 2, axis=1)
    return ops.concatenate([first[:, :, :1], second[:, :, 1:]], axis=1)


def _cleared(resets: Tensors, x: Tensor) -> Tensor:
    """Zeros in the lanes that start a new sequence, if there are `resets`."""
    return native.where(resets[0], masking.constant(None, x), x) if resets else x


def _for(slots: Slots, projection: _P) -> _P:
    """The projection with the dropout masks of these slots."""
    return projection._replace(masks=tuple(map(slots.read, projection.masks)))


def _for_each_lane(biases: Tensor, lanes: Tensor) -> Tensor:
    directions, size = biases.shape
    spread = ops.broadcast_to(ops.expand_dims(biases, 1), (directions, lanes // directions, size))
    return ops.reshape(spread, (lanes, size))


def _bias_gradient(d_product: Tensor, bias: Tensor) -> Tensor:
    if len(bias.shape) == 1:
        return ops.sum(d_product, axis=(0, 1))
    return ops.sum(by_direction(d_product, bias), axis=(0, 2))
