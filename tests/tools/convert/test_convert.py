"""`kv.convert` on the things that stock models do, against the original on each row alone."""

import re
import warnings

import keras
import numpy as np
import pytest
from helpers import alone, assert_close, host, mask_of, randomize, register, sequences
from keras import layers as stock
from keras import ops
from pages import ROOT

import keras_varlen as kv

pytestmark = pytest.mark.filterwarnings(
    "error::keras_varlen.PaddingWarning", "error:.*does not support masking"
)
ROWS = sequences([6, 3, 4], 4)
mean = stock.GlobalAveragePooling1D


def identity(size, **options):
    return stock.Embedding(size, 1, weights=[np.arange(size, dtype="float32")[:, None]], **options)


def functional(function, shape=(None, 4)):
    x = keras.Input(shape)
    model = keras.Model(x, function(x))
    randomize(model)
    return model


def assert_repaired(model, converted=None, rows=ROWS):
    """With holes too, which a masked input can have whatever the model's own source is."""
    converted = converted or kv.convert(model)
    y = converted(kv.pad(rows, np.nan, max_length=9))
    found = (
        list(host(y))
        if mask_of(y) is None
        else [a[m] for a, m in zip(host(y), mask_of(y), strict=True)]
    )
    assert_close(found, alone(model, rows), 1e-4)


@register
class SubclassedBlock(keras.Layer):
    """Has `+`, dropout, a weight of its own, and attention."""

    def build(self, shape):
        self.attention, self.dropout = stock.MultiHeadAttention(1, 2), stock.Dropout(0.5)
        self.attention.build(shape, shape)
        self.scale = self.add_weight(shape=(shape[-1],), name="scale")

    def call(self, x, training=False):
        return x + self.dropout(self.attention(x, x), training=training) * self.scale


REPAIRED = {
    "split": lambda x: mean()(ops.multiply(*ops.split(x, 2, axis=-1))),
    "glu": lambda x: ops.glu(x),
    "features sliced": lambda x: mean()(x[..., :1]),
    "features reshaped": lambda x: stock.Reshape((-1, 2, 2))(x),
    "matmul": lambda x: mean()(ops.matmul(x, np.eye(4, dtype="float32") + 1)),
    "centred": lambda x: stock.GlobalMaxPooling1D()(x - mean(keepdims=True)(x)),
    "softmax over time": lambda x: stock.Activation("softmax")(ops.sum(x, -1)),
    "log softmax": lambda x: ops.log_softmax(stock.Dense(3)(x)),
    "pooled by hand": lambda x: ops.sum(x * ops.softmax(stock.Dense(1)(x), axis=1), axis=1),
    "reductions": lambda x: ops.mean(x, 1) + ops.max(x, 1) + ops.min(x, 1) + x[:, -1] + x[:, 0],
    "running sum": lambda x: ops.cumsum(x + 1, axis=1),
    "moved": lambda x: ops.concatenate([ops.flip(x, 1)[:, 1:], x[:, ::2]], axis=1),
    "lambda": lambda x: stock.Lambda(lambda t: t - ops.mean(t, 1, keepdims=True))(x),
    "attention": lambda x: stock.Attention()([x, x]) + stock.AdditiveAttention()([x, x]),
    "grouped attention": lambda x: stock.GroupQueryAttention(2, 2, 1)(x, x),
    "end to end": lambda x: mean()(stock.Concatenate(axis=1)([x, stock.Dense(4)(x)])),
    "subclassed": lambda x: mean()(SubclassedBlock()(x)),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", REPAIRED)
def test_it_is_repaired_without_a_warning(name):
    assert_repaired(functional(REPAIRED[name]))


@pytest.mark.portable
@pytest.mark.oldest
def test_a_subclassed_model_keeps_its_dropout_and_saves(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.block, self.head = SubclassedBlock(), keras.Sequential([stock.Dense(2), mean()])

        def call(self, x, training=False):
            return self.head(ops.cumsum(self.block(x, training=training), axis=1))

    model = Model()
    model(ROWS[0][None])
    randomize(model)
    kv.convert(model).save(tmp_path / "model.keras")
    converted = keras.saving.load_model(tmp_path / "model.keras")
    assert_repaired(model, converted)
    assert converted.count_params() == model.count_params()
    first, second = (host(converted(kv.pad(ROWS), training=True)) for _ in range(2))
    assert not np.allclose(first, second)


def test_shared_and_frozen_layers_stay_so():
    dense, cell = stock.Dense(4), stock.GRUCell(4)
    attention = stock.MultiHeadAttention(1, 2)

    def function(x):
        x = stock.TimeDistributed(dense)(stock.TimeDistributed(dense)(x))
        x = stock.RNN(cell, return_sequences=True)(attention(x, x))
        return stock.RNN(cell)(x)

    model = functional(function)
    attention.trainable = False
    converted = kv.convert(model)
    for part in ("trainable_weights", "non_trainable_weights"):
        sizes = (sorted(tuple(w.shape) for w in getattr(m, part)) for m in (converted, model))
        assert next(sizes) == next(sizes)


def test_a_quantised_model():
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), stock.Embedding(5, 4), stock.Dense(3), mean()]
    )
    model.quantize("int8")
    converted, rows = kv.convert(model), [np.array([1, 4, 2]), np.array([3])]
    assert [w.dtype for w in converted.weights] == [w.dtype for w in model.weights]
    assert_close(converted(kv.pad(rows, 99)), np.stack(alone(model, rows)), 1e-4)


