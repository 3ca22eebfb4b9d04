"""Follows rows and steps through two traces of one call, which differ only in their sizes.

An axis whose size differs holds rows or steps, and each value has a `Mark` for each of those
that it holds. An operation may carry a mark to another axis, or shift it by a fixed amount.
Anything else that it does to such an axis is a problem, and so is any other difference between
the traces, since there the call uses a size as a number.

    x                      (3, 7, 4)  (5, 12, 4)    rows on axis 0, steps on axis 1
    reshape(x, (-1, 4))    (21, 4)    (60, 4)       both on axis 0, rows outermost
    pad(x, 2 at the front) (3, 9, 4)  (5, 14, 4)    entry i reads step i - 2
    max(x, axis=1)         (3, 4)     (5, 4)        a problem
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_varlen._backend.programs.values import Route, Shift, Value

SIZES = "uses the width or the number of rows"
AHEAD = "reads later steps"


class Mark(NamedTuple):
    """Entry `i` along `axis` belongs to the row or step `i // inner % size`."""

    axis: int
    size: int
    inner: int = 1
    lag: float = 0  # It may read so many steps before its own, or tell that there are none.
    ahead: float = 0  # It may read so many steps after its own.
    short: float = 0  # By how much `size` falls short of the width. Infinite if that is unknown.
    is_blank: bool = False  # Whether all entries along the axis are alike, as after a broadcast
    is_zeroed: bool = False  # Whether the padding holds zeros
    is_moved: bool = False  # Whether a layer has moved the valid steps to the front


class Fact(NamedTuple):
    marks: tuple[Mark, ...] = ()
    problem: str | None = None
    knows_mask: bool = False  # Whether it is computed from a mask or from lengths
    is_seeded: bool = False  # Whether it is computed from a seed that advances
    is_raw: bool = False  # Whether it holds the values of a model's input
    has_data: bool = False  # Whether it is computed from more than positions and constants


class Given(NamedTuple):
    """The `detail` of a value of kind `"given"`: an input, or the result of a stand-in."""

    masked: tuple[bool, ...] = ()  # The operands whose masks the layer honours
    is_trusted: bool = False  # Whether it is not our layer that does so
    is_zeroed: bool = False
    is_moved: bool = False
    knows_mask: bool = False
    is_seed: bool = False
    is_raw: bool = False
    steps: tuple[int, ...] = ()  # An input's axes of time


class _Mixes(Exception):
    pass


class Flow:
    """The facts of the values that have been asked for, and what was met on the way to them.

    Attributes:
        mixes: Whether steps are mixed in a way that right padding does not change.
        trusts: Whether that is so only if a layer uses its mask rightly.
        lag: The greatest `Mark.lag` of the steps that were mixed.
        looks_back: Whether a step reads the data of another, and not only its own position.
        most_steps: The width at which the constants that grow with it would be too large.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows  # In the wider trace, where no width is the same
        self._facts: dict[tuple[Value, Value], Fact] = {}
        self.mixes = self.trusts = self.reads_mask = self.looks_back = False
        self.lag, self.most_steps = 0.0, math.inf

    def fact(self, wide: Value, narrow: Value) -> Fact:
        """What is known of a value, given as it is in the wider trace and in the narrower."""
        pending = [(wide, narrow)]
        while pending:
            pair = pending[-1]
            if pair in self._facts:
                pending.pop()
            elif not _alike(*pair):
                self._facts[pair] = Fact(problem=SIZES)
            elif unknown := [each for each in _operands(*pair) if each not in self._facts]:
                pending += unknown
            else:
                self._facts[pair] = self._derive(*pair)
        return self._facts[wide, narrow]

    def is_total(self, wide: Value, narrow: Value, levels: int) -> bool:
        """Whether a value is a sum of one term for each step of each row, at so many levels."""
        pairs = _operands(wide, narrow) if _alike(wide, narrow) else []
        fact = self.fact(wide, narrow)
        if not fact.problem:
            is_zero = wide.kind == "constant" and not wide.detail.any()
            stepwise = len(fact.marks) > levels and not any(m.lag or m.ahead for m in fact.marks)
            return stepwise or is_zero
        if wide.kind in ("product", "quotient"):
            rest = [each for each in pairs if self.fact(*each)[:2] != ((), None)]
            is_scaled = len(rest) == 1 and (wide.kind == "product" or rest == pairs[:1])
            return is_scaled and self.is_total(*rest[0], levels)
        linear = wide.kind in ("sum", "add", "copy", "reshape")
        return linear and bool(pairs) and all(self.is_total(*each, levels) for each in pairs)

    def _derive(self, wide: Value, narrow: Value) -> Fact:
        facts = [self._facts[each] for each in _operands(wide, narrow)]
        if problem := next((each.problem for each in facts if each.problem), None):
            return Fact(problem=problem)
        is_raw = any(each.is_raw for each in facts)
        knows_mask = any(each.knows_mask for each in facts) or (is_raw and wide.kind == "equal")
        is_raw = is_raw and wide.kind in ("copy", "reshape")
        is_seeded = wide.kind == "state" or any(each.is_seeded for each in facts)
        try:
            marks = self._marks(wide, narrow, facts, is_seeded)
            if knows_mask and any(mark.ahead > 0 for mark in marks) and _shifts(wide):
                raise _Mixes(AHEAD)
        except _Mixes as error:
            if not knows_mask or error.args[0] == SIZES:
                return Fact(problem=error.args[0])
            if any(mark.ahead > 0 for each in facts for mark in each.marks):
                return Fact(problem=AHEAD)
            self._mix([mark for each in facts for mark in each.marks], is_trusted=True)
            self.lag = math.inf if _shifts(wide) else self.lag
            marks = [Mark(axis, wide.shape[axis]) for axis in _varying(wide, narrow)]
        if wide.kind == "given":
            knows_mask, is_seeded = wide.detail.knows_mask, wide.detail.is_seed
            is_raw = wide.detail.is_raw
            self.reads_mask |= knows_mask
            zeroed = wide.detail.is_zeroed
            marks = [m._replace(is_zeroed=True) if zeroed and m.axis else m for m in marks]
        is_source = wide.kind in ("state", "random") or (wide.kind == "given" and not facts)
        has_data = is_source or any(each.has_data for each in facts)
        return Fact(tuple(marks), None, knows_mask, is_seeded, is_raw, has_data)

    def _mix(self, marks: list[Mark], is_trusted: bool) -> None:
        self.mixes, self.trusts = True, self.trusts or is_trusted
        self.lag = max(self.lag, *(mark.lag for mark in marks), 0)

    def _marks(self, wide: Value, narrow: Value, facts: list[Fact], is_seeded: bool) -> list[Mark]:
        varying = _varying(wide, narrow)
        match wide.kind:
            case "unsized":
                raise _Mixes(f"has sizes that depend on its values, in `{wide.name}`")
            case "constant":
                return self._of_constant(wide, narrow, varying)
            case "range":
                return [_places(axis, wide) for axis in varying]
            case "reshape":
                return [_reshaped(mark, wide, varying) for mark in facts[0].marks]
            case "random" if varying and wide.operands and not is_seeded:
                raise _Mixes("draws noise from a fixed seed, which gives each shape its own")
        marks = _merged(list(self._carried(wide, narrow, facts)), wide.kind)
        is_moved = any(mark.is_moved for each in facts for mark in each.marks)
        for axis in (a for a in varying if not any(mark.axis == a for mark in marks)):
            if wide.kind == "given":
                marks.append(
                    Mark(axis, wide.shape[axis], is_moved=is_moved or wide.detail.is_moved)
                )
            elif wide.kind in ("broadcast", "random"):
                marks.append(Mark(axis, wide.shape[axis], short=math.inf, is_blank=True))
            else:
                raise _Mixes(f"mixes steps or rows, in `{wide.name}`")
        return marks

    def _of_constant(self, wide: Value, narrow: Value, varying: list[int]) -> list[Mark]:
        """One that grows, such as a table of sines, may tell places but not the width."""
        common = tuple(slice(min(sizes)) for sizes in zip(wide.shape, narrow.shape, strict=True))
        a, b = wide.detail[(*common, ...)], narrow.detail[(*common, ...)]
        if not ((a == b) | ((a != a) & (b != b))).all():
            raise _Mixes(SIZES)
        if varying:
            fixed = wide.detail.size / math.prod(wide.shape[axis] for axis in varying)
            self.most_steps = min(self.most_steps, (2**22 / fixed) ** (1 / len(varying)))
        return [_places(axis, wide) for axis in varying]

    def _carried(self, wide: Value, narrow: Value, facts: list[Fact]) -> Iterator[Mark]:
        for index, (x, other) in enumerate(_operands(wide, narrow)):
            routes = zip(wide.routes[index], narrow.routes[index], strict=True)
            for axis, (route, other_route) in enumerate(routes):
                marks = [mark for mark in facts[index].marks if mark.axis == axis]
                if isinstance(route, int):
                    yield from (mark._replace(axis=route) for mark in marks)
                elif route == other_route == (axis, 0, 0, 1) and self._is_first_step(
                    marks, wide, axis
                ):
                    self._mix([mark._replace(lag=math.inf) for mark in marks], is_trusted=False)
                elif isinstance(route, Shift) and (marks or wide.kind != "join"):
                    sizes = x.shape[axis], other.shape[axis]
                    self.looks_back |= bool(marks) and facts[index].has_data
                    yield from _shifted(marks, route, other_route, sizes, wide, narrow)
                elif marks:
                    self._drop(marks, wide, index)

    def _is_first_step(self, marks: list[Mark], value: Value, axis: int) -> bool:
        """Whether a slice takes only the first step, which every row has."""
        is_time = len(marks) == 1 and marks[0].size != self._rows
        return is_time and value.shape[axis] == 1 and marks[0].ahead <= 0

    def _drop(self, marks: list[Mark], value: Value, operand: int) -> None:
        """Allows what right padding cannot change: a sum of zeros, or a layer with the mask."""
        sums_zeros = value.kind == "sum" and all(mark.is_zeroed for mark in marks)
        honoured = value.kind == "given" and value.detail.masked[operand]
        if not (sums_zeros or honoured):
            how = "without a mask" if value.kind == "given" else f"in `{value.name}`"
            raise _Mixes(f"mixes steps or rows, {how}")
        if any(mark.ahead > 0 for mark in marks):
            raise _Mixes(AHEAD)
        self._mix(marks, honoured and value.detail.is_trusted)


