"""A softmax or a sigmoid keeps its logits, so that its worst mistakes keep their gradient."""

import keras
import numpy as np
import pytest
from helpers import assert_close, host, marked, register
from keras import ops

import keras_varlen as kv
from keras_varlen._backend import native
from keras_varlen._keras import logits_of

L = kv.layers


def options(activation):
    bias = keras.initializers.Constant([0, 25])
    return {"activation": activation, "kernel_initializer": "zeros", "bias_initializer": bias}


def dense(activation):
    return keras.layers.Dense(2, **options(activation))


def conv(activation, **more):
    return L.Conv1D(2, 2, **{"padding": "same"} | options(activation) | more)


HEADS = {
    "SkipPadding": lambda a: L.SkipPadding(dense(a)),
    "SkipPadding of ours": lambda a: L.SkipPadding(conv(a)),
    "nested": lambda a: L.SkipPadding(L.TimeDistributed(dense(a))),
    "KeepMask": lambda a: L.KeepMask(dense(a)),
    "Unpadded": lambda a: L.Unpadded(dense(a)),
    "TimeDistributed": lambda a: L.TimeDistributed(dense(a)),
    "Conv1D": conv,
    "strided": lambda a: conv(a, strides=2),
    "transposed": lambda a: L.Conv1DTranspose(2, 2, **options(a)),
    "reversed": lambda a: keras.Sequential([dense(a), L.SequenceReverse(), L.SequenceMask()]),
}
MASK = np.array([[True, False, True, True], [False, True, False, False]])


def masked():
    return L.SequenceMask()(np.ones((2, 4, 3), "float32"), mask=MASK)


@pytest.mark.parametrize(
    "name", marked(HEADS, torch=["KeepMask", "Unpadded", "SkipPadding of ours"])
)
def test_the_logits_reach_the_output(name):
    y = HEADS[name]("softmax")(masked())
    valid = host(kv.ops.get_mask(y))
    assert_close(host(logits_of(y))[valid], [[0, 25]] * valid.sum())


@pytest.mark.tensorflow
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("name", ["SkipPadding", "KeepMask", "TimeDistributed", "Conv1D"])
def test_a_bad_mistake_has_its_whole_loss_and_gradient(name, activation):
    head, is_softmax = HEADS[name](activation), activation == "softmax"
    loss = kv.losses.Masked("crossentropy" if is_softmax else "binary_crossentropy")

    def run(_):
        value = loss(np.zeros((2, 4) if is_softmax else (2, 4, 2)), head(masked()))
        return value, value

    head(masked())
    value, _, (_, d_bias) = native.differentiate(run, {}, head.trainable_weights)
    assert_close(value, 25 if is_softmax else (np.log(2) + 25) / 2)
    assert_close(d_bias, [-1, 1] if is_softmax else [0.25, 0.5])


@pytest.mark.jax
def test_a_wrapper_reads_a_layer_that_has_them():
    head = HEADS["SkipPadding of ours"]("softmax")
    assert_close(host(head(masked()))[MASK], [[0, 1]] * 4)
    assert not head.runs_unpadded


@pytest.mark.tensorflow
def test_under_xla():
    model = keras.Sequential([L.SequenceMask(), HEADS["SkipPadding"]("softmax")])
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy", jit_compile=True)
    loss = model.train_on_batch((np.ones((2, 4, 3)), np.array([4, 1])), np.zeros((2, 4)))
    assert_close(np.array([loss, *model.get_weights()[1]]), [25, 1, 24])


@pytest.mark.tensorflow
def test_a_softmax_over_time_gives_its_padding_no_share():
    scores = L.SequenceMask()(np.array([[0, 25, 99]], "float32"), [2])
    for layer in L.Softmax(), L.KeepMask(L.Softmax()):
        assert_close(keras.losses.sparse_categorical_crossentropy(np.zeros(1), layer(scores)), [25])


@register
class LosesLogits(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, x, mask=None):
        if mask is None:
            return keras.activations.sigmoid(x)
        return ops.where(mask[..., None], ops.sigmoid(ops.where(mask[..., None], x, 0)), 0)


@pytest.mark.tensorflow
def test_the_contract_asks_for_them():
    kv.testing.assert_contract(L.Conv1D(2, 2, activation="softmax"), masks=["holes"])
    with pytest.raises(AssertionError, match=r"point 1.*loses the logits"):
        kv.testing.assert_contract(LosesLogits(), masks=["holes"])
