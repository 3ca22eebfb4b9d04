"""The one place that validates lengths and masks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core.checks import checked_rows, checked_steps
from keras_varlen._core.masking import as_copy_of, as_prefix, first_steps, prefix_lengths, to_rank
from keras_varlen._core.values import (
    check_choice,
    dtype_of,
    is_float,
    is_traced,
    sizes_agree,
    to_numpy,
    to_tensor,
)
from keras_varlen._keras.hooks import setting

SIDES = ("right", "left")
_MAX_LENGTH = 2**31 - 1
_OUT_OF_RANGE = "but must be a whole number from 0 to"
_REDUCE = "To run a layer along the inner axis, wrap it in `kv.layers.TimeDistributed`."


def is_two_levels(valid_length: Any) -> bool:
    """Whether these are the lengths `(outer, inner)`, of shapes `(batch,)` and `(batch, time)`."""
    if not isinstance(valid_length, list | tuple) or len(valid_length) != 2:
        return False
    inner = valid_length[1]
    return len(inner.shape if hasattr(inner, "shape") else np.shape(inner)) == 2


def refuse_two_levels(valid_length: Any, taker: str = "This call") -> None:
    if is_two_levels(valid_length):
        raise ValueError(
            f"{taker} takes one length a row as `valid_length`, but received the pair "
            f"`(outer, inner)` of two levels. Give the pair to `kv.layers.SequenceMask`. {_REDUCE}"
        )


def holds_two_levels(mask: Any, x: Tensor) -> bool:
    """Whether the mask of `x` is `(batch, time, inner)`, and no `(batch, time, 1)` column."""
    shape: Any = getattr(mask, "shape", ())
    if len(shape) != 3 or len(x.shape) < 3:
        return False
    return shape[2] != 1 or (len(x.shape) > 3 and x.shape[2] == 1)


def host_lengths(valid_length: Any, batch: Size = None, time: Size = None) -> np.ndarray:
    """Checked int32 lengths of shape `(batch,)`. Sizes that are not known are skipped."""
    refuse_two_levels(valid_length)
    if isinstance(valid_length, list | tuple):
        valid_length = [to_numpy(n) if ops.is_tensor(n) else n for n in valid_length]
    lengths = _host_numbers(valid_length)
    _check_shape(lengths.shape, batch)
    return _checked_values(lengths.reshape(-1), time)


def host_two_levels(
    valid_length: Any, side: str, sizes: tuple[Size, ...] = (None, None, None)
) -> tuple[np.ndarray, np.ndarray]:
    """Checked int32 lengths `(outer, inner)`, with zeros in `inner` at padded steps."""
    outer, inner = valid_length
    inner = _host_numbers(inner)
    _check_inner_shape(inner.shape, sizes[:2])
    batch, time = inner.shape
    outer = host_lengths(outer, batch, time)
    place = np.arange(time) if side == "right" else np.arange(time)[::-1]
    return outer, _checked_values(np.where(place < outer[:, None], inner, 0), sizes[2])


def _host_numbers(values: Any) -> np.ndarray:
    if ops.is_tensor(values):  # In NumPy, bfloat16 may have become float32.
        _check_dtype(dtype_of(values))
    array = to_numpy(values)
    if array.dtype == object:
        array = np.array(array.tolist())
    _check_dtype(array.dtype.name)
    return array


def _checked_values(lengths: np.ndarray, time: Size) -> np.ndarray:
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
            index = tuple(np.argwhere(bad)[0])
            subject = f"`valid_length` of row {index[0]}"
            if len(index) > 1:
                subject = f"The inner {subject}, step {index[1]}"
            raise ValueError(f"{subject} is {lengths[index]}, which {problem}.")
    return lengths.astype("int32")


def tensor_lengths(valid_length: Any, batch: Size, time: Size) -> Tensor:
    """int32 lengths in `[0, time]`: checked where anything can raise, else clamped."""
    refuse_two_levels(valid_length)
    if isinstance(valid_length, list | tuple) and any(map(is_traced, valid_length)):
        valid_length = ops.stack(valid_length)
    if is_traced(valid_length):
        check_traced_lengths(valid_length, batch)
    else:
        valid_length = to_tensor(host_lengths(valid_length, batch, time))
        if not (ops.is_tensor(batch) or ops.is_tensor(time)):
            return valid_length

    given = valid_length if len(valid_length.shape) == 1 else ops.reshape(valid_length, (-1,))
    given = given if batch is None else with_sizes(given, (batch,), "`valid_length`")
    lengths, ok = _clamped(given, time)
    advice = "Pad the batch wider or correct the length."
    return checked_rows(lengths, ok, "`valid_length`", "is", given, _OUT_OF_RANGE, time, advice)


def _clamped(given: Tensor, time: Size) -> tuple[Tensor, Tensor]:
    """int32 lengths in `[0, time]`, and which of them are as they were given."""
    if dtype_of(given) == "int32":
        lengths = ops.minimum(ops.maximum(given, 0), time)
        return lengths, lengths == given
    # Comparing as floats keeps huge values from wrapping round to valid ones.
    wide = ops.cast(given, "float64" if dtype_of(given) == "float64" else "float32")
    above = ops.where(wide > 0, ops.cast(ops.minimum(wide, 2**30), "int32"), 0)
    exact = above if is_float(given.dtype) else ops.cast(given, "int32")
    lengths = ops.minimum(ops.where((wide > 0) & (wide < 2**30), exact, above), time)
    return lengths, ops.cast(lengths, wide.dtype) == wide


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


def _check_inner_shape(shape: tuple[Size, ...], sizes: tuple[Size, ...]) -> None:
    if not sizes_agree(shape, sizes):
        expected = tuple(n if isinstance(n, int) else None for n in sizes)
        raise ValueError(
            "The inner `valid_length` must have the input's shape (batch, time) = "
            f"{expected}: one length a step. Received shape {shape}."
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
    lengths = tensor_lengths(valid_length, batch, time)
    if side == "right":
        return first_steps(lengths, time)
    return ops.arange(time, dtype="int32") >= time - ops.expand_dims(lengths, 1)


def _two_level_mask(x: Tensor, valid_length: Any, side: str) -> Tensor:
    """The `(batch, time, inner)` mask of the lengths `(outer, inner)`."""
    if len(x.shape) < 3:
        raise ValueError(
            "The lengths `(outer, inner)` need an input of shape (batch, time, inner, ...). "
            f"Received shape {tuple(x.shape)}. For one level, pass `outer` alone."
        )
    batch, time, width = ops.shape(x)[:3]
    if not any(map(is_traced, valid_length)):
        valid_length = host_two_levels(valid_length, side, (batch, time, width))
    steps = mask_from_lengths(valid_length[0], batch, time, side)
    inner = to_tensor(valid_length[1])
    _check_dtype(dtype_of(inner))
    _check_inner_shape(tuple(inner.shape), (batch, time))
    subject = "The inner `valid_length`"
    inner = with_sizes(inner, (batch, time), subject)
    lengths, ok = _clamped(inner, width)
    lengths = checked_steps(lengths, ok | ~steps, subject, inner, _OUT_OF_RANGE, width)
    lengths = ops.expand_dims(ops.where(steps, lengths, 0), 2)
    place = ops.arange(width, dtype="int32")
    return place < lengths if side == "right" else place >= width - lengths


def with_sizes(x: Tensor, sizes: tuple[Size, ...], name: str) -> Tensor:
    """`x`, checked at run time for those sizes of its leading axes that are not known yet."""
    if None not in tuple(x.shape)[: len(sizes)] and not any(map(ops.is_tensor, sizes)):
        return x
    shape = ops.shape(x)
    same = [ops.equal(m, n) for m, n in zip(shape, sizes, strict=False)]
    problem = f"{name} has shape", *shape, "but must have as many entries as the input's", *sizes
    x = native.checked(x, ops.stack(same), lambda: problem)
    return ops.reshape(x, (*sizes, *shape[len(sizes) :]))  # Under XLA this is what refuses.


def tensor_mask(mask: Any, *sizes: Size) -> Tensor:
    """A checked boolean mask, whose `sizes` are `(batch, time)` or `(batch, time, inner)`."""
    mask = to_tensor(mask)
    if len(mask.shape) == len(sizes) + 1 and mask.shape[-1] == 1:
        mask = ops.squeeze(mask, -1)
    if len(mask.shape) != len(sizes) or not sizes_agree(mask.shape, sizes):
        axes = ", ".join(("batch", "time", "inner")[: len(sizes)])
        expected = tuple(n if isinstance(n, int) else None for n in sizes)
        advice = _REDUCE if len(mask.shape) > len(sizes) else "For lengths, use `valid_length`."
        raise ValueError(
            f"`mask` must have the input's shape ({axes}) = {expected}. Received "
            f"shape {tuple(mask.shape)}. {advice}"
        )
    checked = as_copy_of(with_sizes(mask, sizes, "`mask`"), mask)
    lengths = prefix_lengths(mask)
    if lengths is not None and checked is not mask:
        return as_prefix(checked, lengths)
    return checked if dtype_of(mask) == "bool" else ops.cast(checked, "bool")


def choose_mask(
    x: Tensor, valid_length: Any, mask: Any, attached: Any, side: str = "right", depth: int = 1
) -> Tensor | None:
    """The mask from the lengths, else the given one, else that `attached` to `x`."""
    report(x, valid_length)
    batch, time = ops.shape(x)[:2]
    if valid_length is not None:
        # Keras itself passes the attached mask as `mask`; that is no conflict.
        if mask is not None and mask is not attached:
            raise ValueError("Received both `valid_length` and `mask`. Pass only one of them.")
        if depth > 1 and is_two_levels(valid_length):
            return _two_level_mask(x, valid_length, side)
        return mask_from_lengths(valid_length, batch, time, side)
    mask = attached if mask is None else mask
    if depth > 1 and holds_two_levels(mask, x):
        return tensor_mask(mask, *ops.shape(x)[:3])
    return None if mask is None else tensor_mask(mask, batch, time)


def one_mask(masks: Any) -> Tensor | None:
    """The mask of nested inputs: a step is valid if it is so in all that have one."""
    found = list({id(m): m for m in keras.tree.flatten(masks) if m is not None}.values())
    for other in found[1:]:
        low, high = sorted((found[0], other), key=_rank)
        # Broadcasting alone would align the steps of one level with the inner axis of two.
        found[0] = ops.logical_and(to_rank(low, _rank(high)) if _rank(low) else low, high)
    return found[0] if found else None


_listener: ContextVar[Callable[[Tensor, Any], None] | None] = ContextVar("listener", default=None)


def reporting(listener: Callable[[Tensor, Any], None]) -> AbstractContextManager[None]:
    """Within this, `listener(x, valid_length)` hears of each use of lengths.

    That shows which input of a subclassed model holds them.
    """
    return setting(_listener, listener)


def report(x: Tensor | None, valid_length: Any) -> None:
    if valid_length is not None and (listener := _listener.get()):
        listener(x, valid_length)


def _rank(x: Any) -> int:
    return len(getattr(x, "shape", ()))
