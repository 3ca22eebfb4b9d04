"""Any cell on the fused schedule, against the cell itself called row by row and step by step."""

from unittest import mock

import keras
import numpy as np
import pytest
from helpers import BACKEND, NestedCell, NormalizingCell, assert_close, host, marked, randomize
from keras import ops, tree
from keras.layers import Dense, GRUCell, LSTMCell

import keras_varlen as kv
from keras_varlen._backend import native, xla
from keras_varlen._engine.recurrent.fused import lanes, rows

# Two lanes serve these rows, one of which is cut in two. With `ONE_ROW` there is one lane.
MASK = np.array([[1, 0, 1, 1, 1], [0, 0, 0, 0, 0], [0, 0, 1, 1, 0], [1, 1, 1, 0, 0]], bool)
ONE_ROW = np.ones((1, 2, 2), "float32")


class Uneven(keras.Layer):
    """States of two shapes, ids beside floats, a constant, and a norm that zeros would break."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.table = NormalizingCell(), keras.layers.Embedding(3, 2)
        self.scale = 1.0

    def build(self, input_shape):
        self.inner.build((None, 2))
        self.table.build(None)

    def get_initial_state(self, batch_size=None):
        return [ops.zeros((batch_size, 2)), ops.ones((batch_size, 2, 3))]

    def call(self, inputs, states, constants):
        y, [h] = self.inner(inputs["x"] * constants, [states[0] + self.table(inputs["ids"])])
        memory = states[1] / ops.norm(states[1], axis=2, keepdims=True) + ops.expand_dims(h, 2)
        return {"y": y * self.scale, "best": ops.argmax(y, 1)}, [h, memory]


def noise(*shape, seed=0):
    return ops.convert_to_tensor(np.random.default_rng(seed).normal(size=shape).astype("float32"))


def spoilt(mask=MASK):
    return ops.where(mask[..., None], noise(*mask.shape, 2), np.nan)


def with_gradients(function, inputs, cell):
    def loss(inputs):
        results = function(*inputs)
        floats = [y for y in tree.flatten(results) if "float" in str(y.dtype)]
        return sum(ops.sum(y * noise(*y.shape, seed=1)) for y in floats), results

    return native.differentiate(loss, inputs, cell.trainable_weights)


def by_hand(step, inputs, state, reverse=False):
    """Unrolls `step(row, inputs, state)` on each row's valid steps."""
    found = []
    for row, valid in enumerate(MASK):
        own, outputs = tree.map_structure(lambda s, row=row: s[row : row + 1], state), {}
        for t in np.flatnonzero(valid)[:: -1 if reverse else 1].tolist():
            x = tree.map_structure(lambda x, at=(slice(row, row + 1), t): x[at], inputs)
            outputs[t], own = step(row, x, own)
            blank = tree.map_structure(ops.zeros_like, outputs[t])
        steps = [outputs.get(t, blank) for t in range(len(valid))]
        found.append((tree.map_structure(lambda *y: ops.stack(y, 1), *steps), own))
    return tree.map_structure(lambda *parts: ops.concatenate(parts), *found)


@pytest.mark.jax
@pytest.mark.oldest
@pytest.mark.slow
@pytest.mark.parametrize("on_accelerator", [False, True])
def test_nested_inputs_unequal_states_and_constants(on_accelerator, monkeypatch):
    monkeypatch.setattr(lanes, "_CHUNK_STEPS", (2, 2))  # Several chunks
    monkeypatch.setattr(lanes, "_FEW_LANES", 2)
    monkeypatch.setattr(rows, "_GROUP", 2)
    monkeypatch.setattr(native, "on_accelerator", lambda: on_accelerator)
    cell, ids = Uneven(), ops.convert_to_tensor(np.where(MASK, np.arange(5) % 3, 99))
    cell.build(None)
    randomize(cell)
    inputs = spoilt(), [noise(4, 2), noise(4, 2, 3)], noise(4, 2, seed=2)

    def fused(x, state, constants):
        options = {"initial_state": state, "constants": constants, "reverse": True}
        return kv.unroll(cell, {"x": x, "ids": ids}, mask=MASK, engine="fused", **options)

    def reference(x, state, constants):
        def step(row, x, state):
            return cell(x, state, constants=constants[row : row + 1])

        return by_hand(step, {"x": x, "ids": ids}, state, reverse=True)

    assert_close(*(with_gradients(f, inputs, cell) for f in (fused, reference)), 1e-4)


