"""Spectrograms: a masked waveform goes in, and masked frames come out."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import native, target
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32, check_choice, to_numpy
from keras_varlen._keras import get_mask
from keras_varlen.layers._base import with_mask, with_symbolic_mask
from keras_varlen.layers._window import WindowLayer, is_channels_first


@keras.saving.register_keras_serializable("keras_varlen")
class STFTSpectrogram(WindowLayer, keras.layers.STFTSpectrogram):
    """`keras.layers.STFTSpectrogram`, treating masks as `kv.layers.Conv1D` does.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((2, 20, 1)), [20, 12])
        >>> y = kv.layers.STFTSpectrogram(frame_length=8, frame_step=4)(x)
        >>> keras.ops.convert_to_numpy(kv.ops.mask_to_length(kv.ops.get_mask(y))).tolist()
        [4, 2]
    """

    def _on_buffer(self, buffer: Tensor, inside: Tensor) -> Tensor:
        """Keras' result, without the NaN gradient that the angle of a silent frame would have."""
        if self.mode != "angle":
            return self._operate(buffer)
        channels = []
        for channel in ops.split(buffer, buffer.shape[2], axis=2):
            real, imag = (
                ops.conv(channel, kernel, self._window.stride, self.padding, "channels_last")
                for kernel in (self.real_kernel, self.imag_kernel)
            )
            silent = ops.equal(real, 0) & ops.equal(imag, 0)
            channels.append(ops.arctan2(imag, masking.fill(real, ~silent, 1)))
        return ops.stack(channels, 3) if self.expand_dims else ops.concatenate(channels, 2)


