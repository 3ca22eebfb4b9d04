"""Small cells, data and references that the tests share."""

import functools
import subprocess
import sys
from typing import NamedTuple

import keras
import numpy as np
import pytest
from keras import ops, tree

from keras_varlen.ops import get_mask

BACKEND = keras.backend.backend()
ENGINES = ["loop"] if BACKEND == "torch" else ["loop", "fused"]
register = keras.saving.register_keras_serializable("tests")


def host(nest):
    def one(x):
        return ops.convert_to_numpy(ops.cast(x, "float32") if "float16" in str(x.dtype) else x)

    return tree.map_structure(one, nest)


def mask_of(x):
    return None if get_mask(x) is None else host(get_mask(x))


def assert_close(actual, expected, tolerance=1e-5):
    if isinstance(expected, list) and not hasattr(tree.flatten(expected or [0])[0], "shape"):
        expected = np.array(expected)
    for a, e in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        a, e = host(a), host(e) if hasattr(e, "dtype") else e
        assert np.ndim(e) == 0 or a.shape == e.shape
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance, equal_nan=False)


def sequences(lengths, features=3, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(n, features)).astype("float32") for n in lengths]


def alone(layer, rows, **kwargs):
    """Each row's result from `layer`, unpadded and in a batch of one."""
    return [tree.map_structure(lambda y: host(y)[0], layer(row[None], **kwargs)) for row in rows]


def randomize(layer, scale=0.5):
    rng = np.random.default_rng(1)
    for weight in layer.trainable_weights:
        weight.assign(rng.normal(size=weight.shape).astype("float32") * scale)


@functools.cache  # The collective operations of two strategies would take each other's keys.
def two_replicas():
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def marked(cases, **chosen):
    """The cases of a test, of which only some have the marker that each keyword names."""
    return [
        pytest.param(case, marks=[getattr(pytest.mark, m) for m in chosen if case in chosen[m]])
        for case in cases
    ]


def run_python(*args, **kwargs):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, **kwargs)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@register
class SumCell(keras.Layer):
    """`h = h + x + offset`, for one feature."""

    state_size = 1

    def __init__(self, offset=0.0, **kwargs):
        super().__init__(**kwargs)
        self.offset = offset

    def call(self, inputs, states):
        h = states[0] + inputs + self.offset
        return h, [h]

    def get_config(self):
        return {**super().get_config(), "offset": self.offset}


@register
class NormalizingCell(keras.Layer):
    """Has no finite result on zeros, and an output wider than its state."""

    state_size = 2

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = keras.layers.Dense(2, use_bias=False)

    def build(self, input_shape):
        self.inner.build(input_shape)

    def call(self, inputs, states):
        z = self.inner(inputs)
        h = ops.tanh(states[0] + z / ops.sqrt(ops.sum(z * z, axis=1, keepdims=True)))
        return ops.concatenate([h, z], axis=1), [h]


class Totals(NamedTuple):
    total: object
    steps: object


@register
class NestedCell(keras.Layer):
    """Takes `{"a": (batch, 2), "b": (batch,)}`. Sums `a * b`, and counts the steps."""

    def get_initial_state(self, batch_size=None):
        return {"totals": Totals(ops.zeros((batch_size, 2)), ops.zeros((batch_size,), "int32"))}

    def call(self, inputs, states):
        total, steps = states["totals"]
        totals = Totals(total + inputs["a"] * inputs["b"][:, None], steps + 1)
        return {"sum": totals.total, "more": (totals.steps, inputs["b"])}, {"totals": totals}
