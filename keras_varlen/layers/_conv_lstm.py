"""Keras' convolutional LSTMs, on this package's loop engine."""

import keras

from keras_varlen.layers._recurrent import OneWayLayer


class _ConvLSTM(OneWayLayer):
    """The convolutions run over the axes of a step, so along time this is any recurrence."""


@keras.saving.register_keras_serializable("keras_varlen")
class ConvLSTM1D(_ConvLSTM, keras.layers.ConvLSTM1D):
    """`keras.layers.ConvLSTM1D` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks,
    `valid_length` and `resets` as `kv.layers.RNN` does.

    Examples:
        >>> x = np.ones((2, 5, 3, 1))
        >>> tuple(kv.layers.ConvLSTM1D(4, 2)(x, valid_length=[5, 2]).shape)
        (2, 2, 4)
    """


@keras.saving.register_keras_serializable("keras_varlen")
class ConvLSTM2D(_ConvLSTM, keras.layers.ConvLSTM2D):
    """`keras.layers.ConvLSTM2D` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks,
    `valid_length` and `resets` as `kv.layers.RNN` does.

    Examples:
        >>> x = np.ones((2, 5, 3, 3, 1))
        >>> tuple(kv.layers.ConvLSTM2D(4, 2)(x, valid_length=[5, 2]).shape)
        (2, 2, 2, 4)
    """


@keras.saving.register_keras_serializable("keras_varlen")
class ConvLSTM3D(_ConvLSTM, keras.layers.ConvLSTM3D):
    """`keras.layers.ConvLSTM3D` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks,
    `valid_length` and `resets` as `kv.layers.RNN` does.

    Examples:
        >>> x = np.ones((2, 5, 3, 3, 3, 1))
        >>> tuple(kv.layers.ConvLSTM3D(4, 2)(x, valid_length=[5, 2]).shape)
        (2, 2, 2, 2, 4)
    """
