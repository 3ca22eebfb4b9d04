"""`kv.convert`: gives a model's inputs their masks, rebuilds it, and proves the copy."""

import warnings
from typing import Any

import keras
from keras import tree

from keras_varlen._analysis.graph import MODELS, Graph, graph_of_chain, graph_on
from keras_varlen._analysis.opening import opened
from keras_varlen._backend.types import Nest
from keras_varlen._core.lengths import SIDES
from keras_varlen._core.values import check_choice
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_examples, read_signature
from keras_varlen._keras import hooks
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading.nodes import node_of, symbols
from keras_varlen._tools.check import advice
from keras_varlen._tools.check.verdict import judge, numbered_axes
from keras_varlen._tools.convert import containers, holes
from keras_varlen._tools.convert.calls import Inexact
from keras_varlen._tools.convert.copies import Copier
from keras_varlen._tools.convert.entries import Attempt, Conversion, Start
from keras_varlen._tools.convert.parts import PaddedOnTheLeft
from keras_varlen._tools.convert.proof import Proof
from keras_varlen._tools.convert.rebuild import CountsSteps, Rebuilder
from keras_varlen._tools.convert.regions import Region
from keras_varlen._tools.convert.skipping import Skipper
from keras_varlen.layers._wrapper import DECLARE


def convert(
    model: keras.Model,
    *,
    infer_from: Any = None,
    side: str | None = None,
    examples: Any = None,
    axes: Any = None,
    skip_padding: bool = False,
) -> keras.Model:
    """Returns a copy of a model on which padding has no effect.

    In the copy, Keras' layers are replaced by the layers of the same name in `kv.layers`. Any other
    call is read, to see what it does along time, and is wrapped accordingly. What has no faster
    exact form runs in `kv.layers.Unpadded`, and a warning names it, since that turns XLA off.
    The copy has the original's weights and vocabularies, and its shared and frozen layers stay
    so. The copy is not compiled, and the original is not changed.

    If the model takes a mask input or makes its own masks, as with `Masking` or `mask_zero`, the
    copy takes the same inputs, with padding at either end. A masked value inside a row stays what
    it is to the original. Otherwise the copy masks `infer_from` or, without that argument, takes
    the pair `(x, valid_length)`. If the inputs have several time axes, `valid_length`
    is nested as `kv.data.Batches` gives it.

    Finally the whole copy is read, and one padded batch is compared with its rows alone in the
    original.

    Args:
        model: A built model.
        infer_from: The value that marks padding, as in `kv.layers.SequenceMask`.
        side: Where the padding is that `infer_from` or lengths describe, `"right"` or `"left"`.
            By default it is on the right, but `infer_from` finds it at either end of ids. For a
            model that declares a width, makes masks and counts positions, it is the side that the
            model was trained on, and is required.
        examples: A few unpadded examples for the comparison, in the form that `kv.predict`
            takes. They also show which sequences share their lengths. By default, examples are
            made up.
        axes: What each input is, where the model does not show it, as in `kv.predict`.
        skip_padding: Whether to wrap runs of consecutive layers in `kv.layers.SkipPadding`,
            where that saves time. The runs are as long as possible. Their layers are then
            nested, and no longer appear in `copy.layers`.

    Raises:
        ValueError: If no copy is exact, as when the model flattens its steps.

    Examples:
        >>> stock = keras.Sequential([keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D()])
        >>> kv.convert(stock).predict(kv.pad([[[-3.0], [-1.0]], [[-2.0]]]), verbose=0).tolist()
        [[-1.0], [-2.0]]
    """
    check_choice("side", side, (None, *SIDES))
    inputs = ModelInputs(model)
    if repeats := advice.repeated_to_width(model):
        raise ValueError(f"Model {model.name!r} has no exact copy. {repeats}")
    given = None if examples is None else read_examples(inputs, examples, axes, makes_masks=True)
    signature = read_signature(inputs, axes) if given is None else given.signature
    if signature.keyword:
        raise TypeError(
            f"The `call` of model {model.name!r} takes its lengths as an argument of its own, "
            "which `convert` cannot copy. Replace its layers with those of `kv.layers` yourself."
        )
    with hooks.quiet_about_masks(), unchanged([model]):
        conversion = Conversion(inputs, signature, infer_from, side)
        proof = Proof(conversion, given)
        try:
            copy, rebuilder = _first_exact(conversion, proof)
        except CountsSteps as counter:
            if side is None:
                raise ValueError(
                    f"Model {model.name!r} declares a width and masks its padding, but "
                    f"{str(counter)!r} may count the padded steps too. Say which padding it was "
                    "trained on. With `side='left'`, a row's positions end at that width. With "
                    "`side='right'`, they start at its first step."
                ) from None
            copy, rebuilder = _rebuilt(conversion, Attempt(True, covers=True, is_left=True))
            proof.check(copy, full_rows=True)
            skip_padding = False  # The model computes at its whole width.
        if skip_padding:
            proof.compare(copy := Skipper().model(copy))
    if findings := "; and ".join(dict.fromkeys(rebuilder.findings)):
        warnings.warn(
            f"The copy of {model.name!r} has `Unpadded` in it, and so runs without XLA, because "
            f"{findings}. That is exact, but slow. {DECLARE}",
            stacklevel=2,
        )
    copy.descend_from(model, rebuilder.copies.sources)
    return copy


