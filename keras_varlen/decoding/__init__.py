"""From scores to tokens: generation, a decoder with its searches, Viterbi, and CTC."""

from keras_varlen._host.tags import bio_forbidden
from keras_varlen.decoding._decoder import Decoder
from keras_varlen.decoding._generate import generate
from keras_varlen.decoding._labels import ctc_beam_search, ctc_greedy, viterbi
from keras_varlen.decoding._search import Decoded, beam_search, greedy

__all__ = [
    "Decoded",
    "Decoder",
    "beam_search",
    "bio_forbidden",
    "ctc_beam_search",
    "ctc_greedy",
    "generate",
    "greedy",
    "viterbi",
]
