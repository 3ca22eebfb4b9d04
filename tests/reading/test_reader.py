"""What the reader says of a function, against what the function is known or seen to do.

`RANDOM_FUNCTIONS=1000 pytest tests/reading` tries more.
"""

import math
import os

import keras
import numpy as np
import pytest
from functions import (
    CAUSAL,
    CAUSAL_ATTENTION,
    MIXING,
    POOL,
    RIGHT,
    STEPWISE,
    WRONG,
    composed,
    delayed,
)
from helpers import BACKEND, host, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_varlen as kv
from keras_varlen._reading import Call, Spec, adds_up, read, read_wrapped
from keras_varlen._tools.convert.parts import WithMask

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


@pytest.mark.parametrize("name", CAUSAL_ATTENTION)
def test_attention_by_hand_is_causal(name):
    assert verdict(CAUSAL_ATTENTION[name]) == "causal"


@pytest.mark.parametrize("name", RIGHT | WRONG)
def test_each_use_of_a_mask(name):
    function = (RIGHT | WRONG)[name]
    call = Call(lambda x, _: function(x[0], kv.ops.get_mask(x[0])), [SPEC.masked(2)])
    assert read_wrapped(call).runs_in_front == (name in RIGHT)


@pytest.mark.parametrize(
    "name", ["keys", "causal and keys", "last step", "mean", "queries and keys"]
)
def test_a_mask_with_holes_proves_less(name):
    """A query in a hole has no key, and so would spread over the padding."""
    holed = WithMask()
    holed.makes_holes = True

    def function(tensors, _):
        x = holed(*tensors)
        return RIGHT[name](x, kv.ops.get_mask(x))

    specs = [SPEC.masked(2), Spec((None, None), "bool", axes=(0,))]
    holed(keras.Input((None, 4)), keras.Input((None,), dtype="bool"))
    found = read_wrapped(Call(function, specs, [holed]))
    assert found.runs_in_front == (name != "queries and keys")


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


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_nan_among_positions_matters_only_if_it_meets_data(dtype):
    """T5 takes the logarithm of a distance of zero, and then makes an integer of it."""

    def function(x):
        steps = float32(ops.arange(x.shape[1]))[:, None]
        return x * float32(ops.cast(ops.log(ops.abs(steps - 30)), dtype))

    assert is_mixing(function) == (dtype == "float32")


def test_lags_add_up():
    assert reading(lambda x: delayed(x + delayed(x, 3), 24)).lag == 27
    assert reading(CAUSAL["cumsum"]).lag == math.inf


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :50_000] if x.shape[1] < 50_000 else x * 0,
        lambda x: x * 2 if x.shape[1] == 1 else x,
        lambda x: x + ops.linspace(0.0, float(x.shape[1]), 4),
        lambda x: x + keras.random.uniform(ops.shape(x), seed=5),
        lambda x: ops.convert_to_tensor(np.tanh(ops.convert_to_numpy(x))),
        lambda x: ops.stack([x[:, step] for step in range(x.shape[1])], 1)[:, ::-1],
    ],
    ids=["a branch on the width", "one step", "linspace", "a fixed seed", "NumPy", "a Python loop"],
)
def test_what_has_no_rule_counts_as_mixing(function):
    assert verdict(function) == "mixing"


def test_noise_from_a_seed_that_advances_is_stepwise():
    layer = keras.layers.SpatialDropout1D(0.5, seed=1)
    assert read(Call(lambda x, flag: layer(x[0], training=flag), [SPEC], [layer])).is_stepwise


def test_a_scalar_weight_may_have_any_value():
    scale = keras.Variable(0.0)
    call = Call(lambda x, _: ops.sum(x[0] * scale.value, 1), [SPEC], held=[scale])
    assert "mixes" in read(call).finding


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
    specs = [SPEC, Spec((None,), "int32", length_of=0)]
    assert read(Call(lambda x, _: OURS[name](*x), specs)).problem is None
    assert read(Call(lambda x, _: OURS[name](x[0], None), specs)).problem


@pytest.mark.parametrize("name", ["sparse_categorical_crossentropy", "binary_crossentropy"])
def test_the_stock_losses_are_stepwise(name):
    def loss(x):
        labels = ops.argmax(x, -1) if "sparse" in name else x
        return keras.losses.get(name)(labels, x, from_logits=True)

    assert verdict(loss) == "stepwise"


def is_mixing(function):
    return read(Call(lambda x, _: function(x[0]), [SPEC])).problem is not None


