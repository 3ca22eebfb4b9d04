"""SavedModel export with free batch and time sizes."""

import os
from typing import Any

import keras

from keras_varlen._backend import NAME
from keras_varlen._feeding import Feeder
from keras_varlen._types import Nest, Tensor


def export(model: keras.Model, path: str | os.PathLike[str], *, examples: Any) -> None:
    """Writes a SavedModel that TensorFlow alone can run, at any batch and time size.

    Whichever way the model learns its lengths, the artefact has two endpoints:

    - `serve(x, valid_length)` takes a right-padded batch and int32 lengths.
    - `serve_ragged(values, row_lengths)` takes all steps end to end, and int64 lengths.

    Args:
        model: A built model: functional, subclassed or a `Sequential`.
        path: The directory to write.
        examples: A few unpadded sequences, which give the dtype and the shape of a
            step. For a model with several sequence inputs, a dict or tuple of such.
    """
    if NAME != "tensorflow":
        raise RuntimeError(
            f"`kv.export` needs the TensorFlow backend, not {NAME!r}. Save the model as "
            "`.keras`, and load and export it with KERAS_BACKEND=tensorflow."
        )
    import tensorflow as tf

    feeder = Feeder(model)
    x, lengths = feeder.pad(feeder.split(examples))
    if not lengths.any():
        raise ValueError("`examples` must hold at least one sequence that is not empty.")

    def specs(leading: int, names: list[str]) -> list[Any]:
        return [
            tf.TensorSpec((None,) * leading + part.shape[2:], tf.constant(part[:0]).dtype, name)
            for part, name in zip(x, names, strict=True)
        ]

    def serve(*inputs: Tensor) -> Nest:
        return feeder(list(inputs[:-1]), inputs[-1], training=False)

    def serve_ragged(*inputs: Tensor) -> Nest:
        *values, row_lengths = inputs
        rows = [tf.RaggedTensor.from_row_lengths(part, row_lengths) for part in values]
        return serve(*(part.to_tensor() for part in rows), row_lengths)

    flat_names = ["values"] if len(x) == 1 else feeder.names
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(
        "serve", serve, [*specs(2, feeder.names), tf.TensorSpec([None], "int32", "valid_length")]
    )
    archive.add_endpoint(
        "serve_ragged",
        serve_ragged,
        [*specs(1, flat_names), tf.TensorSpec([None], "int64", "row_lengths")],
    )
    archive.write_out(os.fspath(path), verbose=False)
