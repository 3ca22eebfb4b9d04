"""What `Batches` makes of inputs on several axes, of class weights, and of tables."""

import collections
import re

import keras
import numpy as np
import pandas as pd
import pytest

from keras_varlen.data import Batches

LETTERS = [[[1, 2], [3]], [[4, 5, 6]]]
WORDS, TITLES = [[7, 8], [9]], [[1], [2, 3, 4]]
PADDED = [[[1, 2, 0], [3, 0, 0]], [[4, 5, 6], [0, 0, 0]]]
OUTER, INNER = [2, 1], [[2, 1], [3, 0]]
TWO = ("t", "c")


def only(*args, **options):
    """The one batch of a few examples, as lists."""
    [batch] = Batches(*args, shuffle=False, **options)
    return keras.tree.map_structure(lambda x: np.asarray(x).tolist(), batch)


def test_several_axes_beside_values_for_each_row():
    data = {"words": WORDS, "letters": LETTERS, "title": TITLES, "age": [30, 40], "at": np.eye(2)}
    options = {
        "axes": {"letters": TWO, "title": "u"},
        "padding_value": {"words": -1, "letters": 0, "title": -2, "age": None, "at": None},
    }
    [(x, lengths)] = only(data, **options)
    assert x == {
        "words": [[7, 8], [9, -1]],
        "letters": PADDED,
        "title": [[1, -2, -2], [2, 3, 4]],
        "age": [30, 40],
        "at": [[1, 0], [0, 1]],
    }
    assert lengths == {"words": OUTER, "letters": (OUTER, INNER), "title": [1, 3]}
    assert Batches(data, **options).padding_share == pytest.approx(1 - (3 + 6 + 4) / (4 + 12 + 6))


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ((WORDS, [1, 2]), {}, OUTER),
        ((np.ones((2, 5)), np.ones((2, 3))), {"axes": ("t", None)}, [5, 5]),
        ((np.ones((2, 5)), np.ones((2, 3))), {"axes": {"x1": "t"}}, [3, 3]),
        ((WORDS, [1, 2], np.ones((2, 3))), {"axes": ("t", None, "u")}, (OUTER, [3, 3])),
        (LETTERS, {"axes": TWO}, (OUTER, INNER)),
        (np.ones((1, 2, 3)), {"axes": TWO}, ([2], [[3, 3]])),
        (WORDS, {"shared_lengths": False}, OUTER),
        ((WORDS,), {"shared_lengths": False}, (OUTER,)),
        ({"a": WORDS}, {"shared_lengths": False}, {"a": OUTER}),
        (Pair(WORDS, TITLES), {"shared_lengths": False}, Pair(OUTER, [1, 3])),
        ((WORDS, [1, 2], TITLES), {"shared_lengths": False}, (OUTER, [1, 3])),
    ],
)
def test_the_nesting_of_lengths(data, options, expected):
    [(_, lengths)] = only(data, **options)
    assert (lengths, type(lengths)) == (expected, type(expected))


def test_targets_at_each_of_two_levels():
    targets = {"row": [0, 1], "word": WORDS, "letter": LETTERS}
    weights = {"row": None, "word": [2, 3], "letter": [[1, 2], [3]]}
    _, y, w = only(LETTERS, targets, axes=TWO, sample_weight=weights)
    assert y == {"row": [0, 1], "word": [[7, 8], [9, 0]], "letter": PADDED}
    assert (w["row"], w["word"]) == ([1, 1], [[2, 2], [3, 0]])
    assert w["letter"] == [[[1, 1, 0], [2, 0, 0]], [[3, 3, 3], [0, 0, 0]]]
    w = only(LETTERS, LETTERS, axes=TWO, sample_weight=LETTERS, class_weight={0: 5, 2: 10})[2]
    assert w == [[[1, 20, 0], [3, 0, 0]], PADDED[1]]
    even = [[[1, 0]], [[0, 1], [1, 0]]]
    assert only(even, even, axes=TWO, per_step="outer")[2] == [[1, 0], [1, 1]]
    w = only(even, even, axes=TWO, per_step="inner", sample_weight=even)[2]
    assert w == [[[1, 0], [0, 0]], even[1]]


