"""Lets a format put its own operations in the place of each `StringLookup`."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras

from keras_varlen._backend.types import Tensor
from keras_varlen._keras import replacing_call, sublayers

Lookup = Callable[[keras.layers.StringLookup, Tensor], Tensor]


@contextlib.contextmanager
def replacing_lookups(model: keras.Model, lookup: Lookup) -> Iterator[None]:
    """Within this, `lookup(layer, strings)` runs for each layer that maps tokens to ids."""
    with contextlib.ExitStack() as stack:
        for layer in sublayers(model):
            plain = type(layer) is keras.layers.StringLookup and layer.output_mode == "int"
            if plain and not layer.invert and layer.num_oov_indices == 1:
                stack.enter_context(replacing_call(layer, functools.partial(lookup, layer)))
        yield
