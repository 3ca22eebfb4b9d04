"""Keras' recurrent layers and its bidirectional wrapper, with their arguments and weights."""

from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._engine.recurrent import protocol
from keras_varlen._keras import AVERAGES_PENALTIES
from keras_varlen.cells import StackedCell
from keras_varlen.layers import _inner
from keras_varlen.layers._base import with_mask
from keras_varlen.layers._recurrent import OneWayLayer, RecurrentLayer, Result, defer_state

_STOCK = keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN
# All ranks of ConvLSTM share one `call`.
_KNOWN_CALLS = [cls.call for cls in (OneWayLayer, *_STOCK, keras.layers.ConvLSTM1D)]
_MERGES = {
    "concat": lambda a, b: ops.concatenate([a, b], axis=-1),
    "sum": ops.add,
    "mul": ops.multiply,
    "ave": lambda a, b: (a + b) / 2,
}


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


@keras.saving.register_keras_serializable("keras_varlen")
class ConvLSTM1D(OneWayLayer, keras.layers.ConvLSTM1D):
    """`keras.layers.ConvLSTM1D` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks,
    `valid_length` and `resets` as `kv.layers.RNN` does.

    Examples:
        >>> x = np.ones((2, 5, 3, 1))
        >>> tuple(kv.layers.ConvLSTM1D(4, 2)(x, valid_length=[5, 2]).shape)
        (2, 2, 4)
    """


@keras.saving.register_keras_serializable("keras_varlen")
class ConvLSTM2D(OneWayLayer, keras.layers.ConvLSTM2D):
    """`keras.layers.ConvLSTM2D` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks,
    `valid_length` and `resets` as `kv.layers.RNN` does.

    Examples:
        >>> x = np.ones((2, 5, 3, 3, 1))
        >>> tuple(kv.layers.ConvLSTM2D(4, 2)(x, valid_length=[5, 2]).shape)
        (2, 2, 2, 4)
    """


@keras.saving.register_keras_serializable("keras_varlen")
class ConvLSTM3D(OneWayLayer, keras.layers.ConvLSTM3D):
    """`keras.layers.ConvLSTM3D` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' layer. It treats masks,
    `valid_length` and `resets` as `kv.layers.RNN` does.

    Examples:
        >>> x = np.ones((2, 5, 3, 3, 3, 1))
        >>> tuple(kv.layers.ConvLSTM3D(4, 2)(x, valid_length=[5, 2]).shape)
        (2, 2, 2, 2, 4)
    """


@keras.saving.register_keras_serializable("keras_varlen")
class Bidirectional(RecurrentLayer, keras.layers.Bidirectional):
    """`keras.layers.Bidirectional` over the valid steps of each row.

    This layer takes the arguments and weights of Keras' wrapper. It learns which steps are
    valid from the input's Keras mask, or from `valid_length=` in the call. The backward layer
    starts at each row's last valid step, and its outputs are aligned with the input. Outputs
    are zero at padded steps and carry the mask. `constants=` in the call reach the cells of
    both directions. With `resets=`, as in `kv.unroll`, neither reads across a reset.

    Args:
        layer: An `RNN`, `LSTM`, `GRU`, `SimpleRNN` or ConvLSTM, of this package or of Keras.

    Examples:
        >>> layer = kv.layers.Bidirectional(kv.layers.LSTM(4, return_sequences=True))
        >>> tuple(layer(np.ones((2, 5, 3)), valid_length=[5, 2]).shape)
        (2, 5, 8)
    """

    time_behaviour = "global"

    def __init__(
        self,
        layer: keras.Layer,
        merge_mode: str | None = "concat",
        weights: Any = None,
        backward_layer: keras.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        for name, given in (("layer", layer), ("backward_layer", backward_layer)):
            if given is not None and getattr(type(given), "call", None) not in _KNOWN_CALLS:
                raise TypeError(
                    f"`{name}` must be an RNN, LSTM, GRU, SimpleRNN or ConvLSTM layer that does "
                    f"not override `call`. Received: {name}={given!r}. For cells, use "
                    "`kv.cells.BidirectionalCell`."
                )
        super().__init__(layer, merge_mode, None, backward_layer, **kwargs)
        for direction in self._directions():
            direction._will_be_flipped = False
        # A closure hides the arrays from Keras, which would track them.
        self._initial_weights = (lambda: weights) if weights else None

    def build(self, sequences_shape: Nest, initial_state_shape: Nest = None) -> None:
        for layer in self._directions():
            defer_state(layer, sequences_shape)
        super().build(sequences_shape)
        for layer in self._directions():
            # A loaded stock layer is built, but not the parts of its cell that take constants.
            protocol.build(layer.cell, protocol.step_shape(sequences_shape))
        if self._initial_weights:
            self.set_weights(self._initial_weights())

    def call(
        self,
        sequences: Nest,
        initial_state: Nest = None,
        mask: Nest = None,
        training: bool | None = None,
        valid_length: Any = None,
        constants: Nest = None,
        *,
        resets: Tensor | None = None,
    ) -> Nest:
        sequences, mask = self._masked_input(sequences, valid_length, mask)
        states = self._split(initial_state)
        results = self._run(sequences, mask, states, training, constants, resets)
        for layer, (outputs, state) in zip(self._directions(), results, strict=True):
            self._regularize(layer, outputs, mask if self.return_sequences else None)
            self._regularize(layer, state if self.return_state else [], None)
        merged = self._merge(results)
        with_mask(self._masked_outputs(merged, True), mask)
        return merged

    def _directions(self) -> tuple[keras.layers.RNN, ...]:
        return self.forward_layer, self.backward_layer

    def _split(self, initial_state: Nest) -> tuple[Nest, Nest]:
        if initial_state is None:
            return None, None
        flat = tree.flatten(initial_state)
        count = len(tree.flatten(self.forward_layer.get_initial_state(1)))
        return flat[:count], flat[count:]

    def _regularize(self, layer: keras.Layer, results: Nest, mask: Tensor | None) -> None:
        """Adds the activity loss that calling the inner layer would have added."""
        if layer.activity_regularizer is not None:
            for y in tree.flatten(results):
                total = _inner.penalty(layer, y, mask)
                rows = ops.shape(y)[0] if AVERAGES_PENALTIES else 1
                self.add_loss(ops.divide_no_nan(total, ops.cast(rows, total.dtype)))

    def _merge(self, results: list[Result]) -> Nest:
        outputs, (forward, backward) = zip(*results, strict=True)
        if self.merge_mode is not None:
            outputs = (tree.map_structure(_MERGES[self.merge_mode], *outputs),)
        if self.return_state:
            return (*outputs, *forward, *backward)
        return outputs if self.merge_mode is None else outputs[0]
