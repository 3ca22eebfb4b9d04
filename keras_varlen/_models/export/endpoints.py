"""What an artefact offers, whatever its format."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend import get_mask
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._models.feeder import Feeder
from keras_varlen._models.streaming.stream import Stream

Runner = Callable[[str, dict[str, np.ndarray]], dict[str, np.ndarray]]
"""Calls an endpoint of a loaded artefact by name, with named inputs and outputs."""

Call = tuple[str, list[Nest]]
"""The name of an endpoint, and its arguments."""


class Endpoint(NamedTuple):
    function: Callable[..., Nest]
    specs: list[Nest]  # A named `tf.TensorSpec`, or a dict of them, for each argument

    def feed(self, args: list[Nest]) -> dict[str, Tensor]:
        pairs = zip(tree.flatten(self.specs), tree.flatten(args), strict=True)
        return {spec.name: value for spec, value in pairs}

    def flattened(self) -> "Endpoint":
        """The same with flat inputs and named outputs, as converters need."""

        def call(*flat: Tensor) -> dict[str, Tensor]:
            return named(self.function(*tree.pack_sequence_as(self.specs, flat)))

        return Endpoint(call, tree.flatten(self.specs))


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


class ModelService:
    """The endpoints of a model, and calls that exercise them."""

    def __init__(self, model: keras.Model, examples: Any, ragged: bool) -> None:
        self.feeder = feeder = Feeder(model)
        self.examples, self.lengths = feeder.pad(feeder.split(examples))
        if not self.lengths.any():
            raise ValueError("`examples` must hold at least one sequence that is not empty.")
        self._lengths_spec = tf.TensorSpec([None], "int32", "valid_length")
        self.endpoints = {"serve": Endpoint(self._serve, [*self._specs(2), self._lengths_spec])}
        if ragged:
            names = ["values"] if len(self.examples) == 1 else None
            specs = [*self._specs(1, names), tf.TensorSpec([None], "int64", "row_lengths")]
            self.endpoints["serve_ragged"] = Endpoint(self._serve_ragged, specs)

    def calls(self, x: list[np.ndarray], lengths: np.ndarray) -> Iterator[Call]:
        yield "serve", [*x, lengths]
        if "serve_ragged" in self.endpoints:
            valid = np.arange(x[0].shape[1]) < lengths[:, None]
            yield "serve_ragged", [*(part[valid] for part in x), lengths.astype("int64")]

    def _specs(self, leading: int, names: list[str] | None = None) -> list[Any]:
        return [
            tf.TensorSpec((None,) * leading + x.shape[2:], tf.constant(x[:0]).dtype, name)
            for x, name in zip(self.examples, names or self.feeder.names, strict=True)
        ]

    def _serve(self, *inputs: Tensor) -> Nest:
        outputs = self.feeder(list(inputs[:-1]), inputs[-1], training=False)
        deep = any(len(path) > 1 for path, _ in tree.flatten_with_path(outputs))
        return named(outputs) if deep else outputs  # A signature has no nested outputs.

    def _serve_ragged(self, *inputs: Tensor) -> Nest:
        *values, row_lengths = inputs
        rows = [tf.RaggedTensor.from_row_lengths(part, row_lengths) for part in values]
        return self._serve(*(part.to_tensor() for part in rows), row_lengths)


class StreamService(ModelService):
    """The endpoints of a stream. The state goes in and out under the same names."""

    def __init__(self, stream: Stream, examples: Any, ragged: bool) -> None:
        super().__init__(stream._feeder.model, examples, ragged=False)
        self._stream = stream
        state = {
            name: tf.TensorSpec((None, *value.shape[1:]), value.dtype, name)
            for name, value in stream.initial_state(1).items()
        }
        if not state:
            raise ValueError("This stream has no state. Export its model instead.")
        self.endpoints = {
            "step": Endpoint(self._step, [*self._specs(2), state, self._lengths_spec]),
            "initial_state": Endpoint(
                stream.initial_state, [tf.TensorSpec([], "int32", "batch_size")]
            ),
            "reset": Endpoint(stream.reset, [state, tf.TensorSpec([None], "bool", "rows")]),
        }

    def calls(self, x: list[np.ndarray], lengths: np.ndarray) -> Iterator[Call]:
        yield "initial_state", [np.array(len(lengths), "int32")]
        _, state = self._stream.step(self._chunk(x), self._stream.initial_state(len(x[0])), lengths)
        state = {name: value.numpy() for name, value in state.items()}
        yield "step", [*x, state, lengths]
        yield "reset", [state, np.arange(len(lengths)) % 2 == 0]

    @staticmethod
    def _chunk(x: list[Tensor]) -> Nest:
        return x[0] if len(x) == 1 else tuple(x)

    def _step(self, *inputs: Nest) -> dict[str, Tensor]:
        *x, state, valid_length = inputs
        outputs, state = self._stream.step(self._chunk(x), state, valid_length)
        outputs = named(outputs)
        for name, y in list(outputs.items()):
            if self._stream._has_strides and get_mask(y) is not None:
                outputs[f"{name}_length"] = masking.count(get_mask(y))
        return outputs | state
