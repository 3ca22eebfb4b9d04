"""The edit distance between the rows of two padded batches."""

from keras import ops

from keras_varlen._backend import native, staged
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking


@staged
def distance(a: Tensor, a_lengths: Tensor, b: Tensor, b_lengths: Tensor) -> Tensor:
    """The fewest insertions, deletions and substitutions, for int32 rows padded on the right.

    Entry `i` of diagonal `k` is the distance between `a[:i]` and `b[:k - i]`. It depends only
    on the two diagonals before, so the loop computes a whole diagonal at a time.
    """
    a, b = native.pad(a, [(0, 0), (1, 0)]), native.pad(b, [(0, 0), (1, 0)])
    i, ends = ops.arange(ops.shape(a)[1], dtype="int32"), a_lengths + b_lengths
    last = ops.max(masking.extend(ends, 1, 0))

    def earlier(diagonal: Tensor) -> Tensor:
        return ops.take(diagonal, ops.maximum(i - 1, 0), axis=1)

    def advance(k: Tensor, older: Tensor, old: Tensor, found: Tensor) -> tuple[Tensor, ...]:
        differs = a != ops.take(b, ops.clip(k - i, 0, ops.shape(b)[1] - 1), axis=1)
        new = ops.minimum(
            ops.minimum(old, earlier(old)) + 1, earlier(older) + ops.cast(differs, "int32")
        )
        new = native.where((i == 0) | (i >= k), k, new)  # One of the two prefixes is empty.
        here = native.take_steps(new, ops.expand_dims(a_lengths, 1))[:, 0]
        return k + 1, old, new, native.where(ends == k, here, found)

    start = ops.ones_like(last), *map(ops.zeros_like, (a, a, ends))
    return ops.while_loop(lambda k, *_: k <= last, advance, start)[3]
