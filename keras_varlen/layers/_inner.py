"""Keeps padding out of what a layer adds up over its batch: penalties and statistics.

Keras computes both inside the layer's own call, where a wrapper cannot pass a mask. So a
wrapper opens a scope, which says what counts for each layer inside it, and hooks read that:

    TimeDistributed(Sequential([KeepMask(Dense(activity_regularizer=...))]))
    scope of TimeDistributed    which of the `batch * time` rows are steps; `time` make one row
    scope of KeepMask           which inner steps of those rows are valid
    hook of Dense               the penalty where both hold, times `time`
"""

import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32, sizes_agree
from keras_varlen._keras import (
    AVERAGES_PENALTIES,
    compute_output_spec,
    get_mask,
    hooks,
    in_symbolic_scope,
    sublayers,
)
from keras_varlen._keras.subclassing import CustomMoments
from keras_varlen._reading import Spec, sums
from keras_varlen._reading.reading import Layout, is_leading, valid_entries

Regularizer = Callable[[Tensor], Tensor]


class _Counting(NamedTuple):
    """A scope. What a reading has found, in `layouts`, overrides `mask`."""

    layers: frozenset[int]  # By `id`
    mask: Tensor | None  # Covers the leading axes of their tensors
    least_rank: int = 0  # Tensors of a lower rank have no steps.
    time: Size = None  # If given, this many of their rows make one row outside.
    layouts: Mapping[int, Layout | None] = {}  # As in `Reading`
    by_time: Mapping[int, Tensor] = {}  # The mask of each axis of time in those


_SUMS_FROM_ZERO = keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2
_scopes: ContextVar[tuple[_Counting, ...]] = ContextVar("scopes", default=())
_sums: weakref.WeakKeyDictionary[keras.Layer, Regularizer] = weakref.WeakKeyDictionary()


def trace_if_unbuilt(layer: keras.Layer, call: Callable[[Nest], Nest], specs: Nest) -> None:
    """Traces `call(specs)` if a part of `layer` is not built, which builds that part."""
    if not all(part.built for part in sublayers(layer)):
        with contextlib.suppress(Exception):  # A real fault shows in the real call.
            compute_output_spec(call, specs)


def mask_takers(layer: keras.Layer) -> list[keras.Layer]:
    """The parts of a layer whose `call` has a parameter for the mask."""
    return [part for part in sublayers(layer) if "mask" in inspect.signature(part.call).parameters]


def adds_up(layer: keras.Layer) -> bool:
    """Whether a part of a layer has statistics or an activity penalty."""
    normalises = keras.layers.BatchNormalization
    return any(x.activity_regularizer or isinstance(x, normalises) for x in sublayers(layer))


