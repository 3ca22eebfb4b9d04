"""What an engine is asked to do.

An engine is a module with two functions of a `Request`. `obstacle` says why it cannot take the
request, or returns None. `run` returns the outputs, zero at padding and aligned with the inputs,
and the last valid state.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._engine.recurrent.protocol import Step

Padding = Literal["none", "right", "anywhere"]
"""What is known of a mask without reading its values."""


@dataclass(frozen=True)
class UnrollOptions:
    """What holds for all cells of one call."""

    mask: Tensor  # (batch, time), neither of which is 0
    padding: Padding
    resets: Tensor | None  # (batch, time): the valid steps that a pass enters with a fresh state
    engine: str  # The caller's `engine=`
    use_cudnn: bool | None  # An `LSTM` or `GRU` layer's option, or None for any other caller
    root: keras.Layer | None  # The outermost cell, which holds all variables that a step may use


@dataclass(frozen=True, kw_only=True)
class Request(UnrollOptions):
    """One cell to run over `(batch, time, ...)` inputs, whose padding may hold anything."""

    cell: Any
    inputs: Nest
    state: Nest
    fresh: dict[int, Tensor]  # What a reset starts from, for each flat state that is not zeros
    constants: Nest  # The values for each row that a step reads, of which there may be none
    step_with: Callable[[Nest], Step]  # Gives the step function for the constants
    is_wrapped: bool  # Whether that step is more than the cell's own, as under zoneout
    reverse: bool  # Whether to read whole rows backwards
    mirror: Tensor | None  # In place of that, the order in which to read a row's segments backwards
    training: bool
    sequences: bool  # False: return each row's last output alone
    is_traced: bool  # Whether the call is part of a graph, and not eager
    notes: dict[str, Any] = field(default_factory=dict)  # What `obstacle` leaves for `run`

    @functools.cached_property
    def example(self) -> Nest:
        """The outputs of one step.

        Cells draw the dropout masks of a whole sequence in their first call, which must
        come before any loop.
        """
        first = tree.map_structure(
            lambda x: masking.select(self.mask[:, :1], x[:, :1], masking.first_valid(x, self.mask)),
            self.inputs,
        )
        step = self.step_with(self.constants)
        return step(tree.map_structure(lambda x: x[:, 0], first), self.state)[0]
