"""What Keras' losses and metrics keep to themselves."""

from typing import Any

import keras

from keras_varlen._keras import LossFunctionWrapper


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
