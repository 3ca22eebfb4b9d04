"""What stock layers and operations do along time, and what replaces them."""

import inspect
import numbers
import re
from typing import Any

import keras

from keras_varlen import layers
from keras_varlen._keras import sublayers
from keras_varlen.layers._base import SequenceLayer

NAMESAKES = {
    getattr(keras.layers, name): getattr(layers, name)
    for name in layers.__all__
    if hasattr(keras.layers, name)
}

# By class name, since Keras does not export the classes of its operations.
_STEPWISE = [
    "Activation",
    "ActivityRegularization",
    "AlphaDropout",
    "Dense",
    "Dropout",
    "ELU",
    "GaussianDropout",
    "GaussianNoise",
    "Identity",
    "LeakyReLU",
    "Masking",
    "ReLU",
    "Rescaling",
    "SpatialDropout1D",
    "Add",
    "Average",
    "Maximum",
    "Minimum",
    "Multiply",
    "Subtract",
    "Abs",
    "Absolute",
    "Cast",
    "Clip",
    "Cos",
    "Divide",
    "Elu",
    "Exp",
    "Gelu",
    "Log",
    "Log1p",
    "Negative",
    "Power",
    "Relu",
    "Rsqrt",
    "Selu",
    "Sigmoid",
    "Silu",
    "Sin",
    "Softplus",
    "Sqrt",
    "Square",
    "StopGradient",
    "Tanh",
    "TrueDivide",
    "Where",
]
_ALONG_AN_AXIS = [
    "Concatenate",
    "LayerNormalization",
    "LogSoftmax",
    "RMSNormalization",
    "Softmax",
    "UnitNormalization",
]
_REDUCING_AN_AXIS = ["All", "Any", "Argmax", "Max", "Mean", "Min", "Split", "Sum"]
_COMPARISONS = ["Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"]
_LOGICAL = ["LogicalAnd", "LogicalNot", "LogicalOr"]
_PASSING = ["Cast", "Copy", "Dropout", "ExpandDims", "GetItem", "Identity", "Reshape", "Squeeze"]
_ID_OPS = ["OneHot", "Take"]
_ID_LAYERS = keras.layers.CategoryEncoding, keras.layers.Embedding, keras.layers.IntegerLookup
_ATTENTION = (
    keras.layers.Attention,
    keras.layers.GroupQueryAttention,
    keras.layers.MultiHeadAttention,
)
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
_ALWAYS_LOCAL = keras.layers.Embedding, keras.layers.TimeDistributed, layers.KeepMask
_WINDOWS = keras.layers.Conv1D, keras.layers.SeparableConv1D, keras.layers.DepthwiseConv1D


def is_stock(operation: keras.Operation) -> bool:
    return type(operation).__module__.startswith("keras.")


def is_users(operation: keras.Operation) -> bool:
    """Whether its class comes from neither Keras nor this package."""
    return not type(operation).__module__.startswith(("keras.", "keras_varlen."))


def _is_elementwise(operation: Any, rank: int) -> bool:
    """Whether a stock layer or operation treats each step of its input on its own."""
    name = type(operation).__name__
    if not is_stock(operation):
        return False
    if name in _ALONG_AN_AXIS:
        return _along_features(operation.axis, rank)
    if name == "PReLU":
        return 1 in (operation.shared_axes or ())
    return name in _STEPWISE and rank > (2 if name == "Dense" else 1)


