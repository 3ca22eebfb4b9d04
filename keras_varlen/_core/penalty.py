"""An activity regulariser's value on the valid steps of a padded tensor."""

import math
import warnings
import weakref
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32, to_numpy, to_tensor
from keras_varlen._core.warning import PaddingWarning
from keras_varlen._keras import in_symbolic_scope

Regularizer = Callable[[Tensor], Tensor]

_SUMS_FROM_ZERO = keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2
_measured: weakref.WeakKeyDictionary[keras.Layer, tuple[Regularizer, bool]]
_measured = weakref.WeakKeyDictionary()


def of_valid(layer: keras.Layer, regularizer: Regularizer, y: Tensor, mask: Tensor) -> Tensor:
    """The sum of the penalties of `y` where `mask`, which covers its leading axes, is true."""
    y = at_least_float32(y)
    if type(regularizer) in _SUMS_FROM_ZERO or in_symbolic_scope():
        return regularizer(masking.fill(y, mask))
    if not _adds_up(layer, regularizer, y, len(mask.shape)):
        return regularizer(masking.fill(y, mask))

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


def _adds_up(layer: keras.Layer, regularizer: Regularizer, y: Tensor, depth: int) -> bool:
    """Measures, once for a layer, whether a batch's penalty is the sum of its steps'."""
    if layer not in _measured or _measured[layer][0] is not regularizer:
        step = [n if isinstance(n, int) else 2 for n in y.shape[depth:]]
        _measured[layer] = regularizer, _measure(regularizer, (3, 2, 2, 2)[:depth], step)
        if not _measured[layer][1]:
            warnings.warn(
                f"The activity regularizer of layer {layer.name!r} is not a sum over steps, so "
                "padding changes its penalty. Use one that adds up a value for each step, or "
                "call `add_loss` in a layer of your own that reads the mask.",
                PaddingWarning,
                stacklevel=2,
            )
    return _measured[layer][1]


@native.no_autograph
def _measure(regularizer: Regularizer, lead: tuple[int, ...], step: list[int]) -> bool:
    rng = np.random.default_rng(0)
    try:
        with native.eagerly():
            for low, high in ((0.1, 0.9), (-3, 3)):  # The first suits any activation.
                x = rng.uniform(low, high, (*lead, *step)).astype("float32")
                parts = x.reshape(-1, *[1] * len(lead), *step)
                whole, *each = (to_numpy(regularizer(to_tensor(t))) for t in (x, *parts))
                if low < 0 and not np.isfinite(whole):
                    continue  # These values are outside its domain.
                if not abs(whole - sum(each)) <= 1e-3 * np.abs(each).sum():
                    return False
    except Exception:  # One that cannot take a single step is no sum over steps.
        return False
    return True
