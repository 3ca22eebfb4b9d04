"""Long series in batches of one shape, for a model that carries its state from each to the next.

row 0    A a a a | a a C c | c c . .        A capital is a reset, and a dot is padding.
row 1    B b b D | d d d d | E e e .
"""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_varlen._core.values import check_count
from keras_varlen._host.columns import Column
from keras_varlen.data import _columns
from keras_varlen.data._batches import Order, Served
from keras_varlen.data._plan import Batching, Plan, Slot
from keras_varlen.data._supply import Supply
from keras_varlen.data._table import ColumnOptions, Parts, Table, join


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
        super().__init__(shuffle, seed)
        check_count("batch_size", batch_size or 0, 1)
        check_count("width", width or 0, 1)
        table = _with_resets(sequences, targets, sample_weight)
        self._lengths, self._width = table.fields[table.sequences[0]].like.lengths, width
        # A series never changes its row, so all epochs have as many batches.
        self._row, totals = np.zeros_like(self._lengths), [(0, row) for row in range(batch_size)]
        for series in np.argsort(-self._lengths, kind="stable"):  # Each goes to the shortest row.
            total, row = totals[0]
            self._row[series] = row
            heapq.heapreplace(totals, (total + int(self._lengths[series]), row))
        steps = np.bincount(self._row, self._lengths, batch_size).astype("int64")
        self._bounds = list(zip(steps.cumsum() - steps, steps.cumsum(), strict=True))
        # To a supply, each row of each batch is an example.
        sizes, widths = np.array([batch_size]), np.full((1, len(table.axes)), width)
        batching = Batching(batch_size, is_fixed=True)
        plan = Plan(batching, sizes, widths, sizes * -(-steps.max() // width))
        self._supply = Supply(table, plan, dict.fromkeys(table.axes, steps.sum()), self._sample)
        self._turn_to(0)

    def _dealt(self, rng: np.random.Generator | None) -> tuple[list[Slot], np.ndarray]:
        """The examples are the series, row after row, and below them the step where each ends."""
        series = np.flatnonzero(self._lengths)
        series = series if rng is None else rng.permutation(series)
        series = series[np.argsort(self._row[series], kind="stable")]
        return self._supply.plan.slots, np.stack([series, self._lengths[series].cumsum()])

    def _pieces(self, slot: Slot, order: Order) -> list[list[tuple[int, slice]]]:
        """For each row of a batch: the series in it, each with its steps there."""
        (series, ends), first = order.examples, slot.start // slot.rows * self._width

        def between(low: int, high: int) -> list[tuple[int, slice]]:
            own = slice(ends.searchsorted(low, "right"), ends.searchsorted(high) + 1)
            starts = ends[own] - self._lengths[series[own]]
            steps = map(slice, (low - starts).clip(0), ends[own].clip(max=high) - starts)
            return list(zip(series[own], steps, strict=True)) if low < high else []

        return [between(a + first, min(a + first + self._width, b)) for a, b in self._bounds]

    def _parts(self, slot: Slot, order: Order) -> Parts:
        def joined(series: Sequence[Any], pieces: list[tuple[int, slice]]) -> Any:
            return np.concatenate([series[i][steps] for i, steps in pieces]) if pieces else []

        columns, rows = self._supply.table.entries, self._pieces(slot, order)
        entries = {name: [joined(x, pieces) for pieces in rows] for name, x in columns.items()}
        return self._supply.parts(entries, slot)

    def _by_example(self, batches: Sequence[np.ndarray]) -> list[np.ndarray]:
        """An output for each step of the first batches, as one array for each series."""
        found = [[batches[0][0, :0]] for _ in self._lengths]
        for y, slot in zip(batches, self._order.slots, strict=False):
            for row, pieces in zip(y, self._pieces(slot, self._order), strict=True):
                ends = np.cumsum([steps.stop - steps.start for _, steps in pieces], dtype=int)
                for (series, _), piece in zip(pieces, np.split(row, ends), strict=False):
                    found[series].append(piece)
        return list(map(np.concatenate, found))


def _with_resets(sequences: Any, targets: Any, sample_weight: Any) -> Table:
    """The series as a table whose columns all have the same steps. The last input is `resets`."""
    # With `per_step=False` any targets are read, so that the error below can name the cause.
    table = _columns.read((sequences, targets, None), ColumnOptions(per_step=False), None)
    lengths = table.fields[table.sequences[0]].like.lengths
    for name, each in table.fields.items():
        if each.like.is_scalar or not np.array_equal(each.like.lengths, lengths):
            raise ValueError(
                f"A row of `Chunks` holds several series, so `{name}` needs an entry for each step "
                "of each. Repeat a value of a whole series along its steps. To score only the last "
                "step, give the others a `sample_weight` of 0."
            )
    if not lengths.any():
        raise ValueError("All series are empty.")
    (x, y, _), first = join(table.structure, table.entries), np.arange(lengths.max()) == 0
    data = (x, [first[:n] for n in lengths]), y, sample_weight
    table = _columns.read(data, ColumnOptions(per_step=True, resets=True), None)
    fields = dict(table.fields)
    for name, each in fields.items():
        if each.like.is_scalar:  # The weight of a series goes to each of its steps.
            spread = Column([*map(np.broadcast_to, each.like.rows, lengths)], name)
            fields[name] = replace(each, like=spread, depth=1)
    return replace(table, fields=fields)
