"""Runs a function on each row's valid steps, moved to the front, and puts its results back."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32, dtype_of, is_float
from keras_varlen._keras import get_mask, map_predictions, set_mask
from keras_varlen._reading import Reading, own_mask

IN_PLACE = None, "copy"
"""The fillers of a step-wise function, whose steps need not move: zeros, or a valid step."""


class Whole(NamedTuple):
    """How to run a function once, on all rows at their padded width."""

    axes: Sequence[int | None]  # The time axis of each input, or None for a value for each row
    # For each output, the axis whose steps it has, `"outer"` for only the outer steps of two
    # levels, `"front"` if its own mask says, or None. If this is empty, all have axis 0.
    places: Sequence[Any]
    filler: str | None  # What follows the valid steps: see `filled`
    hands_masks: bool  # Whether the function's inputs carry masks
    lends_rows: bool  # Whether it must not see an empty row

    @classmethod
    def of(cls, reading: Reading) -> "Whole":
        is_deep = any(len(spec.axes) > 1 for spec in reading.specs)
        axes, places = reading.numbered()
        pairs = zip(places, reading.outputs, strict=True)
        places = ["outer" if is_deep and p == 0 and y.levels < 2 else p for p, y in pairs]  # type: ignore[misc]
        return cls(axes, places, reading.filler, reading.takes_mask, reading.lends_rows)

    def run(
        self,
        function: Callable[[list[Tensor], Mapping[int, Tensor]], Nest],
        tensors: Sequence[Tensor],
        masks: Sequence[Tensor | None],
    ) -> Nest:
        """The outputs of `function(tensors, the mask of each axis)`, zeroed and with masks.

        Steps of two levels are not moved.
        """
        masks = masking.merged(masks)
        valid = valid_steps(masks, self.axes)
        prefixes, inner = {}, dict(valid)
        for axis, mask in valid.items():
            if self.filler not in IN_PLACE and len(mask.shape) == 2:
                prefixes[axis] = masking.Prefix.forwards(mask)
                inner[axis] = masking.first_steps(prefixes[axis].lengths, ops.shape(mask)[1])

        def enter(x: Tensor, mask: Tensor | None, axis: int | None) -> tuple[Tensor, Any]:
            if axis is None:
                return x if get_mask(x) is None else _masked(ops.copy(x), None), None
            move = prefixes[axis].to_front if axis in prefixes else lambda each: each
            x = filled(move(x), inner[axis], self.filler)
            if not self.hands_masks or mask is None:
                return x, None
            return x, inner[axis] if mask is valid[axis] else move(mask) & inner[axis]

        given, handed = zip(*map(enter, tensors, masks, self.axes), strict=True)
        has_steps = None
        if self.lends_rows or None in self.places:
            each = (ops.any(masking.steps_of(mask), axis=1) for mask in valid.values())
            has_steps = functools.reduce(ops.logical_or, each)
        if self.lends_rows:
            given, handed = lent((given, handed), has_steps)

        def leave(y: Tensor, place: Any) -> Tensor:
            if place is None:
                return masking.fill_output(y, has_steps)
            own = None if any(get_mask(y) is mask for mask in handed) else own_mask(y)
            if place == "front":
                mask = masking.fill(own_mask(y), has_steps) if self.lends_rows else own_mask(y)
                return _masked(masking.fill_output(y, mask), mask)
            mask = masking.steps_of(valid[0]) if place == "outer" else valid[place]
            back = prefixes[place].to_places if place in prefixes else lambda each: each
            if own is not None and len(own.shape) == len(mask.shape):
                mask = mask & back(own)
            return _masked(masking.fill_output(map_predictions(back, y), mask), mask)

        outputs = function(list(map(_masked, given, handed)), inner)
        flat = tree.flatten(outputs)
        places = self.places or [0] * len(flat)
        return tree.pack_sequence_as(outputs, list(map(leave, flat, places)))


def valid_steps(masks: Sequence[Tensor | None], axes: Sequence[int | None]) -> dict[int, Tensor]:
    """For each axis in order, the steps that are valid in any of the masks on that axis."""
    found: dict[int, dict[int, Tensor]] = {}
    for mask, axis in zip(masks, axes, strict=True):
        if mask is not None and axis is not None:
            found.setdefault(axis, {})[id(mask)] = mask
    return {axis: functools.reduce(ops.logical_or, found[axis].values()) for axis in sorted(found)}


def filled(x: Tensor, valid: Tensor, filler: str | None) -> Tensor:
    """Zeros do not change a sum, `"least"` a maximum or a softmax, nor `"mean"` a mean.

    With `"step"` or `"copy"`, floats hold a valid step, on which any function has a gradient.
    """
    constants: dict[str | None, float | None] = dict.fromkeys((None, "zero", "step", "copy"))
    constants["one"] = 1
    if is_float(x.dtype):
        huge = 6e4 if dtype_of(x) == "float16" else 1e30
        constants |= {"least": -math.inf, "most": math.inf, "lowest": -huge, "highest": huge}
        if filler in ("step", "copy"):
            return masking.select(valid, x, _first_step(x, valid))
        if filler == "mean":
            count = masking.to_rank(ops.maximum(masking.count(valid), 1), len(x.shape))
            total = ops.sum(at_least_float32(masking.fill(x, valid)), axis=1, keepdims=True)
            return masking.select(valid, x, ops.cast(total / ops.cast(count, total.dtype), x.dtype))
    if filler in constants:
        return masking.fill(x, valid, constants[filler])
    return masking.select(valid, x, ops.expand_dims(masking.take_last(x, valid), 1))


def lent(tensors: Nest, has_steps: Tensor) -> Nest:
    """The tensors, with a copy of a row that has steps in each row that has none, or else ones."""
    spare = masking.shortfall(ops.shape(has_steps)[0])
    flags = masking.extend(has_steps, spare, 0)
    first = ops.reshape(native.argmax(ops.cast(flags, "int32")), (1,))

    @functools.cache
    def with_copies(key: int) -> Tensor:
        row = native.gather_rows(masking.extend(ops.stop_gradient(by_id[key]), spare, 0), first)
        if dtype_of(row) == "bool":  # onnxruntime cannot select among booleans.
            return by_id[key] | masking.fill(row | ~ops.any(flags), ~has_steps)
        return masking.select(has_steps, by_id[key], masking.fill(row, ops.any(flags), 1))

    by_id = {id(x): x for x in tree.flatten(tensors)}
    return tree.map_structure(lambda x: x if x is None else with_copies(id(x)), tensors)


def _first_step(x: Tensor, valid: Tensor) -> Tensor:
    """Each row's first valid step, which suits its other inputs. An empty row gets another's."""
    depth, (rows, *sizes) = len(valid.shape), ops.shape(x)
    steps, features = math.prod(sizes[: depth - 1]), sizes[depth - 1 :]
    flat = masking.never_empty(ops.reshape(ops.stop_gradient(x), (rows, steps, *features)))
    valid = masking.never_empty(ops.reshape(valid, (rows, steps)))
    own = native.take_steps(flat, ops.expand_dims(native.argmax(ops.cast(valid, "int32")), 1))
    own = masking.fill_with_valid(own, ops.any(valid, axis=1, keepdims=True))
    return ops.reshape(own[:rows], (rows, *[1] * (depth - 1), *features))


def _masked(y: Tensor, mask: Tensor | None) -> Tensor:
    set_mask(y, mask)
    return y