def test_unrelated_sequences_get_their_own_lengths_and_keep_their_names():
    x = keras.Input((None, 1), name="title"), keras.Input((None, 1), name="body")
    converted = kv.convert(keras.Model(list(x), stock.Concatenate()([mean()(each) for each in x])))
    data = {"title": [[[1.0], [3.0]], [[1.0]]], "body": [[[5.0]], [[1.0], [1.0]]]}
    [(batch,)] = kv.data.Batches(data, axes={"body": "u"}, shuffle=False)
    assert_close(converted(batch), [[2, 5], [1, 1]])


@pytest.mark.oldest
def test_a_step_is_valid_if_any_merged_input_says_so():
    words, tags = (keras.Input((None,), dtype="int32") for _ in range(2))
    table = stock.Embedding(2, 1, mask_zero=True, weights=[np.array([[10.0], [1.0]])])
    model = keras.Model(
        (words, tags), mean()(stock.Add()([identity(9, mask_zero=True)(words), table(tags)]))
    )
    x = np.array([[8, 1, 8, 1, 0]]), np.array([[0, 1, 0, 1, 0]])
    assert_close(kv.convert(model)(x), [[10]])


@pytest.mark.parametrize("case", ["nan", "bfloat16", "late"])
def test_masking(case, policy):
    policy("mixed_bfloat16" if case == "bfloat16" else "float32")
    value = np.nan if case == "nan" else -999.0
    before = [stock.Normalization(mean=1.0, variance=1.0)] if case == "late" else []
    model = keras.Sequential(
        [keras.Input((None, 1), dtype="float32"), *before, stock.Masking(value), mean()]
    )
    x = kv.pad([[[1.0], [3.0]]], value, max_length=4, dtype="float32")[0]
    assert_close(kv.convert(model)(x), [[1 if before else 2]])


def test_branches_that_move_their_steps_line_up_under_left_padding():
    def function(x):
        x = stock.Masking(-9.0)(x)
        return mean()(x * stock.Conv1D(4, 3)(stock.ZeroPadding1D((2, 0))(x)))

    with warnings.catch_warnings(action="ignore"):  # The original drops its mask.
        model = functional(function)
        expected = np.stack(alone(model, ROWS))
    assert_close(kv.convert(model)(kv.pad(ROWS, -9, side="left")[0]), expected)


def test_a_mel_spectrogram_is_repaired_once_its_frames_come_first():
    def model(*layers):
        return keras.Sequential(
            [keras.Input((None,)), stock.MelSpectrogram(8, 4, num_mel_bins=3), *layers]
        )

    assert_repaired(
        model(stock.Permute((2, 1)), mean()), rows=[row[:, 0] for row in sequences([9, 6])]
    )
    with pytest.warns(UserWarning, match="`Unpadded`"):
        assert_repaired(model(mean()), rows=[row[:, 0] for row in sequences([9, 6])])


def test_a_layer_that_only_acts_in_training_keeps_the_mask():
    class Doubles(keras.Layer):
        def call(self, x, training=None):
            return x * 2 if training else x

    converted = kv.convert(functional(lambda x: mean()(Doubles()(x))))
    assert_close(converted(kv.pad(ROWS), training=True), np.stack([2 * r.mean(0) for r in ROWS]))


@register
class Placed(keras.Layer):
    """Makes its weights in its first call, and with `masks` its own mask."""

    def __init__(self, masks, **kwargs):
        super().__init__(**kwargs)
        self.masks, self.places = masks, stock.Embedding(20, 2)
        self.tokens = stock.Embedding(5, 2, mask_zero=masks)

    def call(self, x):
        return ops.tanh(self.tokens(x) + self.places(ops.arange(0, ops.shape(x)[1], 1)))

    def compute_mask(self, x, mask=None):
        return self.tokens.compute_mask(x)


@pytest.mark.parametrize("masks", [True, False])
def test_positions_in_a_layer_count_valid_steps_and_load(masks, tmp_path):
    model = keras.Sequential([keras.Input((None,), dtype="int32"), Placed(masks), mean()])
    randomize(model)
    kv.convert(model).save(tmp_path / "model.keras")
    converted, rows = (
        keras.saving.load_model(tmp_path / "model.keras"),
        [np.array([3, 4]), np.array([1, 2, 2])],
    )
    x = kv.pad(rows, side="left")[0] if masks else kv.pad(rows, 99)
    assert_close(converted(x), np.stack(alone(model, rows)))


