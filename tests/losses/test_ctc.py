"""CTC, against PyTorch's loss and the enumeration of all alignments."""

import collections
import itertools
import os

import keras
import numpy as np
import pytest
import torch
from helpers import BACKEND, assert_close, host, marked, mask_of, randomize, run_python, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen._backend import native, xla
from keras_varlen._keras import set_mask

pytestmark = pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning")
MASK = np.array([[1, 1, 1, 1, 1], [0, 0, 0, 0, 0], [0, 1, 0, 1, 1], [1, 0, 0, 0, 0]], bool)
JIT = [False] if BACKEND == "torch" else [False, True]


def log_softmax(x):
    return x - np.logaddexp.reduce(x.astype("float64"), -1, keepdims=True)


def collapse(alignment, blank):
    return tuple(token for token, _ in itertools.groupby(alignment) if token != blank)


def enumerated(logits, blank):
    """The log-probability of every label of one row."""
    found, log_p = collections.defaultdict(lambda: -np.inf), log_softmax(logits)
    for alignment in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        label = collapse(alignment, blank)
        found[label] = np.logaddexp(found[label], log_p[np.arange(len(logits)), [*alignment]].sum())
    return found


def searched(logits, blank, width):
    """Prefix beam search with dictionaries: label -> [ends in a blank, ends in a token]."""
    beams = {(): [0.0, -np.inf]}
    for log_p in log_softmax(logits):
        new = collections.defaultdict(lambda: [-np.inf, -np.inf])
        for label, (after_blank, after_token) in beams.items():
            both = np.logaddexp(after_blank, after_token)
            for token, score in enumerate(log_p):
                moves = [(label, 0, both)] if token == blank else [((*label, token), 1, both)]
                if label[-1:] == (token,):
                    moves = [(label, 1, after_token), ((*label, token), 1, after_blank)]
                for key, end, before in moves:
                    new[key][end] = np.logaddexp(new[key][end], before + score)
        beams = dict(sorted(new.items(), key=lambda item: -np.logaddexp(*item[1]))[:width])
    return {label: np.logaddexp(*scores) for label, scores in beams.items()}


def masked(x, mask):
    x = ops.copy(ops.convert_to_tensor(x))
    set_mask(x, ops.convert_to_tensor(mask))
    return x


def logits_for(mask, classes=3):
    logits = np.random.default_rng(0).normal(size=(*mask.shape, classes)).astype("float32")
    return np.where(mask[..., None], logits, np.float32("nan"))


def pytorch(logits, label, blank):
    """The loss of one row, and its gradient."""
    x = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    sizes = [len(x)], [len(label)]
    label = torch.tensor([list(label)], dtype=torch.long)
    loss = torch.nn.functional.ctc_loss(x.log_softmax(1)[:, None], label, *sizes, blank, "sum")
    return loss.item(), torch.autograd.grad(loss, x)[0].numpy()


@pytest.mark.parametrize("jit", JIT)
@pytest.mark.parametrize("blank", [0, 1, -1])
@pytest.mark.torch
def test_the_loss_and_its_gradient(blank, jit):
    a, b = np.delete([0, 1, 2], blank)
    logits, labels = logits_for(MASK), [[a, a, b], [], [b, a], []]
    loss = kv.losses.CTC(blank, padding_id=-1, reduction=None)

    def run(logits, padded):
        def total(x):
            values = loss(padded, masked(x, MASK))
            return ops.sum(values), values

        return native.differentiate(total, logits, [])[:2]

    padded = ops.array(kv.pad(labels, -1, dtype="int32", max_length=4)[0])
    values, slope = host((xla.jit(run) if jit else run)(ops.array(logits), padded))
    for row in (0, 2, 3):
        own, label = logits[row, MASK[row]], tuple(labels[row])
        assert_close(values[row], -enumerated(own, blank % 3)[label])
        assert_close([values[row], slope[row, MASK[row]]], pytorch(own, label, blank % 3))
    assert values[1] == 0
    assert not slope[~MASK].any()
    assert_close(kv.losses.CTC(blank)(kv.pad(labels), masked(logits, MASK)), values.sum() / 3)


