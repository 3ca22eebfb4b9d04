"""Copies layers, each once and with all that its config leaves out, and the calls of them."""

import copy
import inspect
import numbers
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._analysis import kinds
from keras_varlen._analysis.graph import MODELS, Graph, graph_on, one_or_all
from keras_varlen._backend.types import Nest
from keras_varlen._keras import acts_as, copy_vocabulary, is_bookkeeping, sublayers
from keras_varlen._reading.nodes import Node, mask_rank, symbols
from keras_varlen._tools.convert import calls, parts
from keras_varlen._tools.convert.calls import Inexact, running
from keras_varlen._tools.convert.containers import (
    NestedFunctional,
    NestedSequential,
    assembled,
    config_of,
)
from keras_varlen._tools.convert.regions import Region
from keras_varlen.layers._sequence import Masking

_CLASSES = kinds.NAMESAKES | {
    keras.layers.GroupQueryAttention: parts.GroupQueryAttention,
    keras.layers.Masking: Masking,
}


class Copier:
    """Replays calls on new symbols and copied layers. It repairs nothing, and so keeps the masks.

    Its methods take a call whose arguments are the copy's symbols, and give the new outputs.
    """

    def __init__(self, copies: "Copies") -> None:
        self.copies = copies
        self._replacements: dict[tuple[int, str], tuple[Any, keras.Layer]] = {}

    def graph(self, graph: Graph, given: list[Any]) -> Nest:
        return graph.pruned().replay(given, lambda node, values: self._as_it_is(node.on(values)))

    def as_layer(self, region: Region, with_masks: bool) -> keras.Layer:
        """A copy of a region as one layer, which takes `region.argument`."""
        inputs = [calls.fresh(x, with_masks) for x in region.inputs]
        outputs = Graph(region.inputs, region.nodes, region.outputs).replay(
            inputs, lambda node, values: self._as_it_is(node.on(values), inputs[0])
        )
        if region.layer is not None:
            return calls.chain_to(outputs)[-1]
        outputs = one_or_all(outputs) if isinstance(outputs, list) else outputs
        return assembled(NestedFunctional, one_or_all(inputs), outputs, f"{region.name}_call")

    def _as_it_is(self, node: Node, beside: keras.KerasTensor | None = None) -> Nest:
        outputs = self._part_by_part(node)
        return self._copied(node, beside) if outputs is None else outputs

    def _part_by_part(self, node: Node) -> Nest | None:
        """Calls a model of the copies of a model's calls."""
        if not isinstance(old := node.operation, MODELS):
            return None
        x = node.args[0] if node.args else node.kwargs["inputs"]

        def make() -> keras.Layer:
            inputs = calls.all_fresh(x)
            outputs = self.graph(*graph_on(old, inputs))
            outputs = one_or_all(outputs) if isinstance(outputs, list | tuple) else outputs
            kind = NestedSequential if isinstance(old, keras.Sequential) else NestedFunctional
            return assembled(kind, inputs, outputs, old.name)

        flags = {key: value for key, value in node.kwargs.items() if key == "training"}
        return calls.called(self._holder(old, x, make), x, **flags)

    def _holder(self, old: keras.Layer, given: Nest, make: Callable[[], Any]) -> keras.Layer:
        """`_once`, for a layer of copies that is frozen if `old` is."""
        new = self._once(old, given, make)
        self.copies.holders.append((old, new))
        return new

    def _once(self, old: keras.Layer, given: Nest, make: Callable[[], Any]) -> keras.Layer:
        """One replacement for all calls of a layer whose arguments are alike."""
        flat = tree.flatten(given)
        forms = [(x.shape[1:], x.dtype, mask_rank(x)) if symbols(x) else x for x in flat]
        if (key := (id(old), str(forms))) not in self._replacements:
            self._replacements[key] = old, make()  # Holding the layer keeps its id unique.
        return self._replacements[key][1]

    def _copied(self, node: Node, beside: keras.KerasTensor | None = None) -> Nest:
        """Calls the copy of an operation, whose weights, if it was given any, become layers.

        Those need an input, which is `beside` if the call has nothing but weights.
        """
        old, first = node.operation, [*node.inputs, beside][0]
        if isinstance(old, keras.Layer):
            new = self._layer(old, node.inputs)
        else:
            with running(old):
                new = type(old).from_config(old.get_config())

        def held(x: Any) -> Any:
            return self.copies.weight(x)(first) if isinstance(x, keras.Variable) else x

        args, kwargs = tree.map_structure(held, (node.args, node.kwargs))
        return calls.called(new, *args, **kwargs)

    def _layer(self, old: keras.Layer, given: list[keras.KerasTensor]) -> keras.Layer:
        """Ours is equal to a stock layer that gives no steps, or gives zeros at masked ones."""
        is_equal = isinstance(old, keras.layers.Bidirectional | keras.layers.GlobalAveragePooling1D)
        is_equal |= isinstance(old, keras.layers.RNN) and not old.return_sequences
        return self.copies.layer(old, keep_class=not is_equal)


