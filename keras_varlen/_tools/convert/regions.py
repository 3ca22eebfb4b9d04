"""Calls that `kv.convert` reads and wraps as one.

After a transpose, or in the scores of attention, no mask can describe a tensor. So the calls that
follow join the region, until all that it gives has its rows on axis 0 and its steps on axis 1.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import tree

from keras_varlen._analysis.graph import Composite
from keras_varlen._analysis.likeness import form
from keras_varlen._backend.types import Nest
from keras_varlen._keras import operations_in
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
        is_composite = isinstance(node.operation, Composite)
        nodes = [*self.nodes, *(node.operation.calls(node) if is_composite else [node])]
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
    """Reads regions. Those of one `form`, as in a stack of blocks, are read once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Reading, list[Any]]] = {}

    def of(self, region: Region) -> Reading:
        return self._once(region, _for_wrapper)

    def is_placed(self, region: Region) -> bool:
        """Whether a mask can describe each output."""
        levels = max(map(mask_rank, region.inputs))
        if any(None in y.shape[max(levels, 2) :] for y in symbols(region.outputs)):
            return False
        # A long region is asked after each call, so it is read whole only once it is placed.
        found = self._once(region, _for_inference if len(region.nodes) > 1 else _for_wrapper)
        return all(each.place != "elsewhere" for each in found.outputs)

    def _once(self, region: Region, reader: Callable[[Call], Reading]) -> Reading:
        call = region.call
        key = reader, form([region.nodes, region.outputs]), tuple(call.specs)
        operations = [each for owner in call.owners for each in operations_in(owner)]
        if key not in self._known:
            self._known[key] = reader(call), operations
        found, theirs = self._known[key]
        own = dict(zip(map(id, theirs), operations, strict=True))
        return replace(found, path=tuple(own.get(id(each), each) for each in found.path))


def _for_inference(call: Call) -> Reading:
    return read(call, training=(False,))


def _for_wrapper(call: Call) -> Reading:
    if not any(spec.is_mask for spec in call.specs):
        return read_wrapped(call, parts=True)
    # The call is told of the padding as in the original, and needs no Keras mask.
    specs = [spec._replace(mask_rank=0) for spec in call.specs]
    parts = sum(bool(spec.axes) and not spec.is_mask for spec in specs) > 1
    return replace(read_wrapped(replace(call, specs=specs), parts), takes_mask=False)
