"""Reads a model as a flat list of steps, and finds what in it looks ahead."""

import functools
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._backend.types import Nest
from keras_varlen._convert.entries import policy_for
from keras_varlen._convert.rules import takes_last_step
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._feeding.signature import ModelInput, ModelSignature
from keras_varlen._graph.graph import Graph, graph_of, is_container, needed_calls
from keras_varlen._graph.kinds import skipped_keywords
from keras_varlen._graph.opening import opened
from keras_varlen._host.signature import Axes
from keras_varlen._keras import get_mask
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._reading import declared
from keras_varlen._reading.nodes import Node, node_of, symbols
from keras_varlen._stream import steps
from keras_varlen._stream.choice import Chooser, Kind, attends, refuse
from keras_varlen._stream.masks import OwnMasks
from keras_varlen._stream.placed import Placed
from keras_varlen._stream.survey import Unstreamable, survey
from keras_varlen.layers._base import with_symbolic_mask


class Instruction(NamedTuple):
    step: steps.Step
    args: Any  # With `KerasTensor`s, which stand for values by their `id`
    kwargs: dict[str, Any]
    mask: Nest = None  # Any masks that the model computes itself
    takes_lengths: bool = False  # Whether the call is given the lengths, which override any mask

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return symbols((self.args, self.kwargs, self.mask))

    @property
    def outputs(self) -> Nest:
        return self.step.outputs


