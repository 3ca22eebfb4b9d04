"""Convolutions and pooling, in every geometry, against stock Keras on each row alone."""

import itertools

import keras
import numpy as np
import pytest
from helpers import assert_close, host, mask_of, randomize

import keras_varlen as kv
from keras_varlen._backend import xla

MASK = np.array(
    [
        [b == "1" for b in row]
        for row in ("111111111", "001111111", "110101101", "111110000", "000000010", "011110000")
    ]
)
STEPS = [(1, 1), (1, 2), (2, 1), (3, 1)]  # Stride, dilation


def check(name, *args, **kwargs):
    x = np.random.default_rng(0).normal(size=(*MASK.shape, 2)).astype("float32")
    stock, ours = (getattr(m, name)(*args, **kwargs) for m in (keras.layers, kv.layers))
    stock(keras.Input((None, 2)))
    ours(x)
    randomize(stock)
    ours.set_weights(stock.get_weights())
    if name == "Conv1DTranspose" and kwargs.get("dilation_rate", 1) > 1:
        stock = xla.jit(stock)  # On a CPU, TensorFlow runs that only under XLA.
    assert_close(ours(x), stock(x))

    y = ours(np.where(MASK[..., None], x, np.nan), mask=MASK)
    assert tuple(y.shape) == tuple(stock(x).shape) == ours.compute_output_shape(x.shape)
    assert (host(y)[~mask_of(y)] == 0).all()
    np.testing.assert_array_equal(host(ours.compute_mask(x, keras.ops.array(MASK))), mask_of(y))
    span = (args[-1] - 1) * kwargs.get("dilation_rate", 1) + 1
    for row, valid in enumerate(MASK):
        actual = host(y)[row, mask_of(y)[row]]
        if kwargs["padding"] == "valid" and valid.sum() < span and "Transpose" not in name:
            assert not len(actual)
        else:
            assert_close(actual, stock(x[None, row, valid])[0])


@pytest.mark.parametrize("padding", ["valid", "same", "causal"])
def test_conv(padding):
    for size, (stride, dilation) in itertools.product((1, 2, 3, 5), STEPS):
        check("Conv1D", 3, size, strides=stride, dilation_rate=dilation, padding=padding)


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("name", ["SeparableConv1D", "DepthwiseConv1D", "Conv1DTranspose"])
def test_other_convolutions(name, padding):
    for size, (stride, dilation) in itertools.product((1, 2, 3, 4), STEPS):
        args = (size,) if name == "DepthwiseConv1D" else (3, size)
        check(name, *args, strides=stride, dilation_rate=dilation, padding=padding)
    if name == "Conv1DTranspose":
        for size, extra in itertools.product((2, 3), (1, 2)):
            check(name, 3, size, strides=3, padding=padding, output_padding=extra)


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("name", ["MaxPooling1D", "AveragePooling1D"])
def test_pooling(name, padding):
    for size, stride in itertools.product((1, 2, 3, 5), (1, 2, 3)):
        check(name, size, strides=stride, padding=padding)


def test_outputs_stay_in_place_where_each_step_has_one():
    y = kv.layers.Conv1D(1, 3, padding="same")(np.ones((6, 9, 1), "float32"), mask=MASK)
    np.testing.assert_array_equal(mask_of(y), MASK)


@pytest.mark.parametrize("name", ["MaxPooling1D", "GlobalMaxPooling1D"])
def test_channels_first_says_that_it_cannot_take_a_mask(name):
    with pytest.raises(ValueError, match="channels_first"):
        getattr(kv.layers, name)(data_format="channels_first")(np.ones((6, 9, 9)), mask=MASK)
