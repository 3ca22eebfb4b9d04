"""Runs a layer or a cell for the contract's check, and words the check's failures.

Every batch holds the same few rows, under some kind of padding, so each runs alone only once.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import difference, host, is_float, to_tensor
from keras_varlen._engine.recurrent import protocol
from keras_varlen._engine.recurrent.unroll import unroll
from keras_varlen._keras import get_mask, set_mask
from keras_varlen._tools.check.state import untouched
from keras_varlen.layers._wrapper import unpadded_layers

MASKS = {
    "right": ["1111100", "0000000", "1100000", "1111111", "1000000"],
    "left": ["0011111", "0000000", "0000011", "1111111", "0000001"],
    "holes": ["1011011", "0000000", "0100100", "1111111", "0001000"],
}
LENGTHS = np.array([row.count("1") for row in MASKS["right"]], "int32")
WIDTH = 7


class Sample(NamedTuple):
    """A batch of the subject's rows."""

    name: str  # For messages
    x: np.ndarray  # (batch, time, ...)
    state: list[np.ndarray]  # The leaves of a cell's initial state
    mask: Any  # None for rows without padding
    rows: list[int]  # Which rows it holds
    training: bool = False

    def poisoned(self) -> "Sample":
        """The batch with padding that spoils any result which reads it."""
        x = self.x.copy()
        poison = [np.nan, np.inf, -np.inf] if x.dtype.kind == "f" else [10**9, -(10**9)]
        x[~self.mask] = np.resize(poison, x[~self.mask].shape)
        return self._replace(x=x)

    def in_training(self) -> "Sample":
        return self._replace(name=f"{self.name} in training", training=True)


class Outcome(NamedTuple):
    """What one call gave, in NumPy."""

    results: list[np.ndarray]  # As `Subject.on_host` gives them
    masks: list[Any]  # Of each result, or None
    d_x: np.ndarray | None  # None for ids
    d_state: list[np.ndarray | None]
    d_weights: list[np.ndarray]
    variables: list[np.ndarray]  # The non-trainable ones, as the call left them

    @property
    def arrays(self) -> list[np.ndarray]:
        return [each for each in tree.flatten(self) if each is not None]

    def valid(self, row: int) -> list[np.ndarray]:
        """One row of each result, without its padding."""
        pairs = zip(self.results, self.masks, strict=True)
        return [y[row] if mask is None else y[row, mask[row]] for y, mask in pairs]


