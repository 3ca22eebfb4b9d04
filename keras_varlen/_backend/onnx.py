"""ONNX's `LSTM`, `GRU` and `RNN` operators.

TensorFlow has no such operation, so the graph gets a `PyFunc` that never runs. It has the
operator's inputs and outputs, and its token holds the attributes for the exporter.
"""

import json
from typing import Any

import keras
import tensorflow as tf
from keras import activations

from keras_varlen._backend.interface import Vendor
from keras_varlen._backend.types import Nest, Pair, Tensor

TOKEN = "keras_varlen:"
_ACTIVATIONS = {
    activations.tanh: "Tanh",
    activations.sigmoid: "Sigmoid",
    activations.relu: "Relu",
    activations.softsign: "Softsign",
    activations.hard_sigmoid: "HardSigmoid",
}
# Each operator, and Keras' index of each of its gates
_OPERATORS = {
    keras.layers.LSTMCell: ("LSTM", (0, 3, 1, 2)),
    keras.layers.GRUCell: ("GRU", (0, 1, 2)),
    keras.layers.SimpleRNNCell: ("RNN", (0,)),
}


class OnnxRnn(Vendor):
    COMPILES = SKIPS_PADDING = KERAS_PASSES_MASKS = True

    def is_cudnn(self) -> bool:
        return False

    def obstacle(self, cell: Any) -> str | None:
        if cell.compute_dtype != "float32":
            return "onnxruntime has the operator only in float32"
        if not all(f in _ACTIVATIONS for f in _activations(cell)):
            return "the ONNX operator lacks this activation"
        return None

    def run(self, cell: Any, weights: Nest, x: Tensor, state: Nest, lengths: Tensor) -> Pair:
        operator, order = _OPERATORS[type(cell)]

        def reordered(w: Tensor) -> Tensor:
            gates = tf.split(w, len(order), axis=-1)
            return tf.concat([gates[index] for index in order], axis=-1)

        kernel, recurrent, *bias = map(reordered, weights)
        width = len(order) * cell.units
        flat = tf.reshape(bias[0], [1, -1]) if bias else tf.zeros([1, width])
        inputs = [
            tf.transpose(x, [1, 0, 2]),
            *(tf.expand_dims(tf.transpose(w), 0) for w in (kernel, recurrent)),
            tf.pad(flat, [[0, 0], [0, 2 * width - flat.shape[1]]]),  # The input's, then that of `h`
            tf.fill(tf.shape(x)[:1], tf.shape(x)[1]) if lengths is None else lengths,
            *(tf.expand_dims(s, 0) for s in state),
        ]
        names = [_ACTIVATIONS[f] for f in _activations(cell)]
        attributes: dict[str, Any] = {"hidden_size": cell.units, "activations": names}
        if hard := names.count("HardSigmoid"):
            attributes.update(activation_alpha=[1 / 6] * hard, activation_beta=[0.5] * hard)
        if operator == "GRU":
            attributes["linear_before_reset"] = int(cell.reset_after)
        token, types = TOKEN + json.dumps([operator, attributes]), [x.dtype] * (1 + len(state))
        outputs, *end = tf.raw_ops.PyFunc(input=inputs, token=token, Tout=types)
        outputs.set_shape([x.shape[1], 1, x.shape[0], cell.units])
        for s in end:
            s.set_shape([1, x.shape[0], cell.units])
        outputs = tf.transpose(tf.squeeze(outputs, [1]), [1, 0, 2])
        return outputs, [tf.squeeze(s, [0]) for s in end]


def _activations(cell: Any) -> list[Any]:
    if isinstance(cell, keras.layers.SimpleRNNCell):
        return [cell.activation]
    repeats = 2 if isinstance(cell, keras.layers.LSTMCell) else 1  # The candidate and the output
    return [cell.recurrent_activation, *[cell.activation] * repeats]
