"""Chooses the widths and sizes of batches, and deals the examples out to them."""

import functools
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from keras_varlen._backend.types import Size
from keras_varlen._core import limits
from keras_varlen._core.values import check_count

# An example gets a batch of its own if it is this many times as long as the rows that would share
# one with it, and longer than the least for that level. Below those, a compile costs more.
_OUTLYING, _LEAST_OUTER, _LEAST_INNER = 4, 1024, 64
_MOST_SHAPES = 4


def best_boundaries(lengths: np.ndarray, counts: np.ndarray, buckets: int) -> list[int]:
    """The at most `buckets` widths that pad least. `lengths` are distinct and ascend."""
    widths, before = lengths.tolist(), [0, *np.cumsum(counts).tolist()]
    if len(widths) <= buckets:
        return widths
    # cost[j] is the least number of steps that hold the rows of the first j lengths.
    cost = [0, *(width * rows for width, rows in zip(widths, before[1:], strict=True))]
    starts = []
    for _ in range(buckets - 1):
        cost, start = _add_bucket(cost, widths, before)
        starts.append(start)
    ends = [len(widths)]
    for start in reversed(starts):
        ends.append(start[ends[-1]])
    return [widths[end - 1] for end in reversed(ends) if end]


def _add_bucket(
    cost: list[int], widths: list[int], before: list[int]
) -> tuple[list[int], list[int]]:
    """The costs with one more bucket, and where that bucket starts for each end.

    The cost of each start is a line in the bucket's width. Keeping only the lower hull
    of those lines makes this linear in the number of lengths, not quadratic.
    """

    def total(start: int, end: int) -> int:
        return cost[start] + widths[end - 1] * (before[end] - before[start])

    def hidden(a: int, b: int, c: int) -> bool:
        rise = (cost[c] - cost[b]) * (before[b] - before[a])
        return rise <= (cost[b] - cost[a]) * (before[c] - before[b])

    hull: deque[int] = deque()
    new_cost, starts = [0], [0]
    for end in range(1, len(cost)):
        while len(hull) > 1 and hidden(hull[-2], hull[-1], end - 1):
            hull.pop()
        hull.append(end - 1)
        while len(hull) > 1 and total(hull[1], end) <= total(hull[0], end):
            hull.popleft()
        new_cost.append(total(hull[0], end))
        starts.append(hull[0])
    return new_cost, starts


class Slot(NamedTuple):
    """The place of a batch in every epoch. Only the examples in it change."""

    bucket: int
    start: int  # Among the examples, sorted by their bucket
    stop: int
    rows: int  # With the empty ones


