"""Chooses the widths and sizes of batches."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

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


def move_up(left: np.ndarray, sizes: np.ndarray) -> list[int]:
    """Queues the rows that buckets have `left` over, and returns where each bucket's part ends.

    The queue runs from narrow to wide. Each bucket takes the whole batches that fit it,
    and the last one that has rows left takes all the rest. With batches of 4, the rows
    `[3, 2, 1, 0]` end at `[0, 4, 6, 6]`.
    """
    ends = [0]
    for total, size in zip(left.cumsum().tolist(), sizes.tolist(), strict=True):
        ends.append(total if total == left.sum() else total - (total - ends[-1]) % size)
    return ends[1:]


@dataclass(frozen=True)
class Plan:
    """For each bucket: its longest sequence, its rows a batch, and each axis' width."""

    boundaries: np.ndarray
    sizes: np.ndarray
    widths: np.ndarray  # (buckets, axes)
    counts: Any = None  # The examples of its lengths, if they are known
    buckets: Any = None  # The bucket of each entry that was planned for


@dataclass(frozen=True)
class Batching:
    """The options that `Batches` and `bucket` share."""

    batch_size: int | None
    max_tokens: int | None
    max_shapes: int | None
    num_shards: int
    shard_index: int | None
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
        usual = self._plan(keys[~alone], lengths[~alone], counts[~alone])
        powers, kinds = np.unique(np.ceil(np.log2(lengths[alone])), axis=0, return_inverse=True)
        widths = np.ones(powers.shape, "int64")
        np.maximum.at(widths, kinds.ravel(), lengths[alone])
        buckets = np.empty(len(keys), "int64")
        buckets[~alone], buckets[alone] = usual.buckets, len(usual.sizes) + kinds.ravel()
        return Plan(
            np.append(usual.boundaries, widths[:, outer].max(axis=1)),
            np.append(usual.sizes, np.ones(len(widths), "int64")),
            np.concatenate([usual.widths, widths]),
            np.bincount(buckets, counts).astype("int64"),
            buckets,
        )

    def _outliers(
        self, keys: np.ndarray, lengths: np.ndarray, counts: np.ndarray, outer: list[int]
    ) -> np.ndarray:
        alone = keys * self.num_shards > (self.max_tokens or np.inf)
        rank = min(self.batch_size or 32, counts.sum() // 2)
        for axis, own in enumerate(() if self.is_fixed else lengths.T):
            longest_first = np.argsort(-own)
            near = own[
                longest_first[np.searchsorted(counts[longest_first].cumsum(), rank, "right")]
            ]
            alone |= own > max(_OUTLYING * near, _LEAST_OUTER if axis in outer else _LEAST_INNER)
        return alone & ~alone.all()

    def _plan(self, keys: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> Plan:
        distinct, index = np.unique(keys, return_inverse=True)
        totals = np.bincount(index, counts).astype("int64")
        if self.fill is None and not self.max_tokens:
            # A width only serves whole batches, so the search must count nothing else.
            served = totals.cumsum()
            served[:-1] -= served[:-1] % self.sizes(distinct)[0]
            totals = np.diff(served, prepend=0)
            distinct, totals = distinct[totals > 0], totals[totals > 0]
        boundaries = self._boundaries(distinct, totals)
        buckets = np.searchsorted(boundaries, keys)
        widths = np.ones((len(boundaries), lengths.shape[1]), "int64")
        np.maximum.at(widths, buckets, lengths)
        if self.fill is None:  # Rows that move up must fit on every axis.
            widths = np.maximum.accumulate(widths)
        examples = np.bincount(buckets, counts).astype("int64")
        sizes = self.sizes(boundaries)
        if not self.batch_size:  # Rows that nobody asked for must not be mostly empty.
            most = examples if self.max_tokens else examples.sum()
            if self.fill is None and self.max_tokens:  # Nor must a whole bucket move up.
                most = np.maximum(most - most % self.num_shards, 1)
            sizes = np.minimum(sizes, self.whole_shards(most))
        return Plan(boundaries, sizes, widths, examples, buckets)

    def _boundaries(self, lengths: np.ndarray, counts: np.ndarray) -> np.ndarray:
        def cost(widths: np.ndarray) -> float:
            return widths[np.searchsorted(widths, lengths)] @ counts + len(widths) * self.shape_cost

        most = self.max_shapes or _MOST_SHAPES
        tried = range(1, most + 1) if self.shape_cost and not self.max_shapes else [most]
        return min((np.array(best_boundaries(lengths, counts, n)) for n in tried), key=cost)

    def leftovers(self, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        """The rows beyond each bucket's whole batches, and how many of all such it takes."""
        left = plan.counts % plan.sizes
        return left, np.diff(move_up(left, plan.sizes), prepend=0) if self.fill is None else left

    def served(self, plan: Plan) -> np.ndarray:
        """The examples in each bucket's batches."""
        left, taken = self.leftovers(plan)
        return plan.counts - left + taken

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

    def count(self, plan: Plan) -> int:
        """The batches of an epoch."""
        return int(np.sum(-(-self.served(plan) // plan.sizes)))

    def rows_in_all(self, plan: Plan) -> np.ndarray:
        """The rows of each bucket's batches, with the empty ones."""
        whole, rest = np.divmod(self.served(plan), plan.sizes)
        return whole * self.whole_shards(plan.sizes) + (rest > 0) * self.rows(rest, plan.sizes)

    def shapes(self, plan: Plan) -> set[tuple[int, ...]]:
        """The rows that this worker gets and the widths, of all batches that can be foreseen."""
        served = plan.sizes if plan.counts is None else self.served(plan)
        found = set()
        for examples, size, widths in zip(served, plan.sizes, plan.widths.tolist(), strict=True):
            counts = {min(examples, size), examples % size} - {0}
            found |= {(len(range(self.rows(n, size))[self.own_rows()]), *widths) for n in counts}
        return found

    def rows(self, examples: Size, size: Size) -> Size:
        """The rows, empty ones included, of a batch that has that many of its `size`."""
        return self.whole_shards(size if self.fill else examples)

    def whole_shards(self, rows: Size) -> Size:
        """Rounds a number of rows up, so that it splits evenly."""
        return rows + -rows % self.num_shards

    def own_rows(self) -> slice:
        """This worker's part of a batch. Dealing rows in turn spreads the empty ones."""
        if self.shard_index is None:
            return slice(None)
        return slice(self.shard_index, None, self.num_shards)
