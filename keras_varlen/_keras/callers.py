"""Reads from the stack which of Keras' methods is running. No other module looks there.

Keras tells a data set, a layer or a loss nothing of the call that it serves: not the model, not
whether it trains, not the epoch. Each name that is read here is first looked up in Keras' code
with `relies_on`, so a Keras that has dropped it raises an error and gives no wrong answer.
"""

import inspect
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import keras
from keras.src.backend.common import global_state

from keras_varlen._keras.assumptions import relies_on

_LOOPS = "fit", "evaluate", "predict"
_ON_BATCH = "train_on_batch", "test_on_batch", "predict_on_batch"
_FUNCTIONS = {f"{kind}_step": f"{kind}_function" for kind in ("train", "test", "predict")}


class Caller(NamedTuple):
    """A running method of a model."""

    method: str
    names: Mapping[str, Any]  # Its arguments and other local variables

    @property
    def model(self) -> keras.Model:
        return self.names["self"]


def running() -> Caller | None:
    """The innermost `fit`, `evaluate` or `predict`, or one of their forms for a batch."""
    return _innermost(_LOOPS + _ON_BATCH)


def running_step() -> Caller | None:
    """The innermost of Keras' own `train_step` and `test_step`. Replicas' threads see it too."""
    return _innermost(("train_step", "test_step"))


def shared_by_traces() -> dict[Any, Any] | None:
    """Within one of Keras' steps, a dict that lasts until the model is compiled again."""
    step = _innermost(tuple(_FUNCTIONS))
    function = step and getattr(step.model, _FUNCTIONS[step.method])
    return vars(function).setdefault("_varlen_shared", {}) if function else None


def reading() -> tuple[Caller, Any] | None:
    """The call whose `EpochIterator` is asking a data set for something, and that iterator."""
    for name in ("epoch", "on_epoch_begin", "data_adapter", "batch_outputs"):
        relies_on(name)
    iterator = None
    for frame in _keras_frames():
        if iterator is None and frame.f_globals["__name__"].endswith(".epoch_iterator"):
            iterator = frame.f_locals.get("self")
        elif frame.f_code.co_name in _LOOPS:
            has_adapter = hasattr(iterator, "data_adapter")
            return (Caller(frame.f_code.co_name, frame.f_locals), iterator) if has_adapter else None
    return None


def is_evaluating() -> bool:
    """Whether the caller runs within `evaluate`, or prepares the validation of `fit`."""
    return _evaluates(list(_keras_frames()))


def evaluates_through_wrapper(dataset: Any) -> bool:
    """Whether a data set that Keras does not see is being read for an evaluation.

    Its reader may be another thread, and may read ahead. So this looks at all threads, and the
    first answer holds until the outermost call ends.
    """
    own = list(_keras_frames())
    others = (list(_keras_frames(top)) for top in sys._current_frames().values())
    for frames in itertools.chain([own], others):
        if loops := [frame for frame in frames if frame.f_code.co_name in _LOOPS]:
            answers = loops[-1].f_locals.setdefault("_varlen_evaluates", {})
            first = answers.setdefault(id(dataset), _evaluates(frames))
            asks = any(".trainers.data_adapters." in each.f_globals["__name__"] for each in own)
            if asks and not first and _evaluates(own):
                raise ValueError(
                    "Training and validation read one `Batches` through code of yours, but need "
                    "different weights. Give each its own `Batches`."
                )
            return first
    return False


def _evaluates(frames: list[FrameType]) -> bool:
    relies_on("epoch")
    is_new = False  # Whether Keras is making an iterator, which in an epoch is for validation
    for frame in frames:
        if (method := frame.f_code.co_name) in _LOOPS:
            return method == "evaluate" or (is_new and "epoch" in frame.f_locals)
        is_new |= method == "__init__"
    return False


def has_class_weight() -> bool:
    """Whether the calling loss runs, or is being traced, for `fit(class_weight=...)`.

    Keras turns class weights into sample weights before any loss sees them, so only the
    arguments of its own call tell the two apart.
    """
    relies_on("class_weight")
    caller = running()
    return bool(caller and caller.names.get("class_weight"))


def saving_unloadable_h5() -> bool:
    """Whether Keras is writing, as `.h5`, a `Sequential` that it could not build to load it.

    A layer's `get_config` is all of ours that runs then, and only the stack shows the model.
    """
    relies_on("use_legacy_config")
    if not global_state.get_global_attribute("use_legacy_config", False):
        return False
    caller = _innermost(("save_model_to_hdf5",))
    model = caller and caller.names["model"]
    return isinstance(model, keras.Sequential) and not model._functional and bool(model.weights)


def _innermost(methods: tuple[str, ...]) -> Caller | None:
    frames = (frame for frame in _keras_frames() if frame.f_code.co_name in methods)
    return next((Caller(frame.f_code.co_name, frame.f_locals) for frame in frames), None)


def _keras_frames(top: FrameType | None = None) -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(top or inspect.currentframe()))
    return (each for each in frames if each.f_globals.get("__name__", "").startswith("keras.src."))
