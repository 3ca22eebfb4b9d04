"""`kv.predict`, against each row run alone."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, alone, assert_close, host, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen import layers

ROWS = sequences([5, 1, 12, 3, 3, 8, 2])


def predict(model, rows=ROWS, **options):
    return kv.predict(model, rows, verbose=0, **{"batch_size": 2, "max_shapes": 2, **options})


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.torch
@pytest.mark.oldest
def test_each_kind_of_output(side):
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    x = layers.SequenceMask(side=side)(*inputs)
    outputs = {
        "steps": layers.Conv1D(2, 3, padding="same")(x),
        "strided": layers.Conv1D(2, 3, 2, "same")(x),
        "unmasked": ops.argmax(x, axis=-1),
        "scores": layers.MultiHeadAttention(2, 2)(x, x, return_attention_scores=True)[1],
        "pooled": layers.GlobalMaxPooling1D()(x),
    }
    model = keras.Model(inputs, outputs)
    actual = predict(model)
    expected = [host(model((row[None], np.array([len(row)])))) for row in ROWS]
    for name in outputs:
        assert isinstance(actual[name], np.ndarray if name == "pooled" else list)
        assert_close(list(actual[name]), [e[name][0] for e in expected])


def test_a_vector_as_wide_as_the_batch_is_no_sequence():
    model = keras.Sequential([keras.Input((None, 3)), layers.GlobalAveragePooling1D()])
    rows = sequences([3, 2, 0])
    expected = np.stack([rows[0].mean(0), rows[1].mean(0), np.zeros(3)])
    assert_close(predict(model, rows, max_shapes=1), expected)


def test_a_mask_that_outlives_pooling_cuts_nothing():
    class Total(keras.Layer):
        def call(self, x):
            return ops.sum(x, axis=1)

        def compute_mask(self, x, mask):
            return mask

    model, rows = keras.Sequential([keras.Input((None, 3)), Total()]), sequences([3, 2])
    assert_close(predict(model, rows, max_shapes=1), np.stack([row.sum(0) for row in rows]))


@pytest.mark.portable
def test_token_ids_from_lists_and_weights_that_change():
    model = keras.Sequential(
        [layers.Embedding(5, 2, padding_id=-1), layers.GRU(2, return_sequences=True, engine="loop")]
    )
    rows = [np.array(row) for row in ([0, 1, 0], [4], [2, 2, 3, 0, 1])]
    model(rows[0][None])
    for _ in range(2):
        assert_close(predict(model, tuple(row.tolist() for row in rows)), alone(model, rows))
        model.set_weights([w + 0.1 for w in model.get_weights()])


def test_a_subclassed_model_with_two_inputs():
    class Product(keras.Model):
        def call(self, inputs, valid_length):
            return kv.ops.sequence_last(inputs["a"] * inputs["b"], valid_length)

    model, ones = Product(), np.ones((1, 1), "float32")
    model({"a": ones, "b": ones}, valid_length=np.array([1]))
    assert_close(predict(model, {"b": [[1.0, 2], [3]], "a": [[4.0, 5], [6]]}), [10, 18])


@pytest.mark.tensorflow
def test_a_ragged_model():
    ids = keras.Input((None,), dtype="int32", ragged=True)
    x = keras.layers.Embedding(4, 2)(ids)
    model, rows = keras.Model(ids, [x, layers.Pad()(x)]), [[1, 2, 0], [3], []]
    expected = [model.get_weights()[0][row] for row in rows]
    assert_close(predict(model, rows), [expected, expected])


@pytest.mark.portable
def test_it_shows_progress_and_leaves_the_model_as_it_was(capsys, tmp_path):
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)])
    kv.predict(model, ROWS, batch_size=2, max_shapes=1)
    assert "4/4" in capsys.readouterr().out
    model.add(keras.layers.Dense(1))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(predict(model), alone(loaded, ROWS))
    assert not capsys.readouterr().out


def test_refusals():
    lost = keras.Sequential([keras.Input((None, 3)), keras.layers.MaxPooling1D(2)])
    with pytest.raises(ValueError, match="no mask"):
        predict(lost, sequences([4, 6]))
    stateful = keras.Sequential([keras.Input((None, 3), 2), layers.GRU(2, stateful=True)])
    with pytest.raises(ValueError, match=r"kv\.stream"):
        predict(stateful)


def test_a_row_beyond_a_fixed_width_is_refused():
    x = keras.Input((5, 3))
    with pytest.raises(ValueError, match="row 2 is 12, which exceeds the 5 steps"):
        predict(keras.Model(x, layers.SequenceLast()(x)))


@pytest.mark.tensorflow
def test_strings_that_a_lookup_masks():
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"], mask_token="<pad>")
    model = keras.Sequential([keras.Input((None,), dtype="string"), lookup])
    model.add(layers.Embedding(4, 1, mask_zero=True, weights=[np.arange(4.0)[:, None]]))
    model.add(layers.GlobalAveragePooling1D())
    assert_close(predict(model, [["a"], ["b", "?"]], max_shapes=1), [[2], [2]])


@pytest.mark.portable
@pytest.mark.oldest
def test_it_follows_adapt_freezing_and_changed_attributes():
    norm, first = keras.layers.Normalization(), keras.layers.Dense(1, None, False, "ones")
    scale = keras.layers.Rescaling(1.0)
    second = keras.layers.Dense(1, None, False, keras.initializers.Constant(2))
    model, rows = (
        keras.Sequential([keras.Input((None, 1)), norm, first, scale, second]),
        [[[2], [4]]],
    )
    model.compile(optimizer := keras.optimizers.SGD(), "mse")
    assert_close(predict(model, rows)[0], [[4], [8]])
    norm.adapt(np.array(rows, "float32"))
    assert_close(predict(model, rows)[0], [[-2], [2]])
    first.trainable = False
    model.compile(optimizer, "mse")
    second.set_weights([np.ones((1, 1))])
    assert_close(predict(model, rows)[0], [[-1], [1]])
    scale.scale = 3.0
    assert_close(predict(model, rows)[0], [[-3], [3]])


class Spy(keras.Layer):
    """Notes the shapes that it is traced for, and gives NaN in a batch with an empty row."""

    def __init__(self):
        super().__init__()
        self._shapes, self.supports_masking = set(), True

    def call(self, x, mask):
        self._shapes.add(tuple(x.shape[:2]))
        return x / ops.cast(ops.all(ops.any(mask, axis=1)), x.dtype)


def test_it_makes_no_empty_rows():
    model = keras.Sequential([layers.SequenceMask(), Spy()])
    model(kv.pad(ROWS))
    assert_close(predict(model, batch_size=4), ROWS)


@pytest.mark.portable
def test_under_xla_new_lengths_soon_need_no_new_shape(monkeypatch):
    model = keras.Sequential([keras.Input((None, 3)), layers.GlobalMaxPooling1D()])
    model.jit_compile = BACKEND != "torch"
    shapes, run = [], keras.Model.predict_on_batch
    monkeypatch.setattr(
        keras.Model, "predict_on_batch", lambda m, x: shapes.append(x[0].shape[:2]) or run(m, x)
    )
    rng = np.random.default_rng(0)
    for _ in range(25):
        rows = sequences(rng.integers(1, 60, rng.integers(1, 5)))
        assert_close(kv.predict(model, rows, verbose=0), np.stack([row.max(0) for row in rows]))
    rounded = {(rows, width) for rows in (1, 4) for width in (16, 32, 64)}
    assert (set(shapes) <= rounded) == model.jit_compile


@pytest.mark.parametrize("fails", ["by shape", "by NaN"])
@pytest.mark.portable
def test_rounded_widths_stay_within_a_table_of_positions(fails):
    class Positions(keras.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking = True

        def call(self, x):
            if fails == "by shape":
                return x + ops.arange(12, dtype="float32")[: ops.shape(x)[1], None]
            step = ops.cast(ops.arange(ops.shape(x)[1]), "float32")[:, None]
            return x + step + ops.sum(ops.where(step < 12, 0.0, np.nan))

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([layers.SequenceMask(), Positions()])
    model(kv.pad(ROWS))
    model.jit_compile = BACKEND != "torch"
    assert_close(predict(model), [row + np.arange(len(row))[:, None] for row in ROWS])
