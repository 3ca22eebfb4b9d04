"""Makes Keras count each row or step once, in the gradient and in the figures that it reports.

Keras takes the mean of each batch, and weighs it by 1 in the gradient and by its rows in the
report. Where batches differ in rows or steps, both weights are wrong. One `sample_weight` cannot
mend both, and it would reach the weighted metrics too. So `fit` and `evaluate` put an *entry* in
its place, and hooks on the one model that reads it hand out its parts:

    the model's own code    gets ordinary weights, with the scale in them
    the compiled loss       L = loss(y, y_pred, weights) * scale, whose mean over an epoch is exact
    the report              takes L / share, with the weight `share`
    the metrics             get the plain weights, and those that take none get what is valid
"""

import contextlib
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import keep_mask_for_metrics, native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import (
    compiled,
    get_mask,
    in_symbolic_scope,
    running,
    set_mask,
)
from keras_varlen._reading import own_mask
from keras_varlen._tools.fit import report
from keras_varlen._tools.fit.entries import (
    ENTRY,
    Book,
    Part,
    current,
    is_same,
    number,
    require_apart,
)
from keras_varlen.layers._base import zeroed

Scope = Callable[[Mapping[str, Nest]], contextlib.AbstractContextManager[Any]]
"""Shows a model's layers an entry."""

_KINDS = "train", "test", "predict"
_NORMALISING = (
    keras.losses.categorical_crossentropy,
    keras.losses.categorical_focal_crossentropy,
    keras.losses.sparse_categorical_crossentropy,
)


@dataclass
class Told:
    """What a hooked model knows of the running call, by kind of step. A trace reads it once."""

    weights: dict[str, running.Weights] = field(default_factory=dict)
    scopes: dict[str, Scope] = field(default_factory=dict)


def install(model: keras.Model) -> Told:
    """Hooks a model, and what its last `compile` made. Hooking it again changes nothing."""
    is_new, told = "_varlen_told" not in vars(model), vars(model).setdefault("_varlen_told", Told())
    for kind in _KINDS:
        compiled.hook(model, f"{kind}_step", _step, model, told, kind)
        compiled.hook(model, f"make_{kind}_function", _make, model, f"{kind}_step")
    compiled.hook(model, "compute_loss", _compute, model, True)
    compiled.hook(model, "compute_metrics", _compute, model, False)
    if is_new:
        running.trace_anew(model, *_KINDS)
    compiled.hook_losses(model, _total, _scaled, _added, report.track)
    compiled.hook_metrics(model, report.update_metrics)
    return told


