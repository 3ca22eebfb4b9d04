"""The calls on symbols from which `kv.convert` builds a copy, and how they may fail."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import tree

from keras_varlen._analysis.graph import is_container
from keras_varlen._backend.types import Nest
from keras_varlen._keras import author
from keras_varlen._reading.nodes import as_mask_input, history, is_mask_input, mask_rank, symbols
from keras_varlen._tools.check.advice import summary
from keras_varlen.layers._base import with_symbolic_mask


class Inexact(ValueError):
    """A copy is not exact, or the user's code has refused it. Only this starts the next attempt."""


@contextlib.contextmanager
def running(operation: Any) -> Iterator[None]:
    """Put this right round a call. Our code refuses with a `ValueError`, and other code anyhow."""
    refusal = ValueError if author(operation) == "keras_varlen" else Exception
    try:
        yield
    except refusal as error:
        raise Inexact(summary(error)) from error


def called(operation: Any, /, *args: Any, **kwargs: Any) -> Nest:
    """The outputs of a call, with their masks, which the symbols from a nested model would lack."""
    with running(operation):
        outputs = operation(*args, **kwargs)
    return marked(outputs, getattr(operation, "mask_ranks", ()))


def marked(outputs: Nest, ranks: Any) -> Nest:
    """Notes the rank of the mask that each output will have, where that is not 0."""
    for y, rank in zip(symbols(outputs), ranks, strict=False):
        if rank:
            with_symbolic_mask(y, rank)
    return outputs


def fresh(x: keras.KerasTensor, masked: bool = True, name: str | None = None) -> keras.KerasTensor:
    """An input that stands for `x` in a nested model."""
    new = keras.Input(batch_shape=x.shape, dtype=x.dtype, ragged=x.ragged, name=name)
    return marked(as_mask_input(new) if is_mask_input(x) else new, [mask_rank(x) * masked])


def all_fresh(nest: Nest) -> Nest:
    """`fresh` for a nest. Keras wants the inputs in a dict named after their keys."""
    if isinstance(nest, dict) and not any(map(tree.is_nested, nest.values())):
        return {key: fresh(x, name=key) for key, x in nest.items()}
    return tree.map_structure(fresh, nest)


def chain_to(outputs: Nest) -> list[keras.Layer]:
    """The layers that made these outputs, each from the outputs of the one before."""
    operations = (node.operation for node in history(symbols(outputs)[0]))
    return [each for each in operations if isinstance(each, keras.Layer)]


def numbered(name: str) -> str:
    """The name for a layer that the original lacks. Later ones get a number, as in Keras."""
    count = keras.backend.get_uid(name) - 1
    return f"{name}_{count}" if count else name


def name_apart(outputs: Nest) -> None:
    """Wrappers bear the names of their layers, and unfolded blocks may have equal names inside."""
    operations = {id(n.operation): n.operation for y in symbols(outputs) for n in history(y)}
    taken: set[str] = set()
    # A user's layers keep their names if they can, and a `Lambda` is the original's own.
    for operation in sorted(operations.values(), key=is_container, reverse=True):
        name, count = operation.name, 1
        while operation.name in taken:
            count += 1
            operation.name = f"{name}.{count}"
        taken.add(operation.name)
