"""What `predict`, `export` and the check learn from reading a model, whatever its data show."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import alone, assert_close, randomize, sequences
from keras import layers as stock
from keras import ops

import keras_varlen as kv
from keras_varlen.testing import assert_padding_invariant

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
POSITIVE = [[[1.0], [3.0]], [[2.0]]]


def maximum():
    return keras.Sequential([keras.Input((None, 1)), stock.GlobalMaxPooling1D(name="peak")])


@pytest.mark.portable
def test_a_lucky_first_call_does_not_hide_a_leak():
    model = maximum()
    for rows, expected in (
        (POSITIVE, [[3], [2]]),
        ([[[-1.0], [-3.0]], [[-2.0]] * 3], [[-1], [-2]]),
    ):
        with pytest.warns(kv.PaddingWarning, match="'peak'"):
            assert_close(kv.predict(model, rows, verbose=0), expected)
    with pytest.raises(AssertionError, match=r"not on these rows.*'peak'.*kv.layers.GlobalMax"):
        assert_padding_invariant(model, POSITIVE)


def test_a_model_that_leaks_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match=r"'peak'.*verify=False"):
        kv.export(maximum(), tmp_path / "model", examples=POSITIVE)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("masks", [False, True])
def test_a_model_of_a_fixed_width(masks, tmp_path):
    ids = keras.Input((30,), dtype="int32")
    model = keras.Model(
        ids, stock.LSTM(2, name="lstm")(stock.Embedding(5, 2, mask_zero=masks)(ids))
    )
    rows = [[1, 2, 3], [4]]
    if masks:
        expected = model(keras.utils.pad_sequences(rows, 30))
        assert_close(kv.predict(model, rows, verbose=0), expected)
        return
    with pytest.raises(ValueError, match=r"'lstm'.*fixed width"):
        kv.predict(model, rows, verbose=0)
    with pytest.raises(ValueError, match="'lstm'"):
        kv.export(model, tmp_path / "model", examples=rows)


@pytest.mark.parametrize(("pool", "passes"), [(kv.layers, True), (stock, False)])
def test_a_model_that_runs_no_row_alone_is_read(pool, passes):
    x, lengths = keras.Input((6, 3)), keras.Input((), dtype="int32")
    y = kv.layers.SequenceMask()(stock.PReLU()(x), lengths)  # It has weights for each of 6 steps.
    model = keras.Model((x, lengths), pool.GlobalMaxPooling1D(name="peak")(y))
    if passes:
        assert_padding_invariant(model, sequences([4, 2]))
    else:
        with pytest.raises(AssertionError, match="'peak'"):
            assert_padding_invariant(model, sequences([4, 2]))


def test_each_output_value_has_its_own_scale():
    class Careless(keras.Layer):  # It takes the mask, so only a comparison can refute it.
        def call(self, x, mask=None):
            total = ops.sum(x * ops.cast(mask[..., None], x.dtype), 1)
            return ops.concatenate(
                [1e4 * total, ops.std(x * ops.cast(mask[..., None], x.dtype), 1)], 1
            )

    model = keras.Sequential([keras.Input((None, 1)), stock.Masking(), Careless(name="careless")])
    with pytest.raises(AssertionError, match="'careless'"):
        assert_padding_invariant(model, POSITIVE)


def test_a_value_inside_a_dict_is_not_stale():
    class Scaled(keras.Layer):
        def call(self, x):
            return x * self.options["factor"]

    layer = Scaled()
    layer.options = {"factor": 1.0}
    model = keras.Sequential([keras.Input((None, 1)), layer])
    kv.predict(model, POSITIVE, verbose=0)
    layer.options["factor"] = 2.0
    assert_close(kv.predict(model, POSITIVE, verbose=0)[0], [[2], [6]])


def test_first_calls_in_threads_leave_the_warning_filters_alone():
    x, filters = kv.layers.SequenceMask()(*kv.pad(POSITIVE)), list(warnings.filters)
    model, barrier = kv.convert(maximum()), threading.Barrier(4)
    calls = [
        lambda: kv.layers.KeepMask(stock.Dense(1))(x),
        lambda: kv.layers.SkipPadding(stock.Dense(1))(x),
        lambda: kv.convert(maximum()),
        lambda: kv.predict(model, POSITIVE, verbose=0),
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: (barrier.wait(), call()), calls))
    assert warnings.filters == filters


def test_the_check_beside_a_thread_that_calls_the_model():
    rows, done = sequences([4, 2]), threading.Event()
    parts = stock.Dense(2), kv.layers.GlobalMaxPooling1D()
    model = keras.Sequential([keras.Input((None, 3)), stock.Masking(), *parts])
    randomize(model)
    expected = np.stack(alone(model, rows))

    def serve():
        while not done.is_set():
            assert_close(model(kv.pad(rows)[0]), expected)

    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            assert_padding_invariant(model, rows)
        finally:
            done.set()
        served.result()
