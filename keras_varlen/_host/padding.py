"""Turns rows into a padded array or a packed one, and back."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_varlen._core.lengths import SIDES, check_rank, host_lengths, is_two_levels
from keras_varlen._core.values import check_choice, check_count, scalar, to_numpy
from keras_varlen._host.rows import as_nested_rows, as_rows, check_fits, common_dtype, feature_shape

_BATCH_MAJOR = "Two levels are always batch-major. Leave `time_major` out."


def pad(
    sequences: Iterable[Any],
    padding_value: Any = 0,
    *,
    side: str = "right",
    max_length: int | tuple[int | None, ...] | None = None,
    truncate: str | None = None,
    multiple_of: int | None = None,
    time_major: bool = False,
    dtype: Any = None,
    max_bytes: int | None = 8 * 2**30,
    depth: int = 1,
) -> tuple[np.ndarray, Any]:
    """Pads sequences into one array, and returns it with their lengths.

    Args:
        sequences: Any iterable of lists, arrays or tensors of shape `(length, ...)`, or a
            `tf.RaggedTensor`. The sequences may hold numbers, booleans or strings.
        padding_value: The value that fills the padding. The dtype must be able to hold it.
        side: Where the padding goes, `"right"` or `"left"`.
        max_length: Pad to exactly this width, rather than to the longest row's. With `depth=2`,
            give the outer width or the pair `(outer, inner)`.
        truncate: The side to cut from rows that are longer than `max_length`, `"right"` or
            `"left"`. With None, such a row raises an error.
        multiple_of: Round the width up to a multiple of this.
        time_major: Whether to put time on axis 0.
        dtype: The dtype of the result. The default is the common type of the rows that are not
            empty. A value that the dtype cannot hold raises an error, but floats may be rounded
            to shorter floats.
        max_bytes: A result that would be larger than this raises an error before it is
            allocated. None sets no limit.
        depth: 2 for sequences of sequences, such as the characters of a sentence's words. The
            other options then apply to both levels.

    Returns:
        An array of shape `(batch, time, ...)`, and int32 lengths of shape `(batch,)`. With
        `depth=2`, the array has the shape `(batch, time, inner, ...)`, and the lengths are the
        pair `(outer, inner)`, of shapes `(batch,)` and `(batch, time)`.

    Examples:
        >>> padded, valid_length = kv.pad([[0.5, 1.7], [0.9]], -1)
        >>> padded.tolist(), valid_length.tolist()
        ([[0.5, 1.7], [0.9, -1.0]], [2, 1])
        >>> padded, (outer, inner) = kv.pad([[[1, 2], [3]], [[4]]], depth=2)
        >>> padded.tolist(), outer.tolist(), inner.tolist()
        ([[[1, 2], [3, 0]], [[4, 0], [0, 0]]], [2, 1], [[2, 1], [1, 0]])
    """
    check_choice("side", side, SIDES)
    check_choice("truncate", truncate, (None, *SIDES))
    check_choice("depth", depth, (1, 2))
    pad_level = functools.partial(
        _pad_rows,
        padding_value=padding_value,
        side=side,
        truncate=truncate,
        multiple_of=multiple_of,
        max_bytes=max_bytes,
    )
    if depth == 1:
        return pad_level(as_rows(sequences), max_length, dtype, time_major=time_major)
    if time_major:
        raise ValueError(_BATCH_MAJOR)
    widths = max_length if isinstance(max_length, list | tuple) else (max_length, None)
    if len(widths) != 2:
        raise ValueError(f"`max_length` must be one width or a pair. Received: {max_length=}")
    check_count("max_length", widths[0], 0)
    rows = [_cut(row, i, widths[0], truncate) for i, row in enumerate(as_nested_rows(sequences))]
    try:
        steps, inner = pad_level([step for row in rows for step in row], widths[1], dtype)
    except ValueError as error:
        raise ValueError(f"Counting the inner sequences of all rows as rows: {error}") from error
    ends = np.cumsum([len(row) for row in rows], dtype="int64")
    padded, outer = pad_level(np.split(steps, ends)[:-1], widths[0], steps.dtype)
    inner, _ = pad_level(np.split(inner, ends)[:-1], padded.shape[1], "int32", padding_value=0)
    return padded.reshape(*inner.shape, *steps.shape[1:]), (outer, inner)


def _pad_rows(
    rows: list[np.ndarray],
    max_length: Any,
    dtype: Any,
    *,
    padding_value: Any,
    side: str,
    truncate: str | None,
    multiple_of: int | None,
    max_bytes: int | None,
    time_major: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    check_count("max_length", max_length, 0)
    check_count("multiple_of", multiple_of, 1)
    if max_length and multiple_of and max_length % multiple_of:
        raise ValueError(
            f"max_length={max_length} is the exact width, but is not a multiple of "
            f"multiple_of={multiple_of}. Pass only one of them."
        )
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
) -> list[Any]:
    """Reverses `kv.pad`: returns a list with a copy of each row's valid steps.

    Args:
        padded: An array or tensor of shape `(batch, time, ...)`.
        valid_length: Each row's number of valid steps. With the pair `(outer, inner)` from
            `kv.pad(..., depth=2)`, each row of the result is a list of arrays.
        side: Where the padding is, `"right"` or `"left"`.
        time_major: Whether `padded` has time on axis 0.

    Examples:
        >>> [row.tolist() for row in kv.unpad([[1, 2], [3, 0]], [2, 1])]
        [[1, 2], [3]]
    """
    check_choice("side", side, SIDES)
    if is_two_levels(valid_length):
        if time_major:
            raise ValueError(_BATCH_MAJOR)
        outer, inner = valid_length
        rows = unpad(padded, outer, side=side)
        counts = unpad(inner, outer, side=side)
        return [unpad(row, n, side=side) for row, n in zip(rows, counts, strict=True)]
    padded, lengths = _checked_batch(padded, valid_length, time_major)
    return [
        row[_valid_part(length, len(row), side)].copy()
        for row, length in zip(padded, lengths, strict=True)
    ]


class PackedSequence(NamedTuple):
    """The valid steps of a batch without its padding, in the layout of PyTorch's class.

    `data` holds step 0 of all rows, then step 1 of the rows that have one, and so on. Within
    each step, the longest row comes first.

    Attributes:
        data: The valid steps, of shape `(sum of lengths, ...)`.
        batch_sizes: The number of rows that reach each step.
        sorted_indices: The indices of the rows, longest first. Rows of equal length keep their
            order.
        unsorted_indices: Each row's position in `sorted_indices`.
    """

    data: np.ndarray
    batch_sizes: np.ndarray
    sorted_indices: np.ndarray
    unsorted_indices: np.ndarray


def pack(padded: Any, valid_length: Any, *, time_major: bool = False) -> PackedSequence:
    """Drops the padding of a batch, and returns its valid steps as a `kv.PackedSequence`.

    Args:
        padded: An array of shape `(batch, time, ...)`, padded on the right.
        valid_length: Each row's number of valid steps. Rows may come in any order, and may be
            empty.
        time_major: Whether `padded` has time on axis 0.

    Examples:
        >>> packed = kv.pack([[1, 0], [2, 3]], [1, 2])
        >>> packed.data.tolist(), packed.batch_sizes.tolist()
        ([2, 1, 3], [2, 1])
    """
    padded, lengths = _checked_batch(padded, valid_length, time_major)
    order = np.argsort(-lengths, kind="stable")
    valid = np.arange(lengths.max(initial=0))[:, None] < lengths[order]  # (time, batch)
    step, place = np.nonzero(valid)
    return PackedSequence(padded[order[place], step], valid.sum(axis=1), order, np.argsort(order))


def unpack(
    packed: PackedSequence,
    padding_value: Any = 0,
    *,
    total_length: int | None = None,
    time_major: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Reverses `kv.pack`: returns `(padded, valid_length)`, with the rows in their original order.

    Args:
        packed: A result of `kv.pack`, or a PyTorch `PackedSequence`.
        padding_value: The value that fills the padding.
        total_length: The width to pad to. The default is the length of the longest row.
        time_major: Whether to put time on axis 0.

    Examples:
        >>> padded, valid_length = kv.unpack(kv.pack([[1, 0], [2, 3]], [1, 2]), -1)
        >>> padded.tolist(), valid_length.tolist()
        ([[1, -1], [2, 3]], [1, 2])
    """
    check_count("total_length", total_length, 0)
    data, sizes = to_numpy(packed.data), to_numpy(packed.batch_sizes)
    if packed.sorted_indices is None:
        order = np.arange(sizes.max(initial=0))
    else:
        order = to_numpy(packed.sorted_indices)
    valid = np.arange(len(order)) < sizes[:, None]  # (time, batch)
    is_order = np.array_equal(np.sort(order), np.arange(len(order)))
    if not is_order or (np.diff(sizes) > 0).any() or not valid.sum() == sizes.sum() == len(data):
        raise ValueError(
            f"`packed` is inconsistent: it has {len(data)} steps of data, batch_sizes="
            f"{sizes} and sorted_indices={order}. Make it with `kv.pack`."
        )
    width = len(sizes) if total_length is None else total_length
    if width < len(sizes):
        raise ValueError(
            f"Row {order[0]} has {len(sizes)} steps, more than total_length={width}. "
            "Raise `total_length`, or leave it out."
        )

    filler = scalar(padding_value, data.dtype)
    dtype = np.result_type(data.dtype, filler.dtype)  # Strings may need more room.
    padded = np.full((len(order), width, *data.shape[1:]), filler, dtype)
    step, place = np.nonzero(valid)
    padded[order[place], step] = data
    lengths = np.bincount(order[place], minlength=len(order)).astype("int32")
    return (np.ascontiguousarray(padded.swapaxes(0, 1)) if time_major else padded), lengths


def _checked_batch(padded: Any, lengths: Any, time_major: bool) -> tuple[np.ndarray, np.ndarray]:
    """A batch-major array and its checked lengths."""
    array = to_numpy(padded)
    check_rank(array, "padded")
    array = array.swapaxes(0, 1) if time_major else array
    return array, host_lengths(lengths, *array.shape[:2])


def _cut(row: Any, index: int, max_length: int | None, truncate: str | None) -> Any:
    if max_length is None or len(row) <= max_length:
        return row
    if truncate is None:
        raise ValueError(
            f"Row {index} has {len(row)} steps, more than max_length={max_length}. "
            "Raise `max_length`, or pass truncate='right' or 'left' to cut that side."
        )
    return row[_valid_part(max_length, len(row), truncate)]


def _valid_part(length: int, width: int, side: str) -> slice:
    return slice(0, length) if side == "right" else slice(width - length, width)
