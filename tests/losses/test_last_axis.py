"""Scores of shape `(batch, time)` under a function of the last axis, against each row alone."""

import keras
import numpy as np
import pytest
from helpers import assert_close, host
from keras import losses, metrics, ops

import keras_varlen as kv
from keras_varlen._backend import native

LENGTHS, POSITIONS, WEIGHTS = [4, 0, 2, 3], np.array([2, -1, 1, 0]), np.array([1.0, 5, 2, 3])
ROWS = [np.random.default_rng(n).dirichlet(np.ones(4))[:n].astype("float32") for n in LENGTHS]
ROWS = [row / row.sum() for row in ROWS]
ONE_HOT = [(np.arange(n) == i).astype("float32") for n, i in zip(LENGTHS, POSITIONS, strict=True)]
FILLED = (0, 2, 3)


def padded(rows, side="right"):
    return kv.pad(rows, np.nan, side=side, max_length=6)[0]


def masked(scores, side="right"):
    return kv.layers.SequenceMask(np.nan, side=side)(scores, np.array(LENGTHS))


def labels(score, side):
    """Those of the batch, and those of each row alone."""
    if "Sparse" in type(score).__name__ or "Generalized" in type(score).__name__:
        return POSITIONS, POSITIONS[:, None]
    return padded(ONE_HOT, side), [row[None] for row in ONE_HOT]


def gradient(function, x):
    return host(native.differentiate(lambda y: (function(y),) * 2, ops.array(x), [])[:2])


@pytest.mark.parametrize(
    "loss",
    [
        losses.CategoricalCrossentropy(),
        losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2),
        losses.CategoricalFocalCrossentropy(from_logits=True),
        losses.CategoricalGeneralizedCrossEntropy(),
        losses.CategoricalHinge(),
        losses.CosineSimilarity(),
        losses.KLDivergence(),
        losses.SparseCategoricalCrossentropy(from_logits=True),
    ],
    ids=lambda loss: loss.name,
)
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.torch
def test_loss(loss, side):
    (y_true, own), scores = labels(loss, side), padded(ROWS, side)
    rows = [gradient(lambda y, i=i: loss(own[i], y) * WEIGHTS[i], ROWS[i][None]) for i in FILLED]
    ours = kv.losses.Masked(loss)
    value, slope = gradient(lambda y: ours(y_true, masked(y, side), WEIGHTS), scores)
    total = sum(value for value, _ in rows)
    assert_close(value, total / 3)
    assert_close(slope[~np.isnan(scores)], np.concatenate([each[0] for _, each in rows]) / 3)
    assert_close(slope[np.isnan(scores)], 0)
    assert_close(kv.metrics.Masked(loss)(y_true, masked(scores, side), WEIGHTS), total / 6)


@pytest.mark.parametrize(
    "make",
    [
        metrics.CategoricalAccuracy,
        metrics.SparseCategoricalAccuracy,
        metrics.CosineSimilarity,
        metrics.KLDivergence,
        lambda: metrics.TopKCategoricalAccuracy(2),
        lambda: metrics.SparseTopKCategoricalAccuracy(2),
    ],
)
def test_metric(make):
    stock = make()
    y_true, own = labels(stock, "left")
    for i in FILLED:
        stock.update_state(own[i], ROWS[i][None] - 0.3, WEIGHTS[i : i + 1])
    y_pred = masked(padded(ROWS, "left") - 0.3, "left")
    assert_close(kv.metrics.Masked(make())(y_true, y_pred, WEIGHTS), stock.result())


@pytest.mark.portable
@pytest.mark.oldest
def test_span_selection_in_fit():
    model = keras.Sequential([kv.layers.SequenceMask(side="left"), kv.layers.Softmax()])
    scores = [kv.metrics.Masked("accuracy"), kv.metrics.Perplexity()]
    model.compile(loss=kv.losses.Masked("sparse_categorical_crossentropy"), metrics=scores)
    x = np.array([[9, 0, np.log(3)], [0, 0, np.log(2)]], "float32"), np.array([2, 3])
    loss = -np.log([3 / 4, 1 / 4]).mean()
    assert model.evaluate(x, np.array([1, 0]), verbose=0) == pytest.approx(
        [loss, 0.5, np.exp(loss)], rel=1e-5
    )


