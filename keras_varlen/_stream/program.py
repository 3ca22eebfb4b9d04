"""Reads a model as a flat list of steps, and finds what in it looks ahead."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._backend.types import Nest
from keras_varlen._engine.recurrent.runners import cell_that_looks_ahead
from keras_varlen._feeding.inputs import ModelInputs
from keras_varlen._feeding.signature import ModelSignature
from keras_varlen._graph.graph import is_container, needed_calls
from keras_varlen._graph.kinds import skipped_keywords
from keras_varlen._graph.opening import opened
from keras_varlen._keras import get_mask, run_graph
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._reading import Reading, Spec, declared, read
from keras_varlen._reading.nodes import Node, call_of, inputs_of, node_of, symbols
from keras_varlen._stream import steps, windows
from keras_varlen.layers._geometry import WINDOW_LAYERS

_CONVOLVE = keras.layers.Conv1D.convolution_op
_DECLARE = "If it treats each step on its own, set its `time_behaviour` to 'stepwise'"


class Instruction(NamedTuple):
    step: steps.Step
    args: Any  # With `KerasTensor`s, which stand for values by their `id`
    kwargs: dict[str, Any]
    mask: keras.KerasTensor | None = None  # A mask that the model computes itself
    takes_lengths: bool = False  # Whether the call is given the lengths, which override any mask

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return symbols((self.args, self.kwargs, self.mask))

    @property
    def outputs(self) -> Nest:
        return self.step.outputs


class Program:
    """A model as a flat list of calls, each with the `Step` that runs it on a chunk.

    `instructions`, in order, compute `outputs` from `inputs`, which stand for the signature's
    data. Nested models are unfolded, and calls that no output needs are dropped. For example:

        the model's layers                     its instructions' steps
        SequenceMask()                         Entry
        Sequential([causal Conv1D(8, 3),       Sliding, which remembers 2 steps
                    Dense(8)])                 Step
        LSTM(4)                                Recurrent, which remembers its state and last output
        Dense(2)                               Summary, since its input has no time axis
    """

    def __init__(self, model_inputs: ModelInputs, signature: ModelSignature) -> None:
        model, specs = model_inputs.model, model_inputs.specs
        self.inputs = [
            keras.KerasTensor(specs[e.index].shape, specs[e.index].dtype) for e in signature.data
        ]
        self.instructions: list[Instruction] = []
        pairs = list(zip(self.inputs, signature.data, strict=True))
        self.sequences = {id(x): x for x, each in pairs if each.axes}
        self._clocks = dict.fromkeys(self.sequences, steps.Clock())
        # What follows from values for each row alone, and so is known before the first step
        self._constants = {id(x): x for x, each in pairs if not each.axes}
        # Keras' own arithmetic on masks need not stream, so a refusal waits until an
        # output depends on it.
        self._refusals: dict[int, tuple[keras.KerasTensor, ValueError]] = {}
        self._readings: dict[Any, tuple[Node, Reading]] = {}
        self._lengths = keras.KerasTensor(specs[0].shape[:1], "int32")
        data = iter(self.inputs)
        flat = [self._lengths if each.is_length else next(data) for each in signature.inputs]
        inputs = tree.pack_sequence_as(signature.structure, flat)
        kwargs = {"valid_length": self._lengths} if signature.keyword else {}
        with quiet_about_masks():
            self.outputs = self._apply(model, inputs, **kwargs)
        if refusal := self._refusal(self.outputs):
            raise refusal
        if any(y is self._lengths for y in symbols(self.outputs)):
            raise _refuse(model, "returns the lengths of whole rows")
        self.instructions = needed_calls(self.instructions, self.outputs)

    def _enter(self, layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Nest:
        """Follows the calls inside a model or a user's layer. Gives None if they cannot be seen."""
        if isinstance(layer, keras.Sequential):
            return functools.reduce(lambda x, inner: self._apply(inner, x), layer.layers, args[0])
        if isinstance(layer, keras.Function):
            return run_graph(layer, args[0], self._apply)
        node = node_of(layer, args, {k: v for k, v in kwargs.items() if not k.endswith("mask")})
        # A layer that streams as a whole is not opened, since that would freeze its own weights.
        is_whole = not isinstance(layer, keras.Model) and self._streams(self._read(node))
        if is_whole or (graph := opened(node, for_inference=True)) is None:
            return None
        values = dict(zip(map(id, graph.inputs), node.inputs, strict=True))
        for each in graph.nodes:
            operation, own_args, own_kwargs, _ = each.on(values)
            each.note(self._apply(operation, *own_args, **own_kwargs), values)
        outputs = tree.map_structure(lambda y: values[id(y)], graph.outputs)
        for y in symbols(outputs):
            if (refusal := self._refusal(y)) and not self._refusal(node.inputs):
                self._refusals[id(y)] = y, ValueError(f"{refusal} It is inside {layer.name!r}.")
        return outputs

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
            if is_wrapper and not self._read(node_of(operation.layer, args, {})).is_stepwise:
                return self._apply(operation.layer, *args)
            may_open = is_container(operation) and declared(operation) is None
            if may_open and (outputs := self._enter(operation, args, kwargs)) is not None:
                return outputs
        outputs = operation(*args, **kwargs)
        # A layer may return its input, but each value needs a symbol of its own.
        outputs = tree.map_structure(lambda y: _own_symbol(y, given), outputs)
        try:
            self._record(operation, args, kwargs, outputs)
        except ValueError as refusal:
            self._refusals.update({id(y): (y, refusal) for y in symbols(outputs)})
        return outputs

    def _record(self, operation: Any, args: Any, kwargs: dict[str, Any], outputs: Nest) -> None:
        takes_lengths = any(x is self._lengths for x in symbols((args, kwargs)))
        mask = None if takes_lengths else next(iter(symbols(kwargs.get("mask"))), None)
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
        if refusal := self._refusal((args, kwargs, mask)):
            raise refusal
        given = symbols((args, kwargs))
        if any(x is self._lengths for x in given):
            raise _refuse(operation, "computes with the lengths of whole rows")
        timed = [x for x in given if id(x) in self.sequences]
        constants = [x for x in given if id(x) in self._constants]
        if timed and len(timed) + len(constants) < len(given):
            raise _refuse(operation, "gives every step a value that describes the whole row")
        if not timed and len(constants) == len(given):
            self._constants.update({id(y): y for y in symbols(outputs)})
        if timed and constants and not _shares_with_steps(operation, constants, timed):
            problem = "has a value for each row that it may not give to every step alike"
            raise _refuse(operation, f"{problem}. Give that value an axis 1 of size 1")
        kind = self._choose(node_of(operation, args, kwargs)) if timed else steps.Summary
        if kind is steps.Recurrent:
            given_state = kwargs.get("initial_state", args[1] if len(args) > 1 else None)
            args, kwargs = args[:1], {**kwargs, "initial_state": given_state}
            if any(id(x) in self.sequences for x in symbols(kwargs)):
                raise _refuse(operation, "takes a sequence as its initial state or constants")
            kind = steps.Recurrent if given_state is None else steps.Started
        step = kind(operation, outputs)
        clock = step.clock(self._one_clock(operation, [*timed, mask], takes_lengths))
        self._clocks.update({id(y): clock for y in step.sequences()})
        self.sequences.update({id(y): y for y in step.sequences()})
        self.instructions.append(Instruction(step, args, kwargs, mask, takes_lengths))

    def _read(self, node: Node) -> Reading:
        """What a call does without masks, as the stream makes it."""
        node = node.without_attached_masks()
        specs = [
            Spec.of(x, None)._replace(axes=(0,) * (id(x) in self.sequences), is_zeroed=False)
            for x in inputs_of([node])
        ]
        key = id(node.operation), repr(specs), repr(tree.map_structure(_form, node[1:3]))
        if key not in self._readings:
            call = call_of([node], node.outputs, specs)
            self._readings[key] = node, read(call, training=(False,), losses=False)
        return self._readings[key][1]

    def _streams(self, reading: Reading) -> bool:
        return reading.is_causal and reading.lag < math.inf

    def _choose(self, node: Node) -> Callable[[Any, Nest], steps.Step]:
        operation = node.operation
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
            raise _refuse(operation, "depends on earlier steps, which a stream cannot keep for it")
        raise _refuse(operation, f"looks ahead, or changes the number of steps: {reading.finding}")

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


def _known_step(
    operation: Any, args: Any, kwargs: dict[str, Any]
) -> Callable[[Any, Nest], steps.Step] | None:
    """The step for a layer whose state the stream knows."""
    if isinstance(operation, layers.Unpadded):
        raise _refuse(operation, "runs on whole rows")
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
