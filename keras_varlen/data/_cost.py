"""Weighs a further compile, of a shape of batch or of tiles, against the padding it saves."""

import math
from dataclasses import replace

import keras

from keras_varlen._backend import COMPILES_BY_DEFAULT
from keras_varlen._keras import sublayers
from keras_varlen.data._plan import Batching
from keras_varlen.data._supply import Supply
from keras_varlen.data._table import Table
from keras_varlen.layers._recurrent import OneWayLayer

# These are rough figures for two CPU cores. Only the model and the lengths enter the choice, and
# no clock does, so a run repeats.
_EPOCHS = 5
_COMPILE_SECONDS = 1.5, 0.12  # For any step, and for each variable that it trains
_SECONDS_A_WEIGHT = 1e-10  # To train on one step
_PAID_BY_SKIPPING = 0.3  # A recurrent layer skips padded steps, but still has buffers for them.
# The tiles of `SkipPadding` hold some padding and are computed twice, so buckets come first. A
# valid step costs them this many plain ones, and their compile is that of so many more shapes.
_STEPS_IN_TILES, _SHAPES_FOR_TILES = 1.9, 2
_USUAL_MODEL = 10, 200_000  # Its variables, and its weights that work at each step


def for_model(batching: Batching, table: Table, model: keras.Model | None) -> Batching:
    """The options with what a model adds to them."""
    batching = batching.with_rows(table.options.rows)
    if not (COMPILES_BY_DEFAULT if model is None else compiles(model)):
        return batching
    variables, weights = _USUAL_MODEL
    if model is not None:
        variables, weights = len(model.trainable_weights), _working_weights(model)
    seconds = _COMPILE_SECONDS[0] + _COMPILE_SECONDS[1] * variables
    return replace(batching, shape_cost=seconds / (_EPOCHS * _SECONDS_A_WEIGHT * max(weights, 1)))


def is_snug(supply: Supply) -> bool:
    """Whether batches hold too little padding to repay the tiles of a compiled `SkipPadding`."""
    if (share := supply.padding_share) is None:
        return False
    plan = supply.plan
    saved = plan.rows @ plan.widths.max(axis=1) * (1 - _STEPS_IN_TILES * (1 - share))
    return bool(saved < _SHAPES_FOR_TILES * len(plan.sizes) * plan.batching.shape_cost)


def compiles(model: keras.Model) -> bool:
    return bool(model.jit_compile) and not model.run_eagerly


def _working_weights(layer: keras.Layer) -> int:
    """The weights that a padded step is multiplied with, less a share for each that skips it."""
    if isinstance(layer, keras.layers.Embedding):
        return layer.output_dim
    parts = sublayers(layer, recursive=False)[1:]
    inner = {id(weight) for part in parts for weight in part.weights}
    own = sum(math.prod(weight.shape) for weight in layer.weights if id(weight) not in inner)
    found = own + sum(map(_working_weights, parts))
    return int(found * _PAID_BY_SKIPPING) if isinstance(layer, OneWayLayer) else found
