"""Convolutions along time."""

import inspect
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen.layers._base import SequenceLayer
from keras_varlen.layers._window import WindowLayer, is_channels_first


@keras.saving.register_keras_serializable("keras_varlen")
class Conv1D(WindowLayer, keras.layers.Conv1D):
    """`keras.layers.Conv1D` over the valid steps of each row.

    Each row gives the outputs that it would give without its masked steps. Outputs are zero at
    padding, and carry a mask that marks the valid ones.

    If every step has an output of its own, as with stride 1 and `"same"` or `"causal"` padding,
    each output stays at the position of its step. Otherwise a row's valid outputs come first,
    and its padding follows. A row that is shorter than a `"valid"` window has no valid outputs.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((2, 5, 3)), [5, 2])
        >>> y = kv.layers.Conv1D(4, 3, strides=2, padding="same")(x)
        >>> keras.ops.convert_to_numpy(kv.ops.mask_to_length(kv.ops.get_mask(y))).tolist()
        [3, 1]
    """


class _MayBeCausal(WindowLayer):
    """Adds `padding="causal"` to a 1-D convolution whose Keras namesake lacks it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super(SequenceLayer, self).__init__).bind(*args, **kwargs)
        if is_causal := str(given.arguments.get("padding")).lower() == "causal":
            given.arguments["padding"] = "valid"
        super().__init__(*given.args, **given.kwargs)
        self.padding: str = "causal" if is_causal else self.padding

    def _operate(self, x: Tensor) -> Tensor:
        if self.padding != "causal":
            return super()._operate(x)
        widths = [(0, 0)] * 3
        widths[2 if is_channels_first(self) else 1] = self._window.span - 1, 0
        return convolve_unpadded(self, native.pad(x, widths))


def convolve_unpadded(layer: keras.Layer, x: Tensor) -> Tensor:
    """What a plain, depthwise or separable 1-D convolution gives with `padding="valid"`."""
    if isinstance(layer, keras.layers.SeparableConv1D):
        convolve, kernels = ops.separable_conv, [layer.depthwise_kernel, layer.pointwise_kernel]
    elif isinstance(layer, keras.layers.DepthwiseConv1D):
        convolve, kernels = ops.depthwise_conv, [layer.kernel]
    else:
        convolve, kernels = ops.conv, [layer.kernel]
    kernels = [ops.cast(kernel, x.dtype) for kernel in kernels]
    y = convolve(x, *kernels, layer.strides, "valid", layer.data_format, layer.dilation_rate)
    if layer.use_bias:
        y = y + masking.to_rank(ops.cast(layer.bias, y.dtype), 2 if is_channels_first(layer) else 1)
    return layer.activation(y)


@keras.saving.register_keras_serializable("keras_varlen")
class SeparableConv1D(_MayBeCausal, keras.layers.SeparableConv1D):
    """`keras.layers.SeparableConv1D`, treating masks as `kv.layers.Conv1D` does.

    Unlike Keras' layer, this one also takes `padding="causal"`.
    """


@keras.saving.register_keras_serializable("keras_varlen")
class DepthwiseConv1D(_MayBeCausal, keras.layers.DepthwiseConv1D):
    """`keras.layers.DepthwiseConv1D`, treating masks as `kv.layers.Conv1D` does.

    Unlike Keras' layer, this one also takes `padding="causal"`.
    """


@keras.saving.register_keras_serializable("keras_varlen")
class Conv2D(WindowLayer, keras.layers.Conv2D):
    """`keras.layers.Conv2D` with time on axis 1, treating masks as `kv.layers.Conv1D` does.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((2, 5, 8, 1)), [5, 2])
        >>> y = kv.layers.Conv2D(4, 3, strides=2, padding="same")(x)
        >>> tuple(y.shape), tuple(kv.ops.get_mask(y).shape)
        ((2, 3, 4, 4), (2, 3))
    """


@keras.saving.register_keras_serializable("keras_varlen")
class SeparableConv2D(WindowLayer, keras.layers.SeparableConv2D):
    """`keras.layers.SeparableConv2D`, treating masks as `kv.layers.Conv2D` does."""


@keras.saving.register_keras_serializable("keras_varlen")
class DepthwiseConv2D(WindowLayer, keras.layers.DepthwiseConv2D):
    """`keras.layers.DepthwiseConv2D`, treating masks as `kv.layers.Conv2D` does."""


@keras.saving.register_keras_serializable("keras_varlen")
class Conv3D(WindowLayer, keras.layers.Conv3D):
    """`keras.layers.Conv3D`, treating masks as `kv.layers.Conv2D` does."""


@keras.saving.register_keras_serializable("keras_varlen")
class Conv1DTranspose(WindowLayer, keras.layers.Conv1DTranspose):
    """`keras.layers.Conv1DTranspose`, treating masks as `kv.layers.Conv1D` does.

    A row with no valid steps has no valid outputs.
    """

    def _operate(self, x: Tensor) -> Tensor:
        (rate,), (size, *channels) = self.dilation_rate, self.kernel.shape
        if rate == 1 or is_channels_first(self):
            return super()._operate(x)
        # TensorFlow's CPU kernel takes no dilation, so spell it out with zeros.
        spread = masking.extend(ops.expand_dims(self.kernel, 1), rate - 1)
        kernel = ops.reshape(spread, (size * rate, *channels))[: self._window.span]
        y = ops.conv_transpose(
            x, kernel, self.strides, self.padding, self.output_padding, "channels_last"
        )
        return self.activation(y + self.bias if self.use_bias else y)