class Copies:
    """A layer that several others hold, such as a shared cell, stays one layer."""

    def __init__(self, keeps_holes: bool) -> None:
        self._keeps_holes = keeps_holes  # Our `Embedding` would give zeros for a masked id.
        self._layers: dict[int, tuple[keras.Layer, keras.Layer]] = {}
        self._weights: dict[int, tuple[keras.Variable, parts.Weight]] = {}
        self.holders: list[tuple[keras.Layer, keras.Layer]] = []  # Rebuilt from copies
        self.sources: dict[int, keras.Variable] = {}  # After `finish`, by the `id` of each copy

    def layer(self, old: keras.Layer, keep_class: bool = False, **options: Any) -> keras.Layer:
        """The copy, as its namesake in this package if it has one, with `options` in its config."""
        if isinstance(old, keras.layers.Lambda):
            return old  # It has no state, and a copy would lose its function's globals.
        if id(old) not in self._layers:
            kind = type(old) if keep_class else _CLASSES.get(acts_as(type(old)), type(old))
            self._layers[id(old)] = old, self._from_config(old, kind, options)
        return self._layers[id(old)][1]

    def _from_config(
        self, old: keras.Layer, kind: type[keras.Layer], options: dict[str, Any]
    ) -> keras.Layer:
        # `Bidirectional` clones the layers that it is given, so it shares none.
        shares_none = isinstance(old, keras.layers.Bidirectional | keras.Model)
        held = {} if shares_none else {x.name: x for x in sublayers(old, recursive=False)[1:]}
        made: dict[str, keras.Layer] = {}

        class Held:
            """Stands in a config for the copy of a layer that `old` holds."""

            @staticmethod
            def from_config(config: dict[str, Any]) -> keras.Layer:
                return made[config["name"]]

        def copied(name: Any) -> keras.Layer:
            is_table = isinstance(held[name], keras.layers.Embedding)
            made[name] = self.layer(held[name], keep_class=self._keeps_holes or not is_table)
            return made[name]

        def refer(value: Any) -> Any:
            if any(value is part for part in held.values()):
                return copied(value.name)
            if isinstance(value, list | tuple):
                return type(value)(map(refer, value)) if type(value) in (list, tuple) else value
            if not isinstance(value, dict):
                return value
            name = value["config"].get("name") if isinstance(value.get("config"), dict) else None
            if name in held and value.get("class_name") == type(held[name]).__name__:
                copied(name)
                return {"class_name": "Held", "registered_name": "Held", "config": {"name": name}}
            return {key: refer(part) for key, part in value.items()}

        classes = {type(x).__name__: type(x) for x in sublayers(old) if kinds.is_users(x)}
        with keras.saving.custom_object_scope(classes | {"Held": Held}):
            with running(old):
                config = config_of(old, old.get_config)
            config = refer(config) | options
            with running(old):
                return _made(kind, config, old)

    def weight(self, old: keras.Variable) -> keras.Layer:
        """A layer that gives the copy of a weight, which a copied layer may already hold."""
        for owner, made in reversed(self._layers.values()):
            places = [index for index, each in enumerate(owner.weights) if each is old]
            if places and len(made.weights) == len(owner.weights):
                return parts.TiedWeight(made, places[0], name=calls.numbered(f"tied_{old.name}"))
        if id(old) not in self._weights:
            new = parts.Weight(old.shape, old.regularizer, old.constraint, trainable=old.trainable)
            new.name = calls.numbered(f"weight_{old.name}")
            self._weights[id(old)] = old, new
        return self._weights[id(old)][1]

    def finish(self) -> None:
        """Gives the built copies their weights, vocabularies and frozen parts."""
        pairs = [(old, new) for old, new in self._layers.values() if new.built or not old.built]
        inner = [pair for old, new in pairs for pair in _parts(old, new)]
        for old, new in inner:  # A layer's config does not describe the layers that it makes.
            if old.quantization_mode and not new.quantization_mode:
                with running(new):
                    new.quantize(old.quantization_mode, config=old.quantization_config)
            if getattr(old, "lora_enabled", False) and not new.lora_enabled:
                new.enable_lora(old.lora_rank, old.lora_alpha)
        # Setting `trainable` reaches all that a layer holds, so the outer ones go first.
        for old, new in sorted(self.holders + inner, key=lambda pair: -len(sublayers(pair[0]))):
            new.trainable = old.trainable
        for old, new in inner:
            if kinds.is_users(old):
                _copy_attributes(old, new)
            if hasattr(old, "use_cudnn"):  # Keras leaves it out of configs.
                new.use_cudnn, new.supports_jit = old.use_cudnn, old.supports_jit
            is_lookup = hasattr(old, "set_vocabulary") and len(sublayers(old)) == 1
            if is_lookup and old.vocabulary_size() > new.vocabulary_size():
                copy_vocabulary(old, new)
        variables = [(old, new.value) for old, new in self._weights.values()]
        for old, new in pairs:
            if [tuple(w.shape) for w in old.weights] != [tuple(w.shape) for w in new.weights]:
                raise Inexact(f"The config of layer {old.name!r} makes other weights than it has.")
            variables += zip(old.weights, new.weights, strict=True)
        for source, own in variables:
            own.assign(keras.ops.convert_to_numpy(source))
            own.trainable, self.sources[id(own)] = source.trainable, source
        for _, new in inner:
            if isinstance(new, keras.layers.Normalization):
                new.finalize_state()


