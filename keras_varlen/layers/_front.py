"""Runs a function on each row's valid steps, moved to the front, and puts its results back."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops, tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.prefix import Prefix
from keras_varlen._core.values import at_least_float32, dtype_of, is_float
from keras_varlen._keras import get_mask, map_predictions
from keras_varlen._reading import own_mask
from keras_varlen.layers._base import with_mask, zeroed


def in_front(
    function: Callable[[list[Tensor], Tensor], Nest],
    tensors: Sequence[Tensor],
    masks: Sequence[Tensor | None],
    axes: Sequence[int | None],
    places: Sequence[Any] | None,
    filler: str | None,
    hands_masks: bool,
) -> Nest:
    """The outputs of `function(tensors, the mask of axis 0)`, zero at padding and with masks.

    Args:
        function: What to run.
        tensors: Its inputs.
        masks: The mask of each, if it has one. A step is valid if it is so in any on its axis.
        axes: The time axis of each, or None for a value for each row.
        places: For each output, the axis whose steps it has, `"outer"` for only the outer steps of
            two levels, `"front"` if its own mask says, or None. By default all have axis 0.
        filler: What follows the valid steps: see `_filled`. With None the steps are not moved,
            and nor are those of two levels.
        hands_masks: Whether the function's inputs carry masks.
    """
    valid, prefixes, inner = {}, {}, {}
    masks = masking.merged(masks)
    for axis in {axis for axis in axes if axis is not None}:
        own = {id(m): m for m, a in zip(masks, axes, strict=True) if a == axis and m is not None}
        valid[axis] = inner[axis] = functools.reduce(ops.logical_or, own.values())
        if filler is not None and len(valid[axis].shape) == 2:
            prefixes[axis] = Prefix.forwards(valid[axis])
            inner[axis] = masking.first_steps(prefixes[axis].lengths, ops.shape(valid[axis])[1])

    def enter(x: Tensor, mask: Tensor | None, axis: int | None) -> Tensor:
        if axis is None:
            return x if get_mask(x) is None else with_mask(ops.copy(x), None)
        move = prefixes[axis].to_front if axis in prefixes else lambda each: each
        x = _filled(move(x), inner[axis], filler)
        if not hands_masks or mask is None:
            return x
        return with_mask(x, inner[axis] if mask is valid[axis] else move(mask) & inner[axis])

    given = list(map(enter, tensors, masks, axes))
    handed = list(map(get_mask, given))

    def leave(y: Tensor, place: Any) -> Tensor:
        if place is None:
            filled = (ops.any(masking.steps_of(mask), axis=1) for mask in valid.values())
            return masking.fill_output(y, functools.reduce(ops.logical_or, filled))
        own = None if any(get_mask(y) is mask for mask in handed) else own_mask(y)
        if place == "front":
            return zeroed(y, own_mask(y))
        mask = masking.steps_of(valid[0]) if place == "outer" else valid[place]
        back = prefixes[place].to_places if place in prefixes else lambda each: each
        if own is not None and len(own.shape) == len(mask.shape):
            mask = mask & back(own)
        return zeroed(map_predictions(back, y), mask)

    outputs = function(given, inner[0])
    flat = tree.flatten(outputs)
    return tree.pack_sequence_as(outputs, list(map(leave, flat, places or [0] * len(flat))))


def _filled(x: Tensor, valid: Tensor, filler: str | None) -> Tensor:
    """Zeros do not change a sum, `"least"` a maximum or a softmax, nor `"mean"` a mean."""
    constants: dict[str | None, float | None] = {None: None, "zero": None, "one": 1}
    if is_float(x.dtype):
        huge = 6e4 if dtype_of(x) == "float16" else 1e30
        constants |= {"least": -math.inf, "most": math.inf, "lowest": -huge, "highest": huge}
        if filler == "mean":
            count = masking.to_rank(ops.maximum(masking.count(valid), 1), len(x.shape))
            total = ops.sum(at_least_float32(masking.fill(x, valid)), axis=1, keepdims=True)
            return masking.select(valid, x, ops.cast(total / ops.cast(count, total.dtype), x.dtype))
    if filler in constants:
        return masking.fill(x, valid, constants[filler])
    return masking.select(valid, x, ops.expand_dims(masking.take_last(x, valid), 1))
