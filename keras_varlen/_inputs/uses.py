"""Follows each input through a model's graph, and notes what is done with it."""

import collections
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis import graph, kinds
from keras_varlen._backend.types import Nest
from keras_varlen._keras import sublayers
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._reading.nodes import Node, symbols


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
class _Descent:
    """How a tensor descends from the inputs."""

    steps: frozenset[int] = frozenset()  # The inputs whose axis 1 has become its axis 1
    aligned: bool = False  # Whether it still has exactly their steps
    source: int | None = None  # The one input that it comes from, by no layer that computes
    unchanged: bool = False  # Whether it still has that input's values


def follow(model: keras.Model, specs: Nest, keywords: dict[str, Any]) -> tuple[list[Uses], bool]:
    """The uses of each of `specs`, and whether the model's `call` could be traced.

    `specs` stand for the model's first argument.
    """
    follower = _Follower(tree.flatten(specs))
    with quiet_about_masks():
        if not (ran := follower.enter(Node(model, (specs,), keywords, ()))):
            follower.unseen(Node(model, (specs,), {}, ()))
    # A model may list an input twice, as in `(outer, (outer, inner))`. Keras then reads the last.
    last = dict(zip(map(id, tree.flatten(specs)), follower.uses, strict=True))
    return [last[id(x)] for x in tree.flatten(specs)], ran


