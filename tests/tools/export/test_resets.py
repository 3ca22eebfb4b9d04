"""Artefacts take a model's `resets`, and give what stock Keras gives on each segment alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import alone, assert_close, randomize
from keras import layers as stock

import keras_varlen as kv
from tests.inputs.test_resets import FLAGS, ROWS, STARTS, functional, make, padded
from tests.tools.export.test_formats import load

pytestmark = [pytest.mark.tensorflow, pytest.mark.slow]
FORMATS = pytest.mark.parametrize("format", ["saved_model", "onnx", "litert"])
NO_RESETS = ROWS, [np.zeros_like(row) for row in FLAGS]


@FORMATS
def test_both_directions_stop_at_a_reset(format, tmp_path):
    twin = stock.Bidirectional(stock.LSTM(2, return_sequences=True))
    twin.build((None, None, 3))
    randomize(twin)
    model = functional(kv.layers.Bidirectional(kv.layers.LSTM(2, return_sequences=True)))
    model.set_weights(twin.get_weights())
    segments = (filter(len, np.split(x, own)) for x, own in zip(ROWS, STARTS, strict=True))
    expected = kv.pad([np.concatenate(alone(twin, own)) for own in segments])[0]

    kv.export(model, path := tmp_path / "model", examples=NO_RESETS, format=format)
    x, n, flags = padded()
    for name in ("serve", "serving_default")[: 1 + (format == "saved_model")]:
        assert_close(load(path, format, name)(x0=x, x1=flags, valid_length=n)["output_0"], expected)
    if format == "saved_model":
        flat = {"x0": np.concatenate(ROWS), "x1": np.concatenate(FLAGS)}
        found = load(path, format, "serve_ragged")(**flat, row_lengths=n.astype("int64"))
        assert_close(found["output_0"], expected)


def test_onnx_overwrites_the_padding_of_booleans(tmp_path):
    flags, n = keras.Input((None,), dtype="bool"), keras.Input((), dtype="int32")
    model = keras.Model((flags, n), kv.layers.SequenceMask()(flags, n))
    kv.export(model, path := tmp_path / "model", examples=FLAGS, format="onnx")
    _, n, flags = padded()
    found = load(path, "onnx", "serve")(x=flags, valid_length=n)["output_0"]
    np.testing.assert_array_equal(found, kv.pad(FLAGS, False)[0])


@FORMATS
def test_an_exported_stream_takes_flags_with_each_chunk(format, tmp_path):
    model, _, expected = make("stateful" if format == "onnx" else "subclass")
    stream = kv.stream(model)
    kv.export(stream, path := tmp_path / "model", examples=NO_RESETS, format=format)
    step, found = load(path, format, "step"), []
    state = {name: np.asarray(value) for name, value in stream.initial_state(3).items()}
    state |= {"state_started": np.zeros(3, bool)} if format == "onnx" else {}
    for chunk in ((0, 2), (2, 7)):
        x, n, flags = padded(*chunk)
        results = step(x0=x, x1=flags, valid_length=n, **state)
        state = {name: results["next_" * (format == "onnx") + name] for name in state}
        found.append(results["output_0"])
    assert_close(np.concatenate(found, 1), kv.pad(expected)[0])
    if format != "onnx":  # There `state_started` takes its place.
        rows = tf.constant([0, 1, 1])
        with pytest.raises((TypeError, ValueError), match=r"(?i)bool"):
            load(path, format, "reset")(**state, rows=rows.numpy() if format == "litert" else rows)
