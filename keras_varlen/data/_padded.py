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
from keras_varlen._feeding import from_data
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._host import frames
from keras_varlen._host.signature import Axes
from keras_varlen._keras import compute_output_spec, get_mask
from keras_varlen.data import _model, _table, _targets
from keras_varlen.data._layout import Options, for_each, split

Data = tuple[Nest, Nest, Nest]  # Sequences, targets and sample weights
_Span = tuple[np.ndarray, np.ndarray]  # Where each row starts, and where it stops
_UNPAD = "`{}` is padded, but nothing shows where its rows end. Give it as a list of unpadded rows."


def is_array(x: Any) -> bool:
    is_dense = isinstance(x, np.ndarray) or (is_tensor(x) and not hasattr(x, "ragged_rank"))
    return is_dense and len(x.shape) > 1


def unpadded(data: Data, lengths: Any, options: Options, model: keras.Model | None) -> Data:
    """Cuts off the padding that `lengths`, the model's own inputs or a value show in arrays."""
    sequences, told = _without_told(data[0], options, model)
    targets, weights = (_by_output(part, model) for part in data[1:])
    (inputs, x), (names, y) = split(sequences, "sequences"), split(targets, "targets")
    may_show = model is not None or options.padding_value is not None or lengths is not None
    if not may_show or not (arrays := {n: a for n in x if (a := _as_array(x[n])) is not None}):
        return sequences, targets, weights
    if model is not None and not model.built:
        _table.build_for(model, sequences, options)
    options = _model.fitted(options, model, inputs, names)
    declared, flat = from_data.declared(inputs, options.axes), tree.flatten(inputs)
    axes: dict[str, Axes] = {flat[0]: ("t",)} if len(flat) == 1 else {}
    axes |= {flat[index]: each.axes for index, each in declared.items()}
    values = for_each(options.padding_value, inputs, "padding_value")
    spans: dict[Axes, _Span] = {}
    for name, each in ((n, a) for n, a in arrays.items() if len(axes.get(n, ())) == 1):
        if axes[name] in told:
            spans[axes[name]] = _told_span(to_numpy(told[axes[name]]), each, name in options.left)
        elif lengths is not None and not isinstance(lengths, Mapping | tuple):
            spans[axes[name]] = _stated_span(to_numpy(lengths), each, name in options.left)
        elif values[name] is not None and axes[name] not in spans:
            spans[axes[name]] = _valued_span(each, values[name], name, options)
    widths = {axes[name]: each.shape[1] for name, each in arrays.items() if axes.get(name) in spans}
    if all((stop - start == widths[level]).all() for level, (start, stop) in spans.items()):
        return sequences, targets, weights

    w = {f"weights of {n}": x for n, x in for_each(weights, names, "sample_weight").items()}
    columns = frames.aligned(x | y | w)
    cuts = {name: spans[axes[name]] for name in arrays if axes.get(name) in spans}
    for name, mode in for_each(options.per_step, names, "per_step").items():
        if mode is False or (labels := _as_array(y[name])) is None:
            continue
        owners = [level for level, width in widths.items() if width == labels.shape[1]]
        if mode is None and not (owners and _has_steps(model, name, labels.shape[1])):
            continue
        if len(owners) != 1:
            raise ValueError(_UNPAD.format(name))
        cuts |= dict.fromkeys([name, f"weights of {name}"], spans[owners[0]])
    for name, span in cuts.items():
        if (array := _as_array(columns[name])) is not None:
            columns[name] = _cut(array, span)
    x, y = (nest and tree.map_structure(columns.get, nest) for nest in (inputs, names))
    return (
        x,
        y,
        None
        if weights is None
        else tree.map_structure(lambda n: columns[f"weights of {n}"], names),
    )


def refuse_padded_labels(table: _table.Table, model: keras.Model) -> None:
    """Labels of one length cannot be those of an output that is as long as the rows are."""
    layout, rows = table.layout, table.columns[table.layout.sequences[0]]
    for name in layout.target_names if len(layout.sequences) == 1 and rows.varies else ():
        labels = table.columns[name]
        if layout.modes[name] is True and labels.lengths.min() >= rows.lengths.max():
            taken = ModelInputs(model)
            outputs = _outputs(taken, taken.specs[0].shape[1])
            if not labels.varies and all(y.shape[1:2] == (None,) for y in outputs):
                raise ValueError(_UNPAD.format(name))


