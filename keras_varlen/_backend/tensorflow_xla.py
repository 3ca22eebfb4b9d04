"""What compiled code needs on TensorFlow. `protocols.py` documents them."""

import functools
import hashlib
import re
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from keras import tree
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.ops import control_flow_util

from keras_varlen._backend.protocols import Pair, Trace
from keras_varlen._backend.types import Nest, Size, Tensor

_NO_SECOND_DERIVATIVE = (
    "This compiled pass has no second derivative. For a recurrent layer, pass engine='loop'. "
    "For `SkipPadding`, turn `jit_compile` off."
)


def shapes_are_static() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def may_shard() -> bool:
    return False  # A strategy splits the batch before any layer sees it.


def by_device(on_cpu: Callable[[], Nest], on_gpu: Callable[[], Nest]) -> Nest:
    return tf.switch_case(tf.raw_ops.DeviceIndex(device_names=["GPU"]), [on_gpu, on_cpu])


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    return _always_graph(_function(function, jit_compile=True))


def _function(function: Callable[..., Any], jit_compile: bool | None) -> Any:
    # TensorFlow counts the traces of all closures of one code object together, and would warn.
    own = functools.update_wrapper(functools.partial(lambda *args: function(*args)), function)
    del own.__wrapped__
    return tf.function(own, jit_compile=jit_compile, autograph=False)


def program(compiled: Any, *args: Nest) -> str:
    text = compiled.graph_function.experimental_get_compiler_ir(*args)(stage="hlo")
    return re.sub(r"(?<=[a-zA-Z_])[\d._]+", "", text)  # Names are numbered anew each time.


def trace(function: Callable[..., Nest], *specs: Nest) -> Trace:
    specs = tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), specs)
    with record.stop_recording():
        graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph
    kinds = [op.op_def for op in graph.get_operations()]
    return Trace(
        hashlib.sha256(graph.as_graph_def().SerializeToString(deterministic=True)).digest(),
        captures=bool(graph.external_captures),
        has_effects=any(kind.is_stateful for kind in kinds),
        convolves=any("conv2d" in kind.name.lower() or "Conv3D" in kind.name for kind in kinds),
        products=[pair for pair, _ in _products(graph)],
    )


def _products(graph: tf.Graph) -> list[tuple[Pair, Tensor]]:
    """The plain matrix products of two of a graph's arguments."""
    index, found = {x.ref(): i for i, x in enumerate(graph.inputs)}, []
    for op in graph.get_operations():
        sources = [index[x.ref()] for x in op.inputs[:2] if x.ref() in index]
        if op.type in ("Identity", "Reshape") and op.inputs[0].ref() in index:
            shapes = op.inputs[0].shape, op.outputs[0].shape
            if all(s.rank == 2 and s[1] is not None and s[1] == shapes[0][1] for s in shapes):
                index[op.outputs[0].ref()] = sources[0]
        is_product = op.type == "MatMul" and len(sources) == 2
        if is_product and not (op.get_attr("transpose_a") or op.get_attr("transpose_b")):
            found.append(((sources[0], sources[1]), op.outputs[0]))
    return found


def given_products(function: Callable[..., Nest], args: Nest, products: dict[Pair, Tensor]) -> Nest:
    flat = tf.nest.flatten(args)
    whole = tf.compat.v1.wrap_function(
        lambda *own: function(*tf.nest.pack_sequence_as(args, own)),
        [tf.TensorSpec(x.shape, x.dtype) for x in flat],
    )
    found = [(y, products[pair]) for pair, y in _products(whole.graph) if pair in products]
    feeds, values = zip(*zip(whole.inputs, flat, strict=False), *found, strict=True)
    return whole.prune(list(feeds), whole.structured_outputs)(*values)


def _always_graph(function: Any) -> Callable[..., Any]:
    """Ignores `tf.config.run_functions_eagerly`: XLA's own ops have no eager form."""

    def call(*args: Nest) -> Nest:
        eager = tf.config.functions_run_eagerly()
        return (function.get_concrete_function(*args) if eager else function)(*args)

    vars(call)["graph_function"] = function
    return call


def staged(function: Callable[..., Any]) -> Callable[..., Any]:
    graph = _always_graph(tf.function(function, reduce_retracing=True, autograph=False))
    return lambda *args: (graph if tf.executing_eagerly() else function)(*args)


def traced_once(function: Callable[..., Any], free: Nest) -> Callable[..., Any]:
    graph = _function(function, jit_compile=None)

    def specs(axes: int, part: Nest) -> Nest:
        def spec(x: Tensor) -> tf.TensorSpec:
            sizes = [None if axis < axes else n for axis, n in enumerate(x.shape)]
            return tf.TensorSpec(sizes, x.dtype)

        return tf.nest.map_structure(spec, part)

    def each(axes: Nest, part: Nest) -> Nest:
        return specs(axes, part) if isinstance(axes, int) else type(part)(*map(each, axes, part))

    def call(*args: Nest) -> Nest:
        if shapes_are_static():
            return function(*args)
        return graph.get_concrete_function(*map(each, free, args))(*args)

    return call