@pytest.mark.slow
def test_attention_over_a_variationally_dropped_cell():
    def run(engine):
        inner = GRUCell(2, dropout=0.3, seed=1)
        cell = kv.cells.VariationalDropoutCell(inner, recurrent_dropout=0.3, seed=2)
        cell = kv.cells.AttentionCell(cell, score="additive", return_alignments=True)
        cell.attend(noise(4, 3, 2))
        cell.build((None, 2))
        randomize(cell)

        def call(x, memory):
            state = cell.attend(memory, [3, 1, 0, 2])
            return cell.unroll(x, mask=MASK, initial_state=state, training=True, engine=engine)[0]

        return with_gradients(call, (spoilt(), noise(4, 3, 2)), cell)

    assert_close(run("fused"), run("loop"), 1e-4)


class Products(keras.Layer):
    """Only the first of its products is one of the input and a weight as they are."""

    state_size = 2

    def build(self, input_shape):
        self.w = self.add_weight(shape=(2, 2))

    def call(self, x, states):
        pairs = (x, self.w), (x, ops.transpose(self.w)), (x * x, self.w), (states[0], self.w)
        h = ops.tanh(sum(n * ops.matmul(*pair) for n, pair in enumerate(pairs, 1)) / 9)
        return h, [h]


@pytest.mark.oldest
@pytest.mark.parametrize("on_accelerator", marked([False, True], jax=[False]))
def test_inference_projects_the_inputs_of_a_chunk_at_once(on_accelerator, monkeypatch):
    monkeypatch.setattr(native, "on_accelerator", lambda: on_accelerator)
    monkeypatch.setattr(xla, "given_products", mock.Mock(wraps=xla.given_products))
    cell, state = Products(), [noise(4, 2)]
    found = kv.unroll(cell, spoilt(), mask=MASK, initial_state=state, engine="fused")
    assert_close(found, by_hand(lambda _, x, state: cell(x, state), spoilt(), state))
    assert list(xla.given_products.call_args.args[2]) == [(0, 2)]


class Decay(keras.Layer):
    """`h = w * (h + x)`, with dropout on `x`."""

    state_size = 64

    def build(self, input_shape):
        self.w = self.add_weight(shape=(), initializer="ones")
        self.dropout = keras.layers.Dropout(0.5, seed=0)

    def call(self, inputs, states, training=False):
        h = self.w * (
            states[0] + self.dropout(inputs * ops.ones_like(states[0]), training=training)
        )
        return h, [h]


@pytest.mark.jax
@pytest.mark.slow
def test_the_gradient_sees_the_noise_of_the_forward_pass():
    cell, lengths = kv.cells.ZoneoutCell(Decay(), 1e-9, seed=1), np.array([4, 1, 2])
    cell.build((None, 1))

    def loss(x):
        y, _ = cell.unroll(x, lengths, training=True, engine="fused")
        return ops.sum(y), y

    def call():
        return host(native.differentiate(loss, ops.ones((3, 4, 1)), cell.trainable_weights))

    y, d_x, [d_w] = call()
    later = np.maximum(lengths[:, None] - np.arange(4), 0)[..., None]  # Outputs that a step reaches
    kept = np.diff(y, axis=1, prepend=0) * (later > 0)
    assert set(np.unique(kept)) == {0, 2}
    assert len(np.unique(kept[later[..., 0] > 0], axis=0)) == lengths.sum()
    assert_close(d_x, (kept * later).sum(2, keepdims=True))
    assert_close(d_w, (kept * later * (later + 1) / 2).sum())
    if BACKEND == "tensorflow":  # On JAX, `differentiate` keeps the seeds as they are.
        assert (call()[0] != y).any()


@pytest.mark.jax
@pytest.mark.slow
def test_auto_compiles_a_users_cell_in_a_graph_and_keeps_its_second_derivative():
    cell = kv.cells.ZoneoutCell(keras.layers.SimpleRNNCell(1, kernel_initializer="ones"), 0.5, 0.5)
    cell.build((None, 1))
    assert {c.engine for c in kv.which_engine(cell.unroll, np.ones((1, 1, 1)))} == {"fused"}

    def first(x):
        return native.differentiate(lambda x: (ops.sum(cell.unroll(x)[0]), x), x, [])[1]

    def second(x):
        return native.differentiate(lambda x: (ops.sum(first(x)), x), x, [])[1]

    if BACKEND == "tensorflow":
        import tensorflow as tf

        graph = tf.function(second, autograph=False)
    else:
        graph = xla.jit(second)
    assert_close(graph(ops.full((1, 1, 1), 0.5)), -np.tanh(0.5) / np.cosh(0.5) ** 2)


