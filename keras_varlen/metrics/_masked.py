"""Keras' own metrics, and losses, over the valid steps."""

import functools
import math
from typing import Any

import keras
from keras import ops

from keras_varlen import _backend, _keras, losses
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking as _masking
from keras_varlen._core import values as _values
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._keras import compiled
from keras_varlen.losses import _base, _functions, _last_axis, _scoring, _targets, _unmasked
from keras_varlen.losses._ragged import on_valid_steps
from keras_varlen.metrics._base import Ratio, note_missing_mask
from keras_varlen.metrics._error_rate import ErrorRate


@keras.saving.register_keras_serializable("keras_varlen", "MaskedMetric")
class Masked(keras.metrics.Metric):
    """Makes a metric see each valid step as one sample, whatever padded labels hold.

    The mask is that of the predictions. Without one, all steps count, and the metric
    gives one `kv.PaddingWarning`. With a mask of shape `(batch, time, inner)`, each valid
    inner step is a sample. A step whose weight is 0 is left out, whatever its label holds.

    On scores of shape `(batch, time)`, a metric that compares the entries of the last axis, such
    as a categorical accuracy, compares the valid steps, and each row is a sample.

    Args:
        metric: A Keras metric: a name, a function or an object. A loss will do too,
            and gives the mean loss of a token however the data are batched.
            A function that takes `(y_true, y_pred, mask)`, as in
            `kv.losses.Masked`, or a CRF or CTC loss gives the mean of a row.
        name: By default the name given, or the metric's own.
        ignore_class: A label whose steps do not count. By default that of the compiled loss.

    Examples:
        >>> metric = kv.metrics.Masked(keras.metrics.Precision())
        >>> y_pred = kv.layers.SequenceMask(1)(np.array([[[0.9], [0.8], [0.0]]]), [2])
        >>> float(metric(np.array([[1, 1, -1]]), y_pred))
        1.0
    """

    _ignored_by_loss: int | None = None  # The ledger sets it.

    def __init__(
        self, metric: Any, name: str | None = None, ignore_class: int | None = None
    ) -> None:
        inner = _as_metric(metric)
        by_row = isinstance(inner, ErrorRate) or (isinstance(inner, _RowMean) and inner.is_labeller)
        if ignore_class is not None:
            _values.check_integer("ignore_class", ignore_class)
            if by_row:
                raise ValueError(f"{inner.name!r} scores whole rows, and takes no `ignore_class`.")
        super().__init__(
            name=name or (metric if isinstance(metric, str) else inner.name), dtype=inner.dtype
        )
        self.metric, self._scores_rows = inner, by_row
        self.ignore_class = None if ignore_class is None else int(ignore_class)
        self._unmasked = _unmasked.UnmaskedWarning("Metric")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        ignored = self._ignored_by_loss if self.ignore_class is None else self.ignore_class
        ignored = None if self._scores_rows else ignored
        if isinstance(self.metric, Ratio) and ignored is None:  # It reads the mask.
            self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)
            return
        given = y_pred
        y_pred, mask = _targets.dense_predictions(y_true, y_pred)
        y_pred = y_pred if ops.is_tensor(y_pred) else _values.to_tensor(y_pred)
        building = mask is None and _keras.in_symbolic_scope()
        if building:
            sample_weight = None  # Keras' symbolic build drops the mask, and wants no values.
        elif ignored is not None:
            sample_weight = self._without_ignored(ignored, y_true, y_pred, mask, sample_weight)
        if isinstance(self.metric, Ratio):
            self.metric.update_state(y_true, given, sample_weight=sample_weight)
            return
        if mask is None:
            _unmasked.refuse_lost_mask(self.name, y_pred)
        if mask is None and len(y_pred.shape) < 3:
            if sample_weight is not None and hasattr(y_true, "shape"):
                y_true, sample_weight = map(_values.to_tensor, (y_true, sample_weight))
                kept = _targets.weighted_labels(y_true, sample_weight)
                y_true = y_true if kept is None else _targets.hide_labels(y_true, kept)
            self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)
            return
        if mask is None:
            note_missing_mask(self.name, y_pred, self._unmasked)
            mask = _stand_in_mask(y_true, y_pred) if building else _masking.full_mask(y_pred)
        rows = _last_axis.score(*_function_of(self.metric), y_true, y_pred, mask, sample_weight)
        if rows is None:
            self._add_steps(y_true, y_pred, mask, sample_weight)
        else:
            self._add_rows(rows, _base.weights_of(rows, sample_weight, self.dtype))

    def _without_ignored(
        self, ignored: int, y_true: Any, y_pred: Tensor, mask: Tensor | None, sample_weight: Any
    ) -> Tensor:
        """The weights, with 0 where the label is `ignored`."""
        labels = (
            _values.to_tensor(y_true) if mask is None else on_valid_steps(y_true, mask, "y_true")
        )
        rank = max(len(y_pred.shape) - 1, 1 if mask is None else len(mask.shape))
        if len(labels.shape) > 1 and labels.shape[-1] == 1:
            labels = ops.squeeze(labels, -1)
        if len(labels.shape) > rank:
            raise ValueError(
                f"With `ignore_class`, metric {self.name!r} needs labels that are classes, not "
                f"vectors. Received shape {tuple(labels.shape)}."
            )
        kept = ops.not_equal(ops.cast(labels, "float32"), ignored)
        if mask is not None and sample_weight is not None:
            sample_weight = on_valid_steps(sample_weight, mask, "sample_weight")
        return _targets.step_weights(sample_weight, kept, "float32")

    def _add_rows(self, rows: _targets.Scores, weights: Tensor) -> None:
        values = _masking.fill(ops.cast(rows.values, self.dtype), ops.not_equal(weights, 0))
        if isinstance(self.metric, _LossMetric):
            self.metric.sums.assign_add(ops.stack([ops.sum(values * weights), ops.sum(weights)]))
        elif type(self.metric).update_state is keras.metrics.MeanMetricWrapper.update_state:
            keras.metrics.Mean.update_state(self.metric, values, weights)
        else:
            raise ValueError(
                f"Metric {self.name!r} compares the steps of a row, and its own `update_state` "
                "would see the padding. Use a function of `(y_true, y_pred, mask)`."
            )

    def _add_steps(self, y_true: Any, y_pred: Tensor, mask: Tensor, sample_weight: Any) -> None:
        function, options = _function_of(self.metric)
        lacks_features = len(y_pred.shape) == len(mask.shape)
        y_true = on_valid_steps(y_true, mask, "y_true")
        weights = _targets.step_weights(sample_weight, mask, "float32")
        mask = _targets.counted(mask, sample_weight)
        y_true, y_pred = _targets.hide_padding(y_true, y_pred, mask)
        if lacks_features and function is not None and not _functions.is_known(function):
            is_loss = isinstance(self.metric, _LossMetric)
            call = self.metric.loss.call if is_loss else functools.partial(function, **options)
            _functions.require_elementwise(self, call, (y_true, y_pred), mask)

        def tokens(x: Tensor) -> Tensor:
            return ops.reshape(x, (-1, *ops.shape(x)[len(mask.shape) :]))

        y_true, y_pred, weights = tokens(y_true), tokens(y_pred), tokens(weights)
        if (
            function is _targets.accuracy
            and y_pred.shape[-1] == 1
            and "int" in _values.dtype_of(y_pred)
        ):
            # These are ids, such as a CRF's tags. Keras would take them for probabilities.
            y_true, y_pred = ops.ones_like(weights), ops.all(ops.equal(y_true, y_pred), axis=-1)
            y_true, y_pred = (ops.expand_dims(ops.cast(y, "float32"), -1) for y in (y_true, y_pred))
        if isinstance(self.metric, _BY_VALUE) and getattr(self.metric, "sparse_y_true", True):
            weights = _masking.spread(weights, ops.shape(y_true))
        before = [(variable, ops.copy(variable.value)) for variable in self.metric.variables]
        self.metric.update_state(y_true, y_pred, sample_weight=weights)
        if isinstance(self.metric, keras.metrics.R2Score):
            # Up to Keras 3.15 it counts each value, and those of weight zero too.
            seen = next(value for v, value in before if v is self.metric.num_samples)
            each = math.prod(ops.shape(y_true)[1:]) if _R2_COUNTS_VALUES else 1
            count = ops.sum(ops.cast(mask, "int32")) * each
            self.metric.num_samples.assign(seen + ops.cast(count, seen.dtype))
        # With no valid step to copy, the padding holds values that may give NaN.
        for variable, value in before:
            variable.assign(ops.where(ops.any(mask), variable.value, value))

    def result(self) -> Any:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        metric = keras.saving.serialize_keras_object(self.metric)
        return {"metric": metric, "name": self.name, "ignore_class": self.ignore_class}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Masked":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("keras_varlen")