@pytest.mark.parametrize(
    ("data", "options", "problem", "axes"),
    [
        (LETTERS, {}, "differ in shape", {"x": TWO}),
        ({"w": WORDS, "l": iter(LETTERS)}, {}, "differ in shape", {"l": TWO, "w": "t"}),
        ({"a": WORDS, "b": TITLES}, {}, "differ in length", {"a": "t", "b": "u"}),
        ((WORDS, TITLES), {"axes": ("t", None)}, "x1 varies", {"x0": "t", "x1": "u"}),
        ((WORDS, [1, 2]), {"axes": ("t", "t")}, "single values", {"x0": "t", "x1": None}),
        (
            (LETTERS, [[[1], [2]], [[3]]]),
            {"axes": (TWO, TWO)},
            r"row 0 their inner lengths are \[1, 1\] and \[2, 1\]",
            {"x0": TWO, "x1": ("t", "u")},
        ),
    ],
)
def test_errors_show_the_axes_that_settle_them(data, options, problem, axes):
    message = rf"{problem}[\s\S]*signature found[\s\S]*settled by axes={re.escape(str(axes))}"
    with pytest.raises(ValueError, match=message):
        Batches(data, **options)


@pytest.mark.parametrize(
    ("targets", "options", "expected"),
    [
        ([1, 2], {}, [4, 1]),
        ([True, False], {"sample_weight": [2, 3]}, [8, 1.5]),
        (np.array([[1.0], [0.0]]), {}, [4, 0.5]),
        ([[0.1, 0.8, 0.1], [1, 0, 0]], {}, [4, 0.5]),
        ([[1, 0], [2]], {"sample_weight": [2, 3]}, [[8, 1], [3, 0]]),
        ([[[0, 1], [1, 0]], [[0, 1]]], {"sample_weight": [[1, 2], [3]]}, [[4, 1], [12, 0]]),
        (np.eye(2)[[[0, 1, 1], [1, 0, 0]]], {}, [[0.5, 4, 4], [4, 0.5, 0.5]]),
    ],
)
def test_class_weights(targets, options, expected):
    assert only(WORDS, targets, class_weight={0: 0.5, 1: 4}, **options)[2] == expected


def test_class_weights_of_several_targets():
    targets = {"a": [0, 1], "b": ([1, 0], [1, 1]), "c": [1, 1]}
    w = only(WORDS, targets, class_weight={"a": {1: 2}, "b": ({"1": 3}, None)})[2]
    assert w == {"a": [1, 2], "b": ([3, 1], [1, 1]), "c": [1, 1]}


def test_without_lengths():
    assert only(WORDS, [0, 1], with_lengths=False) == ([[7, 8], [9, 0]], [0, 1], [1, 1])
    assert only({"a": WORDS}, with_lengths=False) == ({"a": [[7, 8], [9, 0]]},)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([2**60 + 1, 2], "Int64"), ([0.5, 2.0], "Float64"), ([True, False], "boolean"),
     (["a", "b"], "string"), (["a", "b"], "str"), ([3, 4], "category")],
)  # fmt: skip
def test_nullable_columns(values, dtype):
    def text(found):
        return keras.tree.map_structure(lambda x: x.decode() if type(x) is bytes else x, found)

    column = pd.Series(values, index=[5, 2], dtype=dtype)
    table = pd.DataFrame({"a": column, "b": column})
    [((rows, value, vector), _)] = text(only(([column, column[:1]], column.array, table)))
    assert repr((rows[0], value, vector[0])) == repr((values, values, values[:1] * 2))

    gap = pd.Series([values[0], None], dtype=dtype)
    for args in [(WORDS, gap), ([gap, column],), ((WORDS, gap.to_frame()),)]:
        if dtype == "Float64":
            assert sum(np.isnan(x).sum() for x in keras.tree.flatten(only(*args))) == 1
        else:
            with pytest.raises(ValueError, match=r"missing value \(NA\) at position 1"):
                Batches(*args)


