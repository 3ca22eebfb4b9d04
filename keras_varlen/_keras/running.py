"""Tells layers and losses which step of which model is running, as Keras does not.

The wrappers of `fit`, `evaluate` and `predict` hook a model's steps, which open a `Step` here.
"""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras


class Weights(NamedTuple):
    """What the arguments of `fit` or `evaluate` show of the sample weights that a loss gets."""

    are_plain: bool = False  # They come in arrays, and so hold no scale of their batch.
    are_by_class: bool = False  # Keras makes them from `class_weight`.


@dataclass
class Step:
    model: keras.Model
    kind: str  # "train", "test" or "predict"
    x: Any
    weights: Weights = Weights()  # noqa: RUF009
    is_booking: bool = False  # Whether the running loss gets the plain weights of our batches
    is_snug: bool = False  # Whether its batches are known to hold little padding
    count: Any = None  # What the last loss divided by, if its weights held no scale


current: ContextVar[Step | None] = ContextVar("step", default=None)


@contextlib.contextmanager
def opened(step: Step) -> Iterator[None]:
    token = current.set(step)
    try:
        yield
    finally:
        current.reset(token)


def weights_are_plain() -> bool:
    """Whether the calling loss is known to get weights that hold no scale of their batch."""
    return (step := current.get()) is not None and (step.is_booking or step.weights.are_plain)


def is_snug() -> bool:
    return (step := current.get()) is not None and step.is_snug


def shared_by_traces() -> dict[Any, Any] | None:
    """Within a step, a dict that lasts until the model is compiled again."""
    step = current.get()
    function = step and getattr(step.model, f"{step.kind}_function")
    return vars(function).setdefault("_varlen_shared", {}) if function else None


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
