"""Sorts the entries of a value into a few cases, by the steps that they belong to.

A case has a place for each axis of steps. The places of valid steps count from 0, and those of
padded steps from `PADDED`. They keep only the order of steps on axes that are equally wide. A row's
first step has the place `FIRST`. So the scores of attention, by query and key, have these
cases among others:

    (0, 0)   the key is the query's own step
    (0, 1)   the key is valid, and comes after the query
    (0, 10)  the key is padding
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_varlen._reading.bounds import INF, Bounds, between
from keras_varlen._reading.marks import Key

FIRST, PADDED = -1, 10
MOST_AXES = 4
Case = tuple[int, ...]


@functools.cache
def _ranked(groups: tuple[int, ...], places: Case) -> Case:
    def rank(group: int, place: int) -> int:
        start = FIRST if place == FIRST else PADDED * (place >= PADDED)
        pairs = zip(groups, places, strict=True)
        return start + len({p for g, p in pairs if g == group and start <= p < place})

    return tuple(map(rank, groups, places))


@functools.cache
def _cases(groups: tuple[int, ...], is_empty: bool) -> list[Case]:
    def choices(group: int) -> list[int]:
        ranks = range(groups.count(group))
        return [*([] if is_empty else [FIRST, *ranks]), *(PADDED + n for n in ranks)]

    return sorted({_ranked(groups, places) for places in itertools.product(*map(choices, groups))})


def _groups(keys: Sequence[Key]) -> tuple[int, ...]:
    sizes = [size for _, size, _ in keys]
    return tuple(map(sizes.index, sizes))


def cases(keys: Sequence[Key], is_empty: bool) -> list[Case]:
    """All cases. An empty row has only padding."""
    return _cases(_groups(keys), is_empty)


def case_of(keys: Sequence[Key], places: Mapping[Key, int]) -> Case:
    """The case of a value with some of the axes."""
    return _ranked(_groups(keys), tuple(places[key] for key in keys))


def is_valid(case: Iterable[int]) -> bool:
    return all(place < PADDED for place in case)


class Count(NamedTuple):
    """A whole number of positions, lengths and widths, such as `length - 1`, plus a constant.

    A term is `("step", key)`, or has a width after `"width"`, `"length"` or `"some"`. The last is
    a number of valid steps, from 1 to the length.
    """

    terms: Mapping[tuple[str, Any], float]
    constant: float = 0

    def plus(self, other: "Count", factor: float = 1) -> "Count":
        terms = dict(self.terms)
        for term, times in other.terms.items():
            terms[term] = terms.get(term, 0) + factor * times
        kept = {term: times for term, times in terms.items() if times}
        return Count(kept, self.constant + factor * other.constant)

    def moved(self, keys: Mapping[Key, Key | None]) -> "Count | None":
        """The count after an operation, unless that has shifted the steps."""
        found = Count({}, self.constant)
        for (kind, where), times in self.terms.items():
            if (to := keys.get(where) if kind == "step" else where) is None:
                return None
            found = found.plus(Count({(kind, to): times}))
        return found

    @property
    def has_width(self) -> bool:
        return any(kind == "width" for kind, _ in self.terms)

    def bounds(self, places: Mapping[Key, int], is_empty: bool) -> Bounds:
        ends = dict.fromkeys(("length", "some"), (0.0, 0.0) if is_empty else (1, INF))
        ends |= {"step": (0, INF), "width": (1, INF)}
        parts: list[Any] = [(times, ends[kind]) for (kind, _), times in self.terms.items()]
        sizes = {where[1] if kind == "step" else where for kind, where in self.terms}
        if len(parts) == 2 and len(sizes) == 1 and not sum(self.terms.values()):
            parts = [(parts[0][0], _difference(places, *self.terms))]
        scaled = [sorted(times * end for end in pair) for times, pair in parts]
        return between(*(self.constant + sum(pair[side] for pair in scaled) for side in (0, 1)))


def _difference(places: Mapping[Key, int], *terms: tuple[str, Any]) -> tuple[float, float]:
    """The ends of one term less another. The length follows the valid steps."""
    order = {"length": PADDED - 1, "some": PADDED - 2, "width": 2 * PADDED}
    x, y = (order.get(kind) or places[where] for kind, where in terms)
    if max(x, y) == order["some"] and min(x, y) != FIRST:
        return -INF, INF
    gap = int(min(x, y) not in order.values())  # A length may be a padded step, or the width.
    return (0, 0) if x == y else (gap, INF) if x > y else (-INF, -gap)
