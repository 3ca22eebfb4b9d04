"""Opens a subclassed layer or model into a graph that can stand in for it.

Keras computes at once whatever has no symbol among its arguments, such as `transpose(w)`. So the
layer's `call` is given a `self` whose weights are symbols. The layer itself is not touched.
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
    NeedsValues,
    for_training,
    is_container,
    needed_calls,
    one_or_all,
    traced,
    without_values,
)
from keras_varlen._backend.types import Nest
from keras_varlen._core import pure
from keras_varlen._core.values import is_float
from keras_varlen._keras import author, forgetting_calls, hooks, sublayers
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading.nodes import Node, bind, call_of, inputs_of, symbols
from keras_varlen._reading.reader import own_gradients

_WIDEST = 15_360  # Only the layer's own `call` sees it, and on symbols.
_WIDTHS = 240, 1920  # Most strides divide these. The second is for long windows.


def opened(node: Node, for_inference: bool = False) -> Graph | None:
    """The graph of a call, unless it would lose something that the layer does.

    A trace freezes what is computed from sizes alone, and takes one side of each `if`. So the
    call must make the same graph with known sizes and in training. No value of a weight is kept.
    `for_inference` leaves training, gradients and losses out.
    """
    layer, free = node.operation, node.inputs
    if layer.activity_regularizer is not None and not for_inference:
        return None

    def trace(
        rows: int | None, width: int | None, inner: _InnerShapes, training: bool = False
    ) -> Graph | None:
        _, args, kwargs, _ = node.on(bind(free, [_sized(x, rows, width) for x in free]))
        kwargs = kwargs | for_training(layer, kwargs, training)
        parts = sublayers(layer)
        containers = [part for part in parts[1:] if is_container(part)]
        with (
            forgetting_calls(layer),
            unchanged([layer]),
            hooks.any_sizes(parts),
            hooks.hooking(containers, "compute_output_spec", inner),
        ):
            try:
                graph, effects = pure.call(lambda: _traced(layer, args, kwargs), [], [], 0)
            except NeedsValues:  # Its caller then reads it, or refuses it.
                return None
        loses = effects.borrowed or effects.updated or (effects.losses and not for_inference)
        return None if loses else graph

    if (first := trace(None, None, unknown := _InnerShapes())) is None:
        return None
    outline = _outline(first)
    if outline != _outline(trace(1, 1, _InnerShapes()) or first):  # A window needs more.
        return None
    for width in _WIDTHS:
        if found := trace(3, width, known := _InnerShapes()):
            break
    if outline != _outline(found):
        return None
    if outline != _outline(trace(3, _WIDEST, known.widened(unknown, _WIDEST // width))):
        return None
    trains = not for_inference and for_training(layer, node.kwargs, True)
    other = trace(None, None, _InnerShapes(), training=True) if trains else first
    if other is None or outline != _outline(other):
        return None
    nodes = list(map(_inheriting, first.nodes, other.nodes))
    graph = _with_variables(first._replace(nodes=nodes), layer)
    return graph if graph is None or for_inference or _keeps_gradients(node, graph) else None


def _keeps_gradients(node: Node, graph: Graph) -> bool:
    """Symbols pass through a `custom_gradient` or a `no_grad`, and leave no sign of it."""
    count = own_gradients(call_of([node], node.outputs))
    return not count or count == own_gradients(call_of(graph.nodes, graph.outputs))


class _InnerShapes:
    """Notes the outputs of the users' layers that a `call` calls, or else gives those of `told`.

    To learn their shapes, Keras runs their code, which may build a table of the width squared.
    """

    def __init__(self, told: list[Nest] | None = None) -> None:
        self._told, self._is_inside = told, False
        self._found: list[Nest] = []

    def __call__(self, _: Any, own: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        if self._told is not None:
            return self._told.pop(0)
        if self._is_inside:
            return own(*args, **kwargs)
        self._is_inside = True
        self._found.append(own(*args, **kwargs))
        self._is_inside = False
        return self._found[-1]

    def widened(self, unknown: "_InnerShapes", factor: int) -> "_InnerShapes":
        """These outputs, with `factor` times the size on the axes that `unknown` leaves open."""

        def wide(y: keras.KerasTensor, free: keras.KerasTensor) -> keras.KerasTensor:
            sizes = enumerate(zip(y.shape, free.shape, strict=True))
            shape = [n * factor if axis and n and own is None else n for axis, (n, own) in sizes]
            return keras.KerasTensor(shape, y.dtype)

        pairs = zip(self._found, unknown._found, strict=False)
        return _InnerShapes([tree.map_structure(wide, *pair) for pair in pairs])


def _sized(x: keras.KerasTensor, rows: int | None, width: int | None) -> keras.KerasTensor:
    sizes = (rows if axis == 0 else width for axis in range(len(x.shape)))
    return keras.KerasTensor([n or size for n, size in zip(x.shape, sizes, strict=True)], x.dtype)


def _outline(graph: Graph | None) -> list[Any]:
    """What two traces of one `call` must share: all but their sizes and `training`."""
    if graph is None:
        return []
    numbers = {id(x): f"input {index}" for index, x in enumerate(graph.inputs)}

    def entry(x: Any) -> Any:
        if isinstance(x, keras.KerasTensor):
            return numbers.get(id(x))
        if isinstance(x, keras.Variable) or not hasattr(x, "shape"):
            return id(x) if isinstance(x, keras.Variable) else repr(x)
        return tuple(x.shape), keras.ops.convert_to_numpy(x).tobytes()

    found: list[Any] = []
    for operation, args, kwargs, outputs in (each.without_attached_masks() for each in graph.nodes):
        own = {} if isinstance(operation, keras.Layer) else vars(operation)
        options = {k: v for k, v in own.items() if not k.startswith("_") and k != "name"}
        given = args, {key: value for key, value in kwargs.items() if key != "training"}, options
        found.append((type(operation), list(map(entry, tree.flatten(given)))))
        numbers |= {id(y): f"{len(found)}:{index}" for index, y in enumerate(symbols(outputs))}
        found.append(id(operation) if getattr(operation, "weights", None) else None)
    return [*found, list(map(entry, tree.flatten(graph.outputs)))]


def _inheriting(node: Node, in_training: Node) -> Node:
    """A `training` that followed the layer's own will follow the model's."""
    flags = node.kwargs.get("training"), in_training.kwargs.get("training")
    kept = {k: v for k, v in node.kwargs.items() if k != "training"}
    return node._replace(kwargs=kept) if flags[0] is None or flags == (False, True) else node


def _traced(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Graph:
    """`traced(layer.call, ...)`, after the weights as further inputs. See `_with_variables`."""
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


def _with_variables(graph: Graph, layer: keras.Layer) -> Graph | None:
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
            return types.MethodType(value.__func__, self)
        if isinstance(value, dict):
            return {key: self.__seen(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(self.__seen, value))
        if type(value) is tuple:
            return tuple(map(self.__seen, value))
        return self.__weights.get(id(value), value)
