"""Which engine runs, and the vendor engine against rows alone."""

import contextlib
import gc
import weakref

import keras
import numpy as np
import pytest
from causal_models import HAS_WINDOWS
from fake_gpu import fake_gpu
from helpers import BACKEND, NormalizingCell, assert_close, host, randomize, sequences
from keras.layers import GRUCell, LSTMCell, SimpleRNNCell

import keras_varlen as kv
from keras_varlen._backend import xla
from keras_varlen._keras import assumptions
from tests.engine.test_fused import CELLS, built, compare, results_and_gradients

X, LENGTHS = kv.pad(sequences([5, 0, 2], features=2), np.nan)
GENERAL = "loop" if BACKEND == "torch" else "fused"  # For a cell that the vendor lacks
VENDOR_CELLS = ["lstm"] if BACKEND == "jax" else ["lstm", "gru"]


@pytest.fixture
def gpu():
    """The calls of a faked cuDNN. On torch, the vendor's kernel runs on the CPU itself."""
    with contextlib.nullcontext() if BACKEND == "torch" else fake_gpu() as calls:
        yield calls


def engines(layer, x=X, **kwargs):
    return [choice.engine for choice in kv.which_engine(layer, x, **kwargs)]


@pytest.mark.portable
@pytest.mark.oldest
def test_each_cell_of_a_stack_reports_its_engine_and_the_reason():
    cells = [LSTMCell(3), SimpleRNNCell(3), NormalizingCell()]
    layer = kv.layers.RNN(cells, stateful=True)
    choices = kv.which_engine(layer, X, valid_length=LENGTHS)
    assert [choice.cell for choice in choices] == cells
    first = "vendor" if BACKEND == "torch" else "fused"
    assert [choice.engine for choice in choices] == [first, GENERAL, GENERAL]
    assert "Not vendor" in choices[2].reason
    assert not any(host(v.value).any() for v in keras.tree.flatten(layer.states))
    with pytest.raises(ValueError, match=r"engine='vendor' cannot run SimpleRNNCell"):
        kv.unroll(cells[1], np.ones((1, 1, 3)), engine="vendor")


@pytest.mark.portable
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", VENDOR_CELLS)
def test_the_vendor_engine_equals_rows_alone(name, reverse, gpu):
    # With 37 steps, PyTorch's kernel is called in three pieces.
    width = 37 if BACKEND == "torch" else 5
    mask = np.random.default_rng(0).random((5, width)) < [[0.5], [0], [0.95], [0.2], [1]]
    compare(built(CELLS[name]()), mask, reverse, engine="vendor")
    assert gpu is None or gpu == [name]


@pytest.mark.portable
@pytest.mark.oldest
@pytest.mark.parametrize("name", VENDOR_CELLS)
def test_the_vendor_engine_keeps_the_contract(name, gpu):
    inner = getattr(kv.layers, name.upper())(3, return_sequences=name == "lstm", engine="vendor")
    kv.testing.assert_contract(kv.layers.Bidirectional(inner), tolerance=2e-5)
    assert gpu is None or gpu


@pytest.mark.portable
@pytest.mark.parametrize("lengths", [LENGTHS, None])
def test_the_vendor_engine_has_the_dropout_of_the_stock_layer(lengths, gpu):
    x = np.nan_to_num(X)
    mask = None if lengths is None else np.arange(5) < lengths[:, None]

    def run(kind, **options):
        cell = built(LSTMCell(3, dropout=0.4, seed=3))
        layer = kind(cell, return_state=True, go_backwards=True, **options)

        def call(x, state):
            y, *state = layer(x, initial_state=state, mask=mask, training=True)
            return keras.ops.where(True if mask is None else mask.any(1)[:, None], y, 0), state

        return results_and_gradients(call, cell, x)

    assert_close(run(kv.layers.RNN, engine="vendor"), run(keras.layers.RNN), 1e-4)


@pytest.mark.portable
def test_the_state_of_an_empty_row_reaches_no_gradient(gpu):
    cell, spoilt = built(LSTMCell(3)), np.array([[0], [np.nan], [0]], "float32")

    def call(x, state):
        state = [s + keras.ops.convert_to_tensor(spoilt) for s in state]
        return kv.unroll(cell, x, LENGTHS, initial_state=state, engine="vendor")[0], []

    assert all(np.isfinite(g).all() for g in host(results_and_gradients(call, cell, X)[2]))


@pytest.mark.portable
@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (lambda: LSTMCell(3, "relu"), "tanh and sigmoid"),
        (lambda: LSTMCell(3, use_bias=False), "bias"),
        (lambda: LSTMCell(3, recurrent_dropout=0.2), "recurrent dropout"),
        (lambda: LSTMCell(3, dropout=0.2, implementation=1), "each gate"),
        (lambda: GRUCell(3, reset_after=False), "reset_after|only for an LSTM"),
    ],
)
def test_what_the_vendor_lacks_is_named(cell, reason, gpu):
    with pytest.raises(ValueError, match=reason):
        kv.unroll(cell(), X, LENGTHS, training=True, engine="vendor")


