"""Configs for layers whose own `get_config` is broken, as that of keras-hub's Llama block is."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_varlen._analysis.kinds import is_users
from keras_varlen._keras import from_keras, hooks, sublayers


def config_of(layer: keras.Layer, own: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`own()` or, if that fails, the arguments of the layer's constructor."""
    try:
        return _for_constructor(layer, own())
    except (AttributeError, NotImplementedError):
        _, *taken = inspect.signature(type(layer).__init__).parameters.values()
        names = [each.name for each in taken if each.kind is not each.VAR_KEYWORD]
        if not all(hasattr(layer, name) for name in names):
            raise
    given = {name: getattr(layer, name) for name in names}
    return {"name": layer.name, "trainable": layer.trainable, "dtype": layer.dtype_policy, **given}


def _for_constructor(layer: keras.Layer, config: dict[str, Any]) -> dict[str, Any]:
    """The config without the arguments of `build`, which keras-hub's GPT-NeoX block adds to it."""
    kind = type(layer)
    if not (is_users(layer) and from_keras(kind.from_config)):
        return config
    constructors = (inspect.signature(base.__init__) for base in kind.__mro__)  # type: ignore[misc]
    taken = {name for each in constructors for name in each.parameters}
    strays = inspect.signature(kind.build).parameters.keys() - taken
    return {key: value for key, value in config.items() if key not in strays}


@contextlib.contextmanager
def savable(model: keras.Model) -> Iterator[None]:
    """Within this, Keras takes the config of each user's layer from `config_of`."""
    with contextlib.ExitStack() as stack:
        for part in filter(is_users, sublayers(model)):
            if not from_keras(part.get_config):  # Keras' own works only while nothing replaces it.
                stack.enter_context(hooks.hooking([part], "get_config", config_of))
        yield
