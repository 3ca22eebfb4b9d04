"""`kv.convert` makes no right model wrong or slow, hides no fault, and changes no original."""

import functools
import sys
import warnings

import causal_models as models
import keras
import numpy as np
import pytest
from helpers import (
    alone,
    assert_close,
    host,
    marked,
    randomize,
    register,
    run_python,
    sequences,
)
from keras import layers as stock
from keras import ops

import keras_varlen as kv
from keras_varlen._analysis.likeness import form
from keras_varlen._tools.convert import regions, rules
from keras_varlen._tools.convert.parts import Shielded
from keras_varlen.layers._wrapper import unpadded_layers

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking", "error:.*but slow")
ROWS = sequences([6, 3, 4], 4)
IDS = [np.array(row, "int32") for row in ([3, 1, 2, 5, 4, 1], [2, 4], [1, 1, 3])]
mean = stock.GlobalAveragePooling1D


def functional(function, x=None):
    x = keras.Input((None, 4)) if x is None else x
    model = keras.Model(x, function(x))
    randomize(model)
    return model


def window():
    return stock.Conv1D(4, 3, padding="same")


def assert_as_alone(copy, model, rows=ROWS):
    found = host(copy(kv.pad(rows, max_length=9)))
    expected = alone(model, rows)
    assert_close([y[: len(own)] for y, own in zip(found, expected, strict=True)], expected, 1e-4)


def towers():
    x = [keras.Input((None, 4)) for _ in "qd"]
    return keras.Model(x, ops.matmul(mean()(x[0]), ops.transpose(mean()(x[1]))))


@pytest.mark.portable
def test_two_towers_compare_their_rows():
    (q, q_lengths), (d, d_lengths) = kv.pad(ROWS, 9.0), kv.pad(ROWS[::-1], 9.0)
    means = np.stack([row.mean(0) for row in ROWS])
    assert_close(kv.convert(towers())(([q, d], (q_lengths, d_lengths))), means @ means[::-1].T)


@pytest.mark.parametrize(
    "meet", [lambda y: y @ ops.transpose(y), lambda y: ops.softmax(y, axis=0)], ids=["pairs", "all"]
)
def test_rows_that_meet_in_a_call_on_steps_are_refused(meet):
    class Meeting(keras.Layer):
        def call(self, x):
            return meet(ops.median(x[:, : x.shape[1]], axis=1))  # It cannot be opened.

    with pytest.raises(ValueError, match=r"no exact copy.*(compares rows|both steps and rows)"):
        kv.convert(functional(Meeting()))


@pytest.mark.portable
@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_quantised_attention(tmp_path):
    def attend(ids):
        x = stock.Embedding(7, 4)(ids)
        return mean()(stock.Dense(3)(stock.MultiHeadAttention(2, 2)(x, x)))

    model = functional(attend, models.ids())
    model.quantize("int8")
    copy = kv.convert(model)
    assert sorted(w.dtype for w in copy.weights) == sorted(w.dtype for w in model.weights)
    assert_as_alone(copy, model, IDS)


@register
class SharingHead(keras.Layer):
    def __init__(self, table, **kwargs):
        super().__init__(**kwargs)
        self.table = table

    def call(self, x):
        return x @ ops.transpose(self.table.embeddings)


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.window = stock.Embedding(7, 4), window()
        self.gain = self.add_weight(shape=(4,))

    def call(self, ids):
        x = self.window(self.table(ids)) * (1 + self.gain)
        return ops.matmul(x, ops.transpose(self.table.embeddings))


def tied(head, table=None):
    table = table or stock.Embedding(7, 4)
    return functional(lambda ids: head(window()(table(ids)), table), models.ids())


TIED = {
    "reversible": lambda: tied(lambda x, e: e(x, reverse=True), stock.ReversibleEmbedding(7, 4)),
    "operation": lambda: tied(lambda x, e: ops.einsum("btd,vd->btv", x, e.embeddings)),
    "layer": lambda: tied(lambda x, e: SharingHead(e)(x)),
    "subclass": lambda: models.ready(Tied()),
}


