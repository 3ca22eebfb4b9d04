"""Reads the examples of each batch only when it is made, and transforms them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._core.lengths import host_lengths
from keras_varlen._core.values import check_count
from keras_varlen._host import frames
from keras_varlen._host.rows import copied, unwrapped
from keras_varlen.data import _table
from keras_varlen.data._layout import Options, split
from keras_varlen.data._table import Table

Transform = Callable[[Any, np.random.Generator], Any]

_SAMPLE = 16  # The examples that are read at once, to learn what each column is


class InMemory:
    """Examples that have all been read and checked.

    Attributes:
        table: Examples as batches will have them, which give the layout and the dtypes.
        lengths: The longest sequence of each example on each axis for which that is known.
        inner_steps: All inner steps of each example, in the columns of two levels that are known.
    """

    def __init__(self, table: Table) -> None:
        self.table, layout = table, table.layout
        self.lengths = {(n, level): table.columns[n].longest(level) for n, level in layout.axes}
        deep = {name: table.columns[name].rows for name, d in layout.depths.items() if d == 2}
        self.inner_steps = {n: np.array([sum(map(len, row)) for row in x]) for n, x in deep.items()}

    def chosen(self, examples: np.ndarray, epoch: int) -> Table:
        return self.table.take(examples.tolist())


class Source(InMemory):
    """Examples that are read or transformed for each batch, and checked then."""

    def __init__(
        self,
        data: tuple[Any, Any, Any],
        lengths: Any,
        transform: Transform | None,
        seed: int,
        options: Options,
        model: keras.Model | None,
    ) -> None:
        self._transform, self._seed = transform, seed
        if lengths is None:
            super().__init__(whole := _table.read(*data, options, model))
            self._data, self._raw = whole.entries(), whole
            sample = _spread(np.max(list(self.lengths.values()), axis=0))
        else:
            self._data, stated = _indexable(data, split(lengths, "lengths")[1])
            sample = _spread(np.max(stated, axis=0))
            self._raw = _table.read(*self._columns(map(self._read, sample)), options, model)
            self._measure(stated, sample)
        self.table = self._raw
        if transform is not None:
            self.table = self._table(sample, 0, is_first=True)

    def chosen(self, examples: np.ndarray, epoch: int) -> Table:
        return self._table(examples, epoch).take(range(len(examples)))

    def _table(self, examples: np.ndarray, epoch: int, is_first: bool = False) -> Table:
        items = [self._read(int(example)) for example in examples]
        try:
            table = _table.read_like(self._raw, *self._columns(items))
            self._check_lengths(table, examples, np.equal, "but `lengths` says")
            if self._transform is not None:
                changed = map(self._transformed, items, examples, [epoch] * len(items))
                like = replace(self.table, binds_shapes=not is_first)
                table = _table.read_like(like, *self._columns(changed), transformed=True)
                self._check_lengths(table, examples, np.less_equal, "after `transform`, more than")
        except (TypeError, ValueError) as error:
            error.add_note(f"The rows of this batch are the examples {list(map(int, examples))}.")
            raise
        return table

    def _read(self, example: int) -> list[Any]:
        """An example's entry in `sequences`, in `targets` and in `sample_weight`."""
        found = []
        for structure, columns in self._data:
            entries = {name: x[int(example)] for name, x in columns.items() if x is not None}
            if absent := [name for name, entry in entries.items() if entry is None]:
                raise ValueError(
                    f"Example {example} of `{absent[0]}` is None, as are those that Grain's "
                    "`filter` drops. Give a source, and `lengths`, of only the examples to keep."
                )
            found.append(structure and tree.map_structure(entries.get, structure))
        return found

    def _transformed(self, item: list[Any], example: int, epoch: int) -> list[Any]:
        assert self._transform is not None
        structure, entries = split(item[0], "row")  # A change in place must not reach the source.
        copies = {name: copied(x) for name, x in entries.items()}
        rng = np.random.default_rng([self._seed, epoch, int(example)])
        row = self._transform(tree.map_structure(copies.get, structure), rng)
        if row is None:
            raise TypeError("`transform` must return the row. It returned None.")
        return [row, *item[1:]]

    def _columns(self, items: Iterable[list[Any]]) -> tuple[Nest, Nest, Nest]:
        """Examples as the arguments of `_table.read`. Without targets, a tuple may hold them."""
        holds_all = self._data[1][0] is None and isinstance(self._data[0][0], str)
        rows = [(*x[0], None, None)[:3] if holds_all and type(x[0]) is tuple else x for x in items]
        x, y, weights = map(_transposed, zip(*rows, strict=True))
        return x, y, weights

    def _measure(self, stated: list[np.ndarray], sample: np.ndarray) -> None:
        """Finds the columns that `lengths` describes, and measures those that are in memory."""
        layout, self.lengths, self.inner_steps = self._raw.layout, {}, {}
        names = [name for name, depth in layout.depths.items() if depth]
        for each in stated:
            misses = {n: np.sum(self._raw.columns[n].lengths != each[sample]) for n in names}
            # If none has these lengths, the nearest is the one that the error should name.
            self.lengths |= {(n, 0): each for n in names if misses[n] == min(misses.values())}
        self._check_lengths(self._raw, sample, np.equal, "but `lengths` says")
        listed = {n: x for _, part in self._data for n, x in part.items() if isinstance(x, list)}
        for name in (name for name in names if (name, 0) not in self.lengths):
            if name in listed:
                self.lengths[name, 0] = np.array(list(map(len, listed[name])))
            elif layout.modes.get(name):
                raise ValueError(
                    f"`{name}` must be as wide as the model's output, so its lengths must be known "
                    "too. Pass a tuple as `lengths`, with an array for each."
                )

    def _check_lengths(self, table: Table, examples: Any, fits: np.ufunc, problem: str) -> None:
        for axis, known in self.lengths.items():
            found, stated = table.columns[axis[0]].longest(axis[1]), known[examples]
            if not (ok := fits(found, stated)).all():
                row = ok.argmin()
                raise ValueError(
                    f"Example {examples[row]} has {found[row]} steps in `{axis[0]}`, {problem} "
                    f"{stated[row]}."
                )


