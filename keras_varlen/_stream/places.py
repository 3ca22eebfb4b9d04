"""Moves a chunk to its places in rows of the full width, and back."""

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking


class Places:
    """Where the valid steps of a chunk lie in rows of `width` steps, which have `seen` some.

    For a row that has seen 2 steps, with `.` for padding and `?` for anything:

        chunk      a . b
        spread     ? ? a b ? ?
        written    x y a b 0 0      into the buffer x y 0 0 0 0
    """

    def __init__(self, seen: Tensor, mask: Tensor, width: int) -> None:
        self.width, self.count = width, masking.count(mask)
        self.positions = ops.expand_dims(seen, 1) + masking.rank(mask)  # (batch, time)
        offset = ops.arange(width, dtype="int32") - ops.expand_dims(seen, 1)
        self._is_new = (offset >= 0) & (offset < ops.expand_dims(self.count, 1))
        last = ops.shape(mask)[1] - 1
        self._source = native.take_steps(masking.valid_first(mask), ops.clip(offset, 0, last))
        self._chunks: dict[int, tuple[Tensor, Tensor]] = {}  # Holding a tensor keeps its id unique.

    def spread(self, x: Tensor) -> Tensor:
        if x.shape[1] == 1:  # A compiler sees through this, and computes the one step alone.
            rows, _, *features = ops.shape(x)
            return self._noted(ops.broadcast_to(x, (rows, self.width, *features)), x)
        return self._noted(native.take_steps(x, self._source), x)

    def written(self, x: Tensor, buffer: Tensor) -> Tensor:
        new = x if x.shape[1] == 1 else self.spread(x)
        return self._noted(masking.select(self._is_new, new, buffer), x)

    def chunk(self, full: Tensor) -> Tensor:
        """The chunk's steps of a tensor that has the full width on axis 1."""
        if id(full) in self._chunks:
            return self._chunks[id(full)][1]
        places = ops.minimum(self.positions, self.width - 1)
        is_shared = full.shape[0] == 1  # As a mask may be, by all rows
        return ops.take(full[0], places, 0) if is_shared else native.take_steps(full, places)

    def _noted(self, full: Tensor, x: Tensor) -> Tensor:
        self._chunks[id(full)] = full, x
        return full


class InPlace:
    """Stands for `Places` where no position matters, so that a chunk stays as it is."""

    def spread(self, x: Tensor) -> Tensor:
        return x

    chunk = spread
