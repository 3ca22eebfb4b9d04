"""Unpadded data for a model, from its user or made up, and batches of them on the host."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import is_float, sizes_agree
from keras_varlen._host.columns import Column
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.signature import ModelInput, ModelSignature
from keras_varlen._keras import sublayers

LONGEST = (9, 48, 192, 576, 2304, 9216, 36864)
"""The lengths to make up in turn. Strides and windows may need long rows, as on a waveform,
or lengths that they divide, as in a U-Net."""


class Batch(NamedTuple):
    """One entry for each of a signature's `data`, padded on the right, and their lengths."""

    x: list[Tensor]
    lengths: dict[Axes, Tensor]

    @classmethod
    def of(cls, signature: ModelSignature, flat: Sequence[Tensor]) -> "Batch":
        count = len(signature.data)
        return cls(list(flat[:count]), dict(zip(signature.levels, flat[count:], strict=True)))

    def flat(self, signature: ModelSignature) -> list[Tensor]:
        """The inputs, followed by the lengths of each of the signature's levels."""
        return [*self.x, *(self.lengths[level] for level in signature.levels)]

    def widths(self, signature: ModelSignature) -> dict[Axes, int]:
        pairs = zip(signature.data, self.x, strict=True)
        return {level: x.shape[len(level)] for each, x in pairs for level in each.levels}

    def mask(self, level: Axes, signature: ModelSignature) -> np.ndarray:
        return np.arange(self.widths(signature)[level]) < self.lengths[level][..., None]


@dataclass(frozen=True)
class Examples:
    signature: ModelSignature
    columns: list[Column]  # One for each of `signature.data`

    def __len__(self) -> int:
        return len(self.columns[0])

    @functools.cached_property
    def longest(self) -> dict[Axes, np.ndarray]:
        """The width that each example needs, on each axis."""
        pairs = zip(self.signature.data, self.columns, strict=True)
        return {a: column.longest(len(a) - 1) for each, column in pairs for a in each.levels}

    @property
    def width(self) -> int:
        """The most steps of any example, on any axis."""
        return max((int(n.max()) for n in self.longest.values()), default=0)

    def checked(self) -> "Examples":
        """Refuses data that contradict the signature."""
        signature = self.signature
        first: dict[Axes, tuple[str, Column]] = {}
        for each, column in zip(signature.data, self.columns, strict=True):
            _check_column(signature, each, column)
            for level, axes in enumerate(each.levels):
                name, other = first.setdefault(axes, (each.name, column))
                if other is not column and column.difference(other, level):
                    raise signature.error(
                        f"Inputs {name!r} and {each.name!r} must share their lengths on axis "
                        f"{axes[-1]!r}, but their data do not.",
                        signature.apart(each, level),
                    )
        return self

    def filled(self) -> np.ndarray:
        """The indices of the examples in which no sequence is empty."""
        lengths = self.longest.values()
        return np.flatnonzero(np.all([np.ones(len(self)), *lengths], axis=0))

    def batch(self, indices: Iterable[int], widths: Mapping[Axes, int] | None = None) -> Batch:
        """Those examples, by default as wide as the longest of them."""
        indices = list(indices)
        widths = widths or {level: int(n[indices].max()) for level, n in self.longest.items()}
        batch = Batch([], {})
        for each, column in zip(self.signature.data, self.columns, strict=True):
            dtype = object if each.dtype == "string" else each.dtype
            try:
                rows = [column.rows[index] for index in indices]
                x, lengths = column.padded(rows, [widths[a] for a in each.levels], dtype=dtype)
            except ValueError as error:
                problem = f"Input {each.name!r} takes {each.dtype}. In one batch: {error}"
                raise self.signature.error(problem) from error
            batch.x.append(each.in_shape(x))
            batch.lengths.update(zip(each.levels, lengths, strict=True))
        return batch

    def repadded(self, indices: Iterable[int], extra: int, value: float) -> Batch:
        """A batch with `extra` more steps on each axis, whose padding holds `value`.

        Unless that is 0, ids and strings are padded with one of their own values, since
        stock layers refuse those that they do not know.
        """
        indices = list(indices)
        widths = {level: int(n[indices].max()) + extra for level, n in self.longest.items()}
        batch = self.batch(indices, widths)
        for x, each in zip(batch.x, self.signature.data, strict=True):
            if each.axes and value and (valid := batch.mask(each.axes, self.signature)).any():
                x[~valid] = value if is_float(x.dtype) else x[valid].max()
        return batch

    def first(self, count: int) -> "Examples":
        """At most that many of them."""
        return self.with_rows([column.rows[:count] for column in self.columns])

    def rectangular(self) -> "Examples":
        """Examples that need no padding alone: each one's inner sequences are made equally long."""

        def even(steps: list[np.ndarray]) -> list[np.ndarray]:
            longest = max(steps, key=len, default=np.empty(0))
            return [np.concatenate([x, longest[len(x) :]]) if len(x) else longest for x in steps]

        rows = [list(map(even, x.rows)) if x.depth == 2 else x.rows for x in self.columns]
        return self.with_rows(rows) if any(x.depth == 2 for x in self.columns) else self

    def with_rows(self, rows: list[Any]) -> "Examples":
        """Other examples for the same signature, from entries like the `rows` of each column."""
        columns = [
            Column([row[0] for row in new] if old.is_scalar else list(new), each.name, old.depth)
            for new, old, each in zip(rows, self.columns, self.signature.data, strict=True)
        ]
        return Examples(self.signature, columns)

    def cut(self, rows: int, lengths: Mapping[Axes, Iterable[int]]) -> "Examples":
        """That many new examples with these outer lengths, from the steps of the given ones."""
        found = []
        for each, column in zip(self.signature.data, self.columns, strict=True):
            if each.axes:
                pool = itertools.cycle(step for row in column.rows for step in row)
                found.append([list(itertools.islice(pool, n)) for n in lengths[each.axes[:1]]])
            else:
                found.append([column.rows[row % len(self)] for row in range(rows)])
        return self.with_rows(found)


