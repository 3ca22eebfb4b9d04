"""Calls a layer or a cell for the contract's check, and words the check's failures."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import difference, host
from keras_varlen._engine.recurrent import protocol
from keras_varlen._engine.recurrent.unroll import unroll
from keras_varlen._keras import set_mask
from keras_varlen._tools.check.state import untouched
from keras_varlen.layers._wrapper import unpadded_layers
from keras_varlen.testing._observe import Observation, observer, probe
from keras_varlen.testing._samples import Batch


class Run(NamedTuple):
    """What one call gave, in NumPy."""

    results: list[np.ndarray]
    masks: list[np.ndarray | None]  # Of each result
    d_x: np.ndarray | None  # None for ids
    d_state: list[np.ndarray | None]
    d_weights: list[np.ndarray]
    variables: list[np.ndarray]  # The non-trainable ones, as the call left them

    def valid(self, index: int, row: int) -> np.ndarray:
        """One row of a result, without its padding."""
        y, mask = self.results[index], self.masks[index]
        return y[row] if mask is None else y[row, mask[row]]


class Subject:
    """A layer or a cell under test."""

    def __init__(self, layer: keras.Layer, engine: str, tolerance: float) -> None:
        self.layer, self.engine, self.tolerance = layer, engine, tolerance
        self.is_cell = protocol.is_cell(layer)
        parameters = inspect.signature(layer.call).parameters
        self.takes_lengths = self.is_cell or "valid_length" in parameters
        # The `mask=` of a softmax is no mask of steps: Keras broadcasts it from the last axis.
        of_steps = "mask" in parameters and not isinstance(layer, keras.layers.Softmax)
        self.takes_mask = self.is_cell or of_steps
        # An observer keeps what it compiled, so batches of one shape share a program.
        self._observer = functools.cache(self._new_observer)
        self._runs: dict[Any, Run] = {}

    def call(
        self, x: Tensor, state: list[Tensor], training: bool = False, **options: Any
    ) -> list[Tensor]:
        if training:
            options["training"] = True
        if self.is_cell:
            results = unroll(self.layer, x, initial_state=state, engine=self.engine, **options)
        else:
            results = apply(self.layer, x, **options)
        return tree.flatten(results)

    def run(self, batch: Batch, training: bool = False) -> Run:
        """`run_anew`, but only once for each batch, as several checks want the same one."""
        arrays = [a for a in (batch.x, batch.mask, *batch.state) if a is not None]
        key = training, *((a.shape, a.tobytes()) for a in arrays)
        if key not in self._runs:
            self._runs[key] = self.run_anew(batch, training)
        return self._runs[key]

    def run_anew(self, batch: Batch, training: bool) -> Run:
        """Runs a batch with gradients. Its input tensor must stay as it is (point 7)."""
        masks = [] if batch.mask is None else [batch.mask]
        with untouched(self.layer):
            seen = self._observer(bool(masks), training)([batch.x, *batch.state, *masks])
        first = 1 + len(self.layer.non_trainable_variables)
        self.unchanged(seen.results[0], batch.x, "tensor")
        self.unchanged(seen.masks[0], batch.mask, "mask")
        return Run(
            seen.results[first:],
            seen.masks[first:],
            seen.d_inputs[0],
            seen.d_inputs[1 : 1 + len(batch.state)],
            seen.d_weights,
            seen.results[1:first],
        )

    def _new_observer(self, masked: bool, training: bool) -> Callable[..., Observation]:
        variables = self.layer.non_trainable_variables

        def function(tensors: list[Tensor]) -> Nest:
            x, *state = tensors
            x = with_own_mask(x, state.pop() if masked else None)
            results = self.call(x, state, training)
            return [x, *(ops.copy(v.value) for v in variables), *results]

        def loss(index: int, y: Tensor) -> Tensor:
            return ops.sum(probe(y)) if index > len(variables) else 0.0

        compiled = native.COMPILES_EAGER_OPS and not unpadded_layers(self.layer)
        return observer(function, self.layer.trainable_weights, loss, compiled)

    def require(self, holds: Any, point: int, what: str) -> None:
        if not holds:
            raise AssertionError(self._message(point, what))

    def close(self, actual: Any, expected: Any) -> bool:
        return not self._difference(actual, expected)

    def same(self, actual: Any, expected: Any, point: int, what: str) -> None:
        if found := self._difference(actual, expected):
            raise AssertionError(f"{self._message(point, what)} A value changes {found}.")

    def _difference(self, actual: Any, expected: Any) -> str | None:
        """One number stands for an array of it. A NaN agrees with nothing."""
        actual, expected = np.asarray(actual, "float64"), np.asarray(expected, "float64")
        expected = expected if expected.ndim else np.full(actual.shape, expected)
        if found := difference(actual, expected, self.tolerance, like=np.ones(1)):
            return found
        return (
            "from NaN or infinity" if (actual != expected)[~np.isfinite(expected)].any() else None
        )

    def unchanged(self, after: np.ndarray | None, before: np.ndarray | None, name: str) -> None:
        if before is not None:
            kept = after is not None and np.array_equal(after, before, equal_nan=True)
            self.require(kept, 7, f"it changes the caller's {name}")

    @contextlib.contextmanager
    def blaming(self, point: int, what: str) -> Iterator[None]:
        """Reports an error within as a breach of `point`."""
        try:
            yield
        except AssertionError:
            raise
        except Exception as error:
            message = f"{self._message(point, what)} {type(error).__name__}: {error}"
            raise AssertionError(message) from error

    def initial_state(self, batch_size: int) -> list[np.ndarray]:
        """The leaves of a cell's own initial state. A layer has none."""
        state = protocol.initial_state(self.layer, batch_size) if self.is_cell else []
        return list(map(host, tree.flatten(state)))

    def _message(self, point: int, what: str) -> str:
        return f"{self.layer.name!r} breaks point {point} of the contract: {what}."


def apply(layer: keras.Layer, x: Tensor, **options: Any) -> Nest:
    attends = isinstance(layer, keras.layers.MultiHeadAttention)
    return layer(x, x, **options) if attends else layer(x, **options)


def with_own_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """A copy of `x` that carries `mask`."""
    x = ops.copy(x)
    set_mask(x, mask)
    return x
