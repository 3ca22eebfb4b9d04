"""The signature of a model: what each input is, and the form in which the model takes it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from keras import ops, tree

from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core.values import dtype_of
from keras_varlen._host.signature import Axes, Input, Signature

OPEN: Axes = ("?",)
"""Stands for the axes of an input of lengths that could belong to several sequences."""


@dataclass(frozen=True)
class ModelInput(Input):
    index: int = 0  # Among the model's flat inputs
    shape: Shape = ()  # Of one example. None is an axis that the model leaves free.
    dtype: str = "float32"
    holds: str | None = None  # "ids", "tokens" or "text", if a layer takes it as such
    ragged: bool = False
    measures: bool = False  # Whether it is a mask, or lengths that reach a `valid_length`
    only_trailing: bool = False  # Whether `padding_value` marks padding only at a row's end
    rival_values: tuple[Any, ...] = ()  # Padding values that conflict with `padding_value`

    def told(self, lengths: Mapping[Axes, Tensor], masks: Mapping[Axes, Tensor]) -> Tensor:
        """The value of an input that tells the lengths."""
        if self.is_mask:
            mask = masks[self.axes]
            return mask if dtype_of(mask) == self.dtype else ops.cast(mask, self.dtype)
        is_column = len(self.shape) == len(self.axes)
        return ops.expand_dims(lengths[self.axes], -1) if is_column else lengths[self.axes]

    def in_shape(self, x: np.ndarray) -> np.ndarray:
        """Adds or drops a last axis of size 1, and gives empty rows the model's features."""
        x = x.reshape(x.shape[: len(self.shape) + 1])
        for size in self.shape[x.ndim - 1 :]:
            x = np.repeat(x[..., None], size or 1, axis=-1)
        return x


@dataclass(frozen=True)
class ModelSignature(Signature[ModelInput]):
    keyword: bool = False  # Whether the model's `call` has a `valid_length` argument
    nests_lengths: bool = False  # Whether that is nested even if the sequences share one axis

    def checked(self) -> "ModelSignature":
        """Refuses a signature that is open, or that the model contradicts."""
        for each in self.inputs:
            told = f"Input {each.name!r} holds {'a mask' if each.is_mask else 'lengths'}"
            if each.axes == OPEN and not self.levels:
                raise self.error(f"{told}, but no input is a sequence.")
            if each.axes == OPEN:
                problem = f"{told}, but it is open of which axis."
                raise self.error(problem, replace(each, axes=self.levels[0]))
            if each.is_mask and len(each.shape) != len(each.axes):
                raise self.error(f"{told}, so it must have the shape (batch, time).")
            if not each.is_length and len(each.axes) > len(each.shape):
                problem = f"Input {each.name!r} has too few axes for {each.entry!r}."
                raise self.error(problem, replace(each, axes=each.axes[: len(each.shape)]))
            if each.rival_values and not self.takes_lengths(each.axes):
                raise self.error(
                    f"The model marks the padding of {each.name!r} with different values, "
                    f"{[each.padding_value, *each.rival_values]}. Give it a `valid_length` input "
                    "and `SequenceMask` layers."
                )
        return self

    def takes_lengths(self, level: Axes) -> bool:
        """Whether the model is told the lengths of that axis."""
        return self.keyword or any(each.is_length and each.axes == level for each in self.inputs)

    def fixed_width(self, level: Axes) -> int | None:
        """The steps that the model requires on that axis, if it does."""
        widths = (each.shape[len(level) - 1] for each in self._on(level))
        return next(filter(None, widths), None)

    def side(self, level: Axes) -> str:
        return "left" if any(each.side == "left" for each in self._on(level)) else "right"

    @property
    def pads_left(self) -> bool:
        return any(each.side == "left" for each in self.sequences)

    def on_the_left(self) -> "ModelSignature | None":
        """The same inputs padded on the left, if the model can be told of such padding."""

        def may_move(each: ModelInput) -> bool:
            told = [e for e in self.inputs if e.is_length and e.axes == each.axes]
            if told or self.keyword or each.ragged or len(each.axes) > 1:
                return bool(told) and all(e.is_mask for e in told)
            valued = [e for e in self._on(each.axes) if e.padding_value is not None]
            return bool(valued) and not any(e.only_trailing for e in valued)

        if self.pads_left or not self.sequences or not all(map(may_move, self.sequences)):
            return None
        return replace(self, inputs=tuple(replace(each, side="left") for each in self.inputs))

    def attaches_mask(self, each: ModelInput) -> bool:
        """Whether a padded input gets a Keras mask, because the model makes none from lengths.

        A layer that tells padding by its value makes the mask of two levels itself.
        """
        makes_own = len(each.axes) == 2 and each.padding_value is not None
        measured = any(other.measures and other.axes == each.axes for other in self.inputs)
        return not (self.keyword or measured or makes_own)

    def arguments(
        self, x: list[Tensor], lengths: Mapping[Axes, Tensor], masks: Mapping[Axes, Tensor]
    ) -> tuple[Nest, dict[str, Nest]]:
        """The model's first argument and its keywords, from a tensor for each of `data`."""
        data = iter(x)
        flat = [each.told(lengths, masks) if each.is_length else next(data) for each in self.inputs]
        inputs = tree.pack_sequence_as(self.structure, flat)
        if not (self.keyword and self.levels):
            return inputs, {}
        return inputs, {"valid_length": self.valid_length(lengths, self.nests_lengths)}

    def _on(self, level: Axes) -> list[ModelInput]:
        return [each for each in self.sequences if level in each.levels]
