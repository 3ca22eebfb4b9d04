"""Reads what a loss that a layer adds is a mean over, so that its batches can be weighed."""

import functools
from typing import Any, Literal

import numpy as np

from keras_varlen._backend.programs.values import Value
from keras_varlen._reading.tracing import Call, Trace, trace

Over = int | Literal["rows", "nothing", "unknown"]
"""A number is the axis of time whose valid steps it divides by. A sum is over `"nothing"`. It is
`"unknown"` if it divides by other steps, or adds such a mean to another kind. Whatever else
depends on the batch is over its `"rows"`, which is how Keras reports any loss."""

_WIDTHS = 12, 64, 1024, 20_480  # The first that leaves steps after all strides is read.
_LINEAR = "add", "copy", "product", "quotient", "reshape", "sum"


def added_losses(call: Call, training: bool) -> list[tuple[Any, Over]]:
    """Each loss that a call adds, as the operation that adds it and what it is over.

    It is empty for a call that cannot be traced.
    """
    own = {time: spec.shape[axis] for spec in call.specs for axis, time in spec.time_axes.items()}
    fixed = [own.get(time) or width for time, width in enumerate(call.widths(_WIDTHS[0]))]
    for widths in (fixed, *map(call.widths, filter(call.may_need, _WIDTHS[1:]))):
        if isinstance(wide := trace(call, 5, widths, training), Trace) and not wide.is_thin:
            narrow = trace(call, 3, widths, training) if wide.added else None
            return _divisors(wide, narrow) if isinstance(narrow, Trace) else []
    return []


def _masks(value: Value, widths: list[int]) -> set[Over]:
    """The axes of the masks that a value is computed from, if it is from nothing else."""
    found: set[Over] = set()
    pending, seen = [value], {value}
    for each in pending:
        if each.kind == "given" and (each.detail.is_mask or each.detail.length_of):
            sizes = each.shape[-1:] if len(each.shape) > 1 else widths
            is_known = len(sizes) == 1 and sizes[0] in widths
            found.add(widths.index(sizes[0]) if is_known else "unknown")
        elif each.kind in ("given", "random", "state"):
            return set()
        else:
            pending += set(each.operands) - seen
            seen.update(each.operands)
    return found


def _divisors(wide: Trace, narrow: Trace) -> list[tuple[Any, Over]]:
    @functools.cache
    def over(value: Value, other: Value) -> Over | None:
        """None for a number that is the same in any batch."""
        if tuple(value.shape) != tuple(other.shape):
            return "nothing"  # Keras adds its entries up.
        if value.kind == "constant":
            return None if np.array_equal(value.detail, other.detail) else "rows"
        pairs = list(zip(value.operands, other.operands, strict=False))
        if any(tuple(a.shape) != tuple(b.shape) for a, b in pairs):  # The rows end here.
            found = _masks(value, wide.widths) or {"nothing" if value.kind == "sum" else "rows"}
        else:
            found = {each for pair in pairs if (each := over(*pair)) is not None}
        steps = found - {"rows", "nothing"}
        if len(steps) > 1 or (steps and value.kind == "add" and len(found) > 1):
            return "unknown"
        if steps or not found:
            return next(iter(steps), None)
        return "nothing" if found == {"nothing"} and value.kind in _LINEAR else "rows"

    pairs = zip(wide.added, narrow.added, strict=False)
    found = ((adder, over(value, other)) for (adder, value), (_, other) in pairs)
    return [(adder, "nothing" if each is None else each) for adder, each in found]
