"""Labels that do not count: those of weight 0, and those of an `ignore_class`."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, host
from keras import losses, ops

import keras_varlen as kv
from keras_varlen._backend import native

LOGITS = np.array([[[5, 0], [5, 0], [0, 9]]], "float32")
ENTROPY = np.log1p(np.exp(-5))


def masked(x):
    return kv.layers.SequenceMask()(x, np.array([2]))


def squares(y_true, y_pred, mask):
    return ops.sum(ops.square(y_true - y_pred), axis=(1, 2))


@pytest.mark.parametrize(
    ("loss", "divisor"), [("mse", 2), (lambda a, b: ops.square(a - b), 2), (squares, 1)]
)
@pytest.mark.torch
def test_a_nan_label_of_weight_zero(loss, divisor):
    y_true, weights = np.array([[[np.nan], [1], [np.nan]]]), np.array([[0, 1, np.nan]])

    def total(y):
        return (kv.losses.Masked(loss)(y_true, masked(y), weights),) * 2

    value, slope = host(native.differentiate(total, ops.full((1, 3, 1), 4.0), [])[:2])
    assert_close(value, 9 / divisor)
    assert_close(slope.ravel(), np.array([0, 6, 0]) / divisor)


@pytest.mark.portable
def test_rows_of_weight_zero_without_a_mask():
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model = keras.Sequential([kv.layers.SequenceMask(), kv.layers.GlobalMaxPooling1D()])
    model.compile(
        loss=kv.losses.Masked(loss),
        metrics=[kv.metrics.Masked("accuracy", ignore_class=-100)],
        weighted_metrics=[kv.metrics.Masked(loss)],
    )
    x, y = (LOGITS[0, :2, None], np.array([1, 1])), np.array([-100, 0])
    for weight in (1, 0):
        logs = model.evaluate(x, y, sample_weight=np.array([0.0, weight]), verbose=0)
        assert_close(np.array(logs), np.array([weight * ENTROPY / 2, 1, weight * ENTROPY]))


@pytest.mark.parametrize(("label", "divisor"), [(-100, 1), (7, 2)])
def test_a_weight_of_zero_leaves_the_divisor_alone(label, divisor):
    loss = kv.losses.Masked(losses.SparseCategoricalCrossentropy(True, ignore_class=-100))
    y_pred = masked(LOGITS[:, :2])
    assert_close(loss(np.array([[label, 0]]), y_pred, np.array([[0.0, 1]])), ENTROPY / divisor)


@pytest.mark.parametrize("jit", [False, True] if BACKEND != "torch" else [False])
@pytest.mark.portable
def test_in_evaluate(jit):
    def scores(prefix, **options):
        return [
            kv.metrics.Masked("accuracy", f"{prefix}accuracy", **options),
            kv.metrics.Perplexity(True, f"{prefix}perplexity", **options),
        ]

    model = keras.Sequential([kv.layers.SequenceMask()])
    model.compile(
        loss=kv.losses.Masked(losses.SparseCategoricalCrossentropy(from_logits=True)),
        metrics=scores("", ignore_class=-100),
        weighted_metrics=scores("weighted_"),
        jit_compile=jit,
    )
    x, y, weights = (LOGITS, np.array([2])), np.array([[-100, 0, 1]]), np.array([[0.0, 1, 1]])
    logs = model.evaluate(x, y, sample_weight=weights, verbose=0)
    assert_close(np.array(logs), np.array([ENTROPY / 2, *[1, np.exp(ENTROPY)] * 2]))


def test_ignore_class_is_saved_and_may_be_absent():
    y_true = np.array([[1, 0, 0]])
    for metric, expected, without in (
        (kv.metrics.Masked("accuracy", ignore_class=1), 1, 0.5),
        (kv.metrics.Perplexity(True, ignore_class=1), np.exp(ENTROPY), np.exp(ENTROPY + 2.5)),
    ):
        config = metric.get_config()
        assert_close(type(metric).from_config(config)(y_true, masked(LOGITS)), expected)
        del config["ignore_class"]
        assert_close(type(metric).from_config(config)(y_true, masked(LOGITS)), without)


def test_ignored_steps_do_not_break_a_span():
    metric = kv.metrics.Masked(kv.metrics.SpanF1(["O", "B", "I"]), ignore_class=-100)
    y_pred = kv.layers.SequenceMask()(np.array([[1, 0, 2, 1]]), [3])
    assert_close(metric(np.array([[1, -100, 2, 0]]), y_pred), 1)


def test_where_ignore_class_has_no_meaning():
    with pytest.raises(ValueError, match="classes, not vectors"):
        kv.metrics.Masked("accuracy", ignore_class=0)(np.eye(2)[[[0, 1, 0]]], masked(LOGITS))
    with pytest.raises(ValueError, match="whole rows"):
        kv.metrics.Masked("ctc", ignore_class=0)


@pytest.mark.oldest
def test_the_samples_of_an_adjusted_r2_score():
    y_true, y_pred = np.random.default_rng(0).normal(size=(2, 1, 9, 3)).astype("float32")
    ours = kv.metrics.Masked(keras.metrics.R2Score(num_regressors=2))
    expected = keras.metrics.R2Score(num_regressors=2)(y_true[0, :6], y_pred[0, :6])
    assert_close(ours(y_true, kv.layers.SequenceMask()(y_pred, [6])), expected)


@pytest.mark.tensorflow
def test_autograph_leaves_the_package_alone(monkeypatch):
    import tensorflow as tf

    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # Turns the warning into an error.
    layer, loss, metric = (
        kv.layers.SequenceMask(),
        kv.losses.Masked("mse"),
        kv.metrics.Masked("mae"),
    )

    def run(x, lengths):
        y = layer(x, lengths)
        return loss(0 * x, y), metric(0 * x, y), ops.sum(kv.ops.sequence_reverse(x, lengths)[:, :2])

    x, lengths = tf.constant([[[1.0], [3], [9]]]), tf.constant([2])
    assert_close(tf.stack(tf.function(run)(x, lengths)), [5, 2, 4])
    assert_close(tf.function(loss)(tf.RaggedTensor.from_tensor(0 * x), x), 91 / 3)
    assert_close(tf.function(layer)(x, lengths), np.array([[[1], [3], [0]]]))
    assert_close(tf.function(kv.ops.sequence_last)(x, lengths), np.array([[3]]))
