"""Multi-head attention between padded batches."""

import contextlib
import functools
from typing import Any

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._keras.subclassing import CustomWindow, projections
from keras_varlen.layers import _inner
from keras_varlen.layers._base import SequenceLayer, with_mask


class MaskedAttention(SequenceLayer, CustomWindow):
    """Keeps padding out of one of Keras' two layers of attention with several heads."""

    time_behaviour = "global"

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
    ) -> Nest:
        options = {"return_attention_scores": return_attention_scores, "training": training}
        query, query_mask = self._masked_input(query, None, query_mask)
        (value, key), key_mask = self._masked_input(
            (value, value if key is None else key), None, (value_mask, key_mask)
        )
        limits = query_mask, key_mask, attention_mask, self._window
        if all(each is None for each in limits) and 0 not in (*query.shape[:2], value.shape[1]):
            return super().call(query, value, key, use_causal_mask=use_causal_mask, **options)
        if len(query.shape) != 3:
            if query_mask is not None or key_mask is not None:
                raise ValueError(
                    f"Layer {self.name!r} honours masks only for inputs of shape (batch, "
                    f"time, features). Received a query of shape {tuple(query.shape)}."
                )
            options.update(attention_mask=attention_mask, use_causal_mask=use_causal_mask)
            return super().call(query, value, key, **options)

        asking = masking.full_mask(query) if query_mask is None else query_mask
        offered = masking.full_mask(key) if key_mask is None else key_mask
        allowed = self._allowed(asking, offered, attention_mask, use_causal_mask)
        batch, _, queries, keys = ops.shape(allowed)
        inputs = [(query, asking), (value, offered), (key, offered)]
        extended = allowed
        for axis, size in ((0, batch), (2, queries), (3, keys)):
            extended = masking.extend(extended, masking.shortfall(size), axis)
        with contextlib.ExitStack() as stack:
            # Keras gives the activity regularizer to each projection.
            for layers, mask in zip(projections(self), (asking, offered), strict=True):
                for dense in layers:
                    stack.enter_context(_inner.counting(dense, masking.never_empty(mask)))
            results = super().call(
                *(masking.never_empty(masking.fill(x, mask)) for x, mask in inputs),
                attention_mask=extended,
                **options,
            )

        y, scores = results if return_attention_scores else (results, None)
        # On torch, older Keras drops the axes one by one, so the last must come first.
        y = masking.fill(masking.crop(y, (batch, queries)), ops.any(allowed, axis=(3, 1)))
        y = with_mask(y, query_mask)
        if scores is None:
            return y
        return y, ops.where(
            allowed, masking.crop(scores, (batch, scores.shape[1], queries, keys)), 0
        )

    def _allowed(self, asking: Tensor, offered: Tensor, given: Any, causal: bool) -> Tensor:
        """Which query may attend to which key: `(batch, 1 or heads, queries, keys)`."""
        queries, keys = (1, 3), (1, 2)  # The axes to add to the mask of each
        allowed = ops.expand_dims(asking, queries) & ops.expand_dims(offered, keys)
        # The distance from each key to each query counts valid steps only.
        distance = ops.expand_dims(masking.rank(asking), queries)
        distance = distance - ops.expand_dims(masking.rank(offered), keys)
        if causal:
            allowed = allowed & (distance >= 0)
        if self._window is not None:
            allowed = allowed & self._window_over(distance, self._window)
        if given is None:
            return allowed
        given = ops.cast(given, "bool")
        return allowed & (ops.expand_dims(given, 1) if len(given.shape) == 3 else given)

    @functools.cached_property
    def _window(self) -> int | None:
        return self.get_config().get("sliding_window")

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return keras.tree.flatten(outputs)[:1] if input_is_masked else []


@keras.saving.register_keras_serializable("keras_varlen")
class MultiHeadAttention(MaskedAttention, keras.layers.MultiHeadAttention):
    """`keras.layers.MultiHeadAttention` that never reads padding.

    Outputs and attention scores are zero at padded queries, and at queries that have no key to
    attend to. The output carries the query's mask, and the inputs keep their own masks.
    `use_causal_mask` and `sliding_window` count only the valid steps of a row.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((2, 5, 3)), [5, 2])
        >>> tuple(kv.layers.MultiHeadAttention(2, 4)(x, x).shape)
        (2, 5, 3)
    """
