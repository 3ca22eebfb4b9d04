"""Reads a model as a flat list of steps, and finds what in it looks ahead."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen import layers
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._convert.parts import MaskInput
from keras_varlen._engine.recurrent.runners import cell_that_looks_ahead
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._feeding.signature import ModelSignature
from keras_varlen._graph.graph import Graph, graph_of, is_container, needed_calls
from keras_varlen._graph.kinds import padding_values, skipped_keywords
from keras_varlen._graph.opening import opened
from keras_varlen._host.signature import Axes
from keras_varlen._keras import get_mask, operations_in, set_mask
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._reading import Reading, Spec, declared, read
from keras_varlen._reading.nodes import Node, call_of, inputs_of, mask_rank, node_of, symbols
from keras_varlen._stream import steps, windows
from keras_varlen._stream.placed import Placed
from keras_varlen._stream.survey import HEADED, Unstreamable, survey
from keras_varlen.layers._base import with_symbolic_mask
from keras_varlen.layers._geometry import WINDOW_LAYERS

_CONVOLVE = keras.layers.Conv1D.convolution_op
_DECLARE = "If it treats each step on its own, set its `time_behaviour` to 'stepwise'"


Kind = Callable[[Any, Nest], steps.Step]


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
        self.inputs: list[keras.KerasTensor] = []
        self.fixed: list[Node] = []
        self.instructions: list[Instruction] = []
        self.sequences: dict[int, keras.KerasTensor] = {}
        self._constants: dict[int, keras.KerasTensor] = {}  # Known before the first step
        # The masks of the stream's own steps and all that follows from them alone, each with the
        # calls that make it. A stream skips masked steps, so for the others such a mask is 1.
        self._masks: dict[int, list[Node]] = {}
        self._padding_values = {}
        for each, spec in zip(signature.inputs, specs, strict=True):
            if each.axes == axis and each.is_length and not each.is_mask:
                self.inputs.append(self._lengths)
                continue
            is_free = each.axes and not model_inputs.declares_sizes and len(spec.shape) > 1
            shape = (spec.shape[0], None, *spec.shape[2:]) if is_free else spec.shape
            self.inputs.append(x := keras.KerasTensor(shape, spec.dtype))
            (self.sequences if each.axes == axis else self._constants)[id(x)] = x
            if each.axes == axis and x.ndim == 2:
                self._padding_values[id(x)] = [each.padding_value]
            if each.axes == axis and each.is_mask:
                self._masks[id(x)] = []
            elif (
                each in signature.sequences and each.axes != axis and signature.attaches_mask(each)
            ):
                with_symbolic_mask(x, len(each.axes) + 1)
        self._clocks = dict.fromkeys(self.sequences, steps.Clock())
        # Keras' own arithmetic on masks need not stream, so a refusal waits until an
        # output depends on it.
        self._refusals: dict[int, tuple[keras.KerasTensor, ValueError]] = {}
        self._readings: dict[Any, tuple[Node, Reading]] = {}
        inputs = tree.pack_sequence_as(signature.structure, self.inputs)
        kwargs = {"valid_length": self._lengths} if signature.keyword else {}
        with quiet_about_masks():
            self.outputs = self._apply(model, inputs, **kwargs)
        if refusal := self._refusal(self.outputs):
            raise refusal
        if any(y is self._lengths for y in symbols(self.outputs)):
            raise _refuse(model, "returns the lengths of whole rows")
        self.instructions = needed_calls(self.instructions, self.outputs)
        self.fixed = needed_calls(self.fixed, [self.outputs, [i.inputs for i in self.instructions]])

    def sized(self, max_length: int | None) -> list[Instruction]:
        """The instructions, for rows of at most so many steps."""

        def sized(step: steps.Step) -> steps.Step:
            try:
                return step.sized(max_length)
            except Unstreamable as error:
                raise _refuse(step.operation, str(error)) from error.__cause__

        return [each._replace(step=sized(each.step)) for each in self.instructions]

    def _enter(self, layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Nest:
        """Follows the calls inside a model or a user's layer. Gives None if they cannot be seen."""
        if isinstance(layer, keras.Sequential):
            return functools.reduce(lambda x, inner: self._apply(inner, x), layer.layers, args[0])
        node = node_of(layer, args, {k: v for k, v in kwargs.items() if k != "mask"})
        graph: Graph | None
        if isinstance(layer, keras.Function):
            graph, node = graph_of(layer), node._replace(args=args[:1], kwargs={})
        elif not self._may_open(node) or (graph := opened(node, for_inference=True)) is None:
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

    def _may_open(self, node: Node) -> bool:
        if isinstance(node.operation, keras.Model):
            return True
        if _attends(node.operation):  # Its graph would lack what it does with a memory's mask.
            return all(id(x) in self.sequences and id(x) not in self._masks for x in node.inputs)
        # A layer that streams as a whole is not opened, since that would freeze its own weights.
        return not self._streams(self._read(node))

    def _apply(self, operation: Any, /, *args: Any, **kwargs: Any) -> Nest:
        given = symbols((args, kwargs))
        if any(id(x) in self.sequences or id(x) in self._refusals for x in given):
            if isinstance(operation, layers.SkipPadding):  # A chunk has little padding to skip.
                if (lengths := kwargs.get("valid_length")) is not None:
                    args = self._apply(layers.SequenceMask(), args[0], lengths), *args[1:]
                return self._apply(operation.layer, *args, **skipped_keywords(kwargs))
            is_wrapper = (
                isinstance(operation, layers.KeepMask) and declared(operation) != "stepwise"
            )
            if is_wrapper and (
                _attends(operation)
                or not self._read(node_of(operation.layer, args, {})).is_stepwise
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
        self._note_masks(node)
        try:
            self._record(*node)
        except ValueError as refusal:
            self._refusals.update({id(y): (y, refusal) for y in symbols(outputs)})
        return outputs

    def _note_masks(self, node: Node) -> None:
        operation, given = node.operation, node.inputs
        if isinstance(operation, MaskInput):
            self._masks[id(node.outputs[0])] = []
        elif isinstance(operation, keras.Layer):
            return
        elif all(id(x) in self._masks for x in given):
            calls = {id(n): n for x in given for n in self._masks[id(x)]}
            self._masks |= {id(y): [*calls.values(), node] for y in symbols(node.outputs)}
        elif padding_values(operation, node.args) == self._padding_values.get(id(given[0])):
            self._masks[id(node.outputs)] = []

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
        node = Node(operation, args, kwargs, outputs)
        if any(x is self._lengths for x in node.inputs):
            raise self._refusal(node.inputs) or _refuse(
                operation, "computes with the lengths of whole rows"
            )
        if isinstance(operation, layers.Unpadded):
            raise self._refusal(node.inputs) or _refuse(operation, "runs on whole rows")
        kind = None if _attends(operation) else self._choose(node, mask)
        if kind is None:
            kind, args, mask = self._placed(node, mask)
            kwargs = {}
        timed = [x for x in symbols((args, kwargs)) if id(x) in self.sequences]
        if kind is steps.Recurrent:
            given_state = kwargs.get("initial_state", args[1] if len(args) > 1 else None)
            args, kwargs = args[:1], {**kwargs, "initial_state": given_state}
            if any(id(x) in self.sequences for x in symbols(kwargs)):
                raise _refuse(operation, "takes a sequence as its initial state or constants")
            kind = steps.Recurrent if given_state is None else steps.Started
        step = kind(operation, outputs)
        clock = step.clock(self._one_clock(operation, [*timed, *symbols(mask)], takes_lengths))
        self._clocks.update({id(y): clock for y in step.sequences()})
        self.sequences.update({id(y): y for y in step.sequences()})
        self.instructions.append(Instruction(step, args, kwargs, mask, takes_lengths))

    def _read(self, node: Node) -> Reading:
        """What a call does without masks, as the stream makes it."""
        node = node.without_attached_masks()
        specs = [self._spec(x)._replace(mask_rank=0) for x in inputs_of([node])]
        key = id(node.operation), repr(specs), repr(tree.map_structure(_form, node[1:3]))
        if key not in self._readings:
            call = call_of([node], node.outputs, specs)
            self._readings[key] = node, read(call, training=(False,), losses=False)
        return self._readings[key][1]

    def _streams(self, reading: Reading) -> bool:
        return reading.is_causal and reading.lag < math.inf

    def _check(self, operation: Any, given: list[Any], mask: Nest) -> tuple[list[Any], list[Any]]:
        """The sequences and the constants among a call's inputs, which must all be at hand."""
        if refusal := self._refusal((given, mask)):
            raise refusal
        timed = [x for x in given if id(x) in self.sequences]
        constants = [x for x in given if id(x) in self._constants]
        if timed and len(timed) + len(constants) < len(given):
            raise _refuse(operation, "gives every step a value that describes the whole row")
        return timed, constants

    def _placed(self, node: Node, mask: Nest) -> tuple[Kind, list[keras.KerasTensor], Nest]:
        """The step, the arguments and the masks of a call that knows positions or attends."""
        makers = {id(n): n for x in node.inputs for n in self._masks.get(id(x), [])}
        nodes = [*makers.values(), node]
        inputs = inputs_of(nodes)
        masks = [x for x in inputs if id(x) in self._masks]
        data = [x for x in inputs if id(x) not in self._masks]
        timed, constants = self._check(node.operation, data, [mask, masks])
        if not timed:
            raise _refuse(node.operation, "attends from a value that describes the whole row")
        # A layer that takes the mask of its memory may expect one for each of its inputs.
        has_masks = any(map(mask_rank, constants)) and is_container(node.operation)
        whole = call_of(nodes, node.outputs)

        def function(tensors: list[Tensor], training: bool) -> Nest:
            values = dict(zip(map(id, data), tensors, strict=True))
            sizes = ops.shape(values[id(timed[0])])[:2]
            for x in (x for x in timed if has_masks and mask_rank(x)):
                set_mask(values[id(x)], ops.ones(sizes, "bool"))
            # A trace would fold a small constant into its results, and so differ from a wide one.
            ones = ops.broadcast_to(ops.arange(sizes[1]) >= 0, sizes) if masks else None
            values |= {id(x): ops.cast(ones, x.dtype) for x in masks}
            return whole.function([values[id(x)] for x in inputs], training)

        call = replace(whole, function=function, specs=list(map(self._spec, data)))
        try:
            found = survey(call)
        except Unstreamable as error:
            raise _refuse(node.operation, str(error)) from None
        return functools.partial(Placed, call=call, survey=found), data, [mask, masks]

    def _spec(self, x: keras.KerasTensor) -> Spec:
        if id(x) in self.sequences:
            return Spec.of(x, None)._replace(axes=(0,), is_zeroed=False)
        return Spec.of(x, get_mask(x))._replace(axes=(), is_zeroed=False)

    def _choose(self, node: Node, mask: Nest) -> Kind | None:
        """The step for a call, or None if it must be `Placed`."""
        operation, (timed, constants) = (
            node.operation,
            self._check(node.operation, node.inputs, mask),
        )
        if not timed:
            return steps.Summary
        if constants and not _shares_with_steps(operation, constants, timed):
            problem = "has a value for each row that it may not give to every step alike"
            raise _refuse(operation, f"{problem}. Give that value an axis 1 of size 1")
        node = node_of(*node[:3])
        if known := _known_step(*node[:3]):
            return known
        if isinstance(operation, layers.KeepMask) and declared(operation) in (None, "stepwise"):
            return steps.Step  # Its layer was read before.
        reading = self._read(node)
        if reading.is_stepwise:
            return steps.Step
        if (
            self._streams(reading)
            and len(node.inputs) == 1
            and None not in node.inputs[0].shape[2:]
        ):
            return functools.partial(windows.Lagged, x=node.inputs[0], lag=int(reading.lag))
        if reading.is_fixed or not reading.outputs:
            raise _refuse(operation, f"may look ahead, or needs a fixed width. {_DECLARE}")
        if reading.is_causal:
            return None
        cause = reading.problem if reading.path[-1:] == (operation,) else reading.finding
        raise _refuse(
            operation, f"looks ahead, or changes the number of steps: {cause or reading.finding}"
        )

    def _one_clock(self, operation: Any, given: list[Any], takes_lengths: bool) -> steps.Clock:
        clocks = {self._clocks[id(x)] for x in given if id(x) in self._clocks}
        if takes_lengths or not clocks:
            clocks.add(steps.Clock())
        if len(clocks) > 1:
            problem = "combines sequences or lengths whose steps come in different chunks"
            raise _refuse(operation, f"{problem}. Give them equal strides and padding='causal'")
        return clocks.pop()

    def _refusal(self, nest: Nest) -> ValueError | None:
        found = (self._refusals[id(x)][1] for x in symbols(nest) if id(x) in self._refusals)
        return next(found, None)


def _attends(operation: Any) -> bool:
    return any(isinstance(part, HEADED) for part in operations_in(operation))


def _form(x: Any) -> Any:
    return None if isinstance(x, keras.KerasTensor) else x


def _own_symbol(y: Any, given: list[keras.KerasTensor]) -> Any:
    return keras.KerasTensor(y.shape, y.dtype) if any(y is x for x in given) else y


def _shares_with_steps(operation: Any, constants: list[Any], timed: list[Any]) -> bool:
    """Whether values for each row reach all steps alike: in a recurrence, or by broadcasting."""
    if isinstance(operation, keras.layers.RNN):
        return True
    rank = max(len(x.shape) for x in timed)
    wrapped = isinstance(operation, layers.KeepMask)
    return all(x.shape[1:2] == (1,) if len(x.shape) == rank else wrapped for x in constants)


def _known_step(operation: Any, args: Any, kwargs: dict[str, Any]) -> Kind | None:
    """The step for a layer whose state the stream knows."""
    if isinstance(operation, MaskInput):
        return steps.Entries
    if isinstance(operation, layers.SequenceMask | layers.Pad) and len(args) == 1:
        return steps.Entry
    if isinstance(operation, layers.SequenceLast) and len(args) == 1:
        return steps.Last
    if isinstance(operation, keras.layers.RNN):
        if (cell := cell_that_looks_ahead(operation)) is not None:
            raise _refuse(operation, f"looks ahead, in its cell {cell.name!r}")
        if operation.go_backwards:
            raise _refuse(operation, "looks ahead, as it reads backwards")
        extra = [
            args[2:],
            [v for k, v in kwargs.items() if k not in ("initial_state", "constants")],
        ]
        if not args or any(x is not None for x in tree.flatten(extra)):
            raise _refuse(operation, "takes more than sequences, an initial state and constants")
        return steps.Recurrent
    if getattr(type(operation), "convolution_op", _CONVOLVE) is not _CONVOLVE:
        raise _refuse(operation, "has its own `convolution_op`, which may look ahead")
    if isinstance(operation, WINDOW_LAYERS):
        x = symbols((args, kwargs))[0]
        if problem := windows.obstacle(operation, x):
            raise _refuse(operation, problem)
        return windows.choose(operation, x)
    return None


def _refuse(operation: Any, problem: str) -> ValueError:
    return ValueError(
        f"Cannot stream this model: {operation.name!r} ({type(operation).__name__}) {problem}."
    )
