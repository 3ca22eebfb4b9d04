"""What `assert_padding_invariant` must find, and what it must let pass."""

import keras
import numpy as np
import pytest
from helpers import assert_close, sequences
from keras import layers as stock
from keras import ops

import keras_varlen as kv
from keras_varlen import layers
from keras_varlen.testing import assert_padding_invariant

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
ROWS = sequences([5, 2, 3])


def masked(function):
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    return keras.Model(inputs, function(layers.SequenceMask()(*inputs)))


class Adds(keras.Layer):
    def call(self, x):
        return x + 1


class InGraph(keras.Layer):
    def call(self, x):
        import tensorflow as tf

        return tf.function(layers.GlobalAveragePooling1D(), autograph=False)(x)

    def compute_output_shape(self, shape):
        return shape[0], shape[2]


@pytest.mark.portable
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ops.log_softmax, "time axis and no mask.*lost at operation 'log_softmax"),
        (lambda x: Adds(name="adds")(x), "no mask.*lost at layer 'adds'"),
        (
            lambda x: stock.Dense(1, bias_initializer="ones", activity_regularizer="l1", name="d")(
                x
            ),
            "model.losses.*layer 'd'",
        ),
        (lambda x: ops.argmax(ops.mean(x, axis=1), axis=1), "outputs of operation 'mean"),
    ],
)
def test_it_finds(function, message):
    with pytest.raises(AssertionError, match=message):
        assert_padding_invariant(masked(function), ROWS)


@pytest.mark.tensorflow
def test_it_finds_a_mask_that_a_tf_function_drops():
    with pytest.raises(AssertionError, match="layer 'graph'"):
        assert_padding_invariant(masked(InGraph(name="graph")), ROWS)


def test_results_that_are_all_nan_prove_nothing():
    rows = [np.r_[np.full((1, 3), np.nan), row] for row in ROWS]
    with pytest.raises(AssertionError, match="all NaN"):
        assert_padding_invariant(masked(lambda x: ops.mean(x, axis=1)), rows)


@pytest.mark.portable
def test_it_pads_no_wider_than_a_table_of_positions():
    class Positions(keras.Layer):
        def __init__(self):
            super().__init__()
            self.table, self.supports_masking = stock.Embedding(7, 3), True

        def call(self, x):
            return x + self.table(ops.arange(ops.shape(x)[1]))

        def compute_output_shape(self, shape):
            return shape

    assert_padding_invariant(masked(Positions()), ROWS)


@pytest.mark.portable
def test_predict_runs_a_model_that_leaks_without_padding():
    model = masked(lambda x: ops.mean(x, axis=1))
    with pytest.warns(kv.PaddingWarning, match="operation 'mean"):
        found = kv.predict(model, ROWS, max_shapes=1, verbose=0)
    assert_close(found, np.stack([np.mean(row, 0) for row in ROWS]))


def test_a_stateful_model_is_checked_without_its_state():
    def model(stateful):
        return keras.Sequential([keras.Input((None, 3), 2), stock.GRU(2, stateful=stateful)])

    with pytest.raises(ValueError, match=r"is stateful.*`stateful=False`"):
        assert_padding_invariant(model(True), ROWS)
    with pytest.raises(AssertionError, match="Padding changes the outputs of layer 'gru"):
        assert_padding_invariant(model(False), ROWS)