@dataclass(frozen=True)
class Plan:
    """The buckets of a data set, from narrow to wide."""

    batching: "Batching"
    sizes: np.ndarray  # The rows of each bucket's batches
    widths: np.ndarray  # (buckets, axes)
    counts: Any = None  # The examples of each bucket's lengths, if they are known
    buckets: Any = None  # The bucket of each entry that was planned for

    @functools.cached_property
    def slots(self) -> list[Slot]:
        """The batches of an epoch, or without `counts` a full one for each bucket."""
        return self.slots_for(self.sizes if self.counts is None else self.counts)

    def slots_for(self, counts: np.ndarray) -> list[Slot]:
        """The batches for so many examples of each bucket.

        Without `fill`, the rows that a bucket has left over move up, and the last bucket with such
        rows takes all the rest. In batches of 4, `[3, 2, 1, 0]` rows are served as `[0, 4, 2, 0]`.
        """
        batching, slots, first = self.batching, [], 0
        last = np.flatnonzero(counts % self.sizes).max(initial=0) if batching.fill is None else 0
        for bucket, end in enumerate(counts.cumsum().tolist()):
            size = int(self.sizes[bucket])
            end -= (end - first) % size if bucket < last else 0
            for start in range(first, end, size):
                stop = min(start + size, end)
                rows = batching.whole_shards(size if batching.fill else stop - start)
                slots.append(Slot(bucket, start, stop, rows))
            first = end
        return slots

    @property
    def rows(self) -> np.ndarray:
        """The rows of all batches of each bucket, with the empty ones."""
        buckets, *_, rows = zip(*self.slots, strict=True)
        return np.bincount(buckets, rows, len(self.sizes))

    @functools.cached_property
    def shapes(self) -> set[tuple[int, ...]]:
        """The rows that this worker gets and the widths, of all batches that can be foreseen."""
        kinds, own = {(slot.bucket, slot.rows) for slot in self.slots}, self.batching.own_rows
        return {(len(range(rows)[own]), *self.widths[bucket].tolist()) for bucket, rows in kinds}

    def order(self, rng: np.random.Generator | None) -> tuple[list[Slot], np.ndarray]:
        """The slots and the examples of an epoch, which `rng` shuffles."""
        examples, places = np.arange(len(self.buckets)), np.arange(len(self.slots))
        if rng is not None:
            examples, places = rng.permutation(examples), rng.permutation(places)
        slots = [self.slots[place] for place in places]

        def kind(slot: Slot) -> tuple[int, int]:
            return slot.bucket, slot.rows if self.batching.fill else slot.stop - slot.start

        def unlikeness(pair: Sequence[tuple[int, int]]) -> tuple[int, bool]:
            (a, a_rows), (b, b_rows) = pair
            return int(np.sum(self.widths[a] != self.widths[b])), a_rows != b_rows

        # TensorFlow traces a step again for each axis that it first sees change. Two batches that
        # differ on all of them lead each epoch, so that the second trace is the last.
        firsts = {kind(slot): slot for slot in reversed(slots)}
        pair = max(itertools.combinations(sorted(firsts), 2), key=unlikeness, default=())
        leading = [firsts[each] for each in pair]
        slots = leading + [slot for slot in slots if slot not in leading]
        return slots, examples[np.argsort(self.buckets[examples], kind="stable")]


