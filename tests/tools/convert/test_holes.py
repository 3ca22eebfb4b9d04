"""A masked value inside a row, and a model that was trained on left padding."""

import causal_models as models
import keras
import numpy as np
import pytest
from helpers import alone, assert_close, host, marked, mask_of, randomize, register
from keras import layers as stock
from keras import ops

import keras_varlen as kv
from keras_varlen.layers._wrapper import unpadded_layers

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking", "error:.*but slow")
ROWS = [np.array(row, "int32") for row in ([3, 0, 0, 5, 1, 0, 2], [4, 2], [7, 0, 9])]
mean, most = stock.GlobalAveragePooling1D, stock.GlobalMaxPooling1D


@pytest.mark.portable
@pytest.mark.oldest
def test_a_masked_value_is_a_step_to_a_convolution():
    window = stock.Conv1D(1, 2, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((None, 1)), stock.Masking(0), window, most()])
    x = np.float32([[1, 0, 2, 0, 0], [0, 0, 1, 0, 2]])[..., None]
    assert_close(kv.convert(model)(x), [[2], [2]])


@register
class Pooling(keras.Layer):
    def call(self, x, mask=None):
        weights = ops.cast(mask, x.dtype)[..., None]
        return ops.sum(x * weights, 1) / ops.maximum(ops.sum(weights, 1), 1)

    def compute_output_shape(self, shape):
        return shape[0], shape[2]


@register
class Last(Pooling):
    def call(self, x, mask=None):
        count = ops.sum(ops.cast(mask, "int32"), 1)
        return ops.take_along_axis(x, (count - 1)[:, None, None], 1)[:, 0]


@register
class Gated(keras.Layer):
    """Its mean has no value for an empty row."""

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], shape[-1]))

    def call(self, x, mask=None):
        weights = ops.cast(mask, x.dtype)[..., None]
        return x * ops.sigmoid(ops.sum(x * weights, 1) / ops.sum(weights, 1) @ self.kernel)[:, None]


def table():
    return models.embedding(mask_zero=True)


def window():
    return stock.Conv1D(3, 2, padding="same")


def frozen():
    base = keras.Sequential([table(), stock.Dropout(0.5), stock.GRU(3, return_sequences=True)])
    return lambda x: base(x, training=False)


def branches(x):
    return stock.Concatenate()([most()(window()(x)), stock.LSTM(2)(x)])


def attend(x):
    return stock.MultiHeadAttention(2, 2)(x, x)


def twice(x):
    shared, add = stock.GRU(8, return_sequences=True), stock.Add()
    return add([x, shared(add([x, shared(x)]))])


CHAINS = {
    "shared": lambda: [table(), twice, most()],
    "window": lambda: [table(), window(), stock.GRU(2)],
    "lost": lambda: [table(), ops.tanh, mean()],
    "recurrent": lambda: [table(), stock.GRU(3, return_sequences=True), window(), mean()],
    "both ways": lambda: [
        table(),
        stock.Bidirectional(stock.GRU(2, return_sequences=True)),
        most(),
    ],
    "branches": lambda: [table(), branches],
    "nested": lambda: [frozen(), most()],
    "normalised": lambda: [table(), stock.BatchNormalization(), window(), most()],
    "own pooling": lambda: [table(), stock.Dense(3), Pooling()],
    "last by count": lambda: [table(), Last()],
    "gated": lambda: [table(), Gated(), most()],
    "positions": lambda: [models.MaskingPositions(), models.Block(), models.Block(), mean()],
    "own attention mask": lambda: [models.MaskingPositions(), models.Block(2), window(), most()],
    "after attention": lambda: [table(), attend, window(), most()],
    "steps": lambda: [models.MaskingPositions(), models.Block(), stock.Dense(2)],
    "skipped throughout": lambda: [table(), stock.GRU(3, return_sequences=True), mean()],
}


def chain(layers, width=None):
    x = y = keras.Input((width,), dtype="int32")
    for layer in layers:
        y = layer(y)
    model = keras.Model(x, y)
    randomize(model)
    return model


def valid(y):
    """Each row's results, without the steps that their mask leaves out."""
    is_masked = mask_of(y) is not None and mask_of(y).shape == y.shape[:2] and len(y.shape) > 2
    return [a[m] for a, m in zip(host(y), mask_of(y), strict=True)] if is_masked else list(host(y))


@pytest.mark.parametrize(
    "name", marked(CHAINS, portable=["recurrent", "positions"], oldest=["steps", "recurrent"])
)
def test_an_id_of_zero_is_what_it_is_to_the_original(name, tmp_path):
    model = chain(CHAINS[name]())
    expected = [valid(model(row[None]))[0] for row in ROWS]
    kv.convert(model).save(tmp_path / "copy.keras")
    classes = {"MaskingPositions": models.MaskingPositions, "Block": models.Block}
    copy = keras.saving.load_model(tmp_path / "copy.keras", classes)
    assert not unpadded_layers(copy)
    for side in ("left", "right"):
        x = kv.pad(ROWS, side=side, max_length=9)[0]
        assert_close(valid(copy(x, training=name == "nested")), expected, 1e-4)


