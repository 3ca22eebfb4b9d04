"""Layers as users write them, on `(batch, time, 4)`. They know nothing of this package."""

import keras
import numpy as np
from helpers import BACKEND
from keras import ops

TABLE = 64
register = keras.saving.register_keras_serializable("life")


def mean(x, m):
    return ops.sum(x * m, 1, keepdims=True) / ops.sum(m, 1, keepdims=True)


def attend(x, w, allowed):
    scores = ops.einsum("btf,buf->btu", x * w, x) / 2
    return ops.matmul(ops.softmax(ops.where(allowed, scores, -1e9)), x)


def keys(m):
    return ops.transpose(m, (0, 2, 1)) > 0


def triangle(x):
    return ops.tril(ops.ones((ops.shape(x)[1], ops.shape(x)[1]))) > 0


def earlier(x):
    steps = ops.arange(ops.shape(x)[1])
    return steps[:, None] >= steps


def last(x, m):
    index = ops.cast(ops.sum(m, 1, keepdims=True), "int32") - 1
    return ops.take_along_axis(x, index, axis=1)


def ahead(x, steps):
    return ops.pad(x, ((0, 0), (0, steps), (0, 0)))[:, steps:]


# Each takes the steps, the mask as `(batch, time, 1)` floats, and a weight for each feature.
RIGHT = {
    "mean": lambda x, m, w: x - mean(x * w, m),
    "variance": lambda x, m, w: w * x / ops.sqrt(mean(ops.square(x - mean(x, m)), m) + 1),
    "maximum": lambda x, m, w: x + ops.max(ops.where(m > 0, x * w, -1e9), 1, keepdims=True),
    "attention pooling": lambda x, m, w: (
        x + ops.sum(ops.softmax(x * w + (m - 1) * 1e9, axis=1) * x, 1, keepdims=True)
    ),
    "attention": lambda x, m, w: attend(x, w, keys(m)),
    "last step": lambda x, m, w: x - last(x * w, m) / 2,
}
RIGHT_AND_CAUSAL = {
    "zeroing": lambda x, m, w: (x + w) * m,
    "counting": lambda x, m, w: x + w * ops.sin(ops.cumsum(m, axis=1)),
    "causal attention": lambda x, m, w: attend(x, w, ops.logical_and(keys(m), earlier(x))),
}
WRONG = {
    "maximum": lambda x, m, w: x + ops.max((x * w - 3) * m, 1, keepdims=True),
    "mean": lambda x, m, w: x - ops.mean(x * w * m, 1, keepdims=True),
    "variance": lambda x, m, w: (
        x + ops.sum(ops.square(x * m - w), 1, keepdims=True) / ops.sum(m, 1, keepdims=True)
    ),
    "tail": lambda x, m, w: x + ops.sum((x * w * m)[:, -12:], 1, keepdims=True) / 12,
    "bias": lambda x, m, w: x + ahead(x * m + w, 16),
    "softmax": lambda x, m, w: ops.softmax(x * w * m, axis=1),
    "queries": lambda x, m, w: attend(x, w, m > 0),
    "faint": lambda x, m, w: x + ops.max(x * w + (m - 1) * 2, 1, keepdims=True),
}
# These take no mask.
SINGULAR = {
    "norm": lambda x, w: w * x / ops.sqrt(ops.sum(x * x, -1, keepdims=True)),
    "log": lambda x, w: w * ops.log(ops.sum(x * x, -1, keepdims=True)) + x,
    "root": lambda x, w: x + ops.sqrt(ops.sum(ops.square(x * w), -1, keepdims=True)),
}
BY_HAND = {
    "tril": lambda x, w: attend(x, w, triangle(x)),
    "positions": lambda x, w: attend(x, 1 + w, earlier(x)),
}
WITH_MASK = {
    f"{kind} {name}": function
    for kind, table in (("right", RIGHT | RIGHT_AND_CAUSAL), ("wrong", WRONG))
    for name, function in table.items()
}


def floats(mask, x):
    return ops.ones_like(x[..., :1]) if mask is None else ops.cast(mask, x.dtype)[..., None]


class Own(keras.Layer):
    """Has a weight `w`, keeps its input's shape and mask, and does what `kind` names."""

    def __init__(self, kind=None, **kwargs):
        super().__init__(**kwargs)
        self.kind, self.supports_masking = kind, True

    def build(self, shape):
        self.w = self.add_weight((4,), "ones", name="w")

    def compute_output_shape(self, shape):
        return shape

    def get_config(self):
        return {**super().get_config(), "kind": self.kind}


