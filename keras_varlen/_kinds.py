"""What stock layers and operations do along time, and what replaces them."""

from typing import Any

import keras

from keras_varlen import layers
from keras_varlen._backend import sublayers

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
        return all(axis % rank > 1 for axis in keras.tree.flatten(operation.axis))
    if name == "PReLU":
        return 1 in (operation.shared_axes or ())
    return name in _STEPWISE and rank > (2 if name == "Dense" else 1)


def has_mask_source(model: keras.Layer) -> bool:
    """Whether any layer of a model makes a mask."""
    sources = keras.layers.Masking, layers.SequenceMask, layers.Pad
    return any(
        isinstance(layer, sources)
        or getattr(layer, "mask_zero", False)
        or getattr(layer, "padding_id", None) is not None
        for layer in sublayers(model)
    )


def needs_mask(model: keras.Layer) -> bool:
    """Whether a layer of ours in `model` mixes steps, so that without a mask it leaks."""
    stepwise = layers.Embedding, layers.Normalization, layers.TimeDistributed, layers.UpSampling1D
    return any(
        type(layer) in NAMESAKES.values() and not isinstance(layer, stepwise)
        for layer in sublayers(model)
    )
