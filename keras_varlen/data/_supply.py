"""Makes the batches of a plan, for `Batches` and `bucket` alike, and remembers which it made."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from keras import tree

from keras_varlen.data import _targets, _weighing
from keras_varlen.data._layout import Axis, Layout, Parts
from keras_varlen.data._plan import Batching, Plan
from keras_varlen.data._table import Table
from keras_varlen.data._weighing import Mean

MEASURED = 64
"""The batches from which a typical count is taken, where the lengths do not give it."""

_ALL_ROWS = Mean("all rows")


class Origin(NamedTuple):
    """What a batch was made from."""

    supply: "Supply"
    parts: Parts  # Without `x`


_origins: dict[int, tuple[Origin, np.ndarray]] = {}


@dataclass
class Supply:
    """All batches of a data set.

    Attributes:
        table: Examples as the batches have them, which give the layout and the dtypes.
        free: The axes whose lengths show only when a batch is read, and whether the plan limits
            each. They get a power of two in each batch.
        steps: The steps of all examples, on each axis for which that is known.
        sample: Gives at most `MEASURED` typical batches.
        means: What the loss of each target divides by, as far as the maker was told.
    """

    table: Table
    batching: Batching
    plan: Plan
    free: Mapping[int, bool]
    steps: Mapping[Axis, int]
    sample: Callable[[], Iterable[Parts]]
    means: Sequence[Mean]
    class_weight: Any
    is_transformed: bool = False  # Whether batches may have fewer than those `steps`
    _typical: dict[Mean, float] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        return self.table.layout

    @functools.cached_property
    def shapes(self) -> set[tuple[int, ...]]:
        return self.batching.shapes(self.plan)

    @property
    def padding_share(self) -> float | None:
        layout = self.layout
        steps = [self.steps.get((name, layout.depths[name] - 1)) for name in layout.sequences]
        if None in steps:
            return None
        rows = self.batching.rows_in_all(self.plan)
        return float(1 - sum(filter(None, steps)) / (rows @ layout.areas(self.plan.widths)))

    def parts(self, table: Table, bucket: int) -> Parts:
        """A batch with the rows of all shards, which must agree on its widths and its counts."""
        widths = self.plan.widths[bucket].tolist()
        for index, is_limited in self.free.items():
            name, level = self.layout.axes[index]
            own = 2 ** max(int(table.columns[name].longest(level).max() - 1).bit_length(), 2)
            widths[index] = min(own, widths[index]) if is_limited else own
        rows = self.batching.rows(len(table), int(self.plan.sizes[bucket]))
        return self._weighed(table.parts(widths, rows), self.class_weight)

    def _weighed(self, parts: Parts, class_weight: Any) -> Parts:
        return _targets.with_class_weights(parts, self.layout, class_weight)

    def blanks(self) -> list[Parts]:
        """Two batches without examples, whose shapes differ wherever those of any two do."""
        widths = self.plan.widths
        varies = (widths != widths[0]).any(axis=0)
        varies[list(self.free)] = True
        sizes = [np.where(varies, size, widths[0]).tolist() for size in (1, 2)]
        rows = [int(self.plan.sizes[0])] * 2 if self.batching.is_fixed else [1, 2]
        found = map(self.table.take([]).parts, sizes, rows)
        return [self._weighed(each, self.class_weight) for each in found]

    def item(self, parts: Parts) -> tuple[Any, ...]:
        """This worker's rows, as `(x, y, sample_weight)`, or as `(x,)` if there are no targets."""
        item: tuple[Any, ...] = (parts.x,)
        if (targets := self.layout.targets) is not None:
            y = tree.map_structure(parts.y.get, targets)
            item = (parts.x, y, self._weights(parts))
        item = tree.map_structure(lambda x: x[self.batching.own_rows()], item)
        # Code between here and Keras may rebuild the tuple, but the last array shows its origin.
        if isinstance(mark := tree.flatten(item)[-1], np.ndarray):
            saved = item[2] if targets is not None else ()
            origin = Origin(self, parts._replace(x=()))
            _origins[id(mark)] = origin, tree.map_structure(np.copy, saved)
            weakref.finalize(mark, _origins.pop, id(mark))
        return item

    def _weights(self, parts: Parts) -> Any:
        # Keras weighs each batch's loss by its rows, which a short batch has to make up for. That
        # would cost too much of the gradient where sizes differ, and shards are for training.
        is_even = len(set(self.plan.sizes)) == 1 and not self.batching.max_tokens
        is_even = is_even and self.batching.shard_index is None
        factor = self.typical([_ALL_ROWS])[_ALL_ROWS] / len(parts.real) if is_even else 1.0
        return _weighing.scaled_weights(parts, self.layout, self.typical(self.means), factor)

    def typical(self, means: Sequence[Mean], class_weight: Any = None) -> dict[Mean, float]:
        """The mean count of a batch. `class_weight` is in addition to the batches' own."""
        known = {} if class_weight else self._typical
        if self.plan.counts is not None:
            batches = self.batching.count(self.plan)
            totals = {mean: self._total(mean, batches) for mean in means if mean not in known}
            known |= {
                mean: float(n) / batches or 1.0 for mean, n in totals.items() if n is not None
            }
        if unknown := [mean for mean in means if mean not in known]:
            sample = (self._weighed(parts, class_weight) for parts in self.sample())
            counts = [[mean.count(parts, self.layout) for mean in unknown] for parts in sample]
            known |= {m: float(n) or 1.0 for m, n in zip(unknown, np.mean(counts, 0), strict=True)}
        return {mean: known[mean] for mean in means}

    def _total(self, mean: Mean, batches: int) -> int | None:
        if mean == _ALL_ROWS:
            return self.batching.rows_in_all(self.plan).sum()
        rows, steps = self.plan.counts.sum(), self.steps.get(mean.axis or ("", 0))
        steps = None if self.is_transformed else steps
        totals = {"rows": rows, "filled": rows, "steps": steps, "nothing": batches}
        return totals.get(mean.over) if mean.ignored is None else None


def origin_of(item: Any) -> Origin | None:
    """Where an item comes from, if it still holds the very weights that a supply gave it."""
    leaves = tree.flatten(item[-1]) if isinstance(item, tuple | list) and item else []
    if not leaves or (found := _origins.get(id(leaves[-1]))) is None:
        return None
    origin, saved = found
    if len(item) != (1 if origin.supply.layout.targets is None else 3):
        return None
    pairs = zip(leaves, tree.flatten(saved), strict=False)
    is_same = len(item) == 1 or len(leaves) == len(tree.flatten(saved))
    return origin if is_same and all(np.array_equal(*pair) for pair in pairs) else None
