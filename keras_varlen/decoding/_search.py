"""Greedy decoding and beam search: with a `Decoder`, and the loop that `generate` shares."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Size, Tensor
from keras_varlen._core import limits, masking
from keras_varlen._core.values import (
    at_least_float32,
    check_count,
    check_integer,
    pick,
    replaced,
    to_tensor,
)
from keras_varlen.cells._attention import Attention
from keras_varlen.cells._base import SavedByArguments
from keras_varlen.decoding._decoder import Decoder, as_argument, replace_attention
from keras_varlen.layers._base import with_mask


class Decoded(NamedTuple):
    """What a search returns. A beam search has an axis of beams after the batch's, best first.

    Attributes:
        tokens: int32 ids of shape `(batch, width)`, with zeros as padding.
        lengths: The number of tokens in each row. For a `Decoder` that includes the `end_id`,
            which a row lacks if it was cut at `max_length`.
        scores: Each row's score, of which the search's own description gives the meaning.
    """

    tokens: Tensor
    lengths: Tensor
    scores: Tensor


def result_specs(rows: Any, beams: int | None, width: Any, dtype: str = "float32") -> Nest:
    """The symbols of a `Decoded`, whose scores have this dtype."""
    lead = (rows, beams) if beams else (rows,)
    tokens, lengths = keras.KerasTensor((*lead, width), "int32"), keras.KerasTensor(lead, "int32")
    return tokens, lengths, keras.KerasTensor(lead, dtype)


def greedy(
    decoder: Decoder,
    memory: Tensor | None = None,
    memory_length: Any = None,
    *,
    max_length: int,
    initial_state: Nest = None,
) -> Decoded:
    """Takes the likeliest token at each step, until every row has ended.

    It runs eagerly, in compiled code, and on the symbolic tensors of a functional model.
    A row's score is the log-probability of its tokens.

    Args:
        decoder: The decoder, which runs without dropout.
        memory: What its `AttentionCell` attends over, if it has one.
        memory_length: The memory's lengths, unless it has a Keras mask.
        max_length: The most tokens in a row.
        initial_state: The state of its recurrent cells, without the attention's part.
    """
    return _decode(Search(decoder, max_length), memory, memory_length, initial_state)


def beam_search(
    decoder: Decoder,
    memory: Tensor | None = None,
    memory_length: Any = None,
    *,
    max_length: int,
    beam_width: int = 4,
    length_penalty: float = 0.0,
    initial_state: Nest = None,
) -> Decoded:
    """Keeps the best few hypotheses of each row, until all have ended. The best comes first.

    A hypothesis that has ended keeps its place until others outscore it. Its score is its
    log-probability over the length penalty. Beams for which no hypothesis is left have
    length 0 and score `-inf`.

    Args:
        decoder: As in `greedy`.
        memory: As in `greedy`.
        memory_length: As in `greedy`.
        max_length: The most tokens in a hypothesis.
        beam_width: The number of hypotheses.
        length_penalty: Log-probabilities are divided by `((5 + length) / 6)` to this
            power (Wu et al.). Above 0, it favours long hypotheses.
        initial_state: As in `greedy`.
    """
    check_integer("beam_width", beam_width)
    search = Search(decoder, max_length, beam_width, length_penalty)
    return _decode(search, memory, memory_length, initial_state)


def _decode(search: "Search", memory: Tensor, memory_length: Any, initial_state: Nest) -> Decoded:
    if memory is None and initial_state is None:
        raise ValueError("Pass a `memory` or an `initial_state`, from which the rows start.")
    given = {"memory_length": as_argument(memory_length), "initial_state": initial_state}
    return Decoded(*search(memory=memory, **given))


@keras.saving.register_keras_serializable("keras_varlen")
class Search(SavedByArguments):
    """A search as a layer, so that a functional model can hold it.

    With `beam_width=None` the search is greedy, and its results have no axis of beams.
    """

    _arguments = "decoder", "max_length", "beam_width", "length_penalty"

    def __init__(
        self,
        decoder: Decoder,
        max_length: int,
        beam_width: int | None = None,
        length_penalty: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if not isinstance(decoder, Decoder):
            raise TypeError(f"`decoder` must be a `kv.decoding.Decoder`. Received: {decoder!r}")
        check_count("max_length", 0 if max_length is None else max_length, 1, limits.DECODED_STEPS)
        check_count("beam_width", beam_width, 1)
        check_count("beam_width * max_length", (beam_width or 1) * max_length, 1, limits.STEPS)
        if not math.isfinite(length_penalty):
            raise ValueError(f"`length_penalty` must be finite. Received: {length_penalty}")
        super().__init__(**kwargs)
        self.decoder, self.max_length = decoder, max_length
        self.beam_width, self.length_penalty = beam_width, float(length_penalty)
        self.autocast, self.supports_masking = False, True

    def build(
        self,
        memory_shape: Shape | None = None,
        memory_length_shape: Shape | None = None,
        initial_state_shape: Nest = None,
    ) -> None:
        if not self.decoder.built:
            self.decoder.build((None, None), memory_shape)

    def call(
        self, memory: Tensor | None = None, memory_length: Any = None, initial_state: Nest = None
    ) -> tuple[Tensor, ...]:
        first = to_tensor(tree.flatten(initial_state)[0] if memory is None else memory)
        batch, width = ops.shape(first)[0], self.beam_width or 1
        state = self.decoder._start(batch, memory, memory_length, initial_state)
        # An empty batch gets one row, as in the engines.
        rows = batch + masking.shortfall(batch)
        source = ops.arange(rows * width, dtype="int32") // width
        state = tree.map_structure(
            lambda s: ops.take(masking.extend(s, masking.shortfall(batch), 0), source, 0), state
        )
        loop = Loop(width, self.max_length, self.decoder.end_id, self.length_penalty)
        # A row's beams share its memory, so that stays out of the loop.
        without_memory = replace_attention(state, Attention(True, None, None, None))
        moving = [n for n, part in enumerate(tree.flatten(without_memory)) if part is not None]

        def step(_: Tensor, last: Tensor, carried: Nest) -> tuple[Tensor, Nest]:
            whole = tree.pack_sequence_as(state, replaced(flat, moving, carried))
            logits, whole = self.decoder._step(last, whole)
            return logits, pick(tree.flatten(whole), moving)

        flat, start = tree.flatten(state), ops.zeros((rows,), "int32") + self.decoder.start_id
        beams = loop.run(step, start, pick(flat, moving), self.max_length)

        alive = beams.log_probability != -math.inf
        lengths = masking.fill(beams.lengths, alive)
        valid = masking.first_steps(lengths, self.max_length)
        scores = beams.log_probability / loop.penalty(beams.lengths)
        tokens, lengths, scores, valid = (
            masking.crop(y, (batch,))
            for y in (masking.fill(beams.tokens, valid), lengths, scores, valid)
        )
        if self.beam_width:
            return tokens, lengths, scores
        return with_mask(tokens[:, 0], valid[:, 0]), lengths[:, 0], scores[:, 0]

    def compute_output_spec(
        self, memory: Tensor | None = None, memory_length: Any = None, initial_state: Nest = None
    ) -> tuple[keras.KerasTensor, ...]:
        first = tree.flatten(initial_state)[0] if memory is None else memory
        return result_specs(first.shape[0], self.beam_width, self.max_length)

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None


class Beams(NamedTuple):
    """Each is `(batch, beams)`, and `tokens` has time too."""

    tokens: Tensor
    last: Tensor
    lengths: Tensor
    log_probability: Tensor
    ended: Tensor


@dataclass(frozen=True)
class Loop:
    """Keeps the best `width` hypotheses of each row, up to `max_length` tokens. XLA compiles it."""

    width: int
    max_length: int
    end_id: int | Tensor  # One id, or a vector of them
    length_penalty: float = 0.0

    def run(self, step: Callable[..., Nest], first: Tensor, state: Nest, steps: Size) -> Beams:
        """Starts from each row's `first` token. Stops after `steps`, or once all have ended.

        `step` takes its number, each beam's last token and a state, and gives logits and a state.
        """
        rows, width = ops.shape(first)[0], self.width

        def advance(number: Tensor, beams: Beams, state: Nest) -> tuple[Tensor, ...]:
            logits, state = step(number, ops.reshape(beams.last, (-1,)), state)
            logits = ops.reshape(logits, (rows, width, logits.shape[-1]))
            beams, parents = self._extend(beams, logits, number)
            if width > 1:
                starts = width * ops.arange(rows, dtype="int32")
                source = ops.reshape(parents + starts[:, None], (-1,))
                state = tree.map_structure(lambda part: ops.take(part, source, 0), state)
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
