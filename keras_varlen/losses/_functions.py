"""Finds the function behind a loss or a metric, and what the reader proves of a user's own."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_varlen._backend.types import Tensor
from keras_varlen._keras import LossFunctionWrapper, compiled
from keras_varlen._reading import Call, Spec, read, sums

OVERLAPS = (keras.losses.Dice, keras.losses.Tversky)
# The losses that are told apart by their class
CLASSES = {
    keras.losses.dice: keras.losses.Dice,
    keras.losses.tversky: keras.losses.Tversky,
    keras.losses.ctc: keras.losses.CTC,
    keras.losses.circle: keras.losses.Circle,
}
# For each loss or metric. An eager one asks at every step.
_findings: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def as_loss(identifier: Any) -> keras.losses.Loss:
    """A loss object from a name, a function or a loss object."""
    loss = crossentropy if identifier in ("crossentropy", "ce") else keras.losses.get(identifier)
    if isinstance(loss, keras.losses.Loss):
        return loss
    if loss in CLASSES:
        return CLASSES[loss]()
    return LossFunctionWrapper(loss, name=name_of(identifier))


def name_of(identifier: Any) -> str:
    return identifier if isinstance(identifier, str) else getattr(identifier, "__name__", "loss")


def _label_kind(y_true: Tensor, y_pred: Tensor) -> str:
    """The prefix of the Keras functions that suit these labels, chosen as `compile` does."""
    if y_pred.shape[-1] == 1:
        return "binary"
    sparse = len(y_true.shape) < len(y_pred.shape) or y_true.shape[-1] == 1
    return "sparse_categorical" if sparse else "categorical"


@keras.saving.register_keras_serializable("keras_varlen")
def crossentropy(y_true: Tensor, y_pred: Tensor, from_logits: bool = False) -> Tensor:
    function = getattr(keras.losses, f"{_label_kind(y_true, y_pred)}_crossentropy")
    return function(y_true, y_pred, from_logits=from_logits)


@keras.saving.register_keras_serializable("keras_varlen")
def accuracy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    return getattr(keras.metrics, f"{_label_kind(y_true, y_pred)}_accuracy")(y_true, y_pred)


def of_loss(loss: keras.losses.Loss) -> Any:
    """The function that decides a loss's values."""
    return loss.fn if type(loss).call is LossFunctionWrapper.call else type(loss).call


def is_known(function: Any) -> bool:
    known = *vars(keras.losses).values(), *vars(keras.metrics).values(), crossentropy, accuracy
    return any(function is each for each in known)


def callable_of(loss: Any) -> Any:
    """What computes a loss's values, with all its parameters. Keras' wrapper would hide `mask`."""
    if isinstance(loss, LossFunctionWrapper):
        return functools.partial(loss.fn, **compiled.loss_options(loss))
    return loss.call if isinstance(loss, keras.losses.Loss) else loss


def takes_mask(loss: Any) -> bool:
    """Whether a function, or a loss object's `call`, has a parameter `mask` to fill."""
    function = callable_of(loss)
    found = inspect.signature(function).parameters.get("mask") if callable(function) else None
    return found is not None and any(found.default is each for each in (found.empty, None))


def follows_steps(loss: keras.losses.Loss, y_true: Tensor, y_pred: Tensor, mask: Tensor) -> bool:
    """Whether labels have an entry for each step: the loss then takes them at no other width."""
    if not isinstance(y_true.shape[1], int):
        return True  # Their width varies, as no vector's does.
    if y_true.shape[1] == 1:  # This fits any width, and a row that has any step keeps it.
        return False

    def find() -> bool:
        masked = (Spec.of(y, mask)._replace(mask_rank=0) for y in (y_pred, mask))
        specs, function = [Spec.of(y_true, None), *masked], callable_of(loss)
        found = read(Call(lambda x, _: function(*x[:2], mask=x[2]), specs), training=(False,))
        return not found.outputs or found.is_fixed

    follows = _once(loss, "follows", find)
    if not follows and mask.shape[1] == y_true.shape[1]:
        raise ValueError(
            f"The labels of {loss.name!r} are as long as the batch is wide, but it does not pair "
            "them with the steps. Pass per_step=False to `Masked` if they are a vector for each "
            "row, or per_step=True to have zeros at their padding."
        )
    return bool(follows)


def mixing(loss: keras.losses.Loss, pair: Sequence[Tensor], mask: Tensor) -> str | None:
    """Why the value at a step, or at a row if `mask` has one axis, may depend on another."""

    def find() -> str | None:
        found = read(_call(loss.call, pair, mask), training=(False,))
        if found.problem:
            return found.finding
        is_local = found.is_stepwise or len(mask.shape) == 1
        return None if is_local else "it depends on the places of the steps"

    return None if is_known(of_loss(loss)) else _once(loss, len(mask.shape), find)


def require_elementwise(
    owner: Any, function: Callable[..., Tensor], pair: Sequence[Tensor], mask: Tensor
) -> None:
    """Predictions without features get an axis of one, which must not change what is meant."""

    def find() -> bool:
        return sums.is_linear(_call(function, [y[..., 0] for y in pair], mask), "mean")

    if not _once(owner, ("elementwise", len(mask.shape)), find):
        raise ValueError(
            f"The last axis of the predictions holds steps, and {owner.name!r} does more along it "
            "than take a mean. For one value a row, give it the parameters `(y_true, y_pred, "
            "mask)`. For a value at each step, give the predictions a last axis of one."
        )


def _once(owner: Any, question: Any, find: Callable[[], Any]) -> Any:
    known = _findings.setdefault(owner, {})
    if question not in known:
        known[question] = find()
    return known[question]


def _call(function: Callable[..., Tensor], pair: Sequence[Tensor], mask: Tensor) -> Call:
    specs = [Spec.of(y, mask)._replace(mask_rank=0, is_zeroed=False) for y in pair]
    return Call(lambda pair, _: function(*pair), specs)
