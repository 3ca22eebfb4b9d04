"""The one place that validates lengths and masks."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core.values import (
    check_choice,
    dtype_of,
    is_float,
    is_traced,
    sizes_agree,
    to_numpy,
    to_tensor,
)

SIDES = ("right", "left")
_MAX_LENGTH = 2**31 - 1


def is_two_levels(valid_length: Any) -> bool:
    """Whether these are the lengths `(outer, inner)`, of shapes `(batch,)` and `(batch, time)`."""
    if not isinstance(valid_length, list | tuple) or len(valid_length) != 2:
        return False
    inner = valid_length[1]
    return len(inner.shape if hasattr(inner, "shape") else np.shape(inner)) == 2


def host_lengths(valid_length: Any, batch: Size = None, time: Size = None) -> np.ndarray:
    """Checked int32 lengths of shape `(batch,)`. Sizes that are not known are skipped."""
    if isinstance(valid_length, list | tuple):
        valid_length = [to_numpy(n) if ops.is_tensor(n) else n for n in valid_length]
    elif ops.is_tensor(valid_length):
        _check_dtype(dtype_of(valid_length))
    lengths = to_numpy(valid_length)
    if lengths.dtype == object:
        lengths = np.array(lengths.tolist())
    _check_dtype(lengths.dtype.name)
    _check_shape(lengths.shape, batch)
    lengths = lengths.reshape(-1)

    limit = time if isinstance(time, int) else _MAX_LENGTH
    for bad, problem in (
        (lengths != np.round(lengths), "is not a whole number. Lengths count steps"),
        (lengths < 0, "is negative. An empty row has length 0"),
        (
            lengths > np.int64(limit),
            f"exceeds the {limit} steps of the batch. "
            "Pad the batch wider, or clip the lengths if the rows were cut",
        ),
    ):
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(f"`valid_length` of row {row} is {lengths[row]}, which {problem}.")
    return lengths.astype("int32")


def tensor_lengths(valid_length: Any, batch: Size, time: Size) -> Tensor:
    """int32 lengths in `[0, time]`: checked where anything can raise, else clamped."""
    if isinstance(valid_length, list | tuple) and any(map(is_traced, valid_length)):
        valid_length = ops.stack(valid_length)
    if is_traced(valid_length):
        check_traced_lengths(valid_length, batch)
    else:
        valid_length = to_tensor(host_lengths(valid_length, batch, time))
        if not (ops.is_tensor(batch) or ops.is_tensor(time)):
            return valid_length

    given = ops.reshape(valid_length, (-1,))
    if ops.is_tensor(batch) or (batch is not None and given.shape[0] is None):
        rows = ops.shape(given)[0]
        given = native.checked(
            given,
            ops.equal(rows, batch),
            lambda: ["`valid_length` has", rows, "entries for", batch, "rows. Give one a row."],
        )
        given = ops.reshape(given, (batch,))  # Under XLA this is what refuses.

    # Comparing as floats keeps huge values from wrapping round to valid ones.
    wide = ops.cast(given, "float64" if dtype_of(given) == "float64" else "float32")
    above = ops.where(wide > 0, ops.cast(ops.minimum(wide, 2**30), "int32"), 0)
    exact = above if is_float(given.dtype) else ops.cast(given, "int32")
    lengths = ops.minimum(ops.where((wide > 0) & (wide < 2**30), exact, above), time)
    ok = ops.cast(lengths, wide.dtype) == wide

    def message() -> list[Any]:
        row = ops.argmin(ops.append(ops.cast(ok, "int32"), 1))
        value = given[row : row + 1]
        advice = "Pad the batch wider or correct the length."
        return [
            "`valid_length` of row",
            row,
            "is",
            value,
            "but must be a whole number from 0 to",
            time,
            advice,
        ]

    return native.checked(lengths, ok, message)


def check_traced_lengths(valid_length: Tensor, batch: Size = None) -> None:
    """Checks what is known of lengths without their values."""
    _check_dtype(dtype_of(valid_length))
    _check_shape(tuple(valid_length.shape), batch)


def _check_dtype(dtype: str) -> None:
    if dtype in ("float16", "bfloat16"):
        raise TypeError(
            f"`valid_length` arrived as {dtype}, which rounds lengths (under mixed "
            "precision a model casts its float inputs). Pass integer lengths."
        )
    if not dtype.startswith(("int", "uint", "float")):
        raise TypeError(
            f"`valid_length` must hold integers or whole floats. Received dtype {dtype}. "
            "To give a boolean mask, use `mask=` or `kv.ops.mask_to_length`."
        )


def _check_shape(shape: tuple[Size, ...], batch: Size) -> None:
    if not shape or shape[1:] not in ((), (1,), (None,)):
        raise ValueError(
            "`valid_length` must have shape (batch,) or (batch, 1): one length a row. "
            f"Received shape {shape}."
        )
    if not sizes_agree(shape, (batch,)):
        raise ValueError(
            f"`valid_length` has {shape[0]} entries, but the batch has {batch} rows. "
            "Give one length a row, and check which axis is time."
        )


def check_rank(x: Tensor, name: str) -> None:
    if len(x.shape) < 2:
        raise ValueError(
            f"`{name}` must have a batch axis and a time axis. Received shape "
            f"{tuple(x.shape)}. For one sequence, add a batch axis."
        )


def mask_from_lengths(valid_length: Any, batch: Size, time: Size, side: str = "right") -> Tensor:
    """The `(batch, time)` mask of rows whose padding is on `side`."""
    check_choice("side", side, SIDES)
    lengths = tensor_lengths(valid_length, batch, time)[:, None]
    step = ops.arange(time, dtype="int32")
    return step < lengths if side == "right" else step >= time - lengths


def tensor_mask(mask: Any, batch: Size, time: Size) -> Tensor:
    """A checked boolean mask of shape `(batch, time)`."""
    mask = to_tensor(mask)
    if len(mask.shape) == 3 and mask.shape[2] == 1:
        mask = mask[:, :, 0]
    if len(mask.shape) != 2 or not sizes_agree(mask.shape, (batch, time)):
        expected = tuple(n if isinstance(n, int) else None for n in (batch, time))
        raise ValueError(
            f"`mask` must have the input's shape (batch, time) = {expected}. Received "
            f"shape {tuple(mask.shape)}. For lengths, use `valid_length`."
        )
    if None in mask.shape or ops.is_tensor(batch) or ops.is_tensor(time):
        rows, steps = ops.shape(mask)
        mask = native.checked(
            mask,
            ops.equal(rows, batch) & ops.equal(steps, time),
            lambda: ["`mask` has shape", rows, steps, "but must have the input's", batch, time],
        )
        mask = ops.reshape(mask, (batch, time))
    return mask if dtype_of(mask) == "bool" else ops.cast(mask, "bool")


def choose_mask(
    x: Tensor, valid_length: Any, mask: Any, attached: Any, side: str = "right"
) -> Tensor | None:
    """The mask from the lengths, else the given one, else that `attached` to `x`."""
    report(x, valid_length)
    batch, time = ops.shape(x)[:2]
    if valid_length is not None:
        # Keras itself passes the attached mask as `mask`; that is no conflict.
        if mask is not None and mask is not attached:
            raise ValueError("Received both `valid_length` and `mask`. Pass only one of them.")
        return mask_from_lengths(valid_length, batch, time, side)
    mask = attached if mask is None else mask
    return None if mask is None else tensor_mask(mask, batch, time)


def one_mask(masks: Any) -> Tensor | None:
    """The mask of nested inputs: a step is valid if it is so in all that have one."""
    found = list({id(m): m for m in keras.tree.flatten(masks) if m is not None}.values())
    for other in found[1:]:
        found[0] = ops.logical_and(found[0], other)
    return found[0] if found else None


_listener: ContextVar[Callable[[Tensor, Any], None] | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def reporting(listener: Callable[[Tensor, Any], None]) -> Iterator[None]:
    """Within this, `listener(x, valid_length)` hears of each use of lengths.

    That shows which input of a subclassed model holds them.
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(x: Tensor | None, valid_length: Any) -> None:
    if valid_length is not None and (listener := _listener.get()):
        listener(x, valid_length)
