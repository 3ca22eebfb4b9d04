"""Exact rules for stock operations that mix or move steps. Each takes a call on a masked tensor.

Keras does not export the classes of its operations, so the rules know them by name. Saved models
hold the layers at the end, which stand in for some of those operations.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_varlen import layers
from keras_varlen._analysis import kinds
from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.masking import Prefix
from keras_varlen._core.values import is_float
from keras_varlen._keras import get_mask
from keras_varlen._reading.nodes import Node, mask_rank
from keras_varlen._tools.convert.calls import numbered
from keras_varlen._tools.convert.parts import MaskingPart
from keras_varlen.layers._base import SequenceLayer, with_mask

_ALL = slice(None)
# One step is a value for each row, which may be broadcast along other steps.
_ONE_STEP = slice(-1, None), slice(1), slice(0, 1)
# What may follow a row's valid steps, without changing such an operation along time
_FILLERS = {"Mean": "mean", "Prod": "one", "Amin": "most", "Min": "most"}
_FILLERS |= dict.fromkeys(("Amax", "Max", "Logsumexp", "LogSoftmax", "Softmax"), "least")
_FILLERS |= dict.fromkeys(("All", "Any", "Argmax", "Argmin"), "last")


def filler(node: Node) -> tuple[str, int | None] | None:
    """The filler that leaves a call exact, and the place of its output, for `Shielded`."""
    old, name, x = node.operation, _name(node), node.inputs[0]
    if len(node.inputs) > 1 or mask_rank(x) != 2:
        return None
    if name == "GetItem":
        key = _key(node)
        return ("last", None) if key and key[1] in (-1, *_ONE_STEP) else None
    if name == "Activation" and x.ndim == 2:
        is_softmax = old.activation in (keras.activations.softmax, keras.activations.log_softmax)
        return ("least", 0) if is_softmax else None
    axes = _axes(node)
    if name not in _FILLERS or isinstance(old, keras.Layer) or 0 in axes or 1 not in axes:
        return None
    if name == "Mean" and not is_float(x.dtype):
        return None
    return _FILLERS[name], 0 if name.endswith("Softmax") else None


def takes_last_step(node: Node) -> bool:
    return _name(node) == "GetItem" and _key(node) == (_ALL, -1)


def substitute(node: Node) -> keras.Layer | None:
    """A layer that does to the call's first argument what the call does, and honours its mask."""
    old, name, x = node.operation, _name(node), node.inputs[0]
    if name == "Reshape" and isinstance(old, keras.Layer) and -1 not in old.target_shape:
        # A target that only repeats the input's width need not fix it.
        features = x.shape[2:], old.target_shape[1:]
        if None not in features[0] and math.prod(features[0]) == math.prod(features[1]):
            return keras.layers.Reshape((-1, *features[1]), name=old.name, dtype=old.dtype_policy)
    if x.ndim == mask_rank(x) == 3 and _swaps_last_axes(old, name):  # As after a mel spectrogram
        return FramesFirst(dtype=x.dtype)
    if max(map(mask_rank, node.inputs)) != 2:
        return None
    if name == "Concatenate" and _axes(node) == {1}:
        is_layer = isinstance(old, keras.Layer)
        return Join(**old.get_config()) if is_layer else Join(1, dtype=x.dtype)
    if name == "Flip" and _axes(node) == {1}:
        return layers.SequenceReverse(dtype=x.dtype)
    key = _key(node) if name == "GetItem" else None
    if not key or not isinstance(key[1], slice) or key[1] in (_ALL, *_ONE_STEP) or key[2:]:
        return None
    start, stop, step = key[1].start or 0, key[1].stop, key[1].step or 1
    if step < 0:
        return layers.SequenceReverse(dtype=x.dtype) if key[1] == slice(None, None, -1) else None
    if (start, stop, x.ndim) == (0, None, 3) and is_float(x.dtype):
        # Unlike a `Slice`, it streams.
        return layers.MaxPooling1D(1, step, dtype=x.dtype, name=numbered(f"one_step_in_{step}"))
    # From the end to a place at the front, a short row gives more steps than the whole width.
    return None if start < 0 <= (-1 if stop is None else stop) else Slice(start, stop, step)


def expansion(node: Node) -> Callable[[Tensor], Nest] | None:
    """The call as a function of its one tensor, in operations that have rules of their own."""
    old, name = node.operation, _name(node)
    if len(node.inputs) > 1 or mask_rank(node.inputs[0]) != 2 or isinstance(old, keras.Layer):
        return None
    if name == "GetItem":
        return _in_two_slices(key) if (key := _key(node)) else None
    axes = tuple(sorted(_axes(node)))
    if 0 in axes or 1 not in axes:
        return None

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x if is_float(x.dtype) else ops.cast(x, keras.config.floatx())
        deviations = x - ops.mean(x, axes, keepdims=True)
        return tuple(ops.mean(each, axes, old.keepdims) for each in (x, ops.square(deviations)))

    def deviation(x: Tensor) -> Tensor:  # A root has no derivative at the zero of an empty row.
        variance = moments(x)[1]
        is_spread = ops.cast(variance > 0, variance.dtype)
        return ops.sqrt(variance + (1 - is_spread)) * is_spread

    def difference(x: Tensor) -> Tensor:
        for _ in range(old.n):
            x = x[:, 1:] - x[:, :-1]
        return x

    return {
        "Diff": difference,
        "Moments": moments,
        "Std": deviation,
        "Var": lambda x: moments(x)[1],
    }.get(name)


