"""What cuDNN's kernels, and PyTorch's copies of them, can compute."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras


def obstacle(cell: Any) -> str | None:
    if isinstance(cell, keras.layers.SimpleRNNCell):
        return "the vendor's kernel is for LSTM and GRU"
    is_tanh = cell.activation in (keras.activations.tanh, keras.ops.tanh)
    if not is_tanh or cell.recurrent_activation not in (
        keras.activations.sigmoid,
        keras.ops.sigmoid,
    ):
        return "the vendor's kernel has only the activations tanh and sigmoid"
    if not cell.use_bias:
        return "the vendor's kernel needs a bias"
    if not getattr(cell, "reset_after", True):
        return "the vendor's GRU needs reset_after=True"
    return None


@contextlib.contextmanager
def no_fallback(cell: Any) -> Iterator[None]:
    """Reports the refusal at which stock Keras would silently run its slow loop."""
    try:
        yield
    except NotImplementedError as error:
        raise RuntimeError(
            f"cuDNN could not run {cell.name!r}. Give the layer use_cudnn=False or engine='fused'."
        ) from error
