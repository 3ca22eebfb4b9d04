"""The parts that models are drawn from, each with what a test may expect of it."""

import enum
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import functions
import numpy as np
from helpers import BACKEND
from keras import layers as stock
from keras import ops

from tests.life import users

IDS = 9


class Trait(enum.Flag):
    NONE = 0
    CAUSAL = enum.auto()  # It never looks ahead.
    SLOW = enum.auto()  # It may need `Unpadded`.
    LEARNS = enum.auto()  # Training updates a variable of it, which `Unpadded` refuses.
    ADDS = enum.auto()  # It adds a loss.
    POOLS = enum.auto()  # What it learns or adds as a loss is no mean over rows.
    MEETS = enum.auto()  # Its rows meet.
    NOISY = enum.auto()
    RESIZES = enum.auto()


NONE, CAUSAL, SLOW, LEARNS, ADDS, POOLS, MEETS, NOISY, RESIZES = Trait.__members__.values()


class Part(NamedTuple):
    makers: tuple[Callable, ...]  # Each makes one of its layers.
    call: Callable | None  # Takes `x` and the layers. With None, they are called in turn.
    traits: Trait


def chain(*makers, traits=NONE):
    return Part(makers, None, traits)


def wired(call, *makers, traits=NONE):
    return Part(makers, call, traits)


def on_images(maker):
    return chain(lambda: stock.Reshape((-1, 2, 2)), maker, lambda: stock.Reshape((-1, 4)))


@users.register
class Applied(functions.Applied):
    def get_config(self):
        return {**super().get_config(), "names": list(self.names)}


causal = partial(chain, traits=CAUSAL)
Conv = stock.Conv1D
swap = partial(stock.Permute, (2, 1))

# All but the resizing ones keep the shape `(batch, time, 4)`.
STOCK = {
    "dense": causal(lambda: stock.Dense(4, "tanh")),
    "einsum dense": causal(lambda: stock.EinsumDense("btf,fg->btg", (None, 4), bias_axes="g")),
    "penalised": chain(
        lambda: stock.Dense(4, activity_regularizer="l2", kernel_regularizer="l2"),
        traits=CAUSAL | ADDS,
    ),
    "frozen": causal(lambda: stock.Dense(4, trainable=False)),
    "conv": chain(lambda: Conv(4, 3, padding="same")),
    "causal conv": causal(lambda: Conv(4, 2, padding="causal", dilation_rate=2)),
    "separable": chain(lambda: stock.SeparableConv1D(4, 3, padding="same")),
    "depthwise": chain(lambda: stock.DepthwiseConv1D(2, padding="same")),
    "max pool": chain(lambda: stock.MaxPooling1D(3, 1, "same")),
    "average pool": chain(lambda: stock.AveragePooling1D(2, 1, "same")),
    "conv 2d": on_images(lambda: stock.Conv2D(2, 3, padding="same")),
    "pool 2d": on_images(lambda: stock.MaxPooling2D(2, 1, "same")),
    "rnn": causal(lambda: stock.SimpleRNN(4, return_sequences=True)),
    "gru": causal(lambda: stock.GRU(4, return_sequences=True)),
    "backwards": chain(lambda: stock.GRU(4, return_sequences=True, go_backwards=True)),
    "both ways": chain(lambda: stock.Bidirectional(stock.LSTM(2, return_sequences=True))),
    "batch norm": chain(
        lambda: stock.BatchNormalization(momentum=0.5), traits=CAUSAL | LEARNS | POOLS
    ),
    "swapped batch norm": chain(
        swap, lambda: stock.BatchNormalization(1, 0.5), swap, traits=SLOW | LEARNS | POOLS
    ),
    "layer norm": causal(stock.LayerNormalization),
    "group norm": chain(lambda: stock.GroupNormalization(2)),
    "unit norm": causal(stock.UnitNormalization),
    "dropout": chain(lambda: stock.SpatialDropout1D(0.2), traits=CAUSAL | NOISY),
    "prelu": causal(lambda: stock.PReLU(shared_axes=[1])),
    "distributed": causal(lambda: stock.TimeDistributed(stock.Dense(4))),
    "attention": wired(lambda x, attention: attention([x, x]), stock.Attention),
    "causal attention": wired(
        lambda x, attention: attention(x, x, use_causal_mask=True),
        lambda: stock.MultiHeadAttention(1, 2),
        traits=CAUSAL,
    ),
    "softmax": causal(stock.Softmax),
    "softmax over time": wired(lambda x: ops.softmax(x, axis=1)),
    "arithmetic": wired(lambda x: ops.sin(x * 2 - 1) / (1 + ops.square(x)), traits=CAUSAL),
    "where": wired(lambda x: ops.where(x > 0, x, 0.1 * x + 1), traits=CAUSAL),
    "glu": wired(lambda x, dense: ops.glu(dense(x)), lambda: stock.Dense(8), traits=CAUSAL),
    "split": wired(lambda x: ops.concatenate(ops.split(x, 2, -1)[::-1], -1), traits=CAUSAL),
    "matmul": wired(lambda x: ops.matmul(x, np.tri(4, dtype="float32")), traits=CAUSAL),
    "cumsum": wired(lambda x: ops.cumsum(x, axis=1) / 4, traits=CAUSAL),
    "flip": wired(lambda x: ops.flip(x, 1)),
    "centred": wired(lambda x: x - ops.mean(x, 1, keepdims=True)),
    "gated": wired(
        lambda x, peak, gate: x * gate(peak(x)),
        lambda: stock.GlobalMaxPooling1D(keepdims=True),
        lambda: stock.Dense(4, "sigmoid"),
    ),
    "lambda": causal(lambda: stock.Lambda(lambda t: t * t / 4 + 1)),
    "standardised": wired(lambda x: x / (ops.std(x, 1, keepdims=True) + 1)),
}
RESIZING = {
    name: part._replace(traits=part.traits | RESIZES)
    for name, part in {
        "strided": chain(lambda: Conv(4, 3, 2, "same")),
        "valid": causal(lambda: Conv(4, 2)),
        "pooled": chain(lambda: stock.AveragePooling1D(2, padding="same")),
        "transposed": chain(lambda: stock.Conv1DTranspose(4, 2, 2)),
        "upsampled": chain(stock.UpSampling1D),
        "padded": chain(lambda: stock.ZeroPadding1D((1, 2))),
        "cropped": chain(lambda: stock.Cropping1D((0, 1))),
        "differences": wired(lambda x: x[:, 1:] - x[:, :-1]),
        "doubled": wired(lambda x, join: join([x, x * 2]), lambda: stock.Concatenate(1)),
    }.items()
}


