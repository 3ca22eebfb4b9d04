"""Rebuilds a model from the layers of this package."""

import inspect
import warnings
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._backend import copy_vocabulary, get_mask, run_graph, set_mask, sublayers
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import is_float
from keras_varlen._models import kinds
from keras_varlen._models.inputs import ModelInputs
from keras_varlen._models.reading import read_examples, read_signature
from keras_varlen._models.signature import ModelInput, ModelSignature
from keras_varlen.layers._base import SequenceLayer


def convert(
    model: keras.Model, *, infer_from: Any = None, examples: Any = None, axes: Any = None
) -> keras.Model:
    """Returns a copy of a model on which padding has no effect.

    Stock layers become their namesakes in `kv.layers`, and step-wise operations that
    drop the mask go into `KeepMask`. Weights are copied, and the original is left
    alone. A warning names each layer that could not be made safe; if there is none,
    the copy takes any number of steps. It is not compiled.

    The copy keeps the model's own source of masks (`Masking`, `mask_zero`, ...).
    If there is none it uses `infer_from`, or else takes `(x, valid_length)`, where
    with several axes of time `valid_length` is nested as `kv.data.Batches` gives it.

    Args:
        model: A built `Sequential` or functional model, which may nest others.
        infer_from: The value that marks trailing padding, as in `SequenceMask`.
        examples: A few unpadded examples, as for `kv.predict`. They show which sequences
            share their lengths, and which have two levels.
        axes: What each input is, where the model does not show it, as in `kv.predict`.

    Examples:
        >>> stock = keras.Sequential([keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D()])
        >>> kv.convert(stock).predict(kv.pad([[[-3.0], [-1.0]], [[-2.0]]]), verbose=0).tolist()
        [[-1.0], [-2.0]]
    """
    if not _is_graph(model):
        raise TypeError(
            f"`model` must be a Sequential or functional model. Received: {model!r}. In a "
            "subclassed model, replace the layers with those of `kv.layers` yourself."
        )
    if not model.built:
        raise ValueError(f"Model {model.name!r} is not built. Fit it or call it first.")
    inputs = ModelInputs(model)
    signature = (
        read_signature(inputs, axes)
        if examples is None
        else read_examples(inputs, examples, axes).signature
    )
    classes = {
        type(layer).__name__: type(layer) for layer in sublayers(model) if kinds.is_users(layer)
    }
    with keras.saving.custom_object_scope(classes), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not support masking.*")
        # A layer that is not safe may need the width that it was built for.
        converter = _Converter()
        copy = converter.model(inputs, signature, infer_from, free_time=False)
        if not converter.unsafe:
            converter = _Converter()
            copy = converter.model(inputs, signature, infer_from, free_time=True)
    converter.copy_weights()
    if converter.unsafe:
        warnings.warn(
            f"Padding may still change the results of {', '.join(converter.unsafe)}. Wrap a "
            "layer that works step by step in `kv.layers.KeepMask`, and check the model "
            "with `kv.testing.assert_padding_invariant`.",
            stacklevel=2,
        )
    return copy


def _is_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Sequential) or (
        isinstance(layer, keras.Model) and isinstance(layer, keras.Function)
    )


def _fresh(x: keras.KerasTensor, free_time: bool = False, name: str | None = None) -> Any:
    shape = (x.shape[0], None, *x.shape[2:]) if free_time else x.shape
    return keras.Input(batch_shape=shape, dtype=x.dtype, ragged=x.ragged, name=name)


def _entry(each: ModelInput, x: keras.KerasTensor, infer_from: Any) -> keras.Layer:
    """The layer that masks an input, from its lengths or else from `infer_from`."""
    filler = "" if each.dtype == "string" else 0
    layer = layers.SequenceMask(filler, infer_from=infer_from, dtype=_unmixed(x))
    inferred_twice = infer_from is not None and len(each.axes) == 2
    return layers.TimeDistributed(layer, dtype=_unmixed(x)) if inferred_twice else layer


def _lengths_inputs(each: ModelInput, batch: int | None, alone: bool) -> Nest:
    outer = keras.Input((), batch, "int32", name="valid_length" if alone else f"{each.name}_length")
    if len(each.axes) == 1:
        return outer
    return outer, keras.Input((None,), batch, "int32", name=f"{each.name}_inner_length")