def with_gradient(
    primal: Callable[..., Nest],
    forward: Callable[..., tuple[Nest, Nest]],
    backward: Callable[..., Nest],
    reference: Callable[..., Nest] | None = None,
) -> Callable[[Nest, Nest], Nest]:

    def call(inputs: Nest, constants: Nest) -> Nest:
        # Only a guess at whether a gradient will follow; a wrong one costs time.
        recording = record.could_possibly_record()
        flat = [tf.convert_to_tensor(x) for x in tree.flatten(inputs)]
        args = tree.pack_sequence_as(inputs, flat), constants
        with record.stop_recording():
            result, saved = forward(*args) if recording else (primal(*args), None)

        def gradient(*d_flat: Tensor) -> list[Tensor]:
            pairs = zip(d_flat, tree.flatten(result), strict=True)
            dense = [
                tf.zeros_like(y) if d is None else tf.ensure_shape(d, y.shape) for d, y in pairs
            ]
            with record.stop_recording():
                kept = saved if recording else forward(*args)[1]
                gradients = backward(*args, kept, tree.pack_sequence_as(result, dense))
            gradients = [tf.identity(g) for g in tree.flatten(gradients)]
            # Without this, a derivative of the gradients would come out as zero.
            second = functools.partial(_second_derivative, reference, *args, dense)
            record.record_operation("FusedGradient", gradients, [*flat, *dense], second)
            return gradients

        return tree.pack_sequence_as(result, _attach(gradient, tree.flatten(result), flat))

    return call


def with_slope(
    both: Callable[..., Nest], reference: Callable[..., Tensor], x: Tensor, given: Nest
) -> Tensor:
    def gradient(d_result: Tensor) -> list[Tensor]:
        return [slope * tf.reshape(d_result, [-1, *[1] * (x.shape.rank - 1)])]

    def in_a_graph(given: Nest, x: Tensor) -> list[Tensor]:
        return tf.gradients(reference(x, given), x)

    def by_tapes(d_slope: Tensor) -> list[Any]:
        return _second_derivative(reference, x, given, [tf.ones_like(result)], d_slope)[:1]

    if forwardprop_util.pack_tangents([x])[1]:  # Forward mode would take the slope for a constant.
        return reference(x, given)
    with record.stop_recording():
        result, slope = both(tf.stop_gradient(x), given)
    if tf.executing_eagerly():
        [slope] = _attach(by_tapes, [slope], [x])
    else:
        [slope] = _derived_as(in_a_graph, [tf.ensure_shape(slope, x.shape)], given, [x])
    return _attach(gradient, [result], [x])[0]


def _derived_as(
    function: Callable[..., list[Tensor]], results: list[Tensor], given: Nest, args: list[Tensor]
) -> list[Tensor]:
    """`results`, with the derivatives of every order that `function(given, *args)` has for `args`.

    Each order is traced anew, since a tape misses what `tf.gradients` adds to a loop.
    """

    def transposed(given: Nest, *both: Tensor) -> list[Tensor]:
        return list(vjp(functools.partial(function, given), both[: len(args)], both[len(args) :]))

    def gradient(*d_results: Tensor) -> list[Tensor]:
        # A gradient may have a graph of its own, and the next order can read only that one.
        own, both = tf.nest.map_structure(tf.identity, (given, [*args, *d_results]))
        with record.stop_recording():
            # XLA fails on a constant that enters the second derivative of a loop.
            hidden = barrier((own, both)) if shapes_are_static() else (own, both)
            found = transposed(hidden[0], *map(tf.stop_gradient, hidden[1]))
        return _derived_as(transposed, found, own, both)

    return _attach(gradient, results, args)


def _attach(
    gradient: Callable[..., list[Tensor]], results: list[Tensor], sources: list[Tensor]
) -> list[Tensor]:
    """`results`, whose gradient for `sources` is `gradient(*d_results)`.

    `tf.custom_gradient` would keep `gradient` in a global registry, and with it the whole
    graph of every model that was ever trained. Here the graph owns it instead.
    """
    if tf.executing_eagerly():
        return tf.custom_gradient(lambda *_: (results, gradient))(*sources)
    graph, count = tf.compat.v1.get_default_graph(), len(results)

    @tf.autograph.experimental.do_not_convert  # A SavedModel would spend a second on it.
    def padded(*d_all: Tensor) -> list[Tensor | None]:
        return [*[None] * count, *gradient(*d_all[:count])]

    graph._varlen_gradients = *getattr(graph, "_varlen_gradients", ()), padded
    name, weak = f"KerasVarlen-{uuid.uuid4().hex}", weakref.proxy(padded)
    tf.RegisterGradient(name)(lambda _, *d_all: weak(*d_all))
    with graph.gradient_override_map({"IdentityN": name}), record.stop_recording():
        copies = tf.identity_n([*results, *sources])
    record.record_operation(name, copies, [*results, *sources], padded)
    return copies[:count]


