"""Reads what a call does along time and across rows, from its operations. No data are run.

`tracing.py` traces the call at one size, with `stand_ins.py` for the layers whose behaviour is
known. `flow.py` follows the steps through two such traces. `reader.py` chooses the sizes and
gives the verdict.
"""

# ruff: noqa: F401
from keras_varlen._reading.reader import read, read_wrapped
from keras_varlen._reading.reading import OutputReading, Reading
from keras_varlen._reading.stand_ins import (
    call_new,
    declared,
    is_reading,
    origin,
    stand_in,
    unwatched,
)
from keras_varlen._reading.sums import adds_up
from keras_varlen._reading.tracing import Call, Spec, own_mask
