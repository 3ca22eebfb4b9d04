"""Each tool keeps a model's `resets`. Stock Keras on each segment alone gives what is expected."""

import keras
import numpy as np
import pytest
from helpers import alone, assert_close, host, marked, mask_of, randomize, register, sequences
from keras import layers as stock

import keras_varlen as kv
from keras_varlen import layers

ROWS = sequences([7, 2, 5])
STARTS = [[2, 3, 6], [], [0, 4]]
FLAGS = [np.isin(np.arange(len(x)), own) for x, own in zip(ROWS, STARTS, strict=True)]
for x, flags in zip(ROWS, FLAGS, strict=True):
    x[:, 0] = np.where(flags, 1, -1) * np.abs(x[:, 0])  # The data show the flags too.


def gru(**options):
    return layers.GRU(4, return_sequences=True, **options)


def functional(layer=None, rows=None, masks=lambda x, n: layers.SequenceMask()(x, n)):
    x = keras.Input((None, 3), rows, name="x")
    n, resets = keras.Input((), rows, "int32"), keras.Input((None,), rows, "bool", name="resets")
    return keras.Model((x, n, resets), (layer or gru())(masks(x, n), resets=resets))


def without_lengths(first=None):
    x, resets = keras.Input((None, 3), name="x"), keras.Input((None,), dtype="bool", name="resets")
    return keras.Model((x, resets), gru()(first(x) if first else x, resets=resets))


def nested():
    outer = functional().input
    return keras.Model(outer, functional()(outer))


def computed():
    x = keras.Input((None, 3), name="x")
    return keras.Model(x, gru()(x, resets=x[:, :, 0] > 0))


@register
class Episodes(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.gru = gru()

    def call(self, inputs):
        x, valid_length, resets = inputs
        return self.gru(x, valid_length=valid_length, resets=resets)


@register
class Unrolling(Episodes):
    def call(self, inputs):
        x, valid_length, resets = inputs
        return kv.unroll(self.gru.cell, x, valid_length, resets=resets)[0]

    def build(self, shapes):
        self.gru.build(shapes[0])


MODELS = {
    "nested": nested,
    "subclass": Episodes,
    "unroll": Unrolling,
    "computed": computed,
    "no lengths": without_lengths,
    "by value": lambda: without_lengths(stock.Masking(-9.0)),
    "skipping": lambda: functional(layers.SkipPadding(gru())),
    "unpadded": lambda: functional(layers.Unpadded(gru())),
    "stateful": lambda: functional(gru(stateful=True), 3),
}


def make(name):
    """A model, its unpadded data, and each row's outputs."""
    model = MODELS[name]()
    if not model.built:
        model(padded())
    randomize(model)
    twin = stock.GRU(4, return_sequences=True)
    twin.build((None, None, 3))
    twin.set_weights(model.get_weights()[:3])
    segments = (filter(len, np.split(x, own)) for x, own in zip(ROWS, STARTS, strict=True))
    expected = [np.concatenate(alone(twin, own)) for own in segments]
    return model, ROWS if name == "computed" else (ROWS, FLAGS), expected


def padded(start=0, stop=None):
    x, n = kv.pad([row[start:stop] for row in ROWS], np.nan)
    return x, n, kv.pad([row[start:stop] for row in FLAGS], True)[0]


def cases(*names, **markers):
    return pytest.mark.parametrize("name", marked(names, **markers))


@cases("nested", "subclass", "unroll", "computed", "skipping", "unpadded", portable=["subclass"])
def test_a_model_loads_and_predicts(name, tmp_path):
    model, data, expected = make(name)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(kv.predict(model, data, verbose=0), expected)


@cases("nested", "subclass", "computed", "by value", "skipping", "stateful", torch=["nested"])
def test_a_stream_takes_flags_with_each_chunk(name):
    model, _, expected = make(name)
    stream, found = kv.stream(model), [[], [], []]
    state = stream.initial_state(3)
    for chunk in ((0, 2), (2, 4), (4, 7)):
        x, n, flags = padded(*chunk)
        y, state = stream.step(x if name == "computed" else (x, flags), state, n)
        for own, steps, valid in zip(found, host(y), mask_of(y), strict=True):
            own.append(steps[valid])
    assert_close(list(map(np.concatenate, found)), expected)
    with pytest.raises(ValueError, match="must be booleans"):
        stream.reset(state, [0, 1, 1])


def test_a_stream_refuses_flags_that_come_before_their_steps():
    x, resets = keras.Input((None, 3)), keras.Input((None,), dtype="bool")
    for window in (layers.Conv1D(3, 2), layers.Conv1D(3, 2, 2, "causal")):
        with pytest.raises(ValueError, match="steps come in different chunks"):
            kv.stream(keras.Model((x, resets), gru()(window(x), resets=resets)))


def test_a_stream_does_not_take_flags_for_a_mask():
    cell = stock.GRUCell(2)
    cell.build((None, 3))
    x, done = keras.Input((None, 3)), keras.Input((None,))
    unrolled = stock.Lambda(lambda x: kv.unroll(cell, x[0], resets=x[1])[0], (None, 2))
    with pytest.raises(ValueError, match="may be those or a mask"):
        kv.stream(keras.Model((x, done), unrolled([x, keras.ops.not_equal(done, 0)])), max_length=8)


@pytest.mark.slow
@cases("subclass", "no lengths", "by value")
def test_a_copy_keeps_the_flags(name):
    model, data, expected = make(name)
    copy = kv.convert(model, skip_padding=True)
    assert_close(kv.predict(copy, data, verbose=0), expected)
    kv.testing.assert_padding_invariant(copy, data)


def test_flags_get_the_padding_that_a_copy_infers_from_the_data():
    model, _, expected = make("no lengths")
    x, flags = kv.pad(ROWS, -9.0)[0], padded()[2]
    assert_close(kv.convert(model, infer_from=-9.0)((x, flags)), kv.pad(expected)[0])


def test_batches_hold_booleans_for_a_model_that_records_no_dtypes():
    model, data, expected = make("subclass")
    model.compile(loss=kv.losses.Masked("mse"))
    loss = kv.evaluate(model, data, [y + 1 for y in expected], verbose=0)
    assert loss == pytest.approx(1, abs=1e-5)


def test_a_wrapper_that_cannot_hand_flags_on_refuses_them():
    x, n, flags = padded()
    chain = keras.Sequential([gru()])
    for wrapper in (layers.KeepMask(gru()), layers.TimeDistributed(gru()), layers.Unpadded(chain)):
        with pytest.raises(TypeError, match="resets"):
            wrapper(layers.SequenceMask()(x, n), resets=flags)
