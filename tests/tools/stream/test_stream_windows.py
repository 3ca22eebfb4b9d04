"""Windows in a stream: any split into chunks equals stock Keras on each whole row."""

import keras
import numpy as np
import pytest
from functions import Applied
from helpers import alone, assert_close, host, randomize, sequences
from keras import layers as stock

import keras_varlen as kv
from keras_varlen import layers
from tests.layers.test_window_layers import stock_layer
from tests.tools.stream.test_stream import run_in_chunks

ROWS = sequences([23, 16], features=2)


def chain(*parts, step=(2,)):
    model = keras.Sequential([keras.Input((None, *step)), *parts])
    randomize(model)
    return model


def check(model, reference, rows=ROWS):
    stream = kv.stream(model)
    for seed in range(2):
        actual = run_in_chunks(stream, rows, np.random.default_rng(seed), width=3)
        assert_close(actual, alone(reference, rows), 1e-4)


def causal(make):
    return chain(
        make("DepthwiseConv1D", 3, padding="causal", dilation_rate=2, depth_multiplier=2),
        make("SeparableConv1D", 2, 3, strides=2, padding="causal", activation="tanh"),
    )


@pytest.mark.portable
def test_causal_depthwise_and_separable_convolutions():
    model = causal(lambda name, *args, **kwargs: getattr(layers, name)(*args, **kwargs))
    reference = causal(stock_layer)
    model.set_weights(reference.get_weights())
    check(model, reference)


def late(source):
    return chain(
        source.ZeroPadding1D((2, 0)),
        source.Cropping1D((1, 1)),
        source.STFTSpectrogram("psd", 4, 1, expand_dims=True),
        source.Conv2D(2, (1, 2), padding="same"),
        source.Conv2D(2, (4, 2), (2, 1)),
        source.AveragePooling2D((1, 2), (2, 1), "same"),
        source.MaxPooling2D((2, 1), 1),
    )


@pytest.mark.parametrize("source", [stock, pytest.param(layers, marks=pytest.mark.portable)])
def test_windows_that_wait_for_their_last_step(source):
    check(late(source), late(stock))


def test_holes_are_skipped_and_branches_with_one_delay_meet():
    def model(source):
        ids = keras.Input((None,), dtype="int32")
        x = source.Embedding(5, 2, mask_zero=source is layers)(ids)
        y = stock.Add()([source.Conv1D(2, 3)(x), source.Cropping1D(1)(x)])
        result = keras.Model(ids, source.ZeroPadding1D((1, 0))(y))
        randomize(result)
        return result

    rows = [np.array([1, 0, 0, 2, 3, 0, 4, 2]), np.array([0, 3, 1, 0, 2])]
    actual = run_in_chunks(kv.stream(model(layers)), rows, np.random.default_rng(0), padding=99)
    assert_close(actual, alone(model(stock), [row[row > 0] for row in rows]))


def test_steps_that_come_at_different_times_do_not_meet():
    x, lengths = keras.Input((None, 2)), keras.Input((), dtype="int32")
    halves = [stock.MaxPooling1D(2)(x), stock.Conv1D(2, 1, 2)(x)]
    padded = stock.Conv1D(2, 3)(stock.ZeroPadding1D((2, 0))(x))
    for model in [
        keras.Model(x, stock.Add(name="culprit")(halves)),
        keras.Model(x, stock.Add(name="culprit")([x, padded])),
        keras.Model((x, lengths), layers.SequenceLast(name="culprit")(halves[0], lengths)),
    ]:
        with pytest.raises(ValueError, match=r"'culprit'.*different chunks"):
            kv.stream(model)


@pytest.mark.parametrize(
    ("layer", "step", "problem"),
    [
        (lambda: stock.Conv2D(1, 2, padding="same"), (3, 2), "looks ahead.*'valid'"),
        (lambda: layers.DepthwiseConv1D(2, padding="same"), (2,), "looks ahead.*'causal'"),
        (lambda: layers.ZeroPadding1D(1), (2,), "pads the end"),
        (lambda: layers.Conv1DTranspose(1, 2), (2,), "changes the number of steps"),
        (lambda: layers.MelSpectrogram(power_to_db=False), (), "mirrors"),
        (lambda: stock.MaxPooling1D(1, data_format="channels_first"), (2,), "axis 1"),
    ],
)
def test_other_windows_are_refused(layer, step, problem):
    with pytest.raises(ValueError, match=f"Cannot stream.*{problem}"):
        kv.stream(chain(layer(), step=step))


@pytest.mark.tensorflow
def test_export(tmp_path):
    """The export compares its artefact, run in chunks, with one pass of the model."""
    model = chain(layers.SequenceMask(), layers.ZeroPadding1D((1, 0)), layers.MaxPooling1D(1, 2))
    kv.export(kv.stream(model), tmp_path / "model", examples=ROWS, format="litert")


@pytest.mark.portable
def test_any_call_with_a_fixed_lag_streams():
    model = keras.Sequential([keras.Input((None, 4)), Applied(["long lag"])])
    stream, x = kv.stream(model), np.ones((1, 10, 4), "float32")
    state, found = stream.initial_state(1), []
    for _ in range(3):
        y, state = stream.step(x, state)
        found.append(host(y)[0, :, 0])
    assert_close(np.concatenate(found), np.arange(30) < 24)
