"""Reads a whole model, to say whether padding can change its results."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import keras

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.signature import ModelInput, ModelSignature
from keras_varlen._keras import SymbolicScope
from keras_varlen._reading import Call, Reading, Spec, read
from keras_varlen._reading.shapes import tied

COUNTS = "it counts steps from the start of the padding"
_UNPADDED_WIDTH = 4


class Verdict(NamedTuple):
    leak: str | None  # Why padding may change the results
    reading: Reading


def judge(
    model: keras.Model,
    signature: ModelSignature,
    attach: bool = False,
    training: bool = False,
    unpadded: Axes = (),
) -> Verdict:
    """With `attach`, the inputs carry masks, as they do in `kv.predict` and `kv.export`.

    The axis `unpadded` is read as one that never has padding.
    """
    # The model pads raw strings itself, to a width that no trace shows.
    if not signature.levels:
        return Verdict(None, Reading([], is_declared=True))
    return judge_call(model_call(model, signature, attach, unpadded), signature, training)


def judge_call(call: Call, signature: ModelSignature, training: bool, rows: bool = True) -> Verdict:
    """Without `rows`, a model may let its rows meet, as a contrastive one does."""

    def reading(call: Call) -> Reading:
        return read(call, training=(False, True)[: 1 + training], rows=rows, losses=training)

    found = reading(call)
    if not found.outputs and any(None in each.shape[2:] for each in call.specs):
        square = reading(replace(call, specs=tied(call.specs)))  # As for a matrix of neighbours
        found = square if square.outputs else found
    if found.problem:
        return Verdict(found.finding, found)
    counts = signature.pads_left and found.lag
    return Verdict(COUNTS if counts else None, found)


def numbered_axes(signature: ModelSignature) -> dict[Axes, int]:
    """Each axis' number in a reading. Outer axes have even numbers, and inner ones odd numbers."""
    return {level: 2 * index + len(level) - 1 for index, level in enumerate(signature.levels)}


def model_call(
    model: keras.Model, signature: ModelSignature, attach: bool = False, unpadded: Axes = ()
) -> Call:
    """A whole model, as the reader takes it."""
    levels, data, numbers = signature.levels, signature.data, numbered_axes(signature)
    masks = [each for each in signature.inputs if each.is_mask]

    def spec(each: ModelInput) -> Spec:
        shape = (signature.fixed_width(each.axes),) if each.is_mask else each.shape
        if unpadded and each.axes == unpadded:
            return Spec((None, shape[0] or _UNPADDED_WIDTH, *shape[1:]), each.dtype)
        if each.is_mask:
            return Spec((None, *shape), each.dtype, axes=(numbers[each.axes],), is_mask=True)
        is_masked = each.ragged or (attach and signature.attaches_mask(each))
        is_filled = (
            attach or each.padding_value is not None or not signature.takes_lengths(each.axes)
        )
        return Spec(
            (None, *shape),
            each.dtype,
            len(each.axes) + 1 if each.axes and is_masked else 0,
            tuple(numbers[level] for level in each.levels),
            is_zeroed=is_filled,
            sentinel=each.padding_value,
        )

    def lengths(level: Axes) -> Spec:
        outer = (numbers[level[:1]],) if len(level) > 1 else ()
        shape = (None, *[signature.fixed_width(level[:1])] * len(outer))
        return Spec(shape, "int32", axes=outer, length_of=numbers[level])

    def function(tensors: list[Tensor], training: bool) -> Nest:
        rest = iter(tensors[len(data) :])
        told = {level: next(rest) for level in levels}, {each.axes: next(rest) for each in masks}
        inputs, keywords = signature.arguments(tensors[: len(data)], *told)
        # In a symbolic call, layers that were built on ragged rows take dense ones.
        with SymbolicScope() if any(each.ragged for each in data) else contextlib.nullcontext():
            # `call` skips the check of the declared width.
            run = model.call if isinstance(model, keras.Function) else model
            return run(inputs, **keywords, training=training)

    return Call(function, [*map(spec, data), *map(lengths, levels), *map(spec, masks)], [model])
