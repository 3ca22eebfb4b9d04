"""Losses and metrics that have one value for a whole row, against `jiwer` and `seqeval`."""

import itertools

import jiwer
import keras
import numpy as np
import pytest
import seqeval.metrics
from helpers import BACKEND, assert_close, host, register, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen._backend import native
from keras_varlen._keras import set_mask

pytestmark = pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning")
BATCHINGS = [[slice(None)], [slice(1), slice(1, 2), slice(2, 19), slice(19, None)]]


def random_rows(low, high, seed, count=40, shortest=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(low, high, n).astype("int32") for n in rng.integers(shortest, 9, count)]


def masked(rows, value=0):
    return kv.layers.SequenceMask(value)(*kv.pad(rows))


def word_error_rate(labels, guesses):
    return jiwer.wer(*([" ".join(map(str, row)) for row in rows] for rows in (labels, guesses)))


def scored(metric, batches):
    metric = type(metric).from_config(metric.get_config())
    for batch in batches:
        metric.update_state(*batch)
    return float(metric.result())


@pytest.mark.parametrize("parts", BATCHINGS, ids=["one batch", "four"])
@pytest.mark.torch
def test_the_error_rate_of_tokens(parts):
    labels, guesses = random_rows(0, 3, 0), random_rows(0, 3, 1)
    expected = pytest.approx(word_error_rate(labels, guesses))

    def ended(rows):
        return kv.pad([[*row, 5] for row in rows], 1)[0]

    for options, forms in [
        ({}, (kv.pad, masked)),
        ({"padding_id": -1}, (lambda rows: kv.pad(rows, -1)[0], kv.pad)),
        ({"padding_id": 0}, [lambda rows: kv.pad([row + 1 for row in rows])[0]] * 2),
        ({"end_id": 5}, (ended, lambda rows: np.stack([ended(rows), 0 * ended(rows)], 1))),
        (
            {"decode": "argmax", "end_id": 5},
            (ended, lambda rows: masked(list(np.eye(6)[ended(rows)]))),
        ),
    ]:
        batches = [(forms[0](labels[part]), forms[1](guesses[part])) for part in parts]
        assert scored(kv.metrics.ErrorRate(**options), batches) == expected


@pytest.mark.parametrize("parts", BATCHINGS, ids=["one batch", "four"])
def test_the_error_rate_of_ctc_logits(parts):
    labels, logits = random_rows(1, 3, 0), sequences(np.arange(40) % 13)
    guesses = [[t for t, _ in itertools.groupby(row.argmax(1)) if t] for row in logits]
    weights = np.arange(40) % 3
    batches = [(kv.pad(labels[p])[0], masked(logits[p], np.nan), weights[p]) for p in parts]
    repeated = ([rows[i] for i in np.repeat(np.arange(40), weights)] for rows in (labels, guesses))
    assert scored(kv.metrics.ErrorRate("ctc"), batches) == pytest.approx(word_error_rate(*repeated))


def test_the_error_rate_does_not_guess():
    ids = np.array([[1, 0]])
    for metric, y_pred, match in [
        (kv.metrics.ErrorRate(), masked([[1]]), "cannot tell where a label ends"),
        (kv.metrics.ErrorRate("ctc", blank=1), masked([np.eye(2)]), "cannot tell where"),
        (kv.metrics.ErrorRate(padding_id=0), masked([np.eye(2)]), "decode='ctc' or"),
        (kv.metrics.ErrorRate("ctc"), masked([[1]]), "needs logits"),
        (kv.metrics.ErrorRate(end_id=2), masked([[1]]), "row 0 lacks end_id=2"),
        (kv.metrics.ErrorRate(padding_id=1), masked([[2]]), "step 0 is 1 which marks padding"),
        (kv.metrics.ErrorRate(padding_id=-1), np.array([[1, 0, 0]]), r"pair `\(tokens, lengths"),
    ]:
        with pytest.raises(ValueError, match=match):
            metric(ids, y_pred)


