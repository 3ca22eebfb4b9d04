"""Reads from a model how its batches must be laid out, and finds where given ones contradict it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import keras
import numpy as np
from keras import tree

from keras_varlen import layers, losses
from keras_varlen._backend.types import Nest
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._feeding.rules import read_signature
from keras_varlen._feeding.signature import ModelInput, ModelSignature
from keras_varlen._graph import kinds
from keras_varlen._host.signature import names_of, numbered
from keras_varlen._keras import compiled, compute_output_spec, from_keras, sublayers
from keras_varlen.data._layout import Layout, for_each
from keras_varlen.data._options import ANY_PADDING, Form, Mask, Options


def fitted(options: Options, model: keras.Model | None, inputs: Nest, targets: Nest) -> Options:
    """The options, with all that they leave open taken from the model and its compiled loss."""
    if model is None:
        return options
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
    _refuse_lone_input(model)
    may_be_bare = options.padding_value is ANY_PADDING
    options = replace(options, padding_value=None) if may_be_bare else options
    options = (_from_graph if model.built else _from_layers)(options, model, inputs, may_be_bare)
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
            fillers[name] = _padding_id(loss)
    per_step, value = (tree.map_structure(each.get, targets) for each in (modes, fillers))
    return replace(options, per_step=per_step, target_padding_value=value)


def is_ctc(loss: Any) -> bool:
    loss = loss.loss if isinstance(loss, losses.Masked) else loss
    return isinstance(loss, losses.CTC | keras.losses.CTC) or loss in ("ctc", keras.losses.ctc)


def _padding_id(loss: Any) -> int:
    return getattr(loss.loss if isinstance(loss, losses.Masked) else loss, "padding_id", None) or 0


def _shows_no_inputs(model: keras.Model) -> bool:
    """A `Sequential` has no graph if it is yet to be built, or takes `(x, valid_length)`."""
    return not model.built or (isinstance(model, keras.Sequential) and not hasattr(model, "inputs"))


def _in_order(model: keras.Layer) -> Iterator[keras.Layer]:
    for layer in sublayers(model, recursive=False)[1:]:
        if not isinstance(layer, keras.Sequential | keras.layers.InputLayer):
            yield layer
        yield from _in_order(layer)


def _first(model: keras.Model) -> keras.Layer | None:
    return next(_in_order(model), None) if isinstance(model, keras.Sequential) else None


def _needs_lengths(layer: keras.Layer | None) -> bool:
    """Whether a model's first layer has no other way to learn of the padding."""
    takers = layers.SequenceMask | layers.Pad | layers.SequenceLast | layers.SequenceReverse
    return isinstance(layer, takers) and getattr(layer, "infer_from", None) is None


def takes_lengths(model: keras.Model) -> bool:
    """Whether a model that is not built takes the pair `(x, valid_length)`."""
    if isinstance(model, keras.Sequential):
        return _needs_lengths(_first(model)) or isinstance(_first(model), layers.SequenceMask)
    return any(map(_needs_lengths, _in_order(model))) and not _padding_values(model)


def _refuse_lone_input(model: keras.Model) -> None:
    if _needs_lengths(first := _first(model)) and len(getattr(model, "inputs", ())) == 1:
        assert first is not None
        raise ValueError(
            f"Layer {first.name!r} needs lengths, but the `keras.Input` of model {model.name!r} "
            "lets only `x` in. A `Sequential` also gets one if it is first called on `x` alone. "
            "Make the model without that `Input`."
        )


def _pads_left(model: keras.Model) -> bool:
    return any(isinstance(x, layers.SequenceMask) and x.side == "left" for x in sublayers(model))


def _padding_values(model: keras.Model) -> list[Any]:
    """Those that the input may hold. In a `Sequential`, only the first layer sees it unchanged."""
    takers = [_first(model)] if isinstance(model, keras.Sequential) else _in_order(model)
    return [value for layer in takers for value in kinds.padding_values(layer)]


def _cannot_tell(model: keras.Model, name: str) -> ValueError:
    return ValueError(
        f"Model {model.name!r} takes no lengths for `{name}`, and masks no value of that input "
        "itself, so it may take padding for data. Start it with `kv.layers.SequenceMask`, or use "
        "`kv.convert`. If it does ignore some value, or any, pass that as `padding_value`."
    )


