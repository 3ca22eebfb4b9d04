"""Reaches into the call of a stock layer, where Keras offers no argument for what we need.

A hook acts only in the thread that set it, and leaves nothing behind.
"""

import collections
import contextlib
import functools
import re
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import Any

import keras
from keras.src import backend
from keras.src.layers import layer as layer_module
from keras.src.ops import nn as nn_module

from keras_varlen._keras import author, get_mask, relies_on

Hook = Callable[..., Any]
_Slot = tuple[int, str]  # The `id` of an object, and the name of an attribute
_CALLS = "call", "quantized_call"

_hooks: ContextVar[dict[_Slot, Hook]] = ContextVar("hooks")
_is_quiet = ContextVar("is_quiet", default=False)
_lock = threading.Lock()
_users: collections.Counter[_Slot] = collections.Counter()
_own_values: dict[_Slot, Any] = {}  # None where the class holds the attribute


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def hooking(owners: Iterable[Any], name: str, hook: Hook) -> Iterator[None]:
    """Within this, `owner.name(...)` runs `hook(owner, the original, ...)` and no earlier hook."""
    slots = {(id(owner), name): owner for owner in owners}
    with setting(_hooks, _hooks.get({}) | dict.fromkeys(slots, hook)), ExitStack() as stack:
        for owner in slots.values():
            stack.enter_context(_replacing(owner, name, _dispatcher))
        yield


