"""Reads from a model's signature how its batches must be laid out."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import tree

from keras_varlen import layers, losses
from keras_varlen._analysis import kinds
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import dtype_of
from keras_varlen._host.signature import names_of, numbered
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_signature
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import compiled, compute_output_spec, sublayers
from keras_varlen.data._layout import ANY_PADDING, Options, for_each

if TYPE_CHECKING:
    from keras_varlen.data._table import Table


def fitted(options: Options, model: keras.Model | None, inputs: Nest, targets: Nest) -> Options:
    """The options, with all that they leave open taken from the model and its compiled loss."""
    if model is None:
        return options
    taken = ModelInputs(model)
    refuse_lone_input(model)
    may_be_bare = options.padding_value is ANY_PADDING
    options = replace(options, padding_value=None) if may_be_bare else options
    options = _for_inputs(options, taken, inputs, may_be_bare)
    windows = (getattr(part, "_window", None) for part in sublayers(model))
    options = replace(options, moves_steps=any(w and not w.keeps_steps for w in windows))
    if targets is None:
        return options
    outputs = getattr(model, "outputs", [])
    if options.widths and len(outputs) == 1 and isinstance(targets, str) and outputs[0].ndim > 1:
        own = {(targets, 0): outputs[0].shape[1]}  # Strides make it narrower than the input.
        options = replace(options, widths={**options.widths, **own})
    modes = for_each(options.per_step, targets, "per_step")
    fillers = for_each(options.target_padding_value, targets, "target_padding_value")
    for name, loss in compiled.losses_by_target(model, targets).items():
        if is_ctc(loss) or getattr(loss, "per_step", None) is False:
            modes[name] = False if modes[name] is None else modes[name]
        if is_ctc(loss) and fillers[name] is None:
            fillers[name] = padding_id(loss)
    per_step, value = (tree.map_structure(each.get, targets) for each in (modes, fillers))
    return replace(options, per_step=per_step, target_padding_value=value)


def is_ctc(loss: Any) -> bool:
    loss = loss.loss if isinstance(loss, losses.Masked) else loss
    return isinstance(loss, losses.CTC | keras.losses.CTC) or loss in ("ctc", keras.losses.ctc)


def padding_id(loss: Any) -> int:
    return getattr(loss.loss if isinstance(loss, losses.Masked) else loss, "padding_id", None) or 0


def _in_order(model: keras.Layer) -> Iterator[keras.Layer]:
    for layer in sublayers(model, recursive=False)[1:]:
        if not isinstance(layer, keras.Sequential | keras.layers.InputLayer):
            yield layer
        yield from _in_order(layer)


def first_layer(model: keras.Model) -> keras.Layer | None:
    return next(_in_order(model), None) if isinstance(model, keras.Sequential) else None


def needs_lengths(layer: keras.Layer | None) -> bool:
    """Whether a model's first layer has no other way to learn of the padding."""
    takers = layers.SequenceMask | layers.Pad | layers.SequenceLast | layers.SequenceReverse
    return isinstance(layer, takers) and getattr(layer, "infer_from", None) is None


def takes_lengths(model: keras.Model) -> bool:
    """Whether a model that is not built takes the pair `(x, valid_length)`."""
    if isinstance(model, keras.Sequential):
        return needs_lengths(first_layer(model)) or isinstance(
            first_layer(model), layers.SequenceMask
        )
    return any(map(needs_lengths, _in_order(model))) and not any(
        map(kinds.padding_values, _in_order(model))
    )


def refuse_lone_input(model: keras.Model) -> None:
    if needs_lengths(first := first_layer(model)) and len(getattr(model, "inputs", ())) == 1:
        assert first is not None
        raise ValueError(
            f"Layer {first.name!r} needs lengths, but the `keras.Input` of model {model.name!r} "
            "lets only `x` in. A `Sequential` also gets one if it is first called on `x` alone. "
            "Make the model without that `Input`."
        )


def signature_of(taken: ModelInputs, axes: Any) -> ModelSignature:
    tests = taken.reaches_lengths, taken.is_named_lengths, taken.is_mask
    told = [index for index in range(len(taken)) if any(test(index) for test in tests)]
    return read_signature(taken, axes, one_axis=len(told) == 1)


