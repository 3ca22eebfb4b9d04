"""An epoch of batches learns and reports what one batch of all rows does in stock Keras."""

import keras
import numpy as np
import pytest
from helpers import assert_close, host, marked, sequences, two_replicas
from keras import ops

import keras_varlen as kv
from keras_varlen.data import Batches, bucket

LENGTHS = [1, 9, 2, 2, 8, 1, 3]
ROWS = sequences(LENGTHS)
TAGS = [(row[:, 0] > 0).astype("int32") + (row[:, 1] > 0) for row in ROWS]
LABELS = np.arange(len(ROWS)) % 3
WEIGHTS = np.linspace(0.5, 2, len(ROWS), dtype="float32")
CE = "sparse_categorical_crossentropy"


def head(**options):
    kernel = keras.initializers.RandomNormal(stddev=1, seed=1)
    return keras.layers.Dense(3, "softmax", kernel_initializer=kernel, **options)


def padded_model(*layers):
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    x = kv.layers.SequenceMask()(*inputs)
    for layer in layers:
        x = layer(x)
    return keras.Model(inputs, x)


def sgd(batches):
    """One update for each epoch, from the mean of its gradients."""
    return keras.optimizers.SGD(1.0, gradient_accumulation_steps=batches if batches > 1 else None)


def one_batch(per_step, loss=CE, kept=..., **options):
    """The figures and the updated weights of a stock model that takes steps or means as rows."""
    model = keras.Sequential([keras.Input((3,)), head(**options)])
    model.compile(sgd(1), loss, metrics=["accuracy"], weighted_metrics=[CE], run_eagerly=True)
    if per_step:
        data = np.concatenate(ROWS), np.concatenate(TAGS), np.repeat(WEIGHTS, LENGTHS)
    else:
        data = np.stack([row.mean(0) for row in ROWS]), LABELS, WEIGHTS
    return model.train_on_batch(*(x[kept] for x in data), return_dict=True), model.get_weights()


def assert_learns(model, batches, expected, count, loss):
    figures, weights = expected
    model.compile(sgd(count), loss, metrics=["accuracy"], weighted_metrics=[CE])
    found = model.evaluate(batches, verbose=0, return_dict=True)
    logged = model.fit(batches, verbose=0, shuffle=False).history
    for name in figures:
        assert_close(np.array([found[name], *logged[name]]), figures[name])
    assert_close(model.get_weights(), weights)


def examples(targets):
    import tensorflow as tf

    parts = tf.ragged.constant(ROWS, ragged_rank=1), tf.ragged.constant(targets), WEIGHTS
    return tf.data.Dataset.from_tensor_slices(parts)


OPTIONS = {
    "tokens": {"max_tokens": 9, "max_shapes": 2},
    "empty rows": {"batch_size": 4, "max_shapes": 2, "fill": True},
    "shards": {"batch_size": 4, "num_shards": 2},
}


@pytest.mark.parametrize("name", marked(OPTIONS, portable=["empty rows"], oldest=["empty rows"]))
def test_each_row_counts_once(name):
    penalties = {"kernel_regularizer": keras.regularizers.L2(0.1)}
    batches = Batches(ROWS, LABELS, sample_weight=WEIGHTS, **OPTIONS[name])
    model = padded_model(kv.layers.GlobalAveragePooling1D(), head(**penalties))
    assert_learns(model, batches, one_batch(False, **penalties), len(batches), CE)


@pytest.mark.parametrize("name", marked(OPTIONS, portable=["tokens"], oldest=["tokens"]))
def test_each_step_counts_once(name):
    batches = Batches(ROWS, TAGS, sample_weight=WEIGHTS, **OPTIONS[name])
    loss = CE if name == "tokens" else kv.losses.Masked(CE)  # On JAX, a stock one lost the mask.
    assert_learns(padded_model(head()), batches, one_batch(True), len(batches), loss)


