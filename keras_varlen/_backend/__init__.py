"""All that differs between backends, and every private Keras name we rely on.

Each backend module defines the same functions; `tensorflow.py` documents them.
Torch has only those of the general loop, as it does not run the fused engine.
"""

import importlib
from typing import Any

import keras
from keras.src.backend import compute_output_spec
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask as get_mask
from keras.src.backend.common.masking import set_keras_mask as set_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell

__all__ = [
    "NAME",
    "DropoutRNNCell",
    "call_context_training",
    "compute_output_spec",
    "get_mask",
    "in_symbolic_scope",
    "native",
    "set_mask",
    "sublayers",
]

NAME: str = keras.backend.backend()
if NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        f"keras_varlen does not run on the Keras backend {NAME!r}. "
        "Set KERAS_BACKEND to 'tensorflow', 'jax' or 'torch'."
    )

native: Any = importlib.import_module(f"{__name__}.{NAME}")


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """A layer and all those nested in it."""
    return layer._flatten_layers()


def call_context_training() -> bool | None:
    """The `training` that a layer called from here would inherit."""
    context = global_state.get_global_attribute("current_call_ctx")
    return context and context.get_value("training")
