"""The equations of Keras' three cells, split where the fused engine needs it.

`gates` holds a step's recurrent matmuls and returns values before activation.
`update` is the rest. It has no weights, so autodiff gives its gradient for any
activation, and only the matmuls are differentiated by hand, in `Projection`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from keras import activations, ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Pair, Tensor, Tensors
from keras_varlen._core.values import dtype_of

Linears = Sequence[Any]  # A `Projection` or its `Transposed` for each part of the recurrent kernel


@dataclass(frozen=True)
class Equations:
    """A cell whose gates are the sum of the projected input and projected `h`."""

    activation: Callable[[Tensor], Tensor]
    recurrent_activation: Callable[[Tensor], Tensor]

    states: ClassVar[int] = 1
    gate_sizes: ClassVar[tuple[int, ...]] = (1,)  # Of each tensor from `gates`, in units
    recurrent_sizes: ClassVar[tuple[int, ...]] = (1,)  # Of each part of the recurrent kernel

    def gates(self, x: Tensor, h: Tensor, recurrent: Linears, bias: Tensors) -> Tensors:
        """`x` is the projected input. `bias` is the recurrent bias, if there is one."""
        return (x + recurrent[0](h),)

    def update(self, gates: Tensors, state: Tensors) -> Tensors:
        """The next state. Its first tensor is the output."""
        raise NotImplementedError

    def infer_on_cpu(self, gates: Tensors, state: Tensors) -> Tensors:
        """`update`, where no gradient follows."""
        return self.update(gates, state)

    def backward(self, gates: Tensors, d_gates: Tensors, h: Tensor, transposed: Linears) -> Pair:
        """Takes the gradient back through `gates`.

        `d_gates` is the gradient that `update` gives the gates. The result is the gates' whole
        gradient, and the gradient of `h`.
        """
        [(_, d_product)] = self.products(gates, d_gates, h)
        return d_gates, transposed[0](d_product)

    def input_gradient(self, d_gates: Tensors) -> Tensor:
        """The gradient of the projected input."""
        return _join(list(d_gates))

    def products(self, gates: Tensors, d_gates: Tensors, h: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each recurrent matmul, its operand and the gradient of its result."""
        return [(h, d_gates[0])]


class SimpleEquations(Equations):
    def update(self, gates: Tensors, state: Tensors) -> Tensors:
        return (self.activation(gates[0]),)


class LSTMEquations(Equations):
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

    def gates(self, x: Tensor, h: Tensor, recurrent: Linears, bias: Tensors) -> Tensors:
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

    def input_gradient(self, d_gates: Tensors) -> Tensor:
        return ops.concatenate(d_gates[:2], axis=-1)

    def products(self, gates: Tensors, d_gates: Tensors, h: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(h, ops.concatenate(d_gates[::2], axis=-1))]


class GRUResetBefore(Equations):
    """The reset gate scales `h` itself, so a step has two matmuls in a row."""

    gate_sizes = (1, 1, 1)
    recurrent_sizes = (2, 1)

    def gates(self, x: Tensor, h: Tensor, recurrent: Linears, bias: Tensors) -> Tensors:
        x_keep, x_reset, x_new = ops.split(x, 3, axis=-1)
        h_keep, h_reset = ops.split(recurrent[0](h), 2, axis=-1)
        reset = x_reset + h_reset
        return x_keep + h_keep, reset, x_new + recurrent[1](self._reset(reset, h))

    def update(self, gates: Tensors, state: Tensors) -> Tensors:
        keep = self.recurrent_activation(gates[0])
        return (keep * state[0] + (1 - keep) * self.activation(gates[2]),)

    def backward(self, gates: Tensors, d_gates: Tensors, h: Tensor, transposed: Linears) -> Pair:
        d_keep, _, d_new = d_gates
        d_reset, d_h = xla.vjp(self._reset, (gates[1], h), transposed[1](d_new))
        d_h += transposed[0](ops.concatenate([d_keep, d_reset], axis=-1))
        return (d_keep, d_reset, d_new), d_h

    def products(self, gates: Tensors, d_gates: Tensors, h: Tensor) -> list[tuple[Tensor, Tensor]]:
        d_both = ops.concatenate(d_gates[:2], axis=-1)
        return [(h, d_both), (self._reset(gates[1], h), d_gates[2])]

    def _reset(self, reset: Tensor, h: Tensor) -> Tensor:
        return self.recurrent_activation(reset) * h


