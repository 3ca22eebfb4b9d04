"""The inputs of a converted model, and the layers that give them their masks."""

import math
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis import kinds
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import is_float
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.signature import ModelInput, ModelSignature
from keras_varlen._keras import sublayers
from keras_varlen._reading.nodes import as_mask_input
from keras_varlen._tools.check.state import stateful_layers
from keras_varlen._tools.convert.containers import Copy
from keras_varlen._tools.convert.holes import makes_holes
from keras_varlen._tools.convert.parts import MaskInput
from keras_varlen._tools.convert.shield import Shielded
from keras_varlen.layers._sequence import ValueMask


class Padding(NamedTuple):
    """The arguments `infer_from` and `side` of `kv.convert`."""

    value: Any
    side: str | None


class Plan(NamedTuple):
    is_free: bool  # Whether the copy takes any width
    covers: bool  # Whether a model that makes its own masks gets them at its inputs too
    is_whole: bool = False  # Whether all of it runs in one `Unpadded`
    is_left: bool = False  # Whether all of it runs on rows that are padded as in its training


def plans(original: ModelInputs, signature: ModelSignature) -> list[Plan]:
    """The ways to copy a model, the best first."""
    has_width = any(original.specs[each.index].shape[1] for each in signature.sequences)
    covers = [False, True] if makes_masks(original.model, signature) else [False]
    if all(_mask_of(each, signature) for each in signature.sequences):
        covers = [False, True] if has_holes(original.model, signature) else [False]
    # A mask that is made inside a user's layer comes too late for the rest of that layer.
    hides_source = any(
        kinds.is_users(part) and kinds.has_mask_source(part)
        for part in sublayers(original.model)[1:]
    )
    if hides_source and len(signature.sequences) == 1 and not isinstance(original.model, Copy):
        covers.reverse()
    widths = [True, False] if has_width else [True]
    return [*(Plan(free, each) for free in widths for each in covers), Plan(True, True, True)]


def makes_masks(model: keras.Model, signature: ModelSignature) -> bool:
    return kinds.has_mask_source(model) or any(e.ragged or e.is_length for e in signature.inputs)


def has_holes(model: keras.Model, signature: ModelSignature) -> bool:
    """Whether the model masks a value that may stand inside a row of one level."""
    if isinstance(model, Copy):  # It has seen to that.
        return False
    sequences = signature.sequences
    is_flat = all(len(each.axes) == 1 and not each.ragged for each in sequences)
    has_value = any(each.padding_value is not None for each in sequences)
    return is_flat and has_value and any(map(makes_holes, sublayers(model)))


def is_bare(sequence: ModelInput, signature: ModelSignature) -> bool:
    """Whether nothing masks a sequence's axis, in a model that makes masks for others."""
    sharers = [each for each in signature.inputs if each.axes[:1] == sequence.axes[:1]]
    return not any(e.is_length or e.ragged or e.padding_value is not None for e in sharers)


def _mask_of(sequence: ModelInput, signature: ModelSignature) -> ModelInput | None:
    masks = (each for each in signature.inputs if each.is_mask)
    return next((each for each in masks if each.axes in sequence.levels), None)


