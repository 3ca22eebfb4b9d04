"""Makes Keras count each row or step once, in the gradient and in the figures that it reports.

Keras takes the mean of each batch, and weighs it by 1 in the gradient and by its rows in the
report. Where batches differ in rows or steps, both weights are wrong. One `sample_weight` cannot
mend both, and it would reach the weighted metrics too. So `fit` and `evaluate` put the batch's
*weighting* in its place, and hooks on the one model that reads it hand out its parts:

    the model's own code    gets ordinary weights, with the scale in them
    the compiled loss       L = loss(y, y_pred, weights) * scale, whose mean over an epoch is exact
    the report              takes L / share, with the weight `share`
    the metrics             get the plain weights, and those that take none get what is valid

A weighting is a dict. Each number in it is repeated for each row, as replicas split it.

    TARGETS     for each flat target, the fields of a `TargetWeighting` but its weights
    "weights"   the plain weights, nested like the targets
    "added"     the scales for the losses of layers, by what those are a mean over
    "real"      0 at the empty rows, if there can be any
"""

import copy
import functools
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import keep_mask_for_metrics, native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.masking import to_rank
from keras_varlen._core.values import sizes_agree
from keras_varlen._keras import compiled, get_mask, in_symbolic_scope, running, set_mask
from keras_varlen._reading import own_mask
from keras_varlen.layers._base import zeroed

TARGETS = "varlen_targets"

_KINDS = "train", "test", "predict"
_NORMALISING = (
    keras.losses.categorical_crossentropy,
    keras.losses.categorical_focal_crossentropy,
    keras.losses.sparse_categorical_crossentropy,
)
_scored_apart: weakref.WeakSet[Any] = weakref.WeakSet()

Hooked = Callable[..., Any]


@dataclass(frozen=True)
class TargetWeighting:
    """Keras routes this to a target's loss, as it would that target's weights."""

    weights: Tensor
    scale: Tensor  # What its loss divides by, over the mean count of a batch
    share: Tensor  # The same without the empty rows
    unit: Tensor  # The share of one row or step
    valid: Tensor | None = None  # 1 at the steps or rows that count, unless all do
    steps: Tensor | None = None  # With a loss at each: the valid ones, also of repeated rows
    over_steps: Tensor | None = None  # It is there for a mean over steps or their weights.
    scale_if_masked: Tensor | None = None  # A mask leaves empty rows out of a mean over rows.
    marked: Tensor | None = None  # It is there if the user chose the value that pads the labels.


@dataclass
class WeightedStep(running.ModelStep):
    """A running step with its weighting, if it has one, and what its losses have come to."""

    weighting: Mapping[str, Nest] | None = None
    y: Nest = ()
    added: list[Tensor] = field(default_factory=list)  # The losses that depend on the batch
    fixed: Tensor = 0.0  # The sum of the penalties on weights
    shares: list[Tensor | None] = field(default_factory=list)  # Without a weighting, counts
    outputs: list[tuple[Tensor, ...]] = field(default_factory=list)  # See `_track`.

    @functools.cached_property
    def targets(self) -> Nest:
        if self.weighting is None or not self.weighting[TARGETS]:
            return None
        pairs = zip(tree.flatten(self.weighting["weights"]), self.weighting[TARGETS], strict=True)
        found = [TargetWeighting(weights, **rest) for weights, rest in pairs]
        return tree.pack_sequence_as(self.weighting["weights"], found)

    @functools.cached_property
    def scaled(self) -> Nest:
        """The weights that the model's own code holds in place of the weighting."""
        return tree.map_structure(
            lambda x: x and x.weights * number(x.scale, x.weights.dtype), self.targets
        )

    def targets_of(self, sample_weight: Nest) -> Nest:
        """What these weights stand for, unless the model's own code has changed them."""
        return self.targets if _is_same(sample_weight, self.scaled) else None

    def share_of(self, shares: list[Tensor | None]) -> Tensor | None:
        """The weight in the report of a value that holds losses with these shares, if known."""
        known = [share for share in shares if share is not None]
        if self.weighting is not None and not known:  # The model's own code has applied the scale.
            known = [number(each["share"]) for each in self.weighting[TARGETS]]
            known = known or [number(self.weighting["added"]["rows"])]
        return sum(known) / len(known) if known else None


