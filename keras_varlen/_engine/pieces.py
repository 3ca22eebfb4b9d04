"""Keeps compiles few: sizes are rounded up, and a compiled loop takes a piece of time at once."""

from collections.abc import Callable, Iterable

import numpy as np
from keras import ops, tree

from keras_varlen._backend import xla
from keras_varlen._backend.types import Nest, Size, Tensor, Tensors
from keras_varlen._core import masking


def can_round(sizes: Iterable[Size]) -> bool:
    """False for JAX's symbolic sizes, met during export, which cannot be rounded or cut up."""
    return all(isinstance(n, int) or ops.is_tensor(n) for n in sizes)


def power_of_two(size: Size) -> Size:
    """The smallest power of two that is at least `size`."""
    if isinstance(size, int):
        return 1 << max(size - 1, 0).bit_length()
    powers = ops.convert_to_tensor(2 ** np.arange(31), "int32")
    return ops.min(ops.where(powers >= size, powers, powers[-1]))


def pieces(steps: Size, size: Size) -> Size:
    """How many pieces of `size` it takes to hold `steps`."""
    return (steps + size - 1) // size


def resized(x: Tensor, size: Size, axis: int = 0) -> Tensor:
    """Cuts an axis to `size`, or appends zeros."""
    x = x[(*[slice(None)] * axis, slice(size))]
    return masking.extend(x, size - ops.shape(x)[axis], axis)


def sized(size: Size, dtype: str) -> Tensor:
    """An empty tensor that takes a size and a dtype into a compiled function."""
    return ops.zeros((0, size), dtype)


def in_pieces(
    run: Callable[[Nest, Nest], Nest],
    carry: Nest,
    inputs: Nest,
    like: Tensors,
    size: int,
    count: Size,
    reverse: bool,
) -> tuple[Nest, Tensors]:
    """Loops `carry, results = run(carry, piece)` over the first `count` pieces of `size` steps."""
    steps, lanes = ops.shape(inputs[0])[:2]
    room, blocks = steps // size, [((size, lanes, ops.shape(y)[1]), y.dtype) for y in like]
    parts = tree.map_structure(lambda x: ops.reshape(x, (room, size, *ops.shape(x)[1:])), inputs)

    def body(done: Tensor, state: Nest) -> Nest:
        index, (carry, stores) = count - 1 - done if reverse else done, state
        carry, results = run(carry, tree.map_structure(lambda x: xla.take_block(x, index), parts))
        return carry, tuple(xla.store(s, index, y) for s, y in zip(stores, results, strict=True))

    carry, stores = xla.repeat(count, body, (carry, tuple(xla.new_store(room, *b) for b in blocks)))
    return carry, tuple(
        ops.reshape(xla.load_all(store, count, shape, dtype), (steps, *shape[1:]))
        for store, (shape, dtype) in zip(stores, blocks, strict=True)
    )
