"""What `kv.convert` keeps under XLA, what it leaves to `Unpadded`, and what it copies."""

import warnings

import keras
import numpy as np
import pytest
from helpers import alone, assert_close, host, marked, mask_of, randomize, sequences
from keras import layers as stock
from keras import ops
from saved_models import SAVED
from stock_models import WEIGHTED

import keras_varlen as kv
from keras_varlen.layers._wrapper import unpadded_layers

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
ROWS = sequences([7, 3, 4], 4)
mean = stock.GlobalAveragePooling1D


class Positions(keras.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(40, shape[-1]))

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]

    def compute_output_shape(self, shape):
        return shape


class Attention(keras.Layer):
    """Written by hand. With `masks`, it takes the mask."""

    def __init__(self, masks, **kwargs):
        super().__init__(**kwargs)
        self.masks, self.project = masks, stock.Dense(4)

    def call(self, x, mask=None):
        scores = ops.matmul(self.project(x), ops.swapaxes(x, 1, 2))
        if self.masks and mask is not None:
            scores = ops.where(mask[:, None], scores, -1e9)
        return ops.matmul(ops.softmax(scores), x)


class ClassToken(keras.Layer):
    def build(self, shape):
        self.token = self.add_weight(shape=(1, 1, shape[-1]))

    def call(self, x):
        return ops.concatenate([ops.tile(self.token, (ops.shape(x)[0], 1, 1)), x], axis=1)


class AtLeastFour(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.conv = stock.Conv1D(4, 3, padding="same")

    def call(self, x):
        if (x.shape[1] or 4) < 4:
            x = ops.pad(x, ((0, 0), (0, 4 - x.shape[1]), (0, 0)))
        return ops.mean(self.conv(x), 1)


def on_video(layer):
    return lambda x: stock.Reshape((-1, 2, 2, 1))(x) if layer is None else layer(on_video(None)(x))


FAST = {
    "variance": lambda x: ops.var(stock.Rescaling(1 / 255)(x), axis=1),
    "deviation": lambda x: ops.std(x, axis=(1, 2), keepdims=True)[:, 0],
    "moments": lambda x: ops.concatenate(ops.moments(x, [1]), -1),
    "last step": lambda x: x[:, -1:],
    "last two": lambda x: x[:, -2:],
    "tail": lambda x: stock.Lambda(lambda t: ops.max(t[:, -24:], axis=1))(x),
    "head": lambda x: x[:, :5, 1:],
    "steps by index": lambda x: x[:, 2] - x[:, -3, ::-1],
    "strides": lambda x: ops.concatenate([x[:, 1:-1:2], x[:, -2::-2]], 1),
    "differences": lambda x: ops.diff(x, 2, axis=1),
    "extremes": lambda x: ops.prod(x, 1) + ops.logsumexp(x, 1) + ops.argmax(x, 1),
    "any": lambda x: ops.cast(ops.all(x < -0.1, 1) | ops.any(ops.equal(x, 0), 1), "float32"),
    "3-D max": on_video(stock.MaxPooling3D(2, padding="same")),
    "3-D mean": on_video(stock.AveragePooling3D(2, 1, "same")),
    "3-D global max": on_video(stock.GlobalMaxPooling3D()),
    "3-D global mean": on_video(stock.GlobalAveragePooling3D()),
    "positions": lambda x: Positions()(x),
    "attention with the mask": lambda x: Attention(True)(x),
    "transposed and back": lambda x: ops.swapaxes(ops.softmax(ops.swapaxes(x, 1, 2), 1), 1, 2),
    "transposed in a Lambda": lambda x: ops.swapaxes(
        stock.Lambda(lambda t: ops.swapaxes(ops.tanh(t), 1, 2))(x), 1, 2
    ),
    "attention mask": lambda x: stock.MultiHeadAttention(1, 2)(
        x, x, attention_mask=(x[..., 0] > -9)[:, None]
    ),
}
SLOW = {
    "median": lambda x: ops.median(x, axis=1),
    "attention by hand": lambda x: Attention(False)(x),
    "attention in operations": lambda x: ops.softmax(x @ ops.swapaxes(x, 1, 2)) @ x,
    "class token": lambda x: mean()(ClassToken()(x)),
    "channels first": lambda x: stock.Permute((2, 1))(
        stock.AveragePooling1D(2, data_format="channels_first")(stock.Permute((2, 1))(x))
    ),
    "a branch on the width": lambda x: AtLeastFour()(x),
    "flattened": lambda x: stock.Flatten()(x),
}


def functional(function):
    x = keras.Input((None, 4))
    model = keras.Model(x, function(x))
    randomize(model)
    return model


def assert_as_alone(model, y):
    rows = list(host(y))
    rows = rows if mask_of(y) is None else [a[m] for a, m in zip(rows, mask_of(y), strict=True)]
    assert_close(rows, alone(model, ROWS), 1e-4)


@pytest.mark.parametrize(
    "name", marked(FAST, jax=["positions"], torch=["last two", "attention with the mask"])
)
def test_it_needs_no_unpadded(name):
    model = functional(FAST[name])
    with warnings.catch_warnings(action="error", category=UserWarning):
        copy = kv.convert(model)
    assert not unpadded_layers(copy)
    assert_as_alone(model, copy(kv.pad(ROWS, np.nan, max_length=30)))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["saved_model", "onnx", "litert"])
