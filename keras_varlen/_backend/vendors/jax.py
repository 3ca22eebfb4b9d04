"""cuDNN's LSTM on JAX: through stock Keras' call without lengths, and JAX's own with them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_varlen._backend.types import Tensor
from keras_varlen._backend.vendors import cudnn
from keras_varlen._keras import backend_rnn

COMPILES = True
SKIPS_PADDING = False
KERAS_PASSES_MASKS = False


def is_cudnn() -> bool:
    return True


def obstacle(cell: Any) -> str | None:
    if jax.default_backend() != "gpu":
        return "cuDNN needs a GPU"
    if not isinstance(cell, keras.layers.LSTMCell) or cell.compute_dtype != "float32":
        return "JAX calls cuDNN only for an LSTM in float32"
    if jax.device_count() > 1 and keras.distribution.distribution() is not None:
        return "JAX cannot split a call of cuDNN over devices"
    if found := cudnn.obstacle(cell):
        return found
    if not backend_rnn("cudnn_ok")(cell.activation, cell.recurrent_activation, False):
        return f"Keras {keras.__version__} does not call cuDNN on JAX"
    return None


def run(
    cell: Any, weights: Sequence[Tensor], x: Tensor, state: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, Sequence[Tensor]]:
    if lengths is None:
        activations = cell.activation, cell.recurrent_activation
        with cudnn.no_fallback(cell):
            return backend_rnn("lstm")(x, *state, None, *weights, *activations, True)[1:]

    from jax.experimental import rnn

    kernel, recurrent, bias = weights
    flat = jnp.concatenate([kernel.T.ravel(), recurrent.T.ravel(), bias, jnp.zeros_like(bias)])
    outputs, h, c = rnn.lstm(
        x,
        *(s[None] for s in state),
        flat,
        lengths,
        input_size=kernel.shape[0],
        hidden_size=cell.units,
        num_layers=1,
        dropout=0.0,
        bidirectional=False,
    )
    return outputs, (h[0], c[0])
