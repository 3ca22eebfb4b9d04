"""What `model.fit`, `evaluate` and `predict` do with our batches. Other data pass as they are."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend import NAME
from keras_varlen._backend.types import Nest
from keras_varlen._keras import compiled, running, sublayers
from keras_varlen._tools.fit import carrying, feeding, loss_weighting, readings
from keras_varlen._tools.fit.batch_weighting import Weigher
from keras_varlen.data import Batches, Chunks, _model
from keras_varlen.data._batches import Served
from keras_varlen.layers import _inner
from keras_varlen.layers._wrapper import DECLARE, is_unread, unpadded_layers
from keras_varlen.losses._base import MaskedLoss

_MOST_BYTES = 8 * 2**30  # Of a padded prediction

_validating: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_in_series: weakref.WeakSet[keras.Model] = weakref.WeakSet()  # Those that train on chunks now


def route(name: str, model: keras.Model, given: dict[str, Any], method: running.Method) -> Any:
    x, kind = given.get("x"), {"fit": "train", "evaluate": "test"}.get(name, name)
    with contextlib.ExitStack() as stack:
        if model in _in_series:  # With `steps_per_epoch`, validation interrupts the series.
            stack.enter_context(carrying.states_restored(model))
        elif isinstance(x, Chunks) and name == "fit":
            _in_series.add(model)
            stack.callback(_in_series.discard, model)
        for data, its_kind in (x, kind), (given.get("validation_data"), "test"):
            if isinstance(data, Chunks) and (name == "predict" or model.compiled):
                carrying.check(model, its_kind, data._supply)
        return _routed(name, kind, model, given, method)


def _routed(
    name: str, kind: str, model: keras.Model, given: dict[str, Any], method: running.Method
) -> Any:
    x = given.get("x")
    if _validating.get(id(x)) is x is not None:  # `fit` hands its validation data to `evaluate`.
        _tell(model, kind, running.Weights())
        return running.stock(name, model, given)
    if name == "predict" and isinstance(x, Served):
        return _predict_in_order(model, x, given)
    if name == "predict" and hasattr(x, "_varlen_followed"):
        raise ValueError(
            "`predict` would return the rows in the order of their buckets. Use `kv.predict`, or "
            "give `predict` a `kv.data.Batches`."
        )
    if name == "predict" or not model.compiled:
        _tell(model, kind, running.Weights())
        return method(model, **given)

    class_weight = given.get("class_weight")
    given["x"], is_ours = feeding.fed(x, functools.partial(Weigher, model, kind, class_weight))
    if (held := given.get("validation_data")) is not None:
        own, _ = feeding.fed(held, functools.partial(Weigher, model, "test", None))
        if own is not held:
            given["validation_data"] = _validating[id(own)] = own
    if not is_ours and not isinstance(x, Served):
        has_arrays = all(hasattr(each, "shape") for each in tree.flatten(x))
        is_weighted = given.get("sample_weight") is not None or bool(class_weight)
        _tell(model, kind, running.Weights(has_arrays and is_weighted, bool(class_weight)))
        return method(model, **given)
    if is_ours and class_weight:
        given["class_weight"] = None  # The weightings hold it.
    _tell(model, kind, running.Weights())
    return running.stock(name, model, given) if name == "evaluate" else _fit(model, x, given)


def _tell(model: keras.Model, kind: str, weights: running.Weights) -> None:
    """Hooks a model that holds anything of ours. Its losses judge weights as they are traced."""
    scores = compiled.scores(model)
    has_ours = any(hasattr(each, "_reads_mask") for each in scores)
    if not has_ours and not readings.holds_our_layers(model):
        return
    if model.jit_compile and any(map(is_unread, sublayers(model))):
        compiled.hook(model, f"make_{kind}_function", _made_once_read, model, kind)
    told = loss_weighting.install(model).weights
    before, told[kind] = told.get(kind, running.Weights()), weights
    if before != weights and any(isinstance(each, MaskedLoss) for each in scores):
        running.trace_anew(model, kind)


def _made_once_read(model: keras.Model, kind: str, make: Any, *args: Any, **kwargs: Any) -> None:
    """Keras chose XLA in `compile`, before a wrapper could read that its layer rules that out."""

    def leave_xla() -> None:
        if found := model.jit_compile and unpadded_layers(model):
            running.leave_xla(model, f"cannot compile layer {found[0].name!r}", DECLARE)

    def first_call(batches: Any) -> Any:
        """TensorFlow would build the model only as it traces the step."""
        setattr(model, name, function)
        if (spec := getattr(batches, "element_spec", None)) is not None:
            x = keras.utils.unpack_x_y_sample_weight(spec)[0]
            x = tree.map_structure(lambda each: keras.KerasTensor(each.shape, each.dtype), x)
            _inner.trace_if_unbuilt(model, model, x)
            leave_xla()
        return getattr(model, name)(batches)

    leave_xla()
    make(*args, **kwargs)
    function = getattr(model, name := f"{kind}_function")
    if (
        model.jit_compile
        and not all(part.built for part in sublayers(model))
        and NAME == "tensorflow"
    ):
        setattr(model, name, first_call)


def _fit(model: keras.Model, x: Any, given: dict[str, Any]) -> keras.callbacks.History:
    if given.get("validation_split") and given.get("validation_data") is None:
        cure = "Give `validation_split` and the rows to `kv.fit`."
        cure = "Give other `Chunks` as `validation_data`." if isinstance(x, Chunks) else cure
        raise ValueError(f"Keras splits only arrays. {cure}")
    if not isinstance(given["x"], keras.utils.PyDataset) or isinstance(x, Served):
        given["shuffle"] = False
    if not isinstance(x, Served):
        return running.stock("fit", model, given)
    with contextlib.closing(feeding.Epochs(x)) as epochs:
        if isinstance(callbacks := given.get("callbacks"), keras.callbacks.CallbackList):
            callbacks = copy.copy(callbacks)
            callbacks.callbacks = [epochs, *callbacks.callbacks]
            epochs.set_model(model)
            epochs.set_params({"steps": given.get("steps_per_epoch") or len(x)})
        else:
            callbacks = [epochs, *tree.flatten(callbacks or [])]
        return running.stock("fit", model, given | {"callbacks": callbacks})


def _predict_in_order(model: keras.Model, batches: Any, given: dict[str, Any]) -> Nest:
    """Gives the rows in the order of the input."""
    if (steps := given.get("steps")) is not None and steps < len(batches):
        raise ValueError(
            f"steps={steps} would predict for only some batches, not for the first rows. "
            f"Leave `steps` out, and make `{type(batches).__name__}` of the rows that you want."
        )
    table, indices = batches._supply.table, range(len(batches))
    is_plain = isinstance(batches, Batches) and feeding.is_intact(batches)
    if is_plain and compiled.is_stock(model, "predict_step"):
        _model.check(model, table, batches._supply.plan.shapes)
    loss_weighting.install(model)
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
    side = table.fields[table.sequences[0]].side
    return tree.map_structure(lambda *y: _joined(batches._by_example(y), side), *found)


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


def _joined(rows: list[np.ndarray], side: str) -> np.ndarray:
    """One output for all examples, padded with zeros."""
    shapes = {row.shape for row in rows}
    shape, dtype = (len(rows), *np.max(list(shapes), axis=0)), rows[0].dtype
    if len(shapes) > 1 and np.prod(shape, dtype=float) * dtype.itemsize > _MOST_BYTES:
        raise ValueError(
            f"Padded to the longest row, an output of shape {shape} would take more than "
            f"{_MOST_BYTES:,} bytes. `kv.predict` returns each row at its own length."
        )
    joined = np.full(shape, b"" if dtype.hasobject else 0, dtype)
    for place, row in enumerate(rows):
        starts = np.subtract(shape[1:], row.shape) * (side == "left")
        index: Any = place, *map(slice, starts, starts + row.shape), ...
        joined[index] = row
    return joined
