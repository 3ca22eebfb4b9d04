"""`generate` gives the tokens of the stock model, called on each growing row alone."""

import causal_models as models
import keras
import numpy as np
import pytest
from causal_models import MODELS, never_zero, on_row, uncached
from helpers import host, marked, randomize
from keras import layers as stock

import keras_varlen as kv
from keras_varlen.decoding import generate
from keras_varlen.decoding._search import Loop

PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6]]


def lists(rows):
    return [row.tolist() for row in rows]


NAMES = [
    "ours",
    "blocks",
    "subclass",
    "mask input",
    "recurrent",
    "last step",
    "last index",
    "convolutional",
]


@pytest.mark.parametrize("name", marked(NAMES, jax=["ours"], torch=NAMES, oldest=["ours"]))
def test_greedy_tokens_are_those_of_each_prompt_alone(name):
    model = never_zero(MODELS[name]())
    expected = [uncached(model, prompt, 6) for prompt in PROMPTS]
    assert len({token for row in expected for token in row}) > 1
    assert lists(generate(model, PROMPTS, max_new_tokens=6)) == expected
    end_id = expected[0][2]
    ended = [row[: row.index(end_id) + 1] if end_id in row else row for row in expected]
    assert lists(generate(model, PROMPTS, max_new_tokens=6, end_id=end_id)) == ended


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["layers", "block", "recurrent"])
def test_a_translator(kind):
    model = (
        models.recurrent_translator() if kind == "recurrent" else models.translator(kind == "block")
    )
    model, starts = never_zero(model), [[1], [1], [1, 7]]
    expected = [uncached(model, own, 5, source=x) for x, own in zip(PROMPTS, starts, strict=True)]
    assert expected != [uncached(model, own, 5, source=PROMPTS[0]) for own in starts]
    found = generate(model, {"source": PROMPTS, "target": starts}, max_new_tokens=5)
    assert lists(found) == expected


def on_chunks(more=lambda x, resets: x, flags=lambda resets: resets):
    ids, n = keras.Input((None,), 2, "int32"), keras.Input((), 2, "int32")
    resets = keras.Input((None,), 2, "bool")
    x = kv.layers.Embedding(models.IDS, 4)(kv.layers.SequenceMask()(ids, n))
    for _ in range(2):
        x = kv.layers.GRU(8, return_sequences=True, stateful=True)(x, resets=flags(resets))
    return keras.Model((resets, ids, n), stock.Dense(models.IDS)(more(x, resets)))


@pytest.mark.torch
def test_a_model_for_chunks_needs_no_resets():
    layers = [stock.GRU(8, return_sequences=True) for _ in range(2)]
    layers = [stock.Embedding(models.IDS, 4), *layers, stock.Dense(models.IDS)]
    twin, model = keras.Sequential([models.ids(), *layers]), on_chunks()
    rng = np.random.default_rng(0)
    twin.set_weights([rng.normal(size=w.shape) for w in twin.weights])
    model.set_weights(twin.get_weights())
    expected = [uncached(twin, prompt, 5) for prompt in PROMPTS]
    assert len({token for row in expected for token in row}) > 1
    assert lists(generate(model, PROMPTS, max_new_tokens=5)) == expected
    with pytest.raises(ValueError, match="no `resets`"):
        generate(model, ([[False, True]], [[1, 2]]), max_new_tokens=5)
    model = on_chunks(lambda x, resets: x + stock.Embedding(2, 8)(resets))
    with pytest.raises(ValueError, match="not just the `resets`"):
        generate(model, PROMPTS, max_new_tokens=5)
    model = on_chunks(flags=keras.ops.logical_not)
    with pytest.raises(ValueError, match="takes data for the inputs"):
        generate(model, PROMPTS, max_new_tokens=5)
    with pytest.raises(ValueError, match="must reach its layers unchanged"):
        generate(model, ([[True, True]], [[1, 2]]), max_new_tokens=5)


def searched(model, prompt, count, width, ends, **others):
    """A beam search that calls the model on each whole hypothesis."""
    beams = [(0.0, [])]
    for _ in range(count):
        found = [beam for beam in beams if set(beam[1]) & set(ends)]
        for score, row in (beam for beam in beams if not set(beam[1]) & set(ends)):
            y = np.atleast_2d(on_row(model, prompt + row, **others))[-1].astype("float64")
            p = y if np.isclose(y.sum(), 1) else np.exp(y) / np.exp(y).sum()
            found += [(score + np.log(own), [*row, token]) for token, own in enumerate(p)]
        beams = sorted(found, reverse=True)[:width]
    return beams[0][1]


BEAMS = ["ours", "recurrent", "convolutional", "probabilities", "translator"]


