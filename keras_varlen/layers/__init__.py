"""Keras layers whose results do not depend on padding."""

from keras_varlen.layers._attention import MultiHeadAttention
from keras_varlen.layers._bidirectional import Bidirectional
from keras_varlen.layers._convolution import (
    Conv1D,
    Conv1DTranspose,
    DepthwiseConv1D,
    SeparableConv1D,
    UpSampling1D,
)
from keras_varlen.layers._embedding import Embedding
from keras_varlen.layers._normalization import BatchNormalization, GroupNormalization, Normalization
from keras_varlen.layers._pooling import (
    AttentionPooling,
    AveragePooling1D,
    GlobalAveragePooling1D,
    GlobalMaxPooling1D,
    MaxPooling1D,
)
from keras_varlen.layers._recurrent import GRU, LSTM, RNN, SimpleRNN
from keras_varlen.layers._sequence import Pad, SequenceLast, SequenceMask, SequenceReverse
from keras_varlen.layers._stepwise import KeepMask
from keras_varlen.layers._time_distributed import TimeDistributed

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AttentionPooling",
    "AveragePooling1D",
    "BatchNormalization",
    "Bidirectional",
    "Conv1D",
    "Conv1DTranspose",
    "DepthwiseConv1D",
    "Embedding",
    "GlobalAveragePooling1D",
    "GlobalMaxPooling1D",
    "GroupNormalization",
    "KeepMask",
    "MaxPooling1D",
    "MultiHeadAttention",
    "Normalization",
    "Pad",
    "SeparableConv1D",
    "SequenceLast",
    "SequenceMask",
    "SequenceReverse",
    "SimpleRNN",
    "TimeDistributed",
    "UpSampling1D",
]
