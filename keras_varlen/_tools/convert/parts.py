"""Layers that only `kv.convert` makes. They are private, but saved models hold them."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.masking import Prefix
from keras_varlen._engine.grouping.whole import filled
from keras_varlen._keras import get_mask
from keras_varlen.layers._attention import MaskedAttention
from keras_varlen.layers._base import SequenceLayer, with_mask


@keras.saving.register_keras_serializable("keras_varlen")
class Slice(SequenceLayer):
    """`row[start:stop:step]` of each row's valid steps, for a positive `step`."""

    time_behaviour = "global"

    def __init__(self, start: int, stop: int | None, step: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start, self.stop, self.step, self.autocast = start, stop, step, False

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
        valid = masking.first_steps(
            (ops.maximum(end - first, 0) + self.step - 1) // self.step, width
        )
        steps = ops.expand_dims(first, 1) + self.step * ops.arange(width, dtype="int32")
        y = native.take_steps(prefix.to_front(masking.never_empty(x)), masking.fill(steps, valid))
        return with_mask(masking.fill(y, valid), valid)

    def compute_output_spec(self, inputs: Tensor, mask: Tensor | None = None) -> keras.KerasTensor:
        rows, width, *rest = inputs.shape
        width = width and len(range(width)[self.start : self.stop : self.step])
        return keras.KerasTensor((rows, width, *rest), inputs.dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> None:
        return None  # `call` attaches it.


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
class FramesFirst(SequenceLayer):
    """Swaps axes 1 and 2 of a mel spectrogram, whose mask marks the frames on its last axis."""

    time_behaviour = "global"

    def call(self, inputs: Tensor) -> Tensor:
        mask = get_mask(inputs)
        return with_mask(
            ops.swapaxes(inputs, 1, 2), None if mask is None else ops.any(mask, axis=1)
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[2], input_shape[1]

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> None:
        return None  # `call` attaches it.


@keras.saving.register_keras_serializable("keras_varlen")
class MaskInput(SequenceLayer):
    """Turns a model's mask input into the Keras mask of all inputs on its axis."""

    time_behaviour = "stepwise"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False

    def call(self, inputs: list[Tensor], mask: Tensor) -> list[Tensor]:
        valid = ops.cast(mask, "bool")
        masked = [self._masked_input(x, None, valid) for x in inputs]
        return [with_mask(masking.fill(*pair), valid) for pair in masked]

    def compute_output_spec(self, inputs: list[Tensor], mask: Tensor) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(x.shape, x.dtype) for x in inputs]

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches it.


@keras.saving.register_keras_serializable("keras_varlen")
class WithMask(SequenceLayer):
    """Gives a sequence the mask `valid`, if that is given, and leaves its valid steps as they are.

    With `evens`, its padding gets each row's mean. Keras' attention may spread a masked query
    evenly over all keys, and the padded ones then make no difference.
    """

    time_behaviour = "stepwise"
    makes_holes = True  # The reader must not take its mask for true at each valid step.

    def __init__(self, evens: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.evens, self.autocast = evens, False

    def call(self, inputs: Tensor, valid: Tensor | None = None) -> Tensor:
        own = get_mask(inputs)
        y = filled(inputs, own, "mean") if self.evens and own is not None else ops.copy(inputs)
        return with_mask(y, own if valid is None else ops.copy(ops.cast(valid, "bool")))

    def compute_output_spec(self, inputs: Tensor, valid: Any = None) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches it.

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return [outputs]


@keras.saving.register_keras_serializable("keras_varlen")
class Weight(keras.Layer):
    """Holds a weight that a subclassed layer had, and returns it for any input."""

    def __init__(
        self, shape: Shape, regularizer: Any = None, constraint: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        options = {
            "regularizer": keras.regularizers.get(regularizer),
            "constraint": keras.constraints.get(constraint),
        }
        self.value = self.add_weight(
            name="value", shape=tuple(shape), initializer="zeros", **options
        )

    def call(self, inputs: Tensor) -> Tensor:
        return ops.copy(ops.convert_to_tensor(self.value))

    def compute_output_spec(self, inputs: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.value.shape, self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        options = {"regularizer": self.value.regularizer, "constraint": self.value.constraint}
        return {
            **super().get_config(),
            "shape": list(self.value.shape),
            **keras.saving.serialize_keras_object(options),
        }


@keras.saving.register_keras_serializable("keras_varlen")
class TiedWeight(keras.Layer):
    """Returns, for any input, a weight of a layer that the model calls elsewhere."""

    def __init__(self, layer: keras.Layer, index: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer, self.index, self.supports_masking = layer, index, True

    def build(self, input_shape: Shape) -> None:
        pass

    def call(self, inputs: Tensor) -> Tensor:
        return ops.copy(ops.convert_to_tensor(self.layer.weights[self.index]))

    def compute_output_spec(self, inputs: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.layer.weights[self.index].shape, self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": layer, "index": self.index}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TiedWeight":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("keras_varlen")
class GroupQueryAttention(MaskedAttention, keras.layers.GroupQueryAttention):
    """`keras.layers.GroupQueryAttention` that never reads padding."""
