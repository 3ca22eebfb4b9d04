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


def weight(mask):
    return ops.cast(mask, "float32")[..., None]


def mean(x, mask, keepdims=False):
    return ops.sum(x * weight(mask), 1, keepdims) / ops.sum(weight(mask), 1, keepdims)


def scores(x):
    return ops.einsum("bqf,bkf->bqk", x, x) / 3


def attended(x, allowed, low=-1e9):
    return ops.matmul(ops.softmax(ops.where(allowed, scores(x), low)), x)


def lower(x, diagonal=0):
    return ops.tril(ops.ones((ops.shape(x)[1],) * 2, "bool"), diagonal)


def distance(x):
    steps = ops.arange(ops.shape(x)[1])
    return steps[:, None] - steps[None, :]


def last(mask, back=1):
    return ops.sum(ops.cast(mask, "int32"), 1)[:, None, None] - back


def heads(x):
    return ops.reshape(x, (*ops.shape(x)[:2], 2, 2))


def fused(x, **options):
    y = ops.dot_product_attention(heads(x), heads(x), heads(x), **options)
    return ops.reshape(y, ops.shape(x))


def renormalised(x, mask):
    powers = ops.exp(ops.tanh(x[..., :1])) * weight(mask)
    return ops.sum(x * powers / ops.sum(powers, 1, keepdims=True), 1)


def same_conv(x, dilation=1):
    kernel = ops.convert_to_tensor(np.stack([MATRIX / 3] * 3))
    return ops.conv(x, kernel, padding="same", dilation_rate=dilation)


def pairs(mask):
    return mask[:, None] & mask[:, :, None]


TRIANGLE = np.tri(300, dtype="bool")
CAUSAL_ATTENTION = {
    "tril": lambda x: attended(x, lower(x)),
    "tril and infinity": lambda x: attended(x, lower(x), -np.inf),
    "added triu": lambda x: ops.matmul(
        ops.softmax(scores(x) + ops.triu(ops.full((ops.shape(x)[1],) * 2, -1e9), 1)), x
    ),
    "positions": lambda x: attended(x, distance(x) >= 0),
    "window": lambda x: attended(x, (distance(x) >= 0) & (distance(x) < 3)),
    "stored triangle": lambda x: attended(
        x, ops.convert_to_tensor(TRIANGLE)[: ops.shape(x)[1], : ops.shape(x)[1]]
    ),
    "fused": lambda x: fused(x, is_causal=True),
    "linear": lambda x: ops.matmul(ops.tril(scores(x)), x),
}
# Functions of a batch and its mask
RIGHT = {
    "mean": mean,
    "variance": lambda x, m: mean(ops.square(x - mean(x, m, True)), m),
    "deviation": lambda x, m: ops.sqrt(mean(ops.square(x - mean(x, m, True)), m) + 1e-3),
    "max by where": lambda x, m: ops.max(ops.where(m[..., None], x, -np.inf), 1),
    "max by subtraction": lambda x, m: ops.max(x - (1 - weight(m)) * 1e9, 1),
    "max of a relu": lambda x, m: ops.max(ops.relu(x) * weight(m), 1),
    "min": lambda x, m: ops.min(ops.where(m[..., None], x, 1e30), 1),
    "logsumexp": lambda x, m: ops.logsumexp(ops.where(m[..., None], x, -np.inf), 1),
    "attention pooling": lambda x, m: ops.sum(x * ops.softmax(x + (1 - weight(m)) * -1e9, 1), 1),
    "renormalised": renormalised,
    "keys": lambda x, m: attended(x, m[:, None]),
    "keys as in BERT": lambda x, m: ops.matmul(
        ops.softmax(scores(x) + (1 - ops.cast(m, "float32"))[:, None] * -1e4), x
    ),
    "queries and keys": lambda x, m: attended(x, pairs(m)),
    "causal and keys": lambda x, m: attended(x, lower(x) & m[:, None]),
    "fused keys": lambda x, m: fused(x, mask=m[:, None, None]),
    "linear attention": lambda x, m: ops.matmul(
        x, ops.einsum("btf,btg->bfg", ops.exp(x) * weight(m), x)
    ),
    "zeroed convolution": lambda x, m: same_conv((x + 1) * weight(m)),
    "padded convolution": lambda x, m: convolved((x + 1) * weight(m), 1, 1),
    "gate": lambda x, m: x * ops.sigmoid(mean(x, m, True)),
    "running mean": lambda x, m: ops.cumsum(x, axis=1) / ops.cumsum(weight(m), axis=1),
    "last step": lambda x, m: ops.take_along_axis(x, last(m), 1)[:, 0],
    "last step by one-hot": lambda x, m: ops.sum(
        x * ops.one_hot(last(m)[:, 0, 0], ops.shape(x)[1])[..., None], 1
    ),
    "unit steps": lambda x, m: mean(x / ops.sqrt(ops.sum(x * x, -1, keepdims=True)), m),
    "logarithms": lambda x, m: mean(ops.log(ops.abs(x)), m),
}
WRONG = {
    "max of a product": lambda x, m: ops.max(x * weight(m), 1),
    "plain mean": lambda x, m: ops.mean(x * weight(m), 1),
    "softmax, then the mask": lambda x, m: ops.sum(x * ops.softmax(x, 1) * weight(m), 1),
    "softmax of a product": lambda x, m: ops.sum(x * ops.softmax(x * weight(m), 1), 1),
    "queries only": lambda x, m: attended(x, m[:, :, None]),
    "the wrong way round": lambda x, m: attended(x, ~m[:, None]),
    "bias, then convolution": lambda x, m: same_conv(x * weight(m) + 1, 16),
    "convolution, then a delay": lambda x, m: ops.sum(delayed(same_conv(x * weight(m)), 1), 1),
    "variance, masked once": lambda x, m: ops.sum(ops.square(x * weight(m) - mean(x, m, True)), 1),
    "top 2": lambda x, m: ops.top_k(ops.swapaxes(x * weight(m), 1, 2), 2)[0][..., 1],
    "last 12": lambda x, m: ops.sum((x * weight(m))[:, -12:], 1),
    "looks ahead": lambda x, m: attended(x, ops.transpose(lower(x))),
    "looks one ahead": lambda x, m: attended(x, lower(x, 1)),
    "never itself": lambda x, m: attended(x, lower(x, -1)),
    "weak penalty": lambda x, m: ops.sum(x * ops.softmax(x - 5 * (1 - weight(m)), 1), 1),
    "scaled penalty": lambda x, m: ops.max((x - (1 - weight(m)) * 1e9) * x, 1),
    "no key is sure": lambda x, m: attended(x, m[:, None] & (scores(x) > 2)),
    "infinite queries": lambda x, m: attended(x, pairs(m), -np.inf),
    "norm of zeroed steps": lambda x, m: mean(
        x / ops.sqrt(ops.sum(x * x * weight(m), -1, True)), m
    ),
    "step before the last": lambda x, m: ops.take_along_axis(x, last(m, 2), 1)[:, 0],
    "all but the last": lambda x, m: ops.sum((x * weight(m))[:, :-1], 1),
    "mean of all rows": lambda x, m: x - ops.sum(x * weight(m)) / ops.sum(weight(m)),
}