def is_local(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a stock call is known to be step-wise outside training. Others are measured."""
    given = keras.tree.flatten((args, kwargs))
    ranks = {len(x.shape) for x in given if isinstance(x, keras.KerasTensor)}
    rank, name = max(ranks), type(operation).__name__
    if isinstance(operation, _ALWAYS_LOCAL):
        return True
    if isinstance(operation, keras.layers.BatchNormalization | keras.layers.Normalization):
        return _along_features(operation.axis, rank)
    if isinstance(operation, _WINDOWS):
        return (*operation.kernel_size, *operation.strides) == (1, 1) and (
            operation.data_format == "channels_last"
        )
    if isinstance(operation, keras.layers.EinsumDense):
        x, kernel, y = re.split(",|->", operation.equation)
        return x[:2] == y[:2] and not set(x[:2]) & set(kernel) and rank > 2
    if isinstance(operation, keras.layers.StringLookup | keras.layers.IntegerLookup):
        return operation.output_mode in ("int", "one_hot")
    if name == "Matmul":
        return rank > 2 and not isinstance(args[1], keras.KerasTensor) and len(args[1].shape) < 3
    if name == "GetItem":
        key = args[1] if isinstance(args[1], tuple) else (args[1],)
        return key[:2] == (slice(None),) * 2 or (key[0] is ... and len(key) < rank)
    if name in _REDUCING_AN_AXIS:
        return operation.axis is not None and _along_features(operation.axis, rank)
    # A constant that has a time axis, such as a table of positions, tells steps apart.
    constants = [x for x in given if hasattr(x, "shape") and not isinstance(x, keras.KerasTensor)]
    timeless = all(len(x.shape) < rank - 1 or x.shape[1 - rank] == 1 for x in constants)
    return (
        timeless
        and len(ranks) == 1
        and (_is_elementwise(operation, rank) or name in _COMPARISONS + _LOGICAL)
    )


def _along_features(axes: Any, rank: int) -> bool:
    return all(axis % rank > 1 for axis in keras.tree.flatten(axes))


def has_mask_source(model: keras.Layer) -> bool:
    """Whether any layer of a model makes a mask."""
    sources = keras.layers.Masking, layers.SequenceMask, layers.Pad
    return any(
        isinstance(layer, sources)
        or getattr(layer, "mask_zero", False)
        or getattr(layer, "padding_id", None) is not None
        for layer in sublayers(model)
    )


def padding_values(operation: Any, args: Any = ()) -> list[Any]:
    """The value that a layer or a comparison takes for padding in its input, if any."""
    if type(operation).__name__ == "NotEqual":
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
    return "ids" if isinstance(operation, _ID_LAYERS) or _named(operation, _ID_OPS) else None


def lengths_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """The pairs `(sequence, its lengths)` in a call of one of this package's operations."""
    if not type(operation).__module__.startswith("keras_varlen."):
        return []
    if not isinstance(operation, keras.Layer):
        name = getattr(operation, "function", "")
        if name == "length_to_mask":
            return [(None, args[0])]
        if name == "crf_log_likelihood":
            return [(args[0], args[3]), (args[1], args[3])]
        return [(args[0], args[1])] if name.startswith("sequence_") else []
    given = _by_name(operation, args, kwargs)
    pairs = [
        (next(iter(given.values())), given.get("valid_length")),
        (given.get("memory"), given.get("memory_length")),
    ]
    return [(x, lengths) for x, lengths in pairs if lengths is not None]


def skipped_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a `SkipPadding` hands to its layer."""
    theirs = {k: v for k, v in kwargs.items() if k not in ("valid_length", "options")}
    return theirs | (kwargs.get("options") or {})


def row_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a layer's call that are values for each row, though it runs along time."""
    given = _by_name(operation, args, kwargs) if isinstance(operation, keras.Layer) else {}
    return [given.get("initial_state"), given.get("constants")]


def _by_name(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(layer.call).parameters, args, strict=False)) | kwargs


def passes_values(operation: Any) -> bool:
    """Whether an operation leaves the valid values of its input as they are."""
    return isinstance(operation, layers.SequenceMask | layers.Pad) or _named(operation, _PASSING)


def makes_mask(operation: Any, outputs: Any) -> bool:
    """Whether a comparison gives a boolean for each step."""
    wide = any(y.shape[1:2] not in ((), (1,)) for y in keras.tree.flatten(outputs))
    return wide and _named(operation, _COMPARISONS)


def attends(operation: Any) -> bool:
    """Whether the outputs have the steps of the first input, whatever steps the others have."""
    return isinstance(operation, _ATTENTION) or type(operation).__name__ == "Decoder"


def runs_along_time(operation: Any) -> bool:
    """Whether a layer takes axis 1 of its input for time."""
    on_images = getattr(operation, "rank", 1) > 1 or type(operation).__name__.endswith("Pooling2D")
    recurs = isinstance(operation, keras.layers.RNN)
    if isinstance(operation, _FEATURE_WISE) or (on_images and not recurs):
        return False
    return isinstance(operation, (*_ALONG_TIME, *NAMESAKES, SequenceLayer)) or attends(operation)


def keeps_steps(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call's output sequences have exactly the steps of its input sequences."""
    if hasattr(operation, "strides") and not isinstance(operation, keras.layers.RNN):
        return operation.strides[0] == 1 and operation.padding in ("same", "causal")
    kept = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.GroupNormalization
    if isinstance(operation, (*kept, layers.SequenceMask, layers.Pad)) or attends(operation):
        return True
    return is_local(operation, args, kwargs) or _named(operation, ["ExpandDims", "Squeeze"])


def _named(operation: Any, names: list[str]) -> bool:
    return is_stock(operation) and type(operation).__name__ in names


def needs_replacing(layer: keras.Layer) -> bool:
    """Whether a stock layer sees or makes padding in a way that no wrapper round it can mend."""
    if isinstance(layer, keras.layers.Embedding):
        return bool(layer.mask_zero)
    stock = is_stock(layer) and not isinstance(layer, keras.Model)
    along_time = (
        type(layer) in NAMESAKES or attends(layer) or isinstance(layer, keras.layers.Masking)
    )
    return stock and (along_time or layer.activity_regularizer is not None)
