"""A jaxpr as a program. `__init__.py` documents the functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from keras_varlen._backend.programs import values
from keras_varlen._backend.programs.values import Program, Sizes, Value
from keras_varlen._backend.types import Tensor

_ELEMENTWISE = """
    add add_any and convert_element_type div eq mul ne neg sub
    abs acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil complex conj
    cos cosh digamma erf erf_inv erfc exp exp2 expm1 floor ge gt imag is_finite le
    lgamma log log1p logistic lt max min nextafter not or pow real reduce_precision rem round
    rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    tan tanh xor
""".split()  # noqa: SIM905
_OWN_GRADIENTS = "custom_jvp_call", "custom_vjp_call"
_CALLS = "jit", "closed_call", "remat2", "checkpoint", *_OWN_GRADIENTS
_READS = "get", "debug_callback", "debug_print"  # Effects that change nothing
# The shapes and the routes of a value hold these settings already.
_SIZES = "shape", "new_sizes", "limit_indices", "slice_sizes", "sizes", "reps"


def trace(function: Callable[[], Sequence[Tensor]], gradients: bool) -> Program:
    program = Program([], [], [])
    return program._replace(outputs=_walk(jax.make_jaxpr(function)(), [], program, gradients))


def blank(shape: Sequence[int], dtype: str) -> Tensor:
    dtype = "int32" if dtype == "string" else jax.dtypes.canonicalize_dtype(dtype)
    return jax.lax.squeeze(jnp.zeros((1, *shape), dtype), [0])  # A scalar would be a literal 0.


seed = blank


def _walk(closed: Any, given: list[Value], program: Program, gradients: bool) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", [])
    found = dict(zip(jaxpr.invars, given, strict=True))
    found.update(zip(jaxpr.constvars, map(_captured, constants), strict=True))

    def value(x: Any) -> Value:
        return values.constant(x.val) if isinstance(x, Literal) else found[x]

    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        operands = list(map(value, equation.invars))
        if name in _CALLS:
            inner = settings.get("jaxpr") or settings["call_jaxpr"]
            results = _walk(inner, operands, program, gradients)
            if gradients and name in _OWN_GRADIENTS:
                program.gradients.extend(_backward(equation, operands))
        else:
            program.writes.extend(operands if equation.effects and name not in _READS else ())
            results = [_result(equation, index, operands) for index in range(len(equation.outvars))]
        found.update(zip(equation.outvars, results, strict=True))
    return list(map(value, jaxpr.outvars))


def _backward(equation: Any, operands: list[Value]) -> list[Value]:
    """What an operation's own gradient gives for its operands."""

    def forward(*given: Tensor) -> list[Tensor]:
        results = jax.core.eval_jaxpr(alone, [], *given)
        return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

    places = [index for index, x in enumerate(equation.invars) if not isinstance(x, Literal)]
    inputs = [equation.invars[index] for index in places]
    nameless = jax.make_jaxpr(lambda: ())().jaxpr.debug_info.with_unknown_names()
    alone = Jaxpr([], inputs, equation.outvars, [equation], equation.effects, nameless)
    given = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in inputs]
    arriving = jax.eval_shape(forward, *given)
    closed = jax.make_jaxpr(lambda x, d: jax.vjp(forward, *x)[1](d))(given, arriving)
    known = [*(operands[index] for index in places), *(values.gradient(d.shape) for d in arriving)]
    return _walk(closed, known, Program([], [], []), False)


def _captured(x: Any) -> Value:
    is_array = hasattr(x, "__array__") and not isinstance(x, jax.core.Tracer)
    is_known = is_array and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return values.constant(x) if is_known else Value("captured", x.shape)


def _result(equation: Any, index: int, operands: list[Value]) -> Value:
    name, settings, y = equation.primitive.name, equation.params, equation.outvars[index].aval
    if name in ("copy", "stop_gradient", "device_put", "sharding_constraint", "name"):
        return operands[index]
    found = _rule(name, index, y.shape, operands, settings)
    if found is None:
        found = values.opaque(name, y.shape, operands)
    else:
        settings = {key: each for key, each in settings.items() if key not in _SIZES}
    if not any(found is x for x in operands):
        found.settings, found.dtype = {k: str(v) for k, v in settings.items()}, str(y.dtype)
    return found


