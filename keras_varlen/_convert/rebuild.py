"""Replays a model's calls on new symbols, each with a layer that honours the mask."""

from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._backend.types import Nest
from keras_varlen._convert import containers, shield
from keras_varlen._convert.copies import Copies
from keras_varlen._convert.inlining import inline
from keras_varlen._convert.substitutes import slices_time, substitute_layer
from keras_varlen._graph import behaviour, kinds
from keras_varlen._graph.graph import Graph, Node, graph_of, is_container, symbols
from keras_varlen._keras import get_mask, sublayers
from keras_varlen.layers._base import SequenceLayer, with_symbolic_mask
from keras_varlen.layers._behaviour import declared
from keras_varlen.layers._geometry import is_channels_first


def fresh(x: keras.KerasTensor, masked: bool = True) -> keras.KerasTensor:
    """An input that stands for `x` in a nested model."""
    new = keras.Input(batch_shape=x.shape, dtype=x.dtype, ragged=x.ragged)
    if masked and mask_rank(x):
        with_symbolic_mask(new, mask_rank(x))
    return new


def mask_rank(x: keras.KerasTensor) -> int:
    return len(getattr(get_mask(x), "shape", ()))


def one_or_all(tensors: list[Any]) -> Nest:
    return tensors[0] if len(tensors) == 1 else tensors


def without_attached_masks(node: Node) -> Node:
    """The call without the mask keywords that Keras filled in from its tensors' masks.

    When the call is replayed, the masks of the new tensors take their place.
    """
    attached = [get_mask(x) for x in node.inputs]

    def is_filled_in(key: str, value: Any) -> bool:
        masks = tree.flatten(value)
        return key.endswith("mask") and all(
            m is None or any(m is a for a in attached) for m in masks
        )

    return node._replace(kwargs={k: v for k, v in node.kwargs.items() if not is_filled_in(k, v)})


