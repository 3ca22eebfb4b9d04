"""Layers that repeat, crop or pad the steps of each row."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import sizes_agree
from keras_varlen._keras import get_mask
from keras_varlen.layers._base import SequenceLayer, with_mask, with_symbolic_mask
from keras_varlen.layers._window import WindowLayer


@keras.saving.register_keras_serializable("keras_varlen")
class RepeatVector(SequenceLayer, keras.layers.RepeatVector):
    """`keras.layers.RepeatVector` that can repeat each row's vector to that row's length.

    Call the layer as `RepeatVector()(vector, like=sequence)`. The output has the time axis and
    the mask of `sequence`, and is zero at padded steps. The values of `sequence` are not read.

    Args:
        n: A fixed number of steps for all rows, as in Keras. Give either `n` or `like`.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((2, 3, 5)), [3, 1])
        >>> y = kv.layers.RepeatVector()(np.array([[7.0], [8.0]]), like=x)
        >>> keras.ops.convert_to_numpy(y)[..., 0].tolist()
        [[7.0, 7.0, 7.0], [8.0, 0.0, 0.0]]
    """

    _depth = 2
    _keywords = None, "like"

    def __init__(self, n: int | None = None, **kwargs: Any) -> None:
        super().__init__(1 if n is None else n, **kwargs)
        if n is None:
            self.n = None

    @property
    def time_behaviour(self) -> str:
        """`"stepwise"` along the steps of `like`, and `"global"` if `n` makes new steps."""
        return "stepwise" if self.n is None else "global"

    def _prepare_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        like = kwargs.get("like")
        if (like is None) == (self.n is None):
            received = "neither" if like is None else f"both, with n={self.n}"
            raise ValueError(
                f"Layer {self.name!r} needs either `n` or `like`, but received {received}. To "
                "repeat to each row's length, call `RepeatVector()(vector, like=sequence)`."
            )
        if like is not None:
            if not hasattr(like, "shape"):
                raise TypeError(
                    f"`like` must be a padded array or tensor. Received a {type(like).__name__}. "
                    "Pad sequences with `kv.pad`, and mask them with `kv.layers.SequenceMask`."
                )
            _lengths.check_rank(like, "like")
        return args, kwargs

    def _sequences(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [kwargs["like"]] if self.n is None else super()._sequences(args, kwargs)

    def call(self, inputs: Tensor, like: Tensor | None = None) -> Tensor:
        if like is None:
            return super().call(inputs)
        like, mask = self._masked_input(like, None, get_mask(like))
        batch, time = ops.shape(like)[:2]
        if not sizes_agree(inputs.shape[:1], like.shape):
            raise ValueError(
                f"`like` has {like.shape[0]} rows, but there are {inputs.shape[0]} vectors. "
                "Give one vector a row."
            )
        vectors = _lengths.with_sizes(inputs, (batch,), "Beside `like`, the vector")
        y = ops.broadcast_to(ops.expand_dims(vectors, 1), (batch, time, ops.shape(inputs)[1]))
        if mask is None:
            return y
        mask = masking.steps_of(mask)
        return with_mask(masking.fill(y, mask), mask)

    def compute_output_shape(self, input_shape: Shape, like_shape: Shape | None = None) -> Shape:
        return (input_shape[0], self.n if like_shape is None else like_shape[1], input_shape[1])

    def compute_output_spec(self, inputs: Tensor, like: Tensor | None = None) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape, None if like is None else like.shape)
        return keras.KerasTensor(shape, inputs.dtype)

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        if rank and self.n is None:
            with_symbolic_mask(outputs, 2)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None  # `call` attaches the mask of `like`.


@keras.saving.register_keras_serializable("keras_varlen")
class UpSampling1D(SequenceLayer, keras.layers.UpSampling1D):
    """`keras.layers.UpSampling1D`, which repeats the mask too. Padded outputs are zero."""

    @property
    def time_behaviour(self) -> str:
        """`"window"`, or `"stepwise"` if `size` is 1."""
        return "stepwise" if self.size == 1 else "window"

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, None, mask)
        if mask is None:
            return super().call(x)
        return with_mask(super().call(masking.fill(x, mask)), self.compute_mask(x, mask))

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> Nest:
        return ops.repeat(previous_mask, self.size, 1) if ops.is_tensor(previous_mask) else None


@keras.saving.register_keras_serializable("keras_varlen")
class Cropping1D(WindowLayer, keras.layers.Cropping1D):
    """`keras.layers.Cropping1D`, which drops each row's own first and last valid steps.

    In the output, a row's remaining steps come first and its padding follows. A row with too
    few steps becomes empty.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.arange(1.0, 6.0).reshape(1, 5, 1), [4])
        >>> keras.ops.convert_to_numpy(kv.layers.Cropping1D(1)(x)).ravel().tolist()
        [2.0, 3.0, 0.0]
    """


@keras.saving.register_keras_serializable("keras_varlen")
class ZeroPadding1D(WindowLayer, keras.layers.ZeroPadding1D):
    """`keras.layers.ZeroPadding1D`, which puts zeros round each row's valid steps.

    The added zeros count as valid steps. In the output, a row's valid steps come first and its
    padding follows. An empty row stays empty.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((3, 4, 1)), [4, 1, 0])
        >>> y = kv.layers.ZeroPadding1D((2, 1))(x)
        >>> keras.ops.convert_to_numpy(kv.ops.mask_to_length(kv.ops.get_mask(y))).tolist()
        [7, 4, 0]
    """
