"""Makes the batches of a plan, for `Batches`, `bucket` and `Chunks` alike, and remembers them."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from keras_varlen._host.columns import measured
from keras_varlen._keras import running
from keras_varlen.data import _model
from keras_varlen.data._plan import Plan, Slot
from keras_varlen.data._table import Axis, Entries, Parts, Table, join, weights_of
from keras_varlen.data._weighing import Mean, class_tables, means_of, with_class_weights

MEASURED = 64
"""The batches from which a typical count is taken, where reading them all would cost an epoch."""

_ALL_ROWS = Mean("all rows")


class Origin(NamedTuple):
    """What a batch was made from."""

    supply: "Supply"
    parts: Parts  # Without `x`
    weights: list[np.ndarray]  # Copies of those that it was given


_origins: dict[int, Origin] = {}


class Supply:
    """All batches of a data set.

    Args:
        steps: The steps of all examples, on each axis for which that is known.
        sample: Gives typical batches.
        free: The axes whose lengths show only when a batch is read, and whether the plan limits
            each. They get a power of two in each batch.
        is_transformed: Whether batches may have fewer than those `steps`.
    """

    def __init__(
        self,
        table: Table,
        plan: Plan,
        steps: Mapping[Axis, int],
        sample: Callable[[], Iterable[Parts]],
        model: keras.Model | None = None,
        class_weight: Any = None,
        free: Mapping[int, bool] | None = None,
        is_transformed: bool = False,
    ) -> None:
        running.include_hub_tasks()
        self.table, self.plan, self._steps, self._sample = table, plan, steps, sample
        self.class_weight, self.free, self.is_transformed = class_weight, free or {}, is_transformed
        self.means = means_of(table, model)
        self._typical: dict[Mean, float] = {}
        if model is not None:
            _model.check(model, table, plan.shapes)

    @property
    def padding_share(self) -> float | None:
        table, widths = self.table, self.table.by_column(self.plan.widths.T)
        innermost = [(name, table.fields[name].depth - 1) for name in table.sequences]
        if not all(axis in self._steps for axis in innermost):
            return None
        padded = sum(self.plan.rows @ np.prod(widths[name], axis=0) for name in table.sequences)
        return float(1 - sum(self._steps[axis] for axis in innermost) / padded)

    def parts(self, entries: Entries, slot: Slot) -> Parts:
        """A batch with the rows of all shards, which must agree on its widths and its counts."""
        widths = self.plan.widths[slot.bucket].tolist()
        for index, is_limited in self.free.items():
            name, level = self.table.axes[index]
            own = 2 ** max(int(measured(entries[name], level).max() - 1).bit_length(), 2)
            widths[index] = min(own, widths[index]) if is_limited else own
        parts = self.table.parts(entries, widths, slot.rows, slot.bucket)
        return with_class_weights(parts, self.table, self.class_weight)

    def blanks(self) -> list[Parts]:
        """Two batches without examples, whose shapes differ wherever those of any two do."""
        widths = self.plan.widths
        varies = (widths != widths[0]).any(axis=0)
        varies[list(self.free)] = True
        sizes = [np.where(varies, size, widths[0]).tolist() for size in (1, 2)]
        rows = [int(self.plan.sizes[0])] * 2 if self.plan.batching.is_fixed else [1, 2]
        found = map(self.table.blank, sizes, rows)
        return [with_class_weights(each, self.table, self.class_weight) for each in found]

    def item(self, parts: Parts) -> tuple[Any, ...]:
        """This worker's rows, as `(x, y, sample_weight)`, or as `(x,)` if there are no targets."""
        item: tuple[Any, ...] = (parts.x,)
        if self.table.targets is not None:
            item += tuple(join(self.table.targets, x) for x in (parts.y, self._weights(parts)))
        item = tree.map_structure(lambda x: x[self.plan.batching.own_rows], item)
        # Code between here and Keras may rebuild the tuple, but the last array shows its origin.
        if isinstance(mark := tree.flatten(item)[-1], np.ndarray):
            weights = [each.copy() for each in tree.flatten(item[2:])]
            _origins[id(mark)] = Origin(self, parts._replace(x=()), weights)
            weakref.finalize(mark, _origins.pop, id(mark))
        return item

    def _weights(self, parts: Parts) -> dict[str, np.ndarray]:
        """The `sample_weight` of each target, which holds the batch's scale."""
        table, batching, found = self.table, self.plan.batching, {}
        # Keras weighs each batch's loss by its rows, which a short batch has to make up for. That
        # would cost too much of the gradient where sizes differ, and shards are for training.
        is_even = len(set(self.plan.sizes)) == 1 and not batching.max_tokens
        is_even = is_even and batching.shard_index is None
        factor = self.typical([_ALL_ROWS])[_ALL_ROWS] / len(parts.real) if is_even else 1.0
        for name, (mean, typical) in zip(parts.y, self.typical(self.means).items(), strict=True):
            scale = mean.units(parts, table, with_empty=True) / typical
            weights = parts.weights[name]
            # A loss for each row refuses scaled steps, as it cannot tell by what they were scaled.
            if mean.over == "filled" and table.fields[name].loss_depth and self._weighs_rows(name):
                total, steps = (x.reshape(len(x), -1).sum(1) for x in (weights, parts.valid[name]))
                weights = (total / steps.clip(1))[:, None]
            found[name] = weights * scale * (1.0 if mean.over == "nothing" else factor)
        return found

    def _weighs_rows(self, target: str) -> bool:
        """Whether all steps of a row have the same weight."""
        given = self.table.fields.get(weights_of(target))
        by_class = class_tables(self.class_weight, self.table.targets)
        return not (given and given.depth) and target not in by_class

    def typical(self, means: Sequence[Mean], class_weight: Any = None) -> dict[Mean, float]:
        """The mean count of a batch. `class_weight` is in addition to the batches' own."""
        known = {} if class_weight else self._typical
        for mean in (mean for mean in means if mean not in known):
            if (total := self._total(mean)) is not None:
                known[mean] = float(total) / len(self.plan.slots) or 1.0
        if unknown := [mean for mean in means if mean not in known]:
            sample = (with_class_weights(x, self.table, class_weight) for x in self._sample())
            counts = [[mean.units(parts, self.table) for mean in unknown] for parts in sample]
            known |= {m: float(n) or 1.0 for m, n in zip(unknown, np.mean(counts, 0), strict=True)}
        return {mean: known[mean] for mean in means}

    def _total(self, mean: Mean) -> int | None:
        """The count of an epoch, if the plan gives it."""
        if (plan := self.plan).counts is None or mean.ignored is not None or mean.by_weight:
            return None
        if mean.axis is not None:
            return None if self.is_transformed else self._steps.get(mean.axis)
        rows = dict.fromkeys(("rows", "filled"), plan.counts.sum())
        return (rows | {"all rows": plan.rows.sum(), "nothing": len(plan.slots)}).get(mean.over)


def origin_of(item: Any) -> Origin | None:
    """Where an item comes from, if it still holds the very weights that a supply gave it."""
    leaves = tree.flatten(item[-1]) if isinstance(item, tuple | list) and item else []
    if not leaves or (origin := _origins.get(id(leaves[-1]))) is None:
        return None
    weights = tree.flatten(item[2:])
    fits = len(item) == (3 if origin.weights else 1) and len(weights) == len(origin.weights)
    return origin if fits and all(map(np.array_equal, weights, origin.weights)) else None
