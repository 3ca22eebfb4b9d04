"""Normalisation by the statistics of valid steps. Padded outputs are zero."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.lengths import is_two_levels
from keras_varlen._core.values import at_least_float32, to_numpy
from keras_varlen._host.padding import unpad
from keras_varlen._keras import get_mask
from keras_varlen._keras.subclassing import CustomMoments
from keras_varlen.layers._base import SequenceLayer, with_mask


def _refuse_axes(layer: keras.Layer, expected: str) -> ValueError:
    return ValueError(
        f"Layer {layer.name!r} cannot honour a mask with axis={layer.axis}. It needs {expected}."
    )


@keras.saving.register_keras_serializable("keras_varlen")
class BatchNormalization(SequenceLayer, CustomMoments, keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization` whose statistics count only valid steps.

    Outputs are zero at padded steps and carry the mask. With `synchronized=True`, the
    statistics cover the valid steps of all replicas. A batch with no valid step leaves the
    moving statistics unchanged.
    """

    time_behaviour = "stepwise"  # Outside training. `call` raises if `axis` is time.

    _depth = 2

    def call(
        self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
    ) -> Tensor:
        x = inputs
        if len(getattr(mask, "shape", ())) != 1:  # After `Masking` on vectors, it marks whole rows.
            x, mask = self._masked_input(inputs, None, mask)
        if mask is None:
            return super().call(x, training=training)
        if self.axis % len(x.shape) < len(mask.shape):
            raise _refuse_axes(self, "an axis of features")
        valid = masking.spread(mask, ops.shape(x)[:-1])
        y = super().call(masking.fill(x, mask), training=training, mask=valid)
        return with_mask(masking.fill(y, mask), mask)

    def _masked_moments(self, x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        return masking.masked_moments(self, x, valid)


@keras.saving.register_keras_serializable("keras_varlen")
class GroupNormalization(SequenceLayer, keras.layers.GroupNormalization):
    """`keras.layers.GroupNormalization` with the statistics of each row's valid steps."""

    time_behaviour = "global"

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, None, mask)
        if mask is None:
            return x if 0 in x.shape else super().call(x)
        if len(x.shape) < 3 or self.axis % len(x.shape) != len(x.shape) - 1:
            raise _refuse_axes(self, "the features on the last axis")

        rank, features, x = len(x.shape), x.shape[-1], at_least_float32(x)
        steps, size = ops.maximum(masking.count(mask), 1), features // self.groups

        def mean(values: Tensor) -> Tensor:
            """The mean of each feature's group. Summing time first leaves little to regroup."""
            total = ops.sum(values, axis=1)
            total = ops.mean(total, axis=tuple(range(1, rank - 2))) if rank > 3 else total
            groups = ops.mean(ops.reshape(total, (-1, self.groups, size)), axis=2)
            each = ops.repeat(groups / masking.to_rank(ops.cast(steps, x.dtype), 2), size, axis=1)
            return ops.reshape(each, (-1, *[1] * (rank - 2), features))

        centred = masking.fill(x - mean(masking.fill(x, mask)), mask)
        factor = ops.rsqrt(mean(ops.square(centred)) + self.epsilon)
        y = centred * (factor * ops.cast(self.gamma, x.dtype) if self.scale else factor)
        if self.center:
            y = y + ops.cast(self.beta, y.dtype)
        return with_mask(masking.fill(ops.cast(y, self.compute_dtype), mask), mask)


