"""Plans the batches of `kv.predict`.

XLA compiles once for each shape. So under XLA shapes are rounded up to a few fixed sizes, and a
long run of calls meets them all and then stops compiling.
"""

import collections
from typing import NamedTuple

import numpy as np

from keras_varlen._host.signature import Axes
from keras_varlen._inputs.examples import Examples
from keras_varlen.data._plan import Batching, best_boundaries

# Powers of two. From 256 on, where padding costs more than a compile, also halfway between.
_WIDTHS = np.array(sorted([2**n for n in range(4, 32)] + [3 * 2**n for n in range(7, 30)]))
_ROWS = 4 ** np.arange(16)


class Planned(NamedTuple):
    indices: list[int]  # The last repeats to fill the batch, since some layers refuse empty rows.
    widths: dict[Axes, int]


def plan_batches(examples: Examples, batching: Batching, rounds: bool) -> list[Planned]:
    """Puts examples of similar lengths together."""
    signature = examples.signature
    needed = {level: np.maximum(examples.longest[level], 1) for level in signature.levels}
    keys = np.max([np.ones(len(examples), "int64"), *needed.values()], axis=0)
    batching.sizes(keys.max(keepdims=True))  # This refuses a row above `max_tokens`.
    most = (batching.max_tokens or 2**31) // batching.num_shards

    def rounded(widths: np.ndarray) -> np.ndarray:
        return np.minimum(_round_up(widths, _WIDTHS), most) if rounds and needed else widths

    order = np.argsort(keys, kind="stable")
    keys = rounded(keys)[order]
    distinct, counts = np.unique(keys, return_counts=True)
    boundaries = np.array(best_boundaries(distinct, counts, batching.max_shapes or 4))
    buckets = np.searchsorted(boundaries, keys)
    plan = []
    for bucket, size in enumerate(batching.sizes(boundaries).tolist()):
        members = order[buckets == bucket]
        for start in range(0, len(members), size):
            indices = members[start : start + size].tolist()
            # Without XLA a new width costs nothing, so each batch is as narrow as its rows.
            widths = {
                level: signature.fixed_width(level)
                or int(rounded(own[members if rounds else indices].max()))
                for level, own in needed.items()
            }
            rows = min(int(_round_up(len(indices), _ROWS)), size) if rounds else len(indices)
            extra = batching.whole_shards(rows) - len(indices)
            plan.append(Planned(indices + indices[-1:] * extra, widths))
    return plan


def plan_unpadded(examples: Examples, batching: Batching) -> list[Planned] | None:
    """Puts together only examples of equal lengths, or gives None if they need padding even so."""
    signature, groups = examples.signature, collections.defaultdict(list)
    nested = (row for column in examples.columns if column.depth == 2 for row in column.rows)
    if any(len(set(map(len, row))) > 1 for row in nested):
        return None
    for index in range(len(examples)):
        widths = tuple(max(int(examples.longest[level][index]), 1) for level in signature.levels)
        groups[widths, None if widths else index].append(index)  # Raw strings run one by one.
    plan = []
    for (widths, _), members in groups.items():
        own = dict(zip(signature.levels, widths, strict=True))
        if any(signature.fixed_width(level) not in (None, n) for level, n in own.items()):
            return None
        size = int(batching.sizes(np.array([max(widths, default=1)]))[0])
        for indices in (members[start : start + size] for start in range(0, len(members), size)):
            extra = batching.whole_shards(len(indices)) - len(indices)
            plan.append(Planned(indices + indices[-1:] * extra, own))
    return plan


def rounded_width(width: int) -> int:
    return int(_round_up(width, _WIDTHS))


def rounded_rows(rows: int) -> int:
    """For one batch of any size: a power of two, or from 8 on a multiple of 8."""
    return int(_round_up(rows, np.array([1, 2, 4, -(-rows // 8) * 8])))


def _round_up(sizes: np.ndarray | int, allowed: np.ndarray) -> np.ndarray:
    return allowed[np.searchsorted(allowed, sizes)]
