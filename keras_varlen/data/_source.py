"""Gives the examples of each batch: from memory, or read and transformed only now."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_varlen._backend.types import Nest
from keras_varlen._core.lengths import host_lengths
from keras_varlen._core.values import check_count
from keras_varlen._host.columns import Column
from keras_varlen._host.rows import aligned, copied, is_pandas, unwrapped
from keras_varlen.data import _columns
from keras_varlen.data._columns import Data
from keras_varlen.data._table import Axis, ColumnOptions, Entries, join, split

Transform = Callable[[Any, np.random.Generator], Any]

_SAMPLE = 16  # The examples that are read at once, to learn what each column is
_ARGUMENTS = "sequences", "targets", "sample_weight"
_NOT_TRANSFORMED = (
    "After `transform`, the inputs are no longer as long as {}. To cut both, give `Batches` one "
    "list of `(row, labels)` pairs and its `lengths`, and transform each pair."
)


class Source:
    """The examples of a `Batches`. Its `table` describes them as the batches will have them."""

    def __init__(
        self,
        data: Data,
        lengths: Any,
        transform: Transform | None,
        seed: int,
        max_length: int | None,
        options: ColumnOptions,
        model: keras.Model | None,
    ) -> None:
        self._transform, self._seed, self._max_length = transform, seed, max_length
        self.is_transformed = transform is not None
        self.is_lazy = self.is_transformed or lengths is not None
        if lengths is None:
            self._raw = raw = _columns.read(data, options, model)
            self._structure, self._data = raw.structure, dict(raw.entries)
            for name in (name for name, each in raw.fields.items() if each.like.is_scalar):
                self._data[name] = raw.fields[name].like.rows[:, 0]
            self._longest, self._steps = raw.measure(raw.entries), raw.measure(raw.entries, sum)
        else:
            self._structure, self._data, stated = _indexable(data, lengths)
            sample = _spread(stated)
            self._raw = _columns.read(self._joined(map(self._item, sample)), options, model)
            self._longest = self._steps = self._described(stated, sample)
        self.table = self._raw
        if self.is_transformed:  # It may change the dtypes and the shapes of the steps.
            found = self._read(_spread([*self._longest.values()]), 0)
            fields = {name: replace(x, like=found[name]) for name, x in self._raw.fields.items()}
            self.table = replace(self._raw, fields=fields)

    def __len__(self) -> int:
        return len(next(iter(self._longest.values())))

    def lengths(self, examples: np.ndarray) -> tuple[dict[Axis, np.ndarray], dict[Axis, int]]:
        """On each axis where they are known: each example's longest sequence, and all steps."""
        longest = {axis: n[examples] for axis, n in self._longest.items()}
        steps = {axis: n[examples] for axis, n in self._steps.items()}
        fields, limit = self.table.fields, self._max_length or np.inf
        cut = [(name, 0) for name in fields if fields[name].is_aligned and (name, 0) in longest]
        if any(longest[axis].max() > limit for axis in cut):
            for name in self.table.target_names:
                if fields[name].like.varies and not fields[name].is_aligned:
                    raise ValueError(
                        f"`max_length` would cut some rows, but the steps of `{name}` are not "
                        "theirs, so it is open what remains of those labels. Cut or drop such rows "
                        "yourself."
                    )
            longest |= {axis: longest[axis].clip(max=limit) for axis in cut}
            steps = {axis: n for axis, n in longest.items() if axis[1] == 0}
        return longest, {axis: int(n.sum()) for axis, n in steps.items()}

    def entries(self, examples: list[int], epoch: int) -> Entries:
        if self.is_lazy:
            found = _columns.entries_like(self.table, self._read(examples, epoch))
        else:
            found = {name: [x[i] for i in examples] for name, x in self.table.entries.items()}
        for name, each in self.table.fields.items() if self._max_length else ():
            if each.is_aligned:
                found[name] = [row[: self._max_length] for row in found[name]]
        return found

    def _read(self, examples: list[int], epoch: int) -> dict[str, Column]:
        items = list(map(self._item, examples))
        try:
            found = _columns.read_like(self._raw, self._joined(items))
            _check_lengths(found, self._longest, examples)
            if self.is_transformed:
                is_later = self.table is not self._raw
                changed = self._joined(
                    map(self._transformed, items, examples, [epoch] * len(items))
                )
                found = _columns.read_like(self.table, changed, _NOT_TRANSFORMED, is_later)
                _check_lengths(found, self._longest, examples, is_transformed=True)
        except (TypeError, ValueError) as error:
            error.add_note(f"The rows of this batch are the examples {examples}.")
            raise
        return found

    def _item(self, example: int) -> Data:
        entries = {name: x[example] for name, x in self._data.items()}
        for name in (name for name, entry in entries.items() if entry is None):
            raise ValueError(
                f"Example {example} of `{name}` is None, as are those that Grain's `filter` "
                "drops. Give a source, and `lengths`, of only the examples to keep."
            )
        return join(self._structure, entries)

    def _transformed(self, item: Data, example: int, epoch: int) -> Data:
        assert self._transform is not None
        rng = np.random.default_rng([self._seed, epoch, example])
        # A change in place must not reach the source.
        if (row := self._transform(copied(item[0]), rng)) is None:
            raise TypeError("`transform` must return the row. It returned None.")
        return row, *item[1:]

    def _joined(self, items: Iterable[Data]) -> Data:
        """Examples as columns. Without targets, an entry of `sequences` may hold them."""
        holds_all = self._structure[1] is None and isinstance(self._structure[0], str)
        rows = [(*x[0], *x[len(x[0]) :]) if holds_all and type(x[0]) is tuple else x for x in items]
        x, y, weights, *_ = map(_transposed, zip(*rows, strict=True))
        return x, y, weights

    def _described(self, stated: list[np.ndarray], sample: list[int]) -> dict[Axis, np.ndarray]:
        """Finds the columns that `lengths` describes, and measures those that are in memory."""
        columns = {name: each.like for name, each in self._raw.fields.items() if each.depth}
        found: dict[Axis, np.ndarray] = {}
        for each in stated:
            misses = {name: np.sum(x.lengths != each[sample]) for name, x in columns.items()}
            # If none has these lengths, the nearest is the one that the error should name.
            found |= {(name, 0): each for name in columns if misses[name] == min(misses.values())}
        _check_lengths(columns, found, sample)
        for name in (name for name in columns if (name, 0) not in found):
            if isinstance(self._data.get(name), list):
                found[name, 0] = np.array(list(map(len, self._data[name])))
            elif name in self._raw.target_names and self._raw.fields[name].per_step:
                raise ValueError(
                    f"`{name}` must be as wide as the model's output, so its lengths must be known "
                    "too. Pass a tuple as `lengths`, with an array for each."
                )
        return found


