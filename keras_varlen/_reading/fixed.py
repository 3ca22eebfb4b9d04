"""Makes a pair of traces for a call that takes only one width, such as one with a whole table.

A second width is not to be had, so one trace is made to look narrower: every axis that the
steps can reach loses an entry.
"""

import math

from keras_varlen._backend.programs.values import Value, behind
from keras_varlen._reading.tracing import Call, Trace, trace


def traces(call: Call, rows: tuple[int, int], training: bool) -> tuple[Trace, Trace] | None:
    own = {time: spec.shape[axis] for spec in call.specs for axis, time in spec.time_axes.items()}
    if not own or any(width is None or width < 2 for width in own.values()):
        return None
    widths = [own.get(time) or 0 for time in range(max(own) + 1)]
    wide, narrow = (trace(call, count, widths, training) for count in rows)
    if not (isinstance(wide, Trace) and isinstance(narrow, Trace)):
        return None
    ends = [
        *narrow.outputs,
        *narrow.losses,
        *narrow.writes,
        *(y for _, each in narrow.calls for y in each),
    ]
    for value, axes in _steps(ends).items():
        value.shape = [size - (axis in axes) for axis, size in enumerate(value.shape)]
    return wide, narrow._replace(widths=[width - 1 for width in widths])


def _steps(ends: list[Value]) -> dict[Value, set[int]]:
    """The axes that may hold steps, of these values and all that they are computed from."""
    found: dict[Value, set[int]] = {}
    for y in behind(ends):
        found[y] = set(y.detail.steps if y.kind == "given" else ())
        for x, routes in list(zip(y.operands, y.routes, strict=True))[
            : len(y.detail.masked) if y.kind == "given" else None
        ]:
            for axis in found[x]:
                route = routes[axis]
                if route is None:
                    found[y].update(_unrouted(x, axis, y))
                elif y.shape[to := (route if isinstance(route, int) else route.axis)] > 1:
                    found[y].add(to)
    return found


def _unrouted(x: Value, axis: int, y: Value) -> list[int]:
    """Where steps may be after an operation that does not carry them straight."""
    if y.kind == "reshape":
        spans = (math.prod(y.shape[a:]) for a in range(len(y.shape)))
        wanted = x.shape[axis], math.prod(x.shape[axis:])
        return [a for a, pair in enumerate(zip(y.shape, spans, strict=True)) if pair == wanted]
    is_alike = list(y.shape[axis : axis + 1]) == [x.shape[axis]]
    if y.kind == "given":  # A stand-in may change their number.
        is_masked = y.detail.padding is not None and len(y.shape) > axis
        is_sequence = len(y.shape) > axis + 1 and y.shape[axis] > 1
        return [axis] * (is_masked or is_sequence or (is_alike and len(x.shape) == len(y.shape)))
    return [axis] * (is_alike and len(x.shape) == len(y.shape))
