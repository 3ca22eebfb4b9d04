"""The values of a traced program. Each says which entries of its operands an entry reads.

That is all that a program holds of an operation, so a few functions describe them all.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Sizes = Sequence[int]


class Shift(NamedTuple):
    """Along `axis`, entry `i` reads the entries from `i * stride + first` to `... + last`."""

    axis: int
    first: float
    last: float
    stride: int = 1


Route = int | Shift | None
"""The axis of the result on which an operand's axis stays in place, or how it is shifted.
With None, any entry of the result may read any entry along it."""


@dataclass(eq=False)
class Value:
    name: str  # Of the operation, as its backend calls it
    shape: Sizes
    operands: Sequence["Value"] = ()
    routes: Sequence[Sequence[Route]] = ()  # For each axis of each operand
    kind: str = ""  # For the few operations of which a reader needs to know more
    detail: Any = None  # Whatever else decides the result


def opaque(name: str, shape: Sizes, operands: Sequence[Value], detail: Any = None) -> Value:
    """The result of an operation that has no rule."""
    return Value(name, shape, operands, [[None] * len(x.shape) for x in operands], "", detail)


def elementwise(
    name: str, shape: Sizes, operands: Sequence[Value], kind: str = "", detail: Any = None
) -> Value:
    if kind == "add" and (places := _cancelled(name, operands)):
        return places
    routes = [range(len(shape) - len(x.shape), len(shape)) for x in operands]
    return Value(name, shape, operands, routes, kind, detail)


def _cancelled(name: str, operands: Sequence[Value]) -> Value | None:
    """The range in `range - n + n`, where a common form of causal mask cancels the width."""
    first = operands[0]
    if not name.lower().startswith("add") or first.name.lower() != "sub" or len(operands) != 2:
        return None
    places, *numbers = *first.operands, operands[1]
    sources = places.operands if places.kind in ("broadcast", "copy") else [places]
    is_range = [x.kind for x in sources] == ["range"]
    are_known = len(numbers) == 2 and all(x.kind == "constant" and not x.shape for x in numbers)
    return places if is_range and are_known and numbers[0].detail == numbers[1].detail else None


def labelled(
    name: str,
    shape: Sizes,
    operands: Sequence[Value],
    labels: Iterable[Iterable[Any]],
    result: Sequence[Any],
    kind: str = "",
) -> Value:
    """As in `einsum`: an axis stays in place if the result has its label."""
    routes = [[result.index(a) if a in result else None for a in own] for own in labels]
    return Value(name, shape, operands, routes, kind)


def along(
    name: str, shape: Sizes, operands: Sequence[Value], axes: Iterable[int], kind: str = ""
) -> Value:
    """Works along some axes of its first operand, which the result may lack, like a sum."""
    rank = len(operands[0].shape)
    mixed = {int(axis) % rank for axis in axes} if rank else set()
    kept = [None if a in mixed else a for a in range(rank) if len(shape) == rank or a not in mixed]
    labels = [range(rank) if len(x.shape) == rank else [-1] * len(x.shape) for x in operands]
    return labelled(name, shape, operands, labels, kept, kind)


def shifted(
    name: str, shape: Sizes, operands: Sequence[Value], changes: Mapping[int, Route], kind: str = ""
) -> Value:
    """Changes some axes of its first operand. The others, such as a kernel, are read whole."""
    first = [changes.get(axis, axis) for axis in range(len(shape))]
    return Value(name, shape, operands, [first, *opaque(name, shape, operands[1:]).routes], kind)


def sliced(shape: Sizes, x: Value, starts: Iterable[int], strides: Iterable[int]) -> Value:
    """Takes `shape` entries. Whole axes stay in place."""
    changes = {
        axis: Shift(axis, start, start, stride)
        for axis, (start, stride) in enumerate(zip(starts, strides, strict=True))
        if (start, stride, shape[axis]) != (0, 1, x.shape[axis])
    }
    return shifted("slice", shape, [x], changes)


def part(shape: Sizes, x: Value, axis: int, start: int, step: int = 1) -> Value:
    """A slice along one axis. If `shape` lacks that axis, the slice is one entry."""
    axis %= len(x.shape)
    kept = shape if len(shape) == len(x.shape) else [*shape[:axis], 1, *shape[axis:]]
    here = [a == axis for a in range(len(kept))]
    piece = sliced(kept, x, [start * h for h in here], [step if h else 1 for h in here])
    return piece if kept is shape else reshaped(shape, piece)


def padded(shape: Sizes, x: Value, before: Iterable[int], filler: Sequence[Value]) -> Value:
    changes = {a: Shift(a, -n, -n) for a, n in enumerate(before) if n or shape[a] != x.shape[a]}
    return shifted("pad", shape, [x, *filler], changes)


def windowed(
    name: str,
    shape: Sizes,
    operands: Sequence[Value],
    windows: Iterable[tuple[int, int, int, int]],
    features: int | None = None,
) -> Value:
    """A convolution or a pooling. A window has its axis, span, stride and leading padding."""
    changes: dict[int, Route] = {} if features is None else {features: None}
    for axis, span, stride, lead in windows:
        if (span, stride, lead, shape[axis]) != (1, 1, 0, operands[0].shape[axis]):
            changes[axis] = Shift(axis, -lead, span - 1 - lead, stride)
    return shifted(name, shape, operands, changes)


def accumulated(name: str, x: Value, axis: int, reverse: bool) -> Value:
    axis %= len(x.shape)
    return shifted(name, x.shape, [x], {axis: None if reverse else Shift(axis, -math.inf, 0)})


def joined(shape: Sizes, pieces: Sequence[Value], axis: int) -> Value:
    """A concatenation or, if the pieces lack the axis, a stack."""
    axis, start, routes = axis % len(shape), 0, []
    if len(pieces[0].shape) < len(shape):
        pieces = [reshaped([*x.shape[:axis], 1, *x.shape[axis:]], x) for x in pieces]
    for x in pieces:
        routes.append([Shift(a, -start, -start) if a == axis else a for a in range(len(shape))])
        start += x.shape[axis]
    return Value("concatenate", shape, pieces, routes, "join")


def gathered(shape: Sizes, x: Value, indices: Value, axis: int, shared: int = 0) -> Value:
    """The indices' axes replace `axis`, but for the first `shared`, which both have."""
    axis, own = axis % len(x.shape), list(range(len(x.shape)))
    picks = [a if a < shared else f"index {a}" for a in range(len(indices.shape))]
    result = [*own[:axis], *picks[shared:], *own[axis + 1 :]]
    return labelled("gather", shape, [x, indices], [own, picks], result)


