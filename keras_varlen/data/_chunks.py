"""Long series in batches of one shape, for a model that carries its state from each to the next.

row 0    A a a a | a a C c | c c . .        A capital is a reset, and a dot is padding.
row 1    B b b D | d d d d | E e e .
"""

import heapq
import random
from dataclasses import replace
from typing import Any

import numpy as np
from keras import tree

from keras_varlen._core.values import check_count
from keras_varlen.data import _table, _weighing
from keras_varlen.data._batches import Served
from keras_varlen.data._layout import Options, Parts
from keras_varlen.data._plan import Batching, Plan
from keras_varlen.data._schedule import Order, Slot
from keras_varlen.data._supply import Supply


class Chunks(Served):
    """Batches of `((x, valid_length, resets), y, sample_weight)`, all of one shape.

    This is truncated backpropagation for a stateful model. The series lie end to end in
    `batch_size` rows of about equal length, which are cut into chunks of `width` steps. `resets`
    is true at the first step of each series. An epoch holds each step once, the weights make all
    steps count equally, and only the last batches have padding. Without targets, an item is
    `((x, valid_length, resets),)`.

    A model's `fit`, `evaluate` and `predict` keep the chunks in order. They first read the model,
    and refuse it unless each series gets the outputs that it would get whole and alone.

    Args:
        sequences: Unpadded series, in any form that `Batches` takes. Several inputs come in dicts
            and tuples, and must have the same steps.
        targets: A target for each step, nested likewise.
        batch_size: The number of rows, which the model's state must have too.
        width: The steps of a chunk. Gradients reach no further back than the chunk's start.
        shuffle: Whether each epoch puts the series of each row in a new order.
        seed: Decides the order of all epochs. By default it is drawn from the seed
            that `keras.utils.set_random_seed` sets.
        sample_weight: A weight for each series or each step, or a nest like `targets`.

    Examples:
        >>> chunks = kv.data.Chunks([[1], [2, 3], [4, 5, 6]], batch_size=2, width=2, shuffle=False)
        >>> [(x, valid_length, resets)] = chunks[0]
        >>> x.tolist(), resets.tolist()
        ([[4, 5], [1, 2]], [[True, False], [True, True]])
    """

    def __init__(
        self,
        sequences: Any,
        targets: Any = None,
        *,
        batch_size: int,
        width: int,
        shuffle: bool = True,
        seed: int | None = None,
        sample_weight: Any = None,
    ) -> None:
        super().__init__()
        check_count("batch_size", batch_size or 0, 1)
        check_count("width", width or 0, 1)
        check_count("seed", seed, 0)
        seed = random.getrandbits(63) if seed is None else seed
        table = _with_resets(sequences, targets, sample_weight, batch_size)
        lengths, axes = table.columns[table.layout.sequences[0]].lengths, table.layout.axes
        self._schedule = _Rows(lengths, batch_size, width, seed if shuffle else None)
        # To a supply, each row of each batch is an example.
        plan = Plan(*map(np.array, ([width], [batch_size], [[width] * len(axes)])))
        self._supply = Supply(
            table,
            Batching(batch_size, None, None, 1, None, is_fixed=True),
            replace(plan, counts=plan.sizes * len(self)),
            {},
            dict.fromkeys(axes, int(lengths.sum())),
            self._sample,
            _weighing.means_of(table, None),
            None,
        )
        self._turn_to(0)

    def _parts(self, slot: Slot, order: Order) -> Parts:
        table, rows = self._supply.table, self._schedule.pieces(slot, order)

        def joined(series: Any, pieces: list[tuple[int, slice]]) -> Any:
            return np.concatenate([series[i][steps] for i, steps in pieces]) if pieces else []

        found = {n: [joined(c.rows, pieces) for pieces in rows] for n, c in table.columns.items()}
        return self._supply.parts(table.with_rows(found), slot.bucket)

    def _by_series(self, batches: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        """An output for each step of the first batches, as one array for each series."""
        found = [[batches[0][0, :0]] for _ in range(len(self._supply.table))]
        for y, slot in zip(batches, self._order.slots, strict=False):
            for row, pieces in zip(y, self._schedule.pieces(slot, self._order), strict=True):
                ends = np.cumsum([steps.stop - steps.start for _, steps in pieces], dtype=int)
                for (series, _), piece in zip(pieces, np.split(row, ends), strict=False):
                    found[series].append(piece)
        return list(map(np.concatenate, found))


class _Rows:
    """Which series lie in which row. That never changes, so all epochs have as many batches."""

    def __init__(self, lengths: np.ndarray, rows: int, width: int, seed: int | None) -> None:
        self._lengths, self._seed, self._row = lengths, seed, np.zeros_like(lengths)
        totals = [(0, row) for row in range(rows)]
        for series in np.argsort(-lengths, kind="stable"):  # Each goes to the shortest row.
            total, row = totals[0]
            self._row[series] = row
            heapq.heapreplace(totals, (total + int(lengths[series]), row))
        steps = np.bincount(self._row, lengths, rows).astype("int64")
        self._bounds = list(zip(steps.cumsum() - steps, steps.cumsum(), strict=True))
        self.slots = [Slot(0, start, start + width, rows) for start in range(0, steps.max(), width)]

    def order(self, epoch: int) -> Order:
        """Its examples are the series, row after row, and below them the step where each ends."""
        series = np.flatnonzero(self._lengths)
        if self._seed is not None:
            series = np.random.default_rng([self._seed, epoch]).permutation(series)
        series = series[np.argsort(self._row[series], kind="stable")]
        return Order(epoch, self.slots, np.stack([series, self._lengths[series].cumsum()]))

    def pieces(self, slot: Slot, order: Order) -> list[list[tuple[int, slice]]]:
        """For each row of a batch: the series in it, each with its steps there."""
        series, ends = order.examples

        def between(low: int, high: int) -> list[tuple[int, slice]]:
            own = slice(ends.searchsorted(low, "right"), ends.searchsorted(high) + 1)
            starts = ends[own] - self._lengths[series[own]]
            steps = map(slice, (low - starts).clip(0), ends[own].clip(max=high) - starts)
            return list(zip(series[own], steps, strict=True)) if low < high else []

        return [between(a + slot.start, min(a + slot.stop, b)) for a, b in self._bounds]


def _with_resets(sequences: Any, targets: Any, sample_weight: Any, batch_size: int) -> _table.Table:
    """The series as a table whose columns all have the same steps. The last input is `resets`."""
    options = Options(None, None, True, None, True, None, batch_size)
    # With `per_step=False` any targets are read, so that the error below can name the cause.
    table = _table.read(sequences, targets, None, replace(options, per_step=False), None)
    lengths = table.columns[table.layout.sequences[0]].lengths
    for name, column in table.columns.items():
        if column.is_scalar or not np.array_equal(column.lengths, lengths):
            raise ValueError(
                f"A row of `Chunks` holds several series, so `{name}` needs an entry for each step "
                "of each. Repeat a value of a whole series along its steps. To score only the last "
                "step, give the others a `sample_weight` of 0."
            )
    if not lengths.any():
        raise ValueError("All series are empty.")
    x, y = (nest and tree.map_structure(own.get, nest) for nest, own in table.entries()[:2])
    first = np.arange(lengths.max()) == 0
    inputs, options = (
        (x, [first[:n] for n in lengths]),
        replace(options, per_step=True, resets=True),
    )
    table = _table.read(inputs, y, sample_weight, options, None)
    if not any(table.columns[name].is_scalar for name in table.layout.weights.values()):
        return table
    names, given = table.entries()[2]
    spread = {n: [*map(np.broadcast_to, w, lengths)] for n, w in given.items() if w is not None}
    return _table.read(inputs, y, tree.map_structure(spread.get, names), options, None)