@pytest.mark.parametrize("make", [kv.losses.CTC, lambda: kv.losses.Masked("ctc")])
@pytest.mark.portable
def test_a_long_label_under_confident_blanks(make):
    """TensorFlow's own loss gives about 707 here, half the right value."""
    rng = np.random.default_rng(0)
    logits, label = rng.normal(size=(400, 29)).astype("float32"), rng.integers(1, 29, 150)
    logits[:, 0] += 12

    def loss(x):
        return (make()(label[None], kv.layers.SequenceMask()(x, [400])),) * 2

    value, slope, _ = native.differentiate(loss, ops.array(logits[None]), [])
    expected, expected_slope = pytorch(logits, label, 0)
    assert_close(value, expected)
    assert_close(slope[0], expected_slope, 2e-3)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("jit", "dtype", "tolerance"), [(True, "float32", 2e-5), (False, "float64", 1e-10)]
)
def test_several_groups_and_chunks_with_a_forbidden_class_and_a_broken_row(jit, dtype, tolerance):
    rng = np.random.default_rng(0)
    steps = np.array([*rng.integers(1, 70, 17), 32, 64, 70], "int32")
    labels = [rng.integers(1, 4, n) for n in (*rng.integers(steps[:-1] // 2 + 1), 35)]
    mask = np.arange(70) < steps[:, None]
    logits = 3 * logits_for(mask, 5).astype(dtype)
    logits[..., 4], logits[0, 0, 1] = -np.inf, np.nan
    loss = kv.losses.CTC(reduction=None, dtype=dtype)

    def run(logits, mask, labels):
        def total(x):
            values = loss(labels, masked(x, mask))
            return ops.sum(values[1:]), values

        return native.differentiate(total, logits, [])[:2]

    given = map(native.from_numpy, (logits, mask, kv.pad(labels)[0]))
    values, slope = map(np.array, (xla.jit(run) if jit else run)(*given))
    assert np.isnan(values[0])
    assert not slope[~mask].any()
    assert not slope[..., 4].any()
    for row, n in list(enumerate(steps))[1:]:
        expected = pytorch(logits[row, :n, :4], labels[row], 0)
        assert_close([values[row], slope[row, :n, :4]], expected, tolerance)


@pytest.mark.tensorflow
def test_a_graph_keeps_a_nan_score():
    """TensorFlow's optimiser turns `~(a < b)` into `a >= b`, which would make a NaN impossible."""
    x = ops.array([[[0.0, np.nan]]])
    found = xla.staged(lambda x: kv.ops.crf_log_likelihood(x, [[0]], ops.zeros((2, 2)), [1]))(x)
    assert np.isnan(found).all()


def bends():
    """A loss, logits with ties, a direction, and the derivatives along it of PyTorch's gradient."""
    mask, label = MASK[::2], np.array([[1, 1, 2], [2, 0, 0]])
    x, direction = logits_for(mask), np.random.default_rng(1).normal(size=(2, 5, 3))
    x[0] = 0

    def slope(shift):
        found, moved = np.zeros(x.shape), x + shift * direction
        for row, valid in enumerate(mask):
            found[row, valid] = pytorch(moved[row, valid], np.trim_zeros(label[row]), 0)[1]
        return found

    before, here, after = map(slope, (-1e-3, 0, 1e-3))
    expected = here, (after - before) / 2e-3, (after - 2 * here + before) / 1e-6
    loss = kv.losses.CTC(reduction="sum")
    return lambda x: loss(label, masked(x, mask)), x, direction.astype("float32"), expected


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("mode", ["eager", "XLA", "third"])
def test_higher_derivatives_under_tapes(mode):
    import tensorflow as tf

    def along(function, weights):
        return lambda x: native.differentiate(
            lambda x: (ops.sum(function(x) * weights), ()), x, []
        )[1]

    loss, x, direction, expected = bends()
    second = along(along(loss, 1.0), direction)
    run = {"eager": second, "XLA": xla.jit(second), "third": xla.staged(along(second, direction))}
    assert_close(run[mode](tf.constant(x)), expected[2 if mode == "third" else 1], 1e-4)


@pytest.mark.slow
@pytest.mark.jax
@pytest.mark.skipif(BACKEND != "jax", reason="Only JAX has forward mode through a loop.")
def test_forward_mode_and_second_derivatives_on_jax():
    import jax

    loss, x, direction, (first, second, _) = bends()

    @jax.jit
    def run(x):
        twice_back = jax.grad(lambda x: (jax.grad(loss)(x) * direction).sum())(x)
        by_hessian = (jax.hessian(loss)(x) * direction).sum((3, 4, 5))
        return jax.jvp(loss, (x,), (direction,))[1], twice_back, by_hessian

    assert_close(run(x), ((first * direction).sum(), second, second), 1e-4)


WIDTHS = """
import pathlib, sys
import keras, numpy as np, keras_varlen as kv

model = keras.Sequential([kv.layers.SequenceMask(), keras.layers.Dense(3)])
model.compile("sgd", kv.losses.CTC())
for width in range(32, 130, 3):
    rows, tokens = width - 10, 9 + width % 8
    x = np.ones((rows, width, 2), "float32"), np.random.default_rng(0).integers(32, width + 1, rows)
    model.train_on_batch(x, np.ones((rows, tokens), "int32"))
print(len(list(pathlib.Path(sys.argv[1]).glob("*before_optimizations.txt"))))
"""


@pytest.mark.slow
@pytest.mark.tensorflow
def test_new_widths_and_batch_sizes_cost_no_compile(tmp_path):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=ctc"
    assert int(run_python("-c", WIDTHS, tmp_path, env={**os.environ, "XLA_FLAGS": flags})) == 2


@pytest.mark.portable
def test_a_label_that_is_too_long():
    lengths, labels = [3, 2], np.array([[1, 1], [2, 2]])
    logits = logits_for(np.ones((2, 3), bool))

    def run(x, **options):
        def loss(x):
            return (kv.losses.CTC(**options)(labels, kv.layers.SequenceMask()(x, lengths)),) * 2

        return native.differentiate(loss, ops.convert_to_tensor(x), [])[:2]

    with pytest.raises(
        ValueError, match="label of row 1 needs 3 steps, but that row of the batch has 2"
    ):
        run(logits)
    value, slope = pytorch(logits[0], labels[0], 0)
    assert_close(run(logits, too_long="skip"), (value, np.stack([slope, 0 * slope])))
    if BACKEND != "torch":

        def compiled(x, n):
            return kv.losses.CTC(reduction=None)(labels, kv.layers.SequenceMask()(x, n))

        assert_close(xla.jit(compiled)(ops.array(logits), ops.array(lengths)), [value, np.inf])


def test_bad_labels_name_their_cause():
    logits = masked(np.zeros((1, 4, 3), "float32"), np.ones((1, 4), bool))
    for loss, label, match in [
        (kv.losses.CTC(2), [1, 0], "id 0 may be a token or padding"),
        (kv.losses.CTC(2, padding_id=-1), [1, 2], "row 0 step 1 is 2 but a token is a class"),
        (kv.losses.CTC(), [0, 1], "step 0 is 0 which marks padding, but tokens follow"),
        (kv.losses.CTC(padding_id=-1), [1, 0, -1], "step 1 is 0 but a token is a class"),
        (kv.losses.CTC(padding_id=-1), [1, -1, 2], "step 1 is -1 which marks padding"),
        (kv.losses.CTC(), [3, 0], "row 0 step 0 is 3"),
        (kv.losses.CTC(3, padding_id=-1), [1], "3 classes, so blank=3 is none"),
    ]:
        with pytest.raises(ValueError, match=match):
            loss(np.array([label]), logits)
    with pytest.raises(ValueError, match="takes logits"):
        kv.losses.CTC()(np.array([[1]]), keras.layers.Dense(3, "softmax")(logits))


def test_a_search_on_logits_that_lost_their_mask_raises():
    inputs = keras.Input((None, 2)), keras.Input((), dtype="int32")
    logits = ops.log_softmax(kv.layers.SequenceMask()(*inputs))
    with pytest.raises(ValueError, match="lost at operation 'log_softmax"):
        kv.decoding.ctc_greedy(logits, blank=1)


@pytest.mark.parametrize("jit", JIT)
@pytest.mark.parametrize("blank", [0, -1])
@pytest.mark.torch
def test_greedy_and_an_exhaustive_beam(blank, jit):
    logits = logits_for(MASK)

    def run(x, mask):
        x = masked(x, mask)
        beams = kv.decoding.ctc_beam_search(x, beam_width=40, blank=blank)
        return tuple(kv.decoding.ctc_greedy(x, blank=blank)), tuple(beams)

    greedy, beams = host((xla.jit(run) if jit else run)(ops.array(logits), ops.array(MASK)))
    for row, valid in enumerate(MASK):
        own = logits[row, valid]
        label = collapse(own.argmax(1), blank % 3)
        assert greedy[0][row].tolist() == [*label, *[0] * (5 - len(label))]
        assert greedy[1][row] == len(label)
        assert_close(greedy[2][row], log_softmax(own).max(1).sum())

        expected = sorted(enumerated(own, blank % 3).items(), key=lambda item: -item[1])
        expected += [((), -np.inf)] * (40 - len(expected))
        tokens, lengths, scores = (y[row] for y in beams)
        assert list(map(tuple, kv.unpad(tokens, lengths))) == [label for label, _ in expected]
        assert_close(scores, np.array([score for _, score in expected]))


@pytest.mark.parametrize(("width", "classes"), [(1, 4), (3, 3), (5, 2), (6, 7)])
@pytest.mark.torch
def test_a_narrow_beam(width, classes):
    """A prefix can leave the beam and return while its child stays, and must merge again."""
    rows = [2 * row for row in sequences([40, 7, 23, 31, 36, 12], classes)]
    found = host(tuple(kv.decoding.ctc_beam_search(*kv.pad(rows, np.nan), beam_width=width)))
    for row, tokens, lengths, scores in zip(rows, *found, strict=True):
        expected = searched(row, 0, width)
        assert list(map(tuple, kv.unpad(tokens, lengths))) == list(expected)
        assert_close(scores, np.array(list(expected.values())), 1e-4)


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2)])
@pytest.mark.torch
def test_empty_batches(shape):
    x = kv.layers.SequenceMask()(np.zeros(shape, "float32"), [0] * shape[0])
    assert mask_of(kv.decoding.ctc_greedy(x).tokens).shape == shape[:2]
    assert tuple(kv.decoding.ctc_beam_search(x).tokens.shape) == (shape[0], 4, shape[1])
    assert_close(kv.losses.CTC()(np.zeros((shape[0], 0), "int32"), x), 0)


