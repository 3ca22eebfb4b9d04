"""Pooling over windows of time, and over all of it. An empty row pools to zero."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32, check_count
from keras_varlen._keras import POOLS_REPEATED_EDGES
from keras_varlen.layers._base import ReducingLayer, with_mask
from keras_varlen.layers._window import WindowLayer, refuse_channels_first


class _WindowPooling(WindowLayer):
    """Pools a buffer that already holds each row's padding along time."""

    _pads = False

    def _pool(self, function: Any, x: Tensor) -> Tensor:
        padding, size, strides = self._window.padding, self.pool_size, self.strides
        if len(size) == 1 or (len(size) == 2 and padding == "valid"):
            return function(x, size, strides, "valid", "channels_last")
        # Only the other axes still need padding. A maximum or a mean can go axis by axis.
        if len(size) == 2:
            x = function(x, (1, size[1]), (1, strides[1]), padding, "channels_last")
        else:  # LiteRT has no pooling in three dimensions.
            batch, time, *frame = ops.shape(x)
            x = ops.reshape(x, (batch * time, *frame))
            x = function(x, size[1:], strides[1:], padding, "channels_last")
            x = ops.reshape(x, (batch, time, *ops.shape(x)[1:]))
        return self._pool_time(function, x)

    def _pool_time(self, function: Any, x: Tensor) -> Tensor:
        batch, time, *frame, channels = ops.shape(x)
        x = ops.reshape(x, (batch, time, math.prod(frame), channels))
        x = function(x, (self.pool_size[0], 1), (self.strides[0], 1), "valid", "channels_last")
        return ops.reshape(x, (batch, ops.shape(x)[1], *frame, channels))


class _MaxPooling(_WindowPooling):
    _filler = -math.inf

    def _on_buffer(self, buffer: Tensor, inside: Tensor) -> Tensor:
        return self._pool(ops.max_pool, buffer)


class _AveragePooling(_WindowPooling):
    def _operate(self, x: Tensor) -> Tensor:
        if POOLS_REPEATED_EDGES and self.padding == "same" and self.data_format == "channels_last":
            return self._slide(x, masking.full_mask(x))[0]
        return super()._operate(x)

    def _on_buffer(self, buffer: Tensor, inside: Tensor) -> Tensor:
        mean = self._pool(ops.average_pool, buffer)
        if self._window.padding == "valid":  # Each window that is kept lies inside its row.
            return mean
        ones = ops.cast(masking.to_rank(inside, len(buffer.shape)), buffer.dtype)
        share = self._pool_time(ops.average_pool, ones)
        return mean / ops.where(share > 0, share, 1)


@keras.saving.register_keras_serializable("keras_varlen")
class MaxPooling1D(_MaxPooling, keras.layers.MaxPooling1D):
    """`keras.layers.MaxPooling1D`, treating masks as `kv.layers.Conv1D` does."""


@keras.saving.register_keras_serializable("keras_varlen")
class MaxPooling2D(_MaxPooling, keras.layers.MaxPooling2D):
    """`keras.layers.MaxPooling2D`, treating masks as `kv.layers.Conv2D` does."""


@keras.saving.register_keras_serializable("keras_varlen")
class MaxPooling3D(_MaxPooling, keras.layers.MaxPooling3D):
    """`keras.layers.MaxPooling3D`, treating masks as `kv.layers.Conv3D` does."""


@keras.saving.register_keras_serializable("keras_varlen")
class AveragePooling1D(_AveragePooling, keras.layers.AveragePooling1D):
    """`keras.layers.AveragePooling1D`, treating masks as `kv.layers.Conv1D` does.

    The sum of each window is divided by the number of valid steps in that window.
    """


@keras.saving.register_keras_serializable("keras_varlen")
class AveragePooling2D(_AveragePooling, keras.layers.AveragePooling2D):
    """`keras.layers.AveragePooling2D`, treating masks as `kv.layers.Conv2D` does."""


@keras.saving.register_keras_serializable("keras_varlen")
class AveragePooling3D(_AveragePooling, keras.layers.AveragePooling3D):
    """`keras.layers.AveragePooling3D`, treating masks as `kv.layers.Conv3D` does."""


class _GlobalPooling(ReducingLayer):
    _reduce: Callable[[Tensor, Tensor], Tensor]

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.data_format == "channels_first":
            refuse_channels_first(self, mask)
            return super().call(inputs)
        x, mask = self._masked_input(inputs, None, mask)
        if mask is None:
            return masking.crop(super().call(masking.never_empty(x)), ops.shape(x)[:1])
        y = self._reduce(masking.never_empty(x), masking.never_empty(mask))
        y = masking.crop(y, ops.shape(x)[:1])
        return ops.expand_dims(y, _pooled_axes(x)) if self.keepdims else y


def _pooled_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, len(x.shape) - 1))


