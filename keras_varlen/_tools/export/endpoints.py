"""What an artefact offers, whatever its format, and calls that exercise it."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend import target
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._host.signature import Axes, names_of, numbered, prune
from keras_varlen._inputs.examples import Batch, Examples
from keras_varlen._inputs.feeder import Feeder, describe, unpadded, with_masks
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import get_mask, hooks, sublayers
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._tools.check.direct import HostTensor, call_directly
from keras_varlen._tools.stream.stream import Stream

Runner = Callable[[str, dict[str, np.ndarray]], dict[str, np.ndarray]]
"""Calls an endpoint of a loaded artefact by name, with named inputs and outputs."""

_STARTED = "state_started"
_TF_FUNCTION = type(tf.function(lambda: None))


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


class Trial(NamedTuple):
    """A call of an endpoint, and what it must give."""

    endpoint: str
    args: list[Nest]
    expected: dict[str, HostTensor]
    whole_rows: bool = False  # Whether it must also give what each row gives alone


class Service:
    """The `endpoints` to write for a model, and the `trials` that test the loaded artefact."""

    endpoints: dict[str, Endpoint]  # The first is the main one.

    def __init__(self, model: keras.Model, examples: Examples) -> None:
        self.model, self.examples, self.signature = model, examples, examples.signature
        # Time is free even where the model fixes the width, since only the valid steps must fit.
        self._data_specs = [
            tf.TensorSpec([None] * (1 + len(x.axes)) + [*x.shape[len(x.axes) :]], x.dtype, name)
            for x, name in zip(self.signature.data, _input_names(self.signature), strict=True)
        ]
        self._length_specs = [
            tf.TensorSpec([None] * len(level), "int32", name)
            for level, name in _length_names(self.signature, "valid_length").items()
        ]

    def main(self, *inputs: Nest) -> Nest:
        """The function of the main endpoint, traced anew for the current runtime."""
        raise NotImplementedError

    def trials(self, probe: Examples, batch: Batch) -> Iterator[Trial]:
        """`batch` holds all of `probe`, with padding that the artefact must not read."""
        raise NotImplementedError

    def replacing_lookups(self, lookup: Callable[..., Tensor]) -> AbstractContextManager[None]:
        """Within this, `lookup(layer, strings)` runs for each layer that maps tokens to ids."""
        stock = (e for e in sublayers(self.model) if type(e) is keras.layers.StringLookup)
        to_ids = (layer for layer in stock if layer.output_mode == "int" and not layer.invert)
        plain = [layer for layer in to_ids if layer.num_oov_indices == 1]
        return hooks.watching(plain, lambda layer, _, inputs: lookup(layer, inputs))


def inlining() -> AbstractContextManager[None]:
    """For a runtime without XLA, traces each `tf.function` of this thread into its caller's graph.

    Keras has XLA compile a grouped convolution in one, which such a runtime would refuse.
    """

    def inline(_: type, call: hooks.Hook, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is _TF_FUNCTION and not tf.executing_eagerly():
            return function.python_function(*args, **kwargs)
        return call(function, *args, **kwargs)

    lacks_xla = target.runtime() in ("saved_model", "onnx", "litert")
    return hooks.hooking([_TF_FUNCTION] if lacks_xla else [], "__call__", inline)


class ModelService(Service):
    def __init__(
        self, model: keras.Model, examples: Examples, ragged: bool, output_lengths: bool
    ) -> None:
        super().__init__(model, examples)
        self._feeder, dense = Feeder(model, self.signature), self._data_specs + self._length_specs
        batch = examples.batch(examples.filled()[:2])
        self._described = describe(self._feeder, batch) if output_lengths else []
        self.endpoints = {"serve": Endpoint(self.main, dense)}
        if ragged and self.signature.levels:
            # Both endpoints call one graph, so the model is traced and stored once.
            self._graph = tf.function(self.main, input_signature=dense, autograph=False)
            self.endpoints["serve"] = Endpoint(lambda *inputs: self._graph(*inputs), dense)
            data = self.signature.data
            flat = [
                tf.TensorSpec(x.shape[len(each.axes) :], x.dtype, x.name if data[1:] else "values")
                for each, x in zip(data, self._data_specs, strict=True)
            ]
            names = _length_names(self.signature, "row_lengths").values()
            counts = [tf.TensorSpec([None], "int64", name) for name in names]
            self.endpoints["serve_ragged"] = Endpoint(self._serve_ragged, [*flat, *counts])

    def main(self, *inputs: Tensor) -> Nest:
        batch = Batch.of(self.signature, inputs)
        with unchanged([self.model]), inlining():
            outputs = self._feeder(batch, training=False)
        if not self._described:
            deep = any(len(path) > 1 for path, _ in tree.flatten_with_path(outputs))
            return named(outputs) if deep else outputs  # A signature has no nested outputs.
        outputs, masks = with_masks(outputs, self.signature)
        results = named(outputs)
        for name, index in named(numbered(outputs)).items():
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
                if results.setdefault(key := length_name(name, depth), value) is not value:
                    raise ValueError(f"The model already has an output {key!r}.")
        return results

    def _serve_ragged(self, *inputs: Tensor) -> Nest:
        values, counts = Batch.of(self.signature, inputs)

        def dense(flat: Tensor, axes: Axes) -> Tensor:
            if not axes:
                return flat
            nested = [counts[axes[: depth + 1]] for depth in range(len(axes))]
            return tf.RaggedTensor.from_nested_row_lengths(flat, nested).to_tensor()

        x = map(dense, values, (each.axes for each in self.signature.data))
        lengths = (tf.cast(dense(own, level[:-1]), "int32") for level, own in counts.items())
        return self._graph(*x, *lengths)

    def trials(self, probe: Examples, batch: Batch) -> Iterator[Trial]:
        signature, expected = self.signature, self._expected(probe, batch)

        def packed(x: np.ndarray, axes: Axes) -> np.ndarray:
            return x[batch.mask(axes, signature)] if axes else x

        yield Trial("serve", batch.flat(signature), expected, whole_rows=True)
        if "serve_ragged" in self.endpoints:
            flat = map(packed, batch.x, (each.axes for each in signature.data))
            counts = (packed(batch.lengths[a], a[:-1]).astype("int64") for a in signature.levels)
            tight = probe.batch(range(len(probe)))
            if tight.widths(signature) != batch.widths(signature):
                expected = self._expected(probe, tight)
            yield Trial("serve_ragged", [*flat, *counts], expected)

    def _expected(self, probe: Examples, batch: Batch) -> dict[str, HostTensor]:
        outputs = call_directly(self.model, probe, range(len(probe)), batch.widths(self.signature))
        expected = on_host(outputs)
        for name, index in named(numbered(outputs)).items() if self._described else ():
            y, output = expected[name], self._described[index]
            if output.masked_axes or 1 in output.free_axes:
                full = np.ones(y.array.shape[: output.masked_axes + 1], bool)
                mask = full if y.mask is None else y.mask
                rows = unpadded(y.array, mask, output, batch, self.signature)
                expected[length_name(name, 1)] = HostTensor(np.array(list(map(len, rows))))
        return expected


class StreamService(Service):
    """The state goes in and out under the same names, unless the format has only `one_graph`.

    Outputs then need names of their own, and the state gains a flag for each row. A row whose
    flag is false starts from the initial state, so zeros stand in for `initial_state` and `reset`.
    """

    def __init__(
        self, stream: Stream, examples: Examples, one_graph: bool, output_lengths: bool
    ) -> None:
        super().__init__(stream._model, examples)
        self._stream, self._one_graph = stream, one_graph
        self._output_lengths = output_lengths or stream._machine.has_strides
        self._state_specs = state = {
            name: tf.TensorSpec((None, *value.shape[1:]), value.dtype, name)
            for name, value in stream.initial_state(1).items()
        }
        if not state:
            raise ValueError("This stream has no state. Export its model instead.")
        specs = [*self._data_specs, state, *self._length_specs]
        if one_graph:
            state[_STARTED] = tf.TensorSpec([None], "bool", _STARTED)
            self.endpoints = {"step": Endpoint(self._step_or_start, specs)}
        else:
            size = tf.TensorSpec([], "int32", "batch_size")
            self.endpoints = {
                "step": Endpoint(self.main, specs),
                "initial_state": Endpoint(stream.initial_state, [size]),
                "reset": Endpoint(stream.reset, [state, tf.TensorSpec([None], "bool", "rows")]),
            }

    def main(self, *inputs: Nest) -> dict[str, Tensor]:
        signature = self.signature
        chunk = {each.name: part for each, part in zip(signature.data, inputs, strict=False)}
        state, *given = inputs[len(chunk) :]
        lengths = {e.name: given[signature.levels.index(e.axes)] for e in signature.sequences}
        with inlining():
            outputs, state = self._stream.step(chunk, state, lengths if given[1:] else given[0])
        outputs = named(outputs)
        for name, y in list(outputs.items()):
            if self._output_lengths and get_mask(y) is not None:
                outputs[length_name(name, 1)] = masking.count(get_mask(y))
        return outputs | state

    def _step_or_start(self, *inputs: Nest) -> dict[str, Tensor]:
        count = len(self.signature.data)
        x, state, lengths = inputs[:count], dict(inputs[count]), inputs[count + 1 :]
        started = state.pop(_STARTED)
        results = self.main(*x, self._stream.reset(state, ~started), *lengths)
        results[_STARTED] = tf.ones_like(started)
        return {self._returned(name): y for name, y in results.items()}

    def _returned(self, name: str) -> str:
        return f"next_{name}" if self._one_graph and name in self._state_specs else name

    def trials(self, probe: Examples, batch: Batch) -> Iterator[Trial]:
        rows, specs, levels = len(probe), self._state_specs, self.signature.levels
        if self._one_graph:
            state = {key: np.zeros((rows, *x.shape[1:]), x.dtype.name) for key, x in specs.items()}
        else:
            yield (start := self._eagerly("initial_state", np.array(rows, "int32")))
            state = {name: y.array for name, y in start.expected.items()}
        first = self._eagerly("step", *batch.x, state, *map(batch.lengths.get, levels))
        yield first._replace(whole_rows=True)

        # The batch follows itself, as far as `max_length` allows.
        state = {name: first.expected[self._returned(name)].array for name in state}
        later, axis = dict(batch.lengths), self._stream._axis
        if most := self._stream._max_length:
            later[axis] = np.minimum(later[axis], most - later[axis])
        yield self._eagerly("step", *batch.x, state, *map(later.get, levels))
        if not self._one_graph:
            yield self._eagerly("reset", state, np.arange(rows) % 2 == 0)

    def _eagerly(self, name: str, *args: Nest) -> Trial:
        results = self.endpoints[name].function(*tree.map_structure(tf.constant, args))
        return Trial(name, list(args), on_host(results))


def _extent(mask: Tensor, left: bool) -> Tensor:
    """The steps that `kv.predict` keeps along the last axis: holes count, and padding does not."""
    seen = tf.cumsum(tf.cast(mask, "int32"), axis=-1)
    kept = mask | (seen < tf.reduce_sum(tf.cast(mask, "int32"), -1, keepdims=True))
    return tf.reduce_sum(tf.cast(kept & (seen > 0) if left else kept, "int32"), -1)


def _input_names(signature: ModelSignature) -> list[str]:
    """An artefact's name for each of `signature.data`."""
    if len(signature.data) == 1:
        return ["x"]
    if len(signature.levels) == 1 and signature.sequences == signature.data:
        return names_of(prune(signature.structure, lambda i: not signature.inputs[i].is_length))
    return [re.sub(r"\W", "_", each.name, flags=re.ASCII) for each in signature.data]


