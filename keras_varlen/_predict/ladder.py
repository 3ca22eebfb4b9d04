"""Plans the batches of `kv.predict`.

XLA compiles once for each shape. So under XLA the shapes come from a fixed ladder, and
not from the data, and a long run of calls meets them all and then stops compiling.
"""

from typing import NamedTuple

import numpy as np

from keras_varlen._feeding.examples import Examples
from keras_varlen._host.signature import Axes
from keras_varlen.data._plan import Batching, best_boundaries

# Powers of two. From 256 on, where padding costs more than a compile, also halfway between.
_WIDTHS = np.array(sorted([2**n for n in range(4, 32)] + [3 * 2**n for n in range(7, 30)]))
_ROWS = 4 ** np.arange(16)


class Planned(NamedTuple):
    indices: list[int]  # The last repeats to fill the batch, since some layers refuse empty rows.
    widths: dict[Axes, int]


def plan_batches(examples: Examples, batching: Batching, ladder: bool) -> list[Planned]:
    """Puts examples of similar lengths together."""
    signature = examples.signature
    needed = {level: np.maximum(examples.longest[level], 1) for level in signature.levels}
    keys = np.max([np.ones(len(examples), "int64"), *needed.values()], axis=0)
    batching.sizes(keys.max(keepdims=True))  # This refuses a row above `max_tokens`.
    most = (batching.max_tokens or 2**31) // batching.num_shards

    def rounded(widths: np.ndarray) -> np.ndarray:
        return np.minimum(_rung(widths, _WIDTHS), most) if ladder and needed else widths

    order = np.argsort(keys, kind="stable")
    keys = rounded(keys)[order]
    distinct, counts = np.unique(keys, return_counts=True)
    boundaries = np.array(best_boundaries(distinct, counts, batching.max_shapes))
    buckets = np.searchsorted(boundaries, keys)
    plan = []
    for bucket, size in enumerate(batching.sizes(boundaries).tolist()):
        members = order[buckets == bucket]
        widths = {
            level: signature.fixed_width(level) or int(rounded(own[members].max()))
            for level, own in needed.items()
        }
        for start in range(0, len(members), size):
            indices = members[start : start + size].tolist()
            rows = min(int(_rung(len(indices), _ROWS)), size) if ladder else len(indices)
            extra = batching.whole_shards(rows) - len(indices)
            plan.append(Planned(indices + indices[-1:] * extra, widths))
    return plan


def _rung(sizes: np.ndarray | int, rungs: np.ndarray) -> np.ndarray:
    return rungs[np.searchsorted(rungs, sizes)]
