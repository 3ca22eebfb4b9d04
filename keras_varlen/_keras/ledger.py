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
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import keep_mask_for_metrics, native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import compiled, get_mask, in_symbolic_scope, running, set_mask, training
from keras_varlen._keras.assumptions import relies_on

ENTRY = "varlen_targets"
"""An entry is a dict. Under this key it has the fields of a `_Part` for each flat target, and
under `"weights"` their plain weights, nested. `"added"` has scales for the losses of layers,
by what they are a mean over, and `"real"`, if there can be empty rows, is 0 at those. Each number
is repeated for each row, as replicas split it."""

Scope = Callable[[Mapping[str, Nest]], contextlib.AbstractContextManager[Any]]
"""Shows a model's layers an entry."""


@dataclass(frozen=True)
class _Part:
    """One target's part of an entry. Keras routes it to that target's loss."""

    weights: Tensor
    scale: Tensor  # What its loss divides by, over the mean count of a batch
    share: Tensor  # The same without the empty rows
    steps: Tensor | None = None  # The valid ones, if it has a loss at each
    rows: Tensor | None = None  # Otherwise the real rows, if there can be empty ones
    scale_if_masked: Tensor | None = None  # A mask leaves empty rows out of a mean over rows.
    marked: Tensor | None = None  # It is there if the user chose the value that pads the labels.

    @property
    def has_padding(self) -> bool:
        return self.steps is not None or self.rows is not None


@dataclass
class _Book:
    """The entry of the running step, if it has one, and what that step's losses have come to."""

    entry: Mapping[str, Nest] | None
    given: Nest = None  # What the model's own code holds in place of the entry
    added: list[Tensor] = field(default_factory=list)  # The losses that depend on the batch
    fixed: Tensor = 0.0  # The sum of the penalties on weights
    is_routed: bool = False  # Whether the running loss has a part
    share: Tensor | None = None  # Of the last loss. Without an entry, it is that loss's count.
    shares: list[Tensor] = field(default_factory=list)
    outputs: list[tuple[Tensor, ...]] = field(default_factory=list)  # See `_track_output`.

    def parts(self, sample_weight: Nest) -> Nest:
        """The parts that these weights stand for, unless the model's own code has changed them."""
        own, given = tree.flatten(sample_weight), tree.flatten(self.given)
        if self.given is None or list(map(id, own)) != list(map(id, given)):
            return None
        assert self.entry is not None
        pairs = zip(tree.flatten(self.entry["weights"]), self.entry[ENTRY], strict=True)
        return tree.pack_sequence_as(sample_weight, [_Part(w, **rest) for w, rest in pairs])


@dataclass
class Told:
    """What a hooked model has been told of the running call. It is read when a step is traced."""

    weights: dict[str, running.Weights] = field(default_factory=dict)  # By kind of step
    scopes: dict[str, Scope] = field(default_factory=dict)


_PRIVATE = "_flat_losses", "_flat_weighted_metrics", "_loss_tracker", "_aggregate_additional_loss"
_book: ContextVar[_Book | None] = ContextVar("book", default=None)
_scored_apart: weakref.WeakSet[Any] = weakref.WeakSet()


def install(model: keras.Model) -> Told:
    """Hooks a model, and what its last `compile` made. Hooking it again changes nothing."""
    for name in _PRIVATE:
        relies_on(name)
    if (told := vars(model).get("_varlen_told")) is None:
        told = vars(model)["_varlen_told"] = Told()
        for kind in ("train", "test", "predict"):
            _hook(model, f"{kind}_step", _step, model, told, kind)
        _hook(model, "compute_loss", _compute, model)
        _hook(model, "compute_metrics", _compute, None)
        _hook(model, "_aggregate_additional_loss", _added)
        running.trace_anew(model, "train", "test", "predict")
    if (metrics := model._compile_metrics) is not None:
        _hook(metrics, "update_state", _update_metrics, model)
    if (loss := model._compile_loss) is not None:
        _hook(loss, "call", _total, loss)
        _hook(loss, "build", _build, loss)
        _hook_outputs(loss)
    if (tracker := model._loss_tracker) is not None:
        _hook(tracker, "update_state", _track_total, tracker)
    return told


def is_booking() -> bool:
    """Whether the calling loss gets the weights of an entry."""
    return (book := _book.get()) is not None and book.is_routed


