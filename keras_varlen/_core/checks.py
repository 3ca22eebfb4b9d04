"""Errors about the values of tensors, raised at once or when a TensorFlow graph runs.

Under XLA nothing can raise, so the caller must also make a bad value show in its result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core.values import dtype_of, is_traced, sizes_agree, to_numpy, to_tensor
from keras_varlen._keras import in_symbolic_scope


class PaddingWarning(UserWarning):
    """Padding may reach a result. The message names the cause and the cure.

    To make such a warning an error, call
    `warnings.simplefilter("error", kv.PaddingWarning)`.
    """


def checked_rows(x: Tensor, ok: Tensor, subject: str, *problem: Any) -> Tensor:
    """`x`, if each row is `ok`. `problem` holds words, sizes, and a number for each row."""

    def message() -> list[Any]:
        row = first_failure(ok)
        return [f"{subject} of row", row, *(_entry(part, row) for part in problem)]

    return checked(x, ok, message)


def checked_steps(x: Tensor, ok: Tensor, subject: str, values: Tensor, *problem: Any) -> Tensor:
    """`x`, if each of the `(batch, time)` `values` is `ok`."""

    def message() -> list[Any]:
        first, time = first_failure(ok), ops.maximum(ops.shape(ok)[1], 1)
        place = [f"{subject} of row", first // time, "step", first % time]
        return [*place, "is", _entry(values, first), *problem]

    return checked(x, ok, message)


def checked_ids(values: Tensor, count: int, subject: str, kind: str) -> tuple[Tensor, Tensor]:
    """`(batch, time)` values as int32 ids below `count`, and the rows in which they all were."""
    ids = ops.clip(ops.cast(values, "int32"), 0, count - 1)
    known = ops.equal(ops.cast(ids, "float32"), ops.cast(values, "float32"))
    problem = f"but the {kind} are whole numbers from 0 to {count - 1}."
    return checked_steps(ids, known, subject, values, problem), ops.all(known, axis=1)


def first_failure(ok: Tensor) -> Tensor:
    """The flat index of the first False, or 0 if there is none."""
    return ops.cast(ops.argmin(ops.append(ops.cast(ok, "int32"), 1)), "int32")


def _entry(part: Any, index: Tensor) -> Any:
    # A graph makes the message even when all is well, and then the tensor may be empty.
    return ops.append(part, 0)[index] if len(getattr(part, "shape", ())) else part


def checked(x: Tensor, ok: Tensor, message: Callable[[], list[Any]]) -> Tensor:
    if in_symbolic_scope():  # Keras infers shapes on made-up values.
        return x
    if is_traced(ok):
        return native.checked(x, ok, message)
    if not ops.all(ok):
        words = (
            part if isinstance(part, str) else f"{to_numpy(part).item():.10g}" for part in message()
        )
        raise ValueError(" ".join(words))
    return x


def row_mask(rows: Any, batch: Size) -> Tensor:
    """A boolean for each row, from indices or booleans. Those on the host are checked."""
    if not is_traced(rows):
        rows = to_tensor(_host_rows(rows, batch))
    if dtype_of(rows) == "bool":
        return ops.reshape(rows, (batch,))
    return ops.any(ops.reshape(rows, (-1, 1)) == ops.arange(batch, dtype=rows.dtype), axis=0)


def _host_rows(rows: Any, batch: Size) -> np.ndarray:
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
