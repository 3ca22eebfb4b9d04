"""Calls that `kv.convert` reads and wraps as one.

After a transpose, or in the scores of attention, no mask can describe a tensor. So the calls that
follow join the region, until all that it gives has its rows on axis 0 and its steps on axis 1.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import tree

from keras_varlen._analysis.graph import Composite, one_or_all
from keras_varlen._analysis.likeness import form
from keras_varlen._backend.types import Nest
from keras_varlen._keras import operations_in
from keras_varlen._reading import Call, Reading, read, read_wrapped
from keras_varlen._reading.nodes import Node, call_of, inputs_of, mask_rank, node_of, symbols
from keras_varlen._tools.convert.calls import Inexact
from keras_varlen._tools.convert.parts import WithMask


@dataclass
class Region:
    """`nodes` take the copy's symbols from outside, and the original's from each other."""

    nodes: list[Node] = field(default_factory=list)
    outputs: Nest = ()  # What the calls outside need

    @classmethod
    def of(cls, node: Node) -> "Region":
        return cls([node], node.outputs)

    def note(self, results: Nest, values: dict[int, Any]) -> None:
        Node(None, (), {}, self.outputs).note(results, values)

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

    @property
    def argument(self) -> Nest:
        """What its copy as one layer takes."""
        return one_or_all(self.inputs) if self.layer is None else self.nodes[0].args[0]

    @property
    def name(self) -> str:
        """For its wrapper: the name of its one layer, or else of its first and last calls."""
        operations = [node.operation for node in self.nodes]
        own = [each for each in operations if type(each) is not WithMask] or operations
        layers = [each.name for each in own if isinstance(each, keras.Layer)]
        if len(layers) == 1:
            return layers[0]
        first = own[0].name.lstrip("_")  # TensorFlow refuses a scope that starts with `_`.
        return f"masked_{first}" if len(own) == 1 else f"{first}_to_{own[-1].name}"


class Readings:
    """Reads regions. Those of one `form`, as in a stack of blocks, are read once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Reading, list[Any]]] = {}

    def is_placed(self, region: Region) -> bool:
        """Whether a mask can describe each output."""
        levels = max(map(mask_rank, region.inputs))
        if any(None in y.shape[max(levels, 2) :] for y in symbols(region.outputs)):
            return False
        # A long region is asked after each call, so it is read whole only once it is placed.
        found = self.of(region, only_places=len(region.nodes) > 1)
        return all(each.place != "elsewhere" for each in found.outputs)

    def of(self, region: Region, only_places: bool = False) -> Reading:
        call = region.call
        key = only_places, form([region.nodes, region.outputs]), tuple(call.specs)
        operations = [each for owner in call.owners for each in operations_in(owner)]
        if key not in self._known:
            reading = read(call, training=(False,)) if only_places else _for_wrapper(call)
            self._known[key] = reading, operations
        found, theirs = self._known[key]
        own = dict(zip(map(id, theirs), operations, strict=True))
        return replace(found, path=tuple(own.get(id(each), each) for each in found.path))


def _for_wrapper(call: Call) -> Reading:
    if not any(spec.is_mask for spec in call.specs):
        return read_wrapped(call, parts=True)
    # The call is told of the padding as in the original, and needs no Keras mask.
    specs = [spec._replace(mask_rank=0) for spec in call.specs]
    parts = sum(bool(spec.axes) and not spec.is_mask for spec in specs) > 1
    return replace(read_wrapped(replace(call, specs=specs), parts), takes_mask=False)


def refuse_what_needs_the_batch(region: Region, copy: keras.Layer, original: keras.Model) -> None:
    """Raises unless the copy of a region can run in `Unpadded`, which splits the batch up."""
    call = Region.of(node_of(copy, (region.argument,), {})).call
    reading = read(call, training=(True,), steps=False)
    refuse_borrowing(reading, original)
    if has_more_rows(reading):
        raise Inexact("It compares rows, which `Unpadded` keeps apart. Pool the steps first.")
    # The wrapper would refuse this only in the first step of training.
    norms = (x for x in region.call.operations if isinstance(x, keras.layers.BatchNormalization))
    updated = [path for each in reading.effects for path in each.updated]
    for name in updated or [x.name for x in norms if x.trainable]:
        raise Inexact(
            f"In training it updates {name!r}, which `Unpadded` cannot do. Freeze that layer, "
            "or build the model from `kv.layers`."
        )


def refuse_borrowing(reading: Reading, original: keras.Model) -> None:
    """A weight that a call reaches through a closure or a global would stay the original's."""
    theirs = set(map(id, original.weights))
    for variable in (v for each in reading.effects for v in each.borrowed if id(v) in theirs):
        raise Inexact(
            f"Its copy would read the original's weight {variable.path!r}, through a function such "
            "as that of a `Lambda`. Use a layer that has the weight's owner as an attribute."
        )


def has_more_rows(reading: Reading) -> bool:
    """Whether, in a reading at one width, an output is not one entry of one size for each row."""
    return any(each.place is not None for each in reading.outputs)
