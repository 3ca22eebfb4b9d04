"""Several sequences in one row, against stock Keras on each segment alone."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, SumCell, assert_close, host, marked, randomize, register
from keras import ops, tree
from keras.layers import GRUCell, LSTMCell, SimpleRNNCell

import keras_varlen as kv
from keras_varlen import cells, layers
from keras_varlen._backend import native, xla
from keras_varlen._engine.recurrent.fused import lanes, rows

# `R` is a reset and `.` another valid step. `-` is padding, and `x` padding with a flag.
STEPS = np.array([list(row) for row in ("..R.RR", "x-R.x.", "--x---", ".x.R.-")])
MASK, RESETS = np.isin(STEPS, [".", "R"]), np.isin(STEPS, ["R", "x"])
BOTH = {"return_sequences": True, "return_state": True}
WAYS = ["loop"] if BACKEND == "torch" else ["loop", "lanes", "rows"]


def noise(*shape, seed=0):
    return ops.convert_to_tensor(np.random.default_rng(seed).normal(size=shape).astype("float32"))


def spoilt(*features):
    return ops.where(MASK.reshape(4, 6, *[1] * len(features)), noise(4, 6, *features), np.nan)


def segments(row):
    """The steps of each segment. The first, which continues the given state, may have none."""
    steps = np.flatnonzero(MASK[row])
    return [part.tolist() for part in np.split(steps, np.flatnonzero(RESETS[row, steps]))]


def one_by_one(run, x, state):
    """Calls `run(steps, state or None)`, which gives outputs and a state, on each segment."""
    found = []
    for row in range(len(MASK)):
        last, outputs = [s[row : row + 1] for s in state], {}
        for index, steps in enumerate(segments(row)):
            if steps:
                y, last = run(ops.take(x[row : row + 1], steps, 1), None if index else last)
                outputs |= zip(steps, ops.unstack(y, axis=1), strict=True)
                blank = ops.zeros_like(y[:, 0])
        y = ops.stack([outputs.get(t, blank) for t in range(MASK.shape[1])], 1)
        found.append([y, *tree.flatten(last)])
    return [ops.concatenate(parts) for parts in zip(*found, strict=True)]


def with_gradients(function, inputs, weights):
    def loss(inputs):
        results = tree.flatten(function(*inputs))
        return sum(ops.sum(y * noise(*y.shape, seed=1)) for y in results), results

    return native.differentiate(loss, inputs, weights)


def engine_for(way, monkeypatch):
    monkeypatch.setattr(lanes, "_CHUNK_STEPS", (2, 2))  # Several chunks, and a row cut in two
    monkeypatch.setattr(lanes, "_FEW_LANES", 2)
    monkeypatch.setattr(rows, "_GROUP", 2)
    monkeypatch.setattr(native, "on_accelerator", lambda: way == "rows")
    return "loop" if way == "loop" else "fused"


@register
class LearnedStart(GRUCell):
    def build(self, input_shape):
        super().build(input_shape)
        self.start = self.add_weight(shape=(1, self.units))

    def get_initial_state(self, batch_size=None):
        return [ops.tile(self.start, (batch_size, 1))]


CELLS = {
    "LSTM": lambda: LSTMCell(2),
    "GRU": lambda: GRUCell(2, reset_after=False),
    "learned": lambda: LearnedStart(2),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", marked(CELLS, torch=["learned"]))
def test_both_directions_give_each_segment_its_own_results(name, way, monkeypatch):
    engine = engine_for(way, monkeypatch)
    ours = layers.Bidirectional(layers.RNN(CELLS[name](), engine=engine, **BOTH))
    stock = keras.layers.Bidirectional(keras.layers.RNN(CELLS[name](), unroll=True, **BOTH))
    for layer in (ours, stock):
        layer.build((None, 6, 3))
        randomize(layer)
    inputs = spoilt(3), [noise(4, 2, seed=n) for n in range(4 if name == "LSTM" else 2)]

    def together(x, state):
        return ours(x, initial_state=state, mask=MASK, resets=RESETS)

    def segment(x, state):
        y, *last = stock(x, initial_state=state)
        return y, last

    assert_close(
        with_gradients(together, inputs, ours.trainable_weights),
        with_gradients(lambda *given: one_by_one(segment, *given), inputs, stock.trainable_weights),
        1e-4,
    )


class StartsAtOne(cells.ResidualCell):
    def get_initial_state(self, batch_size=None):
        return [s + 1 for s in super().get_initial_state(batch_size)]


def by_steps(cell, x, state):
    outputs = []
    for step in ops.unstack(x, axis=1):
        y, state = cell(step, state)
        outputs.append(y)
    return ops.stack(outputs, 1), state


@pytest.mark.slow
@pytest.mark.parametrize("way", marked(WAYS[:2], jax=["lanes"]))
def test_each_cell_of_a_stack_starts_from_what_the_outermost_says(way, monkeypatch):
    zoned = cells.ZoneoutCell(LearnedStart(3), 0.3, 0.4)
    cell = cells.StackedCell([zoned, cells.DropoutCell(0.5), StartsAtOne(SimpleRNNCell(3))])
    cell.build((None, 3))
    randomize(cell)
    options = {"mask": MASK.T, "resets": RESETS.T, "engine": engine_for(way, monkeypatch)}
    inputs, own = (spoilt(3), [noise(4, 3, seed=n) for n in range(3)]), cell.get_initial_state

    def together(x, state):
        y, state = cell.unroll(
            ops.swapaxes(x, 0, 1), initial_state=state, time_major=True, **options
        )
        return ops.swapaxes(y, 0, 1), state

    def segment(x, state):
        return by_steps(cell, x, state or own(1))

    assert_close(
        with_gradients(together, inputs, cell.trainable_weights),
        with_gradients(lambda *given: one_by_one(segment, *given), inputs, cell.trainable_weights),
        1e-4,
    )


def test_attention_keeps_its_memory_and_forgets_the_rest():
    cell, x = cells.AttentionCell(GRUCell(2)), noise(2, 4, 3)
    first, later = (
        cell.attend(noise(2, 3, 2), [3, 1], initial_state=h) for h in (noise(2, 2), None)
    )
    y, _ = cell.unroll(x, initial_state=first, resets=[[False, False, True, False]] * 2)
    expected = by_steps(cell, x[:, :2], first)[0], by_steps(cell, x[:, 2:], later)[0]
    assert_close(y, ops.concatenate(expected, 1))


@pytest.mark.parametrize("way", WAYS)
def test_a_nan_stays_in_its_segment(way, monkeypatch):
    cell = SimpleRNNCell(1, None, kernel_initializer="ones", recurrent_initializer="ones")
    cell.build((None, 1))
    x, resets = ops.convert_to_tensor([[[1.0], [np.nan], [2], [3]]]), [[False, True, True, False]]
    y, _ = kv.unroll(cell, x, resets=resets, engine=engine_for(way, monkeypatch))
    np.testing.assert_array_equal(host(y).ravel(), [1, np.nan, 2, 5])


@pytest.mark.parametrize("stack", [False, True])
def test_the_last_output_is_that_of_the_last_segment(stack):
    x, resets = (
        np.array([[[1], [2], [4], [8], [np.nan]]], "float32"),
        np.array([[0, 0, 1, 0, 1]]) > 0,
    )

    def run(**options):
        cell = cells.ZoneoutCell(SumCell()) if stack else SumCell()
        return layers.RNN(cell, **options)(x, valid_length=[4], resets=resets)

    assert_close((run(), run(go_backwards=True)), (12, 12))
    assert_close(run(go_backwards=True, return_sequences=True)[0, :, 0], [8, 12, 2, 3, 0])


@pytest.mark.portable
def test_a_stateful_layer_carries_the_last_segment_over():
    layer = layers.Bidirectional(keras.layers.RNN(SumCell(), stateful=True, return_sequences=True))
    x, resets = keras.Input(batch_shape=(1, 2, 1)), keras.Input(batch_shape=(1, 2), dtype="bool")
    model, x = keras.Model([x, resets], layer(x, resets=resets)), np.tile([[1.0], [2]], (3, 1, 1))
    y = model.predict([x, np.array([[0, 1], [0, 0], [1, 0]], bool)], batch_size=1, verbose=0)
    assert_close(y, [[[1, 1], [2, 2]], [[3, 5], [5, 4]], [[1, 3], [3, 2]]])


def test_a_convolutional_lstm():
    ours, stock = layers.ConvLSTM1D(2, 2, **BOTH), keras.layers.ConvLSTM1D(2, 2, **BOTH)
    x, start = noise(1, 3, 3, 1), [noise(1, 2, 2)] * 2
    y, *state = ours(x, initial_state=start, resets=[[False, True, False]])
    stock.build(x.shape)
    stock.set_weights(ours.get_weights())
    assert_close([y[:, 1:], *state], stock(x[:, 1:]))


@pytest.mark.portable
@pytest.mark.oldest
def test_a_functional_model_takes_flags_and_is_saved(tmp_path):
    x, start = keras.Input((None, 1)), keras.Input((1,))
    lengths, resets = keras.Input((), dtype="int32"), keras.Input((None,), dtype="bool")
    y = layers.SequenceMask()(x, lengths)
    y = layers.RNN(SumCell(), return_sequences=True)(y, initial_state=[start], resets=resets)
    y = layers.SequenceLast()(layers.RNN(SumCell(), return_sequences=True)(y, resets=resets))
    keras.Model([x, lengths, resets, start], y).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    flags = np.array([[0, 1, 0], [0, 0, 1]], bool)
    inputs = [np.ones((2, 3, 1)), np.array([3, 2]), flags, np.full((2, 1), 10.0)]
    assert_close(model.predict_on_batch(inputs), [[1 + 2], [11 + 12]])


@pytest.mark.jax
@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="It compiles nothing.")
def test_new_flags_are_the_same_program():
    layer, x = layers.Bidirectional(layers.GRU(2, return_sequences=True)), spoilt(3)
    layer.build(x.shape)
    compiled = xla.jit(lambda x, mask, resets: layer(x, mask=mask, resets=resets))
    first, second = (
        xla.program(compiled, x, *map(ops.convert_to_tensor, (MASK, flags)))
        for flags in (RESETS, ~RESETS)
    )
    assert first == second


@pytest.mark.parametrize("shape", [(0, 2), (2, 0)])
def test_empty_axes(shape):
    layer = layers.Bidirectional(layers.RNN(LearnedStart(2), return_sequences=True))
    assert layer(np.ones((*shape, 3)), resets=np.ones(shape, bool)).shape == (*shape, 4)


@pytest.mark.parametrize(
    "resets", [np.ones((2, 3), int), np.ones(2, bool), np.ones((1, 3), bool), np.ones((3, 2), bool)]
)
def test_wrong_flags_are_refused(resets):
    with pytest.raises(ValueError, match="`resets` must"):
        layers.GRU(2)(np.ones((2, 3, 1)), resets=resets)
    symbol = keras.KerasTensor(resets.shape, resets.dtype.name)
    with pytest.raises(ValueError, match="`resets` must"):
        layers.GRU(2)(keras.KerasTensor((2, 3, 1)), resets=symbol)


@pytest.mark.torch
@pytest.mark.skipif(BACKEND != "torch", reason="Only torch has a vendor's kernel on a CPU.")
def test_the_vendor_has_no_resets():
    x, resets = np.ones((2, 3, 1)), np.ones((2, 3), bool)
    [choice] = kv.which_engine(layers.LSTM(2), x, resets=resets)
    assert choice.engine == "loop"
    assert "has no resets" in choice.reason
    with pytest.raises(ValueError, match="has no resets"):
        layers.LSTM(2, engine="vendor")(x, resets=resets)
