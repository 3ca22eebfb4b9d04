"""`Unpadded`, and the other wrappers where they must run a layer in the same way."""

import keras
import numpy as np
import pytest
from functions import MIXING
from helpers import alone, assert_close, host, marked, mask_of, randomize, register, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen.layers import KeepMask, SequenceMask, SkipPadding, Unpadded

ROWS = sequences([5, 2, 5, 3], 4)
SLOW = "ignore:.*exact, but slow"


def valid(y):
    mask = mask_of(y)
    return list(host(y)) if mask is None else [a[m] for a, m in zip(host(y), mask, strict=True)]


@register
class Standardised(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        return self.scale * (x - ops.mean(x, 1, True)) / ops.sqrt(ops.var(x, 1, True) + 1)


@pytest.mark.parametrize("name", marked(MIXING, portable=["rows", "attention"], torch=["tail"]))
def test_any_function_gives_its_rows_alone(name):
    x, lengths = kv.pad(ROWS, np.nan, max_length=7)
    expected = alone(lambda row: MIXING[name](ops.convert_to_tensor(row)), ROWS)
    assert_close(valid(Unpadded(MIXING[name])(x, valid_length=lengths)), expected)


@pytest.mark.slow
@pytest.mark.torch
def test_the_contract():
    kv.testing.assert_contract(Unpadded(Standardised()))


@pytest.mark.torch
def test_holes_empty_rows_and_outputs_of_any_width():
    x = np.array([[9, 1, 9, 2, 3], [9, 9, 9, 9, 9], [4, 9, 9, 9, 9]], "float32")[..., None]
    layer = Unpadded(lambda x: [ops.flip(x, 1), ops.repeat(x, 2, 1)[:, 1:], ops.min(x, 1)])
    flipped, longer, least = layer(x, mask=x[..., 0] != 9)
    assert_close(flipped[..., 0], [[0, 3, 0, 2, 1], [0] * 5, [4, 0, 0, 0, 0]])
    assert_close(longer[..., 0], [[1, 2, 2, 3, 3], [0] * 5, [4, 0, 0, 0, 0]])
    assert mask_of(longer).sum(1).tolist() == [5, 0, 1]
    assert_close(least, [[1], [0], [4]])


def test_several_inputs_have_their_own_lengths():
    def function(inputs):
        a, b, offset = inputs
        return ops.max(ops.einsum("btf,buf->btu", a, b), axis=2) + offset

    others, offsets = sequences([1, 4, 2, 4], 4, 1), np.arange(4, dtype="float32")[:, None]
    a, b = (SequenceMask()(*kv.pad(rows)) for rows in (ROWS, others))
    y = Unpadded(function)([a, b, ops.convert_to_tensor(offsets)])
    expected = [(p @ q.T).max(1) + n for p, q, n in zip(ROWS, others, offsets, strict=True)]
    assert_close(valid(y), expected)


def model_with(wrapper):
    inputs = keras.Input((None, 4)), keras.Input((), dtype="int32")
    x = wrapper(Standardised())(keras.layers.Dense(4)(SequenceMask()(*inputs)))
    model = keras.Model(inputs, kv.layers.GlobalMaxPooling1D()(x))
    randomize(model)
    return model


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.oldest
def test_it_trains_as_on_rows_alone_and_saves(tmp_path):
    model = model_with(Unpadded)
    stock = keras.Sequential(
        [
            keras.Input((None, 4)),
            keras.layers.Dense(4),
            Standardised(),
            keras.layers.GlobalMaxPooling1D(),
        ]
    )
    stock.set_weights(model.get_weights())
    stock.compile(keras.optimizers.SGD(0.1, gradient_accumulation_steps=4), "mse", run_eagerly=True)
    for row in ROWS:
        stock.train_on_batch(row[None], np.ones((1, 4)))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(kv.pad(ROWS, np.nan), np.ones((4, 4)), verbose=0, shuffle=False)
    assert not model.jit_compile
    assert_close(model.get_weights(), stock.get_weights())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(kv.predict(loaded, ROWS, verbose=0), np.stack(alone(stock, ROWS)))


@pytest.mark.slow
def test_it_exports_as_a_saved_model_and_is_refused_elsewhere(tmp_path):
    import tensorflow as tf

    model = model_with(lambda layer: Unpadded(layer, name="whole_rows"))
    kv.export(model, tmp_path / "saved", examples=ROWS)
    x, lengths = kv.pad(ROWS, np.nan, max_length=11)
    loaded = tf.saved_model.load(tmp_path / "saved")
    served = loaded.serve(x, lengths)
    parts = keras.Sequential([model.layers[-3], model.layers[-2].layer])
    assert_close(served, np.stack([y.max(0) for y in alone(parts, ROWS)]))
    for format in ("onnx", "litert"):
        with pytest.raises(ValueError, match="'whole_rows' runs once for each length"):
            kv.export(model, tmp_path / format, examples=ROWS, format=format)
    with pytest.raises(ValueError, match=r"'whole_rows' \(Unpadded\)"):
        kv.stream(model)


def test_a_layer_that_updates_a_variable_is_refused():
    layer = Unpadded(keras.layers.BatchNormalization(name="norm"))
    with pytest.raises(ValueError, match="norm"):
        layer(SequenceMask()(*kv.pad(ROWS)), training=True)


class InTraining(keras.Layer):
    def call(self, x, training=None):
        return x - ops.mean(x, 1, keepdims=True) if training else x


class Noisy(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        return ops.mean(x, 1, True) + keras.random.normal(ops.shape(x), 0, 1e-6, seed=self.seeds)


def imputed(x):
    known = ops.sum(ops.cast(~ops.isnan(x), x.dtype), 1, keepdims=True)
    return ops.where(ops.isnan(x), ops.sum(ops.nan_to_num(x), 1, keepdims=True) / known, x)


TRICKY = {
    "floor": (lambda: keras.layers.Lambda(MIXING["floor"]), [-100, -120], [-100, -120]),
    "imputed": (lambda: keras.layers.Lambda(imputed), [8, np.nan], [8, 8]),
    "in training": (InTraining, [4, 4], [0, 0]),
    "noisy": (Noisy, [4, 4], [4, 4]),
}


@pytest.mark.filterwarnings(SLOW)
@pytest.mark.parametrize("tool", ["convert", "KeepMask", "SkipPadding"])
@pytest.mark.parametrize("name", marked(TRICKY, torch=["floor", "noisy"], jax=["in training"]))
def test_what_fooled_a_trial(name, tool):
    make, row, expected = TRICKY[name]
    x = kv.pad([np.array(row, "float32")[:, None]], max_length=4)
    if tool == "convert":
        y = kv.convert(keras.Sequential([keras.Input((None, 1)), make()]))(x, training=True)
    else:
        wrapper = {"KeepMask": KeepMask, "SkipPadding": SkipPadding}[tool]
        y = wrapper(make())(SequenceMask()(*x), training=True)
    assert_close(y[0, :, 0], [*expected, 0, 0], 1e-4)


@pytest.mark.parametrize("wrapper", [KeepMask, SkipPadding])
def test_a_wrapper_says_why_it_is_slow(wrapper):
    with pytest.warns(UserWarning, match=r"once for each length.*'floor'.*`time_behaviour`"):
        wrapper(keras.layers.Lambda(MIXING["floor"], name="floor"))(SequenceMask()(*kv.pad(ROWS)))


def test_a_merge_keeps_a_step_that_any_input_has():
    a, b = (SequenceMask()(np.ones((1, 3, 1), "float32"), [n]) for n in (3, 1))
    assert_close(KeepMask(keras.layers.Add())([a, b])[0, :, 0], [2, 1, 1])
