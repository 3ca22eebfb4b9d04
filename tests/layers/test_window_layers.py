"""Convolutions and pooling, in every geometry, against stock Keras on each row alone."""

import itertools

import keras
import numpy as np
import pytest
from helpers import assert_close, host, mask_of, randomize

import keras_varlen as kv
from keras_varlen._backend import native, xla

MASK = np.array(
    [
        [b == "1" for b in row]
        for row in ("111111111", "001111111", "110101101", "111110000", "000000010", "011110000")
    ]
)
STEPS = [(1, 1), (1, 2), (2, 1), (3, 1)]  # Stride, dilation
WIDE = {  # With the arguments before the window's size
    "Conv2D": (3,),
    "SeparableConv2D": (3,),
    "DepthwiseConv2D": (),
    "Conv3D": (3,),
    "MaxPooling2D": (),
    "AveragePooling2D": (),
}


def stock_layer(name, *args, **kwargs):
    """Keras' layer. Where that lacks causal padding, its `"valid"` form after zeros."""
    if kwargs.get("padding") != "causal" or name == "Conv1D":
        return getattr(keras.layers, name)(*args, **kwargs)
    layer = getattr(keras.layers, name)(*args, **{**kwargs, "padding": "valid"})
    reach = (layer.kernel_size[0] - 1) * layer.dilation_rate[0]
    return keras.Sequential([keras.layers.ZeroPadding1D((reach, 0), layer.data_format), layer])


def pair(name, *args, shape, **kwargs):
    """Keras' layer and ours, built with the same weights."""
    stock, ours = stock_layer(name, *args, **kwargs), getattr(kv.layers, name)(*args, **kwargs)
    for layer in (stock, ours):
        layer(keras.Input(shape))
    randomize(stock)
    ours.set_weights(stock.get_weights())
    return stock, ours


def at_once(function):
    """JAX compiles each eager operation for each shape, so there one program is quicker."""
    return xla.jit(function) if native.COMPILES_EAGER_OPS else function


def masked(layer, x, mask):
    """The outputs on NaN padding and their mask, which `compute_mask` must also give."""

    def run(x, mask):
        y = layer(x, mask=mask)
        return y, kv.ops.get_mask(y), layer.compute_mask(x, mask)

    poisoned = x.copy()
    poisoned[~mask] = np.nan
    y, valid, computed = host(at_once(run)(keras.ops.array(poisoned), keras.ops.array(mask)))
    np.testing.assert_array_equal(computed, valid)
    assert y.shape == layer.compute_output_shape(x.shape)
    assert (y[~valid] == 0).all()
    return y, valid


def check(name, *args, step=(2,), shortest=None, rows=slice(None), **kwargs):
    """`shortest` is the shortest row that has an output, if the arguments do not show it."""
    mask = MASK[rows]
    x = np.random.default_rng(0).normal(size=(*mask.shape, *step)).astype("float32")
    stock, ours = pair(name, *args, shape=(None, *step), **kwargs)
    if name == "Conv1DTranspose" and kwargs.get("dilation_rate", 1) > 1:
        stock = xla.jit(stock)  # On a CPU, TensorFlow runs that only under XLA.
    stock = at_once(stock)
    expected = stock(x)
    assert_close(at_once(ours)(x), expected)

    y, kept = masked(ours, x, mask)
    assert y.shape == tuple(expected.shape)
    if shortest is None and kwargs["padding"] == "valid" and "Transpose" not in name:
        shortest = (np.ravel(args[-1])[0] - 1) * np.ravel(kwargs.get("dilation_rate", 1))[0] + 1
    for row, valid in enumerate(mask):
        actual = y[row, kept[row]]
        if valid.sum() < (shortest or 1):
            assert not len(actual)
        else:
            assert_close(actual, stock(x[None, row, valid])[0])


@pytest.mark.parametrize("padding", ["valid", "same", "causal"])
def test_conv(padding):
    for size, (stride, dilation) in itertools.product((1, 2, 3, 5), STEPS):
        check("Conv1D", 3, size, strides=stride, dilation_rate=dilation, padding=padding)


@pytest.mark.slow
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


@pytest.mark.parametrize("name", ["SeparableConv1D", "DepthwiseConv1D"])
def test_causal_padding_where_keras_lacks_it(name):
    for size, (stride, dilation) in itertools.product((1, 3), STEPS):
        args = (size,) if name == "DepthwiseConv1D" else (3, size)
        check(name, *args, strides=stride, dilation_rate=dilation, padding="causal")


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("name", WIDE)
def test_higher_ranks(name, padding):
    extra = (2,) if name == "Conv3D" else ()
    for size, stride, dilation in [(2, 1, 2), (5, 2, 1), (2, 3, 1)]:
        options = {"strides": stride, "padding": padding, "step": (5, *extra, 2)}
        if "Pooling" in name:
            options["strides"] = stride, dilation
        else:
            options["dilation_rate"] = dilation, 1, *(1 for _ in extra)
        check(name, *WIDE[name], (size, 2, *extra), **options)


def test_a_stride_far_beyond_a_3d_window():
    """On a CPU, TensorFlow's own `"same"` is a step off here, so `"valid"` stands in for it."""
    x = np.random.default_rng(0).normal(size=(*MASK.shape, 1, 1, 2)).astype("float32")
    stock, _ = pair("Conv3D", 2, 1, 3, shape=(None, 1, 1, 2))
    ours = kv.layers.Conv3D(2, 1, 3, "same")
    ours.build(x.shape)
    ours.set_weights(stock.get_weights())
    y = ours(x, mask=MASK)
    for row, valid in enumerate(MASK):
        assert_close(host(y)[row, mask_of(y)[row]], stock(x[None, row, valid])[0])


