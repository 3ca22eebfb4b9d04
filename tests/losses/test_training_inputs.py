"""Weights, ragged labels, rows for `adapt` and rematerialisation, against arithmetic."""

import keras
import numpy as np
import pytest
from helpers import SumCell, assert_close, host, mask_of, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen import layers
from keras_varlen._backend import native


@pytest.mark.parametrize("features", [(), (1,)])
@pytest.mark.portable
@pytest.mark.oldest
def test_row_weights_in_evaluate(features):
    x, lengths = np.ones((2, 3, *features), "float32"), np.array([2, 1])
    model = keras.Sequential([layers.SequenceMask()])
    model.compile(loss=kv.losses.Masked("mse"), weighted_metrics=[kv.metrics.Masked("mse")])
    y = x * np.reshape([0, 3], (2, 1, *features))  # Errors of 1 and 4
    logs = model.evaluate((x, lengths), y, sample_weight=np.array([1.0, 4.0]), verbose=0)
    assert logs == pytest.approx([18 / 3, 18 / 6])


def tagger():
    uniform = keras.layers.Dense(2, "softmax", kernel_initializer="zeros")
    model = keras.Sequential([layers.SequenceMask(), uniform])
    model.compile(keras.optimizers.SGD(0.0), kv.losses.Masked("crossentropy"))
    return model, (np.ones((2, 3, 1), "float32"), np.array([3, 1])), np.ones((2, 3), "int32")


@pytest.mark.portable
@pytest.mark.oldest
def test_class_weight_over_time_is_refused_and_row_weights_are_not():
    model, x, y = tagger()
    with pytest.raises(ValueError, match=r"kv.fit\(..., class_weight"):
        model.fit(x, y, class_weight={0: 1, 1: 10}, verbose=0)
    model, _, _ = tagger()
    advised = kv.fit(model, x, y, class_weight={0: 1, 1: 10}, verbose=0).history
    assert advised["loss"] == pytest.approx([10 * np.log(2)])
    history = model.fit(x, y, sample_weight=np.array([10.0, 10.0]), verbose=0).history
    assert history["loss"] == pytest.approx([10 * np.log(2)])


@pytest.mark.tensorflow
def test_class_weight_that_keras_applies_to_steps_stays_right():
    import tensorflow as tf

    model, x, y = tagger()
    data = tf.data.Dataset.from_tensors((x, y[:, :, None]))
    validation = x, y, np.array([2.0, 2.0])
    logs = model.fit(data, class_weight={0: 1, 1: 10}, validation_data=validation, verbose=0)
    assert logs.history["loss"] + logs.history["val_loss"] == pytest.approx(np.log([2**10, 4]))


@pytest.mark.tensorflow
@pytest.mark.parametrize(("depth", "side"), [(1, "left"), (2, "right")])
@pytest.mark.oldest
def test_ragged_labels(depth, side):
    import tensorflow as tf

    rows = [[1.0, 2.0], [], [3.0]] if depth == 1 else [[[1.0], [], [2.0]], [], [[3.0]]]
    x = kv.pad(rows, np.nan, side=side, depth=depth)
    model = keras.Sequential([layers.SequenceMask(side=side)])
    loss, labels = kv.losses.Masked("mse"), tf.ragged.constant(rows)
    model.compile(loss=loss, metrics=[kv.metrics.Masked("mae")])
    assert model.evaluate(x, labels * 2, verbose=0) == pytest.approx([14 / 3, 2])
    assert_close(loss(labels * 2, model(x), labels), 36 / 3)
    with pytest.raises(ValueError, match="row 0 has 1 entries for 2"):
        loss(labels[::-1], model(x))


@pytest.mark.tensorflow
def test_ragged_one_hot_labels_predictions_and_ctc_labels():
    import tensorflow as tf

    labels = tf.ragged.constant([[[1.0, 0.0], [0.0, 1.0]], [[1.0, 0.0]]])
    chances = np.full((2, 2, 2), [0.2, 0.8], "float32")
    loss, expected = kv.losses.Masked("crossentropy"), -np.log([0.2, 0.8, 0.2]).mean()
    masked = layers.SequenceMask()(chances, [2, 1])
    for y_pred in (masked, tf.RaggedTensor.from_tensor(chances, [2, 1])):
        assert_close(loss(labels, y_pred), expected)
        assert_close(kv.metrics.Perplexity()(labels, y_pred), np.exp(expected))
    with pytest.raises(ValueError, match="mask reaches"):
        loss(labels, chances)
    words = layers.SequenceMask()(*kv.pad([[[1.0], [2.0, 3.0]]], depth=2))
    with pytest.raises(ValueError, match="other inner lengths"):
        kv.losses.Masked("mse")(tf.ragged.constant([[[1.0, 2.0], [3.0]]]), words)
    logits = layers.SequenceMask()(chances[:1], [2])
    actual = kv.losses.Masked("ctc")(tf.ragged.constant([[1]]), logits)
    assert_close(actual, keras.losses.CTC()(np.array([[1]]), chances[:1]))


