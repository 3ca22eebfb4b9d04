"""Deals the examples of a plan out to batches, anew in each epoch."""

import itertools
from typing import NamedTuple

import numpy as np

from keras_varlen.data._plan import Batching, Plan

_Kind = tuple[int, int]  # A bucket, and a number of rows


class Slot(NamedTuple):
    """The place of a batch in every epoch. Only the examples in it change."""

    bucket: int
    start: int
    stop: int
    rows: int


class Order(NamedTuple):
    epoch: int
    slots: list[Slot]
    examples: np.ndarray  # A slot has those from its `start` to its `stop`.


class Schedule:
    """The slots of a plan. Without a `seed`, every epoch has the same order."""

    def __init__(self, plan: Plan, batching: Batching, seed: int | None) -> None:
        self._buckets, self._seed, self.is_shuffled = plan.buckets, seed, seed is not None
        left, taken = batching.leftovers(plan)
        own = np.split(np.arange(len(plan.buckets)), plan.counts.cumsum()[:-1])
        staying = plan.counts - left
        queue = np.concatenate([rows[count:] for rows, count in zip(own, staying, strict=True)])
        self.slots: list[Slot] = []
        places, first = [], 0
        for bucket, moved in enumerate(np.split(queue, taken.cumsum()[:-1])):
            places += [own[bucket][: staying[bucket]], moved]
            size, end = int(plan.sizes[bucket]), first + int(staying[bucket]) + len(moved)
            for start in range(first, end, size):
                stop = min(start + size, end)
                self.slots.append(Slot(bucket, start, stop, batching.rows(stop - start, size)))
            first = end
        self._places = np.concatenate(places)  # Among the examples, sorted by bucket

        def unlikeness(pair: tuple[_Kind, _Kind]) -> tuple[int, bool]:
            (a, a_rows), (b, b_rows) = pair
            return int(np.sum(plan.widths[a] != plan.widths[b])), a_rows != b_rows

        # TensorFlow traces a step again for each axis that it first sees change. Two batches that
        # differ on all of them lead each epoch, so that the second trace is the last.
        self._kinds = [
            (s.bucket, s.rows if batching.fill else s.stop - s.start) for s in self.slots
        ]
        pairs = itertools.combinations(sorted(set(self._kinds)), 2)
        self._leading = max(pairs, key=unlikeness, default=())

    def order(self, epoch: int) -> Order:
        examples, slots = np.arange(len(self._places)), np.arange(len(self.slots))
        if self._seed is not None:
            rng = np.random.default_rng([self._seed, epoch])
            examples, slots = rng.permutation(examples), rng.permutation(slots)
        first = [next(i for i in slots if self._kinds[i] == kind) for kind in self._leading]
        slots = np.array([*first, *(i for i in slots if i not in first)])
        by_bucket = examples[np.argsort(self._buckets[examples], kind="stable")]
        return Order(epoch, [self.slots[i] for i in slots], by_bucket[self._places])