def _dispatcher(owner: Any, name: str) -> Any:
    def dispatch(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        hook = _hooks.get({}).get((id(owner), name))
        return hook(owner, original, *args, **kwargs) if hook else original(*args, **kwargs)

    hooked = in_place_of(getattr(owner, name), dispatch)
    if isinstance(owner, type):  # Only a plain function binds as a method.
        return lambda *args, **kwargs: hooked(*args, **kwargs)
    return hooked


def in_place_of(original: Hook, function: Hook, *first: Any) -> Hook:
    """Runs `function(*first, original, ...)`, and shows the signature of `original`."""
    hooked: Any = functools.partial(function, *first, original)
    hooked.__wrapped__ = original
    return hooked


@contextlib.contextmanager
def _replacing(owner: Any, name: str, make: Callable[[Any, str], Any]) -> Iterator[None]:
    """Threads share an object, so the first in sets the attribute and the last out restores it."""
    slot = id(owner), name
    with _lock:
        if not _users[slot]:
            _own_values[slot] = vars(owner).get(name)
            _put(owner, name, make(owner, name))
        _users[slot] += 1
    try:
        yield
    finally:
        with _lock:
            _users[slot] -= 1
            if not _users[slot]:
                del _users[slot]
                _put(owner, name, _own_values.pop(slot))


def _put(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute without Keras' tracking, or with None removes it."""
    if isinstance(owner, type):
        delattr(owner, name) if value is None else setattr(owner, name, value)
    elif value is None:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


def unhooked(_: Any, original: Hook, /, *args: Any, **kwargs: Any) -> Any:
    """The hook that changes nothing."""
    return original(*args, **kwargs)


@contextlib.contextmanager
def watching(operations: Sequence[Any], watcher: Hook = unhooked) -> Iterator[None]:
    """Hooks the `call` of these operations, and suspends all earlier hooks on any `call`."""
    others = {slot: hook for slot, hook in _hooks.get({}).items() if slot[1] not in _CALLS}
    plain, quantised = ([x for x in operations if _call_name(x) == name] for name in _CALLS)
    with (
        setting(_hooks, others),
        hooking(plain, "call", watcher),
        hooking(quantised, "quantized_call", watcher),
        running_once(*operations),
    ):
        yield


def _call_name(operation: Any) -> str:
    return _CALLS[bool(getattr(operation, "quantization_mode", None))]


def running_once(*layers: keras.Layer) -> AbstractContextManager[None]:
    """Suspends `keras.RematScope`, whose second run would come after the hooks are gone."""
    relies_on("_remat_mode")
    repeating = (layer for layer in layers if getattr(layer, "_remat_mode", None))
    return hooking(repeating, "rematerialized_call", lambda _, __, call, /, *args, **kwargs: call)


def early_masks(layer: keras.Layer) -> AbstractContextManager[None]:
    """Attaches a layer's output masks before Keras takes its activity penalty, not after."""
    watcher = _hooks.get({}).get((id(layer), _call_name(layer)), unhooked)

    def with_masks(call: Hook, /, *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if args else next(iter(kwargs.values()))
        if (masks := kwargs.get("mask")) is None:
            masks = keras.tree.map_structure(get_mask, inputs)
        outputs = call(*args, **kwargs)
        if layer.supports_masking:
            layer._set_mask_metadata(inputs, outputs, masks)
        return outputs

    def hook(_: Any, call: Hook, /, *args: Any, **kwargs: Any) -> Any:
        return watcher(layer, in_place_of(call, with_masks), *args, **kwargs)

    return hooking([layer], _call_name(layer), hook)


def regularizer(layer: keras.Layer) -> Any:
    """A layer's own activity regulariser, whether or not it is hooked."""
    with _lock:
        return _own_values.get((id(layer), "activity_regularizer"), layer.activity_regularizer)


def moments(layer: keras.Layer, hook: Hook) -> AbstractContextManager[None]:
    """Makes `hook(layer, original, x, mask)` give a batch normalisation's statistics."""
    relies_on("_moments")
    return hooking([layer], "_moments", hook)


def owner_of_moments(layer: keras.Layer) -> type:
    """The class that defines how a batch normalisation computes its statistics."""
    return next(cls for cls in type(layer).__mro__ if "_moments" in vars(cls))


def attending(layers: Sequence[keras.Layer], hook: Hook) -> AbstractContextManager[None]:
    """Hooks the part of attention layers that lies between their projections."""
    relies_on("_compute_attention")
    return hooking(layers, "_compute_attention", hook)


def attends_as_keras(layer: keras.Layer) -> bool:
    """Whether that part of an attention layer is Keras' own, and so knows no positions."""
    parts = type(layer)._compute_attention, type(layer)._masked_softmax
    return all(author(each) == "keras" for each in parts)


@contextlib.contextmanager
def multiplying(tensor_class: type, hook: Hook) -> Iterator[None]:
    """Hooks the functions that attention by hand is made of. The hook first gets their names.

    `a @ b` counts as `"matmul"` if `a` is of that class.
    """

    def named(name: str) -> Hook:
        return lambda _, call, /, *args, **kwargs: hook(name, call, *args, **kwargs)

    def operator(_: type, call: Hook, a: Any, b: Any) -> Any:
        is_hooked = len(a.shape) > 2 and type(a) is tensor_class
        return hook("matmul", call, a, b) if is_hooked else call(a, b)

    functions = getattr(backend, "ops", backend)  # Keras 3.16 has moved them.
    with (
        hooking([functions.numpy], "einsum", named("einsum")),
        hooking([functions.numpy], "matmul", named("matmul")),
        hooking([functions.nn], "dot_product_attention", named("dot_product_attention")),
        hooking([functions.nn], "softmax", named("softmax")),
        hooking([tensor_class], "__matmul__", operator),
    ):
        yield


@contextlib.contextmanager
def any_sizes(layers: Sequence[Any], nested: bool = False) -> Iterator[None]:
    """Lets a `Sequential` take symbols of any size, as it does tensors. It is quiet too.

    With `nested`, a functional model takes any size as well.
    """
    graphs = [each._functional for each in layers if isinstance(each, keras.Sequential)]
    graphs += [each for each in layers if nested and isinstance(each, keras.Function)]
    unchecked = hooking(filter(None, graphs), "_assert_input_compatibility", lambda *_: None)
    with quiet_about_masks(), unchecked:
        yield


@contextlib.contextmanager
def quiet_about_masks() -> Iterator[None]:
    """Hides Keras' warnings about calls that this package makes, and that it answers for.

    Python's own filters belong to the whole process, so this leaves them alone.
    """
    with (
        setting(_is_quiet, True),
        _replacing(layer_module, "warnings", _quieter_warnings),
        _replacing(nn_module, "warnings", _quieter_warnings),
    ):
        yield


def is_quiet() -> bool:
    return _is_quiet.get()


def _quieter_warnings(*_: Any) -> Any:
    def warn(message: Any, category: Any = None, stacklevel: int = 1, **more: Any) -> None:
        is_about_masks = re.search("does not support masking|softmax over axis", str(message))
        if not (is_about_masks and is_quiet()):
            warnings.warn(message, category, stacklevel + 1, **more)

    return types.SimpleNamespace(**vars(warnings) | {"warn": warn})
