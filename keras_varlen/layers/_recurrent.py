"""Keras' recurrent layers, with their arguments and weights, on this package's engines."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import vendor
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.checks import row_mask
from keras_varlen._core.values import cast_floats, check_choice, is_float
from keras_varlen._engine.recurrent import constants as _constants
from keras_varlen._engine.recurrent import dispatch, protocol, segments, unroll
from keras_varlen._engine.recurrent.runners import cell_that_looks_ahead, prepare_constants
from keras_varlen._keras import DotNotTrackScope, get_stateless_scope, relies_on
from keras_varlen.cells import StackedCell
from keras_varlen.cells._base import state_size
from keras_varlen.layers._base import SequenceLayer, with_mask


def direction_of(layer: keras.layers.RNN, initial_state: Nest) -> unroll.Direction:
    """How any `keras.layers.RNN` reads its input, and picks its engine."""
    use_cudnn = None
    if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
        use_cudnn = bool(layer.use_cudnn) and not layer.unroll
    engine = getattr(layer, "engine", "auto")
    return unroll.Direction(
        layer.cell, initial_state, layer.go_backwards, engine, layer.return_sequences, use_cudnn
    )


def run_layers(
    layers: Sequence[keras.layers.RNN],
    sequences: Nest,
    mask: Tensor | None,
    initial_states: Sequence[Nest],
    training: bool | None,
    constants: Nest = None,
    resets: Tensor | None = None,
) -> list[tuple[Nest, list[Nest]]]:
    """Runs one or two `keras.layers.RNN`s of any kind. Outputs stay aligned with the input."""
    directions = [
        direction_of(layer, _starting_state(layer, sequences, given))
        for layer, given in zip(layers, initial_states, strict=True)
    ]
    results = unroll.run(directions, sequences, mask, training, constants, resets)
    return [_finish(layer, *each) for layer, each in zip(layers, results, strict=True)]


def defer_state(layer: keras.layers.RNN, sequences_shape: Nest) -> None:
    """Makes the state of any `keras.layers.RNN` that is about to be built within a trace.

    Keras makes it from tensors, which a trace forbids. Keras would only warn, and load a
    subclassed model without the weights of all later layers.
    """
    if not layer.stateful or layer.states is not None or get_stateless_scope() is None:
        return
    rows = tree.flatten(tree.map_shape_structure(keras.KerasTensor, sequences_shape))[0].shape[0]
    if rows is None:
        return  # Keras raises.

    def variable(index: int, like: Tensor) -> keras.Variable:
        def initial(shape: Any, dtype: str) -> Tensor:
            return ops.cast(tree.flatten(layer.get_initial_state(rows))[index], dtype)

        dtype = layer.variable_dtype
        return keras.Variable(initial, tuple(like.shape), dtype, trainable=False, name="rnn_state")

    with keras.name_scope(layer.name, caller=layer):
        protocol.build(layer.cell, protocol.step_shape(sequences_shape))
        state = layer.get_initial_state(rows)
        variables = [variable(*each) for each in enumerate(tree.flatten(state))]
    with DotNotTrackScope():  # The state is not among the weights.
        layer.states = tree.pack_sequence_as(state, variables)


def _starting_state(layer: keras.layers.RNN, sequences: Nest, given: Nest) -> Nest:
    if not layer.stateful:
        return given
    rows = tree.flatten(layer.states)[0].shape[0]
    received = tree.flatten(sequences)[0].shape[0]
    if received not in (None, rows):
        raise ValueError(
            f"Stateful layer {layer.name!r} holds the state of {rows} rows, but the "
            f"batch has {received}. Fill it up with rows of length 0."
        )
    # A copy, because torch would assign over what autograd still needs.
    return [ops.copy(v.value) for v in tree.flatten(layer.states)] if given is None else given


def _finish(layer: keras.layers.RNN, outputs: Nest, state: Nest) -> tuple[Nest, list[Nest]]:
    if layer.stateful:
        for variable, value in zip(tree.flatten(layer.states), tree.flatten(state), strict=True):
            variable.assign(ops.cast(value, variable.dtype))
    outputs = tree.map_structure(lambda y: cast_floats(y, layer.compute_dtype), outputs)
    return outputs, state_entries(state)


def reset_rows(layer: keras.layers.RNN, rows: Any) -> None:
    """Zeroes some rows, or with None all, of the state that any `keras.layers.RNN` holds."""
    for variable in tree.flatten(layer.states or []):
        value = ops.zeros(variable.shape, variable.dtype)
        if rows is not None:
            kept = ops.cast(variable.value, variable.dtype)
            value = masking.select(row_mask(rows, variable.shape[0]), value, kept)
        variable.assign(value)


def layer_spec(layer: keras.layers.RNN, sequences_shape: Nest) -> tuple[Nest, list[Nest]]:
    """`KerasTensor`s that describe the results of `run_layers`."""
    first = tree.flatten(tree.map_shape_structure(keras.KerasTensor, sequences_shape))[0]
    lead = first.shape[: 2 if layer.return_sequences else 1]
    step = protocol.output_spec(layer.cell, protocol.step_shape(sequences_shape))
    outputs = tree.map_structure(
        lambda y: keras.KerasTensor(
            (*lead, *y.shape[1:]), layer.compute_dtype if is_float(y.dtype) else y.dtype
        ),
        step,
    )
    if not layer.return_state:
        return outputs, []
    state = tree.map_structure(
        lambda s: keras.KerasTensor((lead[0], *s.shape[1:]), s.dtype),
        protocol.state_spec(layer.cell),
    )
    return outputs, state_entries(state)


def state_entries(state: Nest) -> list[Nest]:
    """A state as the values that follow a layer's output."""
    return list(state) if isinstance(state, list | tuple) else [state]


