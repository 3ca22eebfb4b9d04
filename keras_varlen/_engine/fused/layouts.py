"""Moves values between a padded batch and the chunks that the kernels take.

`Lanes` shares few lanes among all rows, which saves a CPU's arithmetic. `Rows` gives each
row a lane and never mixes the batch axis with another, so a sharded batch stays sharded.
"""

from typing import Any, NamedTuple

from keras import ops

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import masking
from keras_varlen._engine.fused import schedule
from keras_varlen._engine.fused.equations import Tensors
from keras_varlen._engine.fused.stepping import Chunk
from keras_varlen._engine.prefix import Prefix


class Layout:
    """Where the slots of each chunk stand in a padded batch.

    `plan` returns an object with `source`, which has an entry for each possible chunk, and
    `chunks`, which counts those in use.
    """

    rows: Size  # Of the state table: the batch size, perhaps rounded up
    slots: Size  # Of a chunk

    def __init__(self, mask: Tensor) -> None:
        self.size, self.time = ops.shape(mask)

    def plan(self, mask: Tensor, is_prefix: bool, reverse: bool) -> Nest:
        raise NotImplementedError

    def chunk(self, plan: Nest, index: Tensor) -> tuple[Chunk, Tensor]:
        """A chunk, and where its slots stand in the batch."""
        raise NotImplementedError

    def take(self, x: Tensor, position: Tensor) -> Tensor:
        """The `(slots, features)` of a chunk. Idle slots hold nothing from the padding."""
        raise NotImplementedError

    def new_sink(self, plan: Nest, features: Size, dtype: Any) -> Any:
        """Collects the slots of each chunk, for `drain` to make a padded batch of them."""
        raise NotImplementedError

    def put(self, sink: Any, index: Tensor, position: Tensor, values: Tensor) -> Any:
        raise NotImplementedError

    def drain(self, plan: Nest, sink: Any, features: Size, dtype: Any) -> Tensor:
        raise NotImplementedError

    def table(self, tensors: Tensors) -> Tensors:
        """Values for each row of the batch, with zeros for the rows that rounding adds."""
        if self.rows is self.size:
            return tensors
        longer = (masking.extend(x, self.rows - self.size, 0) for x in tensors)
        return tuple(ops.reshape(x, (self.rows, *ops.shape(x)[1:])) for x in longer)

    def from_table(self, tensors: Tensors) -> Tensors:
        return tensors if self.rows is self.size else tuple(x[: self.size] for x in tensors)


class Lanes(Layout):
    """Slots go step by step, and within a step lane by lane, as `schedule.py` plans them."""

    def __init__(self, mask: Tensor, gates: int) -> None:
        super().__init__(mask)
        self.rows, self.slots = schedule.chunk_shape(self.size, gates)

    def plan(self, mask: Tensor, is_prefix: bool, reverse: bool) -> schedule.Schedule:
        return schedule.plan(mask, reverse, self.rows, self.slots)

    def chunk(self, plan: schedule.Schedule, index: Tensor) -> tuple[Chunk, Tensor]:
        source = xla.take_rows(plan.source, index)
        position = ops.where(source < 0, ops.max(source), source)  # Idle slots repeat a valid one.
        steps_left = plan.steps - index * (self.slots // plan.lanes)
        return Chunk(source // self.time, plan.choice, steps_left), position

    def take(self, x: Tensor, position: Tensor) -> Tensor:
        return xla.take_rows(ops.reshape(x, (self.size * self.time, ops.shape(x)[2])), position)

    def new_sink(self, plan: schedule.Schedule, features: Size, dtype: Any) -> Any:
        count, rows = ops.shape(plan.source)[0], self.size * self.time
        return xla.new_sink(count, (self.slots, features), rows, dtype)

    def put(self, sink: Any, index: Tensor, position: Tensor, values: Tensor) -> Any:
        return xla.put(sink, index, position, values)

    def drain(self, plan: schedule.Schedule, sink: Any, features: Size, dtype: Any) -> Tensor:
        positions, shape = ops.maximum(plan.source, 0), (self.size * self.time, features)
        flat = xla.drain(sink, positions, plan.chunks, shape, dtype)
        return ops.reshape(flat, (self.size, self.time, features))


class RowPlan(NamedTuple):
    source: Tensor  # (max chunks, batch, steps): the time of each slot, -1 if idle
    place: Tensor  # (batch, time): how many steps of its row a step follows, -1 at padding
    chunks: Tensor


class Rows(Layout):
    """Slots go row by row, and within a row step by step."""

    def __init__(self, mask: Tensor) -> None:
        super().__init__(mask)
        self.rows, self.steps = schedule.row_chunk_shape(self.size, self.time)
        self.slots = self.rows * self.steps

    def plan(self, mask: Tensor, is_prefix: bool, reverse: bool) -> RowPlan:
        prefix, step = Prefix.of(mask, is_prefix, reverse), ops.arange(self.time, dtype="int32")
        source, place = (step if way is None else way for way in (prefix.source, prefix.place))
        source = ops.where(step < ops.expand_dims(prefix.lengths, 1), source + 1, 0)
        most = (self.time - 1) // self.steps + 1
        source = masking.extend(source, most * self.steps - self.time) - 1
        return RowPlan(
            source=ops.swapaxes(ops.reshape(source, (self.size, most, self.steps)), 0, 1),
            place=ops.where(mask, place, -1),
            # With one chunk at least, `drain` has something to read.
            chunks=ops.maximum((ops.max(prefix.lengths) + self.steps - 1) // self.steps, 1),
        )

    def chunk(self, plan: RowPlan, index: Tensor) -> tuple[Chunk, Tensor]:
        position = xla.take_block(plan.source, index)
        row = ops.expand_dims(ops.arange(self.size, dtype="int32"), 1)
        zero = ops.zeros((), "int32")
        return Chunk(self._slots(ops.where(position < 0, 0, row + 1)) - 1, zero, zero), position

    def take(self, x: Tensor, position: Tensor) -> Tensor:
        return self._slots(_take_or_zero(x, position))

    def new_sink(self, plan: RowPlan, features: Size, dtype: Any) -> Any:
        return xla.new_store(ops.shape(plan.source)[0], (self.slots, features), dtype)

    def put(self, sink: Any, index: Tensor, position: Tensor, values: Tensor) -> Any:
        return xla.store(sink, index, values)

    def drain(self, plan: RowPlan, sink: Any, features: Size, dtype: Any) -> Tensor:
        blocks = xla.load_all(sink, plan.chunks, (self.slots, features), dtype)
        count = ops.shape(blocks)[0]
        by_row = ops.swapaxes(ops.reshape(blocks, (count, self.rows, self.steps, features)), 0, 1)
        [by_row] = self.from_table(
            (ops.reshape(by_row, (self.rows, count * self.steps, features)),)
        )
        return _take_or_zero(by_row, plan.place)

    def _slots(self, x: Tensor) -> Tensor:
        """`(batch, steps, ...)` as `(slots, ...)`, with zeros for the rows that rounding adds."""
        if self.rows is not self.size:
            x = masking.extend(x, self.rows - self.size, 0)
        return ops.reshape(x, (self.slots, *x.shape[2:]))


def _take_or_zero(x: Tensor, steps: Tensor) -> Tensor:
    return masking.fill(native.take_steps(x, ops.maximum(steps, 0)), steps >= 0)
