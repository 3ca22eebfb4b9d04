"""Each wrapper's values, gradients, statistics and losses, against those of the rows alone."""

import warnings

import keras
import numpy as np
import pytest
from functions import CAUSAL_ATTENTION, RIGHT, WRONG, mean, weight
from helpers import BACKEND, assert_close, host, marked, mask_of, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen.layers._wrapper import unpadded_layers

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
LENGTHS = [4, 0, 7, 2]
ROWS = sequences(LENGTHS, 4)
FUNCTIONS = {**RIGHT, **WRONG} | {
    name: lambda x, _, f=f: f(x) for name, f in CAUSAL_ATTENTION.items()
}
SINGULAR = {
    "norm": lambda x, _: x / ops.sqrt(ops.sum(x * x, -1, keepdims=True)),
    "log": lambda x, _: ops.log(ops.abs(x)),
    "norm of a running sum": lambda x, _: ops.cumsum(x, 1) / ops.norm(x, axis=-1, keepdims=True),
}


class Scaled(keras.Layer):
    """A function with a weight on either side of it."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function
        self.before, self.after = (self.add_weight((4,), "ones") for _ in range(2))

    def call(self, x, mask=None):
        mask = ops.ones(ops.shape(x)[:2], "bool") if mask is None else mask
        return self.function(x * self.before, mask) * self.after


def with_gradients(layer, function):
    """The result of a function, and the gradients of the layer's weights for a sum over it."""
    weights = layer.trainable_weights

    def total(values):
        with keras.StatelessScope(zip(weights, values, strict=True), collect_losses=True) as scope:
            y = function()
        return sum(ops.sum(ops.sin(each)) for each in keras.tree.flatten(y)) + sum(scope.losses), y

    values = [ops.convert_to_tensor(w.numpy()) for w in weights]
    if BACKEND == "jax":
        import jax

        gradients, y = jax.grad(total, has_aux=True)(values)
    elif BACKEND == "torch":
        import torch

        loss, y = total([each.requires_grad_() for each in values])
        gradients = torch.autograd.grad(loss, values)
    else:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(values)
            loss, y = total(values)
        gradients = tape.gradient(loss, values)
    return host(y), host(list(gradients))


def padded(rows=ROWS, width=9):
    x, lengths = kv.pad(rows, np.nan, max_length=width)
    return kv.layers.SequenceMask(side="right")(x, lengths)


def assert_exact(layer, wrapper):
    rows = [ops.convert_to_tensor(row[None]) for row in ROWS if len(row)]
    expected, wanted = with_gradients(layer, lambda: list(map(layer, rows)))
    wrapper(padded())
    y, gradients = with_gradients(layer, lambda: wrapper(padded()))
    assert not y[1].any()
    found = [row[:n] if y.ndim == 3 else row for row, n in zip(y, LENGTHS, strict=True) if n]
    assert_close(found, [each[0] for each in expected], 1e-4)
    assert_close(gradients, wanted, 1e-4)


SOME = ["mean", "last step", "causal and keys", "unit steps", "fused keys"]


@pytest.mark.parametrize("name", marked([*RIGHT, *CAUSAL_ATTENTION], torch=SOME, jax=SOME[:2]))
def test_a_right_use_of_the_mask_runs_whole(name):
    wrapper = kv.layers.KeepMask(layer := Scaled(FUNCTIONS[name]))
    assert_exact(layer, wrapper)
    assert not unpadded_layers(wrapper)


@pytest.mark.parametrize("name", marked(WRONG, torch=["max of a product", "infinite queries"]))
def test_a_wrong_use_of_the_mask_runs_unpadded(name):
    wrapper = kv.layers.KeepMask(layer := Scaled(WRONG[name]))
    with pytest.warns(UserWarning, match="once for each length"):
        assert_exact(layer, wrapper)


@pytest.mark.torch
@pytest.mark.parametrize("name", SINGULAR)
@pytest.mark.parametrize("tool", [kv.layers.KeepMask, kv.layers.SkipPadding])
def test_what_is_singular_at_zero_has_its_gradient(name, tool):
    wrapper = tool(layer := Scaled(SINGULAR[name]))
    assert_exact(layer, wrapper)
    assert not unpadded_layers(wrapper)


@pytest.mark.parametrize("name", ["mean", "last step", "tril"])
def test_groups_of_rows_are_exact_too(name):
    assert_exact(layer := Scaled(FUNCTIONS[name]), kv.layers.SkipPadding(layer))


class NeedsMask(keras.Layer):
    def call(self, x, mask=None):
        return mean(x, mask)


@pytest.mark.parametrize("tool", [kv.layers.KeepMask, kv.layers.SkipPadding, kv.layers.Unpadded])
def test_a_layer_that_cannot_do_without_its_mask(tool):
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Masking(), tool(NeedsMask())])
    rows = [row for row in ROWS if len(row)]
    assert_close(model(kv.pad(rows)[0]), np.stack([row.mean(0) for row in rows]))


