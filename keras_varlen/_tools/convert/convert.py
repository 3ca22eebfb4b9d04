"""`kv.convert`: gives a model's inputs their masks, rebuilds it, and proves the copy."""

import collections
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import keras
from keras import tree

from keras_varlen._analysis.graph import Graph, graph_of
from keras_varlen._analysis.opening import opened
from keras_varlen._backend.types import Nest
from keras_varlen._core.lengths import SIDES
from keras_varlen._core.values import check_choice
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_examples, read_signature
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import from_keras, hooks
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading.nodes import history, node_of, symbols
from keras_varlen._tools.check import advice
from keras_varlen._tools.convert import entries, left
from keras_varlen._tools.convert.containers import (
    ChainCopy,
    FunctionalCopy,
    SequentialCopy,
    WithLengths,
)
from keras_varlen._tools.convert.entries import Padding, Plan
from keras_varlen._tools.convert.holes import with_masks_as_data
from keras_varlen._tools.convert.inexact import Inexact
from keras_varlen._tools.convert.left import CountsSteps
from keras_varlen._tools.convert.proof import Proof
from keras_varlen._tools.convert.rebuild import Rebuilder
from keras_varlen._tools.convert.skipping import Skipper
from keras_varlen._tools.convert.weights import by_origin
from keras_varlen.layers._wrapper import DECLARE

_STEPS = "compute_loss", "compute_metrics", "predict_step", "test_step", "train_step"


class _Rebuilt(NamedTuple):
    copy: keras.Model
    with_skipping: Callable[[], keras.Model] | None  # Makes a model of the same layers, wrapped
    findings: list[str]  # Why each `Unpadded` is needed
    sources: dict[int, keras.Variable]  # The original of each weight, by `id`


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
    inputs, padding = ModelInputs(model), Padding(infer_from, side)
    if repeats := advice.repeated_to_width(model):
        raise ValueError(f"Model {model.name!r} has no exact copy. {repeats}")
    given = None if examples is None else read_examples(inputs, examples, axes, makes_masks=True)
    signature = read_signature(inputs, axes) if given is None else given.signature
    with hooks.quiet_about_masks(), unchanged([model]):
        proof = Proof(inputs, signature, given)
        copy, with_skipping, findings, sources = _exact_copy(inputs, signature, padding, proof)
        if skip_padding and with_skipping:
            proof.compare(copy := with_skipping())
    if findings:
        warnings.warn(
            f"The copy of {model.name!r} has `Unpadded` in it, and so runs without XLA, because "
            f"{'; and '.join(dict.fromkeys(findings))}. That is exact, but slow. {DECLARE}",
            stacklevel=2,
        )
    places = {id(weight): origin for origin, weight in by_origin(model).items()}
    copy.origins = tuple(places[id(sources[id(weight)])] for weight in copy.weights)
    for name in _STEPS:
        if not from_keras(getattr(type(model), name)):
            vars(copy)[name] = functools.partial(_refuse_step, type(model).__name__, name)
    return copy


def _refuse_step(kind: str, name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"`{kind}` has its own `{name}`, which a converted copy cannot take over, and Keras' own "
        "would compute something else. Call the copy inside a model that has the method you want."
    )


def _exact_copy(
    original: ModelInputs, signature: ModelSignature, padding: Padding, proof: Proof
) -> _Rebuilt:
    """The first copy that can be built, that reads as exact, and that no example refutes."""
    model, failures = original.model, []
    if signature.keyword:
        raise TypeError(
            f"The `call` of model {model.name!r} takes its lengths as an argument of its own, "
            "which `convert` cannot copy. Replace its layers with those of `kv.layers` yourself."
        )
    for plan in (plans := entries.plans(original, signature)):
        if plan.is_whole and proof.needs_its_width:
            break
        try:
            rebuilt = _rebuild(original, signature, padding, plan)
            proof.check(rebuilt.copy)
        except CountsSteps as counter:
            return _on_the_left(original, signature, padding, proof, str(counter))
        except Inexact as error:
            failures.append(error)
            continue
        # The last plan for any width is the one that came closest.
        why = str(failures[sum(each.is_free for each in plans) - 2]) if plan.is_whole else None
        return (
            rebuilt._replace(findings=[f"a faster copy failed ({why.rstrip('.')})"])
            if why
            else rebuilt
        )
    cause = advice.needs_width(model) if proof.needs_its_width else str(failures[-1])
    has_width = original.declares_sizes and not all(plan.is_free for plan in plans)
    if has_width and not proof.needs_its_width:
        cause += " If a layer reads `x.shape[1]`, give it `keras.ops.shape(x)[1]` instead."
    bare = [each.name for each in signature.sequences if entries.is_bare(each, signature)]
    if bare and padding.value is None and entries.makes_masks(model, signature):
        cause += f" Nothing masks input {bare[0]!r}. Give its padding value as `infer_from`."
    raise ValueError(f"Model {model.name!r} has no exact copy. {cause}") from failures[-1]


