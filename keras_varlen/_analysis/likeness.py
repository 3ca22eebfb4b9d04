"""Tells which layers are equal in all but their names and the values of their weights."""

import functools
import hashlib
import inspect
import numbers
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._core.values import is_traced
from keras_varlen._keras import author, is_bookkeeping, sublayers

_PLAIN = numbers.Number | str | bytes | slice | np.generic | None
_SETTINGS = (
    keras.DTypePolicy,
    keras.InputSpec,
    keras.constraints.Constraint,
    keras.initializers.Initializer,
    keras.regularizers.Regularizer,
)
_TORCH_STORES = "_buffers", "_modules", "_parameters"  # Torch keeps some attributes in these.
_COMMON = "activity_regularizer", "autocast", "built", "dtype_policy", "supports_masking"


def form(value: Any) -> Any:
    """Values of equal forms make the same program.

    A layer's form is its class with all its attributes, and shows which of its parts are shared.
    What is not understood stands for itself alone.
    """
    return _Former().of(value)


class _Same:
    """Equal only to itself. It holds its object, whose `id` thus stays taken."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _Former:
    def __init__(self) -> None:
        self._met: dict[_Same, int] = {}

    def of(self, x: Any) -> Any:
        if isinstance(x, _PLAIN):
            return type(x), repr(x)
        if isinstance(x, list | tuple):
            return isinstance(x, list), *map(self.of, x)
        if isinstance(x, dict):
            return dict, *((self.of(key), self.of(part)) for key, part in x.items())
        if inspect.ismethod(x):
            return x.__func__, self.of(x.__self__)
        if isinstance(x, _SETTINGS):
            return type(x), self.of({k: v for k, v in sorted(vars(x).items()) if "seed" not in k})
        if isinstance(x, keras.Operation | keras.Variable | keras.KerasTensor):
            if _Same(x) in self._met:
                return "again", self._met[_Same(x)]
            self._met[_Same(x)] = len(self._met)
            return self._part(x)
        if isinstance(x, keras.random.SeedGenerator):
            return type(x)
        if isinstance(x, np.ndarray) or (ops.is_tensor(x) and _has_values(x)):
            array = ops.convert_to_numpy(x)
            return type(x), array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        return _Same(x)

    def _part(self, x: Any) -> Any:
        if isinstance(x, keras.KerasTensor):
            return x.shape, x.dtype, x.ragged
        if isinstance(x, keras.Variable):
            return tuple(x.shape), x.dtype, x.trainable
        if isinstance(x, keras.Function):
            return _Same(x)
        stores = [vars(x), *(vars(x).get(name, {}) for name in _TORCH_STORES)]
        own = {k: v for each in stores for k, v in each.items() if not is_bookkeeping(x, k)}
        if isinstance(x, keras.Layer):
            own |= {name: getattr(x, name) for name in (*_COMMON, "trainable")}
            own |= {"layers": sublayers(x, recursive=False)[1:], "weights": x.weights}
        own |= {"name": x.name} if _reads_names(x.__class__) else {}
        return type(x), self.of(dict(sorted(own.items())))


def _has_values(x: Any) -> bool:
    """A layer may have kept a tensor from a symbolic call. A variable's values may change."""
    is_variable = hasattr(x, "assign") or getattr(x, "requires_grad", False)
    return not (is_variable or is_traced(x) or getattr(x, "is_meta", False))


@functools.cache
def _reads_names(kind: Any) -> bool:
    """Whether a user's methods could tell layers apart by their names."""
    methods = (each for base in kind.__mro__ for each in vars(base).values())
    own = (each for each in methods if inspect.isfunction(each) and author(each) == "user")
    return any({"name", "path"} & set(each.__code__.co_names) for each in own)
