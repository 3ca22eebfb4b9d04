"""Wraps the longest runs of a converted model's layers in `SkipPadding`, where that pays."""

import collections
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis.graph import Graph, graph_of, one_or_all
from keras_varlen._backend.types import Nest
from keras_varlen._engine.grouping import cost
from keras_varlen._engine.grouping.job import UnfitError
from keras_varlen._inputs.inputs import chosen_name
from keras_varlen._keras import sublayers
from keras_varlen._reading.nodes import Node, bind, inputs_of, mask_rank, replay, symbols
from keras_varlen._tools.convert import calls
from keras_varlen._tools.convert.containers import NestedFunctional, NestedSequential, assembled
from keras_varlen._tools.convert.regions import Region
from keras_varlen.layers._strategies import skips

# A run pays if a step costs this many multiplications, and this many for each value that
# the wrapper must gather or scatter.
_LEAST_WORK, _WORK_PER_VALUE = 16_000, 32
# Recurrent layers skip padding themselves, and the others only look values up or move them.
# A CRF hands its scores to the loss on its output, which a wrapper would replace.
_LEFT_OUTSIDE = (
    layers.CRF,
    keras.layers.Embedding,
    keras.layers.IntegerLookup,
    keras.layers.Masking,
    keras.layers.RNN,
    keras.layers.StringLookup,
    keras.layers.TextVectorization,
    layers.Pad,
    layers.SequenceMask,
    layers.SkipPadding,
    layers.Unpadded,
)


class Skipper:
    """Rebuilds a converted model from the same layers, with `SkipPadding` round some runs."""

    def __init__(self) -> None:
        # One replacement for a shared layer, by its `id`
        self._wrappers: dict[int, keras.Layer] = {}
        self._models: dict[int, keras.Model] = {}

    def model(self, old: keras.Model, x: Nest = None) -> Any:
        """The new model. A nested one is told its argument `x`, since that has the masks."""
        is_chain = isinstance(old, keras.Sequential)
        # A frozen model may hold a thawed layer, which the model round it trains.
        has_thawed = x is not None and any(weight.trainable for weight in old.weights)
        if x is None:
            x = (
                calls.fresh(old.inputs[0], name=chosen_name(old.inputs[0]))
                if is_chain
                else old.input
            )
        graph = _in_turn(old.layers, calls.all_fresh(x)) if is_chain else graph_of(old).pruned()
        values = bind(graph.inputs, symbols(x))
        for run in _runs(graph.nodes):
            others = [node for node in graph.nodes if not any(node is own for own in run)]
            wanted = {id(x) for x in symbols([graph.outputs, [node.inputs for node in others]])}
            outputs = [y for node in run for y in symbols(node.outputs) if id(y) in wanted]
            pays = _may_join(run[0], False) and _pays(run, outputs)
            if not (pays and _skips(self._wrapped(run, outputs, is_chain), values)):
                replay(map(self._inside, run), values, run=_with_its_masks)
        outputs = tree.map_structure(lambda y: values[id(y)], graph.outputs)
        new = assembled(type(old), x, outputs, old.name)
        if not (old.trainable or has_thawed):
            new.trainable = False  # Either value would reach all of its layers.
        return new

    def _wrapped(self, run: list[Node], outputs: list[Any], is_chain: bool) -> Node:
        """The call of a wrapper, which would take the place of a run."""
        first, name, inputs = run[0], Region(run).name, inputs_of(run)
        if len(run) == 1:
            wrapper = layers.SkipPadding(first.operation, name=name)
            return first._replace(operation=self._wrappers.setdefault(id(first.operation), wrapper))
        if is_chain:
            model = NestedSequential([node.operation for node in run], name=f"{name}_call")
            return Node(layers.SkipPadding(model, name=name), first.args, {}, run[-1].outputs)
        given = list(map(calls.fresh, inputs))
        made = replay(run, bind(inputs, given), one_or_all(outputs), _with_its_masks)
        model = NestedFunctional(one_or_all(given), made, f"{name}_call")
        return Node(layers.SkipPadding(model, name=name), (one_or_all(inputs),), {}, outputs)

    def _inside(self, node: Node) -> Node:
        """The same call, with runs wrapped inside it if it is that of a nested model."""
        if not isinstance(old := node.operation, NestedSequential | NestedFunctional):
            return node
        if id(old) not in self._models:
            self._models[id(old)] = self.model(old, calls.all_fresh(node.args[0]))
        return node._replace(operation=self._models[id(old)])


