"""Operations on the valid steps of `(batch, time, ...)` tensors, for any mask.

Masks here are checked `(batch, time)` booleans, and may have holes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core.values import at_least_float32, dtype_of, is_float, scalar
from keras_varlen._keras import get_tensor_attr, logits_of, set_tensor_attr, with_logits


def full_mask(x: Tensor) -> Tensor:
    return ops.ones(ops.shape(x)[:2], "bool")


def first_steps(lengths: Tensor, width: Size) -> Tensor:
    """The mask of rows that are padded on the right, for int32 lengths that are known to fit."""
    return as_prefix(ops.arange(width, dtype="int32") < ops.expand_dims(lengths, -1), lengths)


def as_prefix(mask: Tensor, lengths: Tensor) -> Tensor:
    """Notes that a mask marks each row's first `lengths` steps, so nobody need find that out."""
    if not native.CHANGES_IN_PLACE:  # A user could cut holes in it, and the note would stay.
        set_tensor_attr(mask, "_varlen_lengths", lengths)
    return mask


def prefix_lengths(mask: Tensor) -> Tensor | None:
    """The int32 lengths that `as_prefix` noted, if it did."""
    return get_tensor_attr(mask, "_varlen_lengths")


def as_copy_of(mask: Tensor, source: Tensor) -> Tensor:
    """Notes that a mask has the values of another, so that `merged` can tell."""
    if mask is not source and not native.CHANGES_IN_PLACE:
        set_tensor_attr(mask, "_varlen_source", _source(source))
    return mask


