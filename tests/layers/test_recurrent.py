import keras
import numpy as np
import pytest
from helpers import SumCell, alone, assert_close, host, mask_of, randomize, register, sequences
from keras import ops

import keras_varlen as kv

ROWS = sequences([5, 1, 3])


def twins(make, shape=(None, None, 3)):
    """The same layer from Keras and from this package, with the same weights."""
    stock, ours = make(keras.layers), make(kv.layers)
    stock.build(shape)
    ours.build(shape)
    randomize(stock)
    ours.set_weights(stock.get_weights())
    return stock, ours


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.LSTM(3, return_sequences=True, return_state=True, go_backwards=True),
        lambda m: m.LSTM(3, unroll=True, zero_output_for_mask=True, use_cudnn=False),
        lambda m: m.GRU(3, reset_after=False, return_state=True),
        lambda m: m.SimpleRNN(3, "relu", go_backwards=True),
        lambda m: m.RNN([keras.layers.LSTMCell(3), keras.layers.GRUCell(3)], return_state=True),
        lambda m: m.RNN(keras.layers.StackedRNNCells([keras.layers.GRUCell(3) for _ in "ab"])),
        lambda m: m.Bidirectional(m.LSTM(3, return_state=True)),
        lambda m: m.Bidirectional(
            keras.layers.GRU(3), backward_layer=m.LSTM(3, go_backwards=True), merge_mode="sum"
        ),
        *(
            lambda m, mode=mode: m.Bidirectional(m.GRU(3, return_sequences=True), mode)
            for mode in ("concat", "mul", "ave", None)
        ),
    ],
)
@pytest.mark.torch
@pytest.mark.oldest
def test_equals_the_keras_namesake_on_each_row_alone(make):
    stock, ours = twins(make)
    x, lengths = kv.pad(ROWS, np.nan)
    results = keras.tree.flatten(ours(x, valid_length=lengths))
    for row, expected in enumerate(alone(stock, ROWS)):
        actual = [y[row] if mask_of(y) is None else host(y)[row, mask_of(y)[row]] for y in results]
        assert_close(actual, expected)
    shapes = [s.shape for s in keras.tree.flatten(ours(keras.Input(batch_shape=x.shape)))]
    assert shapes == [tuple(y.shape) for y in results]


@pytest.mark.oldest
def test_loads_the_weights_file_of_a_stock_model(tmp_path):
    def make(m):
        cells = [keras.layers.LSTMCell(3), keras.layers.GRUCell(3)]
        both = m.Bidirectional(m.GRU(3, return_sequences=True))
        return keras.Sequential([keras.Input((None, 3)), both, m.RNN(cells)])

    stock, ours = make(keras.layers), make(kv.layers)
    stock.save_weights(tmp_path / "stock.weights.h5")
    ours.load_weights(tmp_path / "stock.weights.h5")
    assert_close(ours.get_weights(), stock.get_weights(), 0)


@pytest.mark.portable
@pytest.mark.oldest
def test_regularizers_match_keras():
    options = {f"{part}_regularizer": "l2" for part in ("kernel", "recurrent", "bias", "activity")}
    stock, ours = twins(lambda m: m.Bidirectional(m.GRU(3, return_sequences=True, **options)))
    for layer in (stock, ours):
        layer(ROWS[0][None])
    assert len(ours.losses) == 8
    assert_close(sum(ours.losses), sum(stock.losses))


def test_bidirectional_splits_the_initial_state():
    layer = kv.layers.Bidirectional(kv.layers.RNN(SumCell(), return_sequences=True))
    state = [np.full((1, 1), value, "float32") for value in (10, 20)]
    y = layer(np.ones((1, 3, 1), "float32"), initial_state=state, valid_length=[2])
    assert_close(y, [[[11, 22], [12, 21], [0, 0]]])
    assert mask_of(y).tolist() == [[True, True, False]]


@pytest.mark.oldest
def test_keras_bidirectional_is_refused_rather_than_wrong():
    layer = keras.layers.Bidirectional(kv.layers.RNN(SumCell(), return_sequences=True))
    with pytest.raises(TypeError, match=r"kv\.layers\.Bidirectional"):
        layer(kv.layers.SequenceMask()(np.ones((1, 3, 1), "float32"), [2]))


@pytest.mark.torch
def test_stateful_rows_advance_by_their_own_lengths():
    layer = kv.layers.RNN(
        [SumCell(), kv.cells.DropoutCell(0.1)], stateful=True, return_sequences=True
    )
    x = np.ones((2, 3, 1), "float32")
    layer(x, valid_length=[2, 0])
    assert_close(layer(x, valid_length=[1, 3])[..., 0], [[3, 0, 0], [1, 2, 3]])
    layer.reset_state()
    assert_close(layer(x)[:, 0, 0], [1, 1])
    with pytest.raises(ValueError, match=r"2 rows.*has 1"):
        layer(x[:1])


