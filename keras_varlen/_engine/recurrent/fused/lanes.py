"""The CPU's layout: few lanes serve all rows, as `schedule.py` plans them.

The passes loop over the chunks in use, so the kernels never see the padded width. Outside XLA,
only valid steps take memory, and the matmuls of one chunk overlap with the steps of another.
"""

import math
from dataclasses import dataclass

from keras import ops, tree

from keras_varlen._backend import xla
from keras_varlen._backend.types import Nest, Size, Tensor, Tensors
from keras_varlen._core.values import add_to, cast_like, new_totals, pick
from keras_varlen._engine.recurrent.fused import schedule
from keras_varlen._engine.recurrent.fused.recurrence import Recurrence
from keras_varlen._engine.recurrent.fused.schedule import Schedule
from keras_varlen._engine.recurrent.fused.slots import Batch, Operands, Scan, Slots, Step


@dataclass(frozen=True)
class Lanes:
    def scan(self, name: str, step: Step, reverse: bool) -> Scan:
        def kernel(
            shared: Nest, chunk: Slots, inputs: Nest, table: Tensors, like: Tensors, totals: Tensors
        ) -> tuple[Tensors, Tensors, Tensors]:
            size = ops.shape(chunk.row)
            count = ops.minimum(size[0], chunk.steps_left)

            def body(done: Tensor, carry: Nest) -> Nest:
                (table, written, totals), t = carry, count - 1 - done if reverse else done
                row, x = tree.map_structure(lambda x: xla.take_block(x, t), (chunk.row, inputs))
                lanes = Slots(row >= 0, row, chunk.steps_left - t)
                state, results, terms = step(shared, lanes, x, tuple(map(lanes.read, table)))
                pairs = zip(written, results, strict=True)
                return (
                    tuple(xla.set_rows(old, row, s) for old, s in zip(table, state, strict=True)),
                    tuple(xla.set_block(buffer, t, y) for buffer, y in pairs),
                    add_to(totals, terms),
                )

            empty = tuple(ops.zeros((*size, ops.shape(y)[1]), y.dtype) for y in like)
            return xla.repeat(count, body, (table, empty, totals))

        kernel.__name__ = kernel.__qualname__ = f"fused_{name}"
        return xla.jit(kernel)

    def forward(
        self, cell: Recurrence, saves: bool, operands: Operands, batch: Batch, like: Tensors
    ) -> tuple[Tensors, Tensors, Nest]:
        stored = (*like, *(cell.saved_like(operands.state) if saves else ()))

        def run(lanes: Size) -> tuple[Tensors, Tensors, Nest]:
            plan = schedule.plan(batch, operands, lanes, saves)
            chunks = _Chunks(plan, batch)

            def body(index: Tensor, carry: Nest) -> Nest:
                (table, stores), (chunk, position) = carry, chunks[index]
                given = operands._replace(x=_take(operands.x, position), state=table)
                table, results = cell.forward(saves, chunk, given, like)
                return table, _store(stores, index, results)

            start = operands.state, chunks.new_stores(stored)
            table, stores = xla.repeat(plan.chunks, body, start)
            outputs = chunks.padded(stores[: len(like)], like)
            return outputs, table, (plan, stores[len(like) :]) if saves else ()

        return schedule.with_lanes(run, batch, operands, saves)

    def backward(
        self,
        cell: Recurrence,
        operands: Operands,
        batch: Batch,
        kept: Nest,
        d_outputs: Tensors,
        d_table: Tensors,
    ) -> Operands:
        (plan, stores), floats = kept, Operands(*map(pick, operands, cell.floats))
        chunks, gradient = _Chunks(plan, batch), cell.backward(operands)
        like = cell.saved_like(operands.state)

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


class _Chunks:
    """Moves values between a padded batch and the chunks of its schedule."""

    def __init__(self, plan: Schedule, batch: Batch) -> None:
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
        blocks = (
            xla.load_all(store, self._room + 1, self._block(y), y.dtype)
            for store, y in zip(stores, like, strict=True)
        )
        return _take(tuple(blocks), slot)

    def _block(self, like: Tensor) -> tuple[Size, ...]:
        return *self._shape, ops.shape(like)[-1]


def _take(tensors: Tensors, index: Tensor) -> Tensors:
    """Vectors from each tensor, by their index among all its leading axes."""
    flat = (ops.reshape(x, (math.prod(ops.shape(x)[:-1]), ops.shape(x)[-1])) for x in tensors)
    return tuple(xla.take_rows(x, index) for x in flat)


def _store(stores: Nest, index: Tensor, values: Tensors) -> Nest:
    return tuple(xla.store(store, index, y) for store, y in zip(stores, values, strict=True))
