"""Several sequences in one row. A *segment* is a row's valid steps from one reset to the next.

Segments are always read in the order of the input, so that the first one takes the given state
and the last one leaves the final state. A reversed pass mirrors the steps within each:

    resets    .  .  R  .  .  R
    forward   0  1  2  3  4  5
    reversed  1  0  4  3  2  5
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import masking
from keras_varlen._core.lengths import with_sizes
from keras_varlen._core.values import dtype_of, is_float, is_tensor, sizes_agree, to_tensor
from keras_varlen._engine.recurrent import protocol
from keras_varlen._keras import hooks, in_symbolic_scope

_noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)


@contextlib.contextmanager
def noting_flags() -> Iterator[list[str]]:
    """Lists the dtype of all flags within. Floats pass too, for traces that lack true dtypes."""
    with hooks.setting(_noted, found := list[str]()):
        yield found


def as_flags(resets: Any) -> Tensor:
    """`resets` as a tensor or a symbol, which is checked to hold booleans on two axes."""
    if not (is_tensor(resets) or isinstance(resets, keras.KerasTensor) or native.is_ragged(resets)):
        resets = to_tensor(resets)
    if (noted := _noted.get()) is not None:
        noted.append(dtype_of(resets))
    # Keras knows only the shapes of a subclassed model's inputs, and loads it by a call on floats.
    if is_float(resets.dtype) and (noted or in_symbolic_scope()):
        resets = ops.cast(resets, "bool")
    if dtype_of(resets) != "bool" or len(resets.shape) != 2:
        raise ValueError(
            "`resets` must hold a boolean for each step, true where a new sequence starts. "
            f"Received dtype {dtype_of(resets)} and shape {tuple(resets.shape)}. In a functional "
            "model, use `keras.Input((None,), dtype='bool')`."
        )
    return resets


def check_sizes(resets: Tensor, sizes: tuple[Size, ...]) -> None:
    if not sizes_agree(resets.shape, sizes):
        expected = tuple(n if isinstance(n, int) else None for n in sizes)
        raise ValueError(
            f"`resets` must have the input's shape (batch, time) = {expected}. "
            f"Received shape {tuple(resets.shape)}."
        )


def valid_flags(resets: Any, mask: Tensor) -> Tensor:
    """Checked flags. Those at padded steps are padding too, and are dropped."""
    resets, sizes = as_flags(resets), tuple(ops.shape(mask))
    resets = native.to_dense(resets) if native.is_ragged(resets) else resets
    check_sizes(resets, sizes)
    return ops.logical_and(with_sizes(resets, sizes, "`resets`"), mask)


def fresh_state(own: Nest, given: Nest) -> Nest:
    """What a reset starts from: the cell's own state, with None for a tensor of zeros."""

    def fresh(own: Tensor, given: Tensor) -> Tensor | None:
        if protocol.is_zero_state(own):
            return None
        return given if tuple(own.shape[1:2]) == (0,) else own  # A row keeps its memory.

    return tree.map_structure(fresh, own, given)


def restart(flags: Tensor, fresh: dict[int, Tensor], state: Nest) -> Nest:
    """The state with which each row enters a step. `fresh` is as in a `Request`."""
    goes_on = ops.logical_not(flags)
    flat = [
        masking.select(goes_on, old, fresh[i] if i in fresh else masking.constant(None, old))
        for i, old in enumerate(tree.flatten(state))
    ]
    return tree.pack_sequence_as(state, flat)


def mirror(resets: Tensor, mask: Tensor) -> Tensor:
    """For each step, its counterpart from the other end of its segment. Padding stays in place."""
    rank, length = masking.rank(mask), ops.expand_dims(masking.count(mask), 1)
    starts = ops.sort(ops.where(resets, rank, length), axis=1)
    bounds = ops.concatenate([ops.zeros_like(length), starts, length], axis=1)
    segment = masking.running_count(resets)
    start, end = (native.take_steps(bounds, segment + side) for side in (0, 1))
    source = ops.where(mask, start + end - 1 - rank, 0)
    if masking.prefix_lengths(mask) is None:
        source = native.take_steps(masking.valid_first(mask), source)
    return ops.where(mask, source, ops.arange(ops.shape(mask)[1], dtype="int32"))


def mirrored(nest: Nest, mirror: Tensor | None) -> Nest:
    """Takes steps into the order of a reversed pass, and back again."""
    if mirror is None:
        return nest
    return tree.map_structure(lambda x: native.take_steps(x, mirror), nest)
