"""`kv.fit` and `kv.evaluate`: from unpadded examples to Keras' own loops."""

import inspect
import math
from typing import Any

import keras

from keras_varlen._backend import replicas
from keras_varlen._keras import running
from keras_varlen._tools.fit import readings, routing
from keras_varlen.data import Batches
from keras_varlen.data._padded import is_array
from keras_varlen.data._table import ANY_PADDING

running.route(routing.route)

_OF_PY_DATASET = "workers", "use_multiprocessing", "max_queue_size"
_OF_BATCHES = {*inspect.signature(Batches).parameters, *_OF_PY_DATASET} - {"model", "kwargs"}
_OF_TRAINING_ROWS = "class_weight", "lengths", "sample_weight", "transform"


def fit(
    model: keras.Model,
    sequences: Any,
    targets: Any = None,
    *,
    validation_data: Any = None,
    validation_split: float = 0.0,
    **options: Any,
) -> keras.callbacks.History:
    """Trains a compiled model on sequences of any lengths, in batches that hold little padding.

    Each row or step counts once in an epoch, in the gradient and in every figure. The model is
    read first, and refused if padding can change its results.

    Args:
        model: A compiled model. It may take lengths or a mask as inputs, or mask a padding value.
        sequences: The examples, as for `kv.predict`. An array may be padded, if the model masks
            its padding value, or if it comes with its lengths or its mask, as the model takes
            them. Otherwise pass `padding_value` or `lengths`.
        targets: A target for each example or for each step, or a dict or tuple of such.
        validation_data: `(sequences, targets)`, `(sequences, targets, sample_weight)`, or
            `kv.data.Batches`.
        validation_split: Without `validation_data`, the share of the examples, from their end, to
            validate on and not to train on.
        **options: Those of `kv.data.Batches`, such as `batch_size`, `max_length`, `class_weight`
            and `sample_weight`, and those of `keras.Model.fit`, such as `epochs` and `callbacks`.

    Returns:
        Keras' `History`.

    Examples:
        >>> model = keras.Sequential([kv.layers.SequenceMask(), kv.layers.GlobalMaxPooling1D()])
        >>> model.add(keras.layers.Dense(1, kernel_initializer="zeros"))
        >>> model.compile("sgd", "mse")
        >>> kv.fit(model, [[[1.0]], [[2.0], [3.0]]], [1.0, 3.0], verbose=0).history
        {'loss': [5.0]}
    """
    own = {name: options.pop(name) for name in _OF_BATCHES & set(options)}
    batches = _batches(model, sequences, targets, own)
    if size := options.pop("validation_batch_size", None):
        own["batch_size"] = size
    if isinstance(validation_data, tuple | list):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(validation_data)
        is_shown = "padding_value" in own or batches._supply.table.options.masked
        if own.get("lengths") is not None and is_array(x) and not is_shown:
            raise ValueError(
                "`lengths` are those of the training rows, so nothing shows the padding of the "
                "others. Pass `validation_data=kv.data.Batches(x, y, lengths=..., model=model)`."
            )
        own = {name: value for name, value in own.items() if name not in _OF_TRAINING_ROWS}
        validation_data = _batches(model, x, y, own | {"sample_weight": weights, "shuffle": False})
    elif validation_data is None and validation_split:
        count = len(batches._examples)
        if not 0 < (kept := math.floor(count * (1 - validation_split))) < count:
            raise ValueError(
                f"Of {count} examples, {validation_split=} leaves none for training or for "
                "validation. It must lie between 0 and 1."
            )
        validation_data = batches._split(kept, size, model)
    for each in (each for each in (batches, validation_data) if isinstance(each, Batches)):
        readings.refuse_leak(model, each._supply)
    return model.fit(batches, validation_data=validation_data, **options)


def evaluate(model: keras.Model, sequences: Any, targets: Any = None, **options: Any) -> Any:
    """Scores a compiled model on sequences of any lengths, as if on one batch of all of them.

    Args:
        model: As in `kv.fit`.
        sequences: As in `kv.fit`.
        targets: As in `kv.fit`.
        **options: Those of `kv.data.Batches`, and those of `keras.Model.evaluate`, such as
            `return_dict`.

    Returns:
        What `model.evaluate` returns: the loss, or a list or dict of it and the metrics.

    Examples:
        >>> model = keras.Sequential([kv.layers.SequenceMask()])
        >>> model.compile(loss="mse")
        >>> kv.evaluate(model, [[[4.0]], [[0.0]] * 3], [[[0.0]], [[0.0]] * 3], verbose=0)
        4.0
    """
    own = {name: options.pop(name) for name in _OF_BATCHES & set(options)}
    batches = _batches(model, sequences, targets, {"shuffle": False} | own)
    readings.refuse_leak(model, batches._supply)
    return model.evaluate(batches, **options)


def _batches(model: keras.Model, sequences: Any, targets: Any, options: dict[str, Any]) -> Batches:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
    if not model.compiled:
        raise ValueError(f"Model {model.name!r} is not compiled. Call its `compile` first.")
    if isinstance(sequences, keras.utils.PyDataset) or hasattr(sequences, "element_spec"):
        raise TypeError(
            "`sequences` must hold single examples, which `kv.data.bucket` batches if they come "
            "from `tf.data`. Give batches to the model's own `fit` or `evaluate`."
        )
    if isinstance(sequences, list) and isinstance(next(iter(sequences), None), str | bytes):
        raise TypeError(
            "`sequences` holds raw strings, whose steps only the model's tokenizer knows. Give "
            "each row as its ids or tokens, to a model that starts after that tokenizer."
        )
    defaults = {"padding_value": ANY_PADDING, "num_shards": replicas(model)}
    return Batches(sequences, targets, model=model, **defaults | options)
