"""ONNX, for onnxruntime."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx
from onnx import helper, numpy_helper

from keras_varlen._backend.onnx import TOKEN
from keras_varlen._backend.types import Tensor
from keras_varlen._tools.export.endpoints import Runner, Service

_OPSET = 17


def write(service: Service, path: str) -> None:
    [endpoint] = service.endpoints.values()
    function, specs = endpoint.flattened()
    lookups = _Lookups()
    with service.replacing_lookups(lookups.mark):
        traced = tf.function(function, input_signature=specs, autograph=False)
        graph = traced.get_concrete_function()
    if sum(x.dtype == tf.resource for x in graph.captured_inputs) > len(graph.variables):
        raise ValueError(
            "ONNX cannot express this model. Of lookup tables, it takes only those of a "
            "`StringLookup` that gives ids, with one index for unknown tokens."
        )
    # Captured constants follow the arguments, and must not become inputs.
    inputs = {x.name: spec.name for x, spec in zip(graph.inputs, specs, strict=False)}
    names = sorted(graph.structured_outputs)
    outputs = {y.name: name for y, name in zip(graph.outputs, names, strict=True)}
    frozen = tf2onnx.tf_loader.from_function(graph, list(inputs), list(outputs))
    model, _ = tf2onnx.convert.from_graph_def(
        frozen,
        shape_override=_recurrent_shapes(frozen),
        input_names=list(inputs),
        output_names=list(outputs),
        opset=_OPSET,
        custom_rewriter=[_select_with_where, _without_erfc, _recurrent_operators, lookups.rewrite],
        tensors_to_rename=inputs | outputs,
    )
    _allow_empty_axes(model.graph)
    _guard_recurrent(model.graph)
    content = model.SerializeToString()
    try:
        onnxruntime.InferenceSession(content)
    except Exception as error:  # The converter passes on what it does not know.
        raise ValueError(f"ONNX cannot express this model. {error}") from error
    Path(path).write_bytes(content)


def _select_with_where(graph: Any, nodes: list[Any]) -> list[Any]:
    """Keeps the converter from multiplying by masks, which would let NaN padding in.

    Booleans are left to its logical operations, as onnxruntime has no `Where` for them.
    """
    for node in nodes:
        if node.type in ("Select", "SelectV2"):
            node.set_attr("handles_nan", graph.get_dtype(node.output[0]) != onnx.TensorProto.BOOL)
    return nodes


def _without_erfc(graph: Any, nodes: list[Any]) -> list[Any]:
    """ONNX lacks the function of which TensorFlow makes an exact GELU."""
    for node in [node for node in nodes if node.type == "Erfc"]:
        dtype = tf2onnx.utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0]))
        one = graph.make_const(tf2onnx.utils.make_name("one"), np.ones((), dtype))
        erf = graph.make_node("Erf", list(node.input))
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])
    return graph.get_nodes()


def _allow_empty_axes(graph: Any) -> None:
    """Makes a computed size of 0 in a `Reshape` mean 0, and not "as in the input"."""
    constants = {each.name for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] not in constants:
            node.attribute.append(helper.make_attribute("allowzero", 1))


class _Lookups:
    """Turns lookups into ONNX's `CategoryMapper`, as the converter cannot reach their tables.

    In the TensorFlow graph each is a hash, whose number of buckets identifies the layer.
    """

    def __init__(self) -> None:
        self._tables: dict[int, tuple[list[str], int]] = {}  # The tokens, and the unknown id

    def mark(self, layer: keras.layers.StringLookup, x: Tensor) -> Tensor:
        key = 2**48 + len(self._tables)
        with tf.init_scope():
            self._tables[key] = (
                list(map(str, layer.get_vocabulary())),
                int(layer.mask_token is not None),
            )
        return tf.strings.to_hash_bucket_fast(x, key)

    def rewrite(self, graph: Any, nodes: list[Any]) -> list[Any]:
        for node in nodes:
            hashes = node.type == "StringToHashBucketFast"
            if hashes and (table := self._tables.get(node.get_attr_value("num_buckets"))):
                tokens, unknown = table
                node.type, node.domain, node.skip_conversion = "CategoryMapper", "ai.onnx.ml", True
                del node.attr["num_buckets"]
                node.set_attr("cats_strings", tokens)
                node.set_attr("cats_int64s", list(range(len(tokens))))
                node.set_attr("default_int64", unknown)
        return nodes


def _operator(token: str) -> tuple[str, dict[str, Any]] | None:
    """The name and the attributes of the operator that a `PyFunc` stands for, if it does."""
    return json.loads(token.removeprefix(TOKEN)) if token.startswith(TOKEN) else None


def _recurrent_shapes(graph: Any) -> dict[str, list[int | None]]:
    """For TensorFlow's `GraphDef`, the shapes of those operators' results, which it lacks."""
    found: dict[str, list[int | None]] = {}
    for node in graph.node:
        if node.op == "PyFunc" and (operator := _operator(node.attr["token"].s.decode())):
            state = [1, None, operator[1]["hidden_size"]]
            for index in range(len(node.attr["Tout"].list.type)):
                found[f"{node.name}:{index}"] = state if index else [None, *state]
    return found


def _recurrent_operators(graph: Any, nodes: list[Any]) -> list[Any]:
    """Turns the stand-ins that the vendor engine leaves in a graph into `LSTM`, `GRU` and `RNN`."""
    for node in nodes:
        if node.type == "PyFunc" and (operator := _operator(node.get_attr_str("token"))):
            node.type, node.skip_conversion = operator[0], True
            node.attr.clear()
            for name, value in operator[1].items():
                node.set_attr(name, value)
    return nodes


def _guard_recurrent(graph: onnx.GraphProto) -> None:
    """Runs each operator only on input that has values. On no rows, onnxruntime would crash."""
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _guard_recurrent(attribute.g)
        nodes += _unless_empty(node) if node.op_type in ("LSTM", "GRU", "RNN") else [node]
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _unless_empty(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    x, starts, results = node.input[0], node.input[5:], list(node.output)

    def op(kind: str, inputs: list[str], name: str, **attributes: Any) -> onnx.NodeProto:
        return helper.make_node(kind, inputs, [f"{node.name}/{name}"], **attributes)

    def branch(name: str, nodes: list[onnx.NodeProto], outputs: list[str]) -> onnx.GraphProto:
        types = [helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None) for y in outputs]
        return helper.make_graph(nodes, f"{node.name}/{name}", [], types)

    steps, state = op("Shape", [x], "steps", end=1), op("Shape", starts[:1], "state")
    shape = op("Concat", [*steps.output, *state.output], "shape", axis=0)
    zero = numpy_helper.from_array(np.zeros(1, "float32"))
    empty = [op("ConstantOfShape", shape.output, "zeros", value=zero)]
    empty += [op("Identity", [s], f"start_{index}") for index, s in enumerate(starts)]
    node.output[:] = [f"{y}/computed" for y in results]
    size = op("Size", [x], "size")
    has_values = op("Cast", size.output, "has_values", to=onnx.TensorProto.BOOL)
    choice = helper.make_node(
        "If",
        has_values.output,
        results,
        then_branch=branch("run", [node], node.output),
        else_branch=branch("skip", [steps, state, shape, *empty], [n.output[0] for n in empty]),
    )
    return [size, has_values, choice]


def load(path: str) -> Runner:
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda _, inputs: dict(zip(names, session.run(names, inputs), strict=True))
