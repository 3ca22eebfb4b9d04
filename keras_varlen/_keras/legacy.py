"""What a layer can learn of being saved as `.h5`."""

import keras
from keras.src.backend.common import global_state

from keras_varlen._keras.assumptions import relies_on


def saving_h5_outside_graph(layer: keras.Layer) -> bool:
    """Whether Keras is writing an `.h5` file, and no functional graph has called this layer."""
    relies_on("use_legacy_config")
    return bool(global_state.get_global_attribute("use_legacy_config")) and not layer._inbound_nodes
