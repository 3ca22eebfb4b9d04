"""Reaches into the call of a stock layer, where Keras offers no argument for a mask."""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask

from keras_varlen._keras.assumptions import relies_on

_lock = threading.Lock()
_users: collections.Counter[tuple[int, str]] = collections.Counter()
_own_values: dict[tuple[int, str], Any] = {}  # None where the class holds the attribute


@contextlib.contextmanager
def _hooking(layer: keras.Layer, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Within this, `layer.name(...)` runs `hook(layer, original, ...)`.

    Replicas call one layer from several threads, so the first in sets the hook and the
    last out removes it. A hook must therefore find its masks in a context variable.
    """
    key, attributes = (id(layer), name), vars(layer)
    with _lock:
        if not _users[key]:
            original, _own_values[key] = getattr(layer, name), attributes.get(name)
            attributes[name] = functools.partial(hook, layer, original)
            attributes[name].__wrapped__ = original  # Its signature stays readable.
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                if (value := _own_values.pop(key)) is None:
                    attributes.pop(name, None)
                else:
                    attributes[name] = value


def penalty(layer: keras.Layer, hook: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Makes `hook(layer, regularizer, output)` give a layer's activity penalty."""
    return _hooking(layer, "activity_regularizer", hook)


def regularizer(layer: keras.Layer) -> Any:
    """A layer's own activity regulariser, whether or not it is hooked."""
    with _lock:
        return _own_values.get((id(layer), "activity_regularizer"), layer.activity_regularizer)


def moments(layer: keras.Layer, hook: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Makes `hook(layer, original, x, mask)` give a batch normalisation's statistics."""
    relies_on("_moments")
    return _hooking(layer, "_moments", hook)


def owner_of_moments(layer: keras.Layer) -> type:
    """The class that defines how a batch normalisation computes its statistics."""
    return next(cls for cls in type(layer).__mro__ if "_moments" in vars(cls))


def running_once(layer: keras.Layer) -> contextlib.AbstractContextManager[Any]:
    """Suspends `keras.RematScope`, whose second run would come after the hooks are gone."""
    if not layer._remat_mode:
        return contextlib.nullcontext()
    return _hooking(layer, "rematerialized_call", lambda _, __, call, /, *args, **kwargs: call)


def early_masks(layer: keras.Layer) -> contextlib.AbstractContextManager[Any]:
    """Attaches a layer's output masks before Keras takes its activity penalty, not after."""
    return _hooking(layer, "quantized_call" if layer.quantization_mode else "call", _with_masks)


def _with_masks(layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    inputs = args[0] if args else next(iter(kwargs.values()))
    masks = kwargs.get("mask")
    if masks is None:
        masks = keras.tree.map_structure(get_keras_mask, inputs)
    outputs = call(*args, **kwargs)
    if layer.supports_masking:
        layer._set_mask_metadata(inputs, outputs, masks)
    return outputs


def saving_unloadable_h5() -> bool:
    """Whether Keras is writing, as `.h5`, a `Sequential` that it could not build to load it.

    A layer's `get_config` is all of ours that runs then, and only the stack shows the model.
    """
    relies_on("use_legacy_config")
    if not global_state.get_global_attribute("use_legacy_config", False):
        return False
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "save_model_to_hdf5":
        frame = frame.f_back
    model = frame.f_locals.get("model") if frame else None
    return isinstance(model, keras.Sequential) and not model._functional and bool(model.weights)
