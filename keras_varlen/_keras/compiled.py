"""The losses and metrics that a model was compiled with, and lasting hooks on its training."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras import tree

from keras_varlen._keras import LossFunctionWrapper, call_that_made, relies_on
from keras_varlen._keras.hooks import Hook, in_place_of


def is_stock(model: keras.Model, *methods: str) -> bool:
    """Whether the model leaves these methods to Keras. Our hooks do not count."""
    return all(
        getattr(type(model), name) is getattr(keras.Model, name)
        and inspect.ismethod(inspect.unwrap(getattr(model, name), stop=inspect.ismethod))
        for name in methods
    )


def hook(owner: Any, name: str, function: Hook, *first: Any) -> None:
    """From now on, `owner.name(...)` runs `function(*first, the original, ...)`."""
    if getattr(own := getattr(owner, name), "func", None) is not function:
        vars(owner)[name] = in_place_of(own, function, *first)


def hook_losses(model: keras.Model, total: Hook, each: Hook, added: Hook, track: Hook) -> None:
    """Hooks the compiled loss, each loss in it, each that is added, and the tracker of each.

    `track` first gets the tracker and the weight of its loss, which is None for the total.
    """
    for name in ("_flat_losses", "_loss_tracker", "_aggregate_additional_loss"):
        relies_on(name)
    hook(model, "_aggregate_additional_loss", added)
    if model._loss_tracker is not None:
        hook(model._loss_tracker, "update_state", track, model._loss_tracker, None)
    if (loss := model._compile_loss) is not None:
        hook(loss, "call", total, loss.output_names)
        hook(loss, "build", _hook_outputs, loss, each, track)
        _hook_outputs(loss, each, track, lambda: None)


def _hook_outputs(loss: Any, each: Hook, track: Hook, build: Hook, /, *args: Any) -> None:
    build(*args)
    for index, own in enumerate(loss._flat_losses or []):
        if getattr(own.loss, "func", None) is not each:
            loss._flat_losses[index] = own._replace(loss=functools.partial(each, own.loss))
        for tracker in loss.metrics[index : index + 1]:
            weight = 1.0 if own.loss_weights is None else own.loss_weights
            hook(tracker, "update_state", track, tracker, weight)


def hook_metrics(model: keras.Model, update: Hook) -> None:
    relies_on("_flat_weighted_metrics")
    if model._compile_metrics is not None:
        hook(model._compile_metrics, "update_state", update, model)


def metrics_by_output(model: keras.Model, y: Any, y_pred: Any, *more: Any) -> Iterator[Any]:
    """For each output: its metrics, its weighted metrics, and its part of each of these nests."""
    if not (own := model._compile_metrics).built:
        own.build(y, y_pred)
    lists = own._flat_metrics, own._flat_weighted_metrics
    found: Any = ([each.metrics if each else [] for each in outputs] for outputs in lists)
    return zip(*found, *map(own._flatten_y, (y, y_pred, *more)), strict=False)


def scores(model: keras.Model) -> list[Any]:
    """All losses and metrics, as they were given."""
    return [each for each in tree.flatten([_given_loss(model), _given_metrics(model)]) if each]


def _given_loss(model: keras.Model) -> Any:
    return None if model._compile_loss is None else model._compile_loss._user_loss


def _given_metrics(model: keras.Model) -> list[Any]:
    given = model._compile_metrics
    return [] if given is None else [given._user_metrics, given._user_weighted_metrics]


def ignored_classes(model: keras.Model, targets: Any) -> Any:
    """The label that the loss of each target leaves out, or None."""
    names = tree.pack_sequence_as(targets, list(map(str, range(len(tree.flatten(targets))))))
    ignores = any(ignored_class(each) is not None for each in tree.flatten(_given_loss(model)))
    losses = losses_by_target(model, names) if ignores else {}
    return tree.map_structure(lambda name: ignored_class(losses.get(name)), names)


def losses_by_target(model: keras.Model, targets: Any) -> dict[str, Any]:
    """The compiled loss for each name in the nest `targets`. It is empty if there is none."""
    if (given := _given_loss(model)) is None or targets is None:
        return {}
    names = tree.flatten(targets)
    if len(losses := tree.flatten(given)) == 1:
        return dict.fromkeys(names, losses[0])
    if isinstance(given, Mapping) and isinstance(targets, Mapping):
        pairs = [(targets[key], given.get(key)) for key in targets]
        return {name: loss for part, loss in pairs for name, loss in _matched(part, loss).items()}
    return _matched(_listed(model, targets), _listed(model, given))


def _matched(targets: Any, given: Any) -> dict[str, Any]:
    names, losses = tree.flatten(targets), tree.flatten(given)
    if len(losses) == 1:
        return dict.fromkeys(names, losses[0])
    if len(losses) != len(names):  # Keras lets the outputs without a loss go without targets.
        losses = [loss for loss in losses if loss is not None]
    if len(losses) != len(names):
        raise ValueError(f"The model has {len(losses)} losses, but the targets are {names}.")
    return dict(zip(names, losses, strict=True))


def _listed(model: keras.Model, nest: Any) -> Any:
    """A dict by the names of the model's outputs, in their order."""
    names = getattr(model, "output_names", ())
    by_name = isinstance(nest, Mapping) and set(nest) <= set(names)
    is_listed = by_name and not isinstance(getattr(model, "output", None), Mapping)
    return [nest[name] for name in names if name in nest] if is_listed else nest


def scores_of(model: keras.Model, layer: keras.Layer) -> tuple[list[Any], list[Any]]:
    """The losses and the metrics that were given for the output of `layer`, if it has just one."""
    if isinstance(model, keras.Sequential):
        makers = model.layers[-1:]
    else:
        makers = [(call_that_made(y) or [None])[0] for y in getattr(model, "outputs", [])]
    if len(indices := [index for index, maker in enumerate(makers) if maker is layer]) != 1:
        return [], []
    is_keyed = len(makers) > 1 and isinstance(model.output, Mapping)
    names = sorted(model.output) if is_keyed else getattr(model, "output_names", [])

    def own(given: Any, index: int) -> list[Any]:
        if len(makers) > 1 and isinstance(given, Mapping):
            given = given.get(names[index]) if len(names) == len(makers) else None
        elif len(makers) > 1 and isinstance(given, list | tuple):
            given = given[index] if len(given) == len(makers) else None
        return [each for each in tree.flatten(given) if each is not None]

    [index] = indices
    metrics = [each for given in _given_metrics(model) for each in own(given, index)]
    return own(_given_loss(model), index), metrics


def loss_axis(loss: keras.losses.Loss) -> Any:
    """The `axis` that a loss reduces, if it has one. Keras 3.15 leaves some out of configs."""
    # On any backend, the config of a wrapped function would spend seconds importing TensorFlow.
    settings = vars(loss) if isinstance(loss, LossFunctionWrapper) else loss.get_config()
    return settings.get("axis", loss_options(loss).get("axis"))


def loss_options(loss: Any) -> dict[str, Any]:
    """The keywords that a loss or a metric passes to the function that it wraps."""
    wraps = isinstance(loss, LossFunctionWrapper | keras.metrics.MeanMetricWrapper)
    return loss._fn_kwargs if wraps else {}


def ignored_class(loss: Any) -> int | None:
    """The label that a loss, or the one inside a `Masked`, leaves out."""
    return loss_options(getattr(loss, "loss", loss)).get("ignore_class")


def wrapped_function(metric: keras.metrics.Metric) -> Any:
    """The function whose mean a metric takes, if it is such a metric."""
    return metric._fn if isinstance(metric, keras.metrics.MeanMetricWrapper) else None
