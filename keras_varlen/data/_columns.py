"""Reads examples that are in memory, and tells what each column is."""

from collections.abc import Container, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_varlen._backend.types import Nest
from keras_varlen._core.values import check_choice, scalar
from keras_varlen._host.columns import Column, is_single
from keras_varlen._host.rows import ColumnOrder, UnevenStepsError, aligned
from keras_varlen._host.signature import (
    Axes,
    Input,
    Signature,
    declared_inputs,
    names_of,
    new_label,
    numbered,
)
from keras_varlen.data import _model
from keras_varlen.data._table import (
    ColumnOptions,
    Field,
    Table,
    for_each,
    join,
    names_in,
    split,
    weights_of,
)

Data = tuple[Nest, Nest, Nest]  # Sequences, targets and sample weights

_UNZIP = (
    "Dicts and tuples are read as several columns, so put the rows of one in a list, as "
    "`map(list, zip(*pairs))` does."
)
_UNEQUAL = (
    "{} varies in length, but not as the inputs do. If that is meant, pass per_step=True for a "
    "loss at each step, or per_step=False for one a row, as in CTC."
)
UNCLEAR = (
    "All sequences have {} steps, so {} could hold a label for each step or a vector for each "
    "example. Pass per_step=True or per_step=False."
)


def read(
    given: Data, options: ColumnOptions, model: keras.Model | None, varying: Container[str] = ()
) -> Table:
    """Checks a data set, and tells what each column is. Those in `varying` are sequences."""
    inputs, targets, data = named(given)
    options = for_model(options, model, join(inputs, data), targets)
    columns, signature = _read_inputs(inputs, data, options, {}, varying)
    fields, fillers = {}, for_each(options.padding_value, inputs, "padding_value")
    for (name, column), each in zip(columns.items(), signature.inputs, strict=True):
        depth, side = len(each.axes), "left" if name in options.left else "right"
        if (filler := fillers[name] if depth else None) is not None:
            scalar(filler, column.dtype)
        widths = [options.widths.get((name, level)) for level in range(depth)]
        fields[name] = Field(column, depth, filler, side, widths, is_aligned=bool(depth))

    timed = [each for each in fields.values() if each.depth]
    fillers = for_each(options.target_padding_value, targets, "target_padding_value")
    for name, per_step in for_each(options.per_step, targets, "per_step").items():
        check_choice("per_step", per_step, (None, True, False, "outer", "inner"))
        usual_depth = None if any(each.depth == 2 for each in timed) else 1
        labels = Column(data[name], name, {"outer": 1, "inner": 2}.get(per_step, usual_depth))
        labels.varies |= name in varying
        _check_counts(columns | {name: labels})
        if (filler := fillers[name]) is not None:
            filler = scalar(filler, labels.dtype, "target_padding_value").item()
        target = fields[name] = _target(name, labels, per_step, filler, timed, options)
        if weights_of(name) in data:
            weights = _read_weights(data, name, labels, target.loss_depth)
            depth = 0 if weights.is_scalar else weights.depth
            is_aligned = target.is_aligned and bool(depth)
            fields[weights_of(name)] = replace(
                target, like=weights, depth=depth, filler=None, is_aligned=is_aligned
            )
    return Table(fields, inputs, targets, signature, options)


def for_model(
    options: ColumnOptions, model: keras.Model | None, sequences: Any, targets: Nest
) -> ColumnOptions:
    """A model has no signature until it is built. With one input, its layers tell enough."""
    if model is None:
        return options
    if not getattr(model, "built", True):
        if isinstance(sequences, Mapping | tuple):
            raise ValueError(
                f"Model {model.name!r} does not show yet how it takes several inputs. Call it on "
                "one batch first, or make it a functional model."
            )
        bare = replace(options, padding_value=None, per_step=None, target_padding_value=None)
        _model.build_as_it_takes(model, read((sequences, None, None), bare, None))
    return _model.fitted(options, model, split(sequences, "sequences")[0], targets)


