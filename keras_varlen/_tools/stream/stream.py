"""`kv.stream`: a model that takes its sequences a chunk at a time."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import limits, masking
from keras_varlen._core.checks import row_mask
from keras_varlen._core.values import check_count, sizes_agree, to_tensor
from keras_varlen._engine.recurrent import protocol, unroll
from keras_varlen._host.signature import Axes, match
from keras_varlen._inputs.examples import Batch
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_signature
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import set_mask, sublayers
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._tools.check.verdict import judge
from keras_varlen._tools.stream.machine import Machine, State
from keras_varlen._tools.stream.program import Program
from keras_varlen._tools.stream.sites import HEADED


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


def program_of(
    inputs: ModelInputs, axes: Any, parts: bool = False
) -> tuple[ModelSignature, Program]:
    """Reads a model, of whose axes all but the one that its outputs follow are memories.

    Without attention or `parts`, sequences are on one axis unless the model or `axes` parts them.
    """
    model = inputs.model
    attends = any(isinstance(layer, HEADED) for layer in sublayers(model))
    signature = read_signature(inputs, axes, one_axis=not (attends or parts))
    levels = signature.levels
    if len(levels) == 1:
        return signature, Program(inputs, signature, levels[0])
    axis: Axes = ("t",)
    if levels:
        places = (each.place for each in judge(model, signature, attach=True).reading.outputs)
        axis = next((levels[place // 2] for place in places if isinstance(place, int)), axis)
    if signature.keyword or axis not in levels or max(map(len, levels)) > 1:
        raise signature.error(
            f"A stream advances along one axis, but {model.name!r} has {len(levels)}."
        )
    if leak := judge(model, signature, attach=True, unpadded=axis).leak:
        raise ValueError(
            f"Cannot stream this model, as the padding of its memory changes the results: {leak}. "
            "`kv.convert` mends most leaks."
        )
    return signature, Program(inputs, signature, axis)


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
            self._signature, program = program_of(self._inputs, axes)
        self._axis = program.axis
        self._declared_axes = {each.name: each.entry for each in self._signature.inputs}
        self._machine = Machine(model, self._signature, program, max_length)
        self._infers_padding = any(
            getattr(layer, "infer_from", None) is not None for layer in sublayers(model)
        )
        self._advance = native.staged_with(self._run, model.variables)

    def initial_state(self, batch_size: Size) -> State:
        """Returns the state of `batch_size` rows that have not seen any step."""
        if not ops.is_tensor(batch_size):
            check_count("batch_size", batch_size, 0)
        return self._machine.initial_state(batch_size)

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
        x = self._split(chunk)
        data = self._signature.data
        firsts = {each.axes: part for part, each in zip(x, data, strict=True) if each.axes}
        given = self._lengths_by_axis(valid_length)
        batch, time = ops.shape(firsts[self._axis])[:2]
        memories = {
            axes: _lengths.tensor_lengths(given[axes], *ops.shape(part)[:2])
            if axes in given
            else masking.count(masking.full_mask(part))
            for axes, part in firsts.items()
            if axes != self._axis
        }
        if self._axis in given:
            mask = _lengths.mask_from_lengths(given[self._axis], batch, time)
        elif self._infers_padding:
            raise ValueError(
                "Pass `valid_length`. The model infers its padding from the end of a row, "
                "which a chunk does not show."
            )
        else:
            mask = masking.full_mask(firsts[self._axis])
        state = _conformed(state, self.initial_state(batch))
        outputs, masks, state = self._advance(x, mask, list(memories.values()), state)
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
        signature, (batch, time) = self._signature, ops.shape(mask)
        # As in the layers, an empty axis gets one masked entry.
        x, lengths, state = tree.map_structure(
            lambda part: masking.extend(part, masking.shortfall(batch), 0), (x, lengths, state)
        )
        memories = (level for level in signature.levels if level != self._axis)
        advance = self._machine.started(Batch(x, dict(zip(memories, lengths, strict=True))))
        pairs = zip(x, signature.data, strict=True)
        chunk = [masking.never_empty(part) for part, each in pairs if each.axes == self._axis]
        outputs, masks, state = advance(chunk, masking.never_empty(mask), state)

        results = tree.flatten(outputs)
        for index, y in enumerate(results):
            if index not in masks:
                results[index] = masking.crop(y, (batch,))
                continue
            kept = batch, ops.shape(masks[index])[1] - masking.shortfall(time)
            results[index] = masking.crop(masking.fill(y, masks[index]), kept)
            masks[index] = masking.crop(masks[index], kept)
        state = {key: masking.crop(s, (batch,)) for key, s in state.items()}
        return tree.pack_sequence_as(outputs, results), masks, state


def _conformed(state: State, expected: State) -> State:
    if not isinstance(state, dict) or set(state) != set(expected):
        received = list(state) if isinstance(state, dict) else type(state).__name__
        raise ValueError(
            f"`state` must be a dict with the keys {list(expected)}, as `initial_state` "
            f"returns. Received: {received}"
        )
    return protocol.conform(state, expected, "`state`")
