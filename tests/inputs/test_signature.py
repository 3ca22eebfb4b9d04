"""How a model's inputs are read, and `kv.predict` on each kind, against rows alone."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import SumCell, assert_close, host, sequences
from keras import layers as stock
from keras import ops

import keras_varlen as kv
from keras_varlen import layers

pytestmark = pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning")
ROWS, OTHERS = sequences([5, 1, 3]), sequences([2, 6, 3], seed=1)
MEANS, OTHER_MEANS = (np.stack([row.mean(0) for row in rows]) for rows in (ROWS, OTHERS))
AGES = np.array([30.0, 40, 50])
LENGTHS = np.array([[5], [1], [3]])
mean = layers.GlobalAveragePooling1D


def predict(model, data, **options):
    return kv.predict(model, data, verbose=0, max_shapes=1, **options)


def identity(size, kind=stock.Embedding, **options):
    """An embedding that gives each id as its value."""
    return kind(size, 1, weights=[np.arange(size, dtype="float32")[:, None]], **options)


def with_scalar(name, nested=False):
    inputs = keras.Input((None, 3), name="vitals"), keras.Input((1,), name=name)
    pooled = keras.Sequential([stock.Masking(), mean()]) if nested else mean()
    return keras.Model(inputs, stock.Concatenate()([pooled(inputs[0]), inputs[1]]))


@pytest.mark.oldest
@pytest.mark.parametrize(("name", "nested"), [("age", True), ("valence", False)])
@pytest.mark.torch
def test_a_feature_is_never_given_the_lengths(name, nested):
    model = with_scalar(name, nested)
    with pytest.raises(
        ValueError, match=rf"(?s)'{name}' seems to be a feature.*vitals: a seq.*axes="
    ):
        predict(model, ROWS)
    for data in (
        (ROWS, AGES),
        {name: AGES[:, None].tolist(), "vitals": ROWS},
        [ROWS, [30, 40, 50]],
    ):
        assert_close(predict(model, data), np.c_[MEANS, AGES])


def test_a_name_marks_lengths_unless_the_data_or_axes_say_otherwise():
    assert_close(predict(with_scalar("seqLen"), ROWS), np.c_[MEANS, LENGTHS])
    model = with_scalar("length_of_stay")
    assert_close(predict(model, (ROWS, AGES)), np.c_[MEANS, AGES])
    with pytest.warns(kv.PaddingWarning, match="'length_of_stay'.*named like lengths"):
        predict(model, ROWS)
    with pytest.raises(ValueError, match="takes data for the inputs"):
        predict(model, {"vitals": ROWS, "other": AGES}, axes={"length_of_stay": None})
    assert predict(with_scalar("n"), ROWS, axes={"n": "len(t)"})[:, 3].tolist() == [5, 1, 3]


class Sums(keras.Model):
    """Takes `(x, lengths, offset)`. With `traceable=False`, its `call` needs real tensors."""

    def __init__(self, traceable):
        super().__init__()
        self.traceable, self.cell, self.rnn = traceable, SumCell(), layers.RNN(SumCell())

    def call(self, inputs):
        x, lengths, offset = inputs
        if self.traceable:
            return self.rnn(x, valid_length=ops.cast(lengths, "int32")) + offset
        return kv.unroll(self.cell, x, lengths)[1][0] + offset


@pytest.mark.oldest
@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.portable
def test_lengths_are_found_inside_a_subclassed_model(traceable):
    model, rows = Sums(traceable), [[[1.0], [2.0]], [[4.0]]]
    model((*kv.pad(rows, dtype="float32"), np.zeros((2, 1), "float32")))
    assert_close(predict(model, (rows, [10, 20])), [[13], [24]])
    with pytest.raises(ValueError, match="'x1' seems to be a feature"):
        predict(model, rows)


def test_a_number_that_may_be_the_lengths_must_be_declared():
    inputs = keras.Input((None, 3)), keras.Input((1,), name="n")
    model = keras.Model(inputs, ops.sum(inputs[0], axis=1) / inputs[1])
    with pytest.raises(ValueError, match=r"'n'.*declare it as 'len\(t\)'"):
        predict(model, ROWS)
    assert_close(predict(model, ROWS, axes={"n": "len(t)"}), MEANS)
    assert_close(predict(model, (ROWS, [1, 1, 1])), MEANS * LENGTHS)


@pytest.mark.oldest
def test_each_sequence_has_its_own_lengths_and_padding_value():
    ids, floats = keras.Input((None,), dtype="int32"), keras.Input((None, 3))
    pooled = mean()(identity(4, mask_zero=True)(ids)), mean()(stock.Masking(-1.0)(floats))
    model = keras.Model((ids, floats), pooled)
    assert_close(predict(model, ([[1], [3, 1], [2]], ROWS)), [np.array([[1], [2], [2]]), MEANS])


@pytest.mark.oldest
def test_lengths_go_to_the_sequence_that_they_measure():
    a, b = keras.Input((None, 3)), keras.Input((None, 3))
    n, m = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
    x, y = layers.SequenceMask()(a, n), layers.SequenceMask(side="left")(b, m)
    model = keras.Model(
        [m, a, b, n], {"a": x, "b": ops.negative(y), "last": layers.SequenceLast()(y)}
    )
    results = predict(model, (ROWS, OTHERS))
    assert_close([results["a"], results["b"]], [ROWS, [-row for row in OTHERS]])
    assert_close(results["last"], np.stack([row[-1] for row in OTHERS]))


def test_a_lengths_argument_is_nested_like_the_sequences():
    class Pair(keras.Model):
        def call(self, x, valid_length):
            last = [kv.ops.sequence_last(x[key], valid_length[key]) for key in ("a", "b")]
            return last[0] + last[1] * x["scale"]

    model, one, n = Pair(), np.ones((1, 2, 3), "float32"), np.array([2])
    model({"a": one, "b": one, "scale": one[:, 0]}, valid_length={"a": n, "b": n})
    expected = np.stack([a[-1] + b[-1] * s for a, b, s in zip(ROWS, OTHERS, MEANS, strict=True)])
    assert_close(predict(model, {"a": ROWS, "b": OTHERS, "scale": MEANS}), expected)
    equally_long = predict(model, {"a": ROWS, "b": ROWS, "scale": np.ones((3, 3))})
    assert_close(equally_long, np.stack([2 * row[-1] for row in ROWS]))


@pytest.mark.parametrize("way", ["initial_state", "constants"])
def test_a_vector_that_a_recurrence_takes_is_no_sequence(way):
    class Cell(keras.layers.GRUCell):
        def call(self, inputs, states, training=False, constants=0.0):
            return super().call(inputs + constants, states)

    x, vector = keras.Input((None, 3), name="x"), keras.Input((3,), name="vector")
    model = keras.Model((x, vector), layers.RNN(Cell(3))(x, **{way: stock.Dense(3)(vector)}))
    with pytest.raises(ValueError, match="vector: a value for each row"):
        predict(model, ROWS)


def test_dict_inputs_from_a_table_or_a_tuple_in_keras_order():
    x = {"z": keras.Input((None, 3), name="z"), "a": keras.Input((None, 3), name="a")}
    model = keras.Model(x, mean()(x["z"]) - mean()(x["a"]))
    for data in (pd.DataFrame({"z": ROWS, "a": OTHERS}), (OTHERS, ROWS)):
        assert_close(predict(model, data), MEANS - OTHER_MEANS)
    with pytest.raises(ValueError, match="Give `axes` as a dict"):
        predict(model, (OTHERS, ROWS), axes=("t", "u"))


@pytest.mark.oldest
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.torch
def test_two_levels_in_and_out(side):
    x, outer, inner = (keras.Input(shape, dtype="int32") for shape in ((None, None), (), (None,)))
    letters = identity(9, layers.Embedding)(layers.SequenceMask(side=side)(x, (outer, inner)))
    words = layers.TimeDistributed(mean())(letters)
    model = keras.Model((x, (outer, inner)), (letters, words, mean()(words)))
    documents = [[[1, 3], [8]], [[2, 4, 6]], []]
    letters, words, means = predict(model, documents)
    assert [[word[:, 0].tolist() for word in row] for row in letters] == documents
    assert [row[:, 0].tolist() for row in words] == [[2, 8], [4], []]
    assert_close(means, [[5], [4], [0]])


def test_integer_fields_are_a_value_for_each_row():
    x, fields = keras.Input((None, 3)), keras.Input((2,), dtype="int32")
    model = keras.Model((x, fields), (mean()(x), stock.Flatten()(identity(9)(fields))))
    given = np.array([[1, 2], [3, 4], [5, 6]])
    assert_close(predict(model, (ROWS, given)), [MEANS, given])
    converted = kv.convert(model)
    x, lengths = kv.pad(ROWS, np.nan)
    assert_close(converted(((x, given), lengths)), [MEANS, given])


def test_only_empty_rows():
    model = keras.Sequential(
        [keras.Input((None, 3)), mean(), stock.Dense(1, bias_initializer="ones")]
    )
    assert_close(predict(model, [[]]), [[1]])
    steps = keras.Sequential([keras.Input((None,), dtype="int32"), identity(3, layers.Embedding)])
    assert [row.shape for row in predict(steps, [[], []])] == [(0, 1)] * 2


def merged():
    inputs = keras.Input((None, 3), name="a"), keras.Input((None, 3), name="b")
    return keras.Model(inputs, mean()(stock.Add()(list(inputs))))


def unplaced():
    a, b, n = keras.Input((None, 3)), keras.Input((None, 3)), keras.Input((1,), name="length")
    return keras.Model((a, b, n), mean()(stock.Masking()(a)) + mean()(stock.Masking()(b)) * n)


def marked_twice():
    x = keras.Input((None, 3))
    return keras.Model(x, [mean()(stock.Masking(value)(x)) for value in (0.0, -1.0)])


@pytest.mark.parametrize(
    ("make", "data", "axes", "message"),
    [
        (
            merged,
            (ROWS, OTHERS),
            None,
            r"share their lengths.*a: a seq.*axes=\{'a': 't', 'b': 'u'\}",
        ),
        (merged, (ROWS, ROWS[:2]), None, "one entry for each example.*signature"),
        (merged, ROWS, None, r"inputs \['a', 'b'\].*signature"),
        (merged, (ROWS, AGES), None, "'b' takes an entry of shape.*single values"),
        (merged, (ROWS, sequences([5, 1, 3], 2)), None, r"shape \(None, 3\).*\(None, 2\)"),
        (merged, (ROWS, ROWS), {"c": "t"}, r"keys among \['a', 'b'\]"),
        (merged, (ROWS, ROWS), ("t", 3), "Each entry is a label"),
        (merged, (ROWS, ROWS), ("t", None), r"'b' is a value.*\[1, 3, 5\] entries.*axes="),
        (unplaced, (ROWS, OTHERS), None, r"open of which axis.*'length': 'len\(t\)'"),
        (marked_twice, ROWS, None, "different values"),
        (marked_twice, kv.pad(ROWS), None, "as `kv.pad` returns"),
        (merged, {"a": ROWS, "c": ROWS}, None, r"not \['a', 'c'\]"),
    ],
)
def test_errors_print_the_signature(make, data, axes, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        predict(make(), data, axes=axes)


def test_axes_settle_whose_lengths_an_input_holds():
    for label, lengths in (("t", LENGTHS), ("u", np.array([[2], [6], [3]]))):
        results = predict(unplaced(), (ROWS, OTHERS), axes={"length": f"len({label})"})
        assert_close(results, MEANS + OTHER_MEANS * lengths)


@pytest.mark.oldest
@pytest.mark.parametrize("way", ["initial state", "added", "joined", "constants"])
def test_a_stream_takes_values_for_each_row(way):
    class Offset(SumCell):
        def call(self, inputs, states, constants):
            return super().call(inputs + constants, states)

    def join(pair):
        return ops.concatenate([pair[0], ops.zeros_like(pair[0]) + pair[1][:, None]], axis=-1)

    x, value = keras.Input((None, 1), name="x"), keras.Input((1,), name="value")
    rnn = layers.RNN((Offset if way == "constants" else SumCell)(), return_sequences=True)
    y = {
        "initial state": lambda: rnn(x, initial_state=[value]),
        "added": lambda: rnn(x - -value[:, None]),  # See `docs/limits.md` on `+` in Keras 3.13.
        "joined": lambda: rnn(ops.sum(layers.KeepMask(join)([x, value]), -1, keepdims=True)),
        "constants": lambda: rnn(x, constants=value),
    }[way]()
    stream, steps = kv.stream(keras.Model((x, value), y)), np.ones((2, 2, 1), "float32")
    values = np.array([10, 20], "float32")
    first, state = stream.step((steps, values), stream.initial_state(2), [2, 0])
    second, state = stream.step({"x": steps, "value": values[:, None]}, state, [1, 2])
    third, _ = stream.step((steps, values + 1), stream.reset(state, [0]), [1, 0])
    found = host(ops.concatenate([first, second, third], axis=1))[..., 0].tolist()
    if way == "initial state":
        assert found == [[11, 12, 13, 0, 12, 0], [0, 0, 21, 22, 0, 0]]
    else:
        assert found == [[11, 22, 33, 0, 12, 0], [0, 0, 21, 42, 0, 0]]
    with pytest.raises(ValueError, match=r"(?s)must have the inputs.*value: a value for each row"):
        stream.step(steps, state)


@pytest.mark.portable
def test_lengths_that_a_model_lists_twice():
    words, letters = keras.Input((None, 1)), keras.Input((None, None, 1))
    outer, inner = keras.Input((), dtype="int32"), keras.Input((None,), dtype="int32")
    spelled = layers.SequenceMask()(letters, (outer, inner))
    spelled = layers.TimeDistributed(layers.GlobalMaxPooling1D())(spelled)
    both = keras.layers.Add()([layers.SequenceMask()(words, outer), spelled])
    inputs = (words, letters), (outer, (outer, inner))
    model = keras.Model(inputs, layers.GlobalMaxPooling1D()(both))
    model.compile(loss="mae")
    data = [[[-1.0], [-2.0]], [[-3.0]]], [[[[-4.0]], [[-1.0], [-5.0]]], [[[-2.0]]]]
    assert kv.predict(model, data, verbose=0).tolist() == [[-3], [-5]]
    assert kv.evaluate(model, data, [0.0, 0.0], verbose=0) == 4
