"""Wraps `fit`, `evaluate` and `predict`, and tells which step of which model is running.

The wrappers hook a model's steps, which open a `ModelStep` here for its layers and losses.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras.src.backend.common import global_state

from keras_varlen._keras import compiled, relies_on, sublayers
from keras_varlen._keras.hooks import setting

Method = Callable[..., Any]
Router = Callable[[str, keras.Model, dict[str, Any], Method], Any]
"""Makes a call, from its method's name, its model, its arguments, and the method itself."""

_STOCK = {name: getattr(keras.Model, name) for name in ("fit", "evaluate", "predict")}
_router: Router


def stock(name: str, model: keras.Model, arguments: dict[str, Any]) -> Any:
    return _STOCK[name](model, **arguments)


def route(router: Router) -> None:
    """It must be in place on import: Python looks `model.fit` up before it makes the data."""
    global _router
    _router = router
    _wrap(keras.Model)


def include_hub_tasks() -> None:
    """The tasks of keras-hub refuse a `PyDataset` in their own methods, before Keras' run."""
    if hub := sys.modules.get("keras_hub"):
        _wrap(hub.models.Task)


@functools.cache
def _wrap(owner: type) -> None:
    def wrapped(name: str, method: Method) -> Method:
        signature = inspect.signature(method)

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            model, more = arguments.pop("self"), arguments.pop("kwargs", {})
            return _router(name, model, arguments | more, method)

        return call

    for name in _STOCK:
        setattr(owner, name, wrapped(name, getattr(owner, name)))


class Weights(NamedTuple):
    """What the arguments of `fit` or `evaluate` show of the sample weights that a loss gets."""

    are_plain: bool = False  # They come in arrays, and so hold no scale of their batch.
    are_by_class: bool = False  # Keras makes them from `class_weight`.


@dataclass
class ModelStep:
    model: keras.Model
    kind: str  # "train", "test" or "predict"
    x: Any
    weights: Weights = Weights()  # noqa: RUF009
    has_our_weights: bool = False  # Whether the running loss gets the plain weights of our batches
    is_snug: bool = False  # Whether its batches are known to hold little padding
    count: Any = None  # What the last loss divided by, if its weights held no scale


current: ContextVar[ModelStep | None] = ContextVar("step", default=None)


def opened(step: ModelStep) -> AbstractContextManager[None]:
    return setting(current, step)


def weights_are_plain() -> bool:
    """Whether the calling loss is known to get weights that hold no scale of their batch."""
    return (step := current.get()) is not None and (step.has_our_weights or step.weights.are_plain)


def is_snug() -> bool:
    return (step := current.get()) is not None and step.is_snug


def shared_by_traces() -> dict[Any, Any] | None:
    """Within a step, a dict that lasts until the model is compiled again."""
    step = current.get()
    function = step and getattr(step.model, f"{step.kind}_function")
    return vars(function).setdefault("_varlen_shared", {}) if function else None


def _calling_layer() -> keras.Layer | None:
    """The outermost layer or model whose call is running."""
    relies_on("current_call_ctx")
    context = global_state.get_global_attribute("current_call_ctx")
    return context and context.entry_layer


def meet_model() -> None:
    """Shows our losses and metrics the model that calls a layer, where no wrapper has done so.

    Nothing wraps `train_on_batch` or `test_on_batch`, but there too the layers run before the loss.
    """
    model = None if current.get() else _calling_layer()
    is_new = isinstance(model, keras.Model) and model.compiled and "compute_loss" not in vars(model)
    if is_new and any(hasattr(each, "_reads_mask") for each in compiled.scores(model)):
        for name in ("compute_loss", "compute_metrics"):
            compiled.hook(model, name, _scoring, model)


def _scoring(model: keras.Model, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    with opened(current.get() or ModelStep(model, "test", args[0] if args else kwargs.get("x"))):
        return method(*args, **kwargs)


def rematerialised_round(layer: keras.Layer) -> keras.Layer | None:
    """A running model round a layer that `keras.RematScope` gives new outputs, without masks."""
    outermost = step.model if (step := current.get()) else _calling_layer()
    if outermost is None or keras.backend.backend() == "torch":  # There the tensors stay the same.
        return None
    for model in sublayers(outermost):
        mode = isinstance(model, keras.Model) and model._remat_mode
        repeats = mode and (mode.mode in ("full", "larger_than") or model.name in mode.layer_names)
        if repeats and any(part is layer for part in sublayers(model)):
            return model
    return None


def trace_anew(model: keras.Model, *kinds: str) -> None:
    for kind in kinds:
        if getattr(model, f"{kind}_function") is not None:
            getattr(model, f"make_{kind}_function")(force=True)


def leave_xla(model: keras.Model, cause: str, cure: str) -> None:
    warnings.warn(
        f"XLA {cause}, so model {model.name!r} goes on with `jit_compile=False`. {cure}",
        stacklevel=3,
    )
    model.jit_compile = False
    trace_anew(model, "train", "test", "predict")
