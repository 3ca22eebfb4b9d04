"""The values of a traced program. Each says which entries of its operands an entry reads.

Besides that, a program holds only the arithmetic of an entry, so a few functions describe all
operations.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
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
    detail: Any = None  # The array of a constant, or what a blank stands for
    op: str = ""  # What an entry computes, in words that all backends share. Empty if unknown.
    labels: Sequence[Sequence[Any]] = ()  # Axes without a route run together if theirs are equal.
    settings: Any = None  # Whatever else decides the result
    dtype: str = "float64"
    is_detached: bool = False  # Whether a scope, such as `torch.no_grad`, keeps gradients from it
    is_stored: bool = False  # Whether all its entries were in memory as the call was traced


class Program(NamedTuple):
    outputs: list[Value]
    writes: list[Value]  # What it puts into state that is not a Keras variable
    gradients: list[Value]  # What the gradients that it defines give, from values of that kind


def behind(
    results: Iterable[Any], operands: Callable[[Any], Iterable[Any]] = lambda x: x.operands
) -> list[Any]:
    """These values and all that they are computed from, each after its operands."""
    found: dict[Any, None] = {}
    pending = list(results)
    while pending:
        if unknown := [x for x in operands(pending[-1]) if x not in found]:
            pending += unknown
        else:
            found[pending.pop()] = None
    return list(found)


def _words(**table: str) -> dict[str, str]:
    return {name: word for word, names in table.items() for name in names.split()}


# The backends' names, in lower case and without underscores or a leading "logical" or "bitwise"
_OPS = _words(
    add="addn addv2 addany biasadd",
    cast="convertelementtype tocopy",
    div="realdiv",
    eq="equal",
    ge="greaterequal",
    gt="greater",
    le="lessequal",
    lt="less",
    max="maximum clampmin",
    min="minimum clampmax",
    mod="floormod rem remainder",
    ne="notequal",
    sigmoid="logistic",
    where="select selectv2",
)
_KINDS = _words(add="add sub", copy="cast neg", product="and mul", quotient="div")
_REDUCTIONS = _words(
    total="sum reducesum matmul einsum",
    product="prod reduceprod",
    greatest="max amax reducemax any reduceor",
    least="min amin reducemin all reduceand",
    argmax="argmax",
    argmin="argmin",
    move="mean rev reversev2 flip roll transpose",
    gather="gather",
)


def _plain(name: str) -> str:
    return name.lower().replace("_", "").removeprefix("logical").removeprefix("bitwise")


def opaque(name: str, shape: Sizes, operands: Sequence[Value]) -> Value:
    """The result of an operation that has no rule."""
    return Value(name, shape, operands, [[None] * len(x.shape) for x in operands])


def elementwise(name: str, shape: Sizes, operands: Sequence[Value]) -> Value:
    op = _OPS.get(_plain(name), _plain(name))
    routes = [range(len(shape) - len(x.shape), len(shape)) for x in operands]
    return Value(name, shape, operands, routes, _KINDS.get(op, ""), op=op)


def clipped(shape: Sizes, x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else elementwise("max", shape, [x, low])
    return x if high is None else elementwise("min", shape, [x, high])


def labelled(
    name: str, shape: Sizes, operands: Sequence[Value], labels: Iterable[Any], result: Sequence[Any]
) -> Value:
    """An axis of an operand stays in place if the result has its label."""
    named = list(map(list, labels))
    routes = [[result.index(a) if a in result else None for a in own] for own in named]
    return Value(name, shape, operands, routes, op=_REDUCTIONS.get(_plain(name), ""), labels=named)


def einsum(equation: str, shape: Sizes, operands: Sequence[Value], name: str = "matmul") -> Value:
    """`labelled`, by an equation. The axes of an ellipsis count from its end."""

    def labels(term: str, sizes: Sizes) -> list[Any]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - len(sizes), 0), *after]

    *terms, result = equation.replace("->", ",").split(",")
    named = map(labels, terms, (x.shape for x in operands))
    return labelled(name, shape, operands, named, labels(result, shape))


def along(name: str, shape: Sizes, operands: Sequence[Value], axes: Iterable[int]) -> Value:
    """Works along some axes of its first operand, which the result may lack, like a sum."""
    rank = len(operands[0].shape)
    mixed = {int(axis) % rank for axis in axes} if rank else set()
    kept = [None if a in mixed else a for a in range(rank) if len(shape) == rank or a not in mixed]
    labels = [range(rank) if len(x.shape) == rank else [-1] * len(x.shape) for x in operands]
    found = labelled(name, shape, operands, labels, kept)
    return replace(found, kind="sum") if found.op == "total" else found


def softmax(name: str, shape: Sizes, x: Value, axes: Iterable[int]) -> Value:
    """A softmax, its logarithm or `logsumexp`, spelt out as JAX does."""
    mixed = [axis % max(len(x.shape), 1) for axis in axes]
    kept = [1 if axis in mixed else size for axis, size in enumerate(x.shape)]
    top = replace(along("max", kept, [x], mixed), name=name)
    centred = elementwise("sub", x.shape, [x, top])
    powers = elementwise("exp", x.shape, [centred])
    total = replace(along("sum", kept, [powers], mixed), name=name)
    if "log" not in name.lower():
        return elementwise("div", shape, [powers, total])
    total = elementwise("log", kept, [total])
    if name == "logsumexp":
        return reshaped(shape, elementwise("add", kept, [total, top]))
    return elementwise("sub", shape, [centred, total])


def shifted(
    name: str, shape: Sizes, operands: Sequence[Value], changes: Mapping[int, Route], op: str = ""
) -> Value:
    """Changes some axes of its first operand. The others, such as a kernel, are read whole."""
    first = [changes.get(axis, axis) for axis in range(len(shape))]
    return Value(name, shape, operands, [first, *opaque(name, shape, operands[1:]).routes], op=op)


def sliced(shape: Sizes, x: Value, starts: Iterable[int], strides: Iterable[int]) -> Value:
    """Takes `shape` entries. Whole axes stay in place."""
    steps = list(zip(starts, strides, strict=True))
    if x.kind == "constant" and len(shape) > 1:  # As of a causal mask for the longest row
        taken = x.detail[tuple(slice(start, None, stride) for start, stride in steps)]
        return Value("constant", shape, kind="constant", detail=taken[tuple(map(slice, shape))])
    changes = {
        axis: Shift(axis, start, start, stride)
        for axis, (start, stride) in enumerate(steps)
        if (start, stride, shape[axis]) != (0, 1, x.shape[axis])
    }
    return shifted("slice", shape, [x], changes, "move")


def part(shape: Sizes, x: Value, axis: int, start: int, step: int = 1) -> Value:
    """A slice along one axis. If `shape` lacks that axis, the slice is one entry."""
    axis %= len(x.shape)
    kept = shape if len(shape) == len(x.shape) else [*shape[:axis], 1, *shape[axis:]]
    here = [a == axis for a in range(len(kept))]
    piece = sliced(kept, x, [start * h for h in here], [step if h else 1 for h in here])
    return piece if kept is shape else reshaped(shape, piece)


def padded(shape: Sizes, x: Value, before: Iterable[int], filler: Sequence[Value]) -> Value:
    changes = {a: Shift(a, -n, -n) for a, n in enumerate(before) if n or shape[a] != x.shape[a]}
    return shifted("pad", shape, [x, *(filler or [constant(0)])], changes, "pad")


def windowed(
    name: str, shape: Sizes, operands: Sequence[Value], windows: Any, features: int | None = None
) -> Value:
    """A convolution or a pooling.

    `windows` has five lists: their axes, sizes, dilations, strides and leading paddings.
    """
    changes: dict[int, Route] = {} if features is None else {features: None}
    for axis, size, dilation, stride, lead in zip(*windows, strict=True):
        if (size, stride, lead, shape[axis]) != (1, 1, 0, operands[0].shape[axis]):
            changes[axis] = Shift(axis, -lead, (size - 1) * dilation - lead, stride)
    return shifted(name, shape, operands, changes, "convolution" * ("conv" in name.lower()))


def accumulated(name: str, x: Value, axis: int, reverse: bool, exclusive: bool = False) -> Value:
    axis, op = axis % len(x.shape), "" if exclusive else name.lower()
    return shifted(name, x.shape, [x], {axis: None if reverse else Shift(axis, -math.inf, 0)}, op)


def joined(shape: Sizes, pieces: Sequence[Value], axis: int) -> Value:
    """A concatenation or, if the pieces lack the axis, a stack."""
    axis, start, routes = axis % len(shape), 0, []
    if len(pieces[0].shape) < len(shape):
        pieces = [reshaped([*x.shape[:axis], 1, *x.shape[axis:]], x) for x in pieces]
    for x in pieces:
        routes.append([Shift(a, -start, -start) if a == axis else a for a in range(len(shape))])
        start += x.shape[axis]
    return Value("concatenate", shape, pieces, routes, "join", op="join")


def gathered(shape: Sizes, x: Value, indices: Value, axis: int, shared: int = 0) -> Value:
    """The indices' axes replace `axis`, but for the first `shared`, which both have."""
    axis, own = axis % len(x.shape), list(range(len(x.shape)))
    picks = [a if a < shared else f"index {a}" for a in range(len(indices.shape))]
    result = [*own[:axis], *picks[shared:], *own[axis + 1 :]]
    return labelled("gather", shape, [x, indices], [own, picks], result)


