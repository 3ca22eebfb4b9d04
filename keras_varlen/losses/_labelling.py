"""The losses of a whole row's labels: that of a CRF, and CTC.

CTC's labels have lengths of their own. `ErrorRate` reads them with the same functions.
"""

import math
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows, checked_steps
from keras_varlen._core.lengths import mask_from_lengths, with_sizes
from keras_varlen._core.values import check_choice, check_integer, sizes_agree, to_tensor
from keras_varlen._engine.labelling import ctc
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._keras import has_logits
from keras_varlen.layers._base import leave_xla_for_ragged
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
        labels, lengths, known = self._tokens(y_true, batch, blank, y_pred.shape[2])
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

    def _tokens(
        self, y_true: Any, batch: Any, blank: int, classes: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The labels padded on the right, their lengths, and the rows whose tokens are classes."""
        if blank and self.padding_id is None and not has_lengths(y_true):
            why = f"with blank={self.blank}, id 0 may be a token or padding."
            raise unknown_padding(f"Loss {self.name!r}", why)
        given, valid = read_labels(y_true, batch)
        padding_id = None if has_lengths(y_true) else self.padding_id or 0
        valid, in_place = without_padding(given, valid, padding_id)
        ids = ops.cast(masking.fill(given, valid), "int32")
        whole = ops.equal(ops.cast(ids, "float32"), ops.cast(given, "float32"))
        known = ~valid | (whole & (ids >= 0) & (ids < classes) & (ids != blank))
        problem = f"but a token is a class from 0 to {classes - 1} other than the blank, {blank}."
        ids = checked_steps(ids, known, "`y_true`", given, problem)
        return *tokens_to_front(ids, valid & known), in_place & ops.all(known, axis=1)

    def get_config(self) -> dict[str, Any]:
        options = {"blank": self.blank, "padding_id": self.padding_id, "too_long": self.too_long}
        return super().get_config() | options


def has_lengths(y_true: Any) -> bool:
    """Whether the labels are ragged, or the pair `(labels, lengths)` that `kv.pad` returns."""
    is_pair = isinstance(y_true, tuple) and len(y_true) == 2
    return native.is_ragged(y_true) or (is_pair and len(to_tensor(y_true[0]).shape) == 2)


def read_labels(y_true: Any, batch: Size) -> tuple[Tensor, Tensor]:
    """The labels `(batch, width)` as given, and which entries their lengths or signs allow."""
    lengths = None
    if native.is_ragged(y_true):
        leave_xla_for_ragged()
        y_true, lengths = native.to_dense(y_true), y_true.row_lengths()
    elif has_lengths(y_true):
        y_true, lengths = y_true
    labels = to_tensor(y_true)
    if len(labels.shape) != 2 or not sizes_agree(labels.shape, (batch,)):
        raise ValueError(
            "`y_true` must hold integer labels of shape (batch, label width), with a row for "
            f"each row of the predictions. Received shape {tuple(labels.shape)}."
        )
    labels = with_sizes(labels, (batch,), "`y_true`")
    if lengths is not None:
        return labels, mask_from_lengths(lengths, *ops.shape(labels))
    return labels, ops.greater_equal(labels, 0)


def without_padding(
    labels: Tensor, valid: Tensor, padding_id: int | None, name: str = "`y_true`"
) -> tuple[Tensor, Tensor]:
    """The entries of `valid` that are not `padding_id`, and the rows in which those come first.

    Padding before a token shows that its id is a token too, so it raises where anything can.
    Only a negative id may also pad on the left.
    """
    tokens = valid if padding_id is None else valid & ops.not_equal(labels, padding_id)
    seen = masking.running_count(tokens)
    is_after = seen == ops.expand_dims(masking.count(tokens), 1)
    in_place = tokens | is_after | (~valid & (seen == 0))
    problem = (
        "which marks padding, but tokens follow it. Check `blank` and `padding_id`, and pad with "
        "an id that is no token, such as -1."
    )
    return checked_steps(tokens, in_place, name, labels, problem), ops.all(in_place, axis=1)


def tokens_to_front(tokens: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The valid tokens as int32, padded on the right with zeros, and their number."""
    tokens = masking.never_empty(ops.cast(masking.fill(tokens, valid), "int32"))
    valid = masking.never_empty(valid)
    return native.take_steps(tokens, masking.valid_first(valid)), masking.count(valid)


def unknown_padding(taker: str, why: str) -> ValueError:
    return ValueError(
        f"{taker} cannot tell where a label ends: {why} Say what pads the labels with "
        "`padding_id`. If 0 is a token, use `padding_id=-1`, and pad with "
        "`kv.data.Batches(..., target_padding_value=-1)` or `kv.pad(labels, -1)`."
    )
