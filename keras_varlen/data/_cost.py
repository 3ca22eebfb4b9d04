"""Weighs the compile of a further shape of batch against the padding that it saves."""

import math
from dataclasses import replace

import keras
import numpy as np
from keras import tree

from keras_varlen import layers
from keras_varlen._backend import COMPILES_BY_DEFAULT
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import dtype_of
from keras_varlen._keras import sublayers
from keras_varlen.data import _model
from keras_varlen.data._plan import Batching
from keras_varlen.data._table import Table
from keras_varlen.layers._recurrent import OneWayLayer

# These are rough figures for two CPU cores. Only the model and the lengths enter the choice, and
# no clock does, so a run repeats.
_EPOCHS = 5
_COMPILE_SECONDS = 1.5, 0.12  # For any step, and for each variable that it trains
_SECONDS_A_WEIGHT = 1e-10  # To train on one step
_PAID_BY_SKIPPING = 0.3  # A layer that skips padded steps still has buffers for them.
_USUAL_MODEL = 10, 200_000  # Its variables, and its weights that work at each step


def for_model(batching: Batching, table: Table, model: keras.Model | None) -> Batching:
    """The options with what a model adds to them. If the model is not built, this builds it."""
    batching = batching.with_rows(table.layout.options.rows)
    if not (COMPILES_BY_DEFAULT if model is None else compiles(model)):
        return batching
    variables, weights = _USUAL_MODEL
    if model is not None:
        build(model, table, batching)
        variables, weights = len(model.trainable_weights), _working_weights(model)
    seconds = _COMPILE_SECONDS[0] + _COMPILE_SECONDS[1] * variables
    return replace(batching, shape_cost=seconds / (_EPOCHS * _SECONDS_A_WEIGHT * max(weights, 1)))


def compiles(model: keras.Model) -> bool:
    return bool(model.jit_compile) and not model.run_eagerly


def build(model: keras.Model, table: Table, batching: Batching, changed: Nest = None) -> None:
    """Builds a model for any width, and unless it is stateful for any number of rows.

    A `changed` batch has the inputs that it will get, in place of the table's.
    """
    if model.built:
        return
    is_stateful = any(getattr(part, "stateful", False) for part in sublayers(model))
    rows, axes = batching.batch_size or 32, len(table.layout.axes)
    narrow, wide = (table.take([]).parts([width] * axes, 1).x for width in (1, 2))
    given = narrow if changed is None else changed
    free = [
        np.not_equal(a.shape, b.shape).sum()
        for a, b in zip(*map(tree.flatten, (narrow, wide)), strict=True)
    ]
    if len(free) != len(tree.flatten(given)):
        return
    symbols = [
        keras.KerasTensor(
            (rows if is_stateful else None, *[None] * n, *x.shape[1 + n :]), dtype_of(x)
        )
        for x, n in zip(tree.flatten(given), free, strict=True)
    ]
    _model.traced(model, tree.pack_sequence_as(given, symbols))


def _working_weights(layer: keras.Layer) -> int:
    """The weights that a padded step is multiplied with, less a share for each that skips it."""
    if isinstance(layer, keras.layers.Embedding):
        return layer.output_dim
    parts = sublayers(layer, recursive=False)[1:]
    inner = {id(weight) for part in parts for weight in part.weights}
    own = sum(math.prod(weight.shape) for weight in layer.weights if id(weight) not in inner)
    found = own + sum(map(_working_weights, parts))
    skips = isinstance(layer, layers.SkipPadding | OneWayLayer)
    return int(found * _PAID_BY_SKIPPING) if skips else found
