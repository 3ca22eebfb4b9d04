"""Keeps padding out of what a layer adds up over its batch: penalties and statistics.

Keras computes both inside the layer's own call, where a wrapper cannot pass a mask. So a
wrapper opens a scope, which says what counts for each layer inside it, and hooks read that:

    TimeDistributed(Sequential([KeepMask(Dense(activity_regularizer=...))]))
    scope of TimeDistributed    which of the `batch * time` rows are steps; `time` make one row
    scope of KeepMask           which inner steps of those rows are valid
    hook of Dense               the penalty where both hold, times `time`
"""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.checks import PaddingWarning
from keras_varlen._core.masking import masked_moments
from keras_varlen._core.values import at_least_float32, dtype_of, sizes_agree
from keras_varlen._engine.recurrent import protocol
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


class Steps(NamedTuple):
    """Where a reading has found the steps in the tensors of some layers."""

    layouts: Mapping[int, Layout | None] = {}  # As in `Reading`
    masks: Mapping[int, Tensor] = {}  # By axis of time


class _Scope(NamedTuple):
    layers: frozenset[int]  # By `id`
    mask: Tensor | None  # Covers the leading axes of their tensors
    least_rank: int = 0  # Tensors of a lower rank have no steps.
    time: Size = None  # If given, this many of their rows make one row outside.
    steps: Steps = Steps()  # It overrides `mask`.


_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("scopes", default=())
_traced: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def make_sublayers(layer: keras.Layer, inputs: Nest) -> None:
    """Lets a layer make the sublayers of its first call now, so that a scope finds them."""
    if layer in _traced or in_symbolic_scope():
        return
    _traced.add(layer)
    specs = tree.map_structure(lambda x: keras.KerasTensor(protocol.shapes(x), dtype_of(x)), inputs)
    trace_if_unbuilt(layer, layer, specs)


def trace_if_unbuilt(layer: keras.Layer, call: Callable[[Nest], Nest], specs: Nest) -> None:
    """Traces `call(specs)` if a part of `layer` is not built, which builds that part."""
    if not all(part.built for part in sublayers(layer)):
        with contextlib.suppress(Exception):  # A real fault shows in the real call.
            compute_output_spec(call, specs)


def adds_up(layer: keras.Layer) -> bool:
    """Whether a part of a layer has statistics or an activity penalty."""
    normalises = keras.layers.BatchNormalization
    return any(x.activity_regularizer or isinstance(x, normalises) for x in sublayers(layer))


def own_penalty(layer: keras.Layer) -> contextlib.AbstractContextManager[Any]:
    """Within this, the penalty of one of our layers follows the masks on its outputs."""
    if layer.activity_regularizer is None:
        return contextlib.nullcontext()
    return hooks.hooking([layer], "activity_regularizer", _penalty_hook)


def counting(
    layer: keras.Layer,
    mask: Tensor,
    least_rank: int = 0,
    steps: Steps = Steps(),  # noqa: B008
) -> contextlib.AbstractContextManager[None]:
    """Within this, `layer` and all inside it count only the steps that `mask` marks."""
    return _opened(layer, _Scope(_ids(layer), mask, least_rank, steps=steps))


def folded(
    layer: keras.Layer, mask: Tensor | None, time: Size
) -> contextlib.AbstractContextManager[None]:
    """`counting`, for a layer whose rows are the `time` steps of each row outside."""
    return _opened(layer, _Scope(_ids(layer), mask, time=time))


@contextlib.contextmanager
def regrouped() -> Iterator[None]:
    """Within this, layers have other rows than the open scopes describe, and add nothing up."""
    token = _scopes.set(())
    try:
        yield
    finally:
        _scopes.reset(token)


def steps_counted(layer: keras.Layer, x: Tensor, mask: Tensor | None) -> Tensor | None:
    """What counts of a sequence that `layer` received, as a mask of two axes or more."""
    counted = _counted(layer, x, mask)
    if counted is None or len(counted.shape) > 1:
        return counted
    return masking.spread(counted, ops.shape(x)[:2])


def penalty(layer: keras.Layer, y: Tensor, mask: Tensor | None) -> Tensor:
    """The activity penalty of a layer's output, before any division by its rows."""
    return _total(layer, hooks.regularizer(layer), y, mask)


def _ids(layer: keras.Layer) -> frozenset[int]:
    return frozenset(map(id, sublayers(layer)))


@contextlib.contextmanager
def _opened(layer: keras.Layer, scope: _Scope) -> Iterator[None]:
    parts = sublayers(layer)
    penalised = [part for part in parts if part.activity_regularizer is not None]
    normalising = [part for part in parts if isinstance(part, keras.layers.BatchNormalization)]
    with contextlib.ExitStack() as stack:
        stack.callback(_scopes.reset, _scopes.set((*_scopes.get(), scope)))
        for part in penalised:
            stack.enter_context(hooks.hooking([part], "activity_regularizer", _penalty_hook))
            stack.enter_context(hooks.early_masks(part))
        for part in normalising:
            stack.enter_context(hooks.moments(part, _moments_hook))
        if penalised or normalising:
            for part in parts:
                stack.enter_context(hooks.running_once(part))
        yield


