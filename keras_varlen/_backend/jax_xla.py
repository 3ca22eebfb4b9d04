"""What compiled code needs on JAX. `interface.py` documents it."""

import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax

from keras_varlen._backend.interface import Body, Factors, Outline, Xla
from keras_varlen._backend.types import Function, Nest, Pair, Size, Tensor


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
