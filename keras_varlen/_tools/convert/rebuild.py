"""Replays a model's calls on new symbols, each in the first way that is exact under padding.

1. A call that sees no mask, or that is ours or has a namesake, is copied.
2. A model, or a user's layer with stock layers in it, is opened, and its calls are replayed.
3. An operation that has one of the `rules` follows it.
4. Anything else is read. It then runs as it is, on rows moved to the front, or in `Unpadded`.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis import kinds
from keras_varlen._analysis.graph import (
    MODELS,
    Composite,
    Graph,
    graph_of_chain,
    is_container,
    one_or_all,
    traced,
)
from keras_varlen._analysis.opening import opened
from keras_varlen._backend.types import Nest
from keras_varlen._engine.grouping.whole import Whole
from keras_varlen._keras import author, from_keras, sublayers
from keras_varlen._reading import Reading, declared, origin
from keras_varlen._reading.nodes import (
    Node,
    bind,
    history,
    is_mask_input,
    mask_rank,
    node_of,
    replay,
    symbols,
)
from keras_varlen._tools.convert import calls, holes, regions, rules
from keras_varlen._tools.convert.calls import Inexact, fresh
from keras_varlen._tools.convert.containers import NestedFunctional, NestedSequential, assembled
from keras_varlen._tools.convert.copies import Copier, Copies
from keras_varlen._tools.convert.entries import Start
from keras_varlen._tools.convert.parts import Shielded
from keras_varlen._tools.convert.regions import Region
from keras_varlen.layers._inner import adds_up
from keras_varlen.layers._window import is_channels_first

_OPENING = (
    "For that, its `call` must run on symbolic tensors, and must not add a loss, define a "
    "gradient, branch on `training`, or compute anything from sizes alone"
)


class CountsSteps(Exception):
    """A call may know a step's place, which depends on the side that the model was trained on."""


class _EndsUnplaced(Exception):
    """A nested model gives a tensor that no mask describes, so it must join a region outside."""


