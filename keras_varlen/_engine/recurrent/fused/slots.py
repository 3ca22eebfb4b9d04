"""The words in which a cell's passes and a layout speak to each other.

A *lane* computes one step after another, and a *slot* is one step of one lane. A *chunk* is
a block of slots, `(steps, lanes)`. States wait between steps in a *table*, which has a row for
each row of the batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Nest, Size, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._core.values import dtype_of
from keras_varlen._engine.pieces import power_of_two, resized


class Operands(NamedTuple):
    """All that a step reads. The steps of inputs, and states, are flattened to one axis."""

    x: Tensors  # (batch, time, features), or the features of some slots
    state: Tensors
    rows: Tensors  # Values for each row: constants, their Keras masks, and dropout masks
    variables: Tensors


class Batch(NamedTuple):
    """Which steps to run, and in which order."""

    mask: Tensor  # (batch, time), neither of which is 0
    # A flag for each direction. With two, the table holds the rows of one and then the other.
    reverse: Tensor
    full: Tensor  # The rows of a full batch, if this may be the short one of an epoch, or else 0
    # For each direction, the step to read in the place of each step. Empty if none differs.
    mirrors: Tensors = ()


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


Step = Callable[[Nest, Slots, Nest, Tensors], tuple[Tensors, Tensors, Tensors]]
"""`step(shared, slots, inputs, state)` returns the new state, results, and terms of sums."""

Scan = Callable[[Nest, Slots, Nest, Tensors, Tensors, Tensors], tuple[Tensors, Tensors, Tensors]]
"""`scan(shared, chunk, inputs, table, like, totals)` runs a `Step` through a chunk.

`like` has a `sized` tensor for each result. The scan returns the new table, the results of all
slots, and the totals with the steps' terms added.
"""


def table_rows(batch: Batch) -> Size:
    """The rows of the table for one direction.

    Outside XLA they are rounded up, so that the kernels compile for few batch sizes, and a
    short batch takes those of a full one.
    """
    size = ops.shape(batch.mask)[0]
    return size if xla.shapes_are_static() else power_of_two(ops.maximum(size, batch.full))


def resize(tables: Tensors, batch: Batch, rows: Size) -> Tensors:
    """Gives each direction `rows` rows in each table, by adding zeros or by dropping them."""
    if xla.shapes_are_static():
        return tables
    directions = batch.reverse.shape[0]

    def each_direction(x: Tensor) -> Tensor:
        size, *rest = ops.shape(x)
        parts = ops.reshape(x, (directions, size // directions, *rest))
        return ops.reshape(resized(parts, rows, 1), (directions * rows, *rest))

    return tuple(map(each_direction, tables))
