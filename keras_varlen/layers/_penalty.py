"""An activity regulariser's value on the valid steps of a padded tensor."""

import math
import weakref
from collections.abc import Callable

import keras
from keras import ops

from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32
from keras_varlen._keras import in_symbolic_scope
from keras_varlen._reading import Spec, adds_up

Regularizer = Callable[[Tensor], Tensor]

_SUMS_FROM_ZERO = keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2
_sums: weakref.WeakKeyDictionary[keras.Layer, Regularizer] = weakref.WeakKeyDictionary()


def of_valid(layer: keras.Layer, regularizer: Regularizer, y: Tensor, mask: Tensor) -> Tensor:
    """The sum of the penalties of `y` where `mask`, which covers its leading axes, is true."""
    y = at_least_float32(y)
    if type(regularizer) in _SUMS_FROM_ZERO or in_symbolic_scope():
        return regularizer(masking.fill(y, mask))
    _require_sum(layer, regularizer, Spec.of(y, mask))

    # The regulariser may have no value at zero, as a logarithm has none. So the padding
    # gets copies of one valid step, whose share is then taken off again.
    depth, sizes = len(mask.shape), ops.shape(y)
    steps = ops.reshape(y, (1, math.prod(sizes[:depth]), *sizes[depth:]))
    valid = masking.never_empty(ops.reshape(mask, ops.shape(steps)[:2]))
    spare = masking.first_valid(masking.never_empty(steps), valid)
    spare = ops.reshape(spare, (*[1] * depth, *sizes[depth:]))
    padded = ops.sum(ops.cast(~mask, y.dtype))
    total = regularizer(masking.select(mask, y, spare))
    total = total - ops.where(padded > 0, padded * regularizer(spare), 0)
    return ops.where(ops.any(mask), total, 0)


def require_zero_sum(layer: keras.Layer, regularizer: Regularizer) -> None:
    if type(regularizer) not in _SUMS_FROM_ZERO:
        raise ValueError(
            f"The steps of layer {layer.name!r} are not on axis 1, so padding would change its "
            "activity penalty. Use `L1`, `L2` or `L1L2` there, or `kv.layers.Unpadded`."
        )


def _require_sum(layer: keras.Layer, regularizer: Regularizer, spec: Spec) -> None:
    """Reads, once for a layer, that a batch's penalty is the sum of its steps'."""
    if _sums.get(layer) is not regularizer and not adds_up(regularizer, spec):
        raise ValueError(
            f"The activity regularizer of layer {layer.name!r} is not a sum over steps, so padding "
            "would change its penalty. Use one that adds up a value for each step, or wrap the "
            "stock layer in `kv.layers.Unpadded`."
        )
    _sums[layer] = regularizer
