"""`kv.unroll`: checks its arguments, and hands the cell to a runner."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend import native, target
from keras_varlen._backend.types import Nest, Pair, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import check_choice, to_tensor
from keras_varlen._engine.recurrent import constants as _constants
from keras_varlen._engine.recurrent import dispatch, protocol, segments
from keras_varlen._engine.recurrent.request import Padding, UnrollOptions
from keras_varlen._engine.recurrent.runners import (
    Unroller,
    cell_that_looks_ahead,
    prepare_constants,
)
from keras_varlen._keras import (
    call_context_training,
    get_mask,
    hooks,
    in_symbolic_scope,
    set_mask,
    sublayers,
)
from keras_varlen._reading import is_reading, stand_in, unwatched


@native.no_autograph
def unroll(
    cell: keras.Layer,
    inputs: Nest,
    valid_length: Any = None,
    *,
    mask: Tensor | None = None,
    initial_state: Nest = None,
    reverse: bool = False,
    time_major: bool = False,
    training: bool | None = None,
    engine: str = "auto",
    constants: Nest = None,
    resets: Tensor | None = None,
) -> tuple[Nest, Nest]:
    """Runs a recurrent cell over the valid steps of each row.

    Args:
        cell: Any Keras recurrent cell. This function builds it if necessary.
        inputs: Tensors of shape `(batch, time, ...)`, in any nesting.
        valid_length: Each row's number of valid steps, counted from the start.
        mask: Instead of lengths, booleans that are true at valid steps, shaped like the first
            two axes of `inputs`. With neither argument, the Keras mask of `inputs` applies.
            Without such a mask, every step is valid.
        initial_state: The state to start from, structured like the result of
            `cell.get_initial_state`, which is the default.
        reverse: Whether to read each row from its last valid step to its first. Outputs stay
            aligned with the inputs.
        time_major: Whether `inputs`, `mask`, `resets` and the outputs have time on axis 0.
        training: Whether dropout is on. The default is that of the calling layer.
        engine: What runs the loop over time. `"fused"` is XLA code that skips padding, and
            takes most cells. `"vendor"` is cuDNN's or PyTorch's LSTM and GRU. `"loop"` takes
            any cell. `"auto"` picks an engine for each cell of a stack, and `kv.which_engine`
            reports its choice.
        constants: Tensors of shape `(batch, ...)`, in any nesting, that every step of a row
            sees. Each cell whose `call` has a `constants` parameter receives them, also if it
            is inside another cell.
        resets: Booleans shaped like `mask`. A true valid step is the first of a new sequence,
            which starts from `cell.get_initial_state`. In either direction, each such segment
            gets the results that it would get alone. `initial_state` serves the steps before a
            row's first reset, and the final state is that of its last segment.

    Returns:
        The pair `(outputs, state)`. The outputs are zero at padded steps and, unless
        `time_major`, carry the Keras mask. The state is the one after each row's last valid
        step.

    Examples:
        >>> x, valid_length = kv.pad([np.ones((3, 2)), np.ones((1, 2))], np.nan)
        >>> outputs, (h, c) = kv.unroll(keras.layers.LSTMCell(4), x, valid_length)
        >>> tuple(outputs.shape), tuple(h.shape)
        ((2, 3, 4), (2, 4))
    """
    protocol.check_cell(cell)
    for x in tree.flatten((inputs, valid_length, mask, initial_state, constants, resets)):
        if isinstance(x, keras.KerasTensor):
            raise TypeError(
                "`unroll` received a symbolic tensor, but a functional model is made of "
                "layers. Use `kv.layers.RNN(cell, return_sequences=True)`."
            )
        if native.is_ragged(x):
            raise TypeError("`inputs` is ragged. Pad it with `kv.pad` or `kv.layers.Pad`.")
    attached = None if time_major else _lengths.one_mask(tree.map_structure(get_mask, inputs))
    inputs = tree.map_structure(to_tensor, inputs)
    check_inputs(inputs)
    resets = None if resets is None else segments.as_flags(resets)
    if time_major:
        inputs = tree.map_structure(_swap, inputs)
        mask, resets = (x if x is None else _swap(to_tensor(x)) for x in (mask, resets))
    direction = Direction(cell, initial_state, reverse, engine)
    if is_reading():
        given = next((each for each in (valid_length, mask, attached) if each is not None), None)
        outputs, state, mask = _stand_ins(direction, inputs, given, constants, resets)
    else:
        mask = _lengths.choose_mask(tree.flatten(inputs)[0], valid_length, mask, attached)
        training = call_context_training() if training is None else training
        [(outputs, state)] = run([direction], inputs, mask, training, constants, resets)
    if time_major:
        return tree.map_structure(_swap, outputs), state
    for y in tree.flatten(outputs):
        set_mask(y, mask)
    return outputs, state


def check_inputs(inputs: Nest) -> None:
    """Requires tensors that share a batch axis and a time axis."""
    flat = tree.flatten(inputs)
    sizes = [{x.shape[axis] for x in flat if len(x.shape) > 1} - {None} for axis in (0, 1)]
    if not flat or any(len(x.shape) < 2 for x in flat) or any(len(s) > 1 for s in sizes):
        raise ValueError(
            "The inputs must be arrays or tensors of shape (batch, time, ...) that agree "
            f"in batch and time. Received shapes {protocol.shapes(inputs)}. Lists are "
            "read as nested inputs, so pad sequences with `kv.pad`, and pass lengths as "
            "`valid_length` or through `kv.layers.SequenceMask`."
        )


class Direction(NamedTuple):
    """A cell, and how it reads the inputs. Without `sequences`, only the last output is wanted."""

    cell: keras.Layer
    initial_state: Nest
    reverse: bool
    engine: str
    sequences: bool = True
    use_cudnn: bool | None = None


def run(
    directions: Sequence[Direction],
    inputs: Nest,
    mask: Tensor | None,
    training: bool | None,
    constants: Nest = None,
    resets: Tensor | None = None,
) -> list[Pair]:
    """`unroll` on checked, batch-major tensors, in one direction or in two."""
    first = tree.flatten(inputs)[0]
    batch, time = ops.shape(first)[:2]
    cells = [each.cell for each in directions]
    is_masked = mask is not None and not in_symbolic_scope()
    for each in directions:
        check_choice("engine", each.engine, dispatch.CHOICES)
        if constants is not None:
            constants = _constants.for_rows(prepare_constants(each.cell, constants), batch)
        protocol.build(each.cell, protocol.step_shape(protocol.shapes(inputs)))
        if is_masked:
            _refuse_batch_totals(each.cell, training)
    own = [protocol.initial_state(cell, batch) for cell in cells]
    states = list(map(_start, directions, own))
    fresh = [None] * len(cells) if resets is None else list(map(segments.fresh_state, own, states))
    is_prefix = mask is None or masking.prefix_lengths(mask) is not None
    padding: Padding = "right" if is_prefix else "anywhere"
    if mask is None:
        mask = masking.full_mask(first)
        padding = "none" if masking.never_empty(mask) is mask else padding
    if resets is not None:
        resets = segments.valid_flags(resets, mask)

    def runner(each: Direction, fresh: Nest = None) -> Unroller:
        return Unroller(
            reverse=each.reverse,
            training=bool(training),
            sequences=each.sequences,
            constants=constants,
            fresh=fresh,
            options=UnrollOptions(mask, padding, resets, each.engine, each.use_cudnn, each.cell),
        )

    def results() -> list[Pair]:
        one, *other = map(runner, directions, fresh)
        parts = [part for cell in cells if is_masked for part in sublayers(cell)]
        with hooks.hooking(parts, "add_loss", _refuse_added_loss):
            if other:
                return one.beside(other[0], cells, inputs, states)
            return [one(cells[0], inputs, states[0])]

    def has_operator(each: Direction, state: Nest) -> bool:
        return dispatch.choose(runner(each).request(each.cell, inputs, state)).engine == "vendor"

    # ONNX's operators take empty axes. There, a masked entry would cost a third of one row's time.
    if target.runtime() == "onnx" and not training and all(map(has_operator, directions, states)):
        return results()

    # An axis that may be empty gets one masked entry, so that no engine need care.
    inputs, mask = tree.map_structure(masking.never_empty, (inputs, mask))
    resets = None if resets is None else masking.never_empty(resets)
    states, fresh = tree.map_structure(
        lambda s: s if s is None else masking.extend(s, masking.shortfall(batch), 0),
        (states, fresh),
    )
    if constants is not None:
        constants = _constants.for_loop(constants, mask)
    return [
        (_cropped(y, (batch, time) if each.sequences else (batch,)), _cropped(state, (batch,)))
        for each, (y, state) in zip(directions, results(), strict=True)
    ]


def _stand_ins(
    direction: Direction, inputs: Nest, given: Tensor | None, constants: Nest, resets: Tensor | None
) -> tuple[Nest, Nest, Tensor | None]:
    """The outputs, the state and the mask, for the reader. `given` holds lengths or a mask."""
    cell, lead = direction.cell, tuple(tree.flatten(inputs)[0].shape[:2])
    with unwatched():
        if constants is not None:
            prepare_constants(cell, constants)
        step = protocol.output_spec(cell, protocol.step_shape(protocol.shapes(inputs)))
        state = _start(direction, protocol.initial_state(cell, lead[0]))
    outputs = tree.map_structure(lambda y: keras.KerasTensor(lead + y.shape[1:], y.dtype), step)
    operands = inputs, given, direction.initial_state, constants, resets
    is_told = given is not None
    is_causal = not (direction.reverse or cell_that_looks_ahead(cell))
    if given is not None and tuple(given.shape) != lead:
        given = stand_in(keras.KerasTensor(lead, "bool"), ops.reshape(given, (-1,)), is_zeroed=True)
    outputs = stand_in(outputs, operands, is_told, is_causal, is_zeroed=is_told)
    return outputs, stand_in(state, operands, is_told), given


def _refuse_batch_totals(cell: keras.Layer, training: bool | None) -> None:
    """A step runs on rows that have ended too, and these layers would count them."""
    for part in sublayers(cell):
        learns = isinstance(part, keras.layers.BatchNormalization) and part.trainable and training
        if learns or part.activity_regularizer is not None:
            total = "statistics" if learns else "activity penalty"
            raise ValueError(
                f"Padding would enter the {total} of layer {part.name!r}, inside cell "
                f"{cell.name!r}. Use `LayerNormalization` there, and "
                "put an `activity_regularizer` on the recurrent layer itself."
            )


def _refuse_added_loss(layer: keras.Layer, *_: Any, **__: Any) -> None:
    raise ValueError(
        f"Padding would enter the loss that layer {layer.name!r} adds inside a cell. Let the cell "
        "return that term as an output, and add it in a layer that has the mask."
    )


def _start(direction: Direction, own: Nest) -> Nest:
    if direction.initial_state is None:
        return own
    return protocol.conform(direction.initial_state, own, "`initial_state`")


def _cropped(nest: Nest, sizes: tuple[Size, ...]) -> Nest:
    return tree.map_structure(lambda x: masking.crop(x, sizes), nest)


def _swap(x: Tensor) -> Tensor:
    return ops.swapaxes(x, 0, 1)
