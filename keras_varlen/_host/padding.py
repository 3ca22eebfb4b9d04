"""Padding and unpadding on the host, with NumPy."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_varlen._core.lengths import SIDES, check_rank, host_lengths
from keras_varlen._core.values import (
    check_choice,
    check_count,
    scalar,
    to_numpy,
)
from keras_varlen._host.rows import as_rows, check_fits, common_dtype, feature_shape


def pad(
    sequences: Iterable[Any],
    padding_value: Any = 0,
    *,
    side: str = "right",
    max_length: int | None = None,
    truncate: str | None = None,
    multiple_of: int | None = None,
    time_major: bool = False,
    dtype: Any = None,
    max_bytes: int | None = 8 * 2**30,
) -> tuple[np.ndarray, np.ndarray]:
    """Pads sequences into one array, and returns it with their lengths.

    Args:
        sequences: Lists, arrays or tensors of shape `(length, ...)`, in any iterable,
            or a `tf.RaggedTensor`. They may hold numbers, booleans or strings.
        padding_value: What fills the padding. The dtype must be able to hold it.
        side: Where the padding goes, `"right"` or `"left"`.
        max_length: Pad to exactly this width, rather than to the longest row's.
        truncate: The side to cut from rows longer than `max_length`. With None,
            such a row raises.
        multiple_of: Round the width up to a multiple of this.
        time_major: Whether to put time on axis 0.
        dtype: By default the common type of the rows that are not empty. A value
            that it cannot hold raises; floats may be rounded to shorter floats.
        max_bytes: Refuse a larger result, before allocating it. None is no limit.

    Returns:
        An array of shape `(batch, time, ...)`, and int32 lengths of shape `(batch,)`.

    Examples:
        >>> padded, valid_length = kv.pad([[0.5, 1.7], [0.9]], -1)
        >>> padded.tolist(), valid_length.tolist()
        ([[0.5, 1.7], [0.9, -1.0]], [2, 1])
    """
    check_choice("side", side, SIDES)
    check_choice("truncate", truncate, (None, *SIDES))
    check_count("max_length", max_length, 0)
    check_count("multiple_of", multiple_of, 1)
    if max_length and multiple_of and max_length % multiple_of:
        raise ValueError(
            f"max_length={max_length} is the exact width, but is not a multiple of "
            f"multiple_of={multiple_of}. Pass only one of them."
        )
    rows = as_rows(sequences)
    features = feature_shape(rows)
    if max_length is not None:
        rows = [_cut(row, i, max_length, truncate) for i, row in enumerate(rows)]
    lengths = np.array([len(row) for row in rows], "int64")
    width = int(lengths.max(initial=0)) if max_length is None else int(max_length)
    width += -width % (multiple_of or 1)

    explicit = dtype is not None
    dtype = np.dtype(dtype) if explicit else common_dtype(rows, padding_value)
    if dtype.kind in "US" and not dtype.itemsize:
        dtype, explicit = np.result_type(dtype, *{row.dtype for row in rows}), False
    filler = scalar(padding_value, dtype)
    if dtype.kind in "US" and np.result_type(dtype, filler) != dtype:
        if explicit:
            raise ValueError(
                f"dtype={dtype} is too short for padding_value={padding_value!r}. "
                "Leave `dtype` out."
            )
        dtype = np.result_type(dtype, filler)

    size = len(rows) * width * math.prod(features) * dtype.itemsize
    if max_bytes is not None and size > max_bytes:
        raise ValueError(
            f"Padding {len(rows)} rows to {width} steps would take {size:,} bytes, more "
            f"than max_bytes={max_bytes:,}. The longest is row {lengths.argmax()}, with "
            f"{lengths.max()} steps. Pad smaller batches, cut rows with `max_length` "
            "and `truncate`, or raise `max_bytes`."
        )

    shape = (width, len(rows)) if time_major else (len(rows), width)
    padded = np.full((*shape, *features), filler, dtype)
    by_row = padded.swapaxes(0, 1) if time_major else padded
    for index, row in enumerate(rows):
        if len(row):
            check_fits(row, index, dtype, explicit)
            by_row[index, _valid_part(len(row), width, side)] = row
    return padded, lengths.astype("int32")


def unpad(
    padded: Any, valid_length: Any, *, side: str = "right", time_major: bool = False
) -> list[np.ndarray]:
    """Returns a copy of each row's valid steps: the inverse of `pad`.

    Examples:
        >>> [row.tolist() for row in kv.unpad([[1, 2], [3, 0]], [2, 1])]
        [[1, 2], [3]]
    """
    check_choice("side", side, SIDES)
    padded, lengths = host_batch(padded, valid_length, time_major)
    return [
        row[_valid_part(length, len(row), side)].copy()
        for row, length in zip(padded, lengths, strict=True)
    ]


def host_batch(padded: Any, valid_length: Any, time_major: bool) -> tuple[np.ndarray, np.ndarray]:
    """A batch-major array and its checked lengths."""
    array = to_numpy(padded)
    check_rank(array, "padded")
    array = array.swapaxes(0, 1) if time_major else array
    return array, host_lengths(valid_length, *array.shape[:2])


def _cut(row: np.ndarray, index: int, max_length: int, truncate: str | None) -> np.ndarray:
    if len(row) <= max_length:
        return row
    if truncate is None:
        raise ValueError(
            f"Row {index} has {len(row)} steps, more than max_length={max_length}. "
            "Raise `max_length`, or pass truncate='right' or 'left' to cut that side."
        )
    return row[_valid_part(max_length, len(row), truncate)]


def _valid_part(length: int, width: int, side: str) -> slice:
    return slice(0, length) if side == "right" else slice(width - length, width)