def test_a_time_mask_at_a_random_place_uses_the_width():
    class TimeMask(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seed = keras.random.SeedGenerator(0)

        def call(self, x):
            place = keras.random.randint((), 0, x.shape[1], seed=self.seed)
            return x * ops.cast(ops.arange(x.shape[1]) != place, x.dtype)[:, None]

    layer = TimeMask()
    assert read(Call(lambda x, _: layer(x[0]), [SPEC], [layer])).problem


def test_a_mask_that_may_be_true_in_the_padding_is_not_believed():
    layer = keras.layers.GRU(2)
    layer.build((None, None, 4))

    def problem(make):
        function = lambda x, _: layer(x[0], mask=make(x[0]))  # noqa: E731
        return read(Call(function, [SPEC._replace(is_zeroed=True)], [layer])).problem

    assert problem(lambda x: ops.any(x != 0, -1)) is None
    assert "may take padding for valid" in problem(lambda x: ops.any(x + 1 != 0, -1))


@pytest.mark.tensorflow
def test_tensorflow_drops_no_operand_and_no_write():
    import tensorflow as tf

    total, count = tf.Variable(0.0), tf.Variable(0)

    def keeping(variable, function):
        return lambda x: (variable.assign_add(function(x)), x)[1]

    assert is_mixing(keeping(total, tf.reduce_mean))
    assert not is_mixing(keeping(count, lambda x: 1))
    assert total == 0
    assert count == 0
    assert is_mixing(lambda x: x + float32(tf.random.uniform((), 0, x.shape[1], tf.int32)))
    assert is_mixing(tf.function(lambda x: x / float32(tf.shape(x)[1])))
    assert not is_mixing(tf.function(lambda x: tf.nn.silu(x) / float32(tf.shape(x)[2])))
    any_size = tf.function(tf.tanh, input_signature=[tf.TensorSpec([None, None, 4])])
    assert not is_mixing(lambda x: any_size(x) * 2)
    width = lambda x: tf.cond(total > 0, lambda: float(x.shape[1]), lambda: 0.0)  # noqa: E731
    assert is_mixing(lambda x: x + width(x))


def float32(x):
    return ops.cast(x, "float32")


def test_the_last_step_by_a_pair_of_indices():
    def problem(rows):
        def function(tensors, _):
            x, ends = tensors[0], tensors[1] - 1
            if BACKEND != "tensorflow":
                return x[rows(x.shape[0]), ends]
            return pytest.importorskip("tensorflow").gather_nd(
                x, ops.stack([rows(x.shape[0]), ends], 1)
            )

        return read(Call(function, [SPEC, Spec((None,), "int32", length_of=0)])).problem

    assert problem(ops.arange) is None
    assert problem(lambda n: ops.flip(ops.arange(n)))


def on_jax():
    import jax

    total = jax.new_ref(0.0)

    def keeping(x):
        total[...] += x.mean()
        return x

    return [
        keeping,
        lambda x: x + jax.lax.scan(lambda c, _: (c + 1, None), 0.0, length=x.shape[1])[0],
        lambda x: x + jax.lax.cond(ops.ones(()) > 0, lambda: float(x.shape[1]), lambda: 0.0),
    ]


def on_torch():
    import torch

    total, seen = torch.zeros(2), torch.tensor(0)

    def in_place(x):
        mean = torch.tensor(0.0)
        mean += x.mean()
        return x - mean

    def keeping(x):
        total[0] += x.mean()
        return x

    first = torch.zeros((1, 1, 1), dtype=torch.int64)
    return [
        in_place,
        keeping,
        lambda x: (seen.add_(x.shape[1]), x)[1],
        lambda x: x + x.gather(2, first),
        lambda x: x.scatter(2, first, 1.0),
        lambda x: x.scatter(2, torch.zeros_like(x[..., :1], dtype=torch.int64), x.shape[1]),
        lambda x: torch.nn.functional.cross_entropy(
            x.mT, x.argmax(2), weight=(x > 0).sum((0, 1)).float(), reduction="none"
        ),
    ]


def on_tensorflow():
    import tensorflow as tf

    @tf.custom_gradient
    def clipped(x):
        return x * 1, lambda d: tf.clip_by_norm(d, 1.0)

    return [clipped, tf.function(clipped)]


def test_a_backends_own_operations_fail_closed():
    functions = {"jax": on_jax, "torch": on_torch, "tensorflow": on_tensorflow}[BACKEND]()
    found = [read(Call(lambda x, _, f=f: f(x[0]), [SPEC])) for f in functions]
    assert [bool(each.problem and each.outputs) for each in found] == [True] * len(found)


class Regrowing(keras.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.last = ops.zeros((2, 4)), None

    def call(self, x):
        if x.shape[1] > self.table.shape[0]:
            self.table = ops.sin(float32(ops.arange(x.shape[1])))[:, None] * ops.ones(4)
        self.last = x
        return x + self.table[: x.shape[1]]


def test_reading_leaves_a_layer_as_it_was():
    layer = Regrowing()
    layer(ops.ones((1, 2, 4)))
    before = dict(vars(layer))
    read(Call(lambda x, _: layer(x[0]), [SPEC], [layer]))
    assert vars(layer).keys() == before.keys()
    assert layer.table is before["table"]
    assert layer.last is before["last"]


GREEDY = """
import resource
import keras, numpy as np, keras_varlen as kv
from keras import ops

def attention(x):
    hidden = np.full((x.shape[1],) * 2, -1e9)
    scores = ops.einsum("bqf,bkf->bqk", x, x)
    allowed = ops.tril(ops.ones(hidden.shape, "bool"))
    return ops.matmul(ops.softmax(ops.where(allowed, scores, hidden.astype("float32"))), x)

def narrow(x):
    return ops.add(attention(x), np.ones((5, 4), "float32"))

def read(function):
    from keras_varlen._reading import Call, Spec, read_wrapped
    return read_wrapped(Call(lambda x, _: function(x[0]), [Spec((None, 5, 4), "float32", 0, (0,))]))

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

read(ops.tanh)
with open("/proc/self/statm") as sizes:
    data = int(sizes.read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (data + 2**31,) * 2)
before = peak()
assert read(attention).is_causal and read(narrow).is_fixed
print(peak() - before)
"""


@pytest.mark.slow
def test_reading_a_layer_takes_under_500_megabytes():
    assert float(run_python("-c", GREEDY)) < 500
