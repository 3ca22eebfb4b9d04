"""If a later Keras renames a private name, we give the right result or an error.

Each scenario depends on some names, and returns its result with the right one.
"""

import ast

import keras
import numpy as np
import pytest
from helpers import assert_close, host, sequences
from keras import layers as stock
from keras import ops
from keras.src.legacy.saving.saving_options import keras_option_scope

import keras_varlen as kv
from keras_varlen._keras import assumptions, is_loading
from keras_varlen._reading import reader

from .renaming import private_names, renamed

pytestmark = pytest.mark.tensorflow

LENGTHS = [5, 2, 3]
ROWS = sequences(LENGTHS, 2)
STEPS = np.concatenate(ROWS)
SCENARIOS = {}


def depends_on(*names):
    return lambda scenario: SCENARIOS.update(dict.fromkeys(names, scenario)) or scenario


def masked():
    return kv.layers.SequenceMask()(kv.pad(ROWS))


def valid(y):
    return np.concatenate(kv.unpad(host(y), LENGTHS))


def refuses(kind, function):
    try:
        function()
    except kind:
        return True
    return False


class Penalised(keras.Layer):
    supports_masking = True

    def call(self, x):
        self.add_loss(ops.convert_to_tensor(0.25))
        return ops.copy(x)


@depends_on(
    *("_aggregate_additional_loss", "_compile_loss", "_compile_metrics", "_flat_losses"),
    *("_flat_metrics", "_flat_weighted_metrics", "_flatten_y", "_fn", "_fn_kwargs"),
    *("_loss_tracker", "_user_loss", "_user_metrics", "_user_weighted_metrics"),
)
def training():
    rows = sequences([9, 1, 2, 8, 1], 1)
    inputs = keras.Input((None, 1)), keras.Input((), dtype="int32")
    x = Penalised()(kv.layers.SequenceMask()(*inputs))
    heads = {name: stock.Dense(1, kernel_initializer="ones", name=name)(x) for name in "ab"}
    model = keras.Model(inputs, heads)
    model.compile(
        keras.optimizers.SGD(0.0),
        {"a": kv.losses.Masked("mse"), "b": kv.losses.Masked("mae")},
        metrics={"a": [keras.metrics.MeanAbsoluteError()]},
        weighted_metrics={"b": [keras.metrics.MeanSquaredError()]},
    )
    zeros = [0 * row for row in rows]
    batches = kv.data.Batches(rows, {"a": zeros, "b": zeros}, batch_size=2)
    fitted = model.fit(batches, verbose=0).history
    evaluated = model.evaluate(batches, verbose=0, return_dict=True)
    square, absolute = np.mean(np.concatenate(rows) ** 2), np.mean(abs(np.concatenate(rows)))
    right = {
        "loss": square + absolute + 0.25,
        "a_mean_absolute_error": absolute,
        "b_mean_squared_error": square,
    }
    return [[fitted[name][0], evaluated[name]] for name in right], [[x, x] for x in right.values()]


@depends_on("_direction")
def best_score():
    model, tags = keras.Sequential([kv.layers.SequenceMask(infer_from=0)]), np.ones((1, 2), "int32")
    score = kv.metrics.SpanF1(["O", "B"], name="score")
    model.compile(loss="mse", metrics=[score], run_eagerly=True)
    model.test_on_batch(tags, tags)
    stopping = keras.callbacks.EarlyStopping("val_score")
    stopping.set_model(model)
    stopping.on_train_begin()
    for epoch, score in enumerate([0.5, 0.7, 0.6]):
        stopping.on_epoch_end(epoch, {"val_score": score})
    return stopping.best, 0.7


@depends_on("_compile_config")
def compiling_again():
    """A new `compile` is how a user asks for a new trace."""
    factor = [1.0]
    model = keras.Sequential([keras.Input((None, 2)), stock.Lambda(lambda x: x * factor[0])])
    for factor[0] in (1.0, 2.0):
        model.compile()
        found = kv.predict(model, ROWS, verbose=0)
    return np.concatenate(found), 2 * STEPS


