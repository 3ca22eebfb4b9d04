"""Differentiable, compilable operations on padded tensors of rank 2 and up.

`valid_length` gives each row's valid prefix. Without it, the `sequence_` functions take
every row for full. All of these also take the symbolic tensors of a functional model.
"""

import numbers
from typing import Any

import keras

from keras_varlen import _keras, _reading
from keras_varlen._backend import native as _native
from keras_varlen._backend.types import Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking as _masking
from keras_varlen._core import values as _values
from keras_varlen._engine.labelling.chain import Chain as _Chain

__all__ = [
    "crf_log_likelihood",
    "get_mask",
    "length_to_mask",
    "mask_to_length",
    "sequence_last",
    "sequence_mask",
    "sequence_reverse",
]


def sequence_mask(
    x: Tensor, valid_length: Any = None, padding_value: Any = 0, *, time_major: bool = False
) -> Tensor:
    """Overwrites the padding of `x` with `padding_value`.

    Args:
        x: Shape `(batch, time, ...)`, or `(time, batch, ...)` if `time_major`.
        valid_length: Each row's number of valid steps.
        padding_value: A value that the dtype of `x` can hold.
        time_major: Whether time is axis 0.

    Examples:
        >>> keras.ops.convert_to_numpy(kv.ops.sequence_mask([[1, 2, 3]], [2], -1)).tolist()
        [[1, 2, -1]]
    """
    if _is_symbolic(x, valid_length):
        return _SequenceOp("sequence_mask")(
            x, valid_length, padding_value=padding_value, time_major=time_major
        )
    if _reading.is_reading() and valid_length is not None:
        return _reading.stand_in(x, (x, valid_length), is_zeroed=not (padding_value or time_major))
    x, mask = _batch_major(x, valid_length, time_major)
    return _swap(_masking.fill(x, mask, padding_value), time_major)


def sequence_last(x: Tensor, valid_length: Any = None, *, time_major: bool = False) -> Tensor:
    """Each row's last valid step, shaped `(batch, ...)`. An empty row gives zeros.

    Examples:
        >>> keras.ops.convert_to_numpy(kv.ops.sequence_last([[1, 2], [3, 4]], [1, 0])).tolist()
        [1, 0]
    """
    if _is_symbolic(x, valid_length):
        return _SequenceOp("sequence_last")(x, valid_length, time_major=time_major)
    if _reading.is_reading() and valid_length is not None:
        return _reading.stand_in(_swap(x, time_major)[:, 0], (x, valid_length))
    return _masking.take_last(*_batch_major(x, valid_length, time_major))


def sequence_reverse(x: Tensor, valid_length: Any = None, *, time_major: bool = False) -> Tensor:
    """Reverses each row's valid steps. The padding stays in place, unchanged.

    Examples:
        >>> keras.ops.convert_to_numpy(kv.ops.sequence_reverse([[1, 2, 9]], [2])).tolist()
        [[2, 1, 9]]
    """
    if _is_symbolic(x, valid_length):
        return _SequenceOp("sequence_reverse")(x, valid_length, time_major=time_major)
    if _reading.is_reading() and valid_length is not None:
        return _reading.stand_in(x, (x, valid_length))
    x, mask = _batch_major(x, valid_length, time_major)
    step = keras.ops.arange(keras.ops.shape(x)[1], dtype="int32")
    source = keras.ops.where(mask, _masking.count(mask)[:, None] - 1 - step, step)
    return _swap(_native.take_steps(x, source), time_major)


