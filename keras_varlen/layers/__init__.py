"""Keras layers whose results do not depend on padding."""

from keras_varlen.layers._bidirectional import Bidirectional
from keras_varlen.layers._recurrent import GRU, LSTM, RNN, SimpleRNN
from keras_varlen.layers._sequence import Pad, SequenceLast, SequenceMask, SequenceReverse

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Bidirectional",
    "Pad",
    "SequenceLast",
    "SequenceMask",
    "SequenceReverse",
    "SimpleRNN",
]
