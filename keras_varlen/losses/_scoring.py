"""How each kind of loss scores masked predictions, before weights and the reduction.

`scorer_of` gives every loss the same form, a `Scorer`, so `Masked` knows no kinds of loss.
"""

import functools
import inspect
import weakref
from typing import Any, NamedTuple, Protocol

import keras
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import sizes_agree, to_tensor
from keras_varlen._keras import LossFunctionWrapper, from_keras, get_mask, map_predictions, training
from keras_varlen._reading import Call, Spec, read
from keras_varlen.losses import _targets

_OTHER_LABELS = "For labels that do not follow the steps, pass per_step=False."
_ties_labels: weakref.WeakKeyDictionary[keras.losses.Loss, bool] = weakref.WeakKeyDictionary()
_stepwise: weakref.WeakSet[keras.losses.Loss] = weakref.WeakSet()


class Scores(NamedTuple):
    values: Tensor  # For each step, for each row, or a scalar for the batch
    valid: Tensor  # Which of the values count, along their leading axes
    aligned: bool = False  # Whether a row's value comes from labels for each of its steps


class Scorer(Protocol):
    def __call__(self, y_true: Any, y_pred: Tensor, mask: Tensor, /) -> Scores: ...


def takes_mask(loss: Any) -> bool:
    """Whether a function, or a loss object's `call`, has a parameter `mask` to fill."""
    function = loss.call if isinstance(loss, keras.losses.Loss) else loss
    if isinstance(loss, LossFunctionWrapper):
        function = functools.partial(loss.fn, **training.loss_options(loss))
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


def filled_rows(mask: Tensor) -> Tensor:
    return ops.any(masking.steps_of(mask), axis=1)


def _each_step(loss: keras.losses.Loss, y_true: Any, y_pred: Tensor, mask: Tensor) -> Scores:
    rank, axis = len(y_pred.shape), training.loss_axis(loss)
    pair = _targets.hide_padding(*_targets.cast(y_true, y_pred, mask, loss.dtype), mask)
    values = loss.call(*pair)
    levels = range(1, len(mask.shape))  # Time, and the inner axis if there is one
    along_time = rank > len(mask.shape) and isinstance(axis, int) and axis % rank in levels
    if len(values.shape) < len(mask.shape) or along_time:
        raise ValueError(
            f"`Masked` needs a value for each step, but {loss.name!r} reduces over time, "
            "padding included. Have it reduce the last axis only. For one value a row, give it "
            "the parameters `(y_true, y_pred, mask)`."
        )
    _require_stepwise(loss, [Spec.of(y, mask)._replace(mask_rank=0) for y in pair])
    ignored = get_mask(values)  # From `ignore_class`
    return Scores(values, mask if ignored is None else mask & ignored)


def _require_stepwise(loss: keras.losses.Loss, specs: list[Spec]) -> None:
    """Reads a user's function, once. Its value at a step must not depend on any other step."""
    function = loss.fn if isinstance(loss, LossFunctionWrapper) else type(loss).call
    if loss in _stepwise or from_keras(function):
        return
    specs = [spec._replace(is_zeroed=False) for spec in specs]
    found = read(Call(lambda pair, _: loss.call(*pair), specs), training=(False,))
    if not found.is_stepwise:
        finding = found.finding if found.problem else "it depends on the places of the steps"
        raise ValueError(
            f"`Masked` needs a value for each step alone, but padding can change {loss.name!r}: "
            f"{finding}. Give it the parameters `(y_true, y_pred, mask)`, "
            "and return one value a row."
        )
    _stepwise.add(loss)


def _overlap(loss: keras.losses.Loss, y_true: Any, y_pred: Tensor, mask: Tensor) -> Scores:
    """`Dice` and `Tversky` sum over some axes, to which zeros add nothing."""
    rank, levels = len(y_pred.shape), set(range(1, len(mask.shape)))
    axes = range(rank) if loss.axis is None else keras.tree.flatten(loss.axis)
    pooled = {axis % rank for axis in axes}
    if 0 in pooled and len(pooled) < rank:
        raise ValueError(f"`Masked` cannot pool rows along axis={loss.axis}. Use axis=None.")
    if 1 in pooled and not levels <= pooled:
        raise ValueError(f"`Masked` cannot pool steps but not inner steps, along axis={loss.axis}.")
    pair = _targets.hide_padding(*_targets.cast(y_true, y_pred, mask, loss.dtype), mask)
    values = loss.call(*(masking.fill(y, mask) for y in pair))
    if 1 in pooled:
        return Scores(values, filled_rows(mask))
    return Scores(values, masking.steps_of(mask) if levels & pooled else mask)


def _with_mask(
    loss: keras.losses.Loss, per_step: bool | None, y_true: Any, y_pred: Tensor, mask: Tensor
) -> Scores:
    """A user's loss that reads the mask itself, and gives one value a row."""
    if not native.is_ragged(y_true):
        y_true = ops.cast(to_tensor(y_true), loss.dtype)
    aligned = per_step is not False and len(y_true.shape) > 1
    if aligned and per_step is None and not native.is_ragged(y_true):
        aligned = _follows_steps(loss, y_true, y_pred, mask)
    if aligned:
        y_true = _targets.zeros_at_padding(y_true, mask, loss.dtype, _OTHER_LABELS)
    y_pred = map_predictions(lambda y: masking.fill(ops.cast(y, loss.dtype), mask), y_pred)
    values = _call_with_mask(loss, y_true, y_pred, mask)
    values = values[:, 0] if tuple(values.shape[1:]) == (1,) else values
    if len(values.shape) != 1 or not sizes_agree(values.shape, mask.shape):
        raise ValueError(
            f"{loss.name!r} takes the mask, so it must return one value a row, of shape "
            f"(batch,). Received shape {tuple(values.shape)}. For a value at each step, leave "
            "out the parameter `mask`."
        )
    return Scores(values, filled_rows(mask), aligned)


def _call_with_mask(loss: keras.losses.Loss, y_true: Any, y_pred: Tensor, mask: Tensor) -> Tensor:
    if isinstance(loss, LossFunctionWrapper):
        return loss.fn(y_true, y_pred, **training.loss_options(loss) | {"mask": mask})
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