@keras.saving.register_keras_serializable("keras_varlen")
class MelSpectrogram(WindowLayer, keras.layers.MelSpectrogram):
    """`keras.layers.MelSpectrogram` over the valid samples of each `(batch, samples)` row.

    Frames that reach beyond a row's valid samples see that row mirrored at its own ends,
    repeatedly if the row is short. `top_db` is measured from each row's own peak. Without a
    mask, it is measured from the peak of the whole batch, as in Keras. In the output, a row's
    valid frames come first, and the other frames are zero.

    Args:
        data_format: The layout of the outputs. `"channels_first"` is Keras' own,
            `(batch, bins, frames)`, and has a mask of that shape. `"channels_last"` is
            `(batch, frames, bins)` with a `(batch, frames)` mask, which sequence layers take.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((2, 40)), [40, 12])
        >>> y = kv.layers.MelSpectrogram(16, 8, num_mel_bins=3, data_format="channels_last")(x)
        >>> keras.ops.convert_to_numpy(kv.ops.mask_to_length(kv.ops.get_mask(y))).tolist()
        [6, 2]
    """

    _pads = False

    def __init__(self, *args: Any, data_format: str = "channels_first", **kwargs: Any) -> None:
        check_choice("data_format", data_format, ("channels_first", "channels_last"))
        super().__init__(*args, **kwargs)
        self.data_format = data_format

    @property
    def time_behaviour(self) -> str:
        """`"global"` in decibels, whose floor follows from the row's peak, or else `"window"`."""
        return "global" if self.power_to_db else "window"

    def _prepare_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # In a graph, Keras casts the input of a preprocessing layer, and loses its mask.
        if ops.is_tensor(x := args[0]) and kwargs.get("mask") is None and get_mask(x) is not None:
            kwargs["mask"] = get_mask(x)
        return args, kwargs

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        # An input that is no tensor of this backend comes from a `tf.data` pipeline.
        if len(inputs.shape) != 2 or not ops.is_tensor(inputs):
            return self._as_keras(inputs, mask)
        x, mask = self._masked_input(inputs, None, mask)
        given = masking.full_mask(x) if mask is None else mask
        y, valid = self._slide(at_least_float32(x), given)
        if self.power_to_db:
            y = self._decibels(y, valid, axes=(0, 1, 2) if mask is None else (1, 2))
        y = ops.cast(y, self.compute_dtype)
        y = ops.transpose(y, (0, 2, 1)) if is_channels_first(self) else y
        return y if mask is None else with_mask(y, self._output_mask(valid))

    def _as_keras(self, inputs: Any, mask: Any) -> Any:
        if mask is not None or not is_channels_first(self):
            raise ValueError(
                f"With a mask or data_format='channels_last', layer {self.name!r} needs a "
                f"`(batch, samples)` tensor of Keras' backend. Received: a "
                f"{type(inputs).__name__} of shape {tuple(inputs.shape)}"
            )
        return self._operate(inputs)

    def _on_buffer(self, buffer: Tensor, inside: Tensor) -> Tensor:
        """The power in each mel bin."""
        real, imag = self._fourier(buffer)  # (batch, frames, frequencies)
        power = real * real + imag * imag
        if self.mag_exp != 2:
            sounds = ops.not_equal(power, 0)  # A root has no finite slope at zero.
            power = masking.fill(masking.fill(power, sounds, 1) ** (self.mag_exp / 2), sounds)
        frequencies, band = self.fft_length // 2 + 1, (self.min_freq, self.max_freq)
        matrix = self.linear_to_mel_weight_matrix(
            self.num_mel_bins, frequencies, self.sampling_rate, *band
        )
        return ops.matmul(power, ops.cast(matrix, power.dtype))

    def _fourier(self, buffer: Tensor) -> list[Tensor]:
        sizes = self.sequence_length, self.sequence_stride, self.fft_length
        if target.runtime() not in ("onnx", "litert"):
            return ops.stft(buffer, *sizes, window=self.window, center=False)
        # Neither converter takes every FFT, so there the transform is a convolution.
        basis = np.fft.rfft(np.diag(self._taper()))[:, None]  # (samples, 1, frequencies)
        kernels = (native.from_numpy(part.astype("float32")) for part in (basis.real, basis.imag))
        x, stride = ops.expand_dims(buffer, 2), self.sequence_stride
        return [ops.conv(x, k, stride, "valid", "channels_last") for k in kernels]

    def _taper(self) -> np.ndarray:
        """The weight of each sample of a frame, as an export's TensorFlow computes it."""
        size, spare = self.sequence_length, self.fft_length - self.sequence_length
        if self.window is None:
            return np.ones(self.fft_length)
        if isinstance(self.window, str):
            make = {"hann": np.hanning, "hamming": np.hamming}[self.window]
            taper = make(size + 1 - size % 2)[:size]  # Only one of even size is periodic.
        else:
            taper = to_numpy(self.window)
        return np.pad(taper, (spare // 2, spare - spare // 2))

    def _decibels(self, power: Tensor, valid: Tensor, axes: tuple[int, ...]) -> Tensor:
        reference = math.log10(max(abs(self.ref_power), self.min_power))
        level = 10 * (ops.log10(ops.maximum(power, self.min_power)) - reference)
        # `never_empty` gives the maximum something to see, and `crop` undoes it.
        levels, counted = masking.never_empty(level), masking.never_empty(valid)
        peak = ops.max(masking.fill(levels, counted, -math.inf), axis=axes, keepdims=True)
        floored = masking.fill(ops.maximum(levels, peak - self.top_db), counted)
        return masking.crop(floored, ops.shape(level)[:2])

    def _output_mask(self, valid: Tensor) -> Tensor:
        if not is_channels_first(self):
            return valid
        return ops.tile(ops.expand_dims(valid, 1), (1, self.num_mel_bins, 1))

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        if rank:
            with_symbolic_mask(outputs, 3 if is_channels_first(self) else 2)

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> Nest:
        if not ops.is_tensor(previous_mask):
            return previous_mask
        return self._output_mask(super().compute_mask(inputs, previous_mask))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        # Keras' own count is one too many for some lengths.
        *rows, samples = input_shape
        frames = None if samples is None else self._window.output_length(samples)
        if is_channels_first(self):
            return *rows, self.num_mel_bins, frames
        return *rows, frames, self.num_mel_bins

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "data_format": self.data_format}
