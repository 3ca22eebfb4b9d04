"""TensorFlow's SavedModel."""

import keras
import numpy as np
import tensorflow as tf

from keras_varlen._backend.tensorflow import keeping_grouped_convolutions
from keras_varlen._engine.recurrent.segments import noting_flags
from keras_varlen._tools.export.endpoints import Endpoint, Runner, Service, on_host


def write(service: Service, path: str) -> None:
    with keeping_grouped_convolutions():
        write_endpoints(service.model, service.endpoints, path)


def write_endpoints(model: keras.Model, endpoints: dict[str, Endpoint], path: str) -> None:
    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, endpoint in endpoints.items():
        archive.add_endpoint(name, endpoint.function, endpoint.specs)
    with noting_flags():  # Keras also traces a subclassed model on floats, for no endpoint.
        archive.write_out(path, verbose=False)


def load(path: str) -> Runner:
    loaded = tf.saved_model.load(path)

    def run(name: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = loaded.signatures[name](**keras.tree.map_structure(tf.constant, inputs))
        return {key: y.array for key, y in on_host(outputs).items()}

    return run
