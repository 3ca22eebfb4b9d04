"""`kv.convert`: gives a model's inputs their masks, rebuilds it, and proves the copy."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._backend.types import Nest
from keras_varlen._checking import advice
from keras_varlen._checking.direct import stateful_layers
from keras_varlen._convert import old_weights
from keras_varlen._convert.containers import NestedSequential, WithLengths
from keras_varlen._convert.proof import Proof
from keras_varlen._convert.rebuild import Rebuilder
from keras_varlen._convert.skipping import Skipper
from keras_varlen._core.values import is_float
from keras_varlen._core.warning import PaddingWarning
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._feeding.rules import read_examples, read_signature
from keras_varlen._feeding.signature import ModelInput, ModelSignature
from keras_varlen._graph import kinds
from keras_varlen._graph.graph import Graph, graph_of
from keras_varlen._graph.opening import opened
from keras_varlen._keras import hooks, sublayers
from keras_varlen._reading.nodes import node_of
from keras_varlen.layers._masking import ValueMask
from keras_varlen.layers._wrapper import DECLARE

_STEPS = "compute_loss", "compute_metrics", "predict_step", "test_step", "train_step"


class _Plan(NamedTuple):
    is_free: bool  # Whether the copy takes any width
    covers: bool  # Whether a model that makes its own masks gets them at its inputs too
    is_whole: bool = False  # Whether all of it runs in one `Unpadded`


class _Rebuilt(NamedTuple):
    copy: keras.Model
    with_skipping: Callable[[], keras.Model]  # Makes a model of the same layers, with wrappers
    findings: list[str]  # Why each `Unpadded` is needed


def convert(
    model: keras.Model,
    *,
    infer_from: Any = None,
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

    If the model makes its own masks, as with `Masking` or `mask_zero`, the copy does so too.
    Otherwise the copy masks `infer_from` or, without that argument, takes the pair `(x,
    valid_length)`. If the inputs have several time axes, `valid_length` is nested as
    `kv.data.Batches` gives it.

    Finally the whole copy is read, and one padded batch is compared with its rows alone in the
    original.

    Args:
        model: A built model.
        infer_from: The value that marks trailing padding, as in `kv.layers.SequenceMask`.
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
    inputs = ModelInputs(model)
    given = None if examples is None else read_examples(inputs, examples, axes)
    signature = read_signature(inputs, axes) if given is None else given.signature
    classes = {type(part).__name__: type(part) for part in sublayers(model) if kinds.is_users(part)}
    with keras.saving.custom_object_scope(classes), hooks.quiet_about_masks():
        proof = Proof(inputs, signature, given)
        copy, with_skipping, findings = _exact_copy(inputs, signature, infer_from, proof)
        if skip_padding:
            proof.compare(copy := with_skipping())
    if findings:
        warnings.warn(
            f"The copy of {model.name!r} has `Unpadded` in it, and so runs without XLA, because "
            f"{'; and '.join(dict.fromkeys(findings))}. That is exact, but slow. {DECLARE}",
            stacklevel=2,
        )
    if repeats := advice.repeated_to_width(model):
        warnings.warn(repeats, PaddingWarning, stacklevel=2)
    vars(copy)["load_weights"] = functools.partial(old_weights.load_weights, copy)
    for name in _STEPS:
        if not getattr(type(model), name).__module__.startswith("keras."):
            vars(copy)[name] = functools.partial(_refuse_step, type(model).__name__, name)
    return copy


def _refuse_step(kind: str, name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"`{kind}` has its own `{name}`, which a converted copy cannot take over, and Keras' own "
        "would compute something else. Call the copy inside a model that has the method you want."
    )


def _exact_copy(
    original: ModelInputs, signature: ModelSignature, infer_from: Any, proof: Proof
) -> _Rebuilt:
    """The first copy that can be built, that reads as exact, and that no example refutes."""
    model, failures = original.model, []
    if signature.keyword:
        raise TypeError(
            f"The `call` of model {model.name!r} takes its lengths as an argument of its own, "
            "which `convert` cannot copy. Replace its layers with those of `kv.layers` yourself."
        )
    for plan in (plans := _plans(original, signature)):
        if plan.is_whole and proof.needs_its_width():
            break
        try:
            rebuilt = _rebuild(original, signature, infer_from, plan)
            proof.check(rebuilt.copy)
        except Exception as error:  # A user's layer may raise anything. It is reported below.
            failures.append(error)
            continue
        why = advice.summary(failures[0]) if plan.is_whole else None
        return (
            rebuilt._replace(findings=[f"a faster copy failed ({why.rstrip('.')})"])
            if why
            else rebuilt
        )
    cause = advice.needs_width(model) if proof.needs_its_width() else advice.summary(failures[-1])
    if not all(plan.is_free for plan in plans) and not proof.needs_its_width():
        cause += " If a layer reads `x.shape[1]`, give it `keras.ops.shape(x)[1]` instead."
    bare = [each.name for each in signature.sequences if _is_bare(each, signature)]
    if bare and infer_from is None and _makes_masks(model, signature):
        cause += f" Nothing masks input {bare[0]!r}. Give its padding value as `infer_from`."
    raise ValueError(f"Model {model.name!r} has no exact copy. {cause}") from failures[-1]


def _plans(original: ModelInputs, signature: ModelSignature) -> list[_Plan]:
    """The ways to copy a model, the best first."""
    has_width = any(original.specs[each.index].shape[1] for each in signature.sequences)
    covers = [False, True] if _makes_masks(original.model, signature) else [False]
    # A mask that is made inside a user's layer comes too late for the rest of that layer.
    hides_source = any(
        kinds.is_users(part) and kinds.has_mask_source(part)
        for part in sublayers(original.model)[1:]
    )
    if hides_source and len(signature.sequences) == 1:
        covers.reverse()
    widths = [True, False] if has_width else [True]
    return [*(_Plan(free, each) for free in widths for each in covers), _Plan(True, True, True)]


def _makes_masks(model: keras.Model, signature: ModelSignature) -> bool:
    return kinds.has_mask_source(model) or any(e.ragged or e.is_length for e in signature.inputs)


def _is_bare(sequence: ModelInput, signature: ModelSignature) -> bool:
    """Whether nothing masks a sequence's axis, in a model that makes masks for others."""
    sharers = [each for each in signature.inputs if each.axes[:1] == sequence.axes[:1]]
    return not any(e.is_length or e.ragged or e.padding_value is not None for e in sharers)


