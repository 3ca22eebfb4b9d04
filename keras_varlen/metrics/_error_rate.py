"""The word, character or phoneme error rate."""

import math
from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native, staged
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows
from keras_varlen._core.values import check_choice, check_integer, is_float, to_tensor
from keras_varlen._engine.labelling import ctc
from keras_varlen._keras import get_mask, in_symbolic_scope
from keras_varlen._keras.subclassing import set_better
from keras_varlen.losses import _labelling, _targets
from keras_varlen.metrics._base import Ratio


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
            Tokens need a mask, an `end_id` or `padding_id=0`, or come as `(tokens, lengths)`.
        blank: The class of the blank, for `"ctc"`.
        end_id: An id that ends a label or a prediction, and is not counted. A row whose label
            holds only padding, without this id, is left out.
        padding_id: What pads the labels, besides negative ids. It may be left out if there is
            an `end_id`, if CTC's blank is 0, or if the labels come with lengths.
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
        check_integer("blank", blank)
        check_integer("end_id", end_id or 0)
        check_integer("padding_id", padding_id or 0)
        super().__init__(name, dtype)
        self.decode, self.blank, self.end_id, self.padding_id = decode, blank, end_id, padding_id
        set_better(self, "down")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        if in_symbolic_scope():  # Keras' symbolic build drops the mask, and wants no values.
            return
        tokens, valid, tokens_known = self._predicted(y_pred)
        batch, padding_id = ops.shape(tokens)[0], self.padding_id
        if padding_id is None and self.decode == "ctc" and not ctc.blank_index(self.blank, y_pred):
            padding_id = 0
        labels, is_label, counts, known = self._expected(y_true, batch, padding_id)
        labels, lengths = _labelling.tokens_to_front(labels, is_label)
        found = _labelling.tokens_to_front(tokens, self._before_end(tokens, valid))
        errors = _edit_distance(labels, lengths, *found)
        errors = ops.cast(masking.fill(masking.crop(errors, (batch,)), counts), self.dtype)
        errors = masking.fill(errors, known & tokens_known, math.nan)
        weights = _targets.row_weights(sample_weight, None, self.dtype)
        self._add(errors, masking.crop(lengths, (batch,)), weights=weights)

    def _expected(self, y_true: Any, batch: Size, padding_id: int | None) -> tuple[Tensor, ...]:
        """The labels, which entries are tokens, which rows count, and which rows could be read."""
        labels, given = _labelling.read_labels(y_true, batch)
        valid, every_row = self._before_end(labels, given), ops.ones((batch,), "bool")
        if _labelling.has_lengths(y_true):
            return labels, valid, every_row, every_row
        if self.end_id is None:
            if padding_id is None:
                raise _labelling.unknown_padding(f"Metric {self.name!r}", "it has no `end_id`.")
            valid, known = _labelling.without_padding(labels, valid, padding_id)
            return labels, valid, every_row, known

        # A label with nothing but padding, not even an end, belongs to a row that fills a batch.
        ended = ops.any(given & ~valid, axis=1)
        counts = ended | ops.any(valid & ops.not_equal(labels, padding_id or 0), axis=1)
        valid, known = _labelling.without_padding(labels, masking.fill(valid, counts), padding_id)
        if padding_id is None:
            has_end = ended | ~counts
            problem = f"lacks end_id={self.end_id}. Append that, or pass `padding_id`."
            valid, known = checked_rows(valid, has_end, "The label", problem), known & has_end
        return labels, valid, counts, known

    def _predicted(self, y_pred: Any) -> tuple[Tensor, Tensor, Any]:
        """The predicted ids, which of them are tokens, and which rows could be read."""
        if self.decode is None:
            return self._given_tokens(y_pred)
        y_pred, mask = self._find_mask(None, y_pred)
        if len(y_pred.shape) != 3 or not is_float(y_pred.dtype):
            raise ValueError(
                f"With decode={self.decode!r}, metric {self.name!r} needs logits of shape (batch, "
                f"time, classes). Received {y_pred.dtype} of shape {tuple(y_pred.shape)}."
            )
        if self.decode == "argmax":
            return native.argmax(y_pred), mask, True
        tokens, lengths, _ = ctc.search(y_pred, mask, self.blank, None)
        return tokens, masking.first_steps(lengths, ops.shape(tokens)[1]), True

    def _given_tokens(self, y_pred: Any) -> tuple[Tensor, Tensor, Any]:
        if _labelling.has_lengths(y_pred):
            return *_labelling.read_labels(y_pred, None), True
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
            return tokens, mask, True
        valid = ops.greater_equal(tokens, 0)
        if self.end_id is not None:
            return tokens, valid, True
        if self.padding_id != 0:  # A search pads with zeros, whatever pads the labels.
            raise ValueError(
                f"Metric {self.name!r} received tokens without a mask, and cannot tell whether "
                "zeros among them are padding. Pass the pair `(tokens, lengths)`, or attach a "
                "mask with `kv.layers.SequenceMask`."
            )
        return tokens, *_labelling.without_padding(tokens, valid, 0, "`y_pred`")

    def _before_end(self, tokens: Tensor, valid: Tensor) -> Tensor:
        if self.end_id is None:
            return valid
        return valid & (masking.running_count(valid & ops.equal(tokens, self.end_id)) == 0)

    def result(self) -> Tensor:
        errors, tokens = ops.unstack(self.sums.value)
        return errors / native.where(tokens > 0, tokens, ops.ones_like(tokens))

    def get_config(self) -> dict[str, Any]:
        names = "decode", "blank", "end_id", "padding_id"
        return super().get_config() | {name: getattr(self, name) for name in names}


@staged
def _edit_distance(a: Tensor, a_lengths: Tensor, b: Tensor, b_lengths: Tensor) -> Tensor:
    """The fewest insertions, deletions and substitutions, for int32 rows padded on the right.

    Entry `i` of diagonal `k` is the distance between `a[:i]` and `b[:k - i]`. It depends only
    on the two diagonals before, so the loop computes a whole diagonal at a time.
    """
    a, b = native.pad(a, [(0, 0), (1, 0)]), native.pad(b, [(0, 0), (1, 0)])
    i, ends = ops.arange(ops.shape(a)[1], dtype="int32"), a_lengths + b_lengths
    last = ops.max(masking.extend(ends, 1, 0))

    def earlier(diagonal: Tensor) -> Tensor:
        return ops.take(diagonal, ops.maximum(i - 1, 0), axis=1)

    def advance(k: Tensor, older: Tensor, old: Tensor, found: Tensor) -> tuple[Tensor, ...]:
        differs = a != ops.take(b, ops.clip(k - i, 0, ops.shape(b)[1] - 1), axis=1)
        new = ops.minimum(
            ops.minimum(old, earlier(old)) + 1, earlier(older) + ops.cast(differs, "int32")
        )
        new = native.where((i == 0) | (i >= k), k, new)  # One of the two prefixes is empty.
        here = native.take_steps(new, ops.expand_dims(a_lengths, 1))[:, 0]
        return k + 1, old, new, native.where(ends == k, here, found)

    start = ops.ones_like(last), *map(ops.zeros_like, (a, a, ends))
    return ops.while_loop(lambda k, *_: k <= last, advance, start)[3]
