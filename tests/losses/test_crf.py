"""The CRF, against the enumeration of all paths."""

import itertools
import re
import warnings

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, host, mask_of, randomize, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen._backend import native, xla
from keras_varlen._keras import set_mask

pytestmark = pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning")
MASKS = {
    "right": [[1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0]],
    "holes": [[1, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 1]],
}
BIO = ["O", "B-x", "I-x"]
JIT = [False] if BACKEND == "torch" else [False, True]


class Paths:
    """Every path through one row, in float64."""

    def __init__(self, scores, transitions, start=0, end=0):
        steps, self.count = scores.shape
        self.paths = np.array(list(itertools.product(range(self.count), repeat=steps)), int)
        scores = scores.astype("float64")
        scores[:1] += start
        scores[-1:] += end
        self.scores = scores[np.arange(steps), self.paths].sum(1)
        self.scores += transitions[self.paths[:, :-1], self.paths[:, 1:]].sum(1)
        self.log_p = self.scores - np.logaddexp.reduce(self.scores)
        self.best = self.paths[self.scores.argmax()]
        self.marginals = np.einsum("p,ptk->tk", np.exp(self.log_p), np.eye(self.count)[self.paths])

    def of(self, tags):
        return self.log_p[(self.paths == tags).all(1)].item()

    def pairs(self, paths):
        hot = np.eye(self.count)[paths]
        return np.einsum("...ti,...tj->...ij", hot[..., :-1, :], hot[..., 1:, :])

    def gradients(self, tags):
        """Those of `of(tags)`: the path's counts, minus the expected ones."""
        expected = np.einsum("p,pij->ij", np.exp(self.log_p), self.pairs(self.paths))
        return np.eye(self.count)[tags] - self.marginals, self.pairs(tags) - expected


def case(mask, count=3, scale=1.0):
    rng, mask = np.random.default_rng(0), np.array(mask, bool)
    scores = (rng.normal(size=(*mask.shape, count)) * scale).astype("float32")
    tags = np.where(mask, rng.integers(count, size=mask.shape), -7).astype("int32")
    scores[~mask] = np.nan
    return scores, tags, rng.normal(size=(count, count)).astype("float32"), mask


def masked(x, mask):
    x = ops.copy(ops.convert_to_tensor(x))
    set_mask(x, ops.convert_to_tensor(mask))
    return x


@pytest.mark.parametrize("jit", JIT)
@pytest.mark.parametrize(
    ("mask", "count"),
    [(MASKS["right"], 3), (MASKS["holes"], 3), ([[1, 0, 0], [0, 0, 0], [1, 1, 1], [0, 1, 1]], 25)],
    ids=["right", "holes", "many tags"],
)
@pytest.mark.torch
def test_likelihood_gradients_and_viterbi(mask, count, jit):
    scores, tags, transitions, mask = case(mask, count)

    def run(scores, transitions, mask):
        def total(inputs):
            found = kv.ops.crf_log_likelihood(masked(inputs[0], mask), tags, inputs[1])
            return ops.sum(found), found

        best = kv.decoding.viterbi(masked(scores, mask), transitions)
        return *native.differentiate(total, (scores, transitions), [])[:2], tuple(best)

    arguments = map(ops.convert_to_tensor, (scores, transitions, mask))
    found, (d_scores, d_transitions), best = host((xla.jit(run) if jit else run)(*arguments))
    expected_transitions = 0
    for row, valid in enumerate(mask):
        paths, own = Paths(scores[row, valid], transitions), tags[row, valid]
        assert_close(found[row], paths.of(own))
        assert_close(d_scores[row, valid], paths.gradients(own)[0])
        expected_transitions += paths.gradients(own)[1]
        assert best[0][row, valid].tolist() == paths.best.tolist()
        assert_close([best[1][row], best[2][row]], [np.array(valid.sum()), paths.scores.max()])
    assert_close(d_transitions, expected_transitions)
    assert not d_scores[~mask].any()
    assert not best[0][~mask].any()


