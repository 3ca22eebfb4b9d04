"""Other libraries' kernels for a whole LSTM or GRU layer: one module for each."""

import importlib
from typing import TYPE_CHECKING, cast

from keras_varlen._backend import NAME, target
from keras_varlen._backend.protocols import Vendor

if TYPE_CHECKING:
    from keras_varlen._backend.vendors import jax, onnx, tensorflow, torch

    _vendors: list[Vendor] = [jax, onnx, tensorflow, torch]


def current() -> Vendor:
    """The vendor of the runtime that the calling code is traced for."""
    name = "onnx" if target.runtime() == "onnx" else NAME
    return cast(Vendor, importlib.import_module(f"{__name__}.{name}"))