def _from_layers(options: Options, model: keras.Model, inputs: Nest, may_be_bare: bool) -> Options:
    """A model that is not built has no signature yet. With one input, its layers tell enough."""
    if tree.is_nested(inputs):
        raise ValueError(
            f"Model {model.name!r} does not show yet how it takes several inputs. Call it on one "
            "batch first, or make it a functional model."
        )
    masked, first = _padding_values(model), _first(model)
    values = [value for value in (options.padding_value, *masked) if value is not None]
    is_bare = may_be_bare and not kinds.has_mask_source(model)
    if not (takes_lengths(model) or values or is_bare):
        raise _cannot_tell(model, inputs)
    return replace(
        options,
        with_lengths=takes_lengths(model),
        padding_value=next(iter(values), None),
        left=frozenset([inputs] if _pads_left(model) else []),
        masked={inputs: getattr(first, "side", "both")} if masked else {},
    )


def signature_of(taken: ModelInputs, axes: Any) -> ModelSignature:
    tests = taken.reaches_lengths, taken.is_named_lengths, taken.is_mask
    told = [index for index in range(len(taken)) if any(test(index) for test in tests)]
    return read_signature(taken, axes, one_axis=len(told) == 1)


def signature_for(taken: ModelInputs, layout: Layout) -> ModelSignature | None:
    """The signature of a model as these batches feed it, if they fit its inputs."""
    if (found := _placed(taken, layout.described(), range(len(taken)))) is None:
        return None
    signature = read_signature(taken, {taken.names[i]: x.entry for i, x in found.items()})
    fillers = {index: layout.fillers.get(each.name) for index, each in found.items()}
    inputs = (
        replace(each, padding_value=fillers[each.index] or None)
        if each.padding_value is None
        else each
        for each in signature.inputs
    )
    return replace(signature, inputs=tuple(inputs))


def traced(model: keras.Model, x: Nest) -> Nest:
    """A model's symbolic outputs. This builds the model, as the first batch of `fit` would."""
    strategy = getattr(model, "distribute_strategy", None)  # Only TensorFlow's models have one.
    with contextlib.nullcontext() if strategy is None else strategy.scope():
        return compute_output_spec(model, x)


def outputs_for(model: keras.Model, x: np.ndarray) -> list[keras.KerasTensor]:
    """A model's flat outputs, where an input like `x` has any width that the model allows."""
    if hasattr(model, "outputs") and ModelInputs(model).declares_sizes:
        return model.outputs
    specs = keras.KerasTensor(x.shape, x.dtype if x.dtype.kind in "biuf" else "string")
    specs = (specs, keras.KerasTensor(x.shape[:1], "int32")) if takes_lengths(model) else specs
    if model.built and len(taken := ModelInputs(model)) > len(tree.flatten(specs)):
        specs = tree.pack_sequence_as(taken.structure, taken.specs)

    def free(each: keras.KerasTensor) -> keras.KerasTensor:
        shape = each.shape[:2] if each.shape[1:2] != x.shape[1:2] else (None, None)
        return keras.KerasTensor((None, *shape[1:], *each.shape[2:]), each.dtype)

    return tree.flatten(traced(model, tree.map_structure(free, specs)))


def _from_graph(options: Options, model: keras.Model, inputs: Nest, may_be_bare: bool) -> Options:
    taken = ModelInputs(model)
    signature = signature_of(taken, options.axes)
    if signature.keyword:
        raise ValueError(
            f"Model {model.name!r} takes `valid_length` as an argument of its own, but Keras "
            "trains a model on one argument. Unpack the pair `(x, valid_length)` in its `call`."
        )
    names = _placed(taken, inputs, [each.index for each in signature.data])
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
            raise _cannot_tell(model, name)

    def leaf(each: ModelInput) -> Any:
        if not each.is_mask:
            return each.axes if each.is_length else names[each.index]
        column = next(name for name, x in own.items() if each.axes in x.levels)
        return Mask(column, len(each.axes) - 1, each.dtype)

    entries = (own[name].entry for name in tree.flatten(inputs))
    return replace(
        options,
        axes=dict(zip(names_of(numbered(inputs)), entries, strict=True)),
        padding_value=tree.map_structure(values.get, inputs),
        with_lengths=len(own) < len(signature.inputs),
        form=Form(tree.lists_to_tuples(signature.structure), list(map(leaf, signature.inputs))),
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
        rows=_fixed_rows(taken),
    )


