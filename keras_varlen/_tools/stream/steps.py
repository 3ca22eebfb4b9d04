"""How each kind of layer takes a chunk, and what it must remember for the next."""

from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import cast_floats
from keras_varlen._engine.recurrent import protocol, unroll
from keras_varlen._keras import get_mask
from keras_varlen.layers._recurrent import direction_of, state_entries


class Result(NamedTuple):
    outputs: Nest
    mask: Tensor | None  # Of the outputs that are sequences
    state: Nest = ()


class Clock(NamedTuple):
    """When a sequence's steps appear. Only sequences with equal clocks line up in a chunk."""

    delay: int = 0  # Its step `i` comes with the stream's step `delay + i * stride`.
    stride: int = 1
    zeros: tuple[tuple[int, int, int], ...] = ()  # Each zero padding: its size, delay and stride


class Step:
    """Calls a layer or operation that treats each step on its own."""

    def __init__(self, operation: Any, outputs: Nest) -> None:
        self.operation, self.outputs = operation, outputs

    def sequences(self) -> list[keras.KerasTensor]:
        """The outputs that have time. The others describe each row so far."""
        return tree.flatten(self.outputs)

    def clock(self, given: Clock) -> Clock:
        """The clock of the outputs, from the clock of the inputs."""
        return given

    def sized(self, max_length: int | None) -> "Step":
        """This step, for rows of at most so many steps."""
        return self

    def for_one_memory(self) -> "Step":
        """This step, for calls that all have the same values for each row."""
        return self

    def initial_state(self, batch: Size) -> Nest:
        return ()

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        outputs = self.operation(*args, **kwargs)
        found = map(get_mask, tree.flatten(outputs))
        own = [masking.steps_of(each) for each in found if each is not None]
        return Result(outputs, _lengths.one_mask([mask, own]))


class Summary(Step):
    """Calls a layer or operation that sees no sequence."""

    def sequences(self) -> list[keras.KerasTensor]:
        return []

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        return Result(self.operation(*args, **kwargs), None)


class Entry(Step):
    """`SequenceMask` or `Pad`, whose work the stream's own mask has done."""

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        return Result(cast_floats(args[0], self.operation.compute_dtype), mask)


class Entries(Step):
    """A converted model's `MaskInput`, likewise."""

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        return Result(list(args[0]), mask)


class Masked(Step):
    """Gives a sequence and the stream's mask of it, for a layer that takes both."""

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        return Result((ops.copy(args[0]), ops.copy(mask)), mask)


class Last(Summary):
    """`SequenceLast`, which must remember the step for rows that do not advance."""

    def initial_state(self, batch: Size) -> Nest:
        return _zeros(self.outputs, batch)

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        x = cast_floats(args[0], self.operation.compute_dtype)
        last = masking.select(ops.any(mask, axis=1), masking.take_last(x, mask), state)
        return Result(last, None, last)


class Recurrent(Step):
    """Any forward `RNN`. The variables of a stateful one are neither read nor written."""

    @property
    def _main(self) -> Nest:
        return self.outputs[0] if self.operation.return_state else self.outputs

    def sequences(self) -> list[keras.KerasTensor]:
        return tree.flatten(self._main) if self.operation.return_sequences else []

    def initial_state(self, batch: Size) -> Nest:
        last = () if self.operation.return_sequences else _zeros(self._main, batch)
        return protocol.initial_state(self.operation.cell, batch), last

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        layer, (cell_state, last) = self.operation, state
        given = kwargs.get("constants"), kwargs.get("resets")
        direction = direction_of(layer, cell_state)
        [(outputs, cell_state)] = unroll.run([direction], args[0], mask, False, *given)
        outputs = tree.map_structure(lambda y: cast_floats(y, layer.compute_dtype), outputs)
        if not layer.return_sequences:
            advanced = ops.any(mask, axis=1)
            outputs = last = tree.map_structure(
                lambda new, old: masking.select(advanced, new, old), outputs, last
            )
        results = (outputs, *state_entries(cell_state)) if layer.return_state else outputs
        return Result(results, mask, (cell_state, last))


class Started(Recurrent):
    """An `RNN` whose initial state follows from values for each row.

    Those come with the chunks, so the state notes which rows have taken a step.
    """

    def initial_state(self, batch: Size) -> Nest:
        return *super().initial_state(batch), ops.zeros((batch,), "bool")

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        carried, last, started = state
        given = protocol.conform(kwargs["initial_state"], carried, "`initial_state`")
        current = tree.map_structure(lambda a, b: masking.select(started, a, b), carried, given)
        result = super().__call__(args, kwargs, mask, (current, last))
        return result._replace(state=(*result.state, started | ops.any(mask, axis=1)))


def _zeros(specs: Nest, batch: Size) -> Nest:
    return tree.map_structure(lambda y: ops.zeros((batch, *y.shape[1:]), y.dtype), specs)