@pytest.mark.tensorflow
def test_a_stock_loss_on_two_replicas():
    with two_replicas().scope():
        model = padded_model(head())
        model.compile(sgd(1), CE, metrics=["accuracy"], weighted_metrics=[CE])
    figures, weights = one_batch(True)
    logged = model.fit(Batches(ROWS, TAGS, sample_weight=WEIGHTS, num_shards=2), verbose=0).history
    assert_close(np.array([logged[name][0] for name in figures]), np.array([*figures.values()]))
    assert_close(model.get_weights(), weights)


@pytest.mark.parametrize("option", [{"ignore_class": 1}, {"reduction": "mean_with_sample_weight"}])
def test_losses_that_divide_by_something_else(option):
    def loss():
        return keras.losses.SparseCategoricalCrossentropy(**option)

    batches = Batches(ROWS, TAGS, sample_weight=WEIGHTS, batch_size=2)
    model, expected = padded_model(head()), one_batch(True, loss())
    if "ignore_class" in option:  # Unlike Keras' metrics, ours leave that class out too.
        kept = one_batch(True, loss(), kept=np.concatenate(TAGS) != 1)[0]
        expected = kept | {"loss": expected[0]["loss"]}, expected[1]
    assert_learns(model, batches, expected, len(batches), kv.losses.Masked(loss()))


@pytest.mark.tensorflow
@pytest.mark.parametrize("kind", marked(["planned", "boundaries", "converted"], oldest=["planned"]))
def test_a_dataset_counts_each_step_once(kind):
    if kind == "converted":
        batches = Batches(ROWS, TAGS, sample_weight=WEIGHTS, batch_size=2).to_dataset()
    else:
        boundaries = [2, 16] if kind == "boundaries" else None
        batches = bucket(examples(TAGS), batch_size=2, boundaries=boundaries)
    assert_learns(padded_model(head()), batches.prefetch(1), one_batch(True), 4, CE)


@pytest.mark.tensorflow
def test_a_mapped_dataset_trains_and_evaluates_exactly():
    batches = bucket(examples(TAGS), max_tokens=9).map(lambda *batch: batch)
    (figures, weights), model = one_batch(True), padded_model(head())
    model.compile(sgd(len(batches)), kv.losses.Masked(CE), weighted_metrics=[kv.metrics.Masked(CE)])
    assert_close(
        np.array(model.evaluate(batches, verbose=0)), np.array([figures["loss"], figures[CE]])
    )
    model.fit(batches, verbose=0, shuffle=False)
    assert_close(model.get_weights(), weights)
    with pytest.raises(ValueError, match="order of their buckets"):
        model.predict(batches)


@pytest.mark.parametrize("shards", [1, 2])
def test_the_weights_serve_a_loop_of_ones_own(shards):
    model, loss, options = padded_model(head()), kv.losses.Masked(CE), {"seed": 0, "max_tokens": 18}
    batches = Batches(ROWS, TAGS, sample_weight=WEIGHTS, num_shards=shards, **options)
    found = np.mean([host(loss(y, model(x), w)) for x, y, w in batches])
    assert_close(found, one_batch(True)[0]["loss"])


