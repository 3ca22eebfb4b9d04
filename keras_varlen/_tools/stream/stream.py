"""`kv.stream`: a model that takes its sequences a chunk at a time, and the machine in it."""

import collections
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import limits, masking
from keras_varlen._core.checks import checked_rows, row_mask
from keras_varlen._core.values import check_count, is_float, sizes_agree, to_tensor
from keras_varlen._engine.recurrent import protocol, unroll
from keras_varlen._host.signature import Axes, match
from keras_varlen._inputs.examples import Batch
from keras_varlen._inputs.feeder import Feeder
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._keras import get_mask, hooks, set_mask, sublayers
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading.nodes import Node, symbols
from keras_varlen._tools.stream.program import StreamProgram
from keras_varlen._tools.stream.steps import Clock, select_rows

State = dict[str, Tensor]


def stream(model: keras.Model, axes: Any = None, *, max_length: int | None = None) -> "Stream":
    """Returns a `kv.Stream`, which runs a model on its sequences one chunk at a time.

    The chunks together give the results of one call on the whole sequences. Each step uses
    the weights that the model has then.

    Args:
        model: A built model whose layers never look ahead: layers that treat each step on its
            own, convolutions and pooling with `"causal"` or `"valid"` padding, forward recurrent
            layers, causal attention, attention to a memory, tables of positions, and any other
            layer that reads only earlier steps. They may come from Keras or from this package.
        axes: What each input is, where the model does not show it, as in `kv.predict`. The stream
            advances along the axis that the outputs follow. A sequence on another is a memory.
        max_length: The most steps that a row may have, for a model with causal attention or
            positions. A longer row raises an error or, under XLA, gives NaN.

    Raises:
        ValueError: If a layer looks ahead. The message names that layer.

    Examples:
        >>> conv = kv.layers.Conv1D(1, 2, padding="causal", kernel_initializer="ones")
        >>> s = kv.stream(keras.Sequential([keras.Input((None, 1)), conv]))
        >>> _, state = s.step(np.array([[[1.0], [2.0]]]), s.initial_state(1))
        >>> outputs, state = s.step(np.array([[[5.0]]]), state)
        >>> keras.ops.convert_to_numpy(outputs).item()
        7.0
    """
    return Stream(model, axes, max_length=max_length)


