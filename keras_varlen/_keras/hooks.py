"""Reaches into the call of a stock layer, where Keras offers no argument for what we need."""

import collections
import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common.masking import get_keras_mask
from keras.src.layers import layer as layer_module
from keras.src.ops import nn as nn_module

from keras_varlen._keras.assumptions import relies_on
from keras_varlen._keras.authors import author

_lock = threading.Lock()
_users: collections.Counter[tuple[int, str]] = collections.Counter()
_own_values: dict[tuple[int, str], Any] = {}  # None where the class holds the attribute


@contextlib.contextmanager
def _hooking(layer: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Within this, `layer.name(...)` runs `hook(layer, original, ...)`. Or a module or class.

    Replicas call one layer from several threads, so the first in sets the hook and the
    last out removes it. A hook must therefore find its masks in a context variable.
    """
    key = id(layer), name
    with _lock:
        if not _users[key]:
            original, _own_values[key] = getattr(layer, name), vars(layer).get(name)
            hooked: Any = functools.partial(hook, layer, original)
            hooked.__wrapped__ = original  # Its signature stays readable.
            _put(layer, name, (lambda *x: hooked(*x)) if isinstance(layer, type) else hooked)
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                _put(layer, name, _own_values.pop(key))


def _put(holder: Any, name: str, value: Any) -> None:
    """Sets an attribute without Keras' tracking, or with None removes it."""
    if isinstance(holder, type):
        delattr(holder, name) if value is None else setattr(holder, name, value)
    elif value is None:
        vars(holder).pop(name, None)
    else:
        vars(holder)[name] = value


Watcher = Callable[..., Any]
_watcher: ContextVar[tuple[frozenset[int], Any]] = ContextVar(
    "watcher", default=(frozenset(), None)
)
_attender: ContextVar[Any] = ContextVar("attender", default=None)
_multiplier: ContextVar[tuple[Any, Any]] = ContextVar("multiplier", default=(None, None))
_early: ContextVar[frozenset[int]] = ContextVar("early", default=frozenset())
_is_quiet: ContextVar[bool] = ContextVar("is_quiet", default=False)


@contextlib.contextmanager
def watching(operations: Sequence[Any], watcher: Watcher | None) -> Iterator[None]:
    """Within this, `watcher(operation, its call, *args, **kwargs)` replaces each one's `call`.

    It takes the place of any earlier watcher. Other threads go on calling the operations as ever.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_watcher.reset, _watcher.set((frozenset(map(id, operations)), watcher)))
        for each in operations:
            stack.enter_context(_hooking(each, _call_name(each), _watched))
            stack.enter_context(running_once(each))
        yield


def _call_name(operation: Any) -> str:
    return "quantized_call" if getattr(operation, "quantization_mode", None) else "call"


def _watched(operation: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    watched, watcher = _watcher.get()
    if id(operation) in _early.get():
        call = functools.partial(_with_masks, operation, call)
        call.__wrapped__ = call.args[1]  # type: ignore[attr-defined]
    if id(operation) in watched:
        return watcher(operation, call, *args, **kwargs)
    return call(*args, **kwargs)


@contextlib.contextmanager
def attending(layers: Sequence[keras.Layer], watcher: Watcher) -> Iterator[None]:
    """`watching`, for the part of attention layers that lies between their projections."""
    relies_on("_compute_attention")
    with contextlib.ExitStack() as stack:
        stack.callback(_attender.reset, _attender.set(watcher))
        for each in layers:
            stack.enter_context(_hooking(each, "_compute_attention", _attended))
        yield


def _attended(layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    watcher = _attender.get()
    return call(*args, **kwargs) if watcher is None else watcher(layer, call, *args, **kwargs)


@contextlib.contextmanager
def multiplying(tensor_class: type, watcher: Watcher) -> Iterator[None]:
    """`watching`, for the functions that attention by hand is made of, which go by their names.

    `a @ b` counts as `"matmul"` if `a` is of that class.
    """
    functions = getattr(backend, "ops", backend)  # Keras 3.16 has moved them.
    with contextlib.ExitStack() as stack:
        stack.callback(_multiplier.reset, _multiplier.set((tensor_class, watcher)))
        for module, name in (
            *((functions.numpy, name) for name in ("einsum", "matmul")),
            *((functions.nn, name) for name in ("dot_product_attention", "softmax")),
        ):
            stack.enter_context(_hooking(module, name, functools.partial(_multiplied, name)))
        stack.enter_context(_hooking(tensor_class, "__matmul__", _at))
        yield


def _multiplied(name: str, _: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _, watcher = _multiplier.get()
    return call(*args, **kwargs) if watcher is None else watcher(name, call, *args, **kwargs)


def _at(_: type, call: Callable[..., Any], a: Any, b: Any) -> Any:
    is_watched = type(a) is _multiplier.get()[0] and len(a.shape) > 2
    return _multiplied("matmul", None, call, a, b) if is_watched else call(a, b)


def attends_as_keras(layer: keras.Layer) -> bool:
    """Whether that part of an attention layer is Keras' own, and so knows no positions."""
    parts = type(layer)._compute_attention, type(layer)._masked_softmax
    return all(author(each) == "keras" for each in parts)


@contextlib.contextmanager
def quiet_about_masks() -> Iterator[None]:
    """Hides Keras' warnings about calls that this package makes, and that it answers for.

    Python's own filters belong to the whole process, so this leaves them alone.
    """
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def is_quiet() -> bool:
    return _is_quiet.get()


class _Warnings:
    """Stands for the module `warnings` in the two modules of Keras that give those warnings."""

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, **more: Any) -> None:
        is_ours = re.search("does not support masking|softmax over axis", str(message))
        if not (is_ours and _is_quiet.get()):
            warnings.warn(message, category, stacklevel + 1, **more)


