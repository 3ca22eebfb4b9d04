"""Reads the inside of a model or layer as a list of calls on symbolic tensors."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest
from keras_varlen._core import lengths
from keras_varlen._core.values import dtype_of
from keras_varlen._keras import (
    Functional,
    compute_output_spec,
    forgetting_calls,
    graph_calls,
    hooks,
    outputs_of,
    sublayers,
)
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading import origin
from keras_varlen._reading.nodes import Node, bind, node_of, replay, symbols

MODELS = keras.Sequential, Functional
"""The models whose calls Keras knows."""

_Call = TypeVar("_Call", bound=Any)


class Graph(NamedTuple):
    """`nodes`, in order, compute `outputs` from `inputs`, which follow `symbols(arguments)`."""

    inputs: list[keras.KerasTensor]
    nodes: list[Node]
    outputs: Nest
    complete: bool = True  # False if it lacks what happens between the calls of layers

    def replay(
        self, given: Iterable[Any], run: Callable[[Node, dict[int, Any]], Nest] = Node.run
    ) -> Nest:
        """The outputs, if `given` stand for the inputs and `run(node, values)` makes each call."""
        return replay(self.nodes, bind(self.inputs, given), self.outputs, run)

    def pruned(self) -> "Graph":
        """The graph without the masks that Keras filled in, and the calls that only they need."""
        nodes = [node.without_attached_masks() for node in self.nodes]
        return self._replace(nodes=needed_calls(nodes, self.outputs))


class NeedsValues(ValueError):
    """A user's code has refused tensors that have no values, or has returned others."""


def without_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """The user's function, with `NeedsValues` for whatever it raises on such tensors."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise NeedsValues(str(error)) from error

    return call


class Composite(keras.Operation):
    """A graph's calls as one, which takes the graph's inputs and then any variables of its."""

    graph: Graph

    @classmethod
    def of(cls, graph: Graph) -> "Composite":
        whole = cls()
        whole.graph = graph.pruned()
        return whole

    def calls(self, node: Node) -> list[Node]:
        """Its calls, with the arguments and the outputs of a call of the whole."""
        inputs, nodes, outputs, _ = self.graph
        values = bind(inputs, node.args[: len(inputs)])
        values |= bind(symbols(outputs), symbols(node.outputs))
        return [
            each.on(values)._replace(
                outputs=tree.map_structure(lambda y: values.get(id(y), y), each.outputs)
            )
            for each in nodes
        ]

    def call(self, *args: Any) -> Nest:
        return self.graph.replay(args[: len(self.graph.inputs)])

    def compute_output_spec(self, *args: Any) -> Nest:
        if any(x.shape != own.shape for x, own in zip(args, self.graph.inputs, strict=False)):
            return super().compute_output_spec(*args)
        return tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), self.graph.outputs)


def one_or_all(tensors: Sequence[Any]) -> Nest:
    return tensors[0] if len(tensors) == 1 else tensors


def graph_of(function: keras.Function) -> Graph:
    nodes = [Node(*call) for call in graph_calls(function)]
    return Graph(function.inputs, nodes, outputs_of(function))


def graph_of_chain(layers: Sequence[keras.Layer], x: Nest) -> Graph:
    """Calls in turn that have not been made. The first has `x` itself, so there are no inputs."""
    nodes: list[Node] = []
    for layer in layers:
        nodes.append(node_of(layer, (nodes[-1].outputs if nodes else x,), {}))
    return Graph([], nodes, nodes[-1].outputs)


def graph_on(model: keras.Model, x: Nest) -> tuple[Graph, list[Any]]:
    """The graph of one of the `MODELS`, and what stands for its inputs in a call on `x`."""
    if isinstance(model, keras.Sequential):
        return graph_of_chain(model.layers, x), []
    return graph_of(model), in_order(model, x)


def in_order(model: keras.Function, given: Nest) -> list[Any]:
    """The arguments of a functional model, which also takes a dict by its inputs' names."""
    if isinstance(given, dict) and not isinstance(model.input, dict):
        return [given.get(x.name) for x in model.inputs]
    return tree.flatten(given)


