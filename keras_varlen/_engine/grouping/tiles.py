"""Groups of a few fixed shapes, for XLA, which compiles each shape once for all lengths.

A *tile* is a group with a width from a short ladder, and as many rows as give all tiles
about the same area. Each width has a loop, whose number of turns follows from the lengths.
Such a loop has no gradient of its own, so the backward pass computes each tile again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import add_to, cast_like, is_float, new_totals, pick, replaced
from keras_varlen._engine.grouping.job import Job, fold, unfold
from keras_varlen._reading.reading import Place

# Each width is compiled, forward and backward, so there are few. They are in 64ths of the time.
_LADDER = (64, 32, 18, 10)
# The steps of a tile, in units of a call's overhead. Half of the last tile is idle, on average.
_AREA = 4
# Tiles are computed twice and are partly idle, so a batch of no more than these is one call.
_FEW_TILES = 2


class _Shape(NamedTuple):
    rows: Size
    widths: tuple[Size, ...]


class _Tiling(NamedTuple):
    """The arguments of a pass that have no gradient."""

    tensors: tuple[Tensor, ...]  # The operands, with their steps folded, then the variables
    order: Tensor  # The rows, widest tile first
    turns: list[Tensor]  # The number of tiles of each shape
    lengths: list[Tensor]
    positions: list[Tensor]


def run(job: Job) -> list[Tensor]:
    shapes = _shapes(job)
    if isinstance(shapes[0].rows, int) and shapes[0].rows == job.batch:
        return job.whole()
    pairs = zip(job.operands, job.axes, strict=True)
    tensors = *(x if axis is None else fold(x) for x, axis in pairs), *job.values()
    lengths = [prefix.lengths for prefix in job.prefixes]
    positions = list(map(job.positions, range(len(lengths))))
    tiling = _Tiling(tensors, *_plan(shapes, lengths), lengths, positions)
    passes = _Passes(job, shapes, tiling)
    function = xla.with_gradient(
        passes.forward, lambda *args: (passes.forward(*args), ()), passes.backward
    )
    results = function(pick(tensors, passes.floats), tiling)
    return [
        y if time is None else unfold(y, job.batch, time)
        for y, time in zip(results, passes.times, strict=True)
    ]


def _shapes(job: Job) -> list[_Shape]:
    ladder = [tuple((time * rung + 63) // 64 for time in job.widths) for rung in _LADDER]
    area: Size = _AREA * job.overhead
    whole = job.batch * sum(job.widths)
    if isinstance(whole, int):
        area = whole if whole <= _FEW_TILES * area else max(area, sum(job.widths))
        shapes = [_Shape(min(area // sum(w), job.batch), w) for w in dict.fromkeys(ladder)]
        # Once a tile holds all rows, a narrower one would hardly pay for its compile.
        return shapes[: 1 + sum(shape.rows < job.batch for shape in shapes)]
    area = ops.where(whole <= _FEW_TILES * area, whole, ops.maximum(area, sum(job.widths)))
    return [_Shape(ops.minimum(area // sum(widths), job.batch), widths) for widths in ladder]


def _plan(shapes: list[_Shape], lengths: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The order of the rows, and each shape's number of tiles, which shorter rows fill up."""

    def fits(shape: _Shape) -> Tensor:
        each = [n <= width for n, width in zip(lengths, shape.widths, strict=True)]
        return ops.cast(functools.reduce(ops.logical_and, each), "int32")

    narrowest, done, turns = sum(map(fits, shapes)) - 1, 0, []
    for index, shape in enumerate(shapes):
        left = ops.maximum(ops.sum(ops.cast(narrowest <= index, "int32")) - done, 0)
        turns.append((left + shape.rows - 1) // shape.rows)
        done += turns[-1] * shape.rows
    order, batch = ops.cast(ops.argsort(narrowest), "int32"), ops.shape(narrowest)[0]
    if isinstance(shapes[0].rows, int):
        return order, turns
    # Only XLA will know whether the widest tile holds the batch. If so, the turns are constants,
    # so it removes the loops, and then finds that the backward pass repeats the forward one.
    is_whole = shapes[0].rows == batch
    turns = [ops.where(is_whole, int(index == 0), n) for index, n in enumerate(turns)]
    return ops.where(is_whole, ops.arange(batch, dtype="int32"), order), turns


class _Tile:
    """The rows of one tile, which begin at index `start` of `_Tiling.order`.

    Where the tile reaches beyond the batch, its rows are idle copies of the last row.
    """

    def __init__(self, tiling: _Tiling, shape: _Shape, start: Tensor) -> None:
        self._tiling, self._shape, self.start = tiling, shape, start
        place, batch = start + ops.arange(shape.rows, dtype="int32"), ops.shape(tiling.order)[0]
        self.busy = place < batch
        self._rows = xla.take_rows(tiling.order, ops.minimum(place, batch - 1))
        self.lengths = [xla.take_rows(n, self._rows) for n in tiling.lengths]

    def take(self, x: Tensor, place: Place, width: Size = None) -> Tensor:
        """This tile of a tensor whose steps are folded. `width` is needed for `"front"`."""
        return xla.take_rows(x, self._index(x, place, width))

    def put(self, x: Tensor, place: Place, tile: Tensor) -> Tensor:
        if place is None:
            return xla.set_rows(x, ops.where(self.busy, self._rows, -1), tile)
        index = masking.fill(self._index(x, place, ops.shape(tile)[1]), self.busy, -1)
        return xla.set_rows(x, fold(index), fold(tile))

    def _index(self, x: Tensor, place: Place, width: Size) -> Tensor:
        if place is None:
            return self._rows
        if isinstance(place, str):  # At the front
            time = ops.shape(x)[0] // ops.shape(self._tiling.order)[0]
            return ops.expand_dims(self._rows * time, 1) + ops.arange(width, dtype="int32")
        positions = xla.take_rows(self._tiling.positions[place], self._rows)
        return positions[:, : self._shape.widths[place]]


class _Passes:
    """The forward and backward loops over the tiles.

    Both take the tensors of `_Tiling.tensors` whose indices are in `floats`. The results have
    their steps folded.
    """

    def __init__(self, job: Job, shapes: list[_Shape], tiling: _Tiling) -> None:
        self._job, self._shapes, self._count = job, shapes, len(job.operands)
        trains = [True] * self._count + [v.trainable for v in job.variables]
        self.floats = [i for i, x in enumerate(tiling.tensors) if is_float(x.dtype) and trains[i]]
        # Only the shapes of this tile's results are used, so XLA drops its computation.
        tile = _Tile(tiling, shapes[0], ops.zeros((), "int32"))
        examples = self._call(tile, self._read(tile, tiling.tensors))
        pairs = list(zip(examples, job.places, strict=True))
        self.times = [None if place is None else ops.shape(y)[1] for y, place in pairs]
        self._rows = [ops.shape(y)[1 if place is None else 2 :] for y, place in pairs]

    def forward(self, floats: Sequence[Tensor], tiling: _Tiling) -> tuple[Tensor, ...]:
        job, tensors = self._job, replaced(tiling.tensors, self.floats, floats)

        def add(tile: _Tile, results: Nest) -> Nest:
            found = self._call(tile, self._read(tile, tensors))
            return tuple(map(tile.put, results, job.places, found))

        empty = tuple(
            ops.zeros((job.batch if time is None else job.batch * time, *row), dtype)
            for time, row, dtype in zip(self.times, self._rows, job.dtypes, strict=True)
        )
        return self._each_tile(tiling, add, empty)

    def backward(self, floats: Sequence[Tensor], tiling: _Tiling, _: Nest, d_results: Nest) -> Nest:
        job, tensors = self._job, replaced(tiling.tensors, self.floats, floats)
        axes = [job.axes[index] for index in self.floats if index < self._count]
        outputs = [index for index, dtype in enumerate(job.dtypes) if is_float(dtype)]

        def add(tile: _Tile, carry: Nest) -> Nest:
            given = self._read(tile, tensors)

            def objective(*chosen: Tensor) -> Tensor:
                """A sum whose gradient for each result is this tile's part of `d_results`."""
                results, total = self._call(tile, replaced(given, self.floats, chosen)), 0.0
                for index in outputs:
                    y, place = results[index], job.places[index]
                    width = None if place is None else ops.shape(y)[1]
                    d = tile.take(d_results[index], place, width)
                    total += ops.sum(ops.cast(y * masking.fill(d, tile.busy), "float32"))
                return total

            found = xla.vjp(objective, pick(given, self.floats), ops.ones((), "float32"))
            return tuple(map(tile.put, carry[0], axes, found)), add_to(carry[1], found[len(axes) :])

        weights = floats[len(axes) :]
        empty = tuple(map(ops.zeros_like, floats[: len(axes)])), new_totals(weights)
        d_operands, totals = self._each_tile(tiling, add, empty)
        return *d_operands, *cast_like(totals, weights)

    def _each_tile(self, tiling: _Tiling, add: Callable[[_Tile, Nest], Nest], carry: Nest) -> Any:
        def body(shape: _Shape, start: Tensor, turn: Tensor, carry: Nest) -> Nest:
            return add(_Tile(tiling, shape, start + turn * shape.rows), carry)

        start = ops.zeros((), "int32")
        for shape, turns in zip(self._shapes, tiling.turns, strict=True):
            carry = xla.repeat(turns, functools.partial(body, shape, start), carry)
            start += turns * shape.rows
        return carry

    def _read(self, tile: _Tile, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return *map(tile.take, tensors, self._job.axes), *tensors[self._count :]

    def _call(self, tile: _Tile, given: Sequence[Tensor]) -> list[Tensor]:
        return self._job(given[: self._count], tile.lengths, given[self._count :], tile.start)
