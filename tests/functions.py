"""A pool of functions of `(batch, time, 4)` tensors, many of which would fool a trial."""

import keras
import numpy as np
from keras import ops

MATRIX = np.tri(4, dtype="float32") - 0.3


def delayed(x, lag):
    return ops.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, :-lag]


def folded(x, function):
    return ops.reshape(function(ops.reshape(x, (-1, 4))), ops.shape(x))


def swapped(x, function, axes=(0, 2, 1)):
    return ops.transpose(function(ops.transpose(x, axes)), axes)


def places(x):
    return ops.cast(ops.arange(ops.shape(x)[1]), x.dtype)[None, :, None]


def scrambled(x):
    """Merges time and rows in one order, and splits them in the other."""
    return ops.reshape(ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, 4)), ops.shape(x))


def convolved(x, before, after):
    kernel = np.stack([MATRIX / 3] * (before + after + 1))
    return ops.conv(ops.pad(x, ((0, 0), (before, after), (0, 0))), ops.convert_to_tensor(kernel))


STEPWISE = {
    "tanh": ops.tanh,
    "tiny": lambda x: x * 1e-6,
    "huge": lambda x: ops.tanh(x * 1e6),
    "threshold": lambda x: ops.where(x > 2.5, x * 2, x),
    "matmul": lambda x: ops.matmul(x, MATRIX),
    "einsum": lambda x: ops.einsum("btf,fg->btg", x, MATRIX),
    "softmax": ops.softmax,
    "centred features": lambda x: x - ops.mean(x, -1, keepdims=True),
    "features flipped": lambda x: ops.flip(x, 2),
    "features summed": lambda x: ops.cumsum(x, axis=2),
    "halves": lambda x: ops.concatenate([x[..., 2:], -x[..., :2]], -1),
    "folded": lambda x: folded(x, ops.softmax),
    "heads": lambda x: ops.reshape(
        ops.softmax(ops.reshape(x, (*ops.shape(x)[:2], 2, 2)), axis=2), ops.shape(x)
    ),
    "features in the middle": lambda x: swapped(x, lambda y: ops.softmax(y, axis=1)),
    "time major": lambda x: swapped(x, lambda y: folded(y, ops.sin), (1, 0, 2)),
}
CAUSAL = {
    "cumsum": lambda x: ops.cumsum(x, axis=1) / 30,
    "difference": lambda x: x - delayed(x, 1),
    "long lag": lambda x: x - delayed(x, 24),
    "faint lag": lambda x: x + 1e-9 * delayed(x, 70),
    "places": lambda x: x + ops.sin(places(x)),
    "late places": lambda x: ops.where(places(x) > 60, -x, x),
    "causal conv": lambda x: convolved(x, 2, 0),
    "cumsum at the end": lambda x: swapped(x, lambda y: ops.cumsum(y, axis=2) / 30),
}
MIXING = {
    "floor": lambda x: ops.maximum(x, ops.max(x, 1, keepdims=True) - 80),
    "faint mean": lambda x: x + 1e-9 * ops.mean(x, 1, keepdims=True),
    "rare mean": lambda x: ops.where(x > 50, ops.mean(x, 1, keepdims=True), x),
    "tail": lambda x: x + ops.max(x[:, -24:], 1, keepdims=True),
    "last": lambda x: x - x[:, -1:],
    "flip": lambda x: ops.flip(x, 1),
    "roll": lambda x: ops.roll(x, 1, axis=1),
    "ahead": lambda x: ops.pad(x, ((0, 0), (0, 1), (0, 0)))[:, 1:],
    "same conv": lambda x: convolved(x, 1, 1),
    "width": lambda x: x / ops.cast(ops.shape(x)[1], x.dtype),
    "from the end": lambda x: x + ops.flip(places(x), 1) / 99,
    "rows": lambda x: x - ops.mean(x, 0, keepdims=True),
    "folded mean": lambda x: folded(x, lambda y: y - ops.mean(y, 0)),
    "folded cumsum": lambda x: folded(x, lambda y: ops.cumsum(y, axis=0) / 99),
    "scrambled": scrambled,
    "reshaped for a transpose": lambda x: ops.reshape(ops.transpose(x, (0, 2, 1)), ops.shape(x)),
    "softmax at the end": lambda x: swapped(x, ops.softmax),
    "attention": lambda x: ops.matmul(ops.softmax(ops.einsum("btf,buf->btu", x, x)), x),
    "sorted": lambda x: ops.sort(x, axis=1),
}
POOL = STEPWISE | CAUSAL | MIXING


def composed(names):
    """Applies the functions in turn. A pair of names stands for the sum of their results."""

    def function(x):
        for name in names:
            x = POOL[name](x) if isinstance(name, str) else sum(POOL[each](x) for each in name)
        return x

    return function


class Applied(keras.Layer):
    def __init__(self, names, **kwargs):
        super().__init__(**kwargs)
        self.names = names

    def call(self, x):
        return composed(self.names)(x)

    def compute_output_shape(self, shape):
        return shape
