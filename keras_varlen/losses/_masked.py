"""The wrapper that shows a loss only the valid steps."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import dtype_of, sizes_agree, to_tensor
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._keras import compiled, get_mask, map_predictions
from keras_varlen.losses import _functions, _last_axis, _targets
from keras_varlen.losses._base import MaskedLoss
from keras_varlen.losses._labelling import CTC
from keras_varlen.losses._targets import Scores


@keras.saving.register_keras_serializable("keras_varlen", "MaskedLoss")
class Masked(MaskedLoss):
    """Makes a loss see only the steps that the predictions' Keras mask marks as valid.

    Padded labels and weights may hold anything, as may labels whose weight is 0. Ragged ones
    go to the valid steps.
    The loss keeps its own reduction, in which a mean divides by the number of valid steps
    on all replicas. Predictions need a mask, unless the running model shows that they are one
    vector a row. With a `(batch, time, inner)` mask each inner step counts, and weights may be
    given for rows, steps or inner steps.

    A loss that takes `(y_true, y_pred)` must return a value for each step, except that `Dice`
    and `Tversky` pool the valid steps, and Keras' `CTC` becomes `kv.losses.CTC`.
    On scores of shape `(batch, time)`, a Keras loss that compares the entries of the last axis,
    as the categorical ones do, compares the valid steps and has one value a row. A sparse label
    is then a position among the row's valid steps.

    A loss that takes `(y_true, y_pred, mask)` returns one value a row. It receives the boolean
    mask, and zeros at the padding of both tensors. Empty rows are left out of the mean.

    Args:
        loss: A Keras loss: a name, a function or an object.
        name: By default the loss's own.
        per_step: For a loss that takes the mask, whether labels with more than one axis have
            an entry for each step. With False, they reach the loss as they were given. By default
            they have one if the loss pairs them with the steps.

    Examples:
        >>> y_pred = kv.layers.SequenceMask()(np.array([[[1.0], [3.0], [0.0]]]), [2])
        >>> float(kv.losses.Masked("mse")(np.array([[[1.0], [1.0], [np.nan]]]), y_pred))
        2.0
    """

    def __init__(self, loss: Any, name: str | None = None, *, per_step: bool | None = None) -> None:
        self.loss, self.per_step = _functions.as_loss(loss), per_step
        super().__init__(name or self.loss.name, self.loss.reduction, self.loss.dtype)
        own = CTC(dtype=self.dtype) if isinstance(self.loss, keras.losses.CTC) else self.loss
        self._ours = own if isinstance(own, MaskedLoss) else None
        self._by_row = self._ours._by_row if self._ours else _functions.takes_mask(own)
        if per_step is False and not self._by_row:
            raise ValueError(
                f"per_step=False needs a loss that takes `(y_true, y_pred, mask)`. {own.name!r} "
                "has no parameter `mask`."
            )
        if isinstance(own, keras.losses.Circle):
            raise ValueError(
                "`Circle` compares the rows of a batch, not steps. Pool each row, and use "
                "the loss without `Masked`."
            )

    def _has_row_values(self, label_shape: tuple[int | None, ...]) -> bool:
        """Whether masked predictions and a batch of such labels give one value a row."""
        return self._by_row or _last_axis.applies(_functions.of_loss(self.loss), label_shape)

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        if not self._by_row and getattr(Chain.attached_to(y_pred), "is_decoded", False):
            raise ValueError(
                f"Loss {self.name!r} received the best path of a CRF, which has no gradient. "
                "Train with `kv.losses.CRF()`, or give the layer output_mode='marginals'."
            )
        return super().__call__(y_true, y_pred, sample_weight)

    def _score(self, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any) -> Scores:
        if self._ours:
            return self._ours._score(y_true, y_pred, mask, weights)
        if dtype_of(y_pred) != self.dtype:
            y_pred = map_predictions(lambda y: ops.cast(y, self.dtype), y_pred)
        per_step = self.per_step
        if native.is_ragged(y_true) and per_step is not False:
            y_true, per_step = _targets.on_valid_steps(y_true, mask, "y_true"), True
        if not native.is_ragged(y_true):
            y_true = ops.cast(to_tensor(y_true), self.dtype)
        if self._by_row:
            return _each_row(self.loss, y_true, y_pred, mask, weights, per_step)
        if isinstance(self.loss, _functions.OVERLAPS):
            return _overlap(self.loss, y_true, y_pred, mask, weights)
        return _each_step(self.loss, y_true, y_pred, mask, weights)

    def get_config(self) -> dict[str, Any]:
        loss = keras.saving.serialize_keras_object(self.loss)
        return {"loss": loss, "name": self.name, "per_step": self.per_step}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Masked":
        return cls(**keras.saving.deserialize_keras_object(config))


def _each_step(loss: keras.Loss, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any) -> Scores:
    function, options = _functions.of_loss(loss), compiled.loss_options(loss)
    if rows := _last_axis.score(function, options, y_true, y_pred, mask, weights):
        return rows
    pair = _targets.hide_padding(y_true, y_pred, _targets.counted(mask, weights))
    values, axis, levels = loss.call(*pair), compiled.loss_axis(loss), len(mask.shape)
    if len(values.shape) < levels or (isinstance(axis, int) and axis % len(pair[1].shape) < levels):
        raise ValueError(
            f"`Masked` needs a value for each step, but {loss.name!r} reduces over time or rows, "
            "padding included. Have it reduce the last axis only. For one value a row, give it "
            "the parameters `(y_true, y_pred, mask)`."
        )
    if finding := _functions.mixing(loss, pair, mask):
        raise ValueError(
            f"`Masked` needs a value for each step alone, but padding can change {loss.name!r}: "
            f"{finding}. Give it the parameters `(y_true, y_pred, mask)`, "
            "and return one value a row."
        )
    if len(y_pred.shape) == levels > 1 and not _functions.is_known(function):
        _functions.require_elementwise(loss, loss.call, pair, mask)
    kept = get_mask(values)  # From `ignore_class`
    if kept is not None and weights is not None:  # The divisor goes by the labels as given.
        if (ignored := options.get("ignore_class")) is None:
            kept = get_mask(loss.call(*_targets.hide_padding(y_true, y_pred, mask)))
        else:
            kept = ops.reshape(y_true != ignored, ops.shape(kept))
    return Scores(values, mask if kept is None else mask & kept)


def _overlap(loss: keras.Loss, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any) -> Scores:
    """`Dice` and `Tversky` sum over some axes, to which zeros add nothing."""
    rank, levels = len(y_pred.shape), set(range(1, len(mask.shape)))
    axes = range(rank) if loss.axis is None else keras.tree.flatten(loss.axis)
    pooled = {axis % rank for axis in axes}
    if 0 in pooled and len(pooled) < rank:
        raise ValueError(f"`Masked` cannot pool rows along axis={loss.axis}. Use axis=None.")
    if 1 in pooled and not levels <= pooled:
        raise ValueError(f"`Masked` cannot pool steps but not inner steps, along axis={loss.axis}.")
    steps = _targets.counted(mask, weights)
    pair = _targets.hide_padding(y_true, y_pred, steps)
    values = loss.call(*(masking.fill(y, steps) for y in pair))
    if 1 in levels & pooled:
        return Scores.of_rows(values, mask)
    return Scores(values, masking.steps_of(mask) if levels & pooled else mask)


def _each_row(
    loss: keras.Loss, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any, per_step: bool | None
) -> Scores:
    """A user's loss that reads the mask itself."""
    steps, aligned = mask, per_step is not False and len(y_true.shape) > 1
    if aligned and per_step is None:
        aligned = _functions.follows_steps(loss, y_true, y_pred, mask)
    if aligned:
        steps = _targets.counted(mask, weights)
        advice = "If they do not follow the steps, pass per_step=False."
        y_true = masking.fill(_targets.step_labels(y_true, mask, advice), steps)
    elif weights is not None and not native.is_ragged(y_true):
        rows = ops.not_equal(_targets.row_weights(weights, None, "float32"), 0)
        y_true, steps = masking.fill(y_true, rows), masking.fill(mask, rows)
    y_pred = map_predictions(lambda y: masking.fill(y, steps), y_pred)
    values = _functions.callable_of(loss)(y_true, y_pred, mask=steps)
    values = values[:, 0] if tuple(values.shape[1:]) == (1,) else values
    if len(values.shape) != 1 or not sizes_agree(values.shape, mask.shape):
        raise ValueError(
            f"{loss.name!r} takes the mask, so it must return one value a row, of shape "
            f"(batch,). Received shape {tuple(values.shape)}. For a value at each step, leave "
            "out the parameter `mask`."
        )
    return Scores.of_rows(values, mask, steps if aligned else None)