class _Follower:
    """Visits the calls of a graph, and collects the `Uses` of each input."""

    def __init__(self, inputs: list[keras.KerasTensor]) -> None:
        self.uses = [Uses() for _ in inputs]
        self.known = {  # By the `id` of each tensor in the graph that is being visited
            id(x): _Descent(frozenset([i] if x.ndim > 1 else []), True, i, True)
            for i, x in enumerate(inputs)
        }

    def _of(self, x: Any) -> _Descent:
        return self.known.get(id(x), _Descent())

    def visit(self, node: Node) -> None:
        if node.operation is None:
            self._lengths(node.args[0], node.args[1])
        elif isinstance(node.operation, layers.SkipPadding | layers.Unpadded):
            self._lengths(node.args[0], node.kwargs.get("valid_length"))
            kwargs = kinds.skipped_keywords(node.kwargs)
            self.visit(node._replace(operation=node.operation.layer, kwargs=kwargs))
        elif isinstance(node.operation, layers.KeepMask) and hasattr(node.operation, "places"):
            self._shielded(node)
        elif not graph.is_container(node.operation):
            self._plain(node)
        elif not self.enter(node):
            self.unseen(node)

    def enter(self, node: Node) -> bool:
        """Follows the arguments through a container, if there is more to learn and it can."""
        layer, args = node.operation, node.args
        kwargs = {key: value for key, value in node.kwargs.items() if not key.endswith("mask")}
        if isinstance(layer, keras.Function):
            args, kwargs = graph.in_order(layer, (*args, *kwargs.values())[0]), {}
        given = list(map(self._of, symbols((args, kwargs))))
        may_tell = len(_steps(given)) > 1 or any(descent.source is not None for descent in given)
        if not (may_tell or isinstance(layer, keras.Function | keras.Sequential)):
            return False
        if (found := graph.inside(layer, args, kwargs)) is None:
            return False
        outer, self.known = self.known, dict(zip(map(id, found.inputs), given, strict=False))
        for each in found.nodes:
            self.visit(each)
        inner, self.known = self.known, outer
        if not found.complete:
            self.unseen(node, ran=True)
        if given and given[0].unchanged and given[0].source is not None:
            self.uses[given[0].source].padding_values += kinds.masked_values(layer)
        for y, own in zip(symbols(node.outputs), symbols(found.outputs), strict=False):
            self.known[id(y)] = inner.get(id(own), self._of(y))
        return True

    def unseen(self, node: Node, ran: bool = False) -> None:
        """Notes what a call may do whose inside is not known, though it perhaps `ran`."""
        given = self._operands(node)
        inner = sublayers(node.operation)
        values = [v for layer in inner for v in kinds.padding_values(layer)]
        values += [v for layer in inner for v in kinds.masked_values(layer)]
        steps = _steps(descent for _, descent in given)
        for index in steps:
            self.uses[index].later_values += values
            self.uses[index].maybe_joined |= steps
            self._side(index, inner)
        for _, descent in given:
            if descent.source is not None:
                self.uses[descent.source].unseen = True
                self.uses[descent.source].may_hold_ids |= not ran or any(map(kinds.takes, inner))
        for y in symbols(node.outputs):
            self.known[id(y)] = _Descent(_steps(own for x, own in given if _keeps_axis(x, y)))

    def _plain(self, node: Node) -> None:
        """A call of a library layer or an operation."""
        operation = node.operation
        for x, valid_length in kinds.lengths_arguments(*node[:3]):
            self._lengths(x, valid_length)
        if not (given := self._operands(node)):
            return
        mask = self._of(node.kwargs.get("mask"))
        if mask.source is not None and mask.unchanged and node.kwargs["mask"].ndim == 2:
            self.uses[mask.source].is_mask = True
            self.uses[mask.source].measures |= given[0][1].steps - {mask.source}
        if isinstance(operation, layers.KeepMask | keras.layers.TimeDistributed):
            self._wrapped(node)
        passes = kinds.passes_values(operation)
        sources = {descent.source for _, descent in given}
        carries = passes or (len(sources) == 1 and not isinstance(operation, keras.Layer))
        for_rows = symbols(kinds.row_arguments(*node[:3]))
        given = [
            (x, replace(descent, steps=frozenset()) if any(x is r for r in for_rows) else descent)
            for x, descent in given
        ]
        for x, descent in given:
            self._note(node, x, descent, carries)
        carries = carries and not kinds.makes_mask(operation, node.outputs)

        timed = [(x, descent) for x, descent in given if descent.steps]
        if kinds.attends(operation):
            timed = timed[:1]
        keeps, may_resize = kinds.keeps_steps(node), kinds.runs_along_time(operation)
        for y in symbols(node.outputs):
            kept = [descent for x, descent in timed if _keeps_axis(x, y, may_resize)]
            # Sequences that are put end to end have the steps of neither.
            steps = _steps(kept if keeps or len(kept) == 1 else [])
            aligned = keeps and all(descent.aligned for descent in kept)
            first = given[0][1] if carries else _Descent()
            self.known[id(y)] = _Descent(steps, aligned, first.source, first.unchanged and passes)
        for (x, one), (y, other) in itertools.permutations(timed if keeps else (), 2):
            if x is not y and x.shape[1] == y.shape[1] != 1:
                self._join(one, other)

    def _note(self, node: Node, x: keras.KerasTensor, descent: _Descent, carries: bool) -> None:
        """Notes what a known operation tells of one operand."""
        operation = node.operation
        values = kinds.padding_values(operation, node.args)
        for index in descent.steps:
            uses = self.uses[index]
            if type(operation).__name__ == "Masking" and x.ndim == 2:
                uses.as_vector = True
                continue
            uses.along_time |= kinds.runs_along_time(operation) or bool(values)
            uses.later_values += values
            self._side(index, [operation])
        if descent.source is None:
            return
        uses = self.uses[descent.source]
        uses.holds = uses.holds or kinds.takes(operation)
        uses.padding_values += values if descent.unchanged else []
        divides = type(operation).__name__.endswith("Divide") and x is node.args[-1]
        if divides or kinds.makes_mask(operation, node.outputs):
            uses.unseen = True  # Models use lengths in these ways.
        elif descent.unchanged and x is node.kwargs.get("resets"):
            uses.is_resets = True
        elif not carries and not isinstance(operation, layers.KeepMask):
            uses.as_feature = True

    def _shielded(self, node: Node) -> None:
        """A wrapper from `kv.convert` says which of its inputs and outputs share their steps."""
        wrapper, given = node.operation, self._operands(node)
        if any(descent.source is not None for _, descent in given):
            self._wrapped(node)
        on: dict[Any, list[_Descent]] = collections.defaultdict(list)
        for (x, descent), axis in zip(given, wrapper.axes, strict=True):
            self._note(node, x, descent, False)
            on[axis] += [descent] if axis is not None and descent.steps else []
        for sharers in on.values():
            for pair in itertools.permutations(sharers, 2):
                self._join(*pair)
        for y, place in zip(symbols(node.outputs), wrapper.places, strict=True):
            kept = on[0 if isinstance(place, str) else place]
            aligned = place != "front" and all(descent.aligned for descent in kept)
            self.known[id(y)] = _Descent(_steps(kept), aligned)

    def _wrapped(self, node: Node) -> None:
        """Shows the inner layer of `KeepMask` or `TimeDistributed` what it will be given."""
        args = node.args[:1]
        if isinstance(node.operation, keras.layers.TimeDistributed) and symbols(args):
            [x] = args
            args = (keras.KerasTensor((None, *x.shape[2:]), x.dtype),)
            self.known[id(args[0])] = self._of(x)
            for index in self.known[id(args[0])].steps:
                inner = sublayers(node.operation.layer)
                self.uses[index].along_inner |= any(map(kinds.runs_along_time, inner))
        side = [uses.side for uses in self.uses]
        self.visit(Node(node.operation.layer, args, {}, ()))
        for uses, outer in zip(self.uses, side, strict=True):
            uses.side = outer

    def _lengths(self, x: Nest, valid_length: Nest) -> None:
        steps = _steps(map(self._of, symbols(x)))
        given = symbols(valid_length)
        for index in steps:
            self.uses[index].along_time = True
            self.uses[index].two_levels |= len(given) == 2 and given[1].ndim == 2
        for level, lengths in enumerate(given):
            source = self._of(lengths).source
            if source is not None and source not in steps:
                self.uses[source].lengths_level = level if len(given) == 2 else 0
                self.uses[source].measures |= steps

    def _operands(self, node: Node) -> list[tuple[Any, _Descent]]:
        """The tensors of a call with their descents, but for masks and lengths."""
        kwargs = [value for key, value in node.kwargs.items() if not key.endswith("mask")]
        lengths = symbols([each for _, each in kinds.lengths_arguments(*node[:3])])
        found = (x for x in symbols((node.args, kwargs)) if not any(x is n for n in lengths))
        return [(x, self._of(x)) for x in found]

    def _join(self, one: _Descent, other: _Descent) -> None:
        for uses in (self.uses[index] for index in one.steps):
            partners = uses.joined if one.aligned and other.aligned else uses.maybe_joined
            partners.update(other.steps)

    def _side(self, index: int, operations: list[Any]) -> None:
        for op in (op for op in operations if isinstance(op, layers.SequenceMask)):
            if op.side == "left":
                self.uses[index].side = "left"
            self.uses[index].only_trailing |= op.side == "right" and op.infer_from is not None


def _steps(descents: Iterable[_Descent]) -> frozenset[int]:
    return frozenset(index for each in descents for index in each.steps)


def _keeps_axis(x: keras.KerasTensor, y: keras.KerasTensor, may_resize: bool = False) -> bool:
    """Whether axis 1 of `y` continues that of `x`."""
    if may_resize:
        return len(y.shape) >= (3 if len(x.shape) > 2 else 2)
    return len(x.shape) > 1 and x.shape[1:2] == y.shape[1:2]