def _counted(layer: keras.Layer, x: Tensor, mask: Tensor | None) -> Tensor | None:
    """The part of a layer's tensor that both its own mask and the open scopes mark."""
    masks = [None if mask is None else ops.cast(mask, "bool")]
    for scope in reversed(_scopes.get()):
        if id(layer) not in scope.layers:
            continue
        if id(layer) in scope.steps.layouts:
            layout = scope.steps.layouts[id(layer)]
            if layout and not is_leading(layout):  # A mask that Keras has passed on is misplaced.
                return _placed(layer, layout, x, scope.steps.masks)
            masks.append(_leading(layout, scope.steps.masks) if layout else None)
        elif scope.mask is not None and len(x.shape) >= max(
            scope.least_rank, len(scope.mask.shape)
        ):
            if sizes_agree(scope.mask.shape, x.shape):
                masks.append(scope.mask)
            elif not sizes_agree(scope.mask.shape[:1], x.shape):
                warnings.warn(
                    f"Padding reaches the statistics or the activity penalty of layer "
                    f"{layer.name!r}, because its rows are not those of the wrapper round it. "
                    "To fold an axis into the batch, use `kv.layers.TimeDistributed`.",
                    PaddingWarning,
                    stacklevel=2,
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


def _penalty_hook(layer: keras.Layer, regularizer: Regularizer, y: Tensor) -> Tensor:
    mask = get_mask(y)
    if mask is not None:
        # A `Dense` passes a mask on although it took the mask's last axis for features.
        most = len(y.shape) - isinstance(layer, keras.layers.Dense)
        if len(mask.shape) > most or not sizes_agree(mask.shape, y.shape):
            mask = None
    return _total(layer, regularizer, y, mask)


def _total(layer: keras.Layer, regularizer: Regularizer, y: Tensor, mask: Tensor | None) -> Tensor:
    valid = _counted(layer, y, mask)
    layouts = (scope.steps.layouts.get(id(layer)) for scope in _scopes.get())
    if any(each and not is_leading(each) for each in layouts):
        require_zero_sum(layer, regularizer)
    total = regularizer(y) if valid is None else of_valid(layer, regularizer, y, valid)
    for scope in _scopes.get() if AVERAGES_PENALTIES else ():
        if any(p.time is not None and not p.axis for p in scope.steps.layouts.get(id(layer)) or ()):
            # Keras divides by the size of axis 0, which here counts padding.
            kept = ops.any(ops.reshape(valid, (ops.shape(y)[0], -1)), axis=1)
            total = at_least_float32(total) / ops.maximum(ops.mean(ops.cast(kept, "float32")), 1e-9)
        if id(layer) in scope.layers and scope.time is not None and len(y.shape):
            total = at_least_float32(total)
            total = total * ops.cast(scope.time, total.dtype)  # Keras divides by all the rows.
    return total


def _moments_hook(
    layer: keras.Layer, original: Callable[..., Any], x: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    valid = _counted(layer, x, mask)
    if valid is None:
        return original(x, mask)
    if hooks.owner_of_moments(layer) not in (keras.layers.BatchNormalization, CustomMoments):
        raise ValueError(
            f"Cannot keep padded steps out of the statistics of {layer.name!r}, which computes "
            "them in its own way. Use `kv.layers.BatchNormalization`, or freeze the layer."
        )
    return masked_moments(layer, masking.fill(x, valid), valid)


_SUMS_FROM_ZERO = keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2
_sums: weakref.WeakKeyDictionary[keras.Layer, Regularizer] = weakref.WeakKeyDictionary()


def of_valid(layer: keras.Layer, regularizer: Regularizer, y: Tensor, mask: Tensor) -> Tensor:
    """The sum of the penalties of `y` where `mask`, which covers its leading axes, is true."""
    y = at_least_float32(y)
    if type(regularizer) in _SUMS_FROM_ZERO or in_symbolic_scope():
        return regularizer(masking.fill(y, mask))
    _require_sum(layer, regularizer, Spec.of(y, mask))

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


def require_zero_sum(layer: keras.Layer, regularizer: Regularizer) -> None:
    if type(regularizer) not in _SUMS_FROM_ZERO:
        raise ValueError(
            f"The steps of layer {layer.name!r} are not on axis 1, so padding would change its "
            "activity penalty. Use `L1`, `L2` or `L1L2` there, or `kv.layers.Unpadded`."
        )


def _require_sum(layer: keras.Layer, regularizer: Regularizer, spec: Spec) -> None:
    """Reads, once for a layer, that a batch's penalty is the sum of its steps'."""
    if _sums.get(layer) is not regularizer and not sums.adds_up(regularizer, spec):
        raise ValueError(
            f"The activity regularizer of layer {layer.name!r} is not a sum over steps, so padding "
            "would change its penalty. Use one that adds up a value for each step, or wrap the "
            "stock layer in `kv.layers.Unpadded`."
        )
    _sums[layer] = regularizer
