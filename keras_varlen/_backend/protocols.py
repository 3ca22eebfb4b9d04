"""What each backend module must define. mypy holds the modules to it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import keras
import numpy as np

from keras_varlen._backend.types import Nest, Size, Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


Pair = tuple[int, int]


class Trace(NamedTuple):
    """What shows of a function without running it."""

    program: bytes  # Equal for functions that compute the same
    captures: bool  # Whether it reads tensors other than its arguments
    has_effects: bool
    convolves: bool
    products: list[Pair]  # The flat arguments that it multiplies as matrices, just as they are


class Primitives(Protocol):
    """What all three backends have."""

    FREES_PROGRAMS: bool
    """Whether a function's compiled programs go when the function does."""

    CHANGES_IN_PLACE: bool
    """Whether the values of a tensor can be changed."""

    COMPILES_EAGER_OPS: bool
    """Whether each operation outside `jit` compiles on its own, for each new shape."""

    LOSES_METRIC_MASKS: bool
    """Whether `fit` drops the predictions' mask unless it is put on `as_metrics_see`."""

    def xla_obstacle(self) -> str | None:
        """Why XLA cannot compile for the device in use. If None, there is a module for `Xla`."""

    def shapes_are_static(self) -> bool:
        """Whether XLA will compile the calling code. If not, the module implements `Dynamic`."""

    def on_accelerator(self) -> bool:
        """Whether the calling code will run here, on a device other than the CPU."""

    def rounds_matmuls(self) -> bool:
        """Whether float32 products may keep only 10 bits of their operands, as in TF32."""

    def no_autograph(self, function: Function, /) -> Function:
        """Keeps TensorFlow from rewriting a function that has no control flow on tensors."""

    def from_strings(self, array: np.ndarray, /) -> Tensor:
        """An array of strings, in a form that Keras' data adapters accept."""

    def is_concrete(self, x: Tensor, /) -> bool:
        """Whether the values of a tensor can be read now."""

    def is_ragged(self, x: Any, /) -> bool:
        """Whether `x` is a `tf.RaggedTensor`."""

    def would_compile_ragged(self) -> bool:
        """Whether a plain `compile()` would put a model under XLA that may get ragged input."""

    def to_dense(self, ragged: Tensor, /) -> Tensor:
        """A ragged batch, padded with zeros."""

    def to_ragged(self, x: Tensor, lengths: Tensor, /) -> Tensor:
        """The valid steps of a padded batch, as a ragged tensor."""

    def where(self, condition: Tensor, x: Tensor, y: Tensor, /) -> Tensor:
        """Selects without Keras' type promotion, which narrows 64-bit values."""

    def from_numpy(self, array: np.ndarray, /) -> Tensor:
        """Converts an array, keeping its dtype if the backend has it."""

    def pad(self, x: Tensor, widths: Sequence[tuple[Size, Size]], /) -> Tensor:
        """Pads with zeros, by amounts that may be tensors. Padding by none copies nothing."""

    def read(self, variable: keras.Variable, /) -> Tensor:
        """A variable's value in its own dtype, as a tensor that a custom gradient can track."""

    def take_steps(self, x: Tensor, steps: Tensor, /) -> Tensor:
        """`x[row, steps[row]]` for each row, where `steps` is `(batch, n)`."""

    def gather_rows(self, x: Tensor, rows: Tensor, /) -> Tensor:
        """`x[rows]`, for a vector of rows."""

    def expand_dims(self, x: Tensor, axis: int, /) -> Tensor:
        """As in `keras.ops`, whose dispatch on torch costs more than a small step's arithmetic."""

    def exp(self, x: Tensor, /) -> Tensor:
        """As in `keras.ops`, for floats and without that dispatch."""

    def log(self, x: Tensor, /) -> Tensor:
        """As in `keras.ops`, for floats and without that dispatch."""

    def stop_gradient(self, x: Tensor, /) -> Tensor:
        """As in `keras.ops`, without that dispatch."""

    def peak(self, x: Tensor, /) -> Tensor:
        """The maximum along the last axis, which stays as an axis of one, without a gradient."""

    def argmax(self, x: Tensor, /) -> Tensor:
        """The int32 place of the last axis' maximum. Keras' own does not export to ONNX."""

    def vary_seed(self, seed: Tensor, generator: keras.random.SeedGenerator, x: Tensor, /) -> Any:
        """The seed for a step on `x` in Keras' own loop. `seed` was drawn before it."""

    def sum_over_replicas(self, x: Tensor, /) -> Tensor:
        """The sum over the replicas of a distribution strategy, if the code runs in one."""

    def as_metrics_see(self, x: Tensor, /) -> Tensor:
        """The tensor that stands for `x` in the metrics of a training step whose loss saw `x`."""

    def checked(self, x: Tensor, ok: Tensor, message: Callable[[], Sequence[Any]], /) -> Tensor:
        """Returns `x`, raising at run time unless all of `ok` holds, where a graph can."""

    def scan(
        self,
        step: Callable[[Nest, Nest], tuple[Nest, Nest]],
        state: Nest,
        inputs: Nest,
        example_output: Nest,
        variables: Sequence[keras.Variable],
        /,
    ) -> tuple[Nest, Nest]:
        """Runs `step(state, input) -> (state, output)` over axis 0, differentiably.

        `example_output` is the output of one step; `variables` are those it may use.
        """

    def differentiate(
        self,
        function: Callable[[Nest], tuple[Tensor, Nest]],
        inputs: Nest,
        variables: Sequence[keras.Variable],
        /,
    ) -> tuple[Nest, Nest, list[Tensor]]:
        """Runs `function(inputs) -> (loss, result)`.

        Returns the result, and the loss's gradients for `inputs` and for `variables`.
        """

    def staged_with(
        self,
        function: Callable[..., Any],
        variables: Sequence[keras.Variable],
        jit: bool = False,
        /,
    ) -> Callable[..., Any]:
        """Stages a function that reads the current values of `variables`, with no gradient.

        With `jit`, XLA compiles it wherever it can.
        """


