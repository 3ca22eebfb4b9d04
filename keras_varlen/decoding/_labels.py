"""Searches over scores that a model has already given to all steps: Viterbi and CTC."""

from typing import Any

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import (
    check_count,
    check_integer,
    dtype_of,
    graph_argument,
    to_tensor,
)
from keras_varlen._engine.labelling import ctc
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._reading import call_new
from keras_varlen.decoding._search import Decoded, result_specs
from keras_varlen.layers._base import SequenceLayer, with_mask


def viterbi(scores: Tensor, transitions: Any, valid_length: Any = None) -> Decoded:
    """The path of tags with the highest score, for a chain whose weights you hold yourself.

    A `kv.layers.CRF` decodes by itself, and adds its scores for the start and the end.

    Args:
        scores: The score of each tag at each step, `(batch, time, tags)`.
        transitions: The score of each pair `[previous, next]`. `-inf` forbids a pair.
        valid_length: Each row's length, unless `scores` has a Keras mask.

    Returns:
        The tags, at the places of the valid steps and with their mask. A row's score is the sum
        along its path, which is not a log-probability. If all its paths are forbidden, its score
        is `-inf` and its tags are -1.

    Examples:
        >>> scores = np.array([[[0.0, 2.0], [0.0, 1.0], [0.0, 3.0]]])
        >>> best = kv.decoding.viterbi(scores, [[0, 0], [0, -np.inf]])
        >>> keras.ops.convert_to_numpy(best.tokens).tolist(), float(best.scores[0])
        ([[1, 0, 1]], 5.0)
    """
    symbolic = isinstance(scores, keras.KerasTensor)
    transitions = graph_argument(transitions, "transitions") if symbolic else to_tensor(transitions)
    return _search(Viterbi(), scores, valid_length, transitions=transitions)


def ctc_greedy(logits: Tensor, valid_length: Any = None, *, blank: int = 0) -> Decoded:
    """Takes the likeliest class at each valid step, merges repeats, and drops the blanks.

    It runs eagerly, in compiled code, and on the symbolic tensors of a functional model.

    Args:
        logits: Shape `(batch, time, classes)`. Log-probabilities will do too.
        valid_length: Each row's length, unless `logits` has a Keras mask.
        blank: The class of the blank. A negative one counts from the end.

    Returns:
        Tokens of shape `(batch, time)`, with a mask. A row's score is the log-probability of
        the one alignment that was read.

    Examples:
        >>> best = kv.decoding.ctc_greedy(np.eye(3)[[[1, 1, 0, 1, 2]]], [4])
        >>> keras.ops.convert_to_numpy(best.tokens).tolist()
        [[1, 1, 0, 0, 0]]
    """
    return _search(CTCSearch(blank), logits, valid_length)


def ctc_beam_search(
    logits: Tensor, valid_length: Any = None, *, beam_width: int = 4, blank: int = 0
) -> Decoded:
    """Keeps the likeliest few labels of each row, adding up the alignments of each.

    Args:
        logits: As in `ctc_greedy`.
        valid_length: As in `ctc_greedy`.
        beam_width: The number of labels that the search keeps, and returns.
        blank: As in `ctc_greedy`.

    Returns:
        Tokens of shape `(batch, beams, time)`, best first. A score is the log-probability of
        those alignments of a label that stayed in the beam. Beams for which no label is left
        have length 0 and score `-inf`.

    Examples:
        >>> logits = np.log([[[0.6, 0.4], [0.6, 0.4]]])  # Greedy decoding finds only blanks.
        >>> best = kv.decoding.ctc_beam_search(logits, beam_width=2)
        >>> keras.ops.convert_to_numpy(best.lengths).tolist()
        [[1, 0]]
    """
    check_integer("beam_width", beam_width)
    return _search(CTCSearch(blank, beam_width), logits, valid_length)


def _search(layer: keras.Layer, x: Any, valid_length: Any, **kwargs: Any) -> Decoded:
    x = x if hasattr(x, "shape") else to_tensor(x)
    return Decoded(*call_new(layer, x, valid_length=valid_length, **kwargs))


class _LabelSearch(SequenceLayer):
    """A search as a layer, so that a functional model can hold it."""

    _always_masks = True  # The mask of its tokens does not mean that it has found any padding.

    time_behaviour = "global"
    beam_width: int | None = None  # None gives one result a row, with no axis of beams.

    def compute_output_spec(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        dtype = "float64" if dtype_of(x) == "float64" else "float32"
        return result_specs(x.shape[0], self.beam_width, x.shape[1], dtype)

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches that of the tokens.

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return [] if self.beam_width else [outputs[0]]


@keras.saving.register_keras_serializable("keras_varlen")
class Viterbi(_LabelSearch):
    def call(self, scores: Tensor, transitions: Tensor, valid_length: Any = None) -> Nest:
        scores, mask = self._masked_input(scores, valid_length, None)
        chain = Chain.of(scores, transitions, mask)
        tags, best = chain.viterbi()
        return with_mask(tags, chain.mask), masking.count(chain.mask), best


@keras.saving.register_keras_serializable("keras_varlen")
class CTCSearch(_LabelSearch):
    def __init__(self, blank: int = 0, beam_width: int | None = None, **kwargs: Any) -> None:
        check_integer("blank", blank)
        check_count("beam_width", beam_width, 1)
        super().__init__(**kwargs)
        self.blank, self.beam_width = int(blank), beam_width and int(beam_width)

    def build(self, logits_shape: Any) -> None:
        ctc.blank_index(self.blank, keras.KerasTensor(logits_shape))

    def call(self, logits: Tensor, valid_length: Any = None) -> Nest:
        logits, mask = self._masked_input(logits, valid_length, None)
        tokens, lengths, scores = ctc.search(logits, mask, self.blank, self.beam_width)
        valid = masking.first_steps(lengths, ops.shape(logits)[1])
        valid = masking.as_alternatives(valid) if self.beam_width else valid
        return with_mask(tokens, valid), lengths, scores

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "blank": self.blank, "beam_width": self.beam_width}
