"""Layers that only `kv.convert` makes. They are private, but saved models hold them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._analysis.kinds import has_own_mask
from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.checks import checked_rows, first_failure
from keras_varlen._core.values import is_float
from keras_varlen._engine.grouping.job import UnfitError
from keras_varlen._engine.grouping.whole import IN_PLACE, Whole, filled
from keras_varlen._keras import get_mask, hooks, map_predictions
from keras_varlen._reading import Call, Reading, Spec, read_wrapped
from keras_varlen.layers import _inner
from keras_varlen.layers._attention import MaskedAttention
from keras_varlen.layers._base import SequenceLayer, with_mask, zeroed
from keras_varlen.layers._strategies import KeepMask
from keras_varlen.layers._wrapper import WrappedCall


class MaskingPart(SequenceLayer):
    """Moves or masks steps, and leaves casting to the layers that did it in the original."""

    time_behaviour = "global"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False

    def compute_mask(self, inputs: Nest, previous_mask: Nest = None) -> None:
        return None  # `call` attaches it.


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


@keras.saving.register_keras_serializable("keras_varlen")
class MaskInput(MaskingPart):
    """Turns a model's mask input into the Keras mask of all inputs on its axis."""

    time_behaviour = "stepwise"

    def call(self, inputs: list[Tensor], mask: Tensor) -> list[Tensor]:
        valid = ops.cast(mask, "bool")
        masked = [self._masked_input(x, None, valid) for x in inputs]
        return [with_mask(masking.fill(*pair), valid) for pair in masked]

    def compute_output_spec(self, inputs: list[Tensor], mask: Tensor) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(x.shape, x.dtype) for x in inputs]


