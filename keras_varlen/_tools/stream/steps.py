"""How each kind of call takes a chunk, and what it must remember for the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen import layers
from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import cast_floats, is_float
from keras_varlen._engine.recurrent import protocol, unroll
from keras_varlen._engine.recurrent.runners import cell_that_looks_ahead
from keras_varlen._keras import get_mask
from keras_varlen._reading.nodes import Node, symbols
from keras_varlen._tools.convert.parts import MaskInput
from keras_varlen.layers._convolution import convolve_unpadded
from keras_varlen.layers._recurrent import direction_of, state_entries
from keras_varlen.layers._window import WINDOW_LAYERS, Window, is_channels_first, window_of

Advanced = tuple[Nest, Tensor | None, Nest]
"""A step's outputs, the mask of those that are sequences, and its next state."""

_CONVOLVE = keras.layers.Conv1D.convolution_op
_RECURRENT_KEYWORDS = "initial_state", "constants", "resets"


class Unstreamable(ValueError):
    def __init__(self, operation: Any, problem: str) -> None:
        name = f"{operation.name!r} ({type(operation).__name__})"
        super().__init__(f"Cannot stream this model: {name} {problem}.")


class Clock(NamedTuple):
    """When a sequence's steps appear. Only sequences with equal clocks line up in a chunk."""

    delay: int = 0  # Its step `i` comes with the stream's step `delay + i * stride`.
    stride: int = 1
    zeros: tuple[tuple[int, int, int], ...] = ()  # Each zero padding: its size, delay and stride


class Step:
    """A call that treats each step on its own. A `function` runs in the place of its operation."""

    def __init__(self, node: Node, function: Callable[..., Nest] | None = None) -> None:
        self.node, self.operation, self.outputs = node, node.operation, node.outputs
        self.sequences = symbols(node.outputs)  # Any other outputs describe each row so far.
        self.masks: list[keras.KerasTensor] = []  # Those that the model computes for this call
        self.input_clock = Clock()
        self.takes_lengths = False  # They override any mask.
        self.may_read_holes = False  # Masked steps inside a row, in a whole call of the model
        self._function = node.operation if function is None else function

    @property
    def looks_back(self) -> bool:
        """Whether earlier steps matter to it."""
        return type(self).initial_state is not Step.initial_state

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return [*self.node.inputs, *self.masks]

    def clock(self, given: Clock) -> Clock:
        """The clock of the outputs, from the clock of the inputs."""
        return given

    def sized(self, max_length: int | None) -> "Step":
        """This step, for rows of at most so many steps."""
        return self

    def for_one_memory(self) -> "Step":
        """This step, for chunks that all have the same values for each row."""
        return self

    def initial_state(self, batch: Size) -> Nest:
        return ()

    def run(self, call: Node, mask: Tensor, state: Nest) -> Advanced:
        """Takes its node, with a chunk's tensors in the places of the symbols."""
        outputs = self._function(*call.args, **call.kwargs)
        return outputs, _lengths.one_mask([mask, self._masks_of(outputs)]), ()

    def _masks_of(self, outputs: Nest) -> list[Tensor]:
        found = map(get_mask, tree.flatten(outputs) if self.sequences else ())
        return [masking.steps_of(each) for each in found if each is not None]


