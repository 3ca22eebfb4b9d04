"""The equations of Keras' three cells, split where the fused engine needs it.

`gates` holds a step's recurrent matmuls and returns values before activation.
`update` is the rest. It has no weights, so autodiff gives its gradient for any
activation, and only the matmuls are differentiated by hand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from keras import activations, ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Tensor, Tensors
from keras_varlen._core.values import dtype_of
from keras_varlen._engine.recurrent.fused.projection import Projection, Transposed

Linear = Callable[[Tensor], Tensor] | Projection | Transposed


@dataclass(frozen=True)
class Equations:
    """A cell whose gates are the sum of the projected input and projected `h`."""

    activation: Callable[[Tensor], Tensor]
    recurrent_activation: Callable[[Tensor], Tensor]

    states: ClassVar[int] = 1
    gate_sizes: ClassVar[tuple[int, ...]] = (1,)  # Of each tensor from `gates`, in units
    recurrent_sizes: ClassVar[tuple[int, ...]] = (1,)  # Of each part of the recurrent kernel

    def gates(self, x: Tensor, h: Tensor, recurrent: Sequence[Linear], bias: Tensors) -> Tensors:
        """`x` is the projected input. `bias` is the recurrent bias, if there is one."""
        return (x + recurrent[0](h),)

    def update(self, gates: Tensors, state: Tensors) -> Tensors:
        """The next state. Its first tensor is the output."""
        raise NotImplementedError

    def infer_on_cpu(self, gates: Tensors, state: Tensors) -> Tensors:
        """`update`, where no gradient follows."""
        return self.update(gates, state)

    def backward(
        self, gates: Tensors, d_gates: Tensors, h: Tensor, transposed: Sequence[Linear]
    ) -> tuple[Tensors, Tensor]:
        """Takes the gradient back through `gates`.

        `d_gates` is the gradient that `update` gives the gates. The result is the gates' whole
        gradient, and the gradient of `h`.
        """
        return d_gates, transposed[0](d_gates[0])

    def input_gradient(self, d_gates: Tensors) -> Tensor:
        """The gradient of the projected input."""
        return d_gates[0]

    def products(self, gates: Tensors, d_gates: Tensors, h: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each recurrent matmul, its operand and the gradient of its result."""
        return [(h, d_gates[0])]


class SimpleRNN(Equations):
    def update(self, gates: Tensors, state: Tensors) -> Tensors:
        return (self.activation(gates[0]),)


class LSTM(Equations):
    states = 2
    gate_sizes = recurrent_sizes = (4,)

    def update(self, gates: Tensors, state: Tensors) -> Tensors:
        sigma, tanh = self.recurrent_activation, self.activation
        admit, forget, candidate, emit = ops.split(gates[0], 4, axis=-1)
        c = sigma(forget) * state[1] + sigma(admit) * tanh(candidate)
        return sigma(emit) * tanh(c), c

    def infer_on_cpu(self, gates: Tensors, state: Tensors) -> Tensors:
        """Activates all gates in one pass, since `sigmoid(x) = tanh(x / 2) / 2 + 1 / 2`.

        A closed gate is then rounded as coarsely as an open one, which is too much for 16 bits.
        """
        usual = activations.tanh, activations.sigmoid, "float32"
        if (self.activation, self.recurrent_activation, dtype_of(gates[0])) != usual:
            return self.update(gates, state)
        scale = np.repeat([0.5, 0.5, 1, 0.5], state[0].shape[1]).astype("float32")
        active = ops.tanh(gates[0] * scale) * scale + (1 - scale)
        admit, forget, candidate, emit = ops.split(active, 4, axis=-1)
        c = forget * state[1] + admit * candidate
        return emit * ops.tanh(c), c


class GRUResetAfter(Equations):
    """The reset gate scales `h`'s projection, so `gates` keeps that apart from `x`'s."""

    gate_sizes = (2, 1, 1)
    recurrent_sizes = (3,)

    def gates(self, x: Tensor, h: Tensor, recurrent: Sequence[Linear], bias: Tensors) -> Tensors:
        x_gates, x_new = ops.split(x, [2 * h.shape[-1]], axis=-1)
        h_gates, h_new = ops.split(sum(bias, recurrent[0](h)), [2 * h.shape[-1]], axis=-1)
        return x_gates + h_gates, x_new, h_new

    def update(self, gates: Tensors, state: Tensors) -> Tensors:
        both, x_new, h_new = gates
        # Both gates are activated as one tensor. Otherwise XLA fuses the reset gate into code
        # that it fails to vectorise.
        both = self.recurrent_activation(ops.reshape(both, (-1, x_new.shape[1])))
        keep, reset = ops.split(ops.reshape(both, (-1, 2 * x_new.shape[1])), 2, axis=-1)
        return (keep * state[0] + (1 - keep) * self.activation(x_new + reset * h_new),)

    def backward(
        self, gates: Tensors, d_gates: Tensors, h: Tensor, transposed: Sequence[Linear]
    ) -> tuple[Tensors, Tensor]:
        [(_, d_product)] = self.products(gates, d_gates, h)
        return d_gates, transposed[0](d_product)

    def input_gradient(self, d_gates: Tensors) -> Tensor:
        return ops.concatenate(d_gates[:2], axis=-1)

    def products(self, gates: Tensors, d_gates: Tensors, h: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(h, ops.concatenate(d_gates[::2], axis=-1))]


class GRUResetBefore(Equations):
    """The reset gate scales `h` itself, so a step has two matmuls in a row."""

    gate_sizes = (1, 1, 1)
    recurrent_sizes = (2, 1)

    def gates(self, x: Tensor, h: Tensor, recurrent: Sequence[Linear], bias: Tensors) -> Tensors:
        x_keep, x_reset, x_new = ops.split(x, 3, axis=-1)
        h_keep, h_reset = ops.split(recurrent[0](h), 2, axis=-1)
        reset = x_reset + h_reset
        return x_keep + h_keep, reset, x_new + recurrent[1](self._reset(reset, h))

    def update(self, gates: Tensors, state: Tensors) -> Tensors:
        keep = self.recurrent_activation(gates[0])
        return (keep * state[0] + (1 - keep) * self.activation(gates[2]),)

    def backward(
        self, gates: Tensors, d_gates: Tensors, h: Tensor, transposed: Sequence[Linear]
    ) -> tuple[Tensors, Tensor]:
        d_keep, _, d_new = d_gates
        d_reset, d_h = xla.vjp(self._reset, (gates[1], h), transposed[1](d_new))
        d_h += transposed[0](ops.concatenate([d_keep, d_reset], axis=-1))
        return (d_keep, d_reset, d_new), d_h

    def input_gradient(self, d_gates: Tensors) -> Tensor:
        return ops.concatenate(d_gates, axis=-1)

    def products(self, gates: Tensors, d_gates: Tensors, h: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [
            (h, ops.concatenate(d_gates[:2], axis=-1)),
            (self._reset(gates[1], h), d_gates[2]),
        ]

    def _reset(self, reset: Tensor, h: Tensor) -> Tensor:
        return self.recurrent_activation(reset) * h
