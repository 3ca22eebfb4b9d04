"""Follows rows and steps through two traces of one call, which differ only in their sizes.

It proves that each valid entry of a value is that of its row alone. `marks.py` says which steps an
entry reads. Where an operation drops an axis of steps, `facts.py` says what the padding holds by
then, and that must not change the result:

    m                          1 at valid steps, 0 in the padding
    where(m, x, -1e9)          anything, then about -1e9
    max(that, axis=1)          proved
    max(x * m, axis=1)         a problem, as zeros may exceed all valid steps

If the same holds of each key after its query, the operation is causal. Any other difference
between the traces is a problem too, since there the call uses a size as a number.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

from keras_varlen._backend.programs.values import Value
from keras_varlen._reading import bounds, marks
from keras_varlen._reading.bounds import Bounds
from keras_varlen._reading.cases import MOST_AXES, Case, Count, case_of, is_valid
from keras_varlen._reading.facts import Fact, Given, Step, of_constant
from keras_varlen._reading.marks import AHEAD, SIZES, Mark, Mixes, Move
from keras_varlen._reading.tracing import Trace

Padding = Literal["as given", "anything", "zeros", "a valid step"]
"""What the padding of the inputs holds."""

_MOST_ENTRIES = 2**22  # Of an array that a call builds on the host


class Flow:
    """The facts of the values that have been asked for, and what was met on the way to them.

    Args:
        wide: The wider trace, in which no width is the number of rows.
        narrow: The other.
        padding: What the inputs hold there.
        pools_rows: Whether rows may meet, as they do in a loss or a statistic.
        is_empty: Whether to follow a row without steps. Only `hazards` then mean anything.

    Attributes:
        mixes: Whether steps are mixed in a way that right padding does not change.
        is_opaque: Whether a stand-in does so.
        is_declared: Whether that rests on what a layer is said to do.
        lag: The greatest `Mark.lag` of the steps that were mixed.
        looks_back: Whether a step reads the data of another, and not only its own position.
        hazards: The values that may be NaN in the padding, or have no derivative there.
        most_steps: The width at which the constants that grow with it would be too large.
    """

    def __init__(
        self,
        wide: Trace,
        narrow: Trace,
        padding: Padding = "as given",
        pools_rows: bool = False,
        is_empty: bool = False,
    ) -> None:
        self._rows = wide.rows, narrow.rows
        self._widths = list(zip(wide.widths, narrow.widths, strict=True))
        self._padding, self._pools_rows, self._is_empty = padding, pools_rows, is_empty
        self._facts: dict[tuple[Value, Value], Fact] = {}
        self.mixes = self.is_declared = self.is_opaque = self.reads_mask = self.looks_back = False
        self.lag, self.most_steps = 0.0, math.inf
        self.hazards: list[Value] = []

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
                try:
                    self._facts[pair] = self._derive(*pair)
                except Mixes as error:
                    self._facts[pair] = Fact(problem=str(error))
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
        facts, masks = [self._facts[each] for each in _operands(wide, narrow)], []
        if wide.kind == "given":
            facts, masks = facts[: len(wide.detail.masked)], facts[len(wide.detail.masked) :]
        # A count of the width does no harm until it is used, and may yet cancel.
        if problem := next(
            (each.problem for each in facts if each.problem and not each.number), None
        ):
            raise Mixes(problem)
        if wide.kind == "unsized":
            raise Mixes(f"has sizes that depend on its values, in `{wide.name}`")
        is_seeded = wide.kind == "state" or any(each.is_seeded for each in facts)
        moves = [
            self._overrun(m, wide, facts)
            for m in marks.moves(wide, narrow, [f.marks for f in facts])
        ]
        found = self._marks(wide, narrow, facts, moves, is_seeded)
        step = Step(wide, facts, moves, found, self._is_empty)
        if len(step.kept) + len(step.dropped) > MOST_AXES:
            raise Mixes.within(wide)
        if wide.kind == "given":
            return self._given(step, moves, found, masks)
        count = self._count(step, narrow)
        if count and not step.dropped:
            fills = {
                case_of(step.kept, places): _of_count(count, places, step)
                for places in step.places(step.kept)
            }
        elif wide.kind in ("constant", "range", "gradient"):
            fills = _of_source(step)
        else:
            terms = step.terms()
            fills = {case: step.reduced(each) for case, each in terms.items()}
            found, count = self._drop(step, narrow, moves, found, terms), _length(step, terms)
        if wide.op == "pad" and any(
            move.result and move.result.ahead == -math.inf for move in moves
        ):
            filler = facts[1].fills[()]._replace(is_real=False)
            fills = {case: x if is_valid(case) else filler for case, x in fills.items()}
        if any(each.problem for each in facts) and not (count or _ignores_width(step, fills)):
            raise Mixes(SIZES)
        if wide.op not in ("move", "where") and any(
            x.may_be_nan and not x.is_real for x in fills.values()
        ):
            self.hazards.append(wide)
        is_raw = wide.op in ("cast", "move") and facts[0].is_raw
        has_data = wide.kind in ("state", "random") or any(each.has_data for each in facts)
        problem = SIZES if count and count.has_width else None
        return Fact(tuple(found), problem, fills, count, is_seeded, is_raw, has_data)

    def _marks(
        self, wide: Value, narrow: Value, facts: list[Fact], moves: list[Move], is_seeded: bool
    ) -> list[Mark]:
        def new(axis: int, **more: Any) -> Mark:
            is_row = (wide.shape[axis], narrow.shape[axis]) == self._rows
            return Mark(axis, wide.shape[axis], 1, is_row, **more)

        varying = marks.varying(wide, narrow)
        if wide.is_stored and varying:
            fixed = math.prod(wide.shape) / math.prod(wide.shape[axis] for axis in varying)
            self.most_steps = min(self.most_steps, (_MOST_ENTRIES / fixed) ** (1 / len(varying)))
        if wide.kind == "random" and varying and wide.operands and not is_seeded:
            raise Mixes("draws noise from a fixed seed, which gives each shape its own")
        # Entries that depend on their place have all earlier steps for their past.
        placed = varying if wide.kind in ("constant", "range") else []
        placed += marks.cut_axes(wide, narrow, [each.marks for each in facts])
        found = [move.result for move in moves if move.result]
        found = marks.merged(
            [*found, *(new(axis, lag=math.inf, short=math.inf) for axis in placed)]
        )
        self.looks_back |= any(m.key is None and facts[m.operand].has_data for m in moves)
        for axis in (a for a in varying if not any(mark.axis == a for mark in found)):
            if wide.kind in ("given", "gradient"):
                is_moved = any(mark.is_moved for each in facts for mark in each.marks)
                found.append(
                    new(axis, is_moved=is_moved or bool(wide.detail and wide.detail.is_moved))
                )
            elif wide.kind in ("broadcast", "random"):
                found.append(new(axis, short=math.inf, is_blank=True))
            else:
                raise Mixes.within(wide)
        return found

    def _overrun(self, move: Move, value: Value, facts: list[Fact]) -> Move:
        """A window may pass a row's end, if the padding holds what it would find there alone."""
        if not (move.overruns and move.result and value.op in ("pad", "convolution")):
            return move
        beyond = bounds.hull(facts[1].fills.values()) if value.op == "pad" else bounds.between(0, 0)
        is_same = beyond.low == beyond.high and facts[0].pads_with(beyond.low)
        if not is_same or move.mark.is_row or move.mark.is_blank or move.mark.ahead > 0:
            return move
        self.mixes = True
        return move._replace(result=move.result._replace(ahead=-math.inf, lag=math.inf))

    def _count(self, step: Step, narrow: Value) -> Count | None:
        wide = step.value
        if wide.kind == "range" and step.kept and all(step.counts) and not step.counts[1].terms:  # type: ignore[union-attr]
            start, stride = step.counts
            return start.plus(Count({("step", step.kept[0]): 1}), stride.constant)  # type: ignore[union-attr]
        if wide.kind != "constant":
            return step.counted()
        common = tuple(slice(min(sizes)) for sizes in zip(wide.shape, narrow.shape, strict=True))
        a, b = wide.detail[(*common, ...)], narrow.detail[(*common, ...)]
        is_number = wide.detail.size == 1 and a.dtype.kind in "iuf" and math.isfinite(a.item())
        if ((a == b) | ((a != a) & (b != b))).all():  # A table may tell places, but not the width.
            return Count({}, a.item()) if is_number else None
        if is_number and self._pools_rows and a.item() * self._rows[1] == b.item() * self._rows[0]:
            return None
        for width, other in self._widths if is_number else ():
            if a.item() - b.item() == width - other:
                return Count({("width", width): 1}, a.item() - width)
        raise Mixes(SIZES)

    def _drop(
        self, step: Step, narrow: Value, moves: list[Move], found: list[Mark], terms: Any
    ) -> list[Mark]:
        """Raises unless padding changes nothing along the dropped axes. Gives the new marks."""
        value, gone = step.value, [move for move in moves if move.result is None]
        of_steps = [move for move in gone if not move.mark.is_row]
        if len(of_steps) < len(gone) and (step.kept or not self._pools_rows):
            raise Mixes.within(value)
        if not of_steps:
            return found
        if self._is_empty:
            self.hazards += [value] * (value.op == "gather")
            return found
        if any(move.mark.ahead > 0 for move in of_steps):
            raise Mixes(AHEAD)
        if self._picks_a_step(step, narrow, of_steps):
            self._mix([move.mark._replace(lag=math.inf) for move in of_steps])
            return found

        def ignores(is_left_out: Any) -> bool:
            for each in (each for case, each in terms.items() if is_valid(case)):
                present = [x for places, x in each if step.is_present(places)]
                left_out = (x for places, x in each if is_left_out(places))
                if not all(bounds.is_neutral(value.op, x, present) for x in left_out):
                    return False
            return True

        key, *others = step.dropped
        for query in (own for own in step.kept if own[1] == key[1] and not others):
            if ignores(lambda places, query=query: places[key] > places[query]):
                self.looks_back |= any(step.facts[move.operand].has_data for move in of_steps)
                return [
                    mark._replace(lag=math.inf, ahead=max(mark.ahead, 0))
                    if mark.key == query
                    else mark
                    for mark in found
                ]
        if not ignores(step.is_padded):
            raise Mixes.within(value)
        self._mix([move.mark for move in of_steps])
        self.lag = math.inf if value.op.startswith("arg") else self.lag  # It gives a position.
        return found

    def _picks_a_step(self, step: Step, narrow: Value, moves: list[Move]) -> bool:
        """Whether it takes each row's first step or, by its length, its last."""
        value, [(operand, mark, *_), *others] = step.value, moves
        if others or operand or mark.size != value.operands[0].shape[mark.axis]:
            return False
        if value.op != "gather":
            return marks.takes_first_step(value, narrow, 0, mark)
        last = Count({("length", mark.size): 1}, -1)
        is_only = sum(route is None for route in value.routes[0]) == 1
        return is_only and not mark.short and step.facts[1].number in (Count({}), last)

    def _mix(self, mixed: Sequence[Mark]) -> None:
        self.mixes, self.lag = True, max(self.lag, *(mark.lag for mark in mixed))

    def _given(self, step: Step, moves: list[Move], found: list[Mark], masks: list[Fact]) -> Fact:
        value, facts = step.value, step.facts
        given: Given = value.detail
        is_told = all(not mask.problem and mask.pads_with(0) for mask in masks)
        may_be_nan = any(x.may_be_nan for fact in facts for x in fact.fills.values())
        if any(fact.problem for fact in facts):
            raise Mixes(SIZES)
        for move in (move for move in moves if move.result is None):
            if not given.masked[move.operand] or (may_be_nan and given.is_declared):
                raise Mixes.within(value)
            if not is_told:
                raise Mixes("mixes steps, under a mask that may take padding for valid steps")
            if move.mark.ahead > 0:
                raise Mixes(AHEAD)
            self._mix([move.mark])
            self.is_declared, self.is_opaque = self.is_declared or given.is_declared, True
        self.reads_mask |= given.is_mask or given.length_of is not None
        is_raw = given.is_raw and all(fact.is_raw for fact in facts)
        padding = given.padding if is_told and given.is_raw == is_raw else None
        is_copied = given.is_input and self._padding == "a valid step" and "float" in value.dtype
        if given.is_input and self._padding != "as given":
            padding = None if is_copied or self._padding == "anything" else 0

        def entry(places: Any) -> Bounds:
            if is_copied or is_valid(tuple(places.values())):
                is_real = not (self._is_empty and step.dropped)
                return bounds.between(1, 1) if given.is_mask else Bounds(is_real=is_real)
            if padding is not None:
                return bounds.of_array(padding)._replace(is_real=False)
            operands = [step.operand(index, places) for index in range(len(facts))]
            is_real = bool(facts) and not step.dropped and all(x.is_real for x in operands)
            return Bounds(may_be_nan=may_be_nan, is_real=is_real)

        fills = {case_of(step.kept, places): entry(places) for places in step.places(step.kept)}
        # Nothing says where a layer that only declares its behaviour has a value.
        is_unread = given.is_unread and not step.dropped and self._padding != "as given"
        self.hazards += [value] * (is_unread and not all(x.is_real for x in fills.values()))
        count = None if given.length_of is None else Count({("length", given.length_of): 1})
        if count:
            fills = {
                case: x if not is_valid(case) else _of_count(count, {}, step)
                for case, x in fills.items()
            }
        has_data = not facts or any(fact.has_data for fact in facts)
        return Fact(tuple(found), None, fills, count, given.is_seed, is_raw, has_data)


