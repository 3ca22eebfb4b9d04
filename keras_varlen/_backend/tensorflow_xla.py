"""What compiled code needs on TensorFlow. `interface.py` documents it."""

import functools
import hashlib
import re
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from keras import tree
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.ops import control_flow_util

from keras_varlen._backend.interface import Body, Factors, Outline, Xla
from keras_varlen._backend.types import Function, Nest, Pair, Size, Tensor


class TensorFlowXla(Xla):
    take_rows = staticmethod(tf.gather)
    take_block = staticmethod(tf.gather)

    def shapes_are_static(self) -> bool:
        graph = tf.compat.v1.get_default_graph()
        return bool(control_flow_util.GraphOrParentsInXlaContext(graph))

    def by_device(self, on_cpu: Function, on_gpu: Function) -> Nest:
        return tf.switch_case(tf.raw_ops.DeviceIndex(device_names=["GPU"]), [on_gpu, on_cpu])

    def jit(self, function: Function) -> Function:
        return _always_graph(_function(function, jit_compile=True))

    def staged(self, function: Function) -> Function:
        graph = _always_graph(tf.function(function, reduce_retracing=True, autograph=False))
        return lambda *args: (graph if tf.executing_eagerly() else function)(*args)

    def traced_once(self, function: Function, free: Nest) -> Function:
        graph = _function(function, jit_compile=None)

        def specs(axes: Nest, part: Nest) -> Nest:
            if not isinstance(axes, int):
                return type(part)(*map(specs, axes, part))

            def spec(x: Tensor) -> tf.TensorSpec:
                sizes = [None if axis < axes else n for axis, n in enumerate(x.shape)]
                return tf.TensorSpec(sizes, x.dtype)

            return tf.nest.map_structure(spec, part)

        def call(*args: Nest) -> Nest:
            if self.shapes_are_static():
                return function(*args)
            return graph.get_concrete_function(*map(specs, free, args))(*args)

        return call

    def program(self, compiled: Any, *args: Nest) -> str:
        text = compiled.graph_function.experimental_get_compiler_ir(*args)(stage="hlo")
        return re.sub(r"(?<=[a-zA-Z_])[\d._]+", "", text)  # Names are numbered anew each time.

    def outline(self, function: Function, *specs: Nest) -> Outline:
        specs = tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), specs)
        with record.stop_recording():
            graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph
        kinds = [op.op_def for op in graph.get_operations()]
        return Outline(
            hashlib.sha256(graph.as_graph_def().SerializeToString(deterministic=True)).digest(),
            captures=bool(graph.external_captures),
            has_effects=any(kind.is_stateful for kind in kinds),
            convolves=any("conv2d" in kind.name.lower() or "Conv3D" in kind.name for kind in kinds),
            products=[pair for pair, _ in _products(graph)],
        )

    def given_products(self, function: Function, args: Nest, known: dict[Factors, Tensor]) -> Nest:
        flat = tf.nest.flatten(args)
        whole = tf.compat.v1.wrap_function(
            lambda *own: function(*tf.nest.pack_sequence_as(args, own)),
            [tf.TensorSpec(x.shape, x.dtype) for x in flat],
        )
        found = [(y, known[pair]) for pair, y in _products(whole.graph) if pair in known]
        feeds, values = zip(*zip(whole.inputs, flat, strict=False), *found, strict=True)
        return whole.prune(list(feeds), whole.structured_outputs)(*values)

    def with_gradient(
        self, primal: Function, forward: Function, backward: Function, reference: Any = None
    ) -> Function:
        def call(inputs: Nest, constants: Nest) -> Nest:
            # Only a guess at whether a gradient will follow; a wrong one costs time.
            recording = record.could_possibly_record()
            flat = [tf.convert_to_tensor(x) for x in tree.flatten(inputs)]
            args = tree.pack_sequence_as(inputs, flat), constants
            with record.stop_recording():
                result, saved = forward(*args) if recording else (primal(*args), None)

            def gradient(*d_flat: Tensor) -> list[Tensor]:
                dense = list(map(_dense, d_flat, tree.flatten(result)))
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

    def with_slope(self, both: Function, reference: Function, x: Tensor, given: Nest) -> Tensor:
        def gradient(d_result: Tensor) -> list[Tensor]:
            return [slope * tf.reshape(d_result, [-1, *[1] * (x.shape.rank - 1)])]

        def in_a_graph(given: Nest, x: Tensor) -> list[Tensor]:
            return tf.gradients(reference(x, given), x)

        def by_tapes(d_slope: Tensor) -> list[Any]:
            return _second_derivative(reference, x, given, [tf.ones_like(result)], d_slope)[:1]

        # Forward mode would take the slope for a constant.
        if forwardprop_util.pack_tangents([x])[1]:
            return reference(x, given)
        with record.stop_recording():
            result, slope = both(tf.stop_gradient(x), given)
        if tf.executing_eagerly():
            [slope] = _attach(by_tapes, [slope], [x])
        else:
            [slope] = self._derived_as(in_a_graph, [tf.ensure_shape(slope, x.shape)], given, [x])
        return _attach(gradient, [result], [x])[0]

    def _derived_as(self, function: Function, results: Nest, given: Nest, args: Nest) -> Nest:
        """`results`, with all the derivatives that `function(given, *args)` has for `args`.

        Each order is traced anew, since a tape misses what `tf.gradients` adds to a loop.
        """

        def transposed(given: Nest, *both: Tensor) -> list[Tensor]:
            own, d_results = both[: len(args)], both[len(args) :]
            return list(self.vjp(functools.partial(function, given), own, d_results))

        def gradient(*d_results: Tensor) -> list[Tensor]:
            # A gradient may have a graph of its own, and the next order can read only that one.
            own, both = tf.nest.map_structure(tf.identity, (given, [*args, *d_results]))
            with record.stop_recording():
                # XLA fails on a constant that enters the second derivative of a loop.
                hidden = self.barrier((own, both)) if self.shapes_are_static() else (own, both)
                found = transposed(hidden[0], *map(tf.stop_gradient, hidden[1]))
            return self._derived_as(transposed, found, own, both)

        return _attach(gradient, results, args)

    def vjp(self, function: Function, args: tuple[Nest, ...], d_result: Nest) -> Nest:
        args = tree.map_structure(tf.identity, args)
        result = function(*args)
        flat = tree.flatten(result), tree.flatten(args), tree.flatten(d_result)
        gradients = tf.gradients(*flat, unconnected_gradients="zero")
        return tree.pack_sequence_as(args, list(map(tf.convert_to_tensor, gradients)))

    def repeat(self, count: Size, body: Function, carry: Nest) -> Nest:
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

    def unrolled(self, body: Body, carry: Nest, inputs: Nest, reverse: bool) -> Pair:
        step, order = _always_graph(_function(body, jit_compile=None)), -1 if reverse else 1
        results, shapes = [], tf.nest.map_structure(lambda x: x.shape, carry)
        for flat in list(zip(*map(tf.unstack, tf.nest.flatten(inputs)), strict=True))[::order]:
            carry, result = step(carry, tf.nest.pack_sequence_as(inputs, flat))
            tf.nest.map_structure(lambda x, shape: x.set_shape(shape), carry, shapes)
            results.append(result)
        return carry, tf.nest.map_structure(lambda *steps: tf.stack(steps), *results[::order])

    def barrier(self, values: Nest) -> Nest:
        return tf.nest.pack_sequence_as(values, xla.optimization_barrier(*tf.nest.flatten(values)))

    def set_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        rows = tf.expand_dims(rows, 1)
        return tf.raw_ops.TensorScatterUpdate(tensor=x, indices=rows, updates=values)

    def add_to_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return tf.tensor_scatter_nd_add(x, tf.expand_dims(rows, -1), values)

    def new_store(self, count: Size, shape: Sequence[Size], dtype: str) -> Any:
        if self.shapes_are_static():
            return tf.zeros((count, *shape), dtype)
        known = [size if isinstance(size, int) else -1 for size in shape]
        return tf.raw_ops.TensorListReserve(
            element_shape=known, num_elements=count, element_dtype=dtype
        )

    def store(self, blocks: Any, index: Tensor, value: Tensor) -> Any:
        if blocks.dtype == tf.variant:
            return tf.raw_ops.TensorListSetItem(input_handle=blocks, index=index, item=value)
        start = tf.stack([index, *[0] * value.shape.rank])
        return xla.dynamic_update_slice(blocks, tf.expand_dims(value, 0), start)

    def load(self, blocks: Any, index: Tensor, shape: Sequence[Size], dtype: str) -> Tensor:
        if blocks.dtype != tf.variant:
            return self.take_block(blocks, index)
        block = tf.raw_ops.TensorListGetItem(
            input_handle=blocks, index=index, element_shape=-1, element_dtype=dtype
        )
        return tf.reshape(block, shape)

    def load_all(self, blocks: Any, count: Tensor, shape: Sequence[Size], dtype: str) -> Tensor:
        if blocks.dtype != tf.variant:
            return blocks
        return tf.raw_ops.TensorListGather(
            input_handle=blocks, indices=tf.range(count), element_shape=shape, element_dtype=dtype
        )


