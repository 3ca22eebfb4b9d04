"""Runs the instructions of a program on one chunk."""

import collections
import re
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._inputs.examples import Batch
from keras_varlen._inputs.feeder import Feeder
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import get_mask, hooks, set_mask
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading.nodes import symbols
from keras_varlen._tools.stream import steps
from keras_varlen._tools.stream.program import Program

State = dict[str, Tensor]
Advance = Callable[[list[Tensor], Tensor, State], tuple[Nest, dict[int, Tensor], State]]
"""From a chunk's sequences, its mask and a state to outputs, their masks and the next state."""


class _Fixed:
    """A tensor that serves many calls, and its mask, which Keras' attention takes off it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.mask = tensor, get_mask(tensor)


def _looked_up(nest: Nest, values: dict[int, Any]) -> Nest:
    def value(symbol: Any) -> Any:
        if isinstance(found := values.get(id(symbol), symbol), _Fixed):
            set_mask(found.tensor, found.mask)
            return found.tensor
        return found

    return tree.map_structure(value, nest)


class Machine:
    """A program, for rows of at most `max_length` steps. No axis of its chunks may be empty."""

    def __init__(
        self,
        model: keras.Model,
        signature: ModelSignature,
        program: Program,
        max_length: int | None,
    ) -> None:
        self._feeder, self._program = Feeder(model, signature), program
        with unchanged([model]):
            self._instructions = program.sized(max_length)

    @property
    def has_strides(self) -> bool:
        return any(each.step.clock(steps.Clock()) != steps.Clock() for each in self._instructions)

    def initial_state(self, batch: Size) -> State:
        return self._named(self._initial(batch))

    def _initial(self, batch: Size) -> list[Nest]:
        return [each.step.initial_state(batch) for each in self._instructions]

    def _named(self, states: list[Nest]) -> State:
        named: State = {}
        seen: collections.Counter[str] = collections.Counter()
        for instruction, state in zip(self._instructions, states, strict=True):
            # Serving signatures take only lowercase identifiers.
            name = re.sub(r"\W", "_", instruction.step.operation.name, flags=re.ASCII).lower()
            for value in tree.flatten(state):
                named[f"state_{name}_{seen[name]}"] = value
                seen[name] += 1
        return named

    def started(self, batch: Batch) -> Advance:
        """Computes all that follows from the memories and the values for each row.

        The batch has lengths for the memories alone. Its other sequences are not read.
        """
        program, signature = self._program, self._feeder.signature
        x, lengths, masks = self._feeder.laid_out(batch)
        data, fixed = iter(x), {}
        for each, symbol in zip(signature.inputs, program.inputs, strict=True):
            value = None if each.is_length else next(data)
            if each.axes != program.axis:
                fixed[id(symbol)] = _Fixed(each.told(lengths, masks) if each.is_length else value)
        with hooks.quiet_about_masks(), unchanged([self._feeder.model]):
            for node in program.fixed:
                args, kwargs = _looked_up(node[1:3], fixed)
                kwargs.pop("training", None)
                node.note(tree.map_structure(_Fixed, node.operation(*args, **kwargs)), fixed)
        own = [each.step.for_one_memory() for each in self._instructions]

        def advance(*chunk: Any) -> Any:
            with unchanged([self._feeder.model]):
                return self._advance(own, dict(fixed), *chunk)

        return advance

    def _advance(
        self,
        own: list[steps.Step],
        values: dict[int, Tensor],
        x: list[Tensor],
        mask: Tensor,
        state: State,
    ) -> tuple[Nest, dict[int, Tensor], State]:
        program, sequences, masks = self._program, iter(x), {}
        for each, symbol in zip(self._feeder.signature.inputs, program.inputs, strict=True):
            if id(symbol) in program.sequences:
                part = ops.cast(mask, each.dtype) if each.is_mask else next(sequences)
                values[id(symbol)], masks[id(symbol)] = masking.fill(part, mask), mask
        initial = self._initial(ops.shape(mask)[0])
        states = tree.pack_sequence_as(initial, [state[key] for key in self._named(initial)])

        for index, (_, *arguments, own_masks, takes_lengths) in enumerate(self._instructions):
            sources = program.inputs if takes_lengths else symbols(arguments)
            given = [masks.get(id(s)) for s in sources]
            given += [ops.cast(values[id(s)], "bool") for s in symbols(own_masks)]
            args, kwargs = _looked_up(arguments, values)
            step = own[index]
            outputs, mask, states[index] = step(
                args, kwargs, _lengths.one_mask(given), states[index]
            )
            for symbol, y in zip(tree.flatten(step.outputs), tree.flatten(outputs), strict=True):
                set_mask(y, None)  # Stock layers would act on a mask, each in its own way.
                values[id(symbol)] = y
            masks.update(dict.fromkeys(map(id, step.sequences()), mask))

        flat = tree.flatten(program.outputs)
        found = {index: masks[id(y)] for index, y in enumerate(flat) if id(y) in masks}
        return (
            _looked_up(program.outputs, values),
            found,
            self._named(states),
        )
