"""Calls layers as pure functions of their variables, for code that runs them in a loop."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import AutocastScope, sharing_masks

Result = TypeVar("Result")
# Primes, so that the seeds of different calls and turns lie far apart
_CALL_STRIDE, _TURN_STRIDE = 15_485_863, 104_729


class Effects(NamedTuple):
    """What a call did besides giving its result."""

    updated: list[str]  # The paths of the variables that it assigned to, but for the seeds
    seeds: list[keras.Variable]  # Those that it drew from
    losses: list[Tensor]
    borrowed: list[keras.Variable]  # Those that it read although it was given no value for them
    written: Sequence[Tensor] = ()  # The new values of the updated variables


class _BorrowingScope(keras.StatelessScope):
    def __init__(self, values: Sequence[tuple[keras.Variable, Tensor]]) -> None:
        with AutocastScope(None):  # Else Keras rounds the values to the caller's compute dtype.
            super().__init__(values, collect_losses=True)
        self.borrowed: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        if (value := super().get_current_value(variable)) is None:
            self.borrowed[id(variable)] = variable
        return value


def is_seed(variable: keras.Variable) -> bool:
    return str(variable.name) == "seed_generator_state"


def call(
    function: Callable[[], Nest],
    variables: Sequence[keras.Variable],
    values: Sequence[Tensor],
    turn: Tensor | int,
) -> tuple[Nest, Effects]:
    """Runs `function` as if the variables had these values, and changes none of them.

    The noise depends on the seeds and on `turn`. So a turn can be computed again for its
    gradient, and the others need not know how many numbers it drew.
    """

    def own(seed: Tensor) -> Tensor:
        first = seed[0] + seed[1] * _CALL_STRIDE + (ops.cast(turn, seed.dtype) + 1) * _TURN_STRIDE
        return ops.stack([first, ops.zeros_like(first)])

    given = [(v, own(x) if is_seed(v) else x) for v, x in zip(variables, values, strict=True)]
    with _BorrowingScope(given) as scope:
        before = dict(scope.state_mapping)
        result = function()
    changed = [v for v in variables if scope.state_mapping[id(v)] is not before[id(v)]]
    updated = [v.path for v in changed if not is_seed(v)]
    written = [scope.state_mapping[id(v)] for v in changed if not is_seed(v)]
    written += [x for key, x in scope.state_mapping.items() if key not in before]
    if len(scope.state_mapping) > len(before):
        updated.append("a variable or a seed that it does not own")
    seeds = [v for v in changed if is_seed(v)]
    return result, Effects(updated, seeds, scope.losses, list(scope.borrowed.values()), written)


def advance(seeds: Sequence[keras.Variable]) -> None:
    """Gives the next round of calls other noise."""
    for seed in seeds:
        seed.assign(seed.value + ops.convert_to_tensor([0, 1], seed.dtype))


def outside_traces(function: Callable[[], Result]) -> Result:
    """Graphs that are being traced, and Keras' scopes, belong to a thread. This takes a new one."""
    with ThreadPoolExecutor(1, initializer=sharing_masks()) as pool:
        return pool.submit(function).result()