def _make(model: keras.Model, step: str, make: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """JAX keeps a function's traces while it lives, so each `compile` needs a new hook."""
    vars(model)[step] = copy.copy(getattr(model, step))
    return make(*args, **kw)


def _is_entry(value: Any) -> bool:
    return isinstance(value, Mapping) and ENTRY in value


def _step(model: keras.Model, told: Told, kind: str, step: Callable[..., Any], *args: Any) -> Any:
    *state, data = args  # JAX's steps take the variables first.
    items = data if isinstance(data, list | tuple) else (data,)
    entry = items[-1] if _is_entry(items[-1]) else None
    book = Book(model, kind, items[0], told.weights.get(kind, running.Weights()), entry=entry)
    book.y = items[1:-1]
    with running.opened(book), told.scopes[kind](entry) if entry else contextlib.nullcontext():
        if entry is not None:
            data = (*items[:-1], book.given) if entry[ENTRY] else tuple(items[:-1])
        return step(*state, data)


def _compute(
    model: keras.Model, is_loss: bool, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Keras builds a loss and its metrics outside any step, on a batch that still has its entry."""
    if (entry := next(filter(_is_entry, [*args, *kwargs.values()]), None)) is not None:
        outside = Book(model, "test", None, entry=entry)
        args = tuple(outside.given if each is entry else each for each in args)
        with running.opened(outside):
            return method(
                *args, **{k: outside.given if v is entry else v for k, v in kwargs.items()}
            )
    if is_loss and (book := current()) is not None and book.entry is not None:
        # The penalties on weights come last.
        losses, fixed = model.losses, [v for v in model.trainable_weights if v.regularizer]
        book.added, book.fixed = losses[: len(losses) - len(fixed)], 0.0
    return method(*args, **kwargs)


def _added(aggregate: Callable[[Tensor], Tensor], loss: Tensor) -> Tensor:
    value, book = aggregate(loss), current()
    if book is None or book.entry is None or in_symbolic_scope():
        return value
    if not any(loss is each for each in book.added):
        book.fixed = book.fixed + report.for_report(ops.sum(loss))
        return value
    if "unread" in book.entry["added"]:
        raise ValueError(
            "A layer adds a loss, but the model was not built when its batches were weighed. "
            "Call the model on one batch first, or use `kv.fit`."
        )
    return value * number(book.entry["added"]["rows"], value.dtype)


def _total(
    names: Any, call: Callable[..., Tensor], y: Nest, y_pred: Nest, given: Any = None
) -> Any:
    if (book := current()) is None:
        return call(y, y_pred, given)
    book.shares, book.outputs, parts = [], [], book.parts(given)
    if given is None and parts is None and is_same(y, book.y):  # The step leaves the weights out.
        parts = tree.map_structure(_unweighted, book.parts(book.given))
    by_name = isinstance(parts, Mapping) and set(parts) == set(names or ())
    if by_name and isinstance(y_pred, list | tuple):
        parts = [parts[name] for name in names]  # Keras does this for the targets alone.
    return call(y, y_pred, given if parts is None else parts)


def _unweighted(part: Part | None) -> Part | None:
    if part is None:
        return None
    valid = part.rows if part.steps is None else part.steps
    return replace(part, weights=ops.ones_like(part.weights) if valid is None else valid)


def _scaled(loss: keras.losses.Loss, y: Tensor, y_pred: Tensor, part: Any = None) -> Tensor:
    if (book := current()) is None:
        return loss(y, y_pred, part)
    book.count = None
    if not isinstance(part, Part):
        value = loss(y, y_pred, part)
        book.share = book.count if book.entry is None and book.kind == "test" else None
        book.shares += [] if book.share is None else [book.share]
        return value
    is_ours = hasattr(loss, "_by_row")
    if part.steps is not None:
        sizes = zip(y_pred.shape, part.steps.shape, strict=False)
        fits = len(y_pred.shape) >= len(part.steps.shape)
        fits = fits and all(m == n or None in (m, n) for m, n in sizes)
        # A loss that reads whole rows, as a CRF's does, has no use for a mask that comes so late.
        if fits and get_mask(y_pred) is None and not getattr(loss, "_by_row", False):
            set_mask(y_pred, part.filled_steps > 0)
    if get_mask(y_pred) is not None:
        keep_mask_for_metrics(y_pred, get_mask(y_pred))
    if not is_ours:
        y_pred = _normalisable(loss, y_pred)
        require_apart(
            loss, lambda: loss.call(*(ops.cast(x, loss.dtype) for x in (y, y_pred))), part
        )
    book.is_booking = True
    value = loss(y, y_pred, part.weights * 1)  # On torch, Keras 3.15 writes into the weights.
    book.is_booking = False
    if in_symbolic_scope():
        return value
    is_masked = is_ours and get_mask(y_pred) is not None and part.scale_if_masked is not None
    scale = number(part.scale_if_masked if is_masked else part.scale)
    book.share = number(part.share)
    if part.unit is not None:
        own, counted = _masked_counts(loss, y, y_pred, part)
        replicas, total, counted = map(native.sum_over_replicas, (ops.ones_like(own), own, counted))
        book.share = counted * number(part.unit)
        # Keras takes a mean on each replica, where our losses divide by the steps of all.
        scale = (total if is_ours else own * replicas) * number(part.unit)
    book.shares.append(book.share)
    return value * ops.cast(scale, value.dtype)


def _normalisable(loss: Any, y_pred: Tensor) -> Tensor:
    """Keras divides probabilities by their sum, which is 0 where a layer zeroes its padding."""
    divides = getattr(loss, "fn", None) in _NORMALISING
    if not divides or compiled.loss_options(loss).get("from_logits"):
        return y_pred
    mask = None if in_symbolic_scope() else own_mask(y_pred)
    has_classes = mask is not None and len(mask.shape) < len(y_pred.shape)
    return zeroed(y_pred, mask, 1) if has_classes else y_pred


def _masked_counts(loss: Any, y: Tensor, y_pred: Tensor, part: Part) -> tuple[Tensor, Tensor]:
    """The steps that a mean divides by, and the real ones among them. A mask may have holes."""
    mask, steps = get_mask(y_pred), part.filled_steps
    if mask is not None and len(mask.shape) == len(steps.shape):
        steps = ops.cast(mask, "float32")
    if (label := compiled.ignored_class(loss)) is not None:
        steps = steps * ops.reshape(ops.cast(ops.not_equal(y, label), "float32"), ops.shape(steps))
    if loss.reduction == "mean_with_sample_weight":
        steps = steps * part.weights
    return ops.sum(steps), ops.sum(steps * part.steps)
