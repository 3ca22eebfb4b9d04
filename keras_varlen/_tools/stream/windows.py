"""Windows in a stream. Each output comes in the chunk that holds the last step it reads."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import is_float
from keras_varlen._tools.stream.steps import Clock, Result, Step
from keras_varlen.layers._convolution import convolve_unpadded
from keras_varlen.layers._window import Window, is_channels_first, window_of


def obstacle(layer: keras.Layer, x: keras.KerasTensor) -> str | None:
    """Why one of `WINDOW_LAYERS` cannot stream, if it cannot."""
    window = window_of(layer)
    if isinstance(layer, keras.layers.MelSpectrogram):
        return "looks ahead, and mirrors the end of each row"
    if is_channels_first(layer):
        return "does not take time on axis 1. Give it data_format='channels_last'"
    if window.time_behaviour == "stepwise":
        return None
    if isinstance(layer, keras.layers.ZeroPadding1D):
        return "pads the end of each row, which a chunk does not show" if layer.padding[1] else None
    if type(window) is not Window:
        return "looks ahead, or changes the number of steps"
    if window.padding == "same" and window.span > 1:
        has_causal = hasattr(layer, "kernel_size") and len(layer.kernel_size) == 1
        return f"looks ahead. Give it padding={'causal' if has_causal else 'valid'!r}"
    if None in x.shape[2:]:
        return f"must remember steps, whose shape {x.shape[2:]} is not fixed"
    return None


def choose(layer: keras.Layer, x: keras.KerasTensor) -> Callable[[Any, Nest], Step]:
    """The kind of step for a layer that has no obstacle."""
    if window_of(layer).time_behaviour == "stepwise":
        return Step
    if isinstance(layer, keras.layers.ZeroPadding1D):
        return LeadingZeros
    return functools.partial(Sliding, x=x)


class Sliding(Step):
    """A causal or `"valid"` window. It remembers its last inputs.

    With a stride or a delay, it also counts the steps before each row's next output.
    For a `"valid"` window of 3 steps and stride 2, in chunks of 3:

        chunk     a b c   d e f   g h i
        wait      2       1       0
        outputs   abc     cde     efg ghi
    """

    def __init__(self, operation: Any, outputs: Nest, x: keras.KerasTensor) -> None:
        super().__init__(operation, outputs)
        self.window, self.step_shape = window_of(operation), x.shape[2:]
        self.reach, self.delay = self.window.span - 1, self.window.shortest - 1
        self.dtype = operation.compute_dtype if is_float(x.dtype) or operation.weights else x.dtype

    def clock(self, given: Clock) -> Clock:
        delay = given.delay + self.delay * given.stride
        return given._replace(delay=delay, stride=given.stride * self.window.stride)

    def initial_state(self, batch: Size) -> Nest:
        state = {}
        if self.reach:  # LiteRT cannot return a tensor without values.
            state["history"] = ops.zeros((batch, self.reach, *self.step_shape), self.dtype)
        if not self.window.keeps_steps:
            state["wait"] = ops.zeros((batch,), "int32") + self.delay
        return state

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        x = masking.fill(ops.cast(tree.flatten((args, kwargs))[0], self.dtype), mask)
        buffer, state = native.take_steps(x, masking.valid_first(mask)), dict(state)
        length = masking.count(mask)[:, None]
        if self.reach:
            buffer = ops.concatenate([state["history"], buffer], 1)
            last = length + ops.arange(self.reach, dtype="int32")
            state["history"] = native.take_steps(buffer, last)
        if self.window.keeps_steps:
            return Result(native.take_steps(self._operate(buffer), masking.rank(mask)), mask, state)
        wait, stride = state["wait"][:, None], self.window.stride
        shifted = wait + ops.arange(ops.shape(buffer)[1], dtype="int32")
        y = self._operate(native.take_steps(masking.extend(buffer, stride + self.delay), shifted))
        due = wait + stride * ops.arange(ops.shape(y)[1], dtype="int32")
        # ONNX gives a negative number a negative remainder, so none is divided.
        beyond = (wait + length * (stride - 1)) % stride
        state["wait"] = ops.where(wait >= length, wait - length, beyond)[:, 0]
        return Result(y, due < length, state)

    def _operate(self, x: Tensor) -> Tensor:
        if self.window.padding == "causal":
            return convolve_unpadded(self.operation, x)  # The history is its padding.
        return self.operation(x)


class Lagged(Step):
    """Any call that reads at most `lag` earlier steps. It runs on those and the chunk."""

    def __init__(self, operation: Any, outputs: Nest, x: keras.KerasTensor, lag: int) -> None:
        super().__init__(operation, outputs)
        self.lag, self.step_shape, self.dtype = lag, x.shape[2:], x.dtype

    def initial_state(self, batch: Size) -> Nest:
        history = ops.zeros((batch, self.lag, *self.step_shape), self.dtype)
        return {"history": history, "seen": ops.zeros((batch,), "int32")}

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        [x] = filter(ops.is_tensor, tree.flatten((args, kwargs)))
        valid = ops.concatenate([masking.first_steps(state["seen"], self.lag), mask], 1)
        steps = ops.concatenate([state["history"], masking.fill(ops.cast(x, self.dtype), mask)], 1)
        buffer, seen = native.take_steps(steps, masking.valid_first(valid)), masking.count(valid)
        args, kwargs = tree.map_structure(
            lambda each: buffer if each is x else each, (args, kwargs)
        )
        places = state["seen"][:, None] + masking.rank(mask)
        outputs = self.operation(*args, **kwargs)
        outputs = tree.map_structure(lambda y: native.take_steps(y, places), outputs)
        last = ops.maximum(seen - self.lag, 0)[:, None] + ops.arange(self.lag, dtype="int32")
        history = native.take_steps(buffer, last)
        return Result(outputs, mask, {"history": history, "seen": ops.minimum(seen, self.lag)})


class LeadingZeros(Step):
    """A `ZeroPadding1D` of the start only. Its zeros come with a row's first step."""

    def clock(self, given: Clock) -> Clock:
        size = self.operation.padding[0]
        zeros = *given.zeros, (size, given.delay, given.stride)
        return Clock(given.delay - size * given.stride, given.stride, zeros)

    def initial_state(self, batch: Size) -> Nest:
        return ops.zeros((batch,), "bool")

    def __call__(self, args: Any, kwargs: Any, mask: Tensor | None, state: Nest) -> Result:
        advances, x = ops.any(mask, axis=1), tree.flatten((args, kwargs))[0]
        y = self.operation(masking.fill(x, mask))
        first = masking.spread(advances & ~state, (ops.shape(x)[0], self.operation.padding[0]))
        valid = ops.concatenate([first, mask], 1)
        y = native.take_steps(y, masking.valid_first(valid))
        return Result(y, masking.prefix_mask(valid), state | advances)
