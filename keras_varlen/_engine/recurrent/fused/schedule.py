"""Decides where and when a CPU computes each valid step of a batch.

The valid steps of all rows are laid end to end and cut into `lanes` pieces of
equal length, which run side by side. No lane is shorter than the longest row,
so a row is cut at most once, and its two parts never overlap in time: it begins
at the start of the next lane and finishes at the end of its own (McNaughton's
wrap-around rule). Three rows of lengths 3, 4 and 1 fill two lanes exactly:

    lane 0:  a0 a1 a2 b3
    lane 1:  b0 b1 b2 c0
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import masking
from keras_varlen._engine.pieces import power_of_two
from keras_varlen._engine.recurrent.fused.slots import Batch, Operands, table_rows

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


def with_lanes(run: Callable[[Size], Nest], batch: Batch, operands: Operands, trains: bool) -> Nest:
    """Calls `run` with the number of lanes that suits a batch and a cell with these operands."""
    rows, width, length = table_rows(batch), _width(operands), masking.count(batch.mask)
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
        pays = (saving > cost[0] * _SHARE_WORTH_A_COMPILE) & (
            is_full | (saving * work > _WORK_WORTH_A_COMPILE)
        )
        return run(xla.take_rows(ops.stack(counts), ops.where(pays, ops.argmin(cost), 0)))
    # Here each number is compiled for each shape of batch, which only inference can afford.
    if trains or not isinstance(rows, int):
        return run(usual)
    if (many + overhead) / many > (1 - _SHARE_WORTH_A_COMPILE) * (usual + overhead) / usual:
        return run(usual)
    return ops.cond(ops.argmin(costs(usual, many)) == 0, lambda: run(usual), lambda: run(many))


def plan(batch: Batch, operands: Operands, lanes: Size, trains: bool = True) -> Schedule:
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
    chunks = (steps + chunk_steps - 1) // chunk_steps

    start = ops.cumsum(length, axis=0) - length
    lane, first = start // ops.maximum(steps, 1), start % ops.maximum(steps, 1)
    wrapped = ops.maximum(first + length - steps, 0)
    slot = ops.where(
        order < wrapped, order * lanes + lane + 1, (first + order - wrapped) * lanes + lane
    )
    slot = ops.where(mask, slot, 0)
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


def _width(operands: Operands) -> int:
    """The widest tensor of a step, taken to be twice the state, as an LSTM's gates are."""
    return power_of_two(2 * sum(s.shape[1] or 1 for s in operands.state))


def _steps(length: Tensor, lanes: Size) -> Tensor:
    return ops.maximum(ops.max(length), (ops.sum(length) + lanes - 1) // lanes)


def _clip(size: Size, low: int, high: Size) -> Size:
    if isinstance(size, int) and isinstance(high, int):
        return min(max(size, low), high)
    return ops.minimum(ops.maximum(size, low), high)