class Perplexity(Masked):
    """The exponential of the mean cross-entropy of a valid token.

    Args:
        from_logits: Whether the predictions are logits, not probabilities.
        name: As in `keras.metrics.Metric`.
        ignore_class: As in `kv.metrics.Masked`.

    Examples:
        >>> y_pred = kv.layers.SequenceMask()(np.full((1, 3, 4), 0.25), [2])
        >>> round(float(kv.metrics.Perplexity()(np.array([[0, 3, -1]]), y_pred)), 4)
        4.0
    """

    def __init__(
        self, from_logits: bool = False, name: str = "perplexity", ignore_class: int | None = None
    ) -> None:
        mean = keras.metrics.MeanMetricWrapper(_targets.crossentropy, from_logits=from_logits)
        super().__init__(mean, name, ignore_class)
        self.from_logits = from_logits

    def result(self) -> Tensor:
        return ops.exp(super().result())

    def get_config(self) -> dict[str, Any]:
        return {
            "from_logits": self.from_logits,
            "name": self.name,
            "ignore_class": self.ignore_class,
        }


def _stand_in_mask(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """A mask for Keras' symbolic build, where metrics such as `F1Score` make their variables.

    Those take only tokens of one axis, so predictions of four axes need two levels.
    """
    fits = len(y_true.shape) > 2 and _values.sizes_agree(y_true.shape[:3], y_pred.shape)
    rank = 3 if fits and len(y_pred.shape) == 4 else 2
    return ops.ones(ops.shape(y_pred)[:rank], "bool")


# These want a weight for each value of a token, not one for the token.
_BY_VALUE = (keras.metrics.IoU, keras.metrics.RootMeanSquaredError)
_R2_COUNTS_VALUES = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)


