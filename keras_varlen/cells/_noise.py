"""Cells that regularise with noise: dropout, variational dropout and zoneout."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core.values import cast_floats, is_float
from keras_varlen._engine.recurrent.protocol import Step
from keras_varlen._engine.recurrent.runners import Stepper
from keras_varlen._keras.subclassing import dropout_attributes
from keras_varlen.cells._base import Cell, WrapperCell


class _Draws:
    """What a cell draws for the current sequence. Keras does not track this."""

    def __init__(self, next_seed: Callable[[], Any]) -> None:
        self.next_seed = next_seed
        self.masks: dict[Any, Tensor] = {}


class _NoisyCell(Cell):
    """A cell with a seed."""

    def __init__(self, *args: Any, seed: int | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.seed, self.seed_generator = seed, keras.random.SeedGenerator(seed)
        setattr(self, dropout_attributes()[0], None)

    @property
    def _draws(self) -> _Draws:
        name = dropout_attributes()[0]  # So Keras clears the draws after each sequence.
        if getattr(self, name) is None:
            setattr(self, name, _Draws(lambda: self.seed_generator))
        return getattr(self, name)

    def _before_keras_loop(self) -> None:
        self._draws.next_seed = native.seeds_in_loop(self.seed_generator)


def _checked_rate(name: str, rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"`{name}` must be at least 0 and below 1. Received: {name}={rate}")
    return float(rate)


@keras.saving.register_keras_serializable("keras_varlen")
class DropoutCell(_NoisyCell):
    """Dropout between the cells of a stack, with a new mask at each step.

    The cell has no state, so its entry in a stack's state is an empty list.

    Args:
        rate: The share of values to drop in training.
        seed: Makes the masks reproducible.

    Examples:
        >>> stack = kv.cells.StackedCell([keras.layers.GRUCell(4), kv.cells.DropoutCell(0.5)])
        >>> outputs, [[h], []] = stack.unroll(np.ones((2, 5, 3)), [5, 2], training=True)
    """

    _arguments = "rate", "seed"

    def __init__(self, rate: float, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed=seed, **kwargs)
        self.rate = _checked_rate("rate", rate)

    @property
    def state_size(self) -> list[int]:
        return []

    def get_initial_state(self, batch_size: Size = None) -> list[Tensor]:
        return []

    def _output_spec(self, input_shape: Nest) -> Nest:
        return tree.map_shape_structure(
            lambda shape: keras.KerasTensor((None, *shape[1:]), self.compute_dtype), input_shape
        )

    def _compose(self, run: Stepper, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        def drop(x: Tensor) -> Tensor:
            x = run.clear(cast_floats(x, self.compute_dtype))
            if run.training and self.rate and is_float(x.dtype):
                return keras.random.dropout(x, self.rate, seed=self._draws.next_seed())
            return x

        return tree.map_structure(drop, inputs), state


@keras.saving.register_keras_serializable("keras_varlen")
class VariationalDropoutCell(_NoisyCell, WrapperCell):
    """Dropout round a cell, with one mask for all steps of a row (Gal and Ghahramani).

    Each `unroll` draws new dropout masks. If you call the cell one step at a time, it keeps its
    masks until you call `reset_dropout_mask()`.

    Args:
        cell: Any recurrent cell. The wrapper has the same state as this cell.
        dropout: The dropout rate for the inputs.
        recurrent_dropout: The dropout rate for the first state tensor (`h`) of each cell
            inside, as that state enters a step.
        output_dropout: The dropout rate for the outputs.
        seed: Makes the masks reproducible.

    Examples:
        >>> cell = kv.cells.VariationalDropoutCell(keras.layers.GRUCell(4), dropout=0.2)
        >>> outputs, [h] = cell.unroll(np.ones((2, 5, 3)), [5, 2], training=True)
    """

    _arguments = "cell", "dropout", "recurrent_dropout", "output_dropout", "seed"

    def __init__(
        self,
        cell: keras.Layer,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        output_dropout: float = 0.0,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(cell, seed=seed, **kwargs)
        self.dropout = _checked_rate("dropout", dropout)
        self.recurrent_dropout = _checked_rate("recurrent_dropout", recurrent_dropout)
        self.output_dropout = _checked_rate("output_dropout", output_dropout)

    def _compose(self, run: Stepper, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        if not run.training:
            return run(self.cell, inputs, state)
        inputs = self._drop(run, "inputs", inputs, self.dropout)
        inner = run.wrapping(self._drop_state) if self.recurrent_dropout else run
        outputs, state = inner(self.cell, inputs, state)
        return self._drop(run, "outputs", outputs, self.output_dropout), state

    def _drop_state(self, cell: keras.Layer, step: Step) -> Step:
        def dropped(inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
            flat, run = tree.flatten(state), Stepper(training=True)
            flat[:1] = self._drop(run, id(cell), flat[:1], self.recurrent_dropout)
            return step(inputs, tree.pack_sequence_as(state, flat))

        return dropped

    def _drop(self, run: Stepper, key: Any, nest: Nest, rate: float) -> Nest:
        flat, masks = tree.flatten(nest), self._draws.masks
        for index, x in enumerate(flat):
            if rate and is_float(x.dtype):
                if (key, index) not in masks:
                    ones = ops.ones_like(run.first_step(x))
                    masks[key, index] = keras.random.dropout(ones, rate, seed=self.seed_generator)
                flat[index] = x * run.each_step(masks[key, index])
        return tree.pack_sequence_as(nest, flat)


@keras.saving.register_keras_serializable("keras_varlen")
class ZoneoutCell(_NoisyCell, WrapperCell):
    """Lets each unit of a cell keep its previous value, at random (Krueger et al.).

    Outside training, a unit takes the expected value, `rate * previous + (1 - rate) * new`.

    Args:
        cell: Any recurrent cell.
        zoneout: The probability that a unit of the state keeps its value. It applies to all
            float states of the cells inside.
        output_zoneout: The probability that a unit of the output keeps its value. If it is
            above 0, the state becomes `[wrapped cell's state, previous outputs]`.
        seed: Makes the choices reproducible.

    Examples:
        >>> cell = kv.cells.ZoneoutCell(keras.layers.LSTMCell(4), 0.1)
        >>> outputs, [h, c] = cell.unroll(np.ones((2, 5, 3)), [5, 2], training=True)
    """

    _arguments = "cell", "zoneout", "output_zoneout", "seed"

    def __init__(
        self,
        cell: keras.Layer,
        zoneout: float = 0.0,
        output_zoneout: float = 0.0,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(cell, seed=seed, **kwargs)
        self.zoneout = _checked_rate("zoneout", zoneout)
        self.output_zoneout = _checked_rate("output_zoneout", output_zoneout)
        self._zero_outputs: Any = None

    @property
    def state_size(self) -> Nest:
        size = super().state_size
        return [size, getattr(self.cell, "output_size", None)] if self.output_zoneout else size

    def build(self, input_shape: Nest) -> None:
        super().build(input_shape)
        spec = self._output_spec(input_shape)
        self._zero_outputs = lambda batch: tree.map_structure(
            lambda y: ops.zeros((batch, *y.shape[1:]), y.dtype), spec
        )

    def get_initial_state(self, batch_size: Size = None) -> Nest:
        state = super().get_initial_state(batch_size)
        if not self.output_zoneout:
            return state
        if self.built:
            return [state, self._zero_outputs(batch_size)]
        if isinstance(size := getattr(self.cell, "output_size", None), int):
            return [state, ops.zeros((batch_size, size), self.cell.compute_dtype)]
        raise ValueError(
            f"The state of {self.name!r} holds its previous outputs, whose shape is not "
            "known yet. Call `build((None, features))` first."
        )

    def _compose(self, run: Stepper, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        def zone_states(cell: keras.Layer, step: Step) -> Step:
            def zoned(inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
                outputs, new_state = step(inputs, state)
                return outputs, self._mix(state, new_state, self.zoneout, run.training)

            return zoned

        def zone_outputs(outputs: Nest, previous: Nest) -> tuple[Nest, Nest]:
            mixed = self._mix(previous, outputs, self.output_zoneout, run.training)
            return mixed, mixed

        inner = run.wrapping(zone_states) if self.zoneout else run
        if not self.output_zoneout:
            return inner(self.cell, inputs, state)
        outputs, cell_state = inner.part(0)(self.cell, inputs, state[0])
        outputs, previous = run.part(1).recur(zone_outputs, self, outputs, state[1])
        return outputs, [cell_state, previous]

    def _mix(self, previous: Nest, new: Nest, rate: float, training: bool) -> Nest:
        def mix(old: Tensor, x: Tensor) -> Tensor:
            if not is_float(x.dtype):
                return x
            if not training:
                return rate * old + (1 - rate) * x
            draw = keras.random.uniform(ops.shape(x), dtype="float32", seed=self._draws.next_seed())
            return ops.where(draw < rate, old, x)

        return tree.map_structure(mix, previous, new)
