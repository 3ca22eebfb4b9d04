"""Keras' own metrics, and losses, over the valid steps."""

import functools
import math
from typing import Any

import keras
from keras import ops

from keras_varlen import losses
from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import check_integer, dtype_of, sizes_agree
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._keras import compiled, get_mask, in_symbolic_scope
from keras_varlen.losses import _functions, _last_axis, _targets
from keras_varlen.losses._base import MaskedLoss
from keras_varlen.metrics._base import MaskedMetric, Ratio
from keras_varlen.metrics._error_rate import ErrorRate

# These want a weight for each value of a token, not one for the token.
_BY_VALUE = (keras.metrics.IoU, keras.metrics.RootMeanSquaredError)
# The names and functions of losses that Keras has no metric for
_ONLY_LOSSES = ("crossentropy", "ce", "ctc", "dice", "tversky", *_functions.CLASSES)
_R2_COUNTS_VALUES = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)


@keras.saving.register_keras_serializable("keras_varlen", "MaskedMetric")
class Masked(MaskedMetric):
    """Makes a metric see each valid step as one sample, whatever padded labels hold.

    The mask is that of the predictions, which need one as for `kv.losses.Masked`. With a mask of
    shape `(batch, time, inner)`, each valid inner step is a sample. A step whose weight is 0 is
    left out, whatever its label holds.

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

    _ignored_by_loss: int | None = None  # `fit` and `evaluate` set it.

    def __init__(
        self, metric: Any, name: str | None = None, ignore_class: int | None = None
    ) -> None:
        inner = _as_metric(metric)
        by_row = isinstance(inner, ErrorRate) or (isinstance(inner, _RowMean) and inner.is_labeller)
        if ignore_class is not None:
            check_integer("ignore_class", ignore_class)
            if by_row:
                raise ValueError(f"{inner.name!r} scores whole rows, and takes no `ignore_class`.")
        name = name or (metric if isinstance(metric, str) else inner.name)
        super().__init__(name=name, dtype=inner.dtype)
        self.metric, self._scores_rows = inner, by_row
        self.ignore_class = None if ignore_class is None else int(ignore_class)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        if in_symbolic_scope() and get_mask(y_pred) is None:  # Keras' build drops the mask.
            if not isinstance(self.metric, MaskedMetric):
                self._add_steps(y_true, y_pred, _stand_in_mask(y_true, y_pred), None)
            return
        ignored = self._ignored_by_loss if self.ignore_class is None else self.ignore_class
        if ignored is not None and not self._scores_rows:
            sample_weight = self._without_ignored(ignored, y_true, y_pred, sample_weight)
        if isinstance(self.metric, MaskedMetric):
            self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)
            return
        y_pred, mask = self._find_mask(y_true, y_pred, takes_vectors=True)
        if rows := _last_axis.score(*self._function(), y_true, y_pred, mask, sample_weight):
            self._add_rows(rows.values, rows.weights(sample_weight, self.dtype))
        else:
            self._add_steps(y_true, y_pred, mask, sample_weight)

    def _function(self) -> tuple[Any, dict[str, Any]]:
        """The function whose mean the metric takes, if there is one, and its keywords."""
        is_cosine = isinstance(self.metric, keras.metrics.CosineSimilarity)
        function = _last_axis.cosine if is_cosine else compiled.wrapped_function(self.metric)
        return function, compiled.loss_options(self.metric)

    def _without_ignored(self, ignored: int, y_true: Any, y_pred: Any, weights: Any) -> Tensor:
        """The weights, with 0 where the label is `ignored`."""
        y_pred, mask = self._find_mask(y_true, y_pred, takes_vectors=True)
        labels = _targets.on_valid_steps(y_true, mask, "y_true")
        if len(labels.shape) > 1 and labels.shape[-1] == 1:
            labels = ops.squeeze(labels, -1)
        if len(labels.shape) > max(len(y_pred.shape) - 1, len(mask.shape)):
            raise ValueError(
                f"With `ignore_class`, metric {self.name!r} needs labels that are classes, not "
                f"vectors. Received shape {tuple(labels.shape)}."
            )
        if weights is not None:
            weights = _targets.on_valid_steps(weights, mask, "sample_weight")
        return _targets.step_weights(weights, ops.cast(labels, "float32") != ignored, "float32")

    def _add_rows(self, values: Tensor, weights: Tensor) -> None:
        if type(self.metric).update_state is not keras.metrics.MeanMetricWrapper.update_state:
            raise ValueError(
                f"Metric {self.name!r} compares the steps of a row, and its own `update_state` "
                "would see the padding. Use a function of `(y_true, y_pred, mask)`."
            )
        values = masking.fill(ops.cast(values, self.dtype), ops.not_equal(weights, 0))
        keras.metrics.Mean.update_state(self.metric, values, weights)

    def _add_steps(self, y_true: Any, y_pred: Tensor, mask: Tensor, sample_weight: Any) -> None:
        function, options = self._function()
        weights = _targets.step_weights(sample_weight, mask, "float32")
        mask = _targets.counted(mask, sample_weight)
        pair = _targets.hide_padding(y_true, y_pred, mask)
        lacks_features = len(y_pred.shape) == len(mask.shape) > 1
        if lacks_features and function is not None and not _functions.is_known(function):
            _functions.require_elementwise(self, functools.partial(function, **options), pair, mask)
        y_true, y_pred, weights = (
            ops.reshape(x, (-1, *ops.shape(x)[len(mask.shape) :])) for x in (*pair, weights)
        )
        if function is _functions.accuracy and y_pred.shape[-1] == 1 and "int" in dtype_of(y_pred):
            # These are ids, such as a CRF's tags. Keras would take them for probabilities.
            y_pred = ops.cast(ops.equal(y_true, y_pred), "float32")
            y_true = ops.ones_like(y_pred)
        if isinstance(self.metric, _BY_VALUE) and getattr(self.metric, "sparse_y_true", True):
            weights = masking.spread(weights, ops.shape(y_true))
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
        mean = keras.metrics.MeanMetricWrapper(_functions.crossentropy, from_logits=from_logits)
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
    fits = len(y_true.shape) > 2 and sizes_agree(y_true.shape[:3], y_pred.shape)
    rank = 1 if len(y_pred.shape) < 3 else 3 if fits and len(y_pred.shape) == 4 else 2
    return ops.ones(ops.shape(y_pred)[:rank], "bool")


def _as_metric(identifier: Any) -> keras.metrics.Metric:
    if isinstance(identifier, keras.metrics.Metric):
        return identifier
    if identifier in ("accuracy", "acc"):
        return keras.metrics.MeanMetricWrapper(_functions.accuracy, name=identifier)
    is_loss = isinstance(identifier, keras.losses.Loss) or identifier in _ONLY_LOSSES
    if is_loss or _functions.takes_mask(identifier):
        loss = identifier if isinstance(identifier, MaskedLoss) else losses.Masked(identifier)
        return _RowMean(loss) if loss._by_row else _LossMetric(loss.loss)
    metric = keras.metrics.get(identifier)
    if isinstance(metric, keras.metrics.Metric):
        return metric
    return keras.metrics.MeanMetricWrapper(metric, name=_functions.name_of(identifier))


@keras.saving.register_keras_serializable("keras_varlen", "LossMetric")
class _LossMetric(Ratio):
    """A loss over all tokens seen, as if they had come in one batch."""

    def __init__(self, loss: keras.losses.Loss) -> None:
        pools = isinstance(loss, _functions.OVERLAPS)
        if pools and loss.axis is not None:
            raise ValueError(f"As a metric, {loss.name!r} pools all tokens: use axis=None.")
        super().__init__(loss.name, "float32", terms=3 if pools else 2)
        self.loss, self._pools = loss, pools
        self._masked = loss if isinstance(loss, MaskedLoss) else losses.Masked(loss)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        y_pred, mask = self._find_mask(y_true, y_pred, takes_vectors=not self._masked._by_row)
        if (chain := Chain.attached_to(y_pred)) is not None:
            Chain(*map(native.as_metrics_see, chain)).attach_to(y_pred)
        if self._pools:
            weights = _targets.step_weights(sample_weight, mask, self.dtype)
            pair = _targets.hide_padding(y_true, y_pred, _targets.counted(mask, sample_weight))
            true, found = (ops.cast(ops.reshape(y, ops.shape(pair[1])), self.dtype) for y in pair)
            terms = [true * found, (1 - true) * found, true * (1 - found)]
        else:
            scores = self._masked._score(y_true, y_pred, mask, sample_weight)
            weights = scores.weights(sample_weight, self.dtype)
            values = masking.fill(scores.values, ops.not_equal(weights, 0))
            terms = [values, ops.ones_like(values)]
        self._add(*terms, weights=masking.to_rank(weights, len(terms[0].shape)))

    def result(self) -> Tensor:
        if not self._pools:
            return super().result()
        hits, extra, missed = ops.unstack(self.sums.value)
        alpha, beta = getattr(self.loss, "alpha", 0.5), getattr(self.loss, "beta", 0.5)
        return 1 - ops.divide_no_nan(hits, hits + alpha * extra + beta * missed)

    def get_config(self) -> dict[str, Any]:
        return {"loss": keras.saving.serialize_keras_object(self.loss)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_LossMetric":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("keras_varlen", "RowMean")
class _RowMean(_LossMetric):
    """The same for a loss that has one value a row."""

    @property
    def is_labeller(self) -> bool:
        """Whether the loss is that of a CRF or CTC."""
        return not _functions.takes_mask(getattr(self.loss, "loss", None))