def _alike(wide: Value, narrow: Value) -> bool:
    def form(x: Value) -> tuple[object, ...]:
        detail = None if x.kind in ("constant", "given") else x.detail
        return x.name, len(x.shape), [len(each.shape) for each in x.operands], detail

    return form(wide) == form(narrow)


def _operands(wide: Value, narrow: Value) -> list[tuple[Value, Value]]:
    return list(zip(wide.operands, narrow.operands, strict=True))


def _varying(wide: Value, narrow: Value) -> list[int]:
    return np.flatnonzero(np.not_equal(wide.shape, narrow.shape)).tolist()


def _shifts(value: Value) -> bool:
    return any(isinstance(route, Shift) for routes in value.routes for route in routes)


def _places(axis: int, value: Value) -> Mark:
    """The mark of entries that depend on their place, which is a part of their past."""
    return Mark(axis, value.shape[axis], lag=math.inf, short=math.inf)


def _reshaped(mark: Mark, value: Value, varying: list[int]) -> Mark:
    """The steps keep their stride in memory, and must all lie along one axis."""
    stride = mark.inner * math.prod(value.operands[0].shape[mark.axis + 1 :])
    for axis in varying:
        below, span = math.prod(value.shape[axis + 1 :]), math.prod(value.shape[axis:])
        if span and stride % below == 0 and span % (stride * mark.size) == 0:
            return mark._replace(axis=axis, inner=stride // below)
    raise _Mixes("mixes steps or rows, in `reshape`")


def _shifted(
    marks: list[Mark],
    shift: Shift,
    other: Route,
    sizes: tuple[int, int],
    wide: Value,
    narrow: Value,
) -> Iterator[Mark]:
    size, other_size = wide.shape[shift.axis], narrow.shape[shift.axis]
    is_even = shift == other and shift.stride == 1
    if not marks and shift != other:
        raise _Mixes(SIZES)
    if not marks and size != other_size:
        yield _places(shift.axis, wide)
    for mark in marks:
        if not is_even or mark.size != sizes[0] or sizes[0] - size != sizes[1] - other_size:
            raise _Mixes(f"mixes steps or rows, in `{wide.name}`")
        # An entry that is added after the last step tells where the row ends.
        ahead = max(mark.ahead, mark.short) if size + shift.last > mark.size else mark.ahead
        yield mark._replace(
            size=size,
            lag=mark.lag + max(-shift.first, 0),
            ahead=ahead + shift.last,
            short=mark.short + mark.size - size,
            is_blank=False,
            is_zeroed=False,
        )


def _merged(marks: list[Mark], kind: str) -> list[Mark]:
    """One mark for each place where the operands have theirs."""
    filled = {mark.axis for mark in marks if not mark.is_blank}
    groups: dict[tuple[int, ...], list[Mark]] = {}
    for mark in marks:
        if not (mark.is_blank and mark.axis in filled):
            groups.setdefault(mark[:3], []).append(mark)
    keeps_zeros = kind in ("product", "copy", "broadcast", "sum")
    return [
        group[0]._replace(
            lag=max(mark.lag for mark in group),
            ahead=max(mark.ahead for mark in group),
            short=min(mark.short for mark in group),
            is_zeroed=keeps_zeros and any(mark.is_zeroed for mark in group),
            is_moved=any(mark.is_moved for mark in group),
        )
        for group in groups.values()
    ]
