"""Lets the tasks of keras-hub take a data set that Keras itself takes."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import keras


def let_tasks_take(kind: type) -> None:
    """Sends data sets of this class past a task's preprocessing, which would refuse them."""
    if module := sys.modules.get("keras_hub.src.utils.pipeline_model"):
        _bypass(module.PipelineModel, kind)


@functools.cache
def _bypass(task: type, kind: type) -> None:
    def bypassing(own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own)
        def method(model: keras.Model, x: Any = None, *args: Any, **kwargs: Any) -> Any:
            chosen = getattr(keras.Model, own.__name__) if isinstance(x, kind) else own
            return chosen(model, x, *args, **kwargs)

        return method

    for name in ("fit", "evaluate", "predict"):
        setattr(task, name, bypassing(getattr(task, name)))