@pytest.mark.parametrize("scale", [1, 300])  # A product of exponentials would underflow at 300.
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.torch
def test_the_layer_with_forbidden_transitions(name, scale):
    x, _, _, mask = case(MASKS[name], scale=scale)
    layer = kv.layers.CRF(3, forbidden=[*kv.decoding.bio_forbidden(BIO), (1, None)])
    layer.build(x.shape)
    randomize(layer)
    kernel, bias, transitions, start, end = layer.get_weights()
    transitions[0, 2] = start[2] = end[1] = -np.inf
    outputs = {m: layer(x, mask=mask, output_mode=m) for m in ("one_hot", "tags", "marginals")}
    losses = host(kv.losses.CRF(None)(np.where(mask, 0, np.nan), outputs["tags"]))
    for row, valid in enumerate(mask):
        paths = Paths(x[row, valid] @ kernel + bias, transitions, start, end)
        expected = np.eye(3)[paths.best], paths.best, paths.marginals
        assert_close([host(y)[row, valid] for y in outputs.values()], expected, 1e-4)
        assert_close(losses[row], -paths.of(0), 1e-4)
    for y in outputs.values():
        assert not host(y)[~mask].any()
        assert (mask_of(y) == mask).all()


@pytest.mark.parametrize("jit", JIT)
@pytest.mark.portable
def test_the_gradient_where_products_would_underflow(jit):
    """The best path starts with a tag that is 200 behind, since the leader leads nowhere."""
    scores = np.array([[[200, 0, 1], [0, 300, 301], [1, 0, 2]]], "float32")
    transitions, tags = np.zeros((3, 3), "float32"), np.array([[1, 2, 0]])
    transitions[0, 1:] = -np.inf

    def total(inputs):
        return (kv.ops.crf_log_likelihood(inputs[0], tags, inputs[1])[0],) * 2

    def run(*inputs):
        return native.differentiate(total, inputs, [])[:2]

    value, slopes = (xla.jit(run) if jit else run)(ops.array(scores), ops.array(transitions))
    paths = Paths(scores[0], transitions)
    assert_close(
        [value, slopes[0][0], slopes[1]],
        [np.array(paths.of(tags[0])), *paths.gradients(tags[0])],
        1e-4,
    )


@pytest.mark.parametrize("jit", JIT)
@pytest.mark.torch
def test_the_second_derivative_is_the_covariance_of_the_tags(jit):
    transitions, tags = np.zeros((3, 3), "float32"), np.array([[1, 2, 0]])
    transitions[0, 1:] = -np.inf
    direction = np.random.default_rng(0).normal(size=(3, 3)).astype("float32")

    def total(x):
        return kv.ops.crf_log_likelihood(x, tags, transitions)[0], x

    def slope(x):
        if BACKEND == "torch":
            import torch

            return torch.autograd.grad(total(x)[0], x, create_graph=True)[0]
        return native.differentiate(total, x, [])[1]

    def curvature(x):
        return native.differentiate(lambda x: (ops.sum(slope(x) * ops.array(direction)), x), x, [])[
            1
        ]

    function = xla.jit(curvature) if jit else curvature
    for lead in (5, 50, 70, 200):  # From 44 on, a sum's square underflows.
        scores = np.array([[[lead, 0, 1], [0, lead, lead + 1], [1, 0, 2]]], "float32")
        paths = Paths(scores[0], transitions)
        centred = np.eye(3)[paths.paths] - paths.marginals
        expected = -np.einsum("p,ptk,psj,sj->tk", np.exp(paths.log_p), centred, centred, direction)
        assert_close(function(ops.array(scores))[0], expected, 1e-4)


@pytest.mark.parametrize("mode", ["one_hot", "tags"])
def test_the_contract_of_the_best_path(mode):
    kv.testing.assert_contract(kv.layers.CRF(3, output_mode=mode, forbidden=[(None, 2), (0, 2)]))