def test_a_long_table_of_mixed_columns():
    table = pd.DataFrame({"id": [1, 2, 1], "n": [3, 4, 5], "x": [0.5, None, 1.5]}).convert_dtypes()
    [(x, lengths)] = only([rows[["n", "x"]] for _, rows in table.groupby("id")])
    np.testing.assert_array_equal(x, [[[3, 0.5], [5, 1.5]], [[4, np.nan], [0, 0]]])
    assert lengths == [2, 1]
    assert only(table.groupby("id")["n"].agg(list)) == (([[3, 5], [4, 0]], [2, 1]),)


@pytest.mark.parametrize(
    ("rows", "targets"),
    [
        (WORDS, [0, 1]),
        (WORDS, WORDS),
        ([[1, 2], [3, 4]], [[0, 1], [1, 1]]),
        ([np.ones((2, 3)), np.ones((2, 3))], np.array([0.5, 1.5])),
        ([np.ones((2, 3)), np.ones((1, 3))], np.eye(3)[:2]),
    ],
)
def test_unzipped_pairs(rows, targets):
    pairs = list(zip(rows, targets, strict=True))
    expected = only(rows, targets, sample_weight=[2, 3])
    assert only(*zip(*pairs, strict=True), sample_weight=(2, 3)) == expected


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((WORDS,), {"axes": {"y": "t"}}, "keys among"),
        (((WORDS, OUTER),), {"axes": ("t", "len(t)")}, "measure the lengths themselves"),
        ((np.ones((2, 2)),), {"axes": {"x": None}}, "No input is a sequence"),
        ((WORDS,), {"axes": TWO}, "sequence of sequences"),
        (((LETTERS[:1], WORDS[:1]),), {"axes": {"x0": TWO}}, "a sequence or a vector"),
        (([[[1, 2]]], [[[0, 1]]]), {"axes": TWO}, "per_step='inner' or per_step='outer'"),
        ((LETTERS, [[[1], [2, 3]], [[4]]]), {"axes": TWO}, "inner lengths of an input.*row 0"),
        ((LETTERS, WORDS), {"axes": TWO, "sample_weight": PADDED}, "one weight for each"),
        ((WORDS, WORDS), {"per_step": "yes"}, "per_step"),
        ((WORDS,), {"class_weight": {0: 1}}, "there are none"),
        ((WORDS, [0, 1]), {"class_weight": [1, 2]}, "dict from integer classes"),
        ((WORDS, [0, 1]), {"class_weight": {0.5: 2}}, "dict from integer classes"),
        ((WORDS, ([0, 1], [0, 1])), {"class_weight": {0: 1, 1: 2}}, "nested like"),
        ((WORDS, [0.5, 1]), {"class_weight": {0: 2}}, "whole number"),
        ((WORDS, ["a", "b"]), {"class_weight": {0: 2}}, "whole number"),
        ((WORDS, [[1, 1, 0], [0, 0, 1]]), {"class_weight": {0: 2}}, "one-hot"),
        ((WORDS, np.eye(3)[:2]), {"class_weight": {3: 2}}, r"classes \[3\]"),
        ((WORDS, TITLES), {"class_weight": {1: 2}, "per_step": False}, "one class for each"),
        ((WORDS, [1, pd.NA]), {}, "`targets` has a missing value"),
        ((WORDS, [pd.NA, 1]), {}, "`targets` has a missing value"),
        (([[1, pd.NA]],), {}, "Row 0 of `sequences` has a missing value"),
        ((({"a": [1]}, {"a": [2]}), (0, 1)), {}, r"map\(list, zip\(\*pairs\)\)"),
    ],
)
def test_bad_input(args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Batches(*args, **options)
