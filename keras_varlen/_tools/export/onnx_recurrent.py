"""Turns the stand-ins that the vendor engine leaves in a graph into `LSTM`, `GRU` and `RNN`."""

import json
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from keras_varlen._backend.onnx import TOKEN


def _operator(token: str) -> tuple[str, dict[str, Any]] | None:
    """The name and the attributes of the operator that a `PyFunc` stands for, if it does."""
    return json.loads(token.removeprefix(TOKEN)) if token.startswith(TOKEN) else None


def shapes(graph: Any) -> dict[str, list[int | None]]:
    """For TensorFlow's `GraphDef`, the shapes of the stand-ins' results, which it cannot infer."""
    found: dict[str, list[int | None]] = {}
    for node in graph.node:
        if node.op == "PyFunc" and (operator := _operator(node.attr["token"].s.decode())):
            state = [1, None, operator[1]["hidden_size"]]
            for index in range(len(node.attr["Tout"].list.type)):
                found[f"{node.name}:{index}"] = state if index else [None, *state]
    return found


def rewrite(graph: Any, nodes: list[Any]) -> list[Any]:
    """A rewriter for tf2onnx."""
    for node in nodes:
        if node.type == "PyFunc" and (operator := _operator(node.get_attr_str("token"))):
            node.type, node.skip_conversion = operator[0], True
            node.attr.clear()
            for name, value in operator[1].items():
                node.set_attr(name, value)
    return nodes


def guard(graph: onnx.GraphProto) -> None:
    """Runs each operator only on input that has values. On no rows, onnxruntime would crash."""
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                guard(attribute.g)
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
