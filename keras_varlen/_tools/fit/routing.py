"""What `model.fit`, `evaluate` and `predict` do with our batches. Other data pass as they are."""

import contextlib
import copy
import functools
import weakref
from typing import Any

import keras
from keras import tree

from keras_varlen._backend import NAME
from keras_varlen._keras import compiled, running, sublayers
from keras_varlen._tools.fit import carrying, feeding, in_order, ledger
from keras_varlen._tools.fit.booking import Booking
from keras_varlen.data import Chunks
from keras_varlen.data._batches import Served
from keras_varlen.layers import _inner
from keras_varlen.layers._base import SequenceLayer
from keras_varlen.layers._wrapper import DECLARE, is_unread, unpadded_layers
from keras_varlen.losses._base import MaskedLoss

_validating: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_in_series: weakref.WeakSet[keras.Model] = weakref.WeakSet()  # Those that train on chunks now


def route(name: str, model: keras.Model, given: dict[str, Any], method: running.Method) -> Any:
    x, kind = given.get("x"), {"fit": "train", "evaluate": "test"}.get(name, name)
    with contextlib.ExitStack() as stack:
        if model in _in_series:  # With `steps_per_epoch`, validation interrupts the series.
            stack.enter_context(carrying.keeping_state(model))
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
    if not is_ours and not isinstance(x, Served):
        has_arrays = all(hasattr(each, "shape") for each in tree.flatten(x))
        is_weighted = given.get("sample_weight") is not None or bool(class_weight)
        _tell(model, kind, running.Weights(has_arrays and is_weighted, bool(class_weight)))
        return method(model, **given)
    if is_ours and class_weight:
        given["class_weight"] = None  # The entries hold it.
    _tell(model, kind, running.Weights())
    return running.stock(name, model, given) if name == "evaluate" else _fit(model, x, given)


def _tell(model: keras.Model, kind: str, weights: running.Weights) -> None:
    """Hooks a model that holds anything of ours. Its losses judge weights as they are traced."""
    scores = compiled.scores(model)
    has_ours = any(hasattr(each, "_reads_mask") for each in scores)
    if not has_ours and not any(isinstance(each, SequenceLayer) for each in sublayers(model)):
        return
    if model.jit_compile and any(map(is_unread, sublayers(model))):
        compiled.hook(model, f"make_{kind}_function", _made_once_read, model, kind)
    told = ledger.install(model).weights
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
