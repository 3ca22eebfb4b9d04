"""The JAX backend, with its XLA and its call of cuDNN. `interface.py` documents them."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax

from keras_varlen._backend.interface import (
    Backend,
    Body,
    Factors,
    Outline,
    Variables,
    Vendor,
    Xla,
    no_fallback,
)
from keras_varlen._backend.types import Function, Nest, Pair, Size, Tensor
from keras_varlen._keras import AutocastScope, backend_rnn
from keras_varlen._keras.assumptions import gone


class JaxXla(Xla):
    jit = staticmethod(jax.jit)
    staged = staticmethod(jax.jit)
    barrier = staticmethod(lax.optimization_barrier)

    def shapes_are_static(self) -> bool:
        return True

    def may_shard(self) -> bool:
        return jax.device_count() > 1

    def by_device(self, on_cpu: Function, on_gpu: Function) -> Nest:
        return lax.platform_dependent(cpu=on_cpu, default=on_gpu)

    def traced_once(self, function: Function, free: Nest) -> Function:
        return jax.jit(function)

    def program(self, compiled: Any, *args: Nest) -> str:
        return compiled.lower(*args).as_text()

    def outline(self, function: Function, *specs: Nest) -> Outline:
        specs = keras.tree.map_structure(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), specs)
        traced = jax.make_jaxpr(function)(*specs)
        text, known = str(traced), [c for c in traced.consts if not isinstance(c, jax.core.Tracer)]
        program = b"".join([text.encode(), *(np.asarray(c).tobytes() for c in known)])
        return Outline(
            hashlib.sha256(program).digest(),
            captures=len(known) < len(traced.consts),
            has_effects=bool(traced.effects),
            convolves="conv_general_dilated" in text,
            products=[pair for eqn in traced.eqns if (pair := _factors(eqn, traced.jaxpr))],
        )

    def given_products(self, function: Function, args: Nest, known: dict[Factors, Tensor]) -> Nest:
        traced, results = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr, given, kept = traced.jaxpr, {}, []
        for eqn in jaxpr.eqns:
            if (pair := _factors(eqn, jaxpr)) and pair in known:
                given[eqn.outvars[0]] = known[pair]
            else:
                kept.append(eqn)
        rest = jaxpr.replace(constvars=[*jaxpr.constvars, *given], eqns=kept)
        flat = jax.core.eval_jaxpr(rest, [*traced.consts, *given.values()], *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    def with_gradient(
        self, primal: Function, forward: Function, backward: Function, reference: Any = None
    ) -> Function:
        if reference is not None:
            forward, backward = self._differentiable(forward, backward, reference)

        def forward_rule(inputs: Nest, constants: Nest) -> Pair:
            result, saved = forward(inputs, constants)
            return result, (inputs, constants, saved)

        call = jax.custom_vjp(lambda inputs, constants: primal(inputs, constants))
        call.defvjp(forward_rule, lambda kept, d_result: (backward(*kept, d_result), None))
        return call

    def with_slope(self, both: Function, reference: Function, x: Tensor, given: Nest) -> Tensor:
        def by_autodiff(x: Tensor, given: Nest) -> tuple[Tensor, Tensor]:
            result, pull = jax.vjp(lambda x: reference(x, given), x)
            return result, pull(jnp.ones_like(result))[0]

        def rule(args: Nest, tangents: Nest) -> tuple[Tensor, Tensor]:
            result, slope = pair(*args)
            return result, jnp.sum(slope * tangents[0], tuple(range(1, slope.ndim)))

        # Unlike `custom_vjp`, these keep forward mode.
        pair, call = jax.custom_jvp(both), jax.custom_jvp(lambda x, given: both(x, given)[0])
        pair.defjvp(functools.partial(jax.jvp, by_autodiff))
        call.defjvp(rule)
        return call(x, given)

    def vjp(self, function: Function, args: tuple[Nest, ...], d_result: Nest) -> Nest:
        return jax.vjp(function, *args)[1](d_result)

    def repeat(self, count: Size, body: Function, carry: Nest) -> Nest:
        return lax.fori_loop(0, count, body, carry)

    def unrolled(self, body: Body, carry: Nest, inputs: Nest, reverse: bool) -> Pair:
        return lax.scan(body, carry, inputs, reverse=reverse, unroll=True)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.at[rows].get(mode="clip", wrap_negative_indices=False)

    def set_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return x.at[rows].set(values, mode="drop", wrap_negative_indices=False)

    def add_to_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return x.at[rows].add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    def take_block(self, x: Tensor, index: Tensor) -> Tensor:
        return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)

    def store(self, blocks: Any, index: Tensor, value: Tensor) -> Any:
        return lax.dynamic_update_index_in_dim(
            blocks, value, index, 0, allow_negative_indices=False
        )

    def _differentiable(self, forward: Function, backward: Function, reference: Function) -> Pair:
        """Gives both passes the derivatives of `reference`, as their loops have none."""

        def first(args: Pair, d_result: Nest) -> Nest:
            return self.vjp(lambda x: reference(x, args[1]), args[:1], d_result)[0]

        def second(args: Nest, dd_inputs: Nest) -> Nest:
            inputs, constants, _, d_result = args
            found = self.vjp(lambda x, d: first((x, constants), d), (inputs, d_result), dd_inputs)
            return found[0], None, None, found[1]

        ahead = jax.custom_vjp(lambda inputs, constants: forward(inputs, constants))
        ahead.defvjp(lambda *args: (forward(*args), args), lambda x, d: (first(x, d[0]), None))
        back = jax.custom_vjp(lambda inputs, fixed, saved, d: backward(inputs, fixed, saved, d))
        back.defvjp(lambda *args: (backward(*args), args), second)
        return ahead, back


def _factors(eqn: Any, jaxpr: Any) -> Factors | None:
    """The two arguments of which `eqn` is the plain matrix product, if it is that."""
    plain = {"dimension_numbers": (((1,), (0,)), ((), ())), "precision": None}
    if eqn.primitive is not lax.dot_general_p or any(eqn.params[k] != v for k, v in plain.items()):
        return None
    kinds = {(v.aval.ndim, v.aval.dtype) for v in (*eqn.invars, *eqn.outvars)}
    found = [i for v in eqn.invars for i, argument in enumerate(jaxpr.invars) if v is argument]
    return (found[0], found[1]) if len(found) == 2 and len(kinds) == 1 else None


class JaxCudnn(Vendor):
    """cuDNN's LSTM: through stock Keras' call without lengths, and JAX's own with them."""

    COMPILES = True

    def obstacle(self, cell: Any) -> str | None:
        if jax.default_backend() != "gpu":
            return "cuDNN needs a GPU"
        if not isinstance(cell, keras.layers.LSTMCell) or cell.compute_dtype != "float32":
            return "JAX calls cuDNN only for an LSTM in float32"
        if jax.device_count() > 1 and keras.distribution.distribution() is not None:
            return "JAX cannot split a call of cuDNN over devices"
        if found := super().obstacle(cell):
            return found
        if not backend_rnn("cudnn_ok")(cell.activation, cell.recurrent_activation, False):
            return f"Keras {keras.__version__} does not call cuDNN on JAX"
        return None

    def run(self, cell: Any, weights: Nest, x: Tensor, state: Nest, lengths: Tensor) -> Pair:
        if lengths is None:
            activations = cell.activation, cell.recurrent_activation
            with no_fallback(cell):
                return backend_rnn("lstm")(x, *state, None, *weights, *activations, True)[1:]

        from jax.experimental import rnn

        kernel, recurrent, bias = weights
        flat = jnp.concatenate([kernel.T.ravel(), recurrent.T.ravel(), bias, jnp.zeros_like(bias)])
        sizes = {"input_size": kernel.shape[0], "hidden_size": cell.units, "num_layers": 1}
        outputs, h, c = rnn.lstm(
            x, *(s[None] for s in state), flat, lengths, dropout=0.0, bidirectional=False, **sizes
        )
        return outputs, (h[0], c[0])