def _rebuild(
    original: ModelInputs, signature: ModelSignature, infer_from: Any, plan: _Plan
) -> _Rebuilt:
    model, sequential = original.model, isinstance(original.model, keras.Sequential)
    inputs = [_input(original, each, plan.is_free) for each in signature.inputs]
    x, given = list(inputs), tree.pack_sequence_as(signature.structure, inputs)
    own_source = _makes_masks(model, signature)
    is_told = not own_source and infer_from is None
    lengths = _lengths_inputs(signature, inputs[0].shape[0]) if is_told else {}
    entries = []
    for each in signature.sequences:
        # A value that is tested only after other layers have changed it must be tested first.
        is_late = not original.uses[each.index].padding_values
        told = [inputs[e.index] for e in signature.inputs if e.is_length and e.axes in each.levels]
        value, own = each.padding_value, []
        if not own_source:
            entry, own = (
                _entry(each, x[each.index], infer_from),
                [lengths.get(each.index)] * is_told,
            )
        elif told and plan.covers and not sequential:
            entry, own = (
                _entry(each, x[each.index], None),
                [told[0] if len(told) == 1 else tuple(told)],
            )
        elif infer_from is not None and _is_bare(each, signature):
            entry = _entry(each, x[each.index], infer_from)
        elif told or value is None or each.ragged:
            continue
        elif plan.covers and each.dtype != "string":
            entry = ValueMask(value, len(each.axes), dtype=_policy(x[each.index]))
        elif is_late:
            entry = _entry(each, x[each.index], value)
        else:
            continue
        entries.append(entry)
        x[each.index] = entry(x[each.index], *own)
    if lengths:
        nested = tree.map_structure(lengths.get, original.nest(lengths))
        given = (
            given,
            nested if len(signature.levels) > 1 else lengths[signature.sequences[0].index],
        )

    outer = [each.axes[0] for each in signature.sequences]
    has_lost_width = any(
        a.shape[1:] != b.shape[1:] for a, b in zip(inputs, original.specs, strict=True)
    )
    rebuilder = Rebuilder(
        own_source, len(set(outer)) < len(outer), has_lost_width and original.declares_sizes
    )
    x = tree.pack_sequence_as(signature.structure, x)
    if plan.is_whole:
        wrapper, outputs = rebuilder.unpadded(model, x)
        chain = [wrapper]
    elif not sequential and (graph := _graph(model, x)):
        outputs = rebuilder.graph(graph, x)
    else:
        chain, outputs = rebuilder.chain(model.layers if sequential else [model], x)
    if sequential:
        copy = _sequential([*entries, *chain], given, model)
    else:
        listed = lengths and isinstance(x, list | tuple) and not any(map(tree.is_nested, x))
        copy = (WithLengths if listed else keras.Model)(given, outputs, name=model.name)
    rebuilder.copies.container(model, copy)
    rebuilder.copies.finish()

    def with_skipping() -> keras.Model:
        skipper = Skipper(rebuilder.chained)
        if sequential:
            new = _sequential(skipper.chain(copy.layers, given), given, model)
        else:
            new = type(copy)(given, skipper.graph(copy, copy.inputs), name=model.name)
        if not copy.trainable_weights:
            new.trainable = copy.trainable
        return new

    return _Rebuilt(copy, with_skipping, rebuilder.findings)


