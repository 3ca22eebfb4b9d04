"""Follows rows and steps through two traces of one call, which differ only in their sizes.

It proves that each valid entry of a value is that of its row alone. `marks.py` says which steps an
entry reads. Where an operation drops an axis of steps, `facts.py` says what the padding holds by
then, and whether that changes the result:

    m                          1 at valid steps, 0 in the padding
    where(m, x, -1e9)          anything, then about -1e9
    max(that, axis=1)          proved
    max(x * m, axis=1)         a problem, as zeros may exceed all valid steps

If the same holds of each key after its query, the operation is causal. Any other difference
between the traces is a problem too, since there the call uses a size as a number.
"""

import functools
import math
from typing import Any

import numpy as np

from keras_varlen._backend.programs.values import Value, behind
from keras_varlen._reading import bounds, marks
from keras_varlen._reading.bounds import Bounds
from keras_varlen._reading.facts import FIRST, Count, Fact, KeyedCase, Operation, is_valid
from keras_varlen._reading.marks import AHEAD, SIZES, Mark, Mixes, Move
from keras_varlen._reading.reading import Padding
from keras_varlen._reading.tracing import Trace

Pair = tuple[Value, Value]  # One value in the wider trace and in the narrower
_MOST_AXES = 4  # Of steps, in one operation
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
        self._facts: dict[Pair, Fact] = {}
        self.mixes = self.is_declared = self.is_opaque = self.reads_mask = self.looks_back = False
        self.lag, self.most_steps = 0.0, math.inf
        self.hazards: list[Value] = []

    def fact(self, wide: Value, narrow: Value) -> Fact:
        """What is known of a value, given as it is in the wider trace and in the narrower."""

        def unknown(pair: Pair) -> list[Pair]:
            return [each for each in operands(*pair) if each not in self._facts]

        for pair in () if (wide, narrow) in self._facts else behind([(wide, narrow)], unknown):
            try:
                self._facts[pair] = self._derive(*pair)
            except Mixes as error:
                self._facts[pair] = Fact(problem=str(error))
        return self._facts[wide, narrow]

    def _derive(self, wide: Value, narrow: Value) -> Fact:
        if not _alike(wide, narrow):
            raise Mixes(SIZES)
        facts, masks = [self._facts[each] for each in operands(wide, narrow)], []
        if wide.kind == "given":
            facts, masks = facts[: len(wide.detail.masked)], facts[len(wide.detail.masked) :]
        # A count of the width does no harm until it is used, and may yet cancel.
        if problems := [each.problem for each in facts if each.problem and not each.number]:
            raise Mixes(problems[0])
        if wide.kind == "unsized":
            raise Mixes(f"has sizes that depend on its values, in `{wide.name}`")
        is_seeded = wide.kind == "state" or any(each.is_seeded for each in facts)
        moves = [
            self._overrun(move, wide, facts)
            for index, fact in enumerate(facts)
            for move in marks.moves(wide, narrow, index, fact.marks)
        ]
        found = self._marks(wide, narrow, facts, moves, is_seeded)
        operation = Operation(wide, facts, moves, found, self._is_empty)
        if len(operation.kept) + len(operation.dropped) > _MOST_AXES:
            raise Mixes.within(wide)
        if wide.kind == "given":
            return self._given(operation, found, masks)
        count = self._constant(wide, narrow) if wide.kind == "constant" else operation.counted()
        if count:
            fills = operation.each_case(functools.partial(operation.of_count, count))
        elif wide.kind in ("constant", "range", "gradient"):
            fills = operation.each_case(functools.partial(_source_entry, wide))
        else:
            fills, count = operation.fills(), operation.length()
            found = self._drop(operation, found)
        # A comparison with the width may cancel it, or have the same result at any width.
        whole, difference = bounds.hull(fills.values()), operation.difference
        ignores_width = difference and (not difference.has_width or whole.low == whole.high)
        if any(each.problem for each in facts) and not (count or ignores_width):
            raise Mixes(SIZES)
        is_raw = wide.op in ("cast", "move") and facts[0].is_raw
        has_data = wide.kind in ("state", "random") or any(each.has_data for each in facts)
        problem = SIZES if count and count.has_width else None
        fact = Fact(tuple(found), problem, fills, count, is_seeded, is_raw, has_data)
        # No gradient flows to positions, so their NaN does harm only once it meets data.
        self.hazards += [wide] * (fact.may_be_nan and has_data and wide.op not in ("move", "where"))
        return fact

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
        carried = [move.result for move in moves if move.result]
        found = marks.merged(carried + [new(a, lag=math.inf, short=math.inf) for a in placed])
        self.looks_back |= any(m.key is None and facts[m.operand].has_data for m in moves)
        for axis in (a for a in varying if not any(mark.axis == a for mark in found)):
            if wide.kind in ("given", "gradient"):
                sources = [wide.detail, *(mark for each in facts for mark in each.marks)]
                found.append(new(axis, is_moved=any(x and x.is_moved for x in sources)))
            elif wide.kind in ("broadcast", "random"):
                found.append(new(axis, short=math.inf, is_blank=True))
            else:
                raise Mixes.within(wide)
        return found

    def _overrun(self, move: Move, value: Value, facts: list[Fact]) -> Move:
        """A window may pass a row's end, if the padding holds what it would find there alone."""
        if not (move.overruns and move.result and value.op in ("pad", "convolution")):
            return move
        beyond = facts[1].whole if value.op == "pad" else bounds.between(0, 0)
        is_same = beyond.low == beyond.high and facts[0].pads_with(beyond.low)
        if not is_same or move.mark.is_row or move.mark.is_blank or move.mark.ahead > 0:
            return move
        self.mixes = True
        return move._replace(result=move.result._replace(ahead=-math.inf, lag=math.inf))

    def _constant(self, wide: Value, narrow: Value) -> Count | None:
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

    def _drop(self, operation: Operation, found: list[Mark]) -> list[Mark]:
        """Raises unless padding changes nothing along the dropped axes. Gives the new marks."""
        value, drops = operation.value, operation.drops
        if operation.drops_rows and (operation.kept or not self._pools_rows):
            raise Mixes.within(value)
        if not drops or self._is_empty:
            self.hazards += [value] * (bool(drops) and value.op == "gather")
            return found
        if any(move.mark.ahead > 0 for move in drops):
            raise Mixes(AHEAD)
        picks = operation.picks_a_step()
        if not picks and (query := operation.query()):
            self.looks_back |= any(operation.facts[move.operand].has_data for move in drops)
            return [
                mark._replace(lag=math.inf, ahead=max(mark.ahead, 0)) if mark.key == query else mark
                for mark in found
            ]
        if not (picks or operation.ignores()):
            raise Mixes.within(value)
        is_placed = picks or value.op.startswith("arg")
        self._mix(math.inf if is_placed else max(move.mark.lag for move in drops))
        return found

    def _mix(self, lag: float) -> None:
        self.mixes, self.lag = True, max(self.lag, lag)

    def _given(self, operation: Operation, found: list[Mark], masks: list[Fact]) -> Fact:
        """For an input, or the result of a stand-in."""
        value, facts, given = operation.value, operation.facts, operation.value.detail
        is_told = all(not mask.problem and mask.pads_with(0) for mask in masks)
        reads_nan = any(fact.may_be_nan for fact in facts)
        if any(fact.problem for fact in facts):
            raise Mixes(SIZES)
        for move in (move for move in operation.moves if move.result is None):
            if not given.masked[move.operand] or (given.is_declared and reads_nan):
                raise Mixes.within(value)
            if not is_told:
                raise Mixes("mixes steps, under a mask that may take padding for valid steps")
            if move.mark.ahead > 0:
                raise Mixes(AHEAD)
            self._mix(move.mark.lag)
            self.is_declared, self.is_opaque = self.is_declared or given.is_declared, True
        self.reads_mask |= given.is_mask or given.length_of is not None

        is_raw = given.is_raw and all(fact.is_raw for fact in facts)
        padding = given.padding if is_told and given.is_raw == is_raw else None
        chosen = self._padding if given.is_input else "as given"
        is_copied = chosen == "a valid step" and "float" in value.dtype
        if chosen != "as given":
            padding = None if is_copied or chosen == "anything" else 0
        count = None if given.length_of is None else Count({("length", given.length_of): 1})

        def entry(places: KeyedCase) -> Bounds:
            if is_copied or is_valid(places.values()):
                if given.has_holes and set(places.values()) != {FIRST}:
                    return bounds.between(0, 1)
                if count or given.is_mask:
                    return operation.of_count(count or Count({}, 1), places)
                return Bounds(is_real=not (self._is_empty and operation.dropped))
            if padding is not None:
                return bounds.of_array(padding)._replace(is_real=False)
            read = [operation.operand(index, places) for index in range(len(facts))]
            is_real = bool(facts) and not operation.dropped and all(x.is_real for x in read)
            return Bounds(may_be_nan=reads_nan, is_real=is_real)

        fills, has_data = operation.each_case(entry), not facts or any(x.has_data for x in facts)
        # Nothing says where a layer that only declares its behaviour has a value.
        is_unread = given.is_unread and not operation.dropped and self._padding != "as given"
        self.hazards += [value] * (is_unread and not all(x.is_real for x in fills.values()))
        return Fact(tuple(found), None, fills, count, given.is_seed, is_raw, has_data)


def _source_entry(value: Value, places: KeyedCase) -> Bounds:
    """What a constant, a range or a gradient holds."""
    found, is_real = Bounds(), is_valid(places.values())
    if value.kind == "gradient" and not is_real:
        found = bounds.between(0, 0)
    if value.kind == "constant":
        array, keys = value.detail, list(places)
        if len(keys) == 2 and keys[0][1] == keys[1][1]:  # It may be a triangle.
            a, b = np.indices((keys[0][1],) * 2, sparse=True)
            half = np.sign(a - b) == np.sign(places[keys[0]] - places[keys[1]])
            array = np.moveaxis(array, (keys[0][0], keys[1][0]), (0, 1))[half]
        found = bounds.of_array(array)
    return found._replace(is_real=is_real)


def _alike(wide: Value, narrow: Value) -> bool:
    def form(x: Value) -> tuple[object, ...]:
        return x.name, len(x.shape), [len(each.shape) for each in x.operands], x.settings

    return form(wide) == form(narrow)


def operands(wide: Value, narrow: Value) -> list[Pair]:
    """Those of one operation in both traces. There are none if the traces differ there."""
    return list(zip(wide.operands, narrow.operands, strict=True)) if _alike(wide, narrow) else []