def weights_are_plain() -> bool:
    """Whether the calling loss is known to get weights that hold no scale of their batch."""
    return is_booking() or ((step := running.current.get()) is not None and step.weights.are_plain)


def note_count(count: Tensor, is_weighted: bool) -> None:
    """Has `evaluate` weigh a mean that is given no entry by the `count` that it divides by."""
    book, step = _book.get(), running.current.get()
    is_scoring = book is not None and book.entry is None and step and step.kind == "test"
    if book is not None and is_scoring and (not is_weighted or weights_are_plain()):
        book.share = count


def number(repeated: Tensor, dtype: Any = "float32") -> Tensor:
    return ops.cast(ops.max(repeated, initial=0), dtype)  # A replica may get no row.


def _hook(owner: Any, name: str, hook: Callable[..., Any], *first: Any) -> None:
    if getattr(own := getattr(owner, name), "func", None) is not hook:
        vars(owner)[name] = functools.partial(hook, *first, own)
        vars(owner)[name].__wrapped__ = own


def _is_entry(value: Any) -> bool:
    return isinstance(value, Mapping) and ENTRY in value


@contextlib.contextmanager
def _opened(entry: Mapping[str, Nest] | None) -> Iterator[_Book]:
    book = _Book(entry)
    if entry is not None and entry[ENTRY]:
        pairs = zip(tree.flatten(entry["weights"]), entry[ENTRY], strict=True)
        scaled = [weights * number(rest["scale"], weights.dtype) for weights, rest in pairs]
        book.given = tree.pack_sequence_as(entry["weights"], scaled)
    token = _book.set(book)
    try:
        yield book
    finally:
        _book.reset(token)


def _step(model: keras.Model, told: Told, kind: str, step: Callable[..., Any], *args: Any) -> Any:
    *state, data = args  # JAX's steps take the variables first.
    items = data if isinstance(data, list | tuple) else (data,)
    entry = items[-1] if _is_entry(items[-1]) else None
    weights = told.weights.get(kind, running.Weights())
    with contextlib.ExitStack() as stack:
        token = running.current.set(running.Step(model, kind, items[0], weights))
        stack.callback(running.current.reset, token)
        book = stack.enter_context(_opened(entry))
        if entry is not None:
            stack.enter_context(told.scopes[kind](entry))
            data = (*items[:-1], book.given) if entry[ENTRY] else tuple(items[:-1])
        return step(*state, data)