class RecurrentLayer(SequenceLayer):
    """The symbolic results and masks that one-way and bidirectional layers share."""

    def _prepare_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # Keras' own check would not say what to do about a pair `(x, valid_length)`.
        if args and all(hasattr(x, "shape") for x in tree.flatten(args[0])):
            unroll.check_inputs(args[0])
        if len(args) == 6:
            *first, last = args
            args, kwargs = tuple(first), {**kwargs, "constants": last}
        if kwargs.get("constants") is not None:
            kwargs = {**kwargs, "constants": self._prepare_constants(kwargs["constants"])}
        if kwargs.get("resets") is not None:
            kwargs = {**kwargs, "resets": segments.as_flags(kwargs["resets"])}
        return args, kwargs

    def _prepare_constants(self, constants: Nest) -> Nest:
        """Tells the cells which constants to build for, as Keras builds before `call`."""
        for layer in self._directions():
            constants = prepare_constants(layer.cell, constants)
        return constants

    @property
    def variables(self) -> list[keras.Variable]:
        """Keras leaves the state out, so on JAX it would not pass from one batch to the next."""
        states = tree.flatten([layer.states or [] for layer in self._directions()])
        return list({id(v): v for v in (*super().variables, *states)}.values())

    def reset_states(self, rows: Any = None) -> None:
        """Keras' other name for `reset_state`."""
        if rows is None:
            self.reset_state()  # A subclass may override it without `rows`.
        else:
            self.reset_state(rows)

    def _spec(self, sequences_shape: Nest) -> Nest:
        raise NotImplementedError

    def _sequence_outputs(self, results: Nest) -> list[Tensor]:
        return tree.flatten(results[0] if self.return_state else results)

    def compute_output_spec(self, sequences: Nest, *args: Any, **kwargs: Any) -> Nest:
        unroll.check_inputs(sequences)
        if kwargs.get("constants") is not None:
            self._prepare_constants(kwargs["constants"])
        if kwargs.get("resets") is not None:
            segments.check_sizes(kwargs["resets"], tree.flatten(sequences)[0].shape[:2])
        return self._spec(protocol.shapes(sequences))

    def compute_output_shape(self, sequences_shape: Nest, initial_state_shape: Nest = None) -> Nest:
        return protocol.shapes(self._spec(sequences_shape))

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return self._sequence_outputs(outputs) if input_is_masked and self.return_sequences else []

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> Nest:
        mask = _lengths.one_mask(previous_mask) if self.return_sequences else None
        if ops.is_tensor(mask) and getattr(self, "go_backwards", False):
            mask = masking.prefix_mask(ops.cast(mask, "bool"))
        masks = [mask] * (1 if getattr(self, "merge_mode", "concat") else 2)
        if self.return_state:
            cells = [layer.cell for layer in self._directions()]
            return masks + [None for cell in cells for _ in state_size(cell)]
        return masks if len(masks) > 1 else mask

    def _directions(self) -> tuple[keras.layers.RNN, ...]:
        return (self,)

    def get_build_config(self) -> dict[str, Any] | None:
        return _constants.add_to_config(super().get_build_config(), self._directions()[0].cell)

    def build_from_config(self, config: dict[str, Any]) -> None:
        for layer in self._directions():
            _constants.expect_from_config(config, layer.cell)
        super().build_from_config(config)


