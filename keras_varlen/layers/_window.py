"""The window and mask arithmetic that convolutions and pooling share.

Each row's valid steps move to the front of a filled buffer, at the offset where the
row's own padding would put them. An ordinary operation on that buffer then gives
every row what it gives alone, whatever kind of mask the row had.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Size, Tensor
from keras_varlen._core import masking
from keras_varlen.layers._base import SequenceLayer, with_mask


@dataclass(frozen=True)
class Window:
    """A window that slides along time."""

    span: int  # With dilation
    stride: int
    padding: str  # "valid", "same" or "causal"

    @property
    def keeps_steps(self) -> bool:
        """Whether each step has an output of its own, which can then stay in its place."""
        return self.stride == 1 and (self.padding != "valid" or self.span == 1)

    @property
    def shortest(self) -> int:
        """The shortest input that has an output."""
        return self.span if self.padding == "valid" else 1

    def output_length(self, length: Size) -> Size:
        # ONNX would round a negative quotient up.
        return _at_least_zero(length - self.shortest + self.stride) // self.stride

    def lead(self, length: Size) -> Size:
        """The steps of padding that go before a row of this length."""
        if self.padding != "same":
            return self.span - 1 if self.padding == "causal" else 0
        return _at_least_zero(self.span - 1 - (length + self.stride - 1) % self.stride) // 2

    def layout(self, time: Size, length: Tensor, pads: bool) -> tuple[Size, Size]:
        """The buffer's width and the rows' offsets. `pads`: the operation pads by itself."""
        if self.padding == "valid" or (pads and (self.stride == 1 or self.padding == "causal")):
            return time, 0
        outputs = self.output_length(time)
        if not pads:
            return (outputs - 1) * self.stride + self.span, self.lead(length)
        # At a multiple of the stride the operation pads least, so rows only move right.
        return (outputs + 1) * self.stride, self.lead(length) - self.lead(self.stride)


@dataclass(frozen=True)
class TransposedWindow(Window):
    """The window of a transposed convolution, which is anchored at a row's start."""

    first: int  # The output length for one step

    @property
    def keeps_steps(self) -> bool:
        return self.stride == 1 and self.first == 1

    @property
    def shortest(self) -> int:
        return 1 if self.first else 2

    def output_length(self, length: Size) -> Size:
        full = (length - 1) * self.stride + self.first
        return ops.where(length > 0, full, 0) if ops.is_tensor(length) else full * (length != 0)

    def layout(self, time: Size, length: Tensor, pads: bool) -> tuple[Size, Size]:
        return time, 0


def _at_least_zero(size: Size) -> Size:
    if ops.is_tensor(size):
        return ops.maximum(size, 0)
    return max(size, 0) if isinstance(size, int) else size


def slide(
    window: Window,
    operation: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    mask: Tensor,
    *,
    pads: bool,
    value: float = 0,
) -> tuple[Tensor, Tensor]:
    """Applies `operation(buffer, its mask)`, and returns the outputs and their mask."""
    batch, time = ops.shape(x)[:2]
    x, mask = (masking.never_empty(t, window.shortest) for t in (x, mask))
    length, steps = masking.count(mask)[:, None], ops.shape(mask)[1]
    width, offset = window.layout(steps, length, pads)
    place = ops.arange(width, dtype="int32")[None] - offset + ops.zeros_like(length)
    inside = (place >= 0) & (place < length)
    source = native.take_steps(masking.valid_first(mask), ops.where(inside, place, 0))
    y = operation(masking.fill(native.take_steps(x, source), inside, value), inside)

    if window.keeps_steps:
        y = native.take_steps(y, masking.rank(mask))
    else:
        mask = ops.arange(ops.shape(y)[1], dtype="int32") < window.output_length(length)
    kept = batch, window.output_length(time)
    y, mask = masking.crop(y, kept), masking.crop(mask, kept)
    return masking.fill(y, mask), mask


class WindowLayer(SequenceLayer):
    """Makes the Keras layer that follows it among a class's bases honour masks."""

    @property
    def _window(self) -> Window:
        span = (self.kernel_size[0] - 1) * self.dilation_rate[0] + 1
        return Window(span, self.strides[0], self.padding)

    def _operate(self, x: Tensor) -> Tensor:
        return super().call(x)

    def _slide(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return slide(self._window, lambda buffer, _: self._operate(buffer), x, mask, pads=True)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.data_format == "channels_first":
            refuse_channels_first(self, mask)
            return super().call(inputs)
        x, mask = self._masked_input(inputs, None, mask)
        if mask is not None:
            return with_mask(*self._slide(x, mask))
        batch, time = ops.shape(x)[:2]
        y = self._operate(masking.never_empty(x, self._window.shortest))
        return masking.crop(y, (batch, self._window.output_length(time)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, time, features = input_shape
        if self.data_format == "channels_first":
            return super().compute_output_shape(input_shape)
        # Keras refuses an input shorter than the window; here it has no output.
        features = super().compute_output_shape((batch, None, features))[2]
        return batch, None if time is None else self._window.output_length(time), features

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