def transcriber():
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    logits = kv.layers.Conv1D(4, 3, 2, "same")(kv.layers.SequenceMask()(*inputs))
    beams = kv.decoding.ctc_beam_search(logits, beam_width=3, blank=-1)
    greedy = kv.decoding.ctc_greedy(logits, blank=-1)
    outputs = {
        "logits": logits,
        "greedy": greedy.tokens,
        "beams": beams.tokens,
        "scores": beams.scores,
    }
    model = keras.Model(inputs, outputs)
    randomize(model, 1.0)
    return model


@pytest.mark.oldest
def test_predict_unpads_the_results_of_a_strided_model(tmp_path):
    transcriber().save(tmp_path / "model.keras")
    model, rows = keras.saving.load_model(tmp_path / "model.keras"), sequences([9, 0, 1, 14])
    found = kv.predict(model, rows, verbose=0)
    for index, logits in enumerate(found["logits"]):
        assert tuple(found["greedy"][index]) == collapse(logits.argmax(1), 3)
        expected = list(searched(logits, 3, 3))
        assert list(map(tuple, found["beams"][index])) == [*expected, (), ()][:3]
    kv.testing.assert_padding_invariant(model, rows)


@pytest.mark.parametrize("jit", marked(JIT, oldest=[False]))
@pytest.mark.slow
def test_fit_with_a_last_blank_and_token_zero(jit, tmp_path):
    rng = np.random.default_rng(0)
    labels = [rng.integers(2, size=n) for n in rng.integers(1, 4, 32)]
    rows = [np.eye(3, dtype="float32")[[k for t in label for k in (t, 2)]] for label in labels]
    model = keras.Sequential([kv.layers.SequenceMask(), keras.layers.Dense(3)])
    options = {"blank": -1, "padding_id": -1}
    metrics = [kv.metrics.ErrorRate("ctc", **options), kv.metrics.Masked(kv.losses.CTC(**options))]
    model.compile(
        keras.optimizers.Adam(0.2), kv.losses.CTC(**options), metrics=metrics, jit_compile=jit
    )
    batches = kv.data.Batches(rows, labels, per_step=False, target_padding_value=-1, max_shapes=1)
    history = model.fit(batches, epochs=20, verbose=0).history
    assert history["error_rate"][0] > history["error_rate"][-1] == 0

    model.save(tmp_path / "model.keras")
    logs = keras.saving.load_model(tmp_path / "model.keras").evaluate(
        batches, verbose=0, return_dict=True
    )
    kernel, bias = model.get_weights()
    loss = np.mean([pytorch(x @ kernel + bias, y, 2)[0] for x, y in zip(rows, labels, strict=True)])
    assert logs == pytest.approx({"loss": loss, "ctc": loss, "error_rate": 0}, abs=1e-4)


