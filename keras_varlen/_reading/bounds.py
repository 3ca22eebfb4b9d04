"""What a group of entries may hold, and what an operation makes of that.

Data may be any finite numbers. The one assumption is that they are small beside a constant of
`_HUGE` or more, as a mask of -1e9 before a softmax presumes too. So the bounds of `x - 1e9` say
"anything", and its offset says "about -1e9".
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

INF = math.inf
_HUGE = 5e3
_TINY = 1e-30  # Stands for "above zero".
_LARGEST = {"float16": 65_504.0, "bfloat16": 3.39e38, "float32": 3.41e38}


class Bounds(NamedTuple):
    low: float = -INF  # An infinite end means that there is no bound, and not that it is reached.
    high: float = INF
    least: float = 0  # The offset's ends. If one is infinite, so may the entries be.
    most: float = 0
    may_be_nan: bool = False
    is_real: bool = True  # Whether a row alone computes these values too

    def is_always(self, value: float) -> bool:
        return self.low == self.high == value and not self.may_be_nan

    @property
    def may_be_zero(self) -> bool:
        return self.low <= 0 <= self.high

    @property
    def may_be_infinite(self) -> bool:
        return self.least == -INF or self.most == INF


def between(low: float, high: float) -> Bounds:
    if math.isfinite(low) and math.isfinite(high):
        return Bounds(low, high, low, high)
    middle = min(max(0, low), high)
    return Bounds(low, high, middle, middle)


def of_array(array: Any) -> Bounds:
    array = np.asarray(array)
    if not array.size or array.dtype.kind in "OSUc" or array.dtype.names:
        return Bounds()
    low, high = float(array.min()), float(array.max())
    return Bounds(may_be_nan=True) if math.isnan(low) else Bounds(low, high, low, high)


def hull(parts: Iterable[Bounds]) -> Bounds:
    low, high, least, most, nans, reals = zip(*parts, strict=True)
    return Bounds(min(low), max(high), min(least), max(most), any(nans), all(reals))


def is_singular(op: str, operands: Sequence[Bounds]) -> bool:
    """Whether an elementwise operation, or its derivative, may have no value there."""
    x = operands[0]
    if op in ("div", "mod", "floordiv", "floordivide", "reciprocal"):
        return not operands[-1].is_real and operands[-1].may_be_zero
    if op == "pow" and operands[1].low == operands[1].high and operands[1].low % 1 == 0:
        return not x.is_real and operands[1].low < 0 and x.may_be_zero
    if op in ("log", "pow", "rsqrt", "sqrt", "log1p"):
        return not x.is_real and x.low <= -(op == "log1p")
    return op in _SINGULAR and not all(each.is_real for each in operands)


def compared(op: str, difference: Bounds) -> Bounds:
    """The result of a comparison, from what its left side less its right may be."""
    low, high = difference[:2]
    signs = [sign for sign, may in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if may]
    found = [getattr(operator, op)(sign, 0) for sign in signs]
    found += [op == "ne"] * difference.may_be_nan
    return between(min(found, default=0), max(found, default=1))


def applied(op: str, operands: Sequence[Bounds], dtype: str) -> Bounds:
    """The result of an elementwise operation."""
    if op == "where" and len(operands) == 3:
        test, yes, no = operands
        taken = [yes] * (not test.is_always(0)) + [no] * test.may_be_zero
        return hull(taken)._replace(is_real=all(each.is_real for each in (test, *taken)))
    found = _arithmetic(op, operands, dtype)
    if "float" not in dtype:
        found = between(float(np.floor(found.low)), float(np.ceil(found.high)))
    largest = _LARGEST.get(dtype, INF)
    least, most = (x if abs(x) <= largest else math.copysign(INF, x) for x in found[2:4])
    is_real = all(each.is_real for each in operands)
    is_kept = "float" in dtype and (found.may_be_nan or any(x.may_be_nan for x in operands))
    may_be_nan = (is_kept or is_singular(op, operands)) and not is_real
    return Bounds(found.low, found.high, least, most, may_be_nan, is_real)


def reduced(op: str, terms: Sequence[Bounds], present: Sequence[Bounds]) -> Bounds:
    """The result for any number of the `terms`, of which those that are `present` surely occur."""
    whole = hull(terms)
    if op == "least":
        return _negated(reduced("greatest", [*map(_negated, terms)], [*map(_negated, present)]))
    if op == "greatest" and present:
        return whole._replace(low=max(x.low for x in present), least=max(x.least for x in present))
    if op == "total":
        low = max((x.low for x in present), default=0) if whole.low >= 0 else -INF
        found = between(low, 0 if whole.high <= 0 else INF)
        found = found._replace(least=whole.least, most=whole.most) if _is_huge(whole) else found
    elif op == "product" and 0 <= whole.low <= whole.high <= 1:
        found = between(0, 1)
    else:
        found = whole if op == "greatest" else between(0 if op.startswith("arg") else -INF, INF)
    return found._replace(may_be_nan=whole.may_be_nan, is_real=whole.is_real)


def is_neutral(op: str, term: Bounds, present: Sequence[Bounds]) -> bool:
    """Whether such terms cannot change a reduction in which the `present` ones occur."""
    if op in ("least", "argmin"):
        return is_neutral("greatest", _negated(term), list(map(_negated, present)))
    if op in ("greatest", "argmax"):
        is_below = (term.high <= x.low or term.most <= x.least - _HUGE for x in present)
        return not term.may_be_nan and any(is_below)
    return op in ("total", "product") and term.is_always(op == "product")


def _is_huge(x: Bounds) -> bool:
    return x.least <= -_HUGE or x.most >= _HUGE


def _negated(x: Bounds) -> Bounds:
    return x._replace(low=-x.high, high=-x.low, least=-x.most, most=-x.least)


def _sum(a: Bounds, b: Bounds) -> Bounds:
    ends = [x + y for x, y in zip(a[:4], b[:4], strict=True)]
    ends = [(-INF, INF)[index % 2] if math.isnan(x) else x for index, x in enumerate(ends)]
    cancels = -a.least == b.most == INF or a.most == -b.least == INF
    return Bounds(ends[0], ends[1], ends[2], ends[3], cancels or a.may_be_nan or b.may_be_nan)


def _product(a: Bounds, b: Bounds) -> Bounds:
    def ends(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float]:
        found = [x * y if x and y else 0 for x in xs for y in ys]
        return min(found), max(found)

    (low, high), (least, most) = ends(a[:2], b[:2]), ends(a[2:4], b[2:4])
    for x, y in ((a, b), (b, a)):
        if _is_huge(x) and not math.isfinite(y.low - y.high):  # Data scale the offset.
            size = max(-x.least, x.most)
            least, most = min(least, max(low, -size)), max(most, min(high, size))
    is_lost = (a.may_be_infinite and b.may_be_zero) or (b.may_be_infinite and a.may_be_zero)
    return Bounds(low, high, least, most, is_lost)


def _inverse(x: Bounds) -> Bounds:
    if x.may_be_zero:  # Either `is_singular` says so, or a row alone has the same divisor.
        return between(0 if x.low >= 0 else -INF, INF)
    return between(1 / x.high, 1 / x.low if x.low > _TINY or x.high < 0 else INF)


def _arithmetic(op: str, operands: Sequence[Bounds], dtype: str) -> Bounds:
    x, y = operands[0], operands[-1]
    if op in COMPARISONS:
        return compared(op, _sum(x, _negated(y)))
    if dtype == "bool" and op in ("cast", "not", "add"):
        return compared("eq" if op == "not" else "ne", functools.reduce(_sum, operands))
    if op in ("and", "or") and all(each.low >= 0 and each.high <= 1 for each in operands):
        op = "min" if op == "and" else "max"
    if op == "and" and any(each.is_always(0) for each in operands):
        return between(0, 0)
    if op == "pow" and y.low == y.high and y.low in (2, 4):
        op, operands = "square", [x] if y.low == 2 else [_arithmetic("square", [x], dtype)]
    match op, operands:
        case "cast", [x]:
            return x
        case "add", _:
            return functools.reduce(_sum, operands)
        case "sub", [x, y]:
            return _sum(x, _negated(y))
        case "neg", [x]:
            return _negated(x)
        case "mul" | "mulnonan", [x, y]:
            return _product(x, y)
        case "div" | "divnonan", [x, y]:
            return _product(x, _inverse(y))
        case "max" | "min", [x, y]:
            return reduced("greatest" if op == "max" else "least", operands, operands)
        case "relu", [x]:
            return reduced("greatest", [x, between(0, 0)], [x, between(0, 0)])
        case "abs" | "square", [x]:
            size = reduced("greatest", [x, _negated(x)], [x, _negated(x), between(0, 0)])
            return size if op == "abs" else _product(size, size)._replace(may_be_nan=False)
        case "exp", [x]:
            if x.most <= -_HUGE:
                return between(0, 0)
            found = between(_TINY if x.least > -80 else 0, math.exp(x.high) if x.high < 80 else INF)
            return found._replace(most=INF) if x.most >= _HUGE else found
        case "isfinite", [x] if not (x.may_be_infinite or x.may_be_nan):
            return between(1, 1)
        case _, [x] if op in _RISING:
            low = max(x.low, 0) if op in ("log", "sqrt") else x.low
            with np.errstate(all="ignore"):
                found = between(*(float(_RISING[op](np.float64(end))) for end in (low, x.high)))
            return x._replace(low=found.low, high=found.high) if op in _KEEPS_OFFSET else found
    if dtype == "bool" or op in _RANGES:
        return between(*_RANGES.get(op, (0, 1)))
    return Bounds(may_be_nan=any(each.may_be_infinite for each in operands))


REDUCTIONS = "argmax", "argmin", "greatest", "least", "product", "total"
COMPARISONS = "eq", "ge", "gt", "le", "lt", "ne"
_KEEPS_OFFSET = "ceil", "floor", "round"
_RISING: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(np, name) for name in (*_KEEPS_OFFSET, "log", "sign", "sqrt", "tanh")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_RANGES = {"cos": (-1, 1), "sin": (-1, 1), "erf": (-1, 1), "rsqrt": (0, INF), "softplus": (0, INF)}
_SINGULAR = """
    acos acosh angle asin atan2 atanh binarycrossentropy cbrt digamma erfinv igamma lgamma log10
    log2 logit polygamma truncatediv truncatemod fmod xdivy xlog1py xlogy zeta
""".split()  # noqa: SIM905
