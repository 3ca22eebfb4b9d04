"""The warning for predictions that have steps, but no mask to say which are padding."""

import warnings

from keras_varlen._backend.types import Tensor
from keras_varlen._core.warning import PaddingWarning
from keras_varlen._keras import in_symbolic_scope


class UnmaskedWarning:
    """Warns once for the loss or metric that holds it.

    A loss sees only the predictions, so it cannot tell a model that lost its mask from one
    that never had any. Both count whatever padding there is, and both get the warning.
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