@keras.saving.register_keras_serializable("keras_varlen")
class Normalization(SequenceLayer, keras.layers.Normalization):
    """`keras.layers.Normalization`, whose `adapt` counts only valid steps.

    Examples:
        >>> layer = kv.layers.Normalization()
        >>> layer.adapt(np.array([[[1.0], [3.0], [np.nan]]]), valid_length=[2])
        >>> keras.ops.convert_to_numpy(layer.mean).item()
        2.0
    """

    time_behaviour = "stepwise"  # `call` raises if `axis` is time.

    _depth = 2
    _assumed: str | None = None  # Whether `adapt` took ambiguous arrays for rows or for batches

    def _prepare_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        x = args[0]
        if self._assumed and hasattr(x, "shape") and len(x.shape) != len(self.mean.shape):
            raise ValueError(
                f"The `adapt` of layer {self.name!r} read {self._assumed}, which does not suit "
                f"an input of shape {tuple(x.shape)}. Call `build` with that shape on a new "
                "layer before `adapt`, or count `axis` from the end."
            )
        return args, kwargs

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None and not native.is_ragged(inputs):
            return super().call(inputs)
        valid: Tensor
        x, valid = self._masked_input(inputs, None, mask)
        self._check_axes(len(x.shape), len(valid.shape))
        return with_mask(masking.fill(super().call(x), valid), valid)

    def _check_axes(self, rank: int, masked_axes: int = 2) -> None:
        if any(axis % rank < masked_axes for axis in self.axis):
            raise _refuse_axes(self, "axes of features, or None")

    def adapt(self, data: Any, valid_length: Any = None) -> None:
        """Sets the mean and variance to those of the valid steps.

        Args:
            data: Unpadded sequences, one batch, or an iterable or dataset of batches. A batch
                is a padded array with `valid_length`, the pair `(x, valid_length)`, or a masked
                or ragged tensor. In any other batch, all steps count. As in `fit`, a tuple from
                a dataset means `(inputs, targets)`, so a dataset must nest the pair: `((x,
                valid_length), y)`.
            valid_length: The lengths of `data`, if that is one padded array. For sequences of
                sequences, pass the pair `(outer, inner)` that `kv.pad(..., depth=2)` returns.
        """
        is_dense = hasattr(data, "shape") and not native.is_ragged(data) and data.dtype != object
        if is_dense and valid_length is None and get_mask(data) is None:
            return super().adapt(data)
        count, mean, squares = 0, 0.0, 0.0
        rank = len(self.mean.shape) if self.built else None
        data = data if valid_length is None else (data, valid_length)
        batches = _ValidSteps(data, self.axis, rank)
        for steps, masked_axes in batches:
            if not self.built:
                self.build((None,) * masked_axes + steps.shape[masked_axes:])
            self._check_axes(steps.ndim, masked_axes)
            kept = {axis % steps.ndim for axis in self.axis}
            axes = tuple(axis for axis in range(steps.ndim) if axis not in kept)
            if more := int(np.prod([steps.shape[axis] for axis in axes])):
                shift, share = steps.mean(axes) - mean, more / (count + more)
                squares = squares + steps.var(axes) * more + shift**2 * count * share
                count, mean = count + more, mean + shift * share
        if not count:
            raise ValueError("`data` has no valid step to adapt to.")
        self.adapt_mean.assign(np.asarray(mean, self.adapt_mean.dtype))
        self.adapt_variance.assign(np.asarray(squares / count, self.adapt_mean.dtype))
        self.finalize_state()
        self._assumed = batches.assumed or self._assumed
        return None


class _ValidSteps:
    """The valid steps of each batch, in float64, and the number of axes that held them.

    Steps are shaped like the layer's input: `(steps, 1, ...)`, or `(steps, 1, 1, ...)` from
    two levels. A plain array of three axes or more may be a row or a batch. The layer's
    `axis` and, if it is built, its `rank` tell which. Where they leave both open and the
    statistics would differ, `assumed` says how such arrays were read.
    """

    def __init__(self, data: Any, axis: Sequence[int], rank: int | None) -> None:
        self._data, self._axis, self._rank = data, axis, rank
        self._are_rows: bool | None = None
        self.assumed: str | None = None

    def __iter__(self) -> Iterator[tuple[np.ndarray, int]]:
        for batch in self._batches():
            steps, axes = self._steps(batch[0] if isinstance(batch, tuple) else batch)
            yield np.expand_dims(steps, tuple(range(1, axes))).astype("float64"), axes

    def _batches(self) -> Iterator[Any]:
        data = self._data
        if isinstance(data, keras.utils.PyDataset):
            return (data[index] for index in range(len(data)))
        return iter([(data,)] if isinstance(data, tuple) or ops.is_tensor(data) else data)

    def _steps(self, x: Any) -> tuple[np.ndarray, int]:
        if isinstance(x, tuple):
            padded, lengths = x
            rows, axes = unpad(padded, lengths), 2
            if is_two_levels(lengths):
                rows, axes = [inner for row in rows for inner in row], 3
            return np.concatenate([np.zeros((0, *np.shape(padded)[axes:])), *rows]), axes
        if native.is_ragged(x):
            return to_numpy(x.values), 2
        if get_mask(x) is not None:
            mask = to_numpy(get_mask(x))
            return to_numpy(x)[mask], mask.ndim
        array = to_numpy(x)
        if array.ndim < 3:
            return array, 2
        if self._are_rows is None:
            self._are_rows = self._reads_as_rows(array.shape)
        return array if self._are_rows else array.reshape(-1, *array.shape[2:]), 2

    def _reads_as_rows(self, shape: tuple[int, ...]) -> bool:
        def fits(rank: int) -> bool:
            return all(-rank <= axis < rank and axis % rank >= 2 for axis in self._axis)

        rank = len(shape)
        if self._rank in (rank, rank + 1) and any(axis >= 0 for axis in self._axis):
            return self._rank == rank + 1
        if not fits(rank):
            return fits(rank + 1)
        if all(axis < 0 for axis in self._axis):
            return False  # Both readings give the same statistics.

        are_rows = False  # As Keras reads a dataset or a generator
        holds_objects = getattr(self._data, "dtype", None) == np.dtype("O")
        if isinstance(self._data, list) or holds_objects:
            shapes = [np.shape(x) for x in self._data if hasattr(x, "shape") or len(x)]
            if len({other[1:] for other in shapes}) > 1:
                return False  # Rows differ on their first axis alone.
            sizes = [other[0] for other in shapes]
            cut_evenly = len(set(sizes[:-1])) < 2 and sizes[-1] <= sizes[0]
            are_rows = not cut_evenly or shape[-1] == 1
        self.assumed = f"arrays of shape {shape} as {'rows' if are_rows else 'batches'}"
        return are_rows
