"""Training on the accelerator's code paths, under a faked GPU, against the CPU's."""

import contextlib
import functools
from unittest import mock

import keras
import numpy as np
import pytest
from fake_gpu import GROUP, fake_gpu
from helpers import (
    BACKEND,
    NormalizingCell,
    assert_close,
    marked,
    randomize,
    sequences,
    two_replicas,
)
from keras.layers import Dense, GRUCell, LSTMCell

import keras_varlen as kv
from keras_varlen import layers
from keras_varlen._backend import target

if BACKEND == "tensorflow":
    import tensorflow as tf
    from host_waits import loops_outside_xla, step_loops, waits
    from tensorflow.python.eager import context

ROWS = sequences([7, 2, 1, 0, 7, 3, 6, 1, 5, 2])
TAGS = [(row > 0).sum(1) % 3 for row in ROWS]
LABELS = [tags[::2] % 2 + 1 for tags in TAGS]
STEPS = {"return_sequences": True}


def block():
    return layers.SkipPadding(keras.Sequential([layers.Conv1D(3, 2, padding="same"), Dense(3)]))


def conv_lstm(x):
    y = layers.ConvLSTM1D(1, 2, **STEPS)(layers.KeepMask(keras.layers.Reshape((-1, 3, 1)))(x))
    return layers.KeepMask(keras.layers.Reshape((-1, 2)))(y)


def with_resets(x):
    layer = layers.Bidirectional(layers.LSTM(2, use_cudnn=False, **STEPS))
    return layer(x, resets=x[:, :, 0] > 0.3)


# Each takes the options with which a layer would call cuDNN, or would not.
MODELS = {
    "LSTM": lambda **cudnn: layers.LSTM(3, **STEPS, **cudnn),
    "Bidirectional": lambda **cudnn: layers.Bidirectional(layers.GRU(3, **STEPS, **cudnn)),
    "SimpleRNN": lambda **_: layers.SimpleRNN(3, **STEPS),
    "ConvLSTM": lambda **_: conv_lstm,
    "stack": lambda **_: layers.RNN([GRUCell(3), LSTMCell(3)], **STEPS),
    "user's cell": lambda **_: layers.RNN(NormalizingCell(), **STEPS),
    "resets": lambda **_: with_resets,
    "SkipPadding": lambda **_: block(),
    "CRF": lambda **_: layers.CRF(3),
    "CTC": lambda **_: Dense(3),
}
HAVE_CUDNN = ["LSTM", "Bidirectional"]


def compiled(name, jit_compile="auto", **cudnn):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    y = MODELS[name](**cudnn)(layers.SequenceMask()(*inputs))
    losses = {"CRF": kv.losses.CRF(), "CTC": kv.losses.CTC()}
    model = keras.Model(inputs, y if name in losses else Dense(3)(y))
    randomize(model)
    loss = losses.get(name, kv.losses.Masked("mse"))
    model.compile(keras.optimizers.SGD(0.2), loss, jit_compile=jit_compile)
    if name != "stack":  # Else TensorFlow traces the first step twice, which one model shows.
        model.optimizer.build(model.trainable_variables)
    return model


def fit(model, name):
    """The loss after each batch, and the weights that training leaves."""
    targets, losses = {"CRF": TAGS, "CTC": LABELS}.get(name, ROWS), []
    # Each shape is a trace. Only the stack meets a second width before the short batch comes.
    count, shapes = (10, 3) if name == "stack" else (6, 2)
    options = {"batch_size": 4, "max_shapes": 2, "shuffle": False, "num_shards": 2}
    batches = kv.data.Batches(ROWS[:count], targets[:count], per_step=name != "CTC", **options)
    sizes = {batch[0][0].shape[:2] for batch in batches}
    assert (len(sizes), *map(len, map(set, zip(*sizes, strict=True)))) == (shapes, 2, 2)
    note = keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: losses.append(logs["loss"]))
    model.fit(batches, shuffle=False, callbacks=[note], verbose=0)
    return np.array(losses), model.get_weights()