@dataclass(frozen=True)
class Batching:
    """The options about the sizes of batches."""

    batch_size: int | None
    max_tokens: int | None = None
    max_shapes: int | None = None
    num_shards: int = 1
    shard_index: int | None = None
    fill: bool | None = None
    is_fixed: bool = False  # Whether the model demands `batch_size`
    shape_cost: float = 0  # Without `max_shapes`, the padded steps that a further shape must save

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_tokens", "max_shapes", "num_shards"):
            check_count(name, getattr(self, name), 1)
        check_count("shard_index", self.shard_index, 0)
        if (self.shard_index or 0) >= self.num_shards:
            raise ValueError(
                f"shard_index={self.shard_index} must be below num_shards={self.num_shards}."
            )
        if (self.batch_size or 0) % self.num_shards:
            raise ValueError(
                f"batch_size={self.batch_size} counts the rows of all shards, so it must be "
                f"a multiple of num_shards={self.num_shards}."
            )

    @property
    def has_empty_rows(self) -> bool:
        return bool(self.fill) or self.num_shards > 1

    @property
    def own_rows(self) -> slice:
        """This worker's part of a batch. Dealing rows in turn spreads the empty ones."""
        step = None if self.shard_index is None else self.num_shards
        return slice(self.shard_index, None, step)

    def with_rows(self, rows: int | None) -> "Batching":
        """The options for a model that may take only one number of rows."""
        if rows is None:
            return self
        rows *= 1 if self.shard_index is None else self.num_shards
        if self.batch_size not in (None, rows) or self.max_tokens or self.fill is False:
            raise ValueError(
                f"The model takes batches of exactly {rows} rows. Leave out `batch_size`, "
                "`max_tokens` and `fill`."
            )
        return replace(self, batch_size=rows, fill=True, is_fixed=True)

    def check_seed(self, shuffle: bool, seed: int | None) -> None:
        check_count("seed", seed, 0)
        if shuffle and seed is None and self.shard_index is not None:
            raise ValueError(
                "Workers that shuffle differently would repeat some examples and miss "
                "others. With `shard_index`, give all of them the same `seed`."
            )

    def plan(
        self, lengths: np.ndarray, counts: np.ndarray, outer: list[int], fixed: Mapping[int, int]
    ) -> Plan:
        """Plans for `counts[i]` examples that have `lengths[i]`, with an entry for each axis.

        The `outer` axes decide the bucket, and the `fixed` ones have those widths. The last
        buckets hold the outliers, one to a batch. Those within a power of two share a shape.
        """
        lengths = np.maximum(lengths, 1)
        if (longest := lengths.max()) > limits.STEPS:
            raise ValueError(f"A row has {longest:,} steps, but the limit is {limits.STEPS:,}.")
        for axis, width in fixed.items():
            if (longest := lengths[:, axis].max()) > width:
                raise ValueError(
                    f"The model takes {width} steps, but a row has {longest}. Cut it, as "
                    f"`max_length={width}` does in `kv.fit` and `Batches`."
                )
            lengths[:, axis] = width
        keys = lengths[:, outer].max(axis=1)
        alone = self._outliers(keys, lengths, counts, outer)
        boundaries = self._boundaries(keys[~alone], counts[~alone])
        buckets, usual = np.searchsorted(boundaries, keys), len(boundaries)
        _, kinds = np.unique(np.ceil(np.log2(lengths[alone])), axis=0, return_inverse=True)
        buckets[alone] = usual + kinds.ravel()
        examples = np.bincount(buckets, counts).astype("int64")
        widths = np.ones((len(examples), lengths.shape[1]), "int64")
        np.maximum.at(widths, buckets, lengths)
        if self.fill is None:  # Rows that move up must fit on every axis.
            widths[:usual] = np.maximum.accumulate(widths[:usual])
        sizes = np.ones_like(examples)
        sizes[:usual] = self.sizes(boundaries)
        if not self.batch_size:  # Rows that nobody asked for must not be mostly empty.
            most = examples if self.max_tokens else examples[:usual].sum()
            if self.fill is None and self.max_tokens:  # Nor must a whole bucket move up.
                most = np.maximum(most - most % self.num_shards, 1)
            sizes = np.minimum(sizes, self.whole_shards(most))
        return Plan(self, sizes, widths, examples, buckets)

    def _outliers(
        self, keys: np.ndarray, lengths: np.ndarray, counts: np.ndarray, outer: list[int]
    ) -> np.ndarray:
        alone = keys * self.num_shards > (self.max_tokens or np.inf)
        rank = min(self.batch_size or 32, counts.sum() // 2)
        for axis, own in enumerate(() if self.is_fixed else lengths.T):
            order = np.argsort(-own)
            near = own[order[np.searchsorted(counts[order].cumsum(), rank, "right")]]
            alone |= own > max(_OUTLYING * near, _LEAST_OUTER if axis in outer else _LEAST_INNER)
        return alone & ~alone.all()

    def _boundaries(self, keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        lengths, index = np.unique(keys, return_inverse=True)
        totals = np.bincount(index, counts).astype("int64")
        if self.fill is None and not self.max_tokens:
            # A width only serves whole batches, so the search must count nothing else.
            served = totals.cumsum()
            served[:-1] -= served[:-1] % self.sizes(lengths)[0]
            totals = np.diff(served, prepend=0)
            lengths, totals = lengths[totals > 0], totals[totals > 0]

        def cost(widths: np.ndarray) -> float:
            return widths[np.searchsorted(widths, lengths)] @ totals + len(widths) * self.shape_cost

        most = self.max_shapes or _MOST_SHAPES
        tried = range(1, most + 1) if self.shape_cost and not self.max_shapes else [most]
        return min((np.array(best_boundaries(lengths, totals, n)) for n in tried), key=cost)

    def sizes(self, boundaries: np.ndarray) -> np.ndarray:
        if not self.max_tokens:
            return np.full(len(boundaries), self.batch_size or self.whole_shards(32))
        if boundaries[-1] * self.num_shards > self.max_tokens:
            shards = f" on each of {self.num_shards} shards" if self.num_shards > 1 else ""
            raise ValueError(
                f"A row of {boundaries[-1]} steps{shards} does not fit in "
                f"max_tokens={self.max_tokens}. Raise `max_tokens`, or cut the sequences."
            )
        sizes = self.max_tokens // boundaries // self.num_shards * self.num_shards
        return np.minimum(sizes, self.batch_size or sizes)

    def whole_shards(self, rows: Size) -> Size:
        """Rounds a number of rows up, so that it splits evenly."""
        return rows + -rows % self.num_shards
