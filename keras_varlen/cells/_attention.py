"""A cell that attends over an encoder's outputs."""

from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import check_choice, check_count, to_tensor
from keras_varlen._engine.recurrent import protocol
from keras_varlen._engine.recurrent.runners import Stepper, check_can_step
from keras_varlen._keras import get_mask
from keras_varlen.cells._base import WrapperCell


class Attention(NamedTuple):
    """The attention's part of a state. Only `output` changes from step to step."""

    output: Tensor  # (batch, units)
    keys: Tensor  # (batch, source, units)
    values: Tensor  # (batch, source, units)
    mask: Tensor  # (batch, source)


@keras.saving.register_keras_serializable("keras_varlen")
class AttentionCell(WrapperCell):
    """Lets a cell attend over the valid steps of a memory, such as an encoder's outputs.

    At each step, the wrapped cell takes the input concatenated with this cell's previous
    output, and gives a vector `h`. This cell's output is `tanh(W [h; context] + b)`, where the
    context is the sum of the memory's steps, weighted by the alignments (Luong et al.). A row
    whose memory is empty has a context of zeros.

    The memory is part of the state, which is `[wrapped cell's state, attention]`. Call `attend`
    to make the first state. `kv.decoding.Decoder` does that for you.

    Args:
        cell: A cell that takes and returns one vector at each step, and is not bidirectional.
        units: The size of the output, and of the projections that are scored. The default is
            the size of `h`.
        score: How the projections of `h` and of a memory step are scored: `"dot"` for their
            scaled dot product, or `"additive"` for `v . tanh(sum of the two)` (Bahdanau et
            al.).
        return_alignments: Whether a step returns `(output, alignments)`. The alignments are
            `(batch, source)`, and are zero at the memory's padding.

    Examples:
        >>> cell = kv.cells.AttentionCell(keras.layers.GRUCell(4), return_alignments=True)
        >>> state = cell.attend(np.ones((2, 7, 5)), [7, 3])
        >>> (y, alignments), state = cell.unroll(np.ones((2, 3, 6)), [1, 3], initial_state=state)
        >>> tuple(y.shape), tuple(alignments.shape)
        ((2, 3, 4), (2, 3, 7))
    """

    _arguments = "cell", "units", "score", "return_alignments"

    def __init__(
        self,
        cell: keras.Layer,
        units: int | None = None,
        *,
        score: str = "dot",
        return_alignments: bool = False,
        **kwargs: Any,
    ) -> None:
        check_count("units", units, 1)
        check_choice("score", score, ("dot", "additive"))
        super().__init__(cell, **kwargs)
        units = units or _output_size(cell)
        if units is None:
            raise ValueError(f"The size of {cell.name!r}'s output is not known yet. Pass `units`.")
        self.units, self.score, self.return_alignments = units, score, return_alignments
        # Each `Dense` gives one half for the scores and one for the output. As `W` is linear,
        # the memory's share of the output can be projected before it is weighted.
        options = {"units": 2 * self.units, "dtype": self.dtype_policy}
        self.memory_dense = keras.layers.Dense(use_bias=False, name="memory", **options)
        self.query_dense = keras.layers.Dense(name="query", **options)
        if score == "additive":
            self.score_vector = self.add_weight(name="score_vector", shape=(self.units, 1))

    @property
    def state_size(self) -> Nest:
        return [super().state_size, self.units]

    def get_initial_state(self, batch_size: Size = None) -> Nest:
        """A state without a memory, which only shows the structure. To run, use `attend`."""
        none = ops.zeros((batch_size, 0, self.units), self.compute_dtype)
        output = ops.zeros((batch_size, self.units), self.compute_dtype)
        attention = Attention(output, none, none, ops.zeros((batch_size, 0), "bool"))
        return [super().get_initial_state(batch_size), attention]

    def attend(
        self, memory: Tensor, valid_length: Any = None, *, initial_state: Nest = None
    ) -> Nest:
        """Projects a memory, once for all steps, and returns the state to start from.

        Args:
            memory: A tensor of shape `(batch, source, features)`. Its padding may hold
                anything.
            valid_length: The memory's lengths. By default the memory's Keras mask applies.
            initial_state: The initial state of the wrapped cell.
        """
        if isinstance(memory, keras.KerasTensor):
            raise TypeError(
                "`attend` received a symbolic tensor. In a functional model, use "
                "`kv.decoding.Decoder`."
            )
        attached, memory = get_mask(memory), to_tensor(memory)
        if len(memory.shape) != 3:
            raise ValueError(
                f"`memory` must be (batch, source, features). Received shape {tuple(memory.shape)}."
            )
        mask = _lengths.choose_mask(memory, valid_length, None, attached)
        mask = masking.full_mask(memory) if mask is None else mask
        batch, source = ops.shape(memory)[:2]
        # A memory of width 0 gets a masked step, since `_compose` would take it for missing.
        memory, mask = (masking.extend(x, masking.shortfall(source)) for x in (memory, mask))
        keys, values = ops.split(self.memory_dense(masking.fill(memory, mask)), 2, axis=-1)
        state, attention = self.get_initial_state(batch)
        if initial_state is not None:
            state = protocol.conform(initial_state, state, "`initial_state`")
        return [state, Attention(attention.output, keys, values, mask)]

    def _output_spec(self, input_shape: Nest) -> Nest:
        check_can_step(self.cell)
        x = tree.map_shape_structure(keras.KerasTensor, input_shape)
        _check_vector(x, f"The input of a step of {self.name!r}")
        h = protocol.output_spec(self.cell, (None, x.shape[1] + self.units))
        _check_vector(h, f"The output of {self.cell.name!r}")
        protocol.build(self.query_dense, h.shape)
        output = keras.KerasTensor((None, self.units), self.compute_dtype)
        alignments = keras.KerasTensor((None, None), self.compute_dtype)
        return (output, alignments) if self.return_alignments else output

    def _compose(self, run: Stepper, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        attention = state[1]
        if attention.mask.shape[1] == 0:
            raise ValueError(
                f"Cell {self.name!r} has no memory. Start from the state that its "
                "`attend(memory, valid_length)` returns."
            )

        def carried(state: Nest) -> Nest:
            return state[0], state[1].output

        outputs, (cell_state, last) = run.for_state(carried).recur_over(
            self._step_over, self, inputs, carried(state), *attention[1:]
        )
        return outputs, [cell_state, attention._replace(output=last)]

    def _step_over(self, run: Stepper, keys: Tensor, values: Tensor, mask: Tensor) -> protocol.Step:
        def step(x: Tensor, state: Nest) -> tuple[Nest, Nest]:
            cell_state, previous = state
            joined = ops.concatenate([ops.cast(x, previous.dtype), previous], axis=-1)
            h, cell_state = run(self.cell, joined, cell_state)
            query, own = ops.split(self.query_dense(h), 2, axis=-1)
            scores = self._scores(ops.expand_dims(query, 1), keys)
            alignments = ops.cast(masking.softmax(scores, mask), own.dtype)
            context = ops.sum(ops.expand_dims(alignments, 2) * values, axis=1)
            output = ops.tanh(own + context)
            return (output, alignments) if self.return_alignments else output, (cell_state, output)

        return step

    def _scores(self, query: Tensor, keys: Tensor) -> Tensor:
        if self.score == "dot":
            return ops.sum(query * keys, axis=2) * self.units**-0.5
        vector = ops.cast(self.score_vector, keys.dtype)[:, 0]
        return ops.sum(ops.tanh(query + keys) * vector, axis=2)

    def get_build_config(self) -> dict[str, Any]:
        config = super().get_build_config() or {}
        if self.memory_dense.built:
            config = {**config, "memory_features": self.memory_dense.kernel.shape[0]}
        return config

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config(config)
        if "memory_features" in config:
            protocol.build(self.memory_dense, (None, None, config["memory_features"]))


def _check_vector(x: Nest, name: str) -> None:
    if tree.is_nested(x) or len(x.shape) != 2 or x.shape[1] is None:
        raise ValueError(
            f"{name} must be one tensor of shape (batch, features). Received: {protocol.shapes(x)}"
        )


def _output_size(cell: Any) -> int | None:
    """The size of a cell's output, where it shows before the cell is built."""
    if isinstance(size := getattr(cell, "output_size", None), int):
        return size
    inner = [cell.cell] if isinstance(cell, WrapperCell) else getattr(cell, "cells", [])
    return next(filter(None, map(_output_size, reversed(inner))), None)