def read_like(
    like: Table, given: Data, unequal: str = _UNEQUAL, in_order: bool = True
) -> dict[str, Column]:
    """Reads further examples of a data set, whose columns are what they are in `like`.

    `unequal` is the error for labels that are no longer as long as an input. With `in_order`, data
    frames get the columns of those in `like`.
    """
    inputs, targets, data = named(given)
    if data.keys() != like.fields.keys():
        raise ValueError(f"These examples hold {list(data)}, but others hold {list(like.fields)}.")
    axes = {each.name: each.entry for each in like.signature.inputs}
    orders = {name: each.like.order for name, each in like.fields.items() if in_order}
    columns, _ = _read_inputs(inputs, data, replace(like.options, axes=axes), orders, ())
    for name, each in ((name, like.fields[name]) for name in names_in(targets)):
        labels = Column(data[name], name, each.like.depth, orders.get(name))
        _check_counts(columns := columns | {name: labels})
        if each.loss_depth and not each.per_step:
            timed = (columns[x] for x in like.sequences if columns[x].depth >= each.loss_depth)
            if all(details := [labels.difference(x, each.loss_depth - 1) for x in timed]):
                raise ValueError(unequal.format(name) + details[0])
        if weights_of(name) in data:
            columns[weights_of(name)] = _read_weights(data, name, labels, each.loss_depth)
    return columns


def entries_like(like: Table, columns: Mapping[str, Column]) -> dict[str, Any]:
    """Each batch must have the same dtype, and the same sizes on the axes that are not padded."""

    def shape(column: Column, depth: int) -> tuple[int, ...]:
        sizes = [] if depth or column.is_scalar else set(column.lengths.tolist())
        return *sizes, *column.features

    for name, each in like.fields.items():
        column = columns[name]
        own, first = shape(column, each.depth), shape(each.like, each.depth)
        is_empty = not column.longest(column.depth - 1).any()
        if not is_empty and (own, column.is_text) != (first, each.like.is_text):
            raise ValueError(
                f"`{name}` has {'steps' if each.depth else 'entries'} of shape {own} and dtype "
                f"{column.dtype} here, but {first} and {each.like.dtype} in the examples that were "
                "read first. If it is a sequence, declare it in `axes`, or give its `lengths` too."
            )
    return {name: columns[name].rows for name in like.fields}


def named(given: Data) -> tuple[Nest, Nest, dict[str, Any]]:
    """The structures of the inputs and the targets, and all columns by name, in one order."""
    sequences, labels, weights = given
    if _holds_examples(sequences, labels):
        sequences, labels, weights = (list(x) if type(x) is tuple else x for x in given)
    (inputs, x), (targets, y) = split(sequences, "sequences"), split(labels, "targets")
    if not x:
        raise ValueError(f"`sequences` is empty. Received: {sequences=}")
    if weights is not None and not y:
        raise ValueError("`sample_weight` weighs targets, but there are none.")
    for name, column in (x | y).items():
        if np.isscalar(column):
            raise TypeError(f"`{name}` is one value, not an iterable of them. {_UNZIP}")
    weights = for_each(weights, targets, "sample_weight")
    data = x | y | {weights_of(name): w for name, w in weights.items() if w is not None}
    data = {name: list(x) if isinstance(x, Iterator) else x for name, x in data.items()}
    return inputs, targets, aligned(data)


def _holds_examples(sequences: Any, targets: Any) -> bool:
    """Whether these are tuples as `zip(*pairs)` gives them, whose entries cannot be columns."""
    if not (type(sequences) is type(targets) is tuple and len(sequences) == len(targets) > 0):
        return False
    if any(isinstance(part, Mapping | tuple) for part in (*sequences, *targets)):
        return False
    if not all(isinstance(row, Sized) and not is_single(row) for row in sequences):
        return False
    return (
        all(map(is_single, targets))
        or len(set(map(len, sequences))) > 1
        or all(is_single(next(iter(row), 0)) and not hasattr(row, "columns") for row in sequences)
    )


