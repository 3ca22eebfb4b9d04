"""Reads examples that are in memory as columns, and tells what each column is."""

import copy
from collections.abc import Container, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import scalar
from keras_varlen._host import frames
from keras_varlen._host.columns import Column
from keras_varlen._host.rows import UnevenStepsError
from keras_varlen._host.signature import Signature
from keras_varlen._inputs import from_data
from keras_varlen.data import _layout, _model, _targets
from keras_varlen.data._layout import Layout, Options, Parts

_UNZIP = (
    "Dicts and tuples are read as several columns, so put the rows of one in a list, as "
    "`map(list, zip(*pairs))` does."
)


@dataclass(frozen=True)
class Table:
    """Checked examples, column by column."""

    columns: dict[str, Column]
    layout: Layout
    binds_shapes: bool = True  # Whether examples that are read like these must have their shapes

    def entries(self) -> list[tuple[Nest, dict[str, Any]]]:
        """The structure and the columns of the inputs, of the targets and of their weights."""
        layout = self.layout
        found = {n: c.rows[:, 0] if c.is_scalar else c.rows for n, c in self.columns.items()}
        weights = {name: found.get(f"sample_weight of {name}") for name in layout.target_names}
        return [
            (layout.inputs, {name: found[name] for name in tree.flatten(layout.inputs)}),
            (layout.targets, {name: found[name] for name in layout.target_names}),
            (layout.targets, weights),
        ]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, examples: Sequence[int]) -> "Table":
        return self.with_rows({n: [c.rows[i] for i in examples] for n, c in self.columns.items()})

    def with_rows(self, rows: Mapping[str, Sequence[Any]]) -> "Table":
        """Other rows that have been checked like these, cut to `max_length`."""
        columns = {name: copy.copy(column) for name, column in self.columns.items()}
        limit = self.layout.options.max_length
        for name, column in columns.items():
            is_cut = limit is not None and name in self.layout.aligned
            column.rows = [row[:limit] for row in rows[name]] if is_cut else rows[name]
            column.lengths = np.array(list(map(len, column.rows)), "int64")
            if not self.layout.depths[name] and not len(column):
                column.lengths = self.columns[name].lengths[:1]  # It gives empty rows their shape.
        return replace(self, columns=columns)

    def require_cuttable(self) -> None:
        for name in self.layout.target_names:
            if self.columns[name].varies and name not in self.layout.aligned:
                raise ValueError(
                    f"`max_length` would cut some rows, but the steps of `{name}` are not theirs, "
                    "so it is open what remains of those labels. Cut or drop such rows yourself."
                )

    def parts(self, widths: Sequence[int], rows: int) -> Parts:
        """All examples, padded to a width for each axis and filled up with empty rows."""
        layout, padded, lengths = self.layout, {}, {}
        own = layout.by_column(widths)
        for name, column in self.columns.items():
            x, lengths[name] = column.take(
                range(len(self)),
                own[name],
                rows=rows,
                padding_value=layout.fillers.get(name),
                dtype="float32" if name in layout.weights.values() else None,
                side=layout.side(name),
            )
            padded[name] = native.from_strings(x) if column.is_text else x
        return layout.parts(padded, lengths, (np.arange(rows) < len(self)).astype("float32"))


def read(
    sequences: Any,
    targets: Any,
    sample_weight: Any,
    options: Options,
    model: keras.Model | None,
    varying: Container[str] = (),
) -> Table:
    """Checks a data set, and tells what each column is. Those in `varying` are sequences."""
    if _holds_examples(sequences, targets):
        sequences, targets = list(sequences), list(targets)
        sample_weight = list(sample_weight) if type(sample_weight) is tuple else sample_weight
    inputs, outputs, data = _named(sequences, targets, sample_weight)
    if model is not None and not getattr(model, "built", True):
        data = {name: list(x) if isinstance(x, Iterator) else x for name, x in data.items()}
        build_for(model, tree.map_structure(data.get, inputs), options)
    options = _model.fitted(options, model, inputs, outputs)
    columns, signature = _read_inputs(inputs, data, options, {}, varying)
    depths = {name: len(each.axes) for name, each in zip(columns, signature.inputs, strict=True)}
    timed = [column for name, column in columns.items() if depths[name]]
    given = _layout.for_each(options.padding_value, inputs, "padding_value")
    fillers = {name: value for name, value in given.items() if value is not None and depths[name]}
    for name, value in fillers.items():
        scalar(value, columns[name].dtype)

    modes = _targets.modes_of(options.per_step, outputs)
    given = _layout.for_each(options.target_padding_value, outputs, "target_padding_value")
    usual_depth = None if 2 in depths.values() else 1
    weights: dict[str, str] = {}
    loss_depths, aligned = {}, {name for name in columns if depths[name]}
    for name, mode in modes.items():
        depth = {"outer": 1, "inner": 2}.get(mode, usual_depth)
        target = columns[name] = Column(data[name], name, depth)
        target.varies |= name in varying
        _check_counts(columns)
        steps = loss_depths[name] = _loss_depth(target, name, mode, timed)
        depths[name] = target.depth if steps or target.varies or target.depth == 2 else 0
        if given[name] is not None:
            fillers[name] = scalar(given[name], target.dtype, "target_padding_value").item()
        found = _read_weights(columns, name, data, steps)
        weights |= dict(zip([name], found, strict=False))
        depths |= found
        if steps and not all(_difference(target, x, 0) for x in timed):
            aligned |= {name, *filter(depths.get, found)}
    parts = signature, inputs, outputs, weights, depths, modes, loss_depths, fillers, options
    layout = Layout(*parts, frozenset(aligned))
    return Table(columns, layout)


