"""Keeps all of a model's state through the calls that a check makes, also what Keras cannot see."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._analysis.kinds import is_users
from keras_varlen._keras import sublayers
from keras_varlen._keras.unchanged import unchanged

_DEPTH = 3  # Of the containers and modules inside a layer


def stateful_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in sublayers(model) if getattr(layer, "stateful", False)]


def refuse_stateful(model: keras.Model, cure: str) -> None:
    if stateful := stateful_layers(model):
        raise ValueError(
            f"Layer {stateful[0].name!r} is stateful, so its results would depend on the "
            f"batching. {cure}"
        )


@contextlib.contextmanager
def untouched(model: keras.Layer) -> Iterator[keras.StatelessScope]:
    """On leaving, the model's variables, buffers and attributes are as they were."""
    before = [(x, read(x)) for x in foreign(model).values()]
    try:
        with unchanged([model]), keras.StatelessScope(collect_losses=True) as scope:
            yield scope
    finally:
        for x, value in before:
            if read(x).tobytes() != value.tobytes():
                _write(x, value)


def foreign(model: keras.Layer) -> dict[str, Any]:
    """By path, what layers can change in place: `tf.Variable`s, torch tensors and JAX refs."""
    found: dict[str, Any] = {}
    for layer in sublayers(model):
        if is_users(layer) or isinstance(layer, keras.layers.TorchModuleWrapper):
            found.update(_held(layer.path or layer.name, vars(layer), _DEPTH + 1))
    known = {id(variable.value) for variable in model.variables} if found else set()
    return {path: x for path, x in found.items() if id(x) not in known}


def read(x: Any) -> np.ndarray:
    return np.array(ops.convert_to_numpy(x[...]))


def _write(x: Any, value: np.ndarray) -> None:
    if hasattr(x, "assign"):
        x.assign(value)
    elif hasattr(x, "copy_"):
        x.data = ops.convert_to_tensor(value, x.dtype)
    else:
        x[...] = value


def _held(path: str, x: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(x, keras.Layer | keras.Variable) or getattr(x, "is_meta", False):
        return  # On torch, a symbolic call may leave a tensor without values.
    if hasattr(type(x), "scatter_update") or hasattr(x, "copy_") or type(x).__name__ == "Ref":
        yield path, x
    elif depth and isinstance(x, dict | list | tuple):
        for name, part in x.items() if isinstance(x, dict) else enumerate(x):
            yield from _held(f"{path}/{name}", part, depth - 1)
    elif hasattr(type(x), "named_buffers"):  # A torch module
        yield from ((f"{path}/{name}", part) for name, part in x.named_buffers())
    elif depth and hasattr(type(x), "submodules"):  # A TensorFlow module
        yield from _held(path, vars(x), depth - 1)
