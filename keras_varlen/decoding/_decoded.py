"""The result of every search."""

from typing import NamedTuple

from keras_varlen._backend.types import Tensor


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