@depends_on("_moments")
def statistics():
    x = kv.layers.SequenceMask()(kv.pad([row[..., None] for row in ROWS]))
    y = kv.layers.BatchNormalization(epsilon=1e-9)(x, training=True)
    return valid(y)[..., 0], (STEPS - STEPS.mean()) / STEPS.std()


@depends_on("_remat_mode", "_flatten_layers")
def statistics_inside_a_wrapper():
    import tensorflow as tf

    with keras.RematScope("full"):
        norm = stock.BatchNormalization(epsilon=1e-9)
    with tf.GradientTape() as tape:
        y = kv.layers.TimeDistributed(keras.Sequential([norm]))(masked(), training=True)
        total = ops.sum(y * y, axis=(0, 1)) / 2
    return tape.gradient(total, norm.gamma), [len(STEPS)] * 2


@depends_on("_set_mask_metadata")
def penalty_inside_a_wrapper():
    dense = stock.Dense(1, "sigmoid", kernel_initializer="zeros", activity_regularizer="l1")
    wrapper = kv.layers.KeepMask(dense)
    wrapper(masked())
    return sum(wrapper.losses), 0.01 * 0.5 * len(STEPS) / len(ROWS)


@depends_on("_keras_logits")
def saturated_softmax():
    logits = np.tile(np.float32([0, 50]), (3, 5, 1))
    y = stock.Activation("softmax")(kv.layers.SequenceMask()(logits, LENGTHS))
    return kv.losses.Masked("sparse_categorical_crossentropy")(np.zeros((3, 5), "int32"), y), 50


@depends_on(
    *("_compute_sliding_window_mask", "_key_dense", "_output_dense", "_query_dense"),
    "_value_dense",
)
def window_across_a_hole():
    ours, theirs = (m.MultiHeadAttention(1, 2, sliding_window=2) for m in (kv.layers, stock))
    x, mask = ROWS[0][None], np.array([[True, False, False, True, True]])
    right = theirs(x[mask][None], x[mask][None])
    ours.build(x.shape, x.shape)
    ours.set_weights(theirs.get_weights())
    return host(ours(x, x, query_mask=mask, value_mask=mask))[mask], right[0]


@depends_on("_compute_attention", "_masked_softmax")
def attention_in_a_stream():
    x = keras.Input((None, 2))
    model = keras.Model(x, stock.MultiHeadAttention(1, 2)(x, x, use_causal_mask=True))
    stream = kv.stream(model, max_length=4)
    row = ROWS[0][None, :4]
    _, state = stream.step(row[:, :2], stream.initial_state(1))
    return stream.step(row[:, 2:], state)[0], model(row)[:, 2:]


class Scaled(keras.Layer):
    factor = 1.0

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = keras.Sequential([keras.Input((None, 2)), stock.GlobalMaxPooling1D()])

    def call(self, x):
        return self.factor * self.inner(x)


@depends_on(
    *("_assert_input_compatibility", "_functional", "_inbound_nodes", "_nodes_by_depth"),
    *("_outputs_struct", "_tracked"),
)
def converting():
    x, layer = keras.Input((None, 2)), Scaled()
    layer.factor = 3.0
    model = keras.Model(x, layer(x))
    return kv.convert(model)(kv.pad(ROWS, 9)), np.stack([3 * row.max(0) for row in ROWS])


class Centring(keras.Layer):
    def __init__(self, axis, **kwargs):
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, x):
        return x - ops.mean(x, self.axis, keepdims=True)


@depends_on("_auto_config", "_build_shapes_dict", "_parent_path", "_path", "_torch_params")
def equal_blocks():
    """These attributes do not tell blocks apart, and `axis` does."""
    model = keras.Sequential([keras.Input((None, 2)), Centring(2), Centring(2), Centring(1)])
    return valid(kv.convert(model)(kv.pad(ROWS))), np.concatenate([model(r[None])[0] for r in ROWS])


@depends_on("_keras_history")
def lost_mask():
    """Only the history of a symbol shows that it had a mask."""
    x = ops.tanh(stock.Masking()(keras.Input((None, 2))))
    return refuses(ValueError, lambda: kv.layers.GlobalAveragePooling1D()(x)), True