class Stream:
    """A model that takes its sequences in chunks. `kv.stream` makes one.

    The caller keeps the state and passes it to each `step`, so any number of callers can share
    a stream. A state is a flat dict of tensors, each with the rows on axis 0.
    """

    def __init__(
        self, model: keras.Model, axes: Any = None, *, max_length: int | None = None
    ) -> None:
        check_count("max_length", max_length, 1, limits.DECODED_STEPS)
        self._model, self._max_length = model, max_length
        with unchanged([model]):
            self._inputs = ModelInputs(model)
            self._program = program = StreamProgram(self._inputs, axes)
        self._signature, self._axis = program.signature, program.axis
        self._declared_axes = program.declared_axes
        self._machine = Machine(program, max_length)
        self._holes = {clock: f"state_holes{n}" for n, clock in enumerate(program.hole_readers)}
        self._infers_padding = any(
            getattr(layer, "infer_from", None) is not None for layer in sublayers(model)
        )
        self._advance = native.staged_with(self._run, model.variables)

    def initial_state(self, batch_size: Size) -> State:
        """Returns the state of `batch_size` rows that have not seen any step."""
        if not ops.is_tensor(batch_size):
            check_count("batch_size", batch_size, 0)
        holes = {key: ops.zeros((batch_size,), "int32") for key in self._holes.values()}
        return self._machine.initial_state(batch_size) | holes

    def step(self, chunk: Nest, state: State, valid_length: Any = None) -> tuple[Nest, State]:
        """Advances each row by its valid steps in a chunk, of which there may be none.

        Args:
            chunk: The next steps, of shape `(batch, time, ...)` and padded on the right. For a
                model with several inputs, give a dict or tuple that also holds the inputs with
                one value for each row, and any memory whole. If such a value sets an initial
                state, it is read at the row's first step.
            state: A result of `initial_state`, `reset` or the previous `step`. It is not
                changed.
            valid_length: Each row's number of steps in this chunk. By default all steps are
                valid. With a memory, give a dict or tuple with lengths for each sequence.

        Returns:
            The model's outputs, and the next state. An output with a time axis covers this
            chunk, is zero at padding, and carries its Keras mask. Any other output describes
            all the steps that a row has seen so far.
        """
        x, given = self._split(chunk), self._lengths_by_axis(valid_length)
        by_axis = {each.axes: part for part, each in zip(x, self._signature.data, strict=True)}
        batch, time = ops.shape(by_axis[self._axis])[:2]
        lengths = [
            _lengths.tensor_lengths(given[axis], *ops.shape(by_axis[axis])[:2])
            if axis in given
            else masking.count(masking.full_mask(by_axis[axis]))
            for axis in self._program.memories
        ]
        if self._axis in given:
            mask = _lengths.mask_from_lengths(given[self._axis], batch, time)
        elif self._infers_padding:
            raise ValueError(
                "Pass `valid_length`. The model infers its padding from the end of a row, "
                "which a chunk does not show."
            )
        else:
            mask = masking.full_mask(by_axis[self._axis])
        state = _conformed(state, self.initial_state(batch))
        outputs, masks, state = self._advance(x, mask, lengths, state)
        for index, y in enumerate(tree.flatten(outputs)):
            set_mask(y, masks.get(index))
        return outputs, state

    def reset(self, state: State, rows: Any) -> State:
        """Returns a state in which some rows start again.

        Args:
            state: The current state, which is not changed.
            rows: The indices of the rows to reset, or a boolean for each row.
        """
        if not state:
            return _conformed(state, self.initial_state(0))
        batch = ops.shape(to_tensor(tree.flatten(state)[0]))[0]
        initial = self.initial_state(batch)
        return select_rows(row_mask(rows, batch), initial, _conformed(state, initial))

    def _lengths_by_axis(self, valid_length: Any) -> dict[Axes, Any]:
        signature = self._signature
        if valid_length is None or len(signature.levels) == 1:
            return {} if valid_length is None else {self._axis: valid_length}
        nest = self._inputs.nest(each.index for each in signature.sequences)
        is_nested = isinstance(valid_length, Mapping | tuple)
        if not is_nested or (found := match(valid_length, nest, self._inputs.names)) is None:
            raise signature.error(
                "`valid_length` must be a dict or tuple with lengths for each of "
                f"{[each.name for each in signature.sequences]}."
            )
        return {signature.inputs[i].axes: own for i, own in found.items() if own is not None}

    def _split(self, chunk: Nest) -> list[Tensor]:
        """A checked tensor for each of the signature's `data`."""
        data = self._signature.data
        parts = self._inputs.parts(chunk, [each.index for each in data])
        if parts is None or any(isinstance(part, Mapping) for part in parts.values()):
            raise self._signature.error(
                f"`chunk` must have the inputs {[each.name for each in data]}, in a dict with "
                "those keys or a tuple in that order."
            )
        x = [to_tensor(parts[each.index]) for each in data]
        unroll.check_inputs(
            [part for part, each in zip(x, data, strict=True) if each.axes == self._axis]
        )
        rows = next(part.shape[0] for part, each in zip(x, data, strict=True) if each.axes)
        for place, (part, each) in enumerate(zip(x, data, strict=True)):
            if not each.axes and len(part.shape) == 1 and each.shape == (1,):
                part = x[place] = ops.expand_dims(part, 1)
            lead = len(each.axes) + 1
            expected = (rows, *[None] * len(each.axes), *each.shape[lead - 1 :])
            if len(part.shape) != len(expected) or not sizes_agree(part.shape, expected):
                form = "(batch, time, ...), with steps" if each.axes else "(batch, ...), with rows"
                raise self._signature.error(
                    f"{each.name!r} in `chunk` must be {form} of shape {expected[lead:]}, "
                    f"for {rows} rows. Received shape {tuple(part.shape)}."
                )
        return x

    def _run(
        self, x: list[Tensor], mask: Tensor, lengths: list[Tensor], state: State
    ) -> tuple[Nest, Nest, State]:
        batch, time = ops.shape(mask)
        # As in the layers, an empty axis gets one masked entry.
        x, lengths, state = tree.map_structure(
            lambda part: masking.extend(part, masking.shortfall(batch), 0), (x, lengths, state)
        )
        pairs, mask = zip(x, self._signature.data, strict=True), masking.never_empty(mask)
        chunk = [masking.never_empty(part) for part, each in pairs if each.axes == self._axis]
        outputs, masks, new, seen = self._machine.started(x, lengths)(chunk, mask, state)
        for clock, key in self._holes.items():
            reader = self._program.hole_readers[clock]
            outputs, new[key] = _without_holes(outputs, state[key], reader, *seen[clock])

        results = tree.flatten(outputs)
        for index, y in enumerate(results):
            if index not in masks:
                results[index] = masking.crop(y, (batch,))
                continue
            kept = batch, ops.shape(masks[index])[1] - masking.shortfall(time)
            results[index] = masking.crop(masking.fill(y, masks[index]), kept)
            masks[index] = masking.crop(masks[index], kept)
        state = {key: masking.crop(part, (batch,)) for key, part in new.items()}
        return tree.pack_sequence_as(outputs, results), masks, state


def _without_holes(
    outputs: Nest, stage: Tensor, reader: Any, mask: Tensor, unskipped: Tensor
) -> tuple[Nest, Tensor]:
    """Fails a row that has had a step, then a masked one, and then a step again.

    Its `stage` counts how many of the three it has had. Masked steps at its ends are padding.
    """
    reached, before, stage = mask, ops.expand_dims(stage, 1), 0
    for number, event in enumerate((unskipped, mask & ~unskipped, unskipped)):
        reached = (masking.running_count(event & reached) > 0) | (before > number)
        stage += ops.cast(ops.any(reached, axis=1), "int32")
    problem = (
        f"has a masked step inside it, which {reader.name!r} may read "
        "in a whole call. If it is padding, pass `valid_length`. Otherwise leave it out, or try "
        "the copy from `kv.convert`."
    )
    stage = checked_rows(stage, stage < 3, "The stream", problem)

    def shown(y: Tensor) -> Tensor:
        return masking.fill(y, stage < 3, math.nan) if is_float(y.dtype) else y

    return tree.map_structure(shown, outputs), stage


