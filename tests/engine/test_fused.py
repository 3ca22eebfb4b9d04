"""The fused engine against each row run alone, step by step, through stock Keras cells."""

import functools

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, host, randomize, sequences
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from keras.layers import GRUCell, LSTMCell, SimpleRNNCell

import keras_varlen as kv
from keras_varlen._backend import native, xla
from keras_varlen._engine.recurrent import fused
from keras_varlen._engine.recurrent.fused import lanes, rows
from keras_varlen._engine.recurrent.fused.kernels import KerasKernels
from keras_varlen._engine.recurrent.fused.recurrence import BatchSteps, Operands

CELLS = {
    "lstm": lambda **kw: LSTMCell(3, **kw),
    "gru": lambda **kw: GRUCell(3, **kw),
    "gru-reset-before": lambda **kw: GRUCell(3, reset_after=False, **kw),
    "simple": lambda **kw: SimpleRNNCell(3, **kw),
}


def built(cell):
    cell.build((None, 2))
    randomize(cell)
    return cell


def row_by_row(cell, x, mask, state, reverse):
    outputs, states = [], []
    for row, valid in enumerate(mask):
        row_state = [s[row : row + 1] for s in state]
        row_outputs = [ops.zeros((1, cell.units))] * len(valid)
        for t in np.flatnonzero(valid)[:: -1 if reverse else 1].tolist():
            row_outputs[t], row_state = cell(x[row : row + 1, t], row_state)
        outputs.append(ops.stack(row_outputs, axis=1))
        states.append(row_state)
    return ops.concatenate(outputs), [ops.concatenate(s) for s in zip(*states, strict=True)]


def results_and_gradients(function, cell, x, seed=0):
    """Runs `function(x, state)` from a random state, with random cotangents."""
    rng = np.random.default_rng(seed)

    def noise(like):
        return ops.convert_to_tensor(rng.normal(size=like.shape).astype("float32"))

    def loss(inputs):
        y, state = function(*inputs)
        return sum(ops.sum(ops.cast(r, "float32") * noise(r)) for r in (y, *state)), (y, state)

    state = [noise(s) for s in cell.get_initial_state(len(x))]
    return native.differentiate(loss, (ops.convert_to_tensor(x), state), cell.trainable_weights)


def compare(cell, mask, reverse=False, seed=0, engine="fused"):
    x = np.random.default_rng(seed).normal(size=(*mask.shape, 2)).astype("float32")
    x[~mask] = np.nan

    def ours(x, state):
        return kv.unroll(cell, x, mask=mask, initial_state=state, reverse=reverse, engine=engine)

    def reference(x, state):
        return row_by_row(cell, x, mask, state, reverse)

    actual, expected = (results_and_gradients(f, cell, x) for f in (ours, reference))
    assert_close(actual[0], expected[0], 1e-5)
    assert_close(actual[1:], expected[1:], 1e-4)


@st.composite
def masks(draw, batch, time):
    """Rows that are mostly short, so that every number of lanes gets its turn."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    density = rng.random((draw(batch), 1)) ** draw(st.sampled_from([0, 0.5, 2, 6, 30]))
    mask = rng.random((len(density), draw(time))) < density
    mask[rng.integers(len(mask))] |= draw(st.booleans())
    side = draw(st.sampled_from(["right", "left", "holes"]))
    return mask if side == "holes" else np.sort(mask)[:, :: -1 if side == "right" else 1].copy()


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a small batch span many chunks, on few lanes."""
    monkeypatch.setattr(lanes, "_CHUNK_STEPS", (2, 2))
    monkeypatch.setattr(lanes, "_FEW_LANES", 1)
    monkeypatch.setattr(fused, "_kernels", functools.cache(KerasKernels))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.jax) if n == "gru" else n for n in CELLS]
)
def test_equals_rows_alone(name, small_chunks):
    cell = built(CELLS[name]())
    examples, sizes = 10, (st.integers(9, 16), st.integers(1, 14))
    if BACKEND == "jax":  # It compiles the whole pass for each shape, so its sample has one.
        examples, sizes = 3, (st.just(9), st.just(7))

    @settings(max_examples=examples)
    @given(masks(*sizes), st.booleans(), st.integers(0, 99))
    def run(mask, reverse, seed):
        compare(cell, mask, reverse, seed)

    run()


