"""Traces what a layer computes from its weights, such as `transpose(w)`, and does not freeze it.

Keras computes at once whatever has no symbol among its arguments. So the layer's `call` is given a
`self` whose weights are symbols. The layer itself is not touched.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_varlen._analysis.graph import (
    Composite,
    Graph,
    needed_calls,
    one_or_all,
    traced,
    without_values,
)
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import is_float
from keras_varlen._keras import author
from keras_varlen._reading.nodes import Node, bind, inputs_of, symbols


def traced_with_weights(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Graph:
    """`traced(layer.call, ...)`, after the weights as further inputs. See `with_variables`."""
    variables = layer.weights
    specs = [
        keras.KerasTensor(v.shape, layer.compute_dtype if is_float(v.dtype) else v.dtype)
        for v in variables
    ]

    def call(weights: list[keras.KerasTensor], /, *args: Any, **kwargs: Any) -> Nest:
        own = layer.call
        if inspect.ismethod(own):
            own = types.MethodType(own.__func__, _Self(layer, bind(variables, weights)))
        return without_values(own)(*args, **kwargs)

    return traced(call, (specs, *args), kwargs)


def with_variables(graph: Graph, layer: keras.Layer) -> Graph | None:
    """The graph on the variables themselves. Calls on those alone join the calls that they feed.

    It is None if a layer takes part in that, or if an output comes from weights alone.
    """
    count = len(layer.weights)
    variables = bind(graph.inputs[:count], layer.weights)
    derived, early, nodes = set(variables), [], []
    for node in (each.on(variables) for each in graph.nodes):
        if all(id(x) in derived for x in node.inputs):
            derived.update(map(id, symbols(node.outputs)))
            early.append(node)
            calls: list[Node] = [node]
        else:
            calls = [*earlier, node] if (earlier := needed_calls(early, node.inputs)) else []
            nodes.append(_as_one(calls) if calls else node)
        if any(isinstance(each.operation, keras.Layer) for each in calls):
            return None
    if any(id(y) in derived for y in symbols(graph.outputs)):
        return None
    return Graph(graph.inputs[count:], nodes, graph.outputs)


def _as_one(calls: list[Node]) -> Node:
    inputs, outputs = inputs_of(calls), calls[-1].outputs
    given = tree.flatten([(each.args, each.kwargs) for each in calls])
    variables = [x for x in given if isinstance(x, keras.Variable)]
    whole = Composite.of(Graph(inputs, calls, one_or_all(symbols(outputs))))
    return Node(whole, (*inputs, *variables), {}, outputs)


class _Self:
    """Stands for a layer in its user's code. What that code sets on it is dropped."""

    def __init__(self, layer: keras.Layer, weights: dict[int, keras.KerasTensor]) -> None:
        self.__layer, self.__weights = layer, weights

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `super()` and `isinstance`
        return type(self.__layer)

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = self.__seen(getattr(self.__layer, name))
        return vars(self)[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        def real(x: Any) -> Any:
            return x.__layer if type(x) is _Self else x

        args, kwargs = tree.map_structure(real, (args, kwargs))
        return self.__layer(*args, **kwargs)

    def __seen(self, value: Any) -> Any:
        if isinstance(value, keras.Layer):
            return _Self(value, self.__weights)
        if inspect.ismethod(value) and value.__self__ is self.__layer and author(value) == "user":
            method: Callable[..., Any] = value.__func__
            return types.MethodType(method, self)
        if isinstance(value, dict):
            return {key: self.__seen(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(self.__seen, value))
        if type(value) is tuple:
            return tuple(map(self.__seen, value))
        return self.__weights.get(id(value), value)
