"""Every Keras loss and metric, masked, against itself on the valid tokens alone."""

import contextlib
import inspect

import keras
import numpy as np
import pytest
from helpers import assert_close, host
from keras import ops

import keras_varlen as kv
from keras_varlen._backend import native

pytestmark = pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning")
LENGTHS = np.array([5, 0, 2, 4])
MASK = np.arange(5) < LENGTHS[:, None]
ARGUMENTS = {
    "num_classes": 3,
    "target_class_ids": [0, 1],
    "precision": 0.3,
    "recall": 0.5,
    "sensitivity": 0.5,
    "specificity": 0.5,
}


def classes(module, base, without):
    found = {n: c for n, c in vars(module).items() if inspect.isclass(c) and issubclass(c, base)}
    return sorted(set(found) - without)


def data(name):
    rng = np.random.default_rng(0)
    y_pred = rng.dirichlet([1, 1, 1], MASK.shape).astype("float32")
    ids = rng.integers(3, size=MASK.shape).astype("float32")
    if name in ("IoU", "MeanIoU", "Accuracy"):
        y_true, y_pred = ids, y_pred.argmax(-1).astype("float32")
    elif name.startswith("Sparse") or name == "CategoricalGeneralizedCrossEntropy":
        y_true = ids
    else:
        y_true = np.eye(3, dtype="float32")[ids.astype(int)]
    y_true[~MASK] = np.nan
    return y_true, y_pred, np.where(MASK, rng.integers(1, 4, MASK.shape), np.nan).astype("float32")


def masked(y_pred, lengths=LENGTHS):
    return kv.layers.SequenceMask(np.nan)(y_pred, lengths)


def tokens(x):
    return x[MASK][:, None] if x.ndim == 2 else x[MASK]


@pytest.mark.parametrize("name", classes(keras.losses, keras.Loss, {"Loss", "CTC", "Circle"}))
@pytest.mark.torch
def test_loss(name):
    loss, (y_true, y_pred, weights) = getattr(keras.losses, name)(), data(name)
    ours = kv.losses.Masked.from_config(kv.losses.Masked(loss).get_config())

    def gradient(function, y_pred):
        return native.differentiate(lambda y: (function(y),) * 2, ops.array(y_pred), [])[:2]

    value, slope = gradient(lambda y: ours(y_true, masked(y)), y_pred)
    expected, expected_slope = gradient(lambda y: loss(y_true[MASK], y), y_pred[MASK])
    assert_close(value, expected)
    assert_close(host(slope)[MASK], expected_slope)
    assert_close(host(slope)[~MASK], 0)
    if name not in ("Dice", "Tversky"):
        expected = loss(y_true[MASK], y_pred[MASK], weights[MASK])
        assert_close(ours(y_true, masked(y_pred), weights), expected)
        assert_close(ours(y_true * np.nan, masked(y_pred, LENGTHS * 0)), 0)
    assert_close(kv.metrics.Masked(ours)(y_true, masked(y_pred)), value)


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight", None])
def test_reductions_and_row_weights(reduction):
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=1, reduction=reduction)
    (y_true, y_pred, _), weights = data("Sparse"), np.array([1, 2, 3, 4], "float32")
    actual = host(kv.losses.Masked(loss)(y_true, masked(y_pred), weights))
    expected = loss(y_true[MASK], y_pred[MASK], np.repeat(weights, LENGTHS))
    assert_close(actual if reduction else actual[MASK], expected)


@pytest.mark.portable
def test_ctc_takes_its_input_lengths_from_the_mask():
    _, logits, _ = data("")
    labels, loss = np.array([[1, 2], [0, 0], [2, 0], [1, 1]]), keras.losses.CTC()
    rows = [loss(labels[None, i], logits[None, i, : LENGTHS[i]]) for i in (0, 2, 3)]
    assert_close(kv.losses.Masked("ctc")(labels, masked(logits)), np.mean(host(rows)), 1e-4)


def test_a_loss_that_reduces_over_time_is_refused():
    y_true, y_pred, _ = data("")
    for loss in (lambda a, b: ops.mean(a - b), keras.losses.CosineSimilarity(axis=1)):
        with pytest.raises(ValueError, match="value for each step"):
            kv.losses.Masked(loss)(y_true, masked(y_pred))


def make_metric(name):
    cls = getattr(keras.metrics, name)
    parameters = inspect.signature(cls).parameters.values()
    required = {p.name: ARGUMENTS[p.name] for p in parameters if p.default is p.empty}
    extra = {"num_regressors": 2} if name == "R2Score" else {"k": 2} if "TopK" in name else {}
    return cls(**required, **extra)


@pytest.mark.parametrize(
    "name", classes(keras.metrics, keras.Metric, {"Metric", "Mean", "Sum", "MeanMetricWrapper"})
)
@pytest.mark.torch
def test_metric(name):
    y_true, y_pred, _ = data(name)
    ours = kv.metrics.Masked.from_config(kv.metrics.Masked(make_metric(name)).get_config())
    ours.update_state(y_true, masked(y_pred))
    ours.reset_state()
    for rows in (slice(1), slice(1, 2), slice(2, 4)):
        ours.update_state(y_true[rows], masked(y_pred[rows], LENGTHS[rows]))
    assert_close(ours.result(), make_metric(name)(tokens(y_true), tokens(y_pred)))