def _made(kind: type[keras.Layer], config: dict[str, Any], old: keras.Layer) -> keras.Layer:
    """A layer from its config, also if its constructor does not pass Keras' keywords on."""
    taken = inspect.signature(kind.__init__).parameters
    if any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        return kind.from_config(config)
    refused = {"name", "trainable", "dtype"} - set(taken)
    new = kind.from_config({key: value for key, value in config.items() if key not in refused})
    new.name, new.dtype_policy = old.name, old.dtype_policy
    return new


def _copy_attributes(old: keras.Layer, new: keras.Layer) -> None:
    """Gives a user's layer the plain values that its config may leave out."""
    for name in vars(new).keys() - vars(old).keys():
        if keras.ops.is_tensor(vars(new)[name]):  # It comes from a symbolic call.
            del vars(new)[name]
    for name, value in vars(old).items():
        if not is_bookkeeping(old, name) and _is_plain(value):
            vars(new)[name] = _own(value)


def _own(value: Any) -> Any:
    """A plain value in new containers, since a layer may keep its tables in them."""
    if isinstance(value, dict):
        own = copy.copy(value)
        own.update({key: _own(part) for key, part in value.items()})
        return own
    if isinstance(value, list):
        return list(map(_own, value))
    return value.copy() if isinstance(value, set | np.ndarray) else value


def _is_plain(value: Any) -> bool:
    """Whether a value cannot tie the copy to the original's layers or variables."""
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    if isinstance(value, types.FunctionType):
        return value.__closure__ is None
    plain = isinstance(value, numbers.Number | str | bytes | np.ndarray | np.generic | None)
    is_variable = hasattr(value, "assign") or getattr(value, "requires_grad", False)
    return plain or (keras.ops.is_tensor(value) and not is_variable)


def _parts(old: keras.Layer, new: keras.Layer) -> list[tuple[keras.Layer, keras.Layer]]:
    mine, theirs = sublayers(old), sublayers(new)
    return list(zip(mine, theirs, strict=True)) if len(mine) == len(theirs) else [(old, new)]
