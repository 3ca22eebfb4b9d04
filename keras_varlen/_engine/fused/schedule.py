"""Decides where and when each valid step of a batch is computed.

The valid steps of all rows are laid end to end and cut into `lanes` pieces of
equal length, which run side by side. No lane is shorter than the longest row,
so a row is cut at most once, and its two parts never overlap in time: it begins
at the start of the next lane and finishes at the end of its own (McNaughton's
wrap-around rule). Three rows of lengths 3, 4 and 1 fill two lanes exactly:

    lane 0:  a0 a1 a2 b3
    lane 1:  b0 b1 b2 c0

A *slot* is one step of one lane, and a *chunk* is a fixed number of slots.
"""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Size, Tensor

# XLA needs static shapes, so each lane count is compiled: rows / divisor.
_DIVISORS = (1, 2, 4, 16)
# A CPU step reads the whole recurrent kernel, which takes as long as this many lanes.
_STEP_OVERHEAD = 6
# A CPU chunk holds about this many gate values, to stay in cache...
_CHUNK_VALUES = 2**19
# ...but has slots enough for matmuls to reach their full rate.
_MIN_CHUNK_SLOTS = 256
# A small batch would leave most of a longer chunk idle...
_MAX_CHUNK_STEPS = 64
# ...and so would short rows. Idle slots still go through the chunk's matmuls.
_SHORT_ROW, _SHORT_ROW_SLOTS = 8, 512
# An accelerator waits for the host once a chunk, so its chunks have many steps.
_ACCELERATOR_STEPS = 16
# Outside XLA each size of chunk is a compile, so narrower batches have few sizes.
_ACCELERATOR_LADDER = (1, 4)


class Schedule(NamedTuple):
    """The slots of one batch, step by step and within a step lane by lane."""

    source: Tensor  # (max chunks, slots): `row * time + t` of each slot, -1 if idle
    choice: Tensor  # Index into `lane_counts`
    lanes: Tensor
    steps: Tensor  # Steps of each lane
    chunks: Tensor  # Chunks in use


def lane_counts(rows: Size) -> list[Size]:
    """The numbers of lanes to choose from. With the first, each row has its own."""
    if isinstance(rows, int):
        return list(dict.fromkeys(max(rows // d, 1) for d in _DIVISORS))
    return [rows, *(ops.maximum(rows // d, 1) for d in _DIVISORS[1:])]


def should_narrow(batch: Size, time: Size) -> bool:
    """Whether to use fewer lanes than rows, which saves arithmetic but not steps."""
    # JAX's symbolic sizes, met during export, cannot be rounded to powers of two.
    known = all(isinstance(n, int) or ops.is_tensor(n) for n in (batch, time))
    return known and not (xla.on_accelerator() or xla.may_shard())


def chunk_shape(batch: Size, gates: int) -> tuple[Size, Size]:
    """The rows of the state table and the slots of a chunk.

    Only these sizes reach the compiled kernels, so all padded widths share one
    compile, as do all batch sizes up to the same power of two.
    """
    rows = _power_of_two(batch)
    steps = max(_CHUNK_VALUES // _power_of_two(gates), _MIN_CHUNK_SLOTS) // rows
    clip = _clip if isinstance(steps, int) else ops.clip
    most = clip(_SHORT_ROW_SLOTS // rows, _SHORT_ROW, _MAX_CHUNK_STEPS)
    return rows, rows * clip(steps, 1, most)


def row_chunk_shape(batch: Size, time: Size) -> tuple[Size, Size]:
    """The rows of the state table and the steps of a chunk, where each row has its own lane."""
    if xla.shapes_are_static():  # Each shape is a compile anyway, so nothing is rounded up.
        if not (isinstance(time, int) or ops.is_tensor(time)):
            return batch, _ACCELERATOR_STEPS  # A symbolic size of JAX
        chunks = (time - 1) // _ACCELERATOR_STEPS + 1
        return batch, (time - 1) // chunks + 1
    steps: Size = _ACCELERATOR_STEPS
    for rung in reversed(_ACCELERATOR_LADDER):
        if isinstance(time, int):
            steps = rung if time <= rung else steps
        else:
            steps = ops.where(time <= rung, rung, steps)
    return _power_of_two(batch), steps


def _clip(size: int, low: int, high: int) -> int:
    return min(max(size, low), high)


def _power_of_two(size: Size) -> Size:
    """The smallest power of two that is at least `size`."""
    if isinstance(size, int):
        return 1 << max(size - 1, 0).bit_length()
    powers = ops.convert_to_tensor(2 ** np.arange(31), "int32")
    return ops.min(ops.where(powers >= size, powers, powers[-1]))


def plan(mask: Tensor, reverse: bool, rows: Size, slots: Size) -> Schedule:
    """Schedules the true steps of a `(batch, time)` mask with no empty axis."""
    batch, time = ops.shape(mask)
    count = ops.cumsum(ops.cast(mask, "int32"), axis=1)
    length = count[:, -1:]  # (batch, 1)
    order = length - count if reverse else count - 1  # Of each step within its row
    row = ops.arange(batch, dtype="int32")[:, None]

    counts = lane_counts(rows)
    if len(counts) == 1:
        choice, lanes, steps = ops.zeros((), "int32"), rows, ops.max(length)
        slot = order * lanes + row
    else:
        choice, lanes, steps = _cheapest(ops.stack(counts), length)
        start = ops.where(choice == 0, row * steps, ops.cumsum(length, axis=0) - length)
        lane, first = start // ops.maximum(steps, 1), start % ops.maximum(steps, 1)
        wrapped = ops.maximum(first + length - steps, 0)
        slot = ops.where(
            order < wrapped,
            order * lanes + lane + 1,
            (first + order - wrapped) * lanes + lane,
        )

    max_chunks = (time - 1) // (slots // rows) + 1
    # Padding adds zero to slot 0, so it needs no slot of its own.
    position = row * time + ops.arange(time, dtype="int32")
    source = xla.add_to_rows(
        ops.full((max_chunks * slots,), -1, "int32"),
        ops.reshape(ops.where(mask, slot, 0), (-1,)),
        ops.reshape(ops.where(mask, position + 1, 0), (-1,)),
    )
    return Schedule(
        source=ops.reshape(source, (max_chunks, slots)),
        choice=choice,
        lanes=ops.convert_to_tensor(lanes, "int32"),
        steps=steps,
        chunks=(steps * lanes + slots - 1) // slots,
    )


def _cheapest(counts: Tensor, length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The index of the best lane count, that count, and the steps it takes."""
    counts = ops.cast(counts, "int32")
    steps = ops.maximum(ops.max(length), (ops.sum(length) + counts - 1) // counts)
    # Adding the index breaks ties towards the first of equal counts.
    cost = steps * (counts + _STEP_OVERHEAD) + ops.arange(counts.shape[0], dtype="int32")
    choice = ops.cast(ops.argmin(cost), "int32")
    return choice, xla.take_rows(counts, choice), xla.take_rows(steps, choice)