def _function(function: Function, jit_compile: bool | None) -> Any:
    # TensorFlow counts the traces of all closures of one code object together, and would warn.
    own = functools.update_wrapper(functools.partial(lambda *args: function(*args)), function)
    del own.__wrapped__
    return tf.function(own, jit_compile=jit_compile, autograph=False)


def _always_graph(function: Any) -> Function:
    """Ignores `tf.config.run_functions_eagerly`: XLA's own ops have no eager form."""

    def call(*args: Nest) -> Nest:
        eager = tf.config.functions_run_eagerly()
        return (function.get_concrete_function(*args) if eager else function)(*args)

    vars(call)["graph_function"] = function
    return call


def _products(graph: tf.Graph) -> list[tuple[Factors, Tensor]]:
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


def _dense(d: Tensor | None, result: Tensor) -> Tensor:
    return tf.zeros_like(result) if d is None else tf.ensure_shape(d, result.shape)


def _attach(gradient: Function, results: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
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
    reference: Function | None, inputs: Nest, constants: Nest, d_results: Nest, *dd_inputs: Tensor
) -> list[Tensor | None]:
    if reference is None:
        raise NotImplementedError(
            "This compiled pass has no second derivative. For a recurrent layer, pass "
            "engine='loop'. For `SkipPadding`, turn `jit_compile` off."
        )
    flat, d_results = ([tf.identity(x) for x in tree.flatten(part)] for part in (inputs, d_results))
    floats = [index for index, d in enumerate(d_results) if d.dtype.is_floating]
    with tf.GradientTape() as outer:
        outer.watch([flat, [d_results[index] for index in floats]])
        with tf.GradientTape() as inner:
            inner.watch(flat)
            results = tree.flatten(reference(tree.pack_sequence_as(inputs, flat), constants))
            terms = (tf.cast(results[i] * d_results[i], "float64") for i in floats)
            total = sum(map(tf.reduce_sum, terms))
        first = inner.gradient(total, flat, unconnected_gradients="zero")
    return outer.gradient(first, [*flat, *d_results], list(dd_inputs))
