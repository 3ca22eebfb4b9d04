"""Values for each row that every step sees, against those values joined to each step."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, host, mask_of, randomize, register, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen import cells
from keras_varlen._backend import native

X, LENGTHS = kv.pad(sequences([3, 0, 2], 2), np.nan)
AGES = np.array([[0.5], [np.nan], [-1.0]], "float32")


@register
class ScaleCell(keras.Layer):
    """`h = h + x * constants`."""

    state_size = 2

    def call(self, inputs, states, constants):
        h = states[0] + inputs[:, :2] * constants
        return h, [h]


@register
class LazyCell(keras.Layer):
    """A simple recurrent cell on the input joined with `constants["age"]`."""

    state_size = 2

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(2, "tanh")

    def call(self, inputs, states, constants):
        h = self.dense(ops.concatenate([inputs, constants["age"], states[0]], axis=1))
        return h, [h]


@register
class HalfBuiltCell(LazyCell):
    def build(self, input_shape):
        pass


@register
class BuiltCell(LazyCell):
    def build(self, input_shape, constants_shape):
        self.dense.build((None, input_shape[1] + constants_shape["age"][1] + 2))


class FixedCell(keras.Layer):
    """`ScaleCell` for one row, whose constant it holds itself."""

    state_size = 2
    scale = 0.0

    def call(self, inputs, states):
        h = states[0] + inputs[:, :2] * FixedCell.scale
        return h, [h]


def stock_rows(weights, backwards=False):
    """What a `LazyCell` with these weights gives on the rows that are not empty."""
    kernel, bias = weights
    stock = keras.layers.SimpleRNN(2, return_sequences=True, go_backwards=backwards)
    stock.build((None, None, 3))
    stock.set_weights([kernel[:3], kernel[3:], bias])
    rows = [np.c_[X[i, : LENGTHS[i]], AGES[[i] * LENGTHS[i]]] for i in (0, 2)]
    return np.concatenate([host(stock(row[None]))[0, :: -1 if backwards else 1] for row in rows])


def gru():
    return keras.layers.GRUCell(2)


COMPOSITES = {
    "stack": lambda make: cells.StackedCell([gru(), cells.DropoutCell(0.5), make()]),
    "stock stack": lambda make: cells.ResidualCell(keras.layers.StackedRNNCells([gru(), make()])),
    "bidirectional": lambda make: cells.BidirectionalCell(gru(), make()),
    "noise": lambda make: cells.VariationalDropoutCell(cells.ZoneoutCell(make(), 0.2, 0.3), 0.5),
    "attention": lambda make: cells.AttentionCell(make(), 2),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_constants_reach_the_cells_inside_others(name):
    ours, fixed = COMPOSITES[name](ScaleCell), COMPOSITES[name](FixedCell)

    def start(cell, rows):
        return cell.attend(np.ones((rows, 2, 2), "float32")) if name == "attention" else None

    def run(cell, x, *args, **options):
        return cell.unroll(x, *args, initial_state=start(cell, len(x)), engine="loop", **options)[0]

    y = run(ours, X, LENGTHS, constants=AGES)
    run(fixed, X[:1])
    fixed.set_weights(ours.get_weights())
    for row in (0, 2):
        FixedCell.scale = AGES[row, 0].item()
        assert_close(y[row, : LENGTHS[row]], run(fixed, X[None, row, : LENGTHS[row]])[0])
    assert_close(y[1], 0)
    if name != "bidirectional":
        step, _ = ours(X[::2, 0], start(ours, 2) or ours.get_initial_state(2), constants=AGES[::2])
        assert_close(step, host(y)[::2, 0])


@pytest.mark.tensorflow
def test_the_other_cells_of_a_stack_keep_their_engine():
    stack = cells.StackedCell([gru(), ScaleCell(), gru()])
    choices = kv.which_engine(stack.unroll, X, LENGTHS, constants=AGES)
    [plain] = kv.which_engine(kv.unroll, gru(), X, LENGTHS)
    assert [choice.cell for choice in choices] == list(stack.cells)
    assert choices[0].engine == choices[2].engine == plain.engine


@pytest.mark.portable
def test_gradients_reach_the_constants_and_no_nan_spreads():
    def slopes(cell, constants):
        def total(constants):
            return (ops.sum(kv.unroll(cell, X, LENGTHS, constants=constants)[1][0]),) * 2

        constants = keras.tree.map_structure(ops.array, constants)
        return native.differentiate(total, constants, cell.trainable_weights)[1:]

    assert_close(slopes(ScaleCell(), AGES)[0], np.nansum(X, (1, 2))[:, None])
    cell = LazyCell()
    kv.unroll(cell, X, LENGTHS, constants={"age": AGES})
    assert_close(slopes(cell, {"age": AGES}), slopes(cell, {"age": np.nan_to_num(AGES)}))

    _, [h] = kv.unroll(ScaleCell(), X, LENGTHS, constants=AGES[[1, 1, 2]])
    assert_close(h[1:], np.stack([[0, 0], -X[2, :2].sum(0)]))
    y, _ = kv.unroll(ScaleCell(), X[:0], LENGTHS[:0], constants=AGES[:0])
    assert tuple(y.shape) == (0, 3, 2)


@pytest.mark.portable
def test_a_constant_keeps_its_keras_mask():
    class MeanCell(keras.Layer):
        state_size = 1

        def call(self, inputs, states, constants):
            return pool(constants), states

    pool = kv.layers.GlobalAveragePooling1D()
    memory = kv.layers.SequenceMask()(np.full((3, 4, 1), 4.0), [1, 2, 3])
    assert_close(kv.unroll(MeanCell(), X, LENGTHS, constants=memory)[0][::2, 0], 4)


def test_bad_constants_raise():
    stack = cells.StackedCell([gru()])
    for call in (
        lambda: kv.unroll(gru(), X, constants=AGES),
        lambda: stack(X[:, 0], stack.get_initial_state(3), constants=AGES),
        lambda: kv.layers.LSTM(2)(X, constants=AGES),
    ):
        with pytest.raises(ValueError, match=r"call\(inputs, states, constants\)"):
            call()
    with pytest.raises(ValueError, match="each of the batch's 3 rows"):
        kv.unroll(ScaleCell(), X, constants=AGES[:1])
    with pytest.raises(ValueError, match=r"shape \(batch, ...\)"):
        kv.layers.RNN(ScaleCell())(X, constants=[1.0, 2.0, 3.0])


@pytest.mark.tensorflow
def test_a_graph_checks_the_rows_of_constants():
    import tensorflow as tf

    cell, specs = ScaleCell(), [tf.TensorSpec((None, None, 2)), tf.TensorSpec((None, 1))]
    run = tf.function(lambda x, c: kv.unroll(cell, x, constants=c)[0], input_signature=specs)
    assert_close(run(X[:1], AGES[:1]), X[:1].cumsum(1) / 2)
    assert run(X[:0], AGES[:0]).shape == (0, 3, 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="constants"):
        run(X, AGES[:1])


def rnn(cell, module=kv.layers):
    return module.RNN(cell, return_sequences=True)


LAYERS = {
    "lazy": lambda: rnn(LazyCell()),
    "built": lambda: rnn(BuiltCell()),
    "half built, in a stack": lambda: rnn([HalfBuiltCell()]),
    "stock stack": lambda: rnn(keras.layers.StackedRNNCells([LazyCell()])),
    "bidirectional": lambda: kv.layers.Bidirectional(rnn(LazyCell())),
    "bidirectional, stock": lambda: kv.layers.Bidirectional(rnn(HalfBuiltCell(), keras.layers)),
}


def functional(layer):
    inputs = keras.Input((None, 2)), keras.Input((), dtype="int32"), keras.Input((1,))
    y = layer(kv.layers.SequenceMask()(*inputs[:2]), constants={"age": inputs[2]})
    assert kv.ops.get_mask(y) is not None
    return keras.Model(inputs, y)


@pytest.mark.oldest
@pytest.mark.parametrize("name", LAYERS)
def test_layers_build_keep_the_mask_and_load(name, tmp_path):
    model = functional(LAYERS[name]())
    randomize(model)
    model.save(tmp_path / "model.keras")
    y = keras.saving.load_model(tmp_path / "model.keras")((X, LENGTHS, AGES))
    weights = model.get_weights()
    expected = [stock_rows(weights[i : i + 2], i > 0) for i in range(0, len(weights), 2)]
    assert_close(host(y)[mask_of(y)], np.concatenate(expected, axis=1))


@pytest.mark.portable
def test_fit_under_xla():
    model = functional(rnn(LazyCell()))
    expected = np.square(stock_rows(model.get_weights())).mean()
    model.compile("sgd", kv.losses.Masked("mse"), jit_compile=BACKEND != "torch")
    history = model.fit((X, LENGTHS, AGES), X * 0, verbose=0).history
    assert history["loss"] == pytest.approx([expected], rel=1e-5)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
