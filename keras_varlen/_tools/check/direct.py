"""Calls a model as its user would, on arrays that `kv.pad` made.

Checks take their expected values from here, so this uses none of the feeder's code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import allowing_for_rounding, host, is_float, to_tensor
from keras_varlen._host.padding import pad
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.examples import Examples
from keras_varlen._keras import get_mask, set_mask, sublayers
from keras_varlen._keras.hooks import quiet_about_masks


@dataclass
class HostTensor:
    array: np.ndarray
    mask: np.ndarray | None = None  # Keras' mask of it

    @classmethod
    def of(cls, y: Tensor) -> "HostTensor":
        if native.is_ragged(y):
            mask = ops.arange(y.bounding_shape()[1]) < y.row_lengths()[:, None]
            return cls(host(y.to_tensor()), host(mask))
        return cls(host(y), host(get_mask(y)))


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
        dtype = "float32" if fractional and not is_float(each.dtype) else x[place].dtype
        side, depth = signature.side(each.axes), column.depth
        rows, size = [column.rows[i] for i in indices], tuple(sizes) if depth == 2 else sizes[0]
        padded, counts = pad(rows, value, max_length=size, dtype=dtype, side=side, depth=depth)
        counts = list(counts) if depth == 2 else [counts]
        lengths.update(zip(each.levels, map(to_tensor, counts), strict=True))
        x[place] = to_tensor(each.in_shape(padded))
        step = np.arange(padded.shape[depth])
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
