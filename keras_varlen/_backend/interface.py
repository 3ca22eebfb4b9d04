"""What a backend has, with the defaults that most share. mypy requires each empty method."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import keras
import numpy as np
from keras import activations, ops

from keras_varlen._backend.types import Function, Nest, Pair, Size, Tensor, Tensors
from keras_varlen._keras import AutocastScope

AnyFunction = TypeVar("AnyFunction", bound=Function)
Variables = Sequence[keras.Variable]
Body = Callable[[Nest, Nest], Pair]  # From the carry and an input, the next carry and a result
Factors = tuple[int, int]  # Two of a function's flat arguments, by their indices


class Backend(Protocol):
    """What all three backends have."""

    FREES_PROGRAMS: bool = True
    """Whether a function's compiled programs go when the function does."""

    CHANGES_IN_PLACE: bool = False
    """Whether the values of a tensor can be changed."""

    COMPILES_EAGER_OPS: bool = False
    """Whether each operation outside `jit` compiles on its own, for each new shape."""

    LOSES_METRIC_MASKS: bool = False
    """Whether `fit` drops the predictions' mask unless it is put on `as_metrics_see`."""

    xla: Any  # An `Xla`, unless there is an `xla_obstacle`
    vendor: "Vendor"

    # As in `keras.ops`, whose dispatch on torch costs more than a small step's arithmetic
    expand_dims: Function
    exp: Function
    log: Function
    stop_gradient: Function
    where: Function  # It also lacks Keras' type promotion, which narrows 64-bit values.

    def xla_obstacle(self) -> str | None:
        """Why XLA cannot compile for the device in use."""
        return None

    def shapes_are_static(self) -> bool:
        """Whether XLA will compile the calling code, fixing the size of every buffer."""
        return self.xla is not None and self.xla.shapes_are_static()

    def on_accelerator(self) -> bool:
        """Whether the calling code will run here, on a device other than the CPU."""

    def rounds_matmuls(self) -> bool:
        """Whether float32 products may keep only 10 bits of their operands, as in TF32."""

    def no_autograph(self, function: AnyFunction) -> AnyFunction:
        """Keeps TensorFlow from rewriting a function that has no control flow on tensors."""
        return function

    def from_numpy(self, array: np.ndarray) -> Tensor:
        """Converts an array, keeping its dtype if the backend has it."""

    def from_strings(self, array: np.ndarray) -> Tensor:
        """An array of strings, in a form that Keras' data adapters accept."""
        return array

    def read(self, variable: keras.Variable) -> Tensor:
        """A variable's value in its own dtype, as a tensor that a custom gradient can track."""
        with AutocastScope(None):
            return variable.value

    def is_concrete(self, x: Tensor) -> bool:
        """Whether the values of a tensor can be read now."""

    def is_ragged(self, x: Any) -> bool:
        """Whether `x` is a `tf.RaggedTensor`."""
        return False

    def would_compile_ragged(self) -> bool:
        """Whether a plain `compile()` would put a model under XLA that may get ragged input."""
        return False

    def to_dense(self, ragged: Tensor) -> Tensor:
        """A ragged batch, padded with zeros."""
        raise TypeError("Ragged input needs the TensorFlow backend.")

    def to_ragged(self, x: Tensor, lengths: Tensor) -> Tensor:
        """The valid steps of a padded batch, as a ragged tensor."""
        raise TypeError("A model with ragged inputs needs the TensorFlow backend.")

    def pad(self, x: Tensor, widths: Sequence[tuple[Size, Size]], /) -> Tensor:
        """Pads with zeros, by amounts that may be tensors. Padding by none copies nothing."""

    def take_steps(self, x: Tensor, steps: Tensor) -> Tensor:
        """`x[row, steps[row]]` for each row, where `steps` is `(batch, n)`."""

    def gather_rows(self, x: Tensor, rows: Tensor, /) -> Tensor:
        """`x[rows]`, for a vector of rows."""

    def scatter_rows(self, values: Tensor, rows: Tensor, count: Size) -> Tensor:
        """`count` rows of zeros, with `values` at `rows`, which are distinct."""

    def peak(self, x: Tensor) -> Tensor:
        """The maximum along the last axis, which stays as an axis of one, without a gradient."""

    def argmax(self, x: Tensor) -> Tensor:
        """The int32 place of the last axis' maximum. Keras' own does not export to ONNX."""

    def seeds_in_loop(self, generator: keras.random.SeedGenerator) -> Callable[[], Any]:
        """Called before Keras' own recurrent loop. Inside it, the result gives ever new seeds."""
        return lambda: generator

    def sum_over_replicas(self, x: Tensor) -> Tensor:
        """The sum over TensorFlow's replicas. A sharded array stands for the whole batch."""
        return x

    def as_metrics_see(self, x: Tensor) -> Tensor:
        """The tensor that stands for `x` in the metrics of a training step whose loss saw `x`."""
        return x

    def checked(self, x: Tensor, ok: Tensor, message: Callable[[], Sequence[Any]]) -> Tensor:
        """Returns `x`, raising at run time unless all of `ok` holds, where a graph can."""
        return x

    def scan(self, step: Body, state: Nest, inputs: Nest, like: Nest, variables: Variables) -> Pair:
        """Runs `step(state, input) -> (state, output)` over axis 0, differentiably.

        `like` is the output of one step, and `variables` are those that a step may use.
        """

    def shrinking_scan(self, step: Function, packed: Tensor, rows: Tensor, state: Tensors) -> Pair:
        """Runs `step(x, state) -> state` at step `t` on the first `rows[t]` rows, which never grow.

        `packed` holds each step's `x` end to end. Returns each step's `state[0]` in the same
        way, and the last state of every row.
        """
        raise TypeError("A loop cannot shrink where shapes are static.")

    def map_pieces(self, function: Function, packed: Nest, sizes: Nest, dtypes: Nest) -> Nest:
        """Cuts each of `packed` along axis 0 into pieces of its `sizes`, of which there are some.

        Calls `function(i, piece i of each)`, and joins the results, of `dtypes`, along axis 0.
        Shapes must be free to vary, or the sizes concrete.
        """
        ends = [list(itertools.accumulate(n.tolist())) for n in sizes]
        pieces = [ops.split(x, own)[:-1] for x, own in zip(packed, ends, strict=True)]
        results = [function(i, list(each)) for i, each in enumerate(zip(*pieces, strict=True))]
        return [ops.concatenate(each) for each in zip(*results, strict=True)]

    def differentiate(self, function: Function, inputs: Nest, variables: Variables) -> Nest:
        """Runs `function(inputs) -> (loss, result)`.

        Returns the result, and the loss's gradients for `inputs` and for `variables`.
        """

    def staged_with(self, function: Function, variables: Variables, jit: bool = False) -> Function:
        """Stages a function that reads the current values of `variables`, with no gradient.

        With `jit`, XLA compiles it wherever it can.
        """