@pytest.mark.slow
@pytest.mark.parametrize("name", marked(BEAMS, jax=["convolutional"], torch=BEAMS[:3]))
def test_a_beam_search_is_that_of_each_prompt_alone(name):
    build = {"translator": models.translator, "probabilities": MODELS["last step"]}
    model = (MODELS | build)[name]()
    ids = np.random.default_rng(0).integers(1, models.IDS, (32, 6))
    y = host(model({"source": ids[::-1].copy(), "target": ids} if name == "translator" else ids))
    bias = model.weights[-1]  # Without a favourite token, the best beam often changes.
    bias.assign(bias.numpy() - y.reshape(-1, models.IDS).mean(axis=0))
    never_zero(model)
    if name == "probabilities":
        model = keras.Sequential([models.ids(), model, stock.Softmax()])
    prompts, others = PROMPTS, [{}] * 3
    if name == "translator":
        prompts, others = {"source": PROMPTS[::-1], "target": PROMPTS}, PROMPTS[::-1]
        others = [{"source": x} for x in others]

    def expected(width, ends):
        pairs = zip(PROMPTS, others, strict=True)
        return [searched(model, prompt, 4, width, ends, **own) for prompt, own in pairs]

    rows = expected(3, [])
    assert rows != expected(1, []) or name == "translator"
    assert lists(generate(model, prompts, max_new_tokens=4, beam_width=3)) == rows
    ends = [rows[0][2], rows[1][3]]
    for width in (1, 3) if name == "convolutional" else ():
        found = generate(model, prompts, max_new_tokens=4, beam_width=width, end_id=ends)
        assert lists(found) == expected(width, ends)


def sampled(model, prompt, count, seed):
    """The Gumbel trick, with the noise that `generate` derives from a seed."""

    def hashed(x):
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        return x ^ x >> 16

    row, ids = list(prompt), hashed(np.arange(models.IDS, dtype="uint32"))
    for key in np.random.default_rng(seed).integers(2**31, size=count).astype("uint32"):
        uniform = ((hashed(key ^ ids) >> 9) + 0.5) / 2**23
        row.append(int(np.argmax(on_row(model, row)[-1] / 2 - np.log(-np.log(uniform)))))
    return row[len(prompt) :]


@pytest.mark.portable
def test_a_row_with_its_own_seed_does_not_depend_on_its_batch(monkeypatch):
    model, options = MODELS["convolutional"](), {"max_new_tokens": 8, "temperature": 2.0}
    rows = [sampled(model, prompt, 8, seed) for seed, prompt in enumerate(PROMPTS)]
    for seed in ([1], np.int64(1), keras.ops.convert_to_tensor([1])):
        assert lists(generate(model, PROMPTS[1:2], seed=seed, **options)) == rows[1:2]
    assert lists(generate(model, PROMPTS, seed=np.arange(3), **options)) == rows
    if keras.backend.backend() != "torch":
        monkeypatch.setattr(Loop, "run", None)  # A new trace would fail.
    found = generate(model, [*PROMPTS[::-1], [1] * 9], seed=[2, 1, 0, 2**70], **options)
    assert lists(found)[:3] == rows[::-1]


def test_rows_reach_the_end_of_a_table_and_no_further():
    model = MODELS["attention"]()
    row = generate(model, [[1] * 36], max_new_tokens=5)[0]
    assert row.tolist() == uncached(model, [1] * 36, 5)
    with pytest.raises(ValueError, match="not take 41 steps"):
        generate(model, [[1] * 36], max_new_tokens=6)


def test_padding_in_a_prompt_is_skipped():
    model = never_zero(MODELS["blocks"]())
    expected = [uncached(model, prompt, 3) for prompt in PROMPTS]
    for side in ("pre", "post"):
        padded = keras.utils.pad_sequences(PROMPTS, padding=side)
        assert lists(generate(model, padded, max_new_tokens=3)) == expected


def test_a_copy_reads_a_masked_id_inside_a_row_as_the_original_does():
    model = models.chain(models.embedding(mask_zero=True), stock.Conv1D(8, 3, padding="causal"))
    randomize(model, 1.5)
    prompts = [[5, 0, 2], [3, 0, 0, 1], [7, 4, 0, 9]]
    expected = [uncached(model, prompt, 4) for prompt in prompts]
    assert expected != [uncached(model, list(filter(None, prompt)), 4) for prompt in prompts]
    assert lists(generate(kv.convert(model), prompts, max_new_tokens=4)) == expected
    with pytest.raises(ValueError, match=r"Row 0 has the masked id 0.*kv\.convert"):
        generate(model, prompts, max_new_tokens=4)
    with pytest.raises(ValueError, match="a beam has the masked id 0"):
        generate(model, [[5]], max_new_tokens=2, beam_width=models.IDS)


