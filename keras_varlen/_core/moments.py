"""The statistics of a batch normalisation, over valid steps."""

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking


def masked_moments(layer: keras.Layer, x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """A batch normalisation's mean and variance, for an `x` that is zero unless `valid`."""
    axis = layer.axis % len(x.shape)
    others = [a for a in range(len(x.shape)) if a != axis]

    def total(values: Tensor) -> Tensor:
        local = ops.sum(values, others, keepdims=True)
        return native.sum_over_replicas(local) if layer.synchronized else local

    sizes = ops.shape(x)
    spread = sizes if axis != len(sizes) - 1 or len(valid.shape) > axis else (*sizes[:-1], 1)
    count = total(ops.cast(masking.spread(valid, spread), x.dtype))
    mean = total(x) / ops.maximum(count, 1)
    variance = total(ops.square(masking.fill(x - mean, valid))) / ops.maximum(count, 1)
    some = ops.reshape(count, (-1,)) > 0
    return (
        ops.where(some, ops.reshape(mean, (-1,)), layer.moving_mean.value),
        ops.where(some, ops.reshape(variance, (-1,)), layer.moving_variance.value),
    )