def _rule(
    name: str, index: int, shape: Sizes, operands: list[Value], settings: dict[str, Any]
) -> Value | None:
    x, rank = operands[0] if operands else Value("", []), len(shape)
    axis = settings.get("axis", settings.get("dimension", -1))
    match name:
        case _ if name in _ELEMENTWISE or (name == "bitcast_convert_type" and rank == len(x.shape)):
            return values.elementwise(name, shape, operands)
        case "select_n" if len(operands) == 3:
            return values.elementwise("where", shape, [x, operands[2], operands[1]])
        case "clamp":
            return values.clipped(shape, operands[1], x, operands[2])
        case "integer_pow":
            return values.elementwise("pow", shape, [x, values.constant(settings["y"])])
        case "reshape" | "squeeze" if name == "squeeze" or settings["dimensions"] is None:
            return values.reshaped(shape, x)
        case "broadcast_in_dim":
            return values.broadcast(shape, x, settings["broadcast_dimensions"])
        case "tile":
            return values.tiled(shape, x)
        case "transpose":
            return values.transposed(x, settings["permutation"])
        case "iota":
            return values.broadcast(shape, values.counting(shape[axis]), [axis])
        case "random_bits":
            return values.noise(shape, operands)
        case "concatenate" | "stack":
            return values.joined(shape, operands, axis)
        case "split" | "unstack":
            start = sum(settings["sizes"][:index]) if name == "split" else index
            return values.part(shape, x, axis, start)
        case "slice":
            strides = settings["strides"] or [1] * rank
            return values.sliced(shape, x, settings["start_indices"], strides)
        case "dynamic_slice":
            return _dynamic_slice(shape, x, operands[1:])
        case "pad" if not any(between for *_, between in settings["padding_config"]):
            before = [n for n, *_ in settings["padding_config"]]
            return values.padded(shape, x, before, operands[1:])
        case "cumsum" | "cumprod" | "cummax" | "cummin" | "cumlogsumexp":
            return values.accumulated(name, x, axis, settings["reverse"])
        case "rev" | "sort" | "top_k":
            return values.along(name, shape, operands, settings.get("dimensions", [axis]))
        case "fft":
            return values.along(name, shape, operands, range(-len(settings["fft_lengths"]), 0))
        case "dot_general":
            return _product(shape, operands, *settings["dimension_numbers"])
        case "gather":
            return _gathered(shape, operands, settings)
        case "conv_general_dilated" if set(settings["lhs_dilation"]) == {1}:
            return _convolved(shape, operands, settings)
        case "reduce_window_sum" | "reduce_window_max" if set(settings["base_dilation"]) == {1}:
            keys = "window_dimensions", "window_dilation", "window_strides"
            windows = range(rank), *map(settings.get, keys), [n for n, _ in settings["padding"]]
            return values.windowed(name, shape, operands, windows)
        case _ if name.startswith(("reduce_", "arg")) and "axes" in settings:
            return values.along(name, shape, operands, settings["axes"])
    return None


def _dynamic_slice(shape: Sizes, x: Value, starts: list[Value]) -> Value:
    if all(each.kind == "constant" for each in starts):
        ends = zip(starts, x.shape, shape, strict=True)
        clamped = [min(max(int(start.detail), 0), n - size) for start, n, size in ends]
        return values.sliced(shape, x, clamped, [1] * len(shape))
    cut = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return values.along("dynamic_slice", shape, [x, *(starts[axis] for axis in cut)], cut)


def _product(shape: Sizes, operands: list[Value], summed: Any, shared: Any) -> Value:
    paired = [(*own, *gone) for own, gone in zip(shared, summed, strict=True)]
    labels = [
        [own.index(axis) if axis in own else (side, axis) for axis in range(len(x.shape))]
        for side, (x, own) in enumerate(zip(operands, paired, strict=True))
    ]
    free = [label for own in labels for label in own if isinstance(label, tuple)]
    return values.labelled("matmul", shape, operands, labels, [*range(len(shared[0])), *free])


def _gathered(shape: Sizes, operands: list[Value], settings: dict[str, Any]) -> Value:
    axes, (x, indices) = settings["dimension_numbers"], operands
    is_pair = axes.start_index_map == (0, 1) and indices.kind == "join"
    if is_pair and (found := values.picked(shape, x, indices.operands)):
        return found
    picks = [axis for axis in range(len(shape)) if axis not in axes.offset_dims]
    pairs = zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True)
    routes = {own: picks[theirs] for own, theirs in pairs}
    sliced = [a for a in range(len(x.shape)) if a not in (*axes.collapsed_slice_dims, *routes)]
    for own, axis in zip(sliced, axes.offset_dims, strict=True):
        if shape[axis] == x.shape[own]:
            routes[own] = axis
    kept = [[*map(routes.get, range(len(x.shape)))], [*picks, None]]
    is_pointwise = all(settings["slice_sizes"][axis] == 1 for axis in sliced if axis not in routes)
    return Value("gather", shape, operands, kept, op="gather" * is_pointwise)


def _convolved(shape: Sizes, operands: list[Value], settings: dict[str, Any]) -> Value | None:
    own, kernel, result = settings["dimension_numbers"]
    if own != result or settings["batch_group_count"] != 1:
        return None
    sizes = [operands[1].shape[axis] for axis in kernel[2:]]
    leads = [n for n, _ in settings["padding"]]
    windows = own[2:], sizes, settings["rhs_dilation"], settings["window_strides"], leads
    return values.windowed("convolution", shape, operands, windows, features=own[1])
