"""A cell as a differentiable function of a whole batch, on either layout.

A *lane* computes one step after another, and a *slot* is one step of one lane. A *chunk* is
a block of slots, `(steps, lanes)`. States wait between steps in a *table*, which has a row for
each row of the batch.

A `Recurrence` computes one chunk, forward and backward. The layout cuts the batch into chunks and
runs the steps of each. Only that loop over steps is a compiled kernel of its own. On TensorFlow
without `jit_compile` all else runs as plain operations, which need no compile.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np
from keras import ops

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Function, Nest, Pair, Size, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._core.values import dtype_of, is_float, pick, replaced
from keras_varlen._engine.pieces import power_of_two, resized

Stepped = tuple[Tensors, Tensors, Tensors]
"""What a step gives: the new state, its results, and terms to add to some totals."""


class Operands(NamedTuple):
    """All that a step reads. The steps of inputs, and states, are flattened to one axis."""

    x: Tensors  # (batch, time, features), or the features of some slots
    state: Tensors
    rows: Tensors  # Values for each row: constants, their Keras masks, and dropout masks
    variables: Tensors


class BatchSteps(NamedTuple):
    """Which steps to run, and in which order."""

    mask: Tensor  # (batch, time), neither of which is 0
    # A flag for each direction. With two, the table holds the rows of one and then the other.
    reverse: Tensor
    full: Tensor  # The rows of a full batch, if this may be the short one of an epoch, or else 0
    # For each direction, the step to read in the place of each step. Empty if none differs.
    mirrors: Tensors = ()

    @classmethod
    def of(cls, mask: Tensor, reverse: list[bool], full: int = 0) -> "BatchSteps":
        return cls(mask, *map(native.from_numpy, (np.array(reverse), np.array(full, "int32"))))

    def table_rows(self) -> Size:
        """The rows of the table for one direction.

        Outside XLA they are rounded up, so that the kernels compile for few batch sizes, and a
        short batch takes those of a full one.
        """
        size = ops.shape(self.mask)[0]
        return size if xla.shapes_are_static() else power_of_two(ops.maximum(size, self.full))

    def with_rows(self, tables: Tensors, rows: Size) -> Tensors:
        """Gives each direction `rows` rows in each table, by adding zeros or by dropping them."""
        directions = self.reverse.shape[0]

        def resize(x: Tensor) -> Tensor:
            size, *rest = ops.shape(x)
            parts = ops.reshape(x, (directions, size // directions, *rest))
            return ops.reshape(resized(parts, rows, 1), (directions * rows, *rest))

        return tables if xla.shapes_are_static() else tuple(map(resize, tables))


class Slots(NamedTuple):
    """The slots of one step, `(lanes,)`, or of a chunk, `(steps, lanes)`."""

    busy: Tensor
    row: Tensor | None  # The row that each serves, -1 if idle. None if each row has its own lane.
    steps_left: Tensor  # Of the whole batch, these included. It tells a step from all others.

    def or_zero(self, x: Tensor) -> Tensor:
        return masking.select(self.busy, x, np.zeros((), dtype_of(x)))

    def read(self, table: Tensor) -> Tensor:
        """Each slot's row of a table, in a shape that broadcasts against the slots."""
        return table if self.row is None else xla.take_rows(table, ops.maximum(self.row, 0))

    def settle(self, new: Tensors, old: Tensors, *results: Tensor) -> tuple[Tensors, Tensors]:
        """The state after a step, which an idle lane does not take, and results zeroed there."""
        results = tuple(map(self.or_zero, results))
        if self.row is not None:  # The write to the table leaves idle lanes out.
            return new, results
        busy = native.expand_dims(self.busy, -1)
        # Without the barrier, XLA would compute the step again in each kernel that reads it.
        state = tuple(native.where(busy, *pair) for pair in zip(new, old, strict=True))
        return xla.barrier((state, results))


class Layout(Hashable, Protocol):
    """Decides in which slot each valid step is computed. Equal layouts share their kernels."""

    def scan(self, name: str, step: Function, reverse: bool) -> Function:
        """Compiles a loop of `step(shared, slots, inputs, state) -> Stepped` through a chunk.

        The loop takes `(shared, chunk, inputs, table, like, totals)`, where `like` has a `sized`
        tensor for each result. It returns the new table, the results of all slots, and the totals.
        """

    def forward(
        self, cell: "Recurrence", saves: bool, operands: Operands, batch: BatchSteps, like: Tensors
    ) -> tuple[Tensors, Tensors, Nest]:
        """The outputs `(batch, time, size)`, the last table, and what `backward` needs."""

    def backward(
        self, cell: "Recurrence", operands: Operands, batch: BatchSteps, kept: Nest, d_results: Pair
    ) -> Operands:
        """The gradients of the float operands, from those of the outputs and the last table."""


