"""Cells with the weights of PyTorch's recurrent modules."""

from typing import Any

import keras
import numpy as np

from keras_varlen.cells._noise import DropoutCell
from keras_varlen.cells._structure import BidirectionalCell, StackedCell


def from_torch(module: Any) -> StackedCell:
    """Returns a built `kv.cells.StackedCell` that computes what a PyTorch recurrent module does.

    The stack has one cell for each of the module's layers. Those cells are bidirectional if the
    module is, and have a `DropoutCell` between them if the module has dropout. When flattened,
    the stack's state lists `h` (and `c`) for each layer and direction, in the order of
    PyTorch's `h_n`. The stack takes the batch on axis 0, whatever the module's `batch_first`.
    For time on axis 0, pass `time_major=True` to its `unroll`.

    Args:
        module: A `torch.nn.LSTM` without `proj_size`, a `GRU` or an `RNN`.
    """
    import torch

    if not isinstance(module, torch.nn.RNNBase):
        raise TypeError(f"`module` must be a torch.nn.LSTM, GRU or RNN. Received: {module!r}")
    if module.proj_size:
        raise ValueError(
            f"Keras' LSTMCell has no projection, so it cannot take proj_size={module.proj_size}."
        )
    stack = StackedCell()
    for layer in range(module.num_layers):
        if layer and module.dropout:
            stack.add(DropoutCell(module.dropout))
        cell = _cell(module, f"l{layer}")
        if module.bidirectional:
            cell = BidirectionalCell(cell, _cell(module, f"l{layer}_reverse"))
        stack.add(cell)
    stack.build((None, module.input_size))
    return stack


def _cell(module: Any, suffix: str) -> keras.Layer:
    def read(name: str) -> np.ndarray:
        value = getattr(module, f"{name}_{suffix}").detach().cpu().double().numpy()
        if module.mode == "GRU":  # PyTorch has the reset gate first, Keras the update gate.
            reset, update, new = np.split(value, 3)
            value = np.concatenate([update, reset, new])
        return value.T

    units, options = module.hidden_size, {"use_bias": module.bias}
    if module.mode == "LSTM":
        cell = keras.layers.LSTMCell(units, **options)
    elif module.mode == "GRU":
        cell = keras.layers.GRUCell(units, reset_after=True, **options)
    else:
        cell = keras.layers.SimpleRNNCell(units, module.nonlinearity, **options)
    weights = [read("weight_ih"), read("weight_hh")]
    if module.bias:
        biases = np.stack([read("bias_ih"), read("bias_hh")])
        weights.append(biases if module.mode == "GRU" else biases.sum(axis=0))
    cell.build((None, len(weights[0])))
    cell.set_weights([w.astype(cell.variable_dtype) for w in weights])
    return cell
