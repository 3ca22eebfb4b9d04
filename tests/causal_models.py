"""Small causal models from ids to logits, written in the ways that users write them."""

import inspect

import keras
import numpy as np
from helpers import host, mask_of, randomize
from keras import layers as stock
from keras import ops

import keras_varlen as kv

IDS, UNITS, TABLE = 11, 8, 40
ROWS = [np.random.default_rng(n).integers(1, IDS, n) for n in (9, 4, 7)]
CHUNKS = [[1, 0, 1], [3, 4, 1], [1, 0, 1], [4, 0, 4]]
HAS_WINDOWS = "sliding_window" in inspect.signature(stock.MultiHeadAttention).parameters


class Positions(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tokens, self.places = stock.Embedding(IDS, UNITS), stock.Embedding(TABLE, UNITS)

    def call(self, ids):
        return self.tokens(ids) + self.places(ops.arange(ops.shape(ids)[1]))


class MaskingPositions(Positions):
    def compute_mask(self, ids, mask=None):
        return ops.not_equal(ids, 0)


class Rotary(keras.Layer):
    def call(self, x):
        angles = ops.outer(
            ops.arange(ops.shape(x)[1], dtype="float32"), np.float32([1, 0.5, 0.2, 0.1])
        )
        a, b = ops.split(x, 2, axis=-1)
        cos, sin = ops.cos(angles), ops.sin(angles)
        return ops.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Block(keras.Layer):
    """With `reach`, it builds its own mask, of so many steps back and `ahead` forward."""

    def __init__(self, reach=None, ahead=0, **kwargs):
        super().__init__(**kwargs)
        self.reach, self.ahead, self.supports_masking = reach, ahead, True
        self.attention, self.norm = stock.MultiHeadAttention(2, 4), stock.LayerNormalization()
        self.dense = stock.Dense(UNITS, "tanh")

    def call(self, x):
        if self.reach is None:
            x = self.norm(x + self.attention(x, x, use_causal_mask=True))
        else:
            steps = ops.arange(ops.shape(x)[1])
            distance = steps[:, None] - steps
            allowed = (distance >= -self.ahead) & (distance <= self.reach)
            x = self.norm(x + self.attention(x, x, attention_mask=allowed[None]))
        return x + self.dense(x)


class TiledMask(Block):
    """Its mask is made as in Keras' example of a miniature GPT."""

    def call(self, x):
        rows, steps, _ = ops.shape(x)
        allowed = ops.arange(steps)[:, None] >= ops.arange(steps) - steps + steps
        mask = ops.tile(ops.reshape(allowed, (1, steps, steps)), [rows, 1, 1])
        return x + self.attention(x, x, attention_mask=mask)


class WholeModel(keras.Model):
    """It counts positions in the same `call` that holds its blocks."""

    def __init__(self, middle=None):
        super().__init__()
        self.tokens, self.places = stock.Embedding(IDS, UNITS), stock.Embedding(TABLE, UNITS)
        self.blocks, self.head = [Block(), *filter(None, [middle]), Block(3)], stock.Dense(IDS)

    def call(self, ids):
        x = self.tokens(ids) + self.places(ops.arange(ops.shape(ids)[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class CrossBlock(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.own, self.cross = stock.MultiHeadAttention(2, 4), stock.MultiHeadAttention(2, 4)
        self.supports_masking = True

    def call(self, inputs, mask=None):
        x, memory = inputs
        x = x + self.own(x, x, use_causal_mask=True)
        return x + self.cross(x, ops.tanh(memory), value_mask=mask and mask[1])

    def compute_mask(self, inputs, mask=None):
        return mask and mask[0]


def ids(name=None):
    return keras.Input((None,), dtype="int32", name=name)


def ready(model, width=3):
    if not isinstance(model, keras.Function):
        model(np.ones((1, width), "int32"))
    randomize(model)
    return model


def chain(*layers):
    return ready(keras.Sequential([ids(), *layers, stock.Dense(IDS)]))


def attending(attention, *first):
    x = y = ids()
    for layer in first or [Positions()]:
        y = layer(y)
    return ready(keras.Model(x, stock.Dense(IDS)(y + attention(y, y, use_causal_mask=True))))


def with_mask_input():
    x, mask = ids("ids"), ids("attention_mask")
    y = embedding()(x) + stock.Embedding(TABLE + 1, UNITS)(ops.cumsum(mask, axis=1))
    attention = stock.MultiHeadAttention(2, 4)
    y += attention(y, y, attention_mask=mask[:, None, :], use_causal_mask=True)
    return ready(keras.Model({"ids": x, "attention_mask": mask}, stock.Dense(IDS)(y)))


def translator(in_block=False):
    source, target = ids("source"), ids("target")
    memory = stock.Embedding(IDS, UNITS, mask_zero=True)(source)
    memory = stock.Rescaling(5)(memory)
    x = MaskingPositions()(target)
    if in_block:
        x = CrossBlock()([x, memory])
    else:
        x = Block()(x)
        for _ in "ab":  # Keras' first layer takes the mask off the memory.
            x = stock.Add()([x, stock.MultiHeadAttention(2, 4)(x, memory)])
    return ready(keras.Model({"source": source, "target": target}, stock.Dense(IDS)(x)))


def last_index(model):
    return keras.Model(model.input, model.output[:, -1])


def recurrent_translator():
    source, target = ids("source"), ids("target")
    state = stock.GRU(UNITS)(embedding(mask_zero=True)(source))
    x = stock.GRU(UNITS, return_sequences=True)(embedding()(target), initial_state=state)
    return ready(keras.Model({"source": source, "target": target}, stock.Dense(IDS)(x)))


def embedding(**options):
    return stock.Embedding(IDS, UNITS, **options)


WINDOW = {"sliding_window": 3} if HAS_WINDOWS else {}
MODELS = {
    "attention": lambda: attending(stock.MultiHeadAttention(2, 4)),
    "ours": lambda: attending(
        kv.layers.MultiHeadAttention(2, 4, **WINDOW),
        kv.layers.Embedding(IDS, UNITS),
        kv.layers.PositionEmbedding(TABLE),
    ),
    "grouped": lambda: attending(
        stock.GroupQueryAttention(2, 4, 2, **WINDOW), embedding(), Rotary()
    ),
    "blocks": lambda: chain(MaskingPositions(), Block(), Block(2)),
    "fixed width": lambda: ready(
        keras.Sequential(
            [keras.Input((9,), dtype="int32"), Positions(), TiledMask(), stock.Dense(IDS)]
        ),
        9,
    ),
    "subclass": lambda: ready(WholeModel()),
    "subclass with a window": lambda: ready(WholeModel(stock.Conv1D(UNITS, 2, padding="causal"))),
    "mask input": with_mask_input,
    "running sum": lambda: chain(embedding(), stock.Lambda(lambda x: ops.cumsum(x, axis=1))),
    "recurrent": lambda: chain(embedding(mask_zero=True), stock.GRU(UNITS, return_sequences=True)),
    "last step": lambda: chain(embedding(), stock.SimpleRNN(UNITS)),
    "last index": lambda: last_index(MODELS["attention"]()),
    "convolutional": lambda: chain(embedding(), stock.Conv1D(UNITS, 3, padding="causal")),
}


def on_row(model, row, **others):
    """The stock model's outputs for one row of ids, unpadded."""
    x = np.array([row], "int32")
    if any(each.name == "attention_mask" for each in getattr(model, "inputs", [])):
        x = {"ids": x, "attention_mask": np.ones_like(x)}
    elif others:
        x = {"target": x, **{name: np.array([each], "int32") for name, each in others.items()}}
    return ops.convert_to_numpy(model(x))[0]


def uncached(model, prompt, count, end_id=None, **others):
    row = list(prompt)
    while len(row) < len(prompt) + count and (len(row) == len(prompt) or row[-1] != end_id):
        row.append(int(np.atleast_2d(on_row(model, row, **others))[-1].argmax()))
    return row[len(prompt) :]


def never_zero(model):
    """The stock models disagree about what follows a masked id."""
    bias = model.weights[-1]
    bias.assign(bias.numpy() - 50 * (np.arange(IDS) == 0))
    return model


def streamed(stream, wrap=lambda x, lengths: (x, lengths), state=None):
    state, done, found = state or stream.initial_state(3), np.zeros(3, int), [[], [], []]
    for lengths in CHUNKS:
        parts = [row[start : start + n] for row, start, n in zip(ROWS, done, lengths, strict=True)]
        chunk, valid_length = wrap(kv.pad(parts, 7, dtype="int32")[0], lengths)
        y, state = stream.step(chunk, state, valid_length)
        for own, outputs, valid in zip(found, host(y), mask_of(y), strict=True):
            own.append(outputs[valid])
        done += lengths
    return list(map(np.concatenate, found)), state