def _check_lengths(
    columns: Mapping[str, Column],
    known: Mapping[Axis, np.ndarray],
    examples: list[int],
    is_transformed: bool = False,
) -> None:
    problem = "after `transform`, more than" if is_transformed else "but `lengths` says"
    for (name, level), lengths in known.items():
        found, stated = columns[name].longest(level), lengths[examples]
        for row in np.flatnonzero(found > stated if is_transformed else found != stated):
            raise ValueError(
                f"Example {examples[row]} has {found[row]} steps in `{name}`, {problem} "
                f"{stated[row]}."
            )


def _indexable(data: Data, lengths: Any) -> tuple[Nest, dict[str, Any], list[np.ndarray]]:
    """The structure of the data, their columns, which take an example's number, and the lengths."""
    structure, parts = zip(*map(split, data, _ARGUMENTS), strict=True)
    columns = {name: x for part in parts for name, x in part.items() if x is not None}
    lengths = split(lengths, "lengths")[1]
    columns = aligned(columns | {n: x for n, x in lengths.items() if is_pandas(x)})
    stated = [_stated(columns.pop(name, x)) for name, x in lengths.items()]
    for name, x in columns.items():
        if not (hasattr(x, "__len__") and hasattr(x, "__getitem__")):
            raise TypeError(f"With `lengths`, `{name}` needs `__len__` and `__getitem__`.")
    counts = {name: len(x) for name, x in columns.items()}
    if len({*counts.values(), *map(len, stated)}) > 1 or not all(counts.values()):
        raise ValueError(
            f"`lengths` and each column need one entry for each example, of which there must be "
            f"some. `lengths` has {len(stated[0])}, and the columns have {counts}."
        )
    return structure, {name: unwrapped(x, f"`{name}`") for name, x in columns.items()}, stated


def _stated(lengths: Any) -> np.ndarray:
    try:
        found = host_lengths(lengths).astype("int64")
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("valid_length", "lengths")) from error
    check_count("lengths", found.max(initial=0), 0)
    return found


def _spread(by_axis: list[np.ndarray]) -> list[int]:
    """The first example, which sets the order of a frame's columns, and a few of unlike lengths.

    The longest of many might not fit in memory beside them.
    """
    order = np.argsort(lengths := np.max(by_axis, axis=0), kind="stable")
    end = len(order) - 1 if len(order) < _SAMPLE else 0.9 * len(order)
    chosen = order[np.unique(np.linspace(0, end, _SAMPLE - 1).round().astype(int))]
    if lengths[chosen[0]] == lengths[chosen[-1]]:
        chosen = np.append(chosen, order[lengths[order] > lengths[chosen[0]]][:1])
    return [0, *chosen.tolist()]


def _transposed(entries: Sequence[Any]) -> Nest:
    """A nest of lists from a list of nests."""
    structures, parts = zip(*(split(entry, "row") for entry in entries), strict=True)
    for other in (part for part in parts if part.keys() != parts[0].keys()):
        raise ValueError(f"One example holds {list(parts[0])}, but another holds {list(other)}.")
    names = (name for name, entry in parts[0].items() if entry is not None)
    return join(structures[0], {name: [part[name] for part in parts] for name in names})
