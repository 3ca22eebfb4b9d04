"""What all our losses share: finding the mask, weighting, and a reduction over what is valid."""

import math
import weakref
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import keep_mask_for_metrics, native
from keras_varlen._backend.types import Shape, Tensor
from keras_varlen._core import lengths, masking
from keras_varlen._core.checks import checked_rows
from keras_varlen._core.values import is_tensor, sizes_agree, to_tensor
from keras_varlen._keras import get_mask, in_symbolic_scope, map_predictions, running, sublayers
from keras_varlen.layers._base import where_lost
from keras_varlen.losses._targets import Scores

# For each output of a model. Finding it takes a reading, and an eager loss asks at every step.
_lost_masks: weakref.WeakKeyDictionary[keras.Model, list[str | None]] = weakref.WeakKeyDictionary()


class MaskedLoss(keras.losses.Loss):
    """A loss on masked predictions. A subclass says in `_score` what each step or row costs."""

    _reads_mask = True  # It marks our losses and metrics.
    _by_row = True  # Whether `_score` reads the mask itself, and gives one value a row

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        if in_symbolic_scope() and get_mask(y_pred) is None:
            return ops.zeros((), self.dtype)  # Keras' build drops the mask, and wants no values.
        y_pred, mask = find_mask(self.name, y_true, y_pred, takes_vectors=not self._by_row)
        _refuse_class_weight(mask, sample_weight)
        if len(mask.shape) > 1:
            keep_mask_for_metrics(y_pred, mask)
        return self._reduce(self._score(y_true, y_pred, mask, sample_weight), sample_weight)

    def _score(self, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any) -> Scores:
        raise NotImplementedError

    def _reduce(self, scores: Scores, sample_weight: Any) -> Tensor:
        values, shape = ops.cast(scores.values, self.dtype), ops.shape(scores.values)
        if len(values.shape) == 0:  # Keras neither weights nor reduces a pooled scalar.
            return values / native.sum_over_replicas(ops.ones_like(values))
        weights = scores.weights(sample_weight, self.dtype)
        has_steps = any(size != 1 for size in getattr(sample_weight, "shape", ())[1:2])
        is_plain = sample_weight is None or running.weights_are_plain()
        if has_steps and scores.by_row and not is_plain:
            weights = _refuse_scaled(weights)
        # The NaN that stands for uneven weights must show in the loss, but not in the gradient.
        usable = ops.not_equal(weights, 0)
        usable = usable & ~ops.isnan(weights) if scores.by_row else usable
        weighted = masking.fill(values, usable) * masking.spread(weights, shape)
        if self.reduction in (None, "none"):
            return weighted
        if self.reduction == "sum":
            return ops.sum(weighted)
        counted = weights if self.reduction == "mean_with_sample_weight" else scores.valid
        count = ops.sum(ops.cast(masking.spread(counted, shape), self.dtype))
        divisor = native.sum_over_replicas(count)
        if (step := running.current.get()) and is_plain:
            step.count = divisor  # `evaluate` weighs this mean by it.
        return ops.divide_no_nan(ops.sum(weighted), divisor)


def _refuse_scaled(weights: Tensor) -> Tensor:
    """Batches that do not know their loss scale the weights of steps by their number of steps."""
    is_plain = (weights == 0) | (weights == 1)
    problem = (
        "is given for each step and is not 1, but this loss has one value a row. Give it one "
        "weight a row. If `Batches` or `bucket` made the weights, pass that `model=`."
    )
    checked = checked_rows(weights, is_plain | ops.isnan(weights), "`sample_weight`", problem)
    return masking.fill(checked, is_plain, math.nan)


def _refuse_class_weight(mask: Tensor, weights: Any) -> None:
    """Raises if Keras made the weights by taking a sequence of labels for one one-hot label."""
    unweighted = mask.shape[len(getattr(weights, "shape", mask.shape)) :]
    step = running.current.get()
    if step and step.weights.are_by_class and any(size != 1 for size in unweighted):
        raise ValueError(
            "With a label for each step, `fit(class_weight=...)` takes an argmax over time "
            "and weights each row by that position, not each step by its class. Use "
            "`kv.fit(..., class_weight=...)`, or a `sample_weight` for each step."
        )


