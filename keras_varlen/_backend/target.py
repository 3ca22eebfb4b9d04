"""The runtime that a graph is being traced for, where that is not this process."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from keras_varlen._backend.types import Tensor
from keras_varlen._keras import hooks

_runtime: ContextVar[str | None] = ContextVar("runtime", default=None)


def runtime() -> str | None:
    """What the enclosing `running_on` was given, and otherwise None."""
    return _runtime.get()


def running_on(runtime: str | None) -> AbstractContextManager[None]:
    """Within this, layers use only the operations that `runtime` has.

    Args:
        runtime: `"xla"` is TensorFlow with XLA on any host, and `"saved_model"` is
            TensorFlow without it. `"onnx"` and `"litert"` are those formats. `"loop"` is this
            process on the loop engine, which compiles nothing and so suits a check.
    """
    return hooks.setting(_runtime, runtime)


def defer_where(stand_in: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """LiteRT cannot select among strings, so the lookup that takes `stand_in` selects ids."""
    stand_in._kv_deferred_where = condition, x, y
    return stand_in


def deferred_where(x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    return getattr(x, "_kv_deferred_where", None)
