"""Log-probabilities in which "impossible" is a finite number, so that gradients stay finite."""

import functools
import operator

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32

NEVER = -1e30  # Stands for minus infinity. A few of these add up without overflow.


def finite(scores: Tensor) -> Tensor:
    """The scores in at least float32, with `NEVER` for minus infinity. A NaN stays."""
    scores = at_least_float32(scores)
    return native.where(scores < NEVER, masking.constant(NEVER, scores), scores)


def infinite(scores: Tensor) -> Tensor:
    """Undoes `finite`, also for a sum that includes `NEVER`."""
    # LiteRT's converter makes an infinite constant finite, so this takes the logarithm of 0.
    return scores + ops.log(ops.cast(~(scores < NEVER / 2), scores.dtype))


def total(scores: Tensor) -> Tensor:
    """The logarithm of the sum of exponentials along the last axis."""
    top = native.peak(scores)
    return ops.squeeze(top, -1) + ops.log(ops.sum(ops.exp(scores - top), axis=-1))


def add(*terms: Tensor) -> Tensor:
    """The logarithm of the sum of the terms' exponentials."""
    top = ops.stop_gradient(functools.reduce(ops.maximum, terms))
    return top + ops.log(functools.reduce(operator.add, (ops.exp(x - top) for x in terms)))


def normalized(scores: Tensor) -> Tensor:
    """A log-softmax that gives no warning about an axis of one."""
    scores = scores - native.peak(scores)
    return scores - ops.expand_dims(total(scores), -1)


def pick(values: Tensor, ids: Tensor) -> Tensor:
    """`values[row, step, ids[row, step]]`."""
    batch, time, size = ops.shape(values)
    offsets = size * ops.arange(time, dtype="int32")
    return native.take_steps(ops.reshape(values, (batch, time * size)), ids + offsets)
