"""How each kind of loss scores masked predictions, before weights and the reduction.

`scorer_of` gives every loss the same form, a `Scorer`, so `Masked` knows no kinds of loss.
"""

import functools
import inspect
import weakref
from typing import Any, Protocol

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import sizes_agree, to_tensor
from keras_varlen._keras import LossFunctionWrapper, compiled, get_mask, map_predictions
from keras_varlen._reading import Call, Spec, read
from keras_varlen.losses import _functions, _last_axis, _targets
from keras_varlen.losses._targets import Scores, filled_rows

_OTHER_LABELS = "For labels that do not follow the steps, pass per_step=False."
_ties_labels: weakref.WeakKeyDictionary[keras.losses.Loss, bool] = weakref.WeakKeyDictionary()


class Scorer(Protocol):
    def __call__(self, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any, /) -> Scores: ...


def takes_mask(loss: Any) -> bool:
    """Whether a function, or a loss object's `call`, has a parameter `mask` to fill."""
    function = loss.call if isinstance(loss, keras.losses.Loss) else loss
    if isinstance(loss, LossFunctionWrapper):
        function = functools.partial(loss.fn, **compiled.loss_options(loss))
    found = inspect.signature(function).parameters.get("mask") if callable(function) else None
    return found is not None and any(found.default is each for each in (found.empty, None))


def scorer_of(loss: keras.losses.Loss, per_step: bool | None) -> Scorer:
    if takes_mask(loss):
        return functools.partial(_with_mask, loss, per_step)
    if per_step is False:
        raise ValueError(
            f"per_step=False needs a loss that takes `(y_true, y_pred, mask)`. {loss.name!r} "
            "has no parameter `mask`."
        )
    if isinstance(loss, keras.losses.Circle):
        raise ValueError(
            "`Circle` compares the rows of a batch, not steps. Pool each row, and use "
            "the loss without `Masked`."
        )
    return functools.partial(_overlap if isinstance(loss, _targets.OVERLAPS) else _each_step, loss)


def _each_step(
    loss: keras.losses.Loss, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any
) -> Scores:
    function, options = _functions.of_loss(loss), compiled.loss_options(loss)
    if (rows := _last_axis.score(function, options, y_true, y_pred, mask, weights)) is not None:
        return rows
    given = _targets.cast(y_true, y_pred, mask, loss.dtype)
    pair = _targets.hide_padding(*given, _targets.counted(mask, weights))
    values = loss.call(*pair)
    rank, axis = len(pair[1].shape), compiled.loss_axis(loss)
    levels = range(1, len(mask.shape))  # Time, and the inner axis if there is one
    if len(values.shape) < len(mask.shape) or (isinstance(axis, int) and axis % rank in levels):
        raise ValueError(
            f"`Masked` needs a value for each step, but {loss.name!r} reduces over time, "
            "padding included. Have it reduce the last axis only. For one value a row, give it "
            "the parameters `(y_true, y_pred, mask)`."
        )
    if finding := _functions.mixing(loss, pair, mask):
        raise ValueError(
            f"`Masked` needs a value for each step alone, but padding can change {loss.name!r}: "
            f"{finding}. Give it the parameters `(y_true, y_pred, mask)`, "
            "and return one value a row."
        )
    if len(y_pred.shape) == len(mask.shape) and not _functions.is_known(function):
        _functions.require_elementwise(loss, loss.call, pair, mask)
    kept = get_mask(values)  # From `ignore_class`
    if kept is not None and weights is not None:  # The divisor goes by the labels as given.
        given = _targets.hide_padding(*given, mask)
        if (ignored := options.get("ignore_class")) is None:
            kept = get_mask(loss.call(*given))
        else:
            kept = ops.reshape(given[0] != ignored, ops.shape(kept))
    return Scores(values, mask if kept is None else mask & kept)