def _compute(model: keras.Model | None, method: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    """Keras builds a loss and its metrics outside any step, on a batch that still has its entry."""
    if (entry := next(filter(_is_entry, [*args, *kw.values()]), None)) is not None:
        with _opened(entry) as opened:
            own = [opened.given if each is entry else each for each in args]
            return method(*own, **{k: opened.given if v is entry else v for k, v in kw.items()})
    if model is not None and (book := _book.get()) is not None and book.entry is not None:
        # The penalties on weights come last.
        losses, fixed = model.losses, [v for v in model.trainable_weights if v.regularizer]
        book.added, book.fixed = losses[: len(losses) - len(fixed)], 0.0
    return method(*args, **kw)


def _added(aggregate: Callable[[Tensor], Tensor], loss: Tensor) -> Tensor:
    value, book = aggregate(loss), _book.get()
    if book is None or book.entry is None or in_symbolic_scope():
        return value
    if any(loss is each for each in book.added):
        if "unread" in book.entry["added"]:
            raise ValueError(
                "A layer adds a loss, but the model was not built when its batches were weighed. "
                "Call the model on one batch first, or use `kv.fit`."
            )
        return value * number(book.entry["added"]["rows"], value.dtype)
    book.fixed = book.fixed + _for_report(ops.sum(loss))
    return value


def _for_report(value: Tensor) -> Tensor:
    return ops.cast(native.stop_gradient(native.as_metrics_see(value)), "float32")


def _build(loss: Any, build: Callable[..., None], /, *args: Any) -> None:
    build(*args)
    _hook_outputs(loss)


def _hook_outputs(loss: Any) -> None:
    for index, each in enumerate(loss._flat_losses or []):
        if getattr(each.loss, "func", None) is not _scaled:
            loss._flat_losses[index] = each._replace(loss=functools.partial(_scaled, each.loss))
    for tracker, each in zip(loss.metrics, loss._flat_losses or [], strict=False):
        weight = 1.0 if each.loss_weights is None else each.loss_weights
        _hook(tracker, "update_state", _track_output, tracker, weight)


def _total(loss: Any, call: Callable[..., Tensor], y: Nest, y_pred: Nest, given: Any = None) -> Any:
    if (book := _book.get()) is None:
        return call(y, y_pred, given)
    book.shares, book.outputs = [], []
    parts, names = book.parts(given), loss.output_names or ()
    if isinstance(y_pred, list | tuple) and isinstance(parts, Mapping) and set(parts) == set(names):
        parts = [parts[name] for name in names]  # Keras does this for the targets alone.
    return call(y, y_pred, given if parts is None else parts)


def _scaled(loss: keras.losses.Loss, y: Tensor, y_pred: Tensor, part: Any = None) -> Tensor:
    if (book := _book.get()) is None:
        return loss(y, y_pred, part)
    book.share = None
    if not isinstance(part, _Part):
        value = loss(y, y_pred, part)
        book.shares += [] if book.share is None else [book.share]
        return value
    is_ours = hasattr(loss, "_by_row")
    if part.steps is not None:
        sizes = zip(y_pred.shape, part.steps.shape, strict=False)
        fits = len(y_pred.shape) >= len(part.steps.shape)
        fits = fits and all(m == n or None in (m, n) for m, n in sizes)
        # A loss that reads whole rows, as a CRF's does, has no use for a mask that comes so late.
        if fits and get_mask(y_pred) is None and not getattr(loss, "_by_row", False):
            set_mask(y_pred, part.steps > 0)
    if get_mask(y_pred) is not None:
        keep_mask_for_metrics(y_pred, get_mask(y_pred))
    if not is_ours and loss not in _scored_apart and part.has_padding:
        _require_apart(loss, loss.call(*(ops.cast(x, loss.dtype) for x in (y, y_pred))), part)
    book.is_routed = True
    try:
        value = loss(y, y_pred, part.weights * 1)  # On torch, Keras 3.15 writes into the weights.
    finally:
        book.is_routed = False
    if in_symbolic_scope():
        return value
    book.share = number(part.share)
    book.shares.append(book.share)
    if part.steps is not None and not is_ours and loss.reduction not in ("sum", "none", None):
        own = ops.cast(ops.sum(part.steps), value.dtype)  # Keras takes a mean on each replica.
        replicas, total = map(native.sum_over_replicas, (ops.ones_like(own), own))
        value = value * ops.divide_no_nan(own * replicas, total)
    is_masked = is_ours and get_mask(y_pred) is not None and part.scale_if_masked is not None
    return value * number(part.scale_if_masked if is_masked else part.scale, value.dtype)


def _require_apart(score: Any, values: Tensor, part: _Part) -> bool:
    """Weights can keep padding and empty rows only out of values that are not yet added up.

    It is False for a function that is said to leave the padding out itself.
    """
    rank = len(ops.convert_to_tensor(values).shape)
    if rank >= (1 if part.steps is None else 2):
        _scored_apart.add(score)
    elif rank and part.steps is not None and part.steps.shape[1] == 1:
        return True  # Keras' accuracy drops an axis of one step.
    elif part.steps is None:
        raise ValueError(
            f"{score.name!r} returns one number for the batch, in which its empty rows would "
            "count. Have it return a value for each row, as with `axis=-1` in its mean."
        )
    elif rank or part.marked is None:
        kind = "losses" if isinstance(score, keras.losses.Loss) else "metrics"
        raise ValueError(
            f"{score.name!r} returns no value for each step, so the padding would count in it. "
            f"Wrap it in `kv.{kind}.Masked`, and have a function of yours reduce only its last "
            "axis. If it returns one number and leaves out padded labels itself, pass their value "
            "as `target_padding_value`."
        )
    return score in _scored_apart


def _share(book: _Book, shares: list[Tensor]) -> Tensor | None:
    """The weight in the report of a value that holds losses with these shares, if it is ours."""
    if book.entry is not None and not shares:  # The model's own code has applied the scale.
        shares = [number(each["share"]) for each in book.entry[ENTRY]]
        shares = shares or [number(book.entry["added"]["rows"])]
    return sum(shares) / len(shares) if shares else None


def _track_output(
    tracker: Any, weight: float, update: Callable[..., None], values: Tensor, sample_weight: Any
) -> None:
    """Notes one of several losses as it enters the total, and its mean before and after."""
    book, step = _book.get(), running.current.get()
    if book is None or step is None or in_symbolic_scope():
        return update(values, sample_weight)
    before, share = tracker.result(), _share(book, [] if book.share is None else [book.share])
    if share is None:
        update(values, ops.shape(tree.flatten(step.x)[0])[0])
    else:
        update(values if book.entry is None else ops.divide_no_nan(values, share), share)
    book.outputs.append(tuple(weight * _for_report(x) for x in (values, before, tracker.result())))


def _track_total(
    tracker: Any, update: Callable[..., None], values: Tensor, sample_weight: Any = None
) -> None:
    if (book := _book.get()) is None or (share := _share(book, book.shares)) is None:
        return update(values, sample_weight)
    rest = ops.cast(values, "float32") - sum(value for value, *_ in book.outputs)
    if book.outputs:  # What is left beside several losses is a mean over rows.
        share = sample_weight if book.entry is None else number(book.entry["added"]["rows"])
        share = ops.cast(1 if share is None else share, "float32")
    if book.entry is not None:
        rest = ops.divide_no_nan(rest - book.fixed, share) + book.fixed
    # Each of several losses has a count of its own, so the total must follow their running means.
    for _, before, after in book.outputs:
        rest = rest + after + (after - before) * ops.divide_no_nan(tracker.count, share)
    return update(rest, share)


def _update_metrics(
    model: keras.Model,
    update: Callable[..., None],
    /,
    y_true: Nest,
    y_pred: Nest,
    sample_weight: Any = None,
) -> None:
    metrics, book = model._compile_metrics, _book.get()
    if not metrics.built:
        metrics.build(y_true, y_pred)
    lists = metrics._flat_metrics, metrics._flat_weighted_metrics
    ignored = metrics._flatten_y(compiled.ignored_classes(model, y_true))
    for *both, label in zip(*lists, ignored, strict=False):
        for metric in (m for each in both if each for m in each.metrics):
            vars(metric)["_ignored_by_loss"] = label  # Masked metrics read this.
    parts = book and book.parts(book.given if sample_weight is None else sample_weight)
    if book is None or book.entry is None or parts is None:
        return update(y_true, y_pred, sample_weight)
    columns, real = map(metrics._flatten_y, (y_true, y_pred, parts)), book.entry.get("real")
    for plain, weighted, y, y_p, part in zip(*lists, *columns, strict=False):
        for metric in plain.metrics if plain else ():
            valid = real if hasattr(metric, "_unmasked") else part.steps  # Ours read the mask.
            _update(metric, y, y_p, valid if part.rows is None else part.rows, part)
        for metric in weighted.metrics if weighted else ():
            _update(metric, y, y_p, part.weights, part)


def _update(metric: Any, y: Tensor, y_pred: Tensor, weights: Tensor | None, part: _Part) -> None:
    if hasattr(metric, "_unmasked"):
        return metric.update_state(y, y_pred, sample_weight=weights)
    if (label := metric._ignored_by_loss) is not None:
        counts = ops.cast(ops.not_equal(y, label), "float32")
        y = ops.where(counts > 0, y, ops.zeros_like(y))
        counts = ops.reshape(counts, ops.shape(y_pred)[:-1] if len(y_pred.shape) > 1 else (-1,))
        while weights is not None and len(weights.shape) < len(counts.shape):
            weights = ops.expand_dims(weights, -1)
        weights = counts if weights is None else weights * counts
    if weights is None:
        return metric.update_state(y, y_pred)
    weights = weights * 1
    function = training.wrapped_function(metric)
    if function and metric not in _scored_apart and part.has_padding:
        values = function(y, y_pred, **training.loss_options(metric))
        if not _require_apart(metric, values, part):
            return keras.metrics.Mean.update_state(metric, values, ops.sum(weights))
    if part.steps is not None and isinstance(metric, keras.metrics.Mean):
        # Keras takes each row's mean over its width, by which a step of a narrow batch weighs more.
        weights = weights * ops.cast(math.prod(ops.shape(part.steps)[1:]), weights.dtype)
    return metric.update_state(y, y_pred, sample_weight=weights)
