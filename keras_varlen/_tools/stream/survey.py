"""Reads a call that knows positions or attends, to license how a stream runs it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import hooks
from keras_varlen._reading import Call, OutputReading, origin, read
from keras_varlen._tools.stream.plan import SEQUENCES, CutOut, Plan, plan_of
from keras_varlen._tools.stream.sites import Site

Kind = Literal["self", "cross", "fixed"]
"""Attention of the stream's steps to themselves or to a memory, or within a memory."""


class Survey(NamedTuple):
    plan: Plan
    attention: dict[Site, Kind]  # Each call of Keras' attention
    is_stepwise: bool  # Whether a chunk needs no state at all


class Unstreamable(Exception):
    """Its message completes a sentence that starts with the name of the call."""


def survey(call: Call) -> Survey:
    """Without a plan that the reading bears out, a stream keeps the call's inputs whole."""
    plan = plan_of(call)
    found = _surveyed(call, plan) if plan else None
    return found or _surveyed(call, None)  # type: ignore[return-value]


def _surveyed(call: Call, plan: Plan | None) -> Survey | None:
    """Reads the call without Keras' attention. Its operands, and all that is kept, are results."""
    runs: list[_Notes] = []

    def run(tensors: list[Tensor], training: bool) -> Nest:
        runs.append(notes := _Notes(call, plan))
        with notes.hooked(
            next(x for x, spec in zip(tensors, call.specs, strict=True) if spec.axes)
        ):
            outputs = call.function(tensors, training)
        notes.has_ended = True
        return outputs, *notes.results.values()

    watched = replace(call, function=run, watcher=lambda *a, **k: runs[-1].watch(*a, **k))
    reading = read(watched, training=(False,))
    if refusal := next((each.refusal for each in runs if each.refusal), None):
        raise Unstreamable(refusal)
    if reading.is_fixed or not reading.outputs:
        raise Unstreamable("may look ahead, or needs a fixed width")
    notes = next(each for each in runs if each.has_ended)
    results, *others = tree.pack_sequence_as(reading.structure, list(map(_Box, reading.outputs)))
    found = dict(zip(notes.results, others, strict=True))
    if reading.problem or reading.mixes or any(y.place != 0 for y in tree.flatten(results)):
        if plan and any("result" in own for own in others):
            return None
        cause = f": {reading.finding}" if reading.problem else ""
        raise Unstreamable(f"looks ahead, or changes the number of steps{cause}")
    kinds = {site: _kind(*each, found[site]) for site, each in notes.calls.items()}
    has_masks = any(kind == "self" and "attention_mask" in found[s] for s, kind in kinds.items())
    if plan is None:
        plan = Plan({}, {*range(len(call.specs)), *kinds}, {}, has_masks, {})
    elif any(found[site][name].place != 0 for site, own in plan.assumed.items() for name in own):
        return None
    if reading.lag or "self" in kinds.values():
        return Survey(plan, kinds, is_stepwise=False)
    return Survey(Plan({}, (), {}, False, {}), kinds, is_stepwise=True)


class _Box:
    """Keeps `tree` from looking into an `OutputReading`."""

    def __init__(self, output: OutputReading) -> None:
        self.place, self.has_data = output.place, output.has_data


def _kind(layer: keras.Layer, named: dict[str, Any], own: dict[str, _Box]) -> Kind:
    places = [own[name].place for name in SEQUENCES if name in own]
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


class _Notes(CutOut):
    """Collects the operands of attention and the results that the plan keeps, in one trace."""

    def __init__(self, call: Call, plan: Plan | None) -> None:
        super().__init__(call.operations, sees_functions=plan is not None)
        self._kept = plan.kept if plan else ()
        self.calls: dict[Site, tuple[keras.Layer, dict[str, Any]]] = {}
        self.results: dict[Site, dict[str, Tensor]] = {}
        self.refusal: str | None = None
        self.has_ended = False

    def attention(self, site: Site, layer: keras.Layer, named: dict[str, Any], y: Tensor) -> Tensor:
        rank = 4 if origin(layer) == "user" else 3
        if not hooks.attends_as_keras(layer) or len(named["query"].shape) != rank:
            self.refusal = f"has attention of its own kind, in {layer.name!r}"
        if named.get("return_attention_scores"):
            self.refusal = f"returns scores of attention, in {layer.name!r}"
        self.calls[site] = layer, named
        self.results[site] = {name: x for name, x in named.items() if ops.is_tensor(x)}
        return self._noted(site, y)

    def other(
        self, site: Site, callee: Any, call: Callable[..., Nest], args: Any, kwargs: Any
    ) -> Nest:
        return self._noted(site, call(*args, **kwargs))

    def _noted(self, site: Site, y: Tensor) -> Tensor:
        if site in self._kept:
            self.results.setdefault(site, {})["result"] = ops.copy(y)
        return y