@pytest.mark.parametrize("name", marked(TIED, portable=["subclass"], oldest=["subclass"]))
def test_tied_weights_stay_tied_and_live(name, tmp_path):
    model = TIED[name]()
    copy = kv.convert(model)
    if name in ("reversible", "subclass"):  # Keras can save these.
        copy.save(tmp_path / "copy.keras")
        copy = keras.saving.load_model(tmp_path / "copy.keras")
    assert copy.count_params() == model.count_params()
    randomize(model, 0.3)
    kv.copy_weights(model, copy)
    expected = TIED[name]()
    expected.set_weights(model.get_weights())
    randomize(model, 2)
    assert_as_alone(copy, expected, IDS)


def test_a_lambda_that_holds_a_weight_is_refused():
    model = tied(lambda x, e: stock.Lambda(lambda t: t @ ops.transpose(e.embeddings))(x))
    with pytest.raises(ValueError, match=r"original's weight '.*embeddings'.*`Lambda`"):
        kv.convert(model)


@pytest.mark.parametrize("step", [slice(-1, None), slice(1)], ids=["last", "first"])
def test_one_step_is_added_to_a_forecast(step):
    model = functional(lambda x: stock.Reshape((3, 4))(stock.Dense(12)(mean()(x))) + x[:, step])
    assert_as_alone(kv.convert(model), model)


def test_statistics_that_could_not_be_trained_are_refused():
    class Branching(keras.Model):
        def __init__(self):
            super().__init__()
            self.window, self.norm = window(), stock.BatchNormalization(name="norm")

        def call(self, x, training=False):
            return ops.median(self.norm(self.window(x * 2 if training else x)), axis=1)

    (model := Branching())(ROWS[0][None])
    with pytest.raises(ValueError, match=r"updates '.*norm.*Freeze"):
        kv.convert(model)
    model.norm.trainable = False
    with pytest.warns(UserWarning, match="`Unpadded`"):
        assert_as_alone(kv.convert(model), model)


def folded(layer, x):
    flat = layer(ops.reshape(x, (-1, 4)))
    unfold = stock.Lambda(lambda t: ops.reshape(t[0], ops.shape(t[1])), output_shape=(None, 4))
    return unfold([flat, x])


def permuted(layer, x):
    return stock.Permute((2, 1))(layer(stock.Permute((2, 1))(x)))


@pytest.mark.parametrize(
    ("round_it", "make"),
    [
        (permuted, lambda: stock.BatchNormalization(axis=1)),
        (permuted, lambda: stock.ActivityRegularization(l1=1.0)),
        (folded, stock.BatchNormalization),
    ],
)
def test_calls_that_move_the_time_axis_share_one_wrapper(round_it, make):
    layer = make()
    model = functional(lambda x: round_it(layer, x))
    *_, entry, wrapper = kv.convert(model).layers
    assert isinstance(entry, kv.layers.SequenceMask)
    assert wrapper.layer.get_layer(layer.name) is not layer


@pytest.mark.tensorflow
def test_a_step_wise_tf_function_stays_under_xla():
    tf = pytest.importorskip("tensorflow")
    tanh = tf.function(tf.tanh)

    class Squashed(keras.Layer):
        def call(self, x):
            return tanh(x)

    model = functional(lambda x: mean()(Squashed()(x)))
    assert_as_alone(kv.convert(model), model)


