"""`kv.convert`: gives a model's inputs their masks, rebuilds it, and proves the copy."""

import contextlib
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._backend.types import Nest
from keras_varlen._checking.direct import stateful_layers
from keras_varlen._convert.containers import NestedSequential, WithLengths
from keras_varlen._convert.inlining import inline
from keras_varlen._convert.proof import Proof
from keras_varlen._convert.rebuild import Rebuilder
from keras_varlen._convert.skipping import Skipper
from keras_varlen._core.values import is_float
from keras_varlen._core.warning import PaddingWarning
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._feeding.rules import read_examples, read_signature
from keras_varlen._feeding.signature import ModelInput, ModelSignature
from keras_varlen._graph import kinds
from keras_varlen._graph.graph import graph_of
from keras_varlen._keras import sublayers


class _Rebuilt(NamedTuple):
    copy: keras.Model
    with_skipping: Callable[[], keras.Model]  # Makes a model of the same layers, with wrappers


def convert(
    model: keras.Model,
    *,
    infer_from: Any = None,
    examples: Any = None,
    axes: Any = None,
    skip_padding: bool = False,
) -> keras.Model:
    """Returns a copy of a model on which padding has no effect.

    In the copy, Keras' layers are replaced by the layers of the same name in `kv.layers`. Other
    operations are measured to see how they treat the time axis, and are wrapped accordingly.
    The copy has the original's weights and vocabularies, and its shared and frozen layers stay
    so. The copy is not compiled, and the original is not changed.

    If the model makes its own masks, as with `Masking` or `mask_zero`, the copy does so too.
    Otherwise the copy masks `infer_from` or, without that argument, takes the pair `(x,
    valid_length)`. If the inputs have several time axes, `valid_length` is nested as
    `kv.data.Batches` gives it.

    Finally the copy is compared with the original on unpadded rows, and with itself on padded
    ones. If padding still changes its results, a `kv.PaddingWarning` names the layer at fault.

    Args:
        model: A built model. A subclassed model needs a `call` that runs on symbolic tensors.
        infer_from: The value that marks trailing padding, as in `kv.layers.SequenceMask`.
        examples: A few unpadded examples for the comparison, in the form that `kv.predict`
            takes. They also show which sequences share their lengths. By default, examples are
            made up.
        axes: What each input is, where the model does not show it, as in `kv.predict`.
        skip_padding: Whether to wrap runs of consecutive layers in `kv.layers.SkipPadding`,
            where that saves time. The runs are as long as possible. Their layers are then
            nested, and no longer appear in `copy.layers`.

    Raises:
        ValueError: If the copy differs from the original on unpadded rows.

    Examples:
        >>> stock = keras.Sequential([keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D()])
        >>> kv.convert(stock).predict(kv.pad([[[-3.0], [-1.0]], [[-2.0]]]), verbose=0).tolist()
        [[-1.0], [-2.0]]
    """
    inputs = ModelInputs(model)
    given = None if examples is None else read_examples(inputs, examples, axes)
    signature = read_signature(inputs, axes) if given is None else given.signature
    classes = {type(part).__name__: type(part) for part in sublayers(model) if kinds.is_users(part)}
    with keras.saving.custom_object_scope(classes), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", message=".*(does not support masking|softmax over axis).*"
        )
        warnings.filterwarnings("ignore", category=PaddingWarning)
        proof = Proof(inputs, signature, given)
        copy, with_skipping = _true_copy(inputs, signature, infer_from, proof)
        problem = proof.find_leak(copy)
        if skip_padding:
            copy = with_skipping()
            proof.check_unpadded(copy)
    if problem:
        warnings.warn(
            f"Padding may still change the results of the copy. {problem}",
            PaddingWarning,
            stacklevel=2,
        )
    return copy


