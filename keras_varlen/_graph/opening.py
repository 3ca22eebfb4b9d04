"""Opens a subclassed layer or model into a graph that can stand in for it."""

from typing import Any

import keras
from keras import tree

from keras_varlen._core import pure
from keras_varlen._graph.graph import Graph, for_training, traced
from keras_varlen._keras import forgetting_calls, hooks, sublayers
from keras_varlen._reading.nodes import Node, symbols

_LEAST, _MOST = (1, 1), (3, 15_360)  # Rows and steps. Most strides divide that width.


def opened(node: Node, for_inference: bool = False) -> Graph | None:
    """The graph of a call, unless it would lose something that the layer does.

    A trace freezes what is computed from weights or sizes alone, and takes one side of each `if`.
    So the call must read no variable, and make the same graph with known sizes and in training.
    `for_inference` leaves training and losses out.
    """
    layer, free = node.operation, node.inputs
    if layer.activity_regularizer is not None and not for_inference:
        return None

    def trace(inputs: list[keras.KerasTensor], training: bool) -> Graph | None:
        _, args, kwargs, _ = node.on(dict(zip(map(id, free), inputs, strict=True)))
        kwargs = kwargs | for_training(layer, kwargs, training)
        try:
            with forgetting_calls(layer), hooks.any_sizes(sublayers(layer)):
                graph, effects = pure.call(lambda: traced(layer.call, args, kwargs), [], [], 0)
        except Exception:  # It needs real tensors. Its caller then reads it, or refuses it.
            return None
        is_whole = not (effects.borrowed or effects.updated) and (
            for_inference or not effects.losses
        )
        return graph if is_whole else None

    first = trace(free, False)
    if first is None:
        return None
    wide, narrow = (trace([_sized(x, *sizes) for x in free], False) for sizes in (_MOST, _LEAST))
    if not _outline(first) == _outline(wide) == _outline(narrow or first):  # A window needs more.
        return None
    other = (
        first if for_inference or not for_training(layer, node.kwargs, True) else trace(free, True)
    )
    if other is None or _outline(first) != _outline(other):
        return None
    return first._replace(nodes=list(map(_inheriting, first.nodes, other.nodes)))


def _sized(x: keras.KerasTensor, rows: int, width: int) -> keras.KerasTensor:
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
