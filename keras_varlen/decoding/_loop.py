"""The loop that all searches share. XLA can compile it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32

Step = Callable[[Tensor, Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]
"""From the step's number, each beam's last token and a state to the next logits and state."""


class Beams(NamedTuple):
    """Each is `(batch, beams)`, and `tokens` has time too."""

    tokens: Tensor
    last: Tensor
    lengths: Tensor
    log_probability: Tensor
    ended: Tensor


@dataclass(frozen=True)
class Loop:
    """Keeps the best `width` hypotheses of each row, of at most `max_length` tokens."""

    width: int
    max_length: int
    end_id: int | Tensor  # One id, or a vector of them
    length_penalty: float = 0.0

    def run(self, step: Step, first: Tensor, state: list[Tensor], steps: Size) -> Beams:
        """Starts from each row's `first` token, and stops after `steps` or once all have ended."""
        rows, width = ops.shape(first)[0], self.width

        def advance(number: Tensor, beams: Beams, state: list[Tensor]) -> tuple[Tensor, ...]:
            logits, state = step(number, ops.reshape(beams.last, (-1,)), state)
            logits = ops.reshape(logits, (rows, width, logits.shape[-1]))
            beams, parents = self._extend(beams, logits, number)
            if width > 1:
                source = parents + width * ops.arange(rows, dtype="int32")[:, None]
                state = [ops.take(part, ops.reshape(source, (-1,)), 0) for part in state]
            return number + 1, beams, state

        zeros = ops.zeros((rows, width), "int32")
        # Only the first beam starts alive, since equal beams would find equal continuations.
        unused = ops.arange(width, dtype="int32") + zeros > 0
        start = Beams(
            tokens=ops.zeros((rows, width, self.max_length), "int32"),
            last=zeros + ops.expand_dims(first, 1),
            lengths=zeros,
            log_probability=ops.where(unused, -math.inf, ops.cast(zeros, "float32")),
            ended=unused,
        )
        return ops.while_loop(
            lambda number, beams, _: ops.logical_and(number < steps, ops.any(~beams.ended)),
            advance,
            (ops.zeros((), "int32"), start, state),
        )[1]

    def _extend(self, beams: Beams, logits: Tensor, step: Tensor) -> tuple[Beams, Tensor]:
        """The best continuations, and the beam that each came from."""
        width, size = logits.shape[1:]
        # A hypothesis that has ended has one continuation, its last token, which costs nothing.
        is_last = ops.arange(size, dtype="int32") == ops.expand_dims(beams.last, 2)
        stay = ops.where(is_last, 0.0, -math.inf)
        choices = ops.cast(ops.log_softmax(at_least_float32(logits)), "float32")
        choices = masking.select(~beams.ended, choices, ops.cast(stay, "float32"))
        totals = ops.expand_dims(beams.log_probability, 2) + choices
        lengths = beams.lengths + ops.cast(~beams.ended, "int32")
        scores = totals / ops.expand_dims(self.penalty(lengths), 2)
        if width == 1:  # Adding the total could round a small lead away.
            best = native.argmax(masking.select(~beams.ended, logits, ops.cast(stay, logits.dtype)))
        else:  # A NaN must win to be seen, and XLA ranks it by its sign.
            scores = ops.where(ops.equal(scores, scores), scores, math.inf)
            best = ops.cast(ops.top_k(ops.reshape(scores, (-1, width * size)), width)[1], "int32")
        parents, last = best // size, best % size

        total = native.take_steps(ops.reshape(totals, (-1, width * size)), best)
        now = ops.arange(self.max_length, dtype="int32") == step
        tokens = ops.where(now, ops.expand_dims(last, 2), native.take_steps(beams.tokens, parents))
        ended = ops.any(ops.expand_dims(last, 2) == self.end_id, axis=2) | (total == -math.inf)
        return Beams(tokens, last, native.take_steps(lengths, parents), total, ended), parents

    def penalty(self, lengths: Tensor) -> Tensor:
        return ((5 + ops.cast(lengths, "float32")) / 6) ** self.length_penalty
