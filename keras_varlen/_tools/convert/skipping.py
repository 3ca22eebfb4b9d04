"""Wraps the longest runs of a converted model's layers in `SkipPadding`, where that pays."""

import collections
import contextlib
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis.graph import graph_of, needed_calls, one_or_all
from keras_varlen._backend.types import Nest
from keras_varlen._engine.grouping import cost
from keras_varlen._engine.grouping.job import UnfitError
from keras_varlen._keras import sublayers
from keras_varlen._reading.nodes import Node, bind, inputs_of, mask_rank, replay, symbols
from keras_varlen._tools.convert.containers import NestedFunctional, NestedSequential
from keras_varlen._tools.convert.symbols import all_fresh, fresh, marked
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
    """Rebuilds a converted model from the same layers, with `SkipPadding` round some runs.

    Args:
        chained: `Rebuilder.chained`. Only those outputs show the masks that a nested model
            makes.
    """

    def __init__(self, chained: dict[int, Nest]) -> None:
        self._chained_outputs = chained
        self._made: dict[int, tuple[Any, Any]] = {}  # One replacement for a shared layer

    def chain(self, chain: list[keras.Layer], x: Nest) -> list[keras.Layer]:
        """The layers for a `Sequential` that is called on `x`."""
        nodes, known = [], self._chained_outputs
        for layer in chain:
            nodes.append(
                Node(layer, (x,), {}, known[id(layer)] if id(layer) in known else layer(x))
            )
            x = nodes[-1].outputs
        runs: list[list[Node]] = []
        for node in nodes:
            if runs and _may_join(node, True) and _may_join(runs[-1][0], False):
                runs[-1].append(node)
            else:
                runs.append([node])
        return [layer for run in runs for layer in self._chained(run)]

    def _chained(self, run: list[Node]) -> list[keras.Layer]:
        [x], parts = run[0].args, [node.operation for node in run]
        if _may_join(run[0], False) and _pays(run, symbols(x), symbols(run[-1].outputs)):
            wrapper = layers.SkipPadding(parts[0] if len(parts) == 1 else NestedSequential(parts))
            with contextlib.suppress(UnfitError):
                wrapper(tree.map_structure(fresh, x))
                if skips(wrapper):
                    return [wrapper]
        return [self._inside(node) for node in run]

    def graph(self, model: keras.Function, inputs: Nest) -> Nest:
        """The model's outputs for new inputs."""
        graph = graph_of(model)
        nodes = needed_calls([each.without_attached_masks() for each in graph.nodes], graph.outputs)
        values = bind(graph.inputs, symbols(inputs))
        for run in _runs(nodes):
            others = [node for node in nodes if not any(node is own for own in run)]
            wanted = {id(x) for x in symbols([graph.outputs, [node.inputs for node in others]])}
            outputs = [y for node in run for y in symbols(node.outputs) if id(y) in wanted]
            if not (_may_join(run[0], False) and self._wrap(run, outputs, values)):
                calls = [node._replace(operation=self._inside(node)) for node in run]
                replay(calls, values, run=_with_its_masks)
        return tree.map_structure(lambda y: values[id(y)], graph.outputs)

    def _wrap(self, run: list[Node], outputs: list[Any], values: dict[int, Any]) -> bool:
        """Calls a wrapper in the place of a run, if that pays and the wrapper takes it."""
        inputs = inputs_of(run)
        if not _pays(run, inputs, outputs):
            return False
        if len(run) == 1:
            [node] = run
            wrapper = self._made.get(
                id(node.operation), (None, layers.SkipPadding(node.operation))
            )[1]
            call = node._replace(operation=wrapper)
        else:
            given = list(map(fresh, inputs))
            made = replay(run, bind(inputs, given), one_or_all(outputs), _with_its_masks)
            model = NestedFunctional(one_or_all(given), made)
            call = Node(layers.SkipPadding(model), (one_or_all(inputs),), {}, outputs)
        try:
            results = _with_its_masks(call, values)
        except UnfitError:
            return False
        if not skips(call.operation):
            return False
        call.note(results, values)
        if len(run) == 1:
            self._made[id(node.operation)] = node.operation, wrapper
        return True

    def _inside(self, node: Node) -> Any:
        """The node's operation or, for a nested model, one with runs wrapped inside it."""
        old = node.operation
        if not isinstance(old, NestedSequential | NestedFunctional):
            return old
        if id(old) not in self._made:
            x = all_fresh(node.args[0])
            if isinstance(old, NestedSequential):
                first = [] if tree.is_nested(x) else [fresh(x, False)]
                new = NestedSequential([*first, *self.chain(old.layers, x)], name=old.name)
            else:
                new = NestedFunctional(x, self.graph(old, x), old.name)
            if not old.trainable_weights:
                new.trainable = old.trainable
            self._made[id(old)] = old, new
        return self._made[id(old)][1]


def _runs(nodes: list[Node]) -> list[list[Node]]:
    """Sorts the nodes into runs, in an order in which they can be computed.

    A node joins the open run that makes or takes its first input, so two towers stay apart. A
    run closes as soon as a node outside it uses one of its outputs.
    """
    calls = collections.Counter(id(part) for node in nodes for part in _parts(node.operation))
    closed: list[list[Node]] = []
    open_runs: list[list[Node]] = []

    def makes(run: list[Node], x: Any) -> bool:
        return any(x is y for node in run for y in symbols(node.outputs))

    for node in nodes:
        given = node.inputs
        homes = [run for x in given for run in open_runs if makes(run, x)]
        homes += [run for run in open_runs if run[0].inputs[0] is given[0]]
        # Keras cannot reload a layer that is called both inside a nested model and outside it.
        is_shared = any(calls[id(part)] > 1 for part in _parts(node.operation))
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


def _pays(run: list[Node], inputs: list[Any], outputs: list[Any]) -> bool:
    work = sum(
        cost.weight_count(node.operation) * max(cost.places(x.shape) for x in node.inputs)
        for node in run
        if isinstance(node.operation, keras.Layer)
    )
    moved = [x for x in (*inputs, *outputs) if mask_rank(x) and len(x.shape) > 2]
    values = sum(cost.places(x.shape) * (x.shape[-1] or 1) for x in moved)
    return work >= max(_LEAST_WORK, _WORK_PER_VALUE * values)


def _parts(operation: Any) -> list[keras.Layer]:
    return sublayers(operation) if isinstance(operation, keras.Layer) else []


def _with_its_masks(node: Node, values: dict[int, Any]) -> Nest:
    """Makes a call, and gives its outputs the masks that the old ones had."""
    return marked(node.run(values), list(map(mask_rank, symbols(node.outputs))))
