"""The inputs of a converted model, and the layers that give them their masks."""

import math
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis import kinds
from keras_varlen._analysis.graph import one_or_all
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import is_float
from keras_varlen._inputs.inputs import ModelInputs, chosen_name
from keras_varlen._inputs.signature import ModelInput, ModelSignature
from keras_varlen._keras import sublayers
from keras_varlen._reading.nodes import as_mask_input
from keras_varlen._tools.check.state import stateful_layers
from keras_varlen._tools.convert.calls import numbered
from keras_varlen._tools.convert.containers import Copy
from keras_varlen._tools.convert.parts import MaskInput, Shielded
from keras_varlen.layers._sequence import ValueMask


class Attempt(NamedTuple):
    """One way to copy a model."""

    is_free: bool  # Whether the copy takes any width
    covers: bool  # Whether a model that makes its own masks gets them at its inputs too
    is_whole: bool = False  # Whether all of it runs in one `Unpadded`
    is_left: bool = False  # Whether all of it runs on rows that are padded as in its training


class Conversion:
    """A model to convert, with the arguments `infer_from` and `side` of `kv.convert`."""

    def __init__(
        self, inputs: ModelInputs, signature: ModelSignature, infer_from: Any, side: str | None
    ) -> None:
        self.inputs, self.model, self.signature = inputs, inputs.model, signature
        self.infer_from, self.side = infer_from, side
        is_told = any(each.ragged or each.is_length for each in signature.inputs)
        self.makes_masks = is_told or kinds.has_mask_source(self.model)
        sequences, parts = signature.sequences, sublayers(self.model)
        is_flat = all(len(each.axes) == 1 and not each.ragged for each in sequences)
        by_value = is_flat and any(each.padding_value is not None for each in sequences)
        self._is_copy = isinstance(self.model, Copy)  # It has seen to its holes and its masks.
        # Whether the model masks a value that may stand inside a row of one level
        self.has_holes = by_value and not self._is_copy and any(map(kinds.makes_holes, parts))
        self.has_width = any(inputs.specs[each.index].shape[1] for each in sequences)
        self.masks = [each for each in signature.inputs if each.is_mask]
        self.without_mask_input = [
            each for each in sequences if not any(m.axes in each.levels for m in self.masks)
        ]

    def attempts(self) -> list[Attempt]:
        """The best comes first."""
        may_cover = self.makes_masks if self.without_mask_input else self.has_holes
        covers = [False, True] if may_cover else [False]
        # A mask that is made inside a user's layer comes too late for the rest of that layer.
        own = filter(kinds.is_users, sublayers(self.model)[1:])
        hides_source = any(map(kinds.has_mask_source, own)) and not self._is_copy
        if hides_source and len(self.signature.sequences) == 1:
            covers.reverse()
        widths = [True, False] if self.has_width else [True]
        partial = (Attempt(is_free, each) for is_free in widths for each in covers)
        return [*partial, Attempt(is_free=True, covers=True, is_whole=True)]

    def is_bare(self, sequence: ModelInput) -> bool:
        """Whether nothing masks a sequence's axis, in a model that makes masks for others."""
        sharers = [each for each in self.signature.inputs if each.axes[:1] == sequence.axes[:1]]
        return not any(e.is_length or e.ragged or e.padding_value is not None for e in sharers)