class Summary(Step):
    """A call that gives no sequence."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.sequences = []


class Last(Summary):
    """`SequenceLast`, which must remember the step for rows that do not advance."""

    def initial_state(self, batch: Size) -> Nest:
        return _zeros(self.outputs, batch)

    def run(self, call: Node, mask: Tensor, state: Nest) -> Advanced:
        x = cast_floats(call.args[0], self.operation.compute_dtype)
        last = masking.select(ops.any(mask, axis=1), masking.take_last(x, mask), state)
        return last, None, last


def known_step(node: Node) -> Step | None:
    """The step for a layer whose state the stream knows."""
    layer = node.operation
    # The stream's own mask has done the work of the first two.
    if isinstance(layer, MaskInput):
        return Step(node, lambda sequences, *_, **__: list(sequences))
    if isinstance(layer, layers.SequenceMask | layers.Pad) and len(node.args) == 1:
        return Step(node, lambda x: cast_floats(x, layer.compute_dtype))
    if isinstance(layer, layers.SequenceLast) and len(node.args) == 1:
        return Last(node)
    if isinstance(layer, keras.layers.RNN):
        return Recurrent(node)
    if getattr(type(layer), "convolution_op", _CONVOLVE) is not _CONVOLVE:
        raise Unstreamable(layer, "has its own `convolution_op`, which may look ahead")
    if not isinstance(layer, WINDOW_LAYERS):
        return None
    if isinstance(layer, keras.layers.MelSpectrogram):
        raise Unstreamable(layer, "looks ahead, and mirrors the end of each row")
    if is_channels_first(layer):
        problem = "does not take time on axis 1. Give it data_format='channels_last'"
        raise Unstreamable(layer, problem)
    if window_of(layer).time_behaviour == "stepwise":
        return Step(node)
    return LeadingZeros(node) if isinstance(layer, keras.layers.ZeroPadding1D) else Sliding(node)


class Recurrent(Step):
    """Any forward `RNN`. The variables of a stateful one are neither read nor written.

    An initial state comes with the chunks, so the state then notes which rows have taken a step.
    """

    def __init__(self, node: Node) -> None:
        layer, args, kwargs, outputs = node
        if (cell := cell_that_looks_ahead(layer)) is not None:
            raise Unstreamable(layer, f"looks ahead, in its cell {cell.name!r}")
        if layer.go_backwards:
            raise Unstreamable(layer, "looks ahead, as it reads backwards")
        extra = [args[2:], [v for k, v in kwargs.items() if k not in _RECURRENT_KEYWORDS]]
        if not args or any(x is not None for x in tree.flatten(extra)):
            raise Unstreamable(layer, f"takes more than sequences and {_RECURRENT_KEYWORDS}")
        kwargs = {"initial_state": args[1] if len(args) > 1 else None} | kwargs
        super().__init__(Node(layer, args[:1], kwargs, outputs))
        self._main = outputs[0] if layer.return_state else outputs
        self.sequences = symbols(self._main) if layer.return_sequences else []

    def initial_state(self, batch: Size) -> Nest:
        last = () if self.sequences else _zeros(self._main, batch)
        started = () if self.node.kwargs["initial_state"] is None else ops.zeros((batch,), "bool")
        return protocol.initial_state(self.operation.cell, batch), last, started

    def run(self, call: Node, mask: Tensor, state: Nest) -> Advanced:
        layer, (cell_state, last, started) = self.operation, state
        given, constants, resets = map(call.kwargs.get, _RECURRENT_KEYWORDS)
        advances = ops.any(mask, axis=1)
        if given is not None:
            given = protocol.conform(given, cell_state, "`initial_state`")
            cell_state, started = select_rows(started, cell_state, given), started | advances
        directions = [direction_of(layer, cell_state)]
        [(y, cell_state)] = unroll.run(directions, call.args[0], mask, False, constants, resets)
        y = tree.map_structure(lambda part: cast_floats(part, layer.compute_dtype), y)
        if not self.sequences:
            y = last = select_rows(advances, y, last)
        outputs = (y, *state_entries(cell_state)) if layer.return_state else y
        return outputs, mask, (cell_state, last, started)


class Sliding(Step):
    """A causal or `"valid"` window. It remembers its last inputs.

    Each output comes in the chunk that holds the last step it reads. So with a stride or a delay,
    it also counts the steps before each row's next output.
    For a `"valid"` window of 3 steps and stride 2, in chunks of 3:

        chunk     a b c   d e f   g h i
        wait      2       1       0
        outputs   abc     cde     efg ghi
    """

    def __init__(self, node: Node) -> None:
        layer, x, window = node.operation, node.inputs[0], window_of(node.operation)
        if type(window) is not Window:
            raise Unstreamable(layer, "looks ahead, or changes the number of steps")
        if window.padding == "same" and window.span > 1:
            padding = "causal" if len(getattr(layer, "kernel_size", ())) == 1 else "valid"
            raise Unstreamable(layer, f"looks ahead. Give it {padding=}")
        if None in x.shape[2:]:
            problem = f"must remember steps, whose shape {x.shape[2:]} is not fixed"
            raise Unstreamable(layer, problem)
        super().__init__(node._replace(args=(x,), kwargs={}))
        self.window, self.step_shape = window, x.shape[2:]
        self.reach, self.delay = window.span - 1, window.shortest - 1
        self.dtype = layer.compute_dtype if is_float(x.dtype) or layer.weights else x.dtype

    def clock(self, given: Clock) -> Clock:
        delay = given.delay + self.delay * given.stride
        return given._replace(delay=delay, stride=given.stride * self.window.stride)

    def initial_state(self, batch: Size) -> Nest:
        # LiteRT cannot return a tensor without values.
        history = ops.zeros((batch, self.reach, *self.step_shape), self.dtype) if self.reach else ()
        return history, () if self.window.keeps_steps else ops.zeros((batch,), "int32") + self.delay

    def run(self, call: Node, mask: Tensor, state: Nest) -> Advanced:
        (history, wait), length = state, masking.count(mask)[:, None]
        buffer = _in_front(ops.cast(call.args[0], self.dtype), mask)
        if self.reach:
            buffer = ops.concatenate([history, buffer], 1)
            history = _steps_from(buffer, length, self.reach)
        if self.window.keeps_steps:
            return native.take_steps(self._operate(buffer), masking.rank(mask)), mask, (history, ())
        wait, stride, width = wait[:, None], self.window.stride, ops.shape(buffer)[1]
        y = self._operate(_steps_from(masking.extend(buffer, stride + self.delay), wait, width))
        due = wait + stride * ops.arange(ops.shape(y)[1], dtype="int32")
        # ONNX gives a negative number a negative remainder, so none is divided.
        beyond = (wait + length * (stride - 1)) % stride
        return y, due < length, (history, ops.where(wait >= length, wait - length, beyond)[:, 0])

    def _operate(self, x: Tensor) -> Tensor:
        if self.window.padding == "causal":
            return convolve_unpadded(self.operation, x)  # The history is its padding.
        return self.operation(x)


class Lagged(Step):
    """Any call on one sequence that reads at most `lag` earlier steps. It runs on those too."""

    def __init__(self, node: Node, lag: int) -> None:
        super().__init__(node)
        self.lag, [self.x] = lag, node.inputs

    def initial_state(self, batch: Size) -> Nest:
        history = ops.zeros((batch, self.lag, *self.x.shape[2:]), self.x.dtype)
        return history, ops.zeros((batch,), "int32")

    def run(self, call: Node, mask: Tensor, state: Nest) -> Advanced:
        (history, seen), [x] = state, filter(ops.is_tensor, tree.flatten((call.args, call.kwargs)))
        valid = ops.concatenate([masking.first_steps(seen, self.lag), mask], 1)
        buffer = _in_front(ops.concatenate([history, ops.cast(x, self.x.dtype)], 1), valid)
        outputs, places = self.node.run({id(self.x): buffer}), seen[:, None] + masking.rank(mask)
        outputs = tree.map_structure(lambda y: native.take_steps(y, places), outputs)
        total = masking.count(valid)
        history = _steps_from(buffer, ops.maximum(total - self.lag, 0)[:, None], self.lag)
        return outputs, mask, (history, ops.minimum(total, self.lag))


class LeadingZeros(Step):
    """A `ZeroPadding1D` of the start only. Its zeros come with a row's first step."""

    def __init__(self, node: Node) -> None:
        super().__init__(node._replace(args=node.inputs[:1], kwargs={}))
        self.size, at_end = self.operation.padding
        if at_end:
            problem = "pads the end of each row, which a chunk does not show"
            raise Unstreamable(self.operation, problem)

    def clock(self, given: Clock) -> Clock:
        zeros = *given.zeros, (self.size, given.delay, given.stride)
        return Clock(given.delay - self.size * given.stride, given.stride, zeros)

    def initial_state(self, batch: Size) -> Nest:
        return ops.zeros((batch,), "bool")

    def run(self, call: Node, mask: Tensor, state: Nest) -> Advanced:
        advances = ops.any(mask, axis=1)
        first = masking.spread(advances & ~state, (ops.shape(mask)[0], self.size))
        valid = ops.concatenate([first, mask], 1)
        y = _in_front(self.operation(*call.args), valid)
        return y, masking.prefix_mask(valid), state | advances


def select_rows(chosen: Tensor, nest: Nest, otherwise: Nest) -> Nest:
    return tree.map_structure(lambda a, b: masking.select(chosen, a, b), nest, otherwise)


def _zeros(specs: Nest, batch: Size) -> Nest:
    return tree.map_structure(lambda y: ops.zeros((batch, *y.shape[1:]), y.dtype), specs)


def _in_front(x: Tensor, mask: Tensor) -> Tensor:
    """Each row's valid steps, and then zeros."""
    return native.take_steps(masking.fill(x, mask), masking.valid_first(mask))


def _steps_from(x: Tensor, start: Tensor, count: Size) -> Tensor:
    """So many steps of each row, from its own `(batch, 1)` start."""
    return native.take_steps(x, start + ops.arange(count, dtype="int32"))
