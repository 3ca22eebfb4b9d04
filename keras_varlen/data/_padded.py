"""Takes data as a `fit` script holds them for a model: in its nesting, and often padded."""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._core.lengths import host_lengths
from keras_varlen._core.values import is_tensor, to_numpy
from keras_varlen._host.rows import is_pandas
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._keras import compute_output_spec, get_mask
from keras_varlen.data import _columns, _model
from keras_varlen.data._columns import Data
from keras_varlen.data._table import ColumnOptions, Table, for_each, join, split, weights_of

Span = tuple[np.ndarray, np.ndarray]  # Where each row starts, and where it stops

_UNPAD = "`{}` is padded, but nothing shows where its rows end. Give it as a list of unpadded rows."


def unpadded(data: Data, lengths: Any, options: ColumnOptions, model: keras.Model | None) -> Data:
    """Cuts off the padding that `lengths`, the model's own inputs or a value show in arrays."""
    sequences, told = _without_told(data[0], options, model)
    data = sequences, _by_output(data[1], model), _by_output(data[2], model)
    may_show = model is not None or options.padding_value is not None or lengths is not None
    given = split(sequences, "sequences")[1].values() if may_show else ()
    if all(_as_array(x) is None for x in given if lengths is None or is_array(x)):
        return data
    inputs, targets, columns = _columns.named(data)
    options = _columns.for_model(options, model, join(inputs, columns), targets)
    values = for_each(options.padding_value, inputs, "padding_value")
    axes: dict[str, Axes] = dict.fromkeys(values, ("t",)) if len(values) == 1 else {}
    axes |= {name: each.axes for name, each in _columns.declared(inputs, options.axes).items()}
    chosen = (n for n in axes if len(axes[n]) == 1 and (lengths is None or is_array(columns[n])))
    arrays = {name: x for name in chosen if (x := _as_array(columns[name])) is not None}
    spans: dict[Axes, Span] = {}
    for name, x in arrays.items():
        if (level := axes[name]) in told:
            spans[level] = _from_told(to_numpy(told[level]), x, name in options.left)
        elif lengths is not None and not isinstance(lengths, Mapping | tuple):
            spans[level] = _from_lengths(to_numpy(lengths), x, name in options.left)
        elif values[name] is not None and level not in spans:
            spans[level] = _from_value(x, values[name], name, options)

    widths = {axes[name]: x.shape[1] for name, x in arrays.items() if axes[name] in spans}
    if any((stop - start != widths[level]).any() for level, (start, stop) in spans.items()):
        cuts = {name: spans[axes[name]] for name in arrays if axes[name] in spans}
        for name, per_step in for_each(options.per_step, targets, "per_step").items():
            if per_step is False or (labels := _as_array(columns[name])) is None:
                continue
            owners = [level for level, width in widths.items() if width == labels.shape[1]]
            if per_step or (owners and _has_steps(model, options, name, labels.shape[1])):
                if len(owners) != 1:
                    raise ValueError(_UNPAD.format(name))
                cuts[name] = cuts[weights_of(name)] = spans[owners[0]]
        columns |= {name: _cut(columns.get(name), span) for name, span in cuts.items()}
    return join((inputs, targets, tree.map_structure(weights_of, targets)), columns)


def refuse_padded_labels(table: Table, model: keras.Model) -> None:
    """Labels of one length cannot be those of an output that is as long as the rows are."""
    rows = table.fields[table.sequences[0]].like
    for name in table.target_names if len(table.sequences) == 1 and rows.varies else ():
        labels = table.fields[name].like
        if table.fields[name].per_step is True and labels.lengths.min() >= rows.lengths.max():
            outputs = _outputs(model, table.options)
            if not labels.varies and all(y.shape[1:2] == (None,) for y in outputs):
                raise ValueError(_UNPAD.format(name))


def is_array(x: Any) -> bool:
    is_dense = isinstance(x, np.ndarray) or (is_tensor(x) and not hasattr(x, "ragged_rank"))
    return is_dense and len(x.shape) > 1


def _as_array(x: Any) -> np.ndarray | None:
    """A column as one array, if its rows are equally long, as padded ones are."""
    if is_pandas(x):
        x = x.to_numpy() if x.ndim == 2 else list(x)
    if isinstance(x, list) and x and all(isinstance(row, list | np.ndarray) for row in x[:2]):
        with contextlib.suppress(TypeError, ValueError):  # Its rows or their steps differ.
            x = np.array(x) if all(len(row) == len(x[0]) for row in x) else x
    return to_numpy(x) if is_array(x) and x.shape[1] else None


def _cut(column: Any, span: Span) -> Any:
    if (x := _as_array(column)) is None:
        return column
    if len(x) != len(span[0]):
        raise ValueError(f"Each column needs {len(span[0])} entries, but one has {len(x)}.")
    return [row[start:stop] for row, start, stop in zip(x, *span, strict=True)]


def _from_told(told: np.ndarray, x: np.ndarray, is_left: bool) -> Span:
    """From the lengths or the mask that a model takes."""
    if told.shape == x.shape[:2] and told.shape[1] > 1:
        start, stop = _span_of(told != 0)
        if (holes := stop - start != (told != 0).sum(axis=1)).any():
            raise ValueError(
                f"The mask of row {holes.argmax()} has a gap, but batches hold whole rows. Give "
                "the valid steps of each row as a list, and leave the mask out."
            )
        return start, stop
    lengths = host_lengths(told.reshape(-1), len(x), x.shape[1])
    start = x.shape[1] - lengths if is_left else np.zeros_like(lengths)
    return start, start + lengths


