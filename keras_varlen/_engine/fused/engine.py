"""Runs Keras' `LSTMCell`, `GRUCell` and `SimpleRNNCell` on the fused passes."""

import itertools
from typing import Any

import keras
from keras import layers, ops, tree

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._engine.fused import equations, passes, schedule
from keras_varlen._engine.fused.kernels import Kernels, Saving
from keras_varlen._engine.protocol import KERAS_CELLS


def obstacle(cell: Any, inputs: Nest) -> str | None:
    """Why the fused engine cannot run `cell` on `inputs`, or None if it can."""
    if not native.HAS_XLA:
        return "it runs on the TensorFlow and JAX backends only"
    if type(cell) not in KERAS_CELLS:
        return (
            "it knows the equations of exactly LSTMCell, GRUCell and SimpleRNNCell, "
            "and no subclass or other cell"
        )
    activations = cell.activation, getattr(cell, "recurrent_activation", None)
    if any(isinstance(f, keras.Layer) for f in activations):
        return "its activation is a layer, which may have weights or state"
    if cell.activity_regularizer is not None:
        return "the cell has an activity regularizer"
    if tree.is_nested(inputs) or len(inputs.shape) != 3:
        return "its input must be one tensor of shape (batch, time, features)"
    return None


def unroll(
    cell: Any,
    x: Tensor,
    mask: Tensor,
    state: Nest,
    *,
    reverse: bool,
    training: bool,
    sequences: bool,
) -> tuple[Tensor, Nest]:
    """Returns all outputs, or the last unless `sequences`, and the last state."""
    x = ops.cast(x, cell.compute_dtype)
    batch, time, _ = ops.shape(x)
    if x.shape[2] not in (None, cell.kernel.shape[0]):
        raise ValueError(
            f"Cell {cell.name!r} was built for {cell.kernel.shape[0]} features, but the "
            f"input has shape {tuple(x.shape)}."
        )
    x = ops.reshape(x, (batch, time, cell.kernel.shape[0]))
    flat_state = tuple(
        ops.reshape(ops.cast(s, x.dtype), (batch, cell.units)) for s in tree.flatten(state)
    )
    rules = _equations(cell)
    inputs = passes.Inputs(x, flat_state, *_weights(cell, rules))
    constants = passes.Constants(mask, _dropout(cell, rules, inputs, training))

    narrow = schedule.should_narrow(batch, time)
    # Under XLA a store is filled with zeros up to its worst case. On a CPU that
    # costs more than computing the gates again.
    saving: Saving = "states" if narrow and xla.shapes_are_static() else "gates"
    run = passes.build(Kernels(rules, x.shape[2], cell.units, narrow, sequences), reverse, saving)
    outputs, final = run(inputs, constants)

    final = [ops.reshape(s, (batch, cell.units)) for s in final]
    if sequences:
        output = ops.reshape(outputs[0], (batch, time, cell.units))
    else:
        output = ops.where(ops.any(mask, axis=1, keepdims=True), final[0], 0)
    return output, tree.pack_sequence_as(state, final)


def _equations(cell: Any) -> equations.Equations:
    if isinstance(cell, layers.SimpleRNNCell):
        return equations.SimpleRNN(cell.activation, cell.activation)
    if isinstance(cell, layers.LSTMCell):
        return equations.LSTM(cell.activation, cell.recurrent_activation)
    gru = equations.GRUResetAfter if cell.reset_after else equations.GRUResetBefore
    return gru(cell.activation, cell.recurrent_activation)


def _parts(rules: equations.Equations) -> list[tuple[int, int]]:
    """The range of gates that each part of the recurrent kernel feeds."""
    return list(itertools.pairwise([0, *itertools.accumulate(rules.recurrent_sizes)]))


def _weights(cell: Any, rules: equations.Equations) -> tuple[Nest, Nest]:
    def read(variable: keras.Variable) -> Tensor:
        return ops.cast(xla.read(variable), cell.compute_dtype)

    whole, parts = read(cell.recurrent_kernel), _parts(rules)
    recurrent = [whole]
    if len(parts) > 1:
        recurrent = [whole[:, a * cell.units : b * cell.units] for a, b in parts]
    bias: list[Tensor] = []
    if cell.use_bias:
        bias = ops.unstack(read(cell.bias)) if cell.bias.ndim == 2 else [read(cell.bias)]
    return (read(cell.kernel), *recurrent), tuple(bias)


def _dropout(cell: Any, rules: equations.Equations, inputs: passes.Inputs, training: bool) -> Nest:
    """Each kernel's masks. The cell draws them, so a seed acts as in stock Keras."""

    def draw(rate: float, method: Any, example: Tensor) -> tuple[Tensor, ...]:
        return tuple(tree.flatten(method(example))) if training and 0 < rate < 1 else ()

    masks = draw(cell.dropout, cell.get_dropout_mask, inputs.x[:, 0])
    recurrent = draw(cell.recurrent_dropout, cell.get_recurrent_dropout_mask, inputs.state[0])
    return masks, *(recurrent[a:b] for a, b in _parts(rules))
