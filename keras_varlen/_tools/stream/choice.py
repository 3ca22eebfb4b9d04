"""Chooses the kind of step for one call, or says why it has none."""

import functools
import math
from collections.abc import Callable, Container
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis.likeness import form
from keras_varlen._backend.types import Nest
from keras_varlen._engine.recurrent.runners import cell_that_looks_ahead
from keras_varlen._keras import get_mask, operations_in
from keras_varlen._reading import Reading, Spec, declared, read
from keras_varlen._reading.nodes import Node, call_of, inputs_of, symbols
from keras_varlen._tools.convert.parts import MaskInput
from keras_varlen._tools.stream import steps, windows
from keras_varlen._tools.stream.sites import HEADED
from keras_varlen.layers._window import WINDOW_LAYERS

_CONVOLVE = keras.layers.Conv1D.convolution_op
_RECURRENT_KEYWORDS = "initial_state", "constants", "resets"
_DECLARE = "If it treats each step on its own, set its `time_behaviour` to 'stepwise'"

Kind = Callable[[Any, Nest], steps.Step]


class Chooser:
    """Reads calls. `sequences` has the `id` of each symbol with the stream's steps."""

    def __init__(self, sequences: Container[int]) -> None:
        self._sequences = sequences
        self._readings: dict[Any, Reading] = {}

    def spec(self, x: keras.KerasTensor) -> Spec:
        if id(x) in self._sequences:
            return Spec.of(x, None)._replace(axes=(0,), is_zeroed=False)
        return Spec.of(x, get_mask(x))._replace(axes=(), is_zeroed=False)

    def read(self, node: Node) -> Reading:
        """What a call does without masks, as the stream makes it."""
        node = node.without_attached_masks()
        specs = [self.spec(x)._replace(mask_rank=0) for x in inputs_of([node])]
        key = form(node), repr(specs)
        known = self._readings.get(key)
        if known is None or (known.problem and known.path[:1] != (node.operation,)):
            call = call_of([node], node.outputs, specs)  # A problem must name this call's layers.
            known = self._readings[key] = read(call, training=(False,), losses=False)
        return known

    def has_short_reach(self, node: Node) -> bool:
        """Whether a call reads only a fixed number of earlier steps, and no position."""
        reading = self.read(node)
        return reading.is_causal and reading.lag < math.inf

    def kind(self, node: Node, timed: list[Any], constants: list[Any]) -> Kind | None:
        """The step for a call on those sequences and constants, or None if it must be `Placed`."""
        operation, [first, *others] = node.operation, node.inputs
        if not timed:
            return steps.Summary
        if constants and not _shares_with_steps(operation, constants, timed):
            problem = "has a value for each row that it may not give to every step alike"
            raise refuse(operation, f"{problem}. Give that value an axis 1 of size 1")
        if known := _known_step(*node[:3]):
            return known
        if isinstance(operation, layers.KeepMask) and declared(operation) in (None, "stepwise"):
            return steps.Step  # Its layer was read before.
        reading = self.read(node)
        if reading.is_stepwise:
            return steps.Step
        if self.has_short_reach(node) and not others and None not in first.shape[2:]:
            return functools.partial(windows.Lagged, x=first, lag=int(reading.lag))
        if reading.is_fixed or not reading.outputs:
            raise refuse(operation, f"may look ahead, or needs a fixed width. {_DECLARE}")
        if reading.is_causal:
            return None
        is_own = reading.problem and reading.path[-1:] == (operation,)
        cause = f"it {reading.problem}" if is_own else reading.finding
        raise refuse(operation, f"looks ahead, or changes the number of steps: {cause}")


def attends(operation: Any) -> bool:
    return any(isinstance(part, HEADED) for part in operations_in(operation))


def _shares_with_steps(operation: Any, constants: list[Any], timed: list[Any]) -> bool:
    """Whether values for each row reach all steps alike: in a recurrence, or by broadcasting."""
    if isinstance(operation, keras.layers.RNN):
        return True
    rank = max(len(x.shape) for x in timed)
    wrapped = isinstance(operation, layers.KeepMask)
    return all(x.shape[1:2] == (1,) if len(x.shape) == rank else wrapped for x in constants)


def _known_step(operation: Any, args: Any, kwargs: dict[str, Any]) -> Kind | None:
    """The step for a layer whose state the stream knows."""
    if isinstance(operation, MaskInput):
        return steps.Entries
    if isinstance(operation, layers.SequenceMask | layers.Pad) and len(args) == 1:
        return steps.Entry
    if isinstance(operation, layers.SequenceLast) and len(args) == 1:
        return steps.Last
    if isinstance(operation, keras.layers.RNN):
        if (cell := cell_that_looks_ahead(operation)) is not None:
            raise refuse(operation, f"looks ahead, in its cell {cell.name!r}")
        if operation.go_backwards:
            raise refuse(operation, "looks ahead, as it reads backwards")
        extra = [args[2:], [v for k, v in kwargs.items() if k not in _RECURRENT_KEYWORDS]]
        if not args or any(x is not None for x in tree.flatten(extra)):
            raise refuse(operation, f"takes more than sequences and {_RECURRENT_KEYWORDS}")
        return steps.Recurrent
    if getattr(type(operation), "convolution_op", _CONVOLVE) is not _CONVOLVE:
        raise refuse(operation, "has its own `convolution_op`, which may look ahead")
    if isinstance(operation, WINDOW_LAYERS):
        x = symbols((args, kwargs))[0]
        if problem := windows.obstacle(operation, x):
            raise refuse(operation, problem)
        return windows.choose(operation, x)
    return None


def refuse(operation: Any, problem: str) -> ValueError:
    return ValueError(
        f"Cannot stream this model: {operation.name!r} ({type(operation).__name__}) {problem}."
    )
