"""`generate` gives the tokens of the stock model, called on each growing row alone."""

import causal_models as models
import keras
import numpy as np
import pytest
from causal_models import MODELS, never_zero, uncached
from helpers import host, marked, randomize
from keras import layers as stock

import keras_varlen as kv
from keras_varlen.decoding import generate
from keras_varlen.decoding._loop import Loop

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
        ([[1]], {"end_id": 4}, "4 ids"),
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
    with pytest.raises(ValueError, match="NaN for prompt 0"):
        generate(constant([0.5, np.nan, 0.2, 0.3]), [[1]], max_new_tokens=2)
    strided = models.chain(models.embedding(), kv.layers.Conv1D(2, 2))
    with pytest.raises(ValueError, match="one output for each token"):
        generate(strided, [[1, 2]], max_new_tokens=2)
