"""Backend primitives on TensorFlow. `protocols.py` documents them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree
from tensorflow.python.autograph.core import config as autograph

from keras_varlen._backend import target
from keras_varlen._backend.protocols import Function
from keras_varlen._backend.tensorflow_loops import bundled
from keras_varlen._backend.tensorflow_xla import jit as compiled
from keras_varlen._backend.tensorflow_xla import set_block, staged
from keras_varlen._backend.tensorflow_xla import shapes_are_static as shapes_are_static
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._keras import AutocastScope

FREES_PROGRAMS = False
CHANGES_IN_PLACE = False
COMPILES_EAGER_OPS = False
LOSES_METRIC_MASKS = False

# Like Keras, which is on this list, the package has no control flow on tensors for AutoGraph to
# rewrite. In a user's `tf.function` it would take seconds to try, and warn about each `:=`.
autograph.CONVERSION_RULES += (autograph.DoNotConvert("keras_varlen"),)


def xla_obstacle() -> str | None:
    # A GPU that TensorFlow was not built for comes from a plugin, such as Apple's Metal.
    is_plugin = (
        bool(tf.config.get_visible_devices("GPU")) and not tf.test.is_built_with_gpu_support()
    )
    return "this device has no XLA" if is_plugin else None


def on_accelerator() -> bool:
    if target.runtime() not in (None, "loop"):  # An artefact must not depend on who wrote it.
        return False
    return any(d.device_type != "CPU" for d in tf.config.get_visible_devices())


def rounds_matmuls() -> bool:
    return on_accelerator() and tf.config.experimental.tensor_float_32_execution_enabled()


def no_autograph(function: Function) -> Function:
    return tf.autograph.experimental.do_not_convert(function)  # Converting takes a second.


def from_strings(array: np.ndarray) -> Tensor:
    return tf.convert_to_tensor(array)  # Keras knows no NumPy dtype for strings.


def is_concrete(x: Tensor) -> bool:
    return not tf.is_symbolic_tensor(x) and (
        tf.executing_eagerly() or not isinstance(x, tf.Variable)
    )


def is_ragged(x: Any) -> bool:
    return isinstance(x, tf.RaggedTensor)


def would_compile_ragged() -> bool:
    return on_accelerator()


def to_dense(ragged: tf.RaggedTensor) -> Tensor:
    if not shapes_are_static():
        return ragged.to_tensor()
    # XLA lacks that operation. This works, but the lengths become constants of the program.
    lengths, values = ragged.row_lengths()[:, None], ragged.values
    step = tf.range(tf.maximum(tf.reduce_max(lengths), 0))
    index = tf.where(step < lengths, ragged.row_starts()[:, None] + step + 1, 0)
    return tf.gather(pad(values, [(1, 0), *[(0, 0)] * (values.shape.rank - 1)]), index)


def to_ragged(x: Tensor, lengths: Tensor) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_tensor(x, lengths=tf.cast(lengths, "int64"))


expand_dims = tf.expand_dims
exp = tf.exp
log = tf.math.log
stop_gradient = tf.stop_gradient


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if target.runtime() == "litert" and x.dtype == tf.string:
        return target.defer_where(tf.identity(x), condition, x, y)
    return tf.where(condition, x, y)


def from_numpy(array: np.ndarray) -> Tensor:
    return tf.convert_to_tensor(array)


def pad(x: Tensor, widths: Sequence[tuple[Size, Size]]) -> Tensor:
    padded = tf.pad(x, widths, constant_values="" if x.dtype == tf.string else 0)
    same = [all(isinstance(n, int) and n == 0 for n in pair) for pair in widths]
    known = [n if keep else None for n, keep in zip(x.shape, same, strict=True)]
    if target.runtime() in ("litert", "onnx"):  # Their converters infer shapes anew.
        return tf.reshape(padded, [n or tf.shape(padded)[i] for i, n in enumerate(known)])
    padded.set_shape(known)
    return padded


def read(variable: keras.Variable) -> Tensor:
    with AutocastScope(None):
        return tf.convert_to_tensor(variable.value)


def take_steps(x: Tensor, steps: Tensor) -> Tensor:
    return tf.gather(x, steps, batch_dims=1)


def peak(x: Tensor) -> Tensor:
    return tf.reduce_max(tf.stop_gradient(x), -1, keepdims=True)


def argmax(x: Tensor) -> Tensor:
    return tf.argmax(x, -1, output_type="int32")


def vary_seed(seed: Tensor, generator: keras.random.SeedGenerator, x: Tensor) -> Any:
    return generator


def sum_over_replicas(x: Tensor) -> Tensor:
    context = tf.distribute.get_replica_context()
    return (
        x if context is None or context.num_replicas_in_sync == 1 else context.all_reduce("sum", x)
    )


def as_metrics_see(x: Tensor) -> Tensor:
    return x


def checked(x: Tensor, ok: Tensor, message: Callable[[], Sequence[Any]]) -> Tensor:
    if shapes_are_static() or target.runtime() in ("onnx", "litert"):
        return x
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(ok), message())]):
        return tf.identity(x)


class _DenseArray(NamedTuple):
    """A `tf.TensorArray` for LiteRT, whose own need a fixed batch size."""

    steps: Tensor

    def unstack(self, x: Tensor) -> "_DenseArray":
        return _DenseArray(x)

    def read(self, index: Tensor) -> Tensor:
        return tf.gather(self.steps, index)

    def write(self, index: Tensor, value: Tensor) -> "_DenseArray":
        return _DenseArray(set_block(self.steps, index, value))

    def stack(self) -> Tensor:
        return self.steps


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]],
    state: Nest,
    inputs: Nest,
    example_output: Nest,
    variables: Sequence[keras.Variable],
) -> tuple[Nest, Nest]:

    def array(step: Tensor) -> Any:
        if target.runtime() == "litert":
            return _DenseArray(tf.zeros(tf.concat([[steps], tf.shape(step)], 0), step.dtype))
        return tf.TensorArray(step.dtype, size=steps, element_shape=step.shape)

    def body(t: Tensor, carry: list[Tensor], written: list[Any]) -> Any:
        step_input = tree.pack_sequence_as(inputs, [a.read(t) for a in unstacked])
        new_state, output = step(tree.pack_sequence_as(state, carry), step_input)
        carry = [
            tf.ensure_shape(new, old.shape)
            for new, old in zip(tree.flatten(new_state), carry, strict=True)
        ]
        pairs = zip(written, tree.flatten(output), strict=True)
        return t + 1, carry, [a.write(t, y) for a, y in pairs]

    steps = tf.shape(tree.flatten(inputs)[0])[0]
    unstacked = [array(x[0]).unstack(x) for x in tree.flatten(inputs)]
    empty = [array(y) for y in tree.flatten(example_output)]
    _, carry, written = tf.while_loop(
        lambda t, *_: t < steps,
        body,
        (0, tree.flatten(state), empty),
        maximum_iterations=steps,  # XLA sizes the gradient's buffers by it.
    )
    return (
        tree.pack_sequence_as(state, carry),
        tree.pack_sequence_as(example_output, [a.stack() for a in written]),
    )


def shrinking_scan(
    step: Callable[[Tensor, Nest], Nest], packed: Tensor, rows: Tensor, state: tuple[Tensor, ...]
) -> tuple[Tensor, list[Tensor]]:
    steps = tf.size(rows)

    def array(like: Tensor, size: Tensor) -> tf.TensorArray:
        return tf.TensorArray(
            like.dtype, size, element_shape=[None, like.shape[1]], infer_shape=False
        )

    def body(t: Tensor, state: Nest, outputs: Any, finished: list[Any]) -> Nest:
        count = tf.gather(rows, t)
        finished = [a.write(steps - t, s[count:]) for a, s in zip(finished, state, strict=True)]
        state = step(inputs.read(t), tuple(s[:count] for s in state))
        return t + 1, state, outputs.write(t, state[0]), finished

    inputs = array(packed, steps).split(packed, tf.cast(rows, "int64"))
    start = 0, state, array(state[0], steps), [array(s, steps + 1) for s in state]
    free = tf.nest.map_structure(lambda _: tf.TensorShape(None), start)
    free = tf.TensorShape([]), tuple(tf.TensorShape([None, s.shape[1]]) for s in state), *free[2:]
    _, state, outputs, finished = tf.while_loop(lambda t, *_: t < steps, body, start, free)
    return outputs.concat(), [a.write(0, s).concat() for a, s in zip(finished, state, strict=True)]


def map_pieces(
    function: Callable[[Tensor, list[Tensor]], list[Tensor]],
    packed: Sequence[Tensor],
    sizes: Sequence[Tensor],
    dtypes: Sequence[str],
) -> list[Tensor]:
    count = tf.size(sizes[0])
    shapes: list[Any] = []

    def array(dtype: Any, shape: Any = None) -> tf.TensorArray:
        return tf.TensorArray(dtype, count, element_shape=shape, infer_shape=False)

    def body(index: Tensor, arrays: list[Any]) -> Nest:
        results = bundled(lambda own: function(index, own), [each.read(index) for each in pieces])
        shapes[:] = [[None, *y.shape[1:]] for y in results]
        return index + 1, [a.write(index, y) for a, y in zip(arrays, results, strict=True)]

    pieces = [
        array(x.dtype, [None, *x.shape[1:]]).split(x, tf.cast(n, "int64"))
        for x, n in zip(packed, sizes, strict=True)
    ]
    _, arrays = tf.while_loop(lambda index, _: index < count, body, (0, list(map(array, dtypes))))
    return [tf.ensure_shape(a.concat(), shape) for a, shape in zip(arrays, shapes, strict=True)]


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    return tf.gather(x, rows)


def scatter_rows(values: Tensor, rows: Tensor, count: Size) -> Tensor:
    return tf.scatter_nd(rows[:, None], values, tf.concat([[count], tf.shape(values)[1:]], 0))


def differentiate(
    function: Callable[[Nest], tuple[Tensor, Nest]],
    inputs: Nest,
    variables: Sequence[keras.Variable],
) -> tuple[Nest, Nest, list[Tensor]]:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss, result = function(inputs)
    sources = inputs, [v.value for v in variables]
    gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
    return result, *tree.map_structure(tf.convert_to_tensor, gradients)


def staged_with(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool = False
) -> Callable[..., Any]:
    graph = (compiled if jit and not xla_obstacle() else staged)(function)
    return lambda *args: (function if target.runtime() else graph)(*args)
