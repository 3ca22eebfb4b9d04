"""Which of a model's outputs are sequences, and where their valid steps lie."""

import functools
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.examples import Batch
from keras_varlen._inputs.feeder import Feeder
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import compute_output_spec, get_mask
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading import Spec
from keras_varlen._reading.shapes import SizedOutputs, max_width, results_of

# Wider, or narrower for a model that has a longest row
_RESIZES = (lambda n: 2 * n + 9), (lambda n: (n + 1) // 2), (lambda n: n + 1)


class Output(NamedTuple):
    masked_axes: int  # How many axes after the batch's its mask covers
    free_axes: dict[int, Axes | None]  # Its other axes of time, with the input's that each follows
    lists_beams: bool = False  # Whether axis 1 lists alternatives, of which none is padding

    @property
    def is_sequence(self) -> bool:
        return bool(self.masked_axes or self.free_axes)


def run(feeder: Feeder, batch: Batch) -> tuple[Nest, dict[int, Tensor]]:
    """The model's outputs, made dense, and the masks of those that have one, by flat index."""
    with unchanged([feeder.model]):
        outputs = feeder(batch, training=False)
    flat, masks = tree.flatten(outputs), {}
    two_levels = _has_two_levels(feeder.signature)
    for index, y in enumerate(flat):
        if native.is_ragged(y):
            flat[index] = y.to_tensor()
            masks[index] = _lengths.mask_from_lengths(y.row_lengths(), *ops.shape(flat[index])[:2])
        elif (mask := get_mask(y)) is not None and len(mask.shape) > 1:
            whole = (two_levels and len(mask.shape) == 3) or masking.lists_alternatives(mask)
            masks[index] = mask if whole else masking.steps_of(mask)
    return tree.pack_sequence_as(outputs, flat), masks


def _has_two_levels(signature: ModelSignature) -> bool:
    return any(len(level) == 2 for level in signature.levels)


def describe(feeder: Feeder, batch: Batch) -> list[Output]:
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
        free = {a: None if n is None else levels[n] for a, n in y.free.items() if a > masked}
        lists_beams = masked == 2 and not _has_two_levels(feeder.signature)
        described.append(Output(masked, free, lists_beams))
    return described


def _trace(feeder: Feeder, batch: Batch, sizes: tuple[int, ...]) -> SizedOutputs:
    """Each output is followed by its mask, or by one without steps."""
    signature, rows = feeder.signature, len(batch.x[0])
    widths = dict(zip(signature.levels, sizes, strict=True))
    x = [
        keras.KerasTensor(
            (rows, *map(widths.get, each.levels), *part.shape[len(each.axes) + 1 :]), each.dtype
        )
        for part, each in zip(batch.x, signature.data, strict=True)
    ]
    lengths = [
        keras.KerasTensor((rows,) if len(level) == 1 else (rows, widths[level[:1]]), "int32")
        for level in signature.levels
    ]
    outputs, masks = compute_output_spec(
        lambda *flat: run(feeder, signature_batch(signature, flat)), *x, *lengths
    )
    none = keras.KerasTensor((rows,), "bool")
    pairs = [(y, masks.get(index, none)) for index, y in enumerate(tree.flatten(outputs))]
    return SizedOutputs(rows, list(sizes), [Spec.of(y, None) for y in tree.flatten(pairs)])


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
    rows: list[Nest] = []
    for index, row in enumerate(y):
        cuts = [slice(None)] * row.ndim
        for axis, level in output.free_axes.items():
            assert level is not None
            width, length = y.shape[axis], int(batch.lengths[level][index].max(initial=0))
            cuts[axis - 1] = (
                slice(length) if signature.side(level) == "right" else slice(width - length, width)
            )
        row = np.array(row[tuple(cuts)] if cuts else row, y.dtype)
        if not output.masked_axes or mask is None:
            rows.append(row)
        elif output.lists_beams:
            rows.append([_cut(*beam, left) for beam in zip(row, mask[index], strict=True)])
        else:
            rows.append(_cut(row, mask[index], left))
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