@pytest.mark.parametrize("name", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.torch
def test_five_thousand_steps_stay_exact(name, policy):
    """Without transitions the steps are independent, so a softmax gives the answer."""
    policy(name)
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(1, 5000, 4)) * 5 + 40).astype("float32")
    tags, layer = rng.integers(4, size=(1, 5000)), kv.layers.CRF(4, use_kernel=False)
    layer.build(x.shape)

    def loss(x):
        y = layer(x, valid_length=[5000], output_mode="marginals")
        return kv.losses.CRF()(tags, y), (y, kv.losses.CRF()(tags, y))

    (marginals, value), slope, slopes = host(
        native.differentiate(loss, ops.array(x), layer.weights)
    )
    log_p = x.astype("float64") - np.logaddexp.reduce(x.astype("float64"), 2, keepdims=True)
    assert_close(marginals, np.exp(log_p))
    assert_close(value, -log_p[0, np.arange(5000), tags[0]].sum())
    assert_close(slope, np.exp(log_p) - np.eye(4)[tags], 1e-3)
    assert all(np.isfinite(each).all() for each in slopes)


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 1, 2)])
@pytest.mark.torch
def test_tiny_batches(shape):
    x, lengths = np.zeros(shape, "float32"), [shape[1]] * shape[0]
    found = kv.ops.crf_log_likelihood(x, np.zeros(shape[:2], "int32"), np.zeros((2, 2)), lengths)
    assert_close(found, np.full(shape[0], -np.log(2) * shape[1]))
    assert tuple(kv.decoding.viterbi(x, np.zeros((2, 2)), lengths).tokens.shape) == shape[:2]


@pytest.mark.portable
def test_a_row_without_a_path_does_not_look_right():
    layer = kv.layers.CRF(2, use_kernel=False, forbidden=[(0, 0), (0, 1), (1, 0), (1, 1)])
    x = np.array([[[0, 1], [0, 0]], [[0, 1], [0, 0]], [[np.nan, 0], [0, 0]]], "float32")
    tags = layer(x, valid_length=[1, 2, 1], output_mode="tags")
    best = kv.decoding.viterbi(x, np.full((2, 2), -np.inf), [1, 2, 1])
    assert host(tags).tolist() == host(best.tokens).tolist() == [[1, 0], [-1, -1], [-1, 0]]
    for mode in ("one_hot", "marginals"):
        y = host(layer(x, valid_length=[1, 2, 1], output_mode=mode))
        assert np.isnan(y).all(2).tolist() == [[False, False], [True, True], [True, False]]


def tagger(**options):
    crf = kv.layers.CRF(3, forbidden=kv.decoding.bio_forbidden(BIO), **options)
    return keras.Sequential([kv.layers.SequenceMask(), kv.layers.Embedding(2, 4), crf])


def spans():
    """Runs of ones are spans. Only the transitions can tell a span's first step from the rest."""
    rng = np.random.default_rng(0)
    rows = [rng.integers(2, size=n).astype("int32") for n in rng.integers(0, 9, 48)]
    return rows, [row * (1 + np.roll(row, 1) * (np.arange(len(row)) > 0)) for row in rows]


@pytest.mark.parametrize(
    ("mode", "jit"),
    [
        pytest.param("one_hot", False, marks=pytest.mark.oldest),
        ("tags", JIT[-1]),
        ("marginals", BACKEND == "jax"),
    ],
)
@pytest.mark.slow
def test_fit_save_and_predict(mode, jit, tmp_path):
    (rows, tags), model = spans(), tagger(output_mode=mode)
    metrics = [
        kv.metrics.SpanF1(BIO),
        kv.metrics.Masked("accuracy"),
        kv.metrics.Masked(kv.losses.CRF()),
    ]
    model.compile(keras.optimizers.Adam(0.1), kv.losses.CRF(), metrics=metrics, jit_compile=jit)
    batches = kv.data.Batches(rows, tags, batch_size=16, max_shapes=1)
    history = model.fit(batches, epochs=10, verbose=0).history
    assert history["accuracy"][0] < history["accuracy"][-1] == history["span_f1"][-1] == 1
    assert history["crf"] == pytest.approx(history["loss"], 0.2)  # Batches differ in empty rows.

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    found = kv.predict(loaded, rows, verbose=0)
    assert [(y if mode == "tags" else y.argmax(1)).tolist() for y in found] == [*map(list, tags)]
    table, kernel, bias, transitions, start, end = loaded.get_weights()
    transitions[0, 2] = start[2] = -np.inf
    pairs = [(x, y) for x, y in zip(rows, tags, strict=True) if len(x)]
    loss = -np.mean(
        [Paths(table[x] @ kernel + bias, transitions, start, end).of(y) for x, y in pairs]
    )
    logs = loaded.evaluate(kv.data.Batches(rows, tags, batch_size=48), verbose=0, return_dict=True)
    assert logs == pytest.approx({"loss": loss, "crf": loss, "accuracy": 1, "span_f1": 1}, abs=1e-4)


