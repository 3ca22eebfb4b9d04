"""Records what each layer and operation of a model returns during one eager call."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend import get_mask, native, replacing_call, sublayers
from keras_varlen._engine.protocol import is_cell
from keras_varlen._models import kinds
from keras_varlen._models.direct import Value, host


class Call(NamedTuple):
    operation: Any
    input_masked: bool
    outputs: list[Value]

    def __str__(self) -> str:
        kind = "layer" if isinstance(self.operation, keras.Layer) else "operation"
        return f"{kind} {self.operation.name!r} ({type(self.operation).__name__})"


def _parts(operation: Any) -> Iterator[Any]:
    """A model and the things that it calls, but not the insides of library layers."""
    yield operation
    if isinstance(operation, keras.Function):
        inner = operation.operations
    elif isinstance(operation, keras.Model) or (
        isinstance(operation, keras.Layer) and kinds.is_users(operation)
    ):
        inner = sublayers(operation, recursive=False)[1:]
    else:
        inner = []
    for part in inner:
        if not is_cell(part):
            yield from _parts(part)


@contextlib.contextmanager
def recording(model: keras.Model, calls: list[Call]) -> Iterator[None]:
    """Appends the calls made within to `calls`, in the order in which they return."""
    seen: list[tuple[Any, bool, list[Any], list[Any]]] = []

    def note_masks() -> None:
        # Keras attaches a mask after `call` returns, and some layers strip it later.
        for _, _, outputs, masks in seen[-1:]:
            masks[:] = [
                m if m is not None else get_mask(y) for y, m in zip(outputs, masks, strict=True)
            ]

    def watch(operation: Any, call: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            note_masks()
            inputs = [x for x in tree.flatten((args, kwargs)) if ops.is_tensor(x)]
            masked = any(get_mask(x) is not None for x in inputs)
            masked = masked or any(m is not None for m in tree.flatten(kwargs.get("mask")))
            results = call(*args, **kwargs)
            note_masks()
            outputs = [
                y for y in tree.flatten(results) if ops.is_tensor(y) and not native.is_ragged(y)
            ]
            seen.append((operation, masked, outputs, [None] * len(outputs)))
            return results

        return watched

    with contextlib.ExitStack() as stack:
        for part in {id(part): part for part in _parts(model)}.values():
            stack.enter_context(replacing_call(part, watch(part, part.call)))
        yield
    note_masks()
    for operation, masked, outputs, masks in seen:
        values = [
            Value(host(ops.stop_gradient(y)), host(m)) for y, m in zip(outputs, masks, strict=True)
        ]
        calls.append(Call(operation, masked, values))