@dataclass
class Told:
    """What a hooked model knows of the running call, by kind of step. A trace reads it once."""

    weights: dict[str, running.Weights] = field(default_factory=dict)
    scopes: dict[str, Hooked] = field(default_factory=dict)  # Each shows the layers a weighting.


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
    compiled.hook_losses(model, _total, _scaled, _added, _track)
    compiled.hook_metrics(model, _update_metrics)
    for metric in (each for each in model.metrics if "update_state" not in vars(each)):
        compiled.hook(metric, "update_state", _update_own, metric)
    return told


def number(repeated: Tensor, dtype: Any = "float32") -> Tensor:
    return ops.cast(ops.max(repeated, initial=0), dtype)  # A replica may get no row.


def _current() -> WeightedStep | None:
    return step if isinstance(step := running.current.get(), WeightedStep) else None


def _is_weighting(value: Any) -> bool:
    return isinstance(value, Mapping) and TARGETS in value


def _is_same(a: Nest, b: Nest) -> bool:
    return list(map(id, tree.flatten(a))) == list(map(id, tree.flatten(b)))


def _replacing(new: Mapping[int, Any], function: Hooked, args: Any, kwargs: Any) -> Any:
    """Calls a function with `new` values for the arguments that have these ids."""
    named = {name: new.get(id(x), x) for name, x in kwargs.items()}
    return function(*(new.get(id(x), x) for x in args), **named)


def _make(model: keras.Model, step: str, make: Hooked, /, *args: Any, **kwargs: Any) -> Any:
    """JAX keeps a function's traces while it lives, so each `compile` needs a new hook."""
    vars(model)[step] = copy.copy(getattr(model, step))
    return make(*args, **kwargs)


def _step(model: keras.Model, told: Told, kind: str, method: Hooked, *args: Any) -> Any:
    *state, data = args  # JAX's steps take the variables first.
    items = data if isinstance(data, list | tuple) else (data,)
    step = WeightedStep(model, kind, items[0], told.weights.get(kind, running.Weights()))
    with running.opened(step):
        if not _is_weighting(items[-1]):
            return method(*args)
        *data, step.weighting = items
        step.y = data[1:]
        with told.scopes[kind](step):
            return method(*state, (*data, step.scaled) if step.y else tuple(data))


def _compute(model: keras.Model, is_loss: bool, method: Hooked, /, *args: Any, **kw: Any) -> Any:
    """Keras builds a loss and its metrics outside any step, on a batch with its weighting."""
    if weighting := next(filter(_is_weighting, [*args, *kw.values()]), None):
        with running.opened(outside := WeightedStep(model, "test", None, weighting=weighting)):
            return _replacing({id(weighting): outside.scaled}, method, args, kw)
    if is_loss and (step := _current()) and step.weighting:
        # The penalties on weights come last.
        losses, fixed = model.losses, [v for v in model.trainable_weights if v.regularizer]
        step.added, step.fixed = losses[: len(losses) - len(fixed)], 0.0
    return method(*args, **kw)


def _added(aggregate: Hooked, loss: Tensor) -> Tensor:
    value, step = aggregate(loss), _current()
    if step is None or step.weighting is None or in_symbolic_scope():
        return value
    if any(loss is each for each in step.added):
        return value * number(step.weighting["added"]["rows"], value.dtype)
    step.fixed = step.fixed + _for_report(ops.sum(loss))
    return value


def _total(names: Any, call: Hooked, y: Nest, y_pred: Nest, given: Any = None) -> Tensor:
    if (step := _current()) is None:
        return call(y, y_pred, given)

    def unweighted(target: TargetWeighting) -> TargetWeighting:
        ones = ops.ones_like(target.weights) if target.valid is None else target.valid
        return replace(target, weights=ones)

    step.shares, step.outputs, targets = [], [], step.targets_of(given)
    if given is None and step.targets and _is_same(y, step.y):  # The step leaves the weights out.
        targets = tree.map_structure(unweighted, step.targets)
    by_name = isinstance(targets, Mapping) and set(targets) == set(names or ())
    if by_name and isinstance(y_pred, list | tuple):
        targets = [targets[name] for name in names]  # Keras does this for the labels alone.
    return call(y, y_pred, given if targets is None else targets)


