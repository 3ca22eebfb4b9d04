import keras
import numpy as np
import pytest
from helpers import ENGINES, NestedCell, SumCell, Totals, assert_close, host, sequences
from keras import tree
from keras.layers import GRUCell, LSTMCell

import keras_varlen as kv
from keras_varlen.cells import (
    BidirectionalCell,
    DropoutCell,
    ResidualCell,
    StackedCell,
    VariationalDropoutCell,
    ZoneoutCell,
)

P = np.array([[[1], [2], [np.nan]]], "float32")
ONES = np.ones((40, 8, 1), "float32")


def steppable(**rates):
    return StackedCell(
        [
            VariationalDropoutCell(LSTMCell(3, **rates), 0.1, 0.1, 0.1),
            DropoutCell(0.1),
            ZoneoutCell(ResidualCell(StackedCell([GRUCell(3, **rates)])), 0.2, 0.3),
        ]
    )


def test_a_stack_is_a_container():
    first, second = LSTMCell(4), GRUCell(2)
    stack = StackedCell([first])
    assert [tuple(s.shape) for [*state] in stack.get_initial_state(5) for s in state] == [
        (5, 4)
    ] * 2
    stack.add(second)
    assert (len(stack), stack[-1], list(stack)) == (2, second, [first, second])
    stack.build((None, 3))
    with pytest.raises(ValueError, match="is built"):
        stack.add(GRUCell(2))
    with pytest.raises(ValueError, match="no cells"):
        StackedCell().unroll(P)
    with pytest.raises(TypeError, match="recurrent cell"):
        StackedCell([keras.layers.LSTM(2)])


@pytest.mark.torch
def test_stepping_equals_unrolling():
    stack, [row] = steppable(), sequences([4])
    outputs, final = stack.unroll(row[None])
    state = stack.get_initial_state(1)
    for t in range(4):
        output, state = stack(row[None, t], state)
        assert_close(output, outputs[:, t])
    tree.assert_same_structure(state, final)
    assert_close(state, final)


@pytest.mark.slow
@pytest.mark.portable
def test_inside_a_stock_rnn():
    stack = steppable(dropout=0.2, recurrent_dropout=0.2)
    model = keras.Sequential([keras.Input((4, 3)), keras.layers.RNN(stack, return_sequences=True)])
    x = np.stack(sequences([4, 4]))
    model.compile("sgd", "mse")
    assert np.isfinite(model.fit(x, x, epochs=2, verbose=0).history["loss"]).all()
    assert_close(model.predict(x, verbose=0), stack.unroll(x)[0])


@pytest.mark.portable
def test_dropout_varies_by_step_and_call_inside_a_stock_rnn():
    layer = keras.layers.RNN(StackedCell([DropoutCell(0.5), SumCell()]), return_sequences=True)
    first, second = (np.diff(host(layer(ONES, training=True)), axis=1) == 0 for _ in range(2))
    assert (first != second).any()
    assert (first[:, 1] != first[:, 2]).any()


def test_a_bidirectional_stack_refuses_to_step_before_any_cell_runs():
    class Spy(SumCell):
        def call(self, inputs, states):
            calls.append(inputs)
            return super().call(inputs, states)

    calls = []
    stack = StackedCell(
        [Spy(), ResidualCell(StackedCell([BidirectionalCell(SumCell(), SumCell()), GRUCell(1)]))]
    )
    stack.build((None, 1))
    calls.clear()
    with pytest.raises(ValueError, match="bidirectional"):
        stack(P[:, 0], stack.get_initial_state(1))
    assert not calls


def test_reverse_and_bidirectional_are_aligned():
    assert_close(kv.unroll(SumCell(), P, [2], reverse=True)[0], [[[3], [2], [0]]])
    cell = BidirectionalCell(SumCell(), SumCell(10))
    outputs, state = cell.unroll(P, [2])
    assert_close(outputs, [[[1, 23], [3, 12], [0, 0]]])
    assert isinstance(state, tuple)
    assert_close(cell.unroll(P, [2], reverse=True)[0], [[[3, 11], [2, 23], [0, 0]]])


@pytest.mark.portable
def test_nested_inputs_outputs_and_states():
    inputs = {
        "a": np.ones((2, 3, 2), "float32"),
        "b": np.array([[1, 2, np.nan], [4, 5, 6]], "float32"),
    }
    start = {"totals": Totals(np.full((2, 2), 10, "float32"), np.array([7, 0], "int32"))}
    outputs, state = kv.unroll(NestedCell(), inputs, [2, 1], initial_state=start)
    assert_close(outputs["sum"][..., 0], [[11, 13, 0], [14, 0, 0]])
    assert_close(outputs["more"][0], [[8, 9, 0], [1, 0, 0]])
    assert_close(state["totals"].total, [[13, 13], [14, 14]])
    assert_close(state["totals"].steps, [9, 1])

    symbolic = {"a": keras.Input((None, 2)), "b": keras.Input((None,))}
    lengths = keras.Input((), dtype="int32")
    layer = kv.layers.RNN(StackedCell([NestedCell()]), return_state=True)
    model = keras.Model([symbolic, lengths], layer(symbolic, valid_length=lengths))
    last, state = model.predict([inputs, np.array([2, 1])], verbose=0)
    assert_close(last["sum"], [[3, 3], [4, 4]])
    assert_close(state["totals"].steps, [2, 1])