def test_a_u_net_is_checked_at_widths_that_it_takes():
    def function(x):
        return stock.Concatenate()([x, stock.UpSampling1D(2)(stock.MaxPooling1D(2)(x))])

    model, rows = functional(function), sequences([6, 2, 4], 4)
    assert_close(kv.unpad(kv.convert(model)(kv.pad(rows, np.nan)), [6, 2, 4]), alone(model, rows))


def test_a_hierarchical_encoder_without_examples():
    encoder = keras.Sequential([identity(9), mean()])
    model = keras.Sequential(
        [keras.Input((None, None), dtype="int32"), stock.TimeDistributed(encoder), mean()]
    )
    assert_close(kv.convert(model)(kv.pad([[[1, 2], [3]], [[8]]], depth=2)), [[2.25], [8]])


def test_activity_penalties_count_valid_steps():
    dense = stock.Dense(
        1,
        kernel_initializer="ones",
        bias_initializer="ones",
        activity_regularizer=keras.regularizers.L1(1),
    )
    converted = kv.convert(keras.Sequential([keras.Input((None, 1)), dense]))
    converted(kv.pad([[[1.0], [2.0]]], max_length=4))
    assert_close(sum(converted.losses), 5)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_keep_mask_round_a_layer_that_mixes_is_exact_and_does_not_stream():
    x = keras.Input((None,)), keras.Input((), dtype="int32")
    y = kv.layers.KeepMask(stock.Softmax(1, name="over_time"))(kv.layers.SequenceMask()(*x))
    model = keras.Model(x, y)
    for each in (model, kv.convert(model)):
        assert_close(each(kv.pad([[1.0, 1.0]], max_length=4)), [[0.5, 0.5, 0, 0]])
    with pytest.raises(ValueError, match=r"'over_time'.*looks ahead"):
        kv.stream(model)
    window = kv.layers.KeepMask(stock.Conv2D(2, 3, padding="same", name="window"))
    with pytest.raises(ValueError, match="'window'"):
        kv.stream(keras.Sequential([keras.Input((None, 4, 1)), window]))


def test_a_layer_may_declare_its_behaviour_or_be_read_for_a_stream():
    class Opaque(keras.Layer):
        def call(self, x):
            return ops.reshape(x * 2, ops.shape(x)) * ops.ones(ops.shape(x))

    layer = Opaque()
    model = keras.Sequential([keras.Input((None, 4)), layer])
    assert_close(kv.stream(model).step(ROWS[0][None], {})[0][0], 2 * ROWS[0])
    layer.time_behaviour = "global"
    with pytest.raises(ValueError, match="looks ahead"):
        kv.stream(model)


def test_repeating_to_the_width_is_refused_until_the_count_is_meant():
    with pytest.raises(ValueError, match=r"like=.*RepeatVector\(6\)"):
        kv.convert(functional(lambda x: stock.RepeatVector(6)(mean()(x)), (6, 4)))
    copy = kv.convert(functional(lambda x: kv.layers.RepeatVector(6)(mean()(x)), (6, 4)))
    assert_close(copy(kv.pad(ROWS)), np.stack([[row.mean(0)] * 6 for row in ROWS]))


def test_a_copy_that_differs_from_the_original_raises():
    class Unique(keras.Layer):
        def call(self, x):
            return x * (2 if self is layer else 1)

    with pytest.raises(ValueError, match="not true to it"):
        kv.convert(functional(layer := Unique()))


def test_a_made_up_row_that_is_shorter_than_a_window_proves_nothing():
    windows = [keras.layers.Conv1D(2, 5, padding="same"), keras.layers.Conv1D(2, 5, strides=2)]
    head = [keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1, "tanh")]
    stock, rows = keras.Sequential([keras.Input((None, 3)), *windows, *head]), sequences([9, 5])
    assert_close(kv.convert(stock)(kv.pad(rows, np.nan)), np.stack(alone(stock, rows)), 1e-4)


def test_a_summary_names_each_part_for_what_it_does():
    def function(x):
        return ops.max(ops.tanh(stock.Reshape((-1, 2, 2), name="pairs")(x))[:, 1:], axis=1)

    copy = kv.convert(functional(function))
    names = [re.sub(r"_\d+$", "", layer.name) for layer in copy.layers[2:]]
    assert names == ["mask_by_length", "pairs", "masked_tanh", "slice", "masked_max"]


def test_the_manual_explains_each_class_that_only_a_copy_has():
    registered = keras.saving.get_custom_objects().values()
    parts = {x.__name__ for x in registered if x.__module__.startswith("keras_varlen._tools")}
    explained = re.findall(r"`(\w+)`", (ROOT / "docs" / "convert.md").read_text())
    assert {"Weight", "SequentialCopy"} <= parts
    assert parts | {"Shielded", "ValueMask"} <= set(explained)
