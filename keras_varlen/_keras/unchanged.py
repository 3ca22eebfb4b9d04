"""Undoes what a user's layers set on themselves in a call that a tool makes for its own ends."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from keras_varlen._keras import attributes_of_all, author, sublayers

_DEPTH = 3  # Of the containers and plain objects inside a layer, in which it may keep a table
_BUFFERS = "_buffers"  # Where torch keeps what `register_buffer` is given


@contextlib.contextmanager
def unchanged(operations: Iterable[Any]) -> Iterator[dict[Any, Any]]:
    """On leaving, each built layer of a user has the attributes that it had before.

    A layer that has built itself or gained a sublayer keeps all, as its first real call would.
    The dict then holds each value that had replaced another, under a key for its place.
    """
    layers = (x for each in operations if isinstance(each, keras.Layer) for x in sublayers(each))
    before = [
        (layer, _parts(layer), list(_contents(vars(layer), _DEPTH)))
        for layer in {id(x): x for x in layers if x.built and author(x) == "user"}.values()
    ]
    removed: dict[Any, Any] = {}
    try:
        yield removed
    finally:
        for layer, parts, contents in before:
            for holder, held in contents if _parts(layer) == parts else ():
                removed |= _put_back(holder, held)


def _parts(layer: keras.Layer) -> tuple[int, int]:
    return len(sublayers(layer, recursive=False)), len(layer.variables)


def _contents(holder: Any, depth: int) -> Iterator[tuple[Any, Any]]:
    """Each list and dict that is reached from this one, with a copy of it."""
    held = dict(holder) if isinstance(holder, dict) else list(holder)
    yield holder, held
    named = held.items() if isinstance(held, dict) else enumerate(held)
    for name, value in named if depth else ():
        if name not in attributes_of_all(of_models=False) or name == _BUFFERS:
            if isinstance(value, dict | list):
                yield from _contents(value, depth - 1)
            elif _is_plain_object(value):
                yield from _contents(vars(value), depth - 1)


def _is_plain_object(value: Any) -> bool:
    is_keras = isinstance(value, keras.Variable | keras.KerasTensor) or author(value) != "user"
    is_state = hasattr(value, "__dict__") and not (callable(value) or hasattr(value, "shape"))
    return is_state and not is_keras and not isinstance(value, type(keras))


def _put_back(holder: Any, held: Any) -> dict[Any, Any]:
    if isinstance(held, list):
        if list(map(id, holder)) != list(map(id, held)):
            holder[:] = held
        return {}
    removed = {}
    for name in [*holder, *held]:
        is_hook = _is_hook(holder.get(name)) or _is_hook(held.get(name))
        if is_hook or name in attributes_of_all(of_models=False):
            continue
        if name in holder and name not in held:
            del holder[name]
        elif name in held and holder.get(name, holder) is not held[name]:
            removed[id(holder), repr(name)] = holder.get(name)
            holder[name] = held[name]
    return removed


def _is_hook(value: Any) -> bool:
    """Another thread may have set it, or taken it off."""
    return isinstance(value, functools.partial) and hasattr(value, "__wrapped__")
