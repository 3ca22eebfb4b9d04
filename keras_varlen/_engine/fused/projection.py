"""A kernel with its dropout masks, and the two gradients of their product."""

from typing import NamedTuple

from keras import ops

from keras_varlen._backend.types import Tensor


class Projection(NamedTuple):
    """`x @ kernel`, with dropout on `x` as Keras' cells apply it."""

    kernel: Tensor  # (features, gates * units)
    # There is no mask, one for all gates, or one for each gate. Each is (rows, features).
    masks: tuple[Tensor, ...] = ()

    def __call__(self, x: Tensor) -> Tensor:
        pairs = zip(self._dropped(x), self._by_mask(self.kernel), strict=True)
        return _join([ops.matmul(part, kernel) for part, kernel in pairs])

    def transposed(self) -> "Transposed":
        return Transposed(tuple(ops.transpose(k) for k in self._by_mask(self.kernel)), self.masks)

    def kernel_gradient(self, x: Tensor, d_product: Tensor) -> Tensor:
        pairs = zip(self._dropped(x), self._by_mask(d_product), strict=True)
        return _join([ops.matmul(ops.transpose(part), d) for part, d in pairs])

    def _dropped(self, x: Tensor) -> list[Tensor]:
        return [x * mask for mask in self.masks] or [x]

    def _by_mask(self, columns: Tensor) -> list[Tensor]:
        parts = len(self.masks)
        return ops.split(columns, parts, axis=1) if parts > 1 else [columns]


class Transposed(NamedTuple):
    """Takes the gradient of a projection's product to that of its `x`.

    The kernel is transposed once, as XLA's CPU matmul is slow to do it at each step.
    """

    kernels: tuple[Tensor, ...]
    masks: tuple[Tensor, ...]

    def __call__(self, d_product: Tensor) -> Tensor:
        if not self.masks:
            return ops.matmul(d_product, self.kernels[0])
        parts = ops.split(d_product, len(self.masks), axis=1)
        first, *rest = (
            ops.matmul(d, kernel) * mask
            for d, kernel, mask in zip(parts, self.kernels, self.masks, strict=True)
        )
        return sum(rest, first)


def _join(parts: list[Tensor]) -> Tensor:
    return ops.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
