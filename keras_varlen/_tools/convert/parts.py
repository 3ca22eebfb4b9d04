"""Layers that only `kv.convert` makes. They are private, but saved models hold them."""

import functools
import math
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows, first_failure
from keras_varlen._core.masking import Prefix
from keras_varlen._core.values import is_float
from keras_varlen._engine.grouping.whole import filled
from keras_varlen._keras import get_mask, hooks, map_predictions
from keras_varlen.layers._attention import MaskedAttention
from keras_varlen.layers._base import SequenceLayer, with_mask, zeroed


class _MaskingPart(SequenceLayer):
    """Moves or masks steps, and leaves casting to the layers that did it in the original."""

    time_behaviour = "global"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False

    def compute_mask(self, inputs: Nest, previous_mask: Nest = None) -> None:
        return None  # `call` attaches it.


@keras.saving.register_keras_serializable("keras_varlen")
class Slice(_MaskingPart):
    """`row[start:stop:step]` of each row's valid steps, for a positive `step`."""

    def __init__(self, start: int, stop: int | None, step: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start, self.stop, self.step = start, stop, step

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, None, mask)
        whole = x[:, self.start : self.stop : self.step]
        if mask is None:
            return whole
        prefix, width = Prefix.forwards(masking.never_empty(mask)), ops.shape(whole)[1]

        def place(index: int) -> Tensor:
            n = prefix.lengths
            return ops.maximum(n + index, 0) if index < 0 else ops.minimum(n, index)

        first, end = place(self.start), prefix.lengths if self.stop is None else place(self.stop)
        lengths = (ops.maximum(end - first, 0) + self.step - 1) // self.step
        valid = masking.first_steps(lengths, width)
        steps = ops.expand_dims(first, 1) + self.step * ops.arange(width, dtype="int32")
        y = native.take_steps(prefix.to_front(masking.never_empty(x)), masking.fill(steps, valid))
        return with_mask(masking.fill(y, valid), valid)

    def compute_output_spec(self, inputs: Tensor, mask: Tensor | None = None) -> keras.KerasTensor:
        rows, width, *rest = inputs.shape
        width = width and len(range(width)[self.start : self.stop : self.step])
        return keras.KerasTensor((rows, width, *rest), inputs.dtype)


@keras.saving.register_keras_serializable("keras_varlen")
class Join(SequenceLayer, keras.layers.Concatenate):
    """Puts each row's valid steps end to end. All steps of an input without a mask are valid."""

    time_behaviour = "global"

    def call(self, inputs: list[Tensor]) -> Tensor:
        joined, masks = super().call(list(map(ops.copy, inputs))), list(map(get_mask, inputs))
        if all(mask is None for mask in masks):
            return joined
        pairs = zip(inputs, masks, strict=True)
        own = [
            masking.full_mask(x) if mask is None else ops.cast(mask, "bool") for x, mask in pairs
        ]
        prefix = Prefix.forwards(ops.concatenate(own, axis=1))
        valid = masking.first_steps(prefix.lengths, ops.shape(joined)[1])
        return with_mask(masking.fill(prefix.to_front(joined), valid), valid)

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> None:
        return None  # `call` attaches it.


@keras.saving.register_keras_serializable("keras_varlen")
class FramesFirst(_MaskingPart):
    """Swaps axes 1 and 2 of a mel spectrogram, whose mask marks the frames on its last axis."""

    def call(self, inputs: Tensor) -> Tensor:
        y, mask = ops.swapaxes(inputs, 1, 2), get_mask(inputs)
        return with_mask(y, None if mask is None else ops.any(mask, axis=1))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[2], input_shape[1]


@keras.saving.register_keras_serializable("keras_varlen")
class MaskInput(_MaskingPart):
    """Turns a model's mask input into the Keras mask of all inputs on its axis."""

    time_behaviour = "stepwise"

    def call(self, inputs: list[Tensor], mask: Tensor) -> list[Tensor]:
        valid = ops.cast(mask, "bool")
        masked = [self._masked_input(x, None, valid) for x in inputs]
        return [with_mask(masking.fill(*pair), valid) for pair in masked]

    def compute_output_spec(self, inputs: list[Tensor], mask: Tensor) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(x.shape, x.dtype) for x in inputs]


@keras.saving.register_keras_serializable("keras_varlen")
class WithMask(_MaskingPart):
    """Gives a sequence the mask `valid`, if that is given, and leaves its valid steps as they are.

    With `evens`, its padding gets each row's mean. Keras' attention may spread a masked query
    evenly over all keys, and the padded ones then make no difference.
    """

    time_behaviour = "stepwise"
    makes_holes = True  # The reader must not take its mask for true at each valid step.

    def __init__(self, evens: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.evens = evens

    def call(self, inputs: Tensor, valid: Tensor | None = None) -> Tensor:
        own = get_mask(inputs)
        y = filled(inputs, own, "mean") if self.evens and own is not None else ops.copy(inputs)
        return with_mask(y, own if valid is None else ops.copy(ops.cast(valid, "bool")))

    def compute_output_spec(self, inputs: Tensor, valid: Any = None) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return [outputs]


@keras.saving.register_keras_serializable("keras_varlen")
class PaddedOnTheLeft(_MaskingPart):
    """Runs a model on rows that end at its declared width, wherever the batch has them.

    Args:
        layer: The model.
        paddings: For each flat input its width and padding value, or None if it is no sequence.
        places: For each flat output the index of the input whose steps it has, or None.
    """

    def __init__(self, layer: keras.Layer, paddings: Any, places: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer = layer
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
            x, mask = (masking.never_empty(each, width) for each in (flat[index], masks[index]))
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

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        pairs = zip(tree.flatten(outputs), self.places, strict=True)
        return [y for y, place in pairs if place is not None]

    def get_config(self) -> dict[str, Any]:
        own = {"layer": self.layer, "paddings": self.paddings, "places": self.places}
        return super().get_config() | keras.saving.serialize_keras_object(own)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PaddedOnTheLeft":
        return cls(**keras.saving.deserialize_keras_object(config))


class _WeightSource(keras.Layer):
    """Returns the weight `value` for any input."""

    value: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        return ops.copy(ops.convert_to_tensor(self.value))

    def compute_output_spec(self, inputs: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.value.shape, self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> None:
        return None


@keras.saving.register_keras_serializable("keras_varlen")
class Weight(_WeightSource):
    """Holds a weight that a subclassed layer had."""

    def __init__(
        self, shape: Shape, regularizer: Any = None, constraint: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.value = self.add_weight(
            name="value",
            shape=tuple(shape),
            initializer="zeros",
            regularizer=keras.regularizers.get(regularizer),
            constraint=keras.constraints.get(constraint),
        )

    def get_config(self) -> dict[str, Any]:
        own = {"regularizer": self.value.regularizer, "constraint": self.value.constraint}
        own = keras.saving.serialize_keras_object(own)
        return {**super().get_config(), "shape": list(self.value.shape), **own}


@keras.saving.register_keras_serializable("keras_varlen")
class TiedWeight(_WeightSource):
    """Gives a weight of a layer that the model calls elsewhere."""

    def __init__(self, layer: keras.Layer, index: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer, self.index = layer, index

    @property
    def value(self) -> keras.Variable:
        return self.layer.weights[self.index]

    def build(self, input_shape: Shape) -> None:
        pass

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": layer, "index": self.index}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TiedWeight":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("keras_varlen")
class GroupQueryAttention(MaskedAttention, keras.layers.GroupQueryAttention):
    """`keras.layers.GroupQueryAttention` that never reads padding."""
