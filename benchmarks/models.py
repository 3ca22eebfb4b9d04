"""Layers as users write them, in stock Keras."""

from typing import Any

import keras
from keras import ops

EXPANSION, EPSILON = 4, 1e-5


def heads(units: int) -> int:
    return max(units // 64, 4)


class TransformerBlock(keras.Layer):
    """The block of PyTorch's `TransformerEncoderLayer`, without dropout."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.supports_masking = True
        self.attention = keras.layers.MultiHeadAttention(heads(units), units // heads(units))
        self.wide = keras.layers.Dense(EXPANSION * units, "relu")
        self.narrow = keras.layers.Dense(units)
        self.norms = [keras.layers.LayerNormalization(epsilon=EPSILON) for _ in "ab"]

    def build(self, shape: Any) -> None:
        self.attention.build(shape, shape)
        self.narrow.build((*shape[:2], self.wide.units))
        for layer in (self.wide, *self.norms):
            layer.build(shape)

    def call(self, x: Any, mask: Any = None) -> Any:
        x = self.norms[0](x + self.attention(x, x, value_mask=mask))
        return self.norms[1](x + self.narrow(self.wide(x)))


class LayerNormLSTMCell(keras.Layer):
    """An LSTM that normalises its gates and its cell (Ba et al.)."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.state_size, self.output_size = [units, units], units
        self.from_x, self.from_h = (keras.layers.Dense(4 * units, use_bias=False) for _ in "xh")
        self.gate_norm, self.cell_norm = (keras.layers.LayerNormalization() for _ in "gc")

    def build(self, shape: Any) -> None:
        self.from_x.build(shape)
        self.gate_norm.build((None, self.from_x.units))
        for layer in (self.from_h, self.cell_norm):
            layer.build((None, self.output_size))

    def call(self, x: Any, states: Any) -> Any:
        gates = self.gate_norm(self.from_x(x) + self.from_h(states[0]))
        admit, forget, candidate, emit = ops.split(gates, 4, axis=1)
        c = ops.sigmoid(forget) * states[1] + ops.sigmoid(admit) * ops.tanh(candidate)
        h = ops.sigmoid(emit) * ops.tanh(self.cell_norm(c))
        return h, [h, c]
