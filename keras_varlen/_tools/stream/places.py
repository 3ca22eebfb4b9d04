"""Moves a chunk to its places in rows of the full width, and back."""

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking


class Places:
    """Where the valid steps of a chunk lie in rows of `width` steps, which have `seen` some.

    For a row that has seen 2 steps, with `.` for padding:

        chunk      a . b
        spread     a a a b b b
        written    x y a b b b      into the buffer x y y y y y

    Steps that have yet to come thus hold a valid one, where zeros might make a NaN.
    """

    def __init__(self, seen: Tensor, mask: Tensor, width: int) -> None:
        self.width, self.count = width, masking.count(mask)
        self.positions = ops.expand_dims(seen, 1) + masking.rank(mask)  # (batch, time)
        offset = ops.arange(width, dtype="int32") - ops.expand_dims(seen, 1)
        self._is_new = offset >= 0
        nearest = ops.maximum(ops.minimum(offset, ops.expand_dims(self.count, 1) - 1), 0)
        self._source = native.take_steps(masking.valid_first(mask), nearest)

    def spread(self, x: Tensor, axis: int = 1) -> Tensor:
        """A new tensor, into which code on torch may write."""
        if x.shape[axis] == 1:  # A compiler sees through this, and computes the one step alone.
            shape = ops.shape(x)
            return ops.copy(ops.broadcast_to(x, (*shape[:axis], self.width, *shape[axis + 1 :])))
        return _taken(x, self._source, axis)

    def written(self, x: Tensor, buffer: Tensor) -> Tensor:
        return masking.select(self._is_new, x if x.shape[1] == 1 else self.spread(x), buffer)

    def chunk(self, full: Tensor, axis: int = 1) -> Tensor:
        return _taken(full, ops.clip(self.positions, 0, self.width - 1), axis)


def _taken(x: Tensor, steps: Tensor, axis: int) -> Tensor:
    x = x if axis == 1 else ops.swapaxes(x, 1, axis)
    is_shared = x.shape[0] == 1  # As a mask may be, by all rows
    x = ops.take(x[0], steps, 0) if is_shared else native.take_steps(x, steps)
    return x if axis == 1 else ops.swapaxes(x, 1, axis)


class InPlace:
    """Stands for `Places` where no position matters, so that a chunk stays as it is."""

    def spread(self, x: Tensor, axis: int = 1) -> Tensor:
        return x

    chunk = spread
