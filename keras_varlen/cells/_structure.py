"""Cells that connect other cells: in a stack, round a shortcut, or in both directions.

`from_torch` makes such a stack of a recurrent module of PyTorch.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend.types import Nest, Size
from keras_varlen._engine.recurrent import protocol
from keras_varlen._engine.recurrent.runners import Stepper
from keras_varlen.cells._base import Cell, WrapperCell, state_size
from keras_varlen.cells._noise import DropoutCell


@keras.saving.register_keras_serializable("keras_varlen")
class StackedCell(Cell):
    """A stack of cells, in which each takes the outputs of the one before.

    The state is a list with one entry for each cell. `unroll` runs each cell over the whole
    sequence before the next, so each cell can take the engine that suits it.

    Args:
        cells: The cells to start with, from the input up. `add` appends more.

    Examples:
        >>> stack = kv.cells.StackedCell([keras.layers.LSTMCell(4)])
        >>> stack.add(kv.cells.ResidualCell(keras.layers.GRUCell(4)))
        >>> outputs, [[h, c], [gru_h]] = stack.unroll(np.ones((2, 5, 3)), [5, 2])
        >>> len(stack), tuple(outputs.shape)
        (2, (2, 5, 4))
    """

    _arguments, _is_chain = ("cells",), True

    def __init__(self, cells: Iterable[keras.Layer] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cells: list[keras.Layer] = []
        for cell in cells:
            self.add(cell)

    def add(self, cell: keras.Layer) -> None:
        """Puts a cell on top of a stack that has not been built yet."""
        protocol.check_cell(cell)
        if self.built:
            raise ValueError(
                f"Stack {self.name!r} is built, so it cannot take {cell.name!r}. Make a "
                "new one, which shares its weights: `StackedCell([*stack, cell])`."
            )
        self.cells.append(cell)

    def __len__(self) -> int:
        return len(self.cells)

    def __bool__(self) -> bool:
        return True  # Keras tests layers for truth, and must not miss an empty stack.

    def __getitem__(self, index: Any) -> Any:
        return list(self.cells)[index]

    def __iter__(self) -> Iterator[keras.Layer]:
        return iter(self.cells)

    @property
    def state_size(self) -> list[Nest]:
        return [state_size(cell) for cell in self.cells]

    def get_initial_state(self, batch_size: Size = None) -> list[Nest]:
        return [protocol.initial_state(cell, batch_size) for cell in self.cells]

    def _output_spec(self, input_shape: Nest) -> Nest:
        if not self.cells:
            raise ValueError(f"Stack {self.name!r} has no cells. Give it one with `add`.")
        return protocol.chain_spec(self.cells, input_shape)

    def _compose(self, run: Stepper, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        return run.chain(self.cells, inputs, state)


@keras.saving.register_keras_serializable("keras_varlen")
class ResidualCell(WrapperCell):
    """Adds a cell's inputs to its outputs. The state is that of the wrapped cell.

    Args:
        cell: A cell whose outputs have the shape of its inputs.

    Examples:
        >>> cell = kv.cells.ResidualCell(keras.layers.GRUCell(3))
        >>> tuple(cell.unroll(np.ones((2, 5, 3)), [5, 2])[0].shape)
        (2, 5, 3)
    """

    def _output_spec(self, input_shape: Nest) -> Nest:
        outputs = super()._output_spec(input_shape)
        inputs = tree.map_shape_structure(lambda s: keras.KerasTensor((None, *s[1:])), input_shape)
        if [x.shape for x in tree.flatten(inputs)] != [y.shape for y in tree.flatten(outputs)]:
            raise ValueError(
                f"ResidualCell {self.name!r} cannot add inputs of shape "
                f"{protocol.shapes(inputs)} to outputs of shape {protocol.shapes(outputs)}. "
                "Give the cell as many units as the input has features."
            )
        return outputs

    def _compose(self, run: Stepper, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        outputs, state = run(self.cell, inputs, state)
        pairs = zip(tree.flatten(inputs), tree.flatten(outputs), strict=True)
        sums = [y + ops.cast(run.clear(x), y.dtype) for x, y in pairs]
        return tree.pack_sequence_as(outputs, sums), state


@keras.saving.register_keras_serializable("keras_varlen")
class BidirectionalCell(Cell):
    """Two cells that read each row in opposite directions.

    This cell needs the whole sequence. Run it with `unroll` or in `kv.layers.RNN`, since a call
    on one step raises an error. The outputs of both cells are aligned with the input and
    concatenated on the last axis, with the forward cell's first. The state is the pair
    `(forward state, backward state)`.

    Args:
        forward: The cell that starts at each row's first valid step.
        backward: The cell that starts at each row's last valid step.

    Examples:
        >>> cell = kv.cells.BidirectionalCell(keras.layers.GRUCell(4), keras.layers.GRUCell(2))
        >>> tuple(cell.unroll(np.ones((2, 5, 3)), [5, 2])[0].shape)
        (2, 5, 6)
    """

    _looks_ahead = True

    def __init__(self, forward: keras.Layer, backward: keras.Layer, **kwargs: Any) -> None:
        protocol.check_cell(forward, "forward")
        protocol.check_cell(backward, "backward")
        super().__init__(**kwargs)
        # On torch, `forward` is a method of every layer.
        self.forward_cell = forward
        self.backward_cell = backward

    @property
    def state_size(self) -> tuple[Nest, Nest]:
        return state_size(self.forward_cell), state_size(self.backward_cell)

    def get_initial_state(self, batch_size: Size = None) -> tuple[Nest, Nest]:
        return (
            protocol.initial_state(self.forward_cell, batch_size),
            protocol.initial_state(self.backward_cell, batch_size),
        )

    def _output_spec(self, input_shape: Nest) -> Nest:
        return _join(
            protocol.output_spec(self.forward_cell, input_shape),
            protocol.output_spec(self.backward_cell, input_shape),
        )

    def _compose(self, run: Stepper, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        cells = self.forward_cell, self.backward_cell
        (forward, forward_state), (backward, backward_state) = run.part(0).beside(
            run.part(1).reversed(), cells, inputs, state
        )
        return _join(forward, backward), (forward_state, backward_state)

    def get_config(self) -> dict[str, Any]:
        cells = {"forward": self.forward_cell, "backward": self.backward_cell}
        return super().get_config() | keras.saving.serialize_keras_object(cells)


def _join(forward: Nest, backward: Nest) -> Nest:
    return tree.map_structure(lambda *pair: ops.concatenate(pair, axis=-1), forward, backward)


def from_torch(module: Any) -> StackedCell:
    """Returns a built `kv.cells.StackedCell` that computes what a PyTorch recurrent module does.

    The stack has one cell for each of the module's layers. Those cells are bidirectional if the
    module is, and have a `DropoutCell` between them if the module has dropout. When flattened,
    the stack's state lists `h` (and `c`) for each layer and direction, in the order of
    PyTorch's `h_n`. The stack takes the batch on axis 0, whatever the module's `batch_first`.
    For time on axis 0, pass `time_major=True` to its `unroll`.

    Args:
        module: A `torch.nn.LSTM` without `proj_size`, a `GRU` or an `RNN`.
    """
    import torch

    if not isinstance(module, torch.nn.RNNBase):
        raise TypeError(f"`module` must be a torch.nn.LSTM, GRU or RNN. Received: {module!r}")
    if module.proj_size:
        raise ValueError(
            f"Keras' LSTMCell has no projection, so it cannot take proj_size={module.proj_size}."
        )
    stack = StackedCell()
    for layer in range(module.num_layers):
        if layer and module.dropout:
            stack.add(DropoutCell(module.dropout))
        cell = _torch_cell(module, f"l{layer}")
        if module.bidirectional:
            cell = BidirectionalCell(cell, _torch_cell(module, f"l{layer}_reverse"))
        stack.add(cell)
    stack.build((None, module.input_size))
    return stack


def _torch_cell(module: Any, suffix: str) -> keras.Layer:
    def read(name: str) -> np.ndarray:
        value = getattr(module, f"{name}_{suffix}").detach().cpu().double().numpy()
        if module.mode == "GRU":  # PyTorch has the reset gate first, Keras the update gate.
            reset, update, new = np.split(value, 3)
            value = np.concatenate([update, reset, new])
        return value.T

    units, options = module.hidden_size, {"use_bias": module.bias}
    if module.mode == "LSTM":
        cell = keras.layers.LSTMCell(units, **options)
    elif module.mode == "GRU":
        cell = keras.layers.GRUCell(units, reset_after=True, **options)
    else:
        cell = keras.layers.SimpleRNNCell(units, module.nonlinearity, **options)
    weights = [read("weight_ih"), read("weight_hh")]
    if module.bias:
        biases = np.stack([read("bias_ih"), read("bias_hh")])
        weights.append(biases if module.mode == "GRU" else biases.sum(axis=0))
    cell.build((None, len(weights[0])))
    cell.set_weights([w.astype(cell.variable_dtype) for w in weights])
    return cell
