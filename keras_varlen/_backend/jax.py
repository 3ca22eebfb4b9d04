"""Backend primitives on JAX. `protocols.py` documents them."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax
from keras.src.backend.common import AutocastScope
from keras.src.backend.common.masking import set_keras_mask

from keras_varlen._backend.assumptions import gone
from keras_varlen._backend.protocols import Function, Trace
from keras_varlen._backend.types import Nest, Size, Tensor

FREES_PROGRAMS = True
CHANGES_IN_PLACE = False
COMPILES_EAGER_OPS = True
LOSES_METRIC_MASKS = True


def xla_obstacle() -> str | None:
    return None


def rounds_matmuls() -> bool:
    return on_accelerator() and jax.config.jax_default_matmul_precision not in (
        "highest",
        "float32",
    )


def no_autograph(function: Function) -> Function:
    return function


def eagerly() -> AbstractContextManager[Any]:
    return jax.ensure_compile_time_eval()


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


def vary_seed(seed: Tensor, generator: keras.random.SeedGenerator, x: Tensor) -> Any:
    # That loop carries no seed and no counter, so only `x` tells its steps apart.
    bits = lax.bitcast_convert_type(lax.stop_gradient(x).astype("float32"), "uint32")
    return seed + jnp.sum(bits)


def shapes_are_static() -> bool:
    return True


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def may_shard() -> bool:
    return jax.device_count() > 1


def by_device(on_cpu: Callable[[], Nest], on_gpu: Callable[[], Nest]) -> Nest:
    return lax.platform_dependent(cpu=on_cpu, default=on_gpu)


def sum_over_replicas(x: Tensor) -> Tensor:
    return x  # A sharded array already stands for the whole batch.


def keep_mask_for_metrics(y_pred: Tensor, mask: Tensor) -> None:
    # Keras computes metrics outside `jax.grad`, on the value within this tracer.
    _check_tracers()
    set_keras_mask(getattr(y_pred, "primal", y_pred), mask)


@functools.cache
def _check_tracers() -> None:
    def probe(x: Tensor) -> Tensor:
        if not hasattr(x, "primal"):
            raise gone("primal", "hand a mask to the metrics", f"JAX {jax.__version__}")
        return x

    jax.eval_shape(jax.grad(probe), 0.0)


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
        with keras.StatelessScope(current + carried) as scope:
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


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function)


def program(compiled: Any, *args: Nest) -> str:
    return compiled.lower(*args).as_text()


def trace(function: Callable[..., Nest], *specs: Nest) -> Trace:
    specs = keras.tree.map_structure(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), specs)
    traced = jax.make_jaxpr(function)(*specs)
    text, known = str(traced), [c for c in traced.consts if is_concrete(c)]
    return Trace(
        hashlib.sha256(
            b"".join([text.encode(), *(np.asarray(c).tobytes() for c in known)])
        ).digest(),
        captures=len(known) < len(traced.consts),
        has_effects=bool(traced.effects),
        convolves="conv_general_dilated" in text,
    )


staged = jax.jit


def staged_with(
    function: Callable[..., Any], variables: Sequence[keras.Variable]
) -> Callable[..., Any]:
    @jax.jit
    def pure(values: list[Tensor], *args: Nest) -> Nest:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*args)

    return lambda *args: pure([v.value for v in variables], *args)


def with_gradient(
    primal: Callable[..., Nest],
    forward: Callable[..., tuple[Nest, Nest]],
    backward: Callable[..., Nest],
    reference: Callable[..., Nest] | None = None,
) -> Callable[[Nest, Nest], Nest]:
    if reference is not None:
        forward, backward = _differentiable(forward, backward, reference)

    def forward_rule(inputs: Nest, constants: Nest) -> tuple[Nest, Nest]:
        result, saved = forward(inputs, constants)
        return result, (inputs, constants, saved)

    call = jax.custom_vjp(lambda inputs, constants: primal(inputs, constants))
    call.defvjp(forward_rule, lambda kept, d_result: (backward(*kept, d_result), None))
    return call


def _differentiable(
    forward: Callable[..., Nest], backward: Callable[..., Nest], reference: Callable[..., Nest]
) -> tuple[Callable[..., Nest], Callable[..., Nest]]:
    """Gives both passes the derivatives of `reference`, as their loops have none."""

    def first(inputs: Nest, constants: Nest, d_result: Nest) -> Nest:
        return vjp(lambda x: reference(x, constants), (inputs,), d_result)[0]

    def second(args: Nest, dd_inputs: Nest) -> Nest:
        inputs, constants, _, d_result = args
        found = vjp(lambda x, d: first(x, constants, d), (inputs, d_result), dd_inputs)
        return found[0], None, None, found[1]

    ahead = jax.custom_vjp(lambda inputs, constants: forward(inputs, constants))
    ahead.defvjp(lambda *args: (forward(*args), args), lambda args, d: (first(*args, d[0]), None))
    back = jax.custom_vjp(lambda inputs, constants, saved, d: backward(inputs, constants, saved, d))
    back.defvjp(lambda *args: (backward(*args), args), second)
    return ahead, back


def vjp(function: Callable[..., Nest], args: tuple[Nest, ...], d_result: Nest) -> Nest:
    return jax.vjp(function, *args)[1](d_result)


def repeat(count: Size, body: Callable[[Tensor, Nest], Nest], carry: Nest) -> Nest:
    return lax.fori_loop(0, count, body, carry)


def barrier(x: Tensor) -> Tensor:
    return lax.optimization_barrier(x)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x.at[rows].get(mode="clip", wrap_negative_indices=False)


def set_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return x.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def add_to_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return x.at[rows].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def take_block(x: Tensor, index: Tensor) -> Tensor:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def set_block(x: Tensor, index: Tensor, value: Tensor) -> Tensor:
    return lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)


def new_store(count: Size, shape: Sequence[Size], dtype: str) -> Any:
    return jnp.zeros((count, *shape), dtype)


store = set_block


def load(blocks: Any, index: Tensor, shape: Sequence[Size], dtype: str) -> Tensor:
    return take_block(blocks, index)


def load_all(blocks: Any, count: Tensor, shape: Sequence[Size], dtype: str) -> Tensor:
    return blocks


def new_sink(count: Size, shape: Sequence[Size], rows: Size, dtype: str) -> Any:
    return jnp.zeros((rows, shape[1]), dtype)


def put(sink: Any, index: Tensor, rows: Tensor, block: Tensor) -> Any:
    return add_to_rows(sink, rows, block)


def drain(sink: Any, rows: Tensor, count: Tensor, shape: Sequence[Size], dtype: str) -> Tensor:
    return sink


def read(variable: keras.Variable) -> Tensor:
    with AutocastScope(None):
        return variable.value