class Program:
    """A model as a flat list of calls, each with the `Step` that runs it on a chunk.

    `inputs` stand for the signature's. From those that are not on the stream's axis, `fixed`
    computes all that stays the same from step to step. `instructions`, in order, then compute
    `outputs`. Nested models are unfolded, and calls that no output needs are dropped. For example:

        the model's layers                     its instructions' steps
        SequenceMask()                         Entry
        Sequential([causal Conv1D(8, 3),       Sliding, which remembers 2 steps
                    Dense(8)])                 Step
        LSTM(4)                                Recurrent, which remembers its state and last output
        Dense(2)                               Summary, since its input has no time axis
    """

    def __init__(self, model_inputs: ModelInputs, signature: ModelSignature, axis: Axes) -> None:
        model, specs = model_inputs.model, model_inputs.specs
        self._lengths = keras.KerasTensor(specs[0].shape[:1], "int32")
        self.axis = axis
        self.fixed: list[Node] = []
        self.instructions: list[Instruction] = []
        self.sequences: dict[int, keras.KerasTensor] = {}
        self._constants: dict[int, keras.KerasTensor] = {}  # Known before the first step
        self._masks, self._chooser = OwnMasks(), Chooser(self.sequences)
        self.inputs = [self._input(each, model_inputs, signature) for each in signature.inputs]
        self._clocks = dict.fromkeys(self.sequences, steps.Clock())
        # Keras' own arithmetic on masks need not stream, so a refusal waits until an
        # output depends on it.
        self._refusals: dict[int, tuple[keras.KerasTensor, ValueError]] = {}
        inputs = tree.pack_sequence_as(signature.structure, self.inputs)
        kwargs = {"valid_length": self._lengths} if signature.keyword else {}
        with quiet_about_masks():
            self.outputs = self._apply(model, inputs, **kwargs)
        if refusal := self._refusal(self.outputs):
            raise refusal
        if any(y is self._lengths for y in symbols(self.outputs)):
            raise refuse(model, "returns the lengths of whole rows")
        self.instructions = needed_calls(self.instructions, self.outputs)
        self.fixed = needed_calls(self.fixed, [self.outputs, [i.inputs for i in self.instructions]])

    def _input(
        self, each: ModelInput, model_inputs: ModelInputs, signature: ModelSignature
    ) -> keras.KerasTensor:
        if each.axes == self.axis and each.is_length and not each.is_mask:
            return self._lengths
        spec = model_inputs.specs[each.index]
        is_free = each.axes and not model_inputs.declares_sizes and spec.ndim > 1
        shape = (spec.shape[0], None, *spec.shape[2:]) if is_free else spec.shape
        x = keras.KerasTensor(shape, spec.dtype)
        if each.axes == self.axis:
            self.sequences[id(x)] = x
            self._masks.add_input(x, each)
            return x
        self._constants[id(x)] = x
        if each in signature.sequences and signature.attaches_mask(each):
            with_symbolic_mask(x, len(each.axes) + 1)
        return x

    def sized(self, max_length: int | None) -> list[Instruction]:
        """The instructions, for rows of at most so many steps."""

        def sized(step: steps.Step) -> steps.Step:
            try:
                return step.sized(max_length)
            except Unstreamable as error:
                raise refuse(step.operation, str(error)) from error.__cause__

        return [each._replace(step=sized(each.step)) for each in self.instructions]

    def _enter(self, layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Nest:
        """Follows the calls inside a model or a user's layer. Gives None if they cannot be seen."""
        if isinstance(layer, keras.Sequential):
            return functools.reduce(lambda x, inner: self._apply(inner, x), layer.layers, args[0])
        node = node_of(layer, args, {k: v for k, v in kwargs.items() if k != "mask"})
        graph: Graph | None
        if isinstance(layer, keras.Function):
            graph, node = graph_of(layer), node._replace(args=args[:1], kwargs={})
        elif not self._may_open(node) or (graph := opened(self._free(node), True)) is None:
            return None
        values = dict(zip(map(id, graph.inputs), node.inputs, strict=True))
        for each in graph.nodes:
            own = {"mask": each.kwargs["mask"]} if "mask" in each.kwargs else {}
            each = each._replace(kwargs=each.without_attached_masks().kwargs | own)
            operation, own_args, own_kwargs, _ = each.on(values)
            each.note(self._apply(operation, *own_args, **own_kwargs), values)
        outputs = tree.map_structure(lambda y: values[id(y)], graph.outputs)
        if isinstance(layer, keras.Function):
            return outputs
        for y in symbols(outputs):
            if (refusal := self._refusal(y)) and not self._refusal(node.inputs):
                self._refusals[id(y)] = y, ValueError(f"{refusal} It is inside {layer.name!r}.")
        return outputs

    def _free(self, node: Node) -> Node:
        """The call at any width, so that its graph freezes no positions."""
        timed = (x for x in node.inputs if id(x) in self.sequences)
        shapes = ((x, (x.shape[0], None, *x.shape[2:])) for x in timed)
        return node.on({id(x): keras.KerasTensor(shape, x.dtype) for x, shape in shapes})

    def _may_open(self, node: Node) -> bool:
        if isinstance(node.operation, keras.Model):
            return True
        if attends(node.operation):  # Its graph would lack what it does with a memory's mask.
            return all(id(x) in self.sequences and x not in self._masks for x in node.inputs)
        # A layer that streams as a whole is not opened, since that would freeze its own weights.
        return not self._chooser.has_short_reach(node)

    def _apply(self, operation: Any, /, *args: Any, **kwargs: Any) -> Nest:
        given = symbols((args, kwargs))
        if any(id(x) in self.sequences or id(x) in self._refusals for x in given):
            if isinstance(operation, layers.SkipPadding):  # A chunk has little padding to skip.
                if (lengths := kwargs.get("valid_length")) is not None:
                    args = self._apply(layers.SequenceMask(), args[0], lengths), *args[1:]
                return self._apply(operation.layer, *args, **skipped_keywords(kwargs))
            if takes_last_step(node_of(operation, args, kwargs)):
                return self._apply(layers.SequenceLast(dtype=policy_for(args[0])), args[0])
            is_wrapper = (
                isinstance(operation, layers.KeepMask) and declared(operation) != "stepwise"
            )
            if is_wrapper and (
                attends(operation)
                or not self._chooser.read(node_of(operation.layer, args, {})).is_stepwise
            ):
                return self._apply(operation.layer, *args)
            may_open = is_container(operation) and declared(operation) is None
            if may_open and (outputs := self._enter(operation, args, kwargs)) is not None:
                return outputs
        outputs = operation(*args, **kwargs)
        # A layer may return its input, but each value needs a symbol of its own.
        outputs = tree.map_structure(lambda y: _own_symbol(y, given), outputs)
        node = Node(operation, args, kwargs, outputs)
        if all(id(x) in self._constants for x in given):
            self.fixed.append(node)
            self._constants.update({id(y): y for y in symbols(outputs)})
            return outputs
        self._masks.add_call(node)
        try:
            self._record(*node)
        except ValueError as refusal:
            self._refusals.update({id(y): (y, refusal) for y in symbols(outputs)})
        return outputs

    def _record(self, operation: Any, args: Any, kwargs: dict[str, Any], outputs: Nest) -> None:
        takes_lengths = any(x is self._lengths for x in symbols((args, kwargs)))
        told = (x for x in symbols(kwargs.get("mask")) if id(x) not in self._constants)
        mask: Nest = None if takes_lengths else next(told, None)
        if self._refusal(mask) and any(get_mask(x) is not None for x in symbols(args)):
            mask = None  # Keras passed it along, and the stream does that itself.
        kwargs = {
            key: value
            for key, value in kwargs.items()
            if key not in ("mask", "training") and value is not self._lengths
        }
        if isinstance(operation, layers.SequenceMask | layers.Pad | layers.SequenceLast):
            args = [x for x in symbols((args, kwargs)) if x is not self._lengths]
            kwargs = {}
        kind, args, kwargs, mask = self._kind(Node(operation, args, kwargs, outputs), mask)
        timed = [x for x in symbols((args, kwargs)) if id(x) in self.sequences]
        if kind is steps.Recurrent:
            given_state = kwargs.get("initial_state", args[1] if len(args) > 1 else None)
            args, kwargs = args[:1], {**kwargs, "initial_state": given_state}
            if any(id(x) in self.sequences for x in symbols(kwargs)):
                raise refuse(operation, "takes a sequence as its initial state or constants")
            kind = steps.Recurrent if given_state is None else steps.Started
        step = kind(operation, outputs)
        clock = step.clock(self._one_clock(operation, [*timed, *symbols(mask)], takes_lengths))
        self._clocks.update({id(y): clock for y in step.sequences()})
        self.sequences.update({id(y): y for y in step.sequences()})
        self.instructions.append(Instruction(step, args, kwargs, mask, takes_lengths))

    def _kind(self, node: Node, mask: Nest) -> tuple[Kind, Any, dict[str, Any], Nest]:
        """The step for a call, with the arguments, keywords and masks that it is to get."""
        operation, (data, masks) = node.operation, self._masks.split(node)
        if refusal := self._refusal((data if attends(operation) else node.inputs, mask, masks)):
            raise refusal
        if any(x is self._lengths for x in data):
            raise refuse(operation, "computes with the lengths of whole rows")
        if isinstance(operation, layers.Unpadded):
            raise refuse(operation, "runs on whole rows")
        timed = [x for x in node.inputs if id(x) in self.sequences or x in self._masks]
        constants = [x for x in node.inputs if id(x) in self._constants]
        if (timed or attends(operation)) and len(timed) + len(constants) < len(node.inputs):
            raise refuse(operation, "gives every step a value that describes the whole row")
        if not attends(operation):
            kind = self._chooser.kind(node_of(*node[:3]), timed, constants)
            if kind is not None:
                return kind, node.args, node.kwargs, mask
        call = self._masks.left_out(node, self._chooser.spec)
        try:
            kind = functools.partial(Placed, call=call, survey=survey(call))
        except Unstreamable as error:
            raise refuse(operation, str(error)) from None
        return kind, data, {}, [mask, masks]

    def _one_clock(self, operation: Any, given: list[Any], takes_lengths: bool) -> steps.Clock:
        clocks = {self._clocks[id(x)] for x in given if id(x) in self._clocks}
        if takes_lengths or not clocks:
            clocks.add(steps.Clock())
        if len(clocks) > 1:
            problem = "combines sequences or lengths whose steps come in different chunks"
            raise refuse(operation, f"{problem}. Give them equal strides and padding='causal'")
        return clocks.pop()

    def _refusal(self, nest: Nest) -> ValueError | None:
        found = (self._refusals[id(x)][1] for x in symbols(nest) if id(x) in self._refusals)
        return next(found, None)


def _own_symbol(y: Any, given: list[keras.KerasTensor]) -> Any:
    return keras.KerasTensor(y.shape, y.dtype) if any(y is x for x in given) else y
