"""Reads whether a loss or a penalty is a sum or a mean, and over what."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from keras_varlen._backend.programs.values import Value, behind
from keras_varlen._backend.types import Tensor
from keras_varlen._core import pure
from keras_varlen._reading.flow import Flow, operands
from keras_varlen._reading.tracing import Call, Spec, Trace, trace, widening

Over = int | Literal["rows", "nothing", "unknown"]
"""A number is the axis of time whose valid steps it divides by. A sum is over `"nothing"`. It is
`"unknown"` if it divides by other steps, or adds such a mean to another kind. Whatever else
depends on the batch is over its `"rows"`, which is how Keras reports any loss."""

_LINEAR = "add", "copy", "product", "quotient", "reshape", "sum"


def adds_up(function: Callable[[Tensor], Tensor], spec: Spec) -> bool:
    """Whether a function of a batch is the sum of its values on each step of each row."""
    specs = [spec._replace(mask_rank=0, is_zeroed=False)]
    return is_linear(Call(lambda x, _: function(*x), specs), "sum")


def is_linear(call: Call, reduction: Literal["sum", "mean"]) -> bool:
    """Whether a call's result is linear in such reductions of a term for each step alone."""
    sizes = (131, [1009, 67]), (2, [3, 4])
    a, b = pure.outside_traces(lambda: [trace(call, *size, False) for size in sizes])
    if not (isinstance(a, Trace) and isinstance(b, Trace)):
        return False
    flow, is_mean = Flow(a, b), reduction == "mean"

    def holds(wide: Value, narrow: Value) -> bool:
        fact, pairs = flow.fact(wide, narrow), operands(wide, narrow)
        if not fact.problem:  # In a sum, a term that lacks an axis would count once for a batch.
            is_zero = wide.kind == "constant" and not wide.detail.any()
            is_term = is_mean or is_zero or len(fact.marks) > len(call.specs[0].axes)
            return is_term and not any(mark.lag or mark.ahead for mark in fact.marks)
        if is_mean and (terms := _averaged(wide)) and (others := _averaged(narrow)):
            return holds(terms, others)
        if wide.kind in ("product", "quotient"):
            rest = [each for each in pairs if flow.fact(*each)[:2] != ((), None)]
            is_scaled = len(rest) == 1 and (wide.kind == "product" or rest == pairs[:1])
            return is_scaled and holds(*rest[0])
        is_allowed = wide.kind in _LINEAR and not (is_mean and wide.kind == "sum")
        return is_allowed and bool(pairs) and all(holds(*each) for each in pairs)

    has_rows = bool(a.outputs[0].shape)
    return (has_rows or not is_mean) and holds(a.outputs[0], b.outputs[0])


def _averaged(value: Value) -> Value | None:
    """What a value is the mean of. JAX divides a sum."""
    if value.name.lower() == "mean":
        return value.operands[0]
    if value.kind != "quotient" or value.operands[0].kind != "sum":
        return None
    total, count = value.operands
    terms = total.operands[0]
    is_count = count.kind == "constant" and not count.shape
    fits = is_count and count.detail * math.prod(total.shape) == math.prod(terms.shape)
    return terms if fits else None


def added_losses(call: Call, training: bool) -> list[tuple[Any, Over | None]]:
    """Each loss that a call adds, as the operation that adds it and what it is over.

    A loss that is the same in any batch is over None. A call that cannot be traced has none.
    """
    wide = next((each for each in widening(call, training) if not each.is_thin), None)
    narrow = trace(call, 3, wide.widths, training) if wide and wide.added else None
    return _divisors(wide, narrow) if wide and isinstance(narrow, Trace) else []


def _masks(value: Value, widths: list[int]) -> set[Over]:
    """The axes of the masks that a value is computed from, if it is from nothing else."""
    found: set[Over] = set()
    for each in behind([value], lambda x: () if x.kind == "given" else x.operands):
        if each.kind == "given" and (each.detail.is_mask or each.detail.length_of):
            sizes = each.shape[-1:] if len(each.shape) > 1 else widths
            is_known = len(sizes) == 1 and sizes[0] in widths
            found.add(widths.index(sizes[0]) if is_known else "unknown")
        elif each.kind in ("given", "random", "state"):
            return set()
    return found


def _divisors(wide: Trace, narrow: Trace) -> list[tuple[Any, Over | None]]:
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
    return [(adder, over(value, other)) for (adder, value), (_, other) in pairs]