def own_penalty(*layers: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Within this, the penalties of these layers follow the masks on their outputs."""
    penalised = [layer for layer in layers if layer.activity_regularizer is not None]
    return hooks.hooking(penalised, "activity_regularizer", _penalty_hook)


@contextlib.contextmanager
def counting(layer: keras.Layer, mask: Tensor | None, **details: Any) -> Iterator[None]:
    """Within this, `layer` and all inside it count only the steps that `mask` marks.

    The `details` are further fields of `_Counting`.
    """
    parts = sublayers(layer)
    scopes = *_scopes.get(), _Counting(frozenset(map(id, parts)), mask, **details)
    with hooks.setting(_scopes, scopes), own_penalty(*parts), contextlib.ExitStack() as stack:
        stack.enter_context(hooks.running_once(*parts if adds_up(layer) else ()))
        for part in parts:
            if part.activity_regularizer is not None:
                stack.enter_context(hooks.early_masks(part))
            if isinstance(part, keras.layers.BatchNormalization):
                stack.enter_context(hooks.moments(part, _moments_hook))
        yield


def regrouped() -> contextlib.AbstractContextManager[None]:
    """Within this, layers have other rows than the open scopes describe, and add nothing up."""
    return hooks.setting(_scopes, ())


def counted(layer: keras.Layer, x: Tensor, mask: Tensor | None) -> Tensor | None:
    """The part of a layer's tensor that both its own mask and the open scopes mark."""
    masks, rank = [None if mask is None else ops.cast(mask, "bool")], len(x.shape)
    for scope in reversed(_scopes.get()):
        if id(layer) not in scope.layers:
            continue
        if id(layer) in scope.layouts:
            layout = scope.layouts[id(layer)]
            if layout and not is_leading(layout):  # A mask that Keras has passed on is misplaced.
                return _placed(layer, layout, x, scope.by_time)
            masks.append(_leading(layout, scope.by_time) if layout else None)
        elif scope.mask is not None and rank >= max(scope.least_rank, len(scope.mask.shape)):
            if sizes_agree(scope.mask.shape, x.shape):
                masks.append(scope.mask)
            elif not sizes_agree(scope.mask.shape[:1], x.shape) and adds_up(layer):
                raise ValueError(
                    f"Padding would reach the statistics or the activity penalty of layer "
                    f"{layer.name!r}, because its rows are not those of the wrapper round it. "
                    "To fold an axis into the batch, use `kv.layers.TimeDistributed`."
                )
        if scope.time is not None:
            break  # Its mask includes those of the scopes outside, which have other rows.
    return _lengths.one_mask(masks)


def _leading(layout: Layout, masks: Mapping[int, Tensor]) -> Tensor:
    if len(layout) == 1:
        return ops.any(ops.concatenate(list(map(masking.steps_of, masks.values())), 1), axis=1)
    mask = masks[layout[1].time or 0]
    return mask if len(layout) > 2 else masking.steps_of(mask)


def _placed(layer: keras.Layer, layout: Layout, x: Tensor, masks: Mapping[int, Tensor]) -> Tensor:
    if any(len(mask.shape) > 2 for mask in masks.values()):
        raise ValueError(
            f"Cannot keep padding out of what layer {layer.name!r} adds up, as its steps of two "
            "levels are not on axes 1 and 2. To fold an axis, use `kv.layers.TimeDistributed`."
        )
    return ops.broadcast_to(valid_entries(layout, x, masks), ops.shape(x))


def fitting_mask(layer: keras.Layer, y: Tensor) -> Tensor | None:
    """The mask on a layer's output, unless the layer passed on one that no longer describes it."""
    mask = get_mask(y)
    # A `Dense` passes a mask on although it took the mask's last axis for features.
    most = len(y.shape) - isinstance(layer, keras.layers.Dense)
    fits = mask is not None and len(mask.shape) <= most and sizes_agree(mask.shape, y.shape)
    return ops.cast(mask, "bool") if fits else None


def _penalty_hook(layer: keras.Layer, _: Regularizer, y: Tensor) -> Tensor:
    return penalty(layer, y, fitting_mask(layer, y))


def penalty(layer: keras.Layer, y: Tensor, mask: Tensor | None) -> Tensor:
    """The activity penalty of a layer's output, before any division by its rows."""
    regularizer, valid = hooks.regularizer(layer), counted(layer, y, mask)
    layouts = (scope.layouts.get(id(layer)) for scope in _scopes.get())
    if type(regularizer) not in _SUMS_FROM_ZERO and not all(map(is_leading, filter(None, layouts))):
        raise ValueError(
            f"The steps of layer {layer.name!r} are not on axis 1, so padding would change its "
            "activity penalty. Use `L1`, `L2` or `L1L2` there, or `kv.layers.Unpadded`."
        )
    total = regularizer(y) if valid is None else _of_valid(layer, regularizer, y, valid)
    for scope in _scopes.get() if AVERAGES_PENALTIES else ():
        if any(p.time is not None and not p.axis for p in scope.layouts.get(id(layer)) or ()):
            # Keras divides by the size of axis 0, which here counts padding.
            kept = ops.any(ops.reshape(valid, (ops.shape(y)[0], -1)), axis=1)
            total = at_least_float32(total) / ops.maximum(ops.mean(ops.cast(kept, "float32")), 1e-9)
        if id(layer) in scope.layers and scope.time is not None and len(y.shape):
            total = at_least_float32(total)
            total = total * ops.cast(scope.time, total.dtype)  # Keras divides by all the rows.
    return total


def _of_valid(layer: keras.Layer, regularizer: Regularizer, y: Tensor, mask: Tensor) -> Tensor:
    """The sum of the penalties of `y` where `mask`, which covers its leading axes, is true."""
    y = at_least_float32(y)
    if type(regularizer) in _SUMS_FROM_ZERO or in_symbolic_scope():
        return regularizer(masking.fill(y, mask))
    if _sums.get(layer) is not regularizer and not sums.adds_up(regularizer, Spec.of(y, mask)):
        raise ValueError(
            f"The activity regularizer of layer {layer.name!r} is not a sum over steps, so padding "
            "would change its penalty. Use one that adds up a value for each step, or wrap the "
            "stock layer in `kv.layers.Unpadded`."
        )
    _sums[layer] = regularizer  # One reading is enough.

    # The regulariser may have no value at zero, as a logarithm has none. So the padding
    # gets copies of one valid step, whose share is then taken off again.
    depth, sizes = len(mask.shape), ops.shape(y)
    steps = ops.reshape(y, (1, math.prod(sizes[:depth]), *sizes[depth:]))
    valid = masking.never_empty(ops.reshape(mask, ops.shape(steps)[:2]))
    spare = masking.first_valid(masking.never_empty(steps), valid)
    spare = ops.reshape(spare, (*[1] * depth, *sizes[depth:]))
    padded = ops.sum(ops.cast(~mask, y.dtype))
    total = regularizer(masking.select(mask, y, spare))
    total = total - ops.where(padded > 0, padded * regularizer(spare), 0)
    return ops.where(ops.any(mask), total, 0)


def _moments_hook(
    layer: keras.Layer, original: Callable[..., Any], x: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    valid = counted(layer, x, mask)
    if valid is None:
        return original(x, mask)
    if hooks.owner_of_moments(layer) not in (keras.layers.BatchNormalization, CustomMoments):
        raise ValueError(
            f"Cannot keep padded steps out of the statistics of {layer.name!r}, which computes "
            "them in its own way. Use `kv.layers.BatchNormalization`, or freeze the layer."
        )
    return masking.masked_moments(layer, masking.fill(x, valid), valid)
