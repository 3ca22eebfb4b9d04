"""What Keras expects of a recurrent cell, as functions that suit any cell."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras import layers, ops, tree

from keras_varlen._backend import RECOMPUTES_CELLS, native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core.values import dtype_of, sizes_agree, to_tensor
from keras_varlen._engine.recurrent import constants as _constants
from keras_varlen._keras import (
    DropoutRNNCell,
    compute_output_spec,
    get_tensor_attr,
    hooks,
    set_tensor_attr,
    sublayers,
)

Step = Callable[[Nest, Nest], tuple[Nest, Nest]]
"""Takes one step's inputs and the state to its outputs and the next state."""

KERAS_CELLS = (layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell)


def is_cell(cell: Any) -> bool:
    described = hasattr(cell, "get_initial_state") or "state_size" in dir(cell)
    return described and isinstance(cell, keras.Layer) and not isinstance(cell, layers.RNN)


def check_cell(cell: Any, name: str = "cell") -> None:
    if not is_cell(cell):
        raise TypeError(
            f"`{name}` must be a recurrent cell, such as `keras.layers.LSTMCell(8)`: a "
            "layer with `call(inputs, states)` and `state_size` or `get_initial_state`. "
            f"Received: {name}={cell!r}"
        )


def step_shape(sequences_shape: Nest) -> Nest:
    """Drops the time axis from nested shapes."""
    return tree.map_shape_structure(lambda s: (s[0], *s[2:]), sequences_shape)


def build(cell: Any, input_shape: Nest) -> None:
    """Builds a cell for steps of `input_shape`, and for the constants that it expects."""
    expected = _constants.expected(cell)
    is_new = expected is not None and not expected.built
    if is_new and type(cell) is layers.StackedRNNCells:
        chain_spec(cell.cells, input_shape)  # Its own `build` knows no constants.
    if not cell.built:
        if type(cell).build is keras.Layer.build:
            _trace_step(cell, input_shape)  # Its layers build when they are first called.
        elif expected and "constants_shape" in inspect.signature(cell.build).parameters:
            cell.build(input_shape, constants_shape=shapes(expected.spec))
        else:
            cell.build(input_shape)
    if expected is not None and is_new:
        expected.built = True
        is_leaf = _constants.takes(cell) and not hasattr(cell, "_output_spec")
        if is_leaf and not all(layer.built for layer in sublayers(cell)):
            _trace_step(cell, input_shape)  # Its `build` left out the layers for constants.


def output_spec(cell: Any, input_shape: Nest) -> Nest:
    """Builds a cell, and returns `KerasTensor`s that describe one step's outputs."""
    build(cell, input_shape)
    if type(cell) in KERAS_CELLS:
        return keras.KerasTensor((None, cell.units), cell.compute_dtype)
    if hasattr(cell, "_output_spec"):
        return cell._output_spec(input_shape)
    if type(cell) is layers.StackedRNNCells and _constants.expected(cell):
        return chain_spec(cell.cells, input_shape)  # Its `call` gives constants to every cell.
    return _trace_step(cell, input_shape)


def chain_spec(cells: Iterable[Any], input_shape: Nest) -> Nest:
    """`output_spec` for cells that feed each other."""
    for cell in cells:
        outputs = output_spec(cell, input_shape)
        input_shape = shapes(outputs)
    return outputs


def _trace_step(cell: Any, input_shape: Nest) -> Nest:
    def first_step(inputs: Nest, constants: Nest = None) -> Nest:
        with fresh_dropout(cell):
            return step(cell, False, constants)(inputs, initial_state(cell, 2))[0]

    def two_rows(shape: Any, dtype: str) -> keras.KerasTensor:
        return keras.KerasTensor((2, *shape[1:]), dtype)

    args = [tree.map_shape_structure(lambda s: two_rows(s, cell.compute_dtype), input_shape)]
    if expected := _constants.expected(cell):
        args.append(tree.map_structure(lambda c: two_rows(c.shape, c.dtype), expected.spec))
    return any_batch(compute_output_spec(first_step, *args))


def state_spec(cell: Any) -> Nest:
    """`KerasTensor`s that describe the state of a built cell."""
    return any_batch(compute_output_spec(lambda _: initial_state(cell, 2), keras.KerasTensor(())))


