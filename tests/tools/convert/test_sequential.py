"""The copy of a `Sequential` that takes lengths is a whole Keras model."""

import keras
import numpy as np
import pytest
from helpers import alone, assert_close, randomize, sequences
from keras import layers as stock

import keras_varlen as kv
from keras_varlen._tools.convert.containers import SequentialCopy

ROWS = sequences([4, 2, 3], 2)
X, LENGTHS = kv.pad(ROWS, 9.0)
Y = np.zeros((3, 3))


@pytest.fixture
def model():
    model = keras.Sequential([keras.Input((None, 2)), stock.Dense(3), stock.GlobalMaxPooling1D()])
    randomize(model)
    return model


def reloaded(model, path):
    model.save(path)
    return keras.saving.load_model(path)


def assert_needs_lengths(copy):
    copy.compile("sgd", "mse")
    for call in copy, copy.predict, lambda x: copy.fit(x, Y):
        with pytest.raises((ValueError, RuntimeError), match="received `x` alone"):
            call(X)


@pytest.mark.portable
@pytest.mark.oldest
@pytest.mark.parametrize("side", ["right", "left"])
def test_x_alone_is_refused_and_the_advice_works(model, side, tmp_path):
    copy, expected = kv.convert(model, side=side), np.stack(alone(model, ROWS))
    for each in reloaded(copy, tmp_path / "copy.keras"), copy:
        assert_needs_lengths(each)
        assert_close(each(kv.pad(ROWS, 9.0, side=side)), expected)
    assert_close(kv.predict(copy, ROWS, verbose=0), expected)
    loss = copy.evaluate(kv.data.Batches(ROWS, Y, model=copy), verbose=0)
    assert_close(np.array(loss), np.mean(expected**2))


@pytest.mark.oldest
def test_it_has_inputs_and_can_be_cloned_and_stacked(model):
    copy, expected = kv.convert(model), np.stack(alone(model, ROWS))
    assert (copy.input_shape, copy.output_shape) == ([(None, None, 2), (None,)], (None, 3))
    clone = keras.models.clone_model(copy)
    clone.set_weights(model.get_weights())
    for each in clone, keras.Model(copy.inputs, copy.outputs[0]), keras.Sequential([copy]):
        assert_close(each((X, LENGTHS)), expected)


@pytest.mark.oldest
def test_an_earlier_copy_that_was_a_sequential(model, tmp_path):
    old = SequentialCopy([kv.layers.SequenceMask(), stock.Dense(3), kv.layers.GlobalMaxPooling1D()])
    old.build_from_config({"pair": '[[[null, null, 2], "float32"], [[null], "int32"]]'})
    copy = kv.convert(model)
    old.set_weights(weights := [2 * weight for weight in model.get_weights()])
    model.set_weights(weights)
    loaded = reloaded(old, tmp_path / "old.keras")
    copy.load_weights(tmp_path / "old.keras")
    for each in loaded, copy:
        assert_close(each((X, LENGTHS)), np.stack(alone(model, ROWS)))
    assert_needs_lengths(loaded)


@pytest.mark.oldest
def test_h5_is_refused_only_if_it_would_not_load(model, tmp_path):
    path = tmp_path / "model.h5"
    inputs = keras.Input((None, 2)), keras.Input((), dtype="int32")
    graph = keras.Model(inputs, kv.layers.SequenceMask()(inputs))
    assert_close(reloaded(graph, path)((X, LENGTHS)), kv.pad(ROWS)[0])

    stack = keras.Sequential([kv.layers.SequenceMask(), stock.Dense(2)])
    stack((X, LENGTHS))
    kv.predict(stack, ROWS, verbose=0)  # Reading a model leaves it out of any graph.
    copies = kv.convert(stack), kv.convert(model)
    for each in stack, reloaded(stack, tmp_path / "stack.keras"), *copies:
        with pytest.raises(ValueError, match=r"Save it as `\.keras`"):
            each.save(path)


@pytest.mark.oldest
@pytest.mark.parametrize("skip_padding", [False, True])
def test_the_input_keeps_its_name(skip_padding):
    layers = [keras.layers.Embedding(3, 2, mask_zero=True), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None,), dtype="int32", name="ids"), *layers])
    found = kv.convert(model, skip_padding=skip_padding)({"ids": np.array([[1, 2, 0]])})
    assert_close(found, model(np.array([[1, 2]])))
