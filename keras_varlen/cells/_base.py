"""What all the cells of this package share."""

from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._engine.recurrent import constants, protocol
from keras_varlen._engine.recurrent.runners import CompositeCell
from keras_varlen._engine.recurrent.unroll import unroll
from keras_varlen._keras import DropoutRNNCell, sublayers


class SavedByArguments(keras.Layer):
    """A layer whose config holds its arguments, which may be layers."""

    _arguments: tuple[str, ...] = ()  # Those of `__init__`, which it keeps as attributes

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self._arguments}
        return super().get_config() | keras.saving.serialize_keras_object(own)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**keras.saving.deserialize_keras_object(config))


class Cell(SavedByArguments, CompositeCell, DropoutRNNCell):
    """A cell that can step, unroll, and run inside `keras.layers.RNN`."""

    dropout = recurrent_dropout = 0.0

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_size: int | None = None

    def unroll(self, inputs: Nest, valid_length: Any = None, **kwargs: Any) -> tuple[Nest, Nest]:
        """Runs the cell over a padded batch. Takes the arguments of `kv.unroll`."""
        return unroll(self, inputs, valid_length, **kwargs)

    def build(self, input_shape: Nest) -> None:
        outputs = self._output_spec(input_shape)
        if not tree.is_nested(outputs) and len(outputs.shape) == 2:
            self.output_size = outputs.shape[1]

    def _output_spec(self, input_shape: Nest) -> Nest:
        """Builds the inner cells, and describes one step's outputs."""
        raise NotImplementedError

    # `keras.layers.RNN` calls these hooks before and after its loop, on this cell
    # alone. They pass the calls on to the cells inside.

    def get_dropout_mask(self, step_input: Tensor) -> None:
        """Draws the dropout masks of one sequence, ahead of a loop over its steps."""
        cells = [layer for layer in sublayers(self) if isinstance(layer, DropoutRNNCell)]
        for cell in cells:
            if isinstance(cell, Cell):
                cell._before_keras_loop()
        rates = ("dropout", "recurrent_dropout", "output_dropout")
        if any(getattr(cell, rate, 0) for cell in cells for rate in rates):
            self(step_input, protocol.initial_state(self, ops.shape(step_input)[0]))

    def get_recurrent_dropout_mask(self, step_input: Tensor) -> None:
        """Does nothing: `get_dropout_mask` draws all masks."""

    def reset_dropout_mask(self) -> None:
        """Forgets the dropout masks. If you call the cell per step, do this between sequences."""
        protocol.reset_dropout(self)

    def _before_keras_loop(self) -> None:
        pass

    def get_build_config(self) -> dict[str, Any] | None:
        return constants.add_to_config(super().get_build_config(), self)

    def build_from_config(self, config: dict[str, Any]) -> None:
        constants.expect_from_config(config, self)
        super().build_from_config(config)


class WrapperCell(Cell):
    """A cell around one other, with the same state and the same shape of output."""

    _arguments: tuple[str, ...] = ("cell",)

    def __init__(self, cell: keras.Layer, **kwargs: Any) -> None:
        protocol.check_cell(cell)
        super().__init__(**kwargs)
        self.cell = cell

    @property
    def state_size(self) -> Nest:
        return state_size(self.cell)

    def get_initial_state(self, batch_size: Size = None) -> Nest:
        return protocol.initial_state(self.cell, batch_size)

    def _output_spec(self, input_shape: Nest) -> Nest:
        return protocol.output_spec(self.cell, input_shape)


def state_size(cell: keras.Layer) -> Nest:
    """A cell's state sizes, in a list as `keras.layers.RNN` requires."""
    size = getattr(cell, "state_size", [])
    return list(size) if isinstance(size, list | tuple) else [size]