class OneWayLayer(RecurrentLayer):
    """Replaces the loop of the Keras layer that follows it among a class's bases."""

    @property
    def time_behaviour(self) -> str:
        """How the outputs depend on the steps of the input.

        The value is `"reduction"` without `return_sequences`, `"global"` if the layer or its
        cell reads backwards, and otherwise `"causal"`.
        """
        if not self.return_sequences:
            return "reduction"
        both_ways = cell_that_looks_ahead(self) is not None
        return "global" if self.go_backwards or both_ways else "causal"

    _will_be_flipped = False

    def __init__(self, *args: Any, engine: str = "auto", **kwargs: Any) -> None:
        check_choice("engine", engine, dispatch.CHOICES)
        relies_on("zero_output_for_mask")  # See `__setattr__`.
        super().__init__(*args, **kwargs)
        self.engine = engine
        # Keras' `LSTM` and `GRU` have turned `supports_jit` off if they would call cuDNN on
        # TensorFlow.
        if engine != "auto":
            self.supports_jit = engine != "vendor" or vendor().COMPILES

    def __setattr__(self, name: str, value: Any) -> None:
        # Only `keras.layers.Bidirectional` sets this attribute after the constructor. That
        # wrapper flips the outputs together with their padding, so `call` must refuse a mask.
        if name == "zero_output_for_mask" and hasattr(self, "engine"):
            self._will_be_flipped = value
        super().__setattr__(name, value)

    def build(self, sequences_shape: Nest, initial_state_shape: Nest = None) -> None:
        sequences = tree.map_shape_structure(keras.KerasTensor, sequences_shape)
        unroll.check_inputs(sequences)
        protocol.build(self.cell, protocol.step_shape(sequences_shape))
        defer_state(self, sequences_shape)
        super().build(tree.flatten(sequences)[0].shape)

    def get_initial_state(self, batch_size: Size) -> list[Nest]:
        return state_entries(protocol.initial_state(self.cell, batch_size))

    def reset_state(self, rows: Any = None) -> None:
        """Sets the state of a stateful layer to zeros.

        Args:
            rows: The indices of the rows to reset, or a boolean for each row. By default all.
        """
        reset_rows(self, rows)

    def call(
        self,
        sequences: Nest,
        initial_state: Nest = None,
        mask: Nest = None,
        training: bool = False,
        valid_length: Any = None,
        constants: Nest = None,
        *,
        resets: Tensor | None = None,
    ) -> Nest:
        sequences, mask = self._masked_input(sequences, valid_length, mask)
        if self._will_be_flipped and self.go_backwards and mask is not None:
            raise TypeError(
                "`keras.layers.Bidirectional` would misalign the outputs of "
                f"{self.name!r} on padded rows. Use `kv.layers.Bidirectional`."
            )
        [(outputs, state)] = run_layers(
            [self], sequences, mask, [initial_state], training, constants, resets
        )
        if self.return_sequences:
            if self.go_backwards and mask is None:
                outputs = tree.map_structure(lambda y: ops.flip(y, 1), outputs)
            elif self.go_backwards:
                outputs = tree.map_structure(lambda y: masking.reverse_to_prefix(y, mask), outputs)
                mask = masking.prefix_mask(mask)
            with_mask(outputs, mask)
        return (outputs, *state) if self.return_state else outputs

    def _spec(self, sequences_shape: Nest) -> Nest:
        outputs, state = layer_spec(self, sequences_shape)
        return (outputs, *state) if self.return_state else outputs

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "engine": self.engine}
        if getattr(self, "use_cudnn", None) is False:  # Keras leaves it out of its config.
            config["use_cudnn"] = False
        return config


