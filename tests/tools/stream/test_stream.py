"""`kv.stream`: any split into chunks equals one pass."""

import keras
import numpy as np
import pytest
from helpers import NormalizingCell, assert_close, host, mask_of, randomize, sequences
from keras import ops, tree
from keras.layers import Dense, GRUCell

import keras_varlen as kv
from keras_varlen import layers

ROWS = sequences([11, 6, 1])


def stock():
    return keras.Sequential(
        [
            keras.Input((None, 3)),
            keras.layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="tanh"),
            keras.layers.BatchNormalization(),
            keras.layers.LSTM(3, return_sequences=True),
            keras.layers.Dropout(0.5),
            keras.layers.Softmax(),
        ]
    )


def strided():
    model = keras.Sequential([layers.SequenceMask(), layers.Conv1D(4, 2, 3, "causal")])
    model.add(layers.Conv1D(2, 3, 2, "causal", groups=2, use_bias=False))
    model.add(layers.RNN([NormalizingCell(), kv.cells.DropoutCell(0.5)], return_sequences=True))
    model(kv.pad(ROWS))
    return model


class Gated(keras.Layer):
    def __init__(self):
        super().__init__()
        self.conv = keras.layers.Conv1D(6, 2, padding="causal")

    def call(self, x):
        z = self.conv(x)
        return x + z[..., :3] * ops.sigmoid(z[:, :, 3:])


def branching():
    inputs = keras.Input((None, 3)), keras.Input((1,), dtype="int32")
    x, shared = layers.SequenceMask()(*inputs), layers.Conv1D(3, 2, padding="causal")
    x = keras.layers.Add()([shared(shared(x)), keras.Sequential([Dense(3)])(x)])
    y, h = layers.GRU(3, return_sequences=True, return_state=True, engine="loop")(x)
    last = layers.SimpleRNN(2, engine="loop")(y, valid_length=inputs[1])
    outputs = {"steps": y * 2, "h": h, "last": Dense(1)(last), "raw": layers.SequenceLast()(x)}
    return keras.Model(inputs, outputs)


def subclassed():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.gated, self.scale = Gated(), keras.layers.Lambda(lambda x: 2 * x)

        def call(self, x):
            return self.scale(self.gated(x))

    model = Model()
    model(ROWS[0][None])
    return model


def one_pass(model, row):
    takes_lengths = model.name.startswith("functional") or hasattr(model.layers[0], "infer_from")
    outputs = model((row[None], np.array([len(row)])) if takes_lengths else row[None])
    return tree.map_structure(lambda y: host(y)[0], outputs)


def run_in_chunks(stream, rows, rng, width=4, padding=np.nan):
    """Each row's joined sequences and last other outputs, as rows advance at random."""
    state, left, pieces = stream.initial_state(len(rows)), list(rows), []
    while any(map(len, left)):
        counts = rng.integers(0, width + 1, len(rows))
        chunk, n = kv.pad(
            [r[:c] for r, c in zip(left, counts, strict=True)],
            padding,
            max_length=width,
            dtype=rows[0].dtype,
        )
        chunk = np.broadcast_to(chunk, (len(rows), width, *rows[0].shape[1:]))
        outputs, state = stream.step(chunk, state, n)
        left = [row[c:] for row, c in zip(left, counts, strict=True)]
        pieces.append([(host(y), mask_of(y)) for y in tree.flatten(outputs)])

    def join(row, parts):
        if parts[0][1] is None:
            return parts[-1][0][row]
        assert not any(y[~mask].any() for y, mask in parts)
        return np.concatenate([y[row][mask[row]] for y, mask in parts])

    return [[join(row, parts) for parts in zip(*pieces, strict=True)] for row in range(len(rows))]


@pytest.mark.oldest
@pytest.mark.parametrize("make", [stock, strided, branching, subclassed])
@pytest.mark.torch
def test_any_split_equals_one_pass(make):
    model = make()
    stream = kv.stream(model)
    for seed in range(3):
        if seed == 2:
            randomize(model)  # The stream must follow the model's weights.
        actual = run_in_chunks(stream, ROWS, np.random.default_rng(seed))
        assert_close(actual, [one_pass(model, row) for row in ROWS], 1e-4)


