"""The arguments that a wrapper hands on, which may be any that its layer takes."""

import inspect
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core.values import is_tensor, to_tensor
from keras_varlen._keras import get_mask, set_mask, sublayers
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._reading import Spec, origin
from keras_varlen.layers import _inner

_OWN_KEYWORDS = "valid_length", "mask", "training", "options"


def with_options_apart(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Moves the keywords that hold no tensor into `options`, as Keras refuses a mixture."""

    def convert(x: Any) -> Any:
        return to_tensor(x) if isinstance(x, np.ndarray) else x

    def holds_tensors(value: Any) -> bool:
        return any(isinstance(x, keras.KerasTensor) or is_tensor(x) for x in tree.flatten(value))

    args = args or (kwargs.pop("inputs"),)
    own = {name: kwargs.pop(name) for name in _OWN_KEYWORDS if name in kwargs}
    if not tree.is_nested(args[0]) and isinstance(own.get("mask"), list):
        own["mask"] = np.asarray(own["mask"])
    args, kwargs = tree.map_structure(convert, (args, kwargs))
    if options := {name: value for name, value in kwargs.items() if not holds_tensors(value)}:
        own["options"] = {**(own.get("options") or {}), **options}
    return args, own | {name: value for name, value in kwargs.items() if name not in options}


def takes_mask(layer: keras.Layer) -> bool:
    """Whether a user's code inside a layer has a parameter for the mask."""
    own = (part for part in sublayers(layer) if origin(part) == "user")
    return any("mask" in inspect.signature(part.call).parameters for part in own)


def symbol(x: keras.KerasTensor, spec: Spec, layer: keras.Layer) -> keras.KerasTensor:
    """Stands for `x` where only a layer's shapes are wanted. A user's code may need its mask."""
    new = keras.KerasTensor(x.shape, x.dtype)
    if spec.mask_rank and takes_mask(layer):
        set_mask(new, keras.KerasTensor(x.shape[: spec.mask_rank], "bool"))
    return new


class WrappedCall:
    """A call of a layer, as a function of its distinct tensors.

    Attributes:
        tensors: The tensors among the arguments, each listed once.
        given: For each tensor, the wrapper's `valid_length` and `mask` that describe it.
        form: All that the arguments hold besides the tensors.
    """

    def __init__(self, layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> None:
        self._layer, self._options = layer, kwargs.get("options") or {}
        arguments = args, {name: x for name, x in kwargs.items() if name not in _OWN_KEYWORDS}
        distinct = {id(x): x for x in tree.flatten(arguments) if x is not None}
        self.tensors, index = list(distinct.values()), {key: i for i, key in enumerate(distinct)}
        self._indices = tree.map_structure(lambda x: index.get(id(x)), arguments)
        self.form = self._indices, self._options

        first, mask = tree.flatten(args[0]), kwargs.get("mask")
        masks = tree.flatten(mask) if tree.is_nested(mask) else [mask] * len(first)
        given = {id(x): (kwargs.get("valid_length"), m) for x, m in zip(first, masks, strict=True)}
        if (resets := kwargs.get("resets")) is not None:  # They have the steps of the sequences.
            if isinstance(layer, keras.Function | keras.Sequential):
                raise TypeError(f"Model {layer.name!r} would ignore `resets`. Make them its input.")
            mask = get_mask(first[0]) if masks[0] is None else masks[0]
            given[id(resets)] = kwargs.get("valid_length"), mask
        self.given = [given.get(key, (None, None)) for key in distinct]

    def __call__(self, tensors: list[Tensor], training: bool | None) -> Nest:
        args, kwargs = tree.map_structure(lambda i: i if i is None else tensors[i], self._indices)
        return self._layer(*args, **kwargs, **self._options, training=training)

    def specs(self) -> list[Spec]:
        """The spec of each tensor, with the rank of the mask that the tensor will have."""

        def spec(x: Tensor, given: tuple[Any, Any]) -> Spec:
            if given[0] is None and not (getattr(x, "ragged", False) or native.is_ragged(x)):
                return Spec.of(x, get_mask(x) if given[1] is None else given[1])
            return Spec.of(x, None).masked(3 if _lengths.is_two_levels(given[0]) else 2)

        return list(map(spec, self.tensors, self.given))

    def symbolic(self, like: list[keras.KerasTensor]) -> Nest:
        """The layer's symbolic outputs, from a call that joins no graph."""

        given = list(map(symbol, like, self.specs(), [self._layer] * len(like)))
        with quiet_about_masks():
            return tree.map_structure(
                lambda y: keras.KerasTensor(y.shape, y.dtype), self(given, None)
            )

    def make_sublayers(self, specs: list[Spec]) -> None:
        """Lets the layer make the sublayers of its first call, whose variables must be known."""
        symbols = [spec.free() for spec in specs]
        with quiet_about_masks():
            _inner.trace_if_unbuilt(self._layer, lambda x: self(x, False), symbols)
