"""Runs a computation on a batch, and records its results and gradients in NumPy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import host, is_float, to_tensor
from keras_varlen._keras import get_mask


class Observation(NamedTuple):
    results: list[np.ndarray]
    masks: list[np.ndarray | None]  # Of each result
    d_inputs: list[Tensor]  # None for integers
    d_weights: list[np.ndarray]


def probe(y: Tensor) -> Tensor:
    """A loss for each value, whose slope differs with the value and its feature."""
    y = ops.cast(y, "float32")
    features = y.shape[-1] if len(y.shape) > 2 else 1
    return ops.sin(y + 0.5 + ops.arange(features, dtype="float32"))


def observer(
    function: Callable[[list[Tensor]], Nest],
    variables: Sequence[keras.Variable],
    loss: Callable[[int, Tensor], Tensor] = lambda _, y: ops.sum(probe(y)),
    compiled: bool = False,
) -> Callable[[Sequence[np.ndarray]], Observation]:
    """Returns a function that runs `function` on arrays, and records results and gradients.

    The gradients are those of the sum of `loss(index, result)` over the float results.
    """

    def differentiate(tensors: list[Tensor]) -> Nest:
        def run(floats: dict[int, Tensor]) -> tuple[Tensor, Nest]:
            results = tree.flatten(function([floats.get(i, x) for i, x in enumerate(tensors)]))
            losses = [loss(i, y) for i, y in enumerate(results) if is_float(y.dtype)]
            return sum(losses, ops.zeros(())), (results, [get_mask(y) for y in results])

        floats = {i: x for i, x in enumerate(tensors) if is_float(x.dtype)}
        (results, masks), d_floats, d_weights = native.differentiate(run, floats, variables)
        return results, masks, [d_floats.get(i) for i in range(len(tensors))], d_weights

    run = xla.jit(differentiate) if compiled else differentiate
    return lambda inputs: Observation(
        *(list(map(host, part)) for part in run(list(map(to_tensor, inputs))))
    )
