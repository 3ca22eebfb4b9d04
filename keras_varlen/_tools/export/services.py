"""The endpoints of a model and of a stream, and calls that exercise them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend import target
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._host.signature import numbered
from keras_varlen._inputs import outputs as _outputs
from keras_varlen._inputs.examples import Batch, Examples
from keras_varlen._inputs.feeder import Feeder
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._tools.check.direct import HostTensor, call_directly
from keras_varlen._tools.export.endpoints import (
    Endpoint,
    data_specs,
    inlined_without_xla,
    length_name,
    length_names,
    named,
)

DEFAULT = "serving_default"


class NeedsXla(Exception):
    """The model runs, but not in the plain operations of `serving_default`."""


class Call(NamedTuple):
    endpoint: str
    args: list[Nest]
    expected: dict[str, HostTensor]
    whole_rows: bool = False  # Whether it must also give what each row gives alone


class Service:
    """The `endpoints` to write for a model, and the `calls` that test the loaded artefact."""

    endpoints: dict[str, Endpoint]

    def __init__(self, model: keras.Model, examples: Examples) -> None:
        self.model, self.examples, self.signature = model, examples, examples.signature
        names = length_names(self.signature, "valid_length")
        self._length_specs = [
            tf.TensorSpec([None] * len(level), "int32", name) for level, name in names.items()
        ]

    def add_plain_default(self) -> None:
        """Adds `serving_default`: the first endpoint, for a server that has turned XLA off."""

        def plain(*inputs: Nest) -> Nest:
            with target.running_on("saved_model"):
                outputs = self._main(*inputs)
            # This process would compile such an operation by itself, so no trial run shows it.
            graph = tf.compat.v1.get_default_graph().as_graph_def()
            for node in (*graph.node, *(n for f in graph.library.function for n in f.node_def)):
                if node.op.startswith("Xla"):
                    raise NeedsXla(f"Only XLA has the operation {node.op}.")
            return outputs

        self.endpoints[DEFAULT] = Endpoint(plain, next(iter(self.endpoints.values())).specs)

    def _main(self, *inputs: Nest) -> Nest:
        """The function of the first endpoint."""
        raise NotImplementedError

    def calls(self, probe: Examples, batch: Batch) -> Iterator[Call]:
        """Calls of the endpoints, with the results that they must give.

        `batch` holds all of `probe`, with padding that the artefact must not read.
        """
        raise NotImplementedError


class ModelService(Service):
    def __init__(
        self, model: keras.Model, examples: Examples, ragged: bool, output_lengths: bool
    ) -> None:
        super().__init__(model, examples)
        self._feeder, specs = Feeder(model, self.signature), data_specs(self.signature)
        self._described = self._describe() if output_lengths else None
        self.endpoints = {"serve": Endpoint(self._main, [*specs, *self._length_specs])}
        if ragged and self.signature.levels:
            # Both endpoints call one graph, so the model is traced and stored once.
            dense = self.endpoints["serve"].specs
            self._graph = tf.function(self._main, input_signature=dense, autograph=False)
            self.endpoints["serve"] = Endpoint(lambda *inputs: self._graph(*inputs), dense)
            flat = [
                tf.TensorSpec(
                    spec.shape[len(each.axes) :],
                    spec.dtype,
                    "values" if len(specs) == 1 else spec.name,
                )
                for each, spec in zip(self.signature.data, specs, strict=True)
            ]
            names = length_names(self.signature, "row_lengths").values()
            counts = [tf.TensorSpec([None], "int64", name) for name in names]
            self.endpoints["serve_ragged"] = Endpoint(self._serve_ragged, [*flat, *counts])

    def _describe(self) -> list[_outputs.Output]:
        batch = self.examples.batch(self.examples.filled()[:2])
        described = _outputs.describe(self._feeder, batch)
        if any(output.free_axes for output in described):
            results = tree.flatten(_outputs.run(self._feeder, batch)[0])
            for y, output in zip(results, described, strict=True):
                _outputs.check_widths(tuple(y.shape), output, batch, self.signature)
        return described

    @inlined_without_xla
    def _main(self, *inputs: Tensor) -> Nest:
        batch = _outputs.signature_batch(self.signature, inputs)
        if self._described is None:
            with unchanged([self.model]):
                outputs = self._feeder(batch, training=False)
            deep = any(len(path) > 1 for path, _ in tree.flatten_with_path(outputs))
            return named(outputs) if deep else outputs  # A signature has no nested outputs.
        outputs, masks = _outputs.run(self._feeder, batch)
        results = named(outputs)
        places = named(numbered(outputs))
        for name, index in places.items():
            output, lengths = self._described[index], []
            if output.masked_axes:
                levels = [masking.steps_of(masks[index]), masks[index]][: output.masked_axes]
                if output.lists_beams:
                    levels[0] = tf.ones_like(levels[0])
                lengths = [_extent(mask, self.signature.pads_left) for mask in levels]
            elif level := output.free_axes.get(1):
                time = tf.shape(results[name])[1]
                lengths = [tf.clip_by_value(tf.cast(batch.lengths[level], "int32"), 0, time)]
            for depth, value in enumerate(lengths, 1):
                if results.setdefault(length_name(name, depth), value) is not value:
                    raise ValueError(
                        f"The model already has an output {length_name(name, depth)!r}."
                    )
        return results

    def _serve_ragged(self, *inputs: Tensor) -> Nest:
        values, counts = _outputs.signature_batch(self.signature, inputs)

        def dense(flat: Tensor, levels: list[Any]) -> Tensor:
            nested = [counts[level] for level in levels]
            return (
                tf.RaggedTensor.from_nested_row_lengths(flat, nested).to_tensor()
                if nested
                else flat
            )

        x = [
            dense(flat, each.levels) for flat, each in zip(values, self.signature.data, strict=True)
        ]
        lengths = [
            dense(own, [level[:1]] if len(level) > 1 else []) for level, own in counts.items()
        ]
        return self._graph(*x, *(tf.cast(own, "int32") for own in lengths))

    def calls(self, probe: Examples, batch: Batch) -> Iterator[Call]:
        lengths = [batch.lengths[level] for level in self.signature.levels]
        expected = self._expected(probe, batch)
        yield Call("serve", [*batch.x, *lengths], expected, whole_rows=True)
        if "serve_ragged" in self.endpoints:
            valid = {level: batch.mask(level, self.signature) for level in self.signature.levels}
            pairs = zip(batch.x, self.signature.data, strict=True)
            flat = [x[valid[each.axes]] if each.axes else x for x, each in pairs]
            counts = [
                (own if len(level) == 1 else own[valid[level[:1]]]).astype("int64")
                for level, own in zip(self.signature.levels, lengths, strict=True)
            ]
            tight = probe.batch(range(len(probe)))
            if tight.widths(self.signature) != batch.widths(self.signature):
                expected = self._expected(probe, tight)
            yield Call("serve_ragged", [*flat, *counts], expected)

    def _expected(self, probe: Examples, batch: Batch) -> dict[str, HostTensor]:
        outputs = call_directly(self.model, probe, range(len(probe)), batch.widths(self.signature))
        expected = {name: HostTensor.of(y) for name, y in named(outputs).items()}
        for name, index in named(numbered(outputs)).items() if self._described else ():
            (array, mask), output = expected[name], (self._described or [])[index]
            if output.is_sequence and (output.masked_axes or 1 in output.free_axes):
                if mask is None and output.masked_axes:
                    mask = np.ones(array.shape[: output.masked_axes + 1], bool)
                rows = _outputs.unpadded(array, mask, output, batch, self.signature)
                expected[length_name(name, 1)] = HostTensor(np.array(list(map(len, rows))), None)
        return expected


def _extent(mask: Tensor, left: bool) -> Tensor:
    """The steps that `kv.predict` keeps along the last axis: holes count, and padding does not."""
    seen = tf.cumsum(tf.cast(mask, "int32"), axis=-1)
    kept = mask | (seen < tf.reduce_sum(tf.cast(mask, "int32"), -1, keepdims=True))
    return tf.reduce_sum(tf.cast(kept & (seen > 0) if left else kept, "int32"), -1)
