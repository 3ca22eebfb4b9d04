"""Which columns of a data set are sequences, and how they make up a batch."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._host.signature import Axes, Signature


def split(data: Any, name: str) -> tuple[Nest, dict[str, Any]]:
    """The structure of nested dicts and tuples, and each of their columns by name.

    The structure holds those names. A list is a column, never a nest.
    """
    columns = {}

    def visit(part: Any, name: str) -> Nest:
        if isinstance(part, Mapping):
            return {key: visit(value, f"{name}[{key!r}]") for key, value in part.items()}
        if isinstance(part, tuple):
            parts = [visit(value, f"{name}[{i}]") for i, value in enumerate(part)]
            return type(part)(*parts) if hasattr(part, "_fields") else tuple(parts)
        columns[name] = part
        return name

    return (None if data is None else visit(data, name)), columns


def for_each(option: Any, structure: Nest, name: str) -> dict[str, Any]:
    """An option for each column, from one value or a nest of them like `structure`."""
    names = [] if structure is None else tree.flatten(structure)
    if not isinstance(option, Mapping | tuple):
        return dict.fromkeys(names, option)
    given, values = split(option, name)
    paths = [[path for path, _ in tree.flatten_with_path(s)] for s in (given, structure)]
    if paths[0] != paths[1]:
        raise ValueError(f"`{name}` must be one value, or have an entry for each of {names}.")
    return {column: values[key] for column, key in zip(names, tree.flatten(given), strict=True)}


Axis: TypeAlias = tuple[str, int]
"""A time axis of a column: its name, and 0 for the outer level or 1 for the inner one."""


@dataclass(frozen=True)
class Layout:
    """The columns of a data set, by name."""

    signature: Signature
    inputs: Nest
    targets: Nest
    weights: Mapping[str, Sequence[str]]  # The columns whose product weighs each target
    depths: Mapping[str, int]  # How many axes of each column are padded. Inputs come first.
    modes: Mapping[str, Any]  # Each target's `per_step`, as it was given
    loss_depths: Mapping[str, int]  # How many time axes the loss of each target has
    shared_lengths: bool
    with_lengths: bool

    @property
    def sequences(self) -> list[str]:
        return [name for name in tree.flatten(self.inputs) if self.depths[name]]

    @property
    def axes(self) -> list[Axis]:
        """All that are padded, in the order of a plan's widths."""
        return [(name, level) for name, depth in self.depths.items() for level in range(depth)]

    @property
    def outer(self) -> list[int]:
        """The indices of the axes whose lengths decide an example's bucket."""
        return [index for index, (_, level) in enumerate(self.axes) if level == 0]

    def keys(self, lengths: np.ndarray) -> np.ndarray:
        """What decides each example's bucket, from its `(examples, axes)` lengths."""
        return lengths[:, self.outer].max(axis=1, initial=1)

    def by_column(self, values: Iterable[Any]) -> dict[str, list[Any]]:
        """Deals a value for each of `axes` to the columns."""
        rest = iter(values)
        return {name: [next(rest) for _ in range(depth)] for name, depth in self.depths.items()}

    def areas(self, widths: np.ndarray) -> np.ndarray:
        """The steps of a padded row of all inputs, in each bucket."""
        own = self.by_column(widths.T)
        return np.sum([np.prod(own[name], axis=0) for name in self.sequences], axis=0)

    def batch(
        self,
        padded: Mapping[str, Tensor],
        lengths: Mapping[str, Sequence[Tensor]],
        step_weights: Callable[[str, int], Tensor],
        real: Tensor,
        scale: Tensor,
    ) -> tuple[Any, ...]:
        """Puts columns together as `((x, valid_length), y, sample_weight)`.

        `step_weights(name, level)` is 1 at a column's valid steps, and `real` at real rows.
        A stock loss for each row counts the empty ones, which `scale` makes up for. A
        masked loss does not count them, and padded targets need one.
        """

        def weight(target: str) -> Tensor:
            if self.loss_depths[target]:
                base = step_weights(target, self.loss_depths[target] - 1)
            elif self.depths[target]:
                base = real
            else:
                # A stock loss drops the last axis only. Keras would align the weights of
                # rows with what is then the last one, such as the horizon.
                rank = len(padded[target].shape) - 1
                base = _expand(real * scale, rank if self.modes[target] is None else min(rank, 2))
            factors = [base, *(padded[name] for name in self.weights[target])]
            rank = max(len(factor.shape) for factor in factors)
            return functools.reduce(operator.mul, (_expand(factor, rank) for factor in factors))

        x = tree.map_structure(padded.get, self.inputs)
        inputs = (x, self._valid_length(lengths)) if self.with_lengths else x
        if self.targets is None:
            return (inputs,)
        y = tree.map_structure(padded.get, self.targets)
        return inputs, y, tree.map_structure(weight, self.targets)

    def _valid_length(self, lengths: Mapping[str, Sequence[Tensor]]) -> Nest:
        names = tree.flatten(self.inputs)
        if not self.shared_lengths and all(self.depths[name] == 1 for name in names):
            return tree.map_structure(lambda name: lengths[name][0], self.inputs)
        levels: dict[Axes, Tensor] = {}
        for name, each in zip(names, self.signature.inputs, strict=True):
            levels.update(zip(each.levels, lengths[name], strict=True))
        return self.signature.valid_length(levels)


def _expand(x: Tensor, rank: int) -> Tensor:
    """Appends axes of size 1."""
    while len(x.shape) < rank:
        x = x[..., None]
    return x