def _sequential(chain: list[keras.Layer], given: Nest, original: keras.Model) -> keras.Sequential:
    if not tree.is_nested(given):
        first = keras.Input(batch_shape=given.shape, dtype=given.dtype, ragged=given.ragged)
        return keras.Sequential([first, *chain], name=original.name)
    has_users = any(map(kinds.is_users, sublayers(original)))
    copy = (NestedSequential if has_users else keras.Sequential)(chain, name=original.name)
    if has_users:
        copy.pair = tuple((t.shape, t.dtype) for t in tree.flatten(given))
    copy.build(tree.map_structure(lambda t: t.shape, given))
    return copy


def _graph(model: keras.Model, x: Nest) -> Graph | None:
    is_functional = isinstance(model, keras.Function)
    return graph_of(model) if is_functional else opened(node_of(model, (x,), {}))


def _input(original: ModelInputs, each: ModelInput, free_time: bool) -> keras.KerasTensor:
    spec, model = original.specs[each.index], original.model
    is_graph = isinstance(model, keras.Function)
    shape = list(spec.shape[1:] if original.declares_sizes or not free_time else each.shape)
    if free_time and each.axes and not each.is_length:
        shape[0] = None
    fixed_batch = is_graph or bool(stateful_layers(model))
    dtype = spec.dtype if original.has_dtypes else "int32" if each.holds == "ids" else each.dtype
    name = spec.name if is_graph else None if original.has_dtypes else each.name
    return keras.Input(
        shape,
        spec.shape[0] if fixed_batch else None,
        "float32" if "float16" in dtype and not is_graph else dtype,
        ragged=spec.ragged,
        name=name,
    )


def _lengths_inputs(signature: ModelSignature, batch: int | None) -> dict[int, Nest]:
    """The inputs for the lengths of each sequence, by its index."""
    if len(signature.levels) == 1:
        shared = keras.Input((), batch, "int32", name="valid_length")
        return {each.index: shared for each in signature.sequences}
    found = {}
    for each in signature.sequences:
        outer = keras.Input((), batch, "int32", name=f"{each.name}_length")
        inner = keras.Input((None,), batch, "int32", name=f"{each.name}_inner_length")
        found[each.index] = outer if len(each.axes) == 1 else (outer, inner)
    return found


def _entry(each: ModelInput, x: keras.KerasTensor, infer_from: Any) -> keras.Layer:
    """The layer that masks an input, from its lengths or else from `infer_from`."""
    policy, filler = _policy(x), "" if each.dtype == "string" else 0
    layer = layers.SequenceMask(filler, infer_from=infer_from, dtype=policy)
    inferred_twice = infer_from is not None and len(each.axes) == 2
    return layers.TimeDistributed(layer, dtype=policy) if inferred_twice else layer


def _policy(x: keras.KerasTensor) -> str:
    """A policy that leaves casting to the layers that did it in the original."""
    return x.dtype if is_float(x.dtype) else "float32"