def test_steps_that_the_model_masks_are_skipped():
    ids = keras.Input((None,), dtype="int32")
    x = layers.Conv1D(2, 3, padding="causal")(layers.Embedding(5, 3, mask_zero=True)(ids))
    model = keras.Model(ids, layers.GRU(2, return_sequences=True, engine="loop")(x))
    rows = [np.array([1, 0, 0, 2, 3, 0, 4]), np.array([0, 3])]
    actual = run_in_chunks(kv.stream(model), rows, np.random.default_rng(0), padding=99)
    assert_close(actual, [host(model(row[row > 0][None]))[0] for row in rows])


@pytest.mark.torch
def test_a_masked_step_that_a_stock_layer_would_read_is_padding_or_an_error():
    embedding, conv = keras.layers.Embedding(5, 3, mask_zero=True), keras.layers.Conv1D(2, 2)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, conv])
    stream = kv.stream(model)
    y, state = stream.step(np.int32([[0, 1, 2, 0]]), stream.initial_state(1))
    assert_close(host(y)[mask_of(y)], host(model(np.int32([[1, 2]])))[0])
    with pytest.raises(Exception, match=rf"masked step inside it, which .?'{conv.name}"):
        stream.step(np.int32([[0, 0, 0, 3]]), state)


class Reusing(keras.Model):
    def __init__(self):
        super().__init__()
        self.masking, self.attention = keras.layers.Masking(), keras.layers.MultiHeadAttention(1, 2)
        self.reader = keras.layers.GRU(1, return_sequences=True, name="reader")

    def call(self, x):
        x = self.masking(x)
        return self.attention(x, x, use_causal_mask=True) + self.reader(x)


def masking_late():
    conv = keras.layers.Conv1D(1, 2, padding="causal", name="reader")
    return keras.Sequential([keras.layers.MaxPooling1D(2), keras.layers.Masking(), conv])


def a_copy():
    gru = keras.layers.GRU(1, return_sequences=True)
    conv = keras.layers.Conv1D(1, 2, padding="causal", name="reader")
    return kv.convert(keras.Sequential([keras.Input((None, 1)), keras.layers.Masking(), gru, conv]))


@pytest.mark.torch
@pytest.mark.parametrize("make", [masking_late, Reusing, a_copy])
def test_a_masked_step_that_reaches_a_layer_without_its_mask_is_an_error(make):
    model, x = make(), np.float32([1, 2, 0, 0, 3, 4]).reshape(1, 6, 1)
    expected, stream = model(x + 1), kv.stream(model, max_length=6)
    assert_close(stream.step(x + 1, stream.initial_state(1), [6])[0], expected)
    with pytest.raises(Exception, match=r"masked step inside it, which .?'reader"):
        stream.step(x, stream.initial_state(1), [6])


def test_lengths_override_the_mask_as_in_the_model():
    inputs = keras.Input((None,), dtype="int32"), keras.Input((), dtype="int32")
    x = keras.layers.Embedding(3, 2, mask_zero=True)(inputs[0])
    model = keras.Model(inputs, layers.GRU(2, engine="loop")(x, valid_length=inputs[1]))
    stream, (ids, n) = kv.stream(model), kv.pad([[1, 0, 2], [0]], dtype="int32")
    assert_close(stream.step(ids, stream.initial_state(2), n)[0], model((ids, n)))


def test_a_causal_convolution_before_a_stateful_lstm():
    conv = keras.layers.Conv1D(4, 3, padding="causal")
    lstm = keras.layers.LSTM(3, stateful=True, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 3), 1), conv, lstm])
    x, stream = ROWS[0][None], kv.stream(model)
    first, state = stream.step(x[:, :5], stream.initial_state(1))
    second, _ = stream.step(x[:, 5:], state)
    assert_close(np.concatenate(host([first, second]), axis=1), model(x))


