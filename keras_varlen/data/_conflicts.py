"""Finds where batches contradict the model that they are for."""

from dataclasses import replace
from typing import Any, NoReturn

import keras
import numpy as np

from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._keras import compiled, from_keras
from keras_varlen.data import _model
from keras_varlen.data._table import Table


def check(model: keras.Model, table: Table, shapes: set[tuple[int, ...]]) -> None:
    """Raises if batches contradict the model. A shape has the rows, then a width for each axis."""
    layout = table.layout

    def refuse(problem: str, option: str | None = None) -> NoReturn:
        _require_layout(model, table)
        cure = f"Pass `model=`, and leave out `{option}`" if option else "Pass `model=`"
        raise ValueError(f"The batches contradict model {model.name!r}: {problem}. {cure}.")

    for name, loss in compiled.losses_by_target(model, layout.targets).items():
        filler = layout.fillers.get(name) or 0
        if _model.is_ctc(loss) and layout.depths[name] and 0 <= filler != _model.padding_id(loss):
            problem = f"its loss takes {_model.padding_id(loss)} for the padding of `{name}`"
            refuse(f"{problem}, not {filler}", "target_padding_value")

    _model.refuse_lone_input(model)
    first, has_lengths = _model.first_layer(model), layout.options.with_lengths
    if _model.needs_lengths(first) and not has_lengths:
        refuse("its first layer needs lengths, but they have none")
    is_container = isinstance(first, keras.Model | keras.layers.Lambda)
    if has_lengths and from_keras(first) and not is_container:
        refuse("they have lengths, but its first layer takes none")
    _model.build(model, table)
    taken = ModelInputs(model)
    every = range(len(taken))
    unmasked = [index for index in every if not taken.is_mask(index)]
    has_mask = layout.options.signature is not None or len(unmasked) == len(every)
    if not has_mask and _model.placed(taken, layout.inputs, unmasked):
        refuse("it takes a mask, but they have none")
    if (names := _model.placed(taken, layout.described(), every)) is None:
        other = replace(layout, options=replace(layout.options, with_lengths=not has_lengths))
        if taken.has_dtypes and _model.placed(taken, other.described(), every):
            refuse("they have lengths, but it takes none" if has_lengths else "it takes lengths")
        return  # Keras or the model itself says what else is amiss.
    rows = _model.fixed_rows(taken)
    if rows and (others := {shape[0] for shape in shapes} - {rows}):
        refuse(f"it takes {rows} rows, but a batch has {min(others)}", "batch_size")
    for index, each in names.items():
        if layout.depths.get(name := each.name):
            if taken.uses[index].side != layout.side(name):
                refuse(f"`{name}` is padded on the {layout.side(name)}, unlike its `SequenceMask`")
            values, fillers = taken.uses[index].padding_values, [layout.fillers.get(name)]
            fillers = [0, ""] if fillers[0] is None else fillers
            if values and not (has_lengths or any(_is_same(a, b) for a in values for b in fillers)):
                problem = f"it takes {values[0]!r} for padding, but `{name}` is padded otherwise"
                refuse(problem, "padding_value")
            width = taken.specs[index].shape[1] if isinstance(model, keras.Function) else None
            found = {shape[1 + layout.axes.index((name, 0))] for shape in shapes}
            if width and found - {width}:
                refuse(f"it takes {width} steps of `{name}`, but they have {sorted(found)}")


def _require_layout(model: keras.Model, table: Table) -> None:
    """Raises now what passing `model=` would raise in turn."""
    layout = table.layout
    options = replace(layout.options, with_lengths=_model.takes_lengths(model))
    _model.build(model, replace(table, layout=replace(layout, options=options)))
    _model.fitted(options, model, layout.inputs, layout.targets)


def _is_same(a: Any, b: Any) -> bool:
    a, b = (x.decode() if isinstance(x, bytes) else x for x in (a, b))
    is_text = isinstance(a, str) or isinstance(b, str)
    return a == b if is_text else np.array_equal(np.float32(a), np.float32(b), equal_nan=True)
