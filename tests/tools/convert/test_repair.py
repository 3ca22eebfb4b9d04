"""Finding leaks in stock models, converting them, and importing PyTorch's weights."""

import keras
import numpy as np
import pytest
from helpers import alone, assert_close, host, randomize, sequences
from keras import layers as stock

import keras_varlen as kv
from keras_varlen.testing import assert_padding_invariant

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking", "error:.*but slow")
ROWS = sequences([7, 4, 5])
IDS = [np.array(row, "int32") for row in ([3, 1, 2, 2], [2, 4], [1, 1, 3])]


def classifier():
    return keras.Sequential(
        [
            keras.Input((7, 3)),
            stock.Normalization(),
            keras.Sequential(
                [stock.Conv1D(3, 3, 2, "same", name="conv"), stock.BatchNormalization()]
            ),
            stock.Bidirectional(stock.GRU(3, return_sequences=True)),
            stock.Softmax(),
            stock.GlobalMaxPooling1D(),
            stock.Dense(2),
        ]
    )


def tagger():
    ids = keras.Input((None,), dtype="int32")
    x = stock.Embedding(5, 4, mask_zero=True)(ids)
    shared = stock.Conv1D(4, 2, padding="same", name="conv")
    x = stock.Add()([shared(shared(x)) * 2.0, x])
    inner = keras.Input((None, 4))
    attended = stock.MultiHeadAttention(2, 2)(inner, inner)
    x = keras.Model(inner, stock.LayerNormalization()(attended + inner))(x)
    return keras.Model(
        ids,
        {
            "tags": stock.TimeDistributed(stock.Dense(2))(x),
            "mean": stock.GlobalAveragePooling1D()(x),
        },
    )


def two_inputs():
    a, b = keras.Input((None, 3), name="a"), keras.Input((None,), dtype="int32", name="b")
    x = stock.Concatenate()([a, stock.Embedding(5, 2)(b)])
    return keras.Model({"a": a, "b": b}, stock.GlobalAveragePooling1D(name="mean")(x))


@pytest.mark.slow
@pytest.mark.oldest
def test_a_sequential_model_is_diagnosed_and_converted(tmp_path):
    model = classifier()
    model.layers[0].adapt(np.concatenate(ROWS)[None] + 1)
    randomize(model)
    config, weights = model.get_config(), model.get_weights()
    with pytest.raises(
        AssertionError, match=r"'conv' \(Conv1D\) inside .* by up to \d.*No mask.*kv.layers.Conv1D"
    ):
        assert_padding_invariant(model, ROWS)

    pair, inferring = kv.convert(model), kv.convert(model, infer_from=-9)
    pair.save(tmp_path / "model.keras")
    pair = keras.saving.load_model(tmp_path / "model.keras")
    expected = np.stack(alone(model, ROWS))
    assert_close(pair(kv.pad(ROWS, np.nan, max_length=12)), expected)
    assert_close(inferring(kv.pad(ROWS, -9, max_length=12)[0]), expected)
    assert_padding_invariant(pair, ROWS)

    randomize(inferring, 2)
    assert model.get_config() == config
    assert_close(model.get_weights(), weights, 0)


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.oldest
def test_a_functional_model_keeps_its_mask_source(tmp_path):
    model = tagger()
    randomize(model)
    with pytest.raises(AssertionError, match=r"'conv'.*kv.layers.Conv1D"):
        assert_padding_invariant(model, IDS)
    kv.convert(model).save(tmp_path / "model.keras")
    converted = keras.saving.load_model(tmp_path / "model.keras")
    assert converted.count_params() == model.count_params()
    assert_padding_invariant(converted, IDS)

    ids = np.array([[3, 0, 1, 2, 0, 2], [0, 0, 0, 0, 2, 4], [1, 1, 3, 0, 0, 0]], "int32")
    outputs = host(converted(ids))
    for row, expected in enumerate(alone(model, map(np.trim_zeros, ids))):
        first = np.argmax(ids[row] > 0)
        assert_close(outputs["tags"][row, first:][: len(expected["tags"])], expected["tags"])
        assert_close(outputs["mean"][row], expected["mean"])


