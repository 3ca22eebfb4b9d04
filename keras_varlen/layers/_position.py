"""Learned positions that count only valid steps."""

import math
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import check_count, is_traced, to_numpy
from keras_varlen._keras import in_symbolic_scope
from keras_varlen.layers._base import SequenceLayer, with_mask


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
        if max_length is None:
            raise TypeError("`max_length` must be an integer. Received: max_length=None")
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
        if in_symbolic_scope():  # Keras infers shapes on rows of made-up lengths.
            return place
        ok = lengths <= self.max_length
        problem = (
            f"valid steps, more than max_length={self.max_length} of layer {self.name!r}. "
            "Raise `max_length`, or cut rows with `kv.pad(..., truncate=...)`."
        )
        if not is_traced(lengths):
            if not to_numpy(ok).all():
                row = to_numpy(ok).argmin()
                raise ValueError(f"Row {row} has {to_numpy(lengths)[row]} {problem}")
            return place

        def message() -> list[Any]:
            row = ops.argmin(ops.append(ops.cast(ok, "int32"), 1))
            return ["Row", row, "has", lengths[row : row + 1], problem]

        return native.checked(place, ok, message)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "max_length": self.max_length,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "embeddings_constraint": keras.constraints.serialize(self.embeddings_constraint),
        }
