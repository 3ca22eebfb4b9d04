"""Sums of many gradients, which would lose their last terms in 16 bits."""

from collections.abc import Iterable

from keras import ops

from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import dtype_of


def new_totals(like: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple(
        ops.zeros(ops.shape(x), "float64" if dtype_of(x) == "float64" else "float32") for x in like
    )


def add_to(totals: Iterable[Tensor], terms: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple(a + ops.cast(b, a.dtype) for a, b in zip(totals, terms, strict=True))


def cast_like(totals: Iterable[Tensor], like: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple(ops.cast(a, b.dtype) for a, b in zip(totals, like, strict=True))
