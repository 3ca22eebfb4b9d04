"""Finds which widths a call takes, and which axes of its outputs vary with them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import keras
import numpy as np
from keras import tree

from keras_varlen._backend.programs.values import behind
from keras_varlen._backend.types import Nest, Shape
from keras_varlen._core import pure
from keras_varlen._core.values import is_float
from keras_varlen._keras import hooks
from keras_varlen._reading.reader import ways_to_part
from keras_varlen._reading.tracing import Call, Spec, Trace, trace

# A slice such as `x[:, :5]` varies only among narrow rows, and a window needs wide ones.
_WIDTHS = 2, 7, 12, 48, 64, 1024, 20_480

Width = TypeVar("Width")


class ResultShape(NamedTuple):
    shape: Shape  # At any one size
    dtype: str
    has_rows: bool
    free: dict[int, int | None]  # For each axis that varies, the time axis that is as wide, if any
    has_logits: bool


class Shapes(NamedTuple):
    specs: Sequence[Spec]
    results: list[ResultShape]
    structure: Nest


class SizedOutputs(NamedTuple):
    """What a `Trace` tells of a call's outputs, for a call that is run on symbols instead."""

    rows: int
    widths: list[int]
    specs: list[Spec]
    structure: Nest = None


def max_width(
    run: Callable[[Width], Nest], widths: Sequence[Width], refused: set[Width] | None = None
) -> tuple[Width, Nest]:
    """The first of the `widths` that a model takes, and what `run` gives for it.

    A table of positions has an end, which shows only by an error or, under XLA, by NaN in an
    array. The last width must do, so its errors are raised. `refused` remembers the others.
    """
    refused = set() if refused is None else refused
    for width in (each for each in widths[:-1] if each not in refused and each != widths[-1]):
        with contextlib.suppress(Exception):  # Any other cause raises again below.
            if not _has_nan(results := run(width)):
                return width, results
    if not _has_nan(results := run(widths[-1])):
        refused.update(each for each in widths if each != widths[-1])
    return widths[-1], results


def _has_nan(results: Nest) -> bool:
    arrays = (y for y in tree.flatten(results) if isinstance(y, np.ndarray))
    return any(is_float(y.dtype) and np.isnan(y).any() for y in arrays)


def shapes_of(call: Call) -> Shapes:
    """The specs of the result may give a sequence its own width, or a tensor more axes of time."""

    def find() -> Shapes:
        for specs in _ways(call.specs):
            if len(traces := list(_traces(replace(call, specs=specs)))) > 1:
                return Shapes(specs, results_of(traces), traces[0].structure)
        # Code that needs values cannot be traced, but Keras may have been told its shapes.
        seen = _symbolic(call, 3, 48), _symbolic(call, 5, 64)
        return Shapes(call.specs, results_of(seen), seen[0].structure)

    return pure.outside_traces(find)


def tied(specs: Sequence[Spec]) -> list[Spec]:
    """The specs with one axis of time for all axes that are as wide as the first sequence."""
    width = next(spec.shape[1] for spec in specs if spec.axes)
    return [
        spec._replace(axes=tuple(0 if n == width else None for n in spec.shape[1:]))
        for spec in specs
    ]


def _ways(specs: Sequence[Spec]) -> list[Sequence[Spec]]:
    """An axis without a mask is tied to time only if it must be, as in a matrix of neighbours."""
    # A stand-in would take an attention mask of any shape.
    shared = [b if a.dtype == "bool" else a for a, b in zip(specs, tied(specs), strict=True)]
    has_ties = any(a.time_axes != b.time_axes for a, b in zip(specs, shared, strict=True))
    return [*([] if has_ties else ways_to_part(specs)), shared, tied(specs)]


def _traces(call: Call) -> Iterator[Trace]:
    is_cheap = False  # Whether a trace has shown that it builds no array for each pair of steps
    for index, width in enumerate(_WIDTHS):
        if not is_cheap and not call.may_need(width):
            return
        if isinstance(found := trace(call, 3 + index % 2 * 2, call.widths(width), False), Trace):
            yield found
            stored = (x.shape for x in behind(found.outputs) if x.is_stored)
            is_cheap = all(sum(n in found.widths for n in shape) < 2 for shape in stored)
            if not is_cheap and width == _WIDTHS[-2]:
                return


def _symbolic(call: Call, rows: int, width: int) -> SizedOutputs:
    widths = call.widths(width)
    inputs = [keras.KerasTensor(spec.sized(rows, widths), spec.dtype) for spec in call.specs]
    with hooks.any_sizes(call.operations):
        outputs = call.function(inputs, False)
    specs = [Spec.of(y, None) for y in tree.flatten(outputs)]
    return SizedOutputs(rows, widths, specs, tree.map_structure(lambda _: 0, outputs))


def results_of(seen: Sequence[Trace | SizedOutputs]) -> list[ResultShape]:
    widths = list(zip(*(each.widths for each in seen), strict=True))

    def result(*same: Spec) -> ResultShape:
        sizes = list(zip(*(each.shape for each in same), strict=False))
        has_rows = bool(sizes) and all(
            n in (None, x.rows) for n, x in zip(sizes[0], seen, strict=True)
        )
        varying = [axis for axis, own in enumerate(sizes) if None in own or len(set(own)) > 1]
        free = {a: widths.index(sizes[a]) if sizes[a] in widths else None for a in varying if a}
        return ResultShape(same[0].shape, same[0].dtype, has_rows, free, same[0].has_logits)

    return list(map(result, *(each.specs for each in seen)))
