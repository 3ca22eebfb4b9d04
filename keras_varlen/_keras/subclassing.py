"""The private attributes and methods of Keras' classes that our subclasses read, set or replace."""

from collections.abc import Callable
from typing import Any, Literal

import keras
from keras import ops

from keras_varlen._keras.assumptions import relies_on


class CustomMoments:
    """Lets a subclass of `BatchNormalization` compute the statistics of masked batches."""

    _masked_moments: Callable[[Any, Any], Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        relies_on("_moments")
        super().__init__(*args, **kwargs)

    def _moments(self, inputs: Any, mask: Any) -> Any:
        if mask is None:
            return keras.layers.BatchNormalization._moments(self, inputs, mask)
        return self._masked_moments(inputs, mask)


class CustomWindow(keras.Layer):
    """Lets a subclass of attention slide its own window, as Keras' counts padded steps too."""

    def _window_over(self, distance: Any, size: int) -> Any:
        relies_on("_compute_sliding_window_mask")
        return ops.abs(distance) < size

    def _compute_sliding_window_mask(self, query: Any, value: Any = None) -> Any:
        if len(query.shape) == 3:
            return ops.ones((1, 1, 1), "bool")
        return super()._compute_sliding_window_mask(query, value)


def projections(attention: keras.Layer) -> tuple[list[keras.Layer], list[keras.Layer]]:
    """The dense layers of attention that have the queries' steps, and those with the keys'."""
    return (
        [attention._query_dense, attention._output_dense],
        [attention._key_dense, attention._value_dense],
    )


def dropout_attributes() -> tuple[str, str]:
    """Where a cell keeps one sequence's dropout masks for inputs and states. Keras clears both."""
    names = "_dropout_mask", "_recurrent_dropout_mask"
    for name in names:
        relies_on(name)
    return names


def set_better(metric: keras.metrics.Metric, direction: Literal["up", "down"]) -> None:
    """Tells Keras' callbacks in which direction a metric improves."""
    metric._direction = direction
