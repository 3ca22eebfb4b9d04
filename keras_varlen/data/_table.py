"""Reads examples that are in memory as columns, and tells what each column is."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._core.values import scalar
from keras_varlen._host.columns import Column
from keras_varlen._host.rows import UnevenStepsError
from keras_varlen._host.signature import Signature
from keras_varlen.data import _inputs, _layout, _targets, _zipped


def read(
    sequences: Any,
    targets: Any,
    sample_weight: Any,
    *,
    padding_value: Any,
    per_step: Any,
    shared_lengths: bool,
    axes: Any,
    class_weight: Any,
    with_lengths: bool,
    target_padding_value: Any,
) -> tuple[dict[str, Column], dict[str, dict[str, Any]], _layout.Layout]:
    """Checks a data set. Returns its columns, their keywords for `take`, and their layout."""
    if _zipped.holds_examples(sequences, targets):
        sequences, targets = list(sequences), list(targets)
        sample_weight = list(sample_weight) if type(sample_weight) is tuple else sample_weight
    inputs, x = _layout.split(sequences, "sequences")
    outputs, y = _layout.split(targets, "targets")
    if not x:
        raise ValueError(f"`sequences` is empty. Received: sequences={sequences!r}")
    if sample_weight is not None and not y:
        raise ValueError("`sample_weight` weighs targets, but there are none.")
    for name, data in (x | y).items():
        if np.isscalar(data):
            raise TypeError(f"`{name}` is one value, not an iterable of them. {_zipped.ADVICE}")
    columns, signature = _read_inputs(inputs, x, axes, shared_lengths)
    depths = {name: len(each.axes) for name, each in zip(columns, signature.inputs, strict=True)}
    timed = [column for name, column in columns.items() if depths[name]]
    formats: dict[str, dict[str, Any]] = {name: {} for name in x | y}
    for name, value in _layout.for_each(padding_value, inputs, "padding_value").items():
        if value is not None and depths[name]:
            formats[name] = {"padding_value": scalar(value, columns[name].dtype)}

    modes = _targets.modes_of(per_step, outputs)
    given = _layout.for_each(sample_weight, outputs, "sample_weight")
    tables = _targets.class_tables(class_weight, outputs)
    fillers = _layout.for_each(target_padding_value, outputs, "target_padding_value")
    usual_depth = None if 2 in depths.values() else 1
    loss_depths: dict[str, int] = {}
    weights: dict[str, list[str]] = {name: [] for name in y}
    for name, data in y.items():
        depth = {"outer": 1, "inner": 2}.get(modes[name], usual_depth)
        target = columns[name] = Column(data, name, depth)
        _check_counts(columns)
        steps = loss_depths[name] = _loss_depth(target, name, modes[name], timed)
        depths[name] = target.depth if steps or target.varies or target.depth == 2 else 0
        if fillers[name] is not None:
            filler = scalar(fillers[name], target.dtype, "target_padding_value")
            formats[name] = {"padding_value": filler}
        if given[name] is not None:
            key = f"sample_weight of {name}"
            columns[key] = Column(given[name], "sample_weight", None if steps == 2 else 1)
            _check_counts(columns)
            columns[key], depths[key] = _fit_weights(columns[key], key, target, name, steps)
            weights[name].append(key)
        if name in tables:
            if target.is_text or depths[name] > steps:
                raise ValueError(_targets.no_classes(name))
            key = f"class_weight of {name}"
            columns[key], depths[key] = _class_weights(target, name, steps, tables[name]), steps
            weights[name].append(key)
        formats |= {key: {"dtype": "float32"} for key in weights[name]}
    layout = _layout.Layout(
        signature,
        inputs,
        outputs,
        weights,
        depths,
        modes,
        loss_depths,
        shared_lengths,
        with_lengths,
    )
    return columns, formats, layout


def _read_inputs(
    inputs: Nest, data: Mapping[str, Any], axes: Any, shared_lengths: bool
) -> tuple[dict[str, Column], Signature]:
    """The columns in the order of their signature, which they are checked against."""
    given, columns, uneven = _inputs.declared(inputs, axes), {}, {}
    for index, name in enumerate(tree.flatten(inputs)):
        depth = max(len(given[index].axes), 1) if index in given else 1
        entries = list(data[name]) if isinstance(data[name], Iterator) else data[name]
        try:
            columns[name] = Column(entries, name, depth)
        except UnevenStepsError as error:
            # The signature that the error prints needs the other inputs too.
            uneven[index] = str(error)
            columns[name] = Column([np.zeros(len(row)) for row in entries], name)
    _check_counts(columns)
    found = list(columns.values())
    seen = [_inputs.Seen(c.is_scalar, None if c.varies else int(c.lengths[0])) for c in found]
    for index in uneven:
        seen[index] = _inputs.Seen(False, None)
    signature = _inputs.signature_of(inputs, seen, given, shared_lengths)
    for index, each in enumerate(signature.inputs):
        if index in uneven:
            raise _inputs.uneven(signature, index, uneven[index])
        if found[index].varies and not each.axes:
            problem = f"{each.name} varies in length, so it is not a value for each row."
            raise _inputs.uneven(signature, index, problem)
    for index, first, level in _inputs.sharers(signature):
        if detail := _difference(found[index], found[first], level):
            raise _inputs.unequal(signature, index, first, level, detail)
    return columns, signature


def _check_counts(columns: Mapping[str, Column]) -> None:
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"Each column needs one entry for each example, but they have {counts}. "
            + _zipped.ADVICE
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


def _class_weights(target: Column, name: str, steps: int, table: dict[int, float]) -> Column:
    shape = target.features
    if not steps and not target.is_scalar:
        shape = (int(target.lengths[0]), *shape)

    def weigh(labels: np.ndarray) -> np.ndarray:
        return _targets.weigh(labels.reshape(len(labels), *shape), shape, table, name)

    if steps == 2:
        return Column([list(map(weigh, row)) for row in target.rows], name, 2)
    return Column(list(map(weigh, target.rows)) if steps else weigh(np.asarray(target.rows)), name)
