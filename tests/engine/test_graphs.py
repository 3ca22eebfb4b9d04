"""The engines inside TensorFlow graphs: unknown sizes, XLA, errors and compile counts."""

import ast
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, run_python, sequences

import keras_varlen as kv

pytestmark = pytest.mark.tensorflow
SIGNATURE = [tf.TensorSpec([None, None, 3]), tf.TensorSpec([None], "int32")]


def step(layer):
    def run(x, lengths):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, valid_length=lengths)
        return y, tape.gradient(y, [x, *layer.trainable_weights], tf.cos(y))

    return run


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("engine", ["fused", "loop"])
def test_unknown_sizes_give_the_eager_results(engine, jit):
    layer = kv.layers.LSTM(3, return_sequences=True, go_backwards=True, engine=engine)
    reference = kv.layers.LSTM(3, return_sequences=True, go_backwards=True, engine="loop")
    for each in (layer, reference):
        each.build((None, None, 3))
    reference.set_weights(layer.get_weights())
    graph = tf.function(step(layer), input_signature=SIGNATURE, jit_compile=jit)
    batches = [kv.pad(sequences([11, 1, 0, 2, 3]), np.nan)]
    batches += [(np.ones((2, 0, 3), "float32"), [0, 0]), (np.ones((0, 4, 3), "float32"), [])]
    for x, lengths in batches:
        args = tf.constant(x), tf.constant(lengths, "int32")
        assert_close(graph(*args), step(reference)(*args), 1e-4)


@pytest.mark.parametrize("jit", [False, True])
def test_gradient_of_a_function_traced_without_a_tape(jit):
    layer = kv.layers.GRU(3)
    x, lengths = map(tf.constant, kv.pad(sequences([4, 1])))
    expected = step(layer)(x, lengths)
    graph = tf.function(
        lambda x, valid_length: layer(x, valid_length=valid_length), jit_compile=jit
    )
    graph(x, lengths)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = graph(x, lengths)
    assert_close((y, tape.gradient(y, [x, *layer.trainable_weights], tf.cos(y))), expected)


def test_second_derivatives_need_the_loop_engine():
    cell, x = keras.layers.SimpleRNNCell(1, kernel_initializer="ones"), tf.constant([[[0.5]]])

    def second(engine):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y, _ = kv.unroll(cell, x, engine=engine)
            first = inner.gradient(y, x)
        return outer.gradient(first, x)

    assert_close(second("loop"), -2 * np.tanh(0.5) / np.cosh(0.5) ** 2)
    with pytest.raises(NotImplementedError, match="engine='loop'"):
        second("fused")


def test_runs_with_functions_run_eagerly():
    layer, rows = kv.layers.GRU(3), sequences([4, 1])
    x, lengths = map(tf.constant, kv.pad(rows))
    expected = step(layer)(x, lengths)
    tf.config.run_functions_eagerly(True)
    try:
        assert_close(step(layer)(x, lengths), expected)
    finally:
        tf.config.run_functions_eagerly(False)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, -1], r"row.*1.*-1"),
        ([5, 1], r"row.*0.*5"),
        ([1, 2.5], r"row.*1.*2\.5"),
        ([1, np.nan], r"row.*1.*nan"),
        ([1, 2**32 + 1], r"row.*1.*4294967297"),
        ([1], r"1.*entries.*2"),
    ],
)
def test_a_plain_graph_refuses_bad_lengths(lengths, message):
    lengths = tf.constant(np.array(lengths))
    signature = [tf.TensorSpec([None, None]), tf.TensorSpec([None], lengths.dtype)]
    graph = tf.function(kv.ops.sequence_last, input_signature=signature)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"valid_length.*{message}"):
        graph(tf.ones((2, 4)), lengths)


def test_xla_clamps_bad_lengths():
    graph = tf.function(lambda n: kv.ops.length_to_mask(n, 2), jit_compile=True)
    assert graph(tf.constant([-(2**40), 2**32])).numpy().tolist() == [[0, 0], [1, 1]]
    assert graph(tf.constant([np.nan, np.inf])).numpy().tolist() == [[0, 0], [1, 1]]


TRAINING = """
import collections, pathlib, re, sys
import keras, numpy as np, keras_varlen as kv

def report():
    dumps = pathlib.Path(sys.argv[1]).glob("*before_optimizations.txt")
    print(dict(collections.Counter(re.search("fused_[a-z]+", d.name)[0] for d in dumps)))

rng = np.random.default_rng(0)
rows = [np.ones((n, 2), "float32") for n in rng.integers(1, 60, 48 * 6 + 5)]
model = keras.Sequential([kv.layers.SequenceMask(), kv.layers.Bidirectional(kv.layers.LSTM(2))])
model.compile("sgd", "mse")
for seed in range(2):
    model.fit(kv.data.Batches(rows, np.ones((len(rows), 4)), batch_size=48, seed=seed), verbose=0)
report()
for width in range(1, 513):
    lengths = rng.integers(0, width + 1, 48)
    model.train_on_batch((np.ones((48, width, 2), "float32"), lengths), np.ones((48, 4)))
report()
"""


@pytest.mark.slow
def test_a_plain_compile_uses_xla_once_for_all_widths_directions_and_batch_sizes(tmp_path):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=fused"
    output = run_python("-c", TRAINING, tmp_path, env={**os.environ, "XLA_FLAGS": flags})
    after_fit, after_all_widths = map(ast.literal_eval, output.splitlines())
    assert after_fit == after_all_widths == {"fused_forward": 1, "fused_backward": 1}


EPOCHS = """
import pathlib, sys
import keras, numpy as np, keras_varlen as kv

rows = [np.ones((n, 2), "float32") for n in np.random.default_rng(0).integers(1, 63, 200)]
model = keras.Sequential([kv.layers.SequenceMask(), kv.layers.GRU(2, return_sequences=True)])
model.compile("sgd", kv.losses.Masked("mse"), jit_compile=True)
model.fit(kv.data.Batches(rows, rows, batch_size=3, max_shapes=3, fill=True), epochs=2, verbose=0)
print(len(list(pathlib.Path(sys.argv[1]).glob("*before_optimizations.txt"))))
"""


@pytest.mark.slow
def test_fit_under_xla_compiles_once_for_each_bucket(tmp_path):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=one_step"
    output = run_python("-c", EPOCHS, tmp_path, env={**os.environ, "XLA_FLAGS": flags})
    assert int(output) == 3


def test_autograph_converts_the_functions_without_a_warning(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # Turns the warning into an error.

    @tf.function
    def run(x, lengths):
        tags = kv.decoding.viterbi(x, tf.zeros((3, 3)), lengths).tokens
        log_p = kv.ops.crf_log_likelihood(x, tags, tf.zeros((3, 3)), lengths)
        return kv.ops.sequence_last(x, lengths), log_p

    last, log_p = run(tf.ones((2, 4, 3)), tf.constant([4, 2]))
    assert_close([last, log_p], [np.ones((2, 3)), np.log(1 / 3) * np.array([4, 2])])
