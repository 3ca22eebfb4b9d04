"""Calls a model as its user would, on arrays that `kv.pad` made.

Checks take their expected values from here, so this uses none of the feeder's code.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import allowing_for_rounding, difference, host, is_float, to_tensor
from keras_varlen._host.padding import pad
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.examples import Examples
from keras_varlen._keras import get_mask, set_mask, sublayers
from keras_varlen._keras.hooks import quiet_about_masks

EAGER_STEPS = 200
"""Up to this many steps, the eager loop is quicker than compiling the fused engine."""


class HostTensor(NamedTuple):
    """A tensor on the host, with its Keras mask."""

    array: np.ndarray
    mask: np.ndarray | None

    @classmethod
    def of(cls, y: Tensor) -> "HostTensor":
        if native.is_ragged(y):
            return cls(
                host(y.to_tensor()),
                host(ops.arange(y.bounding_shape()[1]) < y.row_lengths()[:, None]),
            )
        return cls(host(y), host(get_mask(y)))

    def valid(self, alone: Sequence["HostTensor"], left: bool) -> np.ndarray:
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

    def change(
        self,
        alone: Sequence["HostTensor"],
        left: bool,
        tolerance: float,
        like: np.ndarray | None = None,
    ) -> str | None:
        """How the valid values of a batch differ from those of its rows alone, if they do."""
        if self.array.shape[:1] != (len(alone),):
            return None
        valid = self.valid(alone, left)
        wanted = np.concatenate([own.array[own.valid([own], left)] for own in alone])
        if wanted.size != valid.sum():
            return "in its number of steps"
        actual, expected = (np.zeros(valid.shape, wanted.dtype) for _ in range(2))
        actual[valid], expected[valid] = self.array[valid], wanted
        return difference(actual, expected, tolerance, like)


def call_directly(
    model: keras.Model,
    examples: Examples,
    indices: Sequence[int],
    widths: Mapping[Axes, int] | None = None,
    unpadded: bool = False,
) -> Nest:
    """The outputs for those examples, with no more padding than `widths` or the model need.

    With `unpadded`, rows keep their length even where the model declares a width.
    """
    signature = examples.signature
    x = examples.batch(indices).x
    lengths: dict[Axes, Tensor] = {}
    masks: dict[Axes, Tensor] = {}
    for place, (each, column) in enumerate(zip(signature.data, examples.columns, strict=True)):
        if not each.axes:
            x[place] = to_tensor(x[place])
            continue
        value = each.padding_value
        value = value if value is not None else "" if each.dtype == "string" else 0
        sizes = [signature.fixed_width(level) or (widths or {}).get(level) for level in each.levels]
        sizes[0] = None if unpadded else sizes[0]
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
        masks[each.axes] = to_tensor(mask)
        if each.ragged:
            x[place] = native.to_ragged(x[place], lengths[each.axes[:1]])
        elif signature.attaches_mask(each) and not mask.all():
            set_mask(x[place], masks[each.axes])
    inputs, keywords = signature.arguments(x, lengths, masks)
    with quiet_about_masks():
        # `call` skips the check of the declared width.
        call = model.call if unpadded and isinstance(model, keras.Function) else model
        return call(inputs, **keywords, training=False)


def values(outputs: Nest) -> list[HostTensor]:
    return [HostTensor.of(y) for y in tree.flatten(outputs)]


def tolerance_of(model: keras.Model) -> float:
    """The share of its scale by which two ways to compute a result may differ."""
    return allowing_for_rounding(1e-3, [layer.compute_dtype for layer in sublayers(model)], 5e-2)


def keeping_state() -> keras.StatelessScope:
    """Within this, calls leave moving statistics, seeds and recurrent states as they were."""
    return keras.StatelessScope(collect_losses=True)