def test_a_step_that_is_masked_by_its_vector_is_not_silently_skipped():
    table, window = models.embedding(), stock.Conv1D(8, 3, padding="causal", name="window")
    model = never_zero(models.chain(table, stock.Masking(), window))
    table.embeddings.assign(table.embeddings.numpy() * (np.arange(models.IDS) != 3)[:, None])
    assert lists(generate(model, [[5, 1, 2]], max_new_tokens=2)) == [uncached(model, [5, 1, 2], 2)]
    with pytest.raises(ValueError, match="a step that the model masks and 'window' may read"):
        generate(model, [[5, 3, 2]], max_new_tokens=2)


def constant(p, activation=None):
    head = stock.Dense(4, activation, kernel_initializer="zeros")
    model = keras.Sequential([models.ids(), stock.Embedding(4, 1), head])
    head.bias.assign(np.log(p).astype("float32") + 3)
    return model


@pytest.mark.parametrize(
    ("activation", "options", "expected"),
    [
        pytest.param(None, {}, [0.1, 0.4, 0.2, 0.3], marks=pytest.mark.portable),
        ("softmax", {"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        (None, {"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        pytest.param(None, {"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9], marks=pytest.mark.portable),
        (None, {"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_samples_have_the_models_probabilities(activation, options, expected):
    model = constant([0.1, 0.4, 0.2, 0.3], activation)
    options = {"temperature": 1.0, "max_new_tokens": 125, **options}
    first, again, other = (
        np.array(generate(model, [[1]] * 64, seed=n, **options)) for n in (0, 0, 1)
    )
    shares = np.bincount(first.ravel(), minlength=4) / first.size
    np.testing.assert_allclose(shares, expected, atol=0.02)  # 3.6 standard deviations
    assert ((shares == 0) == (np.array(expected) == 0)).all()
    assert (first == again).all()
    # Neither seeds, nor rows, nor steps share their noise.
    for a, b in ((first, other), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert np.mean(a == b) == pytest.approx(np.sum(np.square(expected)), abs=0.03)


@pytest.mark.portable
def test_the_loop_stops_when_all_rows_have_ended():
    def step(number, last, state):  # Each row counts up from its first token.
        return keras.ops.one_hot(last + 1, 9), state

    beams = Loop(1, 6, end_id=4).run(step, keras.ops.convert_to_tensor([1, 3], "int32"), [], 6)
    assert host(beams.lengths).tolist() == [[3], [1]]
    assert host(beams.tokens)[0, 0].tolist() == [2, 3, 4, 0, 0, 0]  # A further step would add a 4.


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        ([[1], []], {}, "Prompt 1 has no token"),
        ([[1], [2, 4]], {}, "Prompt 1 has the id 4"),
        ([[1]], {"end_id": [1, 4]}, "4 ids"),
        ([[1]], {"seed": [1, 2]}, "2 seeds, for 1 prompts"),
        ([[1]], {"seed": [-1]}, "`seed` must be at least 0"),
        ([[1]], {"beam_width": 0}, "`beam_width` must"),
        ([[1]], {"beam_width": 2, "temperature": 1}, "does not sample"),
        ([[1]], {"top_k": 2}, "`temperature` above 0"),
        ([[1]], {"temperature": -1}, "`temperature` must"),
        ([[1]], {"temperature": 1, "top_p": 0}, "`top_p` must"),
        ([[1]], {"max_new_tokens": 10**12}, "limit"),
    ],
)
def test_bad_arguments(prompts, options, words):
    with pytest.raises(ValueError, match=words):
        generate(constant([0.25] * 4), prompts, **{"max_new_tokens": 2, **options})


def test_a_model_that_cannot_stream_or_gives_nan_is_named():
    both = stock.Bidirectional(stock.GRU(2, return_sequences=True), name="both")
    with pytest.raises(ValueError, match=r"'both' \(Bidirectional\) looks ahead"):
        generate(models.chain(models.embedding(), both), [[1]], max_new_tokens=2)
    for nan, width in ((np.nan, 1), (-np.nan, 2)):
        with pytest.raises(ValueError, match="NaN for prompt 0"):
            generate(constant([0.5, nan, 0.2, 0.3]), [[1]], max_new_tokens=2, beam_width=width)
    strided = models.chain(models.embedding(), kv.layers.Conv1D(2, 2))
    with pytest.raises(ValueError, match="one output for each token"):
        generate(strided, [[1, 2]], max_new_tokens=2)
