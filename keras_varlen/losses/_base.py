"""What all our losses share: finding the mask, weighting, and a reduction over what is valid."""

import math
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import keep_mask_for_metrics, native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows
from keras_varlen._core.values import is_tensor, to_tensor
from keras_varlen._keras import in_symbolic_scope, running
from keras_varlen.losses import _targets
from keras_varlen.losses._targets import Scores
from keras_varlen.losses._unmasked import UnmaskedWarning, refuse_lost_mask


class MaskedLoss(keras.losses.Loss):
    """A loss on masked predictions. A subclass says in `_score` what each step or row costs."""

    _by_row = True  # Whether `_score` reads the mask itself, and gives one value a row

    def __init__(self, name: str | None, reduction: str | None, dtype: Any) -> None:
        super().__init__(name, reduction, dtype)
        self._unmasked = UnmaskedWarning("Loss")

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        y_pred, mask = _targets.dense_predictions(y_true, y_pred)
        if sample_weight is not None:
            _refuse_class_weight(y_pred, mask, sample_weight)
        if mask is None:
            refuse_lost_mask(self.name, y_pred)
            self._unmasked.consider(self.name, y_pred, is_sequence=self._by_row)
            return self._without_mask(y_true, y_pred, sample_weight)
        keep_mask_for_metrics(y_pred, mask)
        return self._reduce(self._score(y_true, y_pred, mask, sample_weight), sample_weight)

    def _score(self, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any) -> Scores:
        raise NotImplementedError

    def _without_mask(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        if in_symbolic_scope():  # Keras' symbolic build drops the mask, and wants no values.
            return ops.zeros((), self.dtype)
        y_pred = y_pred if is_tensor(y_pred) else to_tensor(y_pred)
        mask = _targets.all_steps(y_pred, self.name)
        keep_mask_for_metrics(y_pred, mask)
        return self._reduce(self._score(y_true, y_pred, mask, sample_weight), sample_weight)

    def _reduce(self, scores: Scores, sample_weight: Any) -> Tensor:
        values, valid = ops.cast(scores.values, self.dtype), scores.valid
        if len(values.shape) == 0:  # Keras neither weights nor reduces a pooled scalar.
            return values / native.sum_over_replicas(ops.ones_like(values))
        weights = weights_of(scores, sample_weight, self.dtype)
        has_steps = any(size != 1 for size in getattr(sample_weight, "shape", ())[1:2])
        if has_steps and len(valid.shape) == 1 and not running.weights_are_plain():
            weights = _refuse_scaled(weights)
        shape = ops.shape(values)
        # The NaN that stands for uneven weights must show in the loss, but not in the gradient.
        usable = ops.not_equal(weights, 0)
        usable = usable & ~ops.isnan(weights) if len(valid.shape) == 1 else usable
        weighted = masking.fill(values, usable) * masking.spread(weights, shape)
        if self.reduction in (None, "none"):
            return weighted
        if self.reduction == "sum":
            return ops.sum(weighted)
        counted = weights if self.reduction == "mean_with_sample_weight" else valid
        divisor = native.sum_over_replicas(
            ops.sum(ops.cast(masking.spread(counted, shape), self.dtype))
        )
        if (step := running.current.get()) and (sample_weight is None or step.weights.are_plain):
            step.count = divisor  # `evaluate` weighs this mean by it.
        return ops.divide_no_nan(ops.sum(weighted), divisor)


def weights_of(scores: Scores, sample_weight: Any, dtype: str) -> Tensor:
    """The weight of each step or row of `scores`, and zero where it does not count."""
    if len(scores.valid.shape) > 1:
        return _targets.step_weights(sample_weight, scores.valid, dtype)
    weights = row_weights(sample_weight, scores.steps, dtype)
    return ops.where(scores.valid, weights, 0)


def row_weights(sample_weight: Any, mask: Tensor | None, dtype: str) -> Tensor:
    """One weight a row. Weights for steps, as `Batches` makes them, repeat it and mark padding.

    With the `mask` of those steps, weights that differ within a row are an error.
    """
    if not native.is_ragged(sample_weight):
        sample_weight = to_tensor(1 if sample_weight is None else sample_weight)
        if tuple(sample_weight.shape[1:]) == (1,):
            return ops.cast(sample_weight[:, 0], dtype)
        if len(sample_weight.shape) < 2:
            return ops.cast(sample_weight, dtype)
    if mask is None:
        weights = (
            native.to_dense(sample_weight) if native.is_ragged(sample_weight) else sample_weight
        )
        return _largest(ops.cast(weights, dtype))
    weights = _targets.step_weights(sample_weight, mask, dtype)
    row = _largest(weights)
    uneven = masking.steps_of(mask & (weights != masking.to_rank(row, len(mask.shape))))
    even = ~ops.any(uneven, axis=1)
    problem = (
        "differs between its steps, but here a row has one value and so one weight. "
        "Give one weight a row, and no `class_weight`. If you gave neither, the predictions "
        "have lost their mask, and the weights mark their padding."
    )
    return masking.fill(checked_rows(row, even, "`sample_weight`", problem), even, math.nan)


def _largest(weights: Tensor) -> Tensor:
    padded = masking.extend(weights, masking.shortfall(ops.shape(weights)[1]))
    return ops.max(padded, axis=tuple(range(1, len(weights.shape))))


def _refuse_scaled(weights: Tensor) -> Tensor:
    """Batches that do not know their loss scale the weights of steps by their number of steps."""
    is_plain = (weights == 0) | (weights == 1)
    problem = (
        "is given for each step and is not 1, but this loss has one value a row. Give it one "
        "weight a row. If `Batches` or `bucket` made the weights, pass that `model=`."
    )
    checked = checked_rows(weights, is_plain | ops.isnan(weights), "`sample_weight`", problem)
    return masking.fill(checked, is_plain, math.nan)


def _refuse_class_weight(y_pred: Tensor, mask: Tensor | None, weights: Any) -> None:
    """Raises if Keras made the weights by taking a sequence of labels for one one-hot label."""
    shape = tuple(getattr(y_pred, "shape", ()))[:-1] if mask is None else tuple(mask.shape)
    unweighted = shape[len(getattr(weights, "shape", shape)) :]
    step = running.current.get()
    if step and step.weights.are_by_class and any(size != 1 for size in unweighted):
        raise ValueError(
            "With a label for each step, `fit(class_weight=...)` takes an argmax over time "
            "and weights each row by that position, not each step by its class. Use "
            "`kv.fit(..., class_weight=...)`, or a `sample_weight` for each step."
        )
