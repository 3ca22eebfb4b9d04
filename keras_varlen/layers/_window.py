"""The one way in which convolutions, pooling and spectrograms honour a mask.

Each row's valid steps move to the front of a filled buffer, at the offset where the
row's own padding would put them. An ordinary operation on that buffer then gives
every row what it gives alone, whatever kind of mask the row had.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.masking import Prefix
from keras_varlen._keras import map_predictions
from keras_varlen.layers._base import SequenceLayer, with_mask
from keras_varlen.layers._geometry import Window, is_channels_first, window_of


def slide(
    window: Window,
    operation: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    mask: Tensor,
    *,
    pads: bool,
    value: float = 0,
) -> tuple[Tensor, Tensor]:
    """Applies `operation(buffer, its mask)`, and returns the outputs and their mask.

    `pads` says whether the operation adds the window's padding itself. `value` fills the buffer
    round each row's steps.
    """
    (batch, time), is_prefix = ops.shape(x)[:2], masking.prefix_lengths(mask) is not None
    x, mask = (masking.never_empty(t, window.shortest) for t in (x, mask))
    prefix, steps = Prefix.of(mask, is_prefix, reverse=False), ops.shape(mask)[1]
    length = ops.expand_dims(prefix.lengths, 1)
    width, offset = window.layout(steps, length, pads)
    if is_prefix and width is steps and isinstance(offset, int) and not offset:
        buffer, inside = x, mask  # The steps already stand where the buffer wants them.
    else:
        place = ops.arange(width, dtype="int32")[None] - offset + ops.zeros_like(length)
        step, inside = window.read(place, length)
        buffer = native.take_steps(x, step if is_prefix else native.take_steps(prefix.source, step))
    y = operation(masking.fill(buffer, inside, value), inside)

    lengths = window.output_length(length)
    if not window.keeps_steps:
        mask = ops.arange(ops.shape(y)[1], dtype="int32") < lengths
    kept = batch, window.output_length(time)
    mask = masking.crop(mask, kept)
    if is_prefix or not window.keeps_steps:
        masking.as_prefix(mask, masking.crop(ops.squeeze(lengths, 1), (batch,)))

    def in_place(t: Tensor) -> Tensor:
        return masking.crop(prefix.to_places(t) if window.keeps_steps else t, kept)

    return masking.fill_output(map_predictions(in_place, y), mask), mask


class WindowLayer(SequenceLayer):
    """Makes the Keras layer that follows it among a class's bases honour masks."""

    @property
    def time_behaviour(self) -> str:
        """How the outputs depend on the steps of the input.

        The value is `"stepwise"` if each output reads only its own step, `"causal"` if each
        step has an output that reads no later step, and otherwise `"window"`.
        """
        return "window" if is_channels_first(self) else self._window.time_behaviour

    @property
    def _window(self) -> Window:
        return window_of(self)

    def _operate(self, x: Tensor) -> Tensor:
        return super().call(x)

    def _slide(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return slide(self._window, lambda buffer, _: self._operate(buffer), x, mask, pads=True)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if is_channels_first(self):
            refuse_channels_first(self, mask)
            return self._operate(inputs)
        x, mask = self._masked_input(inputs, None, mask)
        if mask is not None:
            return with_mask(*self._slide(x, mask))
        batch, time = ops.shape(x)[:2]
        y = self._operate(masking.never_empty(x, self._window.shortest))
        kept = batch, self._window.output_length(time)
        return map_predictions(lambda t: masking.crop(t, kept), y)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, time, *step = input_shape
        if is_channels_first(self):
            return super().compute_output_shape(input_shape)
        # Keras refuses an input shorter than the window; here it has no output.
        step = super().compute_output_shape((batch, None, *step))[2:]
        return batch, None if time is None else self._window.output_length(time), *step

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> Nest:
        window = self._window
        if not ops.is_tensor(previous_mask) or window.keeps_steps:
            return previous_mask
        step = ops.arange(window.output_length(ops.shape(previous_mask)[1]), dtype="int32")
        return step < window.output_length(masking.count(previous_mask)[:, None])


def refuse_channels_first(layer: keras.Layer, mask: Any) -> None:
    if mask is not None:
        raise ValueError(
            f"Layer {layer.name!r} cannot honour a mask with data_format='channels_first', "
            "because Keras masks mark axis 1. Put time on axis 1, with 'channels_last'."
        )