def picked(shape: Sizes, x: Value, indices: Sequence[Value]) -> Value | None:
    """`x[rows, steps]`, if those are all rows in their order, with one step for each."""
    rows = _plain_index(indices[0])
    settings = [each.detail.tolist() for each in rows.operands if each.kind == "constant"]
    is_in_order = rows.kind == "range" and settings == [0, 1] and rows.shape[0] == x.shape[0]
    sizes = [math.prod(each.shape) for each in indices]
    if not is_in_order or sizes != [x.shape[0]] * 2 or list(shape) != [x.shape[0], *x.shape[2:]]:
        return None
    return gathered(shape, x, reshaped(x.shape[:1], indices[1]), 1, shared=1)


def _plain_index(x: Value) -> Value:
    """An index without its layout, and without the step that counts a negative one from the end."""
    if x.op == "where" and (test := x.operands[0]).op == "lt" and test.operands[0] is x.operands[2]:
        is_zero = test.operands[1].kind == "constant" and not test.operands[1].detail.any()
        return _plain_index(x.operands[2]) if is_zero else x
    is_same = x.kind in ("broadcast", "reshape") or x.op == "cast"
    return _plain_index(x.operands[0]) if is_same else x


def transposed(x: Value, order: Iterable[int]) -> Value:
    order = [axis % len(x.shape) for axis in order]
    shape = [x.shape[axis] for axis in order]
    return replace(labelled("transpose", shape, [x], [range(len(shape))], order), kind="copy")