class Wrapped(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def endless(batches):
    while True:
        yield from batches


@pytest.mark.parametrize("wrap", marked([Wrapped, endless], jax=[Wrapped], torch=[endless]))
def test_code_round_the_batches_trains_and_evaluates_exactly(wrap):
    train, held = (Batches(ROWS, TAGS, sample_weight=WEIGHTS, max_tokens=9) for _ in "ab")
    (figures, weights), model, steps = one_batch(True), padded_model(head()), len(train)
    model.compile(sgd(steps), kv.losses.Masked(CE), weighted_metrics=[kv.metrics.Masked(CE)])
    found = model.evaluate(wrap(train), steps=steps, verbose=0)
    assert_close(np.array(found), np.array([figures["loss"], figures[CE]]))
    options = {"steps_per_epoch": steps, "validation_steps": steps, "shuffle": False, "verbose": 0}
    logs = model.fit(wrap(train), validation_data=wrap(held), **options).history
    assert_close(model.get_weights(), weights)
    scores = np.concatenate([host(model(kv.pad([row])))[0] for row in ROWS])
    right = scores[np.arange(len(scores)), np.concatenate(TAGS)]
    assert_close(np.array(logs["val_loss"][0]), np.mean(-np.log(right) * WEIGHTS.repeat(LENGTHS)))


@pytest.mark.tensorflow
@pytest.mark.oldest
def test_combined_datasets_evaluate_exactly():
    model = padded_model(head())
    model.compile(loss=kv.losses.Masked(CE))
    own = Batches(ROWS, TAGS, sample_weight=WEIGHTS, batch_size=3).to_dataset()
    combined = own.concatenate(bucket(examples(TAGS), batch_size=2))
    assert_close(np.array(model.evaluate(combined, verbose=0)), one_batch(True)[0]["loss"])


def test_a_crf_counts_rows_though_its_tags_are_steps():
    model, loss = padded_model(kv.layers.CRF(3)), kv.losses.CRF()
    alone = [
        loss(y[None], model((x[None], np.array([len(x)])))) for x, y in zip(ROWS, TAGS, strict=True)
    ]
    expected = np.mean(host(alone) * WEIGHTS)
    model.compile(loss=loss, run_eagerly=True)
    options = {"sample_weight": WEIGHTS, "batch_size": 4, "fill": True, "max_shapes": 2}
    assert model.evaluate(Batches(ROWS, TAGS, **options), verbose=0) == pytest.approx(
        expected, 1e-5
    )
    told = Batches(ROWS, TAGS, model=model, **options)
    assert_close(np.mean([host(loss(y, model(x), w)) for x, y, w in told]), expected)
    x, y, w = Batches(ROWS, TAGS, **options)[0]
    with pytest.raises(ValueError, match="pass that `model=`"):
        loss(y, model(x), w)
    model.compile(loss=kv.losses.CRF(reduction="mean_with_sample_weight"), run_eagerly=True)
    found = kv.evaluate(model, ROWS, TAGS, verbose=0, **options)
    assert found == pytest.approx(np.average(host(alone), weights=WEIGHTS), 1e-5)


@pytest.mark.parametrize("is_listed", marked([False, True], jax=[True], oldest=[True]))
def test_several_outputs_and_a_penalty_on_activities(is_listed):
    class Penalty(keras.Layer):
        def call(self, x):
            self.add_loss(ops.mean(x**2))
            return x

    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    x = kv.layers.SequenceMask()(*inputs)
    pooled = Penalty()(kv.layers.GlobalAveragePooling1D()(x))
    step, row = head(name="step")(x), head(name="row")(pooled)
    model = keras.Model(inputs, [step, row] if is_listed else {"row": row, "step": step})
    model.compile(
        loss={"row": CE, "step": kv.losses.Masked(CE)}, loss_weights={"row": 2, "step": 1}
    )
    batches = Batches(ROWS, {"row": LABELS, "step": TAGS}, sample_weight=WEIGHTS, max_tokens=9)
    row, step = (one_batch(per_step)[0]["loss"] for per_step in (False, True))
    penalty = np.mean([row.mean(0) ** 2 for row in ROWS])
    found = model.evaluate(batches, verbose=0, return_dict=True)
    found = [found[name] for name in ("loss", "row_loss", "step_loss")]
    assert_close(np.array(found), np.array([2 * row + step + penalty, row, step]))


@pytest.mark.portable
def test_a_function_that_leaves_out_the_padding_itself():
    def mean_label(y_true, y_pred):
        valid = ops.cast(y_true >= 0, "float32")
        return ops.sum(ops.cast(y_true, "float32") * valid) / ops.sum(valid)

    model = padded_model(keras.layers.Lambda(lambda x: x))
    model.compile(loss=mean_label, metrics=[mean_label])
    batches = Batches(ROWS, TAGS, target_padding_value=-1, batch_size=4, max_shapes=2)
    assert_close(np.array(model.evaluate(batches, verbose=0)), np.concatenate(TAGS).mean())


def test_a_loss_that_reduces_the_batch_refuses_empty_rows():
    model = padded_model(kv.layers.GlobalAveragePooling1D())
    model.compile(loss=lambda y, y_pred: ops.mean(y_pred**2), run_eagerly=True)
    expected = np.mean([row.mean(0) ** 2 for row in ROWS])
    assert model.evaluate(Batches(ROWS, LABELS, batch_size=4), verbose=0) == pytest.approx(expected)
    with pytest.raises(ValueError, match="one number for the batch"):
        model.evaluate(Batches(ROWS, LABELS, batch_size=4, fill=True), verbose=0)


@pytest.mark.portable
def test_evaluate_on_arrays_is_exact_for_a_masked_loss():
    model = padded_model(keras.layers.Dense(1, kernel_initializer="zeros"))
    model.compile(loss=kv.losses.Masked("mse"))
    x, y = kv.pad(ROWS[:2]), kv.pad([np.full((1, 1), 10.0), np.zeros((9, 1))])[0]
    assert model.evaluate(x, y, batch_size=1, verbose=0) == pytest.approx(10)


@pytest.mark.tensorflow
def test_a_step_of_the_users_own_gets_ordinary_weights():
    class Own(keras.Sequential):
        def train_step(self, data):
            assert ops.is_tensor(data[2])
            self.label.update_state(data[1], sample_weight=data[2])
            return super().train_step(data)

    batches = Batches(ROWS, TAGS, sample_weight=WEIGHTS, batch_size=2)
    model = Own([kv.layers.SequenceMask(), head()])
    model.label = keras.metrics.Mean("label")
    model.compile(sgd(len(batches)), CE)
    [label] = model.fit(batches, verbose=0).history["label"]
    assert_close(model.get_weights(), one_batch(True)[1])
    assert label == pytest.approx(np.average(np.hstack(TAGS), weights=WEIGHTS.repeat(LENGTHS)))


def test_rows_that_ctc_skips_count_in_no_batch():
    labels = [[1, 2], [1], [2], [1, 1], [2], [1], [1]]  # The first and the fourth are too long.
    model, stock = padded_model(), keras.losses.CTC()
    model.compile(loss=kv.losses.CTC(too_long="skip"), run_eagerly=True)
    expected = np.mean([host(stock(np.array([labels[i]]), ROWS[i][None])) for i in (1, 2, 4, 5, 6)])
    found = model.evaluate(Batches(ROWS, labels, model=model, batch_size=4), verbose=0)
    assert found == pytest.approx(expected, 1e-5)


def test_the_weights_count_all_labels_that_are_not_ignored():
    model, tags = padded_model(), [[0] * (1 + 9 * (i == 2)) + [1] for i in range(200)]
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=1))
    rows = [np.ones((len(row), 3)) for row in tags]
    batches = Batches(rows, tags, model=model, batch_size=1)
    assert np.mean([weights[0, 0] for *_, weights in batches]) == pytest.approx(1)


@pytest.mark.portable
def test_an_added_loss_that_would_count_empty_rows_or_cannot_be_read():
    class Penalty(keras.Layer):
        def call(self, x):
            self.add_loss(ops.mean((x - 1) ** 2))
            return x

    class Untraceable(Penalty):
        time_behaviour = "stepwise"

        def call(self, x):
            return super().call(x * float(host(x).any()))

        def compute_output_shape(self, shape):
            return shape

    model = padded_model(kv.layers.GlobalAveragePooling1D(), Penalty())
    model.compile(run_eagerly=True)
    with pytest.raises(ValueError, match="empty ones"):
        model.evaluate(Batches(ROWS, batch_size=4, fill=True), verbose=0)
    model = padded_model(kv.layers.GlobalAveragePooling1D(), Untraceable())
    model.compile(run_eagerly=True)
    with pytest.raises(ValueError, match="cannot be traced"):
        model.evaluate(Batches(ROWS), verbose=0)
