"""What stock Keras gets wrong on padded batches, each with its right value."""

import keras
import numpy as np
import pytest
from helpers import ENGINES, SumCell, alone, assert_close, host
from keras import ops

import keras_varlen as kv
from keras_varlen._backend import native
from keras_varlen.layers import RNN, SequenceMask


def padded(*values, width=4):
    """One masked sequence with one feature."""
    return SequenceMask()(*kv.pad([np.array(values, "float32")[:, None]], max_length=width))


def mean(x):
    return host(keras.layers.GlobalAveragePooling1D()(x)).item()


@pytest.mark.oldest
def test_recurrent_layers_pass_the_mask_on():
    assert_close(RNN(SumCell())(RNN(SumCell(), return_sequences=True)(padded(1, 2))), 4)


@pytest.mark.oldest
def test_initial_state_keeps_masking_on():
    assert_close(RNN(SumCell(1))(padded(1, 2), initial_state=ops.zeros((1, 1))), 5)


def test_padded_outputs_are_zero():
    assert_close(RNN(SumCell(), return_sequences=True)(padded(1, 2))[0, :, 0], [1, 3, 0, 0])


def test_the_last_output_is_kept():
    assert_close(RNN(SumCell(), zero_output_for_mask=True)(padded(1, 2)), 3)


def test_backwards_outputs_agree_with_their_mask():
    assert mean(RNN(SumCell(), return_sequences=True, go_backwards=True)(padded(1, 2))) == 2.5


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["LSTM", "GRU", "SimpleRNN"])
@pytest.mark.torch
def test_nan_padding_leaves_gradients_finite(name, engine):
    x, mask = np.array([[[1], [2], [np.nan]]], "float32"), np.array([[True, True, False]])
    ours, stock = getattr(kv.layers, name)(2, engine=engine), getattr(keras.layers, name)(2)
    for layer in (ours, stock):
        layer.build(x.shape)
    stock.set_weights(ours.get_weights())

    def gradients(layer, x, **kwargs):
        return native.differentiate(lambda _: (ops.sum(layer(x, **kwargs)), ()), (), layer.weights)[
            2
        ]

    assert_close(gradients(ours, x, mask=mask), gradients(stock, x[:, :2]))


def test_real_zeros_are_not_masked():
    assert mean(SequenceMask(infer_from=0)(np.array([[[3], [0], [3]]], "float32"))) == 2


@pytest.mark.portable
def test_a_sentinel_survives_mixed_precision(policy):
    policy("mixed_bfloat16")
    model = keras.Sequential(
        [keras.Input((None, 1), dtype="float32"), SequenceMask(infer_from=-999)]
    )
    assert mean(model(np.array([[[1], [2], [-999], [-999]]], "float32"))) == 1.5


def test_floats_are_not_truncated():
    assert kv.pad([[0.5, 1.7], [0.9]])[0].tolist() == [[0.5, 1.7], [0.9, 0]]


@pytest.mark.tensorflow
def test_ragged_input_runs():
    import tensorflow as tf

    embed, ours, stock = keras.layers.Embedding(4, 3), kv.layers.LSTM(3), keras.layers.LSTM(3)
    y = ours(embed(tf.ragged.constant([[1, 2], [3]])))
    stock.build((None, None, 3))
    stock.set_weights(ours.get_weights())
    assert_close(y, np.stack(alone(stock, [embed(np.array(r)) for r in ([1, 2], [3])])))


def test_an_empty_row_pools_to_zero():
    empty = SequenceMask()(np.ones((1, 4, 1), "float32"), [0])
    assert_close(kv.layers.SequenceLast()(empty), 0)
    assert_close(kv.layers.GlobalAveragePooling1D()(empty), 0)


def test_convolution():
    assert (
        mean(kv.layers.Conv1D(1, 3, padding="same", kernel_initializer="ones")(padded(1, 2))) == 3
    )


def test_max_pooling():
    assert_close(kv.layers.GlobalMaxPooling1D()(padded(-3, -1)), -1)


def test_average_pooling():
    assert_close(kv.layers.AveragePooling1D(2, padding="same")(padded(2, 4, 6))[0, :, 0], [3, 6])


def test_group_normalization():
    y = kv.layers.GroupNormalization(1, epsilon=1e-9)(padded(1, 3))
    assert_close(y[0, :, 0], [-1, 1, 0, 0])


def test_adapt():
    layer = kv.layers.Normalization()
    layer.adapt(padded(1, 3))
    assert_close(layer.mean, 2)


@pytest.mark.parametrize(
    ("function", "culprit", "expected"),
    [
        (lambda x, raw: x * 1.0, "Multiply", 1.5),
        (lambda x, raw: keras.layers.Lambda(lambda x: x * 1.0)(x), "Lambda", 1.5),
        (lambda x, raw: keras.layers.Add()([x, raw]), "Add", 3),
    ],
)
@pytest.mark.torch
@pytest.mark.oldest
def test_operators_and_merges_are_named_and_cured(function, culprit, expected):
    def model(between):
        raw, lengths = keras.Input((None, 1)), keras.Input((), dtype="int32")
        y = keras.layers.GlobalAveragePooling1D()(between(SequenceMask()(raw, lengths), raw))
        return keras.Model((raw, lengths), y)

    rows = [[[1.0], [2.0]]]
    with pytest.raises(AssertionError, match=rf"lost at .*\({culprit}\).*KeepMask"):
        kv.testing.assert_padding_invariant(model(function), rows)
    cured = model(lambda *pair: kv.layers.KeepMask(lambda pair: function(*pair))(list(pair)))
    kv.testing.assert_padding_invariant(cured, rows)
    assert_close(cured(kv.pad(rows, max_length=4)), expected)


@pytest.mark.parametrize("label", [np.nan, 1e20, -1])
def test_padded_labels(label):
    labels = np.array([[0, 1, label, label]], "float32")
    assert_close(kv.losses.Masked("mse")(labels[..., None], padded(1, 2)), 1)
    probabilities = SequenceMask()(np.full((1, 4, 2), 0.5, "float32"), [2])
    loss = kv.losses.Masked("sparse_categorical_crossentropy")
    assert_close(loss(labels, probabilities), np.log(2))


@pytest.mark.portable
@pytest.mark.oldest
def test_metrics_ignore_padding():
    y_pred = SequenceMask(0.9)(np.full((1, 4, 1), 0.9, "float32"), [2])
    assert_close(kv.metrics.Masked("Precision")(np.array([[1, 1, 0, 0]]), y_pred), 1)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.portable
@pytest.mark.oldest
def test_the_loss_as_a_metric_does_not_depend_on_batching(batch_size):
    model = keras.Sequential([SequenceMask()])
    model.compile(loss=kv.losses.Masked("mse"), metrics=[kv.metrics.Masked("mse")])
    data = kv.pad([[[2.0]], [[0.0]] * 4])
    logs = model.evaluate(data, np.zeros((2, 4, 1)), batch_size, verbose=0, return_dict=True)
    assert logs["mse"] == pytest.approx(0.8)
