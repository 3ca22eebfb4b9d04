"""Softmax, repetition, positions and convolutional LSTMs, against stock Keras or arithmetic."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, alone, assert_close, host, mask_of, randomize, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen import layers
from tests.layers.test_normalization_attention import ROWS, masked


def model_of(function, shape=(4,)):
    inputs = keras.Input((None, *shape)), keras.Input((), dtype="int32")
    return keras.Model(inputs, function(layers.SequenceMask()(*inputs)))


@pytest.mark.parametrize(
    ("axis", "behaviour"), [(1, "global"), (-2, "global"), ((1, 2), "global"), (-1, "stepwise")]
)
@pytest.mark.oldest
def test_softmax(axis, behaviour):
    # All axes have one size, so that a mask on the wrong ones would fit.
    rows = [row - 3e9 * (axis == 1) for row in sequences([3, 2, 2])]
    layer = layers.Softmax(axis)
    y = model_of(layer, (3,))(kv.pad(rows, np.nan))
    assert_close(y, kv.pad(alone(keras.layers.Softmax(axis), rows))[0])
    assert mask_of(y).sum(1).tolist() == [3, 2, 2]
    assert layer.time_behaviour == behaviour


@pytest.mark.oldest
def test_softmax_takes_an_attention_mask_as_keras_does():
    x = np.stack(sequences([3] * 3))
    causal = np.tril(np.ones((3, 3), bool))
    for given in (causal, np.stack([causal] * 3), causal[None].astype("float32")):
        assert_close(layers.Softmax()(x, mask=given), keras.layers.Softmax()(x, mask=given))
    for axis in (1, 2):
        y = layers.Softmax(axis)(layers.SequenceMask()(x, [2] * 3), mask=causal)
        assert_close(y[:, :2], keras.layers.Softmax(axis)(x[:, :2], mask=causal[:2]))
        assert_close(y[:, 2], 0)


def test_a_saturated_softmax_keeps_its_loss():
    y = layers.Softmax()(layers.SequenceMask()(np.array([[[0, 50], [9, 9]]], "float32"), [1]))
    loss = kv.losses.Masked("sparse_categorical_crossentropy")
    stock = keras.layers.Softmax()(np.array([[[0, 50]]], "float32"))
    expected = keras.losses.SparseCategoricalCrossentropy()(np.zeros((1, 1)), stock)
    assert_close(loss(np.zeros((1, 2)), y), expected)


@pytest.mark.portable
@pytest.mark.oldest
def test_an_autoencoder_scores_its_valid_steps():
    model = model_of(lambda x: layers.RepeatVector()(layers.GlobalAveragePooling1D()(x), x), (1,))
    assert kv.ops.get_mask(model.outputs[0]) is not None
    model.compile(loss=kv.losses.Masked("mse"))
    x, lengths = kv.pad([[[1.0], [3.0]]], max_length=4)
    assert model.test_on_batch((x, lengths), x) == pytest.approx(1)


def test_repeat_vector_takes_a_count_or_any_sequence():
    vectors = np.array([[7.0], [8.0]], "float32")
    assert_close(layers.RepeatVector(3)(vectors), keras.layers.RepeatVector(3)(vectors))
    assert_close(layers.RepeatVector()(vectors, like=np.ones((2, 2)))[..., 0], [[7, 7], [8, 8]])
    words = layers.SequenceMask()(*kv.pad([[[1, 2], [3]], [[4]]], depth=2))
    assert_close(layers.RepeatVector()(vectors, like=words)[..., 0], [[7, 7], [8, 0]])
    for n, like, message in [(None, None, "neither"), (2, words, "both"), (None, masked(), "rows")]:
        with pytest.raises(ValueError, match=message):
            layers.RepeatVector(n)(vectors, like=like)


@pytest.mark.portable
def test_positions_count_valid_steps():
    layer = layers.PositionEmbedding(2)
    layer.build((None, None, 1))
    layer.set_weights([np.array([[10.0], [20.0]])])
    mask = np.array([[0, 1, 0, 1], [0, 0, 0, 1]], bool)
    assert_close(layer(np.ones((2, 4, 1)), mask=mask)[..., 0], [[0, 11, 0, 21], [0, 0, 0, 11]])
    assert_close(layer(np.ones((1, 2, 3, 1)))[0, ..., 0], [[11] * 3, [21] * 3])
    with pytest.raises(ValueError, match="Row 1 has 3 valid steps, more than max_length=2"):
        layer(np.ones((2, 4, 1)), mask=~mask)
    if BACKEND != "torch":
        model = model_of(layer, (1,))
        model.compile(jit_compile=True)
        y = model.predict_on_batch((np.ones((2, 3, 1)), np.array([3, 1])))
        np.testing.assert_array_equal(y[..., 0], [[11, 21, np.nan], [11, 0, 0]])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda m: m.ConvLSTM1D(2, 2, strides=2, return_state=True), (4, 1)),
        (lambda m: m.Bidirectional(m.ConvLSTM2D(1, 2, return_sequences=True)), (2, 2, 1)),
        (lambda m: m.Bidirectional(keras.layers.ConvLSTM1D(1, 2), "sum"), (2, 2)),
    ],
)
def test_convolutional_lstms(make, shape):
    rows = [row.reshape(-1, *shape) for row in ROWS[1:]]
    stock, ours = make(keras.layers), make(layers)
    model = model_of(ours, shape)
    stock.build((None, None, *shape))
    randomize(stock)
    ours.set_weights(stock.get_weights())
    expected = keras.tree.map_structure(lambda *ys: kv.pad(ys)[0], *alone(stock, rows))
    assert_close(model(kv.pad(rows, np.nan)), expected)
    assert [y.shape[-2:] for y in model.outputs] == [
        y.shape[-2:] for y in keras.tree.flatten(expected)
    ]


def test_a_stateful_convolutional_lstm_with_dropout():
    x = np.stack(sequences([2, 2], 4)).reshape(2, 2, 2, 2)
    layer = layers.ConvLSTM1D(1, 2, stateful=True, dropout=0.5, recurrent_dropout=0.5)
    whole = layer(x)
    layer.reset_state()
    layer(x[:, :1])
    assert_close(layer(x[:, 1:]), whole)
    layer.reset_state()
    assert not np.allclose(host(layer(x, training=True)), host(whole))


@pytest.mark.slow
@pytest.mark.tensorflow
def test_export_to_the_runtime_with_the_fewest_operations(tmp_path):
    from tests.tools.export.test_formats import served

    def network(x):
        x = layers.Softmax()(layers.Softmax(axis=1)(layers.PositionEmbedding(30)(x)))
        y = layers.ConvLSTM1D(2, 2)(layers.KeepMask(lambda t: ops.expand_dims(t, -1))(x))
        return layers.RepeatVector()(keras.layers.Flatten()(y), like=x)

    model, rows = model_of(network, (3,)), sequences([2, 9, 0])
    y = served(model, tmp_path, "litert", rows)["output_0"]
    assert_close(y, model(kv.pad(rows)))
