"""Searches, against teacher forcing of every possible hypothesis."""

import itertools

import keras
import numpy as np
import pytest
from helpers import SumCell, assert_close, host, mask_of, randomize, sequences
from keras import ops
from keras.layers import Dense, GRUCell, LSTMCell

import keras_varlen as kv
from keras_varlen import cells, layers
from keras_varlen.decoding import Decoder, beam_search, greedy

END, SIZE = 2, 3
SOURCES = sequences([4, 1, 6, 0, 3], features=5)


def make_decoder(cell=None, size=SIZE):
    cell = cell or cells.AttentionCell(LSTMCell(4), score="additive", return_alignments=True)
    decoder = Decoder(layers.Embedding(size + 1, 3), cell, Dense(size), start_id=size, end_id=END)
    decoder.build((None, None), (None, None, 5))
    randomize(decoder, 1.0)
    return decoder


def log_probabilities(decoder, hypotheses, source):
    tokens, n = kv.pad(hypotheses)
    logits = decoder(tokens, np.repeat(source[None], len(n), axis=0), valid_length=n)
    chosen = np.take_along_axis(host(ops.log_softmax(logits)), tokens[..., None], 2)[..., 0]
    return np.array([row.sum() for row in kv.unpad(chosen, n)])


@pytest.mark.torch
def test_teacher_forcing_feeds_the_start_and_then_each_token():
    embedding = layers.Embedding(10, 1, weights=[np.arange(10.0)[:, None]], padding_id=0)
    head = Dense(3, kernel_initializer="ones")
    decoder = Decoder(keras.Sequential([embedding]), SumCell(), head, start_id=9, end_id=1)
    logits = decoder(np.array([[2, 2, 1, 0], [0, 2, 0, 1]]), initial_state=np.array([[0.0], [100]]))
    assert_close(logits[..., 0], [[9, 11, 13, 0], [0, 109, 0, 111]])
    assert mask_of(logits).tolist() == [[1, 1, 1, 0], [0, 1, 0, 1]]
    for shape in ((0, 2), (2, 0)):
        assert tuple(decoder(np.ones(shape, "int32")).shape) == (*shape, 3)


@pytest.mark.torch
@pytest.mark.oldest
def test_greedy_takes_the_likeliest_token_and_equals_a_beam_of_one():
    decoder, (memory, n) = make_decoder(), kv.pad(SOURCES, np.nan)
    result = greedy(decoder, memory, n, max_length=5)
    tokens, lengths, scores = host(result)
    assert len(set(lengths)) > 1
    assert mask_of(result.tokens).sum(1).tolist() == lengths.tolist()
    for row, source in enumerate(SOURCES):
        found = []
        while len(found) < 5 and END not in found:
            options = log_probabilities(decoder, [[*found, t] for t in range(SIZE)], source)
            found.append(options.argmax())
        assert tokens[row].tolist() == found + [0] * (5 - len(found))
        assert_close((lengths[row], scores[row]), (len(found), options.max()))
    beam = host(beam_search(decoder, memory, n, max_length=5, beam_width=1))
    assert_close([y[:, 0] for y in beam], [tokens, lengths, scores])


@pytest.mark.parametrize("penalty", [0.0, 1.5])
@pytest.mark.torch
def test_a_wide_beam_equals_exhaustive_search(penalty):
    stack = cells.StackedCell([GRUCell(4), cells.ResidualCell(cells.AttentionCell(GRUCell(4)))])
    decoder = make_decoder(stack)
    every = itertools.product(range(SIZE), repeat=4)
    every = sorted({h[: h.index(END) + 1] if END in h else h for h in every})
    options = {"max_length": 4, "beam_width": len(every) + 2, "length_penalty": penalty}
    tokens, lengths, scores = host(beam_search(decoder, *kv.pad(SOURCES, np.nan), **options))
    divisors = np.array([((5 + len(h)) / 6) ** penalty for h in every])
    for row, source in enumerate(SOURCES):
        expected = log_probabilities(decoder, list(map(list, every)), source) / divisors
        order = np.argsort(-expected)
        found = [tuple(h) for h in kv.unpad(tokens[row], lengths[row])]
        assert found == [every[i] for i in order] + [(), ()]
        assert_close(scores[row], np.append(expected[order], [-np.inf] * 2))


def test_source_padding_changes_nothing():
    decoder, options = make_decoder(size=6), {"max_length": 6, "beam_width": 3, "length_penalty": 1}
    alone = [host(beam_search(decoder, source[None], **options)) for source in SOURCES]
    expected = [np.concatenate(parts) for parts in zip(*alone, strict=True)]
    for side in ("right", "left"):
        memory = layers.SequenceMask(np.nan, side=side)(*kv.pad(SOURCES, max_length=9, side=side))
        assert_close(beam_search(decoder, memory, **options), expected)
    assert tuple(beam_search(decoder, memory[:0], **options).tokens.shape) == (0, 3, 6)