def _as_array(x: Any) -> np.ndarray | None:
    """A column as one array, if its rows are equally long, as padded ones are."""
    if frames.is_pandas(x):
        x = x.to_numpy() if x.ndim == 2 else list(x)
    if isinstance(x, list) and x and all(isinstance(row, list | np.ndarray) for row in x[:2]):
        with contextlib.suppress(TypeError, ValueError):  # Its rows or their steps differ.
            x = np.array(x) if all(len(row) == len(x[0]) for row in x) else x
    return to_numpy(x) if is_array(x) and x.shape[1] else None


def _by_output(data: Nest, model: keras.Model | None) -> Nest:
    """Keras takes a list with a column for each output, which would here be two or three rows."""
    count = len(getattr(model, "outputs", []))
    is_listed = isinstance(data, list) and len(data) == count > 1
    return tuple(data) if is_listed and all(hasattr(x, "__len__") for x in data) else data


def _without_told(
    sequences: Nest, options: Options, model: keras.Model | None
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


def _told_span(told: np.ndarray, x: np.ndarray, is_left: bool) -> _Span:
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


def _stated_span(lengths: np.ndarray, x: np.ndarray, is_left: bool) -> _Span:
    """`lengths` names no side, so this refuses an array whose filler is all on the other one."""

    def has_one_filler(span: _Span) -> bool:
        steps = np.arange(x.shape[1])
        return len(np.unique(x[(steps < span[0][:, None]) | (steps >= span[1][:, None])])) < 2

    span = _told_span(lengths, x, is_left)
    if not has_one_filler(span) and has_one_filler(_told_span(lengths, x, not is_left)):
        raise ValueError(
            f"With `lengths`, the padding is on the {'left' if is_left else 'right'}, but this "
            "array has it on the other side. Pass its `padding_value` in place of `lengths`."
        )
    return span


def _valued_span(x: np.ndarray, value: Any, name: str, options: Options) -> _Span:
    differs = x == x if value != value else x != value  # NaN is unequal to itself.
    start, stop = _span_of(differs.reshape(*x.shape[:2], -1).any(axis=2))
    if name in options.left:
        return np.where(stop > 0, start, x.shape[1]), np.full_like(stop, x.shape[1])
    if options.masked.get(name) == "right" or options.widths:  # Steps keep their fixed places.
        return np.zeros_like(start), stop
    if name not in options.masked and start.any() and (stop[stop > 0] < x.shape[1]).any():
        raise ValueError(
            f"Some rows of `{name}` start with {value!r} and some end with it, so it is open where "
            "their padding is. Give the rows unpadded, or pass their `lengths`."
        )
    return start, stop


def _span_of(valid: np.ndarray) -> _Span:
    stop = (valid.shape[1] - valid[:, ::-1].argmax(axis=1)) * valid.any(axis=1)
    return valid.argmax(axis=1), stop


def _cut(x: Any, span: _Span) -> list[np.ndarray]:
    if len(x) != len(span[0]):
        raise ValueError(f"Each column needs {len(span[0])} entries, but one has {len(x)}.")
    return [row[start:stop] for row, start, stop in zip(x, *span, strict=True)]


def _has_steps(model: keras.Model | None, name: str, width: int) -> bool:
    """Whether labels as wide as a padded input have steps, and are not a vector for each row."""
    outputs = [] if model is None else _outputs(ModelInputs(model), width)
    has_steps = [y.shape[1] is None or get_mask(y) is not None for y in outputs if y.ndim > 1]
    widths = [y.shape[1] for y in outputs if y.ndim > 1]
    found = {steps for steps, n in zip(has_steps, widths, strict=True) if n in (None, width)}
    is_fixed = any(each.shape[1:2] == (width,) for each in getattr(model, "inputs", []))
    if len(found) != 1 or (is_fixed and False in found):
        raise ValueError(_targets.unclear(name, width))
    return found.pop()


def _outputs(taken: ModelInputs, width: int | None) -> list[keras.KerasTensor]:
    """A model's flat outputs, for any width that it allows."""
    if taken.declares_sizes:
        return taken.model.outputs
    shapes = ([None if n == width else n for n in x.shape[1:2]] for x in taken.specs)
    specs = [
        keras.KerasTensor((None, *steps, *x.shape[2:]), x.dtype if len(x.shape) > 1 else "int32")
        for x, steps in zip(taken.specs, shapes, strict=True)
    ]
    return tree.flatten(
        compute_output_spec(taken.model, tree.pack_sequence_as(taken.structure, specs))
    )