@keras.saving.register_keras_serializable("keras_varlen")
class RNN(OneWayLayer, keras.layers.RNN):
    """Runs any recurrent cell over the valid steps of each row.

    This layer takes the arguments and weights of `keras.layers.RNN`. It learns which steps are
    valid from the input's Keras mask, or from `valid_length=` in the call. Outputs are zero at
    padded steps and carry the mask. The final state is the one after each row's last valid
    step.

    With `go_backwards=True`, each row's valid outputs are reversed and come before its padding.
    `unroll` and `zero_output_for_mask` change no result. As in `kv.unroll`, the call also
    takes `constants=`, which are values that the cell sees at every step of a row, and
    `resets=`, which marks the steps at which a new sequence starts within a row.

    Args:
        cell: A cell, or a list of cells to stack.
        engine: What runs the loop over time: `"auto"`, `"vendor"`, `"fused"` or `"loop"`, as in
            `kv.unroll`.

    Examples:
        >>> layer = kv.layers.RNN([keras.layers.GRUCell(8), keras.layers.GRUCell(4)])
        >>> tuple(layer(np.ones((2, 5, 3)), valid_length=[5, 2]).shape)
        (2, 4)
    """

    def __init__(self, cell: Any, *args: Any, engine: str = "auto", **kwargs: Any) -> None:
        if isinstance(cell, list | tuple):
            cell = StackedCell(cell, dtype=kwargs.get("dtype"))
        protocol.check_cell(cell)
        if not isinstance(getattr(cell, "state_size", None), int | list | tuple):
            raise ValueError(
                f"Keras needs an integer or a list as the `state_size` of {cell.name!r}. "
                "For any other state, pass the cell in a list: `RNN([cell])`."
            )
        super().__init__(cell, *args, engine=engine, **kwargs)


@keras.saving.register_keras_serializable("keras_varlen")
class LSTM(OneWayLayer, keras.layers.LSTM):
    """`keras.layers.LSTM` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks, `valid_length`,
    `resets` and its extra argument `engine` as `kv.layers.RNN` does.

    On a GPU the layer calls cuDNN wherever Keras' layer would, unless `use_cudnn=False`.
    `use_cudnn=True` means the same as `"auto"`. To require the vendor's kernel, pass
    `engine="vendor"`.

    Examples:
        >>> layer = kv.layers.LSTM(4, return_sequences=True, return_state=True)
        >>> outputs, h, c = layer(np.ones((2, 5, 3)), valid_length=[5, 2])
        >>> tuple(outputs.shape)
        (2, 5, 4)
    """


@keras.saving.register_keras_serializable("keras_varlen")
class GRU(OneWayLayer, keras.layers.GRU):
    """`keras.layers.GRU` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks, `valid_length`,
    `resets` and its extra argument `engine` as `kv.layers.RNN` does.

    On a GPU the layer calls cuDNN wherever Keras' layer would, unless `use_cudnn=False`.
    `use_cudnn=True` means the same as `"auto"`. To require the vendor's kernel, pass
    `engine="vendor"`.

    Examples:
        >>> tuple(kv.layers.GRU(4)(np.ones((2, 5, 3)), valid_length=[5, 2]).shape)
        (2, 4)
    """


@keras.saving.register_keras_serializable("keras_varlen")
class SimpleRNN(OneWayLayer, keras.layers.SimpleRNN):
    """`keras.layers.SimpleRNN` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks, `valid_length`,
    `resets` and its extra argument `engine` as `kv.layers.RNN` does.

    Examples:
        >>> tuple(kv.layers.SimpleRNN(4)(np.ones((2, 5, 3)), valid_length=[5, 2]).shape)
        (2, 4)
    """


class _ConvLSTM(OneWayLayer):
    """The convolutions run over the axes of a step, so along time this is any recurrence."""


@keras.saving.register_keras_serializable("keras_varlen")
class ConvLSTM1D(_ConvLSTM, keras.layers.ConvLSTM1D):
    """`keras.layers.ConvLSTM1D` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks,
    `valid_length` and `resets` as `kv.layers.RNN` does.

    Examples:
        >>> x = np.ones((2, 5, 3, 1))
        >>> tuple(kv.layers.ConvLSTM1D(4, 2)(x, valid_length=[5, 2]).shape)
        (2, 2, 4)
    """


@keras.saving.register_keras_serializable("keras_varlen")
class ConvLSTM2D(_ConvLSTM, keras.layers.ConvLSTM2D):
    """`keras.layers.ConvLSTM2D` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks,
    `valid_length` and `resets` as `kv.layers.RNN` does.

    Examples:
        >>> x = np.ones((2, 5, 3, 3, 1))
        >>> tuple(kv.layers.ConvLSTM2D(4, 2)(x, valid_length=[5, 2]).shape)
        (2, 2, 2, 4)
    """


@keras.saving.register_keras_serializable("keras_varlen")
class ConvLSTM3D(_ConvLSTM, keras.layers.ConvLSTM3D):
    """`keras.layers.ConvLSTM3D` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks,
    `valid_length` and `resets` as `kv.layers.RNN` does.

    Examples:
        >>> x = np.ones((2, 5, 3, 3, 3, 1))
        >>> tuple(kv.layers.ConvLSTM3D(4, 2)(x, valid_length=[5, 2]).shape)
        (2, 2, 2, 2, 4)
    """
