"""What Keras reads in place of a `Batches`: its batches, as that one call needs them."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_varlen._keras import feeding

_MOST_BYTES = 8 * 2**30


class Fed(keras.utils.PyDataset):
    """`item(index)` gives a batch, and `indices(index)` of `batches` the examples in it."""

    def __init__(self, batches: Any, item: Callable[[int], Any], side: str) -> None:
        super().__init__(batches.workers, batches.use_multiprocessing, batches.max_queue_size)
        self._of, self._item, self._side = batches, item, side
        self._rows: list[int] | None = None  # Of each batch, until `predict` has its results

    def expect_predictions(self, rows: list[int], steps: int | None) -> None:
        if steps is not None and steps < len(self):
            raise ValueError(
                f"steps={steps} would predict for only some buckets, not for the first rows. "
                "Leave `steps` out, and make `Batches` of the rows that you want."
            )
        self._rows = rows

    def __len__(self) -> int:
        return len(self._of)

    def __getitem__(self, index: int) -> Any:
        return self._item(index)

    def on_epoch_begin(self) -> None:
        self._of.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._of.on_epoch_end()
        feed = None if self._rows is None else feeding.find(self)
        if feed is not None and feed.join_predictions(self._in_order):
            self._rows = None

    def _in_order(self, batches: list[np.ndarray]) -> np.ndarray:
        """One output for all examples in their order, without empty rows, padded with zeros."""
        assert self._rows is not None
        examples = list(map(self._of.indices, range(len(self))))
        places = np.argsort(np.argsort(np.concatenate(examples)))
        shape = len(places), *np.max([y.shape for y in batches], axis=0)[1:]
        is_uneven = any(y.shape[1:] != shape[1:] for y in batches)
        if is_uneven and np.prod(shape, dtype=float) * batches[0].itemsize > _MOST_BYTES:
            raise ValueError(
                f"Padded to the longest row, an output of shape {shape} would take more than "
                f"{_MOST_BYTES:,} bytes. `kv.predict` returns each row at its own length."
            )
        joined = np.full(shape, b"" if batches[0].dtype == object else 0, batches[0].dtype)
        rows = (row for y in batches for row in y)  # `steps_per_execution` joins some batches.
        is_real = (
            i < len(own) for own, n in zip(examples, self._rows, strict=True) for i in range(n)
        )
        kept = (row for row, real in zip(rows, is_real, strict=True) if real)
        for place, row in zip(places, kept, strict=True):
            starts = np.subtract(shape[1:], np.shape(row)) * (self._side == "left")
            joined[(place, *map(slice, starts, starts + np.shape(row)))] = row
        return joined