class Recurrence:
    """Owns the traced passes and the compiled kernels of a cell, which serve all batches.

    Args:
        layout: Where the steps are computed.
        floats: The indices of the operands that have a gradient.
        name: What the names of the compiled kernels start with.
    """

    def __init__(self, layout: Layout, floats: Operands, name: str) -> None:
        self.layout, self.floats = layout, floats
        # How many leading axes of each argument of a pass may change without a new trace
        free = Operands._make((2, 1, 1, 0)), BatchSteps._make((2, 0, 0, 2))
        self._passes, self._scans = {}, {}
        for saves, kind in ((False, "infer"), (True, "forward")):
            forward, step = (functools.partial(f, saves) for f in (self._forward_pass, self._step))
            self._passes[saves] = xla.traced_once(forward, (*free, 0))
            self._scans[saves] = layout.scan(f"{name}_{kind}", step, False)
        self._gradient = xla.traced_once(self._backward_pass, (*free, 2, 2, 1))

    def saved_like(self, state: Tensors) -> Tensors:
        """A `sized` tensor for each value that a slot saves for the backward pass."""
        raise NotImplementedError

    def _before_steps(self, saves: bool, chunk: Slots, operands: Operands) -> Pair:
        """What all steps of a chunk share, and their inputs."""
        raise NotImplementedError

    def _step(self, saves: bool, shared: Nest, lanes: Slots, x: Nest, state: Tensors) -> Stepped:
        """One step forward. Its results are the outputs, followed by what it saves."""
        raise NotImplementedError

    def backward(self, operands: Operands) -> Function:
        """Does once what all chunks of a backward pass share.

        Returns `gradient(chunk, x, saved, d_outputs, d_table)`, which takes the gradients of a
        chunk's outputs and of the table after it to those of the float operands.
        """
        raise NotImplementedError

    def forward(self, saves: bool, chunk: Slots, operands: Operands, like: Tensors) -> Pair:
        """The table after a chunk, and the results of its slots."""
        like = (*like, *(self.saved_like(operands.state) if saves else ()))
        shared, inputs = self._before_steps(saves, chunk, operands)
        return self._scans[saves](shared, chunk, inputs, operands.state, like, ())[:2]

    def __call__(
        self,
        operands: Operands,
        batch: BatchSteps,
        like: Tensors,
        reference: Function | None = None,
        infer: Function | None = None,
    ) -> tuple[Tensors, Tensors]:
        """The outputs, which are zero at padding, and the last valid state.

        `like` has a `sized` tensor for each output. A second derivative comes from `reference`,
        which computes the same under autodiff. Both it and `infer`, which replaces `self.infer`
        where no gradient is wanted, take the first three arguments.
        """

        def with_floats(function: Function) -> Function:
            def call(floats: Operands, fixed: Nest, *more: Nest) -> Nest:
                merged = Operands(*map(replaced, fixed[0], self.floats, floats))
                return function(merged, *fixed[1:], *more)

            return call

        def backward(
            operands: Operands, batch: BatchSteps, like: Nest, kept: Nest, d: Pair
        ) -> Nest:
            d_outputs = tuple(d_y for d_y, y in zip(d[0], like, strict=True) if is_float(y.dtype))
            return self._gradient(operands, batch, kept, d_outputs, pick(d[1], self.floats.state))

        passes = infer or self.infer, self._passes[True], backward, reference
        function = xla.with_gradient(*map(with_floats, filter(None, passes)))
        return function(Operands(*map(pick, operands, self.floats)), (operands, batch, like))

    def infer(self, operands: Operands, batch: BatchSteps, like: Tensors) -> Pair:
        """The results of a call, with no gradient."""
        return self._passes[False](operands, batch, like)[0]

    def _forward_pass(self, saves: bool, operands: Operands, batch: BatchSteps, like: Nest) -> Pair:
        operands = _with_rows(operands, batch, batch.table_rows())
        outputs, table, kept = self.layout.forward(self, saves, operands, batch, like)
        return (outputs, batch.with_rows(table, ops.shape(batch.mask)[0])), kept

    def _backward_pass(
        self, operands: Operands, batch: BatchSteps, kept: Nest, d_outputs: Nest, d_state: Nest
    ) -> Operands:
        rows = batch.table_rows()
        d_results = d_outputs, batch.with_rows(d_state, rows)
        found = self.layout.backward(
            self, _with_rows(operands, batch, rows), batch, kept, d_results
        )
        return _with_rows(found, batch, ops.shape(batch.mask)[0])


def _with_rows(operands: Operands, batch: BatchSteps, count: Size) -> Operands:
    state, rows = (batch.with_rows(part, count) for part in (operands.state, operands.rows))
    return operands._replace(state=state, rows=rows)
