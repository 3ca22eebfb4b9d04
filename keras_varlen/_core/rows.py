"""Reads a choice of rows, as indices or as booleans."""

from typing import Any

import numpy as np
from keras import ops

from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core.values import dtype_of, is_traced, sizes_agree, to_numpy, to_tensor


def row_mask(rows: Any, batch: Size) -> Tensor:
    """A boolean for each row, from indices or booleans. Those on the host are checked."""
    if not is_traced(rows):
        rows = to_tensor(_checked_rows(rows, batch))
    if dtype_of(rows) == "bool":
        return ops.reshape(rows, (batch,))
    return ops.any(ops.reshape(rows, (-1, 1)) == ops.arange(batch, dtype=rows.dtype), axis=0)


def _checked_rows(rows: Any, batch: Size) -> np.ndarray:
    given = to_numpy(rows).reshape(-1)
    if given.dtype == bool and sizes_agree(given.shape, (batch,)):
        return given
    limit = batch if isinstance(batch, int) else np.inf
    if not len(given) or (given.dtype.kind in "iu" and 0 <= given.min() <= given.max() < limit):
        if len(set(given)) < len(given):
            raise ValueError(
                f"`rows` holds indices, and an index cannot repeat. Received: rows={rows!r}. "
                "Flags for each row must be booleans."
            )
        return given.astype("int32")
    raise ValueError(
        f"`rows` must hold indices below {batch}, or a boolean for each of that many rows. "
        f"Received: rows={rows!r}"
    )
