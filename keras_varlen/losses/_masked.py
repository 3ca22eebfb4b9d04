"""The wrapper that shows a loss only the valid steps."""

from typing import Any

import keras

from keras_varlen._backend import get_mask, in_symbolic_scope, map_predictions, native, training
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import dtype_of, to_tensor
from keras_varlen.losses import _targets
from keras_varlen.losses._ragged import on_valid_steps
from keras_varlen.losses._unmasked import UnmaskedWarning


@keras.saving.register_keras_serializable("keras_varlen", "MaskedLoss")
class Masked(keras.losses.Loss):
    """Makes a loss see only the steps that the predictions' Keras mask marks as valid.

    Padded labels and weights may hold anything, and ragged ones go to the valid steps.
    The loss keeps its own reduction, in which a mean divides by the number of valid steps
    on all replicas. Predictions without a mask count in full, and give one
    `kv.PaddingWarning` if they have steps. With a `(batch, time, inner)` mask each inner
    step counts, and weights may be given for rows, steps or inner steps.

    `Dice` and `Tversky` pool the valid steps, and `CTC` takes its input lengths from
    the mask. Any other loss must return a value for each step.

    Args:
        loss: A Keras loss: a name, a function or an object.

    Examples:
        >>> y_pred = kv.layers.SequenceMask()(np.array([[[1.0], [3.0], [0.0]]]), [2])
        >>> float(kv.losses.Masked("mse")(np.array([[[1.0], [1.0], [np.nan]]]), y_pred))
        2.0
    """

    def __init__(self, loss: Any, name: str | None = None) -> None:
        self.loss = _targets.as_loss(loss)
        if isinstance(self.loss, keras.losses.Circle):
            raise ValueError(
                "`Circle` compares the rows of a batch, not steps. Pool each row, and use "
                "the loss without `Masked`."
            )
        super().__init__(name or self.loss.name, self.loss.reduction, self.loss.dtype)
        self._unmasked = UnmaskedWarning("Loss")

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        y_pred, mask = _targets.dense_predictions(y_true, y_pred)
        if sample_weight is not None:
            _refuse_class_weight(y_pred, mask, sample_weight)
        if mask is None:
            self._unmasked.consider(self.name, y_pred)
            if len(getattr(y_pred, "shape", ())) > 2:
                native.keep_mask_for_metrics(y_pred, masking.full_mask(y_pred))
            return self.loss(y_true, y_pred, self._aligned(y_true, y_pred, sample_weight))
        native.keep_mask_for_metrics(y_pred, mask)
        values, valid = self._values(y_true, y_pred, mask)
        if len(values.shape) == 0:  # Keras neither weights nor reduces a pooled scalar.
            return values / native.sum_over_replicas(keras.ops.ones_like(values))
        return self._reduce(values, valid, sample_weight)

    def _aligned(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
        """The weights for predictions without a mask, which Keras would align from the right."""
        if sample_weight is None or in_symbolic_scope():
            return None  # Keras' symbolic build drops the mask, and wants no values.
        if not hasattr(y_pred, "shape"):
            return sample_weight
        weights = to_tensor(sample_weight)
        if not 0 < len(weights.shape) < len(y_pred.shape) - 1:
            return sample_weight
        pair = (keras.ops.cast(to_tensor(y), self.dtype) for y in (y_true, y_pred))
        return masking.to_rank(weights, len(self.loss.call(*pair).shape))

    def _values(self, y_true: Any, y_pred: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The unreduced loss, and which of its steps or rows count."""
        if native.is_ragged(y_true) and isinstance(self.loss, keras.losses.CTC):
            y_true = y_true.to_tensor()  # These labels have lengths of their own.
        y_true = keras.ops.cast(on_valid_steps(y_true, mask, "y_true"), self.dtype)
        if dtype_of(y_pred) != self.dtype:
            y_pred = map_predictions(lambda y: keras.ops.cast(y, self.dtype), y_pred)
        rows = keras.ops.any(masking.steps_of(mask), axis=1)
        levels = set(range(1, len(mask.shape)))  # Time, and the inner axis if there is one
        if isinstance(self.loss, keras.losses.CTC):
            if len(levels) > 1:
                raise ValueError(
                    "`CTC` aligns labels along one axis, but the predictions have a mask of "
                    f"two levels, of shape {tuple(mask.shape)}. Reduce the inner axis first."
                )
            logits = native.take_steps(masking.fill(y_pred, mask), masking.valid_first(mask))
            labels = keras.ops.cast(keras.ops.where(y_true > 0, y_true, 0), "int32")
            lengths = masking.count(labels > 0), masking.count(mask)
            return keras.ops.ctc_loss(labels, logits, *lengths), rows

        rank, axes = len(y_pred.shape), getattr(self.loss, "axis", None)
        y_true, y_pred = _targets.hide_padding(y_true, y_pred, mask)
        if isinstance(self.loss, _targets.OVERLAPS):
            pooled = {a % rank for a in (range(rank) if axes is None else keras.tree.flatten(axes))}
            if 0 in pooled and len(pooled) < rank:
                raise ValueError(f"`Masked` cannot pool rows along axis={axes}. Use axis=None.")
            if 1 in pooled and not levels <= pooled:
                raise ValueError(
                    f"`Masked` cannot pool steps but not inner steps, along axis={axes}."
                )
            values = self.loss.call(masking.fill(y_true, mask), masking.fill(y_pred, mask))
            if 1 in pooled:
                return values, rows
            return values, masking.steps_of(mask) if levels & pooled else mask

        values = self.loss.call(y_true, y_pred)
        axis = training.loss_axis(self.loss)
        along_time = rank > len(mask.shape) and isinstance(axis, int) and axis % rank in levels
        if len(values.shape) < len(mask.shape) or along_time:
            raise ValueError(
                f"`Masked` needs a value for each step, but {self.loss.name!r} reduces over "
                "time. Have it reduce the last axis only."
            )
        ignored = get_mask(values)  # From `ignore_class`
        return values, mask if ignored is None else mask & ignored

    def _reduce(self, values: Tensor, valid: Tensor, sample_weight: Any) -> Tensor:
        ops = keras.ops
        if len(valid.shape) > 1:
            weights = _targets.step_weights(sample_weight, valid, self.dtype)
        else:
            given = to_tensor(1 if sample_weight is None else sample_weight)
            if len(given.shape) > 1:  # The weights of steps mark padding, or repeat the row's.
                given = ops.max(given, axis=tuple(range(1, len(given.shape))))
            weights = ops.where(valid, ops.cast(given, self.dtype), 0)

        shape = ops.shape(values)
        weighted = masking.fill(values, valid) * masking.spread(weights, shape)
        if self.reduction in (None, "none"):
            return weighted
        if self.reduction == "sum":
            return ops.sum(weighted)
        counted = weights if self.reduction == "mean_with_sample_weight" else valid
        divisor = native.sum_over_replicas(
            ops.sum(ops.cast(masking.spread(counted, shape), self.dtype))
        )
        return ops.divide_no_nan(ops.sum(weighted), divisor)

    def get_config(self) -> dict[str, Any]:
        return {"loss": keras.saving.serialize_keras_object(self.loss), "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Masked":
        return cls(keras.saving.deserialize_keras_object(config["loss"]), config["name"])


def _refuse_class_weight(y_pred: Tensor, mask: Tensor | None, weights: Any) -> None:
    """Raises if Keras made the weights by taking a sequence of labels for one one-hot label."""
    shape = tuple(getattr(y_pred, "shape", ()))[:-1] if mask is None else tuple(mask.shape)
    unweighted = shape[len(getattr(weights, "shape", shape)) :]
    if any(size != 1 for size in unweighted) and training.weights_come_from_class_weight():
        raise ValueError(
            "With a label for each step, `fit(class_weight=...)` takes an argmax over time "
            "and weights each row by that position, not each step by its class. Use "
            "`kv.data.Batches(..., class_weight=...)`, or a `sample_weight` for each step, "
            "with a new model: a failed `fit` may leave this one half built."
        )