@pytest.mark.parametrize("rows", [[0, 2], np.array([True, False, True])])
@pytest.mark.portable
def test_reset_starts_only_those_rows_again(rows):
    model, x = subclassed(), np.stack(sequences([4] * 3))
    stream = kv.stream(model)
    _, state = stream.step(x, stream.initial_state(3))
    outputs, _ = stream.step(x, stream.reset(state, rows))
    fresh, continued = host(model(x)), host(model(np.concatenate([x, x], axis=1)))[:, 4:]
    assert_close(outputs, np.stack([fresh[0], continued[1], fresh[2]]))
    assert_close(stream.reset(state, []), state)


@pytest.mark.parametrize("make", [strided, branching])
@pytest.mark.portable
def test_empty_chunks_and_batches(make):
    stream = kv.stream(make())
    _, state = stream.step(np.stack(sequences([2, 2])), stream.initial_state(2))
    outputs, after = stream.step(np.ones((2, 0, 3), "float32"), state)
    assert_close(after, state)
    assert tree.flatten(outputs)[-1].shape[:2] == (2, 0)
    outputs, _ = stream.step(np.ones((0, 1, 3), "float32"), stream.initial_state(0))
    assert tree.flatten(outputs)[-1].shape[:2] == (0, 1)


class Doubled(keras.layers.Conv1D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, 2 * kernel)


@pytest.mark.parametrize(
    "make",
    [
        lambda name: Doubled(2, 3, padding="causal", name=name),
        lambda name: keras.layers.Conv1D(2, 3, padding="same", name=name),
        lambda name: layers.MaxPooling1D(2, padding="same", name=name),
        lambda name: layers.Bidirectional(layers.GRU(2), name=name),
        lambda name: layers.GRU(2, go_backwards=True, name=name),
        lambda name: layers.RNN([kv.cells.BidirectionalCell(GRUCell(2), GRUCell(2), name=name)]),
        lambda name: layers.GlobalMaxPooling1D(name=name),
        lambda name: layers.GroupNormalization(1, name=name),
        lambda name: layers.SequenceReverse(name=name),
        lambda name: keras.layers.LayerNormalization([1, 2], name=name),
        lambda name: keras.layers.Softmax(1, name=name),
        lambda name: layers.KeepMask(keras.layers.Conv1D(2, 3, padding="same", name=name)),
        lambda name: keras.Sequential([Dense(2), keras.layers.Flatten(name=name)]),
        lambda name: keras.layers.Lambda(lambda x: x - ops.mean(x, 1, keepdims=True), name=name),
        lambda name: keras.layers.Lambda(lambda x: x + np.ones((5, 3), "float32"), name=name),
    ],
)
def test_a_layer_that_looks_ahead_is_refused_by_name(make):
    model = keras.Sequential(
        [keras.Input((5, 3)), make("culprit"), keras.layers.Activation("tanh")]
    )
    with pytest.raises(ValueError, match=r"Cannot stream.*'culprit'"):
        kv.stream(model)


def test_a_summary_cannot_feed_earlier_steps():
    x = keras.Input((None, 3))
    decoder = layers.GRU(2, return_sequences=True, name="decoder")
    with pytest.raises(ValueError, match=r"'decoder'.*whole row"):
        kv.stream(keras.Model(x, decoder(x, initial_state=layers.GRU(2)(x))))


def test_bad_input():
    stream, x = kv.stream(subclassed()), np.ones((2, 3, 3), "float32")
    state = stream.initial_state(2)
    for call, message in [
        (lambda: stream.step(x, state, [4, 0]), "row 0 is 4"),
        (lambda: stream.step(x, stream.initial_state(3)), "`state` must match"),
        (lambda: stream.step(x, {}), "keys"),
        (lambda: stream.step(x[..., :2], state), "steps of shape"),
        (lambda: stream.reset(state, [2]), "indices below 2"),
        (lambda: stream.reset(state, [True]), "a boolean for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    inferring = keras.Sequential([keras.Input((None, 3)), layers.SequenceMask(infer_from=0)])
    with pytest.raises(ValueError, match="Pass `valid_length`"):
        kv.stream(inferring).step(x, {})