def _of_count(count: Count, places: Any, step: Step) -> Bounds:
    """Only a count of valid positions, in a row with steps, is one that a row alone has too."""
    is_real = is_valid(tuple(places.values())) and not (step.is_empty and count.terms)
    return count.bounds(places, step.is_empty)._replace(is_real=is_real)


def _of_source(step: Step) -> dict[Case, Bounds]:
    value, all_cases = step.value, [tuple(each.values()) for each in step.places(step.kept)]
    if value.kind == "constant":
        return {case: of_constant(value.detail, step.kept, case) for case in all_cases}
    padded = bounds.between(0, 0) if value.kind == "gradient" else Bounds()
    return {
        case: Bounds() if is_valid(case) else padded._replace(is_real=False) for case in all_cases
    }


def _length(step: Step, terms: Any) -> Count | None:
    """The count of a sum of a mask."""
    if step.value.op != "total" or len(step.dropped) != 1 or step.entries != step.dropped[0][1]:
        return None
    pairs = (pair for each in terms.values() for pair in each)
    is_mask = all(x.is_always(not step.is_padded(places)) for places, x in pairs)
    return Count({("length", step.entries): 1}) if is_mask else None


def _ignores_width(step: Step, fills: dict[Case, Bounds]) -> bool:
    """Whether a comparison with the width cancels it, or has the same result at any width."""
    whole = bounds.hull(fills.values())
    return bool(step.difference and (not step.difference.has_width or whole.low == whole.high))


def _alike(wide: Value, narrow: Value) -> bool:
    def form(x: Value) -> tuple[object, ...]:
        return x.name, len(x.shape), [len(each.shape) for each in x.operands], x.settings

    return form(wide) == form(narrow)


def _operands(wide: Value, narrow: Value) -> list[tuple[Value, Value]]:
    return list(zip(wide.operands, narrow.operands, strict=True))
