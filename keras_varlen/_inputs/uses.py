"""Follows each input through a model's graph, and notes what is done with it."""

import collections
import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis import graph, kinds
from keras_varlen._backend.types import Nest
from keras_varlen._keras import sublayers
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._reading.nodes import Node, replay, symbols


@dataclass
class Uses:
    """What the graph shows of one input. Other inputs are named by their index."""

    lengths_level: int | None = None  # If it reaches a `valid_length`: 0, or 1 for the inner
    is_mask: bool = False  # It is given to a layer as its `mask`.
    measures: set[int] = field(default_factory=set)  # The sequences that it then goes with
    is_resets: bool = False  # It is given to a layer as its `resets`.
    as_feature: bool = False  # Its values are visibly computed with.
    unseen: bool = False  # It enters code that cannot be read, or that may want lengths.
    may_hold_ids: bool = False  # That code refuses floats, or has a layer that takes ids.
    along_time: bool = False  # Its axis 1 is masked, or a layer runs along it.
    as_vector: bool = False  # `Masking` takes its axis 1 for features, and masks whole rows.
    two_levels: bool = False  # It is masked with `(outer, inner)`.
    along_inner: bool = False  # A layer runs along its axis 2, inside `TimeDistributed`.
    holds: str | None = None  # "ids", "tokens" or "text", if a layer takes it as such
    padding_values: list[Any] = field(default_factory=list)  # Those tested on the input itself
    later_values: list[Any] = field(default_factory=list)  # Those tested on what follows from it
    side: str = "right"
    only_trailing: bool = False  # A layer looks for its padding at the end of each row alone.
    joined: set[int] = field(default_factory=set)  # It is combined with these step by step.
    maybe_joined: set[int] = field(default_factory=set)  # Likewise, but perhaps not aligned


@dataclass(frozen=True)
class _Flow:
    """How a tensor descends from the inputs."""

    steps: frozenset[int] = frozenset()  # The inputs whose axis 1 has become its axis 1
    aligned: bool = False  # Whether it still has exactly their steps
    source: int | None = None  # The one input that it comes from, by no layer that computes
    unchanged: bool = False  # Whether it still has that input's values


def follow(model: keras.Model, specs: Nest, keywords: dict[str, Any]) -> tuple[list[Uses], bool]:
    """The uses of each of `specs`, and whether the model's `call` could be traced.

    `specs` stand for the model's first argument.
    """
    flat = tree.flatten(specs)
    walk = _Walk(len(flat))
    flows = {
        id(x): _Flow(frozenset([i] if len(x.shape) > 1 else []), True, i, True)
        for i, x in enumerate(flat)
    }
    with quiet_about_masks():
        if not (ran := walk.enter(Node(model, (specs,), keywords, ()), flows)):
            walk.unseen(Node(model, (specs,), {}, ()), flows)
    return walk.uses, ran


