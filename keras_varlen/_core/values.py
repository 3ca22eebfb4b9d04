"""Converts, sums and compares host values and tensors, and never loses a value silently."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core import limits


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def is_float(dtype: Any) -> bool:
    return "float" in str(dtype)  # NumPy does not count bfloat16 as floating.


def sizes_agree(a: Iterable[Size], b: Iterable[Size]) -> bool:
    """Whether two shapes are equal on the leading axes whose sizes both of them know."""
    pairs = zip(a, b, strict=False)
    return all(m == n for m, n in pairs if isinstance(m, int) and isinstance(n, int))


def is_traced(x: Any) -> bool:
    """Whether `x` is a tensor whose values cannot be read yet."""
    if isinstance(x, keras.KerasTensor):
        return True
    return bool(ops.is_tensor(x)) and not native.is_concrete(x)


def is_tensor(x: Any) -> bool:
    """`ops.is_tensor`, without the microseconds that it takes on each host value."""
    return type(x) not in (int, float, str, list, tuple, np.ndarray) and ops.is_tensor(x)


def to_numpy(x: Any) -> np.ndarray:
    return ops.convert_to_numpy(x) if is_tensor(x) else np.asarray(x)


def host(x: Tensor | None) -> Tensor:
    """A tensor in NumPy, with 16-bit floats widened so that they can be compared."""
    if x is None:
        return None
    return ops.convert_to_numpy(ops.cast(x, "float32") if "float16" in str(x.dtype) else x)


def to_tensor(x: Any) -> Tensor:
    if isinstance(x, np.ndarray):
        return native.from_numpy(x)
    if isinstance(x, list | tuple) and np.asarray(x).dtype.kind in "iu":
        return native.from_numpy(np.asarray(x))
    return ops.convert_to_tensor(x)


def graph_argument(x: Any, name: str) -> Tensor:
    """`x` in a form that a functional model can hold as an argument of an operation."""
    if isinstance(x, keras.Variable):
        raise TypeError(
            f"`{name}` is a variable, which a functional model would freeze or lose track of "
            "here. Make this call inside the layer that owns it, or use `kv.layers.CRF`."
        )
    return x if isinstance(x, keras.KerasTensor) else to_tensor(x)


def cast_floats(x: Tensor, dtype: str) -> Tensor:
    return ops.cast(x, dtype) if is_float(x.dtype) and dtype_of(x) != dtype else x


def at_least_float32(x: Tensor) -> Tensor:
    """`x` in a dtype that can hold a long sum."""
    return x if dtype_of(x) in ("float32", "float64") else ops.cast(x, "float32")


def new_totals(like: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """Zeros for sums of many gradients, which would lose their last terms in 16 bits."""
    return tuple(
        ops.zeros(ops.shape(x), "float64" if dtype_of(x) == "float64" else "float32") for x in like
    )


def add_to(totals: Iterable[Tensor], terms: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple(a + ops.cast(b, a.dtype) for a, b in zip(totals, terms, strict=True))


def cast_like(totals: Iterable[Tensor], like: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple(ops.cast(a, b.dtype) for a, b in zip(totals, like, strict=True))


def difference(
    actual: np.ndarray, expected: np.ndarray, tolerance: float, like: np.ndarray | None = None
) -> str | None:
    """Completes "it changes ...", if a value differs by more than `tolerance` of its own scale.

    The scale of a feature, on the last axis, is its largest size in `expected` and in `like`.
    Rounding in the larger features may reach a small one, so no scale is below a hundredth of
    the largest, or of 1.
    """
    actual = np.asarray(actual)
    if actual.shape != expected.shape:
        return f"in shape, from {expected.shape} to {actual.shape}"
    if not is_float(expected.dtype):
        if expected.dtype == object:
            encode = np.vectorize(lambda s: s.encode() if isinstance(s, str) else s, "O")
            actual, expected = encode(actual), encode(expected)
        wrong = np.sum(actual != expected)
        return f"in {wrong} values" if wrong else None
    # Runtimes differ in what they make of a NaN that the model itself lets in.
    actual, expected = actual.astype("float64"), expected.astype("float64")
    finite = np.isfinite(expected)
    if np.isnan(actual[finite]).any():
        return "to NaN"
    error = np.abs(np.where(finite, actual, 0) - np.where(finite, expected, 0))
    scale = _scale(expected) if like is None else np.maximum(_scale(expected), _scale(like))
    limit = tolerance * np.maximum(scale, scale.max(initial=1) / 100)
    return f"by up to {error[error > limit].max():.3g}" if (error > limit).any() else None


def _scale(values: np.ndarray) -> np.ndarray:
    sizes = np.abs(np.nan_to_num(np.asarray(values, "float64"), posinf=0, neginf=0))
    return sizes.max(axis=tuple(range(max(sizes.ndim - 1, 1)))[: sizes.ndim], initial=0)


def allowing_for_rounding(tolerance: float, dtypes: Iterable[str], for_16_bits: float) -> float:
    """A check's tolerance for float32, widened where the arithmetic is coarser."""
    if any("float16" in dtype for dtype in dtypes):
        return for_16_bits
    # TF32 rounds each operand by up to 2**-11, and kernels differ with the shape of a batch.
    return max(tolerance, 1e-2) if native.rounds_matmuls() else tolerance


def changed_by_cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Marks the numbers that `dtype` cannot hold. Rounding a float is allowed."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if is_float(dtype) or dtype.kind == "c":
            return np.isfinite(values) & ~np.isfinite(cast)
        return (cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))


def scalar(value: Any, dtype: Any, name: str = "padding_value") -> np.ndarray:
    """`value` as an array of rank 0 that suits data of `dtype`, or an error."""
    dtype = np.dtype(object if dtype == "string" else dtype)
    array = to_numpy(value)
    if array.ndim:
        raise ValueError(f"`{name}` must be a single value. Received: {name}={value!r}")
    if dtype.kind in "USO":
        if not isinstance(array.item(), str | bytes):
            raise ValueError(
                f"The data are strings, which cannot hold {name}={value!r}. "
                f"Pass a string, such as {name}=''."
            )
        return array.astype(object if dtype.kind == "O" else dtype.kind)
    if array.dtype.kind == "O" and isinstance(value, int) and is_float(dtype):
        array = np.asarray(float(value))
    if array.dtype.kind in "USO" or changed_by_cast(array, dtype):
        raise ValueError(
            f"The data are {dtype}, which cannot hold {name}={value!r}. "
            "Choose another value, or convert the data to a dtype that holds it."
        )
    return array.astype(dtype)


def pick(tensors: Sequence[Tensor], indices: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(tensors[index] for index in indices)


def replaced(
    tensors: Sequence[Tensor], indices: Sequence[int], new: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    changes = dict(zip(indices, new, strict=True))
    return tuple(changes.get(index, x) for index, x in enumerate(tensors))


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}. Received: {name}={value!r}")


def check_integer(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be an integer. Received: {name}={value!r}")


def check_count(name: str, value: Any, minimum: int, limit: int | None = None) -> None:
    """Requires None or an integer from `minimum` to `limit`, by default that of this argument."""
    if value is None:
        return
    check_integer(name, value)
    if value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}. Received: {name}={value}")
    if (limit := limit or limits.BY_ARGUMENT.get(name)) and value > limit:
        raise ValueError(f"`{name}` has a limit of {limit:,}. Received: {name}={value}")
