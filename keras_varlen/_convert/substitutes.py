"""Layers that stand in for operations which move steps, and which no padding can fool."""

import math
from typing import Any

import keras

from keras_varlen import layers
from keras_varlen._convert.parts import FramesFirst
from keras_varlen._graph import kinds
from keras_varlen._graph.graph import symbols
from keras_varlen._keras import get_mask


def substitute_layer(old: Any, args: Any) -> keras.Layer | None:
    """A layer that does to `args[0]` what a stock operation does, and can honour its mask."""
    if not kinds.is_stock(old) or not symbols(args[:1]):
        return None
    name, x = type(old).__name__, symbols(args[:1])[0]
    axis = getattr(old, "axis", None)
    along_time = axis is not None and [a % x.ndim for a in keras.tree.flatten(axis)] == [1]
    if isinstance(old, keras.layers.Reshape) and -1 not in old.target_shape:
        # A target that only repeats the input's width need not fix it.
        features = x.shape[2:], old.target_shape[1:]
        if None not in features[0] and math.prod(features[0]) == math.prod(features[1]):
            return keras.layers.Reshape((-1, *features[1]), name=old.name, dtype=old.dtype_policy)
    mel_layout = x.ndim == 3 and getattr(get_mask(x), "ndim", 0) == 3
    if mel_layout and _swaps_last_axes(old):
        return FramesFirst(dtype=x.dtype)
    if isinstance(old, keras.Layer):
        return None
    if name == "Flip" and along_time:
        return layers.SequenceReverse(dtype=x.dtype)
    if name == "Concatenate" and along_time:
        return keras.layers.Concatenate(1, dtype=x.dtype)
    return _slice_layer(args[1], x) if name == "GetItem" and x.ndim == 3 else None


def slices_time(old: Any, args: Any) -> bool:
    """Whether a call indexes axis 1 with a slice that may leave steps out."""
    if type(old).__name__ != "GetItem" or not isinstance(args[1], tuple):
        return False
    key = args[1]
    if key[0] is ...:
        key = (slice(None),) * (args[0].ndim - len(key) + 1) + key[1:]
    return len(key) > 1 and isinstance(key[1], slice) and key[1] != slice(None)


def _swaps_last_axes(old: Any) -> bool:
    if type(old).__name__ == "Swapaxes":
        return {old.axis1 % 3, old.axis2 % 3} == {1, 2}
    order = getattr(old, "dims", None) or getattr(old, "axes", None) or ()
    return type(old).__name__ in ("Permute", "Transpose") and tuple(order)[-2:] == (2, 1)


def _slice_layer(key: Any, x: keras.KerasTensor) -> keras.Layer | None:
    everything = slice(None)
    if not isinstance(key, tuple) or len(key) < 2 or not isinstance(key[1], slice):
        return None
    if (
        key[1] == everything
        or any(part not in (everything, ...) for part in (key[0], *key[2:]))
        or key[0] is ...
    ):
        return None
    start, stop, step = key[1].start, key[1].stop, key[1].step
    if (start, stop, step) == (None, None, -1):
        return layers.SequenceReverse(dtype=x.dtype)
    if not start and stop is None and (step or 1) > 1:
        return layers.MaxPooling1D(1, step, dtype=x.dtype)
    if step in (None, 1) and (start or 0) >= 0 and (stop is None or stop < 0):
        return keras.layers.Cropping1D((start or 0, -(stop or 0)), dtype=x.dtype)
    return None
