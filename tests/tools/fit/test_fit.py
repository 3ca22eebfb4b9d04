"""`kv.fit` and `kv.evaluate`, against stock Keras on the rows alone."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import BACKEND, assert_close, host, marked, sequences, two_replicas
from keras import layers, ops

import keras_varlen as kv
from keras_varlen.data import Batches
from tests.data.test_weighing import CE, head, sgd

LENGTHS = [1, 9, 2, 2, 8, 1, 3, 7]
ROWS = sequences(LENGTHS)
IDS = [1 + np.arange(n, dtype="int32") * n % 7 for n in LENGTHS]
TAGS = [row % 3 for row in IDS]
LABELS = np.arange(len(ROWS)) % 3
MEANS = np.stack([row.mean(0) for row in ROWS])


def classifier(count=1, *inner, **options):
    pool = kv.layers.GlobalAveragePooling1D()
    model = keras.Sequential([kv.layers.SequenceMask(), pool, *inner, head()])
    model.compile(sgd(count), CE, metrics=["accuracy"], **options)
    return model


def on_means(*inner):
    model = keras.Sequential([keras.Input((3,)), *inner, head()])
    model.compile(sgd(1), CE, metrics=["accuracy"])
    return model


def alone(model, rows, tags):
    """The mean cross-entropy of a step, from each row alone."""
    scores = np.concatenate([host(model(row[None]))[0] for row in rows])
    return -np.log(scores[np.arange(len(scores)), np.concatenate(tags)]).mean()


@pytest.mark.portable
@pytest.mark.oldest
@pytest.mark.parametrize(
    "options",
    [
        {"validation_split": 0.25, "class_weight": {0: 3.0}},
        {"validation_split": 0.3, "sample_weight": np.linspace(0.5, 2, 8)},
    ],
)
def test_options_work_as_in_keras(options):
    stock, model, ends = on_means(), classifier(2), []
    expected = stock.fit(MEANS, LABELS, epochs=2, verbose=0, **options).history
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: ends.append(epoch))
    found = kv.fit(model, ROWS, LABELS, batch_size=4, epochs=2, callbacks=[callback], **options)
    assert ends == [0, 1]
    assert list(found.history) == list(expected)
    assert_close(np.array([*found.history.values()]), np.array([*expected.values()]))
    assert_close(model.get_weights(), stock.get_weights())


def test_validation_data_and_the_progress_bar(capsys):
    stock, model, weights = on_means(), classifier(), np.array([1.0, 2, 3])
    expected = stock.fit(MEANS, LABELS, validation_data=(MEANS[:3], LABELS[:3], weights), verbose=0)
    found = kv.fit(model, ROWS, LABELS, validation_data=(ROWS[:3], LABELS[:3], weights), verbose=2)
    assert_close(np.array(found.history["val_loss"]), np.array(expected.history["val_loss"]))
    assert "1/1" in capsys.readouterr().out
    found = kv.evaluate(model, ROWS, LABELS, batch_size=3, return_dict=True, verbose=0)
    assert found == pytest.approx(stock.evaluate(MEANS, LABELS, return_dict=True, verbose=0), 1e-5)


@pytest.mark.portable
def test_class_weight_beside_batches():
    stock, model = on_means(), classifier(3)
    stock.fit(MEANS, LABELS, class_weight={1: 4}, verbose=0)
    model.fit(Batches(ROWS, LABELS, batch_size=3), class_weight={1: 4}, verbose=0)
    assert_close(model.get_weights(), stock.get_weights())


def test_resuming_repeats_the_run():
    whole, resumed = classifier(), classifier()
    options = {"batch_size": 3, "seed": 0, "verbose": 0}
    kv.fit(whole, ROWS, LABELS, epochs=3, **options)
    kv.fit(resumed, ROWS, LABELS, epochs=1, **options)
    assert not np.allclose(resumed.get_weights()[0], whole.get_weights()[0])
    kv.fit(resumed, ROWS, LABELS, initial_epoch=1, epochs=3, **options)
    assert_close(resumed.get_weights(), whole.get_weights())


@pytest.mark.tensorflow
def test_replicas_need_no_option():
    stock = on_means()
    stock.fit(MEANS[:7], LABELS[:7], verbose=0)
    with two_replicas().scope():
        model = classifier()
    kv.fit(model, ROWS[:7], LABELS[:7], max_shapes=1, verbose=0)
    assert_close(model.get_weights(), stock.get_weights())


def tagger(*first):
    embedding = layers.Embedding(8, 3, mask_zero=True)
    model = keras.Sequential([*first, embedding, layers.GRU(3, return_sequences=True), head()])
    model.compile("sgd", CE)
    return model


@pytest.mark.parametrize("side", ["pre", "post"])
@pytest.mark.parametrize("is_built", [False, True])
def test_padded_arrays_are_bucketed_by_their_lengths(side, is_built):
    model = tagger(*[keras.Input((None,), dtype="int32")] * is_built)
    x, y = (keras.utils.pad_sequences(rows, 200, padding=side) for rows in (IDS, TAGS))
    batches = Batches(x, y, model=model, batch_size=4, max_shapes=2)
    assert (batches.shapes, batches.padding_share) == ([(4, 2), (4, 9)], 1 - 33 / 44)
    assert kv.evaluate(model, x, y, verbose=0) == pytest.approx(alone(model, IDS, TAGS), 1e-5)


def test_the_call_shows_the_padding():
    expected = on_means().evaluate(MEANS, LABELS, verbose=0)
    (x, lengths), model = kv.pad(ROWS, np.nan, max_length=50), classifier()
    for _ in ("not built", "built"):
        assert kv.evaluate(model, (x, lengths), LABELS, verbose=0) == pytest.approx(expected, 1e-5)
    for option in {"lengths": lengths}, {"padding_value": np.nan}:
        assert Batches(x, LABELS, max_shapes=1, **option).shapes == [(8, 9)]
        assert kv.evaluate(model, x, LABELS, verbose=0, **option) == pytest.approx(expected, 1e-5)
    with pytest.raises(ValueError, match="open where their padding is"):
        Batches(np.array([[0, 1, 2], [3, 0, 0]]), padding_value=0)


def test_a_mask_input_and_lists_of_columns():
    x, mask, age = keras.Input((None, 3)), keras.Input((None,), dtype="bool"), keras.Input((3,))
    mean = layers.GlobalAveragePooling1D()(x, mask=mask)
    model = keras.Model([x, mask, age], [mean, mean + age])
    model.compile(loss=["mse", "mse"])
    padded, lengths = kv.pad(ROWS, side="left")
    valid = np.arange(9)[::-1] < lengths[:, None]
    expected = [np.mean(MEANS**2), np.mean((MEANS + 1) ** 2)]
    for data in [padded, valid, MEANS * 0 + 1], [ROWS, MEANS * 0 + 1]:
        found = kv.evaluate(model, data, [MEANS * 0] * 2, verbose=0)
        assert found == pytest.approx([sum(expected), *expected], 1e-5)


def test_max_length_cuts_rows_labels_and_weights():
    model, ones = tagger(), [np.ones(n) for n in LENGTHS]
    found = kv.evaluate(model, IDS, TAGS, sample_weight=ones, max_length=3, batch_size=3, verbose=0)
    cut = ([row[:3] for row in rows] for rows in (IDS, TAGS))
    assert found == pytest.approx(alone(model, *cut), 1e-5)
    lazy = Batches(IDS, TAGS, lengths=LENGTHS, max_length=3, max_shapes=1)
    assert (lazy.shapes, lazy.padding_share) == ([(8, 3)], 1 - 18 / 24)
    with pytest.raises(ValueError, match="what remains of those labels"):
        Batches(IDS, [row[::2] for row in TAGS], per_step=False, max_length=3)
    with pytest.raises(ValueError, match="the limit is"):
        Batches([np.broadcast_to(np.int8(1), 2**31 + 5), np.ones(1, "int8")])


LEAKS = {
    "pool": lambda: [layers.GlobalMaxPooling1D(name="culprit")],
    "recurrent": lambda: [layers.GRU(2, name="culprit")],
    "statistics": lambda: [layers.BatchNormalization(name="culprit")],
    "penalty": lambda: [layers.Dense(2, activity_regularizer="l2", name="culprit")],
}


@pytest.mark.parametrize("name", marked(LEAKS, portable=["pool"]))
def test_a_leak_is_refused_and_convert_is_the_cure(name):
    model = keras.Sequential([keras.Input((None, 3)), *LEAKS[name](), layers.Dense(1)])
    model.compile("sgd", "mse")
    targets = [row[:, :1] for row in ROWS] if len(model.output_shape) == 3 else MEANS[:, :1]
    with pytest.raises(ValueError, match=r"'culprit'.*`kv\.convert`"):
        kv.fit(model, ROWS, targets)
    assert not host(model.optimizer.iterations)
    copy = kv.convert(model)
    copy.compile("sgd", "mse")
    assert np.isfinite(kv.fit(copy, ROWS, targets, verbose=0).history["loss"]).all()


def test_the_models_own_fit_refuses_a_leak_between_our_layers():
    model = keras.Sequential([kv.layers.SequenceMask(), layers.GlobalMaxPooling1D(name="culprit")])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"'culprit'.*`kv\.convert`"):
        model.fit(Batches(ROWS, MEANS))


def test_advice_for_what_convert_cannot_do():
    model = keras.Sequential([keras.Input((9, 3)), layers.Flatten(), layers.Dense(3)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="Pool the steps") as raised:
        kv.fit(model, ROWS, MEANS)
    assert "convert" not in str(raised.value)
    assert kv.fit(model, np.ones((2, 9, 3)), MEANS[:2], verbose=0).epoch == [0]  # No padding
    x = keras.Input((4, 3))
    model = keras.Model(x, layers.GRU(3)(layers.Masking()(x)))
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="`max_length=4`"):
        kv.fit(model, ROWS, MEANS)
    assert kv.fit(model, ROWS, MEANS, max_length=4, verbose=0).epoch == [0]


def test_an_input_that_shuts_out_the_lengths():
    def make(*first):
        model = keras.Sequential([*first, kv.layers.SequenceMask(), kv.layers.SequenceLast()])
        model.compile(loss="mse")
        return model

    model, last = make(keras.Input((None, 3))), np.stack([row[-1] for row in ROWS])
    for options in {}, {"with_lengths": False}, {"model": model}:
        with pytest.raises(ValueError, match="without that `Input`"):
            model.evaluate(Batches(ROWS, last, **options))
    assert make().evaluate(Batches(ROWS, last), verbose=0) == 0


@pytest.mark.portable
def test_a_subclassed_model_that_is_not_built():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.mask, self.pool = kv.layers.SequenceMask(), kv.layers.GlobalAveragePooling1D()
            self.head = head()

        def call(self, inputs):
            return self.head(self.pool(self.mask(*inputs)))

        def train_step(self, *args):
            return super().train_step(*args)

    stock, model = on_means(), Own()
    model.compile(sgd(3), CE)
    stock.fit(MEANS, LABELS, verbose=0)
    kv.fit(model, ROWS, LABELS, batch_size=3, verbose=0)
    assert_close(model.get_weights(), stock.get_weights())


def test_the_copy_of_a_stateful_model_keeps_its_rows():
    stock = keras.Sequential([keras.Input((None, 3), 3), layers.GRU(2, stateful=True)])
    assert {rows for rows, _ in Batches(ROWS, model=kv.convert(stock)).shapes} == {3}


@pytest.mark.portable
@pytest.mark.oldest
def test_predict_with_several_steps_at_once():
    model = keras.Sequential([kv.layers.SequenceMask()])
    model.compile(steps_per_execution=4)
    assert_close(model.predict(Batches(ROWS, batch_size=2), verbose=0), kv.pad(ROWS)[0])
    assert model.steps_per_execution == 4


class Shapes(keras.Layer):
    """Notes the rows of each trace."""

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.rows, self.function = set(), function

    def call(self, x):
        self.rows.add(x.shape[0])
        return self.function(x)


@pytest.mark.jax
@pytest.mark.parametrize("statistics", [False, True])
def test_a_short_batch_costs_no_compile(statistics):
    def normalising():
        return [layers.BatchNormalization(momentum=0.5)] * statistics

    stock, model = (
        on_means(*normalising()),
        classifier(1, Shapes(), *normalising(), jit_compile=True),
    )
    for each in (stock, model):
        each.optimizer.learning_rate = 0.0
    batches = Batches(ROWS + ROWS[:3], np.arange(11) % 3, batch_size=7, max_shapes=1, shuffle=False)
    for index in range(2):
        examples = batches.indices(index)
        stock.train_on_batch(MEANS[examples % 8], examples % 3)
    model.fit(batches, verbose=0)
    assert_close(model.get_weights(), stock.get_weights())
    assert [rows for rows, _ in batches.shapes] == [4, 7]
    assert 4 not in model.layers[2].rows
    assert 7 in model.layers[2].rows


@pytest.mark.jax
def test_rows_that_meet_get_no_others():
    def centre(x):
        return x - ops.mean(x, axis=0)

    model, stock = classifier(1, Shapes(centre), jit_compile=True), on_means(layers.Lambda(centre))
    expected = stock.evaluate(MEANS, LABELS, batch_size=6, verbose=0)
    found = kv.evaluate(model, ROWS, LABELS, batch_size=6, max_shapes=1, verbose=0)
    assert found == pytest.approx(expected, 1e-5)


@pytest.mark.portable
def test_empty_rows_reach_no_statistics():
    stock, model = on_means(layers.BatchNormalization()), classifier(1, layers.BatchNormalization())
    stock.fit(MEANS, LABELS, verbose=0)
    kv.fit(model, ROWS, LABELS, batch_size=12, max_shapes=1, fill=True, verbose=0)
    assert_close(model.get_weights(), stock.get_weights())


@pytest.mark.portable
def test_compiles_are_weighed_against_padding():
    def shapes(count, **options):
        lengths = np.random.default_rng(0).integers(1, 200, count)
        rows = [np.broadcast_to(np.float32(1), (n, 64)) for n in lengths]
        model = keras.Sequential([kv.layers.SequenceMask(), layers.Dense(2048)])
        model.compile(**options)
        return len({width for _, width in Batches(rows, model=model).shapes})

    assert shapes(200, jit_compile=False) == 4
    if BACKEND != "torch":
        assert shapes(200, jit_compile=True) == 1
        assert shapes(20_000, jit_compile=True) == 4


@pytest.mark.jax
def test_a_new_compile_takes_effect():
    model, zeros = keras.Sequential([kv.layers.SequenceMask()]), [0 * row for row in ROWS]
    for loss, power in ("mse", 2), ("mae", 1):
        model.compile(loss=loss)
        expected = np.mean(abs(np.concatenate(ROWS)) ** power)
        assert kv.evaluate(model, ROWS, zeros, verbose=0) == pytest.approx(expected, 1e-5)


@pytest.mark.jax
def test_a_filled_batch_for_predictions_without_a_mask():
    model = keras.Sequential([keras.Input((None, 3)), head()])
    model.compile(sgd(2), CE, jit_compile=True)
    expected = alone(model, ROWS, TAGS)
    logs = kv.fit(model, ROWS, TAGS, batch_size=6, max_shapes=1, verbose=0).history
    assert logs["loss"] == pytest.approx([expected], 1e-5)


@pytest.mark.parametrize("wrap", [lambda loss: loss, kv.losses.Masked])
def test_masked_steps_inside_rows(wrap):
    model = keras.Sequential([layers.Embedding(8, 3, mask_zero=True), head()])
    model.compile(loss=wrap(CE))
    holed = [np.where((np.arange(len(row)) % 3 == 1) & (len(row) > 7), 0, row) for row in IDS]
    found = kv.evaluate(model, holed, TAGS, batch_size=3, verbose=0)
    kept = ([x[ids > 0] for x, ids in zip(rows, holed, strict=True)] for rows in (holed, TAGS))
    assert found == pytest.approx(alone(model, *kept), 1e-5)


def test_padded_lists_and_frames():
    model = tagger(keras.Input((None,), dtype="int32"))
    x, y = (keras.utils.pad_sequences(rows, 20) for rows in (IDS, TAGS))
    for data in (x.tolist(), y.tolist()), (pd.DataFrame(x), pd.DataFrame(y)[::-1]):
        assert kv.evaluate(model, *data, verbose=0) == pytest.approx(alone(model, IDS, TAGS), 1e-5)


def test_padding_that_nothing_shows_is_refused():
    model, y = tagger(), keras.utils.pad_sequences(TAGS, 20)
    for x in IDS, keras.utils.pad_sequences(IDS, 40):
        with pytest.raises(ValueError, match="list of unpadded rows"):
            kv.evaluate(model, x, y, per_step=True)
    model, (x, lengths) = classifier(), kv.pad(ROWS, side="left")
    with pytest.raises(ValueError, match="`padding_value` in place of `lengths`"):
        kv.evaluate(model, x, LABELS, lengths=lengths)
    expected = on_means().evaluate(MEANS, LABELS, verbose=0)
    assert kv.evaluate(model, x, LABELS, padding_value=0, verbose=0) == pytest.approx(
        expected, 1e-5
    )
    x, options = kv.pad(ROWS)[0], {"lengths": lengths, "verbose": 0}
    with pytest.raises(ValueError, match=r"validation_data=kv\.data\.Batches"):
        kv.fit(model, x, LABELS, validation_data=(x, LABELS), **options)
    held = Batches(x, LABELS, lengths=lengths, model=model)
    model.optimizer.learning_rate = 0.0
    logs = kv.fit(model, x, LABELS, validation_data=held, **options).history
    assert logs["val_loss"] == pytest.approx(expected[:1], 1e-5)


def test_the_stock_ctc_loss_is_refused():
    model, labels = keras.Sequential([kv.layers.SequenceMask()]), [[1]] * 7 + [[2, 1]]
    model.compile(loss="ctc")
    with pytest.raises(ValueError, match=r"kv\.losses\.CTC\(\)"):
        kv.evaluate(model, ROWS, labels)
    model.compile(loss=kv.losses.CTC())
    rows = [keras.losses.CTC()(np.array([y]), x[None]) for x, y in zip(ROWS, labels, strict=True)]
    assert kv.evaluate(model, ROWS, labels, verbose=0) == pytest.approx(np.mean(host(rows)), 1e-5)


@pytest.mark.tensorflow
def test_a_step_that_leaves_the_weights_out():
    class Own(keras.Sequential):
        def test_step(self, data):
            x, y, _ = data
            self.metrics[0].update_state(self.compute_loss(y=y, y_pred=self(x)))
            return self.get_metrics_result()

    model = Own([keras.Input((None, 3)), head()])
    model.compile(loss=CE)
    found = kv.evaluate(model, ROWS, TAGS, batch_size=3, verbose=0)
    assert found == pytest.approx(alone(model, ROWS, TAGS), 1e-5)