def test_time_major_mask():
    outputs, _ = kv.unroll(SumCell(), np.ones((3, 1, 1)), mask=[[1], [0], [1]], time_major=True)
    assert_close(outputs, [[[1]], [[0]], [[2]]])


def test_a_subclass_keeps_its_own_call():
    class Doubled(GRUCell):
        def call(self, inputs, states, training=False):
            output, states = super().call(inputs, states)
            return 2 * output, states

    class Negated(StackedCell):
        def call(self, inputs, states, training=False):
            output, states = super().call(inputs, states)
            return -output, states

    outputs, [[h]] = Negated([Doubled(2)]).unroll(P, [2])
    assert_close(outputs[:, 1], -2 * h)
    for engine in ENGINES:
        outputs, [h] = kv.unroll(Doubled(2), P, [2], engine=engine)
        assert_close(outputs[:, 1], 2 * h)
    with pytest.raises(ValueError, match="engine='vendor' cannot run Doubled"):
        kv.unroll(Doubled(2), P, engine="vendor")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"valid_length": [1], "mask": [[1, 0, 0]]}, "both"),
        ({"mask": [[1, 0]]}, r"mask.*\(1, 3\)"),
        ({"initial_state": [np.ones((1, 2))]}, r"initial_state.*\(1, 2\)"),
        ({"initial_state": [np.ones((3, 2))] * 2}, r"initial_state.*\(3, 2\)"),
        ({"engine": "fast"}, "engine"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        kv.unroll(LSTMCell(2), P, **options)


def test_residual_needs_equal_shapes():
    with pytest.raises(ValueError, match="as many units"):
        ResidualCell(GRUCell(4)).unroll(P)


class InnerDropout(SumCell):
    def __init__(self):
        super().__init__()
        self.drop = keras.layers.Dropout(0.5)

    def call(self, inputs, states, training=False):
        return self.drop(inputs, training=training), states


@pytest.mark.parametrize("make", [lambda: DropoutCell(0.5), InnerDropout])
@pytest.mark.portable
def test_dropout_draws_for_each_step_and_call(make):
    cell = make()
    first, second = (host(kv.unroll(cell, ONES, training=True)[0]) for _ in range(2))
    assert set(first.flat) == {0, 2}
    assert 0.35 < (first[:, 1:] != first[:, :-1]).mean() < 0.65
    assert 0.35 < (first != second).mean() < 0.65
    assert_close(kv.unroll(cell, ONES)[0], ONES)


def test_training_comes_from_the_calling_layer():
    class Outer(keras.Layer):
        def __init__(self):
            super().__init__()
            self.cell = DropoutCell(0.5)

        def call(self, x):
            return self.cell.unroll(x)[0]

    assert set(host(Outer()(ONES, training=True)).flat) == {0, 2}


@pytest.mark.parametrize(
    ("rate", "rows"),
    [
        ("dropout", {(0, 0, 0), (2, 4, 6)}),
        ("recurrent_dropout", {(1, 1, 1), (1, 3, 7)}),
        ("output_dropout", {(0, 0, 0), (2, 4, 6)}),
    ],
)
@pytest.mark.torch
def test_variational_dropout_keeps_a_mask_for_each_row(rate, rows):
    cell = VariationalDropoutCell(BidirectionalCell(SumCell(), SumCell()), **{rate: 0.5})
    first, second = (host(cell.unroll(ONES[:, :3], training=True)[0]) for _ in range(2))
    assert set(map(tuple, first[:, :, 0])) == set(map(tuple, first[:, ::-1, 1])) == rows
    assert (first != second).any()


@pytest.mark.portable
def test_zoneout_keeps_states_at_its_rate():
    cell = ZoneoutCell(SumCell(), 0.25)
    outputs, [total] = host(cell.unroll(np.ones((200, 20, 1), "float32"), training=True))
    assert set(np.diff(outputs, axis=1).flat) == {0, 1}
    assert total.mean() == pytest.approx(15, abs=0.5)
    assert 1.5 < total.std() < 2.5  # Binomial(20, 0.75), so each step drew anew.


def test_zoneout_gives_expected_values_outside_training():
    cell = ZoneoutCell(BidirectionalCell(SumCell(), SumCell()), 0.5)
    assert_close(cell.unroll(P, [2])[0], [[[1, 2], [2.5, 2], [0, 0]]])
    assert_close(
        ZoneoutCell(SumCell(), output_zoneout=0.5).unroll(P, [2])[0], [[[0.5], [1.75], [0]]]
    )


@pytest.mark.parametrize("rate", [-0.1, 1, np.nan])
def test_bad_rates(rate):
    with pytest.raises(ValueError, match="rate"):
        DropoutCell(rate)


@pytest.mark.parametrize(
    "wrap",
    [ResidualCell, lambda c: ZoneoutCell(c, 0.2), lambda c: VariationalDropoutCell(c, 0.1, 0.1)],
)
@pytest.mark.portable
def test_a_wrapper_alone_inside_a_stock_rnn(wrap):
    cell, x = wrap(GRUCell(3, dropout=0.2)), np.stack(sequences([4, 4]))
    layer = keras.layers.RNN(cell, return_sequences=True, return_state=True)
    assert_close(layer(x), cell.unroll(x, engine="loop"))
    assert not np.allclose(*(host(layer(x, training=True)[0]) for _ in range(2)))
