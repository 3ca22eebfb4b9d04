"""The masks that a model takes or makes for the stream's own steps."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
from keras import ops

from keras_varlen._analysis.graph import is_container
from keras_varlen._analysis.kinds import padding_values, stock_name
from keras_varlen._analysis.likeness import form
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._inputs.signature import ModelInput
from keras_varlen._keras import author, get_mask, operations_in, set_mask
from keras_varlen._reading import Call, Spec
from keras_varlen._reading.nodes import Node, call_of, inputs_of, mask_rank, symbols
from keras_varlen._reading.stand_ins import by_name
from keras_varlen._tools.convert.parts import MaskInput
from keras_varlen._tools.stream.attention_plan import sliding_window
from keras_varlen._tools.stream.sites import HEADED
from keras_varlen.layers._base import with_mask

GRAPHS = keras.Function, keras.Sequential
_KEEP_ZEROS = "Cast", "Copy", "ExpandDims", "Multiply"


def mask_parameters(operation: Any) -> list[str]:
    """The parameters through which a user's code may take masks."""
    if not is_container(operation) or isinstance(operation, (*GRAPHS, *HEADED)):
        return []
    code = operation.function if isinstance(operation, keras.layers.Lambda) else operation.call
    return [name for name in inspect.signature(code).parameters if name.endswith("mask")]


def filled_in(node: Node) -> dict[str, Nest]:
    """Each keyword in which Keras would hand a user's code a mask, with the argument it is of."""
    operation, args, kwargs, _ = node
    if not (parameters := mask_parameters(operation)):
        return {}
    named = by_name(operation.call, args, kwargs)
    data = {name: x for name, x in named.items() if symbols(x) and not name.endswith("mask")}
    found = {"mask" if len(data) == 1 else f"{name}_mask": x for name, x in data.items()}
    return {k: x for k, x in found.items() if k in parameters and (k in kwargs or k not in named)}


def is_step_mask(x: Any) -> bool:
    return isinstance(x, keras.KerasTensor) and x.ndim == 2 and x.dtype == "bool"


@contextlib.contextmanager
def hidden(nest: Nest) -> Iterator[None]:
    """Within this, these symbols carry no masks."""
    masks = [(x, get_mask(x)) for x in symbols(nest)]
    with_mask(symbols(nest), None)
    yield
    for x, mask in masks:
        set_mask(x, mask)


class OwnMasks:
    """Those masks, and all that operations make of them alone.

    A stream skips masked steps, so at the steps that it keeps, such a mask is 1.
    """

    def __init__(self) -> None:
        self._makers: dict[int, list[Node]] = {}  # The calls that lead to each from a mask
        self.compared: set[int] = set()  # Those that come from testing an input for a value
        self._zeroed: set[int] = set()  # All that is zero at masked steps
        self._padding_values: dict[int, list[Any]] = {}

    def __contains__(self, x: keras.KerasTensor) -> bool:
        return id(x) in self._makers

    def add(self, mask: keras.KerasTensor) -> None:
        self._makers[id(mask)] = []
        self._zeroed.add(id(mask))

    def add_input(self, x: keras.KerasTensor, each: ModelInput) -> None:
        if each.is_mask:
            self.add(x)
        elif x.ndim == 2:
            self._padding_values[id(x)] = [each.padding_value]

    def add_call(self, node: Node) -> None:
        operation, given = node.operation, node.inputs
        if isinstance(operation, MaskInput):
            self.add(node.outputs[0])
        if isinstance(operation, keras.Layer):
            return
        if stock_name(operation) in _KEEP_ZEROS and not self._zeroed.isdisjoint(map(id, given)):
            self._zeroed.add(id(node.outputs))
        if all(x in self for x in given):
            self._makers |= {id(y): self._with_makers(node) for y in symbols(node.outputs)}
        elif padding_values(operation, node.args) == self._padding_values.get(id(given[0])):
            self.add(node.outputs)
            self.compared.add(id(node.outputs))

    def may_read_holes(self, node: Node) -> bool:
        """Whether a call that looks back may, in the model, read or count a masked step."""
        operation, given = node.operation, node.inputs
        if stock_name(operation) == "Cumsum":
            return id(given[0]) not in self._zeroed
        if author(operation) != "keras" or not isinstance(operation, (keras.layers.RNN, *HEADED)):
            return author(operation) != "keras_varlen"
        is_told = symbols(node.kwargs.get("mask")) or any(x in self for x in given)
        is_masked = is_told or all(mask_rank(x) for x in given if x.ndim > 2)
        return not is_masked or bool(sliding_window(operation))

    def _with_makers(self, node: Node) -> list[Node]:
        makers = {id(each): each for x in node.inputs for each in self._makers.get(id(x), [])}
        return [*makers.values(), node]

    def split(self, node: Node) -> tuple[list[keras.KerasTensor], list[keras.KerasTensor]]:
        """A call's other inputs, and the masks from which the rest are made.

        For a call on masks alone, such as one that counts positions, they are its data.
        """
        inputs = inputs_of(self._with_makers(node))
        others = [x for x in inputs if x not in self]
        return (others, [x for x in inputs if x in self]) if others else (inputs, [])

    def likeness(self, node: Node) -> Any:
        """Calls for which this and their specs are equal make the same program in `left_out`."""
        nodes = self._with_makers(node)
        parts = [part for each in nodes for part in operations_in(each.operation)]
        return form([nodes, parts, self.split(node), list(map(mask_rank, inputs_of(nodes)))])

    def left_out(self, node: Node, spec_of: Callable[[Any], Spec]) -> Call:
        """The call as a function of its other inputs, which makes those masks at any width."""
        nodes, (data, masks) = self._with_makers(node), self.split(node)
        whole, specs = call_of(nodes, node.outputs), list(map(spec_of, data))
        timed = [x for x, spec in zip(data, specs, strict=True) if spec.axes]
        # A layer that takes the mask of its memory may expect one for each of its inputs.
        attaches = any(spec.mask_rank for spec in specs) and is_container(node.operation)

        def function(tensors: list[Tensor], training: bool) -> Nest:
            values = dict(zip(map(id, data), tensors, strict=True))
            sizes = ops.shape(values[id(timed[0])])[:2]
            for x in (x for x in timed if attaches and mask_rank(x)):
                set_mask(values[id(x)], ops.ones(sizes, "bool"))
            # A trace would fold a small constant into its results, and so differ from a wide one.
            ones = ops.broadcast_to(ops.arange(sizes[1]) >= 0, sizes) if masks else None
            values |= {id(x): ops.cast(ones, x.dtype) for x in masks}
            return whole.function([values[id(x)] for x in inputs_of(nodes)], training)

        return replace(whole, function=function, specs=specs)
