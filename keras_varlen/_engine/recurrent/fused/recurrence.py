"""A cell as a differentiable function of a whole batch, on either layout.

A subclass computes one chunk, forward and backward. The layout cuts the batch into chunks and
runs the steps of each. Only that loop over steps is a compiled kernel of its own. On TensorFlow
without `jit_compile` all else runs as plain operations, which need no compile.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from keras import ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Nest, Tensors
from keras_varlen._core.values import is_float, pick, replaced
from keras_varlen._engine.recurrent.fused import slots
from keras_varlen._engine.recurrent.fused.slots import Batch, Operands, Scan, Slots, Step

ChunkGradient = Callable[[Slots, Tensors, Tensors, Tensors, Tensors], Operands]
"""From a chunk, its `x`, what was saved, and the gradients of its outputs and of the table after
it, the gradients of the float operands."""

# How many leading axes of each argument of a pass may change without a new trace
_FREE = Operands._make((2, 1, 1, 0)), Batch._make((2, 0, 0, 2)), 0


class Layout(Protocol):
    """Decides in which slot each valid step is computed. The tables have `table_rows`."""

    def __hash__(self) -> int:
        """Equal layouts share their kernels."""

    def scan(self, name: str, step: Step, reverse: bool, /) -> Scan:
        """The compiled loop of a step function."""

    def forward(
        self, cell: "Recurrence", saves: bool, operands: Operands, batch: Batch, like: Tensors, /
    ) -> tuple[Tensors, Tensors, Nest]:
        """The outputs `(batch, time, size)`, the last table, and what `backward` needs."""

    def backward(
        self,
        cell: "Recurrence",
        operands: Operands,
        batch: Batch,
        kept: Nest,
        d_outputs: Tensors,
        d_table: Tensors,
        /,
    ) -> Operands:
        """The gradients of the float operands."""


class Fixed(NamedTuple):
    """The arguments of a pass that have no gradient."""

    operands: Operands  # All operands. The pass's first argument replaces their floats.
    batch: Batch
    like: Tensors  # A `sized` tensor for each output


class Recurrence:
    """Owns the traced passes and the compiled kernels of a cell, which serve all batches.

    Args:
        layout: Where the steps are computed.
        floats: The indices of the operands that have a gradient.
    """

    def __init__(self, layout: Layout, floats: Operands) -> None:
        self.layout, self.floats = layout, floats
        self._passes = {
            saves: xla.traced_once(functools.partial(self._forward_pass, saves), _FREE)
            for saves in (False, True)
        }
        self._gradient = xla.traced_once(self._backward_pass, (*_FREE[:2], 2, 2, 1))

    def saved_like(self, state: Tensors) -> Tensors:
        """A `sized` tensor for each value that a slot saves for the backward pass."""
        raise NotImplementedError

    def forward(
        self, saves: bool, chunk: Slots, operands: Operands, like: Tensors
    ) -> tuple[Tensors, Tensors]:
        """The table after a chunk, and the slots' outputs followed by what they save."""
        raise NotImplementedError

    def backward(self, operands: Operands) -> ChunkGradient:
        """Does once what all chunks of a backward pass share."""
        raise NotImplementedError

    def __call__(
        self,
        fixed: Fixed,
        reference: Callable[[Operands, Fixed], Nest] | None = None,
        infer: Callable[[Fixed], Nest] | None = None,
    ) -> tuple[Tensors, Tensors]:
        """The outputs, which are zero at padding, and the last valid state.

        A second derivative comes from `reference`, which computes the same from the float
        operands under autodiff. `infer` replaces `self.infer` where no gradient is wanted.
        """

        def merged(floats: Operands, fixed: Fixed) -> Fixed:
            operands = Operands(*map(replaced, fixed.operands, self.floats, floats))
            return fixed._replace(operands=operands)

        def backward(floats: Operands, fixed: Fixed, kept: Nest, d_result: Nest) -> Operands:
            pairs = zip(d_result[0], fixed.like, strict=True)
            d_outputs = tuple(d for d, y in pairs if is_float(y.dtype))
            d_state = pick(d_result[1], self.floats.state)
            return self._gradient(*merged(floats, fixed)[:2], kept, d_outputs, d_state)

        function = xla.with_gradient(
            lambda *args: (infer or self.infer)(merged(*args)),
            lambda *args: self._passes[True](*merged(*args)),
            backward,
            reference,
        )
        return function(Operands(*map(pick, fixed.operands, self.floats)), fixed)

    def infer(self, fixed: Fixed) -> tuple[Tensors, Tensors]:
        """The results of a call, with no gradient."""
        return self._passes[False](*fixed)[0]

    def _forward_pass(
        self, saves: bool, operands: Operands, batch: Batch, like: Tensors
    ) -> tuple[Nest, Nest]:
        operands = _in_tables(operands, batch)
        outputs, table, kept = self.layout.forward(self, saves, operands, batch, like)
        return (outputs, _from_tables(table, batch)), kept

    def _backward_pass(
        self, operands: Operands, batch: Batch, kept: Nest, d_outputs: Tensors, d_state: Tensors
    ) -> Operands:
        d_table = slots.resize(d_state, batch, slots.table_rows(batch))
        operands = _in_tables(operands, batch)
        found = self.layout.backward(self, operands, batch, kept, d_outputs, d_table)
        return found._replace(
            state=_from_tables(found.state, batch), rows=_from_tables(found.rows, batch)
        )


def _in_tables(operands: Operands, batch: Batch) -> Operands:
    rows = slots.table_rows(batch)
    return operands._replace(
        state=slots.resize(operands.state, batch, rows),
        rows=slots.resize(operands.rows, batch, rows),
    )


def _from_tables(tables: Tensors, batch: Batch) -> Tensors:
    return slots.resize(tables, batch, ops.shape(batch.mask)[0])