layer_module.warnings = nn_module.warnings = _Warnings()


def penalty(layer: keras.Layer, hook: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Makes `hook(layer, regularizer, output)` give a layer's activity penalty."""
    return _hooking(layer, "activity_regularizer", hook)


def added_loss(
    layer: keras.Layer, hook: Callable[..., Any]
) -> contextlib.AbstractContextManager[Any]:
    """Makes `hook(layer, original, loss)` take what a layer gives to `add_loss`."""
    return _hooking(layer, "add_loss", hook)


def config(layer: keras.Layer, hook: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Makes `hook(layer, original)` give a layer's config."""
    return _hooking(layer, "get_config", hook)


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
    relies_on("_remat_mode")
    if not getattr(layer, "_remat_mode", None):
        return contextlib.nullcontext()
    return _hooking(layer, "rematerialized_call", lambda _, __, call, /, *args, **kwargs: call)


@contextlib.contextmanager
def any_sizes(layers: Sequence[Any], nested: bool = False) -> Iterator[None]:
    """Lets a `Sequential` take symbols of any size, as it does tensors. It is quiet too.

    With `nested`, a functional model takes any size as well.
    """
    graphs = [each._functional for each in layers if isinstance(each, keras.Sequential)]
    graphs += [each for each in layers if nested and isinstance(each, keras.Function)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(quiet_about_masks())
        for graph in filter(None, graphs):
            stack.enter_context(_hooking(graph, "_assert_input_compatibility", _unless_quiet))
        yield


def _unless_quiet(_: Any, check: Callable[..., None], *args: Any) -> None:
    if not is_quiet():
        check(*args)


@contextlib.contextmanager
def early_masks(layer: keras.Layer) -> Iterator[None]:
    """Attaches a layer's output masks before Keras takes its activity penalty, not after."""
    token = _early.set(_early.get() | {id(layer)})
    try:
        with _hooking(layer, _call_name(layer), _watched):
            yield
    finally:
        _early.reset(token)


def _with_masks(layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    inputs = args[0] if args else next(iter(kwargs.values()))
    masks = kwargs.get("mask")
    if masks is None:
        masks = keras.tree.map_structure(get_keras_mask, inputs)
    outputs = call(*args, **kwargs)
    if layer.supports_masking:
        layer._set_mask_metadata(inputs, outputs, masks)
    return outputs
