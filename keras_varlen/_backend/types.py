"""Names for values whose concrete type depends on the Keras backend."""

from collections.abc import Callable
from typing import Any, TypeAlias

Tensor: TypeAlias = Any
"""A backend tensor, or an array that converts to one."""

Tensors: TypeAlias = tuple[Tensor, ...]

Nest: TypeAlias = Any
"""A tensor, or lists, tuples, dicts and namedtuples of them."""

Pair: TypeAlias = tuple[Nest, Nest]
"""The outputs and the state of a step or a loop, in the order that its function names."""

Function: TypeAlias = Callable[..., Nest]

Size: TypeAlias = Any
"""The size of an axis: an `int`, or a scalar that stands for one while tracing."""

Shape: TypeAlias = tuple[int | None, ...]
