"""Walks a trace backwards, to find of which values a chunk's results need only the chunk's steps.

    softmax(q @ transpose(k)) @ v       the chunk's steps, on axis 1
    q @ transpose(k)                    the chunk's queries, with all keys
    q                                   the chunk's steps
    k, v                                all steps

Any operation that does not keep an axis in place needs all of it, so the answer errs only upwards.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from keras_varlen._backend.programs.values import Value


class Need(NamedTuple):
    """The entries whose step is one of their row's chunk. With no `step`, all entries.

    Both fields are strides in memory, which a reshape leaves as they are.
    """

    row: int | None = None
    step: int | None = None

    @classmethod
    def along(cls, value: Value, axis: int = 1) -> "Need":
        return cls(math.prod(value.shape[1:]), math.prod(value.shape[axis + 1 :]))

    def joined(self, other: "Need") -> "Need":
        return Need(*(a if a == b else None for a, b in zip(self, other, strict=True)))


class Walk:
    """What the `roots` need, in a trace of these `sizes`: its rows and its width.

    Attributes:
        needs: For each value that is needed at all.
        knows_places: Whether a root may depend on where its steps are, or on other steps.
    """

    def __init__(
        self,
        sizes: tuple[int, int],
        roots: Iterable[tuple[Value, Need]],
        passed_on: Callable[[Value, Need], Need | None],
    ) -> None:
        """`passed_on` says what of a value must be computed, or with None that it is given."""
        self._sizes, pending = sizes, list(roots)
        self.needs: dict[Value, Need] = {}
        self.knows_places = False
        while pending:
            value, need = pending.pop()
            if (old := self.needs.get(value)) is not None:
                self.knows_places |= old.step != need.step
                need = need.joined(old)
            self.needs[value] = need
            if need != old and (own := passed_on(value, need)) is not None:
                found = [self._of_operand(value, own, n) for n in range(len(value.operands))]
                is_source = own.step is not None and all(each.step is None for each in found)
                self.knows_places |= is_source and value.kind != "broadcast"
                pending += zip(value.operands, found, strict=True)

    def axis(self, value: Value) -> int | None:
        """The axis of steps alone on which the chunk is needed, if axis 0 has the rows."""
        need, (rows, width) = self.needs.get(value, Need()), self._sizes
        axis = _axis_of(value.shape, need.step, width)
        if not axis or value.shape[axis] != width:
            return None
        return axis if value.shape[0] == rows and need.row == Need.along(value).row else None

    def _of_operand(self, value: Value, need: Need, index: int) -> Need:
        if value.kind == "reshape":
            return need
        x, routes = value.operands[index], list(value.routes[index])

        def carried(stride: int | None, size: int) -> int | None:
            axis = _axis_of(value.shape, stride, size)
            if stride is None or axis is None or axis not in routes:
                return None
            own = routes.index(axis)
            inner = stride // math.prod(value.shape[axis + 1 :])
            is_same = x.shape[own] == value.shape[axis]
            return inner * math.prod(x.shape[own + 1 :]) if is_same else None

        return Need(*map(carried, need, self._sizes))


def _axis_of(shape: Sequence[int], stride: int | None, size: int) -> int | None:
    """The axis within which so many entries of this stride lie."""
    for axis in range(len(shape)) if stride and all(shape) else ():
        below, span = math.prod(shape[axis + 1 :]), math.prod(shape[axis:])
        if stride and stride % below == 0 and span % (stride * size) == 0:
            return axis
    return None
