"""Compares one padded row of `kv.predict` with itself alone, which may refute a model's reading."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_varlen._backend import target
from keras_varlen._backend.types import Nest
from keras_varlen._checking.direct import (
    EAGER_STEPS,
    Value,
    call_directly,
    keeping_state,
    tolerance_of,
    values,
)
from keras_varlen._core.compare import difference
from keras_varlen._core.values import is_float
from keras_varlen._feeding.examples import Examples
from keras_varlen._predict.ladder import Planned


def most_padded(examples: Examples, plan: list[Planned]) -> int | None:
    """The example, not empty, whose batch adds most steps to it, if any adds some."""
    extra = np.zeros(len(examples))
    for indices, widths in plan:
        for level, lengths in examples.longest.items():
            extra[indices] += widths[level] - lengths[indices]
        if not widths and len(set(indices)) > 1:  # The model pads raw strings itself.
            extra[min(indices, key=lambda i: len(str(examples.columns[0].rows[i])))] = 1
    filled = examples.filled()
    return int(filled[extra[filled].argmax()]) if extra[filled].any() else None


def leak(model: keras.Model, examples: Examples, row: int, results: Sequence[Nest]) -> str | None:
    """Says so if a row's results in its batch are not those of the row alone."""
    longest = max((int(n[row]) for n in examples.longest.values()), default=0)
    tolerance = tolerance_of(model)
    with target.running_on("loop" if longest <= EAGER_STEPS else None), keeping_state():
        try:
            alone = _alone(model, examples, row)
        except Exception:  # A stock window refuses a row that is too short. That refutes nothing.
            return None
        if not (found := _differing(results, alone, tolerance)):
            return None
        again = [y.array[0] for y in _alone(model, examples, row)]
    is_random = _differing(again, alone, tolerance)
    return None if is_random else f"in its batch, example {row} changed {found}"


def _alone(model: keras.Model, examples: Examples, row: int) -> list[Value]:
    """One row's results, each cut after its last valid step, as CTC's tokens need."""
    found = []
    for array, mask in values(call_directly(model, examples, [row])):
        if mask is not None and mask.ndim == 2 and mask.shape == array.shape[:2]:
            end = np.flatnonzero(mask[0]).max(initial=-1) + 1
            array, mask = array[:, :end], mask[:, :end]
        found.append(Value(array, mask))
    return found


def _differing(row: Sequence[Nest], alone: list[Value], tolerance: float) -> str | None:
    """How one row's unpadded results differ from those of a batch that holds only that row."""
    for y, (array, mask) in zip(row, alone, strict=True):
        is_whole = mask is not None and mask.shape == array.shape[:2] and mask.all()
        if is_whole and isinstance(y, np.ndarray) and y.shape[:1] != array.shape[1:2]:
            return f"from {array.shape[1]} steps to {len(y)}"
        if isinstance(y, np.ndarray | np.generic) and array.shape == (1, *y.shape):
            valid = ... if mask is None or mask.shape[1:] != y.shape[: mask.ndim - 1] else mask[0]
            scale = (
                np.abs(np.append(y, 0.1)).max(keepdims=True) if is_float(y.dtype) else None
            )  # One row may be near zero.
            if found := difference(
                np.asarray(y)[valid], array[0, ...][valid], tolerance, like=scale
            ):
                return found
    return None
