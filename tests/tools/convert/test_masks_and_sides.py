"""A mask input, and padding on the left or in holes. Expected values are the rows alone."""

import causal_models as models
import keras
import numpy as np
import pytest
from helpers import alone, assert_close, host, marked, randomize, sequences
from keras import layers as stock
from keras import ops

import keras_varlen as kv

ROWS = [np.random.default_rng(n).integers(1, models.IDS, n) for n in (6, 2, 4)]
LEFT, RIGHT = (keras.utils.pad_sequences(ROWS, 9, padding=side) for side in ("pre", "post"))
HOLES = np.insert(RIGHT[:, :7], [0, 1], 0, axis=1)


class Encoder(keras.Layer):
    """Attention by hand, with ALiBi's bias for the distance between steps."""

    def call(self, x, padding_mask):
        steps = ops.arange(ops.shape(x)[1], dtype="float32")
        scores = ops.einsum("bqd,bkd->bqk", x, x) - ops.abs(steps[:, None] - steps)
        scores += (1 - ops.cast(padding_mask[:, None], "float32")) * -1e9
        return ops.softmax(scores) @ x


def in_a_block(x, mask):
    return Encoder()(x, padding_mask=mask)[:, 0]


def by_operations(x, mask):
    attention = stock.MultiHeadAttention(1, 4, **models.WINDOW)
    x = attention(x, x, attention_mask=mask[:, None, :])
    weights = ops.cast(ops.expand_dims(mask, -1), "float32")
    return ops.sum(x * weights, axis=1) / ops.sum(weights, axis=1)


def as_an_argument(x, mask):
    return stock.GRU(3)(x, mask=ops.cast(mask, "bool"))


def with_mask(body, name="padding_mask", dtype="int32"):
    x = {"ids": models.ids("ids"), name: keras.Input((None,), dtype=dtype, name=name)}
    return models.ready(keras.Model(x, body(models.Positions()(x["ids"]), x[name])))


def rows_alone(model, name="padding_mask"):
    ones = [np.ones((1, len(row)), "int32") for row in ROWS]
    return np.concatenate(
        [host(model({"ids": x[None], name: m})) for x, m in zip(ROWS, ones, strict=True)]
    )


@pytest.mark.parametrize(
    ("body", "name", "dtype", "axes"),
    [
        pytest.param(in_a_block, "padding_mask", "bool", None, marks=pytest.mark.torch),
        pytest.param(by_operations, "attention_mask", "int32", None, marks=pytest.mark.oldest),
        (as_an_argument, "keep", "int32", None),
        (in_a_block, "keep", "float32", {"keep": "mask(t)"}),
    ],
)
def test_a_mask_input_is_made_and_read(body, name, dtype, axes):
    model = with_mask(body, name, dtype)
    expected = rows_alone(model, name)
    assert_close(kv.predict(model, ROWS, axes=axes, verbose=0), expected, 1e-4)
    with pytest.raises(AssertionError, match="padded on the left"):
        kv.testing.assert_padding_invariant(model, ROWS, axes=axes)
    copy = kv.convert(model, axes=axes)
    assert {key: x.dtype for key, x in copy.input.items()} == {"ids": "int32", name: dtype}
    for x in (LEFT, RIGHT, HOLES):
        assert_close(copy({"ids": np.where(x, x, 3), name: (x > 0).astype(dtype)}), expected, 1e-4)
    kv.testing.assert_padding_invariant(copy, ROWS)


def test_a_mask_may_still_be_given_as_data():
    model = with_mask(in_a_block)
    data = {"ids": ROWS, "padding_mask": [np.ones_like(row) for row in ROWS]}
    assert_close(kv.predict(model, data, verbose=0), rows_alone(model), 1e-4)
    copy = kv.convert(model, examples=data)
    assert_close(copy({"ids": LEFT, "padding_mask": LEFT > 0}), rows_alone(model), 1e-4)


def test_each_mask_belongs_to_its_namesake():
    names = "title_ids", "title_padding_mask", "body_ids", "body_padding_mask"
    x = {name: models.ids(name) for name in names}
    title, body = (in_a_block(models.embedding()(x[a]), x[b]) for a, b in (names[:2], names[2:]))
    model = models.ready(keras.Model(x, title * body))
    expected = [
        host(model(dict(zip(names, (a[None], a[None] > 0, b[None], b[None] > 0), strict=True))))[0]
        for a, b in zip(ROWS, ROWS[::-1], strict=True)
    ]
    found = kv.predict(model, {"title_ids": ROWS, "body_ids": ROWS[::-1]}, verbose=0)
    assert_close(found, np.stack(expected), 1e-4)


@pytest.mark.parametrize("kind", ["Batches", pytest.param("bucket", marks=pytest.mark.tensorflow)])
def test_batches_have_the_mask(kind):
    model, labels = with_mask(as_an_argument, dtype="bool"), np.zeros((3, 3), "float32")
    model.compile(loss="mse")
    if kind == "Batches":
        batches = kv.data.Batches(ROWS, labels, model=model, max_shapes=1)
    else:
        tf = pytest.importorskip("tensorflow")
        examples = tf.data.Dataset.from_tensor_slices((tf.ragged.constant(ROWS), labels))
        batches = kv.data.bucket(examples, model=model, max_shapes=1)
    assert_close(np.array(model.evaluate(batches, verbose=0)), np.mean(rows_alone(model) ** 2))
    with pytest.raises(ValueError, match=r"takes a mask.* `model=`"):
        model.evaluate(kv.data.Batches(ROWS, labels), verbose=0)


