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


def stacked(rate):
    inner = cells.ZoneoutCell(cells.ResidualCell(LSTMCell(3)), rate, rate, seed=1)
    both = cells.BidirectionalCell(cells.VariationalDropoutCell(GRUCell(3), rate), inner)
    stack = cells.StackedCell([both, cells.DropoutCell(rate)])
    return [
        layers.SequenceReverse(),
        layers.RNN(stack, return_sequences=True),
        layers.SequenceLast(),
        Dense(1),
    ]


def sequential(rate=0.1):
    model = keras.Sequential()
    for layer in [layers.SequenceMask(), *stacked(rate)]:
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


def trained_weights(model, data, width):
    """Takes 15 steps. With a `width` of None, one trace serves every padding."""
    import tensorflow as tf

    signature = (tf.TensorSpec([6, width, 3]), tf.TensorSpec([6], "int32")), tf.TensorSpec([6, 1])
    batches = tf.data.Dataset.from_generator(lambda: [(data, LABELS)], output_signature=signature)
    model.fit(batches.repeat(), steps_per_epoch=15, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("make", "jit", "other_width"),
    [
        pytest.param(lambda: sequential(rate=0), False, 5, id="sequential"),
        # Dropout draws noise for the whole width, so here only the padding's values differ.
        pytest.param(sequential, True, 9, id="dropout"),
        (functional, False, 5),
        (functional, True, 9),  # Its `Pad` sets the width, so another would only cost a compile.
        (Subclassed, False, 5),
        (Subclassed, True, 5),
    ],
)
def test_padding_does_not_change_training(make, jit, other_width):
    model, data = make(), kv.pad(ROWS, np.nan, max_length=9)
    model.compile(keras.optimizers.Adam(0.03), "mse", jit_compile=jit)
    before = model.evaluate(data, LABELS, verbose=0)
    model.optimizer.build(model.trainable_variables)  # Else TensorFlow traces the step twice.
    start = [(v, v.numpy()) for v in (*model.variables, *model.optimizer.variables)]
    width = 9 if other_width == 9 else None
    other_weights = trained_weights(model, kv.pad(ROWS, 7, max_length=other_width), width)
    for variable, value in start:
        variable.assign(value)
    assert_close(trained_weights(model, data, width), other_weights)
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


@pytest.mark.slow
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
