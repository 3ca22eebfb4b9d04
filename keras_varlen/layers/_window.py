"""The one way in which convolutions, pooling and spectrograms honour a mask.

Each row's valid steps move to the front of a filled buffer, at the offset where the
row's own padding would put them. An ordinary operation on that buffer then gives
every row what it gives alone, whatever kind of mask the row had.
"""

from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Size, Tensor
from keras_varlen._core import masking
from keras_varlen._core.masking import Prefix
from keras_varlen._keras import map_predictions
from keras_varlen.layers._base import SequenceLayer, with_mask

_POOLS = (
    keras.layers.AveragePooling1D,
    keras.layers.AveragePooling2D,
    keras.layers.AveragePooling3D,
    keras.layers.MaxPooling1D,
    keras.layers.MaxPooling2D,
    keras.layers.MaxPooling3D,
)
WINDOW_LAYERS = (
    *_POOLS,
    keras.layers.Conv1D,
    keras.layers.Conv2D,
    keras.layers.Conv3D,
    keras.layers.DepthwiseConv1D,
    keras.layers.DepthwiseConv2D,
    keras.layers.SeparableConv1D,
    keras.layers.SeparableConv2D,
    keras.layers.Conv1DTranspose,
    keras.layers.Cropping1D,
    keras.layers.MelSpectrogram,
    keras.layers.STFTSpectrogram,
    keras.layers.ZeroPadding1D,
)


