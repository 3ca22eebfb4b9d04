"""The general engine: any step function, one step at a time, under autodiff."""

from collections.abc import Callable, Sequence

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.masking import fill, fill_with_valid, select
from keras_varlen._engine import constants as _constants
from keras_varlen._engine.protocol import Step


def unroll(
    step_with: Callable[[Nest], Step],
    inputs: Nest,
    mask: Tensor,
    state: Nest,
    *,
    constants: Nest,
    reverse: bool,
    variables: Sequence[keras.Variable],
) -> tuple[Nest, Nest]:
    """Returns all outputs and the last state. Neither batch nor time may be 0.

    `step_with(constants)` gives the step function.
    """

    def masked_step(state: Nest, step_inputs: Nest) -> tuple[Nest, Nest]:
        x, valid = step_inputs
        # Whatever a skipped step computes, no gradient may come back from it.
        guarded = tree.map_structure(lambda s: select(valid, s, ops.stop_gradient(s)), state)
        outputs, new_state = step_with(_constants.guarded(constants, valid))(x, guarded)
        return (
            tree.map_structure(lambda new, old: select(valid, new, old), new_state, state),
            tree.map_structure(lambda y: fill(y, valid), outputs),
        )

    def to_steps(x: Tensor) -> Tensor:
        return ops.swapaxes(ops.flip(x, 1) if reverse else x, 0, 1)

    def from_steps(y: Tensor) -> Tensor:
        y = ops.reshape(y, (time, batch, *ops.shape(y)[2:]))  # Restores static sizes.
        return ops.swapaxes(ops.flip(y, 0) if reverse else y, 0, 1)

    batch, time = ops.shape(mask)
    inputs = tree.map_structure(lambda x: fill_with_valid(x, mask), inputs)
    # Cells draw the dropout masks of a whole sequence in their first call, and
    # those must not belong to the loop's body.
    example, _ = step_with(constants)(tree.map_structure(lambda x: x[:, 0], inputs), state)
    steps = tree.map_structure(to_steps, (inputs, mask))
    state, outputs = native.scan(masked_step, state, steps, example, variables)
    return tree.map_structure(from_steps, outputs), state
