"""Opens a subclassed layer or model into a graph that can stand in for it."""

from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_varlen._analysis.graph import Graph, NeedsValues, for_training, is_container
from keras_varlen._analysis.weights import traced_with_weights, with_variables
from keras_varlen._backend.types import Nest
from keras_varlen._core import pure
from keras_varlen._keras import forgetting_calls, hooks, sublayers
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading.nodes import Node, bind, call_of, symbols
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
                graph, effects = pure.call(
                    lambda: traced_with_weights(layer, args, kwargs), [], [], 0
                )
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
    if not for_inference and for_training(layer, node.kwargs, True):
        other = trace(None, None, _InnerShapes(), training=True)
        if other is None or outline != _outline(other):
            return None
    else:
        other = first
    nodes = list(map(_inheriting, first.nodes, other.nodes))
    graph = with_variables(first._replace(nodes=nodes), layer)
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