def _from_lengths(lengths: np.ndarray, x: np.ndarray, is_left: bool) -> Span:
    """`lengths` names no side, so this refuses an array whose filler is all on the other one."""

    def has_one_filler(span: Span) -> bool:
        steps = np.arange(x.shape[1])
        return len(np.unique(x[(steps < span[0][:, None]) | (steps >= span[1][:, None])])) < 2

    span = _from_told(lengths, x, is_left)
    if not has_one_filler(span) and has_one_filler(_from_told(lengths, x, not is_left)):
        raise ValueError(
            f"With `lengths`, the padding is on the {'left' if is_left else 'right'}, but this "
            "array has it on the other side. Pass its `padding_value` in place of `lengths`."
        )
    return span


def _from_value(x: np.ndarray, value: Any, name: str, options: ColumnOptions) -> Span:
    """The value is padding at the ends that the model says, or else at the one that has it."""
    differs = x == x if value != value else x != value  # NaN is unequal to itself.
    start, stop = _span_of(differs.reshape(*x.shape[:2], -1).any(axis=2))
    if name in options.left:
        return np.where(stop > 0, start, x.shape[1]), np.full_like(stop, x.shape[1])
    if options.widths or options.masked.get(name) == "right":  # Steps keep fixed places.
        return np.zeros_like(start), stop
    if name not in options.masked and start.any() and (stop[stop > 0] < x.shape[1]).any():
        raise ValueError(
            f"Some rows of `{name}` start with {value!r} and some end with it, so it is open where "
            "their padding is. Give the rows unpadded, or pass their `lengths`."
        )
    return start, stop


def _span_of(valid: np.ndarray) -> Span:
    stop = (valid.shape[1] - valid[:, ::-1].argmax(axis=1)) * valid.any(axis=1)
    return valid.argmax(axis=1), stop


def _by_output(data: Nest, model: keras.Model | None) -> Nest:
    """Keras takes a list with a column for each output, which would here be two or three rows."""
    count = len(getattr(model, "outputs", []))
    is_listed = isinstance(data, list) and len(data) == count > 1
    return tuple(data) if is_listed and all(hasattr(x, "__len__") for x in data) else data


def _without_told(
    sequences: Nest, options: ColumnOptions, model: keras.Model | None
) -> tuple[Nest, dict[Axes, Any]]:
    """The data alone, and the lengths or masks that came with them as the model's inputs."""
    is_nested = isinstance(sequences, Mapping | tuple)
    if model is None or (is_nested and not any(map(is_array, split(sequences, "")[1].values()))):
        return sequences, {}
    if not model.built:
        is_pair = isinstance(sequences, tuple | list) and len(sequences) == 2
        is_pair = is_pair and is_array(sequences[0]) and np.ndim(sequences[1]) == 1
        is_told = is_pair and _model.takes_lengths(model)
        return (sequences[0], {("t",): sequences[1]}) if is_told else (sequences, {})
    if len(taken := ModelInputs(model)) == 1:
        return sequences, {}
    signature = _model.signature_of(taken, options.axes)
    parts = taken.parts(sequences, range(len(taken))) or {}
    told = {x.axes: parts.get(x.index) for x in signature.inputs if x.is_length}
    ranks = ((len(getattr(parts.get(x.index), "shape", ())), x) for x in signature.sequences)
    if told and parts and all(rank == len(x.shape) + 1 for rank, x in ranks):
        if any(len(level) > 1 for level in told):
            raise ValueError("Give sequences of two levels unpadded, as `kv.unpad` returns them.")
        return {each.name: parts[each.index] for each in signature.data}, told
    if not is_nested and len(signature.data) > 1:  # A list or a frame with a column for each
        parts = taken.parts(sequences, [each.index for each in signature.data]) or {}
        return tuple(parts[index] for index in sorted(parts)) or sequences, {}
    return sequences, {}


def _has_steps(model: keras.Model | None, options: ColumnOptions, name: str, width: int) -> bool:
    """Whether labels as wide as a padded input have steps, and are not a vector for each row."""
    outputs = [] if model is None else _outputs(model, options)
    has_steps = [y.shape[1] is None or get_mask(y) is not None for y in outputs if y.ndim > 1]
    widths = [y.shape[1] for y in outputs if y.ndim > 1]
    found = {steps for steps, n in zip(has_steps, widths, strict=True) if n in (None, width)}
    is_fixed = any(each.shape[1:2] == (width,) for each in getattr(model, "inputs", []))
    if len(found) != 1 or (is_fixed and False in found):
        raise ValueError(_columns.UNCLEAR.format(width, name))
    return found.pop()


def _outputs(model: keras.Model, options: ColumnOptions) -> list[keras.KerasTensor]:
    """A model's flat outputs, for any width that it allows."""
    if (taken := ModelInputs(model)).declares_sizes:
        return model.outputs
    specs = [
        keras.KerasTensor((None, *each.shape), "int32" if each.is_length else each.dtype)
        for each in tree.flatten(options.form)
    ]
    return tree.flatten(compute_output_spec(model, tree.pack_sequence_as(taken.structure, specs)))
