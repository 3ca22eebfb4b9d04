"""Runs any `keras.layers.RNN`, with its state, on this package's engines."""

from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import vendor
from keras_varlen._backend.types import Nest, Shape, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.checks import row_mask
from keras_varlen._core.values import cast_floats, check_choice, is_float
from keras_varlen._engine.recurrent import constants as _constants
from keras_varlen._engine.recurrent import dispatch, protocol, segments, unroll
from keras_varlen._engine.recurrent.runners import cell_that_looks_ahead, prepare_constants
from keras_varlen._keras import DotNotTrackScope, get_stateless_scope, relies_on
from keras_varlen.cells._base import state_size
from keras_varlen.layers._base import SequenceLayer, with_mask

Result = tuple[Nest, list[Nest]]  # The outputs and the state of one direction


def direction_of(layer: keras.layers.RNN, initial_state: Nest) -> unroll.Direction:
    """How any `keras.layers.RNN` reads its input, and picks its engine."""
    use_cudnn = None
    if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
        use_cudnn = bool(layer.use_cudnn) and not layer.unroll
    engine = getattr(layer, "engine", "auto")
    return unroll.Direction(
        layer.cell, initial_state, layer.go_backwards, engine, layer.return_sequences, use_cudnn
    )


def defer_state(layer: keras.layers.RNN, sequences_shape: Nest) -> None:
    """Makes the state of any `keras.layers.RNN` that is about to be built within a trace.

    Keras makes it from tensors, which a trace forbids. Keras would only warn, and load a
    subclassed model without the weights of all later layers.
    """
    if not layer.stateful or layer.states is not None or get_stateless_scope() is None:
        return
    if (rows := _first_shape(sequences_shape)[0]) is None:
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


def _finish(layer: keras.layers.RNN, outputs: Nest, state: Nest) -> Result:
    if layer.stateful:
        for variable, value in zip(tree.flatten(layer.states), tree.flatten(state), strict=True):
            variable.assign(ops.cast(value, variable.dtype))
    outputs = tree.map_structure(lambda y: cast_floats(y, layer.compute_dtype), outputs)
    return outputs, state_entries(state)


def _result_spec(layer: keras.layers.RNN, sequences_shape: Nest) -> Result:
    lead = _first_shape(sequences_shape)[: 2 if layer.return_sequences else 1]

    def output(y: keras.KerasTensor) -> keras.KerasTensor:
        dtype = layer.compute_dtype if is_float(y.dtype) else y.dtype
        return keras.KerasTensor((*lead, *y.shape[1:]), dtype)

    step = protocol.output_spec(layer.cell, protocol.step_shape(sequences_shape))
    state = protocol.state_spec(layer.cell) if layer.return_state else []
    state = tree.map_structure(lambda s: keras.KerasTensor((lead[0], *s.shape[1:]), s.dtype), state)
    return tree.map_structure(output, step), state_entries(state)


def _first_shape(sequences_shape: Nest) -> Shape:
    return tree.flatten(tree.map_shape_structure(keras.KerasTensor, sequences_shape))[0].shape


def state_entries(state: Nest) -> list[Nest]:
    """A state as the values that follow a layer's output."""
    return list(state) if isinstance(state, list | tuple) else [state]


