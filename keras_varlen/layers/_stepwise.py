"""The wrapper that keeps the mask round a step-wise layer."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import sizes_agree
from keras_varlen._core.warning import PaddingWarning
from keras_varlen._keras import get_mask, keeping_losses
from keras_varlen.layers import _inner
from keras_varlen.layers._base import SequenceLayer, with_mask
from keras_varlen.layers._behaviour import Probe, declared


@keras.saving.register_keras_serializable("keras_varlen")
class KeepMask(SequenceLayer):
    """Runs a step-wise layer or function that would drop the mask, and puts the mask back.

    "Step-wise" means that each output step depends only on the same step of the input. The
    wrapper zeroes the padding before and after the call. With a list of inputs, as for a merge
    layer, a step is valid only if it is valid in every input that has a mask. If the wrapped
    layer turns out to mix steps, the wrapper gives a `kv.PaddingWarning`.

    Args:
        layer: A layer or function that treats each step on its own. A function is
            saved as in `keras.layers.Lambda`.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.array([[[1.0], [2.0], [9.0]]]), [2])
        >>> y = kv.layers.KeepMask(lambda x: x + 1)(x)
        >>> keras.ops.convert_to_numpy(kv.layers.GlobalAveragePooling1D()(y)).item()
        2.5
    """

    _depth = 2
    time_behaviour: str | None = None  # Measured at the first call with a mask

    def __init__(self, layer: keras.Layer | Callable[..., Any], **kwargs: Any) -> None:
        if not callable(layer):
            raise TypeError(f"`layer` must be a layer or a function. Received: {layer!r}")
        super().__init__(**kwargs)
        self.autocast = False  # The wrapped layer decides whether to cast its inputs.
        is_layer = isinstance(layer, keras.Layer)
        self.layer: Any = layer if is_layer else keras.layers.Lambda(layer, dtype=self.dtype_policy)

    def build(self, input_shape: Nest) -> None:
        if not self.layer.built and type(self.layer).build is not keras.Layer.build:
            self.layer.build(input_shape)

    def call(self, inputs: Nest, mask: Nest = None, training: bool | None = None) -> Nest:
        flat = tree.flatten(inputs)
        masked = [x for x in flat if get_mask(x) is not None or native.is_ragged(x)]
        if not masked and all(m is None for m in tree.flatten(mask)):
            return self.layer(inputs, training=training)
        masked = masked or flat[:1]
        dense, mask = self._masked_input(masked, None, mask)
        ranks = {len(m.shape) for m in map(get_mask, masked) if m is not None}
        if len(mask.shape) > 2 and len(ranks) > 1:
            raise ValueError(
                f"Layer {self.name!r} received masks of one level and of two. Reduce the inner "
                "axis first, with `kv.layers.TimeDistributed`."
            )
        replaced = dict(zip(map(id, masked), dense, strict=True))
        # An input of lower rank has no time axis, as a vector for each row has none.
        flat = [
            masking.fill(replaced.get(id(x), x), mask)
            if id(x) in replaced or len(x.shape) >= len(dense[0].shape)
            else x
            for x in flat
        ]
        outputs = self._run_layer(tree.pack_sequence_as(inputs, flat), training, mask)
        for y in tree.flatten(outputs):
            if len(y.shape) < len(mask.shape) or not sizes_agree(y.shape, mask.shape):
                raise ValueError(
                    f"`KeepMask` is for step-wise layers, but {self.layer.name!r} turned "
                    f"(batch, time) = {tuple(mask.shape)} into shape {tuple(y.shape)}."
                )
        return with_mask(tree.map_structure(lambda y: masking.fill(y, mask), outputs), mask)

    def _run_layer(self, inputs: Nest, training: bool | None, mask: Nest) -> Nest:
        # Beside a vector for each row, only the rank tells a sequence from such a vector.
        ranks = {len(x.shape) for x in tree.flatten(inputs)}
        _inner.make_sublayers(self.layer, inputs)
        with _inner.counting(self.layer, mask, least_rank=len(mask.shape) + (len(ranks) > 1)):
            return self.layer(inputs, training=training)

    @native.no_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        inputs = args[0] if args else kwargs["inputs"]
        masked = [x for x in tree.flatten(inputs) if get_mask(x) is not None]
        outputs = super().__call__(*args, **kwargs)
        if self.time_behaviour is None and masked:
            with keeping_losses(self.layer):
                self._measure(inputs, masked[0])
        return outputs

    def _measure(self, inputs: Nest, masked: Tensor) -> None:
        """Warns, once, about a layer that is not step-wise. One that cannot be run is trusted."""
        flat = tree.flatten(inputs)
        timed = [
            (len(x.shape) >= len(masked.shape) and x.shape[1] == masked.shape[1])
            or get_mask(x) is not None
            for x in flat
        ]
        probe = Probe(
            lambda x: self.layer(tree.pack_sequence_as(inputs, x)),
            flat,
            timed,
            self.layer.variables,
        )
        self.time_behaviour = declared(self.layer) or probe.behaviour() or "stepwise"
        if self.time_behaviour != "stepwise":
            where = " on the left or in holes" if self.time_behaviour == "causal" else ""
            warnings.warn(
                f"`KeepMask` is for step-wise layers, but {self.layer.name!r} in {self.name!r} "
                f"mixes steps or tells them by their place, so padding{where} may change its "
                "results. Use its namesake in `kv.layers`, or let `kv.convert` repair the model.",
                PaddingWarning,
                stacklevel=3,
            )

    def compute_output_spec(self, inputs: Nest, *args: Any, **kwargs: Any) -> Nest:
        def fresh(x: keras.KerasTensor) -> keras.KerasTensor:
            return keras.KerasTensor(x.shape, x.dtype)

        return tree.map_structure(fresh, self.layer(tree.map_structure(fresh, inputs)))

    def compute_output_shape(self, input_shape: Nest) -> Nest:
        return self.layer.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> Nest:
        return next((mask for mask in tree.flatten(previous_mask) if mask is not None), None)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KeepMask":
        return cls(**keras.saving.deserialize_keras_object(config))
