"""Spares layers their symbolic calls, in which Keras runs their code to learn their shapes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import keras

from keras_varlen._keras.hooks import _hooking

_answerers: ContextVar[dict[int, Callable[..., Any]]] = ContextVar("answerers")


@contextlib.contextmanager
def answering(layers: Sequence[keras.Layer], answerer: Callable[..., Any]) -> Iterator[None]:
    """Within this, `answerer(layer, original, *args, **kwargs)` gives each one's output specs."""
    with contextlib.ExitStack() as stack:
        token = _answerers.set(_answerers.get({}) | dict.fromkeys(map(id, layers), answerer))
        stack.callback(_answerers.reset, token)
        for layer in layers:
            stack.enter_context(_hooking(layer, "compute_output_spec", _answered))
        yield


def _answered(layer: keras.Layer, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    answerer = _answerers.get({}).get(id(layer))
    return own(*args, **kwargs) if answerer is None else answerer(layer, own, *args, **kwargs)
