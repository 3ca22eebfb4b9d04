"""A TensorFlow graph as a program. `__init__.py` documents the functions."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.framework.ops import get_gradient_function
from tensorflow.python.framework.tensor_util import try_evaluate_constant

from keras_varlen._backend.programs import values
from keras_varlen._backend.programs.values import Program, Sizes, Value
from keras_varlen._backend.types import Tensor

_ELEMENTWISE = """
    Add AddN AddV2 Cast Equal LogicalAnd Mul Neg NotEqual RealDiv Sub
    Abs Acos Acosh Angle AsString Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e BesselI1e
    BitwiseAnd BitwiseOr BitwiseXor Bucketize Ceil Complex ComplexAbs Conj Cos Cosh
    Digamma Div DivNoNan Elu Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual
    Igamma Imag Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p
    LogicalNot LogicalOr LookupTableFindV2 Maximum Minimum Mod MulNoNan NextAfter Pow Real
    Reciprocal Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Square StaticRegexReplace StringLength StringLower
    StringToHashBucketFast StringToNumber Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
""".split()  # noqa: SIM905
# Those that take a variable or a table, and leave it as it is
_READS = "Identity", "LookupTableFind", "LookupTableSize", "Read", "ResourceGather", "Var", "Ensure"


class _Graph(tf.__internal__.FuncGraph):
    """Keeps sizes known through a `tf.function` that reuses a trace for any size."""

    def _create_op_internal(self, *args: Any, **kwargs: Any) -> tf.Operation:
        op = super()._create_op_internal(*args, **kwargs)
        if op.type.endswith("PartitionedCall"):
            for y, own in zip(op.outputs, _called(op).outputs, strict=False):
                y.set_shape(own.shape)
        return op


def _called(op: tf.Operation) -> tf.Graph:
    function = op.graph._get_function(op.get_attr("f").name)
    if all(x.shape.is_fully_defined() for x in function.graph.inputs):
        return function.graph
    definition = copy.deepcopy(function.cached_definition)
    definition.ClearField("arg_attr")  # The sizes of its own trace would override these.
    for node in definition.node_def:
        node.attr.pop("_output_shapes", None)
    shapes = [None if x.dtype == tf.resource else x.shape for x in op.inputs]
    with op.graph.as_default():
        return function_def_to_graph(definition, input_shapes=shapes)


def trace(function: Callable[[], Sequence[Tensor]], gradients: bool) -> Program:
    graph, program = _Graph("read"), Program([], [], [])
    with graph.as_default():
        outputs = function()
        backward = _backward(graph) if gradients else []
    captured = {inner.name: _captured(outer) for outer, inner in graph.captures}
    found = _walk(graph, captured, [*outputs, *backward], program, gradients)
    program.gradients.extend(found[len(outputs) :])
    return program._replace(outputs=found[: len(outputs)])


def _own_gradients(graph: tf.Graph) -> list[tf.Operation]:
    own = (op for op in graph.get_operations() if op.type == "IdentityN")
    return [op for op in own if "_gradient_op_type" in op.node_def.attr]


def _backward(graph: tf.Graph) -> list[Tensor]:
    """Adds to the graph what each `tf.custom_gradient` in it computes on the way back."""
    found = []
    for op in _own_gradients(graph):
        arriving = [tf.compat.v1.placeholder(y.dtype, y.shape, "gradient") for y in op.outputs]
        found += tf.nest.flatten(get_gradient_function(op)(op, *arriving))
    return [tf.convert_to_tensor(each) for each in found if each is not None]


def blank(shape: Sequence[int], dtype: str) -> Tensor:
    return tf.compat.v1.placeholder(dtype, shape)


seed = blank


def _captured(x: Tensor) -> Value:
    if x.dtype == tf.resource or tf.is_symbolic_tensor(x):
        return Value("state", [n or 1 for n in x.shape], kind="state")
    return values.constant(x.numpy())


def _walk(
    graph: tf.Graph,
    found: dict[str, Value],
    outputs: Sequence[Tensor],
    program: Program,
    gradients: bool,
) -> list[Value]:
    def value(x: Tensor) -> Value:
        if not tf.is_symbolic_tensor(x):
            return values.constant(x)
        if x.graph is not graph:
            raise ValueError("A layer is called inside a graph of its own.")
        return found[x.name]

    for op in graph.get_operations():
        if op.outputs and op.outputs[0].name in found:
            continue
        operands = list(map(value, op.inputs))
        if op.type.endswith("PartitionedCall"):
            inner = _called(op)
            given = {x.name: operand for x, operand in zip(inner.inputs, operands, strict=True)}
            results = _walk(inner, given, inner.outputs, program, gradients)
            for own in _own_gradients(inner) if gradients else ():
                program.gradients.extend(_inner_backward(own, given))
        else:
            if any(x.dtype == tf.resource for x in op.inputs) and not op.type.startswith(_READS):
                program.writes.extend(operands)
            results = [_result(op, y, operands) for y in op.outputs]
        found.update(zip((y.name for y in op.outputs), results, strict=True))
    return list(map(value, outputs))


def _inner_backward(op: tf.Operation, found: dict[str, Value]) -> list[Value]:
    """`_backward` for a `tf.function`, whose graph is finished and is used elsewhere."""
    graph = tf.__internal__.FuncGraph("backward")
    with graph.as_default():
        arriving = [tf.compat.v1.placeholder(y.dtype, y.shape, "gradient") for y in op.outputs]
        results = tf.nest.flatten(get_gradient_function(op)(op, *arriving))
        results = [tf.convert_to_tensor(each) for each in results if each is not None]
    given = {
        inner.name: found[outer.name] if tf.is_symbolic_tensor(outer) else _captured(outer)
        for outer, inner in graph.captures
    }
    return _walk(graph, given, results, Program([], [], []), False)


def _result(op: tf.Operation, y: Tensor, operands: list[Value]) -> Value:
    if not y.shape.is_fully_defined() or any(x.kind == "unsized" for x in operands):
        return Value(op.type, [n or 1 for n in y.shape] if y.shape.rank else [], kind="unsized")
    shape = y.shape.as_list()
    # Arithmetic on shapes takes all of a shape, where it may need only the features.
    is_size = y.dtype.is_integer and np.prod(shape) < 9 and len(shape) < 3
    is_size = is_size and op.type not in ("Cumsum", "Range")  # Those make positions.
    # `tf.nn.softmax` joins ranges into the order of its axes.
    parts = [each for x in operands for each in (x.operands if _is_axes(x, op) else [x])]
    is_known = is_size and parts and all(map(_is_constant, parts)) and not op.op_def.is_stateful
    if is_known and (array := try_evaluate_constant(y)) is not None:
        return values.constant(array)
    found = _rule(op, y.value_index, shape, operands) or values.opaque(op.type, shape, operands)
    if not any(found is x for x in operands):
        found.dtype = y.dtype.name
        found.settings = None if op.type in ("Const", "Fill") else _attributes(op)
    return found


def _is_axes(x: Value, op: tf.Operation) -> bool:
    return op.type == "ConcatV2" and x.kind == "range" and x.shape[0] < 6


def _is_constant(x: Value) -> bool:
    return math.prod(x.shape) < 9 and _array(x) is not None


def _array(x: Value) -> Any:
    if x.kind == "broadcast" and (inner := x.operands[0]).kind == "constant" and not inner.shape:
        return np.broadcast_to(inner.detail, x.shape)
    return x.detail if x.kind == "constant" else None


def _attributes(op: tf.Operation) -> Any:
    """Its numbers, words and functions. The name of a function differs from trace to trace."""

    def body(function: Any) -> Any:
        graph = op.graph._get_function(function.name).graph
        constants = (
            each.get_attr("value") for each in graph.get_operations() if each.type == "Const"
        )
        return [(each.type, _attributes(each)) for each in graph.get_operations()], list(constants)

    kinds = "int", "float", "bool", "string", "list(int)", "list(float)"
    plain = [op.get_attr(each.name) for each in op.op_def.attr if each.type in kinds]
    functions = [op.get_attr(each.name) for each in op.op_def.attr if "func" in each.type]
    return plain + list(map(body, tf.nest.flatten(functions)))


def _rule(op: tf.Operation, index: int, shape: Sizes, operands: list[Value]) -> Value | None:
    name, attribute, x = op.type, op.get_attr, operands[0] if operands else Value("", [])
    if name in _ELEMENTWISE:
        return values.elementwise(name, shape, operands)
    if "Random" in name and not name.endswith(("Counter", "Shuffle", "Crop")):
        seeds = 0 if not name.startswith("Stateless") else 3 if name.endswith("V2") else 1
        return values.noise(shape, operands[1 : 1 + seeds], operands[1 + seeds :])
    match name:
        case "Const":  # `tf.ones` and `tf.zeros` make one only while it is small.
            is_stored = not op.name.rpartition("/")[2].startswith(("ones", "zeros"))
            return values.constant(tf.make_ndarray(attribute("value")), is_stored)
        case "Placeholder" if op.name.rpartition("/")[2].startswith("gradient"):
            return values.gradient(shape)
        case "ClipByValue":
            return values.clipped(shape, *operands)
        case "SquaredDifference":
            return values.elementwise("square", shape, [values.elementwise("sub", shape, operands)])
        case "Shape" | "Size":
            return values.constant(x.shape if name == "Shape" else np.prod(x.shape))
        case "Identity" | "IdentityN" | "StopGradient" | "EnsureShape" | "CheckNumerics":
            return operands[index]
        case "Reshape" | "ExpandDims" | "Squeeze":
            return values.reshaped(shape, x)
        case "Fill" | "BroadcastTo":
            return values.broadcast(shape, operands[name == "Fill"])
        case "ZerosLike" | "OnesLike":
            return values.broadcast(shape, values.constant(int(name == "OnesLike")))
        case "Tile":
            return values.tiled(shape, x)
        case "Range":
            return values.counting(shape[0], x, operands[2])
        case "BiasAdd" if attribute("data_format") == b"NHWC":
            return values.elementwise(name, shape, operands)
        case "Bitcast" | "Select" if all(list(each.shape) == shape for each in operands):
            return values.elementwise(name, shape, operands)
        case "SoftmaxCrossEntropyWithLogits" | "SparseSoftmaxCrossEntropyWithLogits" | "InTopKV2":
            letters = ("ik"[: len(each.shape)] for each in operands)
            return values.labelled(name, shape, operands, letters, "ij"[: len(shape)])
        case "GatherNd" if operands[1].kind == "join" and list(operands[1].shape[1:]) == [2]:
            return values.picked(shape, x, operands[1].operands)
        case "Pack":
            return values.joined(shape, operands, attribute("axis"))
        case "Unpack":
            return values.part(shape, x, attribute("axis"), index)
        case "Softmax" | "LogSoftmax":
            return values.softmax(name, shape, x, [-1])
        case "TopKV2" | "RFFT" | "IRFFT" | "FFT" | "IFFT":
            return values.along(name, shape, operands, [-1])
        case "MatMul":
            flips = attribute("transpose_a"), attribute("transpose_b")
            return values.multiplied(shape, x, operands[1], flips)
        case "BatchMatMulV2" | "BatchMatMulV3":
            flips = attribute("adj_x"), attribute("adj_y")
            return values.multiplied(shape, x, operands[1], flips)
        case "Einsum":
            *terms, result = attribute("equation").decode().replace("->", ",").split(",")
            labels = [_labels(t, len(each.shape)) for t, each in zip(terms, operands, strict=True)]
            return values.labelled(name, shape, operands, labels, _labels(result, len(shape)))
        case "OneHot":
            axes = [a for a in range(len(shape)) if a != attribute("axis") % len(shape)]
            classes = values.counting(shape[attribute("axis")])
            pair = [
                values.broadcast(shape, x, axes),
                values.broadcast(shape, classes, [attribute("axis") % len(shape)]),
            ]
            return values.elementwise(
                "where", shape, [values.elementwise("eq", shape, pair), *operands[2:]]
            )
        case "Conv2D" | "Conv3D" | "DepthwiseConv2dNative" | "MaxPool" | "AvgPool":
            return _windowed(op, shape, operands)
    known = [_array(each) if np.prod(each.shape) < 99 else None for each in operands]
    return _with_settings(op, index, shape, operands, known)


def _with_settings(
    op: tf.Operation, index: int, shape: Sizes, operands: list[Value], known: list[Any]
) -> Value | None:
    """The operations that take axes or bounds as tensors, which must be `known` constants."""
    name, attribute = op.type, op.get_attr
    match name, operands, [None if each is None else each.tolist() for each in known]:
        case "Transpose", [x, _], [_, list(order)]:
            return values.transposed(x, order)
        case "ConcatV2", [*pieces, _], [*_, int(axis)]:
            return values.joined(shape, pieces, axis)
        case ("Split", [_, x], [int(axis), _]) | ("SplitV", [x, _, _], [_, _, int(axis)]):
            return values.part(shape, x, axis, sum(y.shape[axis] for y in op.outputs[:index]))
        case "Slice", [x, _, _], [_, list(starts), _]:
            return values.sliced(shape, x, starts, [1] * len(shape))
        case "StridedSlice", [x, *_], [_, list(starts), list(stops), list(strides)]:
            return _indexed(op, shape, x, zip(starts, stops, strides, strict=True))
        case "Pad" | "PadV2", [x, _, *filler], [_, list(widths), *_]:
            return values.padded(shape, x, [before for before, _ in widths], filler)
        case "MatrixBandPart", [x, *sides], [_, int(below), int(above)]:
            return values.band(x, None if below < 0 else sides[0], None if above < 0 else sides[1])
        case "MirrorPad", [x, _], [_, list(widths)]:
            return values.along(name, shape, [x], np.flatnonzero(np.any(widths, axis=1)))
        case "Cumsum" | "Cumprod", [x, _], [_, int(axis)]:
            return values.accumulated(name, x, axis, attribute("reverse"), attribute("exclusive"))
        case "GatherV2", [x, indices, _], [_, _, int(axis)] if attribute("batch_dims") >= 0:
            return values.gathered(shape, x, indices, axis, attribute("batch_dims"))
        case "Roll", [x, amount, _], [_, _, int() | list() as axes]:
            return values.along(name, shape, [x, values.opaque(name, [], [amount])], np.ravel(axes))
        case (
            "Sum" | "Mean" | "Max" | "Min" | "Prod" | "All" | "Any" | "ArgMax" | "ArgMin",
            [x, _],
            [_, int() | list() as axes],
        ) | ("ReverseV2", [x, _], [_, list() as axes]):
            return values.along(name, shape, [x], np.ravel(axes))
    return None


def _labels(term: str, rank: int) -> list[Any]:
    """The labels of an `einsum`'s term. Those of an ellipsis count from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _indexed(op: tf.Operation, shape: Sizes, x: Value, bounds: Any) -> Value:
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    masks = [op.get_attr(f"{name}_mask") for name in names]
    key: list[Any] = []
    for place, (start, stop, stride) in enumerate(bounds):
        no_start, no_stop, ellipsis, new, single = (mask >> place & 1 for mask in masks)
        if ellipsis:
            key.append(...)
        elif single:
            key.append(slice(start, start + 1 or None))
        elif not new:
            key.append(slice(None if no_start else start, None if no_stop else stop, stride))
    key += [] if ... in key else [...]
    key[key.index(...) : key.index(...) + 1] = [slice(None)] * (len(x.shape) - len(key) + 1)
    taken = [range(size)[each] for size, each in zip(x.shape, key, strict=True)]
    starts, strides = [each.start for each in taken], [each.step for each in taken]
    return values.reshaped(shape, values.sliced(list(map(len, taken)), x, starts, strides))


def _windowed(op: tf.Operation, shape: Sizes, operands: list[Value]) -> Value | None:
    padding, pools = op.get_attr("padding"), op.type.endswith("Pool")
    if padding == b"EXPLICIT" or not op.get_attr("data_format").endswith(b"C"):
        return None
    sizes = op.get_attr("ksize") if pools else [1, *operands[1].shape]
    gaps = [1] * len(shape) if pools else op.get_attr("dilations")
    windows = []
    for axis in range(1, len(shape) - 1):
        span = (sizes[axis] - 1) * gaps[axis] + 1
        lead = (span - 1) // 2 if padding == b"SAME" else 0
        windows.append((axis, span, op.get_attr("strides")[axis], lead))
    return values.windowed(op.type, shape, operands, windows, features=len(shape) - 1)
