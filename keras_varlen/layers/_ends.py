"""Cropping and padding at the ends of each row."""

import keras

from keras_varlen.layers._window import WindowLayer


@keras.saving.register_keras_serializable("keras_varlen")
class Cropping1D(WindowLayer, keras.layers.Cropping1D):
    """`keras.layers.Cropping1D`, which drops each row's own first and last valid steps.

    In the output, a row's remaining steps come first and its padding follows. A row with too
    few steps becomes empty.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.arange(1.0, 6.0).reshape(1, 5, 1), [4])
        >>> keras.ops.convert_to_numpy(kv.layers.Cropping1D(1)(x)).ravel().tolist()
        [2.0, 3.0, 0.0]
    """


@keras.saving.register_keras_serializable("keras_varlen")
class ZeroPadding1D(WindowLayer, keras.layers.ZeroPadding1D):
    """`keras.layers.ZeroPadding1D`, which puts zeros round each row's valid steps.

    The added zeros count as valid steps. In the output, a row's valid steps come first and its
    padding follows. An empty row stays empty.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((3, 4, 1)), [4, 1, 0])
        >>> y = kv.layers.ZeroPadding1D((2, 1))(x)
        >>> keras.ops.convert_to_numpy(kv.ops.mask_to_length(kv.ops.get_mask(y))).tolist()
        [7, 4, 0]
    """
