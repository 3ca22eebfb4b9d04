"""By any route, an epoch learns and reports what one stock batch of all rows does."""

import functools

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, marked, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen.data import Batches, bucket
from tests.data.test_weighing import CE, Wrapped, head, sgd

LENGTHS = [1, 9, 2, 2, 8, 1, 3, 7]  # In batches of 3, the last is short.
ROWS = sequences(LENGTHS)
TAGS = [(row[:, 0] > 0).astype("int32") + (row[:, 1] > 0) for row in ROWS]
WEIGHTS = np.linspace(0.5, 2, len(ROWS), dtype="float32")


class Accuracy(keras.metrics.SparseCategoricalAccuracy):
    pass


class FirstScore(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="first")
        self.sums = self.add_variable((2,), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        weights = ops.ones_like(y_pred[..., 0]) if sample_weight is None else sample_weight
        self.sums.assign_add(ops.stack([ops.sum(y_pred[..., 0] * weights), ops.sum(weights)]))

    def result(self):
        return self.sums[0] / self.sums[1]


def squared(y_true, y_pred):
    return ops.sum((ops.one_hot(ops.cast(y_true, "int32"), 3) - y_pred) ** 2, axis=-1)


class Spread(keras.Layer):
    """Adds the mean over the valid steps as a loss."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x, mask=None):
        valid = ops.ones_like(x[..., 0]) if mask is None else ops.cast(mask, x.dtype)
        self.add_loss(ops.sum(ops.sum(x**2, axis=-1) * valid) / ops.sum(valid))
        return x


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight, training=True):
        assert hasattr(sample_weight, "shape")
        return super().compute_loss(x, y, y_pred, sample_weight, training)


class OwnSteps(keras.Sequential):
    def train_step(self, *args):
        assert hasattr(args[-1][2], "shape")
        return super().train_step(*args)

    def test_step(self, *args):
        assert hasattr(args[-1][2], "shape")
        return super().test_step(*args)


def make(loss, count, adds, first=(), kind=keras.Sequential, is_masked=False):
    model = kind([*first, head(kernel_regularizer=keras.regularizers.L2(0.1)), *[Spread()] * adds])
    *metrics, weighted = "accuracy", Accuracy("derived"), FirstScore(), CE
    if is_masked:
        *metrics, weighted = map(kv.metrics.Masked, [*metrics, weighted])
        loss = kv.losses.Masked(loss)
    model.compile(sgd(count), loss, metrics=metrics, weighted_metrics=[weighted])
    return model


@functools.cache
def one_batch(loss, adds):
    model = make(loss, 1, adds, [keras.Input((3,))])
    data = np.concatenate(ROWS), np.concatenate(TAGS), np.repeat(WEIGHTS, LENGTHS)
    return model.train_on_batch(*data, return_dict=True), model.get_weights()


class Derived(Batches):
    def __getitem__(self, index):
        (x, n), y, weights = super().__getitem__(index)
        return (x * 1, n), y, weights


def batches(kind=Batches, **options):
    return kind(ROWS, TAGS, sample_weight=WEIGHTS, max_shapes=2, seed=0, **options)


def bucketed(**options):
    import tensorflow as tf

    parts = tf.ragged.constant(ROWS, ragged_rank=1), tf.ragged.constant(TAGS), WEIGHTS
    return bucket(tf.data.Dataset.from_tensor_slices(parts), max_shapes=2, **options)


def again(items):
    return lambda: ((x, y, weights) for x, y, weights in items)


def same(data):
    return lambda: data


ROUTES = {
    "direct": lambda _, **o: same(batches(**o)),
    "generator": lambda _, **o: again(batches(**o)),
    "list": lambda _, **o: again(list(batches(**o))),
    "wrapper": lambda _, **o: same(Wrapped(batches(**o))),
    "subclass": lambda _, **o: same(batches(Derived, **o)),
    "processes": lambda _, **o: same(batches(workers=2, use_multiprocessing=True, **o)),
    "cache": lambda path, **o: same(bucketed(**o).cache(str(path / "cache"))),
    "map": lambda _, **o: same(bucketed(**o).map(lambda x, y, w: ((x[0] * 1, x[1]), y, w))),
    "own loss": lambda _, **o: same(batches(**o)),
    "own steps": lambda _, **o: same(batches(**o)),
}
OWN = {"own loss": OwnLoss, "own steps": OwnSteps}
SCORES = {
    "stock": (CE, False, {"batch_size": 3}),
    "masked": (CE, False, {"max_tokens": 18}),
    "user's, added": (squared, True, {"max_tokens": 18}),
}
# These routes differ from the generator's only in how a batch arrives, whatever scores it.
ONCE = {"list": "stock", "wrapper": "user's, added", "subclass": "stock", "processes": "masked"}
CASES = [f"{r}: {scores}" for r in ROUTES for scores in SCORES if ONCE.get(r, scores) == scores]
ELSEWHERE = [case for case in CASES if not case.startswith(("cache", "map"))]


@pytest.mark.parametrize(
    "case",
    marked(
        CASES,
        torch=ELSEWHERE,
        jax=["direct: stock", "generator: masked", "own steps: user's, added"],
        oldest=["direct: stock", "cache: masked", "own loss: user's, added"],
    ),
)
def test_the_same_numbers(case, tmp_path):
    route, scores = case.split(": ")
    loss, adds, options = SCORES[scores]
    figures, weights = one_batch(loss, adds)
    data, count = ROUTES[route](tmp_path, **options), len(batches(**options))
    kind = OWN.get(route, keras.Sequential)
    model = make(loss, count, adds, [kv.layers.SequenceMask()], kind, scores == "masked")
    if route == "own steps" and adds:
        with pytest.raises(ValueError, match="Call the model on one batch first"):
            make(loss, count, adds, [kv.layers.SequenceMask()], kind).evaluate(data(), verbose=0)
        model(kv.pad(ROWS))
    found = model.evaluate(data(), steps=count, verbose=0, return_dict=True)
    logged = model.fit(data(), steps_per_epoch=count, shuffle=False, verbose=0).history
    for name in figures:
        assert_close(np.array([found[name], *logged[name]]), figures[name])
    assert_close(model.get_weights(), weights)


def through_numpy():
    yield from bucketed(batch_size=3).as_numpy_iterator()


def through_a_loader():
    import torch

    return torch.utils.data.DataLoader(batches(batch_size=3), None, num_workers=1)


def with_new_weights():
    return ((x, y, weights.copy()) for x, y, weights in batches(batch_size=3))


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    "route",
    [
        pytest.param(through_numpy, marks=pytest.mark.tensorflow),
        pytest.param(through_a_loader, marks=[pytest.mark.torch, pytest.mark.slow]),
        pytest.param(with_new_weights, marks=pytest.mark.portable),
    ],
)
def test_the_weights_alone_give_the_loss(route, is_masked):
    model = make(kv.losses.Masked(CE) if is_masked else CE, 1, False, [kv.layers.SequenceMask()])
    found = model.evaluate(route(), steps=3, verbose=0, return_dict=True)
    assert_close(np.array(found["loss"]), one_batch(CE, False)[0]["loss"])


def test_the_comparison_can_fail():
    model = make(CE, 1, False, [kv.layers.SequenceMask()])
    plain = ((x, y, (w > 0) * 1.0) for x, y, w in batches(batch_size=3))
    found = model.evaluate(plain, steps=3, verbose=0, return_dict=True)
    assert abs(found["accuracy"] - one_batch(CE, False)[0]["accuracy"]) > 1e-3


def declared(layer):
    layer.time_behaviour = "stepwise"
    return layer


@pytest.mark.parametrize("wrap", [lambda x: x, declared, kv.layers.KeepMask])
@pytest.mark.portable
def test_only_an_added_loss_and_no_targets(wrap):
    stock = keras.Sequential([keras.Input((3,)), head(), Spread()])
    stock.compile(sgd(1))
    expected = stock.train_on_batch(np.concatenate(ROWS))
    model = keras.Sequential([kv.layers.SequenceMask(), head(), wrap(Spread())])
    model.compile(sgd(len(Batches(ROWS, max_tokens=18, max_shapes=2))))
    logged = kv.fit(model, ROWS, max_tokens=18, max_shapes=2, verbose=0).history
    assert_close(np.array(logged["loss"][0]), expected)
    assert_close(model.get_weights(), stock.get_weights())


def test_an_added_loss_that_cannot_be_weighed():
    class Mixed(Spread):
        def call(self, x, mask=None):
            valid = ops.cast(mask, x.dtype)
            self.add_loss(ops.sum(x[..., 0] * valid) / ops.sum(valid) + ops.mean(x[:, 0]))
            return x

    model = keras.Sequential([kv.layers.SequenceMask(), head(), Mixed()])
    model.compile("sgd")
    with pytest.raises(ValueError, match="its own `add_loss`"):
        model.fit(Batches(ROWS), verbose=0)


@pytest.mark.portable
def test_a_penalty_on_weights_in_part_of_a_pass():
    model, data = make(CE, 1, False, [kv.layers.SequenceMask()]), batches(batch_size=3)
    found = model.evaluate(data, steps=1, verbose=0, return_dict=True)["loss"]
    stock, first = make(CE, 1, False, [keras.Input((3,))]), data.indices(0)
    steps = (np.concatenate([column[i] for i in first]) for column in (ROWS, TAGS))
    weights = np.repeat(WEIGHTS[first], np.take(LENGTHS, first))
    assert_close(np.array(found), stock.test_on_batch(*steps, weights)[0])


@pytest.mark.portable
@pytest.mark.oldest
@pytest.mark.parametrize("is_weighted", [False, True])
def test_two_losses_on_padded_arrays(is_weighted):
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    x = kv.layers.SequenceMask()(*inputs)
    model = keras.Model(inputs, [x, kv.layers.GlobalMaxPooling1D()(x)])
    model.compile(loss=[kv.losses.Masked("mse"), "mse"], loss_weights=[2.0, 1.0])
    padded, weights = kv.pad(ROWS), WEIGHTS if is_weighted else np.ones(len(ROWS))
    options = {"sample_weight": [weights] * 2} if is_weighted else {}
    targets = [0 * padded[0], 0 * padded[0][:, 0]]
    found = model.evaluate(padded, targets, batch_size=3, verbose=0, **options)
    steps = np.mean((np.concatenate(ROWS) ** 2).mean(1) * np.repeat(weights, LENGTHS))
    rows = np.mean(np.mean([row.max(0) ** 2 for row in ROWS], axis=1) * weights)
    assert_close(np.array(found), np.array([2 * steps + rows, steps, rows]))


@pytest.mark.parametrize("argument", ["loss", "metrics"])
def test_a_function_that_adds_up_the_padding_is_refused(argument):
    def total(y_true, y_pred, axis=None):
        return ops.mean((y_true - y_pred) ** 2, axis=axis)

    model, ones = keras.Sequential([kv.layers.SequenceMask()]), [row * 0 + 1 for row in ROWS]
    model.compile(**{"loss": "mse", argument: total if argument == "loss" else [total]})
    with pytest.raises(ValueError, match=r"Masked`, and .* only its last axis"):
        kv.evaluate(model, ROWS, ones, verbose=0)
    each = functools.partial(total, axis=-1)
    model.compile(loss=kv.losses.Masked(each), metrics=[kv.metrics.Masked(each)])
    expected = np.mean((np.concatenate(ROWS) - 1) ** 2)
    assert kv.evaluate(model, ROWS, ones, verbose=0) == pytest.approx([expected] * 2, 1e-5)


@pytest.mark.portable
def test_a_value_for_each_step_from_a_model_without_masks():
    x = keras.Input((None, 3))
    model, targets = keras.Model(x, x[..., 0]), [row[:, 1] for row in ROWS]
    model.compile(loss=kv.losses.Masked("mse"))
    with pytest.raises(ValueError, match=r"kv\.evaluate"):
        model.evaluate(kv.pad(ROWS)[0], kv.pad(targets)[0], verbose=0)
    expected = np.mean(np.diff(np.concatenate(ROWS)[:, :2]) ** 2)
    assert kv.evaluate(model, ROWS, targets, verbose=0) == pytest.approx(expected, 1e-5)


@pytest.mark.portable
@pytest.mark.oldest
def test_other_data_and_models_are_left_alone():
    model = keras.Sequential([keras.Input((3,)), head()])
    model.compile("sgd", CE)
    before, x, y = set(vars(model)), np.concatenate(ROWS), np.concatenate(TAGS)
    items = (each for each in [(x[:4], y[:4]), (x[4:8], y[4:8])])
    expected = model.test_on_batch(x[:8], y[:8])
    assert model.evaluate(items, verbose=0) == pytest.approx(expected, 1e-5)
    assert not {name for name in set(vars(model)) - before if "step" in name or "varlen" in name}


@pytest.mark.portable
@pytest.mark.parametrize("is_padded", [False, True])
def test_metrics_leave_out_the_class_that_the_loss_ignores(is_padded):
    model, logits = keras.Sequential([kv.layers.SequenceMask()]), [[[5.0, 0], [5, 0]]]
    metrics = [kv.metrics.Masked("accuracy"), kv.metrics.Perplexity(from_logits=True)]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100)
    model.compile(loss=loss, metrics=metrics + [Accuracy()] * (not is_padded))
    if is_padded and BACKEND == "jax":
        model.compile(loss=kv.losses.Masked(loss), metrics=metrics)
    if is_padded:
        found = model.evaluate(kv.pad(logits), np.array([[-100, 0]]), verbose=0)
    else:
        found = kv.evaluate(model, logits, [[-100, 0]], verbose=0)
    assert found[1:] == pytest.approx([1, 1 + np.exp(-5), 1][: 3 - is_padded])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_loss_over_the_steps_of_each_row(is_sparse):
    scores, positions = [row[:, 0] for row in ROWS], [n // 2 for n in LENGTHS]
    expected = np.mean([np.log(np.exp(x).sum()) - x[len(x) // 2] for x in scores])
    one_hot = [np.eye(n)[at] for n, at in zip(LENGTHS, positions, strict=True)]
    kind = "SparseCategoricalCrossentropy" if is_sparse else "CategoricalCrossentropy"
    model = keras.Sequential([kv.layers.SequenceMask()])
    model.compile(loss=kv.losses.Masked(getattr(keras.losses, kind)(from_logits=True)))
    options = {"batch_size": 3, "fill": True, "verbose": 0}
    found = kv.evaluate(model, scores, positions if is_sparse else one_hot, **options)
    assert found == pytest.approx(expected, 1e-5)


def test_one_generator_over_two_data_sets():
    parts = (slice(0, 3), slice(3, None))
    both = [Batches(ROWS[i], TAGS[i], sample_weight=WEIGHTS[i], batch_size=2) for i in parts]
    model, items = make(CE, 1, False, [kv.layers.SequenceMask()]), [*both[0], *both[1]]
    found = model.evaluate(again(items)(), verbose=0, return_dict=True)
    assert found == pytest.approx(one_batch(CE, False)[0], 1e-5)
