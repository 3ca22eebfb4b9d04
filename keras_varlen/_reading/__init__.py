"""Reads what a call does along time and across rows, from its operations. No data are run.

`tracing.py` traces the call at one size, with `stand_ins.py` for the layers whose behaviour is
known. `flow.py` follows the steps through two such traces. `reader.py` chooses the sizes and
gives the verdict.
"""

from keras_varlen._reading.reader import adds_up, read, read_wrapped
from keras_varlen._reading.reading import OutputReading, Reading
from keras_varlen._reading.stand_ins import (
    call_new,
    declared,
    is_reading,
    origin,
    stand_in,
    unwatched,
)
from keras_varlen._reading.tracing import Call, Spec, own_mask

__all__ = [
    "Call",
    "OutputReading",
    "Reading",
    "Spec",
    "adds_up",
    "call_new",
    "declared",
    "is_reading",
    "origin",
    "own_mask",
    "read",
    "read_wrapped",
    "stand_in",
    "unwatched",
]
