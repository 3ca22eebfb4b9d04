"""PyTorch's packed layout on the host, with NumPy."""

from typing import Any, NamedTuple

import numpy as np

from keras_varlen._core.values import check_count, scalar, to_numpy
from keras_varlen._host.padding import host_batch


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
    padded, lengths = host_batch(padded, valid_length, time_major)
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
