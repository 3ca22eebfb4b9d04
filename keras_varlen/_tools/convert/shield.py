"""The wrapper with which `kv.convert` hides padding from a call that it has read."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._analysis.kinds import has_own_mask
from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._engine.grouping.job import UnfitError
from keras_varlen._engine.grouping.whole import IN_PLACE, Whole
from keras_varlen._keras import get_mask, hooks
from keras_varlen._reading import Call, Reading, Spec, read_wrapped
from keras_varlen.layers import _inner
from keras_varlen.layers._base import with_mask
from keras_varlen.layers._strategies import KeepMask
from keras_varlen.layers._wrapper import WrappedCall


@keras.saving.register_keras_serializable("keras_varlen")
class Shielded(KeepMask):
    """Runs a layer on each row's valid steps, moved to the front and followed by a filler.

    `axes`, `places`, `filler`, `hands_masks` and `lends_rows` are those of `Whole`. With `aligns`,
    inputs on one axis hold the same steps in different places, as after a window that has moved
    them to the front. The steps then go where the first of those inputs has them.
    """

    def __init__(
        self,
        layer: keras.Layer,
        axes: Sequence[int | None],
        places: Sequence[Any],
        filler: str | None = None,
        aligns: bool = False,
        hands_masks: bool = False,
        lends_rows: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, **kwargs)
        self.axes, self.places = tuple(axes), tuple(places)
        self.filler, self.aligns, self.hands_masks = filler, aligns, hands_masks
        self.lends_rows = lends_rows
        reduces = all(place is None for place in places)
        self.time_behaviour = (
            "stepwise" if filler in IN_PLACE else "reduction" if reduces else "global"
        )

    def call(self, inputs: Nest, mask: Nest = None, training: bool | None = None) -> Nest:
        tensors = tree.flatten(inputs)
        pairs = list(zip(tensors, self.axes, strict=True))
        masks = [None if axis is None else get_mask(x) for x, axis in pairs]
        if all(each is None for each in masks) and has_own_mask(self.layer):
            masks[0] = self.layer.compute_mask(inputs, None)
        if all(each is None for each in masks):
            return self.layer(inputs, training=training)
        masks = [each if each is None else ops.cast(each, "bool") for each in masks]
        for axis in set(self.axes) - {None}:
            members = [index for index, own in enumerate(self.axes) if own == axis]
            first, *others = [index for index in members if masks[index] is not None] or members
            if masks[first] is None:
                masks[first] = masking.full_mask(tensors[first])
            elif self.aligns:
                for index in others:
                    tensors[index] = _aligned(tensors[index], masks[index], masks[first])
                    masks[index] = masks[first]

        def call(flat: list[Tensor], training: bool | None = training) -> Nest:
            return self.layer(tree.pack_sequence_as(inputs, flat), training=training)

        whole = Whole(self.axes, self.places, self.filler, self.hands_masks, self.lends_rows)
        reading = self._reading(call, tensors, masks) if _inner.adds_up(self.layer) else None
        with hooks.quiet_about_masks():
            return whole.run(self._counting(call, reading), tensors, masks)

    def _reading(self, call: Callable[..., Nest], tensors: list[Any], masks: list[Any]) -> Reading:
        """A config does not say where the steps are in what the layer adds up."""
        if not self._known:
            rank = max(len(mask.shape) for mask in masks if mask is not None)

            def spec(x: Tensor, mask: Tensor | None, axis: int | None) -> Spec:
                own = Spec.of(x, mask if self.hands_masks else None)
                levels = () if axis is None else (2 * axis, 2 * axis + 1)[: rank - 1]
                is_mask = len(x.shape) == 2 and "float" not in own.dtype and not self.hands_masks
                return own._replace(axes=levels, is_mask=is_mask and len(tensors) > 1)

            specs = list(map(spec, tensors, masks, self.axes))
            self._known[""] = read_wrapped(Call(call, specs, [self.layer]))
        found = self._known[""]
        assert isinstance(found, Reading)
        if found.problem:
            raise UnfitError(f"{found.finding}. Convert the original again")
        return found

    def _mask_ranks(self, call: WrappedCall) -> Iterable[int]:
        rank = max(spec.mask_rank for spec in call.specs()) or 2 * has_own_mask(self.layer)
        return [
            0 if p is None else min(rank, 2) if isinstance(p, str) else rank for p in self.places
        ]

    def compute_output_spec(self, inputs: Nest, *args: Any, **kwargs: Any) -> Nest:
        def fresh(x: keras.KerasTensor, mask: Tensor | None = None) -> keras.KerasTensor:
            own = None if mask is None else keras.KerasTensor(mask.shape, "bool")
            return with_mask(keras.KerasTensor(x.shape, x.dtype), own if self.hands_masks else None)

        pairs = list(zip(tree.flatten(inputs), self.axes, strict=True))
        for axis in set(self.axes) - {None}:
            if len({x.shape[1] for x, own in pairs if own == axis} - {None}) > 1:
                raise ValueError(f"Layer {self.name!r} received sequences of different widths.")
        with hooks.quiet_about_masks():
            outputs = self.layer(tree.map_structure(lambda x: fresh(x, get_mask(x)), inputs))
        return tree.map_structure(fresh, outputs)

    def get_config(self) -> dict[str, Any]:
        names = "axes", "places", "filler", "aligns", "hands_masks", "lends_rows"
        return super().get_config() | {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        for old, new in (("timed_inputs", "axes"), ("timed_outputs", "places")):  # Formats 1 and 2
            if old in config:
                config[new] = [0 if timed else None for timed in config.pop(old)]
        return super().from_config(config)


def _aligned(x: Tensor, own: Tensor, mask: Tensor) -> Tensor:
    """The valid steps of `x`, in the places that `mask` marks."""
    if own is mask:
        return x
    return native.take_steps(x, native.take_steps(masking.valid_first(own), masking.rank(mask)))
