"""A softmax that gives padding no share."""

import math
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32
from keras_varlen._keras import get_mask, with_logits
from keras_varlen.layers._base import SequenceLayer, with_mask, zeroed


@keras.saving.register_keras_serializable("keras_varlen")
class Softmax(SequenceLayer, keras.layers.Softmax):
    """`keras.layers.Softmax` that covers only the valid steps when its axis is time.

    Over any other axis, the layer treats each step on its own. Outputs are zero at padded steps
    and carry the input's mask. A mask that you pass as `mask=` means what it does in Keras: it
    is broadcast against the input, as in attention. It applies in addition to the input's own
    mask.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((1, 4), "float32"), [2])
        >>> keras.ops.convert_to_numpy(kv.layers.Softmax()(x)).tolist()
        [[0.5, 0.5, 0.0, 0.0]]
    """

    _depth = 2
    _keywords = None, "mask"
    _least_rank: int | None = None  # The lowest rank of any input so far

    @property
    def time_behaviour(self) -> str:
        """`"stepwise"` for a softmax over features, and otherwise `"global"`.

        A negative `axis` counts as features only once a call has shown the rank of the input.
        """
        rank = self._least_rank
        axes = [axis + rank if axis < 0 and rank else axis for axis in self._axes()]
        return "stepwise" if min(axes) > 1 else "global"

    def _axes(self) -> list[int]:
        return [0, 1] if self.axis is None else tree.flatten(self.axis)

    def _prepare_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if hasattr(x := args[0], "shape"):
            self._least_rank = min(len(x.shape), self._least_rank or len(x.shape))
        # Keras 3.15 would record the input's own mask in the graph as if it had been
        # passed, and it would then be broadcast from the last axis.
        if kwargs.get("mask") is None or kwargs["mask"] is get_mask(x):
            kwargs["mask"] = None
        return args, kwargs

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        attached, rank = get_mask(inputs), len(inputs.shape)
        x, valid = inputs, None
        if native.is_ragged(x) or (attached is not None and len(attached.shape) in (2, 3)):
            x, valid = self._masked_input(x, None, None)
            mask = None if mask is attached else mask
        if valid is None:
            return ops.copy(x) if 0 in x.shape else super().call(x, mask)
        axes = tuple(range(rank)) if self.axis is None else tuple(a % rank for a in self._axes())
        if min(axes) < len(valid.shape):
            return with_mask(_softmax_of_valid(x, valid, mask, axes), valid)
        return zeroed(super().call(masking.fill(x, valid), mask), valid)

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        own = 2 if x.ragged else len(getattr(get_mask(x), "shape", ()))
        super()._mark_symbolic(x, outputs, own if own < 4 else 0)


def _softmax_of_valid(
    x: Tensor, valid: Tensor, given: Tensor | None, axes: tuple[int, ...]
) -> Tensor:
    allowed = masking.spread(valid, ops.shape(x))
    if given is not None:
        allowed = allowed & (ops.cast(given, "float32") > 0.5)
    scores, sizes = at_least_float32(x), ops.shape(x)
    for axis in sorted({0, 1, *axes}):  # An empty tensor has no maximum.
        extra = masking.shortfall(sizes[axis])
        scores, allowed = masking.extend(scores, extra, axis), masking.extend(allowed, extra, axis)
    scores = masking.fill(scores, allowed, -math.inf)
    some = ops.any(allowed, axes, keepdims=True)
    top = masking.fill(ops.stop_gradient(ops.max(scores, axes, keepdims=True)), some)
    powers = ops.exp(scores - top)
    y = masking.fill(powers / masking.fill(ops.sum(powers, axes, keepdims=True), some, 1), allowed)
    y = ops.cast(masking.crop(y, sizes), x.dtype)
    return masking.fill_output(with_logits(y, x), masking.crop(allowed, sizes))