def _scaled(loss: Any, y: Tensor, y_pred: Tensor, target: Any = None) -> Tensor:
    if (step := _current()) is None:
        return loss(y, y_pred, target)
    step.count = None
    if not isinstance(target, TargetWeighting):
        value = loss(y, y_pred, target)
        step.shares.append(step.count if step.weighting is None and step.kind == "test" else None)
        return value
    is_ours = hasattr(loss, "_by_row")
    # A loss that reads whole rows, as a CRF's does, has no use for a mask that comes so late.
    if target.steps is not None and get_mask(y_pred) is None and not (is_ours and loss._by_row):
        has_axes = len(y_pred.shape) >= len(target.steps.shape)
        if has_axes and sizes_agree(y_pred.shape, target.steps.shape):
            set_mask(y_pred, target.steps > 0)
    if (mask := get_mask(y_pred)) is not None:
        keep_mask_for_metrics(y_pred, mask)
    if not is_ours:
        y_pred = _normalisable(loss, y_pred)
        _require_apart(
            loss, lambda: loss.call(*(ops.cast(x, loss.dtype) for x in (y, y_pred))), target
        )
    step.has_our_weights = True
    value = loss(y, y_pred, target.weights * 1)  # On torch, Keras 3.15 writes into the weights.
    step.has_our_weights = False
    if in_symbolic_scope():
        return value
    is_masked = is_ours and mask is not None and target.scale_if_masked is not None
    scale = number(target.scale_if_masked if is_masked else target.scale)
    share, unit = number(target.share), number(target.unit)
    if target.over_steps is not None:
        own, real = _masked_counts(loss, y, y_pred, target)
        replicas, total, real = map(native.sum_over_replicas, (ops.ones_like(own), own, real))
        # Keras takes a mean on each replica, where our losses divide by the steps of all.
        scale, share = (total if is_ours else own * replicas) * unit, real * unit
    elif getattr(loss, "too_long", None) == "skip" and step.count is not None:
        scale = share = ops.cast(step.count, "float32") * unit  # Only it knows the rows it kept.
    step.shares.append(share)
    return value * ops.cast(scale, value.dtype)


def _normalisable(loss: Any, y_pred: Tensor) -> Tensor:
    """Keras divides probabilities by their sum, which is 0 where a layer zeroes its padding."""
    divides = getattr(loss, "fn", None) in _NORMALISING
    if not divides or compiled.loss_options(loss).get("from_logits"):
        return y_pred
    mask = None if in_symbolic_scope() else own_mask(y_pred)
    has_classes = mask is not None and len(mask.shape) < len(y_pred.shape)
    return zeroed(y_pred, mask, 1) if has_classes else y_pred


def _masked_counts(loss: Any, y: Tensor, y_pred: Tensor, target: Any) -> tuple[Tensor, Tensor]:
    """The steps that a mean divides by, and the real ones among them. A mask may have holes."""
    mask, steps = get_mask(y_pred), target.steps
    if mask is not None and len(mask.shape) == len(steps.shape):
        steps = ops.cast(mask, "float32")
    if (label := compiled.ignored_class(loss)) is not None:
        steps = steps * ops.reshape(ops.cast(ops.not_equal(y, label), "float32"), ops.shape(steps))
    if loss.reduction == "mean_with_sample_weight":
        steps = steps * target.weights
    return ops.sum(steps), ops.sum(steps * target.valid)


def _require_apart(score: Any, values: Callable[[], Tensor], target: TargetWeighting) -> bool:
    """Weights can keep padding and empty rows only out of values that are not yet added up.

    It is False for a function that is said to leave the padding out itself.
    """
    if score in _scored_apart or target.valid is None:
        return True
    rank = len(ops.convert_to_tensor(values()).shape)
    if rank >= (1 if target.steps is None else 2):
        _scored_apart.add(score)
    elif target.steps is None:
        raise ValueError(
            f"{score.name!r} returns one number for the batch, in which its empty rows would "
            "count. Have it return a value for each row, as with `axis=-1` in its mean."
        )
    elif rank and target.steps.shape[1] == 1:
        return True  # Keras' accuracy drops an axis of one step.
    elif rank or target.marked is None:
        kind = "losses" if isinstance(score, keras.losses.Loss) else "metrics"
        raise ValueError(
            f"{score.name!r} returns no value for each step, so the padding would count in it. "
            f"Wrap it in `kv.{kind}.Masked`, and have a function of yours reduce only its last "
            "axis. If it returns one number and leaves out padded labels itself, pass their value "
            "as `target_padding_value`."
        )
    return score in _scored_apart


def _for_report(value: Tensor) -> Tensor:
    return ops.cast(native.stop_gradient(native.as_metrics_see(value)), "float32")


