"""What one call in a model's graph does along time."""

from typing import Any

import keras
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._graph import kinds
from keras_varlen._graph.graph import symbols
from keras_varlen.layers import KeepMask
from keras_varlen.layers._behaviour import Probe, declared


def probe(operation: Any, args: Any, kwargs: dict[str, Any], timed: list[bool]) -> Probe:
    """A probe of this call, whose inputs are `symbols((args, kwargs))`."""

    def call(tensors: list[Tensor]) -> Nest:
        new_args, new_kwargs = substitute((args, kwargs), tensors)
        return operation(*new_args, **new_kwargs)

    held = [x for x in tree.flatten((args, kwargs)) if isinstance(x, keras.Variable)]
    return Probe(
        call, symbols((args, kwargs)), timed, [*getattr(operation, "variables", []), *held]
    )


def behaviour(
    operation: Any, args: Any, kwargs: dict[str, Any], timed: list[bool], any_width: bool = False
) -> str | None:
    """What a call does along time, as one of `BEHAVIOURS`, or None if that is unknown.

    The operation's own declaration comes first, then what is known of stock operations, and
    then a measurement.
    """
    if found := declared(operation):
        return found
    holds_any_function = isinstance(operation, KeepMask | keras.layers.Activation)
    if not holds_any_function and kinds.is_local(operation, args, kwargs):
        return "stepwise"
    return probe(operation, args, kwargs, timed).behaviour(any_width)


def substitute(nest: Nest, values: list[Any]) -> Nest:
    """The same nest, with `values` in the places of its symbols."""
    remaining = iter(values)
    return tree.map_structure(
        lambda x: next(remaining) if isinstance(x, keras.KerasTensor) else x, nest
    )
