"""The loop of a dynamic programme, such as a CRF's forward pass, which has no cell."""

from collections.abc import Callable

from keras import ops

from keras_varlen._backend import dynamic, native, target
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._engine.packing import Packing
from keras_varlen._engine.prefix import Prefix

Step = Callable[[Tensor, Tensor], Tensor]


def is_dynamic() -> bool:
    """Whether the calling code runs in this process, and its shapes may depend on values."""
    return not (native.shapes_are_static() or target.runtime())


def accumulate(
    step: Step, x: Tensor, lengths: Tensor, start: Tensor, shrink: bool = False
) -> Tensor:
    """Runs `state = step(x[:, t], state)` differentiably, and returns the state after each step.

    `x` is `(batch, time, features)`, padded on the right with finite values, and neither axis is
    empty. `start` is `(batch, size)`. What the result holds beyond a row's length is arbitrary.

    Where shapes may vary, the loop ends with the longest row. With `shrink`, it also leaves out
    the rows that have ended, which pays if a step is costly.
    """
    batch, time = ops.shape(x)[:2]
    if not is_dynamic():
        states = _every_row(step, x, start)
    elif shrink:
        packing = Packing(Prefix(lengths, None, None), time)
        packed, _ = dynamic.shrinking_scan(
            lambda x, state: (step(x, *state),),
            packing.pack(x),
            packing.running,
            (packing.sort(start),),
        )
        states = packing.unpack(packed)
    else:
        longest = ops.maximum(ops.max(lengths), 1)
        states = masking.extend(_every_row(step, x[:, :longest], start), time - longest)
    return ops.reshape(states, (batch, time, ops.shape(start)[1]))


def _every_row(step: Step, x: Tensor, start: Tensor) -> Tensor:
    def advance(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        state = step(x, state)
        return state, state

    return ops.swapaxes(native.scan(advance, start, ops.swapaxes(x, 0, 1), start, [])[1], 0, 1)
