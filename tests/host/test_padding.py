import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from numpy.testing import assert_array_equal

import keras_varlen as kv

ROWS = [[1, 2, 3], [], [4]]


def object_array(rows):
    return np.array([np.array(row, "int64") for row in rows], object)


def ragged(rows):
    import tensorflow as tf

    return tf.ragged.constant(rows)


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        lambda rows: map(tuple, rows),
        object_array,
        lambda rows: pd.Series(rows, index=[7, 3, 5]),
        lambda rows: [pd.Series(row, dtype="Int64") for row in rows],
        lambda rows: [ops.convert_to_tensor(row, "int32") for row in rows],
        pytest.param(ragged, marks=pytest.mark.tensorflow),
    ],
)
def test_all_forms_of_sequences_agree(form):
    padded, lengths = kv.pad(form(ROWS), -1)
    assert padded.tolist() == [[1, 2, 3], [-1, -1, -1], [4, -1, -1]]
    assert padded.dtype.kind == "i"
    assert_array_equal(lengths, np.array([3, 0, 1], "int32"), strict=True)


@pytest.mark.parametrize(
    ("rows", "value", "expected"),
    [
        ([[2**63 - 1], []], -(2**63), [[2**63 - 1], [-(2**63)]]),
        ([[2**64 - 1], [1, 2]], 0, [[2**64 - 1, 0], [1, 2]]),
        ([[2**64 - 1, 1], []], 0, [[2**64 - 1, 1], [0, 0]]),
        ([[1], [0.5, 2]], 0, [[1.0, 0.0], [0.5, 2.0]]),
        ([[True], []], 0, [[True], [False]]),
        ([["a"], ["b", "c"]], "<pad>", [["a", "<pad>"], ["b", "c"]]),
        ([[b"a"], []], "--", [[b"a"], [b"--"]]),
        ([pd.Series(["a"]), []], "", [["a"], [""]]),
        ([[[1, 2]], []], 9, [[[1, 2]], [[9, 9]]]),
        ([[], []], 0, [[], []]),
        ([], 0, []),
    ],
)
def test_values_stay_exact(rows, value, expected):
    assert repr(kv.pad(rows, value)[0].tolist()) == repr(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"side": "left"}, [[1, 2, 3], [0, 0, 0], [0, 0, 4]]),
        ({"max_length": 2, "truncate": "right"}, [[1, 2], [0, 0], [4, 0]]),
        ({"max_length": 2, "truncate": "left"}, [[2, 3], [0, 0], [4, 0]]),
        ({"max_length": 0, "truncate": "left"}, [[], [], []]),
        ({"multiple_of": 2}, [[1, 2, 3, 0], [0, 0, 0, 0], [4, 0, 0, 0]]),
        ({"time_major": True}, [[1, 0, 4], [2, 0, 0], [3, 0, 0]]),
    ],
)
def test_options(options, expected):
    assert kv.pad(ROWS, **options)[0].tolist() == expected


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"padding_value": np.nan}, "int64.*padding_value=nan"),
        (ROWS, {"padding_value": 0.5}, "padding_value=0.5"),
        (ROWS, {"padding_value": -1, "dtype": "uint8"}, "uint8.*padding_value=-1"),
        (ROWS, {"padding_value": 1e9, "dtype": "float16"}, "float16"),
        (ROWS, {"padding_value": [0, 0]}, "single value"),
        ([[True]], {"padding_value": 2}, "bool"),
        ([["a"]], {}, "padding_value=''"),
        ([["abc"]], {"padding_value": "", "dtype": "U2"}, "Row 0.*abc"),
        ([["a"], [1]], {"padding_value": ""}, "mixes strings and numbers"),
        ([["a", 1]], {"padding_value": ""}, "Row 0.*only strings"),
        ([[1], [None]], {}, "Row 1"),
        ([[1], [1.5]], {"dtype": "int32"}, "Row 1.*1.5"),
        ([[300]], {"dtype": "int8"}, "Row 0.*300"),
        ([[0.5], [2**62 + 1]], {}, f"Row 1.*{2**62 + 1}"),
        ([[2**64 - 1], [-1]], {}, f"Row 0.*{2**64 - 1}"),
        (ROWS, {"max_length": 2}, "Row 0 has 3 steps.*truncate"),
        (ROWS, {"max_length": 5, "multiple_of": 2}, "multiple"),
        (ROWS, {"max_length": 2.5}, "max_length"),
        (ROWS, {"side": "post"}, "side"),
        ([[[1]], [[1, 2]]], {}, r"Row 1.*\(2,\)"),
        ([[[1], [1, 2]]], {}, "row 0.*differ in shape"),
        ([1, 2], {}, "Row 0.*not a sequence"),
        (["ab", "c"], {}, "Row 0.*not a sequence"),
        (ROWS, {"max_bytes": 71}, "72 bytes.*row 0, with 3"),
        ([[1]] * 2000 + [np.zeros(10**6)], {}, "row 2000, with 1000000"),
    ],
)
def test_bad_input(rows, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kv.pad(rows, **options)


@pytest.mark.slow
@given(
    st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5), max_size=6),
    st.sampled_from(["left", "right"]),
    st.booleans(),
)
def test_round_trips(rows, side, time_major):
    padded, lengths = kv.pad(rows, side=side, time_major=time_major)
    back = kv.unpad(padded, lengths, side=side, time_major=time_major)
    assert [row.tolist() for row in back] == rows
    assert not any(np.shares_memory(row, padded) for row in back)

    padded, lengths = kv.pad(rows, 7, time_major=time_major)
    packed = kv.pack(padded, lengths, time_major=time_major)
    unpacked, unpacked_lengths = kv.unpack(packed, 7, time_major=time_major)
    assert_array_equal(unpacked, padded, strict=True)
    assert_array_equal(unpacked_lengths, lengths, strict=True)


