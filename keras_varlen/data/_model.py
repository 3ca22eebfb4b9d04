"""Reads from a model how its batches must be laid out, and finds where others contradict it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import keras
import numpy as np
from keras import tree

from keras_varlen import layers, losses
from keras_varlen._analysis import kinds
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import dtype_of
from keras_varlen._host.signature import names_of
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_signature
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import compiled, compute_output_spec, from_keras, sublayers
from keras_varlen.data._table import ANY_PADDING, Axis, ColumnOptions, Table, for_each, join


def fitted(
    options: ColumnOptions, model: keras.Model, inputs: Nest, targets: Nest
) -> ColumnOptions:
    """The options, with all that they leave open taken from the model and its compiled loss."""
    taken = ModelInputs(model)
    _refuse_lone_input(model)
    signature = signature_of(taken, options.axes)
    if signature.keyword:
        raise ValueError(
            f"Model {model.name!r} takes `valid_length` as an argument of its own, but Keras "
            "trains a model on one argument. Unpack the pair `(x, valid_length)` in its `call`."
        )
    if (names := placed(taken, inputs, [each.index for each in signature.data])) is None:
        raise signature.error(
            f"Model {model.name!r} takes data for the inputs {[x.name for x in signature.data]}. "
            "Give them in a dict with those keys, or in a tuple in that order, without any lengths "
            "or masks."
        )
    may_be_bare = options.padding_value is ANY_PADDING
    values = for_each(None if may_be_bare else options.padding_value, inputs, "padding_value")
    left, masked = set(), {}
    widths: dict[Axis, int | None] = {}
    for each in signature.sequences:
        name, uses = names[each.index], taken.uses[each.index]
        if each.ragged:
            raise ValueError(f"Model {model.name!r} takes `{name}` ragged, but batches are dense.")
        if uses.padding_values:
            masked[name] = "right" if each.only_trailing else "both"
            values[name] = each.padding_value if values[name] is None else values[name]
        is_masked = any(taken.uses[index].padding_values for index in uses.joined)
        is_bare = may_be_bare and each.padding_value is None
        if values[name] is None and not (
            signature.takes_lengths(each.axes) or is_masked or is_bare
        ):
            raise ValueError(
                f"Model {model.name!r} takes no lengths for `{name}`, and masks no value of that "
                "input itself, so it may take padding for data. Use `kv.convert`. If it does "
                "ignore some value, or any, pass that as `padding_value`, with `model=`."
            )
        left |= {name} if signature.side(each.axes) == "left" else set()
        fixed = enumerate(map(signature.fixed_width, each.levels))
        widths |= {(name, level): width for level, width in fixed if width}

    outputs = getattr(model, "outputs", [])
    if widths and len(outputs) == 1 and isinstance(targets, str) and outputs[0].ndim > 1:
        widths[targets, 0] = outputs[0].shape[1]  # Strides make it narrower than the input.
    per_step = for_each(options.per_step, targets, "per_step")
    fillers = for_each(options.target_padding_value, targets, "target_padding_value")
    for name, loss in compiled.losses_by_target(model, targets).items():
        if per_step[name] is None and (is_ctc(loss) or getattr(loss, "per_step", None) is False):
            per_step[name] = False
        if fillers[name] is None and is_ctc(loss):
            fillers[name] = _padding_id(loss)

    entries = {names[each.index]: each.entry for each in signature.data}
    owners = {level: names[each.index] for each in signature.sequences for level in each.levels}
    form = {
        x.index: replace(x, name=names.get(x.index) or owners[x.axes]) for x in signature.inputs
    }
    windows = (getattr(part, "_window", None) for part in sublayers(model))
    return replace(
        options,
        padding_value=join(inputs, values),
        per_step=join(targets, per_step),
        axes=dict(zip(names_of(inputs), map(entries.get, values), strict=True)),
        with_lengths=len(names) < len(signature.inputs),
        target_padding_value=join(targets, fillers),
        form=join(tree.lists_to_tuples(signature.structure), form),
        left=frozenset(left),
        masked=masked,
        moves_steps=any(window and not window.keeps_steps for window in windows),
        widths=widths,
        rows=_fixed_rows(taken),
    )


def check(model: keras.Model, table: Table, shapes: set[tuple[int, ...]]) -> None:
    """Raises if batches contradict the model. A shape has the rows, then a width for each axis."""

    def refuse(problem: str, option: str | None = None) -> NoReturn:
        build_as_it_takes(model, table)  # What passing `model=` would raise in turn comes first.
        fitted(table.options, model, table.inputs, table.targets)
        cure = f"Pass `model=`, and leave out `{option}`" if option else "Pass `model=`"
        raise ValueError(f"The batches contradict model {model.name!r}: {problem}. {cure}.")

    for name, loss in compiled.losses_by_target(model, table.targets).items():
        filler = table.fields[name].filler or 0
        if is_ctc(loss) and table.fields[name].depth and 0 <= filler != _padding_id(loss):
            problem = f"its loss takes {_padding_id(loss)} for the padding of `{name}`"
            refuse(f"{problem}, not {filler}", "target_padding_value")

    _refuse_lone_input(model)
    first, has_lengths = _first_layer(model), table.options.with_lengths
    if _needs_lengths(first) and not has_lengths:
        refuse("its first layer needs lengths, but they have none")
    is_container = isinstance(first, keras.Model | keras.layers.Lambda)
    if has_lengths and from_keras(first) and not is_container:
        refuse("they have lengths, but its first layer takes none")
    build(model, table)
    taken = ModelInputs(model)
    every = range(len(taken))
    unmasked = [index for index in every if not taken.is_mask(index)]
    has_mask = table.options.form is not None or len(unmasked) == len(every)
    if not has_mask and placed(taken, table.inputs, unmasked):
        refuse("it takes a mask, but they have none")
    if (given := placed(taken, table.form, every)) is None:
        if taken.has_dtypes and placed(taken, _told(table, not has_lengths).form, every):
            refuse("they have lengths, but it takes none" if has_lengths else "it takes lengths")
        return  # Keras or the model itself says what else is amiss.
    if (rows := _fixed_rows(taken)) and (others := {shape[0] for shape in shapes} - {rows}):
        refuse(f"it takes {rows} rows, but a batch has {min(others)}", "batch_size")
    for index, name in ((i, x.name) for i, x in given.items() if x.axes and not x.is_length):
        uses, field = taken.uses[index], table.fields[name]
        if uses.side != field.side:
            refuse(f"`{name}` is padded on the {field.side}, unlike its `SequenceMask`")
        values, fillers = uses.padding_values, [0, ""] if field.filler is None else [field.filler]
        if values and not (has_lengths or any(_is_same(a, b) for a in values for b in fillers)):
            problem = f"it takes {values[0]!r} for padding, but `{name}` is padded otherwise"
            refuse(problem, "padding_value")
        width = taken.specs[index].shape[1] if isinstance(model, keras.Function) else None
        found = {shape[1 + table.axes.index((name, 0))] for shape in shapes}
        if width and found - {width}:
            refuse(f"it takes {width} steps of `{name}`, but they have {sorted(found)}")


def build(model: keras.Model, table: Table, changed: Nest = None) -> None:
    """Builds a model for any width, and unless it is stateful for any number of rows.

    A `changed` batch has the inputs that it will get, in place of the table's.
    """
    if model.built:
        return
    rows = (table.options.batch_size or 32) if _is_stateful(model) else None
    narrow, wide = (table.blank([n] * len(table.axes), 1).x for n in (1, 2))
    flat = tree.flatten(given := narrow if changed is None else changed)
    pairs = zip(tree.flatten(narrow), tree.flatten(wide), strict=True)
    if len(free := [np.not_equal(a.shape, b.shape).sum() for a, b in pairs]) != len(flat):
        return
    shapes = ((rows, *[None] * n, *x.shape[1 + n :]) for x, n in zip(flat, free, strict=True))
    symbols = list(map(keras.KerasTensor, shapes, map(dtype_of, flat)))
    strategy = getattr(model, "distribute_strategy", None)  # Only TensorFlow's models have one.
    with contextlib.nullcontext() if strategy is None else strategy.scope():
        compute_output_spec(model, tree.pack_sequence_as(given, symbols))


def build_as_it_takes(model: keras.Model, table: Table) -> None:
    build(model, _told(table, takes_lengths(model)))


def takes_lengths(model: keras.Model) -> bool:
    """Whether a model that is not built takes the pair `(x, valid_length)`."""
    if first := _first_layer(model):
        return _needs_lengths(first) or isinstance(first, layers.SequenceMask)
    parts = list(_in_order(model))
    return any(map(_needs_lengths, parts)) and not any(map(kinds.padding_values, parts))


def signature_of(taken: ModelInputs, axes: Any) -> ModelSignature:
    tests = taken.reaches_lengths, taken.is_named_lengths, taken.is_mask
    told = [index for index in range(len(taken)) if any(test(index) for test in tests)]
    return read_signature(taken, axes, one_axis=len(told) == 1)


def placed(taken: ModelInputs, given: Nest, indices: Any) -> dict[int, Any] | None:
    """Which of the leaves in a nest goes to each of these inputs."""
    found = taken.parts(given, indices) or {}
    is_whole = len(found) == len(tree.flatten(given))
    return found if is_whole and not any(map(tree.is_nested, found.values())) else None


def is_ctc(loss: Any) -> bool:
    loss = loss.loss if isinstance(loss, losses.Masked) else loss
    return isinstance(loss, losses.CTC | keras.losses.CTC) or loss in ("ctc", keras.losses.ctc)


def _padding_id(loss: Any) -> int:
    return getattr(loss.loss if isinstance(loss, losses.Masked) else loss, "padding_id", None) or 0


def _told(table: Table, with_lengths: bool) -> Table:
    return replace(table, options=replace(table.options, with_lengths=with_lengths))


def _in_order(model: keras.Layer) -> Iterator[keras.Layer]:
    for layer in sublayers(model, recursive=False)[1:]:
        if not isinstance(layer, keras.Sequential | keras.layers.InputLayer):
            yield layer
        yield from _in_order(layer)


def _first_layer(model: keras.Model) -> keras.Layer | None:
    return next(_in_order(model), None) if isinstance(model, keras.Sequential) else None


def _needs_lengths(layer: keras.Layer | None) -> bool:
    """Whether a model's first layer has no other way to learn of the padding."""
    takers = layers.SequenceMask | layers.Pad | layers.SequenceLast | layers.SequenceReverse
    return isinstance(layer, takers) and getattr(layer, "infer_from", None) is None


def _refuse_lone_input(model: keras.Model) -> None:
    first = _first_layer(model)
    if first and _needs_lengths(first) and len(getattr(model, "inputs", ())) == 1:
        raise ValueError(
            f"Layer {first.name!r} needs lengths, but the `keras.Input` of model {model.name!r} "
            "lets only `x` in. A `Sequential` also gets one if it is first called on `x` alone. "
            "Make the model without that `Input`."
        )


def _is_stateful(model: keras.Model) -> bool:
    return any(getattr(part, "stateful", False) for part in sublayers(model))


def _fixed_rows(taken: ModelInputs) -> int | None:
    """Other models than these only remember the rows of their first batch."""
    is_fixed = isinstance(taken.model, keras.Function) or _is_stateful(taken.model)
    return taken.specs[0].shape[0] if is_fixed else None


def _is_same(a: Any, b: Any) -> bool:
    a, b = (x.decode() if isinstance(x, bytes) else x for x in (a, b))
    is_text = isinstance(a, str) or isinstance(b, str)
    return a == b if is_text else np.array_equal(np.float32(a), np.float32(b), equal_nan=True)
