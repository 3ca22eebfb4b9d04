"""The endpoints of a stream, and calls that exercise them."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._inputs.examples import Batch, Examples
from keras_varlen._keras import get_mask
from keras_varlen._tools.check.direct import HostTensor
from keras_varlen._tools.export.endpoints import (
    Endpoint,
    data_specs,
    inlined_without_xla,
    length_name,
    named,
)
from keras_varlen._tools.export.services import Call, Service
from keras_varlen._tools.stream.stream import Stream

_STARTED = "state_started"


class StreamService(Service):
    """The endpoints of a stream. Its state goes in and out under the same names."""

    def __init__(self, stream: Stream, examples: Examples, output_lengths: bool) -> None:
        super().__init__(stream._model, examples)
        self._stream, self._output_lengths = stream, output_lengths or stream._machine.has_strides
        self._state_specs = state = {
            name: tf.TensorSpec((None, *value.shape[1:]), value.dtype, name)
            for name, value in stream.initial_state(1).items()
        }
        if not state:
            raise ValueError("This stream has no state. Export its model instead.")
        self.endpoints = {
            "step": Endpoint(self._main, [*data_specs(self.signature), state, *self._length_specs]),
            "initial_state": Endpoint(
                stream.initial_state, [tf.TensorSpec([], "int32", "batch_size")]
            ),
            "reset": Endpoint(stream.reset, [state, tf.TensorSpec([None], "bool", "rows")]),
        }

    def calls(self, probe: Examples, batch: Batch) -> Iterator[Call]:
        lengths, later = self._two_chunks(batch)
        start = self._eagerly("initial_state", np.array(len(probe), "int32"))
        state = {name: value.array for name, value in start.expected.items()}
        first = self._eagerly("step", *batch.x, state, *lengths)
        state = {name: first.expected[name].array for name in state}
        yield from (start, first._replace(whole_rows=True))
        yield self._eagerly("step", *batch.x, state, *later)
        yield self._eagerly("reset", state, np.arange(len(probe)) % 2 == 0)

    def _two_chunks(self, batch: Batch) -> list[list[np.ndarray]]:
        """The lengths of a batch, and those with which it can follow itself within `max_length`."""
        later, axis = dict(batch.lengths), self._stream._axis
        if most := self._stream._max_length:
            later[axis] = np.minimum(later[axis], most - later[axis])
        return [[each[level] for level in self.signature.levels] for each in (batch.lengths, later)]

    def _eagerly(self, name: str, *args: Nest) -> Call:
        results = self.endpoints[name].function(*tree.map_structure(tf.constant, args))
        return Call(name, list(args), {key: HostTensor.of(y) for key, y in named(results).items()})

    @inlined_without_xla
    def _main(self, *inputs: Nest) -> dict[str, Tensor]:
        signature = self.signature
        chunk = {each.name: part for each, part in zip(signature.data, inputs, strict=False)}
        state, *given = inputs[len(chunk) :]
        lengths = {e.name: given[signature.levels.index(e.axes)] for e in signature.sequences}
        outputs, state = self._stream.step(chunk, state, lengths if given[1:] else given[0])
        outputs = named(outputs)
        for name, y in list(outputs.items()):
            if self._output_lengths and get_mask(y) is not None:
                outputs[length_name(name, 1)] = masking.count(get_mask(y))
        return outputs | state


class OneGraphStreamService(StreamService):
    """A stream for a format with one entry point, whose outputs need names of their own.

    The state gains a flag for each row. A row whose flag is false starts from the initial
    state, so zeros stand in for `initial_state` and `reset`.
    """

    def __init__(self, stream: Stream, examples: Examples, output_lengths: bool) -> None:
        super().__init__(stream, examples, output_lengths)
        state = {**self._state_specs, _STARTED: tf.TensorSpec([None], "bool", _STARTED)}
        specs = [*data_specs(self.signature), state, *self._length_specs]
        self.endpoints = {"step": Endpoint(self._step, specs)}

    def calls(self, probe: Examples, batch: Batch) -> Iterator[Call]:
        chunks = iter(self._two_chunks(batch))
        initial = tree.map_structure(np.asarray, self._stream.initial_state(len(probe)))
        zeros, flags = tree.map_structure(np.zeros_like, initial), np.ones(len(probe), bool)

        def call(given: Nest, started: np.ndarray, meant: Nest) -> Call:
            lengths = next(chunks)
            results = self._main(*tree.map_structure(tf.constant, [*batch.x, meant, *lengths]))
            results = self._renamed(results | {_STARTED: tf.constant(flags)})
            expected = {key: HostTensor.of(y) for key, y in results.items()}
            return Call("step", [*batch.x, given | {_STARTED: started}, *lengths], expected)

        first = call(zeros, ~flags, initial)
        yield first._replace(whole_rows=True)
        state = {name: first.expected[f"next_{name}"].array for name in initial}
        yield call(state, flags, state)

    def _step(self, *inputs: Nest) -> dict[str, Tensor]:
        count = len(self.signature.data)
        x, (given, *lengths) = inputs[:count], inputs[count:]
        started = given[_STARTED]
        state = self._stream.reset({name: given[name] for name in self._state_specs}, ~started)
        results = self._main(*x, state, *lengths)
        return self._renamed(results | {_STARTED: tf.ones_like(started)})

    def _renamed(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        state = {*self._state_specs, _STARTED}
        return {f"next_{key}" if key in state else key: y for key, y in results.items()}
