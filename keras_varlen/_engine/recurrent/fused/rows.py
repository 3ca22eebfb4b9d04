"""The accelerator's layout: each row has its own lane, which idles while the row is padded.

The whole batch is one chunk, so every matmul but the recurrent one is a single launch. It starts
at the first step that is valid in any row, and ends with the last. Its steps run in *groups*,
whose number of steps XLA knows. The host is asked only whether another group follows.

The batch axis is never merged with an axis before it, so a sharded batch stays sharded.
"""

import functools
from dataclasses import dataclass

from keras import ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Function, Nest, Pair, Size, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._core.values import add_to
from keras_varlen._engine.pieces import in_pieces, pieces
from keras_varlen._engine.recurrent.fused.recurrence import (
    BatchSteps,
    Operands,
    Recurrence,
    Slots,
    Stepped,
)
from keras_varlen._engine.recurrent.segments import mirrored

_GROUP = 16
# Straight-line code needs no counter and no copies, but compiles slowly, so a group takes turns.
_UNROLLED = 4
# Outside XLA each size of group is a compile, so the short chunks of a stream have few sizes.
_SHORT_GROUPS = (1, 4)


@dataclass(frozen=True)
class Rows:
    group: int  # The number of steps in a group

    @classmethod
    def for_width(cls, time: Size) -> "Rows":
        """The layout for an accelerator and a batch of that width."""
        if not isinstance(time, int):
            return cls(_GROUP)
        if not xla.shapes_are_static():
            return cls(min([n for n in _SHORT_GROUPS if n >= time] + [_GROUP]))
        # Each shape is a compile anyway, so the groups fit the width.
        group = pieces(time, pieces(time, _GROUP))
        turns = pieces(group, _UNROLLED)
        return cls(turns * pieces(group, turns))

    def scan(self, name: str, step: Function, reverse: bool) -> Function:
        def kernel(shared: Nest, like: Tensors, carry: Nest, inputs: Nest) -> Nest:
            def body(carry: Nest, inputs: Nest) -> Nest:
                (table, totals), (busy, steps_left, x) = carry, inputs
                table, results, terms = step(shared, Slots(busy, None, steps_left), x, table)
                return (table, add_to(totals, terms)), results

            straight = functools.partial(xla.unrolled, body, reverse=reverse)
            if (turns := pieces(self.group, _UNROLLED)) == 1:
                return straight(carry, inputs)
            return in_pieces(straight, carry, inputs, like, self.group // turns, turns, reverse)

        kernel.__name__ = kernel.__qualname__ = name
        compiled = xla.jit(kernel)

        def scan(
            shared: Nest, chunk: Slots, inputs: Nest, table: Tensors, like: Tensors, totals: Tensors
        ) -> Stepped:
            steps_left = chunk.steps_left - ops.arange(ops.shape(chunk.busy)[0], dtype="int32")
            run, x = functools.partial(compiled, shared, like), (chunk.busy, steps_left, inputs)
            count = pieces(chunk.steps_left, self.group)
            carry, results = in_pieces(run, (table, totals), x, like, self.group, count, reverse)
            return carry[0], results, carry[1]

        return scan

    def forward(
        self, cell: Recurrence, saves: bool, operands: Operands, batch: BatchSteps, like: Tensors
    ) -> tuple[Tensors, Tensors, Nest]:
        span = _Span(self, batch)
        given = operands._replace(x=tuple(map(span.take, operands.x)))
        table, results = cell.forward(saves, span.chunk, given, like)
        outputs = (ops.concatenate(span.put(y)) for y in results[: len(like)])
        return tuple(outputs), table, results[len(like) :]

    def backward(
        self, cell: Recurrence, operands: Operands, batch: BatchSteps, kept: Nest, d_results: Pair
    ) -> Operands:
        span, (d_outputs, d_table) = _Span(self, batch), d_results
        x = tuple(map(span.take, operands.x))
        d_chunk = tuple(span.take(*ops.split(d, span.directions)) for d in d_outputs)
        found = cell.backward(operands)(span.chunk, x, kept, d_chunk, d_table)
        return found._replace(x=tuple(sum(rest, d) for d, *rest in map(span.put, found.x)))


class _Span:
    """Moves values between a padded batch and the chunk, in which each direction has its lanes."""

    def __init__(self, layout: Rows, batch: BatchSteps) -> None:
        self._mask, (self._size, time) = batch.mask, ops.shape(batch.mask)
        self.directions, self._lanes = batch.reverse.shape[0], batch.table_rows()
        self._mirrors = batch.mirrors or (None,) * self.directions
        step = ops.arange(time, dtype="int32")
        last = ops.max(ops.where(batch.mask, step, 0))
        first = ops.min(ops.where(batch.mask, step, last))
        count = last - first + 1
        steps = pieces(time if xla.shapes_are_static() else count, layout.group) * layout.group

        turn, reverse = ops.arange(steps, dtype="int32"), ops.expand_dims(batch.reverse, 1)
        self._source = ops.clip(ops.where(reverse, last - turn, first + turn), first, last)
        self._place = ops.clip(ops.where(reverse, last - step, step - first), 0, count - 1)
        busy = self._gather([batch.mask]) & ops.expand_dims(turn < count, 1)
        self.chunk = Slots(busy, None, count)

    def take(self, *parts: Tensor) -> Tensor:
        """`(steps, lanes, size)`, from a batch for each direction or one for both."""
        return self.chunk.or_zero(self._gather(list(parts)))

    def put(self, values: Tensor) -> list[Tensor]:
        """A padded batch for each direction."""

        def padded(own: Tensor, place: Tensor, mirror: Tensor | None) -> Tensor:
            own = masking.crop(ops.swapaxes(xla.take_rows(own, place), 0, 1), (self._size,))
            return masking.fill(mirrored(own, mirror), self._mask)

        parts = ops.split(values, self.directions, axis=1)
        return list(map(padded, parts, ops.unstack(self._place, self.directions), self._mirrors))

    def _gather(self, parts: list[Tensor]) -> Tensor:
        def lanes(x: Tensor, source: Tensor, mirror: Tensor | None) -> Tensor:
            x = xla.take_rows(ops.swapaxes(mirrored(x, mirror), 0, 1), source)
            return x if xla.shapes_are_static() else masking.extend(x, self._lanes - self._size)

        sources = ops.unstack(self._source, self.directions)
        each = map(lanes, parts * self.directions, sources, self._mirrors)
        return ops.concatenate(list(each), axis=1)
