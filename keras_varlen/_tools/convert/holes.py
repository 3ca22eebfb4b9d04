"""Keeps a masked value inside a row, such as an id 0, as the original has it.

To the original, such a hole is a step: a convolution reads it, and a position counts it. Only the
layers that its mask reaches skip it. So the copy's Keras mask marks just the padding at the ends,
and the original's mask is a sequence like any other, which is attached for those layers alone:

    the original      Embedding(mask_zero=True)   LSTM                      Conv1D
    the copy          Embedding()                 [WithMask, LSTM, copy]    Conv1D

A model whose mask reaches every layer that looks along time needs none of this.
"""

import inspect
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._analysis import kinds
from keras_varlen._analysis.graph import (
    MODELS,
    Composite,
    Graph,
    graph_on,
    is_container,
    needed_calls,
    traced,
)
from keras_varlen._analysis.opening import opened
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import is_float
from keras_varlen._keras import (
    author,
    call_that_made,
    forgetting_calls,
    from_keras,
    get_mask,
    set_mask,
    sublayers,
)
from keras_varlen._reading import declared, read, read_wrapped
from keras_varlen._reading.nodes import Node, bind, call_of, node_of, symbols
from keras_varlen._tools.convert.calls import Inexact, numbered, running
from keras_varlen._tools.convert.parts import WithMask

_MERGES = "Add", "Average", "Dot", "Maximum", "Minimum", "Multiply", "Subtract"


def may_see_holes(operation: Any) -> bool:
    """Whether a call, in the original, may drop its input's mask or count the masked steps."""
    if not isinstance(operation, keras.Layer):
        return True
    if author(operation) == "keras_varlen" or isinstance(operation, MODELS):
        return False
    if not from_keras(operation):
        return not operation.supports_masking or _takes_mask(operation)
    recurs = isinstance(operation, keras.layers.RNN | keras.layers.Bidirectional)
    if recurs and not operation.return_sequences:
        return False
    if not operation.supports_masking:
        return True
    reverses = getattr(operation, "go_backwards", False) and operation.return_sequences
    ignores_it = kinds.needs_replacing(operation) and not _uses_mask(operation)
    return reverses or ignores_it or bool(operation.get_config().get("sliding_window"))


def with_masks_as_data(model: keras.Model, x: Nest) -> Graph | None:
    """The model's graph, unfolded as far as its masks reach. None if no call needs them."""
    unfolder = _Unfolder()

    def masked(y: keras.KerasTensor) -> keras.KerasTensor:
        mask = get_mask(y)
        return y if mask is None else WithMask(name=numbered("mask_as_original"))(y, mask)

    def call(x: Nest) -> Nest:
        return tree.map_structure(masked, unfolder.call(node_of(model, (x,), {})))

    with forgetting_calls(model):
        graph = traced(call, (x,), {})
    return graph if unfolder.is_needed else None


class _Unfolder:
    """Makes a model's calls on symbols, to which Keras attaches the original's masks."""

    def __init__(self) -> None:
        self.is_needed = False

    def call(self, node: Node) -> Nest:
        layer = node.operation
        if not isinstance(layer, keras.Layer):
            with running(layer):
                return node.run({})
        parts, told = sublayers(layer), [v for k, v in node.kwargs.items() if k.endswith("mask")]
        is_masked = bool(symbols([told, list(map(get_mask, node.inputs))]))
        has_source = any(map(kinds.makes_holes, parts))
        if isinstance(layer, MODELS) and (is_masked or has_source):
            graph, given = graph_on(layer, node.args[0] if node.args else node.kwargs["inputs"])
            nodes = needed_calls(list(map(_with_recorded_masks, graph.nodes)), graph.outputs)
            return self._replayed(graph._replace(nodes=nodes), given, node)
        first = node.args[0] if node.args else next(iter(node.kwargs.values()))
        before = node.kwargs.get("mask", tree.map_structure(get_mask, first))
        is_table = isinstance(layer, keras.layers.Embedding) and from_keras(layer)
        if is_table or not (has_source or (is_masked and any(map(_uses_mask, parts)))):
            with running(layer):
                outputs = node.run({})
            for y in symbols(outputs) if author(layer) == "keras_varlen" else ():
                set_mask(y, None)  # It marks padding alone, and so is the copy's own.
            return outputs
        if _needs_opening(node, has_source) and (inside := opened(whole := _told(node))):
            self.is_needed |= not isinstance(layer, keras.Model)
            outputs = self._replayed(inside.pruned(), whole.inputs, node)
            return _with_masks(outputs, _computed_masks(layer, first, before), node)
        self.is_needed = True
        outputs, masks = _as_in_the_original(node), _computed_masks(layer, first, before)
        if not symbols(masks) and author(layer) != "keras":
            masks = _attached_in_call(node)
        if isinstance(layer, keras.layers.MultiHeadAttention) and author(layer.call) == "keras":
            for x in node.inputs:  # As Keras does
                set_mask(x, None)
        return _with_masks(outputs, masks, node)

    def _replayed(self, graph: Graph, given: list[Any], outer: Node) -> Nest:
        """A layer inherits the `training` that its container was given."""
        flag = outer.kwargs.get("training")

        def run(node: Node, values: dict[int, Any]) -> Nest:
            if flag is not None and isinstance(node.operation, keras.Layer):
                node = node._replace(kwargs={"training": flag} | node.kwargs)
            return self.call(node.on(values))

        return graph.replay(given, run)


