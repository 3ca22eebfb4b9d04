"""Losses that see only valid steps."""

from keras_varlen.losses._crf import CRF
from keras_varlen.losses._ctc import CTC
from keras_varlen.losses._masked import Masked

__all__ = ["CRF", "CTC", "Masked"]