class Rebuilder(Copier):
    """A `Copier` that repairs each call that padding could reach."""

    def __init__(self, original: keras.Model, start: Start) -> None:
        super().__init__(Copies(start.keeps_holes))
        self._original, self._start, self._readings = original, start, regions.Readings()
        # Inside a wrapper, a model with holes keeps the masks of the original.
        self._wrapped_copier = Copier(self.copies) if start.keeps_holes else self
        self.findings: list[str] = []  # Why each `Unpadded` is needed
        self._has_moved = False  # Whether a call so far may have moved valid steps to the front
        self._depth, self._may_open = 0, True

    def graph(self, graph: Graph, given: list[Any]) -> Nest:
        inputs, nodes, outputs, _ = graph.pruned()
        last_use = {id(x): index for index, node in enumerate(nodes) for x in node.inputs}
        last_use |= {id(y): len(nodes) for y in symbols(outputs)}
        values, region = bind(inputs, given), Region()
        for index, source in enumerate(nodes):
            if region.feeds(source) and self._is_attention_mask(region, source):
                replay(region.nodes, values, run=lambda each, known: self._copied(each.on(known)))
                region = Region()
            node = source.on(values)
            has_holes = self._start.skips_holes and any(map(mask_rank, node.inputs))
            if has_holes and holes.may_see_holes(node.operation):
                raise _sees_holes(node)
            needed = {key for key, last in last_use.items() if last > index}
            if not region.feeds(node):
                if (found := self._replaced(node := _simplified(node))) is not None:
                    node.note(found, values)
                    continue
                if self._readings.is_placed(alone := Region().with_call(node, needed)):
                    alone.note(self._wrapped(alone), values)
                    continue
            region = region.with_call(node, needed)
            if len(region.nodes) > 1 and self._readings.is_placed(region):
                region.note(self._wrapped(region), values)
                region = Region()
        if region.nodes:
            if self._depth:
                raise _EndsUnplaced
            region.note(self._wrapped(region), values)
        return tree.map_structure(lambda y: values[id(y)], outputs)

    def whole(self, x: Nest) -> Nest:
        """Runs the whole model in `Unpadded`, which is exact whatever it does."""
        self._may_open = False
        return self._in_unpadded(Region.of(node_of(self._original, (x,), {})), with_masks=False)

    def _is_attention_mask(self, region: Region, node: Node) -> bool:
        """Such a region needs no wrapper, as its padding meets only padded keys and queries."""
        only_masks = all(y.dtype == "bool" for y in symbols(region.outputs))
        only_masks = only_masks or all(map(is_mask_input, region.inputs))
        if not (only_masks and kinds.attends(node.operation)):
            return False
        reading = self._readings.of(region)
        return not (reading.problem or reading.mixes or reading.lag)

    def _replaced(self, node: Node) -> Nest | None:
        """The outputs of the call's replacement, if that takes no reading."""
        old, is_masked = node.operation, any(map(mask_rank, node.inputs))
        if isinstance(old, (*MODELS, keras.layers.TimeDistributed)):
            return self._part_by_part(node)
        # One that is given a mask input answers for its own layers, unless reading refutes that.
        if is_container(old) and declared(old) is None and not any(map(is_mask_input, node.inputs)):
            holds_stock = any(map(kinds.needs_replacing, sublayers(old)[1:]))
            is_lambda = is_masked and isinstance(old, keras.layers.Lambda)
            if (holds_stock or is_lambda) and (found := self._opened(node)) is not None:
                return found
        if isinstance(old, Composite):

            def run(each: Node, values: dict[int, Any]) -> Nest:
                return self._copied(each.on(values), beside=node.inputs[0])

            return None if is_masked else replay(old.calls(node), {}, node.outputs, run)
        if not is_masked or self._is_ours(node):
            moves = kinds.runs_along_time(old) and not kinds.keeps_steps(node)
            self._has_moved |= is_masked and (moves or getattr(old, "go_backwards", False))
            return self._copied(node)
        if function := rules.expansion(node):
            return self.graph(traced(function, node.inputs, {}), node.inputs)
        if rule := rules.filler(node):
            region, (filler, place) = Region.of(node), rule
            inner = self._wrapped_copier.as_layer(region, with_masks=False)
            return self._in_wrapper(region, Shielded(inner, [0], places=[place], filler=filler))
        return None

    def _is_ours(self, node: Node) -> bool:
        old = node.operation
        if isinstance(old, keras.Layer) and from_keras(old):
            old = self._layer(old, node.inputs)
        return "keras_varlen" in (origin(old), author(old))

    def _layer(self, old: keras.Layer, given: list[keras.KerasTensor]) -> keras.Layer:
        start, masks_zero = self._start, getattr(old, "mask_zero", False)
        if masks_zero and start.keeps_holes and from_keras(old):
            return self.copies.layer(old, mask_zero=False)
        is_unmasked = not any(x.ragged or mask_rank(x) for x in given)
        keeps_vectors = masks_zero and start.merges_masks and is_unmasked
        new = self.copies.layer(old, keep_class=keeps_vectors or is_channels_first(old))
        makes_ids = kinds.takes(old) == "text" and old.get_config()["output_mode"] == "int"
        if makes_ids and not start.own_source:  # The id 0 is reserved for padding.
            masking = layers.SequenceMask(infer_from=0, name=calls.numbered("mask_by_value"))
            new = NestedSequential([new, masking], name=old.name)
            new.mask_ranks = (2,)
        return new

    @contextlib.contextmanager
    def _nesting(self) -> Iterator[None]:
        """Builds a nested model, which is given up if it ends unplaced."""
        self._depth, before = self._depth + 1, len(self.findings)
        try:
            yield
        except _EndsUnplaced:
            del self.findings[before:]
        finally:
            self._depth -= 1

    def _part_by_part(self, node: Node) -> Nest | None:
        old = node.operation

        def distributed() -> keras.Layer:
            x = node.inputs[0]
            step = keras.Input(x.shape[2:], dtype=x.dtype)
            calls.marked(step, [2 if mask_rank(x) == 3 else 0])  # It may be an inner sequence.
            [layer] = calls.chain_to(self.graph(graph_of_chain([old.layer], step), []))
            return layers.TimeDistributed(**old.get_config() | {"layer": layer})

        with self._nesting():
            if not isinstance(old, keras.layers.TimeDistributed):
                return super()._part_by_part(node)
            new = self._holder(old, node.inputs[0], distributed)
            return calls.called(new, *node.args, **node.kwargs)
        return None

    def _opened(self, node: Node) -> Nest | None:
        """Calls a nested model in the place of a user's layer, if that allows it."""
        if not self._may_open or _masks_by_value(node) or (graph := opened(node)) is None:
            return None

        def make() -> keras.Layer:
            inputs = list(map(fresh, node.inputs))
            outputs = self.graph(graph, inputs)
            return assembled(NestedFunctional, one_or_all(inputs), outputs, node.operation.name)

        with self._nesting():
            new = self._holder(node.operation, (node.args, node.kwargs), make)
            return calls.called(new, one_or_all(node.inputs))
        return None

    def _wrapped(self, region: Region) -> Nest:
        """Reads a region, and runs it in the fastest way that is exact."""
        reading, [node, *others] = self._readings.of(region), region.nodes
        regions.refuse_borrowing(reading, self._original)
        if self._start.skips_holes and not reading.is_stepwise:
            raise _sees_holes(node)
        may_count = reading.lag == math.inf and not (reading.is_fixed and reading.problem)
        if self._start.needs_side and (may_count or not reading.outputs):
            raise CountsSteps((reading.path or [node.operation])[-1].name)
        if not reading.runs_in_front:
            is_whole = not others and region.outputs is node.outputs
            found = self._opened(node) if is_whole and is_container(node.operation) else None
            return self._slowly(region, reading) if found is None else found
        is_single = reading.is_stepwise and len(region.inputs) == 1
        if is_single and not others and _keeps_mask(node.operation, reading):
            return self._copied(node)
        inner = self._wrapped_copier.as_layer(region, reading.takes_mask)
        if is_single and not reading.takes_mask and len(symbols(region.argument)) == 1:
            wrapper = layers.KeepMask(inner)
            wrapper.time_behaviour = "stepwise"  # This spares the wrapper a reading of its own.
            wrapper.padding, wrapper.has_effects = reading.padding, reading.has_effects
            return self._in_wrapper(region, wrapper)
        return self._shielded(region, reading, inner)

    def _shielded(self, region: Region, reading: Reading, inner: keras.Layer) -> Nest:
        whole, start = Whole.of(reading), self._start
        by_input = bind(region.inputs, whole.axes)
        is_flat = max(map(mask_rank, region.inputs)) == 2
        self._has_moved |= "front" in whole.places
        wrapper = Shielded(
            inner,
            axes=[by_input[id(x)] for x in symbols(region.argument)],
            places=whole.places,
            filler=whole.filler,
            aligns=start.any_side and self._has_moved and is_flat and not start.merges_masks,
            hands_masks=whole.hands_masks,
            lends_rows=whole.lends_rows,
        )
        wrapper.has_effects = reading.has_effects
        outputs = self._in_wrapper(region, wrapper)
        pairs = zip(symbols(outputs), whole.places, strict=True)
        if start.lost_width and any(y.shape[1] for y, place in pairs if place == 0):
            name = region.nodes[0].operation.name
            raise Inexact(f"{name!r} needs to know the width as it is traced.")
        return outputs

    def _slowly(self, region: Region, reading: Reading) -> Nest:
        """`_in_unpadded`, with the reason for the user."""
        if reading.is_fixed or (self._start.lost_width and not reading.outputs):
            raise Inexact(f"A call takes only one width, and {reading.finding}.")
        old, finding = region.nodes[0].operation, reading.finding
        if len(region.nodes) == 1 and kinds.is_users(old) and reading.path[-1:] != (old,):
            finding += f", and {old.name!r} cannot be opened to repair that. {_OPENING}"
        self.findings.append(finding)
        self._has_moved = True
        try:
            return self._in_unpadded(region, reading.takes_mask)
        except Inexact as error:
            raise Inexact(f"It needs `Unpadded`, because {finding}. {error}") from error

    def _in_unpadded(self, region: Region, with_masks: bool) -> Nest:
        inner = self._wrapped_copier.as_layer(region, with_masks)
        regions.refuse_what_needs_the_batch(region, inner, self._original)
        return self._in_wrapper(region, layers.Unpadded(inner))

    def _in_wrapper(self, region: Region, wrapper: keras.Layer) -> Nest:
        """Calls a wrapper. A layer that is called twice in the same way keeps one wrapper."""
        wrapper.name = region.name
        if region.layer is not None:
            wrapper = self._once(region.layer, region.argument, lambda: wrapper)
        return calls.called(wrapper, region.argument)


