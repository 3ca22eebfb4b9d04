"""Keras layers whose results do not depend on padding."""

from keras_varlen.layers._attention import MultiHeadAttention
from keras_varlen.layers._convolution import (
    Conv1D,
    Conv1DTranspose,
    Conv2D,
    Conv3D,
    DepthwiseConv1D,
    DepthwiseConv2D,
    SeparableConv1D,
    SeparableConv2D,
)
from keras_varlen.layers._crf import CRF
from keras_varlen.layers._embedding import Embedding, PositionEmbedding
from keras_varlen.layers._normalization import BatchNormalization, GroupNormalization, Normalization
from keras_varlen.layers._pooling import (
    AttentionPooling,
    AveragePooling1D,
    AveragePooling2D,
    AveragePooling3D,
    GlobalAveragePooling1D,
    GlobalAveragePooling2D,
    GlobalAveragePooling3D,
    GlobalMaxPooling1D,
    GlobalMaxPooling2D,
    GlobalMaxPooling3D,
    MaxPooling1D,
    MaxPooling2D,
    MaxPooling3D,
)
from keras_varlen.layers._reshaping import Cropping1D, RepeatVector, UpSampling1D, ZeroPadding1D
from keras_varlen.layers._rnn import (
    GRU,
    LSTM,
    RNN,
    Bidirectional,
    ConvLSTM1D,
    ConvLSTM2D,
    ConvLSTM3D,
    SimpleRNN,
)
from keras_varlen.layers._sequence import Pad, SequenceLast, SequenceMask, SequenceReverse
from keras_varlen.layers._softmax import Softmax
from keras_varlen.layers._spectrogram import MelSpectrogram, STFTSpectrogram
from keras_varlen.layers._strategies import KeepMask, SkipPadding, Unpadded
from keras_varlen.layers._time_distributed import TimeDistributed

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "AttentionPooling",
    "AveragePooling1D",
    "AveragePooling2D",
    "AveragePooling3D",
    "BatchNormalization",
    "Bidirectional",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv3D",
    "ConvLSTM1D",
    "ConvLSTM2D",
    "ConvLSTM3D",
    "Cropping1D",
    "DepthwiseConv1D",
    "DepthwiseConv2D",
    "Embedding",
    "GlobalAveragePooling1D",
    "GlobalAveragePooling2D",
    "GlobalAveragePooling3D",
    "GlobalMaxPooling1D",
    "GlobalMaxPooling2D",
    "GlobalMaxPooling3D",
    "GroupNormalization",
    "KeepMask",
    "MaxPooling1D",
    "MaxPooling2D",
    "MaxPooling3D",
    "MelSpectrogram",
    "MultiHeadAttention",
    "Normalization",
    "Pad",
    "PositionEmbedding",
    "RepeatVector",
    "STFTSpectrogram",
    "SeparableConv1D",
    "SeparableConv2D",
    "SequenceLast",
    "SequenceMask",
    "SequenceReverse",
    "SimpleRNN",
    "SkipPadding",
    "Softmax",
    "TimeDistributed",
    "Unpadded",
    "UpSampling1D",
    "ZeroPadding1D",
]