class Rebuilder:
    """Builds the copy's graph, and holds what it has copied.

    Args:
        own_source: Whether the model makes its own masks, which may be on the left or have holes.
        merges_masks: Whether several inputs share an axis. A step that one of them masks then
            counts if another makes it valid.
        keep: Stock classes that are not to be replaced by their namesakes.
    """

    def __init__(self, own_source: bool, merges_masks: bool, keep: tuple[type, ...]) -> None:
        self.copies = Copies()
        # The outputs of each layer of a `Sequential`, by the layer's `id`
        self.chained: dict[int, Nest] = {}
        self._own_source, self._merges_masks, self._keep = own_source, merges_masks, keep
        # What the calls so far may have done to the positions of the valid steps
        self._may_have_holes, self._may_have_moved = own_source, False
        self._replacements: dict[tuple[Any, ...], tuple[Any, keras.Layer, list[int]]] = {}

    def graph(self, graph: Graph, inputs: Nest) -> Nest:
        values = dict(zip(map(id, graph.inputs), symbols(inputs), strict=True))
        for operation, args, kwargs, outputs in map(without_attached_masks, graph.nodes):
            args, kwargs = tree.map_structure(lambda x: values.get(id(x), x), (args, kwargs))
            _, results = self.apply(operation, args, kwargs)
            values.update(zip(map(id, tree.flatten(outputs)), tree.flatten(results), strict=False))
        return tree.map_structure(lambda y: values[id(y)], graph.outputs)

    def chain(self, model: keras.Sequential, x: Nest) -> tuple[list[keras.Layer], Nest]:
        copies = []
        for layer in model.layers:
            copy, x = self.apply(layer, (x,), {})
            copies.append(copy)
            self.chained[id(copy)] = x
        return copies, x

    def apply(self, old: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Nest]:
        """Calls the replacement of a layer or operation, and returns it with its outputs."""
        given = symbols((args, kwargs))
        if type(old) is layers.KeepMask and len(args) == 1 and any(map(mask_rank, given)):
            return self.apply(old.layer, args, {})  # The wrapped layer is judged afresh.
        if isinstance(old, keras.Sequential | keras.Function) and isinstance(old, keras.Layer):
            return self._nested(old, args[0] if args else kwargs["inputs"], kwargs)
        if isinstance(old, keras.layers.TimeDistributed):
            new = self._time_distributed(old, given[0])
            return new, new(*args, **kwargs)
        masked = [x for x in given if mask_rank(x)]
        timed = [bool(mask_rank(x)) or _beside(x, masked) for x in given]
        if masked and (new := substitute_layer(old, args)) is not None:
            return self.apply(new, args[:1], {})
        if _is_opaque(old) and (inlined := self._inlined(old, args, kwargs, timed)):
            return inlined
        new = self._copy(old, given)
        if isinstance(new, containers.NestedSequential):
            return new, marked(new(*args), [2])
        if masked and isinstance(new, keras.Layer):
            self._note_places(new, args, kwargs)
        if not masked and (shielded := self._own_mask(old, new, args, kwargs)) is not None:
            return shielded, marked(shielded(*args), [2])
        if not masked or isinstance(new, SequenceLayer) or _is_ours(new):
            return new, self._call(new, args, kwargs)
        return self._wrapped(old, new, args, kwargs, timed)

    def _note_places(self, new: keras.Layer, args: Any, kwargs: dict[str, Any]) -> None:
        """Notes a layer after which two branches may hold the same steps in different places."""
        moves = getattr(new, "go_backwards", False) or not kinds.keeps_steps(new, args, kwargs)
        self._may_have_moved |= self._may_have_holes and moves and kinds.runs_along_time(new)
        self._may_have_holes |= moves and isinstance(new, keras.layers.Concatenate)

    def _copy(self, old: Any, given: list[keras.KerasTensor]) -> Any:
        if not isinstance(old, keras.Layer):
            return type(old).from_config(old.get_config())
        keeps_vectors = self._merges_masks and getattr(old, "mask_zero", False)
        keeps_vectors = keeps_vectors and not any(x.ragged or mask_rank(x) for x in given)
        keep_class = keeps_vectors or is_channels_first(old) or type(old) in self._keep
        new = self.copies.layer(old, keep_class)
        if (
            not self._own_source
            and kinds.takes(old) == "text"
            and old.get_config()["output_mode"] == "int"
        ):
            ids = layers.SequenceMask(infer_from=0)  # That id is reserved for padding.
            return containers.NestedSequential([new, ids], name=old.name)
        return new

    def _own_mask(self, old: Any, new: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A wrapper for a user's layer that makes a mask, but counts places with the padding."""
        one_input = len(args) == 1 and not kwargs and isinstance(args[0], keras.KerasTensor)
        if not (_is_opaque(old) and one_input and len(args[0].shape) > 1):
            return None
        if not shield.makes_mask(old) or getattr(old.compute_mask(args[0], None), "ndim", 0) != 2:
            return None
        if behaviour.behaviour(old, args, kwargs, [True]) != "causal":
            return None
        wrapper = shield.Shielded(new, [True], [True], "zero", name=old.name)
        return self._once(old, list(args), lambda: (wrapper, []))[0]

    def _call(self, new: Any, args: Any, kwargs: dict[str, Any]) -> Nest:
        """Calls an operation, whose weights, if it was given any, become layers."""
        [first, *_] = symbols((args, kwargs))

        def held(x: Any) -> Any:
            return self.copies.weight(x)(first) if isinstance(x, keras.Variable) else x

        args, kwargs = tree.map_structure(held, (args, kwargs))
        return new(*args, **kwargs)

    def _wrapped(
        self, old: Any, new: Any, args: Any, kwargs: dict[str, Any], timed: list[bool]
    ) -> tuple[Any, Nest]:
        """Wraps a call on masked tensors as its behaviour needs, or leaves it to the proof."""
        given, probe = symbols((args, kwargs)), behaviour.probe(old, args, kwargs, timed)
        kind = behaviour.behaviour(old, args, kwargs, timed)
        inputs = [fresh(x, False) for x in given]
        is_layer = isinstance(old, keras.Layer)
        penalised = is_layer and any(part.activity_regularizer for part in sublayers(old))
        if is_layer and not penalised and not (kind == "stepwise" and len(given) > 1):
            passes = kinds.is_stock(old) and kind == "stepwise" and len(given) == 1
            # Without `supports_masking`, a mask survives only where a layer returns its input.
            if old.supports_masking and (passes or probe.honours_masks()):
                outputs = new(*args, **kwargs)
                for y in symbols(outputs):
                    if not mask_rank(y) and any(_beside(y, [x]) for x in given if mask_rank(x)):
                        with_symbolic_mask(y, 2)  # The layer attaches the mask when it runs.
                return new, outputs
        if is_layer and len(args) == 1 and not kwargs:
            inner, argument, outputs = new, args[0], new(*behaviour.substitute(args, inputs))
        else:
            outputs = self._call(new, *behaviour.substitute((args, kwargs), inputs))
            inner = containers.NestedFunctional(inputs, outputs, f"{old.name}_call")
            argument = given
        flat, name = symbols(outputs), getattr(old, "name", None) if is_layer else None
        found: tuple[str | None, list[bool]] | None = (
            (None, [True] * len(flat)) if kind == "stepwise" else None
        )
        if kind != "stepwise" and all(mask_rank(x) in (0, 2) for x in given):
            found = ("zero", [True] * len(flat)) if kind == "causal" else probe.neutral_filler()
        # The probe's rows are short, so a slice such as `[:, :64]` would look step-wise.
        if found is None or slices_time(old, args) or all(y.dtype == "bool" for y in flat):
            return new, self._call(new, args, kwargs)
        if found[0] is None and len(given) == 1:
            wrapper = layers.KeepMask(inner, name=name)
            wrapper.time_behaviour = "stepwise"  # This spares the wrapper its own measurement.
        else:
            aligns = (
                self._may_have_moved and not self._merges_masks and max(map(mask_rank, given)) == 2
            )
            wrapper = shield.Shielded(inner, timed, found[1], found[0], aligns, name=name)
        wrapper = self._once(old, given, lambda: (wrapper, []))[0] if inner is new else wrapper
        return wrapper, wrapper(argument)

    def _inlined(
        self, old: Any, args: Any, kwargs: Any, timed: list[bool]
    ) -> tuple[Any, Nest] | None:
        """A nested model in the place of a user's layer, if that needs and allows it."""
        given = symbols((args, kwargs))
        holds_stock = any(kinds.needs_replacing(part) for part in sublayers(old)[1:])
        if not any(timed) and not holds_stock:
            return None
        if any(timed) and not holds_stock and not isinstance(old, keras.layers.Lambda):
            probe = behaviour.probe(old, args, kwargs, timed)
            if declared(old) == "stepwise" or probe.honours_masks() or probe.neutral_filler():
                return None
        timed = [
            t or (len(x.shape) > 1 and x.shape[1] is None)
            for x, t in zip(given, timed, strict=True)
        ]
        if (graph := inline(old, args, kwargs, timed)) is None:
            return None

        def make() -> tuple[keras.Layer, list[int]]:
            inputs = list(map(fresh, given))
            outputs = self.graph(graph, inputs)
            model = containers.NestedFunctional(one_or_all(inputs), outputs, old.name)
            return self.copies.container(old, model), list(map(mask_rank, symbols(outputs)))

        new, ranks = self._once(old, given, make, kwargs)
        return new, marked(new(one_or_all(given)), ranks)

    def _nested(self, old: keras.Model, x: Nest, kwargs: dict[str, Any]) -> tuple[Any, Nest]:
        def make() -> tuple[keras.Layer, list[int]]:
            inputs = tree.map_structure(fresh, x)
            if isinstance(old, keras.Sequential):
                copies, outputs = self.chain(old, inputs)
                first = [] if tree.is_nested(x) else [fresh(x, False)]
                new = containers.NestedSequential([*first, *copies], name=old.name)
            else:
                by_name = isinstance(x, dict) and not isinstance(old.input, dict)
                outputs = self.graph(
                    graph_of(old), [inputs[s.name] for s in old.inputs] if by_name else inputs
                )
                outputs = (
                    outputs[0]
                    if isinstance(outputs, list | tuple) and len(outputs) == 1
                    else outputs
                )
                new = containers.NestedFunctional(inputs, outputs, old.name)
            return self.copies.container(old, new), list(map(mask_rank, symbols(outputs)))

        new, ranks = self._once(old, symbols(x), make)
        flags = {key: value for key, value in kwargs.items() if key == "training"}
        return new, marked(new(x, **flags), ranks)

    def _time_distributed(self, old: keras.layers.TimeDistributed, x: keras.KerasTensor) -> Any:
        def make() -> tuple[keras.Layer, list[int]]:
            step = keras.Input(x.shape[2:], dtype=x.dtype)
            if mask_rank(x) == 3:  # Its layer gets the inner sequences.
                with_symbolic_mask(step, 2)
            config = {**old.get_config(), "layer": self.apply(old.layer, (step,), {})[0]}
            return self.copies.container(old, layers.TimeDistributed(**config)), []

        return self._once(old, [x], make)[0]

    def _once(
        self,
        old: Any,
        given: list[keras.KerasTensor],
        make: Callable[[], tuple[keras.Layer, list[int]]],
        kwargs: Any = (),
    ) -> tuple[keras.Layer, list[int]]:
        """One replacement for all calls of a layer that are alike, with its outputs' mask ranks."""
        constants = [x for x in tree.flatten(kwargs) if not isinstance(x, keras.KerasTensor)]
        key = id(old), str([(x.shape[1:], x.dtype, mask_rank(x)) for x in given]), str(constants)
        if key not in self._replacements:
            earlier = sum(other[0] == id(old) for other in self._replacements)
            new, ranks = make()
            new.name = f"{new.name}_{earlier}" if earlier else new.name
            self._replacements[key] = old, new, ranks  # Holding `old` keeps its id unique.
        return self._replacements[key][1:]


def _is_ours(operation: Any) -> bool:
    return type(operation).__module__.startswith("keras_varlen.")


def _is_opaque(operation: Any) -> bool:
    return is_container(operation) and not isinstance(operation, SequenceLayer)


def _beside(x: keras.KerasTensor, masked: list[keras.KerasTensor]) -> bool:
    """Whether an unmasked tensor has the steps of a masked one."""
    if len(x.shape) < 2 or x.shape[1] == 1:
        return False
    return any(
        x.shape[1] == m.shape[1] and (x.shape[1] is None or x.ndim >= max(m.ndim, 3))
        for m in masked
    )


def marked(outputs: Nest, ranks: list[int]) -> Nest:
    for y, rank in zip(symbols(outputs), ranks, strict=True):
        if rank:
            with_symbolic_mask(y, rank)
    return outputs
