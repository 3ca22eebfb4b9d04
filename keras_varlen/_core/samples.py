"""Made-up values, for every trial and check."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import is_float, to_tensor


def values(
    rng: np.random.Generator, shape: Sequence[int], dtype: str, ids: Sequence[int] = (1,)
) -> np.ndarray:
    """Normal floats, in float32 at least, or else a choice of `ids`."""
    if is_float(dtype):
        return rng.normal(size=shape).astype("float64" if dtype == "float64" else "float32")
    return rng.choice(ids, shape).astype(dtype)


def weights(variables: Sequence[keras.Variable]) -> list[Tensor]:
    """Random values for the trainable ones, as zeros would hide a leak. They saturate nothing."""
    rng = np.random.default_rng(1)

    def one(v: keras.Variable) -> Tensor:
        if not (v.trainable and is_float(v.dtype)):
            return native.read(v)
        scale = math.sqrt(max(math.prod(v.shape[:-1]), 2))
        return to_tensor(np.asarray(values(rng, v.shape, v.dtype) / scale, v.dtype))

    return list(map(one, variables))
