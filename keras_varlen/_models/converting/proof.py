"""Compares a converted model with its original, and with itself under padding."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import keras
import numpy as np

from keras_varlen._backend import sublayers, target
from keras_varlen._models.converting import samples
from keras_varlen._models.direct import (
    Value,
    call_directly,
    difference,
    keeping_state,
    tolerance_of,
    values,
)
from keras_varlen._models.examples import Examples
from keras_varlen._models.inputs import ModelInputs
from keras_varlen._models.leaks import Finder
from keras_varlen._models.reading import read_signature
from keras_varlen._models.signature import ModelSignature
from keras_varlen.layers._behaviour import random_values


class Proof:
    """Holds examples, and what the original gives for each of them alone."""

    def __init__(
        self, model: keras.Model, signature: ModelSignature, given: Examples | None
    ) -> None:
        self._model, self._tolerance = model, tolerance_of(model)
        self._examples, self._expected = given, {}
        if given is not None:
            self._expected = self._alone(model, given)
        options = [(n, positive) for n in samples.LONGEST for positive in (False, True)]
        for longest, positive in options if given is None else ():
            examples = samples.made_up(model, self._declared(signature), longest, positive)
            found = self._alone(model, examples)
            arrays = [y.array for outputs in found.values() for y in outputs]
            usable = all(y.size and (y.dtype == object or np.isfinite(y).all()) for y in arrays)
            if usable and len(found) > len(self._expected):
                self._examples, self._expected = examples, found
            if len(self._expected) == len(examples) or (
                self._expected and (self._fixed or longest > 600)
            ):
                break

    def _declared(self, signature: ModelSignature) -> ModelSignature:
        """The signature with the widths that the model was built for, which suit it best."""
        specs = (
            ModelInputs(self._model).specs if isinstance(self._model, keras.Sequential) else None
        )
        inputs = [
            replace(each, shape=specs[each.index].shape[1:])
            if specs and specs[0].shape[0] is None
            else each
            for each in signature.inputs
        ]
        declared = replace(signature, inputs=tuple(inputs))
        self._fixed = bool(declared.levels) and all(map(declared.fixed_width, declared.levels))
        return declared

    def _alone(self, model: keras.Model, examples: Examples) -> dict[int, list[Value]]:
        """The outputs for each example that the model can run without padding."""
        found = {}
        for row in examples.filled()[:8]:
            with contextlib.suppress(Exception):  # The model may need another length.
                found[row] = self._run(model, examples, row)
        return found

    def _run(self, model: keras.Model, examples: Examples, row: int) -> list[Value]:
        with _stateless(model), keeping_state(model), target.plain_ops("saved_model"):
            return values(call_directly(model, examples, [row], unpadded=True))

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
        with _stateless(self._model), keeping_state(self._model), target.plain_ops("saved_model"):
            a, b = (
                values(call_directly(self._model, self._examples, [row], unpadded=True))
                for _ in "ab"
            )
        return any(difference(y.array, z.array, self._tolerance) for y, z in zip(a, b, strict=True))

    def find_leak(self, copy: keras.Model) -> str | None:
        """Says how padding changes the copy, under other weights, as training will give it."""
        if not self._expected:
            return (
                "It could not be checked, because the original does not run on "
                f"{'made-up data. Pass `examples`' if self._examples is None else 'any of `examples` alone'}."
            )
        with _stateless(copy), _random_weights(copy):
            return Finder(copy, self._for(copy), self._tolerance / 5, self._model).find()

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


@contextlib.contextmanager
def _stateless(model: keras.Model) -> Iterator[None]:
    """Makes stateful layers start each call from zeros, on a batch of any size."""
    stateful = [layer for layer in sublayers(model) if getattr(layer, "stateful", False)]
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