def _track(
    tracker: Any, weight: float | None, update: Hooked, values: Tensor, sample_weight: Any = None
) -> None:
    """Updates the tracker of the total, or of one of several losses, which has this `weight`."""
    if (step := _current()) is None or in_symbolic_scope():
        return update(values, sample_weight)
    if weight is None:
        return update(*_reported_total(step, tracker, values, sample_weight))
    before, share = tracker.result(), step.share_of(step.shares[-1:])
    if share is None:
        update(values, ops.shape(tree.flatten(step.x)[0])[0])
    else:
        update(ops.divide_no_nan(values, share) if step.weighting else values, share)
    step.outputs.append(tuple(weight * _for_report(x) for x in (values, before, tracker.result())))


def _reported_total(step: WeightedStep, tracker: Any, values: Tensor, rows: Any) -> tuple[Any, Any]:
    if (share := step.share_of(step.shares)) is None:
        return values, rows
    rest = ops.cast(values, "float32") - sum(value for value, *_ in step.outputs)
    if step.outputs:  # What is left beside several losses is a mean over rows.
        share = number(step.weighting["added"]["rows"]) if step.weighting else rows
        share = ops.cast(1 if share is None else share, "float32")
    if step.weighting:
        rest = ops.divide_no_nan(rest - step.fixed, share) + step.fixed
    # Each of several losses has a count of its own, so the total must follow their running means.
    for _, before, after in step.outputs:
        rest = rest + after + (after - before) * ops.divide_no_nan(tracker.count, share)
    return rest, share


def _update_own(metric: Any, update: Hooked, /, *args: Any, **kwargs: Any) -> Any:
    """A metric that the model's own step updates gets the plain weights for the scaled ones."""
    step = _current()
    pairs = zip(*map(tree.flatten, (step.scaled, step.targets)), strict=True) if step else ()
    plain = {id(x): _for_metric(metric, each.weights, each) for x, each in pairs if each}
    return _replacing(plain, update, args, kwargs)


def _update_metrics(
    model: keras.Model, update: Hooked, /, y_true: Nest, y_pred: Nest, sample_weight: Any = None
) -> None:
    columns = functools.partial(compiled.metrics_by_output, model, y_true, y_pred)
    for plain, weighted, *_, label in columns(compiled.ignored_classes(model, y_true)):
        for metric in (*plain, *weighted):
            vars(metric)["_ignored_by_loss"] = label
    step = _current()
    targets = step and (step.targets if sample_weight is None else step.targets_of(sample_weight))
    if not (step and step.weighting and targets):
        return update(y_true, y_pred, sample_weight)
    for plain, weighted, y, y_p, target in columns(targets):
        for metric in plain:  # Ours read the mask, and need only the rows.
            by_row = hasattr(metric, "_reads_mask") and target.steps is not None
            _update(metric, y, y_p, step.weighting.get("real") if by_row else target.valid, target)
        for metric in weighted:
            _update(metric, y, y_p, target.weights, target)


def _update(metric: Any, y: Tensor, y_pred: Tensor, weights: Any, target: TargetWeighting) -> None:
    if hasattr(metric, "_reads_mask"):
        return metric.update_state(y, y_pred, sample_weight=weights)
    if (label := metric._ignored_by_loss) is not None:
        counts = ops.cast(ops.not_equal(y, label), "float32")
        y = ops.where(counts > 0, y, ops.zeros_like(y))
        counts = ops.reshape(counts, ops.shape(y_pred)[:-1] if len(y_pred.shape) > 1 else (-1,))
        weights = counts if weights is None else to_rank(weights, len(counts.shape)) * counts
    if weights is None:
        return metric.update_state(y, y_pred)
    if function := compiled.wrapped_function(metric):
        values = functools.partial(function, y, y_pred, **compiled.loss_options(metric))
        if not _require_apart(metric, values, target):  # It leaves the padding out itself.
            return keras.metrics.Mean.update_state(metric, values(), ops.sum(weights))
    return metric.update_state(y, y_pred, sample_weight=_for_metric(metric, weights, target))


def _for_metric(metric: Any, weights: Tensor, target: TargetWeighting) -> Tensor:
    """Keras takes each row's mean over its width, by which a step of a narrow batch weighs more."""
    takes_means = target.steps is not None and isinstance(metric, keras.metrics.Mean)
    width = math.prod(ops.shape(target.steps)[1:]) if takes_means else 1
    return weights * ops.cast(width, weights.dtype)
