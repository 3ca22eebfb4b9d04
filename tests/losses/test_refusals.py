"""What a masked loss or a CRF would get wrong, it refuses by name."""

import keras
import numpy as np
import pytest
from helpers import assert_close, sequences
from keras import ops

import keras_varlen as kv

ROWS = sequences([3, 1], 1)
X = kv.pad(ROWS)


def model_of(head):
    inputs = keras.Input((None, 1)), keras.Input((), dtype="int32")
    return keras.Model(inputs, head(kv.layers.SequenceMask()(*inputs)))


@pytest.mark.portable
def test_a_squeezed_head():
    model = model_of(lambda x: ops.squeeze(x + 1, -1))
    model.compile(loss=kv.losses.Masked("mse"))
    targets = [row[:, 0] + 1 for row in ROWS]
    assert model.evaluate(kv.data.Batches(ROWS, targets), verbose=0) == 0
    with pytest.raises(ValueError, match="mask of the predictions was lost at operation"):
        model.evaluate(X, kv.pad(targets)[0], verbose=0)
    model = keras.Sequential([kv.layers.SequenceMask(), keras.layers.Reshape((-1,))])
    model.compile(loss=kv.losses.Masked("mse"))
    with pytest.raises(ValueError, match=r"have no mask.*KeepMask"):
        model.evaluate(X, kv.pad(targets)[0], verbose=0)


def test_a_function_with_an_optional_mask_gets_it():
    def largest(y_true, y_pred, mask=None):
        steps = ops.shape(y_pred)[1] if mask is None else ops.sum(ops.cast(mask, "float32"), 1)
        return ops.sum(ops.abs(y_true - y_pred), axis=1) / ops.reshape(steps, (-1, 1))

    y_pred = kv.layers.SequenceMask()(*X)
    expected = np.mean([np.abs(row).mean() for row in ROWS])
    assert_close(kv.losses.Masked(largest)(0 * X[0], y_pred), expected)


def test_a_vector_label_is_never_taken_for_steps():
    def total(y_true, y_pred, mask):
        return ops.sum(y_true, axis=1) + 0 * ops.sum(y_pred, axis=(1, 2))

    y_pred = kv.layers.SequenceMask()(*X)
    assert_close(kv.losses.Masked(total)(np.ones((2, 5)), y_pred), 5)
    assert_close(kv.losses.Masked(total, per_step=False)(np.ones((2, 3)), y_pred), 3)
    with pytest.raises(ValueError, match=r"per_step=False.*per_step=True"):
        kv.losses.Masked(total)(np.ones((2, 3)), y_pred)


@pytest.mark.portable
def test_class_weight_is_refused_after_a_fit_with_row_weights():
    model, tags = model_of(keras.layers.Dense(2, "softmax")), np.zeros((2, 3), "int32")
    model.compile("sgd", kv.losses.Masked("crossentropy"))
    model.fit(X, tags, sample_weight=np.ones(2), verbose=0)
    with pytest.raises(ValueError, match="argmax over time"):
        model.fit(X, tags, class_weight={0: 2}, verbose=0)


@pytest.mark.portable
def test_stock_scores_of_a_crf():
    model, tags = model_of(kv.layers.CRF(2)), np.zeros((2, 3), "int32")
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises((ValueError, RuntimeError), match=r"kv\.losses\.CRF\(\)"):
        model.fit(X, tags, verbose=0)
    model = keras.Sequential([kv.layers.SequenceMask(), kv.layers.CRF(2, output_mode="tags")])
    model.compile("sgd", kv.losses.CRF(), metrics=["accuracy"])
    with pytest.raises((ValueError, RuntimeError), match=r"Masked\('accuracy'\)"):
        model.evaluate(X, tags, verbose=0)


def by_width(y_true, y_pred):
    return ops.sum(y_true - y_pred, -1) / ops.cast(ops.shape(y_pred)[1], "float32")


@pytest.mark.torch
def test_a_loss_cannot_hide_the_width_or_the_batch_in_an_operation():
    if keras.backend.backend() == "torch":
        from torch.nn.functional import cross_entropy

        def loss(y_true, y_pred):
            counts = (y_true == 0).sum((0, 1)).float()
            return cross_entropy(y_pred.mT, y_true.argmax(-1), counts, reduction="none")
    else:
        loss = pytest.importorskip("tensorflow").function(by_width)
    y_pred = kv.layers.SequenceMask()(*X)
    with pytest.raises(ValueError, match="padding can change"):
        kv.losses.Masked(lambda a, b: loss(a, b))(0 * X[0], y_pred)