class RecurrentLayer(SequenceLayer):
    """Runs one `keras.layers.RNN` of any kind, or one in each direction."""

    _keywords = None, None, None, None, "valid_length", "constants"

    def _directions(self) -> tuple[keras.layers.RNN, ...]:
        return (self,)

    def _merge(self, results: list[Result]) -> Nest:
        """What the layer returns for the results of its directions."""
        [(outputs, state)] = results
        return (outputs, *state) if self.return_state else outputs

    def _run(self, sequences: Nest, mask: Tensor | None, states: Any, *more: Any) -> list[Result]:
        """`more` are the last arguments of `unroll.run`. Outputs stay aligned with the input."""
        layers = self._directions()
        directions = [
            direction_of(layer, _starting_state(layer, sequences, given))
            for layer, given in zip(layers, states, strict=True)
        ]
        results = unroll.run(directions, sequences, mask, *more)
        return [_finish(layer, *each) for layer, each in zip(layers, results, strict=True)]

    def _prepare_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # Keras' own check would not say what to do about a pair `(x, valid_length)`.
        if all(hasattr(x, "shape") for x in tree.flatten(args[0])):
            unroll.check_inputs(args[0])
        if kwargs.get("constants") is not None:
            kwargs["constants"] = self._prepare_constants(kwargs["constants"])
        if kwargs.get("resets") is not None:
            kwargs["resets"] = segments.as_flags(kwargs["resets"])
        return args, kwargs

    def _prepare_constants(self, constants: Nest) -> Nest:
        """Tells the cells which constants to build for, as Keras builds before `call`."""
        for layer in self._directions():
            constants = prepare_constants(layer.cell, constants)
        return constants

    @property
    def _held(self) -> list[keras.Variable]:
        return tree.flatten([layer.states or [] for layer in self._directions()])

    @property
    def variables(self) -> list[keras.Variable]:
        """Keras leaves the state out, so on JAX it would not pass from one batch to the next."""
        return list({id(v): v for v in (*super().variables, *self._held)}.values())

    def reset_state(self, rows: Any = None) -> None:
        """Sets the state of a stateful layer to zeros, in each of its directions.

        Args:
            rows: The indices of the rows to reset, or a boolean for each row. By default all.
        """
        if not self.stateful and len(self._directions()) > 1:  # As in Keras
            raise AttributeError("Layer must be stateful.")
        for variable in self._held:
            value = ops.zeros(variable.shape, variable.dtype)
            if rows is not None:
                kept = ops.cast(variable.value, variable.dtype)
                value = masking.select(row_mask(rows, variable.shape[0]), value, kept)
            variable.assign(value)

    def reset_states(self, rows: Any = None) -> None:
        """Keras' other name for `reset_state`."""
        if rows is None:
            self.reset_state()  # A subclass may override it without `rows`.
        else:
            self.reset_state(rows)

    def _spec(self, sequences_shape: Nest) -> Nest:
        return self._merge([_result_spec(layer, sequences_shape) for layer in self._directions()])

    @property
    def _output_count(self) -> int:
        """How many of the results come before the states."""
        return 1 if getattr(self, "merge_mode", "concat") else 2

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
        outputs = outputs[: self._output_count] if self.return_state else outputs
        return tree.flatten(outputs) if input_is_masked and self.return_sequences else []

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> Nest:
        mask = _lengths.one_mask(previous_mask) if self.return_sequences else None
        if ops.is_tensor(mask) and getattr(self, "go_backwards", False):
            mask = masking.prefix_mask(ops.cast(mask, "bool"))
        masks = [mask] * self._output_count
        if self.return_state:
            cells = [layer.cell for layer in self._directions()]
            return masks + [None for cell in cells for _ in state_size(cell)]
        return masks if len(masks) > 1 else mask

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
        if engine != "auto":  # Keras has turned XLA off if it would call cuDNN on TensorFlow.
            self.supports_jit = engine != "vendor" or vendor().COMPILES

    def __setattr__(self, name: str, value: Any) -> None:
        # Only `keras.layers.Bidirectional` sets this attribute after the constructor. That
        # wrapper flips the outputs together with their padding, so `call` must refuse a mask.
        if name == "zero_output_for_mask" and hasattr(self, "engine"):
            self._will_be_flipped = value
        super().__setattr__(name, value)

    def build(self, sequences_shape: Nest, initial_state_shape: Nest = None) -> None:
        unroll.check_inputs(tree.map_shape_structure(keras.KerasTensor, sequences_shape))
        protocol.build(self.cell, protocol.step_shape(sequences_shape))
        defer_state(self, sequences_shape)
        super().build(_first_shape(sequences_shape))

    def get_initial_state(self, batch_size: Size) -> list[Nest]:
        return state_entries(protocol.initial_state(self.cell, batch_size))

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
        outputs, state = self._run(sequences, mask, [initial_state], training, constants, resets)[0]
        if self.return_sequences:
            if self.go_backwards and mask is None:
                outputs = tree.map_structure(lambda y: ops.flip(y, 1), outputs)
            elif self.go_backwards:
                outputs = tree.map_structure(lambda y: masking.reverse_to_prefix(y, mask), outputs)
                mask = masking.prefix_mask(mask)
            with_mask(outputs, mask)
        return self._merge([(outputs, state)])

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "engine": self.engine}
        if getattr(self, "use_cudnn", None) is False:  # Keras leaves it out of its config.
            config["use_cudnn"] = False
        return config
