"""Says where a model leaks and what to change, mostly from a record of its layers' calls."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._analysis import kinds
from keras_varlen._backend import native
from keras_varlen._core.values import host, is_float
from keras_varlen._engine.recurrent.protocol import is_cell
from keras_varlen._keras import get_mask, hooks, pending_losses, sublayers
from keras_varlen._tools.check.direct import HostTensor


@dataclass
class RecordedCall:
    operation: Any
    within: Any  # The nested model or user's layer that made the call, if one did
    input_masked: bool  # Whether the call was given a mask, lengths or ragged rows
    outputs: list[HostTensor] = field(default_factory=list)
    rounded: list[HostTensor] = field(default_factory=list)  # Float inputs, if it gives integers
    losses: list[Any] = field(default_factory=list)
    alone: list[list[HostTensor]] = field(default_factory=list)  # Its outputs for each row alone

    def __str__(self) -> str:
        kind = "layer" if isinstance(self.operation, keras.Layer) else "operation"
        within = "" if self.within is None else f" inside {self.within.name!r}"
        return f"{kind} {self.operation.name!r} ({type(self.operation).__name__}){within}"

    def hides_padding(self, even_if_masked: bool = False) -> bool:
        """Whether it returns a padded sequence without a mask."""

        def is_sequence(y: Any, own: Any) -> bool:
            differ = [a != b for a, b in zip(y.shape[1:], own.shape[1:], strict=False)]
            # Booleans are masks themselves, and attention's scores have time on other axes.
            is_plain = even_if_masked or y.ndim > 3 or sum(differ) == 1
            return y.dtype != bool and any(differ[:1]) and is_plain

        return any(
            (even_if_masked or y.mask is None) and is_sequence(y.array, own.array)
            for row in self.alone
            for y, own in zip(self.outputs, row, strict=False)
        )


@contextlib.contextmanager
def recording(model: keras.Model, calls: list[RecordedCall]) -> Iterator[None]:
    """Appends the eager calls made within to `calls`, in the order in which they return.

    If one raises, it comes last. The calls must be made inside `untouched`.
    """
    running: list[RecordedCall] = []  # After an error, the last is the call that raised it.
    latest: list[tuple[Any, HostTensor]] = []

    def note_masks() -> None:
        # Keras attaches a mask after `call` returns, and some layers strip it later.
        for y, noted in latest:
            noted.mask = host(get_mask(y)) if noted.mask is None else noted.mask

    def watched(operation: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        note_masks()
        inputs = _dense((args, kwargs))
        told = [value for key, value in kwargs.items() if key.endswith(("mask", "length"))]
        masked = any(m is not None for m in tree.flatten([told, list(map(get_mask, inputs))]))
        masked = masked or any(map(native.is_ragged, tree.flatten(args)))
        within = running[-1].operation if len(running) > 1 else None
        running.append(own := RecordedCall(operation, within, masked))
        earlier = len(pending_losses())
        outputs = _dense(results := call(*args, **kwargs))
        note_masks()
        own.outputs, own.losses = list(map(HostTensor.of, outputs)), pending_losses()[earlier:]
        if operation is not model and all("int" in str(y.dtype) for y in outputs):
            own.rounded = [HostTensor.of(x) for x in inputs if is_float(x.dtype)]
        latest[:] = zip(outputs, own.outputs, strict=True)
        calls.append(running.pop())
        return results

    try:
        with hooks.watching(list({id(part): part for part in _parts(model)}.values()), watched):
            yield
    finally:
        note_masks()
        calls += running[-1:]


def _parts(operation: Any) -> Iterator[Any]:
    """A model and the things that it calls, but not the insides of library layers."""
    yield operation
    inner = []
    if isinstance(operation, keras.Function):
        inner = operation.operations
    elif isinstance(operation, keras.Model) or (
        isinstance(operation, keras.Layer) and kinds.is_users(operation)
    ):
        inner = sublayers(operation, recursive=False)[1:]
    yield from (each for part in inner if not is_cell(part) for each in _parts(part))


def _dense(nest: Any) -> list[Any]:
    return [y for y in tree.flatten(nest) if ops.is_tensor(y) and not native.is_ragged(y)]


def has_masks(calls: list[RecordedCall]) -> bool:
    return any(y.mask is not None for call in calls for y in call.outputs)


def for_culprit(operation: Any, calls: list[RecordedCall]) -> str:
    """Where the mask was lost before the first call of that operation, and what to change."""
    places = [index for index, call in enumerate(calls) if call.operation is operation]
    return for_last(calls[: places[0] + 1]) if places else _remedy(operation)


def for_last(calls: list[RecordedCall]) -> str:
    *earlier, culprit = calls
    remedy = _remedy(culprit.operation)
    if culprit.input_masked:
        return f"It receives the mask, but does not honour it. {remedy}"
    cause = _where_lost(earlier) or (
        "No mask reaches it. Start the model with `kv.layers.SequenceMask`, or mask the padding "
        "id in `kv.layers.Embedding`."
    )
    has_namesake = type(culprit.operation) in kinds.NAMESAKES
    return f"{cause} {remedy}" if has_namesake and remedy not in cause else cause


def counted_in_training(calls: list[RecordedCall]) -> str | None:
    """Describes a `BatchNormalization` that would count padding."""
    for index, call in enumerate(calls):
        opaque = type(call.operation) is keras.layers.TimeDistributed
        for part in sublayers(call.operation) if opaque else [call.operation]:
            learns = isinstance(part, keras.layers.BatchNormalization) and part.trainable
            if learns and call.hides_padding(even_if_masked=opaque):
                what = f"In training, padding enters the statistics of layer {part.name!r}."
                if opaque:
                    return f"{what} It is inside {call}. Use `kv.layers.TimeDistributed`."
                return f"{what} {for_last(calls[: index + 1])}"
    return None


def unmasked_output(calls: list[RecordedCall]) -> str | None:
    """Describes an output sequence that has lost its mask, in a model that makes one."""
    if not (has_masks(calls) and calls[-1].hides_padding()):
        return None
    what = "An output has a time axis and no mask, so a loss would count its padding."
    return f"{what} {_where_lost(calls)}".strip()


def for_losses(calls: list[RecordedCall]) -> str:
    found = [call for call in calls if isinstance(call.operation, keras.Layer)]
    regularised = [c for c in found if any(p.activity_regularizer for p in sublayers(c.operation))]
    guilty = next(iter(regularised or [call for call in found if call.losses]), calls[-1])
    return (
        f"Look at {guilty}. An activity penalty counts valid steps inside `kv.layers.KeepMask`, "
        "and a loss that a layer adds itself has to use the mask."
    )


def _where_lost(calls: list[RecordedCall]) -> str:
    lost = [call for call in calls if call.input_masked and call.hides_padding()]
    inner = [c for c in lost if not isinstance(c.operation, keras.Sequential | keras.Function)]
    if not (found := inner or lost):
        return ""
    return f"The mask was lost at {found[-1]}. {_remedy(found[-1].operation)}"


def _remedy(operation: Any) -> str:
    if type(operation) in kinds.NAMESAKES:
        return f"Use `kv.layers.{type(operation).__name__}` for {operation.name!r}."
    return (
        f"If {operation.name!r} works step by step, wrap it in `kv.layers.KeepMask`; if it "
        "mixes steps, it has to use the mask."
    )


def repeated_to_width(model: keras.Model) -> str | None:
    """Describes a `RepeatVector` that stands for the rows' steps, as in an autoencoder."""
    inputs = getattr(model, "inputs", [])
    widths = {x.shape[1] for x in inputs if len(x.shape) > 2 - ("int" in x.dtype)} - {None}
    for layer in sublayers(model):
        if type(layer) is keras.layers.RepeatVector and layer.n in widths:
            return (
                f"The layer {layer.name!r} (RepeatVector) repeats to the padded width, whatever a "
                "row's length. Use `kv.layers.RepeatVector()(vector, like=sequence)`, or if every "
                f"row has {layer.n} outputs, `kv.layers.RepeatVector({layer.n})`."
            )
    return None


def needs_width(model: keras.Model) -> str:
    problem = "It runs at one width only, and its results depend on that padded width."
    return f"{problem} {without_width(model)}"


def without_width(model: keras.Model) -> str:
    for layer in sublayers(model):
        if isinstance(layer, keras.layers.Flatten | keras.layers.Reshape):
            return f"Pool the steps in place of layer {layer.name!r} ({type(layer).__name__})."
    return "Look for a fixed size, or a stock window that is longer than the sequence."


def summary(error: Exception) -> str:
    """An error's own words, without the frame that Keras puts round them."""
    text = re.sub(r"\x1b\[\d+m|Exception encountered.*", "", str(error))
    return " ".join(text.partition("Arguments received by")[0].split())
