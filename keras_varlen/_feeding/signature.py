"""The signature of a model: what each input is, and the form in which the model takes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops, tree

from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._host.signature import Axes, Input, Signature


@dataclass(frozen=True)
class ModelInput(Input):
    index: int = 0  # Among the model's flat inputs
    shape: Shape = ()  # Of one example. None is an axis that the model leaves free.
    dtype: str = "float32"
    holds: str | None = None  # "ids", "tokens" or "text", if a layer takes it as such
    ragged: bool = False
    measures: bool = False  # Whether these lengths reach a `valid_length` argument
    rival_values: tuple[Any, ...] = ()  # Padding values that conflict with `padding_value`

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

    def attaches_mask(self, each: ModelInput) -> bool:
        """Whether a padded input gets a Keras mask, because the model makes none from lengths.

        A layer that tells padding by its value makes the mask of two levels itself.
        """
        makes_own = len(each.axes) == 2 and each.padding_value is not None
        measured = any(other.measures and other.axes == each.axes for other in self.inputs)
        return not (self.keyword or measured or makes_own)

    def arguments(
        self, x: list[Tensor], lengths: Mapping[Axes, Tensor]
    ) -> tuple[Nest, dict[str, Nest]]:
        """The model's first argument and its keywords, from a tensor for each of `data`."""
        data = iter(x)

        def argument(each: ModelInput) -> Tensor:
            if not each.is_length:
                return next(data)
            column = len(each.shape) == len(each.axes)
            return ops.expand_dims(lengths[each.axes], -1) if column else lengths[each.axes]

        inputs = tree.pack_sequence_as(self.structure, list(map(argument, self.inputs)))
        if not (self.keyword and self.levels):
            return inputs, {}
        return inputs, {"valid_length": self.valid_length(lengths, self.nests_lengths)}

    def _on(self, level: Axes) -> list[ModelInput]:
        return [each for each in self.sequences if level in each.levels]