def any_batch(nest: Nest) -> Nest:
    return tree.map_structure(lambda x: keras.KerasTensor((None, *x.shape[1:]), dtype_of(x)), nest)


def shapes(nest: Nest) -> Nest:
    """Nested shapes, with None for JAX's symbolic sizes too."""
    return tree.map_structure(
        lambda x: tuple(n if isinstance(n, int) else None for n in x.shape), nest
    )


def initial_state(cell: Any, batch: Size) -> Nest:
    if hasattr(cell, "get_initial_state"):
        state = tree.map_structure(to_tensor, cell.get_initial_state(batch_size=batch))
        parts = cell.cells if type(cell) is layers.StackedRNNCells else [cell]
        is_stock = all(type(c) in KERAS_CELLS and "get_initial_state" not in vars(c) for c in parts)
        return tree.map_structure(_as_zero_state, state) if is_stock else state

    def zeros(size: Any) -> Nest:
        if isinstance(size, list):  # Keras' tracked lists must not become states.
            return [zeros(s) for s in size]
        if isinstance(size, dict):
            return {key: zeros(s) for key, s in size.items()}
        if isinstance(size, tuple):
            parts = [zeros(s) for s in size]
            return type(size)(*parts) if hasattr(size, "_fields") else tuple(parts)
        shape = (size,) if isinstance(size, int) else tuple(size)
        return _as_zero_state(ops.zeros((batch, *shape), cell.compute_dtype))

    state = zeros(cell.state_size)
    return state if tree.is_nested(state) else [state]


def _as_zero_state(x: Tensor) -> Tensor:
    if not native.CHANGES_IN_PLACE:
        set_tensor_attr(x, "_varlen_zero_state", True)
    return x


def is_zero_state(x: Tensor) -> bool:
    """Whether a tensor of `initial_state` is known to hold zeros, which a reset need not read."""
    return bool(get_tensor_attr(x, "_varlen_zero_state"))


def conform(given: Nest, expected: Nest, name: str) -> Nest:
    """Checks a state, and gives it the structure and dtypes of `expected`."""
    flat, flat_expected = [to_tensor(x) for x in tree.flatten(given)], tree.flatten(expected)

    def fits(x: Any, like: Any) -> bool:
        # A memory of no steps stands for one of any length.
        sizes = [None if axis == 1 and n == 0 else n for axis, n in enumerate(like.shape)]
        return len(x.shape) == len(sizes) and sizes_agree(x.shape, sizes)

    def keys(nest: Nest) -> list[Any]:
        paths = [path for path, _ in tree.flatten_with_path(nest)]
        return [key for path in paths for key in path if isinstance(key, str)]

    misnamed = keys(given) and keys(expected) and keys(given) != keys(expected)
    if misnamed or len(flat) != len(flat_expected) or not all(map(fits, flat, flat_expected)):
        raise ValueError(
            f"{name} must match the cell's `get_initial_state`, whose shapes are "
            f"{shapes(expected)}. Received shapes {shapes(tree.pack_sequence_as(given, flat))}."
        )
    pairs = zip(flat, flat_expected, strict=True)
    return tree.pack_sequence_as(expected, [ops.cast(x, like.dtype) for x, like in pairs])


def step(cell: Any, training: bool | None, constants: Nest = None) -> Step:
    """One step of a cell. The new state has the structure of the old one."""
    given = {"constants": constants} if constants is not None and _constants.takes(cell) else {}

    def call(inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        # Cells written for `keras.layers.RNN` expect even one tensor in a list.
        states = state if tree.is_nested(state) else [state]
        with contextlib.nullcontext() if RECOMPUTES_CELLS else hooks.running_once(*sublayers(cell)):
            outputs, new_state = cell(inputs, states, training=training, **given)
        return outputs, conform(new_state, state, f"The state that {cell.name!r} returns")

    return call


def reset_dropout(cell: Any) -> None:
    """Forgets the masks that cells keep from one step to the next."""
    for layer in sublayers(cell):
        if isinstance(layer, DropoutRNNCell):
            DropoutRNNCell.reset_dropout_mask(layer)
            DropoutRNNCell.reset_recurrent_dropout_mask(layer)


@contextlib.contextmanager
def fresh_dropout(cell: Any) -> Iterator[None]:
    """Gives one sequence its own dropout masks."""
    reset_dropout(cell)
    try:
        yield
    finally:
        reset_dropout(cell)