def build(model: keras.Model, table: "Table", changed: Nest = None) -> None:
    """Builds a model for any width, and unless it is stateful for any number of rows.

    A `changed` batch has the inputs that it will get, in place of the table's.
    """
    if model.built:
        return
    is_stateful = any(getattr(part, "stateful", False) for part in sublayers(model))
    rows = (table.layout.options.batch_size or 32) if is_stateful else None
    narrow, wide = (table.take([]).parts([n] * len(table.layout.axes), 1).x for n in (1, 2))
    flat = tree.flatten(given := narrow if changed is None else changed)
    pairs = zip(tree.flatten(narrow), tree.flatten(wide), strict=True)
    if len(free := [np.not_equal(a.shape, b.shape).sum() for a, b in pairs]) != len(flat):
        return
    shapes = ((rows, *[None] * n, *x.shape[1 + n :]) for x, n in zip(flat, free, strict=True))
    symbols = list(map(keras.KerasTensor, shapes, map(dtype_of, flat)))
    strategy = getattr(model, "distribute_strategy", None)  # Only TensorFlow's models have one.
    with contextlib.nullcontext() if strategy is None else strategy.scope():
        compute_output_spec(model, tree.pack_sequence_as(given, symbols))


def _for_inputs(options: Options, taken: ModelInputs, inputs: Nest, may_be_bare: bool) -> Options:
    model, signature = taken.model, signature_of(taken, options.axes)
    if signature.keyword:
        raise ValueError(
            f"Model {model.name!r} takes `valid_length` as an argument of its own, but Keras "
            "trains a model on one argument. Unpack the pair `(x, valid_length)` in its `call`."
        )
    names = placed(taken, inputs, [each.index for each in signature.data])
    if names is None:
        raise signature.error(
            f"Model {model.name!r} takes data for the inputs {[x.name for x in signature.data]}. "
            "Give them in a dict with those keys, or in a tuple in that order, without any lengths "
            "or masks."
        )
    own = {names[each.index]: each for each in signature.data}
    values = for_each(options.padding_value, inputs, "padding_value")
    for name, each in ((name, each) for name, each in own.items() if each.axes):
        if each.ragged:
            raise ValueError(f"Model {model.name!r} takes `{name}` ragged, but batches are dense.")
        if values[name] is None and taken.uses[each.index].padding_values:
            values[name] = each.padding_value
        is_told = any(other.is_length and other.axes == each.axes for other in signature.inputs)
        joins = (taken.uses[index].padding_values for index in taken.uses[each.index].joined)
        is_bare = may_be_bare and each.padding_value is None
        if values[name] is None and not (is_told or any(joins) or is_bare):
            raise ValueError(
                f"Model {model.name!r} takes no lengths for `{name}`, and masks no value of that "
                "input itself, so it may take padding for data. Use `kv.convert`. If it does "
                "ignore some value, or any, pass that as `padding_value`, with `model=`."
            )

    entries = (own[name].entry for name in tree.flatten(inputs))
    return replace(
        options,
        axes=dict(zip(names_of(numbered(inputs)), entries, strict=True)),
        padding_value=tree.map_structure(values.get, inputs),
        with_lengths=len(own) < len(signature.inputs),
        signature=signature,
        columns=names,
        left=frozenset(n for n, x in own.items() if x.axes and signature.side(x.axes) == "left"),
        masked={
            name: "right" if each.only_trailing else "both"
            for name, each in own.items()
            if taken.uses[each.index].padding_values
        },
        widths={
            (name, len(level) - 1): width
            for name, each in own.items()
            for level in each.levels
            if (width := signature.fixed_width(level))
        },
        rows=fixed_rows(taken),
    )


def placed(taken: ModelInputs, given: Nest, indices: Any) -> dict[int, Any] | None:
    """Which of the leaves in a nest goes to each of these inputs."""
    found = taken.parts(given, indices)
    is_whole = found is not None and len(found) == len(tree.flatten(given))
    return found if is_whole and not any(map(tree.is_nested, (found or {}).values())) else None


def fixed_rows(taken: ModelInputs) -> int | None:
    """Other models than these only remember the rows of their first batch."""
    is_stateful = any(getattr(part, "stateful", False) for part in sublayers(taken.model))
    return (
        taken.specs[0].shape[0] if isinstance(taken.model, keras.Function) or is_stateful else None
    )
