"""The general engine: any step function, one step at a time, under autodiff."""

from collections.abc import Sequence

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._engine.protocol import Step
from keras_varlen._masking import fill, select
from keras_varlen._types import Nest, Tensor
from keras_varlen._values import dtype_of


def unroll(
    step: Step,
    inputs: Nest,
    mask: Tensor,
    state: Nest,
    *,
    reverse: bool,
    variables: Sequence[keras.Variable],
) -> tuple[Nest, Nest]:
    """Returns all outputs and the last state. Neither batch nor time may be 0."""

    def masked_step(state: Nest, step_inputs: Nest) -> tuple[Nest, Nest]:
        x, valid = step_inputs
        # Whatever a skipped step computes, no gradient may come back from it.
        guarded = tree.map_structure(lambda s: select(valid, s, ops.stop_gradient(s)), state)
        outputs, new_state = step(x, guarded)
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
    inputs = tree.map_structure(lambda x: _replace_padding(x, mask), inputs)
    # Cells draw the dropout masks of a whole sequence in their first call, and
    # those must not belong to the loop's body.
    example, _ = step(tree.map_structure(lambda x: x[:, 0], inputs), state)
    steps = tree.map_structure(to_steps, (inputs, mask))
    state, outputs = native.scan(masked_step, state, steps, example, variables)
    return tree.map_structure(from_steps, outputs), state


def _replace_padding(x: Tensor, mask: Tensor) -> Tensor:
    """Overwrites padding with a valid step of the batch, or ones if there is none.

    Zeros would not do: a cell that divides by its input's norm would give its
    weights a gradient of `0 * inf`.
    """
    flat_mask = ops.reshape(mask, (1, -1))
    first = ops.argmax(ops.cast(flat_mask, "int32"), axis=1)[:, None]
    batch, time, *features = ops.shape(x)
    step = native.take_steps(ops.reshape(ops.stop_gradient(x), (1, batch * time, *features)), first)
    one = "" if dtype_of(x) == "string" else 1
    return select(mask, x, fill(step, ops.any(flat_mask, axis=1), one))
