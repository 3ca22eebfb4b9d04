"""The CPU's layout: few lanes serve all rows.

The valid steps of all rows are laid end to end and cut into `lanes` pieces of
equal length, which run side by side. No lane is shorter than the longest row,
so a row is cut at most once, and its two parts never overlap in time: it begins
at the start of the next lane and finishes at the end of its own (McNaughton's
wrap-around rule). Three rows of lengths 3, 4 and 1 fill two lanes exactly:

    lane 0:  a0 a1 a2 b3
    lane 1:  b0 b1 b2 c0

The passes loop over the chunks in use, so the kernels never see the padded width. Outside XLA,
only valid steps take memory, and the matmuls of one chunk overlap with the steps of another.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from keras import ops, tree

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Function, Nest, Pair, Size, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._core.values import add_to, cast_like, new_totals, pick
from keras_varlen._engine.pieces import pieces, power_of_two
from keras_varlen._engine.recurrent.fused.recurrence import (
    BatchSteps,
    Operands,
    Recurrence,
    Slots,
    Stepped,
)

# With a lane for every four rows, none is idle until three quarters of a batch are padding.
_ROWS_PER_LANE = 4
# A step reads the whole recurrent kernel, so fewer lanes than these are slow. More than these
# gain little, unless the cell is wide.
_FEW_LANES, _MANY_LANES, _WIDTH_PER_LANE = 8, 16, 32
# That reading takes as long as computing a lane for so much width, within these limits.
_WIDTH_PER_OVERHEAD, _OVERHEADS = 128, (3, 16)
# Each other number of lanes is another compile. A full batch takes one if that saves this share
# of its time. A short batch comes once in an epoch, so it must save this many multiplications.
_SHARE_WORTH_A_COMPILE, _WORK_WORTH_A_COMPILE = 1 / 5, 2**31
# A chunk holds about this many gate values, to stay in cache...
_CHUNK_VALUES = 2**18
# ...with slots enough for matmuls to reach their full rate, but few idle ones in the last chunk.
_MIN_CHUNK_SLOTS, _MAX_CHUNK_SLOTS, _CHUNK_STEPS = 256, 512, (8, 64)
# Outside XLA each chunk is a call of its own, so inference on rows of two such chunks or more takes
# longer ones: this many steps, within this many gate values.
_LONG_CHUNK_STEPS, _LONG_CHUNK_VALUES = 32, 2**21


class Schedule(NamedTuple):
    source: Tensor  # (chunks, steps, lanes): `row * time + t` of each slot, -1 if idle
    slot: Tensor  # (batch, time): the place of each valid step in `source`, and any at padding
    steps: Tensor  # Of each lane
    chunks: Tensor  # Those in use. Under XLA, `source` has room for a batch without padding.


@dataclass(frozen=True)
class Lanes:
    def scan(self, name: str, step: Function, reverse: bool) -> Function:
        def kernel(
            shared: Nest, chunk: Slots, inputs: Nest, table: Tensors, like: Tensors, totals: Tensors
        ) -> Stepped:
            size = ops.shape(chunk.row)
            count = ops.minimum(size[0], chunk.steps_left)

            def body(done: Tensor, carry: Nest) -> Nest:
                (table, written, totals), t = carry, count - 1 - done if reverse else done
                row, x = tree.map_structure(lambda x: xla.take_block(x, t), (chunk.row, inputs))
                lanes = Slots(row >= 0, row, chunk.steps_left - t)
                state, results, terms = step(shared, lanes, x, tuple(map(lanes.read, table)))
                pairs = zip(table, state, strict=True)
                table = tuple(xla.set_rows(old, row, new) for old, new in pairs)
                return table, _store(written, t, results), add_to(totals, terms)

            empty = tuple(ops.zeros((*size, ops.shape(y)[1]), y.dtype) for y in like)
            return xla.repeat(count, body, (table, empty, totals))

        kernel.__name__ = kernel.__qualname__ = name
        return xla.jit(kernel)

    def forward(
        self, cell: Recurrence, saves: bool, operands: Operands, batch: BatchSteps, like: Tensors
    ) -> tuple[Tensors, Tensors, Nest]:
        stored = (*like, *(cell.saved_like(operands.state) if saves else ()))

        def run(lanes: Size) -> tuple[Tensors, Tensors, Nest]:
            plan = schedule(batch, operands, lanes, saves)
            chunks = _Scheduled(plan, batch)

            def body(index: Tensor, carry: Nest) -> Nest:
                (table, stores), (chunk, position) = carry, chunks[index]
                given = operands._replace(x=_take(operands.x, position), state=table)
                table, results = cell.forward(saves, chunk, given, like)
                return table, _store(stores, index, results)

            start = operands.state, chunks.new_stores(stored)
            table, stores = xla.repeat(plan.chunks, body, start)
            outputs = chunks.padded(stores[: len(like)], like)
            return outputs, table, (plan, stores[len(like) :]) if saves else ()

        return with_lanes(run, batch, operands, saves)

    def backward(
        self, cell: Recurrence, operands: Operands, batch: BatchSteps, kept: Nest, d_results: Pair
    ) -> Operands:
        (plan, stores), floats = kept, Operands(*map(pick, operands, cell.floats))
        chunks, gradient = _Scheduled(plan, batch), cell.backward(operands)
        like, (d_outputs, d_table) = cell.saved_like(operands.state), d_results

        def body(done: Tensor, carry: Nest) -> Nest:
            d_table, d_x, totals = carry
            index = plan.chunks - 1 - done
            chunk, position = chunks[index]
            x, d_chunk = (_take(part, position) for part in (operands.x, d_outputs))
            found = gradient(chunk, x, chunks.load(stores, index, like), d_chunk, d_table)
            totals = add_to(totals, (*found.rows, *found.variables))
            return found.state, _store(d_x, index, found.x), totals

        shared, count = (*floats.rows, *floats.variables), len(floats.rows)
        start = d_table, chunks.new_stores(floats.x), new_totals(shared)
        d_table, d_x, totals = xla.repeat(plan.chunks, body, start)
        totals = cast_like(totals, shared)
        return Operands(chunks.padded(d_x, floats.x), d_table, totals[:count], totals[count:])


def with_lanes(run: Function, batch: BatchSteps, operands: Operands, trains: bool) -> Nest:
    """Calls `run` with the number of lanes that suits a batch and a cell with these operands."""
    rows, width, length = batch.table_rows(), _width(operands), masking.count(batch.mask)
    most = max(width // _WIDTH_PER_LANE, _MANY_LANES)
    usual = _clip(_clip(power_of_two(rows) // _ROWS_PER_LANE, _FEW_LANES, most), 1, rows)
    many, overhead = _clip(usual * 4, 1, rows), _clip(width // _WIDTH_PER_OVERHEAD, *_OVERHEADS)

    def costs(*counts: Size) -> Tensor:
        lanes = ops.convert_to_tensor(counts, "int32")
        return ops.cast(_steps(length, lanes), "float32") * ops.cast(lanes + overhead, "float32")

    if not xla.shapes_are_static():  # The number is only a shape, which compiles once it is met.
        counts = usual, many, _clip(usual // 4, 1, rows), _clip(usual // 16, 1, rows)
        cost, work = costs(*counts), sum(math.prod(v.shape) for v in operands.variables)
        saving, is_full = cost[0] - ops.min(cost), ops.shape(length)[0] >= batch.full
        saves_share = saving > cost[0] * _SHARE_WORTH_A_COMPILE
        pays = saves_share & (is_full | (saving * work > _WORK_WORTH_A_COMPILE))
        return run(xla.take_rows(ops.stack(counts), ops.where(pays, ops.argmin(cost), 0)))
    # Here each number is compiled for each shape of batch, which only inference can afford.
    if trains or not isinstance(rows, int):
        return run(usual)
    if (many + overhead) / many > (1 - _SHARE_WORTH_A_COMPILE) * (usual + overhead) / usual:
        return run(usual)
    return ops.cond(ops.argmin(costs(usual, many)) == 0, lambda: run(usual), lambda: run(many))


def schedule(batch: BatchSteps, operands: Operands, lanes: Size, trains: bool = True) -> Schedule:
    """Schedules the true steps of the mask."""
    mask, (size, time) = batch.mask, ops.shape(batch.mask)
    count = masking.running_count(mask)
    length = count[:, -1:]  # (batch, 1)
    order = ops.where(batch.reverse, length - count, count - 1)  # Of each step within its row
    for mirror in batch.mirrors:
        order = native.take_steps(order, mirror)

    steps = _steps(length, lanes)
    slots = _clip(_CHUNK_VALUES // _width(operands), _MIN_CHUNK_SLOTS, _MAX_CHUNK_SLOTS)
    chunk_steps = _clip(slots // lanes, *_CHUNK_STEPS)
    if not (trains or xla.shapes_are_static()):
        longer = ops.minimum(_LONG_CHUNK_VALUES // _width(operands) // lanes, _LONG_CHUNK_STEPS)
        chunk_steps = ops.maximum(chunk_steps, ops.where(time >= 2 * longer, longer, 0))
    chunks = pieces(steps, chunk_steps)

    start = ops.cumsum(length, axis=0) - length
    lane, first = start // ops.maximum(steps, 1), start % ops.maximum(steps, 1)
    wrapped = ops.maximum(first + length - steps, 0)
    early, late = order * lanes + lane + 1, (first + order - wrapped) * lanes + lane
    slot = ops.where(mask, ops.where(order < wrapped, early, late), 0)
    if xla.shapes_are_static():
        room = (size * time - 1) // (lanes * chunk_steps) + 1
    else:
        room = ops.maximum(chunks, 1)
    # Padding adds zero to slot 0, so it needs no slot of its own.
    source = xla.add_to_rows(
        ops.full((room * chunk_steps * lanes,), -1, "int32"),
        ops.reshape(slot, (-1,)),
        ops.where(ops.reshape(mask, (-1,)), ops.arange(size * time, dtype="int32") + 1, 0),
    )
    return Schedule(ops.reshape(source, (room, chunk_steps, lanes)), slot, steps, chunks)


class _Scheduled:
    """Moves values between a padded batch and the chunks of its schedule."""

    def __init__(self, plan: Schedule, batch: BatchSteps) -> None:
        self._plan, self._mask = plan, batch.mask
        self._room, *self._shape = ops.shape(plan.source)

    def __getitem__(self, index: Tensor) -> tuple[Slots, Tensor]:
        """A chunk, and where its slots stand in the batch. Idle ones repeat a valid step."""
        source = xla.take_rows(self._plan.source, index)
        busy, steps_left = source >= 0, self._plan.steps - index * self._shape[0]
        position = ops.where(busy, source, ops.max(source))
        return Slots(busy, source // ops.shape(self._mask)[1], steps_left), position

    def new_stores(self, like: Tensors) -> Nest:
        """Each store has room for the slots of all chunks, and then a chunk of zeros."""
        return tuple(xla.new_store(self._room + 1, self._block(y), y.dtype) for y in like)

    def load(self, stores: Nest, index: Tensor, like: Tensors) -> Tensors:
        pairs = zip(stores, like, strict=True)
        return tuple(xla.load(store, index, self._block(y), y.dtype) for store, y in pairs)

    def padded(self, stores: Nest, like: Tensors) -> Tensors:
        """The slots of each store as a padded batch."""
        zero = self._room * math.prod(self._shape)
        slot = ops.where(self._mask, self._plan.slot, zero)
        pairs, count = zip(stores, like, strict=True), self._room + 1
        blocks = (xla.load_all(store, count, self._block(y), y.dtype) for store, y in pairs)
        return _take(tuple(blocks), slot)

    def _block(self, like: Tensor) -> tuple[Size, ...]:
        return *self._shape, ops.shape(like)[-1]


def _width(operands: Operands) -> int:
    """The widest tensor of a step, taken to be twice the state, as an LSTM's gates are."""
    return power_of_two(2 * sum(s.shape[1] or 1 for s in operands.state))


def _steps(length: Tensor, lanes: Size) -> Tensor:
    return ops.maximum(ops.max(length), pieces(ops.sum(length), lanes))


def _clip(size: Size, low: int, high: Size) -> Size:
    if isinstance(size, int) and isinstance(high, int):
        return min(max(size, low), high)
    return ops.minimum(ops.maximum(size, low), high)


def _take(tensors: Tensors, index: Tensor) -> Tensors:
    """Vectors from each tensor, by their index among all its leading axes."""
    flat = (ops.reshape(x, (math.prod(ops.shape(x)[:-1]), ops.shape(x)[-1])) for x in tensors)
    return tuple(xla.take_rows(x, index) for x in flat)


def _store(stores: Nest, index: Tensor, values: Tensors) -> Nest:
    return tuple(xla.store(store, index, y) for store, y in zip(stores, values, strict=True))