def _check_column(signature: ModelSignature, each: ModelInput, column: Column) -> None:
    if column.is_text != (each.dtype == "string") and column.longest(column.depth - 1).any():
        raise signature.error(f"Input {each.name!r} takes {each.dtype}, not {column.dtype}.")
    if column.depth > max(len(each.axes), 1):
        problem = f"The steps of {each.name!r} differ in length, as those of two levels do."
        raise signature.error(problem, signature.apart(replace(each, axes=each.axes or ("t",)), 1))
    misfits = column.varies or not sizes_agree(column.lengths[:1].tolist(), each.shape)
    if not each.axes and not column.is_scalar and misfits:
        raise signature.error(
            f"Input {each.name!r} is a value of shape {each.shape} for each row, but its "
            f"examples have {sorted(set(column.lengths.tolist()))} entries.",
            signature.apart(each),
        )
    if each.axes and column.is_scalar:
        problem = f"Input {each.name!r} has single values, not sequences."
        raise signature.error(problem, replace(each, axes=()))


def made_up(
    model: keras.Model, signature: ModelSignature, longest: int, positive: bool
) -> Examples:
    """Four examples of different lengths. No value in them is one that marks padding."""
    rng, parts = np.random.default_rng(0), sublayers(model)
    ids = min((x.input_dim for x in parts if isinstance(x, keras.layers.Embedding)), default=3)
    lookups = [part for part in parts if isinstance(part, keras.layers.StringLookup)]
    words = [str(w) for part in lookups for w in part.get_vocabulary(False)[:9]] or ["a", "b"]

    def values(each: ModelInput, shape: list[int], row: int) -> Any:
        if each.dtype == "string":
            count = 1 if each.axes else 1 + 2 * row  # The words of a raw string
            texts = [" ".join(rng.choice(words, count)) for _ in range(int(np.prod(shape)))]
            return np.array(texts, object).reshape(shape)
        if each.dtype == "bool" and each.axes:  # Such as resets, which must be of both kinds
            return np.resize(np.roll([False, True, False], row), shape)
        choices = [n for n in range(1, min(ids, 9)) if n != each.padding_value] or [0]
        if each.holds == "ids" or not is_float(each.dtype):
            return rng.choice(choices, shape).astype(each.dtype)
        x = rng.normal(size=shape).astype("float64" if each.dtype == "float64" else "float32")
        return np.abs(x) + 0.1 if positive else x

    def example(each: ModelInput, row: int) -> Any:
        features = [size or 4 for size in each.shape[len(each.axes) :]]
        if not each.axes:
            return values(each, features, row)[()]
        steps = [_length(signature, level, longest, row) for level in each.levels]
        if len(steps) == 1:
            return values(each, [*steps, *features], row)
        inner = itertools.cycle(_length(signature, each.axes, 7, turn) for turn in (row, 0, 2))
        return [values(each, [next(inner), *features], row) for _ in range(steps[0])]

    columns = [
        Column([example(each, row) for row in range(4)], each.name, max(len(each.axes), 1))
        for each in signature.data
    ]
    return Examples(signature, columns)


def _length(signature: ModelSignature, level: Axes, longest: int, row: int) -> int:
    longest = signature.fixed_width(level) or longest
    if row == 3:  # Padding shows most in a short row.
        return min(longest, 2)
    turn = (row + signature.levels.index(level)) % 3 if len(level) == 1 else row
    return max([longest, longest * 5 // 6, longest * 2 // 3][turn], 1)