def crf_log_likelihood(
    scores: Tensor, tags: Any, transitions: Any, valid_length: Any = None
) -> Tensor:
    """The log-probability of each row's tags under a linear-chain CRF, shaped `(batch,)`.

    An empty row gives 0, and a forbidden path `-inf`. A tag that is out of range raises or,
    where nothing can, gives NaN. The result has at least the precision of float32.

    Args:
        scores: The score of each tag at each step, `(batch, time, tags)`.
        tags: Integers of shape `(batch, time)`, which may hold anything at padding.
        transitions: The score of each pair `[previous, next]`. `-inf` forbids a pair.
        valid_length: Each row's length. Without it, the Keras mask of `scores` counts.

    Examples:
        >>> scores, transitions = np.zeros((1, 3, 2)), np.zeros((2, 2))
        >>> found = kv.ops.crf_log_likelihood(scores, [[0, 1, 9]], transitions, [2])
        >>> round(float(keras.ops.exp(found[0])), 4)  # One of four paths
        0.25
    """
    if _is_symbolic(scores, tags, transitions, valid_length):
        transitions = _values.graph_argument(transitions, "transitions")
        return _SequenceOp("crf_log_likelihood")(scores, tags, transitions, valid_length)
    attached, scores = _keras.get_mask(scores), _values.to_tensor(scores)
    _lengths.check_rank(scores, "scores")
    if _reading.is_reading():
        is_told = valid_length is not None or attached is not None
        like = _values.at_least_float32(scores[:, 0, 0])
        return _reading.stand_in(like, (scores, tags, transitions, valid_length), is_told)
    mask = _lengths.choose_mask(scores, valid_length, None, attached)
    return _Chain.of(scores, transitions, mask).log_likelihood(tags)


def get_mask(x: Tensor) -> Tensor | None:
    """The Keras mask that is attached to `x`, or None.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.ones((1, 3, 2)), [2])
        >>> keras.ops.convert_to_numpy(kv.ops.get_mask(x)).tolist()
        [[True, True, False]]
    """
    return _keras.get_mask(x)


def length_to_mask(valid_length: Any, max_length: Size, *, side: str = "right") -> Tensor:
    """The boolean `(batch, max_length)` mask of rows whose padding is on `side`.

    Examples:
        >>> keras.ops.convert_to_numpy(kv.ops.length_to_mask([1], 3, side="left")).tolist()
        [[False, False, True]]
    """
    if max_length is None:
        raise TypeError("`max_length` is required: it is the width of the mask.")
    if _is_symbolic(valid_length):
        return _SequenceOp("length_to_mask")(valid_length, max_length, side=side)
    if _reading.is_reading() and side == "right":
        like = keras.ops.zeros((valid_length.shape[0], max_length), "bool")
        return _reading.stand_in(like, valid_length, is_zeroed=True)
    _lengths.report(None, valid_length)
    if _values.is_traced(max_length):
        max_length = keras.ops.cast(max_length, "int32")
    elif keras.ops.is_tensor(max_length) or isinstance(max_length, numbers.Number):
        max_length = _values.to_numpy(max_length).item()
        _values.check_count("max_length", max_length, 0)
    return _lengths.mask_from_lengths(valid_length, None, max_length, side)


def mask_to_length(mask: Tensor) -> Tensor:
    """The number of valid steps in each row of a `(batch, time)` mask, as int32.

    Examples:
        >>> keras.ops.convert_to_numpy(kv.ops.mask_to_length([[True, False, True]])).tolist()
        [2]
    """
    if _is_symbolic(mask):
        return _SequenceOp("mask_to_length")(mask)
    mask = _values.to_tensor(mask)
    _lengths.check_rank(mask, "mask")
    return _masking.count(_lengths.tensor_mask(mask, *keras.ops.shape(mask)[:2]))


def _batch_major(x: Tensor, valid_length: Any, time_major: bool) -> tuple[Tensor, Tensor]:
    if _native.is_ragged(x):
        raise TypeError("`x` is ragged. Pad it first, with `kv.pad` or `kv.layers.Pad`.")
    x = _values.to_tensor(x)
    _lengths.check_rank(x, "x")
    x = _swap(x, time_major)
    mask = _lengths.choose_mask(x, valid_length, None, None)
    return x, _masking.full_mask(x) if mask is None else mask


def _swap(x: Tensor, time_major: bool) -> Tensor:
    return keras.ops.swapaxes(x, 0, 1) if time_major else x


def _is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, keras.KerasTensor) for value in values)


@keras.saving.register_keras_serializable("keras_varlen", "SequenceOp")
class _SequenceOp(keras.Operation):
    """A call of one of this module's functions, as a node of a functional model."""

    def __init__(self, function: str, name: str | None = None) -> None:
        _values.check_choice("function", function, tuple(__all__))
        super().__init__(name=name)
        self.function = function

    def call(self, *args: Any, **kwargs: Any) -> Tensor:
        return globals()[self.function](*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {"function": self.function, "name": self.name}