def _function_of(metric: keras.metrics.Metric) -> tuple[Any, dict[str, Any]]:
    """The function whose mean a metric takes, if there is one, and its keywords."""
    if isinstance(metric, _LossMetric):
        function = None if metric._pools else _functions.of_loss(metric.loss)
        return function, compiled.loss_options(metric.loss)
    is_cosine = isinstance(metric, keras.metrics.CosineSimilarity)
    function = _last_axis.cosine if is_cosine else compiled.wrapped_function(metric)
    return function, compiled.loss_options(metric)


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
        return keras.metrics.MeanMetricWrapper(_targets.accuracy, name=identifier)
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
        self.is_labeller = not _scoring.takes_mask(getattr(loss, "loss", None))  # CRF or CTC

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
        scores = self.loss._score(y_true, y_pred, mask, sample_weight)
        weights = _base.weights_of(scores, sample_weight, self.dtype)
        self._add(_masking.fill(scores.values, ops.not_equal(weights, 0)), scores.valid, weights)

    def result(self) -> Tensor:
        return ops.divide_no_nan(*ops.unstack(self.sums.value))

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
            return ops.divide_no_nan(self.sums[0], self.sums[1])
        hits, extra, missed = ops.unstack(self.sums.value)
        alpha, beta = getattr(self.loss, "alpha", 0.5), getattr(self.loss, "beta", 0.5)
        return 1 - ops.divide_no_nan(hits, hits + alpha * extra + beta * missed)

    def get_config(self) -> dict[str, Any]:
        return {"loss": keras.saving.serialize_keras_object(self.loss)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_LossMetric":
        return cls(**keras.saving.deserialize_keras_object(config))
