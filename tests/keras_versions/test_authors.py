"""Code counts as Keras', ours or a user's by what it is, and not by where it was defined."""

import functools

import keras
import numpy as np
import pytest
from helpers import alone, assert_close, sequences
from keras import layers, losses, metrics, ops

import keras_varlen as kv
from keras_varlen._keras import author, from_keras

ROWS = sequences([4, 2])


@pytest.mark.portable
@pytest.mark.oldest
def test_keras_wrote_its_classes_methods_functions_and_operations():
    x = keras.Input((None, 2))
    model = keras.Model(x, keras.activations.gelu(abs(-x[:, 1:] / 2 + 1)))
    found = [
        *(model, model.train_step, model.compute_loss, model.from_config, *model.operations),
        *(layers.Conv1D, layers.Conv1D.call, ops.add, losses.get("mse"), losses.Huber().call),
        *(metrics.AUC(), metrics.AUC().update_state, metrics.Accuracy()._fn, losses.Huber().fn),
    ]
    assert [each for each in found if not from_keras(each)] == []
    assert not any(map(from_keras, (None, "mse", object(), np.sum, functools.partial, lambda: 0)))


def test_we_wrote_what_we_register_and_its_bases():
    found = kv.layers.LSTM(1), kv.layers.Conv1D.call, kv.losses.Masked("mse").__call__
    assert set(map(author, found)) == {"keras_varlen"}


def test_a_method_that_a_user_replaces_is_the_users(monkeypatch):
    call = layers.LSTM.call
    monkeypatch.setattr(layers.LSTM, "call", functools.wraps(call)(lambda *a, **k: call(*a, **k)))
    assert author(layers.LSTM.call) == "user"


@pytest.mark.parametrize("module", ["keras.mine", "keras_varlen.mine"])
def test_the_name_of_a_module_earns_no_trust(module):
    class Centred(keras.Layer):
        def call(self, x):
            return x - ops.mean(x, axis=1, keepdims=True)

    class Stepping(keras.Sequential):
        def test_step(self, data):
            return {}

    for each in (Centred, Centred.call, Stepping, Stepping.test_step):
        each.__module__ = module
        assert author(each) == "user"
    model = Stepping([keras.Input((None, 3)), Centred(), layers.GlobalMaxPooling1D()])
    copy = kv.convert(model)
    assert_close(copy(kv.pad(ROWS, 9)), np.stack(alone(model, ROWS)))
    with pytest.raises(ValueError, match="its own `test_step`"):
        copy.test_step(None)


def test_a_subclass_that_adds_nothing_acts_as_its_base():
    class Dropout(layers.Conv1D):
        """Its name is that of another layer."""

    class Doubled(layers.Conv1D):
        def convolution_op(self, inputs, kernel):
            return 2 * super().convolution_op(inputs, kernel)

    assert from_keras(Dropout)
    assert not from_keras(Doubled)
    pool = layers.GlobalMaxPooling1D()
    model = keras.Sequential([keras.Input((None, 3)), Dropout(2, 3, padding="same"), pool])
    copy = kv.convert(model)
    assert type(copy.layers[-2]) is kv.layers.Conv1D
    assert_close(copy(kv.pad(ROWS, 9)), np.stack(alone(model, ROWS)))