def test_cropping_and_zero_padding():
    for ends in [(0, 0), (0, 2), (3, 0), (1, 2)]:
        check("Cropping1D", ends, shortest=sum(ends) + 1)
        check("ZeroPadding1D", ends, shortest=1)


# JAX compiles for each length, so these take only two of the rows.
SAMPLE = [
    ("Conv1D", (3, 4), {"strides": 3, "padding": "same"}),
    ("SeparableConv1D", (3, 3), {"strides": 2, "padding": "causal"}),
    ("DepthwiseConv1D", (2,), {"dilation_rate": 2, "padding": "causal"}),
    ("Conv1DTranspose", (3, 4), {"strides": 3, "padding": "same"}),
    ("MaxPooling1D", (3,), {"strides": 2, "padding": "valid"}),
    ("AveragePooling1D", (5,), {"strides": 3, "padding": "same"}),
    ("Conv2D", (3, (5, 2)), {"strides": (2, 1), "padding": "same", "step": (3, 2)}),
    ("SeparableConv2D", (3, 4), {"strides": 3, "padding": "same", "step": (3, 2)}),
    ("DepthwiseConv2D", (2,), {"padding": "same", "step": (3, 2)}),
    ("Conv3D", (2, 2), {"strides": 2, "padding": "same", "step": (3, 2, 1)}),
    ("MaxPooling2D", ((4, 2),), {"strides": (3, 2), "padding": "same", "step": (3, 2)}),
    ("AveragePooling2D", ((3, 2),), {"strides": 2, "padding": "same", "step": (3, 2)}),
    ("Cropping1D", ((1, 3),), {"shortest": 5}),
    ("ZeroPadding1D", ((1, 3),), {"shortest": 1}),
]


@pytest.mark.portable
@pytest.mark.parametrize(("name", "args", "kwargs"), SAMPLE, ids=[case[0] for case in SAMPLE])
def test_a_sample_of_the_geometries(name, args, kwargs):
    check(name, *args, rows=[2, 5], **kwargs)


@pytest.mark.parametrize("name", ["GlobalMaxPooling2D", "GlobalAveragePooling2D"])
def test_global_pooling(name):
    x = np.random.default_rng(0).normal(size=(*MASK.shape, 3, 2)).astype("float32") - 3
    for keepdims in (False, True):
        stock, ours = pair(name, shape=(None, 3, 2), keepdims=keepdims)
        assert_close(ours(x), stock(x))
        expected = [host(stock(x[None, row, valid])) for row, valid in enumerate(MASK)]
        assert_close(ours(x, mask=MASK), np.concatenate(expected))


@pytest.mark.portable
def test_channels_first_without_a_mask_is_keras():
    for name, args, padding, shape in [
        ("Conv2D", (2, 3), "same", (2, 5, 4)),
        ("AveragePooling2D", (2,), "valid", (2, 5, 4)),
        ("DepthwiseConv1D", (3,), "causal", (2, 5)),
        ("SeparableConv1D", (3, 2), "causal", (2, 5)),
        ("ZeroPadding1D", (), (1, 2), (2, 5)),
    ]:
        stock, ours = pair(name, *args, shape=shape, padding=padding, data_format="channels_first")
        x = np.random.default_rng(0).normal(size=(2, *shape)).astype("float32")
        assert_close(ours(x), stock(x))
        assert ours.compute_output_shape(x.shape) == tuple(stock(x).shape)


def test_an_image_model_keeps_its_shapes_in_a_graph():
    windows = [kv.layers.Conv2D(2, 3), kv.layers.MaxPooling2D()]
    model = keras.Sequential([keras.Input((7, 6, 1)), *windows, keras.layers.Flatten()])
    model.add(keras.layers.Dense(1))
    x = np.random.default_rng(0).normal(size=(3, 7, 6, 1)).astype("float32")
    assert_close(model.predict(x, batch_size=2, verbose=0), model(x))


def test_time_behaviour():
    layers = kv.layers
    expected = {
        "stepwise": [layers.Conv2D(1, (1, 3), (1, 2)), layers.Cropping1D(0)],
        "causal": [layers.DepthwiseConv1D(2, 1, "causal"), layers.Conv1D(1, 3, 1, "causal")],
        "window": [
            layers.Conv1D(1, 3, 2, "causal"),
            layers.Conv1D(1, 1, data_format="channels_first"),
            layers.Conv1DTranspose(1, 1, 2),
            layers.Conv3D(1, 3, padding="same"),
            layers.MaxPooling2D(1, 2),
            layers.MelSpectrogram(power_to_db=False),
            layers.STFTSpectrogram(),
            layers.UpSampling1D(),
            layers.ZeroPadding1D((1, 0)),
        ],
        "reduction": [layers.GlobalMaxPooling1D(), layers.GlobalAveragePooling2D()],
        "global": [layers.MelSpectrogram()],
    }
    for behaviour, group in expected.items():
        assert [layer.time_behaviour for layer in group] == [behaviour] * len(group)


def test_outputs_stay_in_place_where_each_step_has_one():
    y = kv.layers.Conv1D(1, 3, padding="same")(np.ones((6, 9, 1), "float32"), mask=MASK)
    np.testing.assert_array_equal(mask_of(y), MASK)


@pytest.mark.parametrize("name", ["MaxPooling1D", "GlobalMaxPooling1D"])
def test_channels_first_says_that_it_cannot_take_a_mask(name):
    with pytest.raises(ValueError, match="channels_first"):
        getattr(kv.layers, name)(data_format="channels_first")(np.ones((6, 9, 9)), mask=MASK)
