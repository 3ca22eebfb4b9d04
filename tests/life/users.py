"""Layers as users write them, on `(batch, time, 4)`. They know nothing of this package."""

import functions
import keras
import numpy as np
from functions import mean, weight
from helpers import BACKEND
from keras import ops

TABLE = 64
register = keras.saving.register_keras_serializable("life")

# Functions of the steps and their mask
WITH_MASK = {
    **{f"right {name}": function for name, function in functions.RIGHT.items()},
    **{f"wrong {name}": function for name, function in functions.WRONG.items()},
    "zeroing": lambda x, m: (x + 1) * weight(m),
    "counting": lambda x, m: x + ops.sin(ops.cumsum(weight(m), axis=1)),
}
# Functions of the steps and a weight, which have no value or no derivative at zero
SINGULAR = {
    "norm": lambda x, w: w * x / ops.sqrt(ops.sum(x * x, -1, keepdims=True)),
    "log": lambda x, w: w * ops.log(ops.sum(x * x, -1, keepdims=True)) + x,
    "root": lambda x, w: x + ops.sqrt(ops.sum(ops.square(x * w), -1, keepdims=True)),
}


def or_all(mask, x):
    return ops.ones_like(x[..., 0], "bool") if mask is None else mask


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
        y = WITH_MASK[self.kind](x * (1 + self.w), or_all(mask, x))
        return y if len(y.shape) == 3 else x + y[:, None]


@register
class Singular(Own):
    def call(self, x):
        return SINGULAR[self.kind](x, self.w)


@register
class AttendsByHand(Own):
    def call(self, x):
        return functions.CAUSAL_ATTENTION[self.kind](x * (1 + self.w))


@register
class WrongInTraining(Own):
    def call(self, x, mask=None, training=False):
        h, mask = x * self.w, or_all(mask, x)
        return x - (ops.mean(h * weight(mask), 1) if training else mean(h, mask))[:, None]


@register
class AddsLoss(Own):
    def call(self, x, mask=None):
        h, m = ops.square(x * self.w + 1), weight(mask := or_all(mask, x))
        losses = {
            "rows": lambda: ops.mean(mean(h, mask)),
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
            m = weight(or_all(mask if self.kind == "valid" else None, x))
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
    def call(self, x, mask=None):
        return WITH_MASK[self.kind](x * (1 + self.w), or_all(mask, x))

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
