"""Calls that `kv.convert` reads and wraps as one.

After a transpose, or in the scores of attention, no mask can describe a tensor. So the calls that
follow join the region, until all that it gives has its rows on axis 0 and its steps on axis 1.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._graph import kinds
from keras_varlen._graph.graph import is_container
from keras_varlen._keras import sublayers
from keras_varlen._reading import Call, Reading, read, read_wrapped
from keras_varlen._reading.nodes import Node, call_of, inputs_of, mask_rank, symbols


@dataclass
class Region:
    """`nodes` take the copy's symbols from outside, and the original's from each other."""

    nodes: list[Node] = field(default_factory=list)
    outputs: Nest = ()  # What the calls outside need

    def feeds(self, node: Node) -> bool:
        made = {id(y) for each in self.nodes for y in symbols(each.outputs)}
        return any(id(x) in made for x in node.inputs)

    def with_call(self, node: Node, needed: set[int]) -> "Region":
        nodes = [*self.nodes, node]
        live = [y for each in nodes for y in symbols(each.outputs) if id(y) in needed]
        is_last = list(map(id, live)) == list(map(id, symbols(node.outputs)))
        return Region(nodes, node.outputs if is_last else live)

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return inputs_of(self.nodes)

    @property
    def call(self) -> Call:
        return call_of(self.nodes, self.outputs)

    @property
    def layer(self) -> Any:
        """Its one layer, if that takes all its tensors in one argument, and nothing else."""
        operation, args, kwargs, outputs = self.nodes[0]
        is_plain = len(args) == 1 and not kwargs and len(symbols(args)) == len(tree.flatten(args))
        is_whole = len(self.nodes) == 1 and outputs is self.outputs
        return operation if is_plain and is_whole and isinstance(operation, keras.Layer) else None


class Readings:
    """Reads regions. Stock calls that are alike, as in a stack of blocks, are read once."""

    def __init__(self) -> None:
        self._known: dict[str, Reading] = {}
        self._last: tuple[Region, Reading] | None = None  # Each is asked about more than once.

    def of(self, region: Region) -> Reading:
        if self._last is None or self._last[0] is not region:
            self._last = region, self._read(region)
        return self._last[1]

    def _read(self, region: Region) -> Reading:
        call, key = region.call, _key(region)
        if any(spec.is_mask for spec in call.specs):
            # The call is told of the padding as in the original, and needs no Keras mask.
            specs = [spec._replace(mask_rank=0) for spec in call.specs]
            parts = sum(bool(spec.axes) and not spec.is_mask for spec in specs) > 1
            return replace(read_wrapped(replace(call, specs=specs), parts), takes_mask=False)
        if key is None:
            return read_wrapped(call, parts=True)
        if key not in self._known:
            self._known[key] = read_wrapped(call, parts=True)
        found = self._known[key]
        return replace(found, path=tuple(call.owners[: bool(found.path)]))

    def is_placed(self, region: Region) -> bool:
        """Whether a mask can describe each output."""
        levels = max(map(mask_rank, region.inputs))
        if any(None in y.shape[max(levels, 2) :] for y in symbols(region.outputs)):
            return False
        # A long region is asked after each call, so it is read whole only once it is placed.
        quick = read(region.call, training=(False,)) if len(region.nodes) > 1 else self.of(region)
        return all(each.place != "elsewhere" for each in quick.outputs)


def _key(region: Region) -> str | None:
    (operation, args, kwargs, outputs), *others = region.nodes
    is_layer = isinstance(operation, keras.Layer)
    if others or not kinds.is_stock(operation) or is_container(operation):
        return None
    if (is_layer and len(sublayers(operation)) > 1) or outputs is not region.outputs:
        return None
    numbers = {id(x): f"input {index}" for index, x in enumerate(region.inputs)}
    given = [numbers.get(id(x), x) for x in tree.flatten((args, kwargs))]
    if any(hasattr(x, "shape") for x in given):
        return None
    options = {k: v for k, v in operation.get_config().items() if k != "name"}
    function = id(getattr(operation, "activation", None))
    form = given, list(kwargs), tree.is_nested(outputs), region.call.specs
    return repr((type(operation), options, function, form))