class Subject:
    """A layer or a cell under test, with random rows of `LENGTHS` steps, and states for a cell."""

    def __init__(
        self, layer: keras.Layer, step_shape: Sequence[int], ids: int, engine: str, tolerance: float
    ) -> None:
        self.layer, self.engine, self.tolerance = layer, engine, tolerance
        self.is_cell = protocol.is_cell(layer)
        self.padding_value = getattr(layer, "padding_value", 0)
        parameters = inspect.signature(layer.call).parameters
        self.takes_lengths = self.is_cell or "valid_length" in parameters
        # The `mask=` of a softmax is no mask of steps: Keras broadcasts it from the last axis.
        self.takes_mask = "mask" in parameters and not isinstance(layer, keras.layers.Softmax)
        if self.is_cell:
            protocol.build(layer, (None, *step_shape))
        rng, shape = np.random.default_rng(0), (len(LENGTHS), WIDTH, *step_shape)
        steps = rng.integers(1, ids, shape, "int32") if ids else rng.normal(size=shape)
        self._steps = steps if ids else steps.astype("float32")
        self._state = [rng.normal(size=s.shape).astype(s.dtype) for s in self.initial_state()]
        self._outcomes: dict[Any, Outcome] = {}
        # On JAX, batches of one shape share a program, which is quicker than eager operations.
        self._eager = [functools.partial(self._differentiate, training=t) for t in (False, True)]
        self._compiled = [xla.jit(f) if native.COMPILES_EAGER_OPS else f for f in self._eager]

    def initial_state(self) -> list[np.ndarray]:
        """The leaves of a cell's own initial state. A layer has none."""
        state = protocol.initial_state(self.layer, len(LENGTHS)) if self.is_cell else []
        return list(map(host, tree.flatten(state)))

    def sample(self, name: str, mask: np.ndarray, rows: list[int] | None = None) -> Sample:
        """The first steps of `rows`, at the places that `mask` marks. Padding holds ones."""
        rows = list(range(len(mask))) if rows is None else rows
        x = np.ones((*mask.shape, *self._steps.shape[2:]), self._steps.dtype)
        for place, (row, valid) in enumerate(zip(rows, mask, strict=True)):
            x[place, valid] = self._steps[row, : valid.sum()]
        return Sample(name, x, [s[rows] for s in self._state], mask, rows)

    def padded(self, kind: str) -> Sample:
        mask = np.array([[bit == "1" for bit in row] for row in MASKS[kind]])
        return self.sample("holes" if kind == "holes" else f"{kind} padding", mask)

    def of_lengths(self, lengths: list[int]) -> Sample:
        return self.sample(f"lengths {lengths}", np.arange(WIDTH) < np.array(lengths)[:, None])

    def unpadded(self, rows: list[int], length: int) -> Sample:
        return self.sample("no mask", np.ones((len(rows), length), bool), rows)._replace(mask=None)

    def call(
        self, x: Tensor, state: list[Tensor], training: bool = False, **options: Any
    ) -> list[Tensor]:
        if training:
            options["training"] = True
        if not self.is_cell:
            return tree.flatten(apply(self.layer, x, **options))
        results = unroll(self.layer, x, initial_state=state, engine=self.engine, **options)
        return tree.flatten(results)

    def run(self, batch: Sample) -> Outcome:
        """`run_anew`, but only once for each batch, as several checks want the same one."""
        arrays = [a for a in (batch.x, batch.mask, *batch.state) if a is not None]
        key = batch.training, *((a.shape, a.tobytes()) for a in arrays)
        if key not in self._outcomes:
            self._outcomes[key] = self.run_anew(batch)
        return self._outcomes[key]

    def run_anew(self, batch: Sample) -> Outcome:
        """Runs a batch with gradients. Its input tensor must stay as it is (point 7)."""
        tensors = [None if a is None else to_tensor(a) for a in (batch.mask, batch.x, *batch.state)]
        run = (self._eager if unpadded_layers(self.layer) else self._compiled)[batch.training]
        with untouched(self.layer):
            given, found = tree.map_structure(host, run(*tensors))
        self.unchanged(given[0], batch.x, "tensor")
        self.unchanged(given[1], batch.mask, "mask")
        return found._replace(results=list(map(self.on_host, found.results, found.masks)))

    def _differentiate(self, mask: Tensor | None, *inputs: Tensor, training: bool) -> Nest:
        """The input and its mask as the call left them, and an `Outcome` of tensors."""

        def run(floats: dict[int, Tensor]) -> tuple[Tensor, Nest]:
            x, *state = (floats.get(index, each) for index, each in enumerate(inputs))
            results = self.call(x := with_own_mask(x, mask), state, training)
            loss = sum((probe(y) for y in results if is_float(y.dtype)), ops.zeros(()))
            variables = [ops.copy(v.value) for v in self.layer.non_trainable_variables]
            return loss, ((x, get_mask(x)), results, list(map(get_mask, results)), variables)

        floats = {index: x for index, x in enumerate(inputs) if is_float(x.dtype)}
        found, d_floats, d_weights = native.differentiate(run, floats, self.layer.trainable_weights)
        given, results, masks, variables = found
        d_x, *d_state = map(d_floats.get, range(len(inputs)))
        return given, Outcome(results, masks, d_x, d_state, d_weights, variables)

    def on_host(self, y: Tensor, mask: np.ndarray | None) -> np.ndarray:
        """A result whose padding is zero where it held `padding_value`, which may be NaN."""
        array = np.array(host(y))
        if mask is not None and self.padding_value:
            array[~mask] = ~np.isclose(array[~mask], self.padding_value, self.tolerance, 0, True)
        return array

    def require(self, holds: Any, point: int, what: str) -> None:
        if not holds:
            raise self._breach(point, what)

    def close(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> bool:
        return not any(map(self._difference, actual, expected))

    def same(self, actual: Nest, expected: Nest, point: int, what: str) -> None:
        """Compares arrays, or lists of them. None stands for what has no gradient."""
        for pair in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
            if pair[0] is not None and (found := self._difference(*pair)):
                raise self._breach(point, f"{what}. A value changes {found}")

    def _difference(self, actual: Any, expected: Any) -> str | None:
        """One number stands for an array of it. A NaN agrees with nothing."""
        actual, expected = np.asarray(actual, "float64"), np.asarray(expected, "float64")
        expected = expected if expected.ndim else np.full(actual.shape, expected)
        found = difference(actual, expected, self.tolerance, like=np.ones(1))
        if not found and (actual != expected)[~np.isfinite(expected)].any():
            return "from NaN or infinity"
        return found

    def unchanged(self, after: np.ndarray | None, before: np.ndarray | None, name: str) -> None:
        if before is not None:
            kept = after is not None and np.array_equal(after, before, equal_nan=True)
            self.require(kept, 7, f"it changes the caller's {name}")

    @contextlib.contextmanager
    def blaming(self, point: int, what: str) -> Iterator[None]:
        """Reports an error of the subject's code as a breach of `point`."""
        try:
            yield
        except AssertionError:
            raise
        except Exception as error:
            raise self._breach(point, f"{what}. {type(error).__name__}: {error}") from error

    def _breach(self, point: int, what: str) -> AssertionError:
        return AssertionError(f"{self.layer.name!r} breaks point {point} of the contract: {what}.")


def probe(y: Tensor) -> Tensor:
    """A loss whose slope differs with each value and its feature."""
    features = ops.arange(y.shape[-1] if len(y.shape) > 2 else 1, dtype="float32")
    return ops.sum(ops.sin(ops.cast(y, "float32") + 0.5 + features))


def apply(layer: keras.Layer, x: Tensor, **options: Any) -> Nest:
    attends = isinstance(layer, keras.layers.MultiHeadAttention)
    return layer(x, x, **options) if attends else layer(x, **options)


def with_own_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """A copy of `x` that carries `mask`."""
    x = ops.copy(x)
    set_mask(x, mask)
    return x