def declared(inputs: Nest, axes: Any) -> dict[str, Input]:
    """The inputs that `axes=` declares, by the name of their column."""
    found = declared_inputs(axes, [numbered(inputs)], names_of(inputs))
    for each in (each for each in found.values() if each.is_length):
        raise ValueError(
            f"`axes` declares {each.name} as {each.entry!r}, but batches measure the lengths "
            "themselves. Leave that input out, and for a mask pass `model=`."
        )
    return {names_in(inputs)[index]: each for index, each in found.items()}


def _read_inputs(
    inputs: Nest,
    data: Mapping[str, Any],
    options: ColumnOptions,
    orders: Mapping[str, ColumnOrder],
    varying: Container[str],
) -> tuple[dict[str, Column], Signature]:
    """The columns in the order of their signature, which they are checked against."""
    given, columns, uneven = declared(inputs, options.axes), {}, {}
    for name in names_in(inputs):
        depth = max(len(given[name].axes), 1) if name in given else 1
        try:
            columns[name] = Column(data[name], name, depth, orders.get(name))
        except UnevenStepsError as error:
            # The signature that the error prints needs the other inputs too.
            columns[name], uneven[name] = (
                Column([*map(np.zeros, map(len, data[name]))], name),
                error,
            )
        columns[name].varies |= name in uneven or (name in varying and name not in given)
    _check_counts(columns)
    signature = _signature(inputs, columns, given, options.shared_lengths)
    first: dict[Axes, tuple[Input, Column]] = {}
    for (name, column), each in zip(columns.items(), signature.inputs, strict=True):
        if name in uneven or (column.varies and not each.axes):
            problem = f"{each.name} varies in length, so it is not a value for each row."
            labels = {label for other in signature.inputs for label in other.axes}
            label = "c" if each.axes and "c" not in labels else new_label(labels)
            deeper = [replace(each, axes=(*each.axes, label))] if len(each.axes) < 2 else []
            raise signature.error(str(uneven.get(name, problem)), *deeper)
        for level, axes in enumerate(each.levels):
            other, theirs = first.setdefault(axes, (each, column))
            if other is not each and (detail := column.difference(theirs, level)):
                raise signature.error(
                    f"{each.name} and {other.name} differ in {'inner ' * level}length. Give a "
                    "sequence with lengths of its own another label in `axes`, and a vector for "
                    "each row None. shared_lengths=False gives every input its own lengths."
                    + detail,
                    signature.apart(each, level),
                )
    return columns, signature


def _signature(
    inputs: Nest, columns: Mapping[str, Column], given: Mapping[str, Input], shared_lengths: bool
) -> Signature:
    """Completes the `given` inputs. The others are sequences if their lengths vary."""
    labels, found = {label for each in given.values() for label in each.axes}, {}
    # Where no input stands out as the sequence, every array is one.
    all_arrays = not shared_lengths or not (labels or any(x.varies for x in columns.values()))
    for name, (key, column) in zip(names_of(inputs), columns.items(), strict=True):
        axes = ("t" if shared_lengths else new_label(labels),)
        is_sequence = not column.is_scalar and (all_arrays or column.varies)
        found[key] = given.get(key, Input(name, axes if is_sequence else ()))
        labels.update(found[key].axes)
    signature = Signature(numbered(inputs), tuple(found.values()))

    even = {x.lengths[0] for key, x in columns.items() if found[key].axes and not x.varies}
    for (key, column), each in zip(columns.items(), found.values(), strict=True):
        if each.axes and column.is_scalar:
            problem = f"{each.name} holds single values, not sequences."
            raise signature.error(problem, Input(each.name))
        is_open = key not in given and not each.axes and not column.is_scalar
        if is_open and column.lengths[0] in even and len(signature.levels) > 1:
            raise signature.error(
                f"{each.name} has {column.lengths[0]} entries in every example, as a sequence "
                "does, so it could be a sequence or a vector. Give it a label in `axes`, or None."
            )
    if not signature.sequences and given:
        raise signature.error("No input is a sequence, so there is nothing to batch by.")
    if not signature.sequences:
        raise TypeError(
            f"{signature.inputs[0].name} holds single values, not sequences. Dicts and tuples are "
            "read as several inputs, so put the sequences of one input in a list."
        )
    return signature


