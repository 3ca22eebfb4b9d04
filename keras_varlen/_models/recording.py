"""Records what each layer and operation of a model returns during one eager call."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend import get_mask, native, replacing_call, sublayers
from keras_varlen._core.values import host, is_float
from keras_varlen._engine.protocol import is_cell
from keras_varlen._models import kinds
from keras_varlen._models.direct import Value


class Call(NamedTuple):
    operation: Any
    input_masked: bool
    outputs: list[Value]
    rounded: list[Value]  # Its float inputs, if it makes integers of them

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
    """Appends the calls made within to `calls`, in the order in which they return.

    If one raises, it comes last.
    """
    seen: list[tuple[Any, bool, list[Any], list[Any], list[Any]]] = []

    def note_masks() -> None:
        # Keras attaches a mask after `call` returns, and some layers strip it later.
        for _, _, outputs, masks, _ in seen[-1:]:
            masks[:] = [
                m if m is not None else get_mask(y) for y, m in zip(outputs, masks, strict=True)
            ]

    def watch(operation: Any, call: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            note_masks()
            inputs = [x for x in tree.flatten((args, kwargs)) if ops.is_tensor(x)]
            masked = any(get_mask(x) is not None for x in inputs)
            masked = masked or any(m is not None for m in tree.flatten(kwargs.get("mask")))
            try:
                results = call(*args, **kwargs)
            except Exception:
                failed.append(Call(operation, masked, [], []))
                raise
            note_masks()
            outputs = _dense(results)
            rounds = all("int" in str(y.dtype) for y in outputs) and operation is not model
            floats = [
                Value.of(ops.stop_gradient(x))._replace(mask=host(get_mask(x)))
                for x in _dense(inputs)
                if rounds and is_float(x.dtype)
            ]
            seen.append((operation, masked, outputs, [None] * len(outputs), floats))
            return results

        return watched

    failed: list[Call] = []
    try:
        with contextlib.ExitStack() as stack:
            for part in {id(part): part for part in _parts(model)}.values():
                stack.enter_context(replacing_call(part, watch(part, part.call)))
            yield
    finally:
        note_masks()
        for operation, masked, outputs, masks, floats in seen:
            pairs = zip(outputs, masks, strict=True)
            values = [Value(host(ops.stop_gradient(y)), host(m)) for y, m in pairs]
            calls.append(Call(operation, masked, values, floats))
        calls += failed[:1]


def _dense(nest: Any) -> list[Any]:
    return [y for y in tree.flatten(nest) if ops.is_tensor(y) and not native.is_ragged(y)]