def test_those_export_to_every_format(format, tmp_path):
    names = "variance", "last two", "strides", "differences", "positions", "attention with the mask"
    names += "3-D max", "3-D mean", "3-D global max"
    copy = kv.convert(functional(lambda x: [FAST[name](x) for name in names]))
    kv.export(copy, tmp_path / "model", examples=ROWS, format=format)  # It compares the results.
    assert (tmp_path / "model").exists()


@pytest.mark.parametrize("name", marked(SLOW, portable=["class token"]))
def test_it_is_exact_in_unpadded(name):
    model = functional(SLOW[name])
    with pytest.warns(UserWarning, match=r"`Unpadded`.*(layer|operation) '.*`time_behaviour`"):
        copy = kv.convert(model)
    assert_as_alone(model, copy(kv.pad(ROWS, np.nan, max_length=9)))


@pytest.mark.filterwarnings("ignore:.*exact, but slow")
def test_a_matrix_of_neighbours():
    x, adjacency = keras.Input((None, 1)), keras.Input((None, None))
    copy = kv.convert(keras.Model([x, adjacency], ops.matmul(adjacency, x + 1)))
    rows = [[[1.0], [3.0]], [[5.0]]], [[[1.0, 1.0], [0.0, 1.0]], [[2.0]]]
    assert_close(kv.predict(copy, rows, verbose=0), [np.array([[6], [4]]), np.array([[12]])])


@pytest.mark.filterwarnings("ignore:.*exact, but slow")
def test_a_loss_over_steps():
    class Penalised(keras.Layer):
        def call(self, x):
            self.add_loss(ops.mean(x))
            return x

    copy = kv.convert(keras.Sequential([keras.Input((None, 1)), Penalised()]))
    copy(kv.pad([[[1.0], [3.0]], [[6.0]]], max_length=4))
    assert_close(sum(copy.losses), 4)


def test_attributes_outside_the_config_and_a_constructor_without_keywords():
    class Clipped(keras.Layer):
        def __init__(self):
            super().__init__()
            self.limit = 1e9

        def call(self, x):
            return ops.minimum(x, self.limit)

    layer = Clipped()
    layer.limit = 100.0
    copy = kv.convert(keras.Sequential([keras.Input((None, 1)), layer]))
    assert_close(copy(kv.pad([[[500.0]]])), [[[100]]])


@pytest.mark.portable
def test_the_copy_of_a_layer_reads_its_own_weights():
    model = functional(Positions())
    copy = kv.convert(model)
    copy.set_weights([np.zeros((40, 4))])
    assert_close(copy(kv.pad(ROWS[:1]))[0], ROWS[0])


@pytest.mark.portable
def test_a_loss_of_the_model_itself_is_not_dropped(tmp_path):
    class Own(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return 100 * ops.mean(ops.abs(y - y_pred))

    copy = kv.convert(Own([keras.Input((None, 4)), mean()]))
    copy.save(tmp_path / "copy.keras")
    loaded = keras.saving.load_model(tmp_path / "copy.keras")
    assert_close(copy.predict(kv.pad(ROWS), verbose=0), np.stack([row.mean(0) for row in ROWS]))
    for each in copy, loaded, kv.convert(loaded):
        each.compile("sgd", "mse")
        with pytest.raises((ValueError, RuntimeError), match="`Own` has its own `compute_loss`"):
            each.evaluate(kv.pad(ROWS), np.zeros((3, 4)), verbose=0)


@pytest.mark.tensorflow
def test_a_layer_that_needs_a_known_width_keeps_it():
    class Static(keras.Layer):
        def call(self, x):
            return x + ops.convert_to_tensor(np.eye(30, 4, dtype="float32"))[: x.shape[1]]

    x = keras.Input((30, 4))
    copy = kv.convert(keras.Model(x, mean()(Static()(x))))
    expected = [(row + np.eye(len(row), 4)).mean(0) for row in ROWS]
    assert_close(kv.predict(copy, ROWS, verbose=0), np.stack(expected))


def test_a_subclass_of_a_stock_embedding():
    ids, table = (
        keras.Input((None,), dtype="int32"),
        stock.ReversibleEmbedding(3, 1, mask_zero=True),
    )
    model = keras.Model(ids, mean()(table(ids) + 1))
    table.set_weights([np.arange(3)[:, None]])
    assert_close(kv.convert(model)(np.array([[1, 2, 0, 0]])), [[2.5]])


def test_vectors_may_be_masked_before_a_batch_normalization():
    x = np.array([[1, 2], [0, 0], [3, 6]], "float32")
    model, ours = (
        keras.Sequential([keras.Input((2,)), stock.Masking(), kind()])
        for kind in (stock.BatchNormalization, kv.layers.BatchNormalization)
    )
    expected = host(model(x, training=True))[::2]
    assert_close(host(ours(x, training=True))[::2], expected)
    assert_close(host(kv.convert(model)(x, training=True))[::2], expected)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", WEIGHTED)
def test_weights_that_a_release_saved_from_its_copy(name, version):
    path = SAVED / f"{name}_{version}.weights.h5"
    copy = kv.convert(WEIGHTED[name]())
    copy.load_weights(path)
    assert_close(copy(kv.pad(ROWS)), np.load(SAVED / f"{name}_{version}.npy"), 1e-4)


def test_weights_of_another_model_are_refused():
    with pytest.raises(ValueError, match="could not be loaded"):
        kv.convert(WEIGHTED["nested"]()).load_weights(SAVED / "wrapped_2.weights.h5")
