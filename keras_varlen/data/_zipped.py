"""Tells the tuples of `zip(*pairs)`, which hold examples, from tuples of columns."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

ADVICE = (
    "Dicts and tuples are read as several columns, so put the rows of one in a list, as "
    "`map(list, zip(*pairs))` does."
)


def holds_examples(sequences: Any, targets: Any) -> bool:
    """Whether these are two tuples of one size whose entries cannot be columns."""
    if not (type(sequences) is type(targets) is tuple and len(sequences) == len(targets) > 0):
        return False
    if any(isinstance(part, Mapping | tuple) for part in (*sequences, *targets)):
        return False
    if not all(isinstance(row, Sized) and not _is_single(row) for row in sequences):
        return False
    return (
        all(map(_is_single, targets))
        or len(set(map(len, sequences))) > 1
        or all(_is_single(next(iter(row), 0)) and not hasattr(row, "columns") for row in sequences)
    )


def _is_single(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "shape", None) == ()
