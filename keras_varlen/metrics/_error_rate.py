"""The word, character or phoneme error rate."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend import get_mask, in_symbolic_scope, native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import check_choice, check_integer, is_float, to_tensor
from keras_varlen._engine.labelling import ctc, ctc_search, edits
from keras_varlen.losses import _labels, _targets
from keras_varlen.losses._base import row_weights
from keras_varlen.metrics._base import Ratio, note_missing_mask


@keras.saving.register_keras_serializable("keras_varlen")
class ErrorRate(Ratio):
    """The edits that turn all predictions into their labels, over the length of all labels.

    An edit inserts, deletes or replaces a token. The labels have lengths of their own, in any
    form that `kv.losses.CTC` takes. While the labels hold no token at all, the result is the
    number of edits.

    Args:
        decode: How predictions become tokens. With None they are integer tokens already, such as
            a search returns, and of several beams the first counts. With `"ctc"` they are logits
            for `kv.decoding.ctc_greedy`. With `"argmax"` each step gives its likeliest token; a
            decoder under teacher forcing has then seen the right tokens before each one.
        blank: The class of the blank, for `"ctc"`.
        end_id: An id that ends a label or a prediction, and is not counted.
        padding_id: What pads the labels, and tokens without a mask, besides negative ids. It may
            be left out if there is an `end_id`, if CTC's blank is 0, or if labels have lengths.
        name: As in `keras.metrics.Metric`.
        dtype: As in `keras.metrics.Metric`.

    Examples:
        >>> metric = kv.metrics.ErrorRate(padding_id=0)
        >>> float(metric(np.array([[1, 2, 3, 4]]), np.array([[1, 3, 4, 0, 0]])))
        0.25
    """

    def __init__(
        self,
        decode: str | None = None,
        *,
        blank: int = 0,
        end_id: int | None = None,
        padding_id: int | None = None,
        name: str = "error_rate",
        dtype: Any = None,
    ) -> None:
        check_choice("decode", decode, (None, "ctc", "argmax"))
        for key, value in (
            ("blank", blank),
            ("end_id", end_id or 0),
            ("padding_id", padding_id or 0),
        ):
            check_integer(key, value)
        super().__init__(name, dtype)
        self.decode, self.blank, self.end_id, self.padding_id = decode, blank, end_id, padding_id
        self._direction = "down"  # Keras' callbacks read whether less is better from this.

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        if in_symbolic_scope():  # Keras' symbolic build drops the mask, and wants no values.
            return
        tokens, valid = self._predicted(y_pred)
        zero_is_blank = self.decode == "ctc" and not ctc.blank_index(self.blank, y_pred)
        if not (self._knows_ends or zero_is_blank or _labels.has_lengths(y_true)):
            raise _labels.unknown_padding(f"Metric {self.name!r}", "it has no `end_id`.")
        batch = ops.shape(tokens)[0]
        labels = _labels.read(y_true, batch, [self.padding_id, 0 if zero_is_blank else None])
        labels, lengths = self._before_end(*labels)
        errors = edits.distance(labels, lengths, *self._before_end(tokens, valid))
        weights = row_weights(sample_weight, None, self.dtype)
        self._add(masking.crop(errors, (batch,)), masking.crop(lengths, (batch,)), weights)

    @property
    def _knows_ends(self) -> bool:
        return self.end_id is not None or self.padding_id is not None

    def _predicted(self, y_pred: Any) -> tuple[Tensor, Tensor]:
        """The predicted ids, and which of them are tokens."""
        if self.decode is None:
            return self._given_tokens(y_pred)
        y_pred, mask = _targets.dense_predictions(None, y_pred)
        y_pred = to_tensor(y_pred)
        if len(y_pred.shape) != 3 or not is_float(y_pred.dtype):
            raise ValueError(
                f"With decode={self.decode!r}, metric {self.name!r} needs logits of shape (batch, "
                f"time, classes). Received {y_pred.dtype} of shape {tuple(y_pred.shape)}."
            )
        if mask is None:
            note_missing_mask(self.name, y_pred, self._unmasked)
        if self.decode == "argmax":
            return native.argmax(y_pred), masking.full_mask(y_pred) if mask is None else mask
        tokens, lengths, _ = ctc_search.search(y_pred, mask, self.blank, None)
        return tokens, masking.first_steps(lengths, ops.shape(tokens)[1])

    def _given_tokens(self, y_pred: Any) -> tuple[Tensor, Tensor]:
        if _labels.has_lengths(y_pred):
            return _labels.read(y_pred, None, [])
        mask, tokens = get_mask(y_pred), to_tensor(y_pred)
        if is_float(tokens.dtype) or len(tokens.shape) not in (2, 3):
            raise ValueError(
                f"Metric {self.name!r} needs integer tokens of shape (batch, width). Received "
                f"{tokens.dtype} of shape {tuple(tokens.shape)}. For logits, pass "
                "decode='ctc' or decode='argmax'."
            )
        if len(tokens.shape) == 3:
            tokens, mask = tokens[:, 0], None if mask is None else mask[:, 0]
        if mask is not None:
            return tokens, mask
        if not self._knows_ends:
            raise ValueError(
                f"Metric {self.name!r} received tokens without a mask, and has no `end_id` or "
                "`padding_id` by which to tell where a row ends."
            )
        return _labels.read(tokens, None, [self.padding_id if self.end_id is None else None])

    def _before_end(self, tokens: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        if self.end_id is not None:
            valid = valid & (masking.running_count(valid & ops.equal(tokens, self.end_id)) == 0)
        return _labels.to_front(tokens, valid)

    def result(self) -> Tensor:
        errors, tokens = ops.unstack(self.sums.value)
        return errors / native.where(tokens > 0, tokens, ops.ones_like(tokens))

    def get_config(self) -> dict[str, Any]:
        names = "decode", "blank", "end_id", "padding_id"
        return super().get_config() | {name: getattr(self, name) for name in names}
