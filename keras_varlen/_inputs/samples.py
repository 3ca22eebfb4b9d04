"""Makes up examples for a model whose user gave none."""

import itertools
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_varlen._core.values import is_float
from keras_varlen._host.columns import Column
from keras_varlen._inputs.examples import Examples
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.signature import ModelInput, ModelSignature
from keras_varlen._keras import sublayers

LONGEST = (9, 48, 192, 576, 2304, 9216, 36864)
"""The lengths to try in turn. Strides and windows may need long rows, as on a waveform,
or lengths that they divide, as in a U-Net."""


def made_up(
    model: keras.Model, signature: ModelSignature, longest: int, positive: bool
) -> Examples:
    """Four examples of different lengths. No value in them is one that marks padding."""
    rng, parts = np.random.default_rng(0), sublayers(model)
    ids = min(
        (part.input_dim for part in parts if isinstance(part, keras.layers.Embedding)), default=3
    )
    lookups = [part for part in parts if isinstance(part, keras.layers.StringLookup)]
    words = [str(w) for part in lookups for w in part.get_vocabulary(False)[:9]] or ["a", "b"]

    def values(each: ModelInput, shape: list[int], row: int) -> Any:
        if each.dtype == "string":
            count = 1 if each.axes else 1 + 2 * row  # The words of a raw string
            texts = [" ".join(rng.choice(words, count)) for _ in range(int(np.prod(shape)))]
            return np.array(texts, object).reshape(shape)
        if each.dtype == "bool" and each.axes:  # Such as resets, which must be of both kinds
            return np.resize(np.roll([False, True, False], row), shape)
        choices = [n for n in range(1, min(ids, 9)) if n != each.padding_value] or [0]
        if each.holds == "ids" or not is_float(each.dtype):
            return rng.choice(choices, shape).astype(each.dtype)
        x = rng.normal(size=shape).astype("float64" if each.dtype == "float64" else "float32")
        return np.abs(x) + 0.1 if positive else x

    def example(each: ModelInput, row: int) -> Any:
        features = [size or 4 for size in each.shape[len(each.axes) :]]
        if not each.axes:
            return values(each, features, row)[()]
        steps = [_length(signature, level, longest, row) for level in each.levels]
        if len(steps) == 1:
            return values(each, [*steps, *features], row)
        inner = itertools.cycle(_length(signature, each.axes, 7, turn) for turn in (row, 0, 2))
        return [values(each, [next(inner), *features], row) for _ in range(steps[0])]

    columns = [
        Column([example(each, row) for row in range(4)], each.name, max(len(each.axes), 1))
        for each in signature.data
    ]
    return Examples(signature, columns)


def as_built(original: ModelInputs, signature: ModelSignature) -> ModelSignature:
    """The signature with the widths that a `Sequential` declares, which it may need."""
    if not original.declares_sizes:
        return signature
    inputs = [
        replace(each, shape=original.specs[each.index].shape[1:]) for each in signature.inputs
    ]
    return replace(signature, inputs=tuple(inputs))


def rectangular(examples: Examples) -> Examples:
    """Examples that need no padding alone: the inner sequences of each are made equally long."""

    def even(steps: list[np.ndarray]) -> list[np.ndarray]:
        longest = max(steps, key=len, default=np.empty(0))
        return [
            np.concatenate([step, longest[len(step) :]]) if len(step) else longest for step in steps
        ]

    if all(column.depth == 1 for column in examples.columns):
        return examples
    return examples.with_rows(
        [list(map(even, each.rows)) if each.depth == 2 else each.rows for each in examples.columns]
    )


def _length(signature: ModelSignature, level: tuple[str, ...], longest: int, row: int) -> int:
    longest = signature.fixed_width(level) or longest
    if row == 3:  # Padding shows most in a short row.
        return min(longest, 2)
    turn = (row + signature.levels.index(level)) % 3 if len(level) == 1 else row
    return max([longest, longest * 5 // 6, longest * 2 // 3][turn], 1)
