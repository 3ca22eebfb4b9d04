"""The one comparison of a batch with its rows alone. It may refute, but never license."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend import target
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import difference
from keras_varlen._inputs.examples import Examples
from keras_varlen._keras import from_keras, hooks, sublayers
from keras_varlen._tools.check.direct import HostTensor, call_directly, tolerance_of
from keras_varlen._tools.check.state import untouched
from keras_varlen.layers._window import WINDOW_LAYERS, is_channels_first, window_of

EAGER_STEPS = 200
"""Up to this many steps, the eager loop is quicker than compiling the fused engine."""


def quickest_engine(width: int, eager_steps: int = EAGER_STEPS) -> AbstractContextManager[None]:
    return target.running_on("loop" if width <= eager_steps else None)


def valid_values(y: HostTensor, alone: Sequence[HostTensor], left: bool) -> np.ndarray:
    """Marks the values of a batch that have a counterpart in its rows alone."""
    valid: Tensor = np.zeros(y.array.shape, bool)
    if valid.shape[:1] != (len(alone),):
        return valid
    for row, own in enumerate(alone):
        sizes = zip(own.array.shape[1:], valid.shape[1:], strict=False)
        part: list[Tensor] = [slice(m - n, m) if left else slice(n) for n, m in sizes]
        # A layer that pools may pass on a mask that no longer fits.
        if y.mask is not None and y.mask.ndim > 1 and y.mask.shape == valid.shape[: y.mask.ndim]:
            part[: y.mask.ndim - 1] = [y.mask[row]]
        valid[(row, *part)] = True
    return valid


def change(
    batch: Nest, alone: Iterable[Nest], left: bool, tolerance: float
) -> tuple[int, str] | None:
    """The first `HostTensor` of a batch whose valid values are not those of the rows, and how."""
    for index, (y, *rows) in enumerate(zip(*map(tree.flatten, (batch, *alone)), strict=False)):
        if y.array.shape[:1] != (len(rows),):
            continue
        valid = valid_values(y, rows, left)
        wanted = np.concatenate([own.array[valid_values(own, [own], left)] for own in rows])
        if wanted.size != valid.sum():
            return index, "in its number of steps"
        actual, expected = (np.zeros(valid.shape, wanted.dtype) for _ in range(2))
        actual[valid], expected[valid] = y.array[valid], wanted
        if found := difference(actual, expected, tolerance):
            return index, found
    return None


class Alone:
    """What a model gives for each of some examples that it can run without padding.

    With `unpadded`, rows keep their length even where the model declares a width.
    """

    def __init__(
        self,
        model: keras.Model,
        examples: Examples,
        rows: Iterable[int],
        unpadded: bool = False,
        eager_steps: int = EAGER_STEPS,
    ) -> None:
        self.model, self.examples = model, examples
        self._unpadded, self._eager_steps = unpadded, eager_steps
        self.results: dict[int, Nest] = {}
        for row in rows:
            with untouched(model):
                if found := self._of(row):
                    self.results[row] = found

    def refutes(self, model: keras.Model, examples: Examples) -> str | None:
        """How this model or another differs on one padded batch of the same rows, if it does."""
        if not self.results:
            return None
        with untouched(model):
            batch = self._run(model, examples, list(self.results), unpadded=False)
        tolerance = tolerance_of(self.model)
        found = change(batch, self.results.values(), examples.signature.pads_left, tolerance)
        if not found:
            return None
        with untouched(self.model):  # One scope, so that seeds advance. Noise refutes nothing.
            a, b = (self._of(min(self.results)) for _ in range(2))
        return None if change(a, [b], False, tolerance) else f"output {found[0]} changes {found[1]}"

    def _of(self, row: int) -> Nest:
        windows = list(filter(_is_stock_window, sublayers(self.model)))
        with hooks.watching(windows, _refusing_short_rows):
            try:
                found = self._run(self.model, self.examples, [row], self._unpadded)
            except Exception:  # A user's model may need another length, and raise anything.
                return []
        return found if all(map(_is_usable, tree.flatten(found))) else []

    def _run(self, model: keras.Model, examples: Examples, rows: list[int], unpadded: bool) -> Nest:
        width = max((n[rows].max() for n in examples.longest.values()), default=0)
        with quickest_engine(width, self._eager_steps):
            outputs = call_directly(model, examples, rows, unpadded=unpadded)
            return tree.map_structure(HostTensor.of, outputs)


def _is_usable(y: HostTensor) -> bool:
    return bool(y.array.size) and (y.array.dtype.kind in "OSU" or np.isfinite(y.array).all())


def _is_stock_window(layer: keras.Layer) -> bool:
    return isinstance(layer, WINDOW_LAYERS) and from_keras(layer) and not is_channels_first(layer)


def _refusing_short_rows(layer: keras.Layer, call: Callable[..., Any], /, inputs: Any) -> Any:
    """With oneDNN, TensorFlow's convolution would instead return steps that mean nothing."""
    if inputs.shape[1] < window_of(layer).shortest:
        raise ValueError("The row is shorter than a window.")
    return call(inputs)
