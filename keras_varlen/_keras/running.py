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

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor


class Weights(NamedTuple):
    """What the arguments of `fit` or `evaluate` show of the sample weights that a loss gets."""

    are_plain: bool = False  # They come in arrays, and so hold no scale of their batch.
    are_by_class: bool = False  # Keras makes them from `class_weight`.


@dataclass
class Step:
    model: keras.Model
    kind: str  # "train", "test" or "predict"
    x: Nest
    weights: Weights = Weights()  # noqa: RUF009
    is_booking: bool = False  # Whether the running loss gets the plain weights of our batches
    is_snug: bool = False  # Whether its batches are known to hold little padding
    count: Tensor | None = None  # What the last loss divided by, if its weights held no scale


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


def leave_xla_for_ragged() -> None:
    """Turns XLA off, from the next batch on, for the model whose step is being traced.

    On an accelerator Keras turns it on before it has seen a batch. A ragged tensor has another
    size in each batch, so each would be a compile.
    """
    step = current.get() if native.on_accelerator() and native.shapes_are_static() else None
    if step is not None and step.model.jit_compile:
        cure = "To keep XLA, pad the batches, as `kv.fit` does."
        leave_xla(step.model, "would compile each batch of ragged tensors anew", cure)


def leave_xla(model: keras.Model, cause: str, cure: str) -> None:
    warnings.warn(
        f"XLA {cause}, so model {model.name!r} goes on with `jit_compile=False`. {cure}",
        stacklevel=3,
    )
    model.jit_compile = False
    trace_anew(model, "train", "test", "predict")