class Projection(NamedTuple):
    """`x @ kernel`, with dropout on `x` as Keras' cells apply it.

    `x` is `(lanes, features)` or `(steps, lanes, features)`. A kernel with a leading axis holds
    one matrix for each direction, and each direction has an equal share of the lanes.
    """

    kernel: Tensor  # (features, gates * units)
    # There is no mask, one for all gates, or one for each gate. Each is (rows, features).
    masks: tuple[Tensor, ...] = ()

    def __call__(self, x: Tensor) -> Tensor:
        return _join(list(map(_product, self._dropped(x), self._by_mask(self.kernel))))

    def transposed(self) -> "Transposed":
        kernels = (ops.swapaxes(k, -1, -2) for k in self._by_mask(self.kernel))
        return Transposed(tuple(kernels), self.masks)

    def kernel_gradient(self, x: Tensor, d_product: Tensor) -> Tensor:
        """From all slots of a chunk."""

        def gradient(x: Tensor, d: Tensor) -> Tensor:
            if len(self.kernel.shape) == 3:
                return ops.einsum("tdlf,tdlg->dfg", *(by_direction(y, self.kernel) for y in (x, d)))
            if xla.may_shard():
                return ops.einsum("tlf,tlg->fg", x, d)
            return ops.matmul(ops.transpose(_flat(x)), _flat(d))

        return _join(list(map(gradient, self._dropped(x), self._by_mask(d_product))))

    def _dropped(self, x: Tensor) -> list[Tensor]:
        return [x * mask for mask in self.masks] or [x]

    def _by_mask(self, columns: Tensor) -> list[Tensor]:
        parts = len(self.masks)
        return ops.split(columns, parts, axis=-1) if parts > 1 else [columns]


class Transposed(NamedTuple):
    """Takes the gradient of a projection's product to that of its `x`.

    The kernel is transposed once, as XLA's CPU matmul is slow to do it at each step.
    """

    kernels: tuple[Tensor, ...]
    masks: tuple[Tensor, ...]

    def __call__(self, d_product: Tensor) -> Tensor:
        if not self.masks:
            return _product(d_product, self.kernels[0])
        parts = ops.split(d_product, len(self.masks), axis=-1)
        each = zip(parts, self.kernels, self.masks, strict=True)
        first, *rest = (_product(d, kernel) * mask for d, kernel, mask in each)
        return sum(rest, first)


def by_direction(x: Tensor, weight: Tensor) -> Tensor:
    """Splits the lanes of `x` into the directions that `weight` has."""
    *steps, lanes, size = ops.shape(x)
    return ops.reshape(x, (*steps, weight.shape[0], lanes // weight.shape[0], size))


def _flat(x: Tensor) -> Tensor:
    """The slots of a chunk along one axis, which a CPU multiplies fastest."""
    return ops.reshape(x, (-1, x.shape[-1]))


def _product(x: Tensor, kernel: Tensor) -> Tensor:
    if len(kernel.shape) == 2:
        if len(x.shape) == 2 or xla.may_shard():  # Flat slots could not stay sharded.
            return ops.matmul(x, kernel)
        return ops.reshape(ops.matmul(_flat(x), kernel), (*ops.shape(x)[:2], kernel.shape[1]))
    steps = "t" * (len(x.shape) - 2)
    y = ops.einsum(f"{steps}dlf,dfg->{steps}dlg", by_direction(x, kernel), kernel)
    return ops.reshape(y, (*ops.shape(x)[:-1], kernel.shape[2]))


def _join(parts: list[Tensor]) -> Tensor:
    return ops.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