class Start:
    """The start of a copy.

    Attributes:
        given: The copy's inputs.
        masked: The original's inputs, with their masks.
        adds_lengths: Whether the copy takes `(x, valid_length)` in place of the original's `x`.
        own_source: Whether the model makes its own masks.
        any_side: Whether the padding may be on the left or in holes.
        merges_masks: Whether several inputs share an axis. A step that one of them masks then
            counts if another makes it valid.
        lost_width: Whether the inputs have lost a width that the original declares.
        keeps_holes: Whether a masked value inside a row stays a step, as `holes.py` describes.
        skips_holes: Whether it is taken for padding, which no call of the original may then see.
        needs_side: Whether the model may have been trained on left padding to its width.
    """

    def __init__(self, conversion: Conversion, attempt: Attempt) -> None:
        self._conversion, self._covers = conversion, attempt.covers
        original, signature, holes = conversion.inputs, conversion.signature, conversion.has_holes
        self.own_source = self.any_side = conversion.makes_masks
        self.keeps_holes, self.skips_holes = holes and attempt.covers, holes and not attempt.covers
        is_told = original.declares_sizes and (holes or bool(conversion.masks))
        may_be_left = conversion.side != "right" and not attempt.is_left
        self.needs_side = is_told and conversion.has_width and may_be_left

        self._inputs = [_input(original, each, attempt.is_free) for each in signature.inputs]
        pairs = zip(self._inputs, original.specs, strict=True)
        is_resized = any(new.shape[1:] != old.shape[1:] for new, old in pairs)
        self.lost_width = original.declares_sizes and is_resized
        self.given = tree.pack_sequence_as(signature.structure, self._inputs)
        is_untold = not self.own_source and conversion.infer_from is None
        self.adds_lengths = is_untold and bool(signature.levels)
        if self.adds_lengths:
            self._lengths = _lengths_inputs(signature, self._inputs[0].shape[0])
            nested = tree.map_structure(self._lengths.get, original.nest(self._lengths))
            first = self._lengths[signature.sequences[0].index]
            self.given = self.given, nested if len(signature.levels) > 1 else first
        self.masked = tree.pack_sequence_as(signature.structure, self._masked())
        outer = [each.axes[0] for each in conversion.without_mask_input if not self.adds_lengths]
        self.merges_masks = len(set(outer)) < len(outer) and not self.keeps_holes

    def _masked(self) -> list[keras.KerasTensor]:
        conversion, x = self._conversion, dict(enumerate(self._inputs))
        signature, others = conversion.signature, conversion.without_mask_input
        for mask in conversion.masks:
            indices = [mask.index, *(e.index for e in signature.sequences if mask.axes in e.levels)]
            layer = MaskInput(name=numbered("mask_by_input"))
            masked = layer([x[index] for index in indices], mask=self._inputs[mask.index])
            x.update(zip(indices, masked, strict=True))
            as_mask_input(x[mask.index])
        x |= {each.index: self._entry(each) for each in others}
        has_flags = conversion.infer_from is not None and any(e.dtype == "bool" for e in others)
        for level in signature.levels if self.keeps_holes or has_flags else ():
            if len(sharers := [each.index for each in others if each.axes == level]) > 1:
                # A step is padding only if it is so in all of them.
                same, axes = keras.layers.Identity(autocast=False), [0] * len(sharers)
                layer = Shielded(same, axes, places=axes, name=numbered("merge_masks"))
                x.update(zip(sharers, layer([x[index] for index in sharers]), strict=True))
        return list(x.values())

    def _entry(self, each: ModelInput) -> keras.KerasTensor:
        """A sequence with its mask, unless the model makes that in time."""
        conversion, x = self._conversion, self._inputs[each.index]
        signature, value, side = conversion.signature, conversion.infer_from, conversion.side
        if self.adds_lengths:
            layer = self._masking(each, side or "right", "mask_by_length")
            return layer(x, self._lengths[each.index])
        told = [e.index for e in signature.inputs if e.is_length and e.axes in each.levels]
        if told and self._covers and not isinstance(conversion.model, keras.Sequential):
            lengths = one_or_all(tuple(self._inputs[index] for index in told))
            return self._masking(each, each.side, "mask_by_length")(x, lengths)
        sharers = [e for e in signature.sequences if e.axes == each.axes and e.dtype != "bool"]
        if each.dtype == "bool" and sharers and value not in (None, 0, 1):
            return x  # It cannot hold that value, and gets the mask of the others.
        if value is not None and (not self.own_source or conversion.is_bare(each)):
            has_ids = each.holds is not None or not is_float(each.dtype)
            return self._by_value(each, value, side or ("both" if has_ids else "right"))
        if told or (value := each.padding_value) is None or each.ragged:
            return x
        side = "right" if each.only_trailing else "both"
        if self.keeps_holes:
            is_nan = isinstance(value, float) and math.isnan(value)
            return self._by_value(each, value, side, filler=None if is_nan else value)
        if self._covers and each.dtype != "string":
            name = numbered("mask_by_value")
            return ValueMask(value, len(each.axes), dtype=policy_for(x), name=name)(x)
        if conversion.inputs.uses[each.index].padding_values:
            return x
        # The model tests the value only after other layers have changed it.
        side = "left" if (each.side, side) == ("left", "both") else side
        return self._by_value(each, value, side)

    def _by_value(self, each: ModelInput, value: Any, side: str, filler: Any = None) -> Nest:
        layer = self._masking(each, side, "mask_by_value", value, filler)
        if len(each.axes) == 2:
            layer = layers.TimeDistributed(layer, dtype=layer.dtype_policy, name=layer.name)
        return layer(self._inputs[each.index])

    def _masking(
        self, each: ModelInput, side: str, name: str, value: Any = None, filler: Any = None
    ) -> keras.Layer:
        self.any_side |= side != "right"
        filler = ("" if each.dtype == "string" else 0) if filler is None else filler
        options = {"dtype": policy_for(self._inputs[each.index]), "name": numbered(name)}
        return layers.SequenceMask(filler, infer_from=value, side=side, **options)


def _input(original: ModelInputs, each: ModelInput, free_time: bool) -> keras.KerasTensor:
    spec, model = original.specs[each.index], original.model
    is_graph = isinstance(model, keras.Function)
    shape = list(spec.shape[1:] if original.declares_sizes or not free_time else each.shape)
    if free_time and each.axes and (each.is_mask or not each.is_length):
        shape[0] = None
    dtype = spec.dtype if original.has_dtypes else "int32" if each.holds == "ids" else each.dtype
    name = chosen_name(spec) if original.has_dtypes else each.name
    dtype = "float32" if "float16" in dtype and not is_graph else dtype
    rows = spec.shape[0] if is_graph or stateful_layers(model) else None
    return keras.Input(shape, rows, dtype, ragged=spec.ragged, name=name)


def _lengths_inputs(signature: ModelSignature, batch: int | None) -> dict[int, Nest]:
    """The inputs for the lengths of each sequence, by its index."""
    if len(signature.levels) == 1:
        shared = keras.Input((), batch, "int32", name="valid_length")
        return {each.index: shared for each in signature.sequences}
    found = {}
    for each in signature.sequences:
        outer = keras.Input((), batch, "int32", name=f"{each.name}_length")
        inner = keras.Input((None,), batch, "int32", name=f"{each.name}_inner_length")
        found[each.index] = outer if len(each.axes) == 1 else (outer, inner)
    return found


def policy_for(x: keras.KerasTensor) -> str:
    """A policy that leaves casting to the layers that did it in the original."""
    return x.dtype if is_float(x.dtype) else "float32"