def test_rows_are_weighted_as_a_whole():
    y_pred = kv.layers.CRF(2, use_kernel=False)(np.zeros((3, 2, 2)), valid_length=[2, 0, 1])
    tags, loss = np.zeros((3, 2), "int32"), kv.losses.CRF()
    for weights in ([3, 9, 1], [[3], [9], [1]]):
        assert_close(loss(tags, y_pred, np.array(weights)), (3 * 2 + 1) * np.log(2) / 2)
    assert_close(loss(tags, y_pred, np.array([[0, 0], [9, 9], [1, np.nan]])), np.log(2) / 2)
    with pytest.raises(ValueError, match="`sample_weight` of row 0 differs between its steps"):
        loss(tags, y_pred, np.array([[1, 0], [0, 0], [1, 0]]))


@pytest.mark.torch
def test_bad_input_names_its_cause():
    x = np.zeros((2, 2, 3), "float32")
    y_pred = kv.layers.CRF(3, forbidden=[(0, 2)])(x, valid_length=[2, 2])
    for tags, given, match in [
        ([[0, 0], [1, 3]], y_pred, "row 1 step 1 is 3 but the tags are whole numbers from 0 to 2"),
        ([[0, 0.5], [1, 1]], y_pred, "row 0 step 1 is 0.5"),
        ([[0, 0], [0, 2]], y_pred, "row 1 has a path of tags that the CRF forbids"),
        (x, y_pred, "one integer tag for each step"),
        ([[0, 0], [0, 0]], kv.layers.SequenceMask()(y_pred, [2, 2]), "output of a `kv.layers.CRF`"),
    ]:
        with pytest.raises(ValueError, match=match):
            kv.losses.CRF()(np.array(tags), given)
    with pytest.raises(ValueError, match=r"best path.*kv\.losses\.CRF"):
        kv.losses.Masked("crossentropy")(np.zeros((2, 2)), y_pred)
    for forbidden in ([(0, 3)], [(None, None)], [0, 1], [("O", "I")]):
        with pytest.raises(ValueError, match="`forbidden` must hold pairs"):
            kv.layers.CRF(3, forbidden=forbidden)
    with pytest.raises(ValueError, match=r"\(batch, time, 2\)"):
        kv.layers.CRF(2, use_kernel=False)(x)
    with pytest.raises(ValueError, match=r"`transitions` must have shape \(3, 3\)"):
        kv.decoding.viterbi(x, np.zeros((2, 2)))
    with pytest.raises(TypeError, match="`transitions` is a variable"):
        kv.decoding.viterbi(keras.Input((None, 3)), keras.Variable(np.zeros((3, 3))))


@pytest.mark.tensorflow
def test_bad_tags_show_under_xla():
    layer = kv.layers.CRF(3, forbidden=[(0, 2)], use_kernel=False)
    layer.build((None, None, 3))

    def losses(tags):
        return kv.losses.CRF(None)(tags, layer(ops.zeros((3, 2, 3)), valid_length=[2, 2, 2]))

    found = host(xla.jit(losses)(ops.array([[0, 3], [0, 2], [0, 0]])))
    np.testing.assert_allclose(found, [np.nan, np.inf, np.log(8)], 1e-6)

    def slope(x, weights):
        def loss(x):
            return (kv.losses.CRF()(np.zeros((1, 2)), layer(x, valid_length=[2]), weights),) * 2

        return native.differentiate(loss, x, [])[:2]

    value, slope = host(xla.jit(slope)(ops.zeros((1, 2, 3)), ops.array([[1.0, 2.0]])))
    assert np.isnan(value)
    assert not slope.any()


