"""`evaluate` on default batches gives the figures of one batch that holds all rows."""

import importlib

import keras
import numpy as np
import pytest
from helpers import assert_close, sequences

import keras_varlen as kv
from keras_varlen.data import Batches

LENGTHS = np.random.default_rng(0).integers(1, 12, 40)
ROWS = sequences(LENGTHS)
MEANS = np.stack([row.mean(axis=0) for row in ROWS])


def pooling(*head):
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    x = kv.layers.GlobalAveragePooling1D()(kv.layers.SequenceMask()(*inputs))
    for layer in head:
        x = layer(x)
    return keras.Model(inputs, x)


@pytest.mark.portable
def test_a_perfect_classifier_scores_one():
    model = pooling(keras.layers.Softmax())
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    assert model.evaluate(Batches(ROWS, MEANS.argmax(axis=1)), verbose=0)[1] == 1


@pytest.mark.oldest
@pytest.mark.portable
def test_frozen_weights_score_the_same_on_every_call():
    labels, weights = np.arange(40) % 3, np.linspace(0.5, 2, 40)
    dense = keras.layers.Dense(3, "softmax")
    model, stock = pooling(dense), keras.Sequential([keras.Input((3,)), dense])
    for each in (model, stock):
        loss = "sparse_categorical_crossentropy"
        each.compile(loss=loss, metrics=["accuracy"], weighted_metrics=[loss])
    by_class = np.array([1, 5, 0.25])[labels]
    for options, row_weights in [
        ({}, np.ones(40)),
        ({"sample_weight": weights, "class_weight": {1: 5, 2: 0.25}}, weights * by_class),
    ]:
        expected = stock.evaluate(MEANS, labels, 40, 0, sample_weight=row_weights)
        batches = Batches(ROWS, labels, batch_size=6, max_shapes=2, **options)
        for _ in range(5):
            assert_close(np.array(model.evaluate(batches, verbose=0)), np.array(expected))
            batches.on_epoch_end()


def test_a_fixed_horizon():
    horizon, weights = 4, np.linspace(0.5, 2, 9)
    targets = np.random.default_rng(1).normal(size=(9, horizon, 3))
    model = pooling(keras.layers.RepeatVector(horizon))
    model.compile(loss="mse", weighted_metrics=["mse"])
    errors = np.square(targets - MEANS[:9, None]).mean(axis=(1, 2))
    expected = np.array([np.mean(errors * weights), np.average(errors, weights=weights)])
    for size in (horizon, 9):
        batches = Batches(ROWS[:9], targets, sample_weight=weights, batch_size=size, max_shapes=1)
        assert_close(np.array(model.evaluate(batches, verbose=0)), expected)


@pytest.mark.parametrize("shape", [(2, 1), (2, 2, 3)])
def test_targets_of_other_fixed_shapes(shape):
    targets = np.stack([np.full(shape, 1.0), np.full(shape, 3.0)])
    [(_, y, w)] = Batches([[1], [1] * 5], targets, sample_weight=[1, 2])
    assert_close(keras.losses.MeanSquaredError()(y, 0 * y, w), (1 + 2 * 9) / 2)


def test_class_weights_of_steps():
    [(x, y, w)] = Batches(
        [np.full((n, 2), 0.5) for n in (2, 1)], [[1, 1], [1]], class_weight={1: 10}
    )
    loss = kv.losses.Masked("crossentropy")
    assert_close(loss(y, kv.layers.SequenceMask()(x), w), 10 * np.log(2))


@pytest.mark.portable
def test_a_functional_model_with_mask_zero():
    def make():
        keras.utils.set_random_seed(0)
        ids = keras.Input((None,), dtype="int32")
        x = keras.layers.Embedding(9, 1, mask_zero=True)(ids)
        model = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(x))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model

    rows, targets = [[1, 2, 3], [4], [5, 6]], np.array([1.0, -1.0, 2.0])
    ours, stock = make(), make()
    ours.fit(Batches(rows, targets, with_lengths=False), verbose=0)
    stock.fit(np.array([[1, 2, 3], [4, 0, 0], [5, 6, 0]]), targets, verbose=0)
    assert_close(ours.get_weights(), stock.get_weights())


@pytest.mark.tensorflow
def test_a_stock_lstm_on_the_cudnn_path(monkeypatch):
    import tensorflow as tf

    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")

    def cudnn(inputs, h, c, kernel, recurrent_kernel, bias, mask, *options):
        rnn._assert_valid_mask(mask)  # Keras' own check, which refuses empty rows
        return h, inputs, [h, c]

    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    monkeypatch.setattr(rnn, "_cudnn_lstm", cudnn)
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    model = keras.Model(inputs, keras.layers.LSTM(1)(kv.layers.SequenceMask()(*inputs)))
    model.compile(loss="mse")
    assert model.evaluate(Batches(ROWS, np.ones(40)), verbose=0) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="cuDNN"):
        model.evaluate(Batches(ROWS, np.ones(40), fill=True), verbose=0)