def _target(
    name: str,
    labels: Column,
    per_step: Any,
    filler: Any,
    inputs: list[Field],
    options: ColumnOptions,
) -> Field:
    """Labels for each step lie where the outputs do, and are as wide."""
    steps = _loss_depth(labels, name, per_step, [each.like for each in inputs])
    sides = {each.side for each in inputs}
    if not steps or (per_step and options.moves_steps):
        sides = {"right"}
    if len(sides) > 1:
        raise ValueError(
            f"The model pads {sorted(options.left)} on the left and others on the right, so it is "
            f"open where the steps of `{name}` lie. Pad all its sequences on one side."
        )

    def width(level: int) -> int | None:
        shared = {n for (_, at), n in options.widths.items() if at == level}
        return options.widths.get((name, level), shared.pop() if len(shared) == 1 else None)

    depth = labels.depth if steps or labels.varies or labels.depth == 2 else 0
    widths = [width(level) if level < steps else None for level in range(depth)]
    is_aligned = bool(steps) and not all(labels.difference(x.like, 0) for x in inputs)
    return Field(labels, depth, filler, sides.pop(), widths, is_aligned, per_step, steps)


def _loss_depth(labels: Column, name: str, per_step: Any, inputs: list[Column]) -> int:
    """How many time axes the loss of a target has."""
    if per_step and labels.is_scalar:
        raise ValueError(f"{per_step=}, but {name} holds one value for each example.")
    if labels.is_scalar or (per_step is not None and not per_step):
        return 0
    if per_step in ("outer", "inner"):
        return labels.depth
    has_inner = labels.depth == 2 or labels.features
    inner = [labels.difference(x, 1) for x in inputs if x.depth == 2 and has_inner]
    if labels.depth == 2:
        if per_step is None and all(inner):
            raise ValueError(
                f"The steps of {name} do not have the inner lengths of an input. Pass "
                "per_step='inner' for a loss at each of their entries, or per_step='outer' if "
                f"each is one vector.{inner[0]}"
            )
        return 2
    if not all(inner):
        raise ValueError(
            f"All inner sequences have {labels.features[0]} steps, so {name} could hold a label "
            "for each of those or a vector for each outer step. Pass per_step='inner' or "
            "per_step='outer'."
        )
    if per_step:
        return 1
    if all(outer := [labels.difference(x, 0) for x in inputs]):
        if labels.varies:
            raise ValueError(_UNEQUAL.format(name) + outer[0])
        return 0
    if labels.is_array:
        raise ValueError(UNCLEAR.format(labels.lengths[0], name))
    return 1


def _read_weights(data: Mapping[str, Any], name: str, labels: Column, steps: int) -> Column:
    """The column that weighs a target, whose loss has so many time axes."""
    weights = Column(data[key := weights_of(name)], "sample_weight", None if steps == 2 else 1)
    _check_counts({name: labels, key: weights})
    if weights.is_scalar:
        return weights
    if steps == 2 and weights.depth == 1 and weights.features:  # Inner lengths are all equal.
        weights = Column(weights.rows, "sample_weight", 2)
    detail = weights.difference(labels, weights.depth - 1) if steps else ""
    if detail or weights.features or not steps:
        raise ValueError(
            f"{key} must hold one weight for each example, or for each step of {name}.{detail}"
        )
    return weights


def _check_counts(columns: Mapping[str, Column]) -> None:
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"Each column needs one entry for each example, but they have {counts}. " + _UNZIP
        )
    if not all(counts.values()):
        raise ValueError("`sequences` is empty.")
