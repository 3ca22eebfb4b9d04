"""What the reader says of a function, against what the function is known or seen to do.

`RANDOM_FUNCTIONS=1000 pytest tests/reading` tries more.
"""

import math
import os

import keras
import numpy as np
import pytest
from functions import CAUSAL, MIXING, POOL, STEPWISE, composed, delayed
from helpers import BACKEND, host
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_varlen as kv
from keras_varlen._reading import Call, Spec, adds_up, read

pytestmark = pytest.mark.portable
SPEC = Spec((None, None, 4), "float32", axes=(0,), is_zeroed=False)


def reading(function):
    return read(Call(lambda x, _: function(x[0]), [SPEC]), training=[False])


def verdict(function):
    found = reading(function)
    return "stepwise" if found.is_stepwise else "causal" if found.is_causal else "mixing"


def seen_to_be(function, kind):
    """Brute force: parts of one long row alone, against a batch with huge values elsewhere."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 160, 4)).astype("float32")
    x[0, 100:] *= 1e12
    x[2] *= 1e12
    x[0, 5, 0] = 60
    if kind == "stepwise":
        x[0, :4] *= 1e12
    part = slice(4 if kind == "stepwise" else 0, 100)
    whole, alone = (host(function(ops.convert_to_tensor(y))) for y in (x[[1, 0, 2]], x[:1, part]))
    return np.allclose(whole[1, part], alone[0], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", POOL)
def test_each_function(name):
    kind = "stepwise" if name in STEPWISE else "causal" if name in CAUSAL else "mixing"
    assert verdict(POOL[name]) == kind


@pytest.mark.slow
def test_brute_force_can_fail():
    assert not any(seen_to_be(function, "causal") for function in MIXING.values())
    missed = [name for name, function in CAUSAL.items() if seen_to_be(function, "stepwise")]
    assert missed == []


@pytest.mark.slow
def test_whatever_is_read_as_stepwise_or_causal_is_so():
    names = st.one_of(*(st.sampled_from(sorted(each)) for each in (STEPWISE, CAUSAL, POOL)))
    count, verdicts = 12 if BACKEND == "jax" else 60, set()

    @settings(max_examples=int(os.environ.get("RANDOM_FUNCTIONS", count)))
    @given(st.lists(names | st.tuples(names, names), min_size=1, max_size=4))
    def one(plan):
        kind = verdict(composed(plan))
        verdicts.add(kind)
        assert kind == "mixing" or seen_to_be(composed(plan), kind)

    one()
    assert "causal" in verdicts


def test_lags_add_up():
    assert reading(lambda x: delayed(x + delayed(x, 3), 24)).lag == 27
    assert reading(CAUSAL["cumsum"]).lag == math.inf


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :50_000] if x.shape[1] < 50_000 else x * 0,
        lambda x: x + keras.random.uniform(ops.shape(x), seed=5),
        lambda x: ops.convert_to_tensor(np.tanh(ops.convert_to_numpy(x))),
        lambda x: ops.stack([x[:, step] for step in range(x.shape[1])], 1)[:, ::-1],
    ],
    ids=["a branch on the width", "a fixed seed", "NumPy", "a Python loop"],
)
def test_what_has_no_rule_counts_as_mixing(function):
    assert verdict(function) == "mixing"


def test_noise_from_a_seed_that_advances_is_stepwise():
    layer = keras.layers.SpatialDropout1D(0.5, seed=1)
    assert read(Call(lambda x, flag: layer(x[0], training=flag), [SPEC], [layer])).is_stepwise


def test_training_is_read_too():
    call = Call(lambda x, training: x[0] - ops.mean(x[0], 1, True) if training else x[0], [SPEC])
    assert read(call, training=[False]).is_stepwise
    assert "mixes" in read(call).finding


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (lambda x: 0.1 * ops.sum(ops.log(x * x)) + ops.sum(ops.norm(x, axis=-1)), True),
        (lambda x: ops.mean(x), False),
        (lambda x: ops.sqrt(ops.sum(x * x)), False),
        (lambda x: ops.minimum(ops.sum(x), 1e9), False),
        (lambda x: ops.sum(x) + 1, False),
    ],
)
def test_a_penalty_adds_up_or_not(penalty, expected):
    assert adds_up(penalty, SPEC) == expected


@pytest.mark.tensorflow
def test_raw_tensorflow():
    import tensorflow as tf

    assert verdict(lambda x: tf.nn.l2_normalize(tf.nn.gelu(x), -1)) == "stepwise"
    assert verdict(lambda x: tf.cumsum(x, 1, exclusive=True)) == "causal"
    assert verdict(lambda x: tf.cumsum(x, 1, reverse=True)) == "mixing"
    assert verdict(lambda x: tf.nn.l2_normalize(x, 1)) == "mixing"


CELL = keras.layers.GRUCell(4)
CELL.build((None, 4))
OURS = {
    "mask": lambda x, n: ops.sum(kv.ops.sequence_mask(x, n), 1),
    "reverse": lambda x, n: kv.ops.sequence_last(kv.ops.sequence_reverse(x, n), n),
    "length to mask": lambda x, n: ops.sum(
        x[..., 0] * ops.cast(kv.ops.length_to_mask(n, ops.shape(x)[1]), "float32"), 1
    ),
    "unroll": lambda x, n: kv.unroll(CELL, x, n, reverse=True),
    "crf": lambda x, n: kv.ops.crf_log_likelihood(x, ops.argmax(x, -1), np.eye(4), n),
    "search": lambda x, n: kv.decoding.ctc_greedy(x, n),
}


@pytest.mark.parametrize("name", OURS)
def test_our_functions_honour_lengths_only_if_they_get_them(name):
    specs = [SPEC, Spec((None,), "int32", is_lengths=True)]
    assert read(Call(lambda x, _: OURS[name](*x), specs)).problem is None
    assert read(Call(lambda x, _: OURS[name](x[0], None), specs)).problem


@pytest.mark.parametrize("name", ["sparse_categorical_crossentropy", "binary_crossentropy"])
def test_the_stock_losses_are_stepwise(name):
    def loss(x):
        labels = ops.argmax(x, -1) if "sparse" in name else x
        return keras.losses.get(name)(labels, x, from_logits=True)

    assert verdict(loss) == "stepwise"
