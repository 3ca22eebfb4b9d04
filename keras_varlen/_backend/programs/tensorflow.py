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
_ALONG_AXES = "All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "ReverseV2", "Sum"
# Those that take a variable or a table, and leave it as it is
_READS = "Identity", "LookupTableFind", "LookupTableSize", "Read", "ResourceGather", "Var", "Ensure"


class _SizedGraph(tf.__internal__.FuncGraph):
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
    graph, program = _SizedGraph("read"), Program([], [], [])
    with graph.as_default():
        outputs = function()
    captured = {inner.name: _captured(outer) for outer, inner in graph.captures}
    return program._replace(outputs=_walk(graph, captured, outputs, program, gradients))


def blank(shape: Sequence[int], dtype: str) -> Tensor:
    return tf.compat.v1.placeholder(dtype, shape)


seed = blank


def _captured(x: Tensor) -> Value:
    if x.dtype == tf.resource or tf.is_symbolic_tensor(x):
        return Value("state", [n or 1 for n in x.shape], kind="state")
    return values.constant(x.numpy())


def _walk(
    graph: tf.Graph, found: dict[str, Value], outputs: Any, program: Program, gradients: bool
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
        else:
            if any(x.dtype == tf.resource for x in op.inputs) and not op.type.startswith(_READS):
                program.writes.extend(operands)
            results = [_result(op, y, operands) for y in op.outputs]
        found.update(zip((y.name for y in op.outputs), results, strict=True))
    for op in graph.get_operations() if gradients else ():
        if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            program.gradients.extend(_backward(op, found, program))
    return list(map(value, outputs))


def _backward(op: tf.Operation, found: dict[str, Value], program: Program) -> list[Value]:
    """What a `tf.custom_gradient` computes on the way back."""
    graph = _SizedGraph("backward")
    with graph.as_default():
        arriving = [blank(y.shape, y.dtype) for y in op.outputs]
        results = tf.nest.flatten(get_gradient_function(op)(op, *arriving))
        results = [tf.identity(tf.convert_to_tensor(d)) for d in results if d is not None]
    given = {d.name: values.gradient(list(d.shape)) for d in arriving if d.shape.is_fully_defined()}
    for outer, inner in graph.captures:
        given[inner.name] = found[outer.name] if tf.is_symbolic_tensor(outer) else _captured(outer)
    return _walk(graph, given, results, program, False)


def _result(op: tf.Operation, y: Tensor, operands: list[Value]) -> Value:
    if not y.shape.is_fully_defined() or any(x.kind == "unsized" for x in operands):
        return Value(op.type, [n or 1 for n in y.shape] if y.shape.rank else [], kind="unsized")
    shape = y.shape.as_list()
    # Arithmetic on shapes takes all of a shape, where it may need only the features.
    is_size = y.dtype.is_integer and np.prod(shape) < 9 and len(shape) < 3
    is_size = is_size and op.type not in ("Cumsum", "Range")  # Those make positions.
    # `tf.nn.softmax` joins ranges into the order of its axes.
    parts = [each for x in operands for each in (x.operands if _is_axes(x, op) else [x])]
    is_known = is_size and parts and all(_known(x, most=8) is not None for x in parts)
    if is_known and not op.op_def.is_stateful and (array := try_evaluate_constant(y)) is not None:
        return values.constant(array)
    found = _rule(op, y.value_index, shape, operands) or values.opaque(op.type, shape, operands)
    if not any(found is x for x in operands):
        found.dtype = y.dtype.name
        found.settings = None if op.type in ("Const", "Fill") else _attributes(op)
    return found


def _is_axes(x: Value, op: tf.Operation) -> bool:
    return op.type == "ConcatV2" and x.kind == "range" and x.shape[0] < 6


def _known(x: Value, most: int) -> Any:
    """The numbers of a constant with at most so many entries, as lists. Otherwise None."""
    source = x.operands[0] if x.kind == "broadcast" and not x.operands[0].shape else x
    is_known = source.kind == "constant" and math.prod(x.shape) <= most
    return np.broadcast_to(source.detail, x.shape).tolist() if is_known else None


def _attributes(op: tf.Operation) -> Any:
    """Its numbers, words and functions. The name of a function differs from trace to trace."""

    def body(function: Any) -> Any:
        inner = op.graph._get_function(function.name).graph.get_operations()
        return [
            (x.type, x.get_attr("value") if x.type == "Const" else _attributes(x)) for x in inner
        ]

    kinds = "int", "float", "bool", "string", "list(int)", "list(float)"
    plain = [op.get_attr(each.name) for each in op.op_def.attr if each.type in kinds]
    functions = [op.get_attr(each.name) for each in op.op_def.attr if "func" in each.type]
    return plain + list(map(body, tf.nest.flatten(functions)))


def _rule(op: tf.Operation, index: int, shape: Sizes, operands: list[Value]) -> Value | None:
    name, attribute, x = op.type, op.get_attr, operands[0] if operands else Value("", [])
    is_bias = name == "BiasAdd" and attribute("data_format") == b"NHWC"
    is_alike = name in ("Bitcast", "Select") and all(list(y.shape) == shape for y in operands)
    match name:
        case _ if name in _ELEMENTWISE or is_bias or is_alike:
            return values.elementwise(name, shape, operands)
        case _ if "Random" in name and not name.endswith(("Counter", "Shuffle", "Crop")):
            seeds = 0 if not name.startswith("Stateless") else 3 if name.endswith("V2") else 1
            return values.noise(shape, operands[1 : 1 + seeds], operands[1 + seeds :])
        case "Const":  # `tf.ones` and `tf.zeros` make one only while it is small.
            is_stored = not op.name.rpartition("/")[2].startswith(("ones", "zeros"))
            return values.constant(tf.make_ndarray(attribute("value")), is_stored)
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
        case "MatMul" | "BatchMatMulV2" | "BatchMatMulV3":
            flips = ("transpose_a", "transpose_b") if name == "MatMul" else ("adj_x", "adj_y")
            a, b = "ki" if attribute(flips[0]) else "ik", "jk" if attribute(flips[1]) else "kj"
            return values.einsum(f"...{a},...{b}->...ij", shape, operands)
        case "Einsum":
            return values.einsum(attribute("equation").decode(), shape, operands, name)
        case "OneHot":
            axis = attribute("axis") % len(shape)
            labels = values.broadcast(shape, x, [a for a in range(len(shape)) if a != axis])
            classes = values.broadcast(shape, values.counting(shape[axis]), [axis])
            is_hot = values.elementwise("eq", shape, [labels, classes])
            return values.elementwise("where", shape, [is_hot, *operands[2:]])
        case "Conv2D" | "Conv3D" | "DepthwiseConv2dNative" | "MaxPool" | "AvgPool":
            return _windowed(op, shape, operands)
    # The others take axes or bounds as tensors, which must be constants.
    match name, operands, [_known(each, most=98) for each in operands]:
        case "Transpose", _, [_, list(order)]:
            return values.transposed(x, order)
        case "ConcatV2", [*pieces, _], [*_, int(axis)]:
            return values.joined(shape, pieces, axis)
        case ("Split", [_, x], [int(axis), _]) | ("SplitV", [x, _, _], [_, _, int(axis)]):
            return values.part(shape, x, axis, sum(y.shape[axis] for y in op.outputs[:index]))
        case "Slice", _, [_, list(starts), _]:
            return values.sliced(shape, x, starts, [1] * len(shape))
        case "StridedSlice", _, [_, list(starts), list(stops), list(strides)]:
            return _indexed(op, shape, x, zip(starts, stops, strides, strict=True))
        case "Pad" | "PadV2", [_, _, *filler], [_, list(widths), *_]:
            return values.padded(shape, x, [before for before, _ in widths], filler)
        case "MatrixBandPart", [_, *sides], [_, int(below), int(above)]:
            return values.band(x, None if below < 0 else sides[0], None if above < 0 else sides[1])
        case "MirrorPad", _, [_, list(widths)]:
            return values.along(name, shape, [x], np.flatnonzero(np.any(widths, axis=1)))
        case "Cumsum" | "Cumprod", _, [_, int(axis)]:
            return values.accumulated(name, x, axis, attribute("reverse"), attribute("exclusive"))
        case "GatherV2", [_, indices, _], [_, _, int(axis)] if attribute("batch_dims") >= 0:
            return values.gathered(shape, x, indices, axis, attribute("batch_dims"))
        case "Roll", [_, amount, _], [_, _, int() | list() as axes]:
            return values.along(name, shape, [x, values.opaque(name, [], [amount])], np.ravel(axes))
        case _, _, [_, int() | list() as axes] if name in _ALONG_AXES:
            return values.along(name, shape, [x], np.ravel(axes))
    return None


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
    axes = range(1, len(shape) - 1)
    sizes = op.get_attr("ksize")[1:-1] if pools else operands[1].shape[: len(axes)]
    dilations = [1] * len(axes) if pools else op.get_attr("dilations")[1:-1]
    leads = np.subtract(sizes, 1) * dilations // 2 * (padding == b"SAME")
    windows = axes, sizes, dilations, op.get_attr("strides")[1:-1], leads.tolist()
    return values.windowed(op.type, shape, operands, windows, features=len(shape) - 1)
