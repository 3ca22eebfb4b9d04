"""Attention by hand streams, generates and exports, and computes each step once."""

import math

import causal_models as models
import keras
import numpy as np
import pytest
from causal_models import IDS, ROWS, UNITS, on_row, streamed, uncached
from helpers import assert_close, marked, randomize
from keras import layers as stock
from keras import ops

import keras_varlen as kv
from keras_varlen._keras import hooks

PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6]]


def heads_first(*parts):
    return [ops.transpose(x, (0, 2, 1, 3)) for x in parts]


def distances(x):
    steps = ops.arange(ops.shape(x)[1])
    return steps[:, None] - steps


def with_tril(layer, q, k, v):
    width, (q, k, v) = ops.shape(q)[1], heads_first(q, k, v)
    scores = q @ ops.swapaxes(k, 2, 3) / math.sqrt(UNITS)
    scores = ops.where(ops.tril(ops.ones((width, width))) > 0, scores, -1e9)
    return heads_first(ops.softmax(scores) @ v)[0]


def with_addition(layer, q, k, v):
    """On torch, it writes into its tensors."""
    k *= 2
    scores = ops.einsum("bqhd,bkhd->bhqk", q, k)
    scores += ops.cast(distances(q) < 0, "float32") * -1e9
    return ops.einsum("bhqk,bkhd->bqhd", ops.softmax(scores), v)


def with_softmax_layer(layer, q, k, v):
    near = (distances(q) >= 0) & (distances(q) < 3)
    scores = ops.einsum("bqhd,bkhd->bhqk", q, k) - ops.cast(distances(q), "float32") / 4
    return ops.einsum("bhqk,bkhd->bqhd", layer.softmax(scores, mask=near[None, None]), v)


def with_one_function(layer, q, k, v):
    return ops.dot_product_attention(q, k, v, is_causal=True)


def with_ones_like(layer, q, k, v):
    scores = ops.einsum("bqhd,bkhd->bhqk", q, k)
    scores = ops.where(ops.tril(ops.ones_like(scores)) > 0, scores, -1e9)
    return ops.einsum("bhqk,bkhd->bqhd", ops.softmax(scores), v)


def unmasked(layer, q, k, v):
    return ops.dot_product_attention(q, k, v)


class Block(keras.Layer):
    def __init__(self, attend, **kwargs):
        super().__init__(**kwargs)
        self.attend, self.softmax, self.norm = attend, stock.Softmax(), stock.LayerNormalization()
        self.projections = [
            stock.EinsumDense("btd,dhe->bthe", (None, 2, 4), bias_axes="he") for _ in "qkv"
        ]
        self.out = stock.EinsumDense("bthe,hed->btd", (None, UNITS))
        self.up, self.down = stock.Dense(20, "gelu"), self.add_weight((20, UNITS))

    def call(self, x):
        h = self.norm(x)
        x = x + self.out(self.attend(self, *(each(h) for each in self.projections)))
        return x + ops.matmul(self.up(x), self.down)

    def get_config(self):
        return {"attend": self.attend, "name": self.name}


