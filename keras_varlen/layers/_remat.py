"""Carries Keras masks into and out of a call that `keras.RematScope` computes twice.

Such a call receives and returns new tensors, which have no masks attached.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import is_float, is_tensor
from keras_varlen._keras import get_mask, set_mask, sublayers


def can_repeat(layer: keras.Layer, arguments: Nest) -> bool:
    """Whether computing a call again is harmless, and has a gradient to serve.

    A second run would draw other dropout masks, move statistics twice or add a loss twice.
    """
    flat = tree.flatten(arguments)
    if layer.non_trainable_variables or any(map(native.is_ragged, flat)):
        return False
    if any(part.activity_regularizer for part in sublayers(layer)[1:]):
        return False
    return any(map(_has_gradient, flat))


def keeping_masks(
    remat: Callable[[Callable[..., Any]], Callable[..., Any]], call: Callable[..., Nest]
) -> Callable[..., Nest]:
    """`remat(call)`, with the masks of the arguments and of the results in place."""

    def masked_call(*args: Any, **kwargs: Any) -> Nest:
        # Only floats cross the boundary as arguments. Flags and lengths then stay readable.
        flat = tree.flatten((args, kwargs))
        masks = {i: get_mask(x) for i, x in enumerate(flat) if _has_gradient(x)}
        layout: dict[str, Any] = {}

        def flat_call(*floats: Tensor, **_: Any) -> list[Tensor]:
            given = list(flat)
            for (index, mask), x in zip(masks.items(), floats, strict=True):
                set_mask(x, mask)
                given[index] = x
            inner_args, inner_kwargs = tree.pack_sequence_as((args, kwargs), given)
            results = call(*inner_args, **inner_kwargs)
            outputs = tree.flatten(results)
            layout["results"] = tree.map_structure(lambda _: 0, results)
            layout["masked"] = [i for i, y in enumerate(outputs) if get_mask(y) is not None]
            # TensorFlow differentiates every result, so masks leave as floats.
            return outputs + [ops.cast(get_mask(outputs[i]), "float32") for i in layout["masked"]]

        results = list(remat(flat_call)(*(flat[index] for index in masks)))
        count = len(results) - len(layout["masked"])
        for index, mask in zip(layout["masked"], results[count:], strict=True):
            set_mask(results[index], ops.cast(mask, "bool"))
        return tree.pack_sequence_as(layout["results"], results[:count])

    return masked_call


def _has_gradient(x: Any) -> bool:
    return is_tensor(x) and is_float(x.dtype)
