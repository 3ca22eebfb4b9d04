"""What each column of a data set is, and how the columns make up a batch."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from keras import tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._host.columns import Column, measured
from keras_varlen._host.signature import Input, Signature

Axis: TypeAlias = tuple[str, int]
"""A time axis of a column: its name, and 0 for the outer level or 1 for the inner one."""

Entries: TypeAlias = Mapping[str, Sequence[Any]]
"""Some examples that have been checked, as their entries in each column."""

ANY_PADDING: Any = object()
"""A `padding_value` for a model that will be read for leaks: its own value, or else zeros."""


@dataclass(frozen=True)
class ColumnOptions:
    """The user's options about columns. A model sets those from `form` on."""

    padding_value: Any = None
    per_step: Any = None
    shared_lengths: bool = True
    axes: Any = None
    with_lengths: bool = True
    target_padding_value: Any = None
    batch_size: int | None = None
    resets: bool = False  # Whether the inputs are `(x, resets)`, as in `Chunks`
    form: Nest = None  # As `Table.form`
    left: frozenset[str] = frozenset()  # The inputs that are padded on the left
    masked: Mapping[str, str] = field(default_factory=dict)  # The ends at which it masks a value
    moves_steps: bool = False  # Whether a layer puts each row's outputs first, as strides do
    widths: Mapping[Axis, int | None] = field(default_factory=dict)
    rows: int | None = None


@dataclass(frozen=True)
class Field:
    """What one column is: an input, a target, or the weights of a target."""

    like: Column  # Entries of it, whose dtype and shape all batches have
    depth: int  # How many of its axes are padded
    filler: Any = None  # What pads it, if not zeros or empty strings
    side: str = "right"
    widths: Sequence[int | None] = ()  # Those that the model demands, by level
    is_aligned: bool = True  # Whether its steps are those of an input
    per_step: Any = None  # As it was given for a target
    loss_depth: int = 0  # How many time axes the loss of a target has


class Parts(NamedTuple):
    """A batch before it is weighed against the others. The dicts are by the name of a target."""

    x: Nest
    y: dict[str, Tensor]
    valid: dict[str, Tensor]  # 1 at the rows or steps that have a loss
    weights: dict[str, Tensor]  # `valid`, times the user's weights
    real: Tensor  # 1 at the rows that hold an example
    filled: Tensor  # 1 at the rows that have steps
    steps: Tensor  # (rows, axes): the valid steps of each row on each of the table's axes
    bucket: Tensor  # Its index, for each row


