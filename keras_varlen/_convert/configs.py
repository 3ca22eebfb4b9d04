"""Configs for layers whose own `get_config` is broken, as that of keras-hub's Llama block is."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from keras_varlen._graph.kinds import is_users
from keras_varlen._keras import hooks, sublayers


def config_of(layer: keras.Layer) -> dict[str, Any]:
    """The layer's config or, if that reads a missing attribute, its constructor's arguments."""
    try:
        return type(layer).get_config(layer)
    except AttributeError:
        _, *taken = inspect.signature(type(layer).__init__).parameters.values()
        names = [each.name for each in taken if each.kind is not each.VAR_KEYWORD]
        if not all(hasattr(layer, name) for name in names):
            raise
    own = {name: getattr(layer, name) for name in names}
    return {"name": layer.name, "trainable": layer.trainable, "dtype": layer.dtype_policy, **own}


@contextlib.contextmanager
def savable(model: keras.Model) -> Iterator[None]:
    """Within this, Keras takes the config of each user's layer from `config_of`."""
    with contextlib.ExitStack() as stack:
        for part in filter(is_users, sublayers(model)):
            stack.enter_context(hooks.config(part, lambda layer, _: config_of(layer)))
        yield
