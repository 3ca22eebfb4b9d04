"""Calls a model on padded batches, whichever way it learns its lengths."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import is_float, to_tensor
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.examples import Batch
from keras_varlen._inputs.signature import ModelInput, ModelSignature
from keras_varlen._keras import set_mask
from keras_varlen._keras.hooks import quiet_about_masks


class Feeder:
    """Gives every model the same form: `feeder(batch)`, on tensors padded on the right.

    The model may take the lengths as inputs, as a `valid_length` argument, as a mask, as ragged
    rows or as a padding value, and may want its padding on the left.

    With `as_given`, the model gets no more help than `predict` would give it: no mask
    is attached, and batches keep their width even if the model declares another.
    """

    def __init__(
        self, model: keras.Model, signature: ModelSignature, as_given: bool = False
    ) -> None:
        self.model, self.signature, self._as_given = model, signature, as_given

    def __call__(self, batch: Batch, **kwargs: Any) -> Nest:
        inputs, keywords = self.signature.arguments(*self.laid_out(batch))
        # `call` skips the check of the declared width.
        unchecked = self._as_given and isinstance(self.model, keras.Function)
        # The attached mask is our addition, which a model may well do without.
        with quiet_about_masks():
            return (self.model.call if unchecked else self.model)(inputs, **keywords, **kwargs)

    def laid_out(self, batch: Batch) -> tuple[list[Tensor], dict[Axes, Tensor], dict[Axes, Tensor]]:
        """The inputs as the model takes them, then the lengths and masks of the batch's axes."""
        x, lengths = [to_tensor(part) for part in batch.x], dict(batch.lengths)
        levels = [level for level in self.signature.levels if level in lengths]
        for level in levels:
            self._fit_level(level, x, lengths)
        masks = {level: self._mask(level, x, lengths) for level in levels}
        for index, each in enumerate(self.signature.data):
            if each.axes in masks:
                x[index] = self._present(each, x[index], lengths, masks[each.axes])
        return x, lengths, masks

    def _fit_level(self, level: Axes, x: list[Tensor], lengths: dict[Axes, Tensor]) -> None:
        """Checks the lengths of one axis, and gives it the model's width and side, in place."""
        axis, members = len(level), self._members(level)
        *lead, time = ops.shape(x[members[0]])[: axis + 1]
        fixed = None if self._as_given else self.signature.fixed_width(level)
        given = lengths[level]
        if axis == 2:  # Those of padded steps may hold anything.
            outer = self._mask(level[:1], x, lengths)
            given = ops.reshape(masking.fill(to_tensor(given), outer), (-1,))
        rows = lead[0] if axis == 1 else lead[0] * lead[1]
        count = _lengths.tensor_lengths(given, rows, time)
        if fixed is not None:  # The rows must fit that width, but the padding need not.
            count = _lengths.tensor_lengths(count, rows, fixed)

        def fit(part: Tensor) -> Tensor:
            if fixed is not None:
                part = masking.extend(part, masking.shortfall(time, fixed), axis)
                part = masking.crop(part, (*lead, fixed))
            return _to_left(part, count, axis) if self.signature.side(level) == "left" else part

        for index in members:
            x[index] = fit(x[index])
        for inner in self.signature.levels:
            if inner[:-1] == level:
                lengths[inner] = fit(to_tensor(lengths[inner]))
        lengths[level] = count if axis == 1 else ops.reshape(count, lead)

    def _members(self, level: Axes) -> list[int]:
        return [index for index, each in enumerate(self.signature.data) if level in each.levels]

    def _mask(self, level: Axes, x: list[Tensor], lengths: dict[Axes, Tensor]) -> Tensor:
        time = ops.shape(x[self._members(level)[0]])[len(level)]
        step, count = ops.arange(time, dtype="int32"), ops.expand_dims(lengths[level], -1)
        return step < count if self.signature.side(level) == "right" else step >= time - count

    def _present(
        self, each: ModelInput, x: Tensor, lengths: dict[Axes, Tensor], mask: Tensor
    ) -> Tensor:
        """One padded sequence, in the form that the model takes."""
        if each.ragged:
            return native.to_ragged(x, lengths[each.axes[:1]])
        covered, value = self.signature.takes_lengths(each.axes), each.padding_value
        if covered and value is None and self._as_given:
            return x
        if isinstance(value, float) and not is_float(x.dtype) and not value.is_integer():
            x = ops.cast(x, "float32")
        x = masking.fill(x, mask, value)
        if self.signature.attaches_mask(each) and not self._as_given:
            set_mask(x, mask)
        return x


def _to_left(x: Tensor, count: Tensor, axis: int) -> Tensor:
    """Moves the padding of an axis to its start. `count` has the flat lengths."""
    shape = ops.shape(x)
    rows = x if axis == 1 else ops.reshape(x, (shape[0] * shape[1], *shape[2:]))
    source = ops.arange(shape[axis], dtype="int32") - shape[axis] + ops.expand_dims(count, 1)
    moved = native.take_steps(rows, ops.maximum(source, 0))
    return moved if axis == 1 else ops.reshape(moved, shape)
