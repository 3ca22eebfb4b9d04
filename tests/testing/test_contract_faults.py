"""The contract's check fails on a planted fault for each point, and passes right layers."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, SumCell, host, register
from keras import ops

import keras_varlen as kv
from keras_varlen import layers


def keep(x, valid):
    return ops.where(valid, x, 0.0)


def total(x, valid, axis):
    return ops.sum(keep(x, valid), axis, keepdims=True)


def mean(x, valid, axis):
    return total(x, valid, axis) / ops.maximum(total(ops.ones_like(x), valid, axis), 1)


def mean_of_row_means(x, valid):
    return mean(mean(x, valid, 1), ops.any(valid, 1, keepdims=True), 0)


def overwrite(x, valid):
    x[~valid.expand_as(x)] = 0
    return x * 1


def cut_to_first_length(x, valid):
    """Is right, but slices by a length, which XLA must then take for a constant."""
    length = ops.sum(ops.cast(valid[:1], "int32"))
    return keep(x, valid) + 0 * ops.sum(ops.arange(length, dtype="float32"))


# Each takes the input, and booleans of shape (batch, time, 1).
STEPS = {
    "is right": keep,
    "mixes steps": lambda x, valid: keep(ops.cumsum(x, axis=1), valid),
    "gives NaN": lambda x, valid: keep(x * np.nan, valid),
    "has a NaN gradient": lambda x, valid: keep(x + ops.sqrt(keep(x, valid) * 0), valid),
    "multiplies by the mask": lambda x, valid: x * ops.cast(valid, x.dtype),
    "spreads a NaN": lambda x, valid: keep(x + 0 * total(x, valid, (0, 1)), valid),
    "leaves padding": lambda x, valid: ops.where(valid, x, 1.0),
    "gives padding a gradient": lambda x, valid: keep(x, valid) + x - ops.stop_gradient(x),
    "reads the mask on the host": lambda x, valid: keep(x, host(valid)),
    "needs constant lengths": cut_to_first_length,
    "overwrites its input": overwrite,
    "centres by valid steps": lambda x, valid: keep(x - mean(x, valid, (0, 1)), valid),
    "centres each row": lambda x, valid: keep(x - mean(x, valid, 1), valid),
    "counts padding": lambda x, valid: keep(x - ops.mean(keep(x, valid), (0, 1)), valid),
    "weights rows alike": lambda x, valid: keep(x - mean_of_row_means(x, valid), valid),
}


@register
class Stepwise(keras.Layer):
    """Runs one of `STEPS` in inference, and another in training."""

    def __init__(self, inference="is right", in_training=None, **kwargs):
        super().__init__(**kwargs)
        self.inference, self.in_training, self.supports_masking = inference, in_training, True

    def call(self, x, mask=None, training=False):
        valid = ops.ones(ops.shape(x)[:2], "bool") if mask is None else mask
        step = self.in_training if training and self.in_training else self.inference
        return STEPS[step](x, ops.expand_dims(valid, -1))

    def compute_output_shape(self, shape):
        return shape


class TracksPadding(Stepwise):
    """Only its moving statistic is wrong."""

    def build(self, shape):
        self.level = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, mask=None, training=False):
        y = super().call(x, mask)
        if training:
            self.level.assign(ops.mean(y))
        return y


class NoisyProduct(Stepwise):
    def __init__(self, **kwargs):
        super().__init__(in_training="multiplies by the mask", **kwargs)
        self.dropout = keras.layers.Dropout(0.5)

    def build(self, shape):
        pass

    def call(self, x, mask=None, training=False):
        return self.dropout(super().call(x, mask, training), training=training)


class NoEmptyRows(layers.GlobalAveragePooling1D):
    def call(self, inputs, mask=None):
        return super().call(inputs, mask) + 1


class NoEmptyBatch(Stepwise):
    def call(self, x, mask=None):
        if x.shape[0] == 0:
            raise ValueError("No rows.")
        return super().call(x, mask)


class DropsMask(Stepwise):
    def compute_mask(self, x, previous_mask):
        return None


class MarksAll(Stepwise):
    def compute_mask(self, x, previous_mask):
        return None if previous_mask is None else ops.ones_like(previous_mask)


class ForgetsOffset(SumCell):
    def get_config(self):
        return {**super().get_config(), "offset": 0.0}


class CleansArray(Stepwise):
    def __call__(self, x, **kwargs):
        if isinstance(x, np.ndarray):
            np.nan_to_num(x, copy=False)
        return super().__call__(x, **kwargs)


class ClipsLengths(layers.SequenceLast):
    def __call__(self, *args, **kwargs):
        if isinstance(kwargs.get("valid_length"), list):
            kwargs["valid_length"] = np.clip(kwargs["valid_length"], 0, 7).astype("int32")
        return super().__call__(*args, **kwargs)


for planted in (TracksPadding, NoisyProduct, ForgetsOffset, ClipsLengths):
    register(planted)

# The point, a maker of the subject, and what the message must say
FAULTS = [
    (1, lambda: Stepwise("mixes steps"), "differs from itself alone"),
    (1, lambda: Stepwise("gives NaN"), "NaN"),
    (1, lambda: Stepwise("has a NaN gradient"), "gradient.*NaN"),
    (1, lambda: Stepwise(in_training="gives NaN"), "training, finite inputs give NaN"),
    (1, lambda: Stepwise(in_training="counts padding"), "training, padded rows"),
    (1, lambda: Stepwise(in_training="weights rows alike"), "not those of all valid steps"),
    (1, TracksPadding, "moving statistics"),
    (2, lambda: Stepwise("multiplies by the mask"), "reads the padding"),
    (2, lambda: Stepwise("spreads a NaN"), "one row reaches another"),
    (2, NoisyProduct, "training, it reads the padding"),
    (3, lambda: Stepwise("leaves padding"), "padded outputs"),
    (3, lambda: Stepwise("gives padding a gradient"), "padding has a gradient"),
    (3, lambda: Stepwise(in_training="leaves padding"), "training, padded outputs"),
    (4, NoEmptyRows, "empty row"),
    (4, NoEmptyBatch, "no rows"),
    (5, DropsMask, "drops the mask"),
    (5, MarksAll, "as many steps"),
    (5, lambda: ForgetsOffset(1.0), "after saving"),
    (7, CleansArray, "caller's array"),
    (7, ClipsLengths, "must raise"),
]
if BACKEND == "torch":  # Only its tensors can be written to, and it has no XLA.
    FAULTS.append((7, lambda: Stepwise(in_training="overwrites its input"), "caller's tensor"))
else:
    FAULTS.append((6, lambda: Stepwise("reads the mask on the host"), "compiled"))
if BACKEND == "tensorflow":  # JAX cannot trace this fault at all.
    FAULTS.append((6, lambda: Stepwise("needs constant lengths"), "a new compile"))


@pytest.mark.parametrize(
    ("point", "make", "words"), FAULTS, ids=[f"point {n}: {words}" for n, _, words in FAULTS]
)
@pytest.mark.torch
def test_a_planted_fault_is_named(point, make, words):
    with pytest.raises(AssertionError, match=f"breaks point {point} of the contract: .*{words}"):
        kv.testing.assert_contract(make(), (1,))


@pytest.mark.parametrize("statistics", ["centres by valid steps", "centres each row"])
@pytest.mark.portable
def test_right_statistics_pass(statistics):
    kv.testing.assert_contract(Stepwise(in_training=statistics), (1,))


@pytest.mark.parametrize("step_shape", [(), (2, 1, 3, 2)])
def test_steps_of_any_rank_and_nan_as_the_padding_value(step_shape):
    kv.testing.assert_contract(layers.SequenceMask(np.nan), step_shape)


@pytest.mark.portable
def test_variables_are_left_as_they_were():
    layer = layers.KeepMask(keras.layers.Dropout(0.5))
    normalization = layers.BatchNormalization(moving_mean_initializer="ones")
    for subject in (layer, normalization):
        subject.build((None, None, 2, 3))
        before = [np.array(v.numpy()) for v in subject.variables]
        kv.testing.assert_contract(subject, (2, 3))
        np.testing.assert_equal([v.numpy() for v in subject.variables], before)
