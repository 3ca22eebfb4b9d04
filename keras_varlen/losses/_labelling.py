"""The losses of a whole row's labels: that of a CRF, and CTC."""

import math
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows, checked_steps
from keras_varlen._core.values import check_choice, check_integer
from keras_varlen._engine.labelling import ctc
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._keras import has_logits
from keras_varlen.losses import _labels
from keras_varlen.losses._base import MaskedLoss
from keras_varlen.losses._targets import Scores, on_valid_steps


@keras.saving.register_keras_serializable("keras_varlen", "CRFLoss")
class CRF(MaskedLoss):
    """Minus the log-probability that a `kv.layers.CRF` gives each row's tags.

    The predictions must be that layer's own output, in any of its modes. The labels are
    integer tags of shape `(batch, time)`, and may hold anything at padding. The default
    reduction is the mean over the rows that are not empty. A row has one weight, so weights
    for its steps must all be equal.

    A tag that is out of range or a path that the layer forbids raises. Under XLA, where nothing
    can, the loss is NaN for the first and infinite for the second.

    Args:
        reduction: As in `keras.losses.Loss`.
        name: As in `keras.losses.Loss`.
        dtype: As in `keras.losses.Loss`.

    Examples:
        >>> y_pred = kv.layers.CRF(2, use_kernel=False)(np.zeros((1, 4, 2)), valid_length=[3])
        >>> round(float(keras.ops.exp(kv.losses.CRF()(np.array([[0, 1, 1, -1]]), y_pred))))
        8
    """

    def __init__(
        self, reduction: str | None = "sum_over_batch_size", name: str = "crf", dtype: Any = None
    ) -> None:
        super().__init__(name, reduction, dtype)

    def _score(self, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any) -> Scores:
        chain = Chain.attached_to(y_pred)
        if chain is None:
            raise ValueError(
                f"Loss {self.name!r} needs the output of a `kv.layers.CRF` itself, which carries "
                "the layer's scores. End the model with that layer, outside any wrapper or "
                "`tf.function` of its own. The arrays from `predict` do not carry them."
            )
        if (seen := native.as_metrics_see(y_pred)) is not y_pred:
            chain.attach_to(seen)
        found = chain.log_likelihood(on_valid_steps(y_true, chain.mask, "y_true"), "y_true")
        problem = (
            "has a path of tags that the CRF forbids, so its loss is infinite. Correct the "
            "tags, or leave that transition out of `forbidden`."
        )
        found = checked_rows(found, found != -math.inf, "`y_true`", problem)
        return Scores.of_rows(-found, chain.mask, mask)


@keras.saving.register_keras_serializable("keras_varlen", "CTCLoss")
class CTC(MaskedLoss):
    """Minus the log-probability of each row's label, summed over its alignments to the steps.

    The predictions are logits `(batch, time, classes)`, whose Keras mask gives the valid steps.
    The labels have lengths of their own. They are a padded `(batch, label width)` array, a ragged
    tensor, or outside `fit` the pair `(labels, lengths)` that `kv.pad` returns. The default
    reduction is the mean over the rows that have steps, with no division by a label's length.

    Args:
        blank: The class of the blank. A negative one counts from the end.
        padding_id: What pads the labels, besides negative ids. It may be left out if the blank
            is 0, which then pads them, or if the labels come with lengths. Padding between two
            tokens is an error.
        too_long: What happens if a label needs more steps than its row has: one for each token,
            and one between equal neighbours. `"raise"` raises or, under XLA where nothing can,
            gives an infinite loss and no gradient for that row. `"skip"` leaves the row out.
        reduction: As in `keras.losses.Loss`.
        name: As in `keras.losses.Loss`.
        dtype: As in `keras.losses.Loss`.

    Examples:
        >>> logits = kv.layers.SequenceMask()(np.zeros((1, 5, 2)), [2])
        >>> loss = kv.losses.CTC(blank=-1)(kv.pad([[0]]), logits)
        >>> round(float(keras.ops.exp(-loss)), 2)  # Three of the four alignments
        0.75
    """

    def __init__(
        self,
        blank: int = 0,
        *,
        padding_id: int | None = None,
        too_long: str = "raise",
        reduction: str | None = "sum_over_batch_size",
        name: str = "ctc",
        dtype: Any = None,
    ) -> None:
        check_integer("blank", blank)
        check_integer("padding_id", 0 if padding_id is None else padding_id)
        check_choice("too_long", too_long, ("raise", "skip"))
        super().__init__(name, reduction, dtype)
        self.blank, self.too_long = int(blank), too_long
        self.padding_id = None if padding_id is None else int(padding_id)

    def __call__(self, y_true: Any, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        if has_logits(y_pred):
            raise ValueError(
                f"Loss {self.name!r} takes logits, but the predictions come from a softmax or a "
                "sigmoid. Leave that activation out."
            )
        return super().__call__(y_true, y_pred, sample_weight)

    def _score(self, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any) -> Scores:
        if len(mask.shape) > 2:
            raise ValueError(
                "`CTC` aligns labels along one axis, but the predictions have a mask of "
                f"two levels, of shape {tuple(mask.shape)}. Reduce the inner axis first."
            )
        blank, batch = ctc.blank_index(self.blank, y_pred), ops.shape(mask)[0]
        labels, lengths, known = self._read_labels(y_true, batch, blank, y_pred.shape[2])
        logits, valid = ctc.to_front(ops.cast(y_pred, self.dtype), mask)
        steps, needed = masking.count(valid), ctc.steps_needed(labels, lengths)
        fits = needed <= steps
        if self.too_long == "raise":
            advice = "steps. Stride less, drop such rows, or use `kv.losses.CTC(too_long='skip')`."
            problem = "needs", needed, "steps, but that row of the batch has", steps, advice
            lengths = checked_rows(lengths, fits | (steps == 0), "The label", *problem)
        values = ctc.loss(logits, steps, labels, masking.fill(lengths, fits), blank)
        values = masking.crop(masking.fill(values, fits, math.inf), (batch,))
        if self.too_long == "skip":
            mask = masking.fill(mask, masking.crop(fits, (batch,)))
        return Scores.of_rows(masking.fill(values, known, math.nan), mask)

    def _read_labels(
        self, y_true: Any, batch: Any, blank: int, classes: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The labels padded on the right, their lengths, and the rows whose tokens are classes."""
        if blank and self.padding_id is None and not _labels.has_lengths(y_true):
            why = f"with blank={self.blank}, id 0 may be a token or padding."
            raise _labels.unknown_padding(f"Loss {self.name!r}", why)
        given, valid = _labels.read(y_true, batch)
        padding_id = None if _labels.has_lengths(y_true) else self.padding_id or 0
        valid, in_place = _labels.without_padding(given, valid, padding_id)
        ids = ops.cast(masking.fill(given, valid), "int32")
        whole = ops.equal(ops.cast(ids, "float32"), ops.cast(given, "float32"))
        known = ~valid | (whole & (ids >= 0) & (ids < classes) & (ids != blank))
        problem = f"but a token is a class from 0 to {classes - 1} other than the blank, {blank}."
        ids = checked_steps(ids, known, "`y_true`", given, problem)
        return *_labels.to_front(ids, valid & known), in_place & ops.all(known, axis=1)

    def get_config(self) -> dict[str, Any]:
        options = {"blank": self.blank, "padding_id": self.padding_id, "too_long": self.too_long}
        return super().get_config() | options