def _placed(taken: ModelInputs, given: Nest, indices: Any) -> dict[int, Any] | None:
    """Which of the leaves in a nest goes to each of these inputs."""
    found = taken.parts(given, indices)
    is_whole = found is not None and len(found) == len(tree.flatten(given))
    return found if is_whole and not any(map(tree.is_nested, (found or {}).values())) else None


def _fixed_rows(taken: ModelInputs) -> int | None:
    """Other models than these only remember the rows of their first batch."""
    is_stateful = any(getattr(part, "stateful", False) for part in sublayers(taken.model))
    return (
        taken.specs[0].shape[0] if isinstance(taken.model, keras.Function) or is_stateful else None
    )


def check(model: keras.Model, layout: Layout, shapes: set[tuple[int, ...]]) -> None:
    """Raises if batches contradict the model. A shape has the rows, then a width for each axis."""

    def refuse(problem: str, cure: str | None = None) -> NoReturn:
        cures = " or ".join(filter(None, [cure and f"`{cure}`", "`model=`"]))
        raise ValueError(f"The batches contradict model {model.name!r}: {problem}. Pass {cures}.")

    def check_input(name: str, is_left: bool, values: list[Any]) -> None:
        if is_left != (layout.side(name) == "left"):
            refuse(f"`{name}` is padded on the {layout.side(name)}, unlike its `SequenceMask`")
        filler = layout.fillers.get(name)
        fillers = [0, ""] if filler is None else [filler]
        told = any(_is_same(a, b) for a in values for b in fillers)
        if values and not told and not layout.options.with_lengths:
            problem = f"it takes {values[0]!r} for padding, but `{name}` is padded otherwise"
            refuse(problem, f"padding_value={values[0]!r}")

    for name, loss in compiled.losses_by_target(model, layout.targets).items():
        filler = layout.fillers.get(name) or 0
        if is_ctc(loss) and layout.depths[name] and 0 <= filler != _padding_id(loss):
            problem = f"its loss takes {_padding_id(loss)} for the padding of `{name}`"
            refuse(f"{problem}, not {filler}", f"target_padding_value={_padding_id(loss)}")

    _refuse_lone_input(model)
    first, has_lengths = _first(model), layout.options.with_lengths
    if _needs_lengths(first) and not has_lengths:
        refuse("its first layer needs lengths, but they have none", "with_lengths=True")
    if _shows_no_inputs(model):
        is_container = isinstance(first, keras.Model | keras.layers.Lambda)
        if has_lengths and from_keras(first) and not is_container:
            refuse("they have lengths, but its first layer takes none", "with_lengths=False")
        if len(layout.sequences) == 1:
            check_input(layout.sequences[0], _pads_left(model), _padding_values(model))
        return

    taken = ModelInputs(model)
    every = range(len(taken))
    unmasked = [index for index in every if not taken.is_mask(index)]
    has_mask = layout.options.form is not None or len(unmasked) == len(every)
    if not has_mask and _placed(taken, layout.inputs, unmasked):
        refuse("it takes a mask, but they have none")
    if (names := _placed(taken, layout.described(), every)) is None:
        other = replace(layout, options=replace(layout.options, with_lengths=not has_lengths))
        if taken.has_dtypes and _placed(taken, other.described(), every):
            problem = "they have lengths, but it takes none" if has_lengths else "it takes lengths"
            refuse(problem, f"with_lengths={not has_lengths}")
        return  # Keras or the model itself says what else is amiss.
    if (rows := _fixed_rows(taken)) and (other_rows := {shape[0] for shape in shapes} - {rows}):
        problem = f"it takes {rows} rows, but a batch has {min(other_rows)}"
        refuse(problem, f"batch_size={rows}, fill=True")
    for index, each in names.items():
        if layout.depths.get(name := each.name):
            check_input(name, taken.uses[index].side == "left", taken.uses[index].padding_values)
            width = taken.specs[index].shape[1] if isinstance(model, keras.Function) else None
            found = {shape[1 + layout.axes.index((name, 0))] for shape in shapes}
            if width and found - {width}:
                refuse(f"it takes {width} steps of `{name}`, but they have {sorted(found)}")


def _is_same(a: Any, b: Any) -> bool:
    a, b = (x.decode() if isinstance(x, bytes) else x for x in (a, b))
    is_text = isinstance(a, str) or isinstance(b, str)
    return a == b if is_text else np.array_equal(np.float32(a), np.float32(b), equal_nan=True)