def multiplied(shape: Sizes, a: Value, b: Value, flips: Sequence[bool] = (False, False)) -> Value:
    """A product of matrices, which `flips` may transpose, with leading axes that broadcast."""
    lead = range(len(shape) - 2)
    labels = [
        [*lead[len(shape) - len(x.shape) :], *(own[::-1] if flip else own)]
        for x, own, flip in zip((a, b), ("ik", "kj"), flips, strict=True)
    ]
    return labelled("matmul", shape, [a, b], labels, [*lead, "i", "j"])


def transposed(x: Value, order: Iterable[int]) -> Value:
    order = [axis % len(x.shape) for axis in order]
    shape = [x.shape[axis] for axis in order]
    return labelled("transpose", shape, [x], [range(len(shape))], order, "copy")


def reshaped(shape: Sizes, x: Value) -> Value:
    return Value("reshape", shape, [x], [[None] * len(x.shape)], "reshape")


def broadcast(shape: Sizes, x: Value, axes: Sequence[int] | None = None) -> Value:
    axes = range(len(shape) - len(x.shape), len(shape)) if axes is None else axes
    return Value("broadcast", shape, [x], [list(map(int, axes))], "broadcast")


def tiled(shape: Sizes, x: Value) -> Value:
    axes = range(len(shape) - len(x.shape), len(shape))
    if all(n in (1, shape[axis]) for n, axis in zip(x.shape, axes, strict=True)):
        return broadcast(shape, x)
    routes = [axis if n == shape[axis] else None for n, axis in zip(x.shape, axes, strict=True)]
    return Value("tile", shape, [x], [routes])


def constant(array: Any) -> Value:
    """Equal entries become a broadcast, as a backend itself makes them only above some size."""
    array = np.asarray(array)
    if array.ndim and array.size and (array == array.flat[0]).all():
        return broadcast(array.shape, constant(array.flat[0]))
    return Value("constant", array.shape, kind="constant", detail=array)


def counting(size: int, *settings: Value) -> Value:
    """A range, whose start and step are among the `settings`."""
    return Value("range", [size], settings, [[]] * len(settings), "range")


def triangle(name: str, x: Value, settings: Sequence[Value]) -> Value:
    """Keeps or drops each entry of the last two axes, by its place."""
    rows, columns = x.shape[-2:]
    places = broadcast([rows, columns], counting(rows), [0]), counting(columns)
    return elementwise(name, x.shape, [x, *places, *settings])


def noise(shape: Sizes, sources: Sequence[Value]) -> Value:
    return Value("random", shape, sources, opaque("", shape, sources).routes, "random")
