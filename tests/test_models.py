"""Every layer and cell in whole models: training, saving, cloning and export."""

import keras
import numpy as np
import pytest
from helpers import assert_close, register, sequences
from keras.layers import Dense, GRUCell, LSTMCell

import keras_varlen as kv
from keras_varlen import cells, layers

ROWS = sequences([5, 1, 3, 2, 4, 1])
LABELS = np.array([0, 1, 0, 1, 1, 0], "float32")[:, None]


def stacked():
    inner = cells.ZoneoutCell(cells.ResidualCell(LSTMCell(3)), 0.1, 0.1, seed=1)
    both = cells.BidirectionalCell(cells.VariationalDropoutCell(GRUCell(3), 0.1), inner)
    stack = cells.StackedCell([both, cells.DropoutCell(0.1)])
    return [
        layers.SequenceReverse(),
        layers.RNN(stack, return_sequences=True),
        layers.SequenceLast(),
        Dense(1),
    ]


def sequential():
    model = keras.Sequential()
    for layer in [layers.SequenceMask(), *stacked()]:
        model.add(layer)
    return model


def functional():
    x, lengths = keras.Input((None, 3), name="x"), keras.Input((1,), dtype="int32", name="n")
    y = layers.Pad(max_length=12)(layers.SequenceMask()(x, lengths))
    y = layers.Bidirectional(layers.LSTM(3, return_sequences=True), "ave")(y)
    return keras.Model((x, lengths), Dense(1)(layers.LSTM(3)(y)))


@register
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first = layers.SimpleRNN(3, return_sequences=True, go_backwards=True)
        self.second, self.head = layers.GRU(3), Dense(1)

    def call(self, inputs):
        x, lengths = inputs
        return self.head(self.second(self.first(x, valid_length=lengths)))


def rows_alone(model, rows):
    return np.concatenate([model((row[None], np.array([len(row)]))) for row in rows])


MODELS = pytest.mark.parametrize("make", [sequential, functional, Subclassed])


@MODELS
@pytest.mark.parametrize("jit", [False, True])
def test_padding_does_not_change_training(make, jit):
    model, data = make(), kv.pad(ROWS, np.nan, max_length=9)
    model.compile(keras.optimizers.Adam(0.03), "mse", jit_compile=jit)
    before = model.evaluate(data, LABELS, verbose=0)
    model.fit(data, LABELS, epochs=15, verbose=0)
    assert model.jit_compile == jit
    expected = rows_alone(model, ROWS)
    assert_close(model.predict(data, verbose=0), expected)
    after = model.evaluate(data, LABELS, verbose=0)
    assert after == pytest.approx(np.mean((expected - LABELS) ** 2), abs=1e-5)
    assert after < before / 2


@pytest.mark.portable
@pytest.mark.oldest
@MODELS
def test_saving_and_cloning(make, tmp_path):
    model, data = make(), kv.pad(ROWS, np.nan)
    expected = model(data)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(data), expected, 0)

    model.save_weights(tmp_path / "model.weights.h5")
    clone = keras.models.clone_model(model)
    assert not np.allclose(
        keras.ops.convert_to_numpy(clone(data)), keras.ops.convert_to_numpy(expected)
    )
    clone.load_weights(tmp_path / "model.weights.h5")
    assert_close(clone(data), expected, 0)


@pytest.mark.tensorflow
def test_fit_on_a_dataset_of_unknown_sizes():
    import tensorflow as tf

    examples = [((row, len(row)), label) for row, label in zip(ROWS, LABELS, strict=True)]
    signature = (tf.TensorSpec([None, 3]), tf.TensorSpec([], "int32")), tf.TensorSpec([1])
    dataset = tf.data.Dataset.from_generator(lambda: examples, output_signature=signature)
    model = sequential()
    model.compile("sgd", "mse")
    model.fit(dataset.padded_batch(4), verbose=0)
    assert_close(model.predict(dataset.padded_batch(4), verbose=0), rows_alone(model, ROWS))


def convolutional():
    """Holds every layer that is not recurrent."""
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(5, 4, padding_id=0)(ids)
    for layer in (
        layers.Normalization(mean=0, variance=0.01),
        layers.Conv1D(4, 3, 2, "same"),
        layers.BatchNormalization(),
        layers.Conv1DTranspose(4, 3, 2),
        layers.SeparableConv1D(4, 2, padding="same"),
        layers.DepthwiseConv1D(2),
        layers.GroupNormalization(1),
        layers.UpSampling1D(),
        layers.MaxPooling1D(3, 2, "same"),
        layers.AveragePooling1D(2),
        layers.TimeDistributed(Dense(4)),
        layers.KeepMask(keras.layers.Rescaling(2)),
    ):
        x = layer(x)
    x = layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    pools = layers.GlobalMaxPooling1D(), layers.GlobalAveragePooling1D(), layers.AttentionPooling()
    return keras.Model(ids, Dense(1)(keras.layers.Concatenate()([pool(x) for pool in pools])))
