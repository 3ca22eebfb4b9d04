"""LiteRT, with built-in ops only."""

import re
import tempfile
from pathlib import Path

import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.lite.python.convert_phase import ConverterError

from keras_varlen._models.export.endpoints import Runner
from keras_varlen._models.export.saved_model import write_endpoints
from keras_varlen._models.export.services import Service


def write(service: Service, path: str) -> None:
    endpoints = {name: endpoint.flattened() for name, endpoint in service.endpoints.items()}
    with tempfile.TemporaryDirectory() as directory:
        write_endpoints(service.model, endpoints, directory)
        converter = tf.lite.TFLiteConverter.from_saved_model(directory, list(service.endpoints))
        try:
            Path(path).write_bytes(converter.convert())
        except ConverterError as error:
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
            reason = f"It has no built-in op for this use of {', '.join(ops)}" if ops else error
            raise ValueError(f"LiteRT cannot express this model. {reason}.") from error


def load(path: str) -> Runner:
    interpreter = Interpreter(model_content=Path(path).read_bytes())
    return lambda name, inputs: interpreter.get_signature_runner(name)(**inputs)