def build_for(model: keras.Model, sequences: Any, options: Options) -> None:
    """A model has no signature until it is built. With one input, its layers tell enough."""
    if isinstance(sequences, Mapping | tuple):
        raise ValueError(
            f"Model {model.name!r} does not show yet how it takes several inputs. Call it on one "
            "batch first, or make it a functional model."
        )
    options = replace(options, padding_value=None, with_lengths=_model.takes_lengths(model))
    options = replace(options, per_step=None, target_padding_value=None)
    _model.build(model, read(sequences, None, None, options, None))


def read_like(
    like: Table, sequences: Any, targets: Any, sample_weight: Any, transformed: bool = False
) -> Table:
    """Checks further examples of a data set, whose columns are what they are in `like`."""
    layout, (inputs, outputs, data) = like.layout, _named(sequences, targets, sample_weight)
    if (inputs, outputs) != (layout.inputs, layout.targets):
        raise ValueError(f"These examples hold {list(data)}, but others hold {list(like.columns)}.")
    orders = {n: column.order for n, column in like.columns.items() if like.binds_shapes}
    options = replace(layout.options, axes={x.name: x.entry for x in layout.signature.inputs})
    columns, _ = _read_inputs(inputs, data, options, orders)
    for name, steps in layout.loss_depths.items():
        target = columns[name] = Column(
            data[name], name, like.columns[name].depth, orders.get(name)
        )
        timed = [columns[each] for each in layout.sequences if columns[each].depth >= steps]
        if (
            steps
            and not layout.modes[name]
            and all(_difference(target, x, steps - 1) for x in timed)
        ):
            problem = _targets.not_transformed(name) if transformed else _targets.unequal(name)
            raise ValueError(problem + _difference(target, timed[0], steps - 1))
        _read_weights(columns, name, data, steps)
    for name, column in like.columns.items() if like.binds_shapes else ():
        columns[name] = _shaped_like(columns[name], column, name, layout.depths[name])
    return Table(columns, layout)


def _shaped_like(column: Column, like: Column, name: str, depth: int) -> Column:
    """Each batch must have the same dtype, and the same sizes on the axes that are not padded."""

    def shape(each: Column) -> Any:
        return (*([] if depth or each.is_scalar else set(each.lengths.tolist())), *each.features)

    is_empty = not column.longest(column.depth - 1).any()
    if not is_empty and (shape(column), column.is_text) != (shape(like), like.is_text):
        raise ValueError(
            f"`{name}` has {'steps' if depth else 'entries'} of shape {shape(column)} and dtype "
            f"{column.dtype} here, but {shape(like)} and {like.dtype} in the examples that were "
            "read first. If it is a sequence, declare it in `axes`, or give its `lengths` too."
        )
    column = copy.copy(column)
    column.features = like.features
    column.dtype = column.dtype if column.is_text else like.dtype
    return column


def _holds_examples(sequences: Any, targets: Any) -> bool:
    """Whether these are tuples as `zip(*pairs)` gives them, whose entries cannot be columns."""
    if not (type(sequences) is type(targets) is tuple and len(sequences) == len(targets) > 0):
        return False
    if any(isinstance(part, Mapping | tuple) for part in (*sequences, *targets)):
        return False
    if not all(isinstance(row, Sized) and not _is_single(row) for row in sequences):
        return False
    return (
        all(map(_is_single, targets))
        or len(set(map(len, sequences))) > 1
        or all(_is_single(next(iter(row), 0)) and not hasattr(row, "columns") for row in sequences)
    )


def _is_single(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "shape", None) == ()


def _named(sequences: Any, targets: Any, sample_weight: Any) -> tuple[Nest, Nest, dict[str, Any]]:
    """The structures of the inputs and the targets, and all columns by name, in one order."""
    inputs, x = _layout.split(sequences, "sequences")
    outputs, y = _layout.split(targets, "targets")
    if not x:
        raise ValueError(f"`sequences` is empty. Received: sequences={sequences!r}")
    if sample_weight is not None and not y:
        raise ValueError("`sample_weight` weighs targets, but there are none.")
    for name, data in (x | y).items():
        if np.isscalar(data):
            raise TypeError(f"`{name}` is one value, not an iterable of them. {_UNZIP}")
    given = _layout.for_each(sample_weight, outputs, "sample_weight")
    weights = {f"sample_weight of {name}": data for name, data in given.items() if data is not None}
    return inputs, outputs, frames.aligned(x | y | weights)


