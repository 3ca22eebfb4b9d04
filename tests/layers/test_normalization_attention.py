"""Normalisation, embedding, attention and wrappers, against stock Keras or arithmetic."""

import inspect

import keras
import numpy as np
import pytest
from helpers import alone, assert_close, host, mask_of, randomize, sequences

import keras_varlen as kv
from tests.layers.test_recurrent import twins

ROWS = sequences([5, 1, 3], 4)


def masked(rows=ROWS, side="right"):
    return kv.layers.SequenceMask(np.nan, side=side)(*kv.pad(rows, side=side))


def valid(y):
    return host(y)[mask_of(y)]


@pytest.mark.parametrize("options", [{}, {"center": False, "scale": False}])
@pytest.mark.portable
@pytest.mark.oldest
def test_batch_statistics_are_those_of_the_valid_steps(options):
    stock, ours = twins(lambda m: m.BatchNormalization(momentum=0.5, **options), (None, None, 4))
    expected = stock(np.concatenate(ROWS)[None], training=True)[0]
    assert_close(valid(ours(masked(), training=True)), expected)
    ours(masked([ROWS[0][:0]]), training=True)
    assert_close(ours.get_weights(), stock.get_weights())


def test_group_normalization():
    rows = [row.reshape(-1, 2, 4) for row in sequences([5, 1, 3], 8)]
    stock, ours = twins(lambda m: m.GroupNormalization(2), (None, None, 2, 4))
    assert_close(valid(ours(masked(rows))), np.concatenate(alone(stock, rows)), 1e-4)


def ragged_dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(tf.ragged.constant(ROWS, ragged_rank=1)).batch(2)


@pytest.mark.parametrize(
    "data",
    [
        masked,
        lambda: ROWS,
        lambda: kv.pad(ROWS, np.nan),
        lambda: [(kv.pad(part, 99), None) for part in (ROWS[:2], ROWS[2:])],
        pytest.param(ragged_dataset, marks=pytest.mark.tensorflow),
    ],
)
@pytest.mark.oldest
def test_adapt(data):
    layer, steps = kv.layers.Normalization(), np.concatenate(ROWS)
    layer.adapt(data())
    assert_close(valid(layer(masked())), (steps - steps.mean(0)) / steps.std(0))


@pytest.mark.oldest
def test_embedding_masks_any_id_and_keeps_the_incoming_mask():
    table = np.arange(1, 4, dtype="float32")[:, None]
    layer = kv.layers.Embedding(3, 1, weights=table, padding_id=-100)
    y = layer(kv.layers.SequenceMask(10**6)(np.array([[0, -100, 2, 1]]), [3]))
    assert_close(y[0, :, 0], [1, 0, 3, 0])
    assert mask_of(y).tolist() == [[True, False, True, False]]
    with pytest.raises(ValueError, match="contradicts"):
        kv.layers.Embedding(3, 1, mask_zero=True, padding_id=2)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.portable
@pytest.mark.oldest
def test_cross_attention(causal):
    memories = sequences([2, 6, 0], 4, seed=1)
    stock, ours = (m.MultiHeadAttention(2, 3) for m in (keras.layers, kv.layers))
    for layer in (stock, ours):
        layer.build((None, None, 4), (None, None, 4))
    randomize(stock)
    ours.set_weights(stock.get_weights())
    query, memory = masked(), masked(memories, "left")
    options = {"use_causal_mask": causal, "return_attention_scores": True}
    y, scores = ours(query, memory, **options)
    for row in range(2):
        expected, expected_scores = stock(ROWS[row][None], memories[row][None], **options)
        assert_close(host(y)[row, mask_of(y)[row]], expected[0])
        own = host(scores)[row, :, : len(ROWS[row]), -len(memories[row]) :]
        assert_close(own, expected_scores[0])
    assert_close(y[2], 0)
    assert mask_of(query) is not None
    assert mask_of(memory) is not None


def test_attention_pooling():
    layer = kv.layers.AttentionPooling(2)
    pooled, scores = layer(masked(), return_attention_scores=True)
    kernel, bias, query = layer.get_weights()
    for index, row in enumerate(ROWS):
        weights = np.exp(np.tanh(row @ kernel + bias) @ query)[:, 0]
        assert_close(pooled[index], weights @ row / weights.sum())
        assert_close(scores[index], np.pad(weights, (0, 5 - len(row))) / weights.sum())


def test_time_distributed_over_the_letters_of_words():
    letters = np.array([[[1, 2, 0], [3, 0, 0], [0, 0, 0]]])
    embed = kv.layers.Embedding(4, 1, weights=np.arange(4.0)[:, None], mask_zero=True)
    y = kv.layers.TimeDistributed(kv.layers.GlobalAveragePooling1D())(embed(letters))
    assert_close(y, [[[1.5], [3], [0]]])
    assert mask_of(y).tolist() == [[True, True, False]]


@pytest.mark.portable
@pytest.mark.oldest
def test_time_distributed_keeps_padding_out_of_batch_statistics():
    steps, inner = np.concatenate(ROWS), keras.layers.BatchNormalization(epsilon=1e-9)
    y = kv.layers.TimeDistributed(inner)(masked(), training=True)
    assert_close(valid(y), (steps - steps.mean(0)) / steps.std(0))


def test_keep_mask_runs_a_layer_that_changes_time_unpadded():
    layer = keras.layers.MaxPooling1D(padding="same")
    with pytest.warns(UserWarning, match="once for each length"):
        y = kv.layers.KeepMask(layer)(masked())
    assert_close(valid(y), np.concatenate([host(layer(row[None]))[0] for row in ROWS]))


def test_a_sliding_window_counts_valid_steps():
    if "sliding_window" not in inspect.signature(keras.layers.MultiHeadAttention).parameters:
        with pytest.raises(ValueError, match="sliding_window"):  # As in this version of Keras
            kv.layers.MultiHeadAttention(1, 2, sliding_window=2)
        return
    layer = kv.layers.MultiHeadAttention(1, 2, sliding_window=2)
    assert_close(
        valid(layer(masked(), masked())),
        np.concatenate([host(layer(r[None], r[None]))[0] for r in ROWS]),
    )
    stock = keras.layers.MultiHeadAttention(1, 2, sliding_window=2)
    expected = stock(ROWS[0][None], ROWS[0][None])
    layer.set_weights(stock.get_weights())
    steps = np.arange(2 * len(ROWS[0]))[None] % 2 == 1  # Padding on the left, and in holes
    x = kv.layers.SequenceMask()(ROWS[0].repeat(2, axis=0)[None], mask=steps)
    assert_close(layer(x, x)[:, 1::2], expected)
