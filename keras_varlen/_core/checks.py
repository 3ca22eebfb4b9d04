"""Errors about the values of tensors, raised at once or when a TensorFlow graph runs.

Under XLA nothing can raise, so the caller must also make a bad value show in its result.
"""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import is_traced, to_numpy
from keras_varlen._keras import in_symbolic_scope


def checked_rows(x: Tensor, ok: Tensor, subject: str, *problem: Any) -> Tensor:
    """`x`, if each row is `ok`. `problem` holds words, and tensors with a number for each row."""

    def message() -> list[Any]:
        row = first_failure(ok)
        return [f"{subject} of row", row, *(_entry(part, row) for part in problem)]

    return _checked(x, ok, message)


def checked_steps(x: Tensor, ok: Tensor, subject: str, values: Tensor, problem: str) -> Tensor:
    """`x`, if each of the `(batch, time)` `values` is `ok`."""

    def message() -> list[Any]:
        first, time = first_failure(ok), ops.maximum(ops.shape(ok)[1], 1)
        place = [f"{subject} of row", first // time, "step", first % time]
        return [*place, "is", _entry(values, first), problem]

    return _checked(x, ok, message)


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
    return part if isinstance(part, str) else ops.append(part, 0)[index]


def _checked(x: Tensor, ok: Tensor, message: Callable[[], list[Any]]) -> Tensor:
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