def test_a_changed_attribute_is_not_served_from_the_cache():
    cell, inputs = Uneven(), {"x": ONE_ROW, "ids": np.zeros((1, 2), "int32")}

    def call():
        return kv.unroll(cell, inputs, constants=ONE_ROW[:, 0], engine="fused")[0]["y"]

    before, cell.scale = call(), 2.0
    assert_close(call(), 2 * before)


def test_an_integer_state():
    inputs = {"a": ONE_ROW, "b": np.array([[2, 3]], "float32")}
    _, state = kv.unroll(NestedCell(), inputs, engine="fused")
    assert [host(s).tolist() for s in state["totals"]] == [[[5, 5]], [2]]


class AddsLoss(keras.Layer):
    def call(self, x):
        self.add_loss(ops.sum(x))
        return x


class Custom(keras.Layer):
    state_size = 2

    def __init__(self, change):
        super().__init__()
        self.change = change

    def call(self, inputs, states, training=False):
        h = states[0] + self.change(inputs)
        return h, [h]


@pytest.mark.jax
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: lambda x: x - ops.mean(x, axis=0), "depend on the other rows"),
        (lambda: lambda x: x / ops.max(x), "depend on the other rows"),
        (lambda: lambda x: ops.where(ops.max(x) > 50, x / ops.max(x), x), "the other rows"),
        (lambda: lambda x: x + keras.random.uniform(ops.shape(x), seed=5), "a fixed seed"),
        (keras.layers.BatchNormalization, "updates .*moving_mean"),
        (lambda: Dense(2, activity_regularizer="l2"), "adds a loss"),
        (lambda: lambda x: x + np.ones((4, 2), "float32"), "does not run on 3 rows"),
    ],
)
def test_a_cell_that_must_stay_on_the_loop_says_why(change, reason):
    layer, x = kv.layers.RNN(Custom(change()), engine="fused"), np.ones((4, 2, 2), "float32")
    layer.cell(x[:, 0], [x[:, 0]])
    with pytest.raises(ValueError, match=reason):
        kv.unroll(layer.cell, x, training=True, engine="fused")
    assert [c.engine for c in kv.which_engine(kv.unroll, layer.cell, x, training=True)] == ["loop"]


@pytest.mark.parametrize(
    ("change", "total"),
    [
        (keras.layers.BatchNormalization, "statistics"),
        (lambda: Dense(2, activity_regularizer="l2"), "activity penalty"),
        (lambda: AddsLoss(), "loss"),
    ],
)
def test_a_cell_that_would_count_padding_is_refused(change, total):
    with pytest.raises(ValueError, match=f"Padding would enter the {total}"):
        kv.unroll(Custom(change()), np.ones((2, 12, 2), "float32"), [2, 2], training=True)


@pytest.mark.jax
def test_a_tensor_that_a_cell_holds_keeps_its_gradient():
    cell = Custom(None)

    def loss(offset):
        cell.change = lambda x: x + offset
        return ops.sum(kv.unroll(cell, ONE_ROW * offset)[0]), offset

    gradient = xla.jit(lambda offset: native.differentiate(loss, offset, [])[1])
    assert_close(gradient(ops.ones(())), 2 * 2 * (1 + 2))


@pytest.mark.jax
@pytest.mark.slow
def test_mixed_precision_in_fit(policy):
    policy("mixed_bfloat16")
    data = [np.full((n, 2), n / 4, "float32") for n in (1, 3)]

    def train(engine):
        cell = kv.cells.VariationalDropoutCell(LSTMCell(2), recurrent_dropout=0.2, seed=0)
        model = keras.Sequential([kv.layers.SequenceMask(), kv.layers.RNN(cell, engine=engine)])
        model(kv.pad(data))
        randomize(model)
        model.compile(keras.optimizers.SGD(1.0), "mse")
        before = model.get_weights()
        model.train_on_batch(kv.pad(data, np.nan), np.ones((2, 2)))
        return [after - start for after, start in zip(model.get_weights(), before, strict=True)]

    for actual, expected in zip(train("auto"), train("loop"), strict=True):
        assert np.abs(actual - expected).max() <= 4 * 3 * 2.0**-8 * np.abs(expected).max()
