"""A kernel with its dropout masks, and the two gradients of their product.

The other operand is `(lanes, features)` or `(steps, lanes, features)`. A kernel with a leading
axis holds one matrix for each direction, and each direction has an equal share of the lanes.
"""

from typing import NamedTuple

from keras import ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Tensor


class Projection(NamedTuple):
    """`x @ kernel`, with dropout on `x` as Keras' cells apply it."""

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
        first, *rest = (
            _product(d, kernel) * mask
            for d, kernel, mask in zip(parts, self.kernels, self.masks, strict=True)
        )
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
