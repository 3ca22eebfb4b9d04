"""LiteRT, with built-in ops only."""

import functools
import re
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.lite.python.convert_phase import ConverterError

from keras_varlen._backend import target
from keras_varlen._backend.types import Tensor
from keras_varlen._keras import sublayers
from keras_varlen._tools.export.endpoints import Runner, Service
from keras_varlen._tools.export.saved_model import write_endpoints


def write(service: Service, path: str) -> None:
    endpoints = {name: endpoint.flattened() for name, endpoint in service.endpoints.items()}
    signature = service.signature
    by_value = any(
        e.dtype == "string" and not signature.takes_lengths(e.axes) for e in signature.sequences
    )
    with tempfile.TemporaryDirectory() as directory:
        with service.replacing_lookups(functools.partial(_look_up, by_value=by_value)):
            write_endpoints(service.model, endpoints, directory)
        converter = tf.lite.TFLiteConverter.from_saved_model(directory, list(service.endpoints))
        try:
            Path(path).write_bytes(converter.convert())
        except ConverterError as error:
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
            reason = f"It has no built-in op for this use of {', '.join(ops)}" if ops else error
            is_half = any("float16" in layer.compute_dtype for layer in sublayers(service.model))
            advice = " It has few ops for 16-bit floats, so build the model in float32." * is_half
            raise ValueError(f"LiteRT cannot express this model. {reason}.{advice}") from error


def _look_up(layer: keras.layers.StringLookup, x: Tensor, by_value: bool) -> Tensor:
    """Looks strings up, and overwrites the padding afterwards, as LiteRT cannot do so in strings.

    `by_value` says whether the model tells its padding by a token, and not by lengths.
    """
    if deferred := target.deferred_where(x):
        condition, *choices = deferred
        return tf.where(condition, *(_look_up(layer, each, by_value=False) for each in choices))
    if by_value and None in x.shape[1:]:
        raise ValueError(
            "LiteRT cannot express this model. It cannot overwrite strings, so "
            f"{layer.name!r} must take them straight from the input."
        )
    return tf.reshape(type(layer).call(layer, tf.reshape(x, [-1])), tf.shape(x))


def load(path: str) -> Runner:
    interpreter = Interpreter(model_content=Path(path).read_bytes())

    def run(name: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        encoded = {
            k: tf.constant(x).numpy().astype("S") if x.dtype == object else x
            for k, x in inputs.items()
        }
        return interpreter.get_signature_runner(name)(**encoded)

    return run