def merged(masks: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The masks, with one tensor for all that are known to be equal."""
    first: dict[int, Tensor] = {}
    return [m if m is None else first.setdefault(id(_source(m)), m) for m in masks]


def _source(mask: Tensor) -> Tensor:
    return mask if (source := get_tensor_attr(mask, "_varlen_source")) is None else source


def as_alternatives(mask: Tensor) -> Tensor:
    """Notes that axis 1 of a `(batch, beams, time)` mask lists alternatives, and is not time."""
    set_tensor_attr(mask, "_varlen_alternatives", True)
    return mask


def lists_alternatives(mask: Tensor) -> bool:
    return bool(get_tensor_attr(mask, "_varlen_alternatives"))


def to_rank(x: Tensor, rank: int) -> Tensor:
    """Appends axes of size 1, so that `x` broadcasts along the leading axes of another."""
    while len(x.shape) < rank:
        x = ops.expand_dims(x, -1)  # LiteRT cannot index with None.
    return x


def spread(x: Tensor, shape: tuple[Size, ...]) -> Tensor:
    """Repeats `x` along the trailing axes of `shape`."""
    return ops.broadcast_to(to_rank(x, len(shape)), shape)


def select(condition: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    """`where`, for a condition on the leading axes of `x`."""
    return native.where(to_rank(condition, len(x.shape)), x, otherwise)


def constant(value: Any, like: Tensor) -> Tensor:
    """`value` as a scalar tensor of the dtype of `like`. None is that dtype's zero."""
    dtype = dtype_of(like)
    if value is None:
        value = "" if dtype == "string" else 0
    return native.from_numpy(scalar(value, dtype))


def fill(x: Tensor, mask: Tensor, value: Any = None) -> Tensor:
    """Overwrites the padding, with zeros by default."""
    if value is None and dtype_of(x) == "bool":  # onnxruntime cannot select among booleans.
        return ops.logical_and(to_rank(mask, len(x.shape)), x)
    if value is not None or native.CHANGES_IN_PLACE:
        return select(mask, x, constant(value, x))
    # One layer zeroes its outputs, and the next its inputs. The second pass would change nothing.
    is_done = get_tensor_attr(x, "_varlen_zeroed_by") is _source(mask)
    y = ops.copy(x) if is_done else select(mask, x, constant(None, x))
    set_tensor_attr(y, "_varlen_zeroed_by", _source(mask))
    return y


def fill_output(y: Tensor, mask: Tensor, value: Any = None) -> Tensor:
    """`fill`, which keeps the logits of a softmax or a sigmoid. Those of padding mean zero too."""
    logits = logits_of(y)  # They stay finite, as a cross-entropy multiplies them by zero.
    return with_logits(fill(y, mask, value), None if logits is None else fill(logits, mask, -1e4))


def steps_of(mask: Tensor) -> Tensor:
    """The steps in which a mask of any rank marks anything as valid."""
    mask, inner = ops.cast(mask, "bool"), tuple(range(2, len(mask.shape)))
    return ops.any(mask, axis=inner) if inner else mask


def count(mask: Tensor) -> Tensor:
    return ops.sum(ops.cast(mask, "int32"), axis=1)


def running_count(mask: Tensor) -> Tensor:
    """The number of valid steps up to and including each step."""
    return ops.cumsum(ops.cast(mask, "int32"), axis=1)


def extend(x: Tensor, extra: Size, axis: int = 1) -> Tensor:
    """Appends `extra` zeros along an axis."""
    if isinstance(extra, int) and extra == 0:
        return x
    widths = [(0, extra if i == axis else 0) for i in range(len(x.shape))]
    return native.pad(x, widths)


def previous(x: Tensor) -> Tensor:
    """Moves each step one later, and puts zeros first."""
    return ops.concatenate([ops.zeros_like(x[:, :1]), x[:, :-1]], axis=1)


def shortfall(size: Size, needed: int = 1) -> Size:
    """What a size lacks to reach `needed`."""
    if isinstance(size, int):
        return max(needed - size, 0)
    if ops.is_tensor(size):
        return ops.maximum(needed - size, 0)
    return needed - 1  # JAX's symbolic sizes are at least 1.


def never_empty(x: Tensor, steps: int = 1) -> Tensor:
    """Appends zeros where needed, up to one row and `steps` steps. `crop` undoes it."""
    batch, time = ops.shape(x)[:2]
    return extend(extend(x, shortfall(batch), 0), shortfall(time, steps))


def crop(x: Tensor, sizes: tuple[Size, ...]) -> Tensor:
    """Cuts the leading axes down to `sizes`."""
    if all(not ops.is_tensor(n) and n == m for n, m in zip(sizes, x.shape, strict=False)):
        return x
    shape = (*sizes, *ops.shape(x)[len(sizes) :])
    return ops.slice(x, (0,) * len(shape), shape)


def valid_first(mask: Tensor) -> Tensor:
    """Each row's valid steps in order, followed by its others."""
    time = ops.shape(mask)[1]
    step = ops.arange(time, dtype="int32")
    return ops.cast(ops.argsort(ops.where(mask, step, step + time), axis=1), "int32")


def rank(mask: Tensor) -> Tensor:
    """The place of each valid step among those of its row."""
    return ops.maximum(running_count(mask) - 1, 0)


def take_last(x: Tensor, mask: Tensor) -> Tensor:
    """Each row's last valid step, or zeros."""
    extra = shortfall(ops.shape(x)[1])
    x, mask = extend(x, extra), extend(mask, extra)
    last = count(running_count(mask) < count(mask)[:, None])[:, None]
    return fill(native.take_steps(x, last)[:, 0], ops.any(mask, axis=1))


def take_first(x: Tensor, mask: Tensor) -> Tensor:
    """Each row's first valid step, or zeros."""
    return take_last(x, mask & (running_count(mask) == 1))


def softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Softmax over each row's valid steps. It is zero elsewhere, and in an empty row."""
    scores = fill(at_least_float32(scores), mask, -1e30)
    # `ops.softmax` would warn about a batch of one step.
    powers = ops.exp(scores - ops.stop_gradient(ops.max(scores, axis=1, keepdims=True)))
    return fill(powers / ops.sum(powers, axis=1, keepdims=True), mask)


def fill_with_valid(x: Tensor, mask: Tensor) -> Tensor:
    """Overwrites padding with a valid step of the batch, or ones if there is none.

    Code that must run on padding then sees values that it can take. On zeros, a
    division by the input's norm would give its weights a gradient of `0 * inf`.
    """
    return select(mask, x, first_valid(x, mask))


def first_valid(x: Tensor, mask: Tensor) -> Tensor:
    """A batch's first valid step, or ones, as finite values `(1, 1, ...)` without a gradient."""
    flat_mask = ops.reshape(mask, (1, -1))
    first = ops.argmax(ops.cast(flat_mask, "int32"), axis=1)[:, None]
    batch, time, *features = ops.shape(x)
    flat = ops.reshape(ops.stop_gradient(x), (1, batch * time, *features))
    one = "" if dtype_of(x) == "string" else 1
    step = fill(native.take_steps(flat, first), ops.any(flat_mask, axis=1), one)
    if is_float(x.dtype):  # One row's NaN must not be lent to the others.
        step = fill(step, ops.abs(step) < math.inf, one)
    return step


def prefix_mask(mask: Tensor) -> Tensor:
    """The mask of the same rows with their valid steps moved to the front."""
    return first_steps(count(mask), ops.shape(mask)[1])


def reverse_to_prefix(x: Tensor, mask: Tensor) -> Tensor:
    """Each row's valid steps, last first, followed by its padding."""
    return native.take_steps(x, valid_descending(mask))


def reverse_in_place(x: Tensor, mask: Tensor) -> Tensor:
    """Reverses each row's valid steps among their own places. Padding becomes zero."""
    source = native.take_steps(valid_descending(mask), rank(mask))
    return fill(native.take_steps(x, source), mask)


def valid_descending(mask: Tensor) -> Tensor:
    """Each row's valid steps, last first, followed by its others."""
    step = ops.arange(ops.shape(mask)[1], dtype="int32")
    return ops.cast(ops.argsort(ops.where(mask, -step, step + 1), axis=1), "int32")


class Prefix(NamedTuple):
    """The indices that move each row's valid steps to its front, in reading order, and back.

    `source` and `place` are None if the steps already stand at the front in the right order.
    """

    lengths: Tensor  # (batch,)
    source: Tensor | None  # (batch, time): the step that stands at each place
    place: Tensor | None  # (batch, time): where each valid step stands

    @classmethod
    def of(cls, mask: Tensor, is_prefix: bool, reverse: bool) -> "Prefix":
        lengths = prefix_lengths(mask)
        if lengths is None:
            lengths = count(mask)
        if is_prefix and not reverse:
            return cls(lengths, None, None)
        last = ops.expand_dims(lengths, 1) - 1
        if is_prefix:
            mirrored = ops.maximum(last - ops.arange(ops.shape(mask)[1], dtype="int32"), 0)
            return cls(lengths, mirrored, mirrored)
        if reverse:
            place = ops.maximum(last - rank(mask), 0)
            return cls(lengths, valid_descending(mask), place)
        return cls(lengths, valid_first(mask), rank(mask))

    @classmethod
    def forwards(cls, mask: Tensor) -> "Prefix":
        return cls.of(mask, prefix_lengths(mask) is not None, reverse=False)

    def to_front(self, x: Tensor) -> Tensor:
        """Beyond each row's length, the result holds any of the row's steps."""
        return x if self.source is None else native.take_steps(x, self.source)

    def to_places(self, y: Tensor) -> Tensor:
        """Undoes `to_front` at the valid steps."""
        return y if self.place is None else native.take_steps(y, self.place)


def masked_moments(layer: keras.Layer, x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """A batch normalisation's mean and variance, for an `x` that is zero unless `valid`."""
    axis = layer.axis % len(x.shape)
    others = [a for a in range(len(x.shape)) if a != axis]

    def total(values: Tensor) -> Tensor:
        local = ops.sum(values, others, keepdims=True)
        return native.sum_over_replicas(local) if layer.synchronized else local

    sizes = ops.shape(x)
    shape = sizes if axis != len(sizes) - 1 or len(valid.shape) > axis else (*sizes[:-1], 1)
    count = total(ops.cast(spread(valid, shape), x.dtype))
    mean = total(x) / ops.maximum(count, 1)
    variance = total(ops.square(fill(x - mean, valid))) / ops.maximum(count, 1)
    some = ops.reshape(count, (-1,)) > 0
    return (
        ops.where(some, ops.reshape(mean, (-1,)), layer.moving_mean.value),
        ops.where(some, ops.reshape(variance, (-1,)), layer.moving_variance.value),
    )
