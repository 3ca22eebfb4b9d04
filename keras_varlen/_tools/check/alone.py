"""The one comparison of a batch with its rows alone. It may refute, but never license."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_varlen._analysis.kinds import is_stock
from keras_varlen._backend import target
from keras_varlen._inputs.examples import Examples
from keras_varlen._keras import hooks, sublayers
from keras_varlen._tools.check.direct import (
    EAGER_STEPS,
    HostTensor,
    call_directly,
    tolerance_of,
    values,
)
from keras_varlen._tools.check.state import untouched
from keras_varlen.layers._window import WINDOW_LAYERS, is_channels_first, window_of


def change(
    batch: Sequence[HostTensor], alone: Iterable[Sequence[HostTensor]], left: bool, tolerance: float
) -> tuple[int, str] | None:
    """The first of a batch's results whose valid values are not those of the rows, and how."""
    for index, (y, *rows) in enumerate(zip(batch, *alone, strict=False)):
        if found := y.change(rows, left, tolerance):
            return index, found
    return None


class Alone:
    """What a model gives for each of some examples that it can run without padding.

    With `unpadded`, rows keep their length even where the model declares a width.
    """

    def __init__(
        self, model: keras.Model, examples: Examples, rows: Iterable[int], unpadded: bool = False
    ) -> None:
        self.model, self.examples, self._unpadded = model, examples, unpadded
        self.results: dict[int, list[HostTensor]] = {}
        for row in rows:
            with untouched(model):
                if found := self._of(row):
                    self.results[row] = found

    def refutes(self, model: keras.Model, examples: Examples) -> str | None:
        """How this model or another differs on one padded batch of the same rows, if it does."""
        if not self.results:
            return None
        with untouched(model):
            batch, tolerance = _run(model, examples, list(self.results)), tolerance_of(self.model)
        found = change(batch, self.results.values(), examples.signature.pads_left, tolerance)
        if not found:
            return None
        with untouched(self.model):  # One scope, so that seeds advance. Noise refutes nothing.
            a, b = (self._of(min(self.results)) for _ in range(2))
        return None if change(a, [b], False, tolerance) else f"output {found[0]} changes {found[1]}"

    def _of(self, row: int) -> list[HostTensor]:
        windows = list(filter(_is_stock_window, sublayers(self.model)))
        with hooks.watching(windows, _refusing_short_rows):
            try:
                found = _run(self.model, self.examples, [row], self._unpadded)
            except Exception:  # A user's model may need another length, and raise anything.
                return []
        return found if all(map(_is_usable, found)) else []


def _run(
    model: keras.Model, examples: Examples, rows: list[int], unpadded: bool = False
) -> list[HostTensor]:
    longest = max((int(n[rows].max()) for n in examples.longest.values()), default=0)
    with target.running_on("loop" if longest <= EAGER_STEPS else None):
        return values(call_directly(model, examples, rows, unpadded=unpadded))


def _is_usable(y: HostTensor) -> bool:
    return bool(y.array.size) and (y.array.dtype.kind in "OSU" or np.isfinite(y.array).all())


def _is_stock_window(layer: keras.Layer) -> bool:
    return isinstance(layer, WINDOW_LAYERS) and is_stock(layer) and not is_channels_first(layer)


def _refusing_short_rows(layer: keras.Layer, call: Callable[..., Any], /, inputs: Any) -> Any:
    """With oneDNN, TensorFlow's convolution would instead return steps that mean nothing."""
    if inputs.shape[1] < window_of(layer).shortest:
        raise ValueError("The row is shorter than a window.")
    return call(inputs)