def test_inference_on_long_rows_with_saturated_gates():
    (x, lengths), options = kv.pad(sequences([70] * 31 + [41])), {"return_sequences": True}
    ours, stock = kv.layers.LSTM(64, **options), keras.layers.LSTM(64, **options)
    x[:, ::7] *= 100
    y = ours(x, valid_length=lengths)
    stock.build(x.shape)
    stock.set_weights(ours.get_weights())
    expected = host(stock(x))
    expected[-1, 41:] = 0
    assert_close(y, expected)


def planned(mask, reverse=False, count=None, units=256, full=0):
    """The schedule of an LSTM, on its own choice of lanes unless given."""
    batch = BatchSteps.of(ops.convert_to_tensor(mask), [reverse], full)
    state, kernel = ops.zeros((len(mask), units)), ops.zeros((units, 4 * units))
    operands = Operands((), (state, state), (), (kernel, kernel))

    def plan(count):
        return host(lanes.schedule(batch, operands, count))

    return plan(count) if count else lanes.with_lanes(plan, batch, operands, True)


@settings(max_examples=200)
@given(masks(st.integers(1, 40), st.integers(1, 30)), st.booleans(), st.integers(1, 40))
def test_schedule_runs_each_valid_step_once_and_in_order(mask, reverse, count):
    time, plan = mask.shape[1], planned(mask, reverse, count)
    source = plan.source.reshape(-1, count)
    assert (source[plan.steps :] == -1).all()
    assert (plan.source[plan.chunks :] == -1).all()
    assert (source >= 0).sum() == mask.sum()
    np.testing.assert_array_equal(source.ravel()[plan.slot[mask]], np.flatnonzero(mask))
    for row, valid in enumerate(mask):
        step, lane = np.nonzero(source // time == row)
        assert (np.diff(step) > 0).all()
        expected = np.flatnonzero(valid)[:: -1 if reverse else 1]
        np.testing.assert_array_equal(source[step, lane] % time, expected)


@pytest.mark.tensorflow
@pytest.mark.parametrize("others", [2, 20, 100])
def test_work_follows_the_real_steps(others):
    lengths = np.array([100] + [others] * 63)
    plan = planned(np.arange(400) < lengths[:, None])
    assert plan.source.shape[2] * plan.steps < (1.8 if others == 2 else 1.25) * lengths.sum()


@pytest.mark.tensorflow
def test_a_short_batch_takes_the_lanes_of_a_full_one():
    shapes = {planned(np.ones((n, 9), bool), units=32, full=48).source.shape[1:] for n in (1, 47)}
    assert shapes == {planned(np.ones((48, 9), bool), units=32).source.shape[1:]}


LENGTHS = np.array([9, 1, 0, 4, 2, 2, 1])
MASK = np.arange(9) < LENGTHS[:, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: LSTMCell(3, "softmax", "hard_sigmoid", use_bias=False),
        lambda: GRUCell(3, lambda x: ops.sin(x), use_bias=False),
    ],
)
def test_any_activation_and_no_bias(make):
    compare(built(make()), MASK)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rates"),
    [*((name, (0.3, 0.4)) for name in CELLS), ("lstm", (0.3, 0))],
)
@pytest.mark.jax
def test_dropout_equals_that_of_the_stock_layer(name, rates):
    x = np.random.default_rng(0).normal(size=(7, 9, 2)).astype("float32")

    def run(layer_class, **kwargs):
        cell = built(CELLS[name](dropout=rates[0], recurrent_dropout=rates[1], seed=3))
        layer = layer_class(cell, return_sequences=True, return_state=True, **kwargs)

        def call(x, state):
            y, *state = layer(x, initial_state=state, mask=MASK, training=True)
            return y, state

        return results_and_gradients(call, cell, x)

    expected = run(keras.layers.RNN, zero_output_for_mask=True)
    assert_close(run(kv.layers.RNN, engine="fused"), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "significant_bits"), [("float16", 11), ("bfloat16", 8)])
