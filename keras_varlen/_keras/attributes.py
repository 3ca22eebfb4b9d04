"""Attributes on tensors that take none, such as JAX's.

Keras keeps those in a table for each thread, by the tensor's id. If the garbage collector frees a
tensor in another thread, its entry stays, and passes to the next tensor that has that id.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from keras.src.backend.common import global_state

_attached: dict[tuple[int, str], Any] = {}  # Our own attributes, for all threads


def set_tensor_attr(tensor: Any, name: str, value: Any) -> None:
    try:
        setattr(tensor, name, value)
    except AttributeError:
        key = id(tensor), name
        if value is not None or key in _attached:
            weakref.finalize(tensor, _attached.pop, key, None)
            _attached[key] = value


def get_tensor_attr(tensor: Any, name: str) -> Any:
    return getattr(tensor, name, _attached.get((id(tensor), name)))


def sharing_masks() -> Callable[[], None]:
    """An initializer that gives a new thread this one's table of Keras masks."""
    table = vars(global_state.GLOBAL_STATE_TRACKER).setdefault("_keras_mask_dict", {})
    return functools.partial(global_state.set_global_attribute, "_keras_mask_dict", table)
