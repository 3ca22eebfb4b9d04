"""Tells whose code will run, by the identity of functions and classes and never by their names."""

import inspect
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import keras
from keras.src.api_export import REGISTERED_OBJS_TO_NAMES

_authors: dict[Any, str] = {}


def claim_ours() -> None:
    """Notes what the package has registered, before a user can register anything more."""
    known = keras.saving.get_custom_objects()
    _claim("keras_varlen", (known[name] for name in known if name.startswith("keras_varlen>")))


def _claim(name: str, exported: Iterable[Any]) -> None:
    """Gives an author some functions and classes, with their bases, methods and helpers.

    This runs on import, so that a method which a user replaces later is the user's.
    """
    found = list(exported)
    found += {base for each in found if inspect.isclass(each) for base in each.__mro__[:-1]}
    # Keras exports neither the classes of its operations nor the functions of some metrics.
    scopes = (each.__globals__ for each in _functions(map(inspect.unwrap, _functions(found))))
    for scope in {id(each): each for each in scopes}.values():
        for each in scope.values():  # `isinstance` would make a lazy module import itself.
            is_helper = type(each) is FunctionType and each.__globals__ is scope
            if is_helper or (issubclass(type(each), type) and keras.Operation in each.__mro__):
                found.append(each)
    for each in (*found, *_functions(found)):
        _authors.setdefault(each, name)


def _functions(symbols: Iterable[Any]) -> list[Any]:
    parts = (vars(each).values() if inspect.isclass(each) else [each] for each in symbols)
    methods = (each for part in parts for each in part)
    plain = (x.__func__ if isinstance(x, classmethod | staticmethod) else x for x in methods)
    return list(filter(inspect.isfunction, plain))


def acts_as(cls: type) -> type:
    """A class or, if a user derived it and added nothing, its base."""
    adds = any(callable(value) or not name.startswith("__") for name, value in vars(cls).items())
    return cls if cls in _authors or adds or len(cls.__bases__) != 1 else acts_as(cls.__bases__[0])


def author(code: Any) -> str:
    """`"keras"`, `"keras_varlen"` or `"user"`, for a function, method, class or object's class."""
    if inspect.ismethod(code):
        return author(code.__func__)
    if not inspect.isfunction(code):
        code = acts_as(code if inspect.isclass(code) else type(code))
    return _authors.get(code, "user")


_claim("keras", REGISTERED_OBJS_TO_NAMES)
