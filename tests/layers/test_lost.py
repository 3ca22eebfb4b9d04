"""A mask that an operation drops is an error where a layer needs it."""

import keras
import pytest
from helpers import assert_close
from keras import ops

import keras_varlen as kv
from keras_varlen._keras import hooks

pytestmark = [pytest.mark.oldest, pytest.mark.filterwarnings("ignore:.*does not support masking")]


def model_with(function, width=None):
    inputs = keras.Input((width, 1)), keras.Input((), dtype="int32")
    x = function(kv.layers.SequenceMask()(*inputs))
    return keras.Model(inputs, kv.layers.GlobalAveragePooling1D(name="mean")(x))


@pytest.mark.parametrize("width", [None, 4])
def test_the_error_names_the_operation_and_the_cure(width):
    with pytest.raises(ValueError, match=r"'mean'.*lost at operation 'tanh.*KeepMask"):
        model_with(lambda x: ops.tanh(x) * 2, width)
    with pytest.raises(ValueError, match=r"lost at layer 'stock' \(Conv1D\).*namesake"):
        model_with(keras.layers.Conv1D(1, 2, name="stock"), width)
    model = model_with(kv.layers.KeepMask(lambda x: ops.tanh(x) * 2), width)
    assert_close(model(kv.pad([[[1.0]]], max_length=4)), [[1.5231883]])


def test_a_mask_that_is_handed_on_or_used_up_is_not_lost():
    def repeated(x):
        return keras.layers.RepeatVector(4)(kv.layers.GlobalMaxPooling1D()(x))

    for function in (keras.Sequential([keras.layers.ReLU()]), repeated):
        assert_close(model_with(function, 4)(kv.pad([[[3.0]]], max_length=4)), [[3]])


def test_a_saved_model_still_loads_and_converts(tmp_path):
    with hooks.quiet_about_masks():  # As a release without the check built it
        model_with(ops.tanh).save(tmp_path / "model.keras")
    with pytest.warns(kv.PaddingWarning, match="lost at operation 'tanh.*convert"):
        model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(kv.convert(model)(kv.pad([[[1.0]]], max_length=4)), [[0.7615942]])


@pytest.mark.jax
def test_a_model_that_was_made_under_remat_is_refused():
    x = kv.pad([[[1.0]]], max_length=4)
    with keras.RematScope("full"):
        inside = keras.Sequential([kv.layers.SequenceMask()], name="inside")
        layers = [kv.layers.SequenceMask(infer_from=0)]
    with pytest.raises(ValueError, match=r"'inside' was made under `keras\.RematScope`"):
        inside(x)
    outside = keras.Sequential(layers)
    with keras.RematScope("full"):
        assert_close(ops.sum(ops.cast(kv.ops.get_mask(outside(x[0])), "int32")), 1)
