"""Lets a format put its own operations in the place of each `StringLookup`."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import keras

from keras_varlen._backend.types import Tensor
from keras_varlen._keras import hooks, sublayers

Lookup = Callable[[keras.layers.StringLookup, Tensor], Tensor]


def replacing_lookups(model: keras.Model, lookup: Lookup) -> AbstractContextManager[None]:
    """Within this, `lookup(layer, strings)` runs for each layer that maps tokens to ids."""
    stock = [layer for layer in sublayers(model) if type(layer) is keras.layers.StringLookup]
    plain = [e for e in stock if e.output_mode == "int" and not e.invert and e.num_oov_indices == 1]
    return hooks.watching(plain, lambda layer, _, inputs: lookup(layer, inputs))
