"""The terms of each entry of a result, and whether those of the padding can change it."""

import math
from collections.abc import Callable, Sequence

from keras_varlen._backend.programs.values import Value
from keras_varlen._reading import bounds, marks
from keras_varlen._reading.bounds import Bounds
from keras_varlen._reading.cases import FIRST, PADDED, Case, Count, case_of, is_valid
from keras_varlen._reading.facts import Operation, Places, is_exponential
from keras_varlen._reading.marks import Key


class Reduction:
    """An operation that drops no axis of steps is one too, with one kind of term in each case."""

    def __init__(self, operation: Operation) -> None:
        self._operation, self._value = operation, operation.value
        self._kept, self._dropped = operation.kept, operation.dropped
        self._terms: dict[Case, list[tuple[Places, Bounds]]] = {}
        for places in operation.places([*self._kept, *self._dropped]):
            own = self._terms.setdefault(case_of(self._kept, places), [])
            own.append((places, operation.term(places)))

    def fills(self) -> dict[Case, Bounds]:
        return {case: self._reduced(terms) for case, terms in self._terms.items()}

    def length(self) -> Count | None:
        """The count that it gives, if it is the sum of a mask."""
        if self._value.op != "total" or [size for _, size, _ in self._dropped] != [self._entries]:
            return None
        terms = [term for each in self._terms.values() for term in each]
        [key], kind = self._dropped, "length"
        for places, x in terms:
            if not x.is_always(places[key] < PADDED):
                if not (0 <= places[key] < PADDED and (x.low, x.high) == (0, 1)):
                    return None
                kind = "some"
        return Count({(kind, self._entries): 1})

    def ignores_padding(self) -> bool:
        return self._ignores(self._is_padded)

    def query(self) -> Key | None:
        """The axis of the result whose steps ignore all later ones, if there is one."""
        key, *others = self._dropped
        for own in (own for own in self._kept if own[1] == key[1] and not others):
            if self._ignores(lambda places, own=own: places[key] > places[own]):  # type: ignore[misc]
                return own
        return None

    def picks_a_step(self, narrow: Value) -> bool:
        """Whether it takes each row's first step or, by its length, its last."""
        value, moves = self._value, self._operation.moves
        (operand, mark, *_), *others = (x for x in moves if x.result is None and not x.mark.is_row)
        if others or operand or mark.size != value.operands[0].shape[mark.axis]:
            return False
        if value.op != "gather":
            return marks.takes_first_step(value, narrow, 0, mark)
        ends = Count({}), *(Count({(kind, mark.size): 1}, -1) for kind in ("length", "some"))
        is_only = sum(route is None for route in value.routes[0]) == 1
        return is_only and not mark.short and self._operation.facts[1].number in ends

    def _ignores(self, is_left_out: Callable[[Places], bool]) -> bool:
        for terms in (terms for case, terms in self._terms.items() if is_valid(case)):
            present = [x for places, x in terms if self._is_present(places)]
            left_out = (x for places, x in terms if is_left_out(places))
            if not all(bounds.is_neutral(self._value.op, x, present) for x in left_out):
                return False
        return True

    def _reduced(self, terms: Sequence[tuple[Places, Bounds]]) -> Bounds:
        op, is_empty = self._value.op, self._operation.is_empty
        if op not in bounds.REDUCTIONS or (op == "total" and self._entries == 1):
            picks = op in ("move", "gather") and not is_empty
            return bounds.hull(x for places, x in terms if not (picks and self._is_padded(places)))
        present = [x for places, x in terms if self._is_present(places)]
        found = bounds.reduced(op, [x for _, x in terms], present)
        if (
            op == "total"
            and len(self._value.operands) == 1
            and is_exponential(*self._value.operands)
        ):
            found = found._replace(low=1, least=1, most=1)
        is_real = all(
            bounds.is_neutral(op, x, present) if self._is_padded(places) else x.is_real
            for places, x in terms
        )
        if is_empty:  # Where rows meet, some other row has steps.
            pools = any(x.result is None and x.mark.is_row for x in self._operation.moves)
            is_real = pools or (is_real and not self._dropped)
        return found._replace(is_real=is_real)

    def _is_present(self, places: Places) -> bool:
        """Whether a term surely occurs: a step's own, or else the first of a row."""
        is_empty = self._operation.is_empty

        def is_so(key: Key) -> bool:
            own = [places[other] for other in self._kept if other[1] == key[1]]
            return places[key] in (*own, FIRST) or (is_empty and not own and places[key] == PADDED)

        return all(map(is_so, self._dropped))

    def _is_padded(self, places: Places) -> bool:
        return any(places[key] >= PADDED for key in self._dropped)

    @property
    def _entries(self) -> int:
        """The number of terms of each entry."""
        pairs = zip(self._value.operands[0].shape, self._value.routes[0], strict=True)
        return math.prod(size for size, route in pairs if route is None)
