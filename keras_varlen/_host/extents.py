"""Finds where the rows of a padded array start and stop."""

import contextlib
from typing import Any

import numpy as np

from keras_varlen._core.lengths import host_lengths
from keras_varlen._core.values import is_tensor, to_numpy
from keras_varlen._host import frames

Span = tuple[np.ndarray, np.ndarray]  # Where each row starts, and where it stops


def is_array(x: Any) -> bool:
    is_dense = isinstance(x, np.ndarray) or (is_tensor(x) and not hasattr(x, "ragged_rank"))
    return is_dense and len(x.shape) > 1


def as_array(x: Any) -> np.ndarray | None:
    """A column as one array, if its rows are equally long, as padded ones are."""
    if frames.is_pandas(x):
        x = x.to_numpy() if x.ndim == 2 else list(x)
    if isinstance(x, list) and x and all(isinstance(row, list | np.ndarray) for row in x[:2]):
        with contextlib.suppress(TypeError, ValueError):  # Its rows or their steps differ.
            x = np.array(x) if all(len(row) == len(x[0]) for row in x) else x
    return to_numpy(x) if is_array(x) and x.shape[1] else None


def from_told(told: np.ndarray, x: np.ndarray, is_left: bool) -> Span:
    """From the lengths or the mask that a model takes."""
    if told.shape == x.shape[:2] and told.shape[1] > 1:
        start, stop = _span_of(told != 0)
        if (holes := stop - start != (told != 0).sum(axis=1)).any():
            raise ValueError(
                f"The mask of row {holes.argmax()} has a gap, but batches hold whole rows. Give "
                "the valid steps of each row as a list, and leave the mask out."
            )
        return start, stop
    lengths = host_lengths(told.reshape(-1), len(x), x.shape[1])
    start = x.shape[1] - lengths if is_left else np.zeros_like(lengths)
    return start, start + lengths


def from_lengths(lengths: np.ndarray, x: np.ndarray, is_left: bool) -> Span:
    """`lengths` names no side, so this refuses an array whose filler is all on the other one."""

    def has_one_filler(span: Span) -> bool:
        steps = np.arange(x.shape[1])
        return len(np.unique(x[(steps < span[0][:, None]) | (steps >= span[1][:, None])])) < 2

    span = from_told(lengths, x, is_left)
    if not has_one_filler(span) and has_one_filler(from_told(lengths, x, not is_left)):
        raise ValueError(
            f"With `lengths`, the padding is on the {'left' if is_left else 'right'}, but this "
            "array has it on the other side. Pass its `padding_value` in place of `lengths`."
        )
    return span


def from_value(x: np.ndarray, value: Any, name: str, ends: str | None) -> Span:
    """`ends` says where the value is padding: `"left"`, `"right"`, `"both"`, or None for one."""
    differs = x == x if value != value else x != value  # NaN is unequal to itself.
    start, stop = _span_of(differs.reshape(*x.shape[:2], -1).any(axis=2))
    if ends == "left":
        return np.where(stop > 0, start, x.shape[1]), np.full_like(stop, x.shape[1])
    if ends == "right":
        return np.zeros_like(start), stop
    if ends is None and start.any() and (stop[stop > 0] < x.shape[1]).any():
        raise ValueError(
            f"Some rows of `{name}` start with {value!r} and some end with it, so it is open where "
            "their padding is. Give the rows unpadded, or pass their `lengths`."
        )
    return start, stop


def _span_of(valid: np.ndarray) -> Span:
    stop = (valid.shape[1] - valid[:, ::-1].argmax(axis=1)) * valid.any(axis=1)
    return valid.argmax(axis=1), stop


def cut(x: Any, span: Span) -> list[np.ndarray]:
    if len(x) != len(span[0]):
        raise ValueError(f"Each column needs {len(span[0])} entries, but one has {len(x)}.")
    return [row[start:stop] for row, start, stop in zip(x, *span, strict=True)]
