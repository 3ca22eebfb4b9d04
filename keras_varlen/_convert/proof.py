"""Compares a converted model with its original, and with itself under padding."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_varlen._backend import target
from keras_varlen._checking import samples
from keras_varlen._checking.direct import (
    Value,
    call_directly,
    difference,
    keeping_state,
    stateful_layers,
    tolerance_of,
    values,
)
from keras_varlen._checking.leaks import Finder
from keras_varlen._core.pure import random_values
from keras_varlen._feeding.examples import Examples
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._feeding.rules import read_signature
from keras_varlen._feeding.signature import ModelSignature
from keras_varlen._graph.kinds import is_stock
from keras_varlen._keras import replacing_call, sublayers
from keras_varlen.layers._geometry import WINDOW_LAYERS, is_channels_first, window_of

_MOST = 8  # The examples that are compared


class Proof:
    """Holds examples, and what the original gives for each of them alone."""

    def __init__(
        self, original: ModelInputs, signature: ModelSignature, given: Examples | None
    ) -> None:
        self._model, self._tolerance = original.model, tolerance_of(original.model)
        self._examples, self._expected = given, {} if given is None else self._alone(given)
        if given is None:
            self._make_up(samples.as_built(original, signature))

    def _make_up(self, signature: ModelSignature) -> None:
        """Tries longer and longer rows, until the original runs on those of several lengths."""
        fixed = bool(signature.levels) and all(map(signature.fixed_width, signature.levels))
        for longest, positive in itertools.product(
            samples.LONGEST[: 1 if fixed else None], (False, True)
        ):
            examples = samples.made_up(self._model, signature, longest, positive)
            found = {row: y for row, y in self._alone(examples).items() if all(map(_is_usable, y))}
            if len(found) > len(self._expected):
                # The last row is very short, and a window may refuse it.
                self._examples = examples.first(len(examples) - (len(examples) - 1 not in found))
                self._expected = found
            if {0, 1, 2} <= set(self._expected) or (self._expected and longest > 600):
                return

    def _alone(self, examples: Examples) -> dict[int, list[Value]]:
        """The outputs for each example that the original can run without padding."""
        found = {}
        for row in examples.filled()[:_MOST]:
            # The model may need another length.
            with contextlib.suppress(Exception), _refusing_short_rows(self._model):
                found[row] = self._run(self._model, examples, row)
        return found

    def _run(self, model: keras.Model, examples: Examples, row: int) -> list[Value]:
        with _stateless(model), keeping_state(model), target.running_on("loop"):
            return values(
                call_directly(model, samples.rectangular(examples, row), [0], unpadded=True)
            )

    def check_unpadded(self, copy: keras.Model) -> None:
        """Raises unless the copy gives what the original gives."""
        for row, expected in self._expected.items():
            actual = self._run(copy, self._for(copy), row)
            for index, (y, wanted) in enumerate(zip(actual, expected, strict=True)):
                valid = (
                    y.valid([wanted], False)
                    if y.array.shape == wanted.array.shape and len(y.array) == 1
                    else ...
                )
                if found := difference(y.array[valid], wanted.array[valid], self._tolerance):
                    if self._is_random(row):
                        continue
                    raise ValueError(
                        f"The copy of {self._model.name!r} is not true to it: on unpadded example "
                        f"{row}, its output {index} has {found}. That happens if a valid step "
                        "holds the value that the model masks, or if a layer of your own keeps "
                        "something outside its config and its weights."
                    )

    def _is_random(self, row: int) -> bool:
        """Whether the original differs from call to call, as with dropout that is always on."""
        assert self._examples is not None
        with _stateless(self._model), keeping_state(self._model), target.running_on("loop"):
            a, b = (
                values(call_directly(self._model, self._examples, [row], unpadded=True))
                for _ in "ab"
            )
        return any(difference(y.array, z.array, self._tolerance) for y, z in zip(a, b, strict=True))

    def find_leak(self, copy: keras.Model) -> str | None:
        """Says how padding changes the copy, under other weights, as training will give it."""
        if self._examples is None:
            return "It is unchecked, as the original does not run on made-up data. Pass `examples`."
        with _stateless(copy), _random_weights(copy):
            return Finder(
                copy, self._for(copy).first(_MOST), self._tolerance / 5, self._model
            ).find()

    def _for(self, copy: keras.Model) -> Examples:
        """The examples, with the signature of a copy, which may have inputs for lengths."""
        assert self._examples is not None
        inputs, data = ModelInputs(copy), self._examples.signature.data
        given = [index for index in range(len(inputs)) if not inputs.reaches_lengths(index)]
        original = self._examples.signature.inputs
        entries = original if len(inputs) == len(original) else data
        places = range(len(inputs)) if len(inputs) == len(original) else given
        axes = {
            inputs.names[index]: each.entry for index, each in zip(places, entries, strict=True)
        }
        signature = read_signature(inputs, axes)
        return Examples(signature, self._examples.columns)


def _is_usable(y: Value) -> bool:
    return bool(y.array.size) and (y.array.dtype == object or np.isfinite(y.array).all())


@contextlib.contextmanager
def _refusing_short_rows(model: keras.Model) -> Iterator[None]:
    """Makes a stock window raise on a row that is too short for it, as it does on some backends.

    With oneDNN, TensorFlow's convolution instead returns steps that mean nothing.
    """

    def checked(steps: int, call: Callable[..., Any], /, inputs: Any) -> Any:
        if inputs.shape[1] < steps:
            raise ValueError("The row is shorter than a window.")
        return call(inputs)

    with contextlib.ExitStack() as stack:
        for layer in sublayers(model):
            if (
                isinstance(layer, WINDOW_LAYERS)
                and is_stock(layer)
                and not is_channels_first(layer)
            ):
                call = functools.partial(checked, window_of(layer).shortest, layer.call)
                stack.enter_context(replacing_call(layer, call))
        yield


@contextlib.contextmanager
def _stateless(model: keras.Model) -> Iterator[None]:
    """Makes stateful layers start each call from zeros, on a batch of any size."""
    stateful = stateful_layers(model)
    try:
        for layer in stateful:
            layer.stateful = False
        yield
    finally:
        for layer in stateful:
            layer.stateful = True


@contextlib.contextmanager
def _random_weights(model: keras.Model) -> Iterator[None]:
    """Adds noise to the trainable weights. Zeros, as in a new bias, would hide a leak."""
    noise = random_values(model.weights)
    saved = [keras.ops.convert_to_numpy(variable).copy() for variable, _ in noise]
    try:
        for (variable, extra), value in zip(noise, saved, strict=True):
            variable.assign(value + extra / 2)
        yield
    finally:
        for (variable, _), value in zip(noise, saved, strict=True):
            variable.assign(value)