@pytest.mark.tensorflow
def test_it_stops_when_every_row_has_ended():
    class Counting(SumCell):
        def call(self, inputs, states):
            steps.append(1)
            return super().call(inputs, states)

    # The end becomes likeliest once the state, which grows by one a step, is above zero.
    steps, head = [], Dense(2, kernel_initializer=keras.initializers.Constant([[0, 9]]))
    embedding = layers.Embedding(2, 1, embeddings_initializer="ones")
    decoder = Decoder(embedding, Counting(), head, start_id=0, end_id=1)
    decoder.build((None, None))
    steps.clear()
    result = greedy(decoder, initial_state=np.array([[-2.5], [0]], "float32"), max_length=1000)
    assert (host(result.lengths).tolist(), len(steps)) == ([3, 1], 3)


def translator(search=beam_search, **options):
    """Two models that share their layers: one to train, and one to search."""
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    encoder = layers.GRU(24, return_sequences=True, return_state=True, engine="loop")
    memory, state = encoder(layers.Embedding(7, 8, mask_zero=True)(source))
    cell = cells.AttentionCell(GRUCell(24, dropout=0.05), return_alignments=True)
    decoder = Decoder(
        layers.Embedding(7, 8, mask_zero=True), cell, Dense(7), start_id=1, end_id=END
    )
    trainer = keras.Model((source, target), decoder(target, memory, state))
    found = search(decoder, memory, initial_state=state, max_length=6, **options)
    return trainer, keras.Model(source, found._asdict())


WORDS = [list(w) for n in (1, 2, 3) for w in itertools.product(range(3, 7), repeat=n)]


@pytest.mark.slow
def test_one_definition_learns_to_reverse_under_xla_and_is_saved(tmp_path):
    trainer, searcher = translator(greedy)
    answers = [[*word[::-1], END] for word in WORDS]
    loss = kv.losses.Masked(keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    jit = keras.backend.backend() != "torch"
    trainer.compile(keras.optimizers.Adam(0.02), loss, jit_compile=jit)
    targets = kv.pad(answers)[0]
    trainer.fit((kv.pad(WORDS)[0], targets), targets, batch_size=42, epochs=70, verbose=0)
    searcher.save(tmp_path / "model.keras")
    searcher = keras.saving.load_model(tmp_path / "model.keras")
    searcher.compile(jit_compile=jit)
    found = kv.predict(searcher, WORDS, max_shapes=1, verbose=0)
    assert [row.tolist() for row in found["tokens"]] == answers


def test_alignments():
    decoder, (memory, n) = make_decoder(), kv.pad(SOURCES, np.nan)
    tokens = np.zeros((5, 2), "int32")
    options = {"valid_length": [2, 1, 0, 2, 2], "memory_length": list(n)}
    _, alignments = decoder(tokens, memory, return_alignments=True, **options)
    assert_close(ops.sum(alignments, axis=2), [[1, 1], [1, 0], [0, 0], [0, 0], [1, 1]])
    assert_close(alignments[1, 0], [1, 0, 0, 0, 0, 0])


@pytest.mark.torch
def test_mixed_precision(policy):
    expected = host(greedy(make_decoder(), *kv.pad(SOURCES), max_length=1))
    policy("mixed_bfloat16")
    assert_close(greedy(make_decoder(), *kv.pad(SOURCES, np.nan), max_length=1), expected, 0.05)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_beam_search_exports(tmp_path_factory):
    from tests.tools.export.test_formats import served

    _, searcher = translator(beam_width=3, length_penalty=0.6)
    randomize(searcher)
    rows = [np.array(row, "int32") for row in ([3, 4, 5, 6, 3, 3, 4], [5], [6, 4])]
    searcher.compile(jit_compile=True)
    expected = searcher.predict(kv.pad(rows)[0], verbose=0)
    for format in ("saved_model", "onnx", "litert"):
        outputs = served(searcher, tmp_path_factory.mktemp(format), format, rows, 99, rows[2:])
        assert_close(outputs, expected, 1e-4)


def test_bad_input():
    def build(cell=None, head=None, size=4, end_id=1):
        parts = layers.Embedding(size, 2, mask_zero=True), cell or GRUCell(2), head or Dense(4)
        Decoder(*parts, start_id=0, end_id=end_id).build((None, None))

    decoder, memory = make_decoder(), np.ones((2, 3, 5), "float32")
    for call, message in [
        (lambda: build(head=Dense(4, "softmax")), "must give logits"),
        (lambda: build(end_id=4), "end_id=4"),
        (lambda: build(end_id=0), "masks end_id=0"),
        (lambda: build(size=3), "knows 3 ids"),
        (lambda: build(cells.AttentionCell(GRUCell(2))), "`memory` if and only if"),
        (lambda: build(cells.BidirectionalCell(GRUCell(2), GRUCell(2))), "bidirectional"),
        (lambda: greedy(decoder, max_length=3), "Pass a `memory`"),
        (lambda: greedy(decoder, memory, [4, 1], max_length=3), "row 0 is 4"),
        (lambda: greedy(decoder, memory, max_length=0), "max_length"),
        (lambda: greedy(decoder, memory, initial_state=memory, max_length=3), "initial_state"),
        (lambda: beam_search(decoder, memory, max_length=3, beam_width=0), "beam_width"),
        (lambda: decoder(np.ones((1, 2), "int32"), memory), "`memory` must match"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