def _conformed(state: State, expected: State) -> State:
    if not isinstance(state, dict) or set(state) != set(expected):
        received = list(state) if isinstance(state, dict) else type(state).__name__
        raise ValueError(
            f"`state` must be a dict with the keys {list(expected)}, as `initial_state` "
            f"returns. Received: {received}"
        )
    return protocol.conform(state, expected, "`state`")


class ChunkResults(NamedTuple):
    outputs: Nest
    masks: dict[int, Tensor]  # Of the outputs that are sequences, by their flat places
    state: State
    # For each clock: the chunk's steps, and those that all that may read holes have got
    seen: dict[Clock, tuple[Tensor, Tensor]]


class Machine:
    """A program, for rows of at most `max_length` steps. No axis of its chunks may be empty."""

    def __init__(self, program: StreamProgram, max_length: int | None) -> None:
        self._program = program
        with unchanged([program.model]):
            self._steps = [step.sized(max_length) for step in program.steps]
        self.has_strides = any(step.clock(Clock()) != Clock() for step in self._steps)

    def initial_state(self, batch: Size) -> State:
        return self._named([step.initial_state(batch) for step in self._steps])

    def _named(self, states: list[Nest]) -> State:
        named: State = {}
        seen: collections.Counter[str] = collections.Counter()
        for step, state in zip(self._steps, states, strict=True):
            # Serving signatures take only lowercase identifiers.
            name = re.sub(r"\W", "_", step.operation.name, flags=re.ASCII).lower()
            for value in tree.flatten(state):
                named[f"state_{name}_{seen[name]}"] = value
                seen[name] += 1
        return named

    def started(self, x: list[Tensor], lengths: list[Tensor]) -> Callable[..., ChunkResults]:
        """Computes all that follows from the memories, of these lengths, and each row's values.

        `x` has the signature's `data`, whose sequences on the stream's axis are not read. The
        function that this returns takes a chunk of those, its mask, and a state.
        """
        program, signature = self._program, self._program.signature
        batch = Batch(x, dict(zip(program.memories, lengths, strict=True)))
        x, *told = Feeder(program.model, signature).laid_out(batch)
        data, fixed = iter(x), {}
        for each, symbol in zip(signature.inputs, program.inputs, strict=True):
            value = None if each.is_length else next(data)
            if each.axes != program.axis:
                fixed[id(symbol)] = each.told(*told) if each.is_length else value
        attached = {key: get_mask(value) for key, value in fixed.items()}

        def given(node: Node, values: dict[int, Any]) -> Node:
            # A memory gets its mask back, which Keras' attention takes off it. A chunk gets none,
            # since stock layers would act on that, each in its own way.
            for symbol in node.inputs:
                set_mask(values[id(symbol)], attached.get(id(symbol)))
            return node.on(values)

        with hooks.quiet_about_masks(), unchanged([program.model]):
            for node in program.fixed:
                node.note(given(node, fixed).run({}), fixed)
                attached |= {id(y): get_mask(fixed[id(y)]) for y in symbols(node.outputs)}
        steps = [step.for_one_memory() for step in self._steps]

        def advance(chunk: list[Tensor], mask: Tensor, state: State) -> ChunkResults:
            values, masks, sequences, seen = dict(fixed), {}, iter(chunk), {Clock(): (mask, mask)}
            for each, symbol in zip(signature.inputs, program.inputs, strict=True):
                if id(symbol) in program.clocks:
                    part = ops.cast(mask, each.dtype) if each.is_mask else next(sequences)
                    values[id(symbol)], masks[id(symbol)] = masking.fill(part, mask), mask
            initial = [step.initial_state(ops.shape(mask)[0]) for step in steps]
            states = tree.pack_sequence_as(initial, [state[key] for key in self._named(initial)])

            with unchanged([program.model]):
                for index, step in enumerate(steps):
                    own = [masks.get(id(symbol)) for symbol in step.inputs]
                    own += [ops.cast(values[id(symbol)], "bool") for symbol in step.masks]
                    valid = mask if step.takes_lengths else _lengths.one_mask(own)
                    if step.may_read_holes and step.input_clock in program.hole_readers:
                        given_steps, unskipped = seen[step.input_clock]
                        seen[step.input_clock] = given_steps, unskipped & valid
                    call = given(step.node, values)
                    y, valid, states[index] = step.run(call, valid, states[index])
                    step.node.note(y, values)
                    masks |= dict.fromkeys(map(id, step.sequences), valid)
                    seen.setdefault(step.clock(step.input_clock), (valid, valid))

            flat = enumerate(tree.flatten(program.outputs))
            found = {index: masks[id(y)] for index, y in flat if id(y) in masks}
            outputs = tree.map_structure(lambda y: values.get(id(y), y), program.outputs)
            return ChunkResults(outputs, found, self._named(states), seen)

        return advance