class Outline(NamedTuple):
    """What shows of a function without running it."""

    program: bytes  # Equal for functions that compute the same
    captures: bool  # Whether it reads tensors other than its arguments
    has_effects: bool
    convolves: bool
    products: list[Factors]  # The arguments that it multiplies as matrices, just as they are


class Xla(Protocol):
    """What compiled code needs, on TensorFlow and JAX."""

    def shapes_are_static(self) -> bool:
        """Whether XLA will compile the calling code, fixing the size of every buffer."""

    def may_shard(self) -> bool:
        """Whether compiled code may be handed a batch that is split over devices."""
        return False  # TensorFlow's strategies split the batch before any layer sees it.

    def by_device(self, on_cpu: Function, on_gpu: Function) -> Nest:
        """The result of the function for the device on which the graph comes to run."""

    def jit(self, function: Function, /) -> Function:
        """Compiles `function` with XLA, once for each set of shapes."""

    def staged(self, function: Function, /) -> Function:
        """Makes eager calls of `function` run as a graph, with few traces."""

    def traced_once(self, function: Function, free: Nest) -> Function:
        """Like `staged`, but outside XLA one trace serves all callers and batch sizes.

        `free` says how many leading axes of each argument may vary, or of each of its fields.
        """

    def program(self, compiled: Any, *args: Nest) -> str:
        """The text of the program that a result of `jit` would compile for these arguments."""

    def outline(self, function: Function, *specs: Nest) -> Outline:
        """Traces a function on tensors like these `KerasTensor`s."""

    def given_products(self, function: Function, args: Nest, known: dict[Factors, Tensor]) -> Nest:
        """`function(*args)`, with these results in place of its `Outline.products`. No gradient."""

    def with_gradient(
        self, primal: Function, forward: Function, backward: Function, reference: Any = None
    ) -> Function:
        """Gives `primal(inputs, constants)` a hand-written gradient for `inputs`.

        `forward` returns the same result and what it saved for
        `backward(inputs, constants, saved, d_result)`. A second derivative raises, unless there
        is a `reference` to take it from: the same function as `primal`, under autodiff.
        """

    def with_slope(self, both: Function, reference: Function, x: Tensor, given: Nest) -> Tensor:
        """A number for each row of `x`, where `both(x, given)` returns those and their gradients.

        A graph drops the gradients if nothing uses them. All higher derivatives come from
        `reference`, which returns the same numbers under autodiff. On JAX, forward mode works.
        """

    def vjp(self, function: Function, args: tuple[Nest, ...], d_result: Nest) -> Nest:
        """The gradients for `args` of `function(*args)`, given that of its result."""

    def repeat(self, count: Size, body: Function, carry: Nest) -> Nest:
        """Runs `carry = body(i, carry)` for `i` in `range(count)`, with no gradient."""

    def unrolled(self, body: Body, carry: Nest, inputs: Nest, reverse: bool) -> Pair:
        """Runs `carry, result = body(carry, input)` over axis 0, as code without a loop."""

    def barrier(self, values: Nest, /) -> Nest:
        """The same tensors, as values of which XLA's optimiser knows nothing. XLA only."""

    def take_rows(self, x: Tensor, rows: Tensor, /) -> Tensor:
        """`x[rows]`. Under XLA, and only there, -1 is allowed and gives some row."""

    def set_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """A copy of `x` with `x[rows] = values`, skipping rows of -1. XLA only."""

    def add_to_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """A copy of `x` with `x[rows] += values`, summed over repeated rows."""

    def take_block(self, x: Tensor, index: Tensor, /) -> Tensor:
        """`x[index]` under XLA, where plain indexing would recompile for each index."""

    def new_store(self, count: Size, shape: Sequence[Size], dtype: str) -> Any:
        """Room for `count` blocks. Outside XLA, only those written take memory."""
        return ops.zeros((count, *shape), dtype)

    def store(self, blocks: Any, index: Tensor, value: Tensor) -> Any:
        """Writes block `index` of a `new_store`, or under XLA of any tensor, and returns that."""

    def load(self, blocks: Any, index: Tensor, shape: Sequence[Size], dtype: str) -> Tensor:
        """Reads block `index` of a `new_store`."""
        return self.take_block(blocks, index)

    def load_all(self, blocks: Any, count: Tensor, shape: Sequence[Size], dtype: str) -> Tensor:
        """The first `count` blocks of a `new_store`, stacked. Under XLA the rest follow."""
        return blocks


