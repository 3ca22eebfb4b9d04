"""cuDNN on TensorFlow, through the call that stock Keras makes."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import context

from keras_varlen._backend import tensorflow as native
from keras_varlen._backend.types import Tensor
from keras_varlen._backend.vendors import cudnn
from keras_varlen._keras import backend_rnn

COMPILES = False
SKIPS_PADDING = False
KERAS_PASSES_MASKS = True


def is_cudnn() -> bool:
    return True


def obstacle(cell: Any) -> str | None:
    scope = context.context().device_name if tf.executing_eagerly() else tf.no_op().device
    if not tf.config.list_logical_devices("GPU") or "CPU" in (scope or ""):
        return "cuDNN needs a GPU"
    if native.shapes_are_static():
        return "XLA cannot compile TensorFlow's call of cuDNN"
    return cudnn.obstacle(cell)


def run(
    cell: Any, weights: Sequence[Tensor], x: Tensor, state: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, Sequence[Tensor]]:
    call = backend_rnn("lstm" if isinstance(cell, keras.layers.LSTMCell) else "gru")
    mask = None if lengths is None else tf.sequence_mask(lengths, tf.shape(x)[1])
    activations = cell.activation, cell.recurrent_activation
    with cudnn.no_fallback(cell):
        _, outputs, state = call(x, *state, mask, *weights, *activations, return_sequences=True)
    return outputs, state