@functools.cache
def on_the_cpu(name):
    model = compiled(name, False)
    model.run_eagerly = BACKEND != "jax"
    with target.running_on("loop"):
        return fit(model, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", marked(MODELS, jax=["Bidirectional", "CTC"]))
def test_fit_gives_the_cpus_losses(name):
    expected = on_the_cpu(name)
    with fake_gpu() as cudnn_calls:
        plain = compiled(name)
        assert_close(fit(plain, name), expected, 1e-4)
        if BACKEND == "jax":  # Everything runs under XLA there.
            return
        assert bool(cudnn_calls) == (name in HAVE_CUDNN) == (not plain.jit_compile)
        # Without cuDNN, the plain model has just been the one with XLA. The stack has an LSTM.
        for jit_compile in {"LSTM": (), "Bidirectional": (False, True)}.get(name, (False,)):
            model = compiled(name, jit_compile, use_cudnn=False)
            assert_close(fit(model, name), expected, 1e-4)
            assert model.jit_compile == jit_compile


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("name", [n for n in MODELS if n not in ("Bidirectional", "SimpleRNN")])
def test_two_replicas_give_the_cpus_weights(name):
    """The model with resets has two directions, and the stack has the fused engine's cells."""
    losses, weights = on_the_cpu(name)
    with fake_gpu():
        with two_replicas().scope():
            model = compiled(name, use_cudnn="auto" if name == "LSTM" else False)
        assert not model.jit_compile
        assert_close(fit(model, name), (losses, weights), 1e-4)


def traced_step(model, targets, jit_compile):
    x = tf.TensorSpec([None, None, 3]), tf.TensorSpec([None], "int32")
    y = tf.TensorSpec([None, None, *targets[0].shape[1:]], targets[0].dtype)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        decoded = kv.decoding.viterbi(x[0], tf.eye(3), x[1]) if targets is TAGS else ()
        return tape.gradient(loss, model.trainable_weights), decoded

    return tf.function(step, jit_compile=jit_compile, autograph=False).get_concrete_function(x, y)


@pytest.mark.tensorflow
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("name", ["stack", "user's cell", "resets", "CRF", "CTC"])
def test_no_step_waits_for_the_host(name, jit_compile):
    with fake_gpu():
        model = compiled(name, use_cudnn=False)
        graph = traced_step(model, {"CRF": TAGS, "CTC": LABELS}.get(name, ROWS), jit_compile).graph
    # Forward and backward for each cell, whose two directions share a loop. The CRF has two more
    # for its marginals, and two to decode.
    if name == "CTC":  # Each pass loops over chunks, whose steps are a compiled loop.
        assert (len(step_loops(graph)), len(list(loops_outside_xla(graph)))) == (4, 2)
    else:
        assert step_loops(graph) == [GROUP] * {"stack": 4, "CRF": 6}.get(name, 2)
    assert jit_compile or not any(map(waits, loops_outside_xla(graph)))


@pytest.mark.tensorflow
def test_a_loop_under_autodiff_does_wait():
    with target.running_on("loop"):
        graph = traced_step(compiled("CTC"), LABELS, False).graph
    assert step_loops(graph) == [1, 1]
    assert all(map(waits, loops_outside_xla(graph)))


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", ["CRF", "CTC"])
def test_a_gradient_penalty_equals_the_cpus(name):
    x, lengths = map(tf.constant, kv.pad(ROWS[:3]))
    y = tf.constant(kv.pad({"CRF": TAGS, "CTC": LABELS}[name][:3], 0)[0])

    def second_derivative():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = model.loss(y, model((x, lengths)))
            penalty = tf.linalg.global_norm(inner.gradient(loss, model.trainable_weights))
        return outer.gradient(penalty, model.trainable_weights)

    model = compiled(name)
    expected = tf.function(second_derivative, autograph=False)()
    with fake_gpu():
        assert_close(tf.function(second_derivative, autograph=False)(), expected, 1e-4)


@pytest.mark.tensorflow
def test_decoding_equals_the_cpus():
    x, lengths = kv.pad(ROWS, np.nan)

    def decode():
        return kv.decoding.viterbi(x, ROWS[5], lengths)

    expected = decode()
    with fake_gpu():
        assert_close(tf.function(decode, autograph=False)(), expected)


@pytest.mark.tensorflow
def test_without_cudnn_a_plain_compile_is_xla_and_clamps_bad_lengths():
    with fake_gpu():
        model = keras.Sequential([layers.SequenceMask(), layers.SequenceLast()])
        model.compile()
        assert model.jit_compile
        x = np.arange(4.0).reshape(2, 2, 1)
        assert_close(model.predict_on_batch((x, np.array([1, 3]))), [[0], [3]])


@pytest.mark.tensorflow
@pytest.mark.parametrize("pads", [True, False])
def test_ragged_input_after_a_plain_compile(pads):
    stock, rows = keras.layers.SimpleRNN(2), sequences([3, 1, 2])
    with fake_gpu(), contextlib.nullcontext() if pads else pytest.warns(match="goes on with"):
        model = keras.Sequential([*([layers.Pad()] if pads else []), layers.SimpleRNN(2)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        assert model.jit_compile == (not pads)
        ragged = tf.ragged.constant(rows, ragged_rank=1)
        loss = model.fit(ragged, np.zeros((3, 2)), verbose=0).history["loss"][0]
    assert not model.jit_compile
    stock.build((None, None, 3))
    stock.set_weights(model.get_weights())
    assert loss == pytest.approx(np.mean([stock(row[None]) ** 2 for row in rows]), 1e-5)


@pytest.mark.jax
def test_an_unbuilt_model_that_turns_out_to_need_unpadded_rows():
    rows = sequences([3, 1, 2])
    median = layers.KeepMask(lambda x: keras.ops.median(x, axis=1))
    model = keras.Sequential([layers.SequenceMask(), median, Dense(1, kernel_initializer="ones")])
    with fake_gpu():
        model.compile(keras.optimizers.SGD(0.0), "mse")
        assert model.jit_compile
        with pytest.warns(UserWarning, match="XLA") as caught:
            loss = model.fit(kv.pad(rows), np.zeros(3), verbose=0).history["loss"][0]
    assert any("goes on with `jit_compile=False`" in str(each.message) for each in caught)
    assert loss == pytest.approx(np.mean([np.median(row, 0).sum() ** 2 for row in rows]), 1e-5)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("name", ["CTC", "Masked"])
def test_ragged_labels_after_a_plain_compile_take_xla_for_one_batch(name):
    loss = kv.losses.CTC() if name == "CTC" else kv.losses.Masked("sparse_categorical_crossentropy")
    labels = tf.ragged.constant(LABELS if name == "CTC" else TAGS)
    data = tf.data.Dataset.from_tensor_slices((kv.pad(ROWS), labels)).batch(2)

    def train():
        head = layers.Conv1D(3, 1, activation=None if name == "CTC" else "softmax")
        model = keras.Sequential([layers.SequenceMask(), head])
        model(kv.pad(ROWS))
        randomize(model)
        model.compile("sgd", loss)
        under_xla = []
        note = keras.callbacks.LambdaCallback(
            on_batch_begin=lambda batch, logs: under_xla.append(model.jit_compile)
        )
        history = model.fit(data, shuffle=False, callbacks=[note], verbose=0).history
        return under_xla, (np.array(history["loss"]), model.get_weights())

    expected = train()[1]
    with fake_gpu(), pytest.warns(match="goes on with `jit_compile=False`"):
        under_xla, found = train()
    assert under_xla == [True, False, False, False, False]
    assert_close(found, expected)


@pytest.mark.tensorflow
def test_skip_padding_is_one_plain_call_under_xla_when_a_tile_holds_the_batch():
    layer = layers.SkipPadding(keras.Sequential([Dense(5, "tanh"), Dense(3, "tanh")]))
    x, lengths = map(tf.constant, kv.pad(ROWS))
    layer(x, valid_length=lengths)

    def step(x, lengths):
        with tf.GradientTape() as tape:
            y = layer(x, valid_length=lengths)
        return y, tape.gradient(y, layer.trainable_weights)

    def program(signature):
        graph = tf.function(step, signature, autograph=False, jit_compile=True)
        text = graph.experimental_get_compiler_ir(x, lengths)(stage="optimized_hlo")
        return graph(x, lengths), [text.count(f" {name}(") for name in ("while", "dot")]

    with fake_gpu():
        found, counts = program([tf.TensorSpec([None, None, 3]), tf.TensorSpec([None], "int32")])
    assert_close(found, step(x, lengths))
    assert counts == [0, 5]  # Two products forward, two for the weights, and one between them


@pytest.mark.slow
@pytest.mark.tensorflow
def test_an_artefact_does_not_depend_on_the_host_that_wrote_it(tmp_path):
    inner = [block(), layers.Bidirectional(layers.SimpleRNN(2))]
    model = keras.Sequential([layers.SequenceMask(), *inner])
    model(kv.pad(ROWS))

    def operations(path):
        kv.export(model, path, examples=ROWS, verify=False)
        graph = tf.saved_model.load(path).serve.concrete_functions[0].graph.as_graph_def()
        nodes = [node for function in graph.library.function for node in function.node_def]
        return sorted((node.op, node.attr["value"].SerializeToString()) for node in nodes)

    expected = operations(tmp_path / "cpu")
    with fake_gpu(group=None):
        assert operations(tmp_path / "gpu") == expected


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_a_table_of_positions_exports_where_a_gather_out_of_range_gives_zero(format, tmp_path):
    class Places(keras.Layer):
        def build(self, shape):
            self.supports_masking, self.table = True, self.add_weight(shape=(7, 3))

        def call(self, x):
            return x + tf.gather(self.table.value, tf.range(tf.shape(x)[1]))

    def as_on_a_gpu(table, rows, *args, **kwargs):
        if tf.executing_eagerly() and "CPU" not in context.context().device_name:
            table = tf.concat([table, tf.zeros_like(table)], 0) if table.shape == (7, 3) else table
        return gather(table, rows, *args, **kwargs)

    model, gather = keras.Sequential([layers.SequenceMask(), Places()]), tf.gather
    with mock.patch.object(tf, "gather", as_on_a_gpu):
        assert model(kv.pad(sequences([9]))).shape == (1, 9, 3)
        kv.export(model, tmp_path / "model", examples=ROWS[:1], format=format)
    assert (tmp_path / "model").exists()
