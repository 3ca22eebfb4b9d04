"""The TensorFlow backend, and its call of cuDNN. `interface.py` documents them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from keras_varlen._backend import target
from keras_varlen._backend.interface import (
    AnyFunction,
    Backend,
    Body,
    Variables,
    Vendor,
    no_fallback,
)
from keras_varlen._backend.tensorflow_loops import bundled
from keras_varlen._backend.tensorflow_xla import TensorFlowXla
from keras_varlen._backend.types import Function, Nest, Pair, Size, Tensor, Tensors
from keras_varlen._keras import backend_rnn

# Like Keras, which is on this list, the package has no control flow on tensors for AutoGraph to
# rewrite. In a user's `tf.function` it would take seconds to try, and warn about each `:=`.
autograph.CONVERSION_RULES += (autograph.DoNotConvert("keras_varlen"),)


class TensorFlowCudnn(Vendor):
    """cuDNN, through the call that stock Keras makes."""

    KERAS_PASSES_MASKS = True

    def obstacle(self, cell: Any) -> str | None:
        scope = context.context().device_name if tf.executing_eagerly() else tf.no_op().device
        if not tf.config.list_logical_devices("GPU") or "CPU" in (scope or ""):
            return "cuDNN needs a GPU"
        if native.shapes_are_static():
            return "XLA cannot compile TensorFlow's call of cuDNN"
        return super().obstacle(cell)

    def run(self, cell: Any, weights: Nest, x: Tensor, state: Nest, lengths: Tensor) -> Pair:
        call = backend_rnn("lstm" if isinstance(cell, keras.layers.LSTMCell) else "gru")
        mask = None if lengths is None else tf.sequence_mask(lengths, tf.shape(x)[1])
        activations = cell.activation, cell.recurrent_activation
        with no_fallback(cell):
            _, outputs, state = call(x, *state, mask, *weights, *activations, return_sequences=True)
        return outputs, state


class TensorFlow(Backend):
    FREES_PROGRAMS = False
    xla, vendor = TensorFlowXla(), TensorFlowCudnn()

    expand_dims = staticmethod(tf.expand_dims)
    exp = staticmethod(tf.exp)
    log = staticmethod(tf.math.log)
    stop_gradient = staticmethod(tf.stop_gradient)
    gather_rows = staticmethod(tf.gather)

    def xla_obstacle(self) -> str | None:
        # A GPU that TensorFlow was not built for comes from a plugin, such as Apple's Metal.
        has_gpu = bool(tf.config.get_visible_devices("GPU"))
        is_plugin = has_gpu and not tf.test.is_built_with_gpu_support()
        return "this device has no XLA" if is_plugin else None

    def on_accelerator(self) -> bool:
        if target.runtime() not in (None, "loop"):  # An artefact must not depend on who wrote it.
            return False
        return any(d.device_type != "CPU" for d in tf.config.get_visible_devices())

    def rounds_matmuls(self) -> bool:
        return self.on_accelerator() and tf.config.experimental.tensor_float_32_execution_enabled()

    def no_autograph(self, function: AnyFunction) -> AnyFunction:
        return tf.autograph.experimental.do_not_convert(function)  # Converting takes a second.

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return tf.convert_to_tensor(array)

    def from_strings(self, array: np.ndarray) -> Tensor:
        return tf.convert_to_tensor(array)  # Keras knows no NumPy dtype for strings.

    def read(self, variable: keras.Variable) -> Tensor:
        return tf.convert_to_tensor(super().read(variable))

    def is_concrete(self, x: Tensor) -> bool:
        is_traced_variable = isinstance(x, tf.Variable) and not tf.executing_eagerly()
        return not (tf.is_symbolic_tensor(x) or is_traced_variable)

    def is_ragged(self, x: Any) -> bool:
        return isinstance(x, tf.RaggedTensor)

    def would_compile_ragged(self) -> bool:
        return self.on_accelerator()

    def to_dense(self, ragged: Tensor) -> Tensor:
        if not self.shapes_are_static():
            return ragged.to_tensor()
        # XLA lacks that operation. This works, but the lengths become constants of the program.
        lengths, values = ragged.row_lengths()[:, None], ragged.values
        step = tf.range(tf.maximum(tf.reduce_max(lengths), 0))
        index = tf.where(step < lengths, ragged.row_starts()[:, None] + step + 1, 0)
        return tf.gather(self.pad(values, [(1, 0), *[(0, 0)] * (values.shape.rank - 1)]), index)

    def to_ragged(self, x: Tensor, lengths: Tensor) -> Tensor:
        return tf.RaggedTensor.from_tensor(x, lengths=tf.cast(lengths, "int64"))

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if target.runtime() == "litert" and x.dtype == tf.string:
            return target.defer_where(tf.identity(x), condition, x, y)
        return tf.where(condition, x, y)

    def pad(self, x: Tensor, widths: Sequence[tuple[Size, Size]]) -> Tensor:
        padded = tf.pad(x, widths, constant_values="" if x.dtype == tf.string else 0)
        same = [all(isinstance(n, int) and n == 0 for n in pair) for pair in widths]
        known = [n if keep else None for n, keep in zip(x.shape, same, strict=True)]
        if target.runtime() in ("litert", "onnx"):  # Their converters infer shapes anew.
            return tf.reshape(padded, [n or tf.shape(padded)[i] for i, n in enumerate(known)])
        padded.set_shape(known)
        return padded

    def take_steps(self, x: Tensor, steps: Tensor) -> Tensor:
        return tf.gather(x, steps, batch_dims=1)

    def scatter_rows(self, values: Tensor, rows: Tensor, count: Size) -> Tensor:
        return tf.scatter_nd(rows[:, None], values, tf.concat([[count], tf.shape(values)[1:]], 0))

    def peak(self, x: Tensor) -> Tensor:
        return tf.reduce_max(tf.stop_gradient(x), -1, keepdims=True)

    def argmax(self, x: Tensor) -> Tensor:
        return tf.argmax(x, -1, output_type="int32")

    def sum_over_replicas(self, x: Tensor) -> Tensor:
        replica = tf.distribute.get_replica_context()
        is_alone = replica is None or replica.num_replicas_in_sync == 1
        return x if is_alone else replica.all_reduce("sum", x)

    def checked(self, x: Tensor, ok: Tensor, message: Callable[[], Sequence[Any]]) -> Tensor:
        if self.shapes_are_static() or target.runtime() in ("onnx", "litert"):
            return x
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(ok), message())]):
            return tf.identity(x)

    def scan(self, step: Body, state: Nest, inputs: Nest, like: Nest, variables: Variables) -> Pair:
        def array(step: Tensor) -> Any:
            if target.runtime() == "litert":
                return _DenseArray(tf.zeros(tf.concat([[steps], tf.shape(step)], 0), step.dtype))
            return tf.TensorArray(step.dtype, size=steps, element_shape=step.shape)

        def body(t: Tensor, carry: list[Tensor], written: list[Any]) -> Any:
            step_input = tree.pack_sequence_as(inputs, [a.read(t) for a in unstacked])
            new_state, output = step(tree.pack_sequence_as(state, carry), step_input)
            pairs = zip(tree.flatten(new_state), carry, strict=True)
            carry = [tf.ensure_shape(new, old.shape) for new, old in pairs]
            pairs = zip(written, tree.flatten(output), strict=True)
            return t + 1, carry, [a.write(t, y) for a, y in pairs]

        steps = tf.shape(tree.flatten(inputs)[0])[0]
        unstacked = [array(x[0]).unstack(x) for x in tree.flatten(inputs)]
        empty = [array(y) for y in tree.flatten(like)]
        # XLA sizes the gradient's buffers by `maximum_iterations`.
        _, carry, written = tf.while_loop(
            lambda t, *_: t < steps, body, (0, tree.flatten(state), empty), maximum_iterations=steps
        )
        outputs = tree.pack_sequence_as(like, [a.stack() for a in written])
        return tree.pack_sequence_as(state, carry), outputs

    def shrinking_scan(self, step: Function, packed: Tensor, rows: Tensor, state: Tensors) -> Pair:
        steps = tf.size(rows)

        def body(t: Tensor, state: Nest, outputs: Any, finished: list[Any]) -> Nest:
            count = tf.gather(rows, t)
            finished = [a.write(steps - t, s[count:]) for a, s in zip(finished, state, strict=True)]
            state = step(inputs.read(t), tuple(s[:count] for s in state))
            return t + 1, state, outputs.write(t, state[0]), finished

        inputs = _blocks(packed, steps).split(packed, tf.cast(rows, "int64"))
        start = 0, state, _blocks(state[0], steps), [_blocks(s, steps + 1) for s in state]
        any_shape = tf.nest.map_structure(lambda _: tf.TensorShape(None), start[2:])
        any_rows = tuple(tf.TensorShape([None, s.shape[1]]) for s in state)
        free = tf.TensorShape([]), any_rows, *any_shape
        _, state, outputs, finished = tf.while_loop(lambda t, *_: t < steps, body, start, free)
        pairs = zip(finished, state, strict=True)
        return outputs.concat(), [a.write(0, s).concat() for a, s in pairs]

    def map_pieces(self, function: Function, packed: Nest, sizes: Nest, dtypes: Nest) -> Nest:
        count = tf.size(sizes[0])
        shapes: list[Any] = []

        def body(index: Tensor, arrays: list[Any]) -> Nest:
            results = bundled(lambda own: function(index, own), [a.read(index) for a in pieces])
            shapes[:] = [[None, *y.shape[1:]] for y in results]
            return index + 1, [a.write(index, y) for a, y in zip(arrays, results, strict=True)]

        pairs = zip(packed, sizes, strict=True)
        pieces = [_blocks(x, count).split(x, tf.cast(n, "int64")) for x, n in pairs]
        empty = [tf.TensorArray(dtype, count, infer_shape=False) for dtype in dtypes]
        _, arrays = tf.while_loop(lambda index, _: index < count, body, (0, empty))
        return [tf.ensure_shape(a.concat(), shape) for a, shape in zip(arrays, shapes, strict=True)]

    def differentiate(self, function: Function, inputs: Nest, variables: Variables) -> Nest:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss, result = function(inputs)
        sources = inputs, [v.value for v in variables]
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        return result, *tree.map_structure(tf.convert_to_tensor, gradients)

    def staged_with(self, function: Function, variables: Variables, jit: bool = False) -> Function:
        graph = (self.xla.jit if jit and not self.xla_obstacle() else self.xla.staged)(function)
        return lambda *args: (function if target.runtime() else graph)(*args)


def _blocks(like: Tensor, count: Tensor) -> tf.TensorArray:
    """Room for `count` tensors that differ from `like` only in their number of rows."""
    shape = [None, *like.shape[1:]]
    return tf.TensorArray(like.dtype, count, element_shape=shape, infer_shape=False)


class _DenseArray(NamedTuple):
    """A `tf.TensorArray` for LiteRT, whose own need a fixed batch size."""

    steps: Tensor

    def unstack(self, x: Tensor) -> "_DenseArray":
        return _DenseArray(x)

    def read(self, index: Tensor) -> Tensor:
        return tf.gather(self.steps, index)

    def write(self, index: Tensor, value: Tensor) -> "_DenseArray":
        return _DenseArray(native.xla.store(self.steps, index, value))

    def stack(self) -> Tensor:
        return self.steps


@contextlib.contextmanager
def keeping_grouped_convolutions() -> Iterator[None]:
    """Keeps the graph optimiser from fusing a grouped convolution traced within with its bias.

    Without oneDNN, as in TensorFlow Serving, the fused operation refuses groups.
    """

    def mark(kind: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        is_traced = kind == "Conv2D" and tf.is_symbolic_tensor(outputs[0])
        if is_traced and inputs[0].shape[-1] != inputs[1].shape[-2]:
            outputs[0].op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))

    op_callbacks.add_op_callback(mark)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(mark)


native = TensorFlow()
