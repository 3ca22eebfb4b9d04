"""One input or target of a data set that is in memory, with an entry for each example."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_varlen._core.values import to_numpy
from keras_varlen._host.padding import pad
from keras_varlen._host.rows import (
    ColumnOrder,
    UnevenStepsError,
    as_nested_rows,
    as_rows,
    as_values,
    common_dtype,
    feature_shape,
    ungrouped,
    unwrapped,
)


class Column:
    """The entries of one input or target, which it measures and pads without first copying.

    `depth` is 2 for sequences of sequences. With None, the depth is 2 only if the data need
    that. `order` holds the columns of data frames that were read earlier.
    """

    def __init__(
        self, data: Any, name: str, depth: int | None = 1, order: ColumnOrder | None = None
    ) -> None:
        self.order = order or ColumnOrder()
        ragged = hasattr(data, "ragged_rank")
        data = unwrapped(ungrouped(data), f"`{name}`")
        if getattr(data, "ndim", 0) > 1 and not ragged:
            data = to_numpy(data)
        self.is_array = str(getattr(data, "dtype", "object")) != "object" and not ragged
        if isinstance(data, Iterable) and not hasattr(data, "__len__") and not ragged:
            data = list(data)
        first = next(iter(data), None) if isinstance(data, Iterable) else None
        self.is_scalar = is_single(first)
        try:
            try:
                self._read(data, depth or 1)
            except UnevenStepsError:
                if depth is not None:
                    raise
                self._read(data, 2)
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("`sequences`", f"`{name}`")) from error
        self.lengths = measured(self.rows, 0)
        self.varies = bool((self.lengths != self.lengths[:1]).any())

    def _read(self, data: Any, depth: int) -> None:
        self.rows: Any
        self.features: tuple[int, ...]
        if self.is_scalar and not isinstance(data, str | bytes):
            self.rows = as_values(to_numpy(data) if self.is_array else list(data))[:, None]
            self.depth, self.features, self.dtype = 1, (), self.rows.dtype
            return
        self.rows = (
            as_rows(data, self.order, True) if depth == 1 else as_nested_rows(data, self.order)
        )
        innermost = self.rows if depth == 1 else [step for row in self.rows for step in row]
        self.depth, self.features = depth, feature_shape(innermost)
        self.dtype = common_dtype(innermost)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "USO"

    def longest(self, level: int) -> np.ndarray:
        """Each example's length, or at level 1 that of its longest inner sequence."""
        return measured(self.rows, level) if level else self.lengths

    def difference(self, other: "Column", level: int) -> str:
        """A sentence on the first row in which their lengths differ down to that level, or `""`."""
        for row in np.flatnonzero(self.lengths != other.lengths):
            return f" In row {row} they have {self.lengths[row]} and {other.lengths[row]} steps."
        for row, pair in enumerate(zip(self.rows, other.rows, strict=True) if level else ()):
            own, theirs = ([len(step) for step in steps] for steps in pair)
            if own != theirs:
                return f" In row {row} their inner lengths are {own} and {theirs}."
        return ""

    def padded(
        self,
        entries: Sequence[Any],
        widths: Sequence[int],
        *,
        rows: int = 0,
        padding_value: Any = None,
        dtype: Any = None,
        side: str = "right",
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """A batch of entries that are like this column's, and the lengths of each level.

        Empty rows fill the batch up to `rows`. `widths` has a width for each level. If it is
        empty, the entries are values of one shape, which are stacked.
        """
        empty: Any = np.zeros((0, *self.features), self.dtype) if self.depth == 1 else []
        entries = [*entries, *[empty] * (rows - len(entries))]
        dtype = np.dtype(self.dtype if dtype is None else dtype)
        if padding_value is None:
            padding_value = "" if dtype.kind in "USO" else 0
        sizes = tuple(widths) or (int(self.lengths[0]),)
        batch, lengths = pad(
            entries,
            padding_value,
            side=side,
            depth=self.depth,
            max_length=sizes if self.depth == 2 else sizes[0],
            dtype=None if dtype.kind in "US" else dtype,  # Other entries may be longer strings.
            max_bytes=None,
        )
        if batch.shape != (shape := (len(entries), *sizes, *self.features)):
            batch = np.full(shape, padding_value, batch.dtype)  # All rows are empty.
        levels = list(lengths) if self.depth == 2 else [lengths]
        return batch[:, 0] if self.is_scalar else batch, levels[: len(widths)]


def measured(rows: Sequence[Any], level: int, combine: Callable[..., int] = max) -> np.ndarray:
    """Each row's length, or at level 1 what `combine` makes of its inner lengths."""
    lengths = (combine([0, *map(len, row)]) for row in rows) if level else map(len, rows)
    return np.fromiter(lengths, "int64", len(rows))


def is_single(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "shape", None) == ()