def find_mask(
    name: str, y_true: Any, y_pred: Any, takes_vectors: bool = False
) -> tuple[Tensor, Tensor]:
    """The predictions, not ragged, and their checked mask.

    With `takes_vectors`, predictions that hold one vector a row need none, and all rows count.
    """
    mask = get_mask(y_pred)
    if native.is_ragged(y_pred):
        dense = map_predictions(lambda y: y.to_tensor(), y_pred)
        valid = lengths.mask_from_lengths(y_pred.row_lengths(), *ops.shape(dense)[:2])
        return dense, valid if mask is None else valid & mask.to_tensor()
    y_pred = y_pred if is_tensor(y_pred) else to_tensor(y_pred)
    if mask is None and native.is_ragged(y_true):  # The labels must then fill every step.
        return y_pred, masking.full_mask(y_pred)
    if mask is None:
        _require_vectors(name, tuple(y_pred.shape), takes_vectors)
        return y_pred, ops.ones(ops.shape(y_pred)[: 2 if len(y_pred.shape) > 2 else 1], "bool")
    is_nested = native.is_ragged(y_true) and native.is_ragged(y_true.values)
    # Nested labels show that an axis of one is a level.
    is_level = is_nested and tuple(mask.shape[2:]) == tuple(y_pred.shape[2:]) == (1,)
    mask = lengths.choose_mask(y_pred, None, None, mask, depth=2)
    return y_pred, ops.expand_dims(mask, 2) if is_level else mask


def _require_vectors(name: str, shape: Shape, takes_vectors: bool) -> None:
    """Raises unless predictions without a mask are known to have no steps."""
    step = running.current.get()
    if step and (lost := _where_lost(step.model, shape)):
        raise ValueError(
            f"{name!r} would count the padding: the mask of the predictions was {lost}."
        )
    if takes_vectors and (len(shape) == 1 or (step and _gives_vectors(step, shape))):
        return
    raise ValueError(
        f"{name!r} would count the padding: the predictions, of shape {shape}, have no mask. If "
        "the model makes none, start it with `kv.layers.SequenceMask` and give it the lengths, or "
        "give the unpadded rows to `kv.fit` or `kv.evaluate`. If an operation drops the mask, as "
        "`ops.log_softmax` or `+` inside a layer does, wrap that in `kv.layers.KeepMask`. If the "
        "predictions have no steps or no padding, use a stock loss or metric."
    )


def _where_lost(model: keras.Model, shape: Shape) -> str | None:
    """Where a model's graph drops the mask, if it does so for all its outputs of this shape."""
    outputs = getattr(model, "outputs", [])
    if model not in _lost_masks:
        _lost_masks[model] = list(map(where_lost, outputs))
    lost = [
        place
        for y, place in zip(outputs, _lost_masks[model], strict=False)
        if y.ndim == len(shape) and get_mask(y) is None and sizes_agree(y.shape[1:], shape[1:])
    ]
    return lost[0] if lost and all(lost) else None


def _gives_vectors(step: running.ModelStep, shape: Shape) -> bool:
    """Whether the running model shows that axis 1 of such predictions is not time."""
    if len(shape) != 2:  # Pooling with `keepdims=True` leaves a vector on an axis of one.
        return set(shape[1:-1]) == {1}
    if shape[1] is None:
        return False
    declared = [y.shape[1:] for y in getattr(step.model, "outputs", [])]
    given = {x.shape[1] for x in getattr(step.model, "inputs", []) if x.ndim > 1}
    if (None,) in declared or (given == {None} and shape[1:] in declared):  # Steps have no size.
        return shape[1:] in declared
    # An axis that is as wide as an input holds steps, unless a layer has that many units.
    widths = {x.shape[1] for x in tree.flatten(step.x) if len(getattr(x, "shape", ())) > 1}
    units = {getattr(layer, "units", 1) for layer in sublayers(step.model)}
    return step.has_our_weights or shape[1] not in widths - units