def _needs_opening(node: Node, has_source: bool) -> bool:
    """A layer that uses its mask is better read whole, since its calls prove less one by one."""
    layer = node.operation
    if not is_container(layer) or declared(layer) is not None:
        return False
    if has_source or not _takes_mask(layer):
        return True
    if not any(map(kinds.needs_replacing, sublayers(layer)[1:])):
        return False
    call = call_of([node], node.outputs)
    mixes_rows = read(call, training=(False,), steps=False).problem
    return not (mixes_rows or read_wrapped(call).runs_in_front)


def _with_recorded_masks(node: Node) -> Node:
    """A functional model hands a layer the masks that it recorded, even if a tensor has lost its.

    The masks of our layers are only placeholders there.
    """

    def is_recorded(masks: Nest) -> bool:
        calls = [call for each in symbols(masks) if (call := call_that_made(each))]
        return bool(symbols(masks)) and all(author(call[0]) == "keras" for call in calls)

    kept = {k: v for k, v in node.kwargs.items() if k.endswith("mask") and is_recorded(v)}
    return node._replace(kwargs=node.without_attached_masks().kwargs | kept)


def _computed_masks(layer: keras.Layer, inputs: Nest, masks: Nest) -> list[Any]:
    with running(layer):
        return tree.flatten(layer.compute_mask(inputs, masks)) if layer.supports_masking else []


def _with_masks(outputs: Nest, masks: list[Any], node: Node) -> Nest:
    for y, mask in zip(symbols(outputs), masks, strict=False):
        if get_mask(y) is None and not any(y is x for x in node.inputs):
            set_mask(y, mask)
    return outputs


def _takes_mask(layer: keras.Layer) -> bool:
    return "mask" in inspect.signature(layer.call).parameters


def _uses_mask(layer: keras.Layer) -> bool:
    """A merge layer takes its masks off its inputs. A model only hands them on."""
    merges = kinds.stock_name(layer) in _MERGES
    is_told = _takes_mask(layer) and not isinstance(layer, MODELS)
    return merges or is_told or kinds.attends(layer) or author(layer) == "keras_varlen"


def _told(node: Node) -> Node:
    """The call with the `mask` that Keras would fill in."""
    if not (_takes_mask(node.operation) and node.args) or "mask" in node.kwargs:
        return node
    masks = tree.map_structure(get_mask, node.args[0])
    # A copy of a mask is not taken for one that Keras has attached.
    copies = tree.map_structure(lambda m: m if m is None else ops.copy(m), masks)
    return node._replace(kwargs=node.kwargs | {"mask": copies}) if symbols(masks) else node


def _as_in_the_original(node: Node) -> Nest:
    """Makes a call as one `Composite`, inside which its inputs carry the original's masks."""
    inputs = list({id(x): x for x in node.inputs}.values())

    def entered(x: keras.KerasTensor, mask: Any) -> keras.KerasTensor:
        evens = any(map(kinds.attends, sublayers(node.operation))) and is_float(x.dtype)
        return WithMask(evens)(x, *symbols(mask)) if evens or mask is not None else x

    def call(tensors: list[Any], masks: list[Any]) -> Nest:
        given = list(map(entered, tensors, masks))
        own = node.on(bind(inputs, given))
        # Where Keras works out a graph's shapes, it does not fill in the masks.
        own = _told(own) if is_container(node.operation) else own
        with running(node.operation):
            outputs = own.run({})
        return tree.map_structure(ops.copy, outputs)  # A copy has no mask.

    args = inputs, list(map(get_mask, inputs))
    return Composite.of(traced(call, args, {}))(*symbols(args))


def _attached_in_call(node: Node) -> list[Any]:
    """The masks with which a layer's outputs leave its `call`."""
    own = next((mask for x in node.inputs if (mask := get_mask(x)) is not None), None)
    outputs = read(call_of([node], node.outputs), training=(False,)).outputs
    if any(y.mask_rank and (own is None or not isinstance(y.place, int)) for y in outputs):
        raise Inexact(f"Layer {node.operation.name!r} makes a mask that cannot be followed.")
    return [own if y.mask_rank else None for y in outputs]
