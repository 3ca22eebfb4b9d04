"""The copy of a model that was trained on left padding, and so counts positions from its width."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows, first_failure
from keras_varlen._core.values import is_float
from keras_varlen._inputs import samples
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import get_mask, hooks, map_predictions
from keras_varlen._tools.check.verdict import judge, numbered_axes
from keras_varlen._tools.convert.inexact import Inexact
from keras_varlen.layers._base import SequenceLayer, zeroed


class CountsSteps(Exception):
    """A call may know a step's place, which depends on the side that the model was trained on."""


@keras.saving.register_keras_serializable("keras_varlen")
class PaddedOnTheLeft(SequenceLayer):
    """Runs a model on rows that end at its declared width, wherever the batch has them.

    Args:
        layer: The model.
        paddings: For each flat input its width and padding value, or None if it is no sequence.
        places: For each flat output the index of the input whose steps it has, or None.
    """

    time_behaviour = "global"

    def __init__(self, layer: keras.Layer, paddings: Any, places: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer, self.autocast = layer, False
        self.paddings = tuple(each and tuple(each) for each in paddings)
        self.places = tuple(places)

    def build(self, input_shape: Nest) -> None:
        pass

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        flat, widths = tree.flatten(inputs), self._widths
        masks = {index: self._masked_input(flat[index], None, None)[1] for index in widths}
        masks = {i: masking.full_mask(flat[i]) if m is None else m for i, m in masks.items()}
        lengths = {index: masking.count(mask) for index, mask in masks.items()}
        fits = functools.reduce(ops.logical_and, (lengths[i] <= widths[i] for i in widths))
        filled = functools.reduce(ops.logical_or, (n > 0 for n in lengths.values()))
        # The model may have no finite result for an empty row, so another takes its place.
        rows = ops.arange(ops.shape(filled)[0], dtype="int32")
        rows = ops.where(filled, rows, first_failure(~filled))
        for index, width in widths.items():
            back = ops.arange(width - 1, -1, -1, dtype="int32")  # How far each step is from the end
            x, mask = (
                masking.never_empty(flat[index], width),
                masking.never_empty(masks[index], width),
            )
            x = ops.take(masking.reverse_to_prefix(x, mask), back, axis=1)
            valid = back < ops.expand_dims(masking.count(mask), 1)
            flat[index] = masking.fill(x, valid, self.paddings[index][1])
        problem = f"than the width that model {self.layer.name!r} declares."
        rows = checked_rows(rows, fits, "The length", "is greater", problem)
        given = tree.pack_sequence_as(inputs, [ops.take(x, rows, axis=0) for x in flat])
        with hooks.quiet_about_masks():
            outputs = self.layer(given, training=training)

        def result(y: Tensor, place: int | None) -> Tensor:
            own = get_mask(y)
            y = masking.fill_output(y, fits, math.nan) if is_float(y.dtype) else y
            if place is None:
                return masking.fill_output(y, filled)
            start = ops.expand_dims(widths[place] - lengths[place], 1)
            steps = ops.clip(start + masking.rank(masks[place]), 0, widths[place] - 1)
            mask = masks[place] if own is None else masks[place] & native.take_steps(own, steps)
            return zeroed(map_predictions(lambda t: native.take_steps(t, steps), y), mask)

        return tree.pack_sequence_as(outputs, list(map(result, tree.flatten(outputs), self.places)))

    @property
    def _widths(self) -> dict[int, int]:
        return {index: each[0] for index, each in enumerate(self.paddings) if each}

    def compute_output_spec(self, inputs: Nest, training: bool | None = None) -> Nest:
        def sized(x: keras.KerasTensor, width: int | None) -> keras.KerasTensor:
            return keras.KerasTensor((x.shape[0], width, *x.shape[2:]), x.dtype)

        flat = [keras.KerasTensor(x.shape, x.dtype) for x in tree.flatten(inputs)]
        given = [sized(x, self._widths[i]) if i in self._widths else x for i, x in enumerate(flat)]
        with hooks.quiet_about_masks():
            outputs = self.layer(tree.pack_sequence_as(inputs, given))
        results = [
            keras.KerasTensor(y.shape, y.dtype) if place is None else sized(y, flat[place].shape[1])
            for y, place in zip(tree.flatten(outputs), self.places, strict=True)
        ]
        return tree.pack_sequence_as(outputs, results)

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches it.

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        pairs = zip(tree.flatten(outputs), self.places, strict=True)
        return [y for y, place in pairs if place is not None]

    def get_config(self) -> dict[str, Any]:
        own = {"layer": self.layer, "paddings": self.paddings, "places": self.places}
        return super().get_config() | keras.saving.serialize_keras_object(own)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PaddedOnTheLeft":
        return cls(**keras.saving.deserialize_keras_object(config))


def wrapper(
    original: ModelInputs,
    signature: ModelSignature,
    copy: Callable[[keras.Model, Nest], keras.Layer],
) -> PaddedOnTheLeft:
    """The wrapper for a model, round what `copy` makes of it for its own inputs."""
    model, signature = original.model, samples.as_built(original, signature)
    paddings = [
        (original.specs[each.index].shape[1], each.padding_value or None)
        if each.axes and (each.is_mask or not each.is_length)
        else None
        for each in signature.inputs
    ]
    numbers, reading = numbered_axes(signature), judge(model, signature).reading
    inputs: dict[Any, int] = {numbers[each.axes[:1]]: each.index for each in signature.sequences}
    places = [each.place for each in reading.outputs]
    is_placed = bool(places) and all(each is None or each in inputs for each in places)
    if not is_placed or not all(each[0] for each in paddings if each):
        raise Inexact(
            f"Model {model.name!r} has no copy for left padding. For that, each sequence must "
            "declare its width, and each output must have an input's steps or none."
        )
    inner = copy(model, tree.pack_sequence_as(signature.structure, original.specs))
    return PaddedOnTheLeft(inner, paddings, [inputs.get(each) for each in places])
