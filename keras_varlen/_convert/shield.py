"""The wrapper with which `kv.convert` hides padding from a layer that knows no masks."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32, dtype_of, is_float
from keras_varlen._keras import get_mask
from keras_varlen.layers._base import with_mask
from keras_varlen.layers._behaviour import constant_fillers
from keras_varlen.layers._stepwise import KeepMask


@keras.saving.register_keras_serializable("keras_varlen")
class Shielded(KeepMask):
    """Runs a layer that knows no masks, on padding that it was measured to ignore.

    With a `filler`, each row's valid steps move to the front, and the filler follows them.
    Zeros do not change a sum, the lowest number does not change a maximum or a softmax, and
    nothing changes what a causal layer makes of earlier steps. Without a filler, the layer must
    be step-wise. As in Keras' merges, a step is valid if it is so in any input that has a mask.

    Args:
        timed_inputs: For each flat input, whether it has a time axis.
        timed_outputs: For each flat output, whether it has a time axis. An output without one
            is zero in an empty row.
        filler: One of `FILLERS`.
        aligns: Whether the inputs hold the same steps in different places, as after a window
            that has moved them to the front. The steps then go where the first input has them.
    """

    def __init__(
        self,
        layer: keras.Layer,
        timed_inputs: Sequence[bool],
        timed_outputs: Sequence[bool],
        filler: str | None = None,
        aligns: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, **kwargs)
        self.timed_inputs, self.timed_outputs = list(timed_inputs), list(timed_outputs)
        self.filler, self.aligns = filler, aligns
        reduces = not any(timed_outputs)
        self.time_behaviour = "stepwise" if filler is None else "reduction" if reduces else "global"

    def call(self, inputs: Nest, mask: Nest = None, training: bool | None = None) -> Nest:
        flat = tree.flatten(inputs)
        pairs = list(zip(flat, self.timed_inputs, strict=True))
        masks = [get_mask(x) for x, timed in pairs if timed and get_mask(x) is not None]
        if not masks and makes_mask(self.layer):
            masks = [m for m in [self.layer.compute_mask(inputs, None)] if m is not None]
        if not masks:
            return self.layer(inputs, training=training)
        mask = ops.cast(masks[0], "bool")
        if self.aligns:
            pairs = [(_aligned(x, mask) if timed else x, timed) for x, timed in pairs]
        else:
            for other in masks[1:]:
                mask = mask if other is masks[0] else ops.logical_or(mask, other)
        flat = [self._enter(x, mask) if timed else _without_mask(x) for x, timed in pairs]
        valid = mask if self.filler is None else masking.prefix_mask(mask)
        outputs = self._run_layer(tree.pack_sequence_as(inputs, flat), training, valid)
        results = zip(tree.flatten(outputs), self.timed_outputs, strict=True)
        return tree.pack_sequence_as(outputs, [self._leave(y, mask, timed) for y, timed in results])

    def _enter(self, x: Tensor, mask: Tensor) -> Tensor:
        if self.filler is None:
            return masking.fill(x, mask)
        x, valid = native.take_steps(x, masking.valid_first(mask)), masking.prefix_mask(mask)
        if self.filler == "mean" and is_float(x.dtype):
            count = masking.to_rank(ops.maximum(masking.count(valid), 1), len(x.shape))
            total = ops.sum(at_least_float32(masking.fill(x, valid)), axis=1, keepdims=True)
            return masking.select(valid, x, ops.cast(total / ops.cast(count, total.dtype), x.dtype))
        values = constant_fillers(dtype_of(x))
        if self.filler not in values:
            return masking.select(valid, x, ops.expand_dims(masking.take_last(x, valid), 1))
        return masking.fill(x, valid, values[self.filler])

    def _leave(self, y: Tensor, mask: Tensor, timed: bool) -> Tensor:
        if not timed:
            return masking.fill(y, ops.any(mask, axis=1))
        y = y if self.filler is None else native.take_steps(y, masking.rank(mask))
        return with_mask(masking.fill(y, mask), mask)

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        pairs = zip(tree.flatten(outputs), self.timed_outputs, strict=True)
        return [y for y, timed in pairs if timed and input_is_masked]

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches it.

    def get_config(self) -> dict[str, Any]:
        flags = {"timed_inputs": list(self.timed_inputs), "timed_outputs": list(self.timed_outputs)}
        return {**super().get_config(), **flags, "filler": self.filler, "aligns": self.aligns}


def makes_mask(layer: keras.Layer) -> bool:
    """Whether a user gave the layer a `compute_mask`, which may read the padding's value."""
    return not type(layer).compute_mask.__module__.startswith(("keras.", "keras_varlen."))


def _aligned(x: Tensor, mask: Tensor) -> Tensor:
    """The valid steps of `x`, in the places that `mask` marks."""
    if (own := get_mask(x)) is None or own is mask:
        return x
    return native.take_steps(x, native.take_steps(masking.valid_first(own), masking.rank(mask)))


def _without_mask(x: Tensor) -> Tensor:
    return x if get_mask(x) is None else with_mask(ops.copy(x), None)
