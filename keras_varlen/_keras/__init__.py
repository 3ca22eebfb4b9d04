"""Every private name of Keras that the package relies on, and every hook into Keras."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend import compute_output_spec
from keras.src.backend.common import AutocastScope, global_state
from keras.src.backend.common.masking import get_keras_mask as get_mask
from keras.src.backend.common.masking import set_keras_mask as set_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.models.functional import Functional

from keras_varlen._keras.assumptions import relies_on

__all__ = [
    "AutocastScope",
    "DropoutRNNCell",
    "Functional",
    "LossFunctionWrapper",
    "compute_output_spec",
    "get_mask",
    "get_tensor_attr",
    "in_symbolic_scope",
    "relies_on",
    "set_mask",
    "set_tensor_attr",
]

AVERAGES_PENALTIES = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 14)
"""Whether Keras divides an activity penalty by the rows of the batch."""


def session_cache(size: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `functools.lru_cache`, but `keras.utils.clear_session` frees what it holds."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        # Keras replaces this object to clear its state. Its attributes are for one thread only.
        caches: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()

        def call(*args: Any) -> Any:
            session = global_state.GLOBAL_STATE_TRACKER
            if session not in caches:
                caches[session] = functools.lru_cache(size)(function)
            return caches[session](*args)

        return functools.wraps(function)(call)

    return decorate


def graph_calls(function: keras.Function) -> Iterator[tuple[Any, Any, dict[str, Any], Any]]:
    """The operation, arguments, keywords and outputs of each call in a graph, in order."""
    for _, nodes in sorted(function._nodes_by_depth.items(), reverse=True):
        for node in nodes:
            if node.operation is not None and not node.is_input:
                yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def outputs_of(function: keras.Function) -> Any:
    """The symbolic outputs of a graph, in their nesting."""
    return function._outputs_struct


@contextlib.contextmanager
def forgetting_calls(layer: keras.Layer) -> Iterator[None]:
    """Drops the record that layers keep of the symbolic calls made within."""
    before = [(inner._inbound_nodes, len(inner._inbound_nodes)) for inner in sublayers(layer)]
    try:
        yield
    finally:
        for nodes, count in before:
            del nodes[count:]


@contextlib.contextmanager
def keeping_losses(layer: keras.Layer) -> Iterator[None]:
    """Restores the losses of a layer's last call, which another call would clear."""
    before = [(inner, list(inner._losses), set(inner._loss_ids)) for inner in sublayers(layer)]
    try:
        yield
    finally:
        for inner, losses, ids in before:
            inner._losses[:] = losses
            inner._loss_ids.update(ids)


@contextlib.contextmanager
def replacing_call(operation: keras.Operation, call: Callable[..., Any]) -> Iterator[None]:
    """Makes Keras run `call` in place of an operation's own, without tracking it."""
    vars(operation)["call"] = functools.wraps(operation.call)(call)
    try:
        yield
    finally:
        del vars(operation)["call"]


def sublayers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """A layer and all those nested in it."""
    return layer._flatten_layers(recursive=recursive)


def compile_state(model: keras.Model) -> list[Any]:
    """Objects of which `compile` replaces at least one."""
    relies_on("_compile_config")
    return [model.jit_compile, model.run_eagerly, getattr(model, "_compile_config", None)]


def copy_vocabulary(old: keras.Layer, new: keras.Layer) -> None:
    """Gives a lookup what `adapt` gave another."""
    idf_weights = old.idf_weights_const.numpy() if old.output_mode == "tf_idf" else None
    new.set_vocabulary(old.get_vocabulary(), idf_weights)


def call_context_training() -> bool | None:
    """The `training` that a layer called from here would inherit."""
    relies_on("current_call_ctx")
    context = global_state.get_global_attribute("current_call_ctx")
    return context and context.get_value("training")


def has_logits(y_pred: Any) -> bool:
    """Whether predictions come straight from a softmax or a sigmoid."""
    relies_on("_keras_logits")
    return hasattr(y_pred, "_keras_logits")


def map_predictions(function: Callable[[Any], Any], y_pred: Any) -> Any:
    """Applies `function` to predictions, and to the logits that Keras keeps on them.

    Cross-entropies use those logits, so that saturated outputs keep their gradient.
    """
    result = function(y_pred)
    if has_logits(y_pred):
        result._keras_logits = function(y_pred._keras_logits)
    return result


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


def run_graph(model: keras.Model, inputs: Any, call: Callable[..., Any]) -> Any:
    """Walks a functional model, with `call(operation, *args, **kwargs)` at each node."""
    return model._run_through_graph(inputs, operation_fn=lambda op: op, call_fn=call)