@depends_on("use_legacy_config")
def loading_a_legacy_file():
    with keras_option_scope(True):
        return is_loading(), True


class CentredInTraining(keras.Layer):
    def call(self, x, training=False):
        return x - ops.mean(x, axis=1, keepdims=True) if training else x


@depends_on("_call_has_training_arg")
def leak_in_training_only():
    model = keras.Sequential([keras.Input((None, 2)), CentredInTraining()])
    y = kv.convert(model)(kv.pad(ROWS, 9), training=True)
    return valid(y), np.concatenate([row - row.mean(0) for row in ROWS])


class Noisy(stock.SimpleRNNCell):
    """Its outputs are its dropout masks, which must last for a whole sequence."""

    def call(self, x, states, training=False):
        drawn = self.get_dropout_mask(x), self.get_recurrent_dropout_mask(x)
        return (drawn[0] + 3 * drawn[1]) * training + 0 * x, states


@depends_on("_dropout_mask", "_recurrent_dropout_mask")
def dropout_masks():
    x = kv.layers.SequenceMask()(np.ones((3, 5, 16), "float32"), LENGTHS)
    cell = Noisy(16, dropout=0.5, recurrent_dropout=0.5)
    y = host(kv.layers.RNN(cell, return_sequences=True, engine="fused")(x, training=True))
    return valid(y), np.repeat(y[:, 0], LENGTHS, axis=0)


class Unrolling(keras.Layer):
    def __init__(self):
        super().__init__()
        self.cell = stock.SimpleRNNCell(2, dropout=1 - 1e-6)

    def call(self, x):
        return kv.unroll(self.cell, x)[0]


@depends_on("current_call_ctx")
def inherited_training():
    return Unrolling()(masked(), training=True), 0


@depends_on("zero_output_for_mask")
def both_directions():
    """Keras' wrapper would misalign our layer's outputs, so that must refuse a mask."""
    layer = stock.Bidirectional(kv.layers.GRU(2, return_sequences=True))
    return refuses(TypeError, lambda: layer(masked())), True


def check(name):
    """Fails for a wrong result, but not for an error."""
    with renamed(name):
        model = keras.Sequential([keras.Input((None, 2)), stock.BatchNormalization()])
        model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True)
        model.test_on_batch(ROWS[0][None], ROWS[0][None])  # Keras itself still works.
        try:
            found, right = SCENARIOS[name]()
        except Exception:
            return
    assert_close(np.array(found, float), np.array(right, float), 1e-4)


def test_each_private_name_has_a_scenario():
    assert private_names() == set(SCENARIOS)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("getattr(x, '_is_frozen_here', 0) or getattr(x, '_build_shapes_dict', 0)", 1),
        ("x._build_shapes_dict = y", 1),
        ("class A:\n def _build_shapes_dict(self): ...", 1),
        ("self._build_shapes_dict = self._build_shapes_dict", 0),
    ],
)
def test_the_scan_finds_a_new_name(source, names):
    assert private_names([ast.parse(source)]) == ({"_build_shapes_dict"} if names else set())


@pytest.mark.slow
@pytest.mark.parametrize("scenario", dict.fromkeys(SCENARIOS.values()), ids=lambda f: f.__name__)
def test_each_scenario_is_right_today(scenario):
    found, right = scenario()
    assert_close(np.array(found, float), np.array(right, float), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_renamed_name_gives_the_right_result_or_an_error(name):
    check(name)


def test_a_silent_default_is_caught(monkeypatch):
    def takes_training(operation):
        return getattr(operation, "_call_has_training_arg", False)

    monkeypatch.setattr(reader, "takes_training", takes_training)
    with pytest.raises(AssertionError):
        check("_call_has_training_arg")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("_compile_config", "_compute_sliding_window_mask", "_keras_history", "_keras_logits"),
        *("_remat_mode", "current_call_ctx", "use_legacy_config", "zero_output_for_mask"),
    ],
)
def test_without_its_check_a_name_would_fail_silently(name, monkeypatch):
    monkeypatch.setattr(assumptions, "_names", lambda _: assumptions.ASSUMPTIONS)
    with pytest.raises(AssertionError):
        check(name)
