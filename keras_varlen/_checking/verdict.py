"""Reads a whole model, to say whether padding can change its results."""

import contextlib
from typing import NamedTuple

import keras

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._feeding.signature import ModelInput, ModelSignature
from keras_varlen._keras import SymbolicScope
from keras_varlen._reading import Call, Reading, Spec, read
from keras_varlen._reading.shapes import tied


class Verdict(NamedTuple):
    leak: str | None  # Why padding may change the results
    reading: Reading


def judge(
    model: keras.Model, signature: ModelSignature, attach: bool = False, training: bool = False
) -> Verdict:
    """With `attach`, the inputs carry masks, as they do in `kv.predict` and `kv.export`."""
    levels, data = signature.levels, signature.data
    # Outer axes have even numbers, and inner ones odd numbers.
    numbers = {level: 2 * index + len(level) - 1 for index, level in enumerate(levels)}
    # The model pads raw strings itself, to a width that no trace shows.
    if not levels:
        return Verdict(None, Reading([], trusts=True))

    def spec(each: ModelInput) -> Spec:
        is_masked = each.ragged or (attach and signature.attaches_mask(each))
        is_filled = (
            attach or each.padding_value is not None or not signature.takes_lengths(each.axes)
        )
        return Spec(
            (None, *each.shape),
            each.dtype,
            len(each.axes) + 1 if each.axes and is_masked else 0,
            tuple(numbers[level] for level in each.levels),
            is_zeroed=is_filled and not each.padding_value,
            is_raw=each.padding_value is not None,
        )

    def lengths(level: tuple[str, ...]) -> Spec:
        outer = (numbers[level[:1]],) if len(level) > 1 else ()
        shape = (None, *[signature.fixed_width(level[:1])] * len(outer))
        return Spec(shape, "int32", axes=outer, is_lengths=True)

    def function(tensors: list[Tensor], training: bool) -> Nest:
        given = dict(zip(levels, tensors[len(data) :], strict=True))
        inputs, keywords = signature.arguments(tensors[: len(data)], given)
        # In a symbolic call, layers that were built on ragged rows take dense ones.
        with SymbolicScope() if any(each.ragged for each in data) else contextlib.nullcontext():
            # `call` skips the check of the declared width.
            run = model.call if isinstance(model, keras.Function) else model
            return run(inputs, **keywords, training=training)

    def reading(specs: list[Spec]) -> Reading:
        call = Call(function, specs, [model])
        return read(call, training=(False, True)[: 1 + training], losses=training)

    specs = [*map(spec, data), *map(lengths, levels)]
    found = reading(specs)
    if not found.outputs and any(None in each.shape[2:] for each in specs):
        square = reading(tied(specs))  # As for a matrix of neighbours
        found = square if square.outputs else found
    if found.problem:
        return Verdict(found.finding, found)
    counts = signature.pads_left and found.lag
    return Verdict("it counts steps from the start of the padding" if counts else None, found)
