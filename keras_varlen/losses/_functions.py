"""What the reader proves of a user's function of labels and predictions."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_varlen._backend.programs.values import Value
from keras_varlen._backend.types import Tensor
from keras_varlen._core import pure
from keras_varlen._keras import LossFunctionWrapper
from keras_varlen._reading import Call, Spec, read, tracing
from keras_varlen._reading.flow import Flow
from keras_varlen.losses import _targets

_KNOWN = (
    *vars(keras.losses).values(),
    *vars(keras.metrics).values(),
    _targets.crossentropy,
    _targets.accuracy,
)
# For each loss or metric. An eager one asks at every step.
_findings: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def of_loss(loss: keras.losses.Loss) -> Any:
    """The function that decides a loss's values."""
    return loss.fn if type(loss).call is LossFunctionWrapper.call else type(loss).call


def is_known(function: Any) -> bool:
    return any(function is each for each in _KNOWN)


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
        call = _call(function, [y[..., 0] for y in pair], mask)
        sizes = (131, [1009, 67]), (2, [3, 4])
        a, b = (tracing.trace(call, *size, False) for size in sizes)
        if not (isinstance(a, tracing.Trace) and isinstance(b, tracing.Trace)):
            return False
        return bool(a.outputs[0].shape) and _is_mean(a.outputs[0], b.outputs[0], Flow(a, b))

    if not _once(owner, ("elementwise", len(mask.shape)), lambda: pure.outside_traces(find)):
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


def _is_mean(wide: Value, narrow: Value, flow: Flow) -> bool:
    """Whether a value is a term for each step alone, or is linear in the means of such terms."""
    if not flow.fact(wide, narrow).problem:
        return not any(mark.lag or mark.ahead for mark in flow.fact(wide, narrow).marks)
    if (wide.name, len(wide.operands)) != (narrow.name, len(narrow.operands)):
        return False
    terms = [_averaged(wide), _averaged(narrow)]
    if terms[0] and terms[1]:
        return _is_mean(terms[0], terms[1], flow)
    pairs = list(zip(wide.operands, narrow.operands, strict=True))
    rest = [each for each in pairs if flow.fact(*each)[:2] != ((), None)]  # Without constants
    is_scaled = (wide.kind == "product" and len(rest) == 1) or (
        wide.kind == "quotient" and rest == pairs[:1]
    )
    is_linear = is_scaled or wide.kind in ("add", "copy", "reshape") or wide.name.lower() == "neg"
    return is_linear and all(_is_mean(*each, flow) for each in rest)


def _averaged(value: Value) -> Value | None:
    """What a value is the mean of. JAX divides a sum."""
    if value.name.lower() == "mean":
        return value.operands[0]
    if value.kind != "quotient" or value.operands[0].kind != "sum":
        return None
    total, count = value.operands
    terms = total.operands[0]
    is_count = count.kind == "constant" and not count.shape
    fits = is_count and count.detail * math.prod(total.shape) == math.prod(terms.shape)
    return terms if fits else None