@pytest.mark.jax
@pytest.mark.oldest
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda source: source.LSTM(3),
        lambda source: source.GRU(3, dropout=0.1),
        lambda source: source.LSTM(3, use_cudnn=False),
        lambda source: source.LSTM(3, unroll=True),
        lambda source: source.LSTM(3, recurrent_dropout=0.1),
        lambda source: source.GRU(3, reset_after=False),
        lambda source: source.RNN(LSTMCell(3)),
        lambda source: source.Bidirectional(source.LSTM(3)),
    ],
)
def test_auto_calls_cudnn_where_stock_keras_does(make, masked, gpu):
    x, mask = np.ones((2, 2, 2), "float32"), np.tri(2, dtype=bool) if masked else None
    stock, ours = make(keras.layers), make(kv.layers)
    flags = [[part.supports_jit for part in each._flatten_layers()] for each in (stock, ours)]
    assert flags[0] == flags[1]
    stock(x, mask=mask, training=True)
    assert set(engines(ours, x, mask=mask, training=True)) == {"vendor" if gpu else "fused"}


@pytest.mark.tensorflow
def test_a_choice_against_cudnn_allows_xla_and_survives_saving_and_convert(gpu):
    assert kv.layers.LSTM(3, engine="fused").supports_jit
    assert not kv.layers.RNN(LSTMCell(3), engine="vendor").supports_jit
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.GRU(3, use_cudnn=False)])
    layer = next(each for each in kv.convert(model).layers if isinstance(each, kv.layers.GRU))
    for each in (layer, kv.layers.GRU.from_config(layer.get_config())):
        assert each.supports_jit
        assert engines(each, valid_length=LENGTHS) == ["fused"]


@pytest.mark.tensorflow
def test_tensorflow_leaves_cudnn_under_xla_and_on_a_named_cpu(gpu):
    import tensorflow as tf

    layer, found = kv.layers.GRU(3), []
    layer.build(X.shape)
    with tf.device("CPU"):
        found += engines(layer)
    for jit in (False, True):
        traced = tf.function(lambda x: found.extend(engines(layer, x)), jit_compile=jit)
        traced.get_concrete_function(X)
    assert found == ["fused", "vendor", "fused"]


@pytest.mark.tensorflow
def test_a_failure_of_cudnn_is_not_hidden(gpu, monkeypatch):
    import tensorflow as tf

    def fail(**_):
        raise tf.errors.NotFoundError(None, None, "No kernel")

    with monkeypatch.context() as patch:
        patch.setattr(tf.raw_ops, "CudnnRNNV3", fail)
        with pytest.raises(RuntimeError, match="use_cudnn=False"):
            kv.layers.LSTM(3)(X, valid_length=LENGTHS)


@pytest.mark.tensorflow
def test_a_gpu_without_xla_takes_the_loop(gpu, monkeypatch):
    import tensorflow as tf

    with monkeypatch.context() as patch:
        patch.setattr(tf.test, "is_built_with_gpu_support", lambda: False)  # As with Metal
        [choice] = kv.which_engine(kv.layers.SimpleRNN(3), X)
    assert choice.engine == "loop"
    assert "no XLA" in choice.reason


