"""Makes Keras count each row or step once, in the gradient and in the figures that it reports.

Keras takes the mean of each batch, and weighs it by 1 in the gradient and by its rows in the
report. Where batches differ in rows or steps, both weights are wrong. One `sample_weight` cannot
mend both, and it would reach the weighted metrics too. So a batch for Keras' own steps carries
an *entry* in its place, and hooks on the objects that `compile` made hand out its parts:

    the loss      L = loss(y, y_pred, weights) * scale     whose mean over an epoch is exact
    the report    takes L / share, with the weight `share`
    the metrics   get the plain weights, and those that take none get what is valid

A batch without an entry passes through the hooks unchanged.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import keras
from keras import ops, tree

from keras_varlen._backend import keep_mask_for_metrics, native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import callers, from_keras, get_mask, in_symbolic_scope, set_mask, training
from keras_varlen._keras.assumptions import relies_on

_WEIGHTS = "varlen_weights"

Update = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Turns a batch's loss into the value and the weight that a tracker should take."""

_for_output: ContextVar[Update | None] = ContextVar("for_output", default=None)
_for_total: ContextVar[Update | None] = ContextVar("for_total", default=None)
_is_booking: ContextVar[bool] = ContextVar("is_booking", default=False)
_by_rows: weakref.WeakSet[keras.losses.Loss] = weakref.WeakSet()


def entry(
    weights: Nest,
    scales: list[Tensor],
    shares: list[Tensor],
    row_scale: Tensor,
    steps: Mapping[int, Tensor],
    rows: Mapping[int, Tensor],
) -> dict[str, Nest]:
    """What stands for `sample_weight`. Each number is repeated for each row, as replicas split it.

    Args:
        weights: The plain weights of each target.
        scales: For each flat target, what its loss divides by, over the mean count of a batch.
        shares: The same without the empty rows.
        row_scale: The scale of the losses that layers add, which are means over the rows.
        steps: The valid steps of the targets that have a loss at each, by index.
        rows: The real rows of the other targets, if there can be empty ones.
    """
    found = {"scales": tuple(scales), "shares": tuple(shares), "row_scale": row_scale}
    found |= {f"steps {index}": valid for index, valid in steps.items()}
    return {_WEIGHTS: weights, **found} | {f"rows {index}": real for index, real in rows.items()}


@dataclass(frozen=True)
class _Part:
    """One target's part of an entry. Keras routes it to that target's loss."""

    weights: Tensor
    scale: Tensor
    share: Tensor
    steps: Tensor | None
    rows: Tensor | None


def install(model: keras.Model) -> None:
    """Hooks a compiled model, once. Its next `compile` replaces all that is hooked."""
    for name in ("_flat_losses", "_flat_weighted_metrics", "_loss_tracker"):
        relies_on(name)
    loss, metrics = model._compile_loss, model._compile_metrics
    if metrics is not None:
        _hook(metrics, "update_state", _update_metrics, metrics)
    if loss is not None:
        _hook(loss, "call", _total, model)
        _hook(loss, "build", _build, loss)
        _hook(model._loss_tracker, "update_state", _track, _for_total)
        _hook_outputs(loss)


def is_booking() -> bool:
    """Whether the calling loss gets the weights of an entry."""
    return _is_booking.get()


def weights_are_plain() -> bool:
    """Whether the calling loss is known to get weights that hold no scale of their batch."""
    if is_booking() or callers.is_evaluating():
        return True
    caller = callers.running()
    data = tree.flatten(caller.names["x"]) if caller and caller.method == "fit" else []
    has_arrays = bool(data) and all(hasattr(x, "shape") for x in data)
    return has_arrays or any(getattr(x, "_varlen_is_followed", False) for x in data)


