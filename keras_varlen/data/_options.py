"""The options that say what the columns of a data set are, and how a model wants them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_varlen._backend.types import Nest
from keras_varlen._host.signature import Axes

ANY_PADDING: Any = object()
"""A `padding_value` for a model that will be read for leaks: its own value, or else zeros."""


class Mask(NamedTuple):
    column: str
    level: int
    dtype: str


class Form(NamedTuple):
    """A model's first argument."""

    structure: Nest  # Holds indices into `leaves`
    leaves: list[str | Mask | Axes]  # A column's name, its mask, or the axes of lengths


@dataclass(frozen=True)
class Options:
    """What `Batches` and `bucket` share. Only a model sets those after `max_length`."""

    padding_value: Any
    per_step: Any
    shared_lengths: bool
    axes: Any
    with_lengths: bool
    target_padding_value: Any
    max_length: int | None = None
    form: Form | None = None
    left: frozenset[str] = frozenset()  # The inputs that are padded on the left
    masked: Mapping[str, str] = field(default_factory=dict)  # The ends at which it masks a value
    moves_steps: bool = False  # Whether a layer puts each row's outputs first, as strides do
    widths: Mapping[tuple[str, int], int] = field(default_factory=dict)  # By column and level
    rows: int | None = None
