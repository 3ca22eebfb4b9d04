"""A jaxpr as a program. `__init__.py` documents the functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from keras_varlen._backend.programs import values
from keras_varlen._backend.programs.values import Sizes, Value
from keras_varlen._backend.types import Tensor

_KINDS = {"add": "add", "sub": "add", "convert_element_type": "copy", "neg": "copy"}
_KINDS |= {"and": "product", "mul": "product", "div": "quotient", "eq": "equal", "ne": "equal"}
_ELEMENTWISE = """
    abs acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp complex conj
    cos cosh digamma erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le
    lgamma log log1p logistic lt max min nextafter not or pow real reduce_precision rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    tan tanh xor
""".split()  # noqa: SIM905
_CALLS = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"


def trace(function: Callable[[], Sequence[Tensor]]) -> list[Value]:
    return _walk(jax.make_jaxpr(function)(), [])


def blank(shape: Sequence[int], dtype: str) -> Tensor:
    return jnp.zeros(shape, "int32" if dtype == "string" else jax.dtypes.canonicalize_dtype(dtype))


seed = blank


def _walk(closed: Any, given: list[Value]) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", [])
    found = dict(zip(jaxpr.invars, given, strict=True))
    found.update(zip(jaxpr.constvars, map(_captured, constants), strict=True))

    def value(x: Any) -> Value:
        return values.constant(x.val) if isinstance(x, Literal) else found[x]

    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        operands = list(map(value, equation.invars))
        if name in _CALLS:
            results = _walk(settings.get("jaxpr") or settings["call_jaxpr"], operands)
        else:
            results = [
                _rule(name, index, y.aval.shape, operands, settings)
                or values.opaque(name, y.aval.shape, operands)
                for index, y in enumerate(equation.outvars)
            ]
        found.update(zip(equation.outvars, results, strict=True))
    return list(map(value, jaxpr.outvars))


def _captured(x: Any) -> Value:
    if isinstance(x, jax.core.Tracer) or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return Value("captured", x.shape)
    return values.constant(x)


def _rule(
    name: str, index: int, shape: Sizes, operands: list[Value], settings: dict[str, Any]
) -> Value | None:
    x, rank = operands[0] if operands else Value("", []), len(shape)
    if name in _KINDS or name in _ELEMENTWISE:
        return values.elementwise(name, shape, operands, _KINDS.get(name, ""), settings.get("y"))
    match name:
        case "copy" | "stop_gradient" | "device_put" | "sharding_constraint" | "name":
            return operands[index]
        case "bitcast_convert_type" if rank == len(x.shape):
            return values.elementwise(name, shape, operands)
        case "reshape" | "squeeze" if name == "squeeze" or settings["dimensions"] is None:
            return values.reshaped(shape, x)
        case "broadcast_in_dim":
            return values.broadcast(shape, x, settings["broadcast_dimensions"])
        case "tile":
            return values.tiled(shape, x)
        case "transpose":
            return values.transposed(x, settings["permutation"])
        case "iota":
            axis = settings["dimension"]
            return values.broadcast(shape, values.counting(shape[axis]), [axis])
        case "random_bits":
            return values.noise(shape, operands)
        case "concatenate" | "stack":
            return values.joined(
                shape, operands, settings["axis" if name == "stack" else "dimension"]
            )
        case "split":
            return values.part(shape, x, settings["axis"], sum(settings["sizes"][:index]))
        case "unstack":
            return values.part(shape, x, settings["axis"], index)
        case "slice":
            strides = settings["strides"] or [1] * rank
            return values.sliced(shape, x, settings["start_indices"], strides)
        case "dynamic_slice":
            return _dynamic_slice(shape, x, operands[1:])
        case "pad" if not any(between for *_, between in settings["padding_config"]):
            return values.padded(
                shape, x, [n for n, *_ in settings["padding_config"]], operands[1:]
            )
        case "cumsum" | "cumprod" | "cummax" | "cummin" | "cumlogsumexp":
            return values.accumulated(name, x, settings["axis"], settings["reverse"])
        case "rev":
            return values.along(name, shape, operands, settings["dimensions"])
        case "sort":
            return values.along(name, shape, operands, [settings["dimension"]])
        case "top_k":
            return values.along(name, shape, operands, [settings.get("axis", -1)])
        case "fft":
            return values.along(name, shape, operands, range(-len(settings["fft_lengths"]), 0))
        case "dot_general":
            return _product(shape, operands, *settings["dimension_numbers"])
        case "gather":
            return _gathered(shape, operands, settings)
        case "conv_general_dilated" if set(settings["lhs_dilation"]) == {1}:
            return _convolved(shape, operands, settings)
        case "reduce_window_sum" | "reduce_window_max" if set(settings["base_dilation"]) == {1}:
            keys = "window_dimensions", "window_dilation", "window_strides", "padding"
            windows = _windows(range(rank), *map(settings.get, keys))
            return values.windowed(name, shape, operands, windows)
        case _ if name.startswith(("reduce_", "arg")) and "axes" in settings:
            kind = "sum" if name == "reduce_sum" else ""
            return values.along(name, shape, operands, settings["axes"], kind)
    return None


def _dynamic_slice(shape: Sizes, x: Value, starts: list[Value]) -> Value:
    if all(each.kind == "constant" for each in starts):
        ends = zip(starts, x.shape, shape, strict=True)
        clamped = [min(max(int(start.detail), 0), n - size) for start, n, size in ends]
        return values.sliced(shape, x, clamped, [1] * len(shape))
    cut = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return values.along("dynamic_slice", shape, [x, *(starts[axis] for axis in cut)], cut)


def _product(shape: Sizes, operands: list[Value], summed: Any, shared: Any) -> Value:
    labels = [
        [own.index(axis) if axis in own else (side, axis) for axis in range(len(x.shape))]
        for side, (x, own) in enumerate(zip(operands, shared, strict=True))
    ]
    free = [
        (side, axis)
        for side, x in enumerate(operands)
        for axis in range(len(x.shape))
        if axis not in (*summed[side], *shared[side])
    ]
    return values.labelled("matmul", shape, operands, labels, [*range(len(shared[0])), *free])


def _gathered(shape: Sizes, operands: list[Value], settings: dict[str, Any]) -> Value:
    axes, x = settings["dimension_numbers"], operands[0]
    picks = [axis for axis in range(len(shape)) if axis not in axes.offset_dims]
    pairs = zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True)
    routes = {own: picks[theirs] for own, theirs in pairs}
    sliced = [a for a in range(len(x.shape)) if a not in (*axes.collapsed_slice_dims, *routes)]
    for own, axis in zip(sliced, axes.offset_dims, strict=True):
        if shape[axis] == x.shape[own]:
            routes[own] = axis
    return Value(
        "gather", shape, operands, [[*map(routes.get, range(len(x.shape)))], [*picks, None]]
    )


def _convolved(shape: Sizes, operands: list[Value], settings: dict[str, Any]) -> Value | None:
    own, kernel, result = settings["dimension_numbers"]
    if own != result or settings["batch_group_count"] != 1:
        return None
    sizes = [operands[1].shape[axis] for axis in kernel[2:]]
    keys = "rhs_dilation", "window_strides", "padding"
    windows = _windows(own[2:], sizes, *map(settings.get, keys))
    return values.windowed("convolution", shape, operands, windows, features=own[1])


def _windows(*columns: Any) -> list[tuple[int, int, int, int]]:
    return [
        (axis, (size - 1) * gap + 1, stride, lead)
        for axis, size, gap, stride, (lead, _) in zip(*columns, strict=True)
    ]
