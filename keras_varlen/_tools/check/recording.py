"""Records what each layer and operation of a model returns during one eager call."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._analysis import kinds
from keras_varlen._backend import native
from keras_varlen._core.values import host, is_float
from keras_varlen._engine.recurrent.protocol import is_cell
from keras_varlen._keras import get_mask, hooks, pending_losses, sublayers
from keras_varlen._tools.check.direct import HostTensor


class Call(NamedTuple):
    operation: Any
    within: Any  # The nested model or user's layer that made the call, if one did
    input_shape: tuple[int, ...]  # The shape of the call's first tensor
    input_masked: bool  # Whether the call was given a mask, lengths or ragged rows
    rounded: list[HostTensor]  # The call's float inputs, if it makes integers of them
    outputs: list[HostTensor]
    adds_losses: bool = False

    def __str__(self) -> str:
        kind = "layer" if isinstance(self.operation, keras.Layer) else "operation"
        within = "" if self.within is None else f" inside {self.within.name!r}"
        return f"{kind} {self.operation.name!r} ({type(self.operation).__name__}){within}"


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

    If one raises, it comes last. The calls must be made inside `untouched`.
    """
    seen: list[tuple[Call, list[Any], list[Any]]] = []  # With its output tensors and their masks
    running: list[Call] = []  # After an error, the last is the call that raised it.

    def note_masks() -> None:
        # Keras attaches a mask after `call` returns, and some layers strip it later.
        for _, outputs, masks in seen[-1:]:
            masks[:] = [
                m if m is not None else get_mask(y) for y, m in zip(outputs, masks, strict=True)
            ]

    def watched(operation: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        note_masks()
        inputs = _dense((args, kwargs))
        told = [value for key, value in kwargs.items() if key.endswith(("mask", "length"))]
        masked = any(m is not None for m in tree.flatten([told, list(map(get_mask, inputs))]))
        masked = masked or any(map(native.is_ragged, tree.flatten(args)))
        within = running[-1].operation if len(running) > 1 else None
        running.append(
            Call(operation, within, tuple(inputs[0].shape) if inputs else (), masked, [], [])
        )
        losses = len(pending_losses())
        results = call(*args, **kwargs)
        note_masks()
        outputs, done = _dense(results), running.pop()
        if operation is not model and all("int" in str(y.dtype) for y in outputs):
            done.rounded.extend(_value(x, get_mask(x)) for x in inputs if is_float(x.dtype))
        done = done._replace(adds_losses=len(pending_losses()) > losses)
        seen.append((done, outputs, [None] * len(outputs)))
        return results

    try:
        with hooks.watching(list({id(part): part for part in _parts(model)}.values()), watched):
            yield
    finally:
        note_masks()
        calls += [call._replace(outputs=list(map(_value, *found))) for call, *found in seen]
        calls += running[-1:]


def _value(y: Any, mask: Any) -> HostTensor:
    return HostTensor(host(ops.stop_gradient(y)), host(mask))


def _dense(nest: Any) -> list[Any]:
    return [y for y in tree.flatten(nest) if ops.is_tensor(y) and not native.is_ragged(y)]
