"""What Keras' training loop and losses keep to themselves."""

import inspect
from typing import Any

import keras

from keras_varlen._backend.assumptions import relies_on

_TRAINS = ("fit", "train_on_batch")
_SCORES = ("evaluate", "test_on_batch")


def weights_come_from_class_weight() -> bool:
    """Whether the calling loss runs, or is being traced, for `fit(class_weight=...)`.

    Keras turns class weights into sample weights before any loss sees them, so only the
    arguments of its own call tell the two apart.
    """
    relies_on("class_weight")
    frame = inspect.currentframe()
    while frame is not None:
        name = frame.f_code.co_name
        if name in _TRAINS + _SCORES and frame.f_globals["__name__"].startswith("keras.src."):
            return name in _TRAINS and bool(frame.f_locals.get("class_weight"))
        frame = frame.f_back
    return False


def loss_axis(loss: keras.losses.Loss) -> Any:
    """The `axis` that a loss reduces, if it has one. Keras 3.15 leaves some out of configs."""
    return loss.get_config().get("axis", loss_options(loss).get("axis"))


def loss_options(loss: keras.losses.Loss) -> dict[str, Any]:
    """The keywords that a loss passes to the function that it wraps."""
    relies_on("_fn_kwargs")
    return getattr(loss, "_fn_kwargs", {})


def wrapped_function(metric: keras.metrics.Metric) -> Any:
    """The function whose mean a metric takes, if it is such a metric."""
    return metric._fn if isinstance(metric, keras.metrics.MeanMetricWrapper) else None
