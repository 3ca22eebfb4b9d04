"""Variable-length sequences for Keras: padding never changes the answer."""

from keras_varlen import cells, data, decoding, layers, losses, metrics, ops, testing
from keras_varlen._core.checks import PaddingWarning
from keras_varlen._engine.recurrent.dispatch import EngineChoice, which_engine
from keras_varlen._engine.recurrent.unroll import unroll
from keras_varlen._host.padding import PackedSequence, pack, pad, unpack, unpad
from keras_varlen._keras.authors import claim_ours as _claim_ours
from keras_varlen._tools.convert.convert import convert
from keras_varlen._tools.convert.weights import copy_weights
from keras_varlen._tools.export.export import export
from keras_varlen._tools.fit.fit import evaluate, fit
from keras_varlen._tools.predict.predict import predict
from keras_varlen._tools.stream.stream import Stream, stream
from keras_varlen.cells._structure import from_torch

_claim_ours()

__version__ = "0.4.0"

__all__ = [
    "EngineChoice",
    "PackedSequence",
    "PaddingWarning",
    "Stream",
    "cells",
    "convert",
    "copy_weights",
    "data",
    "decoding",
    "evaluate",
    "export",
    "fit",
    "from_torch",
    "layers",
    "losses",
    "metrics",
    "ops",
    "pack",
    "pad",
    "predict",
    "stream",
    "testing",
    "unpack",
    "unpad",
    "unroll",
    "which_engine",
]
