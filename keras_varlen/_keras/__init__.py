"""Every private name of Keras that the package relies on, and every hook into Keras."""

# ruff: noqa: F401
import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend import compute_output_spec
from keras.src.backend.common import AutocastScope, global_state
from keras.src.backend.common.masking import get_keras_mask as get_mask
from keras.src.backend.common.masking import set_keras_mask as set_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import SymbolicScope, in_symbolic_scope
from keras.src.layers.layer import CallContext
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.models.functional import Functional
from keras.src.saving.serialization_lib import in_safe_mode
from keras.src.trainers.data_adapters.data_adapter_utils import get_tensor_spec
from keras.src.utils.tracking import DotNotTrackScope

from keras_varlen._keras.assumptions import relies_on
from keras_varlen._keras.authors import acts_as, author

_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))

AVERAGES_PENALTIES = _VERSION >= (3, 14)
"""Whether Keras divides an activity penalty by the rows of the batch."""

POOLS_REPEATED_EDGES = _VERSION < (3, 16) and keras.backend.backend() == "torch"
"""Whether Keras' average pooling counts copies of the edges where `"same"` pads unevenly."""

_attached: dict[tuple[int, str], Any] = {}  # Our attributes of tensors that take none, as JAX's


def set_tensor_attr(tensor: Any, name: str, value: Any) -> None:
    try:
        setattr(tensor, name, value)
    except AttributeError:
        key = id(tensor), name
        if value is not None or key in _attached:
            weakref.finalize(tensor, _attached.pop, key, None)
            _attached[key] = value


def get_tensor_attr(tensor: Any, name: str) -> Any:
    return getattr(tensor, name, _attached.get((id(tensor), name)))


def sharing_masks() -> Callable[[], None]:
    """An initializer that gives a new thread this one's table of Keras masks.

    Keras keeps those of JAX's tensors in a table for each thread, by id. If a tensor is freed in
    another thread, its entry stays, and passes to the next tensor that has that id.
    """
    table = vars(global_state.GLOBAL_STATE_TRACKER).setdefault("_keras_mask_dict", {})
    return functools.partial(global_state.set_global_attribute, "_keras_mask_dict", table)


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
                yield _call(node)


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
def own_call(training: bool | None) -> Iterator[None]:
    """Makes layers run as if a model called them, and so keep the losses of their last call."""
    relies_on("current_call_ctx")
    before, context = global_state.get_global_attribute("current_call_ctx"), CallContext(None)
    context.set_value("training", training)
    global_state.set_global_attribute("current_call_ctx", context)
    try:
        yield
    finally:
        global_state.set_global_attribute("current_call_ctx", before)


def pending_losses() -> list[Any]:
    """What the innermost `StatelessScope` has collected."""
    return get_stateless_scope().losses


def from_keras(code: Any) -> bool:
    """Whether Keras itself wrote a function, a method, a class, or the class of an object."""
    return author(code) == "keras"


def takes_training(operation: Any) -> bool:
    """Whether an operation may act otherwise in training. A model only passes the flag on."""
    passes_on = isinstance(operation, keras.Sequential | keras.Function)
    return isinstance(operation, keras.Layer) and not passes_on and operation._call_has_training_arg


def operations_in(operation: Any) -> list[Any]:
    """An operation, the layers nested in it, and the operations of the graphs among those."""
    layers = sublayers(operation) if isinstance(operation, keras.Layer) else []
    graphs = [each for each in (operation, *layers) if isinstance(each, keras.Function)]
    found = [operation, *layers, *(each for graph in graphs for each in graph.operations)]
    return list({id(each): each for each in found if each is not None}.values())


def is_loading() -> bool:
    """Whether Keras is making an object from a saved config."""
    return _in_legacy_format() or in_safe_mode() is not None


def saving_h5_outside_graph(layer: keras.Layer) -> bool:
    """Whether Keras is writing an `.h5` file, and no functional graph has called this layer."""
    return _in_legacy_format() and not layer._inbound_nodes


def _in_legacy_format() -> bool:
    relies_on("use_legacy_config")
    return bool(global_state.get_global_attribute("use_legacy_config"))


def backend_rnn(name: str) -> Any:
    """The backend's `lstm` or `gru`, which the stock layers call."""
    return getattr(
        importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.rnn"), name
    )


def call_that_made(x: keras.KerasTensor) -> tuple[Any, Any, dict[str, Any], Any] | None:
    """The call whose output a symbol is, as in `graph_calls`, or None for an input."""
    relies_on("_keras_history")
    operation, index, _ = getattr(x, "_keras_history", (None, 0, 0))
    nodes = [] if operation is None else operation._inbound_nodes[index : index + 1]
    return next((_call(node) for node in nodes if not node.is_input), None)


def _call(node: Any) -> tuple[Any, Any, dict[str, Any], Any]:
    return node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def after_earlier_calls(config: dict[str, Any], custom_objects: Any) -> dict[str, Any]:
    """The config of a graph, for loading when another graph has already called some of its layers.

    A config counts a layer's calls from 0, but Keras looks them up among all that it has had.
    """
    shared = (each for each in config["layers"] if "shared_object_id" in each)
    made = {x["name"]: keras.saving.deserialize_keras_object(x, custom_objects) for x in shared}

    def moved(x: Any, is_reference: bool) -> Any:
        if isinstance(x, dict):
            return {k: moved(v, is_reference or k == "keras_history") for k, v in x.items()}
        if not isinstance(x, list | tuple):
            return x
        if is_reference and x and isinstance(x[0], str):
            return [x[0], x[1] + (len(made[x[0]]._inbound_nodes) if x[0] in made else 0), x[2]]
        return type(x)(moved(each, is_reference) for each in x)

    layers = [x | {"inbound_nodes": moved(x["inbound_nodes"], False)} for x in config["layers"]]
    return config | {"layers": layers, "output_layers": moved(config["output_layers"], True)}


def sublayers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """A layer and all those nested in it."""
    return layer._flatten_layers(recursive=recursive)


def is_bookkeeping(owner: Any, attribute: str) -> bool:
    """Whether Keras or a backend keeps that attribute on all layers, or on all models."""
    is_tracker = attribute.startswith(("_self_", "_keras", "_tracked", "_torch_params"))
    return is_tracker or attribute in attributes_of_all(isinstance(owner, keras.Model))


@functools.cache
def attributes_of_all(of_models: bool) -> set[str]:
    plain = keras.Sequential(name="plain") if of_models else keras.Layer(name="plain")
    return {*vars(plain), "_build_shapes_dict", "_parent_path", "_path", "_auto_config"}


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


def logits_of(y_pred: Any) -> Any:
    return y_pred._keras_logits if has_logits(y_pred) else None


def with_logits(y_pred: Any, logits: Any) -> Any:
    if logits is not None:
        with contextlib.suppress(AttributeError):  # JAX's tracers take none, from Keras either.
            y_pred._keras_logits = logits
    return y_pred


def map_predictions(function: Callable[[Any], Any], y_pred: Any) -> Any:
    """Applies `function` to predictions, and to the logits that Keras keeps on them.

    Cross-entropies use those logits, so that saturated outputs keep their gradient.
    """
    logits = logits_of(y_pred)
    return with_logits(function(y_pred), None if logits is None else function(logits))