@register
class StatefulTagger(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        options = {"stateful": True, "return_sequences": True}
        self.gru = kv.layers.GRU(2, engine="loop", **options)
        self.both = kv.layers.Bidirectional(keras.layers.SimpleRNN(2, **options))
        self.head = keras.layers.Dense(1)

    def call(self, inputs):
        x, lengths, resets = inputs
        return self.head(self.both(self.gru(x, valid_length=lengths, resets=resets)))


@pytest.mark.portable
@pytest.mark.oldest
@pytest.mark.filterwarnings("error:.*(unbuilt state|cannot be built)")
def test_a_subclassed_stateful_model_loads_whole(tmp_path):
    model, inputs = StatefulTagger(), (*kv.pad(sequences([3, 2])), np.zeros((2, 3), bool))
    expected = [model(inputs), model(inputs)]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.weights) == 3 + 2 * 3 + 2
    assert_close([loaded(inputs), loaded(inputs)], expected)


@pytest.mark.portable
@pytest.mark.oldest
def test_stateful_training_matches_keras():
    x, layer = np.stack(sequences([4] * 4)), kv.layers.LSTM(3, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(2, 4, 3)), layer])
    # On JAX, Keras' own stateful layer loses its state between batches, so this one is handed it.
    stock, inputs = (
        keras.layers.LSTM(3, return_state=True),
        [keras.Input(s) for s in ((4, 3), (3,), (3,))],
    )
    by_hand = keras.Model(inputs, stock(inputs[0], initial_state=inputs[1:])[0])
    stock.set_weights(layer.get_weights())
    for each in (model, by_hand):
        each.compile("sgd", "mse")
    model.fit(x, x[:, 0], batch_size=2, shuffle=False, verbose=0)
    state = [np.zeros((2, 3), "float32")] * 2
    for batch in np.split(x, 2):
        given, state = state, host(list(stock(batch, initial_state=state)[1:]))
        by_hand.train_on_batch([batch, *given], batch[:, 0])
    assert_close([v.value for v in (*layer.weights, *layer.states)], [*stock.get_weights(), *state])


@pytest.mark.parametrize(
    ("options", "row", "mask"),
    [
        ({"infer_from": 0}, [[0, 0], [1, 0], [0, 0], [0, 2], [0, 0]], [1, 1, 1, 1, 0]),
        ({"infer_from": 0, "side": "left"}, [0, 1, 0], [0, 1, 1]),
        ({"infer_from": np.nan}, [1, np.nan, np.nan], [1, 0, 0]),
        ({"infer_from": -np.inf}, [-np.inf, -np.inf], [0, 0]),
        ({"infer_from": 0.1}, [0.2, 0.1], [1, 0]),
    ],
)
def test_infer_from(options, row, mask):
    layer = keras.saving.deserialize_keras_object(
        keras.saving.serialize_keras_object(kv.layers.SequenceMask(7, **options))
    )
    y = layer(np.array([row]))
    assert mask_of(y).tolist() == [mask]
    assert (host(y)[~mask_of(y)] == 7).all()


def test_sequence_mask_prefers_lengths_then_the_mask_then_infer_from():
    layer, x = kv.layers.SequenceMask(infer_from=3), np.array([[1, 2, 3]], "float32")
    masked = kv.layers.SequenceMask(side="left")(x, [1])
    assert mask_of(layer(masked, [1])).tolist() == [[1, 0, 0]]
    assert mask_of(layer(masked)).tolist() == [[0, 0, 1]]
    assert mask_of(layer(x)).tolist() == [[1, 1, 0]]
    assert mask_of(masked).tolist() == [[0, 0, 1]]
    assert mask_of(kv.layers.SequenceMask()(x)) is None
    with pytest.raises(ValueError, match="both"):
        layer(x, [1], mask=np.ones((1, 3), bool))


@pytest.mark.portable
def test_mixed_precision_never_rounds_lengths_or_sentinels(policy):
    policy("mixed_bfloat16")
    x, lengths = np.ones((1, 300, 1), "float32"), np.array([257.0], "float32")
    assert mask_of(kv.layers.SequenceMask()(x, ops.convert_to_tensor(lengths))).sum() == 257
    assert mask_of(keras.Sequential([kv.layers.SequenceMask()])((x, np.array([257])))).sum() == 257
    with pytest.raises(TypeError, match="bfloat16"):
        keras.Sequential([kv.layers.SequenceMask()])((x, lengths))
    with pytest.raises(ValueError, match="infer_from=-999"):
        keras.Sequential([kv.layers.SequenceMask(infer_from=-999)])(x)


@pytest.mark.oldest
def test_symbolic_masks_stand_for_the_real_ones(tmp_path):
    ids, lengths = keras.Input((None,), dtype="int32"), keras.Input((), dtype="int32")
    embedded = keras.layers.Embedding(9, 1, embeddings_initializer="ones", mask_zero=True)(ids)
    masked = kv.layers.Pad(max_length=5)(kv.layers.SequenceMask()(embedded, lengths))
    total = kv.layers.RNN(SumCell())(masked + 1, mask=kv.ops.get_mask(masked))
    mean = keras.layers.GlobalAveragePooling1D()(masked)
    keras.Model([ids, lengths], [total, mean]).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    total, mean = model.predict([np.ones((1, 4), "int32"), np.array([3])], verbose=0)
    assert (total.item(), mean.item()) == (6, 1)


def test_pad_refuses_a_wider_input():
    with pytest.raises(ValueError, match=r"3 steps.*max_length=2"):
        kv.layers.Pad(max_length=2)(np.ones((1, 3)))


def test_a_recurrent_layer_given_the_pair_names_the_way_out():
    with pytest.raises(ValueError, match="SequenceMask"):
        keras.Sequential([kv.layers.LSTM(2)])(kv.pad(ROWS))
