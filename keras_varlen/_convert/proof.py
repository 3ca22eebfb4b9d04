"""Reads a converted model as a whole, and compares it with its original."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_varlen._backend import target
from keras_varlen._checking import samples
from keras_varlen._checking.direct import (
    Value,
    call_directly,
    keeping_state,
    stateful_layers,
    tolerance_of,
    values,
)
from keras_varlen._checking.verdict import judge
from keras_varlen._feeding.examples import Examples
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._feeding.rules import read_signature
from keras_varlen._feeding.signature import ModelSignature
from keras_varlen._graph.kinds import is_stock
from keras_varlen._keras import hooks, sublayers
from keras_varlen.layers._geometry import WINDOW_LAYERS, is_channels_first, window_of

_MOST = 8  # The examples that are compared


class Proof:
    """The reading shows that a copy is exact. The examples can only refute that it is true."""

    def __init__(
        self, original: ModelInputs, signature: ModelSignature, given: Examples | None
    ) -> None:
        self._model, self._tolerance = original.model, tolerance_of(original.model)
        self._signature = samples.as_built(original, signature)
        self._examples: Examples | None = None
        self._expected: dict[int, list[Value]] = {}
        if stateful_layers(self._model):
            return  # Its rows have no results of their own.
        for examples in self._made_up() if given is None else [given.first(_MOST)]:
            examples = samples.rectangular(examples)
            if len(found := self._alone(examples)) > len(self._expected):
                self._examples, self._expected = examples, found
            if {0, 1, 2} <= set(found) or (self._expected and _longest(examples) > 600):
                break

    def _made_up(self) -> Any:
        """Longer and longer rows, since the original may not run on short ones."""
        signature = self._signature
        fixed = bool(signature.levels) and all(map(signature.fixed_width, signature.levels))
        choices = itertools.product(samples.LONGEST[: 1 if fixed else None], (False, True))
        return (samples.made_up(self._model, signature, *each) for each in choices)

    def _alone(self, examples: Examples) -> dict[int, list[Value]]:
        """The outputs for each example that the original can run without padding."""
        found, windows = {}, list(filter(_is_stock_window, sublayers(self._model)))
        for row in examples.filled():
            try:
                with keeping_state(), hooks.watching(windows, _refusing_short_rows):
                    found[row] = self._run(self._model, examples, [row])
            except Exception:  # It needs another length. Such a row refutes nothing.
                continue
        return {row: outputs for row, outputs in found.items() if all(map(_is_usable, outputs))}

    def _run(self, model: keras.Model, examples: Examples, rows: list[int]) -> list[Value]:
        with target.running_on("loop"):
            is_original = model is self._model
            return values(call_directly(model, examples, rows, unpadded=is_original))

    def needs_its_width(self) -> bool:
        return judge(self._model, self._signature).reading.is_fixed

    def check(self, copy: keras.Model) -> None:
        """Raises if padding can reach the copy's results, or if an example refutes it."""
        signature = self._signature_of(copy)
        leak, reading = judge(copy, signature, training=True)
        is_right = any(each.is_length and not each.is_mask for each in signature.inputs)
        if not leak and reading.lag and not is_right:
            leak = "it counts steps before it has a mask" if signature.levels else None
        if leak:
            raise ValueError(f"Padding reaches its results, as {leak}.")
        if copy.count_params() > self._model.count_params():
            raise ValueError("Its copy would untie weights that it shares.")
        self.compare(copy, signature)

    def compare(self, copy: keras.Model, signature: ModelSignature | None = None) -> None:
        """Raises unless the copy gives, on a padded batch, what the original gives on each row.

        Where the copy allows it, the padding is on the left, which fewer layers get right.
        """
        if self._examples is None:
            return
        signature = signature or self._signature_of(copy)
        examples = Examples(signature.on_the_left() or signature, self._examples.columns)
        with keeping_state():
            actual = self._run(copy, examples, list(self._expected))
        for index, (y, *alone) in enumerate(zip(actual, *self._expected.values(), strict=True)):
            change = y.change(alone, examples.signature.pads_left, self._tolerance)
            if change and not self._is_random(self._examples):
                raise ValueError(
                    f"Its copy is not true to it: output {index} changes {change}. That happens "
                    "if a valid step holds the value that the model masks, or if a layer of your "
                    "own keeps something that cannot be copied."
                )

    def _is_random(self, examples: Examples) -> bool:
        """Whether the original differs from call to call, as with dropout that is always on."""
        with keeping_state():
            a, b = (self._run(self._model, examples, list(self._expected)[:1]) for _ in "ab")
        return any(y.change([z], False, self._tolerance) for y, z in zip(a, b, strict=True))

    def _signature_of(self, copy: keras.Model) -> ModelSignature:
        """A copy may have inputs for lengths, besides the original's."""
        inputs, original = ModelInputs(copy), self._signature
        given = [index for index in range(len(inputs)) if not inputs.reaches_lengths(index)]
        is_same = len(inputs) == len(original.inputs)
        pairs = enumerate(original.inputs) if is_same else zip(given, original.data, strict=True)
        return read_signature(inputs, {inputs.names[index]: each.entry for index, each in pairs})


def _longest(examples: Examples) -> int:
    return max((int(n.max()) for n in examples.longest.values()), default=0)


def _is_usable(y: Value) -> bool:
    return bool(y.array.size) and (y.array.dtype == object or np.isfinite(y.array).all())


def _is_stock_window(layer: keras.Layer) -> bool:
    return isinstance(layer, WINDOW_LAYERS) and is_stock(layer) and not is_channels_first(layer)


def _refusing_short_rows(layer: keras.Layer, call: Callable[..., Any], /, inputs: Any) -> Any:
    """With oneDNN, TensorFlow's convolution would instead return steps that mean nothing."""
    if inputs.shape[1] < window_of(layer).shortest:
        raise ValueError("The row is shorter than a window.")
    return call(inputs)