def applied(name):
    meets = name in ("rows", "folded mean", "folded cumsum", "scrambled")
    traits = SLOW | (MEETS if meets else NONE) if name in functions.MIXING else CAUSAL
    return chain(partial(Applied, [name]), traits=traits)


def each(prefix, layer, kinds, traits):
    return {f"{prefix} {k}": chain(partial(layer, k), traits=traits) for k in kinds}


def taking_mask(name):
    traits = SLOW if name.startswith("wrong") else NONE if name.startswith("right") else CAUSAL
    traits |= CAUSAL if name in ("right causal and keys", "right running mean") else NONE
    traits |= MEETS if name == "wrong mean of all rows" else NONE
    return chain(partial(users.TakesMask, name), traits=traits)


# `huge` magnifies rounding beyond any tolerance.
FUNCTIONS = {f"own {name}": applied(name) for name in functions.POOL if name != "huge"}
TAKING_MASKS = {name: taking_mask(name) for name in users.WITH_MASK}
USERS = {
    **each("singular", users.Singular, users.SINGULAR, CAUSAL),
    **each("attention by", users.AttendsByHand, functions.CAUSAL_ATTENTION, CAUSAL),
    **each("loss of", users.AddsLoss, ["rows"], CAUSAL | ADDS | SLOW),
    **each("loss of", users.AddsLoss, ["steps"], CAUSAL | ADDS | POOLS),
    **each("level of", users.KeepsLevel, ["valid"], CAUSAL | LEARNS | POOLS),
    **each("level of", users.KeepsLevel, ["all"], SLOW | LEARNS | POOLS),
    "wrong loss": chain(partial(users.AddsLoss, "wrong"), traits=ADDS | SLOW),
    "wrong in training": chain(users.WrongInTraining, traits=SLOW),
    "regrows": chain(users.Regrows, traits=SLOW),
    "positions": causal(users.Positions),
    "tied": causal(users.Tied),
    "residual": chain(users.Residual),
}
if BACKEND != "jax":
    USERS["foreign level"] = chain(users.KeepsForeignLevel, traits=SLOW | LEARNS | POOLS)

MERGES = {
    "add": wired(lambda pair, add: add(pair), stock.Add, traits=CAUSAL),
    "maximum": wired(lambda pair, maximum: maximum(pair), stock.Maximum, traits=CAUSAL),
    "concatenate": causal(stock.Concatenate, lambda: stock.Dense(4)),
    "operators": wired(lambda pair: pair[0] * pair[1] / 2 + pair[0], traits=CAUSAL),
}
HEADS = {
    "steps": causal(lambda: stock.Dense(IDS)),
    "log softmax": wired(ops.log_softmax, traits=CAUSAL),
    "mean": chain(stock.GlobalAveragePooling1D),
    "max": wired(lambda x: ops.max(x, axis=1)),
    "sum": wired(lambda x: ops.sum(x, axis=1)),
    "last": wired(lambda x: x[:, -1]),
    "first": wired(lambda x: x[:, 0]),
    "lstm": causal(lambda: stock.LSTM(IDS)),
    "right pooling": chain(partial(users.Pools, "right attention pooling")),
    "wrong pooling": chain(partial(users.Pools, "wrong max of a product"), traits=SLOW),
    "tied head": causal(),  # The model makes it, from its embedding.
}
MASKED = -9.0
SOURCES = {
    "floats": causal(),
    "masked floats": causal(lambda: stock.Masking(MASKED)),
    "ids": causal(lambda: stock.Embedding(IDS, 4)),
    "masked ids": causal(lambda: stock.Embedding(IDS, 4, mask_zero=True)),
}
PARTS = STOCK | RESIZING | FUNCTIONS | TAKING_MASKS | USERS | MERGES | HEADS | SOURCES