class Start:
    """The start of a copy.

    Attributes:
        given: The copy's inputs.
        masked: The original's inputs, with their masks.
        layers: Those that attach the masks.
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

    def __init__(
        self, original: ModelInputs, signature: ModelSignature, padding: Padding, plan: Plan
    ) -> None:
        self._original, self._signature, self._padding = original, signature, padding
        self.own_source = makes_masks(original.model, signature)
        holes = has_holes(original.model, signature)
        self.keeps_holes, self.skips_holes = holes and plan.covers, holes and not plan.covers
        has_width = any(original.specs[each.index].shape[1] for each in signature.sequences)
        is_told = holes or any(each.is_mask for each in signature.inputs)
        self.needs_side = original.declares_sizes and has_width and is_told
        self.needs_side &= padding.side != "right" and not plan.is_left
        self._inputs = inputs = [_input(original, each, plan.is_free) for each in signature.inputs]
        self.adds_lengths = bool(signature.levels) and not self.own_source and padding.value is None
        self._lengths = _lengths_inputs(signature, inputs[0].shape[0]) if self.adds_lengths else {}
        self.given = tree.pack_sequence_as(signature.structure, inputs)
        if lengths := self._lengths:
            nested = tree.map_structure(lengths.get, original.nest(lengths))
            first = lengths[signature.sequences[0].index]
            self.given = self.given, nested if len(signature.levels) > 1 else first

        x, self.layers = list(inputs), []
        for mask in (each for each in signature.inputs if each.is_mask):
            indices = [mask.index, *(e.index for e in signature.sequences if mask.axes in e.levels)]
            masked = MaskInput()([x[index] for index in indices], mask=inputs[mask.index])
            for index, y in zip(indices, masked, strict=True):
                x[index] = as_mask_input(y) if index == mask.index else y
        others = [each for each in signature.sequences if not _mask_of(each, signature)]
        for each in others:
            if found := self._entry(each, plan):
                self.layers.append(found[0])
                x[each.index] = found[0](x[each.index], *found[1:])
        has_flags = padding.value is not None and any(each.dtype == "bool" for each in others)
        for level in signature.levels if self.keeps_holes or has_flags else ():
            if len(sharers := [each.index for each in others if each.axes == level]) > 1:
                # A step is padding only if it is so in all of them.
                same, zeros = keras.layers.Identity(autocast=False), [0] * len(sharers)
                masked = Shielded(same, zeros, zeros)([x[index] for index in sharers])
                for index, y in zip(sharers, masked, strict=True):
                    x[index] = y
        self.masked = tree.pack_sequence_as(signature.structure, x)

        parts = (part for layer in self.layers for part in sublayers(layer))
        self.any_side = self.own_source or any(
            getattr(p, "side", "right") != "right" for p in parts
        )
        outer = [] if self.adds_lengths else [each.axes[0] for each in others]
        self.merges_masks = len(set(outer)) < len(outer) and not self.keeps_holes
        pairs = zip(inputs, original.specs, strict=True)
        self.lost_width = original.declares_sizes and any(
            a.shape[1:] != b.shape[1:] for a, b in pairs
        )

    def _entry(self, each: ModelInput, plan: Plan) -> tuple[Any, ...]:
        """The layer that masks a sequence, if it needs one, followed by any lengths for it."""
        signature, x, (value, side) = self._signature, self._inputs[each.index], self._padding
        if self.adds_lengths:
            return _sequence_mask(each, x, None, side or "right"), self._lengths[each.index]
        told = [
            self._inputs[e.index] for e in signature.inputs if e.is_length and e.axes in each.levels
        ]
        if told and plan.covers and not isinstance(self._original.model, keras.Sequential):
            lengths = told[0] if len(told) == 1 else tuple(told)
            return _sequence_mask(each, x, None, each.side), lengths
        sharers = [e for e in signature.sequences if e.axes == each.axes and e.dtype != "bool"]
        if each.dtype == "bool" and sharers and value not in (None, 0, 1):
            return ()  # It cannot hold that value, and gets the mask of the others.
        if value is not None and (not self.own_source or is_bare(each, signature)):
            has_ids = each.holds is not None or not is_float(each.dtype)
            return (_sequence_mask(each, x, value, side or ("both" if has_ids else "right")),)
        if told or each.padding_value is None or each.ragged:
            return ()
        if self.keeps_holes:
            value, policy = each.padding_value, policy_for(x)
            filler = 0 if isinstance(value, float) and math.isnan(value) else value
            own = "right" if each.only_trailing else "both"
            return (layers.SequenceMask(filler, infer_from=value, side=own, dtype=policy),)
        if plan.covers and each.dtype != "string":
            return (ValueMask(each.padding_value, len(each.axes), dtype=policy_for(x)),)
        # A value that is tested only after other layers have changed it must be tested first.
        if self._original.uses[each.index].padding_values:
            return ()
        own = "right" if each.only_trailing else "left" if each.side == "left" else "both"
        return (_sequence_mask(each, x, each.padding_value, own),)


def _input(original: ModelInputs, each: ModelInput, free_time: bool) -> keras.KerasTensor:
    spec, model = original.specs[each.index], original.model
    is_graph = isinstance(model, keras.Function)
    shape = list(spec.shape[1:] if original.declares_sizes or not free_time else each.shape)
    if free_time and each.axes and (each.is_mask or not each.is_length):
        shape[0] = None
    fixed_batch = is_graph or bool(stateful_layers(model))
    dtype = spec.dtype if original.has_dtypes else "int32" if each.holds == "ids" else each.dtype
    name = spec.name if is_graph else None if original.has_dtypes else each.name
    return keras.Input(
        shape,
        spec.shape[0] if fixed_batch else None,
        "float32" if "float16" in dtype and not is_graph else dtype,
        ragged=spec.ragged,
        name=name,
    )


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


def _sequence_mask(
    each: ModelInput, x: keras.KerasTensor, infer_from: Any, side: str
) -> keras.Layer:
    """The layer that masks an input, from its lengths or else from `infer_from`."""
    policy, filler = policy_for(x), "" if each.dtype == "string" else 0
    layer = layers.SequenceMask(filler, infer_from=infer_from, side=side, dtype=policy)
    inferred_twice = infer_from is not None and len(each.axes) == 2
    return layers.TimeDistributed(layer, dtype=policy) if inferred_twice else layer


def policy_for(x: keras.KerasTensor) -> str:
    """A policy that leaves casting to the layers that did it in the original."""
    return x.dtype if is_float(x.dtype) else "float32"
