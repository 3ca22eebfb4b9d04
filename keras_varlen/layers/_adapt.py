"""Reads the valid steps out of whatever `Normalization.adapt` is given."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import native
from keras_varlen._core.lengths import is_two_levels
from keras_varlen._core.values import to_numpy
from keras_varlen._host.padding import unpad
from keras_varlen._keras import get_mask


def has_padding(x: Any) -> bool:
    return native.is_ragged(x) or get_mask(x) is not None or x.dtype == object


class ValidSteps:
    """The valid steps of each batch, in float64, and the number of axes that held them.

    Steps are shaped like the layer's input: `(steps, 1, ...)`, or `(steps, 1, 1, ...)` from
    two levels. A plain array of three axes or more may be a row or a batch. The layer's
    `axis` and, if it is built, its `rank` tell which. Where they leave both open and the
    statistics would differ, `assumed` says how such arrays were read.
    """

    def __init__(self, data: Any, axis: Sequence[int], rank: int | None) -> None:
        self._data, self._axis, self._rank = data, axis, rank
        self._are_rows: bool | None = None
        self.assumed: str | None = None

    def __iter__(self) -> Iterator[tuple[np.ndarray, int]]:
        for batch in self._batches():
            steps, axes = self._steps(batch[0] if isinstance(batch, tuple) else batch)
            yield np.expand_dims(steps, tuple(range(1, axes))).astype("float64"), axes

    def _batches(self) -> Iterator[Any]:
        data = self._data
        if isinstance(data, keras.utils.PyDataset):
            return (data[index] for index in range(len(data)))
        return iter([(data,)] if isinstance(data, tuple) or ops.is_tensor(data) else data)

    def _steps(self, x: Any) -> tuple[np.ndarray, int]:
        if isinstance(x, tuple):
            padded, lengths = x
            rows, axes = unpad(padded, lengths), 2
            if is_two_levels(lengths):
                rows, axes = [inner for row in rows for inner in row], 3
            return np.concatenate([np.zeros((0, *np.shape(padded)[axes:])), *rows]), axes
        if native.is_ragged(x):
            return to_numpy(x.values), 2
        if get_mask(x) is not None:
            mask = to_numpy(get_mask(x))
            return to_numpy(x)[mask], mask.ndim
        array = to_numpy(x)
        if array.ndim < 3:
            return array, 2
        if self._are_rows is None:
            self._are_rows = self._reads_as_rows(array.shape)
        return array if self._are_rows else array.reshape(-1, *array.shape[2:]), 2

    def _reads_as_rows(self, shape: tuple[int, ...]) -> bool:
        def fits(rank: int) -> bool:
            return all(-rank <= axis < rank and axis % rank >= 2 for axis in self._axis)

        rank = len(shape)
        if self._rank in (rank, rank + 1) and any(axis >= 0 for axis in self._axis):
            return self._rank == rank + 1
        if not fits(rank):
            return fits(rank + 1)
        if all(axis < 0 for axis in self._axis):
            return False  # Both readings give the same statistics.

        are_rows = False  # As Keras reads a dataset or a generator
        holds_objects = getattr(self._data, "dtype", None) == np.dtype("O")
        if isinstance(self._data, list) or holds_objects:
            shapes = [np.shape(x) for x in self._data if hasattr(x, "shape") or len(x)]
            if len({other[1:] for other in shapes}) > 1:
                return False  # Rows differ on their first axis alone.
            sizes = [other[0] for other in shapes]
            cut_evenly = len(set(sizes[:-1])) < 2 and sizes[-1] <= sizes[0]
            are_rows = not cut_evenly or shape[-1] == 1
        self.assumed = f"arrays of shape {shape} as {'rows' if are_rows else 'batches'}"
        return are_rows