def _first_exact(conversion: Conversion, proof: Proof) -> tuple[containers.Copy, Rebuilder]:
    """The first copy that can be built, that reads as exact, and that no example refutes."""
    model, failures = conversion.model, {}
    for attempt in conversion.attempts():
        if attempt.is_whole and proof.needs_its_width:
            break
        try:
            copy, rebuilder = _rebuilt(conversion, attempt)
            proof.check(copy)
        except Inexact as error:
            failures[attempt] = error
            continue
        if attempt.is_whole:  # The last attempt for any width is the one that came closest.
            *_, closest = (str(error) for each, error in failures.items() if each.is_free)
            rebuilder.findings = [f"a faster copy failed ({closest.rstrip('.')})"]
        return copy, rebuilder
    *_, last = failures.values()
    cause = advice.needs_width(model) if proof.needs_its_width else str(last)
    if conversion.inputs.declares_sizes and conversion.has_width and not proof.needs_its_width:
        cause += " If a layer reads `x.shape[1]`, give it `keras.ops.shape(x)[1]` instead."
    bare = list(filter(conversion.is_bare, conversion.signature.sequences))
    if bare and conversion.makes_masks and conversion.infer_from is None:
        cause += f" Nothing masks input {bare[0].name!r}. Give its padding value as `infer_from`."
    raise ValueError(f"Model {model.name!r} has no exact copy. {cause}") from last


def _rebuilt(conversion: Conversion, attempt: Attempt) -> tuple[containers.Copy, Rebuilder]:
    model, start = conversion.model, Start(conversion, attempt)
    x, rebuilder = start.masked, Rebuilder(model, start)
    is_chain = isinstance(model, keras.Sequential)
    is_stack = is_chain and not tree.is_nested(start.given)
    if attempt.is_whole:
        outputs = rebuilder.whole(x)
    elif attempt.is_left:
        outputs = _on_the_left(conversion, Copier(rebuilder.copies))(x)
    elif start.keeps_holes and (graph := holes.with_masks_as_data(model, x)):
        outputs, is_stack = rebuilder.graph(graph, symbols(x)), False
    else:
        outputs = rebuilder.graph(*_graph(model, x))
    kind = containers.ChainCopy if is_chain else containers.FunctionalCopy
    if start.adds_lengths and isinstance(x, list | tuple) and not any(map(tree.is_nested, x)):
        kind = containers.WithLengths
    kind = containers.SequentialCopy if is_stack else kind
    copy = containers.assembled(kind, start.given, outputs, model.name)
    rebuilder.copies.holders.append((model, copy))
    rebuilder.copies.finish()
    return copy, rebuilder


def _graph(model: keras.Model, x: Nest) -> tuple[Graph, list[Any]]:
    """The calls inside a model or, if it cannot be opened, the one call of it."""
    if isinstance(model, MODELS):
        return graph_on(model, x)
    graph = opened(node_of(model, (x,), {}))
    return (graph, symbols(x)) if graph else (graph_of_chain([model], x), [])


def _on_the_left(conversion: Conversion, copier: Copier) -> PaddedOnTheLeft:
    """For a model that counts positions from its width: a copy without repairs, in a wrapper."""
    original, model = conversion.inputs, conversion.model
    signature = original.as_built(conversion.signature)
    paddings = [
        (original.specs[each.index].shape[1], each.padding_value or None)
        if each.axes and (each.is_mask or not each.is_length)
        else None
        for each in signature.inputs
    ]
    numbers, reading = numbered_axes(signature), judge(model, signature).reading
    inputs: dict[Any, int] = {numbers[each.axes[:1]]: each.index for each in signature.sequences}
    places = [each.place for each in reading.outputs]
    is_placed = bool(places) and all(each is None or each in inputs for each in places)
    if not is_placed or not all(each[0] for each in paddings if each):
        raise Inexact(
            f"Model {model.name!r} has no copy for left padding. For that, each sequence must "
            "declare its width, and each output must have an input's steps or none."
        )
    node = node_of(model, (tree.pack_sequence_as(signature.structure, original.specs),), {})
    inner = copier.as_layer(Region.of(node), with_masks=False)
    return PaddedOnTheLeft(inner, paddings, [inputs.get(each) for each in places], name=model.name)