def test_a_declared_layer_gets_no_zeros():
    layer = Scaled(SINGULAR["norm"])
    layer.time_behaviour = "stepwise"
    assert_exact(layer, kv.layers.KeepMask(layer))


@pytest.mark.portable
def test_a_penalty_that_float16_cannot_hold_runs_unpadded():
    def function(x, mask):
        hidden = ops.cast(ops.where(mask[:, None] & mask[..., None], 0.0, -1e9), "float16")
        scores = ops.cast(ops.einsum("bqf,bkf->bqk", x, x), "float16") + hidden
        return ops.matmul(ops.cast(ops.softmax(scores), "float32"), x)

    with pytest.warns(UserWarning, match="no derivative in the padding"):
        kv.layers.KeepMask(Scaled(function))(padded())


def clipping(axes):
    """The identity, whose gradient is divided by its norm over those axes."""

    @ops.custom_gradient
    def clipped(x):
        def gradient(*args, upstream=None):
            d = args[0] if upstream is None else upstream
            return d / ops.sqrt(1 + ops.sum(d * d, axes, keepdims=True))

        return x * 1, gradient

    return lambda x, _: clipped(x)


@pytest.mark.portable
@pytest.mark.parametrize("axes", [None, -1])
def test_a_gradient_of_its_own_is_read(axes):
    wrapper = kv.layers.KeepMask(layer := Scaled(clipping(axes)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has a gradient of its own")
        assert_exact(layer, wrapper)
    assert bool(unpadded_layers(wrapper)) == (axes is None)


def swapped(*layers):
    return keras.Sequential([keras.layers.Permute((2, 1)), *layers, keras.layers.Permute((2, 1))])


class Folded(keras.Layer):
    def __init__(self, layer, **kwargs):
        super().__init__(**kwargs)
        self.inner = layer

    def call(self, x):
        return ops.reshape(self.inner(ops.reshape(x, (-1, 4))), ops.shape(x))


class Gated(Folded):
    """Its inner layer sees a value for each row, as wide as the batch is."""

    def call(self, x, mask=None):
        return x * self.inner(ops.repeat(mean(x, mask)[:, :1], 9, 1))[:, None, :4]


@pytest.mark.torch
@pytest.mark.parametrize("way", ["swapped", "folded", "pooled"])
def test_statistics_count_the_valid_steps_wherever_they_are(way):
    norm = keras.layers.BatchNormalization(1, momentum=0.0)
    layer = {"swapped": swapped, "folded": Folded, "pooled": Gated}[way](norm)
    y = kv.layers.KeepMask(layer)(padded(), training=True)
    values = np.concatenate(ROWS)
    if way == "pooled":
        values = np.array([[row[:, 0].mean()] * 9 for row in ROWS if len(row)])
    else:
        expected = (values - values.mean(0)) / np.sqrt(values.var(0) + 1e-3)
        assert_close(host(y)[mask_of(y)], expected)
    assert_close([norm.moving_mean, norm.moving_variance], [values.mean(0), values.var(0)])


@pytest.mark.parametrize("way", [swapped, Folded])
def test_a_penalty_counts_the_valid_steps_wherever_they_are(way):
    layer = keras.layers.Rescaling(1, 3, activity_regularizer=keras.regularizers.L2(1))
    wrapper = kv.layers.KeepMask(way(layer))
    wrapper(padded())
    count = sum(LENGTHS) if way is Folded else len(ROWS)  # Keras divides by the size of axis 0.
    assert_close(sum(wrapper.losses), np.square(np.concatenate(ROWS) + 3).sum() / count, 1e-4)


class Penalised(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x, mask=None):
        self.add_loss(self.function(x * x, mask))
        return x * 2


@pytest.mark.portable
def test_an_added_loss_needs_the_same_proof():
    rows = [row for row in ROWS if len(row)]
    right = Penalised(lambda x, mask: ops.sum(x * weight(mask)) / ops.sum(weight(mask)))
    (wrapper := kv.layers.KeepMask(right))(padded(rows))
    assert_close(sum(wrapper.losses), np.square(np.concatenate(rows)).sum(1).mean())
    assert not unpadded_layers(wrapper)

    wrapper = kv.layers.KeepMask(Penalised(lambda x, mask: ops.mean(x * weight(mask))))
    with pytest.warns(UserWarning, match="once for each length"):
        wrapper(padded(rows))
    assert_close(sum(wrapper.losses), np.mean([np.square(row).mean() for row in rows]))


class OwnNorm(keras.Layer):
    def __init__(self):
        super().__init__()
        self.moving = self.add_weight((4,), "zeros", trainable=False)

    def call(self, x, mask=None, training=False):
        if training:
            self.moving.assign(ops.sum(x * weight(mask), (0, 1)) / ops.sum(weight(mask)))
        return x - self.moving


@pytest.mark.torch
def test_statistics_by_hand_are_proved():
    y = kv.layers.KeepMask(layer := OwnNorm())(padded(), training=True)
    values = np.concatenate(ROWS)
    assert_close([layer.moving, host(y)[mask_of(y)]], [values.mean(0), values - values.mean(0)])
