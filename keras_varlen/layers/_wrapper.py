"""What the wrappers share that read their layer, and can run it without any padding."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._engine.grouping import exact
from keras_varlen._engine.grouping.job import UnfitError
from keras_varlen._keras import hooks, sublayers
from keras_varlen._reading import Call, Reading
from keras_varlen.layers import _inner
from keras_varlen.layers._base import SequenceLayer, with_symbolic_mask
from keras_varlen.layers._wrapped_call import takes_mask

Way = Reading | exact.Plan
"""How a wrapper runs one form of call: as its reading allows, or else without padding."""

DECLARE = (
    "If it is step-wise or causal all the same, say so in its `time_behaviour`. If it mixes steps, "
    "let it take the mask and use that, or build it from `kv.layers`."
)

_ways: weakref.WeakKeyDictionary[keras.Layer, dict[str, Way]] = weakref.WeakKeyDictionary()


class Wrapper(SequenceLayer):
    _depth = 2
    runs_unpadded = False

    def __init__(self, layer: keras.Layer | Callable[..., Any], **kwargs: Any) -> None:
        if not callable(layer):
            raise TypeError(f"`layer` must be a layer or a function. Received: {layer!r}")
        super().__init__(**kwargs)
        self.autocast = False  # The wrapped layer decides whether to cast its inputs.
        is_layer = isinstance(layer, keras.Layer)
        self.layer: Any = layer if is_layer else keras.layers.Lambda(layer, dtype=self.dtype_policy)

    @property
    def _known(self) -> dict[str, Way]:
        return _ways.setdefault(self, {})

    def _without_padding(self, call: Call, reading: Reading | None = None) -> exact.Plan:
        """The plan for a call that must not see padding. `reading` says why, if anyone asked."""
        if reading is not None and reading.is_fixed:
            raise UnfitError(f"it takes only one width, and {reading.finding}")
        plan = exact.Plan.of(call, takes_mask(self.layer))
        self.supports_jit, self.runs_unpadded = False, True
        if reading is not None and not hooks.is_quiet():
            warnings.warn(
                f"Layer {self.name!r} runs {self.layer.name!r} once for each length, and without "
                f"XLA, because {reading.finding}. That is exact, but slow. {DECLARE}",
                stacklevel=2,
            )
        return plan

    def _run_exactly(
        self,
        plan: exact.Plan,
        function: Callable[[list[Tensor]], Nest],
        tensors: Sequence[Tensor],
        masks: Sequence[Tensor],
    ) -> Nest:
        with _inner.regrouped(), hooks.quiet_about_masks():
            outputs, loss = exact.Batch(plan, tensors, masks).run(function, self.layer.variables)
        if loss is not None:
            self.add_loss(loss)
        return outputs

    def _marked(self, outputs: Nest, way: Way) -> Nest:
        """Gives symbolic outputs the masks that they will have."""
        for y, rank in zip(tree.flatten(outputs), mask_ranks(way), strict=True):
            if rank:
                with_symbolic_mask(y, rank)
        return outputs

    @contextlib.contextmanager
    def _naming_refusals(self) -> Iterator[None]:
        try:
            yield
        except UnfitError as error:
            if "cannot run" in str(error):  # A wrapper inside has named itself.
                raise
            message = f"`{type(self).__name__}` cannot run {self.layer.name!r}: {error}."
            raise UnfitError(message) from None

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        pass  # `_marked` does that.

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches it.

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Wrapper":
        return cls(**keras.saving.deserialize_keras_object(config))


def mask_ranks(way: Way) -> list[int]:
    if isinstance(way, exact.Plan):
        return list(map(way.mask_rank, way.shapes.results))
    return [0 if y.place is None else max(y.mask_rank, y.levels + 1) for y in way.outputs]


def unpadded_layers(model: keras.Layer) -> list[keras.Layer]:
    """The wrappers in a model that run their layer once for each length."""
    return [part for part in sublayers(model) if getattr(part, "runs_unpadded", False)]


def is_unread(layer: keras.Layer) -> bool:
    """Whether it is a wrapper that has not been called yet, and so may still rule XLA out."""
    return isinstance(layer, Wrapper) and not layer._known and not hasattr(layer, "time_behaviour")