def note_count(loss: keras.losses.Loss, count: Tensor) -> None:
    """Has `evaluate` weigh a mean that is given no entry by the `count` that it divides by."""
    step = None if is_booking() else callers.running_step()
    if step is None or step.method != "test_step":
        return
    compiled = getattr(step.model._compile_loss, "_flat_losses", None) or []
    if any(getattr(each.loss, "__wrapped__", each.loss) is loss for each in compiled):
        install(step.model)
        for noted in (_for_output, _for_total)[: 2 if len(compiled) == 1 else 1]:
            noted.set(lambda value: (value, count))


def _hook(owner: Any, name: str, hook: Callable[..., Any], *first: Any) -> None:
    if getattr(getattr(owner, name), "func", None) is not hook:
        vars(owner)[name] = functools.partial(hook, *first, getattr(owner, name))


def _build(compiled: Any, build: Callable[..., None], /, *args: Any) -> None:
    build(*args)
    _hook_outputs(compiled)


def _hook_outputs(compiled: Any) -> None:
    for index, each in enumerate(compiled._flat_losses or []):
        if getattr(each.loss, "func", None) is not _scaled:
            scaled = functools.partial(_scaled, each.loss)
            scaled.__wrapped__ = each.loss  # type: ignore[attr-defined]
            compiled._flat_losses[index] = each._replace(loss=scaled)
    for tracker in compiled.metrics:
        _hook(tracker, "update_state", _track, _for_output)


def _is_entry(sample_weight: Any) -> bool:
    return isinstance(sample_weight, Mapping) and _WEIGHTS in sample_weight


def _parts(given: Mapping[str, Nest]) -> Nest:
    columns = zip(tree.flatten(given[_WEIGHTS]), given["scales"], given["shares"], strict=True)
    parts = [
        _Part(*each, given.get(f"steps {index}"), given.get(f"rows {index}"))
        for index, each in enumerate(columns)
    ]
    return tree.pack_sequence_as(given[_WEIGHTS], parts)


def _total(
    model: keras.Model, call: Callable[..., Tensor], y: Nest, y_pred: Nest, given: Any = None
) -> Tensor:
    _for_total.set(None)
    if not _is_entry(given):
        return call(y, y_pred, given)
    parts, names = _parts(given), model._compile_loss.output_names or ()
    if isinstance(y_pred, list | tuple) and isinstance(parts, Mapping) and set(parts) == set(names):
        parts = [parts[name] for name in names]  # Keras does this for the targets alone.
    total = call(y, y_pred, parts)
    if in_symbolic_scope():
        return total
    _for_total.set(functools.partial(_unscaled, given["shares"]))
    # The penalties on weights come last. They are the same for any batch, and need no scale.
    losses, fixed = model.losses, sum(v.regularizer is not None for v in model.trainable_weights)
    for added in map(model._aggregate_additional_loss, losses[: len(losses) - fixed]):
        total = total + ops.cast(added, total.dtype) * (_number(given["row_scale"], total) - 1)
    return total


def _scaled(loss: keras.losses.Loss, y: Tensor, y_pred: Tensor, part: Any = None) -> Tensor:
    _for_output.set(None)
    if not isinstance(part, _Part):
        return loss(y, y_pred, part)
    if part.steps is not None:
        sizes = zip(y_pred.shape, part.steps.shape, strict=False)
        fits = len(y_pred.shape) >= len(part.steps.shape)
        fits = fits and all(m == n or None in (m, n) for m, n in sizes)
        # A loss that reads whole rows, as a CRF's does, has no use for a mask that comes so late.
        if fits and get_mask(y_pred) is None and not getattr(loss, "_by_row", False):
            set_mask(y_pred, part.steps > 0)
    if get_mask(y_pred) is not None:
        keep_mask_for_metrics(y_pred, get_mask(y_pred))
    if part.rows is not None:
        _require_rows(loss, y, y_pred)
    token = _is_booking.set(True)
    try:
        value = loss(y, y_pred, part.weights)
    finally:
        _is_booking.reset(token)
    if in_symbolic_scope():
        return value
    _for_output.set(functools.partial(_unscaled, [part.share]))
    is_stock_mean = not hasattr(loss, "_by_row") and loss.reduction not in ("sum", "none", None)
    if part.steps is not None and is_stock_mean:  # Keras takes a mean on each replica.
        own = ops.cast(ops.sum(part.steps), value.dtype)
        replicas, total = map(native.sum_over_replicas, (ops.ones_like(own), own))
        value = value * ops.divide_no_nan(own * replicas, total)
    return value * _number(part.scale, value)


