"""Learned vectors for ids, with any id as padding, and for positions among the valid steps."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked, first_failure
from keras_varlen._core.values import check_count, check_integer, dtype_of
from keras_varlen.layers._base import SequenceLayer, with_mask


@keras.saving.register_keras_serializable("keras_varlen")
class Embedding(SequenceLayer, keras.layers.Embedding):
    """`keras.layers.Embedding` that keeps an incoming mask, and can mask any one id.

    A step is padding if the input's mask says so, or if it holds `padding_id`. Ids at padded
    steps are never looked up, so they may be out of range. Their vectors are zero.

    Args:
        padding_id: The id to mask wherever it occurs. It need not be in the
            vocabulary. `mask_zero=True` means `padding_id=0`.

    Examples:
        >>> y = kv.layers.Embedding(10, 4, padding_id=-1)(np.array([[0, 7, -1]]))
        >>> keras.ops.convert_to_numpy(kv.ops.get_mask(y)).tolist()
        [[True, True, False]]
    """

    time_behaviour = "stepwise"

    def __init__(self, *args: Any, padding_id: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if padding_id is not None and int(padding_id) != padding_id:
            raise ValueError(f"`padding_id` must be an integer. Received: {padding_id!r}")
        if self.mask_zero and padding_id:
            raise ValueError(
                f"mask_zero=True contradicts padding_id={padding_id}. Pass only one of them."
            )
        self.padding_id = 0 if self.mask_zero else padding_id and int(padding_id)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._look_up(super().call, inputs, mask)

    def quantized_call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """What Keras runs in place of `call` once the layer is quantised."""
        return self._look_up(super().quantized_call, inputs, mask)

    def quantize(
        self, mode: str | None = None, type_check: bool = True, config: Any = None
    ) -> None:
        """Quantises the embedding table as Keras does, although this class is a subclass."""
        super().quantize(mode, type_check and type(self) is not Embedding, config)

    def _look_up(
        self, stock: Callable[[Tensor], Tensor], inputs: Tensor, mask: Tensor | None
    ) -> Tensor:
        if native.is_ragged(inputs) or (mask is not None and len(mask.shape) == 2):
            inputs, mask = self._masked_input(inputs, None, mask)
        mask = self.compute_mask(inputs, mask)
        if mask is None:
            return stock(inputs)
        return with_mask(masking.fill(stock(masking.fill(inputs, mask)), mask), mask)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        if self.padding_id is None:
            return mask
        # Narrow ids would wrap a padding id that they cannot hold.
        wide = ops.cast(inputs, "int32") if dtype_of(inputs).endswith(("8", "16")) else inputs
        real = ops.not_equal(wide, self.padding_id)
        rank = len(real.shape)
        return real if mask is None else ops.logical_and(masking.to_rank(mask, rank), real)

    def compute_output_spec(self, inputs: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return [outputs] if input_is_masked and len(outputs.shape) == 3 else []

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "padding_id": self.padding_id}


@keras.saving.register_keras_serializable("keras_varlen")
class PositionEmbedding(SequenceLayer):
    """Adds a learned vector for each step's position among the valid steps of its row.

    The input is `(batch, time, ..., features)`, and the layer's one weight has the shape
    `(max_length, features)`. Padded steps do not count as positions, so a row's first valid
    step always gets the first vector. Outputs are zero at padded steps and carry the mask.

    Args:
        max_length: The most valid steps that a row may have. The padded width may be larger. A
            longer row raises an error. Where errors cannot be raised, as under XLA, the row's
            extra steps become NaN.
        embeddings_initializer: As in `keras.layers.Embedding`.
        embeddings_regularizer: As in `keras.layers.Embedding`.
        embeddings_constraint: As in `keras.layers.Embedding`.

    Examples:
        >>> layer = kv.layers.PositionEmbedding(2)
        >>> layer.build((None, None, 1))
        >>> layer.set_weights([np.array([[10.0], [20.0]])])
        >>> x = kv.layers.SequenceMask(side="left")(np.ones((1, 3, 1)), [2])
        >>> keras.ops.convert_to_numpy(layer(x))[..., 0].tolist()
        [[0.0, 11.0, 21.0]]
    """

    time_behaviour = "causal"  # A step's place depends on how many came before it.

    def __init__(
        self,
        max_length: int,
        *,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        check_integer("max_length", max_length)
        check_count("max_length", max_length, 1)
        super().__init__(**kwargs)
        self.max_length = int(max_length)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 3 or input_shape[-1] is None:
            raise ValueError(
                f"Layer {self.name!r} needs an input of shape (batch, time, ..., features), with "
                f"a known number of features. Received shape {input_shape}. Embed ids first."
            )
        self.embeddings = self.add_weight(
            name="embeddings",
            shape=(self.max_length, input_shape[-1]),
            initializer=self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
        )
        self.input_spec = keras.InputSpec(min_ndim=3, axes={-1: input_shape[-1]})

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, None, mask)
        valid = masking.full_mask(x) if mask is None else mask
        place = self._checked(masking.rank(valid), masking.count(valid))
        vectors = ops.take(self.embeddings, ops.minimum(place, self.max_length - 1), axis=0)
        vectors = ops.cast(vectors, self.compute_dtype)
        vectors = masking.fill(vectors, place < self.max_length, math.nan)
        for _ in range(len(x.shape) - 3):
            vectors = ops.expand_dims(vectors, 2)
        y = ops.cast(x, self.compute_dtype) + vectors
        return y if mask is None else with_mask(masking.fill(y, mask), mask)

    def _checked(self, place: Tensor, lengths: Tensor) -> Tensor:
        fits = lengths <= self.max_length

        def message() -> list[Any]:
            row = first_failure(fits)
            limit = f"valid steps, more than max_length={self.max_length} of layer {self.name!r}."
            advice = "Raise `max_length`, or cut rows with `kv.pad(..., truncate=...)`."
            return ["Row", row, "has", ops.append(lengths, 0)[row], limit, advice]

        return checked(place, fits, message)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = "embeddings_initializer", "embeddings_regularizer", "embeddings_constraint"
        own = keras.saving.serialize_keras_object({name: getattr(self, name) for name in names})
        return {**super().get_config(), "max_length": self.max_length, **own}