@pytest.mark.portable
def test_a_gradient_of_its_own_is_not_lost_by_opening_a_layer():
    @ops.custom_gradient
    def reverse(x):
        return x * 1.0, lambda *args, upstream=None: -(args[0] if upstream is None else upstream)

    class Reversing(keras.Layer):
        def call(self, x):
            return ops.max(reverse(x), 1)

    model = functional(lambda x: Reversing()(stock.Dense(2)(x)))
    with warnings.catch_warnings(action="ignore"):  # It may need `Unpadded`.
        copy = kv.convert(model)
    for each, x in ((model, ROWS[0][None]), (copy, kv.pad(ROWS[:1], max_length=9))):
        each.compile("sgd", "mse")
        each.train_on_batch(x, np.ones((1, 2)))
    assert_close(copy.get_weights(), model.get_weights())


def test_a_copy_of_noise_that_is_always_on():
    model = functional(lambda x: mean()(stock.Dropout(0.5)(x, training=True)))
    assert not unpadded_layers(kv.convert(model))


@pytest.mark.parametrize("in_block", [False, True])
def test_the_copy_of_a_translator_takes_lengths_for_each_side(in_block):
    model, data = models.translator(in_block), {"source": IDS, "target": IDS[::-1]}
    expected = [models.on_row(model, t, source=s) for s, t in zip(*data.values(), strict=True)]
    assert_close(kv.predict(kv.convert(model), data, verbose=0), expected, 1e-4)


def test_the_weights_of_a_copy_load_into_the_original_or_raise(tmp_path):
    class Pooling(keras.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape=shape[-1:])

        def call(self, x):
            return ops.sum(x * self.gain, 1)

    path = tmp_path / "copy.weights.h5"
    plain, own = (functional(lambda x, p=p: p(stock.Dense(4)(x))) for p in (mean(), Pooling()))
    randomize(copy := kv.convert(plain), 2)
    copy.save_weights(path)
    plain.load_weights(path)
    assert_as_alone(copy, plain)
    kv.convert(own).save_weights(path)
    with pytest.raises(ValueError, match="could not be loaded"):
        own.load_weights(path)
    kv.convert(own).load_weights(path)


@pytest.mark.portable
@pytest.mark.oldest
def test_no_file_swaps_the_weights_of_layers_that_a_copy_has_in_another_order(tmp_path):
    class Backwards(keras.Model):
        def __init__(self):
            super().__init__()
            self.top, self.under = stock.Dense(4), stock.Dense(4)

        def call(self, x):
            return self.top(self.under(x))

    (model := Backwards())(ROWS[0][None])
    copy, path = kv.convert(model), tmp_path / "model.weights.h5"
    model.save_weights(path)
    with pytest.raises(ValueError, match=r"another order.*`kv\.copy_weights`"):
        copy.load_weights(path)
    copy.save_weights(path)
    randomize(copy, 2)
    copy.load_weights(path)
    assert_as_alone(copy, model)
    with pytest.raises(ValueError, match="could not be loaded"):
        model.load_weights(path)


@pytest.mark.torch
def test_no_file_swaps_the_weights_of_branches_that_skip_padding(tmp_path):
    x, path = keras.Input((None, 128)), tmp_path / "model.weights.h5"
    first, second, third = (stock.Conv1D(128, 3, padding="same") for _ in range(3))
    model = keras.Model(x, first(x) - third(stock.BatchNormalization()(second(x))))
    plain, skipping = (kv.convert(model, skip_padding=each) for each in (False, True))
    for source, target in (model, skipping), (skipping, plain):
        source.save_weights(path)
        with pytest.raises(ValueError, match=r"another order.*`kv\.copy_weights`"):
            target.load_weights(path)
    skipping.load_weights(path)


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ((rules, "filler"), ValueError),
        ((regions, "form"), KeyError),
        ((Shielded, "call"), KeyError),
    ],
)
def test_a_fault_of_ours_is_an_error_and_no_slow_copy(target, error, monkeypatch):
    @functools.wraps(getattr(*target))
    def fault(*args, **kwargs):
        raise error("planted")

    model = functional(lambda x: ops.max(ops.tanh(x), axis=1))
    monkeypatch.setattr(*target, fault)
    with pytest.raises(error, match="planted"):
        kv.convert(model)


