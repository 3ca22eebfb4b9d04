"""Weighs labels by their class, and batches so that each row or step counts once in an epoch.

A loss is a mean over one batch, so a step in a batch of short rows would count for more than one
in a batch of long rows. Each batch is therefore scaled by what its loss divides by, over what a
typical batch has. The mean of an epoch's losses is then the loss of one batch of all rows.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from keras import tree

from keras_varlen import losses
from keras_varlen._backend.types import Nest
from keras_varlen._keras import compiled
from keras_varlen.data._model import is_ctc
from keras_varlen.data._table import Axis, Parts, Table, product
from keras_varlen.losses._base import MaskedLoss
from keras_varlen.losses._functions import OVERLAPS

_ONE_HOT_TOLERANCE = 1e-2  # Smoothed labels in 16 bits sum to 1 no more closely.
_NO_CLASSES = (
    "`class_weight` needs one class for each row or step of {}, as a whole number or a one-hot "
    "vector. For other targets, pass `sample_weight`."
)


class Mean(NamedTuple):
    """What a loss divides by. `"filled"` rows are those that have steps."""

    over: Literal["rows", "all rows", "filled", "steps", "weights", "nothing"]
    target: str | None = None  # None for the loss of a layer
    axis: Axis | None = None  # The one whose steps it counts
    ignored: int | None = None  # The class of labels that it leaves out
    by_weight: bool = False  # Whether a filled row counts as much as its weight

    def units(self, parts: Parts, table: Table, with_empty: bool = False) -> float:
        """How many of those a batch has. Only a mean over rows can include the empty ones."""
        if self.over == "nothing":
            return 1.0
        if self.over == "all rows" or (self.over == "rows" and with_empty):
            found = np.ones_like(parts.real)
        elif self.by_weight and self.target is not None:
            weights = parts.weights[self.target]
            found = parts.filled * weights.max(tuple(range(1, weights.ndim)), initial=0)
        elif self.over in ("rows", "filled"):
            found = parts.real if self.over == "rows" else parts.filled
        elif self.target is None:
            found = parts.steps[:, table.axes.index(self.axis or ("", 0))]
        else:
            found = (parts.valid if self.over == "steps" else parts.weights)[self.target]
        if self.target is not None and self.ignored is not None:
            found = product(found, np.asarray(parts.y[self.target]) != self.ignored)
        return float(found.sum(dtype="float64"))


def means_of(table: Table, model: keras.Model | None) -> list[Mean]:
    """One for each flat target. Without a loss to read, the shape of the target says."""
    given = {} if model is None else compiled.losses_by_target(model, table.targets)
    return [_mean(given.get(name), table, name) for name in table.target_names]


def _mean(loss: Any, table: Table, name: str) -> Mean:
    target, reduction = table.fields[name], getattr(loss, "reduction", "mean")
    inner = loss.loss if isinstance(loss, losses.Masked) else loss
    if reduction in ("sum", "none", None) or (isinstance(inner, OVERLAPS) and inner.axis is None):
        return Mean("nothing", name)
    is_ours, depth = isinstance(loss, MaskedLoss), target.loss_depth
    pools = is_ours and depth and isinstance(inner, OVERLAPS) and 1 in tree.flatten(inner.axis)
    if isinstance(loss, losses.Masked) and depth:  # It may compare the steps of each row.
        pools = pools or loss._has_row_values((None,) * (1 + depth) + target.like.features)
    if (is_ours and loss._by_row) or pools or (loss is None and target.depth and not depth):
        return Mean("filled", name, by_weight=reduction == "mean_with_sample_weight")
    ignored = compiled.ignored_class(loss)
    if reduction == "mean_with_sample_weight":
        return Mean("weights", name, ignored=ignored)
    if depth and not is_ctc(loss):
        return Mean("steps", name, (name, depth - 1), ignored)
    return Mean("rows", name, ignored=ignored)


def class_tables(class_weight: Any, targets: Nest) -> dict[str, dict[int, float]]:
    """The weights of the classes, for each target that has some."""
    if class_weight is None:
        return {}
    if targets is None:
        raise ValueError("`class_weight` weighs targets, but there are none.")
    if isinstance(targets, str):
        return {targets: _class_table(class_weight, targets)}
    if isinstance(targets, Mapping):
        fits = isinstance(class_weight, Mapping) and set(class_weight) <= set(targets)
    else:
        fits = isinstance(class_weight, list | tuple) and len(class_weight) == len(targets)
    if not fits:
        raise ValueError(
            f"`class_weight` must be nested like {tree.flatten(targets)}, with a dict from "
            f"classes to weights, or None, for each. Received: {class_weight=}"
        )
    keys = class_weight if isinstance(targets, Mapping) else range(len(targets))
    found = (class_tables(class_weight[key], targets[key]) for key in keys)
    return {name: classes for each in found for name, classes in each.items()}


def _class_table(class_weight: Any, name: str) -> dict[int, float]:
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        if all(int(key) == float(key) for key, _ in class_weight.items()):
            return {int(key): float(value) for key, value in class_weight.items()}
    raise ValueError(
        f"`class_weight` of {name} must be a dict from integer classes to weights. "
        f"Received: {class_weight=}"
    )


def with_class_weights(parts: Parts, table: Table, class_weight: Any) -> Parts:
    """A batch whose weights are multiplied by those of its labels' classes."""
    weights = dict(parts.weights)
    for name, classes in class_tables(class_weight, table.targets).items():
        labels, target = np.asarray(parts.y[name]), table.fields[name]
        if labels.dtype.kind not in "biuf" or target.depth > target.loss_depth:
            raise ValueError(_NO_CLASSES.format(name))
        counts = parts.valid[name].reshape(labels.shape[: 1 + target.loss_depth]) > 0
        own = _by_class(labels[counts], classes, name)
        found = np.zeros((*counts.shape, *own.shape[1:]), "float32")
        found[counts] = own
        weights[name] = product(weights[name], found)
    return parts._replace(weights=weights)


def _by_class(labels: np.ndarray, classes: Mapping[int, float], name: str) -> np.ndarray:
    """The weight of each label. A class that `classes` lacks weighs 1."""
    if labels.ndim > 1 and (size := labels.shape[-1]) > 1:
        if outside := [key for key in classes if not 0 <= key < size]:
            raise ValueError(
                f"`class_weight` names the classes {outside}, but {name} holds vectors of "
                f"{size}, which are read as one-hot."
            )
        valid = (labels >= 0).all() and (abs(labels.sum(axis=-1) - 1) <= _ONE_HOT_TOLERANCE).all()
        ids = labels.argmax(axis=-1)
    else:
        valid, ids = (labels % 1 == 0).all(), labels[..., 0] if labels.ndim > 1 else labels
    if not valid:
        raise ValueError(_NO_CLASSES.format(name))
    found, index = np.unique(ids, return_inverse=True)
    weights = np.array([classes.get(int(each), 1) for each in found], "float32")
    return weights[index].reshape(ids.shape)
