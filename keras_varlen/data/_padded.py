"""Takes data as a `fit` script holds them for a model: in its nesting, and often padded."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._core.values import to_numpy
from keras_varlen._host import extents, frames
from keras_varlen._host.extents import is_array
from keras_varlen._host.signature import Axes
from keras_varlen._inputs import from_data
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._keras import compute_output_spec, get_mask
from keras_varlen.data import _model, _table, _targets
from keras_varlen.data._layout import Options, for_each, split

Data = tuple[Nest, Nest, Nest]  # Sequences, targets and sample weights
_UNPAD = "`{}` is padded, but nothing shows where its rows end. Give it as a list of unpadded rows."


def unpadded(data: Data, lengths: Any, options: Options, model: keras.Model | None) -> Data:
    """Cuts off the padding that `lengths`, the model's own inputs or a value show in arrays."""
    sequences, told = _without_told(data[0], options, model)
    targets, weights = (_by_output(part, model) for part in data[1:])
    (inputs, x), (names, y) = split(sequences, "sequences"), split(targets, "targets")
    may_show = model is not None or options.padding_value is not None or lengths is not None
    chosen = (name for name in x if may_show and (lengths is None or is_array(x[name])))
    arrays = {name: each for name in chosen if (each := extents.as_array(x[name])) is not None}
    if not arrays:
        return sequences, targets, weights
    if model is not None and not model.built:
        _table.build_for(model, sequences, options)
    options = _model.fitted(options, model, inputs, names)
    declared, flat = from_data.declared(inputs, options.axes), tree.flatten(inputs)
    axes: dict[str, Axes] = {flat[0]: ("t",)} if len(flat) == 1 else {}
    axes |= {flat[index]: each.axes for index, each in declared.items()}
    values = for_each(options.padding_value, inputs, "padding_value")
    spans: dict[Axes, extents.Span] = {}
    for name, each in ((n, a) for n, a in arrays.items() if len(axes.get(n, ())) == 1):
        if axes[name] in told:
            spans[axes[name]] = extents.from_told(
                to_numpy(told[axes[name]]), each, name in options.left
            )
        elif lengths is not None and not isinstance(lengths, Mapping | tuple):
            spans[axes[name]] = extents.from_lengths(to_numpy(lengths), each, name in options.left)
        elif values[name] is not None and axes[name] not in spans:
            spans[axes[name]] = extents.from_value(each, values[name], name, _ends(name, options))
    widths = {axes[name]: each.shape[1] for name, each in arrays.items() if axes.get(name) in spans}
    if all((stop - start == widths[level]).all() for level, (start, stop) in spans.items()):
        return sequences, targets, weights

    w = {f"weights of {n}": x for n, x in for_each(weights, names, "sample_weight").items()}
    columns = frames.aligned(x | y | w)
    cuts = {name: spans[axes[name]] for name in arrays if axes.get(name) in spans}
    for name, mode in for_each(options.per_step, names, "per_step").items():
        if mode is False or (labels := extents.as_array(y[name])) is None:
            continue
        owners = [level for level, width in widths.items() if width == labels.shape[1]]
        if mode is None and not (owners and _has_steps(model, options, name, labels.shape[1])):
            continue
        if len(owners) != 1:
            raise ValueError(_UNPAD.format(name))
        cuts |= dict.fromkeys([name, f"weights of {name}"], spans[owners[0]])
    for name, span in cuts.items():
        if (array := extents.as_array(columns[name])) is not None:
            columns[name] = extents.cut(array, span)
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
            outputs = _outputs(model, layout.options)
            if not labels.varies and all(y.shape[1:2] == (None,) for y in outputs):
                raise ValueError(_UNPAD.format(name))


def _ends(name: str, options: Options) -> str | None:
    if name in options.left:
        return "left"
    return "right" if options.widths else options.masked.get(name)  # Steps keep fixed places.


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


def _has_steps(model: keras.Model | None, options: Options, name: str, width: int) -> bool:
    """Whether labels as wide as a padded input have steps, and are not a vector for each row."""
    outputs = [] if model is None else _outputs(model, options)
    has_steps = [y.shape[1] is None or get_mask(y) is not None for y in outputs if y.ndim > 1]
    widths = [y.shape[1] for y in outputs if y.ndim > 1]
    found = {steps for steps, n in zip(has_steps, widths, strict=True) if n in (None, width)}
    is_fixed = any(each.shape[1:2] == (width,) for each in getattr(model, "inputs", []))
    if len(found) != 1 or (is_fixed and False in found):
        raise ValueError(_targets.unclear(name, width))
    return found.pop()


def _outputs(model: keras.Model, options: Options) -> list[keras.KerasTensor]:
    """A model's flat outputs, for any width that it allows."""
    if (taken := ModelInputs(model)).declares_sizes:
        return model.outputs
    assert options.signature is not None
    specs = [
        keras.KerasTensor((None, *each.shape), "int32" if each.is_length else each.dtype)
        for each in options.signature.inputs
    ]
    return tree.flatten(compute_output_spec(model, tree.pack_sequence_as(taken.structure, specs)))