class Dynamic(Protocol):
    """Operations whose shapes depend on values. TensorFlow outside XLA and torch have them."""

    def shrinking_scan(
        self,
        step: Callable[[Tensor, Nest], Nest],
        packed: Tensor,
        rows: Tensor,
        state: tuple[Tensor, ...],
        /,
    ) -> tuple[Tensor, list[Tensor]]:
        """Runs `step(x, state) -> state` at step `t` on the first `rows[t]` rows, which never grow.

        `packed` holds each step's `x` end to end. Returns each step's `state[0]` in the same
        way, and the last state of every row.
        """

    def map_pieces(
        self,
        function: Callable[[Tensor, list[Tensor]], list[Tensor]],
        packed: Sequence[Tensor],
        sizes: Sequence[Tensor],
        dtypes: Sequence[str],
        /,
    ) -> list[Tensor]:
        """Cuts each of `packed` along axis 0 into pieces of its `sizes`, of which there are some.

        Calls `function(i, piece i of each)`, and joins the results, of `dtypes`, along axis 0.
        """

    def scatter_rows(self, values: Tensor, rows: Tensor, count: Size, /) -> Tensor:
        """`count` rows of zeros, with `values` at `rows`, which are distinct."""


class Xla(Protocol):
    """What code under XLA needs. It is in `tensorflow_xla.py` and `jax_xla.py`."""

    def shapes_are_static(self) -> bool:
        """Whether XLA will compile the calling code, fixing the size of every buffer."""

    def may_shard(self) -> bool:
        """Whether compiled code may be handed a batch that is split over devices."""

    def by_device(self, on_cpu: Callable[[], Nest], on_gpu: Callable[[], Nest], /) -> Nest:
        """The result of the function for the device on which the graph comes to run."""

    def jit(self, function: Callable[..., Any], /) -> Callable[..., Any]:
        """Compiles `function` with XLA, once for each set of shapes."""

    def program(self, compiled: Callable[..., Any], /, *args: Nest) -> str:
        """The text of the program that a result of `jit` would compile for these arguments."""

    def trace(self, function: Callable[..., Nest], /, *specs: Nest) -> Trace:
        """Traces a function on tensors like these `KerasTensor`s."""

    def given_products(
        self, function: Callable[..., Nest], args: Nest, products: dict[Pair, Tensor], /
    ) -> Nest:
        """`function(*args)`, with these results in place of its `Trace.products`. No gradient."""

    def staged(self, function: Callable[..., Any], /) -> Callable[..., Any]:
        """Makes eager calls of `function` run as a graph, with few traces."""

    def traced_once(self, function: Callable[..., Any], free: Nest, /) -> Callable[..., Any]:
        """Like `staged`, but outside XLA one trace serves all callers and batch sizes.

        `free` says how many leading axes of each argument may vary, or of each of its fields.
        """

    def with_gradient(
        self,
        primal: Callable[..., Nest],
        forward: Callable[..., tuple[Nest, Nest]],
        backward: Callable[..., Nest],
        reference: Callable[..., Nest] | None = None,
        /,
    ) -> Callable[[Nest, Nest], Nest]:
        """Gives `primal(inputs, constants)` a hand-written gradient for `inputs`.

        `forward` returns the same result and what it saved for
        `backward(inputs, constants, saved, d_result)`. A second derivative raises, unless there
        is a `reference` to take it from: the same as `primal`, under autodiff.
        """

    def with_slope(
        self, both: Callable[..., Nest], reference: Callable[..., Tensor], x: Tensor, given: Nest, /
    ) -> Tensor:
        """A number for each row of `x`, where `both(x, given)` returns those and their gradients.

        A graph drops the gradients if nothing uses them. All higher derivatives come from
        `reference`, which returns the same numbers under autodiff. On JAX, forward mode works.
        """

    def vjp(self, function: Callable[..., Nest], args: tuple[Nest, ...], d_result: Nest, /) -> Nest:
        """The gradients for `args` of `function(*args)`, given that of its result."""

    def repeat(self, count: Size, body: Callable[[Tensor, Nest], Nest], carry: Nest, /) -> Nest:
        """Runs `carry = body(i, carry)` for `i` in `range(count)`, with no gradient."""

    def unrolled(
        self,
        body: Callable[[Nest, Nest], tuple[Nest, Nest]],
        carry: Nest,
        inputs: Nest,
        reverse: bool,
    ) -> tuple[Nest, Nest]:
        """Runs `carry, result = body(carry, input)` over axis 0, as code without a loop."""

    def barrier(self, values: Nest, /) -> Nest:
        """The same tensors, as values of which XLA's optimiser knows nothing. XLA only."""

    def take_rows(self, x: Tensor, rows: Tensor, /) -> Tensor:
        """`x[rows]`. Under XLA, and only there, -1 is allowed and gives some row."""

    def set_rows(self, x: Tensor, rows: Tensor, values: Tensor, /) -> Tensor:
        """A copy of `x` with `x[rows] = values`, skipping rows of -1. XLA only."""

    def add_to_rows(self, x: Tensor, rows: Tensor, values: Tensor, /) -> Tensor:
        """A copy of `x` with `x[rows] += values`, summed over repeated rows."""

    def take_block(self, x: Tensor, index: Tensor, /) -> Tensor:
        """`x[index]` under XLA, where plain indexing would recompile for each index."""

    def set_block(self, x: Tensor, index: Tensor, value: Tensor, /) -> Tensor:
        """A copy of `x` with `x[index] = value`. XLA only."""

    def new_store(self, count: Size, shape: Sequence[Size], dtype: str, /) -> Any:
        """Room for `count` blocks. Outside XLA, only those written take memory."""

    def store(self, blocks: Any, index: Tensor, value: Tensor, /) -> Any:
        """Writes block `index` of a `new_store`, and returns the store."""

    def load(self, blocks: Any, index: Tensor, shape: Sequence[Size], dtype: str, /) -> Tensor:
        """Reads block `index` of a `new_store`."""

    def load_all(self, blocks: Any, count: Tensor, shape: Sequence[Size], dtype: str, /) -> Tensor:
        """The first `count` blocks of a `new_store`, stacked. Under XLA the rest follow."""


class Vendor(Protocol):
    """Another library's kernel for a whole recurrent layer."""

    COMPILES: bool
    """Whether a model that calls the kernel may have `jit_compile=True`."""

    SKIPS_PADDING: bool
    """Whether `run` takes empty rows, reads no padding and leaves zeros there."""

    KERAS_PASSES_MASKS: bool
    """Whether a stock layer calls the kernel on a masked batch too."""

    def is_cudnn(self) -> bool:
        """Whether the kernel is cuDNN's, which `"auto"` calls only where stock Keras does."""

    def obstacle(self, cell: Any, /) -> str | None:
        """Why the kernel cannot run one of Keras' three cells here, or None if it can."""

    def run(
        self,
        cell: Any,
        weights: Sequence[Tensor],
        x: Tensor,
        state: Sequence[Tensor],
        lengths: Tensor | None,
        /,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The outputs and the last valid state, which for an empty row may be anything.

        `weights` are in Keras' order and layout. `x` is padded on the right, and `lengths`
        are None if it has no padding.
        """
