"""Random stock models: after `kv.convert`, each equals its rows alone.

`RANDOM_MODELS=300 pytest -s tests/convert/test_random_models.py` tries more, and counts those that
need `Unpadded`.
"""

import collections
import os
import warnings

import keras
import numpy as np
import pytest
from functions import MIXING, POOL, Applied
from helpers import host, mask_of, randomize, sequences
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st
from keras import layers as stock
from keras import ops

import keras_varlen as kv
from keras_varlen._backend.target import running_on
from keras_varlen.layers._wrapper import unpadded_layers

ROWS, WIDTH = sequences([13, 9, 11], 4), 17
Conv = stock.Conv1D


class Residual(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention, self.norm = stock.MultiHeadAttention(2, 2), stock.LayerNormalization()

    def call(self, x):
        return self.norm(x + self.attention(x, x))


def on_images(layer):
    return lambda x: stock.Reshape((-1, 4))(layer()(stock.Reshape((-1, 2, 2))(x)))


# Each keeps the shape `(batch, time, 4)`.
SAME = {
    "dense": lambda x: stock.Dense(4, "tanh")(x),
    "einsum dense": lambda x: stock.EinsumDense("btf,fg->btg", (None, 4), bias_axes="g")(x),
    "conv": lambda x: Conv(4, 3, padding="same")(x),
    "causal conv": lambda x: Conv(4, 2, padding="causal", dilation_rate=2)(x),
    "separable": lambda x: stock.SeparableConv1D(4, 3, padding="same")(x),
    "depthwise": lambda x: stock.DepthwiseConv1D(2, padding="same")(x),
    "max pool": lambda x: stock.MaxPooling1D(3, 1, "same")(x),
    "average pool": lambda x: stock.AveragePooling1D(2, 1, "same")(x),
    "conv 2d": on_images(lambda: stock.Conv2D(2, 3, padding="same")),
    "pool 2d": on_images(lambda: stock.MaxPooling2D(2, 1, "same")),
    "rnn": lambda x: stock.SimpleRNN(4, return_sequences=True)(x),
    "backwards": lambda x: stock.GRU(4, return_sequences=True, go_backwards=True)(x),
    "both ways": lambda x: stock.Bidirectional(stock.LSTM(2, return_sequences=True))(x),
    "batch norm": lambda x: stock.BatchNormalization()(x),
    "layer norm": lambda x: stock.LayerNormalization()(x),
    "group norm": lambda x: stock.GroupNormalization(2)(x),
    "unit norm": lambda x: stock.UnitNormalization()(x),
    "dropout": lambda x: stock.SpatialDropout1D(0.5)(x),
    "prelu": lambda x: stock.PReLU(shared_axes=[1])(x),
    "distributed": lambda x: stock.TimeDistributed(stock.Dense(4))(x),
    "attention": lambda x: stock.Attention()([x, x]),
    "causal attention": lambda x: stock.MultiHeadAttention(1, 2)(x, x, use_causal_mask=True),
    "subclassed": lambda x: Residual()(x),
    "softmax": lambda x: stock.Softmax()(x),
    "softmax over time": lambda x: ops.softmax(x, axis=1),
    "arithmetic": lambda x: ops.sin(x * 2 - 1) / (1 + ops.square(x)),
    "where": lambda x: ops.where(x > 0, x, 0.1 * x + 1),
    "glu": lambda x: ops.glu(stock.Dense(8)(x)),
    "split": lambda x: ops.concatenate(ops.split(x, 2, -1)[::-1], -1),
    "matmul": lambda x: ops.matmul(x, np.tri(4, dtype="float32")),
    "cumsum": lambda x: ops.cumsum(x, axis=1) / 4,
    "flip": lambda x: ops.flip(x, 1),
    "centred": lambda x: x - ops.mean(x, 1, keepdims=True),
    "gated": lambda x: x * stock.Dense(4, "sigmoid")(stock.GlobalMaxPooling1D(keepdims=True)(x)),
    "lambda": lambda x: stock.Lambda(lambda t: t[..., ::-1] + 1)(x),
    "standardised": lambda x: x / (ops.std(x, 1, keepdims=True) + 1),
}
# `huge` magnifies rounding beyond any tolerance.
SAME |= {f"own {name}": lambda x, n=name: Applied([n])(x) for name in POOL if name != "huge"}
RESIZING = {
    "strided": lambda x: Conv(4, 3, 2, "same")(x),
    "valid": lambda x: Conv(4, 2)(x),
    "pooled": lambda x: stock.AveragePooling1D(2, padding="same")(x),
    "transposed": lambda x: stock.Conv1DTranspose(4, 2, 2)(x),
    "upsampled": lambda x: stock.UpSampling1D()(x),
    "padded": lambda x: stock.ZeroPadding1D((1, 2))(x),
    "cropped": lambda x: stock.Cropping1D((0, 1))(x),
    "differences": lambda x: x[:, 1:] - x[:, :-1],
    "doubled": lambda x: stock.Concatenate(1)([x, x * 2]),
}
MERGES = {
    "add": lambda a, b: stock.Add()([a, b]),
    "maximum": lambda a, b: stock.Maximum()([a, b]),
    "concatenate": lambda a, b: stock.Dense(4)(stock.Concatenate()([a, b])),
    "operators": lambda a, b: a * b + a,
}
HEADS = {
    "steps": lambda x: stock.Dense(2)(x),
    "log softmax": lambda x: ops.log_softmax(x),
    "mean": lambda x: stock.GlobalAveragePooling1D()(x),
    "max": lambda x: ops.max(x, axis=1),
    "sum": lambda x: ops.sum(x, axis=1),
    "last": lambda x: x[:, -1],
    "first": lambda x: x[:, 0],
    "lstm": lambda x: stock.LSTM(2)(x),
}


def names(table):
    return st.sampled_from(sorted(table))


chains = st.lists(names(SAME), min_size=1, max_size=2)
blocks = st.one_of(
    st.tuples(st.just("chain"), chains),
    st.tuples(st.sampled_from(["nested", "branch"]), chains, names(MERGES)),
    st.tuples(st.just("resize"), names(RESIZING)),
)


def build(source, plan, head):
    def chain(x, steps):
        for name in steps:
            x = SAME[name](x)
        return x

    inputs = keras.Input((None, 4))
    x = stock.Masking(-9.0)(inputs) if source == "masking" else inputs
    for kind, steps, *merge in plan:
        if kind == "nested":
            inner = keras.Input((None, 4))
            x = keras.Model(inner, MERGES[merge[0]](inner, chain(inner, steps)))(x)
        elif kind == "branch":
            x = MERGES[merge[0]](x, chain(x, steps))
        else:
            x = RESIZING[steps](x) if kind == "resize" else chain(x, steps)
    model = keras.Model(inputs, HEADS[head](x))
    randomize(model)
    return model


def equals_rows_alone(copy, source, expected):
    x, lengths = kv.pad(ROWS, -9.0, max_length=WIDTH)
    y = copy(x if source == "masking" else (x, lengths))
    if (mask := mask_of(y)) is None and expected[0].ndim > 1:
        return False
    found = host(y) if mask is None else [a[m] for a, m in zip(host(y), mask, strict=True)]
    scale = max(np.abs(own).max() for own in expected)
    pairs = zip(found, expected, strict=True)
    return all(a.shape == b.shape and np.abs(a - b).max() < 2e-4 * max(scale, 1) for a, b in pairs)


def passes_check(model):
    try:
        kv.testing.assert_padding_invariant(model, ROWS, tolerance=2e-4)
    except AssertionError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_random_models():
    outcomes = collections.Counter()

    @seed(0)
    @settings(
        max_examples=int(os.environ.get("RANDOM_MODELS", 8)),
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.sampled_from(["lengths", "masking"]),
        st.lists(blocks, min_size=1, max_size=3),
        names(HEADS),
    )
    def one(source, plan, head):
        model = build(source, plan, head)
        try:
            expected = [host(model(row[None]))[0] for row in ROWS]
        except ValueError as error:  # Keras' own `Softmax` refuses a `(batch, time)` mask.
            assume("must be broadcastable" not in str(error))
            raise
        with warnings.catch_warnings(record=True) as caught, running_on("loop"):
            warnings.simplefilter("always")
            copy = kv.convert(model)
            right = equals_rows_alone(copy, source, expected)
        assert right
        assert passes_check(copy)
        assert not [w.message for w in caught if "support masking" in str(w.message)]
        # Of the pool, only a function that mixes steps may need it.
        mixes = any(f"'own {name}'" in str(plan) for name in MIXING)
        assert mixes or not unpadded_layers(copy)
        outcomes[mixes, bool(unpadded_layers(copy))] += 1

    one()
    print("(mixes by hand, needs Unpadded):", dict(outcomes))
    assert outcomes[False, False]