@dataclass(frozen=True)
class Window:
    """A window that slides along time."""

    span: int  # The steps that one output reads across, including the gaps of dilation
    stride: int
    padding: str  # "valid", "same" or "causal", and "reflect" in a `ReflectedWindow`

    @property
    def keeps_steps(self) -> bool:
        """Whether each step has an output of its own, which can then stay in its place."""
        return self.stride == 1 and (self.padding != "valid" or self.span == 1)

    @property
    def time_behaviour(self) -> str:
        if self.keeps_steps and self.span == 1:
            return "stepwise"
        return "causal" if self.keeps_steps and self.padding == "causal" else "window"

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
        """The width of the buffer, and the offset in it at which each row starts.

        `pads` says whether the operation adds the window's padding itself.
        """
        if self.padding == "valid" or (pads and (self.stride == 1 or self.padding == "causal")):
            return time, 0
        outputs = self.output_length(time)
        if not pads:
            return (outputs - 1) * self.stride + self.span, self.lead(length)
        # At a multiple of the stride the operation pads least, so rows only move right.
        # The last window ends the buffer, as spare steps shift TensorFlow's 3-D CPU kernel.
        width = outputs * self.stride + min(self.span, self.stride)
        return width, self.lead(length) - self.lead(self.stride)

    def read(self, place: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """For places counted from a row's start: the step that each holds, and if it holds one."""
        inside = (place >= 0) & (place < length)
        return ops.where(inside, place, 0), inside


@dataclass(frozen=True)
class TransposedWindow(Window):
    """A window that makes a row longer, and is anchored at its start. An empty row stays so."""

    first: int  # The output length for one step

    @property
    def keeps_steps(self) -> bool:
        return self.stride == 1 and self.first == 1

    @property
    def shortest(self) -> int:
        return 1 if self.first else 2

    def output_length(self, length: Size) -> Size:
        return _unless_empty(length, (length - 1) * self.stride + self.first)

    def layout(self, time: Size, length: Tensor, pads: bool) -> tuple[Size, Size]:
        return time, 0


@dataclass(frozen=True)
class ReflectedWindow(Window):
    """A centred window, which sees a row's mirror image beyond each of its ends."""

    @property
    def keeps_steps(self) -> bool:
        return False

    def output_length(self, length: Size) -> Size:
        return _unless_empty(length, (length - self.span % 2 + self.stride) // self.stride)

    def layout(self, time: Size, length: Tensor, pads: bool) -> tuple[Size, Size]:
        return time + self.span // 2 * 2, self.span // 2

    def read(self, place: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        period = ops.maximum(2 * length - 2, 1)
        phase = ops.maximum(place, -place) % period
        step = ops.minimum(phase, period - phase)
        return step, step < length


def _unless_empty(length: Size, size: Size) -> Size:
    return ops.where(length > 0, size, 0) if ops.is_tensor(length) else size * (length != 0)


def _at_least_zero(size: Size) -> Size:
    if ops.is_tensor(size):
        return ops.maximum(size, 0)
    return max(size, 0) if isinstance(size, int) else size


def window_of(layer: keras.Layer) -> Window:
    """The window along time of one of `WINDOW_LAYERS`, from Keras or from this package."""
    if isinstance(layer, _POOLS):
        return Window(layer.pool_size[0], layer.strides[0], layer.padding.lower())
    if isinstance(layer, keras.layers.Cropping1D):
        return Window(sum(layer.cropping) + 1, 1, "valid")
    if isinstance(layer, keras.layers.ZeroPadding1D):
        return TransposedWindow(1, 1, "valid", sum(layer.padding) + 1)
    if isinstance(layer, keras.layers.STFTSpectrogram):
        step = layer.frame_step or layer.frame_length // 2
        return Window(layer.frame_length, step, layer.padding)
    if isinstance(layer, keras.layers.MelSpectrogram):
        return ReflectedWindow(layer.fft_length, layer.sequence_stride, "reflect")
    span, stride = (layer.kernel_size[0] - 1) * layer.dilation_rate[0] + 1, layer.strides[0]
    if isinstance(layer, keras.layers.Conv1DTranspose):
        shape = keras.layers.Conv1DTranspose.compute_output_shape(layer, (1, 2, 2))
        two_steps = shape[2 if is_channels_first(layer) else 1]
        return TransposedWindow(span, stride, layer.padding, two_steps - stride)
    return Window(span, stride, layer.padding)


def is_channels_first(layer: keras.Layer) -> bool:
    return getattr(layer, "data_format", None) == "channels_first"


class WindowLayer(SequenceLayer):
    """Makes the Keras layer that follows it among a class's bases honour masks."""

    _pads = True  # Whether the operation on the buffer adds the window's padding itself
    _filler = 0.0  # What the buffer holds round each row's steps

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

    def _on_buffer(self, buffer: Tensor, inside: Tensor) -> Tensor:
        """The operation on masked rows. `inside` marks their steps in the buffer."""
        return self._operate(buffer)

    def _slide(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs for masked rows, and their mask."""
        window, is_prefix = self._window, masking.prefix_lengths(mask) is not None
        batch, time = ops.shape(x)[:2]
        x, mask = (masking.never_empty(t, window.shortest) for t in (x, mask))
        prefix, steps = Prefix.of(mask, is_prefix, reverse=False), ops.shape(mask)[1]
        length = ops.expand_dims(prefix.lengths, 1)
        width, offset = window.layout(steps, length, self._pads)
        if is_prefix and width is steps and isinstance(offset, int) and not offset:
            buffer, inside = x, mask  # The steps already stand where the buffer wants them.
        else:
            place = ops.arange(width, dtype="int32")[None] - offset + ops.zeros_like(length)
            step, inside = window.read(place, length)
            step = step if is_prefix else native.take_steps(prefix.source, step)
            buffer = native.take_steps(x, step)
        y = self._on_buffer(masking.fill(buffer, inside, self._filler), inside)

        lengths, kept = window.output_length(length), (batch, window.output_length(time))
        if not window.keeps_steps:
            mask = ops.arange(ops.shape(y)[1], dtype="int32") < lengths
        mask = masking.crop(mask, kept)
        if is_prefix or not window.keeps_steps:
            masking.as_prefix(mask, masking.crop(ops.squeeze(lengths, 1), (batch,)))

        def in_place(t: Tensor) -> Tensor:
            return masking.crop(prefix.to_places(t) if window.keeps_steps else t, kept)

        return masking.fill_output(map_predictions(in_place, y), mask), mask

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
