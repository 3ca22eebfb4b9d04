"""What an artefact offers, whatever its format."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend import target
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._host.signature import Axes, names_of, prune
from keras_varlen._inputs.signature import ModelSignature

_WITHOUT_XLA = "saved_model", "onnx", "litert"
Runner = Callable[[str, dict[str, np.ndarray]], dict[str, np.ndarray]]
"""Calls an endpoint of a loaded artefact by name, with named inputs and outputs."""


class Endpoint(NamedTuple):
    function: Callable[..., Nest]
    specs: list[Nest]  # A named `tf.TensorSpec`, or a dict of them, for each argument

    def feed(self, args: list[Nest]) -> dict[str, Tensor]:
        pairs = zip(tree.flatten(self.specs), tree.flatten(args), strict=True)
        return {spec.name: value for spec, value in pairs}

    def flattened(self) -> "Endpoint":
        """This endpoint with flat inputs and named outputs, as converters need."""

        def call(*flat: Tensor) -> dict[str, Tensor]:
            return named(self.function(*tree.pack_sequence_as(self.specs, flat)))

        return Endpoint(call, tree.flatten(self.specs))


def inlined_without_xla(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """For a runtime without XLA, makes the `tf.function`s that it calls part of its own graph.

    Keras compiles a grouped convolution in one, which such a runtime would refuse.
    """

    def call(*args: Any) -> Nest:
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(before or target.runtime() in _WITHOUT_XLA)
        try:
            return function(*args)
        finally:
            tf.config.run_functions_eagerly(before)

    return call


def input_names(signature: ModelSignature) -> list[str]:
    """An artefact's name for each of `signature.data`."""
    if len(signature.data) == 1:
        return ["x"]
    if len(signature.levels) == 1 and signature.sequences == signature.data:
        return names_of(prune(signature.structure, lambda i: not signature.inputs[i].is_length))
    return [re.sub(r"\W", "_", each.name, flags=re.ASCII) for each in signature.data]


def length_names(signature: ModelSignature, only: str) -> dict[Axes, str]:
    """An artefact's name for the lengths of each axis, which is `only` if there is one."""
    if len(signature.levels) == 1:
        return {signature.levels[0]: only}
    inputs = sorted(
        zip(signature.data, input_names(signature), strict=True), key=lambda pair: len(pair[0].axes)
    )
    owners = {
        level: next(n for each, n in inputs if level in each.levels) for level in signature.levels
    }
    return {level: length_name(name, len(level)) for level, name in owners.items()}


def length_name(name: str, depth: int) -> str:
    return f"{name}_length" if depth == 1 else f"{name}_inner_length"


def data_specs(signature: ModelSignature) -> list[Any]:
    """A named spec for each of `signature.data`.

    Time is free even where the model fixes the width, since only the valid steps must fit that.
    """
    return [
        tf.TensorSpec(
            (None,) * (1 + len(each.axes)) + each.shape[len(each.axes) :], each.dtype, name
        )
        for each, name in zip(signature.data, input_names(signature), strict=True)
    ]


def named(outputs: Nest) -> dict[str, Tensor]:
    """Outputs under the names of a serving signature: their keys, fields or `output_<i>`."""
    if not tree.is_nested(outputs):
        return {"output_0": outputs}
    paths = tree.flatten_with_path(outputs._asdict() if hasattr(outputs, "_asdict") else outputs)
    return {
        "_".join(map(str, path if isinstance(path[0], str) else ("output", *path))): y
        for path, y in paths
    }


def on_host(outputs: dict[str, Tensor]) -> dict[str, np.ndarray]:
    dense = {k: y.to_tensor() if isinstance(y, tf.RaggedTensor) else y for k, y in outputs.items()}
    return {key: np.asarray(y) for key, y in dense.items()}
