"""What Keras' training loop and losses keep to themselves."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_varlen._backend import native
from keras_varlen._keras import LossFunctionWrapper, callers
from keras_varlen._keras.assumptions import relies_on


def refuse_class_weight(problem: str) -> None:
    """Raises for a `class_weight` in the running call, and in any later one of its model.

    A later call may reuse the step that is being traced, and then no loss would run.
    """
    if callers.has_class_weight():
        raise ValueError(problem)
    if (step := callers.running_step()) is None or step.method != "train_step":
        return
    model, compiled = step.model, step.model._compile_loss

    def guarded(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(method).bind_partial(*args, **kwargs).arguments
        if model._compile_loss is compiled and (given | kwargs).get("class_weight"):
            raise ValueError(problem)
        return method(*args, **kwargs)

    for name in ("fit", "train_on_batch"):
        method = getattr(type(model), name).__get__(model)
        vars(model)[name] = functools.wraps(method)(functools.partial(guarded, method))


def leave_xla_for_ragged() -> None:
    """Turns XLA off, from the next batch on, for the model whose step is being traced.

    On an accelerator Keras turns it on before it has seen a batch. A ragged tensor has another
    size in each batch, so each would be a compile.
    """
    call = callers.running() if native.on_accelerator() and native.shapes_are_static() else None
    if call is None or not (model := call.model).jit_compile:
        return
    warnings.warn(
        f"XLA would compile each batch of ragged tensors anew, so model {model.name!r} goes on "
        "with `jit_compile=False`. To keep XLA, pad the batches, as `kv.data.Batches` does.",
        stacklevel=2,
    )
    model.jit_compile = False
    for make in (model.make_train_function, model.make_test_function, model.make_predict_function):
        make(force=True)


def loss_axis(loss: keras.losses.Loss) -> Any:
    """The `axis` that a loss reduces, if it has one. Keras 3.15 leaves some out of configs."""
    # On any backend, the config of a wrapped function would spend seconds importing TensorFlow.
    settings = vars(loss) if isinstance(loss, LossFunctionWrapper) else loss.get_config()
    return settings.get("axis", loss_options(loss).get("axis"))


def loss_options(loss: keras.losses.Loss) -> dict[str, Any]:
    """The keywords that a loss passes to the function that it wraps."""
    relies_on("_fn_kwargs")
    return getattr(loss, "_fn_kwargs", {})


def wrapped_function(metric: keras.metrics.Metric) -> Any:
    """The function whose mean a metric takes, if it is such a metric."""
    return metric._fn if isinstance(metric, keras.metrics.MeanMetricWrapper) else None