@pytest.mark.portable
def test_an_empty_row_does_not_reach_a_layer_that_divides_by_its_mask():
    model = chain(CHAINS["gated"]())
    copy = kv.convert(model)
    for each in model, copy:
        each.compile("sgd", keras.losses.MeanSquaredError("sum"))
    model.train_on_batch(ROWS[0][None], np.ones((1, 8)))
    copy.train_on_batch(kv.pad([ROWS[0][:0], ROWS[0]], max_length=9)[0], np.ones((2, 8)))
    assert_close(copy.get_weights(), model.get_weights(), 1e-4)


def test_a_layer_that_divides_by_the_longest_row_sees_each_row_alone():
    class Scaled(Pooling):
        def call(self, x, mask=None):
            weights = ops.cast(mask, x.dtype)[..., None]
            return ops.sum(x * weights, 1) / ops.max(ops.sum(weights, 1))

    model, rows = chain([table(), Scaled()]), [np.array([3, 1, 2]), np.array([4])]
    with pytest.warns(UserWarning, match="`Unpadded`"):
        copy = kv.convert(model)
    assert_close(copy(kv.pad(rows)[0]), np.stack(alone(model, rows)))


def test_a_copy_converts_again():
    model = chain(CHAINS["steps"]())
    found = valid(kv.convert(kv.convert(model))(kv.pad(ROWS, side="left")[0]))
    assert_close(found, [valid(model(row[None]))[0] for row in ROWS], 1e-4)


def test_statistics_leave_out_the_masked_id():
    model = chain([table(), stock.BatchNormalization(momentum=0.0), window()])
    copy = kv.convert(model)
    copy(kv.pad(ROWS, max_length=9)[0], training=True)
    ids = np.concatenate(ROWS)
    assert_close(copy.non_trainable_weights[0], model.get_weights()[0][ids[ids > 0]].mean(0))


def test_a_step_is_padding_only_if_it_is_so_in_each_input():
    words, tags = models.ids("words"), models.ids("tags")
    model = keras.Model([words, tags], most()(window()(table()(words) + table()(tags))))
    randomize(model)
    x = np.array([[3, 0, 2, 1, 0]]), np.array([[0, 1, 0, 0, 0]])
    assert_close(kv.convert(model)(list(x)), model([each[:, :4] for each in x]))


@pytest.mark.parametrize("name", marked(["positions", "steps"], portable=["positions"]))
def test_positions_end_at_the_width_after_training_on_left_padding(name, tmp_path):
    model = chain(CHAINS[name](), 12)
    with pytest.raises(ValueError, match=r"'masking_positions.*`side='left'`.*`side='right'`"):
        kv.convert(model)
    kv.convert(model, side="left").save(tmp_path / "copy.keras")
    classes = {"MaskingPositions": models.MaskingPositions, "Block": models.Block}
    left = keras.saving.load_model(tmp_path / "copy.keras", classes)
    for copy, trained in ((left, "left"), (kv.convert(model, side="right"), "right")):
        expected = valid(model(kv.pad(ROWS, side=trained, max_length=12)[0]))
        for side, width in (("left", 12), ("right", 7), ("left", 20)):
            assert_close(valid(copy(kv.pad(ROWS, side=side, max_length=width)[0])), expected, 1e-4)
    with pytest.raises(ValueError, match="row 0 is greater than the width"):
        left(np.ones((1, 13), "int32"))


@pytest.mark.portable
def test_such_a_copy_predicts_and_trains_as_the_original_beside_an_empty_row():
    layers = [keras.Input((12,)), models.MaskingPositions(), stock.Dense(2, "tanh"), mean()]
    randomize(model := keras.Sequential(layers))
    copy, x = kv.convert(model, side="left"), kv.pad(ROWS, side="left", max_length=12)[0]
    assert_close(kv.predict(copy, ROWS, verbose=0), model(x))
    for each in model, copy:
        each.compile("sgd", keras.losses.MeanSquaredError("sum"))
    model.train_on_batch(x, np.ones((3, 2)))
    copy.train_on_batch(kv.pad([ROWS[0][:0], *ROWS])[0], np.ones((4, 2)))
    assert_close(copy.get_weights(), model.get_weights())


def test_a_declared_width_needs_no_side_without_positions():
    model = chain([table(), window(), stock.GRU(2)], 12)
    expected = np.stack(alone(lambda x: model.call(ops.convert_to_tensor(x)), ROWS))
    assert_close(kv.convert(model)(kv.pad(ROWS, side="left")[0]), expected)