class Jax(Backend):
    COMPILES_EAGER_OPS = True
    LOSES_METRIC_MASKS = True
    xla, vendor = JaxXla(), JaxCudnn()

    expand_dims = staticmethod(jnp.expand_dims)
    exp = staticmethod(jnp.exp)
    log = staticmethod(jnp.log)
    stop_gradient = staticmethod(lax.stop_gradient)
    where = staticmethod(jnp.where)
    pad = staticmethod(jnp.pad)

    def on_accelerator(self) -> bool:
        return jax.default_backend() != "cpu"

    def rounds_matmuls(self) -> bool:
        is_precise = jax.config.jax_default_matmul_precision in ("highest", "float32")
        return self.on_accelerator() and not is_precise

    def from_numpy(self, array: np.ndarray) -> Tensor:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype != array.dtype and dtype.kind in "iu" and (array.astype(dtype) != array).any():
            raise ValueError(
                f"JAX would wrap the {array.dtype} value "
                f"{array[array.astype(dtype) != array].flat[0]} to {dtype}. "
                "Set JAX_ENABLE_X64=1 to keep 64-bit integers."
            )
        return jnp.asarray(array, dtype)

    def is_concrete(self, x: Tensor) -> bool:
        return not isinstance(x, jax.core.Tracer)

    def take_steps(self, x: Tensor, steps: Tensor) -> Tensor:
        return jax.vmap(lambda row, own: row[own])(x, steps)  # XLA then knows that rows stay apart.

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return jnp.asarray(x)[rows]

    def scatter_rows(self, values: Tensor, rows: Tensor, count: Size) -> Tensor:
        return jnp.zeros((count, *values.shape[1:]), values.dtype).at[rows].set(values)

    def peak(self, x: Tensor) -> Tensor:
        return lax.stop_gradient(x).max(-1, keepdims=True)

    def argmax(self, x: Tensor) -> Tensor:
        return jnp.argmax(x, -1).astype("int32")

    def seeds_in_loop(self, generator: keras.random.SeedGenerator) -> Callable[[], Any]:
        # That loop carries no seed, so a ref counts its draws. One of integers breaks `jax.grad`.
        seed, draws = generator.next(), jax.new_ref(jnp.zeros((), "float32"))

        def draw() -> Tensor:
            draws[...] += 1
            return jax.random.fold_in(seed, lax.stop_gradient(draws[...]).astype("uint32"))

        return draw

    def as_metrics_see(self, x: Tensor) -> Tensor:
        # Keras computes metrics outside `jax.grad`, on the value within this tracer.
        _check_tracers()
        return getattr(x, "primal", x)

    def scan(self, step: Body, state: Nest, inputs: Nest, like: Nest, variables: Variables) -> Pair:
        # Variables that a step changes, seeds above all, must travel in the carry:
        # otherwise every step would draw the same random numbers.
        current = [(v, self.read(v)) for v in variables]
        changing = [v for v in variables if not v.trainable]

        def body(carry: Nest, step_input: Nest) -> Pair:
            state, values = carry
            with AutocastScope(None):  # Else Keras rounds the values to the caller's compute dtype.
                scope = keras.StatelessScope([*current, *zip(changing, values, strict=True)])
            with scope:
                state, output = step(state, step_input)
            return (state, list(map(scope.get_current_value, changing))), output

        (state, values), outputs = lax.scan(body, (state, list(map(self.read, changing))), inputs)
        for variable, value in zip(changing, values, strict=True):
            variable.assign(value)
        return state, outputs

    def differentiate(self, function: Function, inputs: Nest, variables: Variables) -> Nest:
        gradient = jax.grad(_pure(function, variables), argnums=(1, 0), has_aux=True)
        gradients, result = gradient([v.value for v in variables], inputs)
        return result, *gradients

    def staged_with(self, function: Function, variables: Variables, jit: bool = False) -> Function:
        compiled = jax.jit(_pure(function, variables))
        return lambda *args: compiled([v.value for v in variables], *args)


def _pure(function: Function, variables: Variables) -> Function:
    """`function`, with the values of the variables as its first argument."""

    def pure(values: list[Tensor], *args: Nest) -> Nest:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*args)

    return pure


@functools.cache
def _check_tracers() -> None:
    def probe(x: Tensor) -> Tensor:
        if not hasattr(x, "primal"):
            raise gone("primal", "hand a mask to the metrics", f"JAX {jax.__version__}")
        return x

    jax.eval_shape(jax.grad(probe), 0.0)


native = Jax()
