"""Carries the logits that Keras keeps on a softmax or a sigmoid through a call on groups."""

from collections.abc import Sequence
from typing import TypeVar

from keras import ops

from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._keras import get_mask, logits_of, set_mask, with_logits

Entry = TypeVar("Entry")


class Logits:
    """Lets logits travel as further outputs, each described like the output that owns it."""

    def __init__(self, may_have: Sequence[bool]) -> None:
        self._count = len(may_have)
        self._owners = [index for index, flag in enumerate(may_have) if flag]
        self._found: set[int] = set()  # The owners that have any in the real call

    def described(self, entries: Sequence[Entry]) -> list[Entry]:
        return [*entries, *(entries[index] for index in self._owners)]

    def beside(self, outputs: list[Tensor]) -> list[Tensor]:
        """The flat outputs of one call, followed by their logits."""
        self._found = {index for index in self._owners if logits_of(outputs[index]) is not None}

        def own(index: int) -> Tensor:
            y = outputs[index]
            logits = ops.copy(ops.cast(logits_of(y), y.dtype)) if index in self._found else y
            set_mask(logits, get_mask(y))
            return logits

        return [*outputs, *map(own, self._owners)]

    def attached(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Undoes `beside`, for the whole batch."""
        outputs = list(results[: self._count])
        for index, logits in zip(self._owners, results[self._count :], strict=True):
            if index in self._found:
                y, mask = with_logits(outputs[index], logits), get_mask(outputs[index])
                outputs[index] = y if mask is None else masking.fill_output(y, mask)
                set_mask(outputs[index], mask)
        return outputs