def _true_copy(
    original: ModelInputs, signature: ModelSignature, infer_from: Any, proof: Proof
) -> _Rebuilt:
    """The first copy that gives the original's results. The proof then judges its padding."""
    # A layer such as `Flatten` needs the width that it was built for, and what follows a mel
    # spectrogram may need time on axis 2, where our layers refuse a mask.
    has_width = any(original.specs[each.index].shape[1] for each in signature.sequences)
    mel = keras.layers.MelSpectrogram
    has_mel = any(type(part) is mel for part in sublayers(original.model))
    *earlier, last = itertools.product(
        [(), (mel,)] if has_mel else [()], [True, False] if has_width else [True]
    )

    def attempt(keep: tuple[type, ...], free_time: bool) -> _Rebuilt:
        rebuilt = _rebuild(original, signature, infer_from, free_time, keep)
        proof.check_unpadded(rebuilt.copy)
        return rebuilt

    for options in earlier:
        with contextlib.suppress(Exception):
            return attempt(*options)
    return attempt(*last)


def _rebuild(
    original: ModelInputs,
    signature: ModelSignature,
    infer_from: Any,
    free_time: bool,
    keep: tuple[type, ...],
) -> _Rebuilt:
    model, sequential = original.model, isinstance(original.model, keras.Sequential)
    inputs = [_input(original, each, free_time) for each in signature.inputs]
    x, given = list(inputs), tree.pack_sequence_as(signature.structure, inputs)
    own_source = kinds.has_mask_source(model) or any(
        e.ragged or e.is_length for e in signature.inputs
    )
    lengths = (
        _lengths_inputs(signature, inputs[0].shape[0])
        if not own_source and infer_from is None
        else {}
    )
    entries = []
    for each in signature.sequences:
        # A value that is tested only after other layers have changed it must be tested first.
        late = own_source and not original.uses[each.index].padding_values
        value = each.padding_value if late and not signature.takes_lengths(each.axes) else None
        if not own_source or (value is not None and not each.ragged):
            entries.append(_entry(each, x[each.index], value if own_source else infer_from))
            x[each.index] = entries[-1](x[each.index], *([lengths[each.index]] if lengths else []))
    if lengths:
        nested = tree.map_structure(lengths.get, original.nest(lengths))
        given = (
            given,
            nested if len(signature.levels) > 1 else lengths[signature.sequences[0].index],
        )

    outer = [each.axes[0] for each in signature.sequences]
    rebuilder = Rebuilder(own_source, merges_masks=len(set(outer)) < len(outer), keep=keep)
    x = tree.pack_sequence_as(signature.structure, x)
    if sequential:
        copy = _sequential([*entries, *rebuilder.chain(model, x)[0]], given, model)
    else:
        graph = (
            graph_of(model) if isinstance(model, keras.Function) else _traced(model, x, signature)
        )
        listed = lengths and isinstance(x, list | tuple) and not any(map(tree.is_nested, x))
        copy = (WithLengths if listed else keras.Model)(
            given, rebuilder.graph(graph, x), name=model.name
        )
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

    return _Rebuilt(copy, with_skipping)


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


def _traced(model: keras.Model, x: Nest, signature: ModelSignature) -> Any:
    timed = [bool(each.axes) and not each.is_length for each in signature.inputs]
    if signature.keyword:
        raise TypeError(
            f"The `call` of model {model.name!r} takes its lengths as an argument of its own, "
            "which `convert` cannot copy. Replace its layers with those of `kv.layers` yourself."
        )
    if (graph := inline(model, (x,), {}, timed)) is None:
        raise TypeError(
            f"The `call` of model {model.name!r} cannot be read as a graph: it needs real "
            "tensors, computes with weights or sizes outside its layers, or branches on "
            "`training`. Replace its layers with those of `kv.layers` yourself."
        )
    return graph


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
    # This policy leaves casting to the layers that did it in the original.
    policy = x.dtype if is_float(x.dtype) else "float32"
    filler = "" if each.dtype == "string" else 0
    layer = layers.SequenceMask(filler, infer_from=infer_from, dtype=policy)
    inferred_twice = infer_from is not None and len(each.axes) == 2
    return layers.TimeDistributed(layer, dtype=policy) if inferred_twice else layer
