"""`model.predict(batches)`, which gives the rows in the order of the input."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._keras import compiled
from keras_varlen._tools.fit import feeding, ledger
from keras_varlen.data import Batches, Chunks, _conflicts

_MOST_BYTES = 8 * 2**30


def predict(model: keras.Model, batches: Batches | Chunks, given: dict[str, Any]) -> Nest:
    if (steps := given.get("steps")) is not None and steps < len(batches):
        raise ValueError(
            f"steps={steps} would predict for only some batches, not for the first rows. "
            f"Leave `steps` out, and make `{type(batches).__name__}` of the rows that you want."
        )
    layout, indices = batches._supply.layout, range(len(batches))
    is_plain = isinstance(batches, Batches) and feeding.is_intact(batches)
    if is_plain and compiled.is_stock(model, "predict_step"):
        _conflicts.check(model, batches._supply.table, batches._supply.shapes)
    ledger.install(model)
    callbacks, verbose = given.get("callbacks"), given.get("verbose", "auto")
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        options = {"model": model, "verbose": verbose, "epochs": 1, "steps": len(batches)}
        callbacks = keras.callbacks.CallbackList(callbacks, add_progbar=verbose != 0, **options)
    found, model.stop_predicting = [], False
    callbacks.on_predict_begin()
    with _one_step_at_once(model):
        for index, item in enumerate(feeding.ahead(batches, batches.__getitem__, indices)):
            callbacks.on_predict_batch_begin(index)
            x = keras.utils.unpack_x_y_sample_weight(item)[0]
            found.append(keras.Model.predict_on_batch(model, x))
            callbacks.on_predict_batch_end(index, {"outputs": found[-1]})
            if model.stop_predicting:
                break
    callbacks.on_predict_end()
    if isinstance(batches, Chunks):
        return tree.map_structure(lambda *y: _padded(batches._by_series(y)), *found)
    examples, side = (
        list(map(batches.indices, indices[: len(found)])),
        layout.side(layout.sequences[0]),
    )
    return tree.map_structure(lambda *outputs: _joined(outputs, examples, side), *found)


@contextlib.contextmanager
def _one_step_at_once(model: keras.Model) -> Iterator[None]:
    """Keras would concatenate the outputs of several steps, whose widths differ."""
    at_once, function = model.steps_per_execution, model.predict_function
    if at_once > 1:
        model.steps_per_execution, model.predict_function = 1, None
    try:
        yield
    finally:
        if at_once > 1:
            model.steps_per_execution, model.predict_function = at_once, function


def _padded(series: list[np.ndarray]) -> np.ndarray:
    return _joined(tuple(y[None] for y in series), list(np.arange(len(series))[:, None]), "right")


def _joined(batches: tuple[np.ndarray, ...], examples: list[np.ndarray], side: str) -> np.ndarray:
    """One output for all examples in their order, without empty rows, padded with zeros."""
    places = np.argsort(np.argsort(np.concatenate(examples)))
    shape = len(places), *np.max([y.shape for y in batches], axis=0)[1:]
    is_uneven = any(y.shape[1:] != shape[1:] for y in batches)
    if is_uneven and np.prod(shape, dtype=float) * batches[0].itemsize > _MOST_BYTES:
        raise ValueError(
            f"Padded to the longest row, an output of shape {shape} would take more than "
            f"{_MOST_BYTES:,} bytes. `kv.predict` returns each row at its own length."
        )
    joined = np.full(shape, b"" if batches[0].dtype == object else 0, batches[0].dtype)
    rows = (row for y, own in zip(batches, examples, strict=True) for row in y[: len(own)])
    for place, row in zip(places, rows, strict=True):
        starts = np.subtract(shape[1:], np.shape(row)) * (side == "left")
        joined[(place, *map(slice, starts, starts + np.shape(row)))] = row
    return joined
