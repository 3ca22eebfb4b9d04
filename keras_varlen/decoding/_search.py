"""Greedy decoding and beam search with a `Decoder`."""

import math
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import limits, masking
from keras_varlen._core.values import check_count, check_integer, to_tensor
from keras_varlen.cells._attention import Attention
from keras_varlen.decoding._decoded import Decoded
from keras_varlen.decoding._decoder import Decoder, as_argument, replace_attention
from keras_varlen.decoding._loop import Beams, Loop
from keras_varlen.layers._base import with_mask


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
class Search(keras.Layer):
    """A search as a layer, so that a functional model can hold it.

    With `beam_width=None` the search is greedy, and its results have no axis of beams.
    """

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
        beams = self._run(loop, rows, state)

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

    def _run(self, loop: Loop, rows: Any, state: Nest) -> Beams:
        # A row's beams share its memory, so that stays out of the loop.
        flat = tree.flatten(state)
        roles = tree.flatten(replace_attention(state, Attention(True, None, None, None)))
        moving = [index for index, role in enumerate(roles) if role is not None]

        def step(_: Tensor, last: Tensor, carried: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            current = dict(enumerate(flat)) | dict(zip(moving, carried, strict=True))
            whole = tree.pack_sequence_as(state, list(current.values()))
            logits, whole = self.decoder._step(last, whole)
            return logits, [tree.flatten(whole)[index] for index in moving]

        first = ops.zeros((rows,), "int32") + self.decoder.start_id
        return loop.run(step, first, [flat[index] for index in moving], self.max_length)

    def compute_output_spec(
        self, memory: Tensor | None = None, memory_length: Any = None, initial_state: Nest = None
    ) -> tuple[keras.KerasTensor, ...]:
        batch = (tree.flatten(initial_state)[0] if memory is None else memory).shape[0]
        lead = (batch, self.beam_width) if self.beam_width else (batch,)
        return (
            keras.KerasTensor((*lead, self.max_length), "int32"),
            keras.KerasTensor(lead, "int32"),
            keras.KerasTensor(lead, "float32"),
        )

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "decoder": keras.saving.serialize_keras_object(self.decoder),
            "max_length": self.max_length,
            "beam_width": self.beam_width,
            "length_penalty": self.length_penalty,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Search":
        return cls(**keras.saving.deserialize_keras_object(config))
