"""Convolutions and upsampling along time."""

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen.layers._base import SequenceLayer, with_mask
from keras_varlen.layers._window import TransposedWindow, Window, WindowLayer


@keras.saving.register_keras_serializable("keras_varlen")
class Conv1D(WindowLayer, keras.layers.Conv1D):
    """`keras.layers.Conv1D` over the valid steps of each row.

    Masked steps are skipped, padded outputs are zero, and the mask goes on. Where
    each step has an output of its own, that stays in its place; otherwise the valid
    outputs form a prefix. A row shorter than a `"valid"` window becomes empty.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((2, 5, 3)), [5, 2])
        >>> y = kv.layers.Conv1D(4, 3, strides=2, padding="same")(x)
        >>> keras.ops.convert_to_numpy(kv.ops.mask_to_length(kv.ops.get_mask(y))).tolist()
        [3, 1]
    """


@keras.saving.register_keras_serializable("keras_varlen")
class SeparableConv1D(WindowLayer, keras.layers.SeparableConv1D):
    """`keras.layers.SeparableConv1D`, treating masks as `kv.layers.Conv1D` does."""


@keras.saving.register_keras_serializable("keras_varlen")
class DepthwiseConv1D(WindowLayer, keras.layers.DepthwiseConv1D):
    """`keras.layers.DepthwiseConv1D`, treating masks as `kv.layers.Conv1D` does."""


@keras.saving.register_keras_serializable("keras_varlen")
class Conv1DTranspose(WindowLayer, keras.layers.Conv1DTranspose):
    """`keras.layers.Conv1DTranspose`, treating masks as `kv.layers.Conv1D` does.

    An empty row stays empty.
    """

    @property
    def _window(self) -> Window:
        plain = super()._window
        first = keras.layers.Conv1DTranspose.compute_output_shape(self, (1, 2, 2))
        length = first[1 if self.data_format == "channels_last" else 2] - plain.stride
        return TransposedWindow(plain.span, plain.stride, plain.padding, length)

    def _operate(self, x: Tensor) -> Tensor:
        (rate,), (size, *channels) = self.dilation_rate, self.kernel.shape
        if rate == 1:
            return super()._operate(x)
        # TensorFlow's CPU kernel takes no dilation, so spell it out with zeros.
        spread = masking.extend(ops.expand_dims(self.kernel, 1), rate - 1)
        kernel = ops.reshape(spread, (size * rate, *channels))[: self._window.span]
        y = ops.conv_transpose(
            x, kernel, self.strides, self.padding, self.output_padding, "channels_last"
        )
        return self.activation(y + self.bias if self.use_bias else y)


@keras.saving.register_keras_serializable("keras_varlen")
class UpSampling1D(SequenceLayer, keras.layers.UpSampling1D):
    """`keras.layers.UpSampling1D`, which repeats the mask too. Padded outputs are zero."""

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, None, mask)
        if mask is None:
            return super().call(x)
        return with_mask(super().call(masking.fill(x, mask)), self.compute_mask(x, mask))

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> Nest:
        return ops.repeat(previous_mask, self.size, 1) if ops.is_tensor(previous_mask) else None
