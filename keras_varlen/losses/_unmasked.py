"""The error and the warning for predictions that have steps, but no mask."""

import warnings
import weakref

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._backend.types import Shape, Tensor
from keras_varlen._core.checks import PaddingWarning
from keras_varlen._core.values import sizes_agree
from keras_varlen._keras import get_mask, in_symbolic_scope, running, sublayers
from keras_varlen.layers._base import where_lost

# For each output of a model. Finding it takes a reading, and an eager loss asks at every step.
_findings: weakref.WeakKeyDictionary[keras.Model, dict[int, str | None]] = (
    weakref.WeakKeyDictionary()
)


def refuse_lost_mask(name: str, y_pred: Tensor) -> None:
    """Raises if the model that Keras is running shows that these predictions lost their mask."""
    shape = tuple(getattr(y_pred, "shape", ()))
    if len(shape) < 2 or in_symbolic_scope() or (step := running.current.get()) is None:
        return
    has_graph = hasattr(step.model, "outputs")
    if lost := _in_graph(step.model, shape) if has_graph else _by_sizes(step, shape):
        raise ValueError(
            f"{name!r} would count the padding: the mask of the predictions was {lost}."
        )
    outputs = getattr(step.model, "outputs", [])
    is_free = any(y.shape[1:] == (None,) for y in outputs)
    is_vector = any(y.shape[1:] == shape[1:] != (None,) for y in outputs)
    if len(shape) == 2 and (not is_vector if is_free else _follows_input(step, shape)):
        raise ValueError(
            f"{name!r} would count the padding: the predictions have a value for each step, but "
            "no mask. Give the unpadded rows to `kv.fit` or `kv.evaluate`. If no row is ever "
            "padded, use a stock loss or metric."
        )


def _in_graph(model: keras.Model, shape: Shape) -> str | None:
    known, lost = _findings.setdefault(model, {}), []
    for index, y in enumerate(model.outputs):
        if y.ndim == len(shape) and get_mask(y) is None and sizes_agree(y.shape[1:], shape[1:]):
            if index not in known:
                known[index] = where_lost(y)
            lost.append(known[index])
    return lost[0] if lost and all(lost) else None


def _by_sizes(step: running.ModelStep, shape: Shape) -> str | None:
    """A model that makes a mask has lost it, if its predictions are as wide as an input."""
    parts = sublayers(step.model)
    makers = layers.SequenceMask | keras.layers.Masking
    if not any(isinstance(x, makers) or getattr(x, "mask_zero", False) for x in parts):
        return None
    if not _follows_input(step, shape):
        return None
    return (
        "lost on the way. Wrap the operation that drops it in `kv.layers.KeepMask`. If the "
        "predictions have no padding, use a stock loss or metric"
    )


def _follows_input(step: running.ModelStep, shape: Shape) -> bool:
    widths = {x.shape[1] for x in tree.flatten(step.x) if len(getattr(x, "shape", ())) > 1}
    units = {getattr(x, "units", 1) for x in sublayers(step.model)} if len(shape) == 2 else {1}
    return shape[1] is None or (shape[1] in widths - units and not step.is_booking)


class UnmaskedWarning:
    """Warns once for the loss or metric that holds it.

    It is for where nothing shows whether there is any padding: the model may never have had a mask.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._given = False

    def consider(self, name: str, y_pred: Tensor, is_sequence: bool = False) -> None:
        """Takes predictions that came without a mask. `is_sequence`: axis 1 is surely time."""
        shape = tuple(getattr(y_pred, "shape", ()))
        # Pooling with `keepdims=True` leaves one vector for each row, on an axis of one.
        has_steps = any(
            size != 1 for size in (shape[1:] if is_sequence and len(shape) == 2 else shape[1:-1])
        )
        # Keras' symbolic build drops the mask of a right model too.
        if self._given or not has_steps or in_symbolic_scope():
            return
        warnings.warn(
            f"{self._kind} {name!r} received predictions of shape {shape} without a mask, so "
            "padded steps count as data. If the model has no mask at all, start it with "
            "`kv.layers.SequenceMask` and give it the lengths. If an operation drops the mask, "
            "as `ops.log_softmax` or `+` inside a layer does, wrap that in `kv.layers.KeepMask`; "
            "`kv.testing.assert_padding_invariant` finds it. If no row is ever padded, use a "
            "stock loss or metric.",
            PaddingWarning,
            stacklevel=3,
        )
        self._given = True  # Set last, so that a filter of "error" raises every time.