def test_positions_that_are_not_valid_steps():
    y_pred = kv.layers.SequenceMask()(np.array([[0, 0, 9]] * 2, "float32"), [2, 2])
    loss = kv.losses.Masked(losses.SparseCategoricalCrossentropy(True, ignore_class=-100))
    with pytest.raises(ValueError, match="position of row 1 is 2 but the row has 2 valid steps"):
        loss(np.array([0, 2]), y_pred)
    assert_close(loss(np.array([[0], [-100]]), y_pred), np.log(2))
    assert_close(loss(np.array([0, 2]), y_pred, np.array([1, 0])), np.log(2) / 2)
    with pytest.raises(ValueError, match="a position for each row"):
        loss(np.zeros((2, 3)), y_pred)


def test_a_step_of_weight_zero_is_no_candidate():
    y_pred = kv.layers.SequenceMask()(np.array([[0, 9, 0, 9]], "float32"), [3])
    loss = kv.losses.Masked(losses.CategoricalCrossentropy(from_logits=True))
    assert_close(loss(np.array([[1, np.nan, 0, 0]]), y_pred, np.array([[1, 0, 1, 1]])), np.log(2))


@pytest.mark.portable
@pytest.mark.parametrize("wrap", [kv.losses.Masked, kv.metrics.Masked])
def test_a_function_is_taken_step_by_step_only_if_that_is_proved(wrap):
    y_true, y_pred = padded(ONE_HOT), masked(padded(ROWS))
    expected = np.mean(np.square(np.concatenate(ONE_HOT) - np.concatenate(ROWS)))
    for function in (
        lambda a, b: ops.square(a - b),
        lambda a, b: 2 * ops.mean(ops.square(a - b), axis=-1) - losses.mean_squared_error(a, b),
    ):
        assert_close(wrap(function)(y_true, y_pred), expected)
    for function in (
        lambda a, b: -ops.mean(a * ops.log_softmax(b), axis=-1),
        lambda a, b: ops.sum(a * b, axis=-1),
        lambda a, b: ops.sqrt(ops.mean(ops.square(a - b), axis=-1)),
    ):
        with pytest.raises(ValueError, match="more along it than take a mean"):
            wrap(function)(y_true, y_pred)


@pytest.mark.tensorflow
@pytest.mark.parametrize("jit", [False, True])
def test_in_a_graph_of_any_shape(jit):
    import tensorflow as tf

    dense = kv.losses.Masked(losses.CategoricalCrossentropy(True, label_smoothing=0.1))
    sparse = kv.losses.Masked(losses.SparseCategoricalCrossentropy(True))
    grid, row = tf.TensorSpec((None, None)), tf.TensorSpec((None,), "int32")

    @tf.function(input_signature=[grid, grid, grid, row, row], jit_compile=jit)
    def run(x, y, weights, positions, lengths):
        with tf.GradientTape() as tape:
            tape.watch(x)
            scores, squares = kv.layers.SequenceMask()(x, lengths), kv.losses.Masked("mse")
            values = [dense(y, scores, weights), squares(y, scores, weights)]
            whole = kv.layers.SequenceMask()(x[..., None], lengths + 1)
            values.append(squares(y[..., None], whole, weights))
        return tf.stack([*values, sparse(positions, scores)]), tape.gradient(values, x)

    x, y, weights = tf.zeros((1, 4)), [[1, 0, np.nan, np.nan]], [[1.0, 1, 0, 0]]
    values, slope = run(x, y, weights, [2], [3])
    assert_close(values, np.array([np.log(2), 1 / 3, 1 / 4, np.log(3)]))
    assert_close(slope, np.array([[-0.45 - 2 / 3 - 2 / 4, 0.45, 0, 0]]))
    if jit:
        assert np.isnan(run(x, y, weights, [3], [3])[0][3])
