"""What stock layers and operations tell of their inputs, and which layers replace them."""

import numbers
from typing import Any

import keras

from keras_varlen import layers
from keras_varlen._keras import acts_as, author, from_keras, sublayers
from keras_varlen._reading.nodes import Node, history, symbols
from keras_varlen._reading.stand_ins import ATTENTION, by_name, origin
from keras_varlen.layers._base import SequenceLayer
from keras_varlen.layers._sequence import ValueMask

NAMESAKES = {
    getattr(keras.layers, name): getattr(layers, name)
    for name in layers.__all__
    if hasattr(keras.layers, name)
}

# By class name, since Keras does not export the classes of its operations.
_COMPARISONS = ["Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"]
_PASSING = ["Cast", "Copy", "Dropout", "ExpandDims", "GetItem", "Identity", "Reshape", "Squeeze"]
_ID_OPS = ["OneHot", "Take"]
_ID_LAYERS = keras.layers.CategoryEncoding, keras.layers.Embedding, keras.layers.IntegerLookup
_ALONG_TIME = keras.layers.Cropping1D, keras.layers.Masking, keras.layers.ZeroPadding1D
# These have namesakes, but serve vectors as well as sequences, as 2-D windows serve images.
_FEATURE_WISE = (
    keras.layers.BatchNormalization,
    keras.layers.Embedding,
    keras.layers.GroupNormalization,
    keras.layers.Normalization,
    keras.layers.RepeatVector,
    keras.layers.Softmax,
    layers.KeepMask,
)
_PRIME = 1009


def stock_name(operation: keras.Operation) -> str:
    """The name of the class of Keras that an operation acts as, or else `""`."""
    return acts_as(type(operation)).__name__ if from_keras(operation) else ""


def is_users(operation: keras.Operation) -> bool:
    """Whether its class comes from neither Keras nor this package."""
    return author(operation) == "user" or acts_as(type(operation)) is not type(operation)


def has_mask_source(model: keras.Layer) -> bool:
    """Whether any layer of a model makes a mask."""
    sources = layers.SequenceMask, layers.Pad
    return any(isinstance(layer, sources) or makes_holes(layer) for layer in sublayers(model))


def makes_holes(layer: keras.Layer) -> bool:
    """Whether a layer itself masks a value wherever it stands."""
    by_id = getattr(layer, "mask_zero", False) or getattr(layer, "padding_id", None) is not None
    return by_id or isinstance(layer, keras.layers.Masking) or bool(masked_values(layer))


def has_own_mask(layer: keras.Layer) -> bool:
    """Whether a user gave the layer a `compute_mask`."""
    return author(type(layer).compute_mask) == "user"


def masked_values(layer: keras.Layer) -> list[Any]:
    """The value for which a user's `compute_mask` tests ids, if that is all that it does."""
    if not has_own_mask(layer):
        return []
    ids = keras.Input((None,), dtype="int32")
    try:
        mask = layer.compute_mask(ids, None)
    except Exception:  # It takes something else, so no value is known.
        return []
    nodes = history(mask) if isinstance(mask, keras.KerasTensor) else []
    return padding_values(nodes[0].operation, nodes[0].args) if len(nodes) == 1 else []


def padding_values(operation: Any, args: Any = ()) -> list[Any]:
    """The value that a layer or a comparison takes for padding in its input, if any."""
    if stock_name(operation) == "NotEqual":
        return [x for x in args if isinstance(x, int | float | str)]
    if isinstance(operation, keras.layers.TextVectorization):
        return []
    names = "mask_token", "infer_from", "mask_value", "padding_id"
    found = [getattr(operation, name, None) for name in names]
    found.append(0 if getattr(operation, "mask_zero", False) else None)
    return [value for value in found if isinstance(value, str | bytes | numbers.Real)][:1]


def takes(operation: Any) -> str | None:
    """`"text"`, `"tokens"` or `"ids"`, if an operation takes those and not quantities."""
    if isinstance(operation, keras.layers.TextVectorization):
        return "text"
    if isinstance(operation, keras.layers.StringLookup):
        return "tokens"
    return "ids" if isinstance(operation, _ID_LAYERS) or stock_name(operation) in _ID_OPS else None