class Vendor(Protocol):
    """Another library's kernel for a whole recurrent layer. The defaults are cuDNN's."""

    COMPILES: bool = False
    """Whether a model that calls the kernel may have `jit_compile=True`."""

    SKIPS_PADDING: bool = False
    """Whether `run` takes empty rows, reads no padding and leaves zeros there."""

    KERAS_PASSES_MASKS: bool = False
    """Whether a stock layer calls the kernel on a masked batch too."""

    def is_cudnn(self) -> bool:
        """Whether the kernel is cuDNN's, which `"auto"` calls only where stock Keras does."""
        return True

    def obstacle(self, cell: Any) -> str | None:
        """Why the kernel cannot run one of Keras' three cells here, or None if it can."""
        if isinstance(cell, keras.layers.SimpleRNNCell):
            return "the vendor's kernel is for LSTM and GRU"
        is_tanh = cell.activation in (activations.tanh, ops.tanh)
        if not is_tanh or cell.recurrent_activation not in (activations.sigmoid, ops.sigmoid):
            return "the vendor's kernel has only the activations tanh and sigmoid"
        if not cell.use_bias:
            return "the vendor's kernel needs a bias"
        if not getattr(cell, "reset_after", True):
            return "the vendor's GRU needs reset_after=True"
        return None

    def run(self, cell: Any, weights: Nest, x: Tensor, state: Nest, lengths: Tensor) -> Pair:
        """The outputs and the last valid state, which for an empty row may be anything.

        `weights` are in Keras' order and layout. `x` is padded on the right, and `lengths`
        are None if it has no padding.
        """


@contextlib.contextmanager
def no_fallback(cell: Any) -> Iterator[None]:
    """Reports the refusal of cuDNN at which stock Keras would silently run its slow loop."""
    try:
        yield
    except NotImplementedError as error:
        raise RuntimeError(
            f"cuDNN could not run {cell.name!r}. Give the layer use_cudnn=False or engine='fused'."
        ) from error
