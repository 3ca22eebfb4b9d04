"""`assert_padding_invariant` on what a model learns from, and on the state that it must keep."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, host, marked, sequences
from keras import layers as stock
from keras import ops

from keras_varlen import PaddingWarning, layers
from keras_varlen.testing import assert_padding_invariant

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
ROWS = [row + 3 for row in sequences([5, 2, 3])]


def model_of(*parts):
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    x = layers.SequenceMask()(*inputs)
    for part in parts:
        x = part(x)
    return keras.Model(inputs, x)


class Declared(keras.Layer):
    """Says that it is step-wise, so that only running it can show what `act` does."""

    time_behaviour = "stepwise"

    def __init__(self, act):
        super().__init__(name="own")
        self.act, self.supports_masking = act, True
        self.gain = self.add_weight((3,), "ones", name="gain")
        self.level = self.add_weight((), "zeros", trainable=False, name="level")

    def call(self, x, training=False):
        y = self.act(self, x, training)
        return x * self.gain if y is None else y

    def compute_output_shape(self, shape):
        return shape


def with_foreign_level(act):
    layer = Declared(act)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        layer.foreign = tf.Variable(0.0)
    else:
        layer.register_buffer("foreign", ops.zeros(()))
    return layer


def track_foreign(self, x, training):
    if training and BACKEND == "tensorflow":
        self.foreign.assign_add(ops.mean(x))
    elif training:
        self.foreign += ops.mean(x).detach()


def statistics_over_swapped_axes():
    norm = keras.Sequential([stock.Permute((2, 1)), stock.BatchNormalization(axis=1)])
    norm.build((None, None, 3))
    layer = Declared(lambda self, x, training: ops.swapaxes(self.norm(x, training=training), 1, 2))
    layer.norm = norm
    return layer


def assigning(self, x, training):
    if training:
        self.level.assign(ops.mean(x))


def penalising(self, x, training):
    if training:
        self.add_loss(ops.mean(x * self.gain))


def unit(self, x, training):
    return self.gain * x / ops.sqrt(ops.sum(x * x, -1, keepdims=True))


def straight_through(self, x, training):
    """Its value is right, but its gradient counts the padding."""
    pull = ops.mean(x * self.gain, 1, keepdims=True)
    return x + (pull - ops.stop_gradient(pull)) if training else None


FAULTS = {
    "statistics": (statistics_over_swapped_axes, "new value of .*moving_mean"),
    "variable": (lambda: Declared(assigning), "new value of .*level"),
    "loss": (lambda: Declared(penalising), "`model.losses`"),
    "output": (
        lambda: Declared(lambda _, x, training: x - ops.mean(x) if training else None),
        "output 0",
    ),
    "gradient": (lambda: Declared(straight_through), "gradient of .*gain"),
    "NaN": (
        lambda: Declared(lambda self, x, training: unit(self, x, True) if training else None),
        "gradient of .*gain.* to NaN",
    ),
}


@pytest.mark.parametrize("kind", marked(FAULTS, torch=FAULTS, jax=["statistics", "loss"]))
def test_it_fails_on_what_only_training_shows(kind):
    make, words = FAULTS[kind]
    model = model_of(stock.Dropout(0.3), make())
    before = model.get_weights()
    with pytest.raises(AssertionError, match=f"In training, padding changes .*{words}"):
        assert_padding_invariant(model, ROWS)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.portable
def test_it_fails_on_a_nan_gradient_behind_exact_outputs():
    with pytest.raises(AssertionError, match=r"Padding changes the gradient of .*gain.* to NaN"):
        assert_padding_invariant(model_of(Declared(unit), layers.GlobalMaxPooling1D()), ROWS)


def test_it_fails_on_stock_statistics_between_permutations():
    swap = stock.Permute((2, 1))
    model = model_of(swap, stock.BatchNormalization(axis=1), swap, lambda x: x[:, 0])
    with pytest.raises(AssertionError, match=r"[pP]adding"):
        assert_padding_invariant(model, ROWS)


@pytest.mark.torch
def test_it_compares_and_keeps_state_that_keras_cannot_see():
    layer = with_foreign_level(track_foreign)
    with pytest.raises(AssertionError, match=r"new value of .*foreign"):
        assert_padding_invariant(model_of(layer), ROWS)
    assert host(layer.foreign) == 0


@pytest.mark.portable
def test_a_table_that_regrows_is_no_leak_and_stays_as_it_was():
    def add_positions(self, x, training):
        if isinstance(width := x.shape[1], int) and width > len(self.table):
            self.table = np.sin(np.arange(width, dtype="float32"))[:, None]
        return x + ops.convert_to_tensor(self.table)[: ops.shape(x)[1]]

    layer = Declared(add_positions)
    layer.time_behaviour = "causal"
    layer.table = table = np.zeros((1, 1), "float32")
    assert_padding_invariant(model_of(layer), ROWS)
    assert layer.table is table


@pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning")
@pytest.mark.torch
def test_it_passes_right_statistics_and_noise():
    def noisy(self, x, training):
        return keras.random.dropout(x, 0.5, seed=self.seeds) if training else x

    own = Declared(noisy)
    own.seeds = keras.random.SeedGenerator(0)
    exact = [
        stock.Dense(3),
        layers.LSTM(3, dropout=0.5, return_sequences=True, engine="loop"),
        layers.BatchNormalization(),
        layers.GlobalAveragePooling1D(),
        stock.BatchNormalization(),
    ]
    assert_padding_invariant(model_of(*exact), ROWS)
    with pytest.warns(PaddingWarning, match="in training were checked only for NaN"):
        assert_padding_invariant(model_of(own, layers.BatchNormalization()), ROWS)


@pytest.mark.torch
def test_a_layer_may_keep_the_input_of_a_symbolic_call():
    class Keeps(keras.Layer):
        def call(self, x):
            self.last = x
            return x * 2

    assert_padding_invariant(model_of(Keeps(), lambda x: x[:, 0]), ROWS)
