"""Streams with a cache give what the stock model gives on each whole row alone."""

import causal_models as models
import keras
import numpy as np
import pytest
from causal_models import MODELS, ROWS, on_row, streamed
from helpers import BACKEND, assert_close, host, marked
from keras import layers as stock
from keras import ops

import keras_varlen as kv

SOURCES = [[3, 1, 4, 1, 5], [9], [2, 6]]
CACHED = [name for name in MODELS if not name.startswith(("recurrent", "last", "conv"))]


@pytest.mark.parametrize(
    "name", marked(CACHED, jax=["subclass", "fixed width"], torch=CACHED, oldest=["blocks"])
)
def test_chunks_equal_whole_rows(name):
    model = MODELS[name]()
    found, _ = streamed(kv.stream(model, max_length=9))
    assert_close(found, [on_row(model, row) for row in ROWS], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["blocks", "mask input", "grouped"])
def test_a_converted_model_streams(name):
    model = MODELS[name]()
    found, _ = streamed(kv.stream(kv.convert(model), max_length=12))
    assert_close(found, [on_row(model, row) for row in ROWS], 1e-4)


def with_sources(x, lengths):
    source, source_length = kv.pad(SOURCES, 5, dtype="int32")
    return {"source": source, "target": x}, {"source": source_length, "target": lengths}


@pytest.mark.torch
@pytest.mark.parametrize("in_block", [False, True])
def test_attention_to_a_memory(in_block):
    model = models.translator(in_block)
    axes = {"source": "s", "target": "u"} if in_block else None
    found, _ = streamed(kv.stream(model, axes, max_length=9), with_sources)
    expected = [on_row(model, row, source=own) for row, own in zip(ROWS, SOURCES, strict=True)]
    assert_close(found, expected, 1e-4)


def test_a_memory_that_leaks_is_refused():
    source, target = models.ids("source"), models.ids("target")
    attention = stock.MultiHeadAttention(1, 2, name="cross")
    y = attention(models.embedding()(target), models.embedding()(source))
    with pytest.raises(ValueError, match=r"padding of its memory.*'cross'"):
        kv.stream(keras.Model([source, target], y))


def test_grouped_heads_keep_each_key_once():
    state = kv.stream(MODELS["grouped"](), max_length=9).initial_state(3)
    assert [tuple(x.shape) for x in state.values() if len(x.shape) > 1] == [(3, 9, 2, 2)] * 2


@pytest.mark.portable
def test_a_row_past_max_length_never_gives_a_number():
    model = MODELS["attention"]()
    stream, x = kv.stream(model, max_length=3), np.ones((2, 4), "int32")
    if BACKEND != "jax":
        with pytest.raises(Exception, match="max_length=3"):
            stream.step(x, stream.initial_state(2), [2, 4])
    if BACKEND == "torch":
        return
    step = stream.step
    if BACKEND == "tensorflow":
        step = pytest.importorskip("tensorflow").function(step, jit_compile=True, autograph=False)
    y = host(step(x, stream.initial_state(2), np.int32([2, 4]))[0])
    assert np.isnan(y).any(axis=2).tolist() == [[False] * 4, [False] * 3 + [True]]
    assert_close(y[1, :3], on_row(model, [1, 1, 1]))


def test_a_reset_row_starts_again_with_the_weights_of_now():
    model = MODELS["blocks"]()
    stream = kv.stream(model, max_length=9)
    state = stream.reset(streamed(stream)[1], [0, 1, 2])
    model.set_weights([weight / 2 for weight in model.get_weights()])
    assert_close(streamed(stream, state=state)[0], [on_row(model, row) for row in ROWS], 1e-4)


class Biased(stock.MultiHeadAttention):
    def _masked_softmax(self, scores, attention_mask=None):
        bias = ops.arange(ops.shape(scores)[-1], dtype="float32")
        return super()._masked_softmax(scores + bias, attention_mask)


class Relative(keras.Layer):
    def call(self, x):
        return x + 1 / ops.cast(ops.shape(x)[1], "float32")


class Unmasked(models.Block):
    def call(self, x):
        return self.attention(x, x)


@pytest.mark.parametrize(
    ("make", "max_length", "words"),
    [
        (lambda: models.chain(models.embedding(), models.Block(name="b")), None, "`max_length`"),
        (lambda: models.chain(models.Positions(name="p")), 41, "'p'.* not take 41 steps"),
        (lambda: models.chain(models.embedding(), models.Block(2, 1, name="b")), 9, "'b'.* ahead"),
        (lambda: models.chain(models.embedding(), models.Block(2, -1)), 9, "none and so all"),
        (lambda: models.chain(models.embedding(), Unmasked(name="b")), 9, "ahead.* inside 'b'"),
        (lambda: models.attending(Biased(2, 4, name="b")), 9, "'b'.* its own kind"),
        (lambda: models.chain(models.embedding(), Relative(name="r")), 9, "'r'.* width"),
        (lambda: models.chain(models.embedding(), models.Block(2)), 2**14 + 1, "limit is 16,384"),
    ],
    ids=["no max_length", "table", "mask", "strict", "not causal", "own scores", "width", "limit"],
)
def test_what_cannot_stream_is_named(make, max_length, words):
    with pytest.raises(ValueError, match=words):
        kv.stream(make(), max_length=max_length)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["saved_model", "onnx", "litert"])
def test_a_stream_with_a_cache_exports(format, tmp_path):
    """`export` raises unless the artefact's chunks equal the model's rows alone."""
    model, path = models.translator(), tmp_path / "stream"
    examples = {"source": SOURCES, "target": ROWS}
    kv.export(kv.stream(model, max_length=14), path, examples=examples, format=format)
    if format == "saved_model":
        live = pytest.importorskip("tensorflow").saved_model.load(path)
        state, source = live.initial_state(1), np.int32([SOURCES[0]])
        for token in ROWS[0]:
            results = live.step(source, np.int32([[token]]), state, np.int32([5]), np.int32([1]))
            state = {name: results[name] for name in state}
        assert_close(results["output_0"][0, 0], on_row(model, ROWS[0], source=SOURCES[0])[-1], 1e-4)
    assert path.exists()
