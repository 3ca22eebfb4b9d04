"""Scores of shape `(batch, time)`, under a function that compares the entries of its last axis.

That axis is then time, so the function gives one value a row. With fillers at the padding that
add nothing to it, the value is that of the row alone.
"""

import math
from collections.abc import Callable
from typing import Any

from keras import losses, metrics, ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows
from keras_varlen._core.lengths import with_sizes
from keras_varlen._core.values import at_least_float32, to_tensor
from keras_varlen._keras import logits_of, with_logits
from keras_varlen.losses import _functions, _targets
from keras_varlen.losses._targets import Scores

_LOWEST = -1e30  # It is finite, as a label of zero multiplies it.


def cosine(y_true: Tensor, y_pred: Tensor, axis: int = -1) -> Tensor:
    """The function of `keras.metrics.CosineSimilarity`, which has no public name."""
    return -losses.cosine_similarity(y_true, y_pred, axis)


def _generalized(y_true: Tensor, y_pred: Tensor, q: float) -> Tensor:
    return losses.categorical_generalized_cross_entropy(native.argmax(y_true), y_pred, q)


# What fills the labels, and the predictions unless they are logits
_FILLERS: dict[Any, tuple[float, float]] = {
    losses.categorical_crossentropy: (0, 0),
    losses.categorical_focal_crossentropy: (0, 0),
    losses.categorical_hinge: (0, _LOWEST),
    losses.cosine_similarity: (0, 0),
    losses.kl_divergence: (0, 0),
    metrics.categorical_accuracy: (_LOWEST, _LOWEST),
    metrics.top_k_categorical_accuracy: (_LOWEST, _LOWEST),
    cosine: (0, 0),
    _generalized: (0, 0),
}
# The functions that take a position for each row, with their forms for one-hot labels
_DENSE_FORMS: dict[Any, Callable[..., Tensor]] = {
    getattr(module, name): dense
    for module, name, dense in (
        (losses, "sparse_categorical_crossentropy", losses.categorical_crossentropy),
        (losses, "sparse_categorical_focal_crossentropy", losses.categorical_focal_crossentropy),
        (losses, "categorical_generalized_cross_entropy", _generalized),
        (metrics, "sparse_categorical_accuracy", metrics.categorical_accuracy),
        (metrics, "sparse_top_k_categorical_accuracy", metrics.top_k_categorical_accuracy),
    )
    if hasattr(module, name)
}
# These go by the labels. With one for each step, they are binary.
_BY_LABELS = {
    _functions.crossentropy: losses.categorical_crossentropy,
    _functions.accuracy: metrics.categorical_accuracy,
}


def applies(function: Any, label_shape: tuple[int | None, ...]) -> bool:
    """Whether a function gives one value a row, for such labels and masked predictions."""
    if function in _FILLERS:
        return len(label_shape) == 2
    if function in _DENSE_FORMS:
        return tuple(label_shape[1:]) in ((), (1,))
    return function in _BY_LABELS and len(label_shape) == 1


def score(
    function: Any, options: dict[str, Any], y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any
) -> Scores | None:
    """The value of each row, or None if each step has one."""
    y_true = y_true if native.is_ragged(y_true) else to_tensor(y_true)
    features = tuple(y_pred.shape[len(mask.shape) :])
    fits = applies(function, tuple(y_true.shape)) and len(mask.shape) == 2
    if features and not (fits and features == (1,) and len(y_true.shape) == 2):  # Keras squeezes.
        return None
    if not fits and function not in (*_FILLERS, *_DENSE_FORMS):
        return None
    options = dict(options)
    if not fits or options.pop("axis", -1) not in (1, -1) or options.pop("from_sorted_ids", False):
        labels = "a position for each row" if function in _DENSE_FORMS else "labels of that shape"
        raise ValueError(
            f"{function.__name__!r} compares the steps of predictions that have no other axis. It "
            f"needs scores of shape (batch, time), axis=-1 and {labels}. Received predictions of "
            f"shape {tuple(y_pred.shape)} and labels of shape {tuple(y_true.shape)}."
        )

    steps, ignored = _targets.counted(mask, weights), options.pop("ignore_class", None)
    if function in _FILLERS:
        y_true = masking.fill(ops.cast(_targets.step_labels(y_true, mask), "float32"), mask)
        return Scores.of_rows(_of_rows(function, options, y_true, y_pred, steps), mask, steps)
    position = with_sizes(ops.reshape(y_true, (-1,)), ops.shape(mask)[:1], "`y_true`")
    position = ops.cast(position, "float32")
    if ignored is not None:
        mask, steps = (masking.fill(each, position != ignored) for each in (mask, steps))
    y_true, known = _one_hot(position, mask, steps)
    values = _of_rows((_DENSE_FORMS | _BY_LABELS)[function], options, y_true, y_pred, steps)
    return Scores.of_rows(masking.fill(values, known, math.nan), mask, steps)


def _one_hot(position: Tensor, mask: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """The labels, and the rows whose position exists. It counts valid steps, as in a row alone."""
    is_target = steps & (ops.cast(masking.rank(mask), "float32") == position[:, None])
    known = ops.any(is_target, axis=1) | ~ops.any(steps, axis=1)
    advice = "valid steps. A position counts those from 0, and must be at one that has a weight."
    problem = "is", position, "but the row has", masking.count(mask), advice
    return checked_rows(ops.cast(is_target, "float32"), known, "The position", *problem), known


def _of_rows(
    function: Any, options: dict[str, Any], y_true: Tensor, y_pred: Tensor, steps: Tensor
) -> Tensor:
    # A row without steps is computed as if it had only one, of ones.
    sizes, width = ops.shape(steps), max(options.get("k", 1), 2)
    steps = masking.never_empty(steps, width)
    first = ops.arange(ops.shape(steps)[1], dtype="int32") == 0
    read = steps | (first & ~ops.any(steps, axis=1, keepdims=True))

    def filled(x: Tensor, filler: float) -> Tensor:
        x = masking.never_empty(at_least_float32(ops.reshape(x, sizes)), width)
        return masking.fill(masking.fill(x, steps, 1), read, filler)

    if smoothing := options.pop("label_smoothing", 0):  # Keras would spread it over the width.
        count = ops.maximum(masking.crop(masking.count(steps), sizes[:1]), 1)[:, None]
        y_true = y_true * (1 - smoothing) + smoothing / ops.cast(count, "float32")
    for_labels, for_scores = _FILLERS[function]
    logits = logits_of(y_pred)
    y_pred = filled(y_pred, _LOWEST if options.get("from_logits") else for_scores)
    y_pred = with_logits(y_pred, None if logits is None else filled(logits, _LOWEST))
    y_true = ops.cast(filled(y_true, for_labels), y_pred.dtype)
    return masking.crop(function(y_true, y_pred, **options), sizes[:1])