def needed_calls(calls: list[_Call], outputs: Nest) -> list[_Call]:
    """The calls on which `outputs` depend, in order. Each call has `inputs` and `outputs`."""
    needed, kept = set(map(id, symbols(outputs))), []
    for call in reversed(calls):
        if any(id(y) in needed for y in symbols(call.outputs)):
            needed.update(map(id, call.inputs))
            kept.append(call)
    return kept[::-1]


def is_container(operation: Any) -> bool:
    """Whether an operation is a model, or a layer whose `call` a user wrote."""
    if isinstance(operation, keras.Model | keras.layers.Lambda):
        return True
    return isinstance(operation, keras.Layer) and origin(operation) == "user"


def inside(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Graph | None:
    """What a container does with these arguments, or None if that cannot be seen."""
    if isinstance(layer, keras.Function):
        return graph_of(layer)
    if isinstance(layer, keras.Sequential) and hasattr(layer, "inputs"):
        return graph_of(keras.Function(layer.inputs, layer.outputs))
    with forgetting_calls(layer), unchanged([layer]), keras.StatelessScope():
        with contextlib.suppress(NeedsValues):
            flags = for_training(layer, kwargs, False)
            return traced(without_values(layer.call), args, kwargs | flags)
        with contextlib.suppress(NeedsValues):
            return _record(layer, args, kwargs)
    return None


def traced(function: Callable[..., Nest], args: Any, kwargs: dict[str, Any]) -> Graph:
    """Runs a function on new symbols, one for each of `symbols((args, kwargs))`."""

    def renewed(x: Any) -> Any:
        return keras.Input(batch_shape=x.shape, dtype=x.dtype) if symbols(x) else x

    args, kwargs = tree.map_structure(renewed, (args, kwargs))
    outputs, used = function(*args, **kwargs), symbols((args, kwargs))
    # Keras refuses a graph with an input that no output needs.
    ends = [outputs, [ops.copy(x) for x in used]]
    whole = graph_of(without_values(keras.Function)(used, ends))
    return Graph(used, needed_calls(whole.nodes, outputs), outputs)


def for_training(layer: keras.Layer, kwargs: dict[str, Any], training: bool) -> dict[str, Any]:
    """The keyword `training`, if the layer's `call` takes it and has not been given it."""
    takes = "training" in inspect.signature(layer.call).parameters and "training" not in kwargs
    return {"training": training} if takes else {}


def _record(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Graph:
    """Watches one call on backend tensors, which any `call` can take."""
    seen: dict[int, tuple[Any, keras.KerasTensor]] = {}  # Holding a tensor keeps its id unique.
    nodes: list[Node] = []
    graphs: list[Graph] = []

    def symbol(x: Any) -> Any:
        if not ops.is_tensor(x):
            return x
        shape = [size if isinstance(size, int) else None for size in x.shape]
        return seen.setdefault(id(x), (x, keras.KerasTensor(shape, dtype_of(x))))[1]

    def note(operation: Any, args: Any, kwargs: dict[str, Any], outputs: Nest) -> None:
        nodes.append(Node(operation, *tree.map_structure(symbol, (args, kwargs, outputs))))

    def watched(inner: keras.Layer, call: Any, /, *args: Any, **kwargs: Any) -> Nest:
        outputs = call(*args, **kwargs)
        note(inner, args, kwargs, outputs)
        return outputs

    def run(args: Any, kwargs: dict[str, Any]) -> Nest:
        nodes.clear()  # Keras may trace more than once.
        outputs = layer.call(*args, **kwargs, **for_training(layer, kwargs, False))
        given, results = tree.map_structure(symbol, ((args, kwargs), outputs))
        graphs.append(Graph(symbols(given), nodes, results, complete=False))
        return outputs

    parts = sublayers(layer, recursive=False)[1:]
    with hooks.watching(parts, watched), lengths.reporting(lambda *args: note(None, args, {}, ())):
        without_values(compute_output_spec)(run, args, kwargs)
    return graphs[-1]