def _stated(lengths: Any) -> np.ndarray:
    try:
        found = host_lengths(lengths).astype("int64")
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("valid_length", "lengths")) from error
    check_count("lengths", found.max(initial=0), 0)
    return found


def _indexable(
    data: tuple[Any, Any, Any], lengths: dict[str, Any]
) -> tuple[list[tuple[Nest, Any]], list[np.ndarray]]:
    """Each argument's structure and columns, which take an example's number, and the lengths."""
    parts = list(map(split, data, ("sequences", "targets", "sample_weight")))
    indexed = {name: x for name, x in lengths.items() if frames.is_pandas(x)}
    columns = frames.aligned({name: x for _, part in parts for name, x in part.items()} | indexed)
    stated = [_stated(columns.pop(name, x)) for name, x in lengths.items()]
    for name, x in columns.items():
        if x is not None and not (hasattr(x, "__len__") and hasattr(x, "__getitem__")):
            raise TypeError(f"With `lengths`, `{name}` needs `__len__` and `__getitem__`.")
    counts = {name: len(x) for name, x in columns.items() if x is not None}
    if len({*counts.values(), *map(len, stated)}) > 1 or not all(counts.values()):
        raise ValueError(
            f"`lengths` and each column need one entry for each example, of which there must be "
            f"some. `lengths` has {len(stated[0])}, and the columns have {counts}."
        )
    columns = {name: unwrapped(x, f"`{name}`") for name, x in columns.items()}
    return [
        (structure, {name: columns[name] for name in part}) for structure, part in parts
    ], stated


def _spread(lengths: np.ndarray) -> np.ndarray:
    """The first example, which sets the order of a frame's columns, and a few of unlike lengths.

    The longest of many might not fit in memory beside them.
    """
    order = np.argsort(lengths, kind="stable")
    end = len(order) - 1 if len(order) < _SAMPLE else 0.9 * len(order)
    chosen = order[np.unique(np.linspace(0, end, _SAMPLE - 1).round().astype(int))]
    if lengths[chosen[0]] == lengths[chosen[-1]]:
        chosen = np.append(chosen, order[lengths[order] > lengths[chosen[0]]][:1])
    return np.append(0, chosen)


def _transposed(entries: Sequence[Any]) -> Nest:
    """A nest of lists from a list of nests."""
    parts = [split(entry, "row") for entry in entries]
    structure, first = parts[0]
    if other := next((part for _, part in parts if part.keys() != first.keys()), None):
        raise ValueError(f"One example holds {list(first)}, but another holds {list(other)}.")

    def column(name: str) -> list[Any] | None:
        return None if first[name] is None else [part[name] for _, part in parts]

    return structure and tree.map_structure(column, structure)
