"""Reads examples that are in memory as columns, and tells what each column is."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import scalar, to_numpy
from keras_varlen._host.padding import pad
from keras_varlen._host.rows import as_rows, common_dtype, feature_shape
from keras_varlen.data import _layout


class Column:
    """One array for each example. They are not copied."""

    def __init__(self, data: Any, name: str, padding_value: Any = None, dtype: Any = None) -> None:
        if getattr(data, "ndim", 0) > 1 and not _is_ragged(data):
            data = to_numpy(data)  # A DataFrame would iterate over its names.
        self.is_array = str(getattr(data, "dtype", "object")) != "object" and not _is_ragged(data)
        if isinstance(data, Iterable) and not hasattr(data, "__len__") and not _is_ragged(data):
            data = list(data)
        first = next(iter(data), None) if isinstance(data, Iterable) else None
        self.is_scalar = np.isscalar(first) or getattr(first, "shape", None) == ()
        self.features: tuple[int, ...]
        try:
            if self.is_scalar and not isinstance(data, str | bytes):
                values = to_numpy(data) if self.is_array else list(data)
                self.rows: Any = as_rows([values])[0][:, None]
                self.features, found = (), self.rows.dtype
            else:
                self.rows = as_rows(data)
                self.features, found = feature_shape(self.rows), common_dtype(self.rows)
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("`sequences`", f"`{name}`")) from error
        self.lengths = np.fromiter(map(len, self.rows), "int64", len(self.rows))
        self.varies = bool((self.lengths != self.lengths[:1]).any())
        textual = found.kind in "USO"
        self.dtype = np.dtype(dtype or found)
        self.zero = "" if textual else 0
        self.padding_value = self.zero if padding_value is None else padding_value
        filler = scalar(self.padding_value, self.dtype)
        if self.dtype.kind in "US":
            self.dtype = np.result_type(self.dtype, filler)

    def take(self, indices: np.ndarray, rows: int, width: int | None) -> Tensor:
        """Those examples, then empty rows. A `width` of None stacks them as they are."""
        chosen = [self.rows[i] for i in indices]
        chosen += [np.zeros((0, *self.features), self.dtype)] * (rows - len(chosen))
        value = self.zero if width is None else self.padding_value
        width = int(self.lengths[0]) if width is None else width
        batch = pad(chosen, value, max_length=width, dtype=self.dtype, max_bytes=None)[0]
        batch = batch.reshape(rows, width, *self.features)
        batch = batch[:, 0] if self.is_scalar else batch
        return native.from_strings(batch) if self.zero == "" else batch


def _is_ragged(data: Any) -> bool:
    return hasattr(data, "ragged_rank")


def read(
    sequences: Any,
    targets: Any,
    sample_weight: Any,
    *,
    padding_value: Any,
    per_step: Any,
    shared_lengths: bool,
) -> tuple[dict[str, Column], _layout.Layout]:
    """Checks a data set, and returns its columns by name with their layout."""
    inputs, x = _layout.split(sequences, "sequences")
    outputs, y = _layout.split(targets, "targets")
    if not x:
        raise ValueError(f"`sequences` is empty. Received: sequences={sequences!r}")
    if sample_weight is not None and not y:
        raise ValueError("`sample_weight` weighs targets, but there are none.")
    values = _layout.for_each(padding_value, inputs, "padding_value")
    columns = {name: Column(data, name, values.get(name)) for name, data in (x | y).items()}
    weights = {}
    for target, data in _layout.for_each(sample_weight, outputs, "sample_weight").items():
        if data is not None:
            name = weights[target] = f"sample_weight of {target}"
            columns[name] = Column(data, "sample_weight", dtype="float32")
    _check_counts(columns)

    timed = _timed_inputs({name: columns[name] for name in tree.flatten(inputs)}, shared_lengths)
    steps = [
        name
        for name, given in _layout.for_each(per_step, outputs, "per_step").items()
        if _is_per_step(columns[name], name, given, [columns[other] for other in timed])
    ]
    timed += [name for name in y if name in steps or columns[name].varies]
    for target, name in weights.items():
        if not columns[name].is_scalar:
            if target not in steps or columns[name].features:
                raise ValueError(_layout.unequal_weights(name, target))
            _check_lengths(columns[name], columns[target], _layout.unequal_weights(name, target))
            timed.append(name)
    return columns, _layout.Layout(inputs, outputs, weights, timed, steps, shared_lengths)


def _check_counts(columns: dict[str, Column]) -> None:
    counts = {name: len(column.lengths) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"Each column needs one entry for each example, but they have {counts}. Dicts "
            "and tuples are read as several columns, so put the rows of one in a list."
        )
    if not all(counts.values()):
        raise ValueError("`sequences` is empty.")


def _check_lengths(column: Column, other: Column, message: str) -> None:
    if (differ := column.lengths != other.lengths).any():
        row = differ.argmax()
        raise ValueError(
            f"{message} In row {row} they have {column.lengths[row]} and "
            f"{other.lengths[row]} steps."
        )


def _timed_inputs(inputs: dict[str, Column], shared_lengths: bool) -> list[str]:
    """The inputs that are sequences, and not one value or vector for each example."""
    arrays = [name for name, column in inputs.items() if not column.is_scalar]
    if not arrays or (not shared_lengths and len(arrays) < len(inputs)):
        raise TypeError(
            f"{next(name for name in inputs if name not in arrays)} holds single values, "
            "not sequences. Dicts and tuples are read as several inputs, so put the "
            "sequences of one input in a list."
        )
    if not shared_lengths:
        return arrays
    first, *others = [name for name in arrays if inputs[name].varies] or arrays
    for name in others:
        _check_lengths(inputs[name], inputs[first], _layout.unequal_inputs(name, first))
    return [first, *others]


def _is_per_step(target: Column, name: str, given: bool | None, inputs: list[Column]) -> bool:
    if given and target.is_scalar:
        raise ValueError(f"per_step=True, but {name} holds one value for each example.")
    if given is not None or target.is_scalar:
        return bool(given)
    if not any(np.array_equal(target.lengths, x.lengths) for x in inputs):
        if target.varies:
            _check_lengths(target, inputs[0], _layout.unequal_targets(name))
        return False
    if target.is_array:
        raise ValueError(_layout.unclear_targets(name, target.lengths[0]))
    return True
