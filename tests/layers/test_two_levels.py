"""Sequences of sequences, against each word alone through stock Keras, or arithmetic."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, alone, assert_close, host, mask_of, randomize, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen import layers
from keras_varlen._backend import native

IDS = [[[1, 2, 3], [4]], [], [[2, 2], [3], [1, 4]]]
ROWS = [sequences([len(word) for word in row], 2, seed) for seed, row in enumerate(IDS)]
WORDS = [word for row in ROWS for word in row]
STEPS = [[True, True, False], [False] * 3, [True] * 3]


def masked(rows=ROWS, side="right"):
    return layers.SequenceMask(side=side)(*kv.pad(rows, np.nan, side=side, depth=2))


def valid(y):
    return host(y)[mask_of(y)]


def inputs(*features, dtype="float32"):
    lengths = keras.Input((), dtype="int32"), keras.Input((None,), dtype="int32")
    return keras.Input((None, None, *features), dtype=dtype), lengths


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.portable
@pytest.mark.oldest
def test_both_levels_are_masked_whatever_inner_holds_at_padded_steps(side):
    x, (outer, inner) = kv.pad(IDS, 9, side=side, depth=2)
    layer = layers.SequenceMask(-1, side=side)
    traced = native.staged_with(lambda *args: layer(args[0], args[1:]), [])
    for junk in (-5, np.nan, 1e12):
        lengths = outer, np.where(inner > 0, inner, junk)
        for y in (layer(x, lengths), layer(x, valid_length=list(lengths)), layer((x, lengths))):
            assert_close(y, np.where(x == 9, -1, x))
            assert (mask_of(y) == (x != 9)).all()
        assert_close(traced(*map(ops.array, (x, *lengths))), np.where(x == 9, -1, x))


@pytest.mark.parametrize(
    ("outer", "inner", "message"),
    [
        ([2], [[1, 4]], "row 0, step 1 is 4, which exceeds the 3"),
        ([2], [[-1, 1]], "row 0, step 0 is -1, which is negative"),
        ([2], [[1, 1.5]], "whole number"),
        ([3], [[1, 1]], "row 0 is 3"),
        ([1], [[1, 1, 1]], "one length a step"),
    ],
)
def test_bad_lengths_raise(outer, inner, message):
    with pytest.raises(ValueError, match=message):
        layers.SequenceMask()(np.ones((1, 2, 3)), (outer, inner))


@pytest.mark.tensorflow
def test_bad_inner_lengths_raise_in_a_graph():
    import tensorflow as tf

    specs = [tf.TensorSpec([None] * rank, "int32") for rank in (3, 1, 2)]
    layer = layers.SequenceMask()
    run = tf.function(lambda x, *lengths: layer(x, lengths), input_signature=specs)
    for inner, message in (([[1, 4]], r"row\] \[0\] \[step\] \[1"), ([[1]], "has shape")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            run(np.ones((1, 2, 3), "int32"), [2], inner)


def test_what_takes_one_level_refuses_two():
    x, lengths = kv.pad(IDS, depth=2)
    for call in (
        lambda: layers.GRU(2)(x, valid_length=lengths),
        lambda: layers.SequenceLast()(x, lengths),
        lambda: layers.SequenceLast()(*inputs()),
        lambda: layers.SequenceReverse()(masked()),
        lambda: layers.KeepMask(keras.layers.Add())(
            [masked(), layers.SequenceMask()(masked(), lengths[0])]
        ),
        lambda: kv.ops.sequence_mask(x, lengths),
        lambda: kv.unroll(keras.layers.GRUCell(2), x, lengths),
    ):
        with pytest.raises(ValueError, match="TimeDistributed"):
            call()
    with pytest.raises(ValueError, match="`outer` alone"):
        layers.SequenceMask()(x[:, :, 0], lengths)


def gru(module, **options):
    return module.GRU(2, **options, **({"engine": "loop"} if module is layers else {}))


def cnn(module):
    return keras.Sequential([module.Conv1D(2, 2, padding="same"), module.GlobalMaxPooling1D()])


@pytest.mark.filterwarnings("error:Layer .* mask")
@pytest.mark.parametrize(
    ("make", "rank"),
    [
        (gru, 2),
        (cnn, 2),
        (lambda _: keras.layers.Dense(3), 3),
        (lambda module: keras.Sequential([module.Conv1D(2, 2, strides=2, padding="same")]), 3),
    ],
)
@pytest.mark.torch
@pytest.mark.oldest
def test_time_distributed_equals_each_word_alone(make, rank):
    stock, ours = make(keras.layers), layers.TimeDistributed(make(layers))
    stock.build((None, None, 2))
    randomize(stock)
    ours(masked())
    ours.set_weights(stock.get_weights())
    expected = (np.stack if rank == 2 else np.concatenate)(alone(stock, WORDS))
    assert len(kv.ops.get_mask(ours(layers.SequenceMask()(*inputs(2)))).shape) == rank
    y = ours(masked(side="left"))
    assert mask_of(y).ndim == rank
    assert_close(valid(y), expected)
    assert_close(host(y)[~mask_of(y)], 0)


def test_a_dense_layer_on_the_inner_axis_itself_leaves_the_mask_of_the_steps():
    x = layers.SequenceMask()(*kv.pad(IDS, depth=2, dtype="float32"))
    for units in (2, 3):
        y = layers.TimeDistributed(keras.layers.Dense(units, kernel_initializer="ones"))(x)
        assert mask_of(y).tolist() == STEPS
        assert_close(valid(y), np.repeat([[6], [4], [4], [3], [5]], units, 1))


def test_time_distributed_hands_on_the_mask_that_its_layer_makes():
    embed = keras.layers.Embedding(4, 1, weights=np.arange(4.0)[:, None], mask_zero=True)
    ids = keras.Input((None, None), dtype="int32")
    letters = layers.TimeDistributed(embed)(ids)
    words = layers.TimeDistributed(layers.GlobalAveragePooling1D())(letters)
    assert [len(kv.ops.get_mask(y).shape) for y in (letters, words)] == [3, 2]
    model = keras.Model(ids, layers.GlobalAveragePooling1D()(words))
    assert_close(model(np.array([[[1, 2, 0], [3, 0, 0], [0, 0, 0]]])), [[2.25]])

    own = layers.TimeDistributed(layers.Embedding(4, 1, padding_id=3))
    y = own(layers.SequenceMask()(np.array([[[1, 3], [1, 1]]]), [1]))
    assert mask_of(y).tolist() == [[[True, False], [False, False]]]


def test_an_empty_word_is_padding_until_the_outer_lengths_say_otherwise():
    x, (outer, inner) = kv.pad([[[[4.0]], np.zeros((0, 1))]], depth=2)
    encode = layers.TimeDistributed(layers.GlobalAveragePooling1D())
    words = encode(layers.SequenceMask()(x, (outer, inner)))
    assert_close(layers.GlobalAveragePooling1D()(words), [[4]])
    assert_close(layers.GlobalAveragePooling1D()(layers.SequenceMask()(words, outer)), [[2]])
    for shape in ((0, 2, 1), (1, 2, 0)):
        lengths = np.zeros(shape[:1], int), np.zeros(shape[:2], int)
        y = encode(layers.SequenceMask()(np.ones((*shape, 1)), lengths))
        assert_close(y, np.zeros((*shape[:2], 1)))


def test_a_stock_mean_over_padded_words_leaves_the_gradients_right():
    dense = keras.layers.Dense(1)
    layer = layers.TimeDistributed(keras.Sequential([dense, keras.layers.GlobalAveragePooling1D()]))
    layer(masked())
    slopes = native.differentiate(lambda _: (ops.sum(layer(masked())),) * 2, [], dense.weights)[2]
    assert_close(slopes, [sum(word.mean(0) for word in WORDS)[:, None], np.array([5])])


@pytest.mark.oldest
def test_step_wise_layers_keep_both_levels():
    steps = np.concatenate(WORDS)
    assert_close(valid(layers.KeepMask(lambda x: x + 1)(masked())), steps + 1)
    norm, nested = (layers.BatchNormalization(epsilon=1e-9) for _ in range(2))
    for layer in (norm, layers.TimeDistributed(keras.Sequential([nested]))):
        assert_close(valid(layer(masked(), training=True)), (steps - steps.mean(0)) / steps.std(0))
    late = keras.Sequential([layers.GlobalMaxPooling1D(), layers.BatchNormalization(epsilon=1e-9)])
    tops = np.stack([word.max(0) for word in WORDS])
    y = layers.TimeDistributed(late)(masked(), training=True)
    assert_close(valid(y), (tops - tops.mean(0)) / tops.std(0))


@pytest.mark.parametrize("weight_rank", [1, 2, 3])
@pytest.mark.parametrize("features", [(), (1,)])
def test_losses_and_metrics_count_inner_steps(features, weight_rank):
    x, lengths = kv.pad(IDS, np.nan, depth=2, dtype="float32")
    mask = ~np.isnan(x)
    y_pred = layers.SequenceMask(np.nan)(x.reshape(*x.shape, *features), lengths)
    weights = np.random.default_rng(0).uniform(1, 2, x.shape[:weight_rank]).astype("float32")
    each = np.broadcast_to(weights.reshape(weights.shape + (1,) * (3 - weight_rank)), x.shape)
    errors = np.where(mask, x**2 * each, 0)
    assert_close(kv.losses.Masked("mse")(x * 0, y_pred, weights), errors.sum() / mask.sum())
    unreduced = kv.losses.Masked(keras.losses.MeanSquaredError(reduction=None))
    assert_close(unreduced(x * 0, y_pred, weights), errors)
    assert_close(kv.metrics.Masked("mse")(x * 0, y_pred, weights), errors.sum() / each[mask].sum())


def test_pooled_losses_on_two_levels():
    y_pred = masked([[abs(word) for word in row] for row in ROWS])
    y_true, dice = np.ones(y_pred.shape), keras.losses.Dice()
    words = [dice(np.ones(word.shape), abs(word)) for word in WORDS]
    actual = kv.losses.Masked(keras.losses.Dice(axis=(2, 3)))(y_true, y_pred)
    assert_close(actual, np.mean(host(words)))
    for loss in ("ctc", keras.losses.Dice(axis=1), keras.losses.CosineSimilarity(axis=2)):
        with pytest.raises(ValueError, match=r"two levels|inner steps|each step"):
            kv.losses.Masked(loss)(y_true, y_pred)


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.portable
@pytest.mark.oldest
def test_in_fit_and_after_saving(functional, tmp_path):
    table = np.random.default_rng(0).normal(size=(5, 2)).astype("float32")
    embed, softmax = layers.Embedding(5, 2), keras.layers.Activation("softmax")
    parts = [layers.SequenceMask(), embed, layers.TimeDistributed(softmax)]
    data = kv.pad(IDS, 99, depth=2)
    if functional:
        y = x = inputs(dtype="int32")
        for part in parts:
            y = part(y)
        model = keras.Model(x, y)
    else:
        model = keras.Sequential(parts)
    model(data)
    embed.set_weights([table])
    metrics = [kv.metrics.Masked(keras.metrics.F1Score("micro"), "f1")]
    jit = BACKEND == "jax" or (BACKEND == "tensorflow" and functional)
    loss = kv.losses.Masked("categorical_crossentropy")
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=metrics, jit_compile=jit)
    labels, weights = np.eye(2)[data[0] % 2], np.array([1.0, 7.0, 3.0])
    history = model.fit(data, labels, sample_weight=weights, verbose=0).history

    ids = np.array([n for row in IDS for word in row for n in word])
    chances = np.exp(table[ids]) / np.exp(table[ids]).sum(1, keepdims=True)
    entropy = -np.log(chances[np.arange(9), ids % 2]) * np.repeat([1, 3], [4, 5])
    assert history["loss"] == pytest.approx([entropy.mean()], rel=1e-5)
    assert history["f1"] == pytest.approx([(chances.argmax(1) == ids % 2).mean()], rel=1e-5)
    model.save(tmp_path / "model.keras")
    assert_close(valid(keras.saving.load_model(tmp_path / "model.keras")(data)), chances)
