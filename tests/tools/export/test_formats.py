"""Export to each runtime: what is served, what is refused, and what a failure leaves."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import alone, assert_close, randomize, run_python, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen import layers
from tests.layers.test_models import ROWS, convolutional, rows_alone, sequential
from tests.tools.stream.test_stream import strided

pytestmark = pytest.mark.tensorflow
OTHER = sequences([2, 11, 0, 23], seed=1)
CONVERTED = pytest.mark.parametrize("format", ["onnx", "litert"])


def load(path, format, name="serve"):
    """The artefact as a function from named inputs to named outputs."""
    if format == "litert":
        return Interpreter(str(path)).get_signature_runner(name)
    if format == "onnx":
        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))
    loaded = tf.saved_model.load(path)
    return lambda **inputs: {k: y.numpy() for k, y in loaded.signatures[name](**inputs).items()}


def served(model, path, format, rows=OTHER, padding=np.nan, examples=ROWS, **options):
    kv.export(model, path / "model", examples=examples, format=format, **options)
    x, lengths = kv.pad(rows, padding)
    return load(path / "model", format)(x=x, valid_length=lengths)


@CONVERTED
def test_an_lstm_runs_at_any_batch_and_time_size(format, tmp_path):
    stock = keras.layers.Bidirectional(keras.layers.LSTM(3, return_sequences=True))
    model = kv.convert(keras.Sequential([keras.Input((None, 3)), stock]))
    rows = [row for row in OTHER if len(row)]
    assert_close(served(model, tmp_path, format, rows)["output_0"], kv.pad(alone(stock, rows))[0])


@CONVERTED
def test_bad_lengths_are_clamped(format, tmp_path):
    model = keras.Sequential([keras.Input((None, 3)), layers.SequenceLast()])
    kv.export(model, tmp_path / "model", examples=ROWS, format=format)
    x, lengths = np.stack(sequences([4] * 3)), np.array([-1, 9, 2], "int32")
    last = load(tmp_path / "model", format)(x=x, valid_length=lengths)["output_0"]
    assert_close(last, np.stack([np.zeros(3), x[1, 3], x[2, 1]]))


@pytest.mark.slow
@CONVERTED
def test_all_cells(format, tmp_path):
    model = sequential()
    expected = rows_alone(model, OTHER)
    assert_close(served(model, tmp_path, format)["output_0"], expected)


@pytest.mark.slow
@CONVERTED
def test_all_other_layers(format, tmp_path):
    model, rows = convolutional(), [np.array(r, "int32") for r in ([3, 1, 2], [2], [4, 1] * 7)]
    outputs = served(model, tmp_path, format, rows, 99, rows[:1])
    assert_close(outputs["output_0"], np.stack(alone(model, rows)))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["saved_model", "onnx", "litert"])
def test_nested_outputs_have_names(format, tmp_path):
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    x = layers.SequenceMask()(*inputs)
    model = keras.Model(
        inputs, {"z": layers.SequenceLast()(x), "a": [x, layers.GlobalMaxPooling1D()(x)]}
    )
    outputs = served(model, tmp_path, format, ROWS)
    assert_close(outputs["a_0"], kv.pad(ROWS)[0])
    assert_close(outputs["a_1"], np.stack([row.max(0) for row in ROWS]))
    assert_close(outputs["z"], np.stack([row[-1] for row in ROWS]))


@pytest.mark.slow
@pytest.mark.parametrize("plain_ops", [False, True])
def test_a_saved_model_with_and_without_xla(plain_ops, tmp_path):
    model = keras.Sequential([layers.SequenceMask(), layers.GRU(3, engine="fused")])
    expected = rows_alone(model, OTHER)
    outputs = served(model, tmp_path, "saved_model", plain_ops=plain_ops)
    assert_close(outputs["output_0"], expected)
    assert (b"_XlaMustCompile" in (tmp_path / "model/saved_model.pb").read_bytes()) != plain_ops


@pytest.mark.parametrize("format", ["saved_model", "litert"])
def test_a_stream(format, tmp_path):
    model, path = strided(), tmp_path / "stream"
    kv.export(kv.stream(model), path, examples=ROWS, format=format)
    initial, step, reset = (load(path, format, name) for name in ("initial_state", "step", "reset"))
    rows, state, found = sequences([14, 9]), initial(batch_size=np.array(2, "int32")), [[], []]
    first = dict(state)
    for start in range(0, 14, 5):
        x, lengths = kv.pad([row[start : start + 5] for row in rows], np.nan)
        results = step(x=x, valid_length=lengths, **state)
        state = {name: results[name] for name in state}
        for index, y in enumerate(kv.unpad(results["output_0"], results["output_0_length"])):
            found[index].extend(y)
    for row, outputs in zip(rows, found, strict=True):
        assert_close(np.array(outputs), model(kv.pad([row]))[0])
    for name, value in reset(rows=np.array([False, True]), **state).items():
        assert_close(value, np.stack([state[name][0], first[name][1]]))
    # A server that merges requests refuses `initial_state`, so the manual gives this in its place.
    zeros = {name: np.zeros_like(value) for name, value in first.items()}
    assert_close(dict(reset(rows=np.ones(2, bool), **zeros)), first)


@pytest.mark.slow
def test_a_stream_as_one_onnx_graph(tmp_path):
    model, path = strided(), tmp_path / "stream"
    kv.export(kv.stream(model), path, examples=ROWS, format="onnx")
    step, rows, found = load(path, "onnx"), sequences([14, 9]), [[], []]
    state = {
        given.name: np.zeros((2, *given.shape[1:]), given.type[7:-1].replace("float", "float32"))
        for given in onnxruntime.InferenceSession(path).get_inputs()
        if given.name.startswith("state_")
    }
    # Row 1 first sees another sequence, and then starts again.
    for chunk in (
        [rows[0][:4], rows[0][:5]],
        [rows[0][4:6], rows[1][:4]],
        [rows[0][6:], rows[1][4:]],
    ):
        x, lengths = kv.pad(chunk, np.nan)
        results = step(x=x, valid_length=lengths, **state)
        is_first = not state["state_started"].any()
        state = {name: results[f"next_{name}"] for name in state}
        for index, y in enumerate(kv.unpad(results["output_0"], results["output_0_length"])):
            found[index].extend(y)
        if is_first:
            state["state_started"][1], found[1] = False, []
    for row, outputs in zip(rows, found, strict=True):
        assert_close(np.array(outputs), model(kv.pad([row]))[0])


RECURRENT = [
    ("LSTM", {}),
    ("LSTM", {"activation": "softsign", "recurrent_activation": "hard_sigmoid"}),
    ("GRU", {"go_backwards": True}),
    ("GRU", {"reset_after": False, "use_bias": False, "activation": "relu"}),
    ("SimpleRNN", {}),
    ("GRU", {"activation": "elu"}),  # The operator is not given this one.
]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "saved_model"])
def test_runtimes_without_xla_skip_holes_and_start_from_a_state(format, tmp_path):
    x, start = keras.Input((None, 3), name="x"), keras.Input((2,), name="start")
    masked, outputs, stock = keras.layers.Masking(-9)(x), {}, []
    for index, (kind, options) in enumerate(RECURRENT):
        options = {"units": 2, "return_state": True, "return_sequences": True, **options}
        layer = getattr(layers, kind)(**options)
        outputs[f"y{index}"] = layer(masked, initial_state=[start] * (2 if kind == "LSTM" else 1))
        randomize(layer)
        stock.append(getattr(keras.layers, kind)(**options))
        stock[-1].build(x.shape)
        stock[-1].set_weights(layer.get_weights())
    model = keras.Model({"x": x, "start": start}, outputs)
    examples = {"x": ROWS[:1], "start": np.ones((1, 2))}
    kv.export(
        model, tmp_path / "model", examples=examples, format=format, plain_ops=True, verify=False
    )

    batch, lengths = kv.pad(sequences([4, 0, 6]), np.nan)
    batch[2, [0, 3]] = -9
    starts = sequences([3], 2)[0]
    found = load(tmp_path / "model", format)(x=batch, start=starts, valid_length=lengths)
    for index, layer in enumerate(stock):
        assert_close(found[f"y{index}_1"][1], starts[1])
        for row, steps in ((0, [0, 1, 2, 3]), (2, [1, 2, 4, 5])):
            given = [starts[row, None]] * len(layer.get_initial_state(1))
            y, *state = layer(batch[row, steps][None], initial_state=given)
            expected = np.zeros((6, 2))
            expected[slice(4) if layer.go_backwards else steps] = y[0]
            assert_close(found[f"y{index}_0"][row], expected)
            assert_close(found[f"y{index}_{len(state)}"][row], state[-1][0])
    for rows, time in ((0, 2), (3, 0)):
        empty = {
            "x": batch[:rows, :time],
            "start": starts[:rows],
            "valid_length": 0 * lengths[:rows],
        }
        found = load(tmp_path / "model", format)(**empty)
        for index in range(len(stock)):
            assert found[f"y{index}_0"].shape == (rows, time, 2)
            assert_close(found[f"y{index}_1"], starts[:rows])
    if format == "onnx":
        nodes = list(onnx.load(tmp_path / "model").graph.node)
        nodes += [inner for node in nodes for field in node.attribute for inner in field.g.node]
        kinds = Counter(node.op_type for node in nodes)
        assert [kinds[kind] for kind in ("LSTM", "GRU", "RNN", "Loop")] == [2, 2, 1, 1]


@CONVERTED
def test_grouped_convolutions(format, tmp_path):
    stock = keras.Sequential(
        [keras.Input((None, 3)), keras.layers.Conv1D(6, 3, 1, "same", groups=3)]
    )
    rows = [row for row in OTHER if len(row)]
    found = served(kv.convert(stock), tmp_path, format, rows)["output_0"]
    assert_close(found, kv.pad(alone(stock, rows))[0])


def test_an_export_leaves_the_functions_of_other_threads_alone(tmp_path):
    is_eager, seen = tf.function(lambda *, x: tf.executing_eagerly(), autograph=False), []

    def ask_another_thread(x):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: bool(is_eager(x=0))).result())
        return x

    step = keras.layers.Lambda(ask_another_thread, output_shape=(None, 3))
    model = keras.Sequential([keras.Input((None, 3)), step])
    kv.export(model, tmp_path, examples=ROWS, plain_ops=True, verify=False)
    assert set(seen) == {False}


def test_litert_names_half_precision_as_a_cause(policy, tmp_path):
    policy("mixed_float16")
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2, "sigmoid")])
    with pytest.raises(ValueError, match="build the model in float32"):
        kv.export(model, tmp_path / "model", examples=ROWS, format="litert")


def test_what_a_format_cannot_do_is_named(tmp_path):
    model = keras.Sequential([keras.Input((None, 3)), layers.KeepMask(tf.math.bessel_i0e)])
    for format in ("onnx", "litert"):
        with pytest.raises(ValueError, match=r"(?s)cannot express.*BesselI0e"):
            kv.export(model, tmp_path / "model", examples=ROWS, format=format)
    with pytest.raises(ValueError, match="is a directory"):
        kv.export(model, tmp_path, examples=ROWS, format="onnx")
    assert not list(tmp_path.iterdir())


class Scale(keras.Model):
    """With `by_width`, its result depends on whether its width is known."""

    def __init__(self, by_width):
        super().__init__()
        self.by_width = by_width
        self(np.ones((1, 1, 3)))

    def call(self, x):
        is_open = self.by_width and x.shape[1] is None
        return ops.sum(x, axis=1) * (2 if is_open else 1)


def files(path):
    return {p: p.read_bytes() for p in path.rglob("*") if p.is_file()}


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("format", ["saved_model", "onnx", "litert"])
def test_a_wrong_artefact_raises_and_leaves_the_earlier_one(format, tmp_path):
    kv.export(Scale(False), tmp_path / "model", examples=ROWS, format=format)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=r"not written: on 1 rows of 1 steps.*'output_0'"):
        kv.export(Scale(True), tmp_path / "model", examples=ROWS, format=format)
    assert files(tmp_path) == before
    assert os.listdir(tmp_path) == ["model"]


def test_replacing_keeps_other_files_and_is_undone_if_it_fails(tmp_path, monkeypatch):
    def export(bias):
        dense = keras.layers.Dense(1, None, True, "zeros", keras.initializers.Constant(bias))
        kv.export(keras.Sequential([keras.Input((None, 3)), dense]), tmp_path, examples=ROWS)

    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/notes.txt").write_text("mine")
    export(1)
    export(2)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(*kv.pad(ROWS[:1])), 2)
    assert (tmp_path / "assets/notes.txt").read_text() == "mine"

    before, rename, moved = files(tmp_path), tf.io.gfile.rename, []

    def fail_midway(source, destination, **options):
        moved.append(source)
        if len(moved) == 6:
            raise OSError("The disk is full.")
        rename(source, destination, **options)

    monkeypatch.setattr(tf.io.gfile, "rename", fail_midway)
    with pytest.raises(OSError, match="disk"):
        export(3)
    assert files(tmp_path) == before


def test_a_stateful_model_is_exported_as_a_stream_and_left_as_it_was(tmp_path):
    model = keras.Sequential(
        [keras.Input((None, 3), 3), layers.GRU(2, stateful=True, engine="loop")]
    )
    model(np.ones((3, 2, 3)))
    before = [v.numpy() for v in model.variables]
    with pytest.raises(ValueError, match=r"is stateful.*`kv.stream\(model\)`"):
        kv.export(model, tmp_path, examples=ROWS)
    kv.export(kv.stream(model), tmp_path, examples=ROWS, plain_ops=True)
    assert_close([v.numpy() for v in model.variables], before)


@pytest.mark.slow
def test_eight_threads_share_one_saved_model(tmp_path):
    stock = keras.layers.LSTM(8, return_sequences=True)
    model = kv.convert(keras.Sequential([keras.Input((None, 3)), stock]))
    kv.export(model, tmp_path / "model", examples=ROWS)
    row = sequences([120])[0]
    np.savez(tmp_path / "row.npz", x=row, y=alone(stock, [row])[0])
    # oneDNN keeps code for each shape in each thread, and chance decides which thread meets one.
    script, plain = Path(__file__).with_name("threads.py"), {"TF_ENABLE_ONEDNN_OPTS": "0"}
    error, growth = map(float, run_python(script, tmp_path, env=os.environ | plain).split())
    assert error < 1e-5
    assert growth < 20


def test_onnx_takes_a_batch_without_steps(tmp_path):
    tagger = [layers.SequenceMask(), layers.GRU(4, return_sequences=True), keras.layers.Dense(2)]
    model = keras.Sequential(tagger)
    model(kv.pad(ROWS))
    kv.export(model, tmp_path / "model", examples=ROWS, format="onnx", verify=False)
    run = load(tmp_path / "model", "onnx")
    for batch, time in [(2, 0), (0, 0), (0, 3)]:
        x, lengths = np.zeros((batch, time, 3), "float32"), np.zeros(batch, "int32")
        assert run(x=x, valid_length=lengths)["output_0"].shape == (batch, time, 2)
