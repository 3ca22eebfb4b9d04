"""Weighs batches so that each row, or each step, counts once in an epoch.

A loss is a mean over one batch, so a step in a batch of short rows would count for more than one
in a batch of long rows. Each batch is therefore scaled by what its loss divides by, over what a
typical batch has. The mean of an epoch's losses is then the loss of one batch of all rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
from keras import tree

from keras_varlen import losses
from keras_varlen._backend.types import Nest
from keras_varlen._keras import compiled
from keras_varlen.data._layout import Axis, Layout, Parts, expand
from keras_varlen.data._model import is_ctc
from keras_varlen.data._table import Table
from keras_varlen.losses._base import MaskedLoss
from keras_varlen.losses._functions import OVERLAPS


@dataclass(frozen=True)
class Mean:
    """What a loss divides by. `"filled"` rows are those that have steps."""

    over: Literal["rows", "all rows", "filled", "steps", "weights", "nothing"]
    target: str | None = None  # None for the loss of a layer
    axis: Axis | None = None  # The one whose steps it counts
    ignored: int | None = None  # The class of labels that it leaves out

    def count(self, parts: Parts, layout: Layout, with_empty: bool = False) -> float:
        """How many of those a batch has. Only a mean over rows can include the empty ones."""
        if self.over == "nothing":
            return 1.0
        if self.over == "all rows":
            return len(parts.real)
        if self.target is None and self.axis is not None:
            return float(parts.steps[:, layout.axes.index(self.axis)].sum())
        units = {"rows": parts.real * 0 + 1 if with_empty else parts.real, "filled": parts.filled}
        if self.target is not None:
            units |= {"steps": parts.valid[self.target], "weights": parts.weights[self.target]}
        found = units[self.over]
        if self.target is not None and self.ignored is not None:
            kept = np.asarray(parts.y[self.target]) != self.ignored
            found = expand(found, kept.ndim) * kept
        return float(found.sum(dtype="float64"))


def means_of(table: Table, model: keras.Model | None) -> list[Mean]:
    """One for each flat target. Without a loss to read, the shape of the target says."""
    given = {} if model is None else compiled.losses_by_target(model, table.layout.targets)
    return [_mean(given.get(name), table, name) for name in table.layout.target_names]


def _mean(loss: Any, table: Table, name: str) -> Mean:
    layout, reduction = table.layout, getattr(loss, "reduction", "mean")
    inner = loss.loss if isinstance(loss, losses.Masked) else loss
    if reduction in ("sum", "none", None) or (isinstance(inner, OVERLAPS) and inner.axis is None):
        return Mean("nothing", name)
    is_ours, depth = isinstance(loss, MaskedLoss), layout.loss_depths[name]
    pools = is_ours and depth and isinstance(inner, OVERLAPS) and 1 in tree.flatten(inner.axis)
    if isinstance(loss, losses.Masked) and depth:  # It may compare the steps of each row.
        pools = pools or loss._has_row_values((None,) * (1 + depth) + table.columns[name].features)
    if (is_ours and loss._by_row) or pools or (loss is None and layout.depths[name] and not depth):
        return Mean("filled", name)
    ignored = compiled.ignored_class(loss)
    if reduction == "mean_with_sample_weight":
        return Mean("weights", name, ignored=ignored)
    if depth and not is_ctc(loss):
        return Mean("steps", name, (name, depth - 1), ignored)
    return Mean("rows", name, ignored=ignored)


def scaled_weights(
    parts: Parts, layout: Layout, typical: Mapping[Mean, float], factor: float
) -> Nest:
    """The `sample_weight` of a batch. `typical` has the mean of each target, in order."""

    def scaled(name: str, mean: Mean) -> np.ndarray:
        scale = mean.count(parts, layout, with_empty=True) / typical[mean]
        scale *= 1.0 if mean.over == "nothing" else factor
        # A loss for each row refuses scaled steps, as it cannot tell by what they were scaled.
        by_row = mean.over == "filled" and layout.loss_depths[name]
        if by_row and parts.row_weights[name] is not None:
            return expand(parts.row_weights[name], 2) * scale
        return parts.weights[name] * scale

    return tree.pack_sequence_as(layout.targets, list(map(scaled, layout.target_names, typical)))
