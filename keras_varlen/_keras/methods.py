"""Wraps the public methods `fit`, `evaluate` and `predict`, and nothing else of a class."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import keras

Method = Callable[..., Any]
Router = Callable[[str, keras.Model, dict[str, Any], Method], Any]
"""Makes a call, from its method's name, its model, its arguments, and the method itself."""

_STOCK = {name: getattr(keras.Model, name) for name in ("fit", "evaluate", "predict")}
_router: Router


def stock(name: str, model: keras.Model, arguments: dict[str, Any]) -> Any:
    return _STOCK[name](model, **arguments)


def route(router: Router) -> None:
    """It must be in place on import: Python looks `model.fit` up before it makes the data."""
    global _router
    _router = router
    _wrap(keras.Model)


def include_hub_tasks() -> None:
    """The tasks of keras-hub refuse a `PyDataset` in their own methods, before Keras' run."""
    if hub := sys.modules.get("keras_hub"):
        _wrap(hub.models.Task)


@functools.cache
def _wrap(owner: type) -> None:
    def wrapped(name: str, method: Method) -> Method:
        signature = inspect.signature(method)

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            model, more = arguments.pop("self"), arguments.pop("kwargs", {})
            return _router(name, model, arguments | more, method)

        return call

    for name in _STOCK:
        setattr(owner, name, wrapped(name, getattr(owner, name)))
