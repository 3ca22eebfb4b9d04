"""The one comparison of a result with what it should be."""

import numpy as np

from keras_varlen._core.values import is_float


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