def _in_two_slices(key: tuple[Any, ...]) -> Callable[[Tensor], Tensor] | None:
    _, steps, *features = key
    if steps in (_ALL, 0, -1, *_ONE_STEP):
        return None
    if features:
        return lambda x: x[(_ALL, _ALL, *features)][:, steps]
    if isinstance(steps, int):
        return lambda x: x[:, steps:][:, 0] if steps > 0 else x[:, : steps + 1][:, -1]
    if (steps.step or 1) > 0:
        return None
    start, stop = (None if each is None else -1 - each for each in (steps.start, steps.stop))
    return lambda x: x[:, ::-1][:, start : stop : -steps.step]


def _name(node: Node) -> str:
    return kinds.stock_name(node.operation)


def _axes(node: Node) -> set[int]:
    """The axes along which a call works. Without any, it works along all."""
    axes = getattr(node.operation, "axis", getattr(node.operation, "axes", None))
    rank = node.inputs[0].ndim
    return set(range(rank)) if axes is None else {axis % rank for axis in tree.flatten(axes)}


def _key(node: Node) -> tuple[Any, ...] | None:
    """The index of `x[:, steps, ...]`, without trailing `:`. For any other index, None."""
    x, key = node.args
    key = list(key) if isinstance(key, tuple | list) else [key]
    if not all(each is None or each is ... or isinstance(each, int | slice) for each in key):
        return None
    if ... in key:
        place, named = key.index(...), sum(each is not None for each in key) - 1
        key[place : place + 1] = [_ALL] * (x.ndim - named)
    while len(key) > 2 and key[-1] == _ALL:
        key.pop()
    return tuple(key) if len(key) > 1 and key[0] == _ALL and key[1] is not None else None


def _swaps_last_axes(old: Any, name: str) -> bool:
    if name == "Swapaxes":
        return {old.axis1 % 3, old.axis2 % 3} == {1, 2}
    order = getattr(old, "dims", None) or getattr(old, "axes", None) or ()
    return name in ("Permute", "Transpose") and tuple(order)[-2:] == (2, 1)


@keras.saving.register_keras_serializable("keras_varlen")
class Slice(MaskingPart):
    """`row[start:stop:step]` of each row's valid steps, for a positive `step`."""

    def __init__(self, start: int, stop: int | None, step: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start, self.stop, self.step = start, stop, step

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, None, mask)
        whole = x[:, self.start : self.stop : self.step]
        if mask is None:
            return whole
        prefix, width = Prefix.forwards(masking.never_empty(mask)), ops.shape(whole)[1]

        def place(index: int) -> Tensor:
            n = prefix.lengths
            return ops.maximum(n + index, 0) if index < 0 else ops.minimum(n, index)

        first, end = place(self.start), prefix.lengths if self.stop is None else place(self.stop)
        lengths = (ops.maximum(end - first, 0) + self.step - 1) // self.step
        valid = masking.first_steps(lengths, width)
        steps = ops.expand_dims(first, 1) + self.step * ops.arange(width, dtype="int32")
        y = native.take_steps(prefix.to_front(masking.never_empty(x)), masking.fill(steps, valid))
        return with_mask(masking.fill(y, valid), valid)

    def compute_output_spec(self, inputs: Tensor, mask: Tensor | None = None) -> keras.KerasTensor:
        rows, width, *rest = inputs.shape
        width = width and len(range(width)[self.start : self.stop : self.step])
        return keras.KerasTensor((rows, width, *rest), inputs.dtype)


@keras.saving.register_keras_serializable("keras_varlen")
class Join(SequenceLayer, keras.layers.Concatenate):
    """Puts each row's valid steps end to end. All steps of an input without a mask are valid."""

    time_behaviour = "global"

    def call(self, inputs: list[Tensor]) -> Tensor:
        joined, masks = super().call(list(map(ops.copy, inputs))), list(map(get_mask, inputs))
        if all(mask is None for mask in masks):
            return joined
        pairs = zip(inputs, masks, strict=True)
        own = [
            masking.full_mask(x) if mask is None else ops.cast(mask, "bool") for x, mask in pairs
        ]
        prefix = Prefix.forwards(ops.concatenate(own, axis=1))
        valid = masking.first_steps(prefix.lengths, ops.shape(joined)[1])
        return with_mask(masking.fill(prefix.to_front(joined), valid), valid)

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> None:
        return None  # `call` attaches it.


@keras.saving.register_keras_serializable("keras_varlen")
class FramesFirst(MaskingPart):
    """Swaps axes 1 and 2 of a mel spectrogram, whose mask marks the frames on its last axis."""

    def call(self, inputs: Tensor) -> Tensor:
        y, mask = ops.swapaxes(inputs, 1, 2), get_mask(inputs)
        return with_mask(y, None if mask is None else ops.any(mask, axis=1))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[2], input_shape[1]
