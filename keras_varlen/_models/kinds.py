"""What stock layers and operations do along time, and what replaces them."""

import re
from typing import Any

import keras

from keras_varlen import layers
from keras_varlen._backend import call_keywords, sublayers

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
_COMPARISONS = ["Equal", "Greater", "Less", "LogicalAnd", "LogicalNot", "LogicalOr", "NotEqual"]
_ALWAYS_LOCAL = keras.layers.Embedding, keras.layers.TimeDistributed, layers.KeepMask
_WINDOWS = keras.layers.Conv1D, keras.layers.SeparableConv1D, keras.layers.DepthwiseConv1D


def is_stock(operation: keras.Operation) -> bool:
    return type(operation).__module__.startswith("keras.")


def is_users(operation: keras.Operation) -> bool:
    """Whether its class comes from neither Keras nor this package."""
    return not type(operation).__module__.startswith(("keras.", "keras_varlen."))


def is_stepwise(operation: Any, rank: int) -> bool:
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
    """Whether, outside training, each step of this call's result needs only that step."""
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
    return timeless and len(ranks) == 1 and (is_stepwise(operation, rank) or name in _COMPARISONS)


def mixes_steps(layer: Any) -> bool:
    """Whether `layer` is or holds a layer that is known to combine or move steps."""
    kinds = (*NAMESAKES, layers.AttentionPooling, layers.SequenceLast, layers.SequenceReverse)
    return isinstance(layer, keras.Layer) and any(
        isinstance(inner, kinds) and not isinstance(inner, _ALWAYS_LOCAL)
        for inner in sublayers(layer)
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


def ignores_lengths(model: keras.Model) -> bool:
    """Whether a functional model makes its own mask, and nothing in it takes lengths."""
    for operation in model.operations:
        opaque = isinstance(operation, keras.Model | keras.layers.Lambda | layers.KeepMask)
        opaque = opaque or is_users(operation) or type(operation).__module__ == "keras_varlen.ops"
        if opaque or "valid_length" in call_keywords(operation):
            return False
    return has_mask_source(model)


def needs_mask(model: keras.Layer) -> bool:
    """Whether a layer of ours in `model` mixes steps, so that without a mask it leaks."""
    stepwise = layers.Embedding, layers.Normalization, layers.TimeDistributed, layers.UpSampling1D
    return any(
        type(layer) in NAMESAKES.values() and not isinstance(layer, stepwise)
        for layer in sublayers(model)
    )