def test_a_model_without_a_mask_raises():
    y_pred = kv.layers.CRF(2, use_kernel=False, output_mode="tags")(np.zeros((1, 3, 2)))
    with pytest.raises(ValueError, match="have no mask"):
        kv.losses.CRF()(np.zeros((1, 3)), y_pred)


@pytest.mark.parametrize("names", [["O", "B-a", "I-a", "B-b", "I-b"], ["B", "I", "E", "S", "O"]])
def test_bio_forbids_exactly_the_rows_that_are_not_well_formed(names):
    pattern = "(O|S|BI*E)*" if "E" in names else "(O|Ba(Ia)*|Bb(Ib)*)*"
    forbidden = set(kv.decoding.bio_forbidden(names))
    for row in itertools.product(range(5), repeat=3):
        text = "".join(names[tag] for tag in row).replace("-", "")
        allowed = forbidden.isdisjoint(itertools.pairwise((None, *row, None)))
        assert allowed == bool(re.fullmatch(pattern, text))
    with pytest.raises(ValueError, match="Received 'NOUN'"):
        kv.decoding.bio_forbidden(["O", "NOUN"])


def test_the_functions_take_symbolic_tensors(tmp_path):
    scores, tags, transitions, mask = case(MASKS["right"])
    x, y, n = (
        keras.Input((None, 3)),
        keras.Input((None,), dtype="int32"),
        keras.Input((), dtype="int32"),
    )
    outputs = (
        kv.ops.crf_log_likelihood(x, y, transitions, n),
        kv.decoding.viterbi(x, transitions, n).tokens,
    )
    keras.Model((x, y, n), outputs).save(tmp_path / "model.keras")
    data = tuple(kv.unpad(each, mask.sum(1)) for each in (scores, tags))
    found, best = kv.predict(keras.saving.load_model(tmp_path / "model.keras"), data, verbose=0)
    paths = [Paths(row, transitions) for row in data[0]]
    assert_close(found, np.array([p.of(own) for p, own in zip(paths, data[1], strict=True)]))
    assert [row.tolist() for row in best] == [p.best.tolist() for p in paths]


@pytest.mark.slow
def test_convert_and_the_leak_check_take_a_crf():
    crf = kv.layers.CRF(3, output_mode="marginals")
    stock = keras.Sequential(
        [keras.Input((None, 3)), keras.layers.Conv1D(2, 3, padding="same"), crf]
    )
    randomize(stock)
    rows = sequences([4, 1, 2])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kv.PaddingWarning)
        with pytest.raises(AssertionError, match="Padding changes"):
            kv.testing.assert_padding_invariant(stock, rows)
    copy = kv.convert(stock)
    kv.testing.assert_padding_invariant(copy, rows)
    assert_close(kv.predict(copy, rows, verbose=0), [host(stock(row[None]))[0] for row in rows])


@pytest.mark.slow
def test_convert_leaves_a_crf_outside_skip_padding():
    wide = keras.layers.Conv1D(256, 5, padding="same")
    stock = keras.Sequential([keras.Input((None, 32)), wide, kv.layers.CRF(3)])
    copy, rows = kv.convert(stock, skip_padding=True), sequences([3, 1], 32)
    assert isinstance(copy.layers[-2], kv.layers.SkipPadding)
    kernel, bias, transitions, *_ = stock.layers[-1].get_weights()
    expected = [-Paths(host(wide(x[None]))[0] @ kernel + bias, transitions).of(0) for x in rows]
    assert_close(kv.losses.CRF(None)(np.zeros((2, 3)), copy(kv.pad(rows))), expected, 1e-4)
