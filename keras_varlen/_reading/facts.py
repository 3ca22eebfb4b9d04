"""What is known of a value, and what an operation makes of that.

The entries of a value fall into a few cases, by the steps that they belong to. A case has a place
for each axis of steps. The places of valid steps count from 0, and those of padded steps from
`PADDED`. They keep only the order of steps on axes that are equally wide. A row's first step has
the place `FIRST`. So the scores of attention, by query and key, have these cases among others:

    (0, 0)   the key is the query's own step
    (0, 1)   the key is valid, and comes after the query
    (0, 10)  the key is padding
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_varlen._backend.programs.values import Value
from keras_varlen._reading import bounds
from keras_varlen._reading.bounds import INF, Bounds, between
from keras_varlen._reading.marks import Key, Mark, Move, steps

FIRST, PADDED = -1, 10
Case = tuple[int, ...]
KeyedCase = Mapping[Key, int]  # The place on each axis


@functools.cache
def _ranked(groups: tuple[int, ...], places: Case) -> Case:
    def rank(group: int, place: int) -> int:
        start = FIRST if place == FIRST else PADDED * (place >= PADDED)
        pairs = zip(groups, places, strict=True)
        return start + len({p for g, p in pairs if g == group and start <= p < place})

    return tuple(map(rank, groups, places))


@functools.cache
def _cases(groups: tuple[int, ...], is_empty: bool) -> list[Case]:
    """All cases. An empty row has only padding."""
    counts = map(groups.count, groups)
    choices = ([*([] if is_empty else range(FIRST, n)), *range(PADDED, PADDED + n)] for n in counts)
    return sorted({_ranked(groups, places) for places in itertools.product(*choices)})


def _groups(keys: Sequence[Key]) -> tuple[int, ...]:
    """Equally wide axes have equal numbers."""
    sizes = [size for _, size, _ in keys]
    return tuple(map(sizes.index, sizes))


def _case_of(keys: Sequence[Key], places: KeyedCase) -> Case:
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

    def bounds(self, places: KeyedCase, is_empty: bool) -> Bounds:
        ends = dict.fromkeys(("length", "some"), (0.0, 0.0) if is_empty else (1, INF))
        ends |= {"step": (0, INF), "width": (1, INF)}
        parts: list[Any] = [(times, ends[kind]) for (kind, _), times in self.terms.items()]
        sizes = {where[1] if kind == "step" else where for kind, where in self.terms}
        if len(parts) == 2 and len(sizes) == 1 and not sum(self.terms.values()):
            parts = [(parts[0][0], _difference(places, *self.terms))]
        scaled = [sorted(times * end for end in pair) for times, pair in parts]
        return between(*(self.constant + sum(pair[side] for pair in scaled) for side in (0, 1)))


def _difference(places: KeyedCase, *terms: tuple[str, Any]) -> tuple[float, float]:
    """The ends of one term less another. The length follows the valid steps."""
    order = {"length": PADDED - 1, "some": PADDED - 2, "width": 2 * PADDED}
    x, y = (order.get(kind) or places[where] for kind, where in terms)
    if max(x, y) == order["some"] and min(x, y) != FIRST:
        return -INF, INF
    gap = int(min(x, y) not in order.values())  # A length may be a padded step, or the width.
    return (0, 0) if x == y else (gap, INF) if x > y else (-INF, -gap)


class Fact(NamedTuple):
    marks: tuple[Mark, ...] = ()
    problem: str | None = None
    fills: Mapping[Case, Bounds] = {}  # What its entries hold, by their cases on `steps(marks)`
    number: Count | None = None
    is_seeded: bool = False  # Whether it is computed from a seed that advances
    is_raw: bool = False  # Whether it holds a model's input, in which a value marks the padding
    has_data: bool = False  # Whether it is computed from more than positions and constants

    @property
    def whole(self) -> Bounds:
        return bounds.hull(self.fills.values())

    @property
    def may_be_nan(self) -> bool:
        return any(x.may_be_nan and not x.is_real for x in self.fills.values())

    def pads_with(self, value: float) -> bool:
        return all(x.is_always(value) for case, x in self.fills.items() if not is_valid(case))


class Operation:
    """One operation, with the facts of its operands and the moves of their marks.

    Attributes:
        kept: The keys of the result's axes of steps.
        drops: The moves of the operands' axes of steps that it lacks.
        dropped: Their keys. Along those axes, each entry has several terms.
        counts: The number of each operand, in terms of those keys.
    """

    def __init__(
        self, value: Value, facts: list[Fact], moves: list[Move], marks: list[Mark], is_empty: bool
    ) -> None:
        self.value, self.facts, self.moves, self.is_empty = value, facts, moves, is_empty
        self.kept = [mark.key for mark in steps(marks)]
        self.drops = [move for move in moves if move.result is None and not move.mark.is_row]
        self.drops_rows = any(move.result is None and move.mark.is_row for move in moves)
        self.dropped = list(dict.fromkeys(move.key for move in self.drops if move.key))
        self._keys: list[dict[Key, Key | None]] = [{} for _ in facts]
        for move in moves:
            self._keys[move.operand][move.mark.key] = move.key
        self.counts = [
            fact.number and fact.number.moved(keys)
            for fact, keys in zip(facts, self._keys, strict=True)
        ]

    def _places(self, keys: Sequence[Key]) -> list[dict[Key, int]]:
        return [dict(zip(keys, case, strict=True)) for case in _cases(_groups(keys), self.is_empty)]

    def operand(self, index: int, places: KeyedCase) -> Bounds:
        """What the entries of an operand hold that are read in one case."""
        fact = self.facts[index]
        keys = [self._keys[index][mark.key] for mark in steps(fact.marks)]
        if all(key in places for key in keys):
            return fact.fills[_case_of(keys, places)]  # type: ignore[arg-type]
        found, is_real = fact.whole, is_valid(places.values())
        return found._replace(is_real=is_real, may_be_nan=found.may_be_nan and not is_real)

    def each_case(self, entry: Callable[[KeyedCase], Bounds]) -> dict[Case, Bounds]:
        return {_case_of(self.kept, places): entry(places) for places in self._places(self.kept)}

    def of_count(self, count: Count, places: KeyedCase) -> Bounds:
        """Only a count of valid positions, in a row with steps, is one that a row alone has too."""
        is_real = is_valid(places.values()) and not (self.is_empty and count.terms)
        return count.bounds(places, self.is_empty)._replace(is_real=is_real)

    def _overall(self, count: Count) -> Bounds:
        return bounds.hull(count.bounds(each, self.is_empty) for each in self._places(self.kept))

    def counted(self) -> Count | None:
        """The result as a count, if it is one."""
        op, counts, zero = self.value.op, self.counts, Count({})
        if self.dropped or not any(counts) or self.value.dtype in ("bool", "bfloat16", "float16"):
            return None
        if op == "where" and len(counts) == 3:
            test = self.facts[0].whole
            return counts[2] if test.is_always(0) else None if test.may_be_zero else counts[1]
        if op == "cumsum" and (each := self.facts[0].number) and not each.terms:
            along = (key for key in self.kept if key not in self._keys[0].values())
            key = next((k for k in along if not isinstance(self.value.routes[0][k[0]], int)), None)
            return key and Count({("step", key): each.constant}, each.constant)
        match op or self.value.kind, counts:
            case "range", [Count() as start, Count() as stride] if self.kept and not stride.terms:
                return start.plus(Count({("step", self.kept[0]): 1}), stride.constant)
            case "cast", [Count() as a] if all(x % 1 == 0 for x in (a.constant, *a.terms.values())):
                return a
            case "move", [Count() as a] if not self.value.labels or self.value.kind == "copy":
                return a
            case "neg", [Count() as a]:
                return zero.plus(a, -1)
            case "add" | "sub", [Count() as a, Count() as b]:
                return a.plus(b, 1 if op == "add" else -1)
            case "mul", [Count() as a, Count() as b] if not (a.terms and b.terms):
                return zero.plus(a, b.constant) if a.terms else zero.plus(b, a.constant)
            case "max" | "min", [Count() as a, Count() as b]:
                low, high = self._overall(a.plus(b, -1))[:2]
                return None if low < 0 < high else a if (low >= 0) == (op == "max") else b
            case "mod", [Count() as a, Count() as b]:
                return a if self._overall(a).low >= 0 > self._overall(a.plus(b, -1)).high else None
        return None

    @property
    def difference(self) -> Count | None:
        """The left side of a comparison of counts, less its right."""
        a, b = self.counts if self.value.op in bounds.COMPARISONS else (None, None)
        return a and b and a.plus(b, -1)

    def _term(self, places: KeyedCase) -> Bounds:
        """An entry of the result or, in a reduction, one of the terms of that entry."""
        op, dtype = self.value.op, self.value.dtype
        operands = [self.operand(index, places) for index in range(len(self.facts))]
        is_real = all(each.is_real for each in operands)
        if difference := self.difference:
            found = bounds.compared(op, difference.bounds(places, self.is_empty))
            return found._replace(is_real=is_real)
        if op in ("join", "pad"):
            return bounds.hull(operands)
        if op in ("move", "gather", "greatest", "least", "product", "argmax", "argmin"):
            return operands[0]._replace(is_real=is_real)
        if op == "total":
            return bounds.applied("mul", operands, "float64") if operands[1:] else operands[0]
        if op == "cumsum":  # Along time, each sum has the first step among its terms.
            first, *others = self.facts[0].fills.values()
            is_along = len(others) < 3 and None in self._keys[0].values()
            return bounds.reduced("total", operands, [first] if is_along else operands)
        found = bounds.applied(op, operands, dtype) if operands else Bounds()
        if op == "sub" and _is_centred(self.value):
            return found._replace(high=min(found.high, 0), most=min(found.most, 0))
        if op in bounds.COMPARISONS and self._tests_padding() and is_valid(places.values()):
            return bounds.between(op != "eq", op != "eq")
        return found

    def _tests_padding(self) -> bool:
        """Whether a model's input is compared with the value that marks its padding."""
        op, (x, other) = self.value.op, self.facts
        is_test = op in ("eq", "ne") or (op == "gt" and "int" in self.value.operands[0].dtype)
        value = other.whole
        return is_test and x.is_raw and value.low == value.high and x.pads_with(value.low)

    @functools.cached_property
    def _terms(self) -> dict[Case, list[tuple[KeyedCase, Bounds]]]:
        """For each case of the result, its kinds of terms. Only a reduction has several."""
        found: dict[Case, list[tuple[KeyedCase, Bounds]]] = {}
        for places in self._places([*self.kept, *self.dropped]):
            found.setdefault(_case_of(self.kept, places), []).append((places, self._term(places)))
        return found

    def fills(self) -> dict[Case, Bounds]:
        fills = {case: self._reduced(terms) for case, terms in self._terms.items()}
        ends = (move.result.ahead for move in self.moves if move.overruns and move.result)
        if self.value.op == "pad" and -INF in ends:  # It appends what the padding holds already.
            filler = self.facts[1].fills[()]._replace(is_real=False)
            return {case: x if is_valid(case) else filler for case, x in fills.items()}
        return fills

    def _reduced(self, terms: Sequence[tuple[KeyedCase, Bounds]]) -> Bounds:
        op, operands = self.value.op, self.value.operands
        if op not in bounds.REDUCTIONS or (op == "total" and self._entries == 1):
            picks = op in ("move", "gather") and not self.is_empty
            return bounds.hull(x for places, x in terms if not (picks and self._is_padded(places)))
        present = [x for places, x in terms if self._is_present(places)]
        found = bounds.reduced(op, [x for _, x in terms], present)
        if op == "total" and len(operands) == 1 and _is_exponential(operands[0]):
            found = found._replace(low=1, least=1, most=1)
        is_real = all(
            bounds.is_neutral(op, x, present) if self._is_padded(places) else x.is_real
            for places, x in terms
        )
        if self.is_empty:  # Where rows meet, some other row has steps.
            is_real = self.drops_rows or (is_real and not self.dropped)
        return found._replace(is_real=is_real)

    def length(self) -> Count | None:
        """The count that it gives, if it is the sum of a mask."""
        if self.value.op != "total" or [size for _, size, _ in self.dropped] != [self._entries]:
            return None
        [key], kind = self.dropped, "length"
        for places, x in itertools.chain(*self._terms.values()):
            if not x.is_always(places[key] < PADDED):
                if not (0 <= places[key] < PADDED and (x.low, x.high) == (0, 1)):
                    return None
                kind = "some"
        return Count({(kind, self._entries): 1})

    def query(self) -> Key | None:
        """The axis of the result whose steps ignore all later ones, if there is one."""
        key, *others = self.dropped
        for own in (own for own in self.kept if own[1] == key[1] and not others):
            if self.ignores(lambda places, own=own: places[key] > places[own]):  # type: ignore[misc]
                return own
        return None

    def picks_a_step(self) -> bool:
        """Whether it takes each row's first step or, by its length, its last."""
        value, (move, *others) = self.value, self.drops
        if others or move.operand or move.mark.size != value.operands[0].shape[move.mark.axis]:
            return False
        if value.op != "gather":
            return move.takes_first
        ends = Count({}), *(Count({(kind, move.mark.size): 1}, -1) for kind in ("length", "some"))
        is_only = sum(route is None for route in value.routes[0]) == 1
        return is_only and not move.mark.short and self.facts[1].number in ends

    def ignores(self, is_left_out: Callable[[KeyedCase], bool] | None = None) -> bool:
        """Whether some terms, by default those of the padding, change no valid entry."""
        for terms in (terms for case, terms in self._terms.items() if is_valid(case)):
            present = [x for places, x in terms if self._is_present(places)]
            left_out = (x for places, x in terms if (is_left_out or self._is_padded)(places))
            if not all(bounds.is_neutral(self.value.op, x, present) for x in left_out):
                return False
        return True

    def _is_present(self, places: KeyedCase) -> bool:
        """Whether a term surely occurs: a step's own, or else the first of a row."""

        def is_so(key: Key) -> bool:
            own = [places[other] for other in self.kept if other[1] == key[1]]
            return places[key] in (FIRST, *(own or [PADDED] * self.is_empty))

        return all(map(is_so, self.dropped))

    def _is_padded(self, places: KeyedCase) -> bool:
        return any(places[key] >= PADDED for key in self.dropped)

    @property
    def _entries(self) -> int:
        """The number of terms of each entry."""
        pairs = zip(self.value.operands[0].shape, self.value.routes[0], strict=True)
        return math.prod(size for size, route in pairs if route is None)


def _source(value: Value) -> Value:
    """What a value is, but for its layout and for the guards of a softmax against infinity."""
    if value.kind in ("broadcast", "reshape") or value.op == "cast":
        return _source(value.operands[0])
    if value.op == "where" and _source(value.operands[0]).op == "isfinite":
        return _source(value.operands[1])
    is_guarded = value.op == "max" and value.operands[0].kind == "constant"
    return _source(value.operands[1]) if is_guarded else value


def _is_centred(value: Value) -> bool:
    """Whether it is `x - max(x)`, which is never above zero, and is zero somewhere."""
    top = _source(value.operands[-1]) if value.op == "sub" else value
    return top is not value and top.op == "greatest" and top.operands[0] is value.operands[0]


def _is_exponential(value: Value) -> bool:
    """Whether it is `exp(x - max(x))`, whose sum is at least 1."""
    return _source(value).op == "exp" and _is_centred(_source(value).operands[0])
