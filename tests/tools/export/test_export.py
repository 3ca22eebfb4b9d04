"""SavedModels, served by a process that cannot import Keras or this package."""

import os
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from fake_gpu import fake_gpu
from helpers import alone, assert_close, run_python, sequences
from tensorflow.compiler.tf2xla.python import xla

import keras_varlen as kv
from tests.layers.test_models import (
    ROWS,
    Subclassed,
    convolutional,
    functional,
    rows_alone,
    sequential,
)

pytestmark = pytest.mark.tensorflow
OTHER = sequences([2, 11, 0], seed=1)
IDS = [[3, 1, 2], [2], [1, 1, 3, 2, 2]]

SERVER = """
import pickle, sys
sys.modules.update(keras=None, keras_varlen=None)
import tensorflow as tf
while sys.stdin.buffer.peek(1):
    path, calls = pickle.load(sys.stdin.buffer)
    loaded = tf.saved_model.load(path)
    pickle.dump([getattr(loaded, name)(*args).numpy() for name, args in calls], sys.stdout.buffer)
    sys.stdout.flush()
"""


@pytest.fixture(scope="session")
def serve():
    """Calls a SavedModel in one process for all tests, as starting TensorFlow takes seconds."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:

        def call(path, *calls):
            pickle.dump((str(path), calls), server.stdin)
            server.stdin.flush()
            return pickle.load(server.stdout)

        yield call


def assert_serves(serve, model, path, examples, rows, expected, padding=np.nan):
    kv.export(model, path, examples=examples)
    x, lengths = kv.pad(rows, padding)
    values = np.concatenate(rows)
    for y in serve(
        path, ("serve", (x, lengths)), ("serve_ragged", (values, lengths.astype("int64")))
    ):
        assert_close(y, expected)


@pytest.mark.slow
@pytest.mark.parametrize("make", [sequential, functional, Subclassed])
def test_models_that_take_lengths(make, serve, tmp_path):
    model = make()
    assert_serves(serve, model, tmp_path / "model", ROWS, OTHER, rows_alone(model, OTHER))


DEFAULT_SERVER = """
import ctypes, pathlib, pickle, sys
sys.modules.update(keras=None, keras_varlen=None)
import tensorflow as tf
[library] = pathlib.Path(tf.__file__).parent.glob("libtensorflow_cc.*")
ctypes.CDLL(library)._ZN10tensorflow21DisableXlaCompilationEv()
results = {}
for path, key, inputs in pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()):
    with tf.compat.v1.Session(graph=tf.Graph()) as session:  # As the server loads it
        signature = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def[key]
        feed = {signature.inputs[name].name: x for name, x in inputs.items()}
        try:
            results[path, key] = session.run(signature.outputs["output_0"].name, feed)
        except tf.errors.OpError as error:
            results[path, key] = error.message
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(results))
"""


@pytest.mark.slow
@pytest.mark.oldest
def test_a_default_export_from_a_gpu_runs_in_a_server_without_xla_and_on_a_cpu(serve, tmp_path):
    stock = [keras.layers.Conv1D(3, 2, padding="causal", groups=3), keras.layers.LSTM(3)]
    stock = keras.Sequential([keras.Input((None, 3)), *stock])
    rows = [row for row in OTHER if len(row)]
    expected, (x, lengths) = np.stack(alone(stock, rows)), kv.pad(rows, np.nan)
    paths = str(tmp_path / "model"), str(tmp_path / "stream")
    with fake_gpu():
        model = kv.convert(stock)
        kv.export(model, paths[0], examples=ROWS, verify=False)
        kv.export(kv.stream(model), paths[1], examples=ROWS, verify=False)
    assert_close(serve(paths[0], ("serve", (x, lengths)))[0], expected)

    inputs = {"x": x, "valid_length": lengths}
    state = {key: s.numpy() for key, s in kv.stream(model).initial_state(len(x)).items()}
    calls = [(paths[0], key, inputs) for key in ("serving_default", "serve")]
    calls.append((paths[1], "serving_default", inputs | state))
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))
    # The server has no oneDNN, which TensorFlow itself turns on for some CPUs.
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    run_python("-c", DEFAULT_SERVER, tmp_path / "calls", env=environment)
    results = pickle.loads((tmp_path / "calls").read_bytes())
    for path in paths:
        assert_close(results[path, "serving_default"], expected)
    assert "XLA compilation disabled" in results[paths[0], "serve"]


@pytest.mark.slow
def test_serve_holds_the_schedule_for_a_gpu_too_and_has_gradients(tmp_path, monkeypatch):
    model = keras.Sequential([kv.layers.SequenceMask(), kv.layers.GRU(3, go_backwards=True)])
    expected, (x, lengths) = rows_alone(model, OTHER), kv.pad(OTHER, np.nan)
    index, asked = tf.raw_ops.DeviceIndex, []

    def as_if_on_a_gpu(device_names):
        asked.append(device_names)
        return index(device_names=["CPU"])

    monkeypatch.setattr(tf.raw_ops, "DeviceIndex", as_if_on_a_gpu)
    kv.export(model, tmp_path, examples=ROWS, verify=False)
    assert asked[0] == ["GPU"]
    loaded, x = tf.saved_model.load(tmp_path), tf.constant(x)
    gradients = []
    for call in (loaded.serve, lambda *pair: model(pair)):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = call(x, lengths)
        assert_close(y, expected)
        gradients.append(tape.gradient(y, x))
    assert_close(*gradients)


def test_a_model_that_needs_xla_is_still_exported_with_a_warning(tmp_path):
    @tf.function(jit_compile=True)
    def unchanged(x):  # Only XLA has a kernel for this operation.
        return xla.dynamic_update_slice(x, x[:1, :1], [0, 0, 0])

    step = keras.layers.Lambda(lambda x: unchanged(x), output_shape=(None, 3))
    step.time_behaviour = "stepwise"
    with pytest.warns(UserWarning, match="xla_cpu_compilation_enabled"):
        kv.export(keras.Sequential([keras.Input((None, 3)), step]), tmp_path, examples=ROWS)
    loaded, (x, lengths) = tf.saved_model.load(tmp_path), kv.pad(ROWS[:1])
    y = loaded.signatures["serving_default"](x=x, valid_length=lengths)["output_0"]
    assert_close(y, x)


@pytest.mark.slow
def test_stock_export(serve, tmp_path):
    model = functional()
    model.export(tmp_path / "model", verbose=False)
    x, lengths = kv.pad(OTHER, np.nan)
    [y] = serve(tmp_path / "model", ("serve", ((x, lengths[:, None]),)))
    assert_close(y, rows_alone(model, OTHER))


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_model_that_infers_its_mask(side, tmp_path):
    model = keras.Sequential([kv.layers.SequenceMask(infer_from=-9, side=side), kv.layers.GRU(3)])
    expected = np.stack(alone(model, OTHER))
    kv.export(model, tmp_path / "model", examples=ROWS)
    loaded = tf.saved_model.load(tmp_path / "model")
    assert_close(loaded.serve(*kv.pad(OTHER, np.nan)), expected)


def test_a_model_of_fixed_width_takes_any_padding_but_no_longer_row(tmp_path):
    inputs = keras.Input((5, 3)), keras.Input((), dtype="int32")
    kv.export(keras.Model(inputs, kv.layers.SequenceLast()(*inputs)), tmp_path, examples=ROWS)
    loaded = tf.saved_model.load(tmp_path)
    for width in (3, 9):
        last = loaded.serve(*kv.pad(ROWS[1:4], np.nan, max_length=width))
        assert_close(last, np.stack([row[-1] for row in ROWS[1:4]]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"valid_length.*row.*1.*11"):
        loaded.serve(*kv.pad(OTHER))


def test_several_inputs_and_a_lengths_argument(tmp_path):
    class Two(keras.Model):
        def call(self, inputs, valid_length):
            return kv.ops.sequence_last(inputs["a"] * inputs["b"], valid_length)

    model, ones = Two(), np.ones((1, 1), "float32")
    model({"a": ones, "b": ones}, valid_length=np.array([1]))
    kv.export(model, tmp_path / "model", examples={"a": [[1.0]], "b": [[2.0]]})
    signature = tf.saved_model.load(tmp_path / "model").signatures["serve_ragged"]
    outputs = signature(a=[1.0, 2, 3], b=[4.0, 5, 6], row_lengths=tf.constant([2, 1], "int64"))
    assert_close(outputs["output_0"], [10, 18])


@pytest.mark.slow
@pytest.mark.parametrize("with_input", [True, False])
def test_ragged_models(with_input, serve, tmp_path):
    model = keras.Sequential([keras.Input((None,), dtype="int32", ragged=True)] * with_input)
    for layer in (kv.layers.Pad(), keras.layers.Embedding(4, 3, mask_zero=True), kv.layers.GRU(3)):
        model.add(layer)
    ragged = tf.ragged.constant(IDS)
    model.compile("sgd", "mse")
    model.fit(ragged, np.ones((3, 3)), verbose=0)
    expected = np.concatenate([model(tf.ragged.constant([row])) for row in IDS])
    assert_close(model.predict(ragged, verbose=0), expected)

    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert not model.layers[0].supports_jit
    with pytest.raises(TypeError, match=r"kv\.export"):
        model.export(tmp_path / "dense", verbose=False)
    rows = [np.array(row, "int32") for row in IDS]
    assert_serves(serve, model, tmp_path / "model", rows[:1], rows, expected, padding=99)


@pytest.mark.slow
def test_strings_in_and_ragged_rows_out(tmp_path):
    inputs = {name: keras.Input((None,), dtype="string", ragged=True) for name in ("Word", "Tag")}
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])
    model = keras.Model(inputs, {name: lookup(x) for name, x in inputs.items()})
    kv.export(model, tmp_path, examples={"Word": [["a", "b"]], "Tag": [["b", "?"]]})
    loaded = tf.saved_model.load(tmp_path)
    outputs = loaded.serve_ragged(["a", "a", "b"], ["b", "?", "a"], tf.constant([1, 2], "int64"))
    assert outputs["Word"].to_list() == [[2], [0, 1]]


@pytest.mark.slow
def test_all_other_layers_train_under_xla_and_export(serve, tmp_path):
    model, rows = convolutional(), [np.array(row, "int32") for row in (*IDS, [4] * 9)]
    model.compile("sgd", "mse", jit_compile=True)
    signature = tf.TensorSpec([None, None], "int32"), tf.TensorSpec([None, 1])
    batches = tf.data.Dataset.from_generator(
        lambda: [(kv.pad(IDS)[0], np.ones((3, 1)))], output_signature=signature
    )
    assert np.isfinite(model.fit(batches, verbose=0).history["loss"]).all()
    expected = np.stack(alone(model, rows))
    assert_close(model.predict(kv.pad(rows)[0], verbose=0), expected)
    assert_serves(serve, model, tmp_path / "model", rows[:1], rows, expected, padding=99)
