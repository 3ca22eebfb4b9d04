"""Which columns of a data set are sequences, and how they make up a batch."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._host.signature import Input, Signature
from keras_varlen._inputs.signature import ModelSignature

ANY_PADDING: Any = object()
"""A `padding_value` for a model that will be read for leaks: its own value, or else zeros."""


@dataclass(frozen=True)
class Options:
    """What `Batches` and `bucket` share. A model sets those from `signature` to `rows`."""

    padding_value: Any
    per_step: Any
    shared_lengths: bool
    axes: Any
    with_lengths: bool
    target_padding_value: Any
    batch_size: int | None
    max_length: int | None = None
    signature: ModelSignature | None = None
    columns: Mapping[int, str] = field(default_factory=dict)  # For each of its inputs of data
    left: frozenset[str] = frozenset()  # The inputs that are padded on the left
    masked: Mapping[str, str] = field(default_factory=dict)  # The ends at which it masks a value
    moves_steps: bool = False  # Whether a layer puts each row's outputs first, as strides do
    widths: Mapping[tuple[str, int], int] = field(default_factory=dict)  # By column and level
    rows: int | None = None
    resets: bool = False  # Whether the inputs are `(x, resets)`, as in `Chunks`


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


class Parts(NamedTuple):
    """A batch before it is weighed against the others. The dicts are by the name of a target."""

    x: Nest
    y: dict[str, Tensor]
    valid: dict[str, Tensor]  # 1 at the rows or steps that have a loss
    weights: dict[str, Tensor]  # `valid`, times the user's weights
    row_weights: dict[str, Tensor]  # `real`, times the user's weights, unless those have steps
    real: Tensor  # 1 at the rows that hold an example
    filled: Tensor  # 1 at the rows that have steps
    steps: Tensor  # (rows, axes): the valid steps of each row on each of the layout's axes
    shape: Tensor  # Its rows, then its width on each of those axes


@dataclass(frozen=True)
class Layout:
    """The columns of a data set, by name."""

    signature: Signature
    inputs: Nest
    targets: Nest
    weights: Mapping[str, str]  # The column that weighs each target, if one does
    depths: Mapping[str, int]  # How many axes of each column are padded. Inputs come first.
    modes: Mapping[str, Any]  # Each target's `per_step`, as it was given
    loss_depths: Mapping[str, int]  # How many time axes the loss of each target has
    fillers: Mapping[str, Any]  # What pads each column, if not zeros or empty strings
    options: Options
    aligned: frozenset[str]  # The columns whose steps are those of an input

    @functools.cached_property
    def target_names(self) -> list[str]:
        return [] if self.targets is None else tree.flatten(self.targets)

    @functools.cached_property
    def sequences(self) -> list[str]:
        return [name for name in tree.flatten(self.inputs) if self.depths[name]]

    @functools.cached_property
    def axes(self) -> list[Axis]:
        """All that are padded, in the order of a plan's widths."""
        return [(name, level) for name, depth in self.depths.items() for level in range(depth)]

    @property
    def outer(self) -> list[int]:
        """The indices of the axes whose lengths decide an example's bucket."""
        return [index for index, (_, level) in enumerate(self.axes) if level == 0]

    @functools.cached_property
    def fixed(self) -> dict[int, int]:
        """The widths that the model demands, by the index of their axis."""
        widths = self.options.widths
        found: dict[int, int] = {}
        for index, (name, level) in enumerate(self.axes):
            target = self._target_of(name)
            if target is not None and level < self.loss_depths[target]:
                own = {n for (_, at), n in widths.items() if at == level}
                width = widths.get((target, level), own.pop() if len(own) == 1 else None)
            else:
                width = widths.get((name, level))
            found |= {index: width} if width else {}
        return found

    def side(self, name: str) -> str:
        """Where a column's padding goes. Labels for each step lie where the outputs do."""
        left, target = self.options.left, self._target_of(name)
        if target is None or not left:
            return "left" if name in left else "right"
        if not self.loss_depths[target] or (self.modes[target] and self.options.moves_steps):
            return "right"
        if left != set(self.sequences):
            raise ValueError(
                f"The model pads {sorted(left)} on the left and others on the right, so it is open "
                f"where the steps of `{target}` lie. Pad all its sequences on one side."
            )
        return "left"

    def _target_of(self, name: str) -> str | None:
        """The target that a column is, or weighs."""
        return next((key for key in self.modes if name in (key, self.weights.get(key))), None)

    def by_column(self, values: Iterable[Any]) -> dict[str, list[Any]]:
        """Deals a value for each of `axes` to the columns."""
        rest = iter(values)
        return {name: [next(rest) for _ in range(depth)] for name, depth in self.depths.items()}

    def areas(self, widths: np.ndarray) -> np.ndarray:
        """The steps of a padded row of all inputs, in each bucket."""
        own = self.by_column(widths.T)
        return np.sum([np.prod(own[name], axis=0) for name in self.sequences], axis=0)

    def parts(
        self,
        padded: Mapping[str, Tensor],
        lengths: Mapping[str, Sequence[Tensor]],
        real: np.ndarray,
    ) -> Parts:
        """Puts padded columns together."""

        def steps(name: str, level: int, dtype: str) -> np.ndarray:
            places = np.arange(padded[name].shape[1 + level])
            places = places[:: -1 if self.side(name) == "left" else 1]
            return (places < lengths[name][level][..., None]).astype(dtype)

        filled = np.any([lengths[name][0] for name in self.sequences], axis=0).astype("float32")
        counts = [lengths[name][level].reshape(len(real), -1).sum(1) for name, level in self.axes]
        shape = len(real), *(padded[name].shape[1 + level] for name, level in self.axes)
        x = self._inputs(padded, lengths, steps)
        found = Parts(x, {}, {}, {}, {}, real, filled, np.stack(counts, axis=1), np.array(shape))
        for name in self.target_names:
            if self.loss_depths[name]:
                valid = steps(name, self.loss_depths[name] - 1, "float32")
            else:
                # A stock loss drops the last axis only. Keras would align the weights of
                # rows with what is then the last one, such as the horizon.
                rank = 1 if self.depths[name] else len(padded[name].shape) - 1
                valid = expand(real, rank if self.modes[name] is None else min(rank, 2))
            given = padded[self.weights[name]] if name in self.weights else real
            found.y[name], found.valid[name] = padded[name], valid
            found.weights[name] = product([valid, given])
            found.row_weights[name] = real * given if given.ndim == 1 else None
        return found

    def described(self) -> Nest:
        """A batch's inputs, with an `Input` in the place of each. Data have their column's name."""
        pairs = zip(tree.flatten(self.inputs), self.signature.inputs, strict=True)
        data = {name: replace(each, name=name) for name, each in pairs}
        lengths = {n: [Input("", a, is_length=True) for a in x.levels] for n, x in data.items()}
        return self._inputs(data, lengths, lambda n, at, _: replace(lengths[n][at], is_mask=True))

    def _inputs(
        self,
        padded: Mapping[str, Any],
        lengths: Mapping[str, Sequence[Any]],
        steps: Callable[[str, int, str], Any],
    ) -> Nest:
        names = tree.flatten(self.inputs)
        pairs = zip(names, self.signature.inputs, strict=True)
        axes = {own: (name, len(own) - 1) for name, each in pairs for own in each.levels}
        levels = {own: lengths[name][level] for own, (name, level) in axes.items()}
        if (taken := self.options.signature) is not None:
            told = (each for each in taken.inputs if each.is_length)
            leaves = {index: padded[name] for index, name in self.options.columns.items()}
            leaves |= {
                x.index: steps(*axes[x.axes], x.dtype) if x.is_mask else levels[x.axes]
                for x in told
            }
            return tree.map_structure(leaves.get, tree.lists_to_tuples(taken.structure))
        x = tree.map_structure(padded.get, self.inputs)
        if self.options.resets:
            return x[0], self.signature.valid_length(levels), x[1]
        if not self.options.with_lengths:
            return x
        if not self.options.shared_lengths and all(self.depths[name] == 1 for name in names):
            return x, tree.map_structure(lambda name: lengths[name][0], self.inputs)
        return x, self.signature.valid_length(levels)


def expand(x: Tensor, rank: int) -> Tensor:
    """Appends axes of size 1."""
    while len(x.shape) < rank:
        x = x[..., None]
    return x


def product(factors: list[Tensor]) -> Tensor:
    rank = max(len(factor.shape) for factor in factors)
    return functools.reduce(operator.mul, (expand(factor, rank) for factor in factors))
