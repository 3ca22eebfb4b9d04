"""Keras' own metrics, and losses, over the valid steps."""

from typing import Any

import keras

from keras_varlen import _backend, _keras, losses
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking as _masking
from keras_varlen._core import values as _values
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._keras import training as _training
from keras_varlen.losses import _base, _scoring, _targets, _unmasked
from keras_varlen.metrics._base import Ratio, note_missing_mask


@keras.saving.register_keras_serializable("keras_varlen", "MaskedMetric")
class Masked(keras.metrics.Metric):
    """Makes a metric see each valid step as one sample, whatever padded labels hold.

    The mask is that of the predictions. Without one, all steps count, and the metric
    gives one `kv.PaddingWarning`. With a mask of shape `(batch, time, inner)`, each valid
    inner step is a sample.

    Args:
        metric: A Keras metric: a name, a function or an object. A loss will do too,
            and gives the mean loss of a token however the data are batched.
            A function that takes `(y_true, y_pred, mask)`, as in
            `kv.losses.Masked`, or a CRF or CTC loss gives the mean of a row.
        name: By default the name given, or the metric's own.

    Examples:
        >>> metric = kv.metrics.Masked(keras.metrics.Precision())
        >>> y_pred = kv.layers.SequenceMask(1)(np.array([[[0.9], [0.8], [0.0]]]), [2])
        >>> float(metric(np.array([[1, 1, -1]]), y_pred))
        1.0
    """

    def __init__(self, metric: Any, name: str | None = None) -> None:
        inner = _as_metric(metric)
        super().__init__(
            name=name or (metric if isinstance(metric, str) else inner.name), dtype=inner.dtype
        )
        self.metric = inner
        self._is_accuracy = _training.wrapped_function(inner) is _accuracy
        self._unmasked = _unmasked.UnmaskedWarning("Metric")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        if isinstance(self.metric, Ratio):  # It reads the mask itself.
            self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)
            return
        ops = keras.ops
        y_pred, mask = _targets.dense_predictions(y_true, y_pred)
        y_pred = y_pred if ops.is_tensor(y_pred) else _values.to_tensor(y_pred)
        building = mask is None and _keras.in_symbolic_scope()
        if building:
            sample_weight = None  # Keras' symbolic build drops the mask, and wants no values.
        if mask is None:
            _unmasked.refuse_lost_mask(self.name, y_pred)
        if mask is None and len(y_pred.shape) < 3:
            self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)
            return
        if mask is None:
            note_missing_mask(self.name, y_pred, self._unmasked)
            mask = _stand_in_mask(y_true, y_pred) if building else _masking.full_mask(y_pred)
        y_true, y_pred = _targets.hide_padding(y_true, y_pred, mask)
        weights = _targets.step_weights(sample_weight, mask, "float32")

        def tokens(x: Tensor) -> Tensor:
            return ops.reshape(x, (-1, *ops.shape(x)[len(mask.shape) :]))

        y_true, y_pred, weights = tokens(y_true), tokens(y_pred), tokens(weights)
        if self._is_accuracy and y_pred.shape[-1] == 1 and "int" in _values.dtype_of(y_pred):
            # These are ids, such as a CRF's tags. Keras would take them for probabilities.
            y_true, y_pred = ops.ones_like(weights), ops.all(ops.equal(y_true, y_pred), axis=-1)
            y_true, y_pred = (ops.expand_dims(ops.cast(y, "float32"), -1) for y in (y_true, y_pred))
        if isinstance(self.metric, _BY_VALUE) and getattr(self.metric, "sparse_y_true", True):
            weights = _masking.spread(weights, ops.shape(y_true))
        before = [(variable, ops.copy(variable.value)) for variable in self.metric.variables]
        self.metric.update_state(y_true, y_pred, sample_weight=weights)
        if isinstance(self.metric, keras.metrics.R2Score):
            # Keras 3.15 counts samples of weight zero too.
            seen = next(value for v, value in before if v is self.metric.num_samples)
            self.metric.num_samples.assign(seen + ops.sum(ops.cast(weights != 0, seen.dtype)))
        # With no valid step to copy, the padding holds values that may give NaN.
        for variable, value in before:
            variable.assign(ops.where(ops.any(mask), variable.value, value))

    def result(self) -> Any:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {"metric": keras.saving.serialize_keras_object(self.metric), "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Masked":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("keras_varlen")
class Perplexity(Masked):
    """The exponential of the mean cross-entropy of a valid token.

    Args:
        from_logits: Whether the predictions are logits, not probabilities.

    Examples:
        >>> y_pred = kv.layers.SequenceMask()(np.full((1, 3, 4), 0.25), [2])
        >>> round(float(kv.metrics.Perplexity()(np.array([[0, 3, -1]]), y_pred)), 4)
        4.0
    """

    def __init__(self, from_logits: bool = False, name: str = "perplexity") -> None:
        mean = keras.metrics.MeanMetricWrapper(_targets.crossentropy, from_logits=from_logits)
        super().__init__(mean, name)
        self.from_logits = from_logits

    def result(self) -> Tensor:
        return keras.ops.exp(super().result())

    def get_config(self) -> dict[str, Any]:
        return {"from_logits": self.from_logits, "name": self.name}


def _stand_in_mask(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """A mask for Keras' symbolic build, where metrics such as `F1Score` make their variables.

    Those take only tokens of one axis, so predictions of four axes need two levels.
    """
    fits = len(y_true.shape) > 2 and _values.sizes_agree(y_true.shape[:3], y_pred.shape)
    rank = 3 if fits and len(y_pred.shape) == 4 else 2
    return keras.ops.ones(keras.ops.shape(y_pred)[:rank], "bool")


# These want a weight for each value of a token, not one for the token.
_BY_VALUE = (keras.metrics.IoU, keras.metrics.RootMeanSquaredError)


@keras.saving.register_keras_serializable("keras_varlen", "accuracy")
def _accuracy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    function = getattr(keras.metrics, f"{_targets.label_kind(y_true, y_pred)}_accuracy")
    return function(y_true, y_pred)


def _as_metric(identifier: Any) -> keras.metrics.Metric:
    if isinstance(identifier, keras.metrics.Metric):
        return identifier
    is_ctc = identifier in ("ctc", keras.losses.ctc) or isinstance(identifier, keras.losses.CTC)
    if is_ctc or _scoring.takes_mask(identifier):
        identifier = losses.Masked(identifier)
    if isinstance(identifier, _base.MaskedLoss) and identifier._by_row:
        return _RowMean(identifier)
    if isinstance(identifier, losses.Masked):
        identifier = identifier.loss
    if identifier in ("accuracy", "acc"):
        return keras.metrics.MeanMetricWrapper(_accuracy, name=identifier)
    overlaps = ("dice", "tversky", keras.losses.dice, keras.losses.tversky)
    if isinstance(identifier, keras.losses.Loss) or identifier in (*overlaps, "crossentropy", "ce"):
        return _LossMetric(_targets.as_loss(identifier))
    metric = keras.metrics.get(identifier)
    if isinstance(metric, keras.metrics.Metric):
        return metric
    return keras.metrics.MeanMetricWrapper(metric, name=_targets.name_of(identifier))


@keras.saving.register_keras_serializable("keras_varlen", "RowMean")
class _RowMean(Ratio):
    """The mean, over all rows seen, of a loss that has one value a row."""

    def __init__(self, loss: _base.MaskedLoss) -> None:
        super().__init__(loss.name, "float32")
        self.loss = loss

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        if _keras.in_symbolic_scope():  # Keras' symbolic build drops the mask.
            return
        y_pred, mask = _targets.dense_predictions(y_true, y_pred)
        y_pred = y_pred if _values.is_tensor(y_pred) else _values.to_tensor(y_pred)
        if mask is None:
            note_missing_mask(self.name, y_pred, self._unmasked)
            mask = _targets.all_steps(y_pred, self.name)
        if (chain := Chain.attached_to(y_pred)) is not None:
            Chain(*map(_backend.native.as_metrics_see, chain)).attach_to(y_pred)
        scores = self.loss._score(y_true, y_pred, mask)
        weights = _base.weights_of(scores, mask, sample_weight, self.dtype)
        self._add(_masking.fill(scores.values, scores.valid), scores.valid, weights)

    def result(self) -> Tensor:
        return keras.ops.divide_no_nan(*keras.ops.unstack(self.sums.value))

    def get_config(self) -> dict[str, Any]:
        return {"loss": keras.saving.serialize_keras_object(self.loss)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_RowMean":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("keras_varlen", "LossMetric")
class _LossMetric(keras.metrics.Metric):
    """A loss over all tokens seen, as if they had come in one batch."""

    def __init__(self, loss: keras.losses.Loss) -> None:
        if isinstance(loss, keras.losses.Circle):
            raise ValueError(f"{type(loss).__name__} has no value for each token.")
        super().__init__(name=loss.name, dtype="float32")
        self.loss = loss
        self._pools = isinstance(loss, _targets.OVERLAPS)
        if self._pools and loss.axis is not None:
            raise ValueError(f"As a metric, {loss.name!r} pools all tokens: use axis=None.")
        self.sums = self.add_variable(shape=(3 if self._pools else 2,), initializer="zeros")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        ops = keras.ops
        y_true, y_pred = ops.cast(y_true, self.dtype), ops.cast(y_pred, self.dtype)
        if self._pools:
            y_true = ops.reshape(y_true, ops.shape(y_pred))
            terms = [y_true * y_pred, (1 - y_true) * y_pred, y_true * (1 - y_pred)]
        else:
            values = self.loss.call(y_true, y_pred)
            counts = _keras.get_mask(values)  # From `ignore_class`
            counts = ops.ones_like(values) if counts is None else ops.cast(counts, self.dtype)
            terms = [values, counts]
        weights = ops.cast(1 if sample_weight is None else sample_weight, self.dtype)
        weights = ops.reshape(weights, (-1, *[1] * (len(terms[0].shape) - 1)))
        self.sums.assign_add(ops.stack([ops.sum(term * weights) for term in terms]))

    def result(self) -> Tensor:
        if not self._pools:
            return keras.ops.divide_no_nan(self.sums[0], self.sums[1])
        hits, extra, missed = keras.ops.unstack(self.sums.value)
        alpha, beta = getattr(self.loss, "alpha", 0.5), getattr(self.loss, "beta", 0.5)
        return 1 - keras.ops.divide_no_nan(hits, hits + alpha * extra + beta * missed)

    def get_config(self) -> dict[str, Any]:
        return {"loss": keras.saving.serialize_keras_object(self.loss)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_LossMetric":
        return cls(**keras.saving.deserialize_keras_object(config))
