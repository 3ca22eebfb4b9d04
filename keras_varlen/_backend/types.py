"""Names for values whose concrete type depends on the Keras backend."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
"""A backend tensor, or an array that converts to one."""

Tensors: TypeAlias = tuple[Tensor, ...]

Nest: TypeAlias = Any
"""A tensor, or lists, tuples, dicts and namedtuples of them."""

Size: TypeAlias = Any
"""The size of an axis: an `int`, or a scalar that stands for one while tracing."""

Shape: TypeAlias = tuple[int | None, ...]
