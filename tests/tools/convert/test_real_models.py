"""Stock models as people write them: `kv.convert` repairs each in silence, and it exports."""

import keras
import numpy as np
import pytest
from helpers import assert_close, host, register, sequences
from keras import layers as stock
from keras import ops

import keras_varlen as kv
from tests.tools.export.test_formats import load

pytestmark = [
    pytest.mark.tensorflow,
    pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning"),
]
IDS = [np.array(row, "int32") for row in ([3, 1, 2, 5, 4, 1], [2, 4], [1, 1, 3])]


@register
class TokensAndPositions(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tokens, self.positions = stock.Embedding(6, 4), stock.Embedding(12, 4)

    def call(self, x):
        return self.tokens(x) + self.positions(ops.arange(0, ops.shape(x)[-1], 1))


@register
class TransformerBlock(keras.Layer):
    def __init__(self, causal=False, **kwargs):
        super().__init__(**kwargs)
        self.causal, self.attention = causal, stock.MultiHeadAttention(2, 2)
        self.inner = keras.Sequential([stock.Dense(8, "relu"), stock.Dense(4)])
        self.norms = [stock.LayerNormalization(), stock.LayerNormalization()]
        self.dropout = stock.Dropout(0.1)

    def call(self, x, training=False):
        allowed = None
        if self.causal:
            step = ops.arange(ops.shape(x)[1])
            allowed = ops.tile((step[:, None] >= step)[None], [ops.shape(x)[0], 1, 1])
        attended = self.attention(x, x, attention_mask=allowed)
        x = self.norms[0](x + self.dropout(attended, training=training))
        return self.norms[1](x + self.inner(x))


@register
class ConformerBlock(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.feed = keras.Sequential(
            [stock.LayerNormalization(), stock.Dense(8, "swish"), stock.Dense(4)]
        )
        self.attention, self.widen = stock.MultiHeadAttention(2, 2), stock.Conv1D(8, 1)
        self.depthwise, self.norm = (
            stock.DepthwiseConv1D(3, padding="same"),
            stock.BatchNormalization(),
        )
        self.narrow = stock.Conv1D(4, 1)

    def call(self, x, training=None):
        x = x + 0.5 * self.feed(x)
        x = x + self.attention(x, x)
        value, gate = ops.split(self.widen(x), 2, axis=-1)
        y = self.norm(self.depthwise(value * ops.sigmoid(gate)), training=training)
        return x + self.narrow(ops.silu(y))


def chain(shape, *layers, dtype="float32"):
    x = y = keras.Input(shape, dtype=dtype)
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y)


def classifier():
    head = stock.GlobalAveragePooling1D(), stock.Dense(2, "softmax")
    return chain((12,), TokensAndPositions(), TransformerBlock(), *head), IDS


def language_model():
    layers = TokensAndPositions(), TransformerBlock(causal=True), stock.Dense(6)
    return chain((12,), *layers, dtype="int32"), IDS


def deep_speech():
    model = chain(
        (None, 1),
        stock.STFTSpectrogram("log", frame_length=16, frame_step=8, fft_length=16),
        stock.Reshape((-1, 9, 1)),
        stock.Conv2D(2, (3, 5), (2, 2), "same", use_bias=False),
        stock.BatchNormalization(),
        stock.ReLU(),
        stock.Reshape((-1, 10)),
        stock.Bidirectional(stock.GRU(2, return_sequences=True)),
        stock.Dense(5, "softmax"),
    )
    return model, sequences([90, 41, 57], 1)


def conformer():
    return chain((None, 4), stock.Conv1D(4, 3, 2, "same"), ConformerBlock()), sequences(
        [9, 4, 6], 4
    )


def hierarchical():
    words = chain((None,), stock.Embedding(6, 3), stock.GRU(2), dtype="int32")
    model = chain(
        (None, None), stock.TimeDistributed(words), stock.GlobalMaxPooling1D(), dtype="int32"
    )
    return model, [np.array(row, "int32") for row in ([[1, 2, 3], [4, 5, 1]], [[2]], [[3, 3]] * 3)]


def conv_lstms():
    layers = [stock.ConvLSTM2D(2, 2, padding="same", return_sequences=s) for s in (True, False)]
    model = chain((None, 3, 3, 1), layers[0], stock.BatchNormalization(), layers[1])
    return model, [row.reshape(-1, 3, 3, 1) for row in sequences([4, 1, 2], 9)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [classifier, language_model, deep_speech, conformer, hierarchical, conv_lstms]
)
def test_it_is_repaired_and_exported(make, tmp_path, recwarn):
    model, rows = make()
    model(np.ones((1, *(size or len(rows[0]) for size in model.input.shape[1:]))))
    for weight in model.trainable_weights:
        weight.assign(weight + np.random.default_rng(0).normal(size=weight.shape) / 4)
    expected = [host(model.call(ops.convert_to_tensor(row[None])))[0] for row in rows]
    recwarn.clear()
    kv.convert(model).save(tmp_path / "model.keras")
    converted = keras.saving.load_model(tmp_path / "model.keras")
    depth = 2 if make is hierarchical else 1
    kv.export(converted, tmp_path / "served", examples=rows, plain_ops=True)
    assert not [
        w.message for w in recwarn if "mask" in str(w.message) or "Padding" in str(w.message)
    ]

    x, lengths = kv.pad(
        rows, 99 if rows[0].dtype == "int32" else np.nan, depth=depth, multiple_of=4
    )
    names = ["valid_length"] if depth == 1 else ["x_length", "x_inner_length"]
    served = load(tmp_path / "served", "saved_model")(
        x=x, **dict(zip(names, keras.tree.flatten(lengths), strict=True))
    )
    found = [y[: len(own)] for y, own in zip(served["output_0"], expected, strict=True)]
    assert_close(found, expected, 1e-4)
