"""Activity penalties, statistics inside wrappers, resets, quantisation and `.h5` files."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    SumCell,
    alone,
    assert_close,
    host,
    mask_of,
    randomize,
    register,
    sequences,
)
from keras import layers as stock
from keras import ops

import keras_varlen as kv
from keras_varlen import layers
from tests.layers.test_normalization_attention import ROWS, masked, valid
from tests.layers.test_softmax_repeat_position import model_of

DOCUMENTS = [sequences([2, 1], 4), sequences([3], 4, seed=1)]


@register
def from_one(y):
    return ops.sum(ops.square(y - 1))


def logarithmic(y):
    return -ops.sum(ops.log(y))


def penalty(layer, *inputs):
    layer(*inputs)
    return sum(host(layer.losses))


def over_rows(penalties):
    """Joins the penalties of rows as this version of Keras does."""
    two_rows = penalty(stock.ActivityRegularization(l1=1.0), np.ones((2, 1), "float32"))
    return np.mean(penalties) if two_rows == 1 else np.sum(penalties)


def dense(regularizer):
    return stock.Dense(2, "sigmoid", activity_regularizer=regularizer)


@pytest.mark.portable
@pytest.mark.oldest
def test_a_penalty_counts_valid_steps():
    for wrap in (layers.KeepMask, layers.TimeDistributed):
        ones = stock.Dense(
            1, kernel_initializer="ones", bias_initializer="ones", activity_regularizer=L1
        )
        x = layers.SequenceMask()(np.array([[[1.0], [2.0], [9.0], [9.0]]]), [2])
        assert_close(penalty(wrap(ones), x), 5)
        assert ones.activity_regularizer is L1


L1 = keras.regularizers.L1(1.0)
STATES = {"return_sequences": True, "return_state": True}
PENALISED = {
    "convolution": lambda m, r: m.Conv1D(2, 2, 2, "same", activity_regularizer=r),
    "recurrent": lambda m, r: m.Bidirectional(m.RNN(SumCell(), activity_regularizer=r, **STATES)),
    "attention": lambda m, r: m.MultiHeadAttention(1, 2, activity_regularizer=r),
}


@pytest.mark.parametrize("name", PENALISED)
@pytest.mark.oldest
def test_our_layers_with_a_penalty_that_is_not_zero_at_zero(name):
    reference, ours = (PENALISED[name](m, from_one) for m in (stock, layers))
    count, rows = 2 if name == "attention" else 1, sequences([1, 3], 1)
    for layer in (reference, ours):
        layer.build(*[(None, None, 1)] * count)
    randomize(reference)
    ours.set_weights(reference.get_weights())
    expected = over_rows([penalty(reference, *[row[None]] * count) for row in rows])
    assert expected > 0
    assert_close(penalty(ours, *[masked(rows, "left")] * count), expected)


@pytest.mark.parametrize("wrap", [layers.KeepMask, layers.TimeDistributed])
def test_penalties_deep_inside_a_wrapper(wrap):
    inner = keras.Sequential([dense(logarithmic), stock.ActivityRegularization(l2=1.0)])
    layer = wrap(inner)
    found = penalty(layer, masked())
    assert_close(found, penalty(layer, masked(side="left")))
    assert penalty(layer, masked([ROWS[0][:0]])) == 0
    reference = keras.Sequential([dense(logarithmic), stock.ActivityRegularization(l2=1.0)])
    reference.build((None, None, 4))
    reference.set_weights(inner.get_weights())
    assert_close(found, over_rows([penalty(reference, row[None]) for row in ROWS]))


@pytest.mark.parametrize(
    "wrap",
    [
        layers.TimeDistributed,
        lambda layer: layers.TimeDistributed(layers.TimeDistributed(layer)),
        lambda layer: layers.TimeDistributed(layers.KeepMask(layer)),
        lambda layer: layers.KeepMask(layers.TimeDistributed(layer)),
    ],
)
@pytest.mark.oldest
def test_penalties_of_two_levels(wrap):
    inner = dense(from_one)
    found = penalty(wrap(inner), layers.SequenceMask()(*kv.pad(DOCUMENTS, depth=2)))
    assert_close(found, over_rows([penalty(inner, np.concatenate(d)[None]) for d in DOCUMENTS]))


class Late(keras.Layer):
    def build(self, input_shape):
        self.inner = stock.ActivityRegularization(l1=1.0)

    def call(self, x):
        return self.inner(x + 1)


class Holder(keras.Layer):
    def __init__(self):
        super().__init__()
        self.late = Late()

    def call(self, x):
        return self.late(x)


@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")
@pytest.mark.parametrize("wrap", [layers.KeepMask, layers.TimeDistributed])
@pytest.mark.portable
def test_a_layer_that_is_made_in_the_first_call(wrap):
    assert_close(penalty(wrap(Holder()), layers.SequenceMask()(np.ones((1, 4, 1)), [2])), 4)


def test_a_penalty_that_is_no_sum_over_steps_is_named():
    layer = layers.KeepMask(stock.Dense(1, name="odd", activity_regularizer=ops.mean))
    with pytest.raises(ValueError, match="'odd' is not a sum over steps"):
        layer(masked())


def test_statistics_over_other_rows_than_the_steps_are_refused():
    fold, unfold = (stock.Lambda(lambda x, n=n: ops.reshape(x, (-1, n))) for n in (1, 2))
    inner = keras.Sequential([fold, stock.BatchNormalization(name="norm"), unfold])
    x = layers.SequenceMask()(np.ones((1, 4, 2)), [2])
    with pytest.raises(ValueError, match="'norm', because its rows are not those of the wrapper"):
        layers.TimeDistributed(inner)(x, training=True)


@pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning")
@pytest.mark.parametrize("jit", [False, True] if BACKEND == "tensorflow" else ["auto"])
@pytest.mark.portable
def test_training_with_statistics_and_a_penalty_inside_time_distributed(jit):
    def encoder():
        norm = stock.BatchNormalization(momentum=0.5)
        return keras.Sequential([keras.Input((2, 2)), norm, stock.Flatten(), dense(from_one)])

    rows = [row.reshape(-1, 2, 2) for row in ROWS]
    reference, model = encoder(), model_of(layers.TimeDistributed(encoder()), (2, 2))
    model.set_weights(reference.get_weights())
    # The reference takes the 9 steps as its rows, and so divides the penalty by 9 and not 3.
    reference.layers[-1].activity_regularizer = lambda y: 3 * from_one(y)
    reference.compile("sgd", "mse", jit_compile=False, run_eagerly=BACKEND == "tensorflow")
    model.compile("sgd", kv.losses.Masked("mse"), jit_compile=jit)
    expected = reference.train_on_batch(np.concatenate(rows), np.zeros((9, 2)))
    loss = model.train_on_batch(kv.pad(rows, np.nan), np.zeros((3, 5, 2)))
    assert_close(np.array(loss), expected)
    assert_close(model.get_weights(), reference.get_weights())


@pytest.mark.parametrize("wrap", [layers.KeepMask, layers.TimeDistributed])
@pytest.mark.parametrize("module", [stock, layers])
@pytest.mark.oldest
def test_statistics_inside_a_wrapper(wrap, module):
    rows = [row.reshape(-1, 2, 2) for row in ROWS]
    steps = np.concatenate(rows)
    with keras.RematScope("full"):
        norm = module.BatchNormalization(axis=-2, epsilon=1e-9)
    y = wrap(keras.Sequential([norm]))(masked(rows), training=True)
    axes = {"axis": (0, 2), "keepdims": True}
    assert_close(valid(y), (steps - steps.mean(**axes)) / steps.std(**axes))


@pytest.mark.parametrize("rows", [[1], [False, True]])
@pytest.mark.portable
def test_reset_state_takes_rows(rows):
    x = np.ones((2, 3, 1), "float32")
    one_way = layers.RNN(SumCell(), stateful=True)
    both = layers.Bidirectional(stock.RNN(SumCell(), stateful=True))
    for layer in (one_way, both):
        layer(x, valid_length=[3, 2])
        layer.reset_state(rows)
        for column in host(layer(x, valid_length=[1, 1])).T:
            assert_close(column, [4, 1])
        with pytest.raises(ValueError, match="indices below 2"):
            layer.reset_state([2])
        with pytest.raises(ValueError, match="cannot repeat"):
            layer.reset_state([1, 1])
        layer.reset_states()
        assert_close(layer(x), 3)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.oldest
def test_a_quantised_embedding_keeps_its_masking(mode, tmp_path):
    table = np.stack(sequences([5], 4))[0]
    reference = stock.Embedding(5, 4, weights=table)
    ours = layers.Embedding(5, 4, weights=table, padding_id=-1)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), ours])
    reference.quantize(mode)
    model.quantize(mode)
    model.save(tmp_path / "model.keras")
    rows = [np.array([1, 4, 0], "int32"), np.array([2], "int32")]
    y = keras.saving.load_model(tmp_path / "model.keras")(kv.pad(rows, -1)[0])
    assert_close(y, kv.pad(alone(reference, rows))[0])
    assert mask_of(y).sum(1).tolist() == [3, 1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*do(es)? not (support|have a).*quantiz")
def test_quantised_layers_inside_ours():
    def network(x):
        x = layers.MultiHeadAttention(1, 2)(x, x)
        return layers.KeepMask(stock.Dense(2))(layers.TimeDistributed(stock.Dense(2))(x))

    model = model_of(network)
    model.quantize("int8")
    y = model(kv.pad(ROWS, np.nan))
    assert_close(y[2, :3], model(kv.pad(ROWS[2:]))[0])
    assert_close(y[2, 3:], 0)


@pytest.mark.oldest
def test_h5_loads_or_is_refused(tmp_path):
    x, path = kv.pad(ROWS), tmp_path / "model.h5"
    on_a_pair = keras.Sequential([layers.SequenceMask(), stock.Dense(2)])
    on_a_pair(x)
    with pytest.raises(ValueError, match=r"Save it as `\.keras`"):
        on_a_pair.save(path)
    model = model_of(on_a_pair.layers[1])
    model.save(path)
    assert_close(keras.saving.load_model(path)(x), model(x))
