"""What stock Keras gets wrong on padded batches, each with its right value."""

import keras
import numpy as np
import pytest
from helpers import ENGINES, SumCell, alone, assert_close, host
from keras import ops

import keras_varlen as kv
from keras_varlen._backend import native
from keras_varlen.layers import RNN, SequenceMask

pytestmark = pytest.mark.portable


def padded(*values, width=4):
    """One masked sequence with one feature."""
    return SequenceMask()(*kv.pad([np.array(values, "float32")[:, None]], max_length=width))


def mean(x):
    return host(keras.layers.GlobalAveragePooling1D()(x)).item()


def test_recurrent_layers_pass_the_mask_on():
    assert_close(RNN(SumCell())(RNN(SumCell(), return_sequences=True)(padded(1, 2))), 4)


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