class _Walk:
    """Visits the calls of a graph, and collects the `Uses` of each input.

    Each method takes a call, and `flows`, which maps the `id` of each tensor in that call's
    graph to its `_Flow`.
    """

    def __init__(self, inputs: int) -> None:
        self.uses = [Uses() for _ in range(inputs)]

    def visit(self, node: Node, flows: dict[int, _Flow]) -> Nest:
        """The flows of the call's outputs."""
        if node.operation is None:
            self._lengths(node.args[0], node.args[1], flows)
        elif isinstance(node.operation, layers.SkipPadding | layers.Unpadded):
            self._lengths(node.args[0], node.kwargs.get("valid_length"), flows)
            kwargs = kinds.skipped_keywords(node.kwargs)
            self.visit(node._replace(operation=node.operation.layer, kwargs=kwargs), flows)
        elif isinstance(node.operation, layers.KeepMask) and hasattr(node.operation, "places"):
            self._shielded(node, flows)
        elif not graph.is_container(node.operation):
            self._known(node, flows)
        elif not self.enter(node, flows):
            self.unseen(node, flows)
        return tree.map_structure(lambda y: flows.get(id(y), _Flow()), node.outputs)

    def enter(self, node: Node, flows: dict[int, _Flow]) -> bool:
        """Follows the arguments through a container, if there is more to learn and it can."""
        layer = node.operation
        kwargs = {key: value for key, value in node.kwargs.items() if not key.endswith("mask")}
        args = node.args
        if isinstance(layer, keras.Function):
            args, kwargs = _in_order(layer, (*args, *kwargs.values())[0]), {}
        given = [flows.get(id(x), _Flow()) for x in symbols((args, kwargs))]
        settled = len({i for flow in given for i in flow.steps}) < 2 and all(
            flow.source is None for flow in given
        )
        if settled and not isinstance(layer, keras.Function | keras.Sequential):
            return False
        if (found := graph.inside(layer, args, kwargs)) is None:
            return False
        inner = {id(x): flow for x, flow in zip(found.inputs, given, strict=False)}
        replay(found.nodes, inner, run=self.visit)
        if not found.complete:
            self.unseen(node, flows, ran=True)
        if given and given[0].unchanged and given[0].source is not None:
            self.uses[given[0].source].padding_values += kinds.masked_values(layer)
        for y, own in zip(symbols(node.outputs), symbols(found.outputs), strict=False):
            flows[id(y)] = inner.get(id(own), flows.get(id(y), _Flow()))
        return True

    def unseen(self, node: Node, flows: dict[int, _Flow], ran: bool = False) -> None:
        """Notes what a call may do whose inside is not known, though it perhaps `ran`."""
        given = self._operands(node, flows)
        inner = sublayers(node.operation)
        values = [v for layer in inner for v in kinds.padding_values(layer)]
        values += [v for layer in inner for v in kinds.masked_values(layer)]
        steps = {i for _, flow in given for i in flow.steps}
        for index in steps:
            self.uses[index].later_values += values
            self.uses[index].maybe_joined |= steps
            self._side(index, inner)
        for _, flow in given:
            if flow.source is not None:
                self.uses[flow.source].unseen = True
                self.uses[flow.source].may_hold_ids |= not ran or any(map(kinds.takes, inner))
        for y in symbols(node.outputs):
            kept = [flow.steps for x, flow in given if _keeps_axis(x, y)]
            flows[id(y)] = _Flow(frozenset().union(*kept))

    def _known(self, node: Node, flows: dict[int, _Flow]) -> None:
        operation = node.operation
        for x, valid_length in kinds.lengths_arguments(*node[:3]):
            self._lengths(x, valid_length, flows)
        if not (given := self._operands(node, flows)):
            return
        mask = flows.get(id(node.kwargs.get("mask")), _Flow())
        if mask.source is not None and mask.unchanged and node.kwargs["mask"].ndim == 2:
            self.uses[mask.source].is_mask = True
            self.uses[mask.source].measures |= given[0][1].steps - {mask.source}
        if isinstance(operation, layers.KeepMask | keras.layers.TimeDistributed):
            self._wrapped(node, flows)
        passes = kinds.passes_values(operation)
        sources = {flow.source for _, flow in given}
        carries = passes or (len(sources) == 1 and not isinstance(operation, keras.Layer))
        for_rows = symbols(kinds.row_arguments(*node[:3]))
        given = [
            (x, replace(flow, steps=frozenset()) if any(x is r for r in for_rows) else flow)
            for x, flow in given
        ]
        for x, flow in given:
            self._note(node, x, flow, carries)
        carries = carries and not kinds.makes_mask(operation, node.outputs)

        timed = [(x, flow) for x, flow in given if flow.steps]
        if kinds.attends(operation):
            timed = timed[:1]
        keeps = kinds.keeps_steps(node)
        for y in symbols(node.outputs):
            kept = [
                flow for x, flow in timed if _keeps_axis(x, y, kinds.runs_along_time(operation))
            ]
            steps = frozenset().union(*(flow.steps for flow in kept))
            if len(kept) > 1 and not keeps:  # As when sequences are put end to end
                steps = frozenset()
            aligned = keeps and all(flow.aligned for flow in kept)
            first = given[0][1] if carries else _Flow()
            flows[id(y)] = _Flow(steps, aligned, first.source, first.unchanged and passes)
        if keeps:
            for x, flow in timed:
                for other, theirs in timed:
                    if x is not other and x.shape[1] == other.shape[1] != 1:
                        self._join(flow, theirs)

    def _note(self, node: Node, x: keras.KerasTensor, flow: _Flow, carries: bool) -> None:
        """Notes what a known operation tells of one operand."""
        operation = node.operation
        values = kinds.padding_values(operation, node.args)
        masks_rows = type(operation).__name__ == "Masking" and x.ndim == 2
        for uses in (self.uses[index] for index in flow.steps if masks_rows):
            uses.as_vector = True
        for index in () if masks_rows else flow.steps:
            uses = self.uses[index]
            uses.along_time |= kinds.runs_along_time(operation) or bool(values)
            uses.later_values += values
            self._side(index, [operation])
        if flow.source is None:
            return
        uses = self.uses[flow.source]
        uses.holds = uses.holds or kinds.takes(operation)
        uses.padding_values += values if flow.unchanged else []
        divides = type(operation).__name__.endswith("Divide") and x is node.args[-1]
        if divides or kinds.makes_mask(
            operation, node.outputs
        ):  # Models use lengths in these ways.
            uses.unseen = True
        elif flow.unchanged and x is node.kwargs.get("resets"):
            uses.is_resets = True
        elif not carries and not isinstance(operation, layers.KeepMask):
            uses.as_feature = True

    def _shielded(self, node: Node, flows: dict[int, _Flow]) -> None:
        """A wrapper from `kv.convert` says which of its inputs and outputs share their steps."""
        wrapper, given = node.operation, self._operands(node, flows)
        if any(flow.source is not None for _, flow in given):
            self._wrapped(node, flows)
        on: dict[Any, list[_Flow]] = collections.defaultdict(list)
        for (x, flow), axis in zip(given, wrapper.axes, strict=True):
            self._note(node, x, flow, False)
            on[axis] += [flow] if axis is not None and flow.steps else []
        for sharers in on.values():
            for pair in itertools.permutations(sharers, 2):
                self._join(*pair)
        for y, place in zip(symbols(node.outputs), wrapper.places, strict=True):
            kept = on[0 if isinstance(place, str) else place]
            aligned = place != "front" and all(flow.aligned for flow in kept)
            flows[id(y)] = _Flow(frozenset().union(*(flow.steps for flow in kept)), aligned)

    def _wrapped(self, node: Node, flows: dict[int, _Flow]) -> None:
        """Shows the inner layer of `KeepMask` or `TimeDistributed` what it will be given."""
        args = node.args[:1]
        if isinstance(node.operation, keras.layers.TimeDistributed) and symbols(args):
            [x] = args
            args = (keras.KerasTensor((None, *x.shape[2:]), x.dtype),)
            flows[id(args[0])] = flows.get(id(x), _Flow())
            for index in flows[id(args[0])].steps:
                inner = sublayers(node.operation.layer)
                self.uses[index].along_inner |= any(map(kinds.runs_along_time, inner))
        side = [uses.side for uses in self.uses]
        self.visit(Node(node.operation.layer, args, {}, ()), flows)
        for uses, outer in zip(self.uses, side, strict=True):
            uses.side = outer

    def _lengths(self, x: Nest, valid_length: Nest, flows: dict[int, _Flow]) -> None:
        steps = {i for each in symbols(x) for i in flows.get(id(each), _Flow()).steps}
        given = symbols(valid_length)
        for index in steps:
            self.uses[index].along_time = True
        for level, lengths in enumerate(given):
            source = flows.get(id(lengths), _Flow()).source
            if source is not None and source not in steps:
                self.uses[source].lengths_level = level if len(given) == 2 else 0
                self.uses[source].measures |= steps
        for index in steps if len(given) == 2 and len(given[1].shape) == 2 else ():
            self.uses[index].two_levels = True

    def _operands(self, node: Node, flows: dict[int, _Flow]) -> list[tuple[Any, _Flow]]:
        """The tensors of a call with their flows, but for masks and lengths."""
        kwargs = [value for key, value in node.kwargs.items() if not key.endswith("mask")]
        lengths = symbols([each for _, each in kinds.lengths_arguments(*node[:3])])
        found = (x for x in symbols((node.args, kwargs)) if not any(x is n for n in lengths))
        return [(x, flows.get(id(x), _Flow())) for x in found]

    def _join(self, one: _Flow, other: _Flow) -> None:
        for index in one.steps:
            uses = self.uses[index]
            (uses.joined if one.aligned and other.aligned else uses.maybe_joined).update(
                other.steps
            )

    def _side(self, index: int, operations: list[Any]) -> None:
        for op in (op for op in operations if isinstance(op, layers.SequenceMask)):
            if op.side == "left":
                self.uses[index].side = "left"
            self.uses[index].only_trailing |= op.side == "right" and op.infer_from is not None


def _keeps_axis(x: keras.KerasTensor, y: keras.KerasTensor, may_resize: bool = False) -> bool:
    """Whether axis 1 of `y` continues that of `x`."""
    if may_resize:
        return len(y.shape) >= (3 if len(x.shape) > 2 else 2)
    return len(x.shape) > 1 and x.shape[1:2] == y.shape[1:2]


def _in_order(model: keras.Function, given: Nest) -> list[Any]:
    """The arguments of a functional model, which also takes a dict by its inputs' names."""
    if isinstance(given, dict) and not isinstance(model.input, dict):
        return [given.get(x.name) for x in model.inputs]
    return tree.flatten(given)
