"""What an engine is asked to do, and what every engine offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import keras

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._engine.protocol import Step

Padding = Literal["none", "right", "anywhere"]
"""What is known of a mask without reading its values."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """What holds for all cells of one call."""

    mask: Tensor  # (batch, time), neither of which is 0
    padding: Padding
    engine: str  # The caller's `engine=`
    use_cudnn: bool | None  # That of an `LSTM` or `GRU` layer, and None for any other caller
    variables: Sequence[keras.Variable]  # All that a step may use


@dataclass(frozen=True, kw_only=True)
class Request(Options):
    """One cell to run over `(batch, time, ...)` inputs, whose padding may hold anything."""

    cell: Any
    inputs: Nest
    state: Nest
    constants: Nest
    step_with: Callable[[Nest], Step]  # Gives the step function for the constants
    is_wrapped: bool  # Whether that step is more than the cell's own, as under zoneout
    reverse: bool
    training: bool
    sequences: bool  # False: return each row's last output alone


class Engine(Protocol):
    """A module that runs requests."""

    def obstacle(self, request: Request, /) -> str | None:
        """Why the engine cannot take the request, or None if it can."""

    def run(self, request: Request, /) -> tuple[Nest, Nest]:
        """The outputs, zero at padding and aligned with the inputs, and the last valid state."""