@register
class TakesMask(Own):
    def call(self, x, mask=None):
        return WITH_MASK[self.kind](x, floats(mask, x), self.w)


@register
class TakesNoMask(Own):
    def call(self, x):
        return (SINGULAR | BY_HAND)[self.kind](x, self.w)


@register
class WrongInTraining(Own):
    def call(self, x, mask=None, training=False):
        m = floats(mask, x)
        return x - (ops.mean(x * self.w * m, 1, keepdims=True) if training else mean(x * self.w, m))


@register
class AddsLoss(Own):
    def call(self, x, mask=None):
        h, m = ops.square(x * self.w + 1), floats(mask, x)
        losses = {
            "rows": lambda: ops.mean(mean(h, m)),
            "steps": lambda: ops.sum(h * m) / ops.sum(m),
            "wrong": lambda: ops.mean(h * m),
        }
        self.add_loss(losses[self.kind]() / 8)
        return x


@register
class KeepsLevel(Own):
    """Subtracts a running mean, of the valid steps or of all."""

    def build(self, shape):
        self.level = self.add_weight((4,), "zeros", trainable=False, name="level")

    def call(self, x, mask=None, training=False):
        y = x - self.level
        if training:
            m = floats(mask if self.kind == "valid" else None, x)
            seen = ops.stop_gradient(ops.sum(x * m, (0, 1)) / ops.sum(m))
            self.level.assign((self.level + seen) / 2)
        return y


class Foreign:
    """A `tf.Variable` or a torch buffer, with what the tests use of a Keras variable."""

    path, dtype, shape, trainable = "foreign", "float32", (4,), False

    def __init__(self, value):
        self.value = value

    def numpy(self):
        return ops.convert_to_numpy(self.value)

    def assign(self, new):
        new = ops.stop_gradient(ops.convert_to_tensor(new))
        (self.value.copy_ if BACKEND == "torch" else self.value.assign)(new)


@register
class KeepsForeignLevel(Own):
    """Keeps a running mean of all steps where Keras does not see it."""

    def build(self, shape):
        if BACKEND == "torch":
            self.register_buffer("foreign", ops.zeros((4,)))
        else:
            import tensorflow as tf

            self.foreign = tf.Variable(np.zeros(4, "float32"), trainable=False)

    def call(self, x, training=False):
        y = x - self.foreign
        if training:
            Foreign(self.foreign).assign((self.foreign + ops.mean(x, (0, 1))) / 2)
        return y


@register
class Regrows(Own):
    """Adds a table of positions, which it makes anew for a longer row."""

    def build(self, shape):
        self.table = np.sin(np.arange(TABLE, dtype="float32"))[:, None]

    def call(self, x):
        if isinstance(width := x.shape[1], int) and width > self.table.shape[0]:
            self.table = ops.sin(ops.arange(width, dtype="float32"))[:, None]
        return x + ops.convert_to_tensor(self.table)[: ops.shape(x)[1]]


@register
class Positions(Own):
    def build(self, shape):
        self.places = keras.layers.Embedding(TABLE, 4)
        self.places.build()

    def call(self, x):
        return x + self.places(ops.arange(ops.shape(x)[1]))


@register
class Tied(Own):
    """Goes there and back through one kernel."""

    def build(self, shape):
        self.dense = keras.layers.Dense(3, "tanh")
        self.dense.build(shape)

    def call(self, x):
        return ops.matmul(self.dense(x), ops.transpose(self.dense.kernel))


@register
class TiedHead(keras.Layer):
    def __init__(self, embedding, **kwargs):
        super().__init__(**kwargs)
        self.embedding, self.supports_masking = embedding, True

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.embedding.embeddings))

    def get_config(self):
        embedding = keras.saving.serialize_keras_object(self.embedding)
        return {**super().get_config(), "embedding": embedding}

    @classmethod
    def from_config(cls, config):
        embedding = keras.saving.deserialize_keras_object(config["embedding"])
        return cls(**{**config, "embedding": embedding})


@register
class Pools(Own):
    """The first step of what a `TakesMask` gives, with no time axis and no mask."""

    def call(self, x, mask=None):
        return WITH_MASK[self.kind](x, floats(mask, x), self.w)[:, 0]

    def compute_mask(self, x, mask=None):
        return None

    def compute_output_shape(self, shape):
        return shape[0], shape[2]


@register
class Residual(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = keras.layers.MultiHeadAttention(2, 2)
        self.norm = keras.layers.LayerNormalization()

    def build(self, shape):
        self.attention.build(shape, shape)
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x + self.attention(x, x))
