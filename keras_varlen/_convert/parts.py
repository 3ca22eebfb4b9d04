"""Layers that only `kv.convert` makes. They are private, but saved models hold them."""

import math
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import cast_floats, is_float
from keras_varlen._keras import get_mask
from keras_varlen.layers._base import SequenceLayer, with_mask, with_symbolic_mask


@keras.saving.register_keras_serializable("keras_varlen")
class Masking(SequenceLayer, keras.layers.Masking):
    """`keras.layers.Masking` that knows NaN, tests before it casts, and keeps an earlier mask."""

    time_behaviour = "stepwise"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.autocast = False

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        is_nan = math.isnan(self.mask_value)
        real = ops.any(~ops.isnan(inputs) if is_nan else ops.not_equal(inputs, self.mask_value), -1)
        if mask is not None:
            real = real & masking.to_rank(ops.cast(mask, "bool"), len(real.shape))
        return with_mask(masking.fill(cast_floats(inputs, self.compute_dtype), real), real)

    def compute_output_spec(self, inputs: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(
            inputs.shape, self.compute_dtype if is_float(inputs.dtype) else inputs.dtype
        )

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None  # `call` attaches it.

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        with_symbolic_mask(outputs, len(x.shape) - 1)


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
class GroupQueryAttention(SequenceLayer, keras.layers.GroupQueryAttention):
    """Keras' layer honours masks, but its own projections warn that they destroy them."""

    time_behaviour = "global"

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
    ) -> Nest:
        masks = query_mask, value_mask, key_mask
        inputs = [
            x if m is None else masking.fill(x, m)
            for x, m in zip((query, value, key), masks, strict=True)
        ]
        results = super().call(
            *inputs, *masks, attention_mask, return_attention_scores, training, use_causal_mask
        )
        y, *scores = tree.flatten(results)
        y = y if query_mask is None else with_mask(masking.fill(y, query_mask), query_mask)
        return (y, *scores) if scores else y

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return tree.flatten(outputs)[:1] if input_is_masked else []
