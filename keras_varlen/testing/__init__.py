"""Checks that padding does not change the results of a layer or a cell."""

from keras_varlen.testing._contract import assert_contract

__all__ = ["assert_contract"]