class _Converter:
    def __init__(self) -> None:
        self.unsafe: dict[str, None] = {}  # An ordered set
        self._own_source = False
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._unmasked: list[keras.KerasTensor] = []  # Sequences that no mask source covers

    def model(
        self, original: ModelInputs, signature: ModelSignature, infer_from: Any, free_time: bool
    ) -> keras.Model:
        model, specs = original.model, signature.structure
        sequential = isinstance(model, keras.Sequential)
        inputs = [
            _fresh(
                x,
                free_time and bool(each.axes) and not each.is_length,
                None if sequential else x.name,
            )
            for x, each in zip(original.specs, signature.inputs, strict=True)
        ]
        if sequential and not any(getattr(layer, "stateful", False) for layer in model.layers):
            inputs = [keras.Input(x.shape[1:], dtype=x.dtype, ragged=x.ragged) for x in inputs]
        x, given = list(inputs), tree.pack_sequence_as(specs, inputs)
        self._own_source = kinds.has_mask_source(model) or any(
            each.ragged or each.is_length for each in signature.inputs
        )
        entries = []
        if self._own_source:
            self._unmasked = [x[each.index] for each in signature.sequences if not each.ragged]
        elif signature.sequences:
            alone, batch = len(signature.levels) == 1, inputs[0].shape[0]
            shared = _lengths_inputs(signature.sequences[0], batch, alone)
            lengths = {
                each.index: shared if alone else _lengths_inputs(each, batch, alone)
                for each in signature.sequences
            }
            for each in signature.sequences:
                entries.append(_entry(each, x[each.index], infer_from))
                extra = [lengths[each.index]] if infer_from is None else []
                x[each.index] = entries[-1](x[each.index], *extra)
            if infer_from is None:
                nested = tree.map_structure(lengths.get, original.nest(lengths))
                given = given, shared if alone else nested

        x = tree.pack_sequence_as(specs, x)
        if not sequential:
            return keras.Model(given, self._graph(model, x), name=model.name)
        copies = [*entries, *self._chain(model, x)]
        if not tree.is_nested(given):
            return keras.Sequential([_fresh(given), *copies], name=model.name)
        copy = keras.Sequential(copies, name=model.name)
        copy.build(tree.map_structure(lambda t: t.shape, given))
        return copy

    def _graph(self, model: keras.Model, inputs: Nest) -> Nest:
        return run_graph(
            model, inputs, lambda op, *args, **kwargs: self._apply(op, args, kwargs)[1]
        )

    def _chain(self, model: keras.Sequential, x: Nest) -> list[keras.Layer]:
        copies = []
        for layer in model.layers:
            copy, x = self._apply(layer, (x,), {})
            copies.append(copy)
        return copies

    def _apply(self, old: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Nest]:
        """Calls the replacement of a layer or operation, and returns it with its outputs."""
        tensors = [x for x in tree.flatten((args, kwargs)) if isinstance(x, keras.KerasTensor)]
        rank = max(len(x.shape) for x in tensors)
        on_sequences = any(
            get_mask(x) is not None or (len(x.shape) > 2 and x.shape[1] != 1) for x in tensors
        )
        looks_up = (
            kinds.takes(old)
            and type(old) not in kinds.NAMESAKES
            and kinds.is_local(old, args, kwargs)
        )
        stepwise = on_sequences and bool(looks_up or kinds.is_stepwise(old, rank))
        unmasked = (
            kwargs.get("valid_length") is None
            and all(get_mask(x) is None for x in tensors)
            and any(x is t for x in tensors for t in self._unmasked)
            and not (isinstance(old, keras.Layer) and kinds.has_mask_source(old))
        )
        if not isinstance(old, keras.Layer):
            new = type(old).from_config(old.get_config())
            if stepwise:
                new, outputs = self._keep_mask(new, args, kwargs, tensors)
                self._unmasked += tree.flatten(outputs) if unmasked else []
                return new, outputs
        else:
            if id(old) not in self._copies:
                new = self._layer(old, args[0] if args else tensors[0])
                # Merges need all their inputs masked, and Softmax misreads a mask.
                wrap = stepwise and (len(tensors) > 1 or not _passes_mask(old))
                self._copies[id(old)] = old, layers.KeepMask(new, name=old.name) if wrap else new
            new = self._copies[id(old)][1]
        outputs = new(*args, **kwargs)
        makes_mask = all(y.dtype == "bool" for y in tree.flatten(outputs))
        if on_sequences and not (stepwise or makes_mask or _is_safe(new)):
            self.unsafe[f"{old.name!r} ({type(old).__name__})"] = None
        elif unmasked and isinstance(new, keras.Layer) and kinds.needs_mask(new):
            self.unsafe[f"{old.name!r} (no mask reaches it)"] = None
        elif unmasked and not makes_mask:
            self._unmasked += tree.flatten(outputs)
        return new, outputs

    @staticmethod
    def _keep_mask(operation: Any, args: Any, kwargs: Any, tensors: list[Any]) -> tuple[Any, Nest]:
        stand_ins = {id(x): _fresh(x) for x in tensors}
        args, kwargs = tree.map_structure(lambda x: stand_ins.get(id(x), x), (args, kwargs))
        layer = layers.KeepMask(keras.Model(list(stand_ins.values()), operation(*args, **kwargs)))
        return layer, layer(list({id(x): x for x in tensors}.values()))

    def _layer(self, old: keras.Layer, inputs: Nest) -> keras.Layer:
        if isinstance(old, keras.layers.Lambda):
            return old  # It has no state, and a copy would lose its function's globals.
        if _is_graph(old):
            inputs = tree.map_structure(_fresh, inputs)
            if not isinstance(old, keras.Sequential):
                return keras.Model(inputs, self._graph(old, inputs), name=old.name)
            first = [] if tree.is_nested(inputs) else [_fresh(inputs)]
            return keras.Sequential([*first, *self._chain(old, inputs)], name=old.name)
        if type(old) is layers.KeepMask and isinstance(old.layer, keras.layers.Lambda):
            return layers.KeepMask(old.layer, name=old.name)
        config = old.get_config()
        new_class = kinds.NAMESAKES.get(type(old), type(old))
        if isinstance(old, keras.layers.TimeDistributed):
            step = keras.Input(inputs.shape[2:], dtype=inputs.dtype)
            if len(getattr(get_mask(inputs), "shape", ())) == 3:  # It gets the inner sequences.
                set_mask(step, keras.KerasTensor(step.shape[:2], "bool"))
                config["layer"] = self._apply(old.layer, (step,), {})[0]
                return layers.TimeDistributed(**config)
            if len(inputs.shape) > 3 and type(old.layer) in kinds.NAMESAKES:
                layer = kinds.NAMESAKES[type(old.layer)].from_config(old.layer.get_config())
                config["layer"] = keras.saving.serialize_keras_object(layer)
        new = new_class.from_config(config)
        if hasattr(old, "get_vocabulary") and config.get("vocabulary") is None:
            copy_vocabulary(old, new)
        if kinds.takes(old) == "text" and config["output_mode"] == "int" and not self._own_source:
            ids = layers.SequenceMask(infer_from=0)  # That id is reserved for padding.
            return keras.Sequential([new, ids], name=old.name)
        return new

    def copy_weights(self) -> None:
        for old, new in self._copies.values():
            if not _is_graph(old):
                new.set_weights(old.get_weights())
            for layer in sublayers(new):
                if isinstance(layer, keras.layers.Normalization):
                    layer.finalize_state()


def _unmixed(x: keras.KerasTensor) -> str:
    """A policy that leaves casting to the layers which did it in the original."""
    return x.dtype if is_float(x.dtype) else "float32"


def _passes_mask(layer: keras.Layer) -> bool:
    return bool(layer.supports_masking) and not isinstance(layer, keras.layers.Softmax)


def _is_safe(layer: Any) -> bool:
    """Whether a layer or operation that is not known to be step-wise honours masks."""
    if isinstance(layer, SequenceLayer):
        return getattr(layer, "data_format", None) != "channels_first"
    if _is_graph(layer) or type(layer).__module__.startswith("keras_varlen."):
        return True
    if kinds.is_stock(layer) or not isinstance(layer, keras.Layer):
        return False
    # A layer of the user's is taken at its word, unless it holds stock layers that leak.
    aware = layer.supports_masking or "mask" in inspect.signature(layer.call).parameters
    return aware and not any(type(inner) in kinds.NAMESAKES for inner in sublayers(layer))