def _overlap(
    loss: keras.losses.Loss, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any
) -> Scores:
    """`Dice` and `Tversky` sum over some axes, to which zeros add nothing."""
    rank, levels = len(y_pred.shape), set(range(1, len(mask.shape)))
    axes = range(rank) if loss.axis is None else keras.tree.flatten(loss.axis)
    pooled = {axis % rank for axis in axes}
    if 0 in pooled and len(pooled) < rank:
        raise ValueError(f"`Masked` cannot pool rows along axis={loss.axis}. Use axis=None.")
    if 1 in pooled and not levels <= pooled:
        raise ValueError(f"`Masked` cannot pool steps but not inner steps, along axis={loss.axis}.")
    steps = _targets.counted(mask, weights)
    pair = _targets.hide_padding(*_targets.cast(y_true, y_pred, mask, loss.dtype), steps)
    values = loss.call(*(masking.fill(y, steps) for y in pair))
    if 1 in pooled:
        return Scores(values, filled_rows(mask))
    return Scores(values, masking.steps_of(mask) if levels & pooled else mask)


def _with_mask(
    loss: keras.losses.Loss,
    per_step: bool | None,
    y_true: Any,
    y_pred: Tensor,
    mask: Tensor,
    weights: Any,
) -> Scores:
    """A user's loss that reads the mask itself, and gives one value a row."""
    if not native.is_ragged(y_true):
        y_true = ops.cast(to_tensor(y_true), loss.dtype)
    aligned = per_step is not False and len(y_true.shape) > 1
    if aligned and per_step is None and not native.is_ragged(y_true):
        aligned = _follows_steps(loss, y_true, y_pred, mask)
    if aligned:
        steps = _targets.counted(mask, weights)
        y_true = masking.fill(
            _targets.zeros_at_padding(y_true, mask, loss.dtype, _OTHER_LABELS), steps
        )
    elif weights is None or native.is_ragged(y_true):
        steps = mask
    else:
        rows = _targets.weighted_rows(weights, ops.shape(mask)[0])
        y_true, steps = masking.fill(y_true, rows), masking.fill(mask, rows)
    y_pred = map_predictions(lambda y: masking.fill(ops.cast(y, loss.dtype), steps), y_pred)
    values = _call_with_mask(loss, y_true, y_pred, steps)
    values = values[:, 0] if tuple(values.shape[1:]) == (1,) else values
    if len(values.shape) != 1 or not sizes_agree(values.shape, mask.shape):
        raise ValueError(
            f"{loss.name!r} takes the mask, so it must return one value a row, of shape "
            f"(batch,). Received shape {tuple(values.shape)}. For a value at each step, leave "
            "out the parameter `mask`."
        )
    return Scores(values, filled_rows(mask), steps if aligned else None)


def _call_with_mask(loss: keras.losses.Loss, y_true: Any, y_pred: Tensor, mask: Tensor) -> Tensor:
    if isinstance(loss, LossFunctionWrapper):
        return loss.fn(y_true, y_pred, **compiled.loss_options(loss) | {"mask": mask})
    return loss.call(y_true, y_pred, mask=mask)


def _follows_steps(loss: keras.losses.Loss, y_true: Tensor, y_pred: Tensor, mask: Tensor) -> bool:
    """Whether labels have an entry for each step: the loss then takes them at no other width."""
    if not isinstance(y_true.shape[1], int):
        return True  # Their width varies, as no vector's does.
    if y_true.shape[1] == 1:  # This fits any width, and a row that has any step keeps it.
        return False
    if loss not in _ties_labels:
        specs = [
            Spec.of(y_true, None),
            *(Spec.of(y, mask)._replace(mask_rank=0) for y in (y_pred, mask)),
        ]
        found = read(Call(lambda x, _: _call_with_mask(loss, *x), specs), training=(False,))
        _ties_labels[loss] = not found.outputs or found.is_fixed
    if not _ties_labels[loss] and mask.shape[1] == y_true.shape[1]:
        raise ValueError(
            f"The labels of {loss.name!r} are as long as the batch is wide, but it does not pair "
            "them with the steps. Pass per_step=False to `Masked` if they are a vector for each "
            "row, or per_step=True to have zeros at their padding."
        )
    return _ties_labels[loss]
