"""Helpers for the engines that compute Keras' LSTM, GRU and simple RNN cells themselves."""

from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._engine.recurrent.protocol import KERAS_CELLS
from keras_varlen._engine.recurrent.request import Request


def obstacle(request: Request) -> str | None:
    """Why the request is more than the equations of `LSTMCell`, `GRUCell` or `SimpleRNNCell`."""
    cell, inputs = request.cell, request.inputs
    if request.is_wrapped:
        return "zoneout or variational recurrent dropout changes its every step"
    if type(cell) not in KERAS_CELLS:
        return "it is not exactly one of Keras' LSTMCell, GRUCell and SimpleRNNCell"
    activations = cell.activation, getattr(cell, "recurrent_activation", None)
    if any(isinstance(f, keras.Layer) for f in activations):
        return "its activation is a layer, which may have weights or state"
    if cell.activity_regularizer is not None:
        return "the cell has an activity regularizer"
    if request.fresh:
        return "its resets may start from a state other than zeros"
    if tree.is_nested(inputs) or len(inputs.shape) != 3:
        return "its input must be one tensor of shape (batch, time, features)"
    return None


def operands(request: Request) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The input and the flat state, in the cell's dtype and with its static sizes."""
    cell, x = request.cell, ops.cast(request.inputs, request.cell.compute_dtype)
    batch, time, _ = ops.shape(x)
    if x.shape[2] not in (None, cell.kernel.shape[0]):
        raise ValueError(
            f"Cell {cell.name!r} was built for {cell.kernel.shape[0]} features, but the "
            f"input has shape {tuple(x.shape)}."
        )
    flat = tree.flatten(request.state)
    state = tuple(_shaped(ops.cast(s, x.dtype), (batch, cell.units)) for s in flat)
    return _shaped(x, (batch, time, cell.kernel.shape[0])), state


def read(cell: Any, variable: keras.Variable) -> Tensor:
    return ops.cast(native.read(variable), cell.compute_dtype)


def drops(request: Request, rate: float) -> bool:
    return request.training and 0 < rate < 1


def dropout_masks(request: Request, x: Tensor, h: Tensor) -> tuple[tuple[Tensor, ...], ...]:
    """The masks of the input and of `h`. The cell draws them, so a seed acts as in stock Keras."""

    def draw(rate: float, method: Any, example: Tensor) -> tuple[Tensor, ...]:
        return tuple(tree.flatten(method(example))) if drops(request, rate) else ()

    cell = request.cell
    return (
        draw(cell.dropout, cell.get_dropout_mask, x[:, 0]),
        draw(cell.recurrent_dropout, cell.get_recurrent_dropout_mask, h),
    )


def results(request: Request, outputs: Tensor | None, state: Nest) -> tuple[Tensor, Nest]:
    """What an engine returns. Without `sequences`, the last output is the state's `h`."""
    (batch, time), units = ops.shape(request.mask), request.cell.units
    state = [_shaped(s, (batch, units)) for s in state]
    if request.sequences:
        outputs = _shaped(outputs, (batch, time, units))
    else:
        outputs = ops.where(ops.any(request.mask, axis=1, keepdims=True), state[0], 0)
    return outputs, tree.pack_sequence_as(request.state, state)


def _shaped(x: Tensor, shape: tuple[Size, ...]) -> Tensor:
    """`x` with the static sizes of `shape`. A needless reshape would stay in an export."""
    pairs = zip(x.shape, shape, strict=False)
    knows_less = any(isinstance(n, int) and own != n for own, n in pairs)
    return ops.reshape(x, shape) if knows_less or len(x.shape) != len(shape) else x
