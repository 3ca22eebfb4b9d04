"""The wrapper that runs all steps through a layer as one batch."""

import contextlib

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import dtype_of
from keras_varlen._keras import (
    compute_output_spec,
    hooks,
    in_symbolic_scope,
    map_predictions,
    sublayers,
)
from keras_varlen._reading import Spec
from keras_varlen.layers import _inner
from keras_varlen.layers._base import SequenceLayer, with_mask, with_symbolic_mask, zeroed


@keras.saving.register_keras_serializable("keras_varlen")
class TimeDistributed(SequenceLayer, keras.layers.TimeDistributed):
    """`keras.layers.TimeDistributed` that zeroes padded outputs and passes the mask on.

    All steps of all rows go through the wrapped layer as one batch. Batch statistics and
    activity penalties anywhere inside that layer count only valid steps. A penalty is summed
    over a row's steps, and averaged over the rows.

    For sequences of sequences, such as the letters of words, the input's mask has the shape
    `(batch, time, inner)`, and the wrapped layer receives each inner sequence with its mask. If
    that layer returns a masked sequence, the result's mask has three axes too. Otherwise the
    result's mask is `(batch, time)`, and a step with no valid inner step is padding.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((2, 5, 3)), [5, 2])
        >>> tuple(kv.layers.TimeDistributed(keras.layers.Dense(4))(x).shape)
        (2, 5, 4)
        >>> x = kv.layers.SequenceMask()(*kv.pad([[[[1.0], [2.0]], [[5.0]]]], depth=2))
        >>> y = kv.layers.TimeDistributed(kv.layers.GlobalAveragePooling1D())(x)
        >>> keras.ops.convert_to_numpy(y).tolist()
        [[[1.5], [5.0]]]
    """

    time_behaviour = "stepwise"

    _was_traced = False

    def call(
        self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
    ) -> Tensor:
        x, mask, inner_mask = self._levels(inputs, mask)
        batch, time = ops.shape(x)[:2]

        def merge(t: Tensor) -> Tensor:
            t = ops.reshape(t, (batch * time, *ops.shape(t)[2:]))
            return masking.extend(t, masking.shortfall(batch * time), 0)

        def split(t: Tensor) -> Tensor:
            return ops.reshape(masking.crop(t, (batch * time,)), (batch, time, *ops.shape(t)[1:]))

        if mask is not None:
            x = masking.fill(x, mask if inner_mask is None else inner_mask)
        steps, counted = merge(x), _inner.counted(self, x, mask)
        given = None if inner_mask is None else self._without_empty_rows(merge(inner_mask))
        if counted is not None and len(counted.shape) == 1:  # It marks whole rows.
            counted = masking.spread(counted, (batch, time))
        if not (self._was_traced or in_symbolic_scope()):
            self._was_traced = True  # A scope must find the sublayers that the first call makes.
            symbol = keras.KerasTensor(Spec.of(steps, None).shape, dtype_of(steps))
            _inner.trace_if_unbuilt(self.layer, self.layer, symbol)
        with _inner.counting(self.layer, None if counted is None else merge(counted), time=time):
            y, y_mask = self._run(steps, given, training)

        if y_mask is not None:
            own = split(y_mask)
            mask = own if mask is None else own & masking.to_rank(mask, len(own.shape))
        y = map_predictions(split, y)
        return y if mask is None else zeroed(y, mask)

    def _levels(
        self, x: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The dense input, the mask of its steps, and that of its inner steps."""
        rank = 0 if mask is None else len(mask.shape)
        is_column = rank == 3 and x.shape[2] != 1 and not _lengths.holds_two_levels(mask, x)
        if rank < 3 or is_column:
            return *self._masked_input(x, None, mask), None
        inner = _lengths.tensor_mask(mask, *ops.shape(x)[:3]) if rank == 3 else mask
        return x, masking.steps_of(inner), ops.cast(inner, "bool")

    def _run(
        self, steps: Tensor, mask: Tensor | None, training: bool | None
    ) -> tuple[Tensor, Tensor | None]:
        """The layer's output, and its mask if it has one that describes it."""
        # Keras would warn that a nested model destroys the mask, which it hands on.
        is_model = isinstance(self.layer, keras.Sequential | keras.Function)
        with hooks.quiet_about_masks() if is_model else contextlib.nullcontext():
            y = self.layer(with_mask(steps, mask), training=training)
        return y, _inner.fitting_mask(self.layer, y)

    def _without_empty_rows(self, mask: Tensor) -> Tensor:
        """Marks the first step of each empty row, lest a stock mean put `0 / 0` into a gradient."""
        harmless = SequenceLayer, keras.Sequential, keras.Function
        if all(isinstance(part, harmless) for part in _inner.mask_takers(self.layer)):
            return mask
        first = ops.arange(ops.shape(mask)[1], dtype="int32") == 0
        empty = ~ops.any(masking.steps_of(mask), axis=1, keepdims=True)
        return mask | masking.to_rank(empty & first, len(mask.shape))

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        may_make_masks = any(
            isinstance(part, SequenceLayer)
            or type(part).compute_mask is not keras.Layer.compute_mask
            for part in sublayers(self.layer)
        )
        own = self._traced_mask_rank(x, rank) if rank > 2 or may_make_masks else 0
        if own or rank:
            with_symbolic_mask(outputs, own + 1 if own else 2)

    def _traced_mask_rank(self, x: keras.KerasTensor, rank: int) -> int:
        """The rank of the mask on the layer's output, or 0.

        It takes a trace, because a nested model gives its symbolic outputs no masks.
        """
        found = []

        def run(steps: Tensor) -> Tensor:
            mask = ops.ones(ops.shape(steps)[: rank - 1], "bool") if rank > 2 else None
            y, y_mask = self._run(steps, mask, False)
            found.append(0 if y_mask is None else len(y_mask.shape))
            return y

        # Not every layer can be traced on made-up input. The mask at run time does not
        # depend on this, and a real fault shows there.
        with contextlib.suppress(Exception):
            compute_output_spec(run, keras.KerasTensor((2, *x.shape[2:]), x.dtype))
        return found[-1] if found else 0