def test_unpack_refuses_to_lose_steps():
    packed = kv.pack(*kv.pad(ROWS))
    with pytest.raises(ValueError, match=r"Row 0 has 3 steps.*total_length=2"):
        kv.unpack(packed, total_length=2)
    with pytest.raises(ValueError, match="inconsistent"):
        kv.unpack(packed._replace(data=packed.data[1:]))


DOCUMENTS = [[[1, 2, 3], [], [4]], [], [[5, 6]]]


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        lambda rows: [[np.array(step, "int32") for step in row] for row in rows],
        pd.Series,
        pytest.param(ragged, marks=pytest.mark.tensorflow),
    ],
)
def test_two_levels(form):
    padded, (outer, inner) = kv.pad(form(DOCUMENTS), 9, depth=2)
    none = [9, 9, 9]
    assert padded.tolist() == [[[1, 2, 3], none, [4, 9, 9]], [none] * 3, [[5, 6, 9], none, none]]
    assert padded.dtype.kind == "i"
    assert_array_equal(outer, np.array([3, 0, 1], "int32"), strict=True)
    assert_array_equal(inner, np.array([[3, 0, 1], [0, 0, 0], [2, 0, 0]], "int32"), strict=True)


@pytest.mark.parametrize(
    ("options", "first_row", "inner"),
    [
        ({"side": "left"}, [[0, 0], [1, 2]], [[0, 2], [1, 1]]),
        ({"max_length": 3}, [[1, 2], [0, 0], [0, 0]], [[2, 0, 0], [1, 1, 0]]),
        ({"max_length": (None, 3)}, [[1, 2, 0], [0, 0, 0]], [[2, 0], [1, 1]]),
        ({"max_length": (1, 1), "truncate": "left"}, [[2]], [[1], [1]]),
        ({"max_length": (1, 1), "truncate": "right"}, [[1]], [[1], [1]]),
        ({"multiple_of": 3}, [[1, 2, 0], [0, 0, 0], [0, 0, 0]], [[2, 0, 0], [1, 1, 0]]),
        ({"dtype": "float32", "padding_value": 0.5}, [[1, 2], [0.5, 0.5]], [[2, 0], [1, 1]]),
    ],
)
def test_options_apply_to_both_levels(options, first_row, inner):
    padded, lengths = kv.pad([[[1, 2]], [[3], [4]]], depth=2, **options)
    assert (padded[0].tolist(), lengths[1].tolist()) == (first_row, inner)


@pytest.mark.parametrize(
    ("rows", "value", "expected"),
    [
        ([[["a"]], [["b", "c"]]], "<pad>", [[["a", "<pad>"]], [["b", "c"]]]),
        ([[[[1, 2]]], []], 9, [[[[1, 2]]], [[[9, 9]]]]),
        ([[[1]], [[0.5]]], 0, [[[1.0]], [[0.5]]]),
        ([[[]], []], 0, [[[]], [[]]]),
        ([[], []], 0, [[], []]),
        ([], 0, []),
    ],
)
def test_values_of_two_levels_stay_exact(rows, value, expected):
    assert repr(kv.pad(rows, value, depth=2)[0].tolist()) == repr(expected)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (DOCUMENTS, {"depth": 3}, "depth"),
        (DOCUMENTS, {"depth": 1}, "depth=2"),
        (DOCUMENTS, {"time_major": True}, "batch-major"),
        (DOCUMENTS, {"max_length": 2}, "Row 0 has 3 steps.*truncate"),
        (DOCUMENTS, {"max_length": (3, 2)}, "inner sequences.*3 steps.*truncate"),
        (DOCUMENTS, {"max_length": (3, 3, 3)}, "one width or a pair"),
        (DOCUMENTS, {"max_length": (3, 3), "depth": 1}, "depth=2"),
        (DOCUMENTS, {"padding_value": 0.5}, "padding_value=0.5"),
        (DOCUMENTS, {"max_bytes": 215}, "216 bytes"),
        (ROWS, {}, "row 0 of `sequences` must be a sequence of sequences"),
        ([["ab", "c"]], {"padding_value": ""}, "sequence of sequences"),
        ([[[[1], [1, 2]]]], {}, "differ in shape"),
    ],
)
def test_bad_input_of_two_levels(rows, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kv.pad(rows, **{"depth": 2, **options})


@given(
    st.lists(st.lists(st.lists(st.integers(-9, 9), max_size=3), max_size=3), max_size=3),
    st.sampled_from(["left", "right"]),
)
def test_round_trips_of_two_levels(rows, side):
    back = kv.unpad(*kv.pad(rows, side=side, depth=2), side=side)
    assert [[step.tolist() for step in row] for row in back] == rows


def test_unpad_checks_both_levels():
    padded, (outer, inner) = kv.pad(DOCUMENTS, depth=2)
    with pytest.raises(ValueError, match="exceeds the 3 steps"):
        kv.unpad(padded, (outer, inner + 1))
    with pytest.raises(ValueError, match="exceeds the 3 steps"):
        kv.unpad(padded, (outer + 1, inner))
    with pytest.raises(ValueError, match="batch-major"):
        kv.unpad(padded, (outer, inner), time_major=True)