def _in_turn(chain: list[keras.Layer], x: Nest) -> Graph:
    """The graph of a `Sequential`, with the masks that its own graph lacks."""
    nodes, y = [], x
    for layer in chain:
        nodes.append(Node(layer, (y,), {}, y := calls.called(layer, y)))
    return Graph(symbols(x), nodes, y)


def _skips(call: Node, values: dict[int, Any]) -> bool:
    """Makes the call of a wrapper, unless that refuses its layer or would not skip anything."""
    try:
        results = _with_its_masks(call, values)
    except UnfitError:
        return False
    if does_skip := skips(call.operation):
        call.note(results, values)
    return does_skip


def _runs(nodes: list[Node]) -> list[list[Node]]:
    """Sorts the nodes into runs, in an order in which they can be computed.

    A node joins the open run that makes or takes its first input, so two towers stay apart. A
    run closes as soon as a node outside it uses one of its outputs.
    """
    counts = collections.Counter(id(part) for node in nodes for part in _parts(node.operation))
    closed: list[list[Node]] = []
    open_runs: list[list[Node]] = []

    def makes(run: list[Node], x: Any) -> bool:
        return any(x is y for node in run for y in symbols(node.outputs))

    for node in nodes:
        given = node.inputs
        homes = [run for x in given for run in open_runs if makes(run, x)]
        homes += [run for run in open_runs if run[0].inputs[0] is given[0]]
        # Keras cannot reload a layer that is called both inside a nested model and outside it.
        is_shared = any(counts[id(part)] > 1 for part in _parts(node.operation))
        home = homes[0] if homes and _may_join(node, True) and not is_shared else None
        if home is not None and not all(mask_rank(x) or makes(home, x) for x in given):
            home = None
        ending = [run for run in open_runs if run is not home and any(makes(run, x) for x in given)]
        closed += ending
        open_runs = [run for run in open_runs if not any(run is each for each in ending)]
        if home is not None:
            home.append(node)
        elif _may_join(node, False) and not is_shared:
            open_runs.append([node])
        else:
            closed.append([node])
    return closed + open_runs


def _may_join(node: Node, is_inside: bool) -> bool:
    """Whether a call may start a run or, with `is_inside`, continue one.

    Only a call inside a run may have inputs without a mask.
    """
    given = node.inputs
    if is_inside:
        has_steps = any(mask_rank(x) or len(x.shape) > 2 for x in given)
    else:
        has_steps = all(map(mask_rank, given)) and isinstance(node.operation, keras.Layer)
    return has_steps and not any(map(_must_stay_outside, _parts(node.operation)))


def _must_stay_outside(layer: keras.Layer) -> bool:
    normalises = isinstance(layer, keras.layers.BatchNormalization)
    adds = layer.activity_regularizer is not None or getattr(layer, "has_effects", False)
    return normalises or adds or isinstance(layer, _LEFT_OUTSIDE)


def _pays(run: list[Node], outputs: list[Any]) -> bool:
    work = sum(
        cost.weight_count(node.operation) * max(cost.places(x.shape) for x in node.inputs)
        for node in run
        if isinstance(node.operation, keras.Layer)
    )
    moved = [x for x in (*inputs_of(run), *outputs) if mask_rank(x) and len(x.shape) > 2]
    values = sum(cost.places(x.shape) * (x.shape[-1] or 1) for x in moved)
    return work >= max(_LEAST_WORK, _WORK_PER_VALUE * values)


def _parts(operation: Any) -> list[keras.Layer]:
    return sublayers(operation) if isinstance(operation, keras.Layer) else []


def _with_its_masks(node: Node, values: dict[int, Any]) -> Nest:
    """Makes a call, and gives its outputs the masks that the old ones had."""
    return calls.marked(node.run(values), list(map(mask_rank, symbols(node.outputs))))