def lengths_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """The pairs `(sequence, its lengths)` in a call of one of this package's operations."""
    if origin(operation) != "keras_varlen":
        return []
    if not isinstance(operation, keras.Layer):
        name = getattr(operation, "function", "")
        if name == "length_to_mask":
            return [(None, args[0])]
        if name == "crf_log_likelihood":
            return [(args[0], args[3]), (args[1], args[3])]
        return [(args[0], args[1])] if name.startswith("sequence_") else []
    given = by_name(operation.call, args, kwargs)
    pairs = [
        (next(iter(given.values())), given.get("valid_length")),
        (given.get("memory"), given.get("memory_length")),
    ]
    return [(x, lengths) for x, lengths in pairs if lengths is not None]


def skipped_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a `SkipPadding` or an `Unpadded` hands to its layer."""
    theirs = {k: v for k, v in kwargs.items() if k not in ("valid_length", "options")}
    return theirs | (kwargs.get("options") or {})


def row_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a layer's call that are values for each row, though it runs along time."""
    given = by_name(operation.call, args, kwargs) if isinstance(operation, keras.Layer) else {}
    return [given.get("initial_state"), given.get("constants")]


def passes_values(operation: Any) -> bool:
    """Whether an operation leaves the valid values of its input as they are."""
    only_masks = isinstance(operation, layers.SequenceMask | layers.Pad | ValueMask)
    return only_masks or stock_name(operation) in _PASSING


def makes_mask(operation: Any, outputs: Any) -> bool:
    """Whether a comparison gives a boolean for each step."""
    wide = any(y.shape[1:2] not in ((), (1,)) for y in keras.tree.flatten(outputs))
    return wide and stock_name(operation) in _COMPARISONS


def attends(operation: Any) -> bool:
    """Whether the outputs have the steps of the first input, whatever steps the others have."""
    return isinstance(operation, ATTENTION) or type(operation).__name__ == "Decoder"


def runs_along_time(operation: Any) -> bool:
    """Whether a layer takes axis 1 of its input for time."""
    is_pool = type(operation).__name__.endswith(("Pooling2D", "Pooling3D"))
    on_images = getattr(operation, "rank", 1) > 1 or is_pool
    recurs = isinstance(operation, keras.layers.RNN)
    if isinstance(operation, _FEATURE_WISE) or (on_images and not recurs):
        return False
    return isinstance(operation, (*_ALONG_TIME, *NAMESAKES, SequenceLayer)) or attends(operation)


def keeps_steps(node: Node) -> bool:
    """Whether a call's output sequences have as many steps as each of its input sequences."""
    operation = node.operation
    is_window = isinstance(operation, keras.Layer) and hasattr(operation, "strides")
    if is_window and not isinstance(operation, keras.layers.RNN):
        return operation.strides[0] == 1 and operation.padding in ("same", "causal")
    kept = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed
    if isinstance(operation, (*kept, layers.KeepMask)) or attends(operation):
        return True
    if runs_along_time(operation):
        is_stepwise = getattr(operation, "time_behaviour", None) == "stepwise"
        return is_stepwise or isinstance(operation, keras.layers.Masking)

    def sized(x: keras.KerasTensor) -> keras.KerasTensor:
        is_free = x.shape[1:2] == (None,)
        return keras.KerasTensor((x.shape[0], _PRIME, *x.shape[2:]), x.dtype) if is_free else x

    given, outputs = node.inputs, symbols(node.outputs)
    if any(y.shape[1:2] == (None,) for y in outputs):  # A free size shows no change.
        wide = node.without_attached_masks().on({id(x): sized(x) for x in given})
        given, outputs = wide.inputs, symbols(operation.compute_output_spec(*wide[1], **wide[2]))
    widths = {x.shape[1:2] for x in given} - {(), (1,)}
    return all(y.shape[1:2] in widths and _PRIME not in y.shape[2:] for y in outputs)


def needs_replacing(layer: keras.Layer) -> bool:
    """Whether a stock layer sees or makes padding in a way that no wrapper round it can mend."""
    if isinstance(layer, keras.layers.Embedding):
        return bool(layer.mask_zero)
    stock = from_keras(layer) and not isinstance(layer, keras.Model)
    has_namesake = acts_as(type(layer)) in NAMESAKES
    along_time = has_namesake or attends(layer) or isinstance(layer, keras.layers.Masking)
    return stock and (along_time or layer.activity_regularizer is not None)
