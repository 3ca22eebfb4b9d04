"""An embedding with any padding id."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import dtype_of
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
        if mask is None:
            return real
        for _ in range(len(real.shape) - len(mask.shape)):
            mask = ops.expand_dims(mask, -1)
        return ops.logical_and(mask, real)

    def compute_output_spec(self, inputs: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return [outputs] if input_is_masked and len(outputs.shape) == 3 else []

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "padding_id": self.padding_id}