@pytest.mark.parametrize("jit", [False, True] if keras.backend.backend() != "torch" else [False])
@pytest.mark.portable
def test_in_fit_and_after_saving(jit, tmp_path):
    y_true, x, _ = data("Sparse")
    model = keras.Sequential([kv.layers.SequenceMask(), keras.layers.Dense(3, "softmax")])
    loss = kv.losses.Masked("sparse_categorical_crossentropy")
    metrics = [
        kv.metrics.Masked("accuracy"),
        kv.metrics.Masked(loss, "ce"),
        kv.metrics.Perplexity(),
    ]
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=metrics, jit_compile=jit)
    history = model.fit((x, LENGTHS), y_true, batch_size=2, verbose=0).history
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    logs = loaded.evaluate((x, LENGTHS), y_true, verbose=0, return_dict=True)

    y_pred, labels = host(model((x, LENGTHS)))[MASK], y_true[MASK].astype(int)
    entropy = -np.log(y_pred[np.arange(len(labels)), labels]).mean()
    expected = {
        "accuracy": (y_pred.argmax(1) == labels).mean(),
        "ce": entropy,
        "perplexity": np.exp(entropy),
    }
    assert logs == pytest.approx({**expected, "loss": entropy}, rel=1e-5)
    assert {name: history[name][0] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 1)])
def test_one_value_for_each_step(shape):
    y_true, y_pred = np.where(MASK, 1, -1), masked(np.full(shape, 0.8, "float32"))
    assert_close(kv.losses.Masked("binary_crossentropy")(y_true, y_pred), -np.log(0.8))
    for metric in ("accuracy", keras.metrics.F1Score("micro", threshold=0.5)):
        assert_close(kv.metrics.Masked(metric)(y_true, y_pred), 1)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: kv.losses.Masked("crossentropy"), np.log(4)),
        (lambda: kv.metrics.Masked("crossentropy"), np.log(4)),
        (kv.metrics.Perplexity, 4),
    ],
)
def test_predictions_without_a_mask_must_be_known_to_be_vectors(make, expected):
    for rows in ((2,), (2, 1), (2, 3)):  # A vector a row, also with `keepdims`, and steps
        labels, y_pred, score = np.zeros(rows), np.full((*rows, 4), 0.25), make()
        refusal = f"{score.name}.*no mask.*SequenceMask.*KeepMask.*stock"
        with pytest.raises(ValueError, match=refusal):
            score(labels, y_pred)
        model = keras.Sequential([keras.Input((*rows[1:], 1)), keras.layers.Dense(4, "softmax")])
        is_loss = isinstance(score, keras.Loss)
        model.compile(loss=score if is_loss else "mse", metrics=[] if is_loss else [score])
        model.run_eagerly, x = True, np.zeros((*rows, 1))
        if rows == (2, 3):
            with pytest.raises(ValueError, match=refusal):
                model.evaluate(x, x, verbose=0)
        else:
            assert_close(np.ravel(model.evaluate(x, x, verbose=0))[-1], expected)


@pytest.mark.portable
@pytest.mark.parametrize("method", ["train_on_batch", "test_on_batch"])
def test_a_pooled_classifier_needs_no_mask(method):
    inputs = keras.Input((None, 2)), keras.Input((), dtype="int32")
    means = kv.layers.GlobalAveragePooling1D()(kv.layers.SequenceMask()(*inputs))
    head = keras.layers.EinsumDense("ab,bc->ac", 2, kernel_initializer="identity")
    model = keras.Model(inputs, head(means))
    model.compile("sgd", kv.losses.Masked("crossentropy"), metrics=[kv.metrics.Masked("accuracy")])
    x = kv.pad([[[0.9, 0.1], [0.7, 0.3]], [[0.6, 0.4]]])  # It has as many steps as classes.
    found = getattr(model, method)(x, np.array([0, 1]))
    assert_close(np.array(found), np.array([-np.log(0.8 * 0.4) / 2, 0.5]))


class AddsPositions(keras.Layer):
    def call(self, tokens):
        return tokens + ops.arange(5, dtype="float32")[:, None]


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("ending", "drops"),
    [
        (ops.log_softmax, True),
        (lambda x: AddsPositions()(x), True),
        (lambda x: kv.layers.KeepMask(ops.log_softmax)(x), False),
    ],
    ids=["log_softmax", "positions", "cured"],
)
@pytest.mark.portable
def test_a_model_that_drops_its_mask_raises_in_fit(ending, drops):
    y_true, x, _ = data("Sparse")
    inputs = keras.Input((5, 3)), keras.Input((), dtype="int32")
    model = keras.Model(inputs, ending(keras.layers.Dense(3)(kv.layers.SequenceMask()(*inputs))))
    loss = kv.losses.Masked(keras.losses.SparseCategoricalCrossentropy(from_logits=True), "ce")
    model.compile("sgd", loss, metrics=[kv.metrics.Perplexity(from_logits=True)])
    refusal = pytest.raises(ValueError, match="mask of the predictions was lost at")
    with refusal if drops else contextlib.nullcontext():
        model.fit((x, LENGTHS), np.nan_to_num(y_true), verbose=0)


@pytest.mark.portable
def test_a_mask_that_is_lost_raises_in_train_on_batch():
    model = keras.Sequential([kv.layers.SequenceMask(), keras.layers.Reshape((-1,))])
    model.compile("sgd", kv.losses.Masked("mse"))
    with pytest.raises(ValueError, match="would count the padding"):
        model.train_on_batch((np.ones((4, 5, 1)), LENGTHS), np.ones((4, 5)))


@pytest.mark.portable
def test_a_function_whose_steps_read_each_other_is_refused():
    def relative(y_true, y_pred):
        return keras.ops.sum(y_pred - y_true, -1) / keras.ops.sum(y_true, (1, 2))[:, None]

    y = kv.layers.SequenceMask()(np.ones((2, 3, 1), "float32"), [3, 1])
    with pytest.raises(ValueError, match="padding can change 'relative'"):
        kv.losses.Masked(relative)(np.ones((2, 3, 1), "float32"), y)
