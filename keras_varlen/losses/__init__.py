"""Losses that see only valid steps."""

from keras_varlen.losses._labelling import CRF, CTC
from keras_varlen.losses._masked import Masked

__all__ = ["CRF", "CTC", "Masked"]