MEANS = np.array([0, 10, 20, 30], "float32")


@pytest.mark.parametrize("lengths", [(3, 5, 2), (4, 4)])
@pytest.mark.parametrize("axis", [2, -2, (2, 3)])
@pytest.mark.portable
@pytest.mark.oldest
def test_adapt_to_rows_of_three_axes(axis, lengths):
    layer = layers.Normalization(axis=axis)
    layer.adapt([np.ones((n, 4, 1)) * MEANS[:, None] for n in lengths])
    assert_close(layer.mean, MEANS.reshape(1, 1, 4, 1))


def test_adapt_never_mistakes_rows_for_batches_in_silence():
    arrays = [np.ones((2, 4, 4)) * MEANS] * 2
    layer = layers.Normalization(axis=2)
    layer.adapt(arrays)
    assert_close(layer.mean, MEANS.reshape(1, 1, 4))
    with pytest.raises(ValueError, match="as batches"):
        layer(np.stack(arrays))
    layer = layers.Normalization(axis=2)
    layer.build((None, None, 4, 4))
    layer.adapt(arrays)
    assert_close(layer.mean, np.full((1, 1, 4, 1), 15))


def test_adapt_to_two_levels():
    rows = [sequences([3, 1], 2), [], sequences([2], 2, seed=1)]
    x, steps = kv.pad(rows, np.nan, depth=2), np.concatenate(rows[0] + rows[2])
    items = [(kv.pad(part, 99, depth=2), None) for part in (rows[:2], rows[2:])]
    masked = layers.SequenceMask()(x)
    for data in (x, items, masked):
        layer = layers.Normalization()
        layer.adapt(data)
        y = layer(masked)
        assert_close(host(y)[mask_of(y)], (steps - steps.mean(0)) / steps.std(0))


@pytest.mark.portable
@pytest.mark.oldest
def test_the_mean_of_a_functional_model_under_remat():
    inputs = keras.Input((None, 1)), keras.Input((), dtype="int32")
    with keras.RematScope("full"):
        y = layers.GlobalAveragePooling1D()(layers.SequenceMask()(*inputs))
    x = np.full((2, 8, 1), 4, "float32"), np.array([8, 2])
    assert_close(keras.Model(inputs, y).predict(x, verbose=0), [[4], [4]])


REMAT = {
    "strides": lambda: layers.Conv1D(2, 2, strides=2, padding="same"),
    "attention": lambda: layers.MultiHeadAttention(1, 2),
    "statistics": layers.BatchNormalization,
    "wrapper": lambda: layers.TimeDistributed(keras.layers.Dense(2)),
    "cell": lambda: layers.RNN(SumCell(1.0), return_sequences=True, go_backwards=True),
}
SLOW_ON_JAX = {"strides": pytest.mark.tensorflow, "attention": pytest.mark.tensorflow}


@pytest.mark.parametrize("name", [pytest.param(n, marks=SLOW_ON_JAX.get(n, ())) for n in REMAT])
@pytest.mark.torch
@pytest.mark.oldest
def test_remat_changes_no_output_mask_or_gradient(name):
    x, lengths = kv.pad(sequences([3, 1], 1), np.nan)

    def results(mode):
        keras.utils.set_random_seed(0)
        with keras.RematScope(mode):
            mask, layer = layers.SequenceMask(), REMAT[name]()

        def total(x):
            inputs = [mask(x, lengths)] * (2 if name == "attention" else 1)
            y = layer(*inputs, training=True)
            return ops.sum(ops.sin(y)), (y, ops.cast(kv.ops.get_mask(y), "float32"))

        total(ops.array(x))
        return native.differentiate(total, ops.array(x), layer.trainable_weights)

    assert_close(results("full"), results(None))