def test_several_inputs():
    model, rows = two_inputs(), {"a": sequences([4, 2, 3]), "b": IDS}
    with pytest.raises(AssertionError, match="'mean'"):
        assert_padding_invariant(model, rows)
    converted = kv.convert(model)
    assert_padding_invariant(converted, rows)
    (a, lengths), (b, _) = kv.pad(rows["a"]), kv.pad(IDS, 99)
    expected = model({"a": rows["a"][1][None], "b": IDS[1][None]})
    assert_close(converted(({"a": a, "b": b}, lengths))[1:2], expected)


def test_a_model_that_needs_its_width_has_no_copy():
    model = keras.Sequential(
        [
            keras.Input((4, 3)),
            stock.Lambda(lambda x: x[:, ::-1], name="flip"),
            stock.Flatten(name="flat"),
            stock.Dense(1),
        ]
    )
    with pytest.raises(ValueError, match=r"no exact copy.*padded width.*'flat'"):
        kv.convert(model)
    with pytest.raises(AssertionError, match="padded width"):
        assert_padding_invariant(model, ROWS)


def test_an_input_that_the_mask_source_does_not_cover():
    ids, x = keras.Input((None,), dtype="int32"), keras.Input((None, 3))
    covered = stock.GlobalMaxPooling1D()(stock.Embedding(5, 2, mask_zero=True)(ids))
    bare = stock.GlobalMaxPooling1D(name="bare")(stock.Dense(2)(x) * 2.0)
    model = keras.Model([ids, x], [covered, bare])
    with pytest.raises(ValueError, match=r"Nothing masks input.*infer_from"):
        kv.convert(model)
    found = kv.convert(model, infer_from=-9)([kv.pad(IDS)[0], kv.pad(ROWS, -9)[0]])
    assert_close([y[1:2] for y in found], model([IDS[1][None], ROWS[1][None]]))


def test_correct_stock_models_pass():
    for layers, rows in (
        ([stock.Masking(-1.0), stock.Dense(2), stock.LSTM(2)], ROWS),
        ([stock.Embedding(5, 2, mask_zero=True), stock.GlobalAveragePooling1D()], IDS),
        ([stock.Conv1D(2, 2, padding="causal")], ROWS),
    ):
        assert_padding_invariant(
            keras.Sequential([keras.Input((None, *rows[0].shape[1:])), *layers]), rows
        )


def test_leaks_that_only_training_shows():
    class Early(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.last = stock.Dense(2, name="early"), kv.layers.SequenceLast()

        def call(self, x, valid_length):
            return self.last(self.dense(x), valid_length)

    model = Early()
    model(*kv.pad(ROWS))
    with pytest.raises(AssertionError, match=r"gradient of .*early/kernel' to NaN"):
        assert_padding_invariant(model, ROWS)
    model = keras.Sequential([keras.Input((None, 3)), stock.BatchNormalization(name="norm")])
    with pytest.raises(AssertionError, match="statistics of layer 'norm'"):
        assert_padding_invariant(model, ROWS)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
        ("GRU", {"num_layers": 2, "bidirectional": True}),
        ("RNN", {"nonlinearity": "relu", "bias": False}),
    ],
)
def test_from_torch(name, options):
    import torch
    from torch.nn.utils import rnn

    module = getattr(torch.nn, name)(3, 3, **options).eval()
    packed, state = module(rnn.pack_sequence(list(map(torch.tensor, ROWS)), enforce_sorted=False))
    outputs, ours = kv.from_torch(module).unroll(*kv.pad(ROWS, np.nan))
    assert_close(outputs, rnn.pad_packed_sequence(packed, batch_first=True)[0].detach().numpy())
    states = torch.stack(state, 1).flatten(0, 1) if name == "LSTM" else state
    assert_close(ours, list(states.detach().numpy()))
