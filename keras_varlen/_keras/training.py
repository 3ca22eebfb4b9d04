"""What Keras' training loop and losses keep to themselves."""

import inspect
import traceback
import warnings
from types import FrameType
from typing import Any

import keras

from keras_varlen._backend import native
from keras_varlen._keras import LossFunctionWrapper
from keras_varlen._keras.assumptions import relies_on

_TRAINS = ("fit", "train_on_batch")
_OTHERS = ("evaluate", "test_on_batch", "predict", "predict_on_batch")


def weights_come_from_class_weight() -> bool:
    """Whether the calling loss runs, or is being traced, for `fit(class_weight=...)`.

    Keras turns class weights into sample weights before any loss sees them, so only the
    arguments of its own call tell the two apart.
    """
    relies_on("class_weight")
    call = _running_call()
    return bool(call and call.f_code.co_name in _TRAINS and call.f_locals.get("class_weight"))


def leave_xla_for_ragged() -> None:
    """Turns XLA off, from the next batch on, for the model whose step is being traced.

    On an accelerator Keras turns it on before it has seen a batch. A ragged tensor has another
    size in each batch, so each would be a compile.
    """
    call = _running_call() if native.on_accelerator() and native.shapes_are_static() else None
    if call is None or not (model := call.f_locals["self"]).jit_compile:
        return
    warnings.warn(
        f"XLA would compile each batch of ragged tensors anew, so model {model.name!r} goes on "
        "with `jit_compile=False`. To keep XLA, pad the batches, as `kv.data.Batches` does.",
        stacklevel=2,
    )
    model.jit_compile = False
    for make in (model.make_train_function, model.make_test_function, model.make_predict_function):
        make(force=True)


def _running_call() -> FrameType | None:
    """The frame of the innermost `fit`, `evaluate`, `predict` or one of their forms for a batch."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_keras = frame.f_globals.get("__name__", "").startswith("keras.src.")
        if is_keras and frame.f_code.co_name in _TRAINS + _OTHERS:
            return frame
    return None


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
