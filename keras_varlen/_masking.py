"""Operations on the valid steps of `(batch, time, ...)` tensors, for any mask.

Masks here are checked `(batch, time)` booleans, and may have holes.
"""

from typing import Any

from keras import ops

from keras_varlen._backend import native
from keras_varlen._types import Size, Tensor
from keras_varlen._values import dtype_of, scalar


def full_mask(x: Tensor) -> Tensor:
    return ops.ones(ops.shape(x)[:2], "bool")


def select(condition: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    """`where`, for a condition on the leading axes of `x`."""
    extra = (None,) * (len(x.shape) - len(condition.shape))
    return native.where(condition[(..., *extra)], x, otherwise)


def constant(value: Any, like: Tensor, name: str = "padding_value") -> Tensor:
    """`value` as a scalar tensor of the dtype of `like`. None is that dtype's zero."""
    dtype = dtype_of(like)
    if value is None:
        value = "" if dtype == "string" else 0
    return native.from_numpy(scalar(value, dtype, name))


def fill(x: Tensor, mask: Tensor, value: Any = None) -> Tensor:
    """Overwrites the padding, with zeros by default."""
    return select(mask, x, constant(value, x))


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


def shortfall(size: Size) -> Size:
    """1 for a size of 0, else 0: what to append so that an axis can be indexed."""
    return ops.maximum(1 - size, 0) if ops.is_tensor(size) else int(size == 0)


def take_last(x: Tensor, mask: Tensor) -> Tensor:
    """Each row's last valid step, or zeros."""
    extra = shortfall(ops.shape(x)[1])
    x, mask = extend(x, extra), extend(mask, extra)
    last = count(running_count(mask) < count(mask)[:, None])[:, None]
    return fill(native.take_steps(x, last)[:, 0], ops.any(mask, axis=1))


def take_first(x: Tensor, mask: Tensor) -> Tensor:
    """Each row's first valid step, or zeros."""
    return take_last(x, mask & (running_count(mask) == 1))


def prefix_mask(mask: Tensor) -> Tensor:
    """The mask of the same rows with their valid steps moved to the front."""
    return ops.arange(ops.shape(mask)[1], dtype="int32") < count(mask)[:, None]


def reverse_to_prefix(x: Tensor, mask: Tensor) -> Tensor:
    """Each row's valid steps, last first, followed by its padding."""
    return native.take_steps(x, _valid_descending(mask))


def reverse_in_place(x: Tensor, mask: Tensor) -> Tensor:
    """Reverses each row's valid steps among their own places. Padding becomes zero."""
    rank = ops.maximum(running_count(mask) - 1, 0)
    source = native.take_steps(_valid_descending(mask), rank)
    return fill(native.take_steps(x, source), mask)


def _valid_descending(mask: Tensor) -> Tensor:
    step = ops.arange(ops.shape(mask)[1], dtype="int32")
    return ops.cast(ops.argsort(ops.where(mask, -step, step + 1), axis=1), "int32")