def _length_names(signature: ModelSignature, only: str) -> dict[Axes, str]:
    """An artefact's name for the lengths of each axis, which is `only` if there is one."""
    if len(signature.levels) == 1:
        return {signature.levels[0]: only}
    inputs, names = list(zip(signature.data, _input_names(signature), strict=True)), {}
    for level in signature.levels:  # The input with the fewest levels names them.
        owners = [(each, name) for each, name in inputs if level in each.levels]
        names[level] = length_name(min(owners, key=lambda pair: len(pair[0].axes))[1], len(level))
    return names


def length_name(name: str, depth: int) -> str:
    return f"{name}_length" if depth == 1 else f"{name}_inner_length"


def named(outputs: Nest) -> dict[str, Tensor]:
    """Outputs under the names of a serving signature: their keys, fields or `output_<i>`."""
    if not tree.is_nested(outputs):
        return {"output_0": outputs}
    paths = tree.flatten_with_path(outputs._asdict() if hasattr(outputs, "_asdict") else outputs)
    return {
        "_".join(map(str, path if isinstance(path[0], str) else ("output", *path))): y
        for path, y in paths
    }


def on_host(outputs: Nest) -> dict[str, HostTensor]:
    return {name: HostTensor.of(y) for name, y in named(outputs).items()}
