"""Layers that tell padding by its value. Only `kv.convert` makes them."""

import math
from typing import Any

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import cast_floats, is_float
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
        real = ~ops.isnan(inputs) if is_nan else ops.not_equal(inputs, self.mask_value)
        if features := tuple(range(self._mask_rank(inputs), len(inputs.shape))):
            real = ops.any(real, features)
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
        with_symbolic_mask(outputs, self._mask_rank(x))

    def _mask_rank(self, x: Tensor) -> int:
        return len(x.shape) - 1


@keras.saving.register_keras_serializable("keras_varlen")
class ValueMask(Masking):
    """Masks the steps that hold only `mask_value`, in an input with `levels` axes of time."""

    def __init__(self, mask_value: float, levels: int, **kwargs: Any) -> None:
        super().__init__(mask_value, **kwargs)
        self.levels = levels

    def _mask_rank(self, x: Tensor) -> int:
        return self.levels + 1

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "levels": self.levels}
