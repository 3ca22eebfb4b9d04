"""The F1 score of whole spans, such as named entities or words."""

import math
from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_ids
from keras_varlen._host.tags import SpanTags
from keras_varlen._keras import in_symbolic_scope
from keras_varlen._keras.subclassing import set_better
from keras_varlen.losses import _targets
from keras_varlen.metrics._base import Ratio


@keras.saving.register_keras_serializable("keras_varlen")
class SpanF1(Ratio):
    """The F1 score over all spans seen. A span is right if its start, end and type all are.

    Spans are read from BIO or BIOES tags as in the CoNLL evaluation and in `seqeval`'s default
    mode: an `I-` or `E-` tag that cannot continue a span begins one. The labels are integer tags
    `(batch, time)`. The predictions are such tags or a score for each tag, with a Keras mask.

    Args:
        tag_names: The names in the order of their ids, such as `["O", "B-PER", "I-PER"]`.
            Without types, as in `["B", "I"]`, all spans have the same type.
        name: As in `keras.metrics.Metric`.
        dtype: As in `keras.metrics.Metric`.

    Examples:
        >>> y_pred = kv.layers.SequenceMask()(np.array([[1, 2, 1, 0, 2]]), [4])
        >>> float(kv.metrics.SpanF1(["O", "B", "I"])(np.array([[1, 2, 1, 2, -1]]), y_pred))
        0.5
    """

    def __init__(self, tag_names: Iterable[str], name: str = "span_f1", dtype: Any = None) -> None:
        super().__init__(name, dtype)
        self.tag_names, self._roles, self._continues = SpanTags.read(tag_names)
        set_better(self, "up")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        if in_symbolic_scope():  # Keras' symbolic build drops the mask, and wants no values.
            return
        y_pred, mask = self._find_mask(y_true, y_pred)
        count = len(self.tag_names)
        if tuple(y_pred.shape[2:]) not in ((), (count,)):
            raise ValueError(
                f"Metric {self.name!r} has {count} tag names, so it needs tags (batch, time) or "
                f"scores (batch, time, {count}). Received shape {tuple(y_pred.shape)}."
            )
        y_true = ops.cast(_targets.step_labels(y_true, mask), "float32")
        weights = _targets.step_weights(sample_weight, mask, self.dtype)
        mask = _targets.counted(mask, sample_weight)
        y_true = masking.fill(y_true, mask)
        if len(y_true.shape) == 3:  # One-hot labels, or a column of tags
            y_true = y_true[..., 0] if y_true.shape[2] == 1 else native.argmax(y_true)
        y_pred = masking.fill(y_pred if len(y_pred.shape) == 2 else native.argmax(y_pred), mask)
        y_true, true_known = checked_ids(y_true, count, "`y_true`", "tags")
        y_pred, known = checked_ids(y_pred, count, "`y_pred`", "tags")

        order, valid = masking.valid_first(mask), masking.prefix_mask(mask)
        true, found = (self._marks(native.take_steps(y, order), valid) for y in (y_true, y_pred))
        # A true span was found if the marks agree at all of its steps.
        (starts, ends, _), differs = true, ops.any(ops.stack(true) != ops.stack(found), axis=0)
        so_far = masking.running_count(differs)
        before = native.take_steps(
            so_far - ops.cast(differs, "int32"), masking.valid_first(starts > 0)
        )
        through = native.take_steps(so_far, masking.valid_first(ends > 0))
        hits = masking.count(masking.prefix_mask(starts > 0) & (before == through))

        spans = ops.cast(masking.count(starts) + masking.count(found[0]), self.dtype)
        spans = masking.fill(spans, true_known & known, math.nan)
        self._add(2 * hits, spans, weights=_targets.row_weights(weights, mask, self.dtype))

    def _marks(self, tags: Tensor, valid: Tensor) -> list[Tensor]:
        """For tags padded on the right: whether a span starts, whether one ends, and its type."""
        types = [name[2:] for name in self.tag_names]
        table = [
            0 if role == "O" else types.index(own) + 1
            for role, own in zip(self._roles, types, strict=True)
        ]
        kind = masking.fill(ops.take(ops.array(table, "int32"), tags), valid)
        pairs = masking.previous(tags) * len(table) + tags
        goes_on = ops.take(ops.array(self._continues.ravel(), "int32"), pairs)
        goes_on = masking.fill(goes_on, valid & masking.previous(valid))
        inside = ops.minimum(kind, 1)
        return [inside - goes_on, inside - masking.extend(goes_on, 1)[:, 1:], kind]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"tag_names": list(self.tag_names)}