def _read_weights(
    columns: dict[str, Column], name: str, data: Mapping[str, Any], steps: int
) -> dict[str, int]:
    """Adds the column that weighs a target, if there is one, and says how many time axes it has."""
    if (key := f"sample_weight of {name}") not in data:
        return {}
    columns[key] = Column(data[key], "sample_weight", None if steps == 2 else 1)
    _check_counts(columns)
    columns[key], depth = _fit_weights(columns[key], key, columns[name], name, steps)
    return {key: depth}


def _read_inputs(
    inputs: Nest,
    data: Mapping[str, Any],
    options: Options,
    orders: Mapping[str, Any],
    varying: Container[str] = (),
) -> tuple[dict[str, Column], Signature]:
    """The columns in the order of their signature, which they are checked against."""
    given, columns, uneven = from_data.declared(inputs, options.axes), {}, {}
    for index, name in enumerate(tree.flatten(inputs)):
        depth = max(len(given[index].axes), 1) if index in given else 1
        entries = list(data[name]) if isinstance(data[name], Iterator) else data[name]
        try:
            columns[name] = Column(entries, name, depth, orders.get(name))
            columns[name].varies |= name in varying and index not in given
        except UnevenStepsError as error:
            # The signature that the error prints needs the other inputs too.
            uneven[index] = str(error)
            columns[name] = Column([np.zeros(len(row)) for row in entries], name)
    _check_counts(columns)
    found = list(columns.values())
    seen = [from_data.Extent(c.is_scalar, None if c.varies else int(c.lengths[0])) for c in found]
    for index in uneven:
        seen[index] = from_data.Extent(False, None)
    signature = from_data.signature_of(inputs, seen, given, options.shared_lengths)
    for index, each in enumerate(signature.inputs):
        if index in uneven:
            raise from_data.uneven(signature, index, uneven[index])
        if found[index].varies and not each.axes:
            problem = f"{each.name} varies in length, so it is not a value for each row."
            raise from_data.uneven(signature, index, problem)
    for index, first, level in from_data.sharers(signature):
        if detail := _difference(found[index], found[first], level):
            raise from_data.unequal(signature, index, first, level, detail)
    return columns, signature


def _check_counts(columns: Mapping[str, Column]) -> None:
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"Each column needs one entry for each example, but they have {counts}. " + _UNZIP
        )
    if not all(counts.values()):
        raise ValueError("`sequences` is empty.")


def _difference(column: Column, other: Column, level: int) -> str:
    """A sentence on the first row in which their lengths differ, or `""`."""
    if (differ := column.lengths != other.lengths).any():
        row = differ.argmax()
        return f" In row {row} they have {column.lengths[row]} and {other.lengths[row]} steps."
    if level == 1:
        for row, pair in enumerate(zip(column.rows, other.rows, strict=True)):
            own, theirs = ([len(step) for step in steps] for steps in pair)
            if own != theirs:
                return f" In row {row} their inner lengths are {own} and {theirs}."
    return ""


def _loss_depth(target: Column, name: str, mode: Any, inputs: list[Column]) -> int:
    """How many time axes the loss of a target has."""
    if mode and target.is_scalar:
        raise ValueError(_targets.single_values(name, mode))
    if target.is_scalar or (mode is not None and not mode):
        return 0
    if mode in ("outer", "inner"):
        return target.depth
    nested = [x for x in inputs if x.depth == 2]
    if target.depth == 2:
        if mode is None and all(_difference(target, x, 1) for x in nested):
            raise ValueError(_targets.unequal_inner(name) + _difference(target, nested[0], 1))
        return 2
    if target.features and not all(_difference(target, x, 1) for x in nested):
        raise ValueError(_targets.unclear_inner(name, target.features[0]))
    if mode:
        return 1
    if all(_difference(target, x, 0) for x in inputs):
        if target.varies:
            raise ValueError(_targets.unequal(name) + _difference(target, inputs[0], 0))
        return 0
    if target.is_array:
        raise ValueError(_targets.unclear(name, target.lengths[0]))
    return 1


def _fit_weights(
    weights: Column, key: str, target: Column, name: str, steps: int
) -> tuple[Column, int]:
    """Weights that are checked against their target, and how many time axes they have."""
    if weights.is_scalar:
        return weights, 0
    if steps == 2 and weights.depth == 1 and weights.features:  # Inner lengths are all equal.
        weights = Column(weights.rows, "sample_weight", 2)
    detail = _difference(weights, target, weights.depth - 1) if steps else ""
    if detail or weights.features or not steps:
        raise ValueError(_targets.unequal_weights(key, name) + detail)
    return weights, weights.depth
