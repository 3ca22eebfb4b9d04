"""The endpoints of a stream, and calls that exercise them."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._inputs.examples import Batch, Examples
from keras_varlen._keras import get_mask
from keras_varlen._tools.export import endpoints
from keras_varlen._tools.export.endpoints import Endpoint, Service, Trial
from keras_varlen._tools.stream.stream import Stream

_STARTED = "state_started"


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
        with endpoints.inlining():
            outputs, state = self._stream.step(chunk, state, lengths if given[1:] else given[0])
        outputs = endpoints.named(outputs)
        for name, y in list(outputs.items()):
            if self._output_lengths and get_mask(y) is not None:
                outputs[endpoints.length_name(name, 1)] = masking.count(get_mask(y))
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
        return Trial(name, list(args), endpoints.on_host(results))
