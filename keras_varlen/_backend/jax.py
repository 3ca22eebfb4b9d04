"""Backend primitives on JAX. `protocols.py` documents them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax

from keras_varlen._backend.jax_xla import shapes_are_static as shapes_are_static
from keras_varlen._backend.protocols import Function
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import AutocastScope
from keras_varlen._keras.assumptions import gone

FREES_PROGRAMS = True
CHANGES_IN_PLACE = False
COMPILES_EAGER_OPS = True
LOSES_METRIC_MASKS = True


def xla_obstacle() -> str | None:
    return None


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def rounds_matmuls() -> bool:
    return on_accelerator() and jax.config.jax_default_matmul_precision not in (
        "highest",
        "float32",
    )


def no_autograph(function: Function) -> Function:
    return function


def from_strings(array: np.ndarray) -> Tensor:
    return array


def is_concrete(x: Tensor) -> bool:
    return not isinstance(x, jax.core.Tracer)


def is_ragged(x: Any) -> bool:
    return False


def would_compile_ragged() -> bool:
    return False


def to_dense(ragged: Tensor) -> Tensor:
    raise TypeError("Ragged input needs the TensorFlow backend.")


def to_ragged(x: Tensor, lengths: Tensor) -> Tensor:
    raise TypeError("A model with ragged inputs needs the TensorFlow backend.")


where = jnp.where
pad = jnp.pad
expand_dims = jnp.expand_dims
exp = jnp.exp
log = jnp.log
stop_gradient = lax.stop_gradient


def from_numpy(array: np.ndarray) -> Tensor:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and dtype.kind in "iu" and (array.astype(dtype) != array).any():
        raise ValueError(
            f"JAX would wrap the {array.dtype} value "
            f"{array[array.astype(dtype) != array].flat[0]} to {dtype}. "
            "Set JAX_ENABLE_X64=1 to keep 64-bit integers."
        )
    return jnp.asarray(array, dtype)


def take_steps(x: Tensor, steps: Tensor) -> Tensor:
    return jax.vmap(lambda row, own: row[own])(x, steps)  # XLA then knows that rows stay apart.


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    return jnp.asarray(x)[rows]


def peak(x: Tensor) -> Tensor:
    return lax.stop_gradient(x).max(-1, keepdims=True)


def argmax(x: Tensor) -> Tensor:
    return jnp.argmax(x, -1).astype("int32")


def vary_seed(seed: Tensor, generator: keras.random.SeedGenerator, x: Tensor) -> Any:
    # That loop carries no seed and no counter, so only `x` tells its steps apart.
    bits = lax.bitcast_convert_type(lax.stop_gradient(x).astype("float32"), "uint32")
    return seed + jnp.sum(bits)


def sum_over_replicas(x: Tensor) -> Tensor:
    return x  # A sharded array already stands for the whole batch.


def as_metrics_see(x: Tensor) -> Tensor:
    # Keras computes metrics outside `jax.grad`, on the value within this tracer.
    _check_tracers()
    return getattr(x, "primal", x)


@functools.cache
def _check_tracers() -> None:
    def probe(x: Tensor) -> Tensor:
        if not hasattr(x, "primal"):
            raise gone("primal", "hand a mask to the metrics", f"JAX {jax.__version__}")
        return x

    jax.eval_shape(jax.grad(probe), 0.0)


def map_pieces(
    function: Callable[[Tensor, list[Tensor]], list[Tensor]],
    packed: Sequence[Tensor],
    sizes: Sequence[Tensor],
    dtypes: Sequence[str],
) -> list[Tensor]:
    pieces = [
        jnp.split(x, np.cumsum(n)[:-1]) for x, n in zip(packed, map(np.array, sizes), strict=True)
    ]
    results = [function(index, list(each)) for index, each in enumerate(zip(*pieces, strict=True))]
    return [jnp.concatenate(each) for each in zip(*results, strict=True)]


def scatter_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    return jnp.zeros((count, *values.shape[1:]), values.dtype).at[rows].set(values)


def checked(x: Tensor, ok: Tensor, message: Callable[[], Sequence[Any]]) -> Tensor:
    return x


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]],
    state: Nest,
    inputs: Nest,
    example_output: Nest,
    variables: Sequence[keras.Variable],
) -> tuple[Nest, Nest]:
    # Variables that a step changes, seeds above all, must travel in the carry:
    # otherwise every step would draw the same random numbers.
    with AutocastScope(None):
        current = [(v, v.value) for v in variables]
    changing = [(v, value) for v, value in current if not v.trainable]

    def body(carry: Nest, step_input: Nest) -> tuple[Nest, Nest]:
        state, values = carry
        carried = [(v, value) for (v, _), value in zip(changing, values, strict=True)]
        with AutocastScope(None):  # Else Keras rounds the values to the caller's compute dtype.
            scope = keras.StatelessScope(current + carried)
        with scope:
            state, output = step(state, step_input)
        return (state, [scope.get_current_value(v) for v, _ in changing]), output

    start = state, [value for _, value in changing]
    (state, values), outputs = lax.scan(body, start, inputs)
    for (variable, _), value in zip(changing, values, strict=True):
        variable.assign(value)
    return state, outputs


def differentiate(
    function: Callable[[Nest], tuple[Tensor, Nest]],
    inputs: Nest,
    variables: Sequence[keras.Variable],
) -> tuple[Nest, Nest, list[Tensor]]:
    def pure(inputs: Nest, values: list[Tensor]) -> tuple[Tensor, Nest]:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(inputs)

    values = [v.value for v in variables]
    gradients, result = jax.grad(pure, argnums=(0, 1), has_aux=True)(inputs, values)
    return result, *gradients


def staged_with(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool = False
) -> Callable[..., Any]:
    @jax.jit
    def pure(values: list[Tensor], *args: Nest) -> Nest:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*args)

    return lambda *args: pure([v.value for v in variables], *args)


def read(variable: keras.Variable) -> Tensor:
    with AutocastScope(None):
        return variable.value
