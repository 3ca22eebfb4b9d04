"""Reads a call that knows positions or attends, to plan how a stream runs it."""

import collections
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import keras
from keras import ops, tree

from keras_varlen import layers
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import get_mask, hooks, set_mask
from keras_varlen._reading import Call, Output, origin, read, stand_in
from keras_varlen._reading.stand_ins import by_name

HEADED = keras.layers.GroupQueryAttention, keras.layers.MultiHeadAttention
MASKS = "attention_mask", "query_mask", "value_mask", "key_mask"
# These know no positions, and do nearly all of a block's arithmetic.
_HEAVY = (
    keras.layers.Dense,
    keras.layers.EinsumDense,
    keras.layers.Embedding,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
)

Kind = Literal["self", "cross", "fixed"]
"""Attention of the stream's steps to themselves or to a memory, or within a memory."""


class Survey(NamedTuple):
    narrow: list[keras.Layer]  # Those that need only the chunk's steps
    attention: list[tuple[keras.Layer, Kind]]  # Each call, in order
    remembers: bool  # Whether the code between those layers reads earlier steps
    is_stepwise: bool  # Whether a chunk needs no state at all
    has_masks: bool  # Whether it builds a mask of all pairs of steps


class Unstreamable(Exception):
    """Its message completes a sentence that starts with the name of the call."""


def survey(call: Call) -> Survey:
    """Reads the call without its attention, whose operands become further results."""
    notes = _Notes(call)
    reading = read(replace(call, function=notes.run, watcher=notes.watch), training=(False,))
    if notes.refusal:
        raise Unstreamable(notes.refusal)
    if reading.is_fixed or not reading.outputs:
        raise Unstreamable("may look ahead, or needs a fixed width")
    results, *operands = tree.pack_sequence_as(reading.structure, list(map(_Box, reading.outputs)))
    if reading.problem or reading.mixes or any(y.place != 0 for y in tree.flatten(results)):
        cause = f": {reading.finding}" if reading.problem else ", or has attention of its own"
        raise Unstreamable(f"looks ahead, or changes the number of steps{cause}")

    placed: dict[keras.Layer, bool] = collections.defaultdict(lambda: True)
    attention, remembers, has_masks = [], reading.looks_back, False
    for (layer, named), own in zip(notes.calls, operands, strict=True):
        if not isinstance(layer, HEADED):
            placed[layer] &= all(each.place == 0 for each in own.values())
            continue
        attention.append((layer, kind := _kind(layer, named, own)))
        if kind == "self":
            remembers |= any(own[name].has_data for name in MASKS if name in own)
            has_masks |= "attention_mask" in own
    has_cache = any(kind == "self" for _, kind in attention)
    narrow = [layer for layer, is_placed in placed.items() if is_placed]
    return Survey(narrow, attention, remembers, not (reading.lag or has_cache), has_masks)


class _Box:
    """Keeps `tree` from looking into an `Output`."""

    def __init__(self, output: Output) -> None:
        self.place, self.has_data = output.place, output.has_data


def _kind(layer: keras.Layer, named: dict[str, Any], own: dict[str, _Box]) -> Kind:
    places = [own[name].place for name in ("query", "value", "key") if name in own]
    where = f"in {layer.name!r}"
    if all(place is None for place in places):
        return "fixed"
    if places[0] != 0 or set(places[1:]) not in ({0}, {None}):
        raise Unstreamable(f"attends to the stream's steps from outside it, {where}")
    if places[1] is None and (named.get("use_causal_mask") or window_of(layer)):
        raise Unstreamable(f"orders the steps of a memory with its own, {where}")
    is_shown = "attention_mask" in own and not own["attention_mask"].has_data
    if places[1] == 0 and not (named.get("use_causal_mask") or is_shown):
        raise Unstreamable(
            f"may look ahead, {where}. Pass `use_causal_mask=True`, or an `attention_mask` that "
            "positions alone decide. If it attends to a memory, give that its own label in `axes=`"
        )
    return "cross" if places[1] is None else "self"


def window_of(layer: keras.Layer) -> int | None:
    """The sliding window that the layer's own `call` adds to its mask."""
    return None if origin(layer) == "user" else layer.get_config().get("sliding_window")


class _Notes:
    """Collects the operands of attention and of the heavy layers, in each trace anew."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.refusal: str | None = None
        self.calls: list[tuple[keras.Layer, dict[str, Any]]] = []  # Of the last whole trace
        self._seen: list[tuple[keras.Layer, dict[str, Any]]] = []

    def run(self, tensors: list[Tensor], training: bool) -> Nest:
        self._seen = []
        own = [x for x in self._call.operations if isinstance(x, HEADED) and origin(x) == "user"]
        with hooks.attending(own, self._between_projections):
            outputs = self._call.function(tensors, training)
        self.calls = self._seen
        return outputs, *({k: x for k, x in n.items() if ops.is_tensor(x)} for _, n in self.calls)

    def watch(self, layer: Any, call: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        if origin(layer) == "user":
            return call(*args, **kwargs)
        named = by_name(call, args, kwargs)
        first: Any = next(iter(named.values()), None)
        if isinstance(layer, HEADED):
            shapes = (tuple(named[name].shape) for name in ("query", "value"))
            return self._attention(layer, named, layer.compute_output_shape(*shapes), 3)
        if isinstance(layer, layers.PositionEmbedding):  # As far as a reader is concerned
            places = ops.cast(ops.arange(first.shape[1]), first.dtype)
            return first + ops.reshape(places, (-1, *[1] * (len(first.shape) - 2)))
        y = call(*args, **kwargs)
        if isinstance(layer, _HEAVY):
            self._seen.append((layer, {"inputs": first, "outputs": y}))
        return y

    def _between_projections(
        self, layer: keras.Layer, call: Callable[..., Nest], /, *args: Any, **kwargs: Any
    ) -> Nest:
        named = by_name(call, args, kwargs)
        shape = *named["query"].shape[:-1], named["value"].shape[-1]
        return self._attention(layer, named, shape, 4), None

    def _attention(self, layer: keras.Layer, named: Any, shape: Any, rank: int) -> Tensor:
        if not hooks.attends_as_keras(layer) or len(named["query"].shape) != rank:
            self.refusal = f"has attention of its own kind, in {layer.name!r}"
        if named.get("return_attention_scores"):
            self.refusal = f"returns scores of attention, in {layer.name!r}"
        self._seen.append((layer, named))
        y = stand_in(keras.KerasTensor(tuple(shape), layer.compute_dtype), ())
        set_mask(y, get_mask(named["query"]))
        return y