@keras.saving.register_keras_serializable("keras_varlen")
class WithMask(MaskingPart):
    """Gives a sequence the mask `valid`, if that is given, and leaves its valid steps as they are.

    With `evens`, its padding gets each row's mean. Keras' attention may spread a masked query
    evenly over all keys, and the padded ones then make no difference.
    """

    time_behaviour = "stepwise"
    makes_holes = True  # The reader must not take its mask for true at each valid step.

    def __init__(self, evens: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.evens = evens

    def call(self, inputs: Tensor, valid: Tensor | None = None) -> Tensor:
        own = get_mask(inputs)
        y = filled(inputs, own, "mean") if self.evens and own is not None else ops.copy(inputs)
        return with_mask(y, own if valid is None else ops.copy(ops.cast(valid, "bool")))

    def compute_output_spec(self, inputs: Tensor, valid: Any = None) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return [outputs]


@keras.saving.register_keras_serializable("keras_varlen")
class PaddedOnTheLeft(MaskingPart):
    """Runs a model on rows that end at its declared width, wherever the batch has them.

    Args:
        layer: The model.
        paddings: For each flat input its width and padding value, or None if it is no sequence.
        places: For each flat output the index of the input whose steps it has, or None.
    """

    def __init__(self, layer: keras.Layer, paddings: Any, places: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer = layer
        self.paddings = tuple(each and tuple(each) for each in paddings)
        self.places = tuple(places)

    def build(self, input_shape: Nest) -> None:
        pass

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        flat, widths = tree.flatten(inputs), self._widths
        masks = {index: self._masked_input(flat[index], None, None)[1] for index in widths}
        masks = {i: masking.full_mask(flat[i]) if m is None else m for i, m in masks.items()}
        lengths = {index: masking.count(mask) for index, mask in masks.items()}
        fits = functools.reduce(ops.logical_and, (lengths[i] <= widths[i] for i in widths))
        has_steps = functools.reduce(ops.logical_or, (n > 0 for n in lengths.values()))
        # The model may have no finite result for an empty row, so another takes its place.
        rows = ops.arange(ops.shape(has_steps)[0], dtype="int32")
        rows = ops.where(has_steps, rows, first_failure(~has_steps))
        for index, width in widths.items():
            back = ops.arange(width - 1, -1, -1, dtype="int32")  # How far each step is from the end
            x, mask = (masking.never_empty(each, width) for each in (flat[index], masks[index]))
            x = ops.take(masking.reverse_to_prefix(x, mask), back, axis=1)
            valid = back < ops.expand_dims(masking.count(mask), 1)
            flat[index] = masking.fill(x, valid, self.paddings[index][1])
        problem = f"than the width that model {self.layer.name!r} declares."
        rows = checked_rows(rows, fits, "The length", "is greater", problem)
        given = tree.pack_sequence_as(inputs, [ops.take(x, rows, axis=0) for x in flat])
        with hooks.quiet_about_masks():
            outputs = self.layer(given, training=training)

        def result(y: Tensor, place: int | None) -> Tensor:
            own = get_mask(y)
            y = masking.fill_output(y, fits, math.nan) if is_float(y.dtype) else y
            if place is None:
                return masking.fill_output(y, has_steps)
            start = ops.expand_dims(widths[place] - lengths[place], 1)
            steps = ops.clip(start + masking.rank(masks[place]), 0, widths[place] - 1)
            mask = masks[place] if own is None else masks[place] & native.take_steps(own, steps)
            return zeroed(map_predictions(lambda t: native.take_steps(t, steps), y), mask)

        return tree.pack_sequence_as(outputs, list(map(result, tree.flatten(outputs), self.places)))

    @property
    def _widths(self) -> dict[int, int]:
        return {index: each[0] for index, each in enumerate(self.paddings) if each}

    def compute_output_spec(self, inputs: Nest, training: bool | None = None) -> Nest:
        def sized(x: keras.KerasTensor, width: int | None) -> keras.KerasTensor:
            return keras.KerasTensor((x.shape[0], width, *x.shape[2:]), x.dtype)

        flat = [keras.KerasTensor(x.shape, x.dtype) for x in tree.flatten(inputs)]
        given = [sized(x, self._widths[i]) if i in self._widths else x for i, x in enumerate(flat)]
        with hooks.quiet_about_masks():
            outputs = self.layer(tree.pack_sequence_as(inputs, given))
        results = [
            keras.KerasTensor(y.shape, y.dtype) if place is None else sized(y, flat[place].shape[1])
            for y, place in zip(tree.flatten(outputs), self.places, strict=True)
        ]
        return tree.pack_sequence_as(outputs, results)

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        pairs = zip(tree.flatten(outputs), self.places, strict=True)
        return [y for y, place in pairs if place is not None]

    def get_config(self) -> dict[str, Any]:
        own = {"layer": self.layer, "paddings": self.paddings, "places": self.places}
        return super().get_config() | keras.saving.serialize_keras_object(own)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PaddedOnTheLeft":
        return cls(**keras.saving.deserialize_keras_object(config))


class _WeightSource(keras.Layer):
    """Returns the weight `value` for any input."""

    value: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        return ops.copy(ops.convert_to_tensor(self.value))

    def compute_output_spec(self, inputs: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.value.shape, self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> None:
        return None


@keras.saving.register_keras_serializable("keras_varlen")
class Weight(_WeightSource):
    """Holds a weight that a subclassed layer had."""

    def __init__(
        self, shape: Shape, regularizer: Any = None, constraint: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.value = self.add_weight(
            name="value",
            shape=tuple(shape),
            initializer="zeros",
            regularizer=keras.regularizers.get(regularizer),
            constraint=keras.constraints.get(constraint),
        )

    def get_config(self) -> dict[str, Any]:
        own = {"regularizer": self.value.regularizer, "constraint": self.value.constraint}
        own = keras.saving.serialize_keras_object(own)
        return {**super().get_config(), "shape": list(self.value.shape), **own}


@keras.saving.register_keras_serializable("keras_varlen")
class TiedWeight(_WeightSource):
    """Gives a weight of a layer that the model calls elsewhere."""

    def __init__(self, layer: keras.Layer, index: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer, self.index = layer, index

    @property
    def value(self) -> keras.Variable:
        return self.layer.weights[self.index]

    def build(self, input_shape: Shape) -> None:
        pass

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": layer, "index": self.index}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TiedWeight":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("keras_varlen")
class GroupQueryAttention(MaskedAttention, keras.layers.GroupQueryAttention):
    """`keras.layers.GroupQueryAttention` that never reads padding."""
