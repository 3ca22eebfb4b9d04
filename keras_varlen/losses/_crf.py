"""The loss of a tagger that ends in a CRF."""

from typing import Any

import keras

from keras_varlen._backend import native
from keras_varlen._backend.types import Tensor
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen.losses._base import MaskedLoss
from keras_varlen.losses._ragged import on_valid_steps
from keras_varlen.losses._targets import Scores, filled_rows


@keras.saving.register_keras_serializable("keras_varlen", "CRFLoss")
class CRF(MaskedLoss):
    """Minus the log-probability that a `kv.layers.CRF` gives each row's tags.

    The predictions must be that layer's own output, in any of its modes. The labels are
    integer tags of shape `(batch, time)`, and may hold anything at padding. The default
    reduction is the mean over the rows that are not empty. A row has one weight, so weights
    for its steps must all be equal.

    A tag that is out of range or a path that the layer forbids raises. Under XLA, where nothing
    can, the loss is NaN for the first and infinite for the second.

    Args:
        reduction: As in `keras.losses.Loss`.
        name: As in `keras.losses.Loss`.
        dtype: As in `keras.losses.Loss`.

    Examples:
        >>> y_pred = kv.layers.CRF(2, use_kernel=False)(np.zeros((1, 4, 2)), valid_length=[3])
        >>> round(float(keras.ops.exp(kv.losses.CRF()(np.array([[0, 1, 1, -1]]), y_pred))))
        8
    """

    def __init__(
        self, reduction: str | None = "sum_over_batch_size", name: str = "crf", dtype: Any = None
    ) -> None:
        super().__init__(name, reduction, dtype)

    def _score(self, y_true: Any, y_pred: Tensor, mask: Tensor, weights: Any) -> Scores:
        chain = Chain.attached_to(y_pred)
        if chain is None:
            raise ValueError(
                f"Loss {self.name!r} needs the output of a `kv.layers.CRF` itself, which carries "
                "the layer's scores. End the model with that layer, outside any wrapper or "
                "`tf.function` of its own. The arrays from `predict` do not carry them."
            )
        if (seen := native.as_metrics_see(y_pred)) is not y_pred:
            chain.attach_to(seen)
        tags = on_valid_steps(y_true, chain.mask, "y_true")
        return Scores(-chain.allowed_log_likelihood(tags, "y_true"), filled_rows(chain.mask), mask)