@pytest.mark.tensorflow
@pytest.mark.oldest
def test_a_plain_fit_on_a_gpu_compiles_nothing_and_refuses_bad_lengths(gpu, monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr(xla, "jit", None)  # Stock Keras compiles nothing here either.
    model = keras.Sequential([kv.layers.SequenceMask(), kv.layers.LSTM(2)])
    model.compile("sgd", "mse")
    assert not model.jit_compile
    rows = sequences(range(24))
    model.fit(kv.data.Batches(rows, np.ones((24, 2)), batch_size=2, max_shapes=12), verbose=0)
    assert 1 <= len(gpu) <= 3  # Keras traces anew until it has relaxed both sizes.
    with pytest.raises(tf.errors.InvalidArgumentError, match="valid_length"):
        model.train_on_batch((np.ones((2, 2, 3)), np.array([1, 3])), np.ones((2, 2)))


class Coarse(keras.Layer):
    """Rounds as TF32 does, but only in wide batches, as if they took another kernel."""

    time_behaviour = "stepwise"

    def call(self, x, mask=None):
        y = x if x.shape[1] == 1 else keras.ops.cast(keras.ops.cast(x, "float16"), "float32")
        return keras.ops.where(True if mask is None else mask[..., None], y * 1, 0)

    def compute_mask(self, inputs, previous_mask):
        return previous_mask


def default_precision():
    """Undoes what `conftest.py` sets on a real GPU."""
    if BACKEND != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.default_matmul_precision(None)


@pytest.mark.jax
def test_the_checks_allow_for_tf32_only_on_a_gpu():
    model = keras.Sequential([kv.layers.SequenceMask(), Coarse()])
    rows = [np.full((n, 1), 1 + 2**-11 - 2**-14, "float32") for n in (1, 1, 4)]
    model(kv.pad(rows))
    with pytest.raises(AssertionError, match="Padding changes"):
        kv.testing.assert_padding_invariant(model, rows)
    with fake_gpu(), default_precision():
        kv.testing.assert_padding_invariant(model, rows)


@pytest.mark.slow
@pytest.mark.jax
def test_clear_session_frees_a_discarded_model(monkeypatch):
    """TensorFlow cannot free an XLA program, so there the next model must reuse the kernels."""
    kernels, traces, jit = [], [], xla.jit

    def watched(function):
        kernels.append(weakref.ref(function))
        return jit(function)

    class Watched(kv.layers.SimpleRNN):
        def call(self, sequences, initial_state=None, mask=None):
            traces.append(weakref.ref(getattr(sequences, "graph", self)))
            return super().call(sequences, mask=mask)

    def activation(x):  # Kernels serve cells of any size, but no other test has this function.
        return keras.ops.tanh(x)

    def train_and_discard():
        model = keras.Sequential([kv.layers.SequenceMask(), Watched(11, activation)])
        model.compile("sgd", "mse")
        model.train_on_batch((X, LENGTHS), np.ones((3, 11)))
        assert any(trace() for trace in traces)
        del model
        keras.utils.clear_session()
        gc.collect()
        assert not any(trace() for trace in traces)

    monkeypatch.setattr(xla, "jit", watched)
    train_and_discard()
    assert (compiled := len(kernels))
    if BACKEND == "jax":
        assert not any(kernel() for kernel in kernels)
    else:
        train_and_discard()
        assert len(kernels) == compiled


@pytest.mark.portable
@pytest.mark.oldest
def test_keras_still_has_the_private_names_that_we_rely_on():
    for name, (_, user) in assumptions.ASSUMPTIONS.items():
        is_there = HAS_WINDOWS or "sliding_window" not in name
        if is_there and (BACKEND == "tensorflow" or "tensorflow" not in user):
            assert assumptions.relies_on(name) is None


@pytest.mark.parametrize(
    ("owner", "function", "name", "use"),
    [
        (keras.layers.BatchNormalization, "call", "_moments", kv.layers.BatchNormalization),
        (keras.layers.Bidirectional, "__init__", "zero_output_for", lambda: kv.layers.GRU(1)),
        (keras.Layer, "_get_call_context", "current_call_ctx", lambda: kv.unroll(GRUCell(1), X)),
        (
            keras.src.activations.activations,
            "softmax",
            "_keras_logits",
            lambda: kv.losses.Masked("mse")(X, kv.layers.SequenceMask()(X, LENGTHS)),
        ),
    ],
)
def test_a_renamed_private_name_raises(owner, function, name, use, monkeypatch):
    original = getattr(owner, function)
    monkeypatch.setattr(owner, function, lambda *args, **kwargs: original(*args, **kwargs))
    assumptions.relies_on.cache_clear()
    with pytest.raises(RuntimeError, match=f"private name `{name}"):
        use()


@pytest.mark.portable
def test_a_batch_of_empty_rows_gives_the_weights_zero_gradients():
    layer = kv.layers.LSTM(2)
    model = keras.Sequential([kv.layers.SequenceMask(), layer])
    model.compile(keras.optimizers.SGD(0.5, weight_decay=1.0), "mse", run_eagerly=BACKEND != "jax")
    x = np.ones((2, 3, 3), "float32"), np.zeros(2, "int32")
    model(x)
    before = layer.get_weights()
    assert model.train_on_batch(x, np.ones((2, 2))) == 1
    assert_close(layer.get_weights(), [w / 2 for w in before])  # Only the decay has acted.


def test_which_engine_refuses_symbols():
    with pytest.raises(TypeError, match="short batch"):
        kv.which_engine(kv.layers.LSTM(4), keras.Input((None, 3)))


@pytest.mark.tensorflow
@pytest.mark.oldest
@pytest.mark.parametrize("engine", ["loop", "fused"])
def test_a_cell_made_under_remat_trains_in_a_graph(engine):
    def trained(mode, engine):
        with keras.RematScope(mode):
            parts = [kv.layers.SequenceMask(), kv.layers.RNN(NormalizingCell(), engine=engine)]
        model = keras.Sequential([parts[0], kv.layers.Conv1D(3, 1), parts[1]])
        model((X, LENGTHS))
        randomize(model)
        model.compile("sgd", "mse", run_eagerly=mode is None)
        model.train_on_batch((X, LENGTHS), np.ones((3, 4)))
        return model.get_weights()

    assert_close(trained("full", engine), trained(None, "loop"), 1e-4)


@pytest.mark.torch
def test_a_symbolic_call_does_not_take_every_step():
    steps = []

    class Counted(GRUCell):
        def call(self, inputs, states, training=False):
            steps.append(None)
            return super().call(inputs, states)

    cell = Counted(3)
    cell.build((None, 2))

    class Unrolls(keras.Layer):
        def call(self, x):
            return kv.unroll(cell, x)[0]

    assert Unrolls()(keras.Input((1009, 2))).shape == (None, 1009, 3)
    assert len(steps) < 20