class Gpt(keras.Model):
    """One `call` holds its positions, its blocks and its tied head."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = models.embedding(), stock.Embedding(models.TABLE, UNITS)
        self.blocks = [Block(with_tril), Block(with_tril)]

    def call(self, ids):
        x = self.tokens(ids) + self.places(ops.arange(ops.shape(ids)[1]))
        for block in self.blocks:
            x = block(x)
        return x @ ops.transpose(self.tokens.embeddings)


class WithPadding(Block):
    def call(self, x, mask=None):
        q, k, v = (each(x) for each in self.projections)
        allowed = ops.logical_and(distances(x) >= 0, mask[:, None, None])
        weights = self.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k), mask=allowed)
        return x + self.out(ops.einsum("bhqk,bkhd->bqhd", weights, v))


def in_the_graph():
    ids = models.ids()
    x = models.embedding()(ids)
    scores = ops.einsum("bqd,bkd->bqk", stock.Dense(4)(x), stock.Dense(4)(x))
    scores = ops.where(ops.tril(ops.ones_like(scores)) > 0, scores, -1e9)
    return models.ready(keras.Model(ids, stock.Dense(IDS)(x + ops.softmax(scores) @ x)))


def of_blocks(attend):
    return lambda: models.chain(models.Positions(), Block(attend), Block(attend))


MODELS = {
    "gpt": lambda: models.ready(Gpt()),
    "addition": of_blocks(with_addition),
    "softmax layer": of_blocks(with_softmax_layer),
    "one function": of_blocks(with_one_function),
    "ones like": of_blocks(with_ones_like),
    "padding": lambda: models.chain(models.embedding(mask_zero=True), WithPadding(None)),
    "in the graph": in_the_graph,
}


@pytest.mark.parametrize(
    "name", marked(MODELS, jax=["gpt", "one function"], torch=MODELS, oldest=["gpt"])
)
def test_chunks_equal_whole_rows(name):
    model = MODELS[name]()
    found, _ = streamed(kv.stream(model, max_length=10))
    assert_close(found, [on_row(model, row) for row in ROWS], 1e-4)


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize(
    "name", marked(["gpt", "addition"], jax=["gpt"], torch=["gpt", "addition"])
)
def test_greedy_tokens_are_those_of_each_prompt_alone(name, is_converted):
    model = MODELS[name]()
    randomize(model, 1.5)
    expected = [uncached(model, prompt, 6) for prompt in PROMPTS]
    assert len({token for row in expected for token in row}) > 1
    found = kv.decoding.generate(
        kv.convert(model) if is_converted else model, PROMPTS, max_new_tokens=6
    )
    assert [row.tolist() for row in found] == expected


@pytest.mark.parametrize("name", marked(list(MODELS)[:4], jax=["gpt"], torch=list(MODELS)[:4]))
def test_it_keeps_only_keys_and_values_and_multiplies_only_the_chunk(name, monkeypatch):
    stream = kv.stream(MODELS[name](), max_length=10)
    state = stream.initial_state(3)
    assert [tuple(x.shape) for x in state.values() if len(x.shape) > 1] == [(3, 10, 2, 4)] * 4
    shapes, multiplying = [], hooks.multiplying

    def spying(tensor_class, watcher):
        def spy(name, call, /, *args, **kwargs):
            def noted(*args, **kwargs):
                shapes.append(tuple((y := call(*args, **kwargs)).shape))
                return y

            noted.__wrapped__ = call
            return watcher(name, noted, *args, **kwargs)

        return multiplying(tensor_class, spy)

    monkeypatch.setattr(hooks, "multiplying", spying)
    stream.step(np.ones((3, 5), "int32"), state)
    assert len(shapes) >= 2
    assert all(shape[1:].count(10) <= 1 and (5 in shape or None in shape[1:]) for shape in shapes)


class Noting(stock.Dense):
    """It hands out a result on the side."""

    def call(self, x):
        self.side = ops.tanh(x)
        return super().call(x)


class OnTheSide(keras.Layer):
    def __init__(self):
        super().__init__()
        self.inner = Noting(UNITS)

    def call(self, x):
        return self.inner(x) + ops.cumsum(self.inner.side, axis=1) + self.places(x)

    def places(self, x):
        return ops.arange(ops.shape(x)[1], dtype="float32")[:, None]


class Undone(OnTheSide):
    """The sum that is needed at earlier steps reads a later one."""

    def call(self, x):
        ahead = self.inner(ops.pad(x, [(0, 0), (0, 1), (0, 0)])[:, 1:])
        return ops.pad(ahead, [(0, 0), (2, 0), (0, 0)])[:, :-2] + self.places(x)


@pytest.mark.torch
@pytest.mark.parametrize("kind", [OnTheSide, Undone])
def test_inner_calls_that_may_not_take_the_chunk_alone(kind):
    model = models.chain(models.embedding(), kind())
    found, _ = streamed(kv.stream(model, max_length=10))
    assert_close(found, [on_row(model, row) for row in ROWS], 1e-4)


def test_attention_that_is_not_causal_is_named_among_blocks_that_are():
    blocks = Block(with_tril), Block(with_tril), Block(unmasked, name="open")
    with pytest.raises(ValueError, match=r"looks ahead.*'open'|'open'.*looks ahead"):
        kv.stream(models.chain(models.embedding(), *blocks), max_length=9)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["saved_model", "onnx", "litert"])
def test_the_model_and_its_stream_export(format, tmp_path):
    """`export` raises unless the artefact's results equal the model's on rows alone."""
    model = MODELS["gpt"]()
    for name, each in (("model", model), ("stream", kv.stream(model, max_length=14))):
        kv.export(each, tmp_path / name, examples=ROWS, format=format)
        assert (tmp_path / name).exists()