@pytest.mark.parametrize(
    ("options", "labels", "padding"),
    [({"end_id": 2}, [[1, 0, 2], [2]], None), ({"padding_id": -1}, [[1], [0]], -1)],
)
def test_the_error_rate_leaves_out_the_rows_that_fill_a_batch(options, labels, padding):
    """The guesses are `[1]` and `[1]`, and a decoder also says something in an empty row."""
    [((x, lengths), y, _)] = kv.data.Batches(
        [[1], [1, 2]],
        labels,
        batch_size=4,
        max_shapes=1,
        fill=True,
        per_step=False,
        target_padding_value=padding,
    )
    guesses = masked([[1]] * 4) if "end_id" in options else masked(kv.unpad(x, lengths.clip(0, 1)))
    assert float(kv.metrics.ErrorRate(**options)(y, guesses)) == (1 if "end_id" in options else 0.5)


@pytest.mark.slow
@pytest.mark.portable
def test_the_error_rate_of_a_search_inside_fit():
    sources = random_rows(3, 6, 0, 16, 1)
    targets = [np.array([*row[:2], 2], "int32") for row in sources]
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    state = kv.layers.GlobalMaxPooling1D()(kv.layers.Embedding(6, 4, mask_zero=True)(source))
    layers = (
        kv.layers.Embedding(6, 4, mask_zero=True),
        keras.layers.GRUCell(4),
        keras.layers.Dense(6),
    )
    decoder = kv.decoding.Decoder(*layers, start_id=1, end_id=2)
    tokens = kv.decoding.greedy(decoder, initial_state=state, max_length=4).tokens
    model = keras.Model((source, target), (decoder(target, None, state), tokens))
    loss = kv.losses.Masked(keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.compile(
        keras.optimizers.SGD(0.0), [loss, None], metrics=[None, kv.metrics.ErrorRate(end_id=2)]
    )
    x, y = kv.pad(sources)[0], kv.pad(targets)[0]
    history = model.fit((x, y), (y, y), batch_size=8, verbose=0).history
    guesses = [itertools.takewhile(lambda t: t != 2, row) for row in host(model((x, y))[1])]
    [found] = (values[0] for name, values in history.items() if name.endswith("error_rate"))
    assert found == pytest.approx(word_error_rate([row[:-1] for row in targets], guesses))


@pytest.mark.parametrize("parts", BATCHINGS, ids=["one batch", "four"])
@pytest.mark.parametrize(
    "names",
    [
        ["O", "B-a", "I-a", "B-b", "I-b"],
        ["B", "I"],
        ["B-a", "I-a", "E-a", "S-a", "O", "E-b", "I-b"],
    ],
    ids=["BIO", "BI", "BIOES"],
)
@pytest.mark.torch
def test_span_f1(names, parts):
    rng, labels = np.random.default_rng(2), random_rows(0, len(names), 0)
    guesses = [
        np.where(rng.random(len(y)) < 0.3, rng.integers(len(names), size=len(y)), y) for y in labels
    ]
    expected = seqeval.metrics.f1_score(
        *([[names[t] for t in y] for y in ys] for ys in (labels, guesses))
    )
    assert 0.3 < expected < 0.9

    def with_holes(y_true, y_pred):
        mask = np.repeat(host(kv.ops.get_mask(y_pred)), 2, 1)
        mask[:, ::2] = False
        y_pred = ops.repeat(y_pred, 2, 1)
        set_mask(y_pred, ops.array(mask))
        return np.where(mask, np.repeat(y_true, 2, 1), np.nan), y_pred

    tags = [(kv.pad(labels[p], -1)[0], masked(guesses[p], 99)) for p in parts]
    scores = [np.eye(len(names))[row] for row in guesses]
    holes = [with_holes(kv.pad(labels[p])[0], masked(scores[p], np.nan)) for p in parts]
    for batches in (tags, holes):
        assert scored(kv.metrics.SpanF1(names), batches) == pytest.approx(expected)


def test_span_f1_refuses_unknown_tags_and_tells_callbacks_its_direction():
    metric = kv.metrics.SpanF1(["O", "B"])
    with pytest.raises(ValueError, match="`y_true` of row 0 step 1 is 2"):
        metric(np.array([[0, 2]]), masked([[0, 1]]))
    with pytest.raises(ValueError, match="has 2 tag names"):
        metric(np.array([[0, 1]]), masked([np.ones((2, 3))]))
    model = keras.Sequential([kv.layers.SequenceMask(), kv.layers.CRF(2)])
    model.compile("sgd", kv.losses.CRF(), metrics=[metric])
    stop = keras.callbacks.EarlyStopping("span_f1")
    model.fit(kv.pad(sequences([2, 1])), np.ones((2, 2)), callbacks=[stop], verbose=0)
    assert stop.monitor_op(1, 0)


@register
def root_mean_square(y_true, y_pred, mask):
    """It is NaN on an empty row, and so is its gradient."""
    steps = ops.sum(ops.cast(mask, "float32"), axis=1)
    return ops.sqrt(ops.sum((y_true - y_pred) ** 2, axis=(1, 2)) / steps)


def test_a_function_with_one_value_a_row():
    x, y, weights = sequences([3, 0, 1, 2]), sequences([3, 0, 1, 2], seed=1), np.array([1, 5, 2, 3])
    errors = np.array(
        [np.sqrt(((a - b) ** 2).sum() / max(len(a), 1)) for a, b in zip(x, y, strict=True)]
    )
    (y_pred, lengths), y_true = kv.pad(x, np.nan), kv.pad(y, np.nan)[0]

    def loss(y_pred):
        y_pred = kv.layers.SequenceMask(np.nan)(y_pred, lengths)
        return (kv.losses.Masked(root_mean_square)(y_true, y_pred, weights),) * 2

    value, slope, _ = host(native.differentiate(loss, ops.array(y_pred), []))
    assert_close(value, errors @ weights / 3)
    scale = weights / 3 / np.maximum(errors * lengths, 1e-9)
    assert_close(slope, np.nan_to_num(y_pred - y_true) * scale[:, None, None])
    batches = [(kv.pad(y[part])[0], masked(x[part])) for part in (slice(1), slice(1, 4))]
    assert scored(kv.metrics.Masked(root_mean_square), batches) == pytest.approx(errors.sum() / 3)


@pytest.mark.parametrize("jit", [BACKEND != "torch"])
@pytest.mark.portable
def test_a_function_with_one_value_a_row_in_fit(jit, tmp_path):
    x, y = sequences([3, 1, 2, 5]), sequences([3, 1, 2, 5], seed=1)
    model = keras.Sequential([kv.layers.SequenceMask(), keras.layers.Dense(3)])
    metrics = [kv.metrics.Masked(root_mean_square, "rms")]
    model.compile(
        keras.optimizers.SGD(0.0),
        kv.losses.Masked(root_mean_square),
        metrics=metrics,
        jit_compile=jit,
    )
    batches = kv.data.Batches(x, y, batch_size=2, max_shapes=1)
    history = model.fit(batches, verbose=0).history
    model.save(tmp_path / "model.keras")
    logs = keras.saving.load_model(tmp_path / "model.keras").evaluate(batches, verbose=0)
    kernel, bias = model.get_weights()
    rows = [
        np.sqrt(((a @ kernel + bias - b) ** 2).sum() / len(a)) for a, b in zip(x, y, strict=True)
    ]
    assert [*logs, *history["loss"], *history["rms"]] == pytest.approx([np.mean(rows)] * 4, 1e-5)


def test_labels_that_do_not_follow_the_steps():
    class Total(keras.Loss):
        def call(self, y_true, y_pred, mask):
            return ops.sum(y_true, axis=1) - ops.sum(y_pred, axis=1)

    y_true, y_pred = np.array([[1, 2, 4], [8, 16, 32]]), masked([[1.0, 1.0], [1.0]], 9)
    assert_close(kv.losses.Masked(Total(), per_step=False)(y_true, y_pred), (5 + 55) / 2)
    assert_close(kv.losses.Masked(Total())(y_true, y_pred), (5 + 55) / 2)
    with pytest.raises(ValueError, match="pass per_step=False"):
        kv.losses.Masked(Total(), per_step=True)(y_true, y_pred)
    with pytest.raises(ValueError, match="must return one value a row"):
        kv.losses.Masked(lambda y_true, y_pred, mask: y_true - y_pred)(y_true[:, :2], y_pred)
    with pytest.raises(ValueError, match="reduces over time"):
        kv.losses.Masked(lambda y_true, y_pred: y_pred[:, 0, 0])(y_true[:, :2], y_pred)
