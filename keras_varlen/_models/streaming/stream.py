"""`kv.stream`: a model that takes its sequences a chunk at a time."""

import collections
import re
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native, set_mask, sublayers
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import (
    check_count,
    dtype_of,
    is_traced,
    sizes_agree,
    to_numpy,
    to_tensor,
)
from keras_varlen._engine import protocol, unroll
from keras_varlen._models.feeder import Feeder
from keras_varlen._models.streaming import steps
from keras_varlen._models.streaming.program import Program, symbols

State = dict[str, Tensor]


def stream(model: keras.Model) -> "Stream":
    """Makes a model take its sequences in chunks, with the results of one pass.

    Args:
        model: A built model of step-wise layers, causal `Conv1D`s and forward recurrent
            layers, from Keras or from this package. Its weights are shared, but what
            a layer of your own computes from weights alone is computed once, now.

    Raises:
        ValueError: If a layer looks ahead. The message names it.

    Examples:
        >>> conv = kv.layers.Conv1D(1, 2, padding="causal", kernel_initializer="ones")
        >>> s = kv.stream(keras.Sequential([keras.Input((None, 1)), conv]))
        >>> _, state = s.step(np.array([[[1.0], [2.0]]]), s.initial_state(1))
        >>> outputs, state = s.step(np.array([[[5.0]]]), state)
        >>> keras.ops.convert_to_numpy(outputs).item()
        7.0
    """
    return Stream(model)


class Stream:
    """What `kv.stream` returns. It holds no state, so any number of callers can share it.

    A state is a flat dict of tensors, each with the rows on axis 0.
    """

    def __init__(self, model: keras.Model) -> None:
        self._feeder = Feeder(model)
        self._program = Program(self._feeder)
        self._infers_padding = any(
            getattr(layer, "infer_from", None) is not None for layer in sublayers(model)
        )
        self._advance = native.staged_with(self._run, model.variables)

    def initial_state(self, batch_size: Size) -> State:
        """The state of rows that have seen nothing."""
        if not ops.is_tensor(batch_size):
            check_count("batch_size", batch_size, 0)
        return self._named(self._initial(batch_size))

    def step(self, chunk: Nest, state: State, valid_length: Any = None) -> tuple[Nest, State]:
        """Advances each row by its valid steps, which may be none.

        Args:
            chunk: The next steps, `(batch, time, ...)` and padded on the right. For a
                model with several sequence inputs, a dict or tuple of such.
            state: From `initial_state`, `reset` or the previous step. It is not changed.
            valid_length: Each row's number of steps in this chunk. By default all.

        Returns:
            The model's outputs, and the next state. Sequences hold this chunk's outputs,
            are zero at padding, and carry their Keras mask. Other outputs describe all
            that a row has seen so far.
        """
        x = [to_tensor(part) for part in self._feeder.split(chunk)]
        unroll.check_inputs(x)
        for part, spec in zip(x, self._feeder.specs, strict=True):
            if len(part.shape) != len(spec.shape) or not sizes_agree(
                part.shape[2:], spec.shape[2:]
            ):
                raise ValueError(
                    f"`chunk` must be (batch, time, ...), with steps of shape {spec.shape[2:]}. "
                    f"Received shape {tuple(part.shape)}."
                )
        batch, time = ops.shape(x[0])[:2]
        if valid_length is not None:
            mask = _lengths.mask_from_lengths(valid_length, batch, time)
        elif self._infers_padding:
            raise ValueError(
                "Pass `valid_length`. The model infers its padding from the end of a row, "
                "which a chunk does not show."
            )
        else:
            mask = masking.full_mask(x[0])
        state = _conformed(state, self.initial_state(batch))
        outputs, masks, state = self._advance(x, mask, state)
        for index, y in enumerate(tree.flatten(outputs)):
            set_mask(y, masks.get(index))
        return outputs, state

    def reset(self, state: State, rows: Any) -> State:
        """Returns a state in which some rows start again.

        Args:
            state: It is not changed.
            rows: Their indices, or a boolean for each row.
        """
        if not state:
            return _conformed(state, self.initial_state(0))
        batch = ops.shape(to_tensor(tree.flatten(state)[0]))[0]
        chosen, initial = _row_mask(rows, batch), self.initial_state(batch)
        return tree.map_structure(
            lambda fresh, kept: masking.select(chosen, fresh, kept),
            initial,
            _conformed(state, initial),
        )

    @property
    def _has_strides(self) -> bool:
        found = (instruction.step for instruction in self._program.instructions)
        return any(isinstance(step, steps.Causal) and step.stride > 1 for step in found)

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
        x, mask = tree.map_structure(masking.never_empty, (x, mask))
        initial = self._initial(batch)
        flat = [
            masking.extend(state[key], masking.shortfall(batch), 0) for key in self._named(initial)
        ]
        states = tree.pack_sequence_as(initial, flat)
        values = {id(s): masking.fill(v, mask) for s, v in zip(program.inputs, x, strict=True)}
        masks = dict.fromkeys(values, mask)

        for index, (step, *arguments, own_mask, takes_lengths) in enumerate(program.instructions):
            sources = program.inputs if takes_lengths else symbols(arguments)
            given = [masks.get(id(s)) for s in sources]
            given.append(None if own_mask is None else ops.cast(values[id(own_mask)], "bool"))
            args, kwargs = tree.map_structure(lambda s: values.get(id(s), s), arguments)
            outputs, mask, states[index] = step(
                args, kwargs, _lengths.one_mask(given), states[index]
            )
            for symbol, y in zip(tree.flatten(step.outputs), tree.flatten(outputs), strict=True):
                set_mask(y, None)  # Stock layers would act on it, each in its own way.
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


def _row_mask(rows: Any, batch: Size) -> Tensor:
    if not is_traced(rows):
        rows = to_tensor(_checked_rows(rows, batch))
    if dtype_of(rows) == "bool":
        return ops.reshape(rows, (batch,))
    return ops.any(ops.reshape(rows, (-1, 1)) == ops.arange(batch, dtype=rows.dtype), axis=0)


def _checked_rows(rows: Any, batch: Size) -> np.ndarray:
    given = to_numpy(rows).reshape(-1)
    if given.dtype == bool and sizes_agree(given.shape, (batch,)):
        return given
    limit = batch if isinstance(batch, int) else np.inf
    if not len(given) or (given.dtype.kind in "iu" and 0 <= given.min() <= given.max() < limit):
        return given.astype("int32")
    raise ValueError(
        f"`rows` must hold indices below {batch}, or a boolean for each of that many rows. "
        f"Received: rows={rows!r}"
    )
