"""Log-probabilities in which "impossible" is a finite number, so that gradients stay finite."""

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


def add(a: Tensor, b: Tensor) -> Tensor:
    """The logarithm of the sum of two exponentials."""
    top = ops.stop_gradient(ops.maximum(a, b))
    return top + ops.log(ops.exp(a - top) + ops.exp(b - top))


def normalized(scores: Tensor) -> Tensor:
    """A log-softmax that gives no warning about an axis of one."""
    scores = scores - native.peak(scores)
    return scores - ops.expand_dims(total(scores), -1)
