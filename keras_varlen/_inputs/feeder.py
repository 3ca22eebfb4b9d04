"""Calls a model on padded batches, however it learns its lengths, and unpads its outputs."""

import functools
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import is_float, to_tensor
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.examples import Batch
from keras_varlen._inputs.signature import ModelInput, ModelSignature
from keras_varlen._keras import compute_output_spec, get_mask, set_mask
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading import Spec
from keras_varlen._reading.shapes import SizedOutputs, max_width, results_of

# Wider, or narrower for a model that has a longest row
_RESIZES = (lambda n: 2 * n + 9), (lambda n: (n + 1) // 2), (lambda n: n + 1)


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

    def predict(self, *flat: Tensor) -> tuple[Nest, dict[int, Tensor]]:
        """`with_masks`, for the outputs of a flat batch."""
        with unchanged([self.model]):
            outputs = self(Batch.of(self.signature, flat), training=False)
        return with_masks(outputs, self.signature)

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


class OutputAxes(NamedTuple):
    masked_axes: int  # How many axes after the batch's its mask covers
    free_axes: dict[int, Axes]  # Its other axes of time, with the input's that each follows
    lists_beams: bool = False  # Whether axis 1 lists alternatives, of which none is padding

    @property
    def is_sequence(self) -> bool:
        return bool(self.masked_axes or self.free_axes)


def with_masks(outputs: Nest, signature: ModelSignature) -> tuple[Nest, dict[int, Tensor]]:
    """A model's outputs, made dense, and the masks of those that have one, by flat index."""
    flat, masks = tree.flatten(outputs), {}
    for index, y in enumerate(flat):
        if native.is_ragged(y):
            flat[index] = y.to_tensor()
            masks[index] = _lengths.mask_from_lengths(y.row_lengths(), *ops.shape(flat[index])[:2])
        elif (mask := get_mask(y)) is not None and len(mask.shape) > 1:
            is_deep = _has_two_levels(signature) and len(mask.shape) == 3
            whole = is_deep or masking.lists_alternatives(mask)
            masks[index] = mask if whole else masking.steps_of(mask)
    return tree.pack_sequence_as(outputs, flat), masks


def _has_two_levels(signature: ModelSignature) -> bool:
    return any(len(level) == 2 for level in signature.levels)


def describe(feeder: Feeder, batch: Batch) -> list[OutputAxes]:
    """Traces the model at other widths too. One batch cannot tell, as sizes may coincide."""
    levels = feeder.signature.levels
    widths = tuple(map(batch.widths(feeder.signature).__getitem__, levels))
    trace = functools.cache(functools.partial(_trace, feeder, batch))
    seen = [trace(widths)]
    for moved in {tuple(levels), *((level,) for level in levels)}:
        pairs = list(zip(levels, widths, strict=True))
        tried = [tuple(resize(n) if at in moved else n for at, n in pairs) for resize in _RESIZES]
        seen.append(max_width(trace, [*(each for each in tried if each != widths), widths])[1])
    results, described = results_of(seen), []
    for y, mask in zip(results[::2], results[1::2], strict=True):
        rank = len(mask.shape)
        # A layer that pools may pass on a mask that no longer fits.
        front = {axis: time for axis, time in y.free.items() if axis < rank}
        masked = rank - 1 if (mask.shape[1:], mask.free) == (y.shape[1:rank], front) else 0
        if any(time is None for axis, time in y.free.items() if axis > masked):
            raise _without_mask(batch, y.shape)
        free = {a: levels[n] for a, n in y.free.items() if a > masked and n is not None}
        lists_beams = masked == 2 and not _has_two_levels(feeder.signature)
        described.append(OutputAxes(masked, free, lists_beams))
    return described


def _trace(feeder: Feeder, batch: Batch, sizes: tuple[int, ...]) -> SizedOutputs:
    """Each output is followed by its mask, or by one without steps."""
    signature, rows = feeder.signature, len(batch.x[0])
    widths = dict(zip(signature.levels, sizes, strict=True))
    flat = [
        keras.KerasTensor((rows, *map(widths.get, e.levels), *x.shape[len(e.axes) + 1 :]), e.dtype)
        for x, e in zip(batch.x, signature.data, strict=True)
    ]
    flat += [keras.KerasTensor((rows, widths[a[:1]])[: len(a)], "int32") for a in signature.levels]
    outputs, masks = compute_output_spec(feeder.predict, *flat)
    none = keras.KerasTensor((rows,), "bool")
    pairs = [(y, masks.get(index, none)) for index, y in enumerate(tree.flatten(outputs))]
    return SizedOutputs(rows, list(sizes), [Spec.of(y, None) for y in tree.flatten(pairs)])


def unpadded(
    y: np.ndarray, mask: Any, output: OutputAxes, batch: Batch, signature: ModelSignature
) -> list[Nest]:
    """Each row of one output, cut along its mask and its other axes of time."""
    if y.shape[:1] != batch.x[0].shape[:1]:
        raise ValueError(
            f"An output of shape {y.shape} has no entry for each of {len(batch.x[0])} rows."
        )
    left, widths = signature.pads_left, batch.widths(signature)
    if any(y.shape[axis] != widths[level] for axis, level in output.free_axes.items()):
        raise _without_mask(batch, y.shape)

    def cut(index: int) -> Nest:
        cuts: list[Any] = [index, *[slice(None)] * (y.ndim - 1)]
        for axis, level in output.free_axes.items():
            steps = int(batch.lengths[level][index].max(initial=0))
            is_right = signature.side(level) == "right"
            cuts[axis] = slice(steps) if is_right else slice(widths[level] - steps, None)
        row = np.array(y[tuple(cuts)], y.dtype)
        if not output.masked_axes or mask is None:
            return row
        if output.lists_beams:
            return [_cut(*beam, left) for beam in zip(row, mask[index], strict=True)]
        return _cut(row, mask[index], left)

    return list(map(cut, range(len(y))))


def _without_mask(batch: Batch, shape: Any) -> ValueError:
    return ValueError(
        f"The model turns inputs of shapes {[x.shape for x in batch.x]} into an output of shape "
        f"{shape}, with no mask to tell its padding. `kv.testing.assert_padding_invariant` finds "
        "where the mask is lost."
    )


def _cut(row: np.ndarray, mask: np.ndarray, left: bool) -> Nest:
    valid = np.flatnonzero(mask if mask.ndim == 1 else mask.any(axis=1))
    steps = slice(valid[0] if left else 0, valid[-1] + 1) if len(valid) else slice(0)
    if mask.ndim == 1:
        return row[steps].copy()
    return [_cut(step, inner, left) for step, inner in zip(row[steps], mask[steps], strict=True)]
