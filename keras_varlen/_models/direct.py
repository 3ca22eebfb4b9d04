"""Calls a model as its user would, on arrays that `kv.pad` made.

Checks take their expected values from here, so this uses none of the feeder's code.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import get_mask, native, set_mask
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import is_float, to_tensor
from keras_varlen._host.padding import pad
from keras_varlen._host.signature import Axes
from keras_varlen._models.examples import Examples


class Value(NamedTuple):
    """A tensor on the host, with its Keras mask."""

    array: np.ndarray
    mask: np.ndarray | None

    @classmethod
    def of(cls, y: Tensor) -> "Value":
        if native.is_ragged(y):
            return cls(
                host(y.to_tensor()),
                host(ops.arange(y.bounding_shape()[1]) < y.row_lengths()[:, None]),
            )
        return cls(host(y), host(get_mask(y)))

    def valid(self, alone: Sequence["Value"], left: bool) -> np.ndarray:
        """Marks the values of a batch that have a counterpart in its rows alone."""
        valid: Tensor = np.zeros(self.array.shape, bool)
        if not valid.ndim or len(valid) != len(alone):
            return valid
        # A layer that pools may pass on a mask that no longer fits.
        fits = self.mask is not None and self.mask.shape == valid.shape[: self.mask.ndim]
        for row, own in enumerate(alone):
            sizes = zip(own.array.shape[1:], valid.shape[1:], strict=False)
            part: list[Tensor] = [slice(m - n, m) if left else slice(n) for n, m in sizes]
            if fits and self.mask is not None and self.mask.ndim > 1:
                part[: self.mask.ndim - 1] = [self.mask[row]]
            valid[(row, *part)] = True
        return valid

    def beside(self, alone: Sequence["Value"], left: bool) -> tuple[np.ndarray, np.ndarray]:
        """The valid values of a batch, and those of its rows alone, end to end."""
        expected = [own.array[own.valid([own], left)] for own in alone]
        return self.array[self.valid(alone, left)], np.concatenate(expected)


def host(x: Tensor | None) -> Tensor:
    if x is None:
        return None
    return ops.convert_to_numpy(ops.cast(x, "float32") if "float16" in str(x.dtype) else x)


def call_directly(
    model: keras.Model,
    examples: Examples,
    indices: Sequence[int],
    widths: Mapping[Axes, int] | None = None,
) -> Nest:
    """The outputs for those examples, with no more padding than `widths` or the model need."""
    signature = examples.signature
    x = examples.batch(indices).x
    lengths: dict[Axes, Tensor] = {}
    for place, (each, column) in enumerate(zip(signature.data, examples.columns, strict=True)):
        if not each.axes:
            x[place] = to_tensor(x[place])
            continue
        value = each.padding_value
        value = value if value is not None else "" if each.dtype == "string" else 0
        sizes = [signature.fixed_width(level) or (widths or {}).get(level) for level in each.levels]
        fractional = isinstance(value, float) and not value.is_integer()
        side = signature.side(each.axes)
        padded, counts = pad(
            [column.rows[index] for index in indices],
            value,
            max_length=tuple(sizes) if column.depth == 2 else sizes[0],
            dtype="float32" if fractional and not is_float(each.dtype) else x[place].dtype,
            side=side,
            depth=column.depth,
        )
        counts = list(counts) if column.depth == 2 else [counts]
        lengths.update(zip(each.levels, map(to_tensor, counts), strict=True))
        x[place] = to_tensor(each.in_shape(padded))
        step = np.arange(padded.shape[column.depth])
        mask = (step if side == "right" else step[::-1]) < counts[-1][..., None]
        if each.ragged:
            x[place] = native.to_ragged(x[place], lengths[each.axes[:1]])
        elif signature.attaches_mask(each) and not mask.all():
            set_mask(x[place], to_tensor(mask))
    inputs, keywords = signature.arguments(x, lengths)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not support masking.*")
        return model(inputs, **keywords, training=False)


def values(outputs: Nest) -> list[Value]:
    return [Value.of(y) for y in tree.flatten(outputs)]
