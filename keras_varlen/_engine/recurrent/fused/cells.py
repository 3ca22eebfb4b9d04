"""Reads one of Keras' three cells as equations, weights and dropout masks."""

import itertools
from typing import Any

from keras import layers, ops

from keras_varlen._engine.recurrent import keras_cells
from keras_varlen._engine.recurrent.fused import equations
from keras_varlen._engine.recurrent.fused.kernels import Form
from keras_varlen._engine.recurrent.fused.slots import Operands
from keras_varlen._engine.recurrent.request import Request


def read(request: Request) -> tuple[Form, Operands]:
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


def _equations(cell: Any) -> equations.Equations:
    if isinstance(cell, layers.SimpleRNNCell):
        return equations.SimpleRNN(cell.activation, cell.activation)
    if isinstance(cell, layers.LSTMCell):
        return equations.LSTM(cell.activation, cell.recurrent_activation)
    gru = equations.GRUResetAfter if cell.reset_after else equations.GRUResetBefore
    return gru(cell.activation, cell.recurrent_activation)