def _second_derivative(
    reference: Callable[..., Nest] | None,
    inputs: Nest,
    constants: Nest,
    d_results: list[Tensor],
    *dd_inputs: Tensor,
) -> list[Tensor | None]:
    if reference is None:
        raise NotImplementedError(_NO_SECOND_DERIVATIVE)
    flat, d_results = ([tf.identity(x) for x in tree.flatten(part)] for part in (inputs, d_results))
    floats = [index for index, d in enumerate(d_results) if d.dtype.is_floating]
    with tf.GradientTape() as outer:
        outer.watch([flat, [d_results[index] for index in floats]])
        with tf.GradientTape() as inner:
            inner.watch(flat)
            results = tree.flatten(reference(tree.pack_sequence_as(inputs, flat), constants))
            total = sum(
                tf.reduce_sum(tf.cast(results[i] * d_results[i], "float64")) for i in floats
            )
        first = inner.gradient(total, flat, unconnected_gradients="zero")
    return outer.gradient(first, [*flat, *d_results], list(dd_inputs))


def vjp(function: Callable[..., Nest], args: tuple[Nest, ...], d_result: Nest) -> Nest:
    args = tree.map_structure(tf.identity, args)
    result = function(*args)
    flat = tree.flatten(result), tree.flatten(args), tree.flatten(d_result)
    gradients = tf.gradients(*flat, unconnected_gradients="zero")
    return tree.pack_sequence_as(args, list(map(tf.convert_to_tensor, gradients)))


def repeat(count: Size, body: Callable[[Tensor, Nest], Nest], carry: Nest) -> Nest:

    def keep_shape(new: Any, old: Any) -> Any:
        if isinstance(new, tf.Tensor):
            new.set_shape(old.shape)
        return new

    return tf.while_loop(
        lambda i, _: i < count,
        lambda i, old: (i + 1, tf.nest.map_structure(keep_shape, body(i, old), old)),
        (0, carry),
        parallel_iterations=3,  # Lets chunks overlap, without holding many at once.
    )[1]


def unrolled(
    body: Callable[[Nest, Nest], tuple[Nest, Nest]], carry: Nest, inputs: Nest, reverse: bool
) -> tuple[Nest, Nest]:
    step, order = _always_graph(_function(body, jit_compile=None)), -1 if reverse else 1
    results, shapes = [], tf.nest.map_structure(lambda x: x.shape, carry)
    for flat in list(zip(*map(tf.unstack, tf.nest.flatten(inputs)), strict=True))[::order]:
        carry, result = step(carry, tf.nest.pack_sequence_as(inputs, flat))
        tf.nest.map_structure(lambda x, shape: x.set_shape(shape), carry, shapes)
        results.append(result)
    return carry, tf.nest.map_structure(lambda *steps: tf.stack(steps), *results[::order])


def barrier(values: Nest) -> Nest:
    return tf.nest.pack_sequence_as(values, xla.optimization_barrier(*tf.nest.flatten(values)))


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    return tf.gather(x, rows)


def set_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return tf.raw_ops.TensorScatterUpdate(tensor=x, indices=tf.expand_dims(rows, 1), updates=values)


def add_to_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return tf.tensor_scatter_nd_add(x, tf.expand_dims(rows, -1), values)


def take_block(x: Tensor, index: Tensor) -> Tensor:
    return tf.gather(x, index)


def set_block(x: Tensor, index: Tensor, value: Tensor) -> Tensor:
    start = tf.stack([index, *[0] * value.shape.rank])
    return xla.dynamic_update_slice(x, tf.expand_dims(value, 0), start)


def new_store(count: Size, shape: Sequence[Size], dtype: str) -> Any:
    if shapes_are_static():
        return tf.zeros((count, *shape), dtype)
    known = [size if isinstance(size, int) else None for size in shape]
    return tf.raw_ops.TensorListReserve(
        element_shape=[-1 if size is None else size for size in known],
        num_elements=count,
        element_dtype=dtype,
    )


def store(blocks: Any, index: Tensor, value: Tensor) -> Any:
    if blocks.dtype != tf.variant:
        return set_block(blocks, index, value)
    return tf.raw_ops.TensorListSetItem(input_handle=blocks, index=index, item=value)


def load(blocks: Any, index: Tensor, shape: Sequence[Size], dtype: str) -> Tensor:
    if blocks.dtype != tf.variant:
        return take_block(blocks, index)
    block = tf.raw_ops.TensorListGetItem(
        input_handle=blocks, index=index, element_shape=-1, element_dtype=dtype
    )
    return tf.reshape(block, shape)


def load_all(blocks: Any, count: Tensor, shape: Sequence[Size], dtype: str) -> Tensor:
    if blocks.dtype != tf.variant:
        return blocks
    return tf.raw_ops.TensorListGather(
        input_handle=blocks, indices=tf.range(count), element_shape=shape, element_dtype=dtype
    )