def _on_the_left(
    original: ModelInputs, signature: ModelSignature, padding: Padding, proof: Proof, counter: str
) -> _Rebuilt:
    if padding.side is None:
        raise ValueError(
            f"Model {original.model.name!r} declares a width and masks its padding, but "
            f"{counter!r} may count the padded steps too. Say which padding it was trained on. "
            "With `side='left'`, a row's positions end at that width. With `side='right'`, they "
            "start at its first step."
        ) from None
    rebuilt = _rebuild(original, signature, padding, Plan(True, True, is_left=True))
    proof.check(rebuilt.copy, full_rows=True)
    return rebuilt._replace(with_skipping=None)  # The model computes at its whole width.


def _rebuild(
    original: ModelInputs, signature: ModelSignature, padding: Padding, plan: Plan
) -> _Rebuilt:
    model, sequential = original.model, isinstance(original.model, keras.Sequential)
    start = entries.Start(original, signature, padding, plan)
    given, x = start.given, start.masked
    rebuilder = Rebuilder(model, start)
    chain: list[keras.Layer] = []
    if plan.is_whole:
        wrapper, outputs = rebuilder.unpadded(model, x)
        chain = [wrapper]
    elif plan.is_left:
        wrapper = left.wrapper(original, signature, rebuilder.verbatim)
        chain, outputs = [wrapper], wrapper(x)
    elif start.keeps_holes and (graph := with_masks_as_data(model, x)):
        outputs = rebuilder.graph(graph, x)
        _name_apart(outputs)
    elif not sequential and (graph := _graph(model, x)):
        outputs = rebuilder.graph(graph, x)
    else:
        chain, outputs = rebuilder.chain(model.layers if sequential else [model], x)
    if is_stack := sequential and not tree.is_nested(given) and bool(chain):
        copy = _sequential([*start.layers, *chain], given, model)
    else:
        listed = (
            start.adds_lengths and isinstance(x, list | tuple) and not any(map(tree.is_nested, x))
        )
        kind = WithLengths if listed else ChainCopy if sequential else FunctionalCopy
        copy = kind(given, outputs, name=model.name)
    rebuilder.copies.container(model, copy)
    rebuilder.copies.finish()

    def with_skipping() -> keras.Model:
        skipper = Skipper(rebuilder.chained)
        if is_stack:
            new = _sequential(skipper.chain(copy.layers, given), given, model)
        else:
            new = type(copy)(given, skipper.graph(copy, copy.inputs), name=model.name)
        if not copy.trainable_weights:
            new.trainable = copy.trainable
        return new

    return _Rebuilt(copy, with_skipping, rebuilder.findings, rebuilder.copies.sources)


def _name_apart(outputs: Nest) -> None:
    """The layers of blocks that were unfolded into one graph may have equal names."""
    operations = {id(n.operation): n.operation for y in symbols(outputs) for n in history(y)}
    seen: collections.Counter[str] = collections.Counter()
    for operation in operations.values():
        seen[name := operation.name] += 1
        operation.name = f"{name}.{seen[name]}" if seen[name] > 1 else name


def _sequential(chain: list[keras.Layer], given: Nest, original: keras.Model) -> keras.Sequential:
    first = keras.Input(batch_shape=given.shape, dtype=given.dtype, ragged=given.ragged)
    return SequentialCopy([first, *chain], name=original.name)


def _graph(model: keras.Model, x: Nest) -> Graph | None:
    is_functional = isinstance(model, keras.Function)
    return graph_of(model) if is_functional else opened(node_of(model, (x,), {}))
