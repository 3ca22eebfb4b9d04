"""The wrapper that runs a layer on groups of rows, each cropped to its own width."""

import functools
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._engine import grouping
from keras_varlen._engine.grouping import cost
from keras_varlen._engine.grouping.job import UnfitError, refuse_updates
from keras_varlen._keras import get_mask, hooks, in_symbolic_scope, map_predictions
from keras_varlen._reading import Call, Reading, read_wrapped
from keras_varlen._reading.tracing import OWN_STATE
from keras_varlen.layers import _inner
from keras_varlen.layers._base import with_mask
from keras_varlen.layers._unpadded import Regrouping
from keras_varlen.layers._wrapped_call import WrappedCall
from keras_varlen.layers._wrapper import Way


@keras.saving.register_keras_serializable("keras_varlen")
class SkipPadding(Regrouping):
    """Runs a layer or model faster, by not computing most of the padding.

    The wrapper sorts the rows by length, and calls the layer on groups of rows, each cropped to
    its own width. The results are those of the layer on the whole batch, which requires that
    padding does not affect the layer.

    Call the wrapper as you would call the layer. Each argument that has a mask is treated as a
    sequence, and any other tensor as one value for each row. Outputs are zero at padded steps
    and carry masks. If no argument has a mask, the wrapper simply calls the layer.

    The wrapper reads what its layer does. If padding or other rows may change its results, the
    layer runs as in `kv.layers.Unpadded`, with a warning that this is slow. The wrapper refuses a
    layer that updates a variable or has an activity penalty, such as a `BatchNormalization` in
    training, because that would see only one group at a time.

    Args:
        layer: A layer or model that takes any number of rows and steps, and treats each
            row on its own.

    Examples:
        >>> head = kv.layers.SkipPadding(keras.layers.Dense(4, "softmax"))
        >>> y = head(np.ones((2, 3, 5)), valid_length=[3, 1])
        >>> keras.ops.convert_to_numpy(y).sum(axis=2).round().tolist()
        [[1.0, 1.0, 1.0], [1.0, 0.0, 0.0]]
    """

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        if not isinstance(layer, keras.Layer):
            raise TypeError(f"`layer` must be a layer or a model. Received: {layer!r}")
        super().__init__(layer, **kwargs)

    def _read(self, call: Call) -> Way:
        if any(spec.dtype == "string" for spec in call.specs):
            raise UnfitError("it is given strings. Put the lookup before the wrapper")
        found = read_wrapped(call, parts=True)
        if found.is_fixed:
            raise UnfitError(
                "it takes only one width. It must take any number of rows and steps, as with "
                "`keras.Input((None, features))`. An argument that has no mask is taken for a "
                "value for each row, and is not cropped"
            )
        if any(OWN_STATE in each.updated for each in found.effects):
            refuse_updates(found.effects[-1]._replace(updated=[OWN_STATE]))
        return found if found.runs_in_front else self._without_padding(call, found)

    def _run(
        self, way: Any, call: WrappedCall, training: bool | None, tensors: Nest, masks: Nest
    ) -> Nest:
        if not isinstance(way, Reading):
            return super()._run(way, call, training, tensors, masks)
        function = functools.partial(call, training=training)
        masks = masking.merged(masks)
        overhead = cost.overhead(self.layer, [x.shape for x in tensors])
        job = grouping.Job(
            function, *_never_empty(tensors, masks), way, self.layer.variables, overhead, training
        )
        with _inner.regrouped(), hooks.quiet_about_masks():
            outputs = job.finish(job.whole() if in_symbolic_scope() else grouping.run(job))
        axes, places = way.numbered()
        sizes = {a: ops.shape(m) for a, m in zip(axes, masks, strict=True) if m is not None}
        times: dict[Any, Any] = {axis: shape[1] for axis, shape in sizes.items()}
        pairs = zip(tree.flatten(outputs), places, strict=True)
        return tree.pack_sequence_as(
            outputs, [_cropped(y, sizes[0][0], times.get(place)) for y, place in pairs]
        )


def skips(wrapper: SkipPadding) -> bool:
    """Whether the calls that a wrapper has seen run on padded groups, in training too."""
    ways = wrapper._known.values()
    return all(isinstance(way, Reading) and not way.has_effects for way in ways)


def _never_empty(tensors: list[Tensor], masks: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """Appends an empty row or a padded step where there is none."""
    longer = {id(m): masking.never_empty(m) for m in masks if m is not None}
    return [
        masking.extend(x, masking.shortfall(ops.shape(x)[0]), 0)
        if m is None
        else masking.never_empty(x)
        for x, m in zip(tensors, masks, strict=True)
    ], [longer.get(id(m)) for m in masks]


def _cropped(y: Tensor, batch: Any, time: Any) -> Tensor:
    """Undoes `_never_empty`."""
    sizes, mask = (batch,) if time is None else (batch, time), get_mask(y)
    y = map_predictions(lambda t: masking.crop(t, sizes), y)
    return with_mask(y, None if mask is None else masking.crop(mask, sizes))
