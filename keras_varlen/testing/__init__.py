"""Checks that padding does not change the results of a model, a layer or a cell."""

from keras_varlen.testing._contract import assert_contract
from keras_varlen.testing._invariance import assert_padding_invariant

__all__ = ["assert_contract", "assert_padding_invariant"]