def reshaped(shape: Sizes, x: Value) -> Value:
    return Value("reshape", shape, [x], [[None] * len(x.shape)], "reshape", op="move")


def broadcast(shape: Sizes, x: Value, axes: Sequence[int] | None = None) -> Value:
    axes = range(len(shape) - len(x.shape), len(shape)) if axes is None else axes
    return Value("broadcast", shape, [x], [list(map(int, axes))], "broadcast", op="move")


def tiled(shape: Sizes, x: Value) -> Value:
    axes = range(len(shape) - len(x.shape), len(shape))
    if all(n in (1, shape[axis]) for n, axis in zip(x.shape, axes, strict=True)):
        return broadcast(shape, x)
    routes = [axis if n == shape[axis] else None for n, axis in zip(x.shape, axes, strict=True)]
    return Value("tile", shape, [x], [routes], op="move")


def constant(array: Any, is_stored: bool = True) -> Value:
    """Equal entries become a broadcast, as a backend itself makes them only above some size."""
    array = np.asarray(array)
    if array.ndim and array.size and (array == array.flat[0]).all():
        return replace(broadcast(array.shape, constant(array.flat[0])), is_stored=is_stored)
    return Value("constant", array.shape, kind="constant", detail=array, is_stored=is_stored)


def counting(size: int, *settings: Value) -> Value:
    """A range. The `settings` are its start and its step."""
    return Value("range", [size], settings or [constant(0), constant(1)], [[], []], "range")


def band(x: Value, below: Value | None, above: Value | None, filler: float = 0) -> Value:
    """Keeps so many diagonals on either side of the main one, and fills the other entries."""
    shape = x.shape[-2:]
    places = [broadcast(shape, counting(shape[0]), [0]), counting(shape[1])]
    for order, most in ((places, below), (places[::-1], above)):
        if most is not None:
            is_near = elementwise("le", shape, [elementwise("sub", shape, order), most])
            x = elementwise("where", x.shape, [is_near, x, constant(filler)])
    return x


def noise(shape: Sizes, seeds: Sequence[Value], settings: Sequence[Value] = ()) -> Value:
    drawn = Value("random", shape, seeds, opaque("", shape, seeds).routes, "random")
    return elementwise("noise", shape, [drawn, *settings]) if settings else drawn


def gradient(shape: Sizes) -> Value:
    """What arrives at an operation on the way back. It is zero in the padding."""
    return Value("gradient", shape, kind="gradient")
