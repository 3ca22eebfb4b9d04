"""Reads a model as a flat list of steps, and finds what in it looks ahead."""

import functools
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis.graph import Graph, graph_of, is_container, needed_calls
from keras_varlen._analysis.kinds import has_own_mask, skipped_keywords
from keras_varlen._analysis.opening import opened
from keras_varlen._backend.types import Nest
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.signature import ModelInput, ModelSignature
from keras_varlen._keras import get_mask, set_mask, sublayers
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._reading import declared
from keras_varlen._reading.nodes import Node, bind, mask_rank, node_of, replay, symbols
from keras_varlen._tools.convert.entries import policy_for
from keras_varlen._tools.convert.rules import takes_last_step
from keras_varlen._tools.stream import steps
from keras_varlen._tools.stream.choice import Chooser, Kind, attends, refuse
from keras_varlen._tools.stream.masks import (
    GRAPHS,
    OwnMasks,
    filled_in,
    hidden,
    is_step_mask,
    mask_parameters,
)
from keras_varlen._tools.stream.placed import Placed
from keras_varlen._tools.stream.survey import Survey, Unstreamable, survey
from keras_varlen.layers._base import with_symbolic_mask

_MASKING = keras.Operation(name="mask")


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
        self._surveys: dict[Any, Survey] = {}  # Equal blocks share one.
        self._hands_masks = any(map(mask_parameters, sublayers(model)))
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
        node = node_of(layer, args, self._told(layer, kwargs)[0])
        graph: Graph | None
        if isinstance(layer, keras.Function):
            graph, node = graph_of(layer), node._replace(args=args[:1], kwargs={})
        elif not self._may_open(node) or (graph := opened(self._free(node), True)) is None:
            return None
        return replay(graph.nodes, bind(graph.inputs, node.inputs), graph.outputs, self._replayed)

    def _replayed(self, node: Node, values: dict[int, Any]) -> Nest:
        names = "mask", *mask_parameters(node.operation)
        own = {name: node.kwargs[name] for name in names if name in node.kwargs}
        node = node._replace(kwargs=node.without_attached_masks().kwargs | own)
        operation, args, kwargs, _ = node.on(values)
        return self._apply(operation, *args, **kwargs)

    def _free(self, node: Node) -> Node:
        """The call at any width, so that its graph freezes no positions."""
        timed = (x for x in node.inputs if id(x) in self.sequences)
        shapes = ((x, (x.shape[0], None, *x.shape[2:])) for x in timed)
        return node.on({id(x): keras.KerasTensor(shape, x.dtype) for x, shape in shapes})

    def _may_open(self, node: Node) -> bool:
        if isinstance(node.operation, keras.Model):
            return True
        if attends(node.operation):  # Its graph would lack what it does with a memory's mask.
            data = symbols((node.args, {k: v for k, v in node.kwargs.items() if k != "mask"}))
            return all(id(x) in self.sequences and x not in self._masks for x in data)
        if any(x in self._masks for x in node.inputs):
            return True
        return not self._chooser.has_short_reach(node)  # Opening it would gain nothing.

    def _apply(self, operation: Any, /, *args: Any, **kwargs: Any) -> Nest:
        given = symbols((args, kwargs))
        if not any(id(x) in self.sequences or id(x) in self._refusals for x in given):
            return self._whole(operation, args, kwargs)
        if takes_last_step(node_of(operation, args, kwargs)):
            return self._apply(layers.SequenceLast(dtype=policy_for(args[0])), args[0])
        kwargs |= self._handed_masks(operation, args, kwargs)
        if (outputs := self._unfolded(operation, args, kwargs)) is None:
            return self._whole(operation, args, kwargs)
        if not isinstance(operation, keras.Sequential) and not self._refusal(given):
            outputs = self._mended(operation, args, kwargs, outputs)
        has_masks = has_own_mask(operation) or any(map(mask_rank, given))
        if has_masks and self._hands_masks and not isinstance(operation, GRAPHS):
            # Its parts may pass masks on otherwise than it does, and later code may ask for them.
            pairs = zip(symbols(outputs), symbols(operation(*args, **kwargs)), strict=True)
            for y, whole in pairs:
                set_mask(y, get_mask(whole))
        return outputs

    def _unfolded(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Nest:
        """The outputs of a call that streams as its parts do, or else None."""
        if isinstance(operation, layers.SkipPadding):  # A chunk has little padding to skip.
            x, theirs = args[0], skipped_keywords(kwargs)
            if (lengths := kwargs.get("valid_length")) is not None:
                x = self._apply(layers.SequenceMask(), x, lengths)
            if is_step_mask(mask := theirs.pop("mask", None)) and lengths is None:
                x, _ = self._masked(x, mask)
            return self._apply(operation.layer, x, *args[1:], **theirs)
        if isinstance(operation, layers.KeepMask):
            inner, hands_masks = operation.layer, getattr(operation, "hands_masks", True)
            if (hands_masks and any(map(mask_parameters, sublayers(inner)))) or (
                declared(operation) != "stepwise"
                and (attends(inner) or not self._chooser.read(node_of(inner, args, {})).is_stepwise)
            ):
                with hidden(() if hands_masks else args):
                    return self._apply(inner, *args)
        may_open = is_container(operation) and declared(operation) is None
        return self._enter(operation, args, kwargs) if may_open else None

    def _mended(self, operation: Any, args: Any, kwargs: dict[str, Any], outputs: Nest) -> Nest:
        """A call may stream though its parts do not, as with the scores of attention by hand."""
        if not self._refusal(outputs):
            return outputs
        has_pairs = any(y.shape[1:].count(None) > 1 for y, _ in self._refusals.values())
        if has_pairs and is_container(operation):
            whole = self._whole(operation, args, kwargs)
            if not self._refusal(whole):
                return whole
        if is_container(operation) and not isinstance(operation, GRAPHS):
            for y in (y for y in symbols(outputs) if id(y) in self._refusals):
                inside = ValueError(f"{self._refusal(y)} It is inside {operation.name!r}.")
                self._refusals[id(y)] = y, inside
        return outputs

    def _handed_masks(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Nest]:
        """The stream's own masks, where a whole call would hand a user's code those of Keras."""
        found = {}
        for name, nest in filled_in(operation, args, kwargs).items():
            masks = kwargs.get(name)
            masks = tree.map_structure(get_mask, nest) if masks is None else masks
            pairs = list(zip(tree.flatten(nest), tree.flatten(masks), strict=False))
            if symbols(masks) and all(
                mask is None or (id(x) in self.sequences and is_step_mask(mask))
                for x, mask in pairs
            ):
                own = [mask if mask is None else self._masked(x, mask)[1] for x, mask in pairs]
                found[name] = tree.pack_sequence_as(masks, own)
        return found

    def _masked(self, x: keras.KerasTensor, mask: keras.KerasTensor) -> Nest:
        """A sequence without the steps that `mask` lacks, and a symbol for all that it keeps."""
        y, own = keras.KerasTensor(x.shape, x.dtype), keras.KerasTensor(x.shape[:2], "bool")
        set_mask(y, own)
        self._masks.add(own)
        if refusal := self._refusal(x):
            self._refusals.update({id(each): (each, refusal) for each in (y, own)})
        else:  # A mask that does not stream is one that Keras passed along, as the stream does.
            told = mask if self._clocks.get(id(mask)) == self._clocks[id(x)] else None
            self._add(Instruction(steps.Masked(_MASKING, (y, own)), (x,), {}, told))
        return y, own

    def _told(self, operation: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], Nest]:
        """The keywords that a call is to get, and the mask of its steps if it was told one."""
        masks = symbols(kwargs.get("mask"))
        told = next((x for x in masks if id(x) not in self._constants), None)
        is_data = masks and not any(is_step_mask(x) and x not in self._masks for x in masks)
        if is_data and "mask" in mask_parameters(operation):
            return kwargs, None
        return {key: value for key, value in kwargs.items() if key != "mask"}, told

    def _whole(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Nest:
        given = symbols((args, kwargs))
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
        kwargs, mask = self._told(operation, kwargs)
        mask = None if takes_lengths else mask
        if self._refusal(mask) and any(get_mask(x) is not None for x in symbols(args)):
            mask = None  # Keras passed it along, and the stream does that itself.
        kwargs = {k: v for k, v in kwargs.items() if k != "training" and v is not self._lengths}
        if isinstance(operation, layers.SequenceMask | layers.Pad | layers.SequenceLast):
            args = [x for x in symbols((args, kwargs)) if x is not self._lengths]
            kwargs = {}
        kind, args, kwargs, mask = self._kind(Node(operation, args, kwargs, outputs), mask)
        if kind is steps.Recurrent:
            given_state = kwargs.get("initial_state", args[1] if len(args) > 1 else None)
            args, kwargs = args[:1], {**kwargs, "initial_state": given_state}
            for_rows = symbols([given_state, kwargs.get("constants")])
            if any(id(x) in self.sequences for x in for_rows):
                raise refuse(operation, "takes a sequence as its initial state or constants")
            if any(id(x) not in self.sequences for x in symbols(kwargs.get("resets"))):
                raise refuse(operation, "takes `resets` that do not come with its steps")
            kind = steps.Recurrent if given_state is None else steps.Started
        self._add(Instruction(kind(operation, outputs), args, kwargs, mask, takes_lengths))

    def _add(self, instruction: Instruction) -> None:
        step = instruction.step
        clocks = {self._clocks[id(x)] for x in instruction.inputs if id(x) in self._clocks}
        if instruction.takes_lengths or not clocks:
            clocks.add(steps.Clock())
        if len(clocks) > 1:
            problem = "combines sequences or lengths whose steps come in different chunks"
            raise refuse(step.operation, f"{problem}. Give them equal strides and padding='causal'")
        clock = step.clock(clocks.pop())
        self._clocks.update({id(y): clock for y in step.sequences()})
        self.sequences.update({id(y): y for y in step.sequences()})
        self.instructions.append(instruction)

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
        if not attends(operation) and not (masks and is_container(operation)):
            kind = self._chooser.kind(node_of(*node[:3]), timed, constants)
            if kind is not None:
                return kind, node.args, node.kwargs, mask
        call = self._masks.left_out(node, self._chooser.spec)
        if (key := (self._masks.likeness(node), repr(call.specs))) not in self._surveys:
            try:
                self._surveys[key] = survey(call)
            except Unstreamable as error:
                raise refuse(operation, str(error)) from None
        compares = not self._masks.compared.isdisjoint(map(id, masks))
        kind = functools.partial(Placed, call=call, survey=self._surveys[key], compares=compares)
        return kind, data, {}, [mask, masks]

    def _refusal(self, nest: Nest) -> ValueError | None:
        found = (self._refusals[id(x)][1] for x in symbols(nest) if id(x) in self._refusals)
        return next(found, None)


def _own_symbol(y: Any, given: list[keras.KerasTensor]) -> Any:
    return keras.KerasTensor(y.shape, y.dtype) if any(y is x for x in given) else y
