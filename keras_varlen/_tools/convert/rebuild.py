"""Replays a model's calls on new symbols, each in the first way that is exact under padding.

1. A call that sees no mask, or that is ours or has a namesake, is copied.
2. A model, or a user's layer with stock layers in it, is opened, and its calls are replayed.
3. An operation that has one of the `rules` follows it.
4. Anything else is read. It then runs as it is, on rows moved to the front, or in `Unpadded`.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis import kinds
from keras_varlen._analysis.graph import (
    Composite,
    Graph,
    graph_of,
    is_container,
    needed_calls,
    one_or_all,
    traced,
)
from keras_varlen._analysis.opening import opened
from keras_varlen._backend.types import Nest
from keras_varlen._engine.grouping.whole import Whole
from keras_varlen._keras import author, sublayers
from keras_varlen._reading import Reading, declared, origin, read
from keras_varlen._reading.nodes import (
    Node,
    bind,
    call_of,
    history,
    is_mask_input,
    mask_rank,
    node_of,
    replay,
    symbols,
)
from keras_varlen._tools.convert import containers, holes, rules
from keras_varlen._tools.convert.copies import Copies
from keras_varlen._tools.convert.entries import Start
from keras_varlen._tools.convert.inexact import Inexact, has_more_rows, refuse_borrowing, running
from keras_varlen._tools.convert.left import CountsSteps
from keras_varlen._tools.convert.parts import WithMask
from keras_varlen._tools.convert.regions import Readings, Region
from keras_varlen._tools.convert.shield import Shielded
from keras_varlen._tools.convert.symbols import all_fresh, fresh, marked
from keras_varlen.layers._base import with_symbolic_mask
from keras_varlen.layers._inner import adds_up
from keras_varlen.layers._window import is_channels_first

_OPENING = (
    "For that, its `call` must run on symbolic tensors, and must not add a loss, define a "
    "gradient, branch on `training`, or compute anything from sizes alone"
)

Made = tuple[Any, Nest]
"""What takes the place of a call, and its outputs."""


class _EndsUnplaced(Exception):
    """A nested model gives a tensor that no mask describes, so it must join a region outside."""


class Rebuilder:
    """Builds the copy's graph, and holds what it has copied."""

    def __init__(self, original: keras.Model, start: Start) -> None:
        self._original, self._start = original, start
        self.copies, self._readings = Copies(start.keeps_holes), Readings()
        self.chained: dict[int, Nest] = {}  # The outputs of each layer of a `Sequential`, by `id`
        self.findings: list[str] = []  # Why each `Unpadded` is needed
        self._has_moved = False  # Whether a call so far may have moved valid steps to the front
        self._depth, self._may_open = 0, True
        self._is_verbatim = False  # Whether calls are copied as they are, for their masks' sake
        self._replacements: dict[tuple[Any, ...], tuple[Any, keras.Layer, list[int]]] = {}

    def graph(self, graph: Graph, inputs: Nest) -> Nest:
        values = bind(graph.inputs, symbols(inputs))
        nodes = [node.without_attached_masks() for node in graph.nodes]
        self._walk(needed_calls(nodes, graph.outputs), values, graph.outputs)
        return tree.map_structure(lambda y: values[id(y)], graph.outputs)

    def chain(self, chain: list[keras.Layer], x: Nest) -> tuple[list[keras.Layer], Nest]:
        nodes: list[Node] = []
        for layer in chain:
            nodes.append(node_of(layer, (nodes[-1].outputs if nodes else x,), {}))
        made = self._walk(nodes, {}, nodes[-1].outputs)
        self.chained |= {id(new): outputs for new, outputs in made}
        return [new for new, _ in made], made[-1][1]

    def unpadded(self, model: keras.Model, x: Nest) -> Made:
        """The whole model in `Unpadded`, which is exact whatever it does."""
        node, self._may_open = node_of(model, (x,), {}), False
        wrapper, outputs = self._without_padding(Region([node], node.outputs), False)
        self.chained[id(wrapper)] = outputs
        return wrapper, outputs

    def verbatim(self, model: keras.Model, x: Nest) -> keras.Layer:
        """A copy in which nothing is repaired."""
        self._is_verbatim, node = True, node_of(model, (x,), {})
        return self._inner(Region([node], node.outputs), False)[0]

    def _walk(self, nodes: list[Node], values: dict[int, Any], outputs: Nest) -> list[Made]:
        """Replays the calls, and adds their results to `values`."""
        last_use = {id(x): index for index, node in enumerate(nodes) for x in node.inputs}
        last_use |= {id(y): len(nodes) for y in symbols(outputs)}
        made, region = [], Region()

        def note(wanted: Nest, found: Made) -> None:
            Node(None, (), {}, wanted).note(found[1], values)
            made.append(found)

        for index, source in enumerate(nodes):
            if region.feeds(source) and self._is_attention_mask(region, source):
                # Its padding meets only padded keys and queries.
                replay(
                    region.nodes, values, run=lambda each, known: self._copied(each.on(known))[1]
                )
                region = Region()
            node, needed = (
                source.on(values),
                {key for key, last in last_use.items() if last > index},
            )
            if self._is_verbatim:
                is_model = isinstance(node.operation, _HOLDERS[:2])
                note(node.outputs, self._nested(node) if is_model else self._copied(node))
                continue
            has_holes = self._start.skips_holes and any(map(mask_rank, node.inputs))
            if has_holes and holes.may_see_holes(node.operation):
                raise _sees_holes(node)
            if not region.feeds(node):
                alone = Region().with_call(node := _simplified(node), needed)
                if found := self._replaced(node):
                    note(node.outputs, found)
                    continue
                if self._readings.is_placed(alone):
                    note(alone.outputs, self._wrapped(alone))
                    continue
            region = region.with_call(node, needed)
            if len(region.nodes) > 1 and self._readings.is_placed(region):
                note(region.outputs, self._wrapped(region))
                region = Region()
        if region.nodes:
            if self._depth:
                raise _EndsUnplaced
            note(region.outputs, self._wrapped(region))
        return made

    def _is_attention_mask(self, region: Region, node: Node) -> bool:
        only_masks = all(y.dtype == "bool" for y in symbols(region.outputs))
        only_masks = only_masks or all(map(is_mask_input, region.inputs))
        if not (only_masks and kinds.attends(node.operation)):
            return False
        reading = self._readings.of(region)
        return not (reading.problem or reading.mixes or reading.lag)

    def _replaced(self, node: Node) -> Made | None:
        """The call's replacement, if that takes no reading."""
        old, is_masked = node.operation, any(map(mask_rank, node.inputs))
        if isinstance(old, keras.Sequential | keras.Function) and isinstance(old, keras.Layer):
            return self._inside(lambda: self._nested(node))
        if isinstance(old, keras.layers.TimeDistributed):
            return self._inside(lambda: self._time_distributed(node))
        # One that is given a mask input answers for its own layers, unless reading refutes that.
        if is_container(old) and declared(old) is None and not any(map(is_mask_input, node.inputs)):
            holds_stock = any(kinds.needs_replacing(part) for part in sublayers(old)[1:])
            is_lambda = is_masked and isinstance(old, keras.layers.Lambda)
            if (holds_stock or is_lambda) and (found := self._opened(node)):
                return found
        if isinstance(old, Composite):
            if is_masked:
                return None
            first = node.inputs[0]
            outputs = replay(
                old.calls(node),
                {},
                node.outputs,
                lambda each, values: self._copied(each.on(values), first)[1],
            )
            return None, outputs
        if not is_masked or self._is_ours(node):
            moves = getattr(old, "go_backwards", False) or not _keeps_places(node)
            self._has_moved |= is_masked and moves
            return self._copied(node)
        if function := rules.expansion(node):
            return None, self.graph(traced(function, node.inputs, {}), node.inputs)
        if rule := rules.filler(node):
            region = Region([node], node.outputs)
            inner, argument = self._inner(region, False)
            filler, place = rule
            wrapper = Shielded(inner, axes=[0], places=[place], filler=filler)
            return self._shared(region, wrapper, argument)
        return None

    def _is_ours(self, node: Node) -> bool:
        old = node.operation
        if isinstance(old, keras.Layer) and not isinstance(old, keras.layers.Lambda):
            old = self._copy(old, node.inputs) if kinds.is_stock(old) else old
        return "keras_varlen" in (origin(old), author(old))

    def _wrapped(self, region: Region) -> Made:
        """Reads a region, and runs it in the fastest way that is exact."""
        reading, [node, *others] = self._readings.of(region), region.nodes
        refuse_borrowing(reading, self._original)
        if self._start.skips_holes and not reading.is_stepwise:
            raise _sees_holes(node)
        may_count = reading.lag == math.inf and not (reading.is_fixed and reading.problem)
        if self._start.needs_side and (may_count or not reading.outputs):
            raise CountsSteps((reading.path or [node.operation])[-1].name)
        if not reading.runs_in_front:
            may_open = (
                not others and is_container(node.operation) and region.outputs is node.outputs
            )
            return (may_open and self._opened(node)) or self._unpadded(region, reading)
        is_single = reading.is_stepwise and len(region.inputs) == 1
        if is_single and not others and _keeps_mask(node.operation, reading):
            return self._copied(node)
        inner, argument = self._inner(region, reading.takes_mask)
        if is_single and not reading.takes_mask and len(symbols(argument)) == 1:
            wrapper = layers.KeepMask(inner)
            wrapper.time_behaviour = "stepwise"  # This spares the wrapper a reading of its own.
            wrapper.padding, wrapper.has_effects = reading.padding, reading.has_effects
            return self._shared(region, wrapper, argument)
        whole, start = Whole.of(reading), self._start
        by_input = bind(region.inputs, whole.axes)
        is_flat = max(map(mask_rank, region.inputs)) == 2
        self._has_moved |= "front" in whole.places
        wrapper = Shielded(
            inner,
            axes=[by_input[id(x)] for x in symbols(argument)],
            places=whole.places,
            filler=whole.filler,
            aligns=start.any_side and self._has_moved and is_flat and not start.merges_masks,
            hands_masks=whole.hands_masks,
            lends_rows=whole.lends_rows,
        )
        wrapper.has_effects = reading.has_effects
        made = self._shared(region, wrapper, argument)
        pairs = zip(symbols(made[1]), wrapper.places, strict=True)
        if self._start.lost_width and any(y.shape[1] for y, place in pairs if place == 0):
            raise Inexact(f"{node.operation.name!r} needs to know the width as it is traced.")
        return made

    def _unpadded(self, region: Region, reading: Reading) -> Made:
        if reading.is_fixed or (self._start.lost_width and not reading.outputs):
            raise Inexact(f"A call takes only one width, and {reading.finding}.")
        old, finding = region.nodes[0].operation, reading.finding
        if len(region.nodes) == 1 and kinds.is_users(old) and reading.path[-1:] != (old,):
            finding += f", and {old.name!r} cannot be opened to repair that. {_OPENING}"
        self.findings.append(finding)
        self._has_moved = True
        try:
            return self._without_padding(region, reading.takes_mask)
        except Inexact as error:
            raise Inexact(f"It needs `Unpadded`, because {finding}. {error}") from error

    def _without_padding(self, region: Region, with_masks: bool) -> Made:
        inner, argument = self._inner(region, with_masks)
        node = node_of(inner, (argument,), {})
        reading = read(call_of([node], node.outputs), training=(True,), steps=False)
        refuse_borrowing(reading, self._original)
        if has_more_rows(reading):
            raise Inexact("It compares rows, which `Unpadded` keeps apart. Pool the steps first.")
        # The wrapper would refuse this only in the first step of training.
        norms = (
            x for x in region.call.operations if isinstance(x, keras.layers.BatchNormalization)
        )
        updated = [path for each in reading.effects for path in each.updated]
        for name in updated or [x.name for x in norms if x.trainable]:
            raise Inexact(
                f"In training it updates {name!r}, which `Unpadded` cannot do. Freeze that layer, "
                "or build the model from `kv.layers`."
            )
        return self._shared(region, layers.Unpadded(inner), argument)

    def _inner(self, region: Region, with_masks: bool) -> tuple[keras.Layer, Nest]:
        """A copy of a region as one layer, and the argument that this takes."""
        inputs = [fresh(x, with_masks) for x in region.inputs]
        made: list[Made] = []

        def run(node: Node, values: dict[int, Any]) -> Nest:
            own = node.on(values)
            # Those are copied part by part.
            is_holder = isinstance(node.operation, _HOLDERS[: 2 if self._is_verbatim else 3])
            made.append((is_holder and self._replaced(own)) or self._copied(own, inputs[0]))
            return made[-1][1]

        before = self._is_verbatim
        self._is_verbatim |= self._start.keeps_holes
        outputs = replay(region.nodes, bind(region.inputs, inputs), region.outputs, run)
        self._is_verbatim = before
        if region.layer is not None:
            return made[0][0], region.nodes[0].args[0]
        outputs = one_or_all(outputs) if isinstance(outputs, list) else outputs
        own = [x.operation for x in region.nodes if type(x.operation) is not WithMask]
        named = next((x for x in own if isinstance(x, keras.Layer)), region.nodes[0].operation)
        name = f"{named.name.lstrip('_')}_call"  # TensorFlow refuses a scope that starts with `_`.
        model = containers.NestedFunctional(one_or_all(inputs), outputs, name)
        return model, one_or_all(region.inputs)

    def _shared(self, region: Region, wrapper: keras.Layer, argument: Nest) -> Made:
        """Calls a wrapper. A layer that is called twice in the same way keeps one wrapper."""
        if region.layer is not None:
            wrapper.name = region.layer.name
            wrapper = self._once(region.nodes[0], lambda: (wrapper, []))[0]
        with running(wrapper):
            return wrapper, wrapper(argument)

    def _copied(self, node: Node, beside: keras.KerasTensor | None = None) -> Made:
        """Calls the copy of an operation, whose weights, if it was given any, become layers.

        Those need an input, which is `beside` if the call has nothing but weights.
        """
        new, first = self._copy(node.operation, node.inputs), [*node.inputs, beside][0]

        def held(x: Any) -> Any:
            return self.copies.weight(x)(first) if isinstance(x, keras.Variable) else x

        args, kwargs = tree.map_structure(held, (node.args, node.kwargs))
        with running(new):
            outputs = new(*args, **kwargs)
        return new, marked(outputs, [2]) if isinstance(
            new, containers.NestedSequential
        ) else outputs

    def _copy(self, old: Any, given: list[keras.KerasTensor]) -> Any:
        if not isinstance(old, keras.Layer):
            with running(old):
                return type(old).from_config(old.get_config())
        if self._is_verbatim:
            return self.copies.layer(old, keep_class=not holes.has_equal_namesake(old))
        if self._start.keeps_holes and kinds.is_stock(old) and getattr(old, "mask_zero", False):
            return self.copies.layer(old, mask_zero=False)
        keeps_vectors = self._start.merges_masks and getattr(old, "mask_zero", False)
        keeps_vectors = keeps_vectors and not any(x.ragged or mask_rank(x) for x in given)
        new = self.copies.layer(old, keep_class=keeps_vectors or is_channels_first(old))
        makes_ids = kinds.takes(old) == "text" and old.get_config()["output_mode"] == "int"
        if makes_ids and not self._start.own_source:
            ids = layers.SequenceMask(infer_from=0)  # That id is reserved for padding.
            return containers.NestedSequential([new, ids], name=old.name)
        return new

    def _inside(self, make: Callable[[], Made]) -> Made | None:
        self._depth, before = self._depth + 1, len(self.findings)
        try:
            return make()
        except _EndsUnplaced:
            del self.findings[before:]
            return None
        finally:
            self._depth -= 1

    def _opened(self, node: Node) -> Made | None:
        """A nested model in the place of a user's layer, if that allows it."""
        old, given = node.operation, node.inputs
        if not self._may_open or _masks_by_value(node) or (graph := opened(node)) is None:
            return None

        def make() -> tuple[keras.Layer, list[int]]:
            inputs = list(map(fresh, given))
            outputs = self.graph(graph, inputs)
            model = containers.NestedFunctional(one_or_all(inputs), outputs, old.name)
            return self.copies.container(old, model), list(map(mask_rank, symbols(outputs)))

        def call() -> Made:
            new, ranks = self._once(node, make)
            with running(new):
                return new, marked(new(one_or_all(given)), ranks)

        return self._inside(call)

    def _nested(self, node: Node) -> Made:
        old, x = node.operation, node.args[0] if node.args else node.kwargs["inputs"]

        def make() -> tuple[keras.Layer, list[int]]:
            inputs = all_fresh(x)
            if isinstance(old, keras.Sequential):
                copies, outputs = self.chain(old.layers, inputs)
                first = [] if tree.is_nested(x) else [fresh(x, False)]
                new = containers.NestedSequential([*first, *copies], name=old.name)
            else:
                by_name = isinstance(x, dict) and not isinstance(old.input, dict)
                given = [inputs[each.name] for each in old.inputs] if by_name else inputs
                outputs = self.graph(graph_of(old), given)
                outputs = one_or_all(outputs) if isinstance(outputs, list | tuple) else outputs
                new = containers.NestedFunctional(inputs, outputs, old.name)
            return self.copies.container(old, new), list(map(mask_rank, symbols(outputs)))

        new, ranks = self._once(node._replace(args=(x,), kwargs={}), make)
        flags = {key: value for key, value in node.kwargs.items() if key == "training"}
        with running(new):
            return new, marked(new(x, **flags), ranks)

    def _time_distributed(self, node: Node) -> Made:
        old, x = node.operation, node.inputs[0]

        def make() -> tuple[keras.Layer, list[int]]:
            step = keras.Input(x.shape[2:], dtype=x.dtype)
            if mask_rank(x) == 3:  # Its layer gets the inner sequences.
                with_symbolic_mask(step, 2)
            config = {**old.get_config(), "layer": self.chain([old.layer], step)[0][0]}
            return self.copies.container(old, layers.TimeDistributed(**config)), []

        new = self._once(node._replace(args=(x,), kwargs={}), make)[0]
        with running(new):
            return new, new(*node.args, **node.kwargs)

    def _once(
        self, node: Node, make: Callable[[], tuple[keras.Layer, list[int]]]
    ) -> tuple[keras.Layer, list[int]]:
        """One replacement for all calls of a layer that are alike, with its outputs' mask ranks."""
        given = tree.flatten((node.args, node.kwargs))
        forms = [(x.shape[1:], x.dtype, mask_rank(x)) if symbols(x) else x for x in given]
        key = id(node.operation), str(forms)
        if key not in self._replacements:
            earlier = sum(other[0] == key[0] for other in self._replacements)
            new, ranks = make()
            new.name = f"{new.name}_{earlier}" if earlier else new.name
            self._replacements[key] = node.operation, new, ranks  # Holding it keeps its id unique.
        return self._replacements[key][1:]


_HOLDERS = keras.Sequential, keras.Function, keras.layers.TimeDistributed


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


def _keeps_places(node: Node) -> bool:
    return not kinds.runs_along_time(node.operation) or kinds.keeps_steps(node)


def _keeps_mask(old: Any, reading: Reading) -> bool:
    """Whether a step-wise layer needs no wrapper."""
    if (
        not isinstance(old, keras.Layer)
        or not old.supports_masking
        or reading.padding != "anything"
    ):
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
