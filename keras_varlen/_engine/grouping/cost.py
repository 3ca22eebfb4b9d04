"""Estimates what a layer costs, from its weights. Only speed depends on these figures."""

import math
from collections.abc import Sequence

import keras

from keras_varlen._backend import native
from keras_varlen._backend.types import Shape
from keras_varlen._keras import sublayers

# On a CPU, a layer takes as long to start as this many multiplications take...
_START = 3e6
# ...and a matmul takes as long to read its weights as to compute this many rows.
_READ = 32
_LEAST_WEIGHTS = 1000  # A layer without weights still passes over its input.
_ACCELERATOR_SPEED = 100  # Arithmetic is about so much faster there, and a start is not.


def weight_count(layer: keras.Layer) -> int:
    """The weights that each step is multiplied with, which an embedding's are not."""
    tables = {id(p.embeddings) for p in sublayers(layer) if isinstance(p, keras.layers.Embedding)}
    return sum(math.prod(w.shape) for w in layer.weights if id(w) not in tables)


def places(shape: Shape) -> int:
    """How many vectors of features one step holds, such as the pixels of a frame."""
    return math.prod(size for size in shape[2:-1] if isinstance(size, int) and size)


def overhead(layer: keras.Layer, shapes: Sequence[Shape]) -> int:
    """How many steps could be computed in the time that one more call of a layer takes."""
    rows = _READ + _START * len(sublayers(layer)) / max(weight_count(layer), _LEAST_WEIGHTS)
    speed = _ACCELERATOR_SPEED if native.on_accelerator() else 1
    return int(rows * speed / max(map(places, shapes)))
