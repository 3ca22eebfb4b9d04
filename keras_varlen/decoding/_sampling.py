"""Turns a model's outputs into scores whose maximum is a sample."""

import math
from typing import NamedTuple

from keras import ops

from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import dtype_of


class Sampling(NamedTuple):
    """The options that are tensors, so that new values need no compile."""

    temperature: Tensor
    top_p: Tensor
    keys: Tensor  # (batch, steps): a random int32 for each token, from the seed of its row


def noisy(
    logits: Tensor, step: Tensor, options: Sampling, top_k: int | None, has_top_p: bool
) -> Tensor:
    """Logits with Gumbel noise, which makes each the largest with its own probability."""
    logits = logits / options.temperature
    if top_k is not None and top_k < logits.shape[1]:
        least = ops.min(ops.top_k(logits, top_k)[0], axis=1, keepdims=True)
        logits = ops.where(logits >= least, logits, -math.inf)
    if has_top_p:
        logits = ops.where(logits >= _least_in_nucleus(logits, options.top_p), logits, -math.inf)
    # A backend's generator takes one seed for the whole batch, so the noise is a hash instead.
    keys = ops.take(options.keys, ops.reshape(step, (1,)), axis=1)
    bits = _hashed(ops.bitwise_xor(keys, _hashed(ops.arange(logits.shape[1], dtype="int32"))))
    uniform = (ops.cast(_high_bits(bits, 23), "float32") + 0.5) / 2**23
    return logits - ops.log(-ops.log(uniform))


def _hashed(x: Tensor) -> Tensor:
    """The finaliser of MurmurHash3, on int32. Each bit of `x` flips each of the result's."""
    x = ops.bitwise_xor(x, _high_bits(x, 16)) * (0x85EBCA6B - 2**32)
    x = ops.bitwise_xor(x, _high_bits(x, 19)) * (0xC2B2AE35 - 2**32)
    return ops.bitwise_xor(x, _high_bits(x, 16))


def _high_bits(x: Tensor, count: int) -> Tensor:
    return ops.bitwise_and(ops.right_shift(x, 32 - count), 2**count - 1)


def logits_of(outputs: Tensor) -> Tensor:
    """A row that is nowhere negative and sums to 1 holds probabilities."""
    rounding = 1e-2 if "16" in dtype_of(outputs) else 1e-4
    y = ops.cast(outputs, "float32")
    is_whole = ops.abs(ops.sum(y, axis=1, keepdims=True) - 1) < rounding
    return ops.where(is_whole & ops.all(y >= 0, axis=1, keepdims=True), ops.log(y), y)


def _least_in_nucleus(logits: Tensor, top_p: Tensor) -> Tensor:
    """The least logit among the fewest tokens that have `top_p` of the probability.

    A bisection takes a few passes over the vocabulary, where sorting it would outlast the model.
    """
    p = ops.softmax(logits, axis=1)

    def halve(_: Tensor, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        middle = (bounds[0] + bounds[1]) / 2
        is_enough = ops.sum(ops.where(logits >= middle, p, 0), axis=1, keepdims=True) >= top_p
        return ops.where(is_enough, middle, bounds[0]), ops.where(is_enough, bounds[1], middle)

    high = ops.max(logits, axis=1, keepdims=True)
    return ops.fori_loop(0, 28, halve, (high - 64, high + 1))[0]