class Counting(keras.Layer):
    """It takes the mask, but counts positions from the start of the batch."""

    supports_masking = True

    def call(self, x, mask=None):
        x = x + ops.sin(ops.arange(ops.shape(x)[1], dtype="float32"))[:, None]
        return Encoder.call(self, x, ops.ones_like(x[..., 0]) if mask is None else mask)


BY_VALUE = {
    "learned": lambda: [models.MaskingPositions(), models.Block()],
    "rotary": lambda: [models.embedding(mask_zero=True), models.Rotary(), models.Block(1)],
    "own count": lambda: [models.embedding(mask_zero=True), Counting()],
}


@pytest.mark.parametrize("name", marked(BY_VALUE, torch=list(BY_VALUE), oldest=["learned"]))
def test_a_model_that_masks_an_id_is_repaired_for_any_side(name):
    model = models.chain(*BY_VALUE[name](), stock.GlobalAveragePooling1D())
    with pytest.raises(AssertionError, match="on the left" if name != "rotary" else "mask"):
        kv.testing.assert_padding_invariant(model, ROWS)
    copy = kv.convert(model)
    for x in (LEFT, RIGHT, HOLES):
        assert_close(copy(x), np.stack(alone(model, map(np.trim_zeros, x))), 1e-4)


def test_a_table_of_zeros_does_not_hide_from_the_check():
    model = models.chain(models.MaskingPositions(), models.Block(), stock.GlobalAveragePooling1D())
    model.layers[0].places.set_weights([np.zeros((models.TABLE, models.UNITS))])
    with pytest.raises(AssertionError, match=r"gradient.* on the left"):
        kv.testing.assert_padding_invariant(model, ROWS)


def test_a_translator_that_masks_in_compute_mask_keeps_its_inputs():
    source, target = models.ids("source"), models.ids("target")
    y = models.CrossBlock()([models.MaskingPositions()(x) for x in (target, source)])
    model = models.ready(keras.Model([source, target], stock.GlobalAveragePooling1D()(y)))
    x = [LEFT, HOLES[::-1, :8]]
    expected = [model([np.trim_zeros(row)[None] for row in pair]) for pair in zip(*x, strict=True)]
    assert_close(kv.convert(model)(x), np.concatenate(host(expected)), 1e-4)


def test_infer_from_finds_ids_at_either_end():
    model = models.chain(models.Positions(), models.Block(), stock.GlobalMaxPooling1D())
    copy = kv.convert(model, infer_from=0)
    for x in (LEFT, RIGHT, np.roll(RIGHT, 1, axis=1)):
        assert_close(copy(x), np.stack(alone(model, ROWS)), 1e-4)
    row = np.array([[0, 3, 0, 4]])
    assert_close(copy(row), model(row[:, 1:]), 1e-4)
    assert_close(kv.convert(model, infer_from=0, side="right")(row), model(row), 1e-4)


@pytest.mark.parametrize("infer_from", [None, 0])
def test_floats_on_the_left(infer_from):
    x = keras.Input((None, 3))
    moved = stock.Conv1D(3, 2)(stock.ZeroPadding1D((1, 0))(x))
    model, rows = keras.Model(x, stock.GlobalMaxPooling1D()(x * moved)), sequences([5, 2])
    padded = kv.pad(rows, side="left")
    copy = kv.convert(model, infer_from=infer_from, side="left")
    assert_close(copy(padded[0] if infer_from == 0 else padded), np.stack(alone(model, rows)))
    assert_close(kv.predict(copy, rows, verbose=0), np.stack(alone(model, rows)))


class Scaled(keras.Model):
    def __init__(self):
        super().__init__()
        self.late, self.early = stock.Dense(3), stock.Conv1D(3, 1)
        self.norm, self.unused = stock.Normalization(), stock.Dense(1)
        self.unused.build((None, 1))
        self.norm.build((None, None, 3))
        self.scale = self.add_weight(shape=(3,))

    def call(self, x):
        return self.late(ops.max(self.early(self.norm(x)) * self.scale, axis=1))


@pytest.mark.torch
def test_weights_move_between_a_saved_copy_and_a_new_original(tmp_path):
    rows, first, second = sequences([5, 2]), Scaled(), Scaled()
    for model in (first, second):
        model(rows[0][None])
    randomize(first)
    first.norm.adapt(rows[0][None] + 2)
    kv.convert(first).save(tmp_path / "copy.keras")
    loaded, expected = keras.saving.load_model(tmp_path / "copy.keras"), alone(first, rows)
    other = kv.convert(kv.convert(second))
    assert [w.shape for w in loaded.weights] != [w.shape for w in first.weights]
    kv.copy_weights(loaded, other)
    assert_close(other(kv.pad(rows)), np.stack(expected))
    kv.copy_weights(other, second)
    assert_close(alone(second, rows), expected)


def test_weights_that_do_not_fit_change_nothing():
    small, large = (
        keras.Sequential([keras.Input((None, 1)), stock.Dense(2), stock.Dense(n)]) for n in (1, 2)
    )
    before = large.get_weights()
    with pytest.raises(ValueError, match=r"Weight 2 has the shape \(2, 1\)"):
        kv.copy_weights(kv.convert(small), large)
    assert_close(large.get_weights(), before)
    with pytest.raises(ValueError, match="Neither"):
        kv.copy_weights(small, small)
