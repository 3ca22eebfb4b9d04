"""The valid steps of a batch end to end, in the order in which a shrinking loop takes them.

Rows are sorted by length, so those still running at a step are the first few. A loop can
then take just those at each step, which only a runtime with dynamic shapes allows.
"""

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core import masking
from keras_varlen._core.masking import Prefix


class Packing:
    """Lays out the valid steps step by step, and within a step from the longest row down."""

    def __init__(self, prefix: Prefix, time: Size) -> None:
        take = native.gather_rows
        self.order = ops.argsort(-prefix.lengths)
        step = ops.arange(ops.maximum(ops.max(prefix.lengths), 1), dtype="int32")
        valid = ops.expand_dims(step, 1) < take(prefix.lengths, self.order)
        self.running = masking.count(valid)  # The number of rows that take each step

        at, among = (ops.cast(index, "int32") for index in ops.nonzero(valid))
        self.position = take(self.order, among) * time + at  # In the flattened (batch, time)
        if prefix.source is not None:
            self.position += take(ops.reshape(prefix.source, (-1,)), self.position) - at
        self._slots = ops.shape(prefix.lengths)[0] * time

    def pack(self, x: Tensor) -> Tensor:
        """From `(batch, time, features)` to `(valid steps, features)`."""
        return native.gather_rows(ops.reshape(x, (self._slots, ops.shape(x)[2])), self.position)

    def unpack(self, packed: Tensor) -> Tensor:
        """From `(valid steps, features)` to `(batch * time, features)`, with zeros as padding."""
        return native.scatter_rows(packed, self.position, self._slots)

    def sort(self, rows: Tensor) -> Tensor:
        return native.gather_rows(rows, self.order)

    def unsort(self, rows: Tensor) -> Tensor:
        return native.gather_rows(rows, ops.argsort(self.order))
