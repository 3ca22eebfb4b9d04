"""`kv.stream`: a model that takes its sequences a chunk at a time."""

import collections
import re
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.rows import row_mask
from keras_varlen._core.values import (
    check_count,
    sizes_agree,
    to_tensor,
)
from keras_varlen._engine.recurrent import protocol, unroll
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._feeding.rules import read_signature
from keras_varlen._keras import set_mask, sublayers
from keras_varlen._reading.nodes import symbols
from keras_varlen._stream import steps
from keras_varlen._stream.program import Program

State = dict[str, Tensor]


def stream(model: keras.Model, axes: Any = None) -> "Stream":
    """Returns a `kv.Stream`, which runs a model on its sequences one chunk at a time.

    The chunks together give the results of one call on the whole sequences. The stream shares
    the model's weights. However, if a layer of your own holds a recurrent layer, what it computes
    from its weights alone is computed only once, when the stream is made.

    Args:
        model: A built model whose layers never look ahead: layers that treat each step on its
            own, convolutions and pooling with `"causal"` or `"valid"` padding, forward
            recurrent layers, and any layer that reads a fixed number of earlier steps. They
            may come from Keras or from this package.
        axes: What each input is, where the model does not show it, as in `kv.predict`. All
            sequences of a stream share their lengths.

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
    return Stream(model, axes)


class Stream:
    """A model that takes its sequences in chunks. `kv.stream` makes one.

    The caller keeps the state and passes it to each `step`, so any number of callers can share
    a stream. A state is a flat dict of tensors, each with the rows on axis 0.
    """

    def __init__(self, model: keras.Model, axes: Any = None) -> None:
        self._model, self._inputs = model, ModelInputs(model)
        self._signature = signature = read_signature(self._inputs, axes, one_axis=True)
        if len(signature.levels) != 1:
            raise signature.error(
                f"A stream advances along one axis, but {model.name!r} has {len(signature.levels)}."
            )
        self._declared_axes = {each.name: each.entry for each in signature.inputs}
        self._program = Program(self._inputs, signature)
        self._infers_padding = any(
            getattr(layer, "infer_from", None) is not None for layer in sublayers(model)
        )
        self._advance = native.staged_with(self._run, model.variables)

    def initial_state(self, batch_size: Size) -> State:
        """Returns the state of `batch_size` rows that have not seen any step."""
        if not ops.is_tensor(batch_size):
            check_count("batch_size", batch_size, 0)
        return self._named(self._initial(batch_size))

    def step(self, chunk: Nest, state: State, valid_length: Any = None) -> tuple[Nest, State]:
        """Advances each row by its valid steps in a chunk, of which there may be none.

        Args:
            chunk: The next steps, of shape `(batch, time, ...)` and padded on the right. For a
                model with several inputs, give a dict or tuple that also holds the inputs with
                one value for each row. If such a value sets an initial state, it is read at the
                row's first step.
            state: A result of `initial_state`, `reset` or the previous `step`. It is not
                changed.
            valid_length: Each row's number of steps in this chunk. By default all steps are
                valid.

        Returns:
            The model's outputs, and the next state. An output with a time axis covers this
            chunk, is zero at padding, and carries its Keras mask. Any other output describes
            all the steps that a row has seen so far.
        """
        x = self._split(chunk)
        first = next(part for part, each in zip(x, self._signature.data, strict=True) if each.axes)
        batch, time = ops.shape(first)[:2]
        if valid_length is not None:
            mask = _lengths.mask_from_lengths(valid_length, batch, time)
        elif self._infers_padding:
            raise ValueError(
                "Pass `valid_length`. The model infers its padding from the end of a row, "
                "which a chunk does not show."
            )
        else:
            mask = masking.full_mask(first)
        state = _conformed(state, self.initial_state(batch))
        outputs, masks, state = self._advance(x, mask, state)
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
        chosen, initial = row_mask(rows, batch), self.initial_state(batch)
        return tree.map_structure(
            lambda fresh, kept: masking.select(chosen, fresh, kept),
            initial,
            _conformed(state, initial),
        )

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
        unroll.check_inputs([part for part, each in zip(x, data, strict=True) if each.axes])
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

    @property
    def _has_strides(self) -> bool:
        found = (instruction.step for instruction in self._program.instructions)
        return any(step.clock(steps.Clock()) != steps.Clock() for step in found)

    def _initial(self, batch: Size) -> list[Nest]:
        return [instruction.step.initial_state(batch) for instruction in self._program.instructions]

    def _named(self, states: list[Nest]) -> State:
        named: State = {}
        seen: collections.Counter[str] = collections.Counter()
        for instruction, state in zip(self._program.instructions, states, strict=True):
            # Serving signatures take only lowercase identifiers.
            name = re.sub(r"\W", "_", instruction.step.operation.name, flags=re.ASCII).lower()
            for value in tree.flatten(state):
                named[f"state_{name}_{seen[name]}"] = value
                seen[name] += 1
        return named

    def _run(self, x: list[Tensor], mask: Tensor, state: State) -> tuple[Nest, Nest, State]:
        program, (batch, time) = self._program, ops.shape(mask)
        # As in the layers, an empty axis gets one masked entry.
        mask, extra = masking.never_empty(mask), masking.shortfall(batch)
        values, masks = {}, {}
        for symbol, part in zip(program.inputs, x, strict=True):
            if id(symbol) in program.sequences:
                values[id(symbol)] = masking.fill(masking.never_empty(part), mask)
                masks[id(symbol)] = mask
            else:
                values[id(symbol)] = masking.extend(part, extra, 0)
        initial = self._initial(batch)
        flat = [masking.extend(state[key], extra, 0) for key in self._named(initial)]
        states = tree.pack_sequence_as(initial, flat)

        for index, (step, *arguments, own_mask, takes_lengths) in enumerate(program.instructions):
            sources = program.inputs if takes_lengths else symbols(arguments)
            given = [masks.get(id(s)) for s in sources]
            given.append(None if own_mask is None else ops.cast(values[id(own_mask)], "bool"))
            args, kwargs = tree.map_structure(lambda s: values.get(id(s), s), arguments)
            outputs, mask, states[index] = step(
                args, kwargs, _lengths.one_mask(given), states[index]
            )
            for symbol, y in zip(tree.flatten(step.outputs), tree.flatten(outputs), strict=True):
                set_mask(y, None)  # Stock layers would act on a mask, each in its own way.
                values[id(symbol)] = y
            masks.update(dict.fromkeys(map(id, step.sequences()), mask))

        results, result_masks = [], {}
        for index, symbol in enumerate(tree.flatten(program.outputs)):
            y, valid = values[id(symbol)], masks.get(id(symbol))
            if valid is None:
                results.append(masking.crop(y, (batch,)))
                continue
            kept = batch, ops.shape(valid)[1] - masking.shortfall(time)
            results.append(masking.crop(masking.fill(y, valid), kept))
            result_masks[index] = masking.crop(valid, kept)
        state = {key: masking.crop(s, (batch,)) for key, s in self._named(states).items()}
        return tree.pack_sequence_as(program.outputs, results), result_masks, state


def _conformed(state: State, expected: State) -> State:
    if not isinstance(state, dict) or set(state) != set(expected):
        received = list(state) if isinstance(state, dict) else type(state).__name__
        raise ValueError(
            f"`state` must be a dict with the keys {list(expected)}, as `initial_state` "
            f"returns. Received: {received}"
        )
    return protocol.conform(state, expected, "`state`")
