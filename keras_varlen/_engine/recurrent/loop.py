"""The general engine: any step function, one step at a time, under autodiff."""

from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Pair, Tensor
from keras_varlen._core.masking import fill, fill_with_valid, select, take_first, take_last
from keras_varlen._engine.recurrent import constants as _constants
from keras_varlen._engine.recurrent import segments
from keras_varlen._engine.recurrent.request import Request


def obstacle(request: Request) -> None:
    return None


def last_output(outputs: Nest, mask: Tensor, reverse: bool, mirror: Tensor | None) -> Nest:
    """The output of the step that each row took last."""
    take = take_first if reverse else take_last
    return tree.map_structure(lambda y: take(y, mask), segments.mirrored(outputs, mirror))


def run(request: Request) -> Pair:
    step_with, constants, state = request.step_with, request.constants, request.state
    mask, reverse, mirror = request.mask, request.reverse, request.mirror
    resets = [] if request.resets is None else [request.resets]

    def masked_step(state: Nest, step_inputs: Nest) -> Pair:
        valid, (x, *flags) = step_inputs
        if flags:
            state = segments.restart(flags[0], request.fresh, state)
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
    inputs = tree.map_structure(lambda x: fill_with_valid(x, mask), request.inputs)
    example, variables = request.example, request.root.variables if request.root is not None else []
    steps = tree.map_structure(to_steps, (mask, segments.mirrored((inputs, *resets), mirror)))
    state, outputs = native.scan(masked_step, state, steps, example, variables)
    outputs = tree.map_structure(from_steps, outputs)
    if request.sequences:
        return segments.mirrored(outputs, mirror), state
    return last_output(outputs, mask, reverse, None), state
