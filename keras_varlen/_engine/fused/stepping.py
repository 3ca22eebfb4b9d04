"""The loop over one chunk's steps, inside a compiled kernel.

States wait between steps in a table, which has a row for each row of the batch.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core.sums import add_to
from keras_varlen._core.values import dtype_of
from keras_varlen._engine.fused.equations import Tensors
from keras_varlen._engine.fused.schedule import lane_counts


class Chunk(NamedTuple):
    row: Tensor  # (slots,): each slot's row of the batch, -1 if idle
    choice: Tensor  # Index into `lane_counts`
    steps_left: Tensor  # The steps of the whole schedule that remain at the chunk's start


class Slots:
    """The rows of the batch that some slots serve: those of a step, or of a whole chunk."""

    def __init__(self, row: Tensor, direct: bool = False, steps_left: Tensor = None) -> None:
        self.row = row  # -1 where idle
        self.busy = ops.expand_dims(row >= 0, 1)
        self.direct = direct  # Whether slot `i` serves row `i`, so nothing is gathered
        self.steps_left = steps_left  # Tells a step from all others of the schedule

    def or_zero(self, x: Tensor) -> Tensor:
        return native.where(self.busy, x, np.zeros((), dtype_of(x)))

    def read(self, table: Tensor) -> Tensor:
        return table if self.direct else xla.take_rows(table, self.row)

    def write(self, table: Tensor, state: Tensor) -> Tensor:
        if self.direct:
            return native.where(self.busy, state, table)
        return xla.set_rows(table, self.row, state)


class RowMajorSlots(Slots):
    """The slots of a whole chunk in the `Rows` layout.

    `read` repeats the table's rows, because a gather would cross the shards of a batch.
    """

    def read(self, table: Tensor) -> Tensor:
        (rows, size), slots = ops.shape(table), ops.shape(self.row)[0]
        repeated = ops.broadcast_to(ops.expand_dims(table, 1), (rows, slots // rows, size))
        return ops.reshape(repeated, (slots, size))


def run_steps(
    step: Callable[[Slots, Nest, Tensors], tuple[Tensors, ...]],
    chunk: Chunk,
    inputs: Nest,
    table: Tensors,
    outputs: Sequence[tuple[Size, Any]],
    *,
    narrow: bool = True,
    reverse: bool = False,
    totals: Tensors = (),
) -> tuple[Tensors, Tensors, Tensors]:
    """Steps through a chunk, at the number of lanes that the schedule chose.

    `step(slots, inputs, state)` returns the lanes' new states, a tensor for each size and
    dtype in `outputs`, and what to add to `totals` if there are any. The result is the new
    table, the outputs of all slots, and the totals.
    """
    rows, slots = ops.shape(table[0])[0], ops.shape(chunk.row)[0]
    # On an accelerator each buffer that a step writes is a kernel launch, so all share one.
    sizes, joins = [size for size, _ in outputs], not narrow and len(outputs) > 1
    buffers = [(sum(sizes), outputs[0][1])] if joins else outputs

    def run(count: Size, direct: bool) -> tuple[Tensors, Tensors, Tensors]:
        def by_step(x: Tensor) -> Tensor:
            step_shape = ops.shape(x)[1:]
            if narrow:
                return ops.reshape(x, (slots // count, count, *step_shape))
            return ops.swapaxes(ops.reshape(x, (count, slots // count, *step_shape)), 0, 1)

        def by_slot(x: Tensor, size: Size) -> Tensor:
            return ops.reshape(x if narrow else ops.swapaxes(x, 0, 1), (slots, size))

        def body(t: Tensor, carry: Nest) -> Nest:
            table, written, totals = carry
            t = steps - 1 - t if reverse else t
            row, step_inputs = tree.map_structure(lambda x: xla.take_block(x, t), blocks)
            lanes = Slots(row, direct, chunk.steps_left - t)
            state, results, *added = step(lanes, step_inputs, tuple(map(lanes.read, table)))
            results = (ops.concatenate(results, axis=1),) if joins else results
            return (
                tuple(map(lanes.write, table, state)),
                tuple(xla.set_block(b, t, y) for b, y in zip(written, results, strict=True)),
                add_to(totals, added[0]) if totals else (),
            )

        # A dynamic trip count would make an accelerator wait for the host.
        steps = ops.minimum(slots // count, chunk.steps_left) if narrow else slots // count
        blocks = tree.map_structure(by_step, (chunk.row, inputs))
        empty = tuple(ops.zeros((slots // count, count, n), dtype) for n, dtype in buffers)
        end, written, sums = xla.repeat(steps, body, (table, empty, totals))
        if joins:
            written = [written[0][..., a:b] for a, b in pairwise(accumulate((0, *sizes)))]
        return end, tuple(map(by_slot, written, sizes)), sums

    branches = [
        functools.partial(run, count, direct=index == 0)
        for index, count in enumerate(lane_counts(rows) if narrow else [rows])
    ]
    return ops.switch(chunk.choice, branches) if len(branches) > 1 else branches[0]()
