"""Reads a subclassed layer or model as a graph that can stand in for it."""

import contextlib
import inspect
from typing import Any

import keras
from keras import tree

from keras_varlen._graph import behaviour
from keras_varlen._graph.graph import Graph, Node, on_new_inputs, symbols
from keras_varlen._keras import forgetting_calls, graph_calls, outputs_of


def inline(
    layer: keras.Layer, args: Any, kwargs: dict[str, Any], timed: list[bool]
) -> Graph | None:
    """The graph of this call, unless it would lose something that the layer does.

    A trace freezes what is computed from weights or sizes alone, so it is compared with
    the layer under other weights. It also takes one side of each `if training`.
    """
    if layer.activity_regularizer is not None or _has_own_state(layer):
        return None
    options = [{"training": flag} for flag in (False, True)]
    if "training" in kwargs or "training" not in inspect.signature(layer.call).parameters:
        options = [{}]
    traces = []
    with forgetting_calls(layer), keras.StatelessScope(), contextlib.suppress(Exception):
        traces = [_trace(layer, args, kwargs | option) for option in options]
    if not traces:
        return None
    function, *others = traces
    calls = [list(graph_calls(each)) for each in traces]
    if others and [type(call[0]) for call in calls[0]] != [type(call[0]) for call in calls[1]]:
        return None
    if not behaviour.probe(layer, args, kwargs, timed).agrees_with(lambda x: function(x)[0]):
        return None
    nodes = []
    for (operation, own_args, own, outputs), (_, _, other, _) in zip(
        calls[0], calls[-1], strict=True
    ):
        # A flag that followed the layer's own will follow the model's.
        follows = own.get("training") is None or own["training"] != other.get("training")
        own = {key: value for key, value in own.items() if not (key == "training" and follows)}
        nodes.append(Node(operation, own_args, own, outputs))
    return Graph(function.inputs, nodes, outputs_of(function)[0])


def _trace(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> keras.Function:
    args, kwargs = on_new_inputs((args, kwargs))
    inputs = symbols((args, kwargs))
    outputs = layer.call(*args, **kwargs)
    if len(symbols(outputs)) != len(tree.flatten(outputs)):
        raise TypeError("An output does not depend on the inputs.")
    return keras.Function(inputs, [outputs])


def _has_own_state(layer: keras.Layer) -> bool:
    """Whether `call` may itself draw random numbers or update a metric, which no graph shows."""
    kinds = keras.random.SeedGenerator, keras.metrics.Metric
    return any(isinstance(value, kinds) for value in vars(layer).values())
