"""The decoder: its start, its step, and all steps at once under teacher forcing."""

from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import check_count, is_traced
from keras_varlen._engine.recurrent import protocol, unroll
from keras_varlen._engine.recurrent.runners import check_can_step
from keras_varlen._keras import get_mask, sublayers
from keras_varlen.cells._attention import Attention, AttentionCell
from keras_varlen.cells._base import SavedByArguments
from keras_varlen.layers._base import SequenceLayer, with_mask


@keras.saving.register_keras_serializable("keras_varlen")
class Decoder(SavedByArguments, SequenceLayer):
    """Predicts each token from those before it: `embedding`, then `cell`, then `head`.

    Calling it is teacher forcing. `decoder(tokens, memory)` returns logits of shape
    `(batch, time, vocabulary)`, in which step `t` predicts `tokens[:, t]`. It shifts
    the tokens and adds `start_id` itself, so the same tokens are the labels, and each
    row of them should end with `end_id`. `greedy` and `beam_search` run the same layers.

    Args:
        embedding: A layer from ids to vectors. Ids that it masks are padding.
        cell: Any cell that can step. It may be, or hold, one `AttentionCell`.
        head: A step-wise layer from the cell's output to logits.
        start_id: The id that comes before the first token.
        end_id: The id that ends a row.

    Examples:
        >>> cell = kv.cells.AttentionCell(keras.layers.GRUCell(8))
        >>> embedding, head = kv.layers.Embedding(6, 4, mask_zero=True), keras.layers.Dense(6)
        >>> decoder = kv.decoding.Decoder(embedding, cell, head, start_id=1, end_id=2)
        >>> memory = kv.layers.SequenceMask()(np.ones((2, 7, 5)), [7, 3])
        >>> tuple(decoder(np.array([[4, 5, 2], [3, 2, 0]]), memory).shape)
        (2, 3, 6)
        >>> tuple(kv.decoding.beam_search(decoder, memory, max_length=9).tokens.shape)
        (2, 4, 9)
    """

    _arguments = "embedding", "cell", "head", "start_id", "end_id"

    def __init__(
        self,
        embedding: keras.Layer,
        cell: keras.Layer,
        head: keras.Layer,
        *,
        start_id: int,
        end_id: int,
        **kwargs: Any,
    ) -> None:
        protocol.check_cell(cell)
        for name, layer in (("embedding", embedding), ("head", head)):
            if not isinstance(layer, keras.Layer):
                raise TypeError(f"`{name}` must be a layer. Received: {name}={layer!r}")
        last = head.layers[-1] if isinstance(head, keras.Model) and head.layers else head
        softmax = getattr(last, "activation", None) is keras.activations.softmax
        if softmax or isinstance(last, keras.layers.Softmax):
            raise ValueError(
                f"`head` must give logits, but {last.name!r} ends in a softmax. Leave that "
                "out, and give the loss `from_logits=True`."
            )
        check_count("start_id", start_id, 0)
        check_count("end_id", end_id, 0)
        for layer in sublayers(embedding):
            masked = 0 if getattr(layer, "mask_zero", False) else getattr(layer, "padding_id", None)
            if masked == end_id:
                raise ValueError(
                    f"The embedding masks end_id={end_id}, so no row would learn to end. "
                    "Give the end an id of its own."
                )
        super().__init__(**kwargs)
        self.embedding, self.cell, self.head = embedding, cell, head
        self.start_id, self.end_id = int(start_id), int(end_id)

    @property
    def _attention(self) -> AttentionCell | None:
        found = [layer for layer in sublayers(self.cell) if isinstance(layer, AttentionCell)]
        if len(found) > 1:
            raise ValueError(f"Decoder {self.name!r} takes one `AttentionCell`, not {len(found)}.")
        return found[0] if found else None

    @property
    def _has_alignments(self) -> bool:
        return self._attention is not None and self._attention.return_alignments

    def build(
        self,
        tokens_shape: Shape,
        memory_shape: Shape | None = None,
        initial_state_shape: Nest = None,
    ) -> None:
        check_can_step(self.cell)
        self._check_memory(memory_shape is not None)
        vectors = self.embedding(keras.KerasTensor((None, None), "int32"))
        outputs = protocol.output_spec(self.cell, protocol.step_shape(vectors.shape))
        output = outputs[0] if self._has_alignments else outputs
        logits = self.head(keras.KerasTensor((None, None, *output.shape[1:]), output.dtype))
        self._vocabulary, self._logits_dtype = logits.shape[-1], logits.dtype
        if self._attention is not None:
            protocol.build(self._attention.memory_dense, memory_shape)
        needed = max(self._vocabulary, self.start_id + 1)
        known = getattr(self.embedding, "input_dim", None) or needed
        if self.end_id >= self._vocabulary or needed > known:
            raise ValueError(
                f"The head gives {self._vocabulary} logits, and the embedding knows {known} ids. "
                f"The head must cover end_id={self.end_id}, and the embedding all of the "
                f"head's ids and start_id={self.start_id}."
            )

    def _check_memory(self, given: bool) -> None:
        if given != (self._attention is not None):
            raise ValueError(
                f"Decoder {self.name!r} takes a `memory` if and only if its cell has an "
                "`AttentionCell`. Without attention, pass the encoder's state as `initial_state`."
            )

    def _prepare_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, {**kwargs, "memory_length": as_argument(kwargs.get("memory_length"))}

    def call(
        self,
        tokens: Tensor,
        memory: Tensor | None = None,
        initial_state: Nest = None,
        *,
        valid_length: Any = None,
        memory_length: Any = None,
        return_alignments: bool = False,
        training: bool | None = None,
    ) -> Nest:
        """Returns the logits of all steps, which are zero at padding and carry the mask.

        Args:
            tokens: The ids to predict, `(batch, time)`.
            memory: What the `AttentionCell` attends over, if there is one.
            initial_state: The state of the recurrent cells, without the attention's part.
            valid_length: The tokens' lengths, unless they or the embedding give a mask.
            memory_length: The memory's lengths, unless it has a Keras mask.
            return_alignments: Whether to return `(logits, alignments)`, the latter of
                shape `(batch, time, source)`. The `AttentionCell` must return them.
            training: Whether dropout is on.
        """
        self._check_alignments(return_alignments)
        tokens, mask = self._masked_input(tokens, valid_length, None)
        if mask is None:
            mask = get_mask(self.embedding(tokens, training=False))
        if mask is None:
            mask = masking.full_mask(tokens)
        state = self._start(ops.shape(tokens)[0], memory, memory_length, initial_state)
        vectors = self.embedding(self._previous(tokens, mask), training=training)
        direction = unroll.Direction(self.cell, state, reverse=False, engine="auto")
        [(outputs, _)] = unroll.run([direction], vectors, mask, training)
        outputs, alignments = outputs if self._has_alignments else (outputs, None)
        logits = masking.fill(self.head(with_mask(outputs, mask), training=training), mask)
        return with_mask((logits, alignments) if return_alignments else logits, mask)

    def _previous(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The valid token before each valid one, or the start."""
        in_order = native.take_steps(ops.cast(tokens, "int32"), masking.valid_first(mask))
        rank = masking.rank(mask)
        previous = native.take_steps(in_order, ops.maximum(rank - 1, 0))
        return masking.fill(previous, mask & (rank > 0), self.start_id)

    def _start(self, batch: Size, memory: Tensor, memory_length: Any, initial_state: Nest) -> Nest:
        """The cell's whole state before the first step."""
        self._check_memory(memory is not None)
        state = protocol.initial_state(self.cell, batch)
        if initial_state is not None:
            recurrent = replace_attention(state, ())
            initial_state = protocol.conform(initial_state, recurrent, "`initial_state`")
            given = iter(tree.flatten(initial_state))
            slots = tree.flatten(replace_attention(state, Attention(None, None, None, None)))
            state = tree.pack_sequence_as(state, [s if s is None else next(given) for s in slots])
        if self._attention is None:
            return state
        state = replace_attention(state, self._attention.attend(memory, memory_length)[1])
        return protocol.conform(state, protocol.initial_state(self.cell, batch), "`memory`")

    def _step(self, previous: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        """The logits of the next token, from the `(batch,)` tokens before it."""
        vectors = self.embedding(ops.expand_dims(previous, 1), training=False)
        outputs, state = protocol.step(self.cell, False)(vectors[:, 0], state)
        output = outputs[0] if self._has_alignments else outputs
        return self.head(ops.expand_dims(output, 1), training=False)[:, 0], state

    def _check_alignments(self, wanted: bool) -> None:
        if wanted and not self._has_alignments:
            raise ValueError(
                "`return_alignments` needs an `AttentionCell` with return_alignments=True."
            )

    def compute_output_spec(
        self, tokens: Tensor, memory: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Nest:
        self._check_alignments(wanted := kwargs.get("return_alignments", False))
        logits = keras.KerasTensor((*tokens.shape, self._vocabulary), self._logits_dtype)
        if not wanted or memory is None:
            return logits
        return logits, keras.KerasTensor((*tokens.shape, memory.shape[1]), self.cell.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> None:
        return None  # `call` attaches it.

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return tree.flatten(outputs)


def replace_attention(state: Nest, value: Any) -> Nest:
    return tree.traverse(lambda part: value if isinstance(part, Attention) else None, state)


def as_argument(lengths: Any) -> Any:
    """Lengths in a form that Keras passes to `call` as one tensor."""
    return lengths if lengths is None or is_traced(lengths) else _lengths.host_lengths(lengths)
