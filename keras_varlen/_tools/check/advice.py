"""Reads recorded calls for leaks that only training shows, and says what to change.

`rows` has, for each call on a batch, the same call on each row alone.
"""

import re
from typing import Any

import keras

from keras_varlen._analysis import kinds
from keras_varlen._keras import sublayers
from keras_varlen._tools.check.direct import HostTensor
from keras_varlen._tools.check.recording import Call


def for_last(calls: list[Call], rows: list[list[Call]]) -> str:
    """Where the mask of the last call was lost, and what to change."""
    *earlier, culprit = calls
    if culprit.input_masked:
        advice = ["It receives the mask, but does not honour it."]
    elif lost := _where_lost(earlier, rows):
        advice = [f"The mask was lost at {lost}. {_remedy(lost.operation)}"]
    else:
        advice = [
            "No mask reaches it. Start the model with `kv.layers.SequenceMask`, or mask "
            "the padding id in `kv.layers.Embedding`."
        ]
    if culprit.input_masked or type(culprit.operation) in kinds.NAMESAKES:
        advice.append(_remedy(culprit.operation))
    return " ".join(part for i, part in enumerate(advice) if not i or part not in advice[0])


def counted_in_training(calls: list[Call], rows: list[list[Call]]) -> str | None:
    """Describes a `BatchNormalization` that would count padding."""
    for index, (call, same) in enumerate(zip(calls, rows, strict=False)):
        opaque = type(call.operation) is keras.layers.TimeDistributed
        parts = sublayers(call.operation) if opaque else [call.operation]
        for part in parts:
            learns = isinstance(part, keras.layers.BatchNormalization) and part.trainable
            if learns and _padded(call, same, even_if_masked=opaque):
                what = f"In training, padding enters the statistics of layer {part.name!r}."
                if opaque:
                    return f"{what} It is inside {call}. Use `kv.layers.TimeDistributed`."
                return f"{what} {for_last(calls[: index + 1], rows)}"
    return None


def for_reading(culprit: Any, calls: list[Call], rows: list[list[Call]]) -> str:
    """What to change, where the values of the examples do not show a leak that the model has."""
    found = [index for index, call in enumerate(calls) if call.operation is culprit]
    return for_last(calls[: found[0] + 1], rows) if found else _remedy(culprit)


def unmasked_output(calls: list[Call], rows: list[list[Call]]) -> str | None:
    """Describes an output sequence that has lost its mask, in a model that makes one."""
    masks = any(y.mask is not None for call in calls for y in call.outputs)
    if not (masks and len(rows) == len(calls) and _padded(calls[-1], rows[-1])):
        return None
    lost = _where_lost(calls, rows)
    cause = f" The mask was lost at {lost}. {_remedy(lost.operation)}" if lost else ""
    return f"An output has a time axis and no mask, so a loss would count its padding.{cause}"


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


def for_losses(calls: list[Call]) -> str:
    found = [call for call in calls if isinstance(call.operation, keras.Layer)]
    regularised = [c for c in found if any(p.activity_regularizer for p in sublayers(c.operation))]
    guilty = next(iter(regularised or [call for call in found if call.adds_losses]), calls[-1])
    return (
        f"Look at {guilty}. An activity penalty counts valid steps inside `kv.layers.KeepMask`, "
        "and a loss that a layer adds itself has to use the mask."
    )


def cannot_run_alone(model: keras.Model, steps: str, calls: list[Call], error: Exception) -> str:
    where = f"It fails in {calls[-1]}." if calls else summary(error)
    return (
        f"The model cannot run a sequence of {steps} steps without padding, so its results "
        f"depend on the padded width. {where} {_without_width(model)}"
    )


def needs_width(model: keras.Model) -> str:
    problem = "It runs at one width only, and its results depend on that padded width."
    return f"{problem} {_without_width(model)}"


def _without_width(model: keras.Model) -> str:
    for layer in sublayers(model):
        if isinstance(layer, keras.layers.Flatten | keras.layers.Reshape):
            return f"Pool the steps in place of layer {layer.name!r} ({type(layer).__name__})."
    return "Look for a fixed size, or a stock window that is longer than the sequence."


def summary(error: Exception) -> str:
    """An error's own words, without the frame that Keras puts round them."""
    text = re.sub(r"\x1b\[\d+m|Exception encountered.*", "", str(error))
    return " ".join(text.partition("Arguments received by")[0].split())


def _where_lost(calls: list[Call], rows: list[list[Call]]) -> Call | None:
    pairs = reversed(list(zip(calls, rows, strict=False)))
    lost = [call for call, same in pairs if call.input_masked and _padded(call, same)]
    inner = [
        call for call in lost if not isinstance(call.operation, keras.Sequential | keras.Function)
    ]
    return next(iter(inner or lost), None)


def _padded(call: Call, alone: list[Call], even_if_masked: bool = False) -> bool:
    """Whether a call returns a padded sequence without a mask."""

    def is_sequence(y: HostTensor, own: HostTensor) -> bool:
        differ = [a != b for a, b in zip(y.array.shape[1:], own.array.shape[1:], strict=False)]
        # Booleans are masks themselves, and attention's scores have time on other axes.
        return (
            y.array.dtype != bool
            and any(differ[:1])
            and (even_if_masked or y.array.ndim > 3 or sum(differ) == 1)
        )

    return any(
        (even_if_masked or y.mask is None) and is_sequence(y, own)
        for each in alone
        for y, own in zip(call.outputs, each.outputs, strict=False)
    )


def _remedy(operation: Any) -> str:
    name = type(operation).__name__
    if type(operation) in kinds.NAMESAKES:
        return f"Use `kv.layers.{name}` for {operation.name!r}."
    return (
        f"If {operation.name!r} works step by step, wrap it in `kv.layers.KeepMask`; if it "
        "mixes steps, it has to use the mask."
    )
