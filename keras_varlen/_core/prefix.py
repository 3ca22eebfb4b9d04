"""Moves each row's valid steps to its front, in the order in which a cell reads them."""

from typing import NamedTuple

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking


class Prefix(NamedTuple):
    """The indices that move the valid steps to the front of each row, and back again.

    `source` and `place` are None if the steps already stand at the front in the right order.
    """

    lengths: Tensor  # (batch,)
    source: Tensor | None  # (batch, time): the step that stands at each place
    place: Tensor | None  # (batch, time): where each valid step stands

    @classmethod
    def of(cls, mask: Tensor, is_prefix: bool, reverse: bool) -> "Prefix":
        lengths = masking.prefix_lengths(mask)
        if lengths is None:
            lengths = masking.count(mask)
        if is_prefix and not reverse:
            return cls(lengths, None, None)
        last = ops.expand_dims(lengths, 1) - 1
        if is_prefix:
            mirrored = ops.maximum(last - ops.arange(ops.shape(mask)[1], dtype="int32"), 0)
            return cls(lengths, mirrored, mirrored)
        if reverse:
            place = ops.maximum(last - masking.rank(mask), 0)
            return cls(lengths, masking.valid_descending(mask), place)
        return cls(lengths, masking.valid_first(mask), masking.rank(mask))

    @classmethod
    def forwards(cls, mask: Tensor) -> "Prefix":
        return cls.of(mask, masking.prefix_lengths(mask) is not None, reverse=False)

    def to_front(self, x: Tensor) -> Tensor:
        """Beyond each row's length, the result holds any of the row's steps."""
        return x if self.source is None else native.take_steps(x, self.source)

    def to_places(self, y: Tensor) -> Tensor:
        """Undoes `to_front` at the valid steps."""
        return y if self.place is None else native.take_steps(y, self.place)