@dataclass(frozen=True)
class Table:
    """The columns of a data set. `inputs` and `targets` are nests of their names."""

    fields: Mapping[str, Field]  # Those of the inputs come first.
    inputs: Nest
    targets: Nest
    signature: Signature
    options: ColumnOptions

    @functools.cached_property
    def target_names(self) -> list[str]:
        return names_in(self.targets)

    @functools.cached_property
    def sequences(self) -> list[str]:
        return [name for name in names_in(self.inputs) if self.fields[name].depth]

    @functools.cached_property
    def axes(self) -> list[Axis]:
        """All that are padded, in the order of a plan's widths."""
        return [(name, level) for name, each in self.fields.items() for level in range(each.depth)]

    @property
    def outer(self) -> list[int]:
        """The indices of the axes whose lengths decide an example's bucket."""
        return [index for index, (_, level) in enumerate(self.axes) if level == 0]

    @property
    def fixed(self) -> dict[int, int]:
        """The widths that the model demands, by the index of their axis."""
        widths = (self.fields[name].widths[level] for name, level in self.axes)
        return {index: width for index, width in enumerate(widths) if width}

    @property
    def entries(self) -> Entries:
        """The examples that were read to make this table."""
        return {name: each.like.rows for name, each in self.fields.items()}

    @property
    def structure(self) -> tuple[Nest, Nest, Nest]:
        """The names of the columns, nested as `(sequences, targets, sample_weight)`."""
        return self.inputs, self.targets, tree.map_structure(weights_of, self.targets)

    @functools.cached_property
    def form(self) -> Nest:
        """A batch's `x`, with an `Input` for each array. Each has the name of its column."""
        if (options := self.options).form is not None:
            return options.form
        pairs = zip(names_in(self.inputs), self.signature.inputs, strict=True)
        data = {name: replace(each, name=name) for name, each in pairs}
        told = {a: Input(name, a, is_length=True) for name, x in data.items() for a in x.levels}
        x, valid_length = join(self.inputs, data), self.signature.valid_length(told)
        if options.resets:
            return x[0], valid_length, x[1]
        if not options.shared_lengths and all(len(each.axes) == 1 for each in data.values()):
            valid_length = tree.map_structure(lambda each: told[each.axes], x)
        return (x, valid_length) if options.with_lengths else x

    def measure(
        self, entries: Entries, combine: Callable[..., int] = max
    ) -> dict[Axis, np.ndarray]:
        """Each example's length on each axis. `combine` makes one of its inner lengths."""
        return {(name, level): measured(entries[name], level, combine) for name, level in self.axes}

    def by_column(self, widths: Iterable[Any]) -> dict[str, list[int]]:
        """Deals a width for each of `axes` to the columns."""
        rest = iter(widths)
        return {name: [next(rest) for _ in range(each.depth)] for name, each in self.fields.items()}

    def blank(self, widths: Sequence[int], rows: int) -> Parts:
        return self.parts(dict.fromkeys(self.fields, ()), widths, rows)

    def parts(self, entries: Entries, widths: Sequence[int], rows: int, bucket: int = 0) -> Parts:
        """Pads examples to a width for each axis, and fills the batch up with empty rows."""
        padded, lengths, own_widths = {}, {}, self.by_column(widths)
        weighing = set(map(weights_of, self.target_names))
        for name, each in self.fields.items():
            x, lengths[name] = each.like.padded(
                entries[name],
                own_widths[name],
                rows=rows,
                padding_value=each.filler,
                dtype="float32" if name in weighing else None,
                side=each.side,
            )
            padded[name] = native.from_strings(x) if each.like.is_text else x

        def mask(name: str, level: int, dtype: str) -> np.ndarray:
            places = np.arange(own_widths[name][level])
            places = places[::-1] if self.fields[name].side == "left" else places
            return (places < lengths[name][level][..., None]).astype(dtype)

        def array(x: Any) -> Tensor:
            if x.is_mask:
                return mask(x.name, len(x.axes) - 1, x.dtype)
            return lengths[x.name][len(x.axes) - 1] if x.is_length else padded[x.name]

        real = (np.arange(rows) < len(entries[self.sequences[0]])).astype("float32")
        y, valid, weights = {name: padded[name] for name in self.target_names}, {}, {}
        for name, each in ((name, self.fields[name]) for name in y):
            if each.loss_depth:
                valid[name] = mask(name, each.loss_depth - 1, "float32")
            else:
                # A stock loss drops the last axis only. Keras would align the weights of
                # rows with what is then the last one, such as the horizon.
                rank = 1 if each.depth else len(y[name].shape) - 1
                valid[name] = expand(real, rank if each.per_step is None else min(rank, 2))
            weights[name] = product(valid[name], padded.get(weights_of(name), real))
        filled = np.any([lengths[name][0] for name in self.sequences], axis=0).astype("float32")
        steps = [lengths[name][level].reshape(rows, -1).sum(1) for name, level in self.axes]
        x = tree.map_structure(array, self.form)
        return Parts(x, y, valid, weights, real, filled, np.stack(steps, 1), np.full(rows, bucket))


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


def join(structure: Nest, columns: Mapping[Any, Any]) -> Nest:
    """Reverses `split`. A column that is not there becomes None."""
    return tree.map_structure(columns.get, structure)


def names_in(structure: Nest) -> list[str]:
    return [] if structure is None else tree.flatten(structure)


def weights_of(target: str) -> str:
    """The name of the column that weighs a target."""
    return f"sample_weight of {target}"


def for_each(option: Any, structure: Nest, name: str) -> dict[str, Any]:
    """An option for each column, from one value or a nest of them like `structure`."""
    names = names_in(structure)
    if not isinstance(option, Mapping | tuple):
        return dict.fromkeys(names, option)
    given, values = split(option, name)
    paths = [[path for path, _ in tree.flatten_with_path(s)] for s in (given, structure)]
    if paths[0] != paths[1]:
        raise ValueError(f"`{name}` must be one value, or have an entry for each of {names}.")
    return {column: values[key] for column, key in zip(names, tree.flatten(given), strict=True)}


def expand(x: Tensor, rank: int) -> Tensor:
    """Appends axes of size 1."""
    return x.reshape(*x.shape, *[1] * (rank - x.ndim))


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Multiplies arrays whose first axes match."""
    return expand(a, b.ndim) * expand(b, a.ndim)