@pytest.mark.tensorflow
def test_bucket_pads_labels_as_told_and_ragged_labels_need_no_padding_id():
    import tensorflow as tf

    x, y = tf.ragged.constant([[1, 2, 3], [4, 5]]), tf.ragged.constant([[0], [1, 0]])
    examples = tf.data.Dataset.from_tensor_slices((x, y))
    [(_, labels, _)] = kv.data.bucket(
        examples, per_step=False, target_padding_value=-1, shuffle=False, max_shapes=1
    )
    assert labels.numpy().tolist() == [[0, -1], [1, 0]]
    logits = logits_for(np.ones((2, 3), bool))
    expected = np.mean([pytorch(*pair, 2)[0] for pair in zip(logits, y.to_list(), strict=True)])
    assert_close(kv.losses.CTC(2)(y, logits), expected)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_the_searches_and_the_crf_export(tmp_path_factory):
    from tests.tools.export.test_formats import served

    model, rows = transcriber(), sequences([9, 0, 1, 14], seed=1)
    crf, logits = kv.layers.CRF(3, forbidden=[(None, 2), (0, 2)]), model.output["logits"]
    more = {mode: crf(logits, output_mode=mode) for mode in ("tags", "marginals")}
    model = keras.Model(model.input, model.output | more)
    randomize(crf)
    expected = kv.predict(model, rows, max_shapes=1, verbose=0)
    options = {"examples": sequences([5, 3]), "output_lengths": True}
    for format in ("saved_model", "onnx", "litert"):
        found = served(model, tmp_path_factory.mktemp(format), format, rows, **options)
        for key in ("greedy", "tags", "marginals"):
            assert_close(kv.unpad(found[key], found[f"{key}_length"]), expected[key])
        assert found["beams_length"].tolist() == [3] * 4
        for row, beams in enumerate(expected["beams"]):
            assert_close(kv.unpad(found["beams"][row], found["beams_inner_length"][row]), beams)
        assert_close(found["scores"], expected["scores"])