def test_a_comparison_that_cannot_run_has_not_passed():
    model = functional(lambda x: mean()(ops.log(x - 100)))
    with pytest.raises(ValueError, match=r"cannot be compared.*`examples`"):
        kv.convert(model)
    rows = [row + 200 for row in ROWS]
    assert_as_alone(kv.convert(model, examples=rows), model, rows)


class Shifted(keras.Layer):
    """Its config does not show `ahead`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.ahead = stock.Dense(4), False

    def call(self, x):
        return self.dense(x) + ops.cumsum(ops.flip(x, 1) if self.ahead else x, axis=1) * 0.1


def test_equal_blocks_are_read_once_and_others_are_not_taken_for_them(monkeypatch):
    calls, read = [], regions.read_wrapped
    monkeypatch.setattr(regions, "read_wrapped", lambda *a, **k: calls.append(0) or read(*a, **k))
    blocks = [Shifted() for _ in range(4)]
    model = keras.Sequential([keras.Input((None, 4)), *blocks])
    assert_as_alone(kv.convert(model), model)
    assert len(calls) == 1
    blocks[2].ahead = True
    assert_as_alone(kv.convert(model), model)


class Holder(keras.Layer):
    """It cannot be opened, and keeps its last input."""

    def __init__(self, padding, **kwargs):
        super().__init__(**kwargs)
        self.window = stock.Conv1D(4, 2, padding=padding)

    def call(self, x):
        self.last = x
        return self.window(x + 1)[:, : x.shape[1]]


@pytest.mark.portable
def test_blocks_with_other_layers_inside_have_other_forms():
    blocks = [Holder("causal"), Holder("causal"), Holder("same")]
    model = keras.Sequential([keras.Input((None, 4)), *blocks])
    model(ROWS[0][None])
    with pytest.warns(UserWarning, match=f"inside '{blocks[2].name}'"):
        assert_as_alone(kv.convert(model), model)
    for block in blocks:
        block.last = None
    assert form(blocks[0]) == form(blocks[1]) != form(blocks[2])


class Regrowing(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.kept, self.window = {"table": np.zeros((0, 1), "float32")}, window()

    def call(self, x):
        if x.shape[1] and x.shape[1] > len(self.kept["table"]):
            self.kept["table"] = ops.sin(ops.arange(x.shape[1], dtype="float32"))[:, None]
        return self.window(x) + (self.kept["table"][: x.shape[1]] if x.shape[1] else 0)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.portable
def test_a_table_that_regrows_is_untouched():
    model = functional(layer := Regrowing())
    layer.kept["table"] = np.zeros((0, 1), "float32")  # Keras has traced it, to build it.
    model(ROWS[1][None])
    before = layer.kept["table"]
    with pytest.warns(UserWarning, match="`Unpadded`"):
        copy = kv.convert(model)
    copy(kv.pad(ROWS))
    assert layer.kept["table"] is before
    assert_as_alone(copy, model)


SQUARE = """
import resource, warnings
import keras, numpy as np, keras_varlen as kv
from keras import ops

class Square(keras.Layer):
    def call(self, x):
        width = x.shape[1] if isinstance(x.shape[1], int) else 1
        later = np.triu(np.full((width, width), -1e9), 1).astype("float32")
        return ops.softmax(ops.add(x @ ops.swapaxes(x, 1, 2), later)) @ x

class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.square, self.window = Square(), keras.layers.Conv1D(4, 3, padding="same")

    def call(self, x):
        return self.window(self.square(x))

model = keras.Sequential([keras.Input((None, 4)), Block()])
model(np.ones((1, 5, 4), "float32"))
held = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (held + 3 * 2**30,) * 2)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
kv.convert(model)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.skipif(sys.platform != "linux", reason="It reads and limits memory as Linux does.")
def test_converting_a_table_of_the_width_squared_adds_little_memory():
    assert int(run_python("-c", SQUARE).split()[-1]) < 500
