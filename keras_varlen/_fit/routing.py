"""What `model.fit`, `evaluate` and `predict` do with our batches. Other data pass as they are."""

import contextlib
import copy
import functools
import weakref
from typing import Any

import keras
from keras import tree

from keras_varlen._fit import feeding, in_order, ledger
from keras_varlen._fit.booking import Booking
from keras_varlen._keras import compiled, methods, running, sublayers
from keras_varlen.data import Batches
from keras_varlen.layers._base import SequenceLayer
from keras_varlen.losses._base import MaskedLoss

_validating: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def route(name: str, model: keras.Model, given: dict[str, Any], method: methods.Method) -> Any:
    x, kind = given.get("x"), {"fit": "train", "evaluate": "test"}.get(name, name)
    if _validating.get(id(x)) is x is not None:  # `fit` hands its validation data to `evaluate`.
        _tell(model, kind, running.Weights())
        return methods.stock(name, model, given)
    if name == "predict" and isinstance(x, Batches):
        return in_order.predict(model, x, given)
    if name == "predict" and hasattr(x, "_varlen_followed"):
        raise ValueError(
            "`predict` would return the rows in the order of their buckets. Use `kv.predict`, or "
            "give `predict` a `kv.data.Batches`."
        )
    if name == "predict" or not model.compiled:
        _tell(model, kind, running.Weights())
        return method(model, **given)

    class_weight = given.get("class_weight")
    given["x"], is_ours = feeding.fed(x, functools.partial(Booking, model, kind, class_weight))
    if (held := given.get("validation_data")) is not None:
        own, _ = feeding.fed(held, functools.partial(Booking, model, "test", None))
        if own is not held:
            given["validation_data"] = _validating[id(own)] = own
    if not is_ours and not isinstance(x, Batches):
        has_arrays = all(hasattr(each, "shape") for each in tree.flatten(x))
        is_weighted = given.get("sample_weight") is not None or bool(class_weight)
        _tell(model, kind, running.Weights(has_arrays and is_weighted, bool(class_weight)))
        return method(model, **given)
    if is_ours and class_weight:
        given["class_weight"] = None  # The entries hold it.
    _tell(model, kind, running.Weights())
    return methods.stock(name, model, given) if name == "evaluate" else _fit(model, x, given)


def _tell(model: keras.Model, kind: str, weights: running.Weights) -> None:
    """Hooks a model that holds anything of ours. Its losses judge weights as they are traced."""
    scores = compiled.scores(model)
    has_ours = any(hasattr(each, "_unmasked") for each in scores)
    if not has_ours and not any(isinstance(each, SequenceLayer) for each in sublayers(model)):
        return
    told = ledger.install(model).weights
    before, told[kind] = told.get(kind, running.Weights()), weights
    if before != weights and any(isinstance(each, MaskedLoss) for each in scores):
        running.trace_anew(model, kind)


def _fit(model: keras.Model, x: Any, given: dict[str, Any]) -> keras.callbacks.History:
    if given.get("validation_split") and given.get("validation_data") is None:
        raise ValueError(
            "Keras splits only arrays. Give `validation_split` and the rows to `kv.fit`."
        )
    if not isinstance(given["x"], keras.utils.PyDataset) or isinstance(x, Batches):
        given["shuffle"] = False
    if not isinstance(x, Batches):
        return methods.stock("fit", model, given)
    with contextlib.closing(feeding.Epochs(x)) as epochs:
        if isinstance(callbacks := given.get("callbacks"), keras.callbacks.CallbackList):
            callbacks = copy.copy(callbacks)
            callbacks.callbacks = [epochs, *callbacks.callbacks]
            epochs.set_model(model)
            epochs.set_params({"steps": given.get("steps_per_epoch") or len(x)})
        else:
            callbacks = [epochs, *tree.flatten(callbacks or [])]
        return methods.stock("fit", model, given | {"callbacks": callbacks})
