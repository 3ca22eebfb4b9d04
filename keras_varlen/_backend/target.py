"""The runtime that a graph is being traced for, if it must do without XLA."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from keras_varlen._backend.types import Tensor

_runtime: ContextVar[str | None] = ContextVar("runtime", default=None)


def runtime() -> str | None:
    """A format of `kv.export` within `plain_ops`, and otherwise None."""
    return _runtime.get()


@contextlib.contextmanager
def plain_ops(runtime: str | None) -> Iterator[None]:
    """Within this, every cell runs on the loop engine, in ops that `runtime` has."""
    token = _runtime.set(runtime)
    try:
        yield
    finally:
        _runtime.reset(token)


def defer_where(stand_in: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """LiteRT cannot select among strings, so the lookup that takes `stand_in` selects ids."""
    stand_in._kv_deferred_where = condition, x, y
    return stand_in


def deferred_where(x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    return getattr(x, "_kv_deferred_where", None)