def _require_rows(loss: keras.losses.Loss, y: Tensor, y_pred: Tensor) -> None:
    """A user's loss that takes the mean of the batch itself would count the empty rows in it."""
    if _is_ours(getattr(loss, "fn", type(loss))) or loss in _by_rows:
        return
    if not len(loss.call(*(ops.cast(x, loss.dtype) for x in (y, y_pred))).shape):
        _refuse_scalar(loss)
    _by_rows.add(loss)


def _refuse_scalar(score: Any) -> NoReturn:
    raise ValueError(
        f"{score.name!r} returns one number for the batch, in which its empty rows would count. "
        "Have it return a value for each row, as with `axis=-1` in its mean."
    )


def _number(repeated: Tensor, like: Tensor) -> Tensor:
    return ops.cast(ops.max(repeated, initial=0), like.dtype)  # A replica may get no row.


def _unscaled(shares: list[Tensor], value: Tensor) -> tuple[Tensor, Tensor]:
    share = sum(_number(each, value) for each in shares) / len(shares)
    return ops.divide_no_nan(value, share), share


def _track(
    noted: ContextVar[Update | None],
    update: Callable[..., None],
    /,
    values: Tensor,
    sample_weight: Any = None,
) -> None:
    own = noted.get()
    noted.set(None)
    update(*((values, sample_weight) if own is None else own(values)))


def _update_metrics(
    metrics: Any,
    update: Callable[..., None],
    /,
    y_true: Nest,
    y_pred: Nest,
    sample_weight: Any = None,
) -> None:
    if not _is_entry(sample_weight):
        return update(y_true, y_pred, sample_weight)
    if not metrics.built:
        metrics.build(y_true, y_pred)
    columns = map(metrics._flatten_y, (y_true, y_pred, _parts(sample_weight)))
    lists = metrics._flat_metrics, metrics._flat_weighted_metrics
    for plain, weighted, y, y_p, part in zip(*lists, *columns, strict=False):
        for metric in plain.metrics if plain else ():
            is_stock = from_keras(metric)
            _update(
                metric, y, y_p, part.steps if is_stock and part.rows is None else part.rows, part
            )
        for metric in weighted.metrics if weighted else ():
            _update(metric, y, y_p, part.weights, part)


def _update(metric: Any, y: Tensor, y_pred: Tensor, weights: Tensor | None, part: _Part) -> None:
    if weights is None or not isinstance(metric, keras.metrics.Mean):
        return metric.update_state(y, y_pred, sample_weight=weights)
    if (function := training.wrapped_function(metric)) is not None and not _is_ours(function):
        values = ops.convert_to_tensor(function(y, y_pred, **training.loss_options(metric)))
        rank = len(values.shape)
        if part.steps is not None and rank < 2:  # It takes a mean itself, and answers for padding.
            own = ops.max(weights, axis=1) if rank else ops.sum(weights)
            return keras.metrics.Mean.update_state(metric, values, own)
        if not rank and part.rows is not None:
            _refuse_scalar(metric)
    if part.steps is not None:
        # Keras takes each row's mean over its width, by which a step of a narrow batch weighs more.
        weights = weights * ops.cast(math.prod(ops.shape(part.steps)[1:]), weights.dtype)
    return metric.update_state(y, y_pred, sample_weight=weights)


def _is_ours(code: Any) -> bool:
    """Whether a function or a class is Keras' or this package's, and not a user's."""
    return str(getattr(code, "__module__", "")).startswith(("keras.", "keras_varlen."))