class _GlobalMaxPooling(_GlobalPooling):
    def _reduce(self, x: Tensor, mask: Tensor) -> Tensor:
        largest = ops.max(masking.fill(x, mask, -math.inf), axis=_pooled_axes(x))
        return masking.fill(largest, ops.any(mask, axis=1))


class _GlobalAveragePooling(_GlobalPooling):
    def _reduce(self, x: Tensor, mask: Tensor) -> Tensor:
        total = ops.sum(at_least_float32(masking.fill(x, mask)), axis=1)
        if len(total.shape) > 2:
            total = ops.mean(total, axis=_pooled_axes(total))
        steps = ops.cast(ops.maximum(masking.count(mask), 1), total.dtype)
        return ops.cast(total / steps[:, None], self.compute_dtype)


@keras.saving.register_keras_serializable("keras_varlen")
class GlobalMaxPooling1D(_GlobalMaxPooling, keras.layers.GlobalMaxPooling1D):
    """The maximum over each row's valid steps. An empty row gives zeros.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.array([[[-3.0], [-1.0], [0.0]]]), [2])
        >>> keras.ops.convert_to_numpy(kv.layers.GlobalMaxPooling1D()(x)).tolist()
        [[-1.0]]
    """


@keras.saving.register_keras_serializable("keras_varlen")
class GlobalMaxPooling2D(_GlobalMaxPooling, keras.layers.GlobalMaxPooling2D):
    """The maximum over each row's valid steps and all of axis 2. An empty row gives zeros."""


@keras.saving.register_keras_serializable("keras_varlen")
class GlobalMaxPooling3D(_GlobalMaxPooling, keras.layers.GlobalMaxPooling3D):
    """The maximum over each row's valid steps and axes 2 and 3. An empty row gives zeros."""


@keras.saving.register_keras_serializable("keras_varlen")
class GlobalAveragePooling1D(_GlobalAveragePooling, keras.layers.GlobalAveragePooling1D):
    """The mean over each row's valid steps. An empty row gives zeros."""


@keras.saving.register_keras_serializable("keras_varlen")
class GlobalAveragePooling2D(_GlobalAveragePooling, keras.layers.GlobalAveragePooling2D):
    """The mean over each row's valid steps and all of axis 2. An empty row gives zeros."""


@keras.saving.register_keras_serializable("keras_varlen")
class GlobalAveragePooling3D(_GlobalAveragePooling, keras.layers.GlobalAveragePooling3D):
    """The mean over each row's valid steps and axes 2 and 3. An empty row gives zeros."""


@keras.saving.register_keras_serializable("keras_varlen")
class AttentionPooling(ReducingLayer):
    """A learned, weighted mean of each row's valid steps. An empty row gives zeros.

    The input is `(batch, time, features)`, and the output is `(batch, features)`. The steps are
    weighted by `softmax(tanh(x @ kernel + bias) @ query)`, where the softmax covers only the
    valid steps. A call with `return_attention_scores=True` returns `(output, scores)`. The
    scores are those weights, of shape `(batch, time)`, and are zero at padded steps.

    Args:
        units: The size of the scoring layer, by default the number of features.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((2, 5, 3)), [5, 2])
        >>> tuple(kv.layers.AttentionPooling()(x).shape)
        (2, 3)
    """

    def __init__(self, units: int | None = None, **kwargs: Any) -> None:
        check_count("units", units, 1)
        super().__init__(**kwargs)
        self.units = units
        self.input_spec = keras.InputSpec(ndim=3)

    def build(self, input_shape: Shape) -> None:
        units = self.units or input_shape[2]
        self.kernel = self.add_weight(name="kernel", shape=(input_shape[2], units))
        self.bias = self.add_weight(name="bias", shape=(units,), initializer="zeros")
        self.query = self.add_weight(name="query", shape=(units, 1))

    def call(
        self, inputs: Tensor, mask: Tensor | None = None, return_attention_scores: bool = False
    ) -> Nest:
        x, mask = self._masked_input(inputs, None, mask)
        valid = masking.never_empty(masking.full_mask(x) if mask is None else mask)
        values = masking.fill(masking.never_empty(x), valid)
        scores = ops.matmul(ops.tanh(ops.matmul(values, self.kernel) + self.bias), self.query)
        weights = ops.cast(masking.softmax(scores[:, :, 0], valid), self.compute_dtype)
        pooled = ops.sum(masking.to_rank(weights, 3) * values, axis=1)
        pooled = masking.crop(pooled, ops.shape(x)[:1])
        if not return_attention_scores:
            return pooled
        return pooled, with_mask(masking.crop(weights, ops.shape(x)[:2]), mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[2]

    def compute_output_spec(
        self, inputs: Tensor, mask: Any = None, return_attention_scores: bool = False, **_: Any
    ) -> Nest:
        pooled = keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)
        scores = keras.KerasTensor(inputs.shape[:2], self.compute_dtype)
        return (pooled, scores) if return_attention_scores else pooled

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units}