@pytest.mark.jax
def test_mixed_precision_is_close_to_float32(name, significant_bits):
    x = np.random.default_rng(0).normal(size=(7, 9, 2)).astype("float32")

    def run(dtype):
        cell = built(LSTMCell(3, dtype=dtype))
        return results_and_gradients(
            lambda x, state: kv.unroll(cell, x, LENGTHS, initial_state=state, engine="fused"),
            cell,
            x,
        )

    mixed = run(f"mixed_{name}")
    assert keras.backend.standardize_dtype(mixed[0][0].dtype) == name
    # A rounding errs by at most 2**-bits of its value, and each step rounds the state anew.
    bound = LENGTHS.max() * 2.0**-significant_bits
    for actual, expected in zip(
        *map(keras.tree.flatten, host((mixed, run("float32")))), strict=True
    ):
        assert np.abs(actual - expected).max() <= bound * np.abs(expected).max()


@pytest.mark.parametrize("name", [pytest.param("lstm", marks=pytest.mark.jax), "gru"])
def test_accelerator_schedule(name, monkeypatch):
    monkeypatch.setattr(native, "on_accelerator", lambda: True)
    mask = np.random.default_rng(0).random((3, 21)) < [[0.95], [0], [0.3]]
    mask[:, :2] = False  # No row starts at the first step.
    compare(built(CELLS[name]()), mask, reverse=name == "lstm")


@pytest.mark.slow
@pytest.mark.jax
def test_accelerator_schedule_with_dropout_under_xla(monkeypatch):
    monkeypatch.setattr(native, "on_accelerator", lambda: True)
    monkeypatch.setattr(rows, "_GROUP", 3)
    x, lengths = kv.pad(sequences([19, 0, 7], features=2), np.nan)

    def run(engine):
        cell = built(GRUCell(3, dropout=0.3, recurrent_dropout=0.3, seed=1))

        def call(x, state):
            options = {"initial_state": state, "reverse": True, "training": True}
            return kv.unroll(cell, x, lengths, engine=engine, **options)

        return xla.jit(lambda: results_and_gradients(call, cell, x))()

    assert_close(run("fused"), run("loop"), 1e-4)


@pytest.mark.tensorflow
def test_accelerator_groups_have_few_sizes_and_suit_short_input():
    sizes = {time: rows.Rows.for_width(time).group for time in range(1, 99)}
    assert set(sizes.values()) == {1, 4, 16}
    assert [sizes[time] for time in (1, 3, 50)] == [1, 4, 16]


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("lstm", marks=pytest.mark.jax), "gru-reset-before"])
def test_compiled_as_one_program_for_all_lengths(name, small_chunks):
    """There inference chooses between two numbers of lanes, and training has one."""
    cell, rng = built(CELLS[name]()), np.random.default_rng(0)
    x = rng.normal(size=(16, 20, 2)).astype("float32")

    def compiled(engine):
        def run(mask):
            def call(x, state):
                return kv.unroll(cell, x, mask=mask, initial_state=state, engine=engine)

            return call(x, None), results_and_gradients(call, cell, x)

        return xla.jit(run)

    ours, loop = compiled("fused"), compiled("loop")
    for lengths in ([20] * 16, [20, *[9] * 15], [20, *[3] * 15], [20, 1, 2, *[0] * 13], [0] * 16):
        mask = ops.convert_to_tensor(rng.permuted(np.arange(20) < np.c_[lengths], axis=1))
        assert_close(ours(mask), loop(mask), 1e-4)
