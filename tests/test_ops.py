import keras
import numpy as np
import pandas as pd
import pytest
from helpers import BACKEND, assert_close, host
from keras import ops

import keras_varlen as kv
from keras_varlen._backend import native

X = np.array([[1, 2, 3], [4, 5, 6]], "float32")


@pytest.mark.parametrize(
    "lengths",
    [
        [2, 1],
        (2.0, 1.0),
        [[2], [1]],
        np.array([2, 1], "uint8"),
        np.array([[2], [1]], "uint64"),
        pd.Series([2, 1], index=[1, 0]),
        pd.Series([2, 1], dtype="Int64"),
        ops.convert_to_tensor([2, 1], "int16"),
        ops.convert_to_tensor([[2.0], [1.0]]),
        [ops.convert_to_tensor(2), ops.convert_to_tensor(1)],
    ],
    ids=lambda lengths: type(lengths).__name__,
)
@pytest.mark.portable
def test_all_forms_of_lengths_agree(lengths):
    assert_close(kv.ops.sequence_last(X, lengths), [2, 4])
    assert_close(kv.layers.SequenceLast()(X, lengths), [2, 4])
    assert_close(kv.layers.SequenceLast()((X, lengths)), [2, 4])
    assert [len(row) for row in kv.unpad(X, lengths)] == [2, 1]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, -2], "row 1 is -2"),
        ([4, 1], "row 0 is 4.*3 steps"),
        ([1, 2**32 + 1], "row 1 is 4294967297"),
        ([1.5, 1], "row 0 is 1.5"),
        ([1, np.nan], "row 1 is nan"),
        ([1, np.inf], "row 1 is inf"),
        ([1], "1 entries.*2 rows"),
        (2, r"shape \(\)"),
        ([[1, 1], [1, 1]], r"shape \(2, 2\)"),
        ([True, False], "bool"),
        (["1", "2"], "integers"),
        (ops.cast([1, 2], "bfloat16"), "bfloat16"),
    ],
    ids=str,
)
@pytest.mark.portable
def test_bad_lengths(lengths, message):
    for function in (kv.ops.sequence_mask, kv.layers.SequenceMask(), kv.unpad, kv.pack):
        with pytest.raises((ValueError, TypeError), match=f"valid_length.*{message}"):
            function(X, lengths)


@pytest.mark.portable
def test_padding_is_never_read():
    x = ops.convert_to_tensor([[1, 2, np.nan], [np.inf, np.nan, np.nan]], "float32")
    for op, expected, gradient in (
        (kv.ops.sequence_mask, [[1, 2, 0], [0, 0, 0]], [[2, 4, 0], [0, 0, 0]]),
        (kv.ops.sequence_last, [2, 0], [[0, 4, 0], [0, 0, 0]]),
    ):

        def loss(x, op=op):
            return ops.sum(op(x, [2, 0]) ** 2), op(x, [2, 0])

        y, d_x, _ = native.differentiate(loss, x, [])
        assert_close(y, expected)
        assert_close(d_x, gradient)


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2)])
@pytest.mark.portable
def test_empty_axes(shape):
    x, lengths = np.ones(shape, "float32"), [0] * shape[0]
    assert tuple(kv.ops.sequence_mask(x, lengths).shape) == shape
    assert tuple(kv.ops.sequence_reverse(x, lengths).shape) == shape
    assert_close(kv.ops.sequence_last(x, lengths), np.zeros((shape[0], 2)))


def test_masks_and_lengths():
    assert host(kv.ops.length_to_mask([1, 0], 2)).tolist() == [[True, False], [False, False]]
    assert host(kv.ops.mask_to_length([[0, 1, 1], [1, 0, 1]])).tolist() == [2, 2]
    with pytest.raises(ValueError, match="row 0 is 3"):
        kv.ops.length_to_mask([3], 2)


@pytest.mark.portable
def test_booleans():
    assert host(kv.ops.sequence_mask(X > 9, [1, 3], True)).tolist() == [[0, 1, 1], [0, 0, 0]]


@pytest.mark.portable
def test_64_bit_integers_are_exact_or_refused():
    x = np.array([[2**62 + 1, 5]])
    for function in (lambda x, n: kv.ops.sequence_mask(x, n, 1 - 2**62), kv.layers.Pad(1 - 2**62)):
        if BACKEND == "jax":
            with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
                function(x, [1])
        else:
            assert host(function(x, [1])).tolist() == [[2**62 + 1, 1 - 2**62]]


@pytest.mark.tensorflow
def test_strings():
    x = np.array([["a", "b", "c"]])
    assert kv.ops.sequence_mask(x, [1], "-").numpy().tolist() == [[b"a", b"-", b"-"]]
    assert kv.ops.sequence_last(x, [2]).numpy().tolist() == [b"b"]
    assert kv.layers.Pad("-", max_length=4)(x, [2]).numpy().tolist() == [[b"a", b"b", b"-", b"-"]]


def test_in_a_functional_model(tmp_path):
    x, n = keras.Input((None,)), keras.Input((), dtype="int32")
    outputs = [
        kv.ops.sequence_last(kv.ops.sequence_reverse(x, n), n),
        kv.ops.sequence_mask(x, n, -1),
        kv.ops.mask_to_length(kv.ops.length_to_mask(n, 3)),
    ]
    keras.Model([x, n], outputs).save(tmp_path / "model.keras")
    first, masked, lengths = keras.saving.load_model(tmp_path / "model.keras")(
        [X, np.array([2, 1])]
    )
    assert_close(first, [1, 4])
    assert_close(masked, [[1, 2, -1], [4, -1, -1]])
    assert_close(lengths, [2, 1])
