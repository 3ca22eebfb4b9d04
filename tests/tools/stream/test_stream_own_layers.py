"""Users' layers that compute from weights, keep tables or take masks, in each tool."""

import causal_models as models
import keras
import numpy as np
import pytest
from causal_models import IDS, ROWS, UNITS, on_row, streamed, uncached
from helpers import assert_close, host, marked, randomize
from keras import layers as stock
from keras import ops

import keras_varlen as kv

PROMPTS = [[3, 1, 4], [9]]


def generated(model):
    return [row.tolist() for row in kv.decoding.generate(model, PROMPTS, max_new_tokens=4)]


class Tied(keras.Model):
    def __init__(self, middle):
        super().__init__()
        self.tokens, self.middle = models.embedding(), middle

    def call(self, ids):
        return self.middle(self.tokens(ids)) @ ops.transpose(self.tokens.embeddings)


class Scaled(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.w = stock.MultiHeadAttention(2, 4), self.add_weight((UNITS,))

    def call(self, x):
        return self.attention(x, x, use_causal_mask=True) * (1 + self.w) + x


WITH_WEIGHTS = {
    "tied, recurrent": lambda: models.ready(Tied(stock.GRU(UNITS, return_sequences=True))),
    "tied, attention": lambda: models.ready(Tied(models.Block())),
    "scaled": lambda: models.chain(models.embedding(), Scaled()),
}


@pytest.mark.parametrize("name", marked(WITH_WEIGHTS, jax=["scaled"], torch=WITH_WEIGHTS))
def test_tools_use_the_weights_of_now(name):
    model = WITH_WEIGHTS[name]()
    stream, before = kv.stream(model, max_length=9), generated(model)
    streamed(stream)
    model.set_weights([np.flip(weight) for weight in model.get_weights()])
    assert_close(streamed(stream)[0], [on_row(model, row) for row in ROWS], 1e-4)
    assert before != generated(model) == [uncached(model, prompt, 4) for prompt in PROMPTS]


class Regrowing(keras.Layer):
    def __init__(self):
        super().__init__()
        self.size, self.table = 0, None

    def call(self, x):
        if not isinstance(width := x.shape[1], int):
            return x + ops.sin(ops.arange(ops.shape(x)[1], dtype="float32"))[:, None]
        if width > self.size:
            self.size, self.table = width, np.sin(np.arange(width, dtype="float32"))[:, None]
        return ops.add(x, self.table[:width])

    def compute_output_shape(self, shape):
        return shape


TOOLS = {
    "predict": lambda model, _: kv.predict(model, ROWS, verbose=0),
    "stream": lambda model, _: streamed(kv.stream(model, max_length=9)),
    "generate": lambda model, _: generated(model),
    "export": lambda model, path: kv.export(model, path, examples=ROWS),
    "export a stream": lambda model, path: kv.export(
        kv.stream(model, max_length=20), path, examples=ROWS
    ),
}


@pytest.mark.parametrize("tool", marked(TOOLS, jax=list(TOOLS)[:3], torch=list(TOOLS)[:3]))
def test_tools_leave_a_table_as_it_was(tool, tmp_path):
    layer = Regrowing()
    model = models.chain(models.embedding(), layer)
    table = layer.table
    TOOLS[tool](model, tmp_path / "model")
    assert layer.size == 3
    assert layer.table is table


class Using(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.supports_masking = function, True

    def call(self, x, mask=None):
        return -x if mask is None else self.function(x, ops.expand_dims(ops.cast(mask, x.dtype), 2))


class Recurring(Using):
    def __init__(self):
        super().__init__(None)
        self.gru = stock.GRU(UNITS, return_sequences=True)

    def call(self, x, mask=None):
        return self.gru(x, mask=mask) * ops.expand_dims(ops.cast(mask, x.dtype), 2)


class Outer(keras.Layer):
    def __init__(self):
        super().__init__()
        self.gru, self.inner = stock.GRU(UNITS, return_sequences=True), Using(ops.multiply)
        self.supports_masking = True

    def call(self, x):
        return ops.tanh(self.inner(self.gru(x)))


USERS = {
    "product": lambda: [Using(ops.multiply)],
    "count": lambda: [Using(lambda x, mask: x + ops.cumsum(mask, axis=1))],
    "mean so far": lambda: [Using(lambda x, m: ops.cumsum(x * m, axis=1) / ops.cumsum(m, axis=1))],
    "recurrent": lambda: [Recurring()],
    "nested": lambda: [Outer(), Using(ops.add)],
    "lambda": lambda: [
        stock.Lambda(lambda x, mask: x + ops.cast(mask, "float32")[..., None], (None, UNITS))
    ],
    "wrapped": lambda: [kv.layers.KeepMask(Using(ops.multiply)), Using(ops.add)],
}


@pytest.mark.parametrize("is_functional", [False, True])
@pytest.mark.parametrize("name", marked(USERS, torch=USERS, oldest=["count", "nested"]))
def test_a_layer_gets_its_mask(name, is_functional):
    x = y = models.ids()
    layers = [models.embedding(mask_zero=True), *USERS[name]()]
    for layer in layers if is_functional else ():
        y = layer(y)
    model = keras.Model(x, y) if is_functional else keras.Sequential([x, *layers])
    randomize(model)
    stream = kv.stream(model, max_length=9 if name in ("count", "mean so far") else None)
    expected = [on_row(model, row) for row in ROWS]
    assert_close(streamed(stream)[0], expected, 1e-4)
    holed = np.insert(ROWS[0], [0, 3], 0)[None]
    y = host(stream.step(holed, stream.initial_state(1))[0])
    assert_close(y[holed > 0], expected[0], 1e-4)


@pytest.mark.torch
def test_a_layer_gets_no_mask_where_the_model_has_none():
    model = models.chain(models.embedding(), Using(ops.multiply))
    assert_close(streamed(kv.stream(model))[0], [on_row(model, row) for row in ROWS], 1e-4)


@pytest.mark.oldest
def test_generating_through_skip_padding():
    tokens, head = models.embedding(mask_zero=True), stock.Dense(IDS)
    x = models.ids()
    model = models.never_zero(models.ready(keras.Model(x, head(tokens(x)))))
    skipping = keras.Model(x, kv.layers.SkipPadding(head)(tokens(x)))
    assert generated(skipping) == [uncached(model, prompt, 4) for prompt in PROMPTS]
