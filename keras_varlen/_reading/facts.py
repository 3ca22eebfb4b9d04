"""What is known of a value, and what an operation gives in each case of its entries."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from keras_varlen._backend.programs.values import Value
from keras_varlen._reading import bounds
from keras_varlen._reading.bounds import Bounds
from keras_varlen._reading.cases import Case, Count, case_of, cases, is_valid
from keras_varlen._reading.marks import Key, Mark, Move, steps

Places = Mapping[Key, int]


class Fact(NamedTuple):
    marks: tuple[Mark, ...] = ()
    problem: str | None = None
    fills: Mapping[Case, Bounds] = {}  # What its entries hold, by their cases on `steps(marks)`
    number: Count | None = None
    is_seeded: bool = False  # Whether it is computed from a seed that advances
    is_raw: bool = False  # Whether it holds a model's input, in which a value marks the padding
    has_data: bool = False  # Whether it is computed from more than positions and constants

    @property
    def may_be_nan(self) -> bool:
        return any(x.may_be_nan and not x.is_real for x in self.fills.values())

    def pads_with(self, value: float) -> bool:
        return all(x.is_always(value) for case, x in self.fills.items() if not is_valid(case))


class Operation:
    """One operation, with the facts of its operands and the moves of their marks.

    Attributes:
        kept: The keys of the result's axes of steps.
        dropped: Those of the operands' that it lacks.
        counts: The number of each operand, in terms of those keys.
    """

    def __init__(
        self,
        value: Value,
        facts: Sequence[Fact],
        moves: Sequence[Move],
        marks: Sequence[Mark],
        is_empty: bool,
    ) -> None:
        self.value, self.facts, self.moves, self.is_empty = value, facts, moves, is_empty
        self.kept = [mark.key for mark in steps(marks)]
        gone = (move.key for move in moves if move.result is None and not move.mark.is_row)
        self.dropped = [key for key in dict.fromkeys(gone) if key]
        self._keys: list[dict[Key, Key | None]] = [{} for _ in facts]
        for move in moves:
            self._keys[move.operand][move.mark.key] = move.key
        self.counts = [
            fact.number and fact.number.moved(keys)
            for fact, keys in zip(facts, self._keys, strict=True)
        ]

    def places(self, keys: Sequence[Key]) -> list[dict[Key, int]]:
        return [dict(zip(keys, case, strict=True)) for case in cases(keys, self.is_empty)]

    def operand(self, index: int, places: Places) -> Bounds:
        """What the entries of an operand hold that are read in one case."""
        fact = self.facts[index]
        keys = [self._keys[index][mark.key] for mark in steps(fact.marks)]
        if all(key in places for key in keys):
            return fact.fills[case_of(keys, places)]  # type: ignore[arg-type]
        found, is_real = bounds.hull(fact.fills.values()), is_valid(places.values())
        return found._replace(is_real=is_real, may_be_nan=found.may_be_nan and not is_real)

    def each_case(self, entry: Callable[[Places], Bounds]) -> dict[Case, Bounds]:
        return {case_of(self.kept, places): entry(places) for places in self.places(self.kept)}

    def of_count(self, count: Count, places: Places) -> Bounds:
        """Only a count of valid positions, in a row with steps, is one that a row alone has too."""
        is_real = is_valid(places.values()) and not (self.is_empty and count.terms)
        return count.bounds(places, self.is_empty)._replace(is_real=is_real)

    def _overall(self, count: Count) -> Bounds:
        return bounds.hull(count.bounds(each, self.is_empty) for each in self.places(self.kept))

    def counted(self) -> Count | None:
        """The result as a count, if it is one."""
        op, counts, zero = self.value.op, self.counts, Count({})
        if self.dropped or not any(counts) or self.value.dtype in ("bool", "bfloat16", "float16"):
            return None
        if op == "where" and len(counts) == 3:
            test = bounds.hull(self.facts[0].fills.values())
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

    def term(self, places: Places) -> Bounds:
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
        value = bounds.hull(other.fills.values())
        return is_test and x.is_raw and value.low == value.high and x.pads_with(value.low)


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


def is_exponential(value: Value) -> bool:
    """Whether it is `exp(x - max(x))`, whose sum is at least 1."""
    value = _source(value)
    return value.op == "exp" and _is_centred(value.operands[0])
