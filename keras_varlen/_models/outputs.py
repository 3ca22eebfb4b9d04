"""Which of a model's outputs are sequences, and where their valid steps lie."""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import compute_output_spec, get_mask, native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._host.signature import Axes
from keras_varlen._models.examples import Batch
from keras_varlen._models.feeder import Feeder
from keras_varlen._models.signature import ModelSignature


class Output(NamedTuple):
    masked_axes: int  # How many axes after the batch's its mask covers
    free_axes: dict[int, Axes | None]  # Its other axes of time, with the input's that each follows

    @property
    def is_sequence(self) -> bool:
        return bool(self.masked_axes or self.free_axes)


def run(feeder: Feeder, batch: Batch) -> tuple[Nest, dict[int, Tensor]]:
    """The model's outputs, made dense, and the masks of those that have one, by flat index."""
    outputs = feeder(batch, training=False)
    flat, masks = tree.flatten(outputs), {}
    two_levels = any(len(level) == 2 for level in feeder.signature.levels)
    for index, y in enumerate(flat):
        if native.is_ragged(y):
            flat[index] = y.to_tensor()
            masks[index] = _lengths.mask_from_lengths(y.row_lengths(), *ops.shape(flat[index])[:2])
        elif (mask := get_mask(y)) is not None and len(mask.shape) > 1:
            masks[index] = mask if two_levels and len(mask.shape) == 3 else masking.steps_of(mask)
    return tree.pack_sequence_as(outputs, flat), masks


def describe(feeder: Feeder, batch: Batch) -> list[Output]:
    """Traces the model with free widths. One batch cannot tell, as sizes may coincide."""
    levels = feeder.signature.levels
    outputs, masks = _trace(feeder, batch, levels)
    described = []
    for index, y in enumerate(outputs):
        covered = masks[index].shape[1:] if index in masks else ()
        # A layer that pools may pass on a mask that no longer fits.
        masked = len(covered) if covered == y.shape[1 : len(covered) + 1] else 0
        free = [axis for axis, size in enumerate(y.shape) if axis > masked and size is None]
        described.append(Output(masked, dict.fromkeys(free)))
    for level in levels if any(output.free_axes for output in described) else ():
        alone = outputs if len(levels) == 1 else _trace(feeder, batch, [level])[0]
        for output, y in zip(described, alone, strict=True):
            output.free_axes.update({a: level for a in output.free_axes if y.shape[a] is None})
    return described


def _trace(feeder: Feeder, batch: Batch, free: list[Axes]) -> tuple[list[Tensor], Nest]:
    def spec(x: np.ndarray, levels: list[Axes], dtype: str) -> keras.KerasTensor:
        widths = [
            None if level in free else n for level, n in zip(levels, x.shape[1:], strict=False)
        ]
        return keras.KerasTensor((2, *widths, *x.shape[len(widths) + 1 :]), dtype)

    signature = feeder.signature
    x = [
        spec(part, each.levels, each.dtype)
        for part, each in zip(batch.x, signature.data, strict=True)
    ]
    lengths = [
        spec(batch.lengths[level], [level[:1]][: len(level) - 1], "int32")
        for level in signature.levels
    ]
    outputs, masks = compute_output_spec(
        lambda *flat: run(feeder, signature_batch(signature, flat)), *x, *lengths
    )
    return tree.flatten(outputs), masks


def signature_batch(signature: ModelSignature, flat: Nest) -> Batch:
    """A batch from its inputs, followed by the lengths of each of the signature's levels."""
    count = len(signature.data)
    return Batch(list(flat[:count]), dict(zip(signature.levels, flat[count:], strict=True)))


def unpadded(
    y: np.ndarray, mask: np.ndarray | None, output: Output, batch: Batch, signature: ModelSignature
) -> list[Nest]:
    """Each row of one output, cut along its mask and its other axes of time."""
    if y.shape[:1] != batch.x[0].shape[:1]:
        raise ValueError(
            f"An output of shape {y.shape} has no entry for each of {len(batch.x[0])} rows."
        )
    check_widths(y.shape, output, batch, signature)
    left = signature.pads_left
    rows = []
    for index, row in enumerate(y):
        cuts = [slice(None)] * row.ndim
        for axis, level in output.free_axes.items():
            assert level is not None
            width, length = y.shape[axis], int(batch.lengths[level][index].max(initial=0))
            cuts[axis - 1] = (
                slice(length) if signature.side(level) == "right" else slice(width - length, width)
            )
        row = np.array(row[tuple(cuts)] if cuts else row, y.dtype)
        rows.append(
            _cut(row, mask[index], left) if output.masked_axes and mask is not None else row
        )
    return rows


def check_widths(
    shape: tuple[int, ...], output: Output, batch: Batch, signature: ModelSignature
) -> None:
    """Requires that an axis of time without a mask has the steps of an input."""
    widths = batch.widths(signature)
    if any(
        level is None or shape[axis] != widths[level] for axis, level in output.free_axes.items()
    ):
        raise ValueError(
            f"The model turns inputs of shapes {[x.shape for x in batch.x]} into an output of "
            f"shape {shape}, with no mask to tell its padding. "
            "`kv.testing.assert_padding_invariant` finds where the mask is lost."
        )


def _cut(row: np.ndarray, mask: np.ndarray, left: bool) -> Nest:
    valid = np.flatnonzero(mask if mask.ndim == 1 else mask.any(axis=1))
    steps = slice(valid[0] if left else 0, valid[-1] + 1) if len(valid) else slice(0)
    if mask.ndim == 1:
        return row[steps].copy()
    return [_cut(step, inner, left) for step, inner in zip(row[steps], mask[steps], strict=True)]