def _sees_holes(node: Node) -> Inexact:
    return Inexact(f"A masked value inside a row is a step to {node.operation.name!r}.")


def _simplified(node: Node) -> Node:
    """The call without a `KeepMask`, whose layer is judged afresh, or by a rule's substitute."""
    if not any(map(mask_rank, node.inputs)):
        return node
    if type(node.operation) is layers.KeepMask and len(node.args) == 1:
        return _simplified(node._replace(operation=node.operation.layer, kwargs={}))
    new = rules.substitute(node)
    return node if new is None else node._replace(operation=new, args=node.args[:1], kwargs={})


def _keeps_mask(old: Any, reading: Reading) -> bool:
    """Whether a step-wise layer needs no wrapper."""
    hands_on = isinstance(old, keras.Layer) and old.supports_masking
    if not hands_on or reading.padding != "anything":
        return False
    return not adds_up(old) and all(y.mask_rank == y.levels + 1 for y in reading.outputs)


def _masks_by_value(node: Node) -> bool:
    """Whether a user's `compute_mask` looks at the inputs, which a graph of `call` omits."""
    old = node.operation
    if not kinds.has_own_mask(old) or kinds.has_mask_source(old) or not node.args:
        return False
    inputs = tree.map_structure(lambda x: fresh(x) if symbols(x) else x, node.args[0])
    masks = tree.map_structure(lambda x: keras.Input(batch_shape=x.shape[:2], dtype="bool"), inputs)
    try:
        made = old.compute_mask(inputs, masks)
    except Exception:  # It needs real tensors, so it may look at them.
        return True
    calls = [each for y in symbols(made) for each in history(y)]
    return any(x is y for each in calls for x in each.inputs for y in symbols(inputs))
