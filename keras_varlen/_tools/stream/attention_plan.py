"""Plans how a stream runs a call that knows positions or attends.

One trace shows which inner calls need only a chunk's steps, and which results must be kept. The
reader then licenses that plan. In both, blanks stand for the results of Keras' attention.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import keras
from keras import ops, tree

from keras_varlen import layers
from keras_varlen._backend.programs.values import Value
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import pure
from keras_varlen._keras import get_mask, hooks
from keras_varlen._reading import Call, OutputReading, origin, read, stand_in, tracing
from keras_varlen._tools.stream.sites import Inner, Site, Sites
from keras_varlen._tools.stream.steps import Unstreamable
from keras_varlen.layers._base import with_mask

# Primes, so that no other axis is likely to be as long. A table of positions may be short.
_ROWS, _WIDTHS = 3, (13, 17, 19, 11, 7)
SEQUENCES = "query", "value", "key"

Kind = Literal["self", "cross", "fixed"]
"""Attention of the stream's steps to themselves or to a memory, or within a memory."""


class Narrow(NamedTuple):
    """The axes on which a call takes and gives the chunk in the place of all steps."""

    operands: dict[int, int]  # By their places among its flat arguments
    result: int


@dataclass(frozen=True)
class AttentionPlan:
    attention: dict[Site, Kind] = field(default_factory=dict)  # Each call of Keras' attention
    kept: Collection[Site | int] = ()  # The sites and the inputs whose earlier steps are needed
    narrow: dict[Site, Narrow] = field(default_factory=dict)
    turns: dict[Site, int] = field(default_factory=dict)  # Of the calls that are narrow or kept
    # The arguments of each site, or its result, that only their shapes show to be the steps
    assumed: Collection[tuple[Site, str]] = ()
    has_pairs: bool = False  # Whether it has a value for each pair of steps
    is_stepwise: bool = False  # Whether a chunk needs no state at all


def plan_attention(call: Call) -> AttentionPlan:
    """Without a proposal that the reading bears out, a stream keeps the call's inputs whole."""
    proposal = _proposal(call)
    return (proposal and _licensed(call, proposal)) or _licensed(call, None)  # type: ignore[return-value]


def sliding_window(layer: keras.Layer) -> int | None:
    """The window that an attention layer's own `call` adds to its mask."""
    return None if origin(layer) == "user" else layer.get_config().get("sliding_window")


def _blank(layer: keras.Layer, named: dict[str, Any]) -> Tensor:
    query, value = tuple(named["query"].shape), tuple(named["value"].shape)
    is_whole = origin(layer) != "user"
    shape = layer.compute_output_shape(query, value) if is_whole else (*query[:-1], value[-1])
    y = stand_in(keras.KerasTensor(tuple(shape), layer.compute_dtype), ())
    return with_mask(y, get_mask(named["query"]))


def _traced(callee: Any, call: Inner, args: Any, kwargs: Any) -> Nest:
    """Makes a call. To a trace, our table of positions only has to show that it knows them."""
    if not isinstance(callee, layers.PositionEmbedding) or origin(callee) == "user":
        return call(*args, **kwargs)
    x = (*args, *kwargs.values())[0]
    places = ops.cast(ops.arange(x.shape[1]), x.dtype)
    return x + ops.reshape(places, (-1, *[1] * (len(x.shape) - 2)))


def _proposal(call: Call) -> AttentionPlan | None:
    """Gives None if the calls inside cannot be told apart in a trace, as in a compiled loop."""
    sizes = {n for x in (*call.variables, *call.specs) for n in x.shape}
    for width in sorted(_WIDTHS, key=sizes.__contains__):
        marks = _Marks(call, width)
        marked = replace(call, function=marks.run, watcher=marks.watch)
        trace = pure.outside_traces(lambda: tracing.trace(marked, _ROWS, [width], False))  # noqa: B023
        if isinstance(trace, tracing.Trace):
            return None if marks.writes_arguments else marks.plan(trace.outputs)
    return None


class _Need(NamedTuple):
    """The entries whose step is one of their row's chunk. With no `step`, all entries.

    Both fields are strides in memory, which a reshape leaves as they are.
    """

    row: int | None = None
    step: int | None = None

    @classmethod
    def along(cls, value: Value, axis: int = 1) -> "_Need":
        return cls(math.prod(value.shape[1:]), math.prod(value.shape[axis + 1 :]))

    def joined(self, other: "_Need") -> "_Need":
        return _Need(*(a if a == b else None for a, b in zip(self, other, strict=True)))


class _Needs(dict[Value, _Need]):
    """What the `roots` need of each value, in a trace of these `sizes`: its rows and its width.

    It walks the trace backwards:

        softmax(q @ transpose(k)) @ v       the chunk's steps, on axis 1
        q @ transpose(k)                    the chunk's queries, with all keys
        q                                   the chunk's steps
        k, v                                all steps

    An operation that does not keep an axis in place needs all of it, so this errs only upwards.
    """

    def __init__(
        self,
        sizes: tuple[int, int],
        roots: Iterable[tuple[Value, _Need]],
        passed_on: Callable[[Value, _Need], _Need | None],
    ) -> None:
        """`passed_on` says what of a value must be computed, or with None that it is given."""
        self._sizes, pending = sizes, list(roots)
        # Whether a root may depend on where its steps are, or on other steps
        self.knows_places = False
        while pending:
            value, need = pending.pop()
            if (old := self.get(value)) is not None:
                self.knows_places |= old.step != need.step
                need = need.joined(old)
            self[value] = need
            if need != old and (own := passed_on(value, need)) is not None:
                found = [self._of_operand(value, own, n) for n in range(len(value.operands))]
                is_source = own.step is not None and all(each.step is None for each in found)
                self.knows_places |= is_source and value.kind != "broadcast"
                pending += zip(value.operands, found, strict=True)

    def axis(self, value: Value) -> int | None:
        """The axis of steps alone on which the chunk is needed, if axis 0 has the rows."""
        need, (rows, width) = self.get(value, _Need()), self._sizes
        axis = _axis_of(value.shape, need.step, width)
        if not axis or value.shape[axis] != width:
            return None
        return axis if value.shape[0] == rows and need.row == _Need.along(value).row else None

    def _of_operand(self, value: Value, need: _Need, index: int) -> _Need:
        if value.kind == "reshape":
            return need
        x, routes = value.operands[index], list(value.routes[index])

        def carried(stride: int | None, size: int) -> int | None:
            axis = _axis_of(value.shape, stride, size)
            if stride is None or axis is None or axis not in routes:
                return None
            own = routes.index(axis)
            inner = stride // math.prod(value.shape[axis + 1 :])
            is_same = x.shape[own] == value.shape[axis]
            return inner * math.prod(x.shape[own + 1 :]) if is_same else None

        return _Need(*map(carried, need, self._sizes))


def _axis_of(shape: Sequence[int], stride: int | None, size: int) -> int | None:
    """The axis within which so many entries of this stride lie."""
    for axis in range(len(shape)) if stride and all(shape) else ():
        below, span = math.prod(shape[axis + 1 :]), math.prod(shape[axis:])
        if stride and stride % below == 0 and span % (stride * size) == 0:
            return axis
    return None


class _Visit(NamedTuple):
    """The numbers are those of marks."""

    operands: dict[int, int]  # By their places among the flat arguments
    result: int
    may_narrow: bool
    is_layer: bool


class _Marks(Sites):
    """Gives each sequence that enters or leaves an inner call a value of its own in the trace."""

    def __init__(self, call: Call, width: int) -> None:
        super().__init__(call, call.operations)
        self._sizes = _ROWS, width
        self._marks: list[Tensor] = []  # The call's own sequences come first.
        self._roots: dict[int, bool] = {}  # Whether the chunk's steps of each are enough
        self._visits: dict[Site, _Visit] = {}
        self._assumed: list[tuple[Site, str]] = []
        self.writes_arguments = False

    def run(self, tensors: list[Tensor], training: bool) -> list[Tensor]:
        tensors = [self._marked(x)[1] if n in self._timed else x for n, x in enumerate(tensors)]
        outputs = tree.flatten(super().run(tensors, training))
        for y in (y for y in (*outputs, *map(get_mask, outputs)) if y is not None):
            self._roots[self._marked(y)[0]] = self._has_steps(y)
        return self._marks

    def _marked(self, x: Tensor) -> tuple[int, Tensor]:
        self._marks.append(ops.where(True, x, x))
        copy = ops.copy(self._marks[-1])  # On torch, code may write into what it is given.
        return len(self._marks) - 1, with_mask(copy, get_mask(x))

    def _has_steps(self, x: Tensor | Value) -> bool:
        return tuple(x.shape[:2]) == self._sizes

    def _widths(self, x: Any) -> int:
        return list(x.shape).count(self._sizes[1]) if ops.is_tensor(x) else 0

    def attention(self, site: Site, layer: keras.Layer, call: Inner, named: dict[str, Any]) -> Nest:
        for name, x in ((name, x) for name, x in named.items() if ops.is_tensor(x)):
            is_narrowed = name in SEQUENCES and self._has_steps(x)
            self._roots[self._marked(x)[0]] = is_narrowed
            self._assumed += [(site, name)] if is_narrowed else []
        result, y = self._marked(_blank(layer, named))
        self._visits[site] = _Visit({}, result, may_narrow=False, is_layer=True)
        return y

    def other(self, site: Site, callee: Any, call: Inner, args: Any, kwargs: Any) -> Nest:
        flat, operands = tree.flatten((args, kwargs)), {}
        for place in (place for place, x in enumerate(flat) if self._widths(x)):
            operands[place], flat[place] = self._marked(flat[place])
        writes = [getattr(flat[place], "_version", 0) for place in operands]
        y = _traced(callee, call, *tree.pack_sequence_as((args, kwargs), flat))
        self.writes_arguments |= writes != [getattr(flat[n], "_version", 0) for n in operands]
        if not self._widths(y):
            return y
        # A layer might learn the width from any other argument, or read a mask that is attached.
        is_layer = not isinstance(callee, str)
        is_plain = all(x is None or isinstance(x, bool) or self._widths(x) == 1 for x in flat)
        has_masks = any(get_mask(x) is not None for x in (y, *flat) if ops.is_tensor(x))
        may_narrow = not is_layer or (is_plain and (not has_masks or origin(callee) == "keras"))
        result, y = self._marked(y)
        self._visits[site] = _Visit(operands, result, may_narrow, is_layer)
        return y

    def plan(self, values: list[Value]) -> AttentionPlan:
        """Takes the trace's value for each mark."""
        width = self._sizes[1]
        keepable: dict[Value, Site | int] = dict(zip(values, self._timed, strict=False))
        for site, visit in self._visits.items():
            if self._has_steps(y := values[visit.result]) and width not in y.shape[2:]:
                keepable[y] = site
        roots = [
            (values[n], _Need.along(values[n]) if is_narrowed else _Need())
            for n, is_narrowed in self._roots.items()
        ]
        needs = _Needs(
            self._sizes, roots, lambda y, need: _Need.along(y) if y in keepable else need
        )
        kept = {at for y, at in keepable.items() if needs.get(y) not in (None, _Need.along(y))}
        sites = [site for site in kept if not isinstance(site, int)]
        needs.update({y: _Need.along(y) for y in keepable})  # As much as must be computed

        narrow: dict[Site, Narrow] = {}
        for site, visit in sorted(self._visits.items(), key=lambda each: len(each[0])):
            is_inner = any(site[:n] in narrow for n in range(len(site)))
            holds_kept = any(other[: len(site)] == site != other for other in sites)
            is_open = visit.may_narrow and not is_inner and not holds_kept
            if is_open and (found := self._narrow(visit, values, needs)):
                narrow[site] = found
        return AttentionPlan(
            kept=kept,
            narrow=narrow,
            turns={site[:-1]: self.turns[site[:-1]] for site in (*narrow, *sites)},
            assumed=self._assumed + [(site, "result") for site in sites],
            has_pairs=any(math.prod(y.shape) % width**2 == 0 for y in needs),
        )

    def _narrow(self, visit: _Visit, values: list[Value], whole: _Needs) -> Narrow | None:
        """The axes, if the needed steps follow from those steps alone, wherever they are."""
        y, operands = values[visit.result], {n: values[m] for n, m in visit.operands.items()}
        if (axis := whole.axis(y)) is None:
            return None
        given, axes = set(operands.values()), {}
        needs = _Needs(self._sizes, [(y, whole[y])], lambda x, need: None if x in given else need)
        for place, x in operands.items():
            if (need := needs.get(x)) != whole.get(x):  # The call hands something out on the side.
                return None
            if own := needs.axis(x) or (need is None and self._has_steps(x) and visit.is_layer):
                axes[place] = int(own)
            elif visit.is_layer or (need and need.step):
                return None
        return Narrow(axes, axis) if axes and not needs.knows_places else None


class _Notes(Sites):
    """Collects the operands of attention and the results that a plan keeps, in one trace."""

    def __init__(self, call: Call, plan: AttentionPlan | None) -> None:
        super().__init__(call, call.operations, sees_functions=plan is not None)
        self._kept = plan.kept if plan else ()
        self.calls: dict[Site, tuple[keras.Layer, dict[str, Any]]] = {}
        self.tensors: dict[tuple[Site, str], Tensor] = {}

    def attention(self, site: Site, layer: keras.Layer, call: Inner, named: dict[str, Any]) -> Nest:
        self.calls[site] = layer, named
        self.tensors |= {(site, name): x for name, x in named.items() if ops.is_tensor(x)}
        return self._noted(site, _blank(layer, named))

    def other(self, site: Site, callee: Any, call: Inner, args: Any, kwargs: Any) -> Nest:
        return self._noted(site, _traced(callee, call, args, kwargs))

    def _noted(self, site: Site, y: Tensor) -> Tensor:
        if site in self._kept:
            self.tensors[site, "result"] = ops.copy(y)
        return y


def _licensed(call: Call, plan: AttentionPlan | None) -> AttentionPlan | None:
    """Reads the call, with the operands of attention and all that is kept as further outputs."""
    operation, begun, ended = call.owners[-1], [], []

    def run(tensors: list[Tensor], training: bool) -> Nest:
        begun.append(notes := _Notes(call, plan))
        outputs = tree.flatten(notes.run(tensors, training))
        ended.append(notes)
        return *notes.tensors.values(), *outputs

    watched = replace(call, function=run, watcher=lambda *a, **k: begun[-1].watch(*a, **k))
    reading = read(watched, training=(False,))
    for layer, named in (each for notes in begun for each in notes.calls.values()):
        rank = 4 if origin(layer) == "user" else 3
        if named.get("return_attention_scores"):
            raise Unstreamable(operation, f"returns scores of attention, in {layer.name!r}")
        if not hooks.attends_as_keras(layer) or len(named["query"].shape) != rank:
            raise Unstreamable(operation, f"has attention of its own kind, in {layer.name!r}")
    if reading.is_fixed or not reading.outputs:
        raise Unstreamable(operation, "may look ahead, or needs a fixed width")
    found = dict(zip(ended[0].tensors, reading.outputs, strict=False))
    if reading.problem or reading.mixes or any(y.place != 0 for y in reading.outputs[len(found) :]):
        if any(name == "result" for _, name in found):
            return None
        cause = f": {reading.finding}" if reading.problem else ""
        raise Unstreamable(operation, f"looks ahead, or changes the number of steps{cause}")
    kinds = {}
    for site, (layer, named) in ended[0].calls.items():
        own = {name: y for (at, name), y in found.items() if at == site}
        kinds[site] = _kind(operation, layer, named, own)
    causal = [site for site, kind in kinds.items() if kind == "self"]
    if plan is None:
        has_masks = any((site, "attention_mask") in found for site in causal)
        plan = AttentionPlan(kept={*range(len(call.specs)), *kinds}, has_pairs=has_masks)
    if any(found[each].place != 0 for each in plan.assumed):
        return None
    if reading.lag or causal:
        return replace(plan, attention=kinds)
    return AttentionPlan(kinds, is_stepwise=True)


def _kind(
    operation: Any, layer: keras.Layer, named: dict[str, Any], own: dict[str, OutputReading]
) -> Kind:
    query, value, *key = (own[name].place for name in SEQUENCES if name in own)
    where = f"in {layer.name!r}"
    if {query, value, *key} == {None}:
        return "fixed"
    if query != 0 or {value, *key} not in ({0}, {None}):
        raise Unstreamable(operation, f"attends to the stream's steps from outside it, {where}")
    if value is None and (named.get("use_causal_mask") or sliding_window(layer)):
        raise Unstreamable(operation, f"orders the steps of a memory with its own, {where}")
    is_shown = "attention_mask" in own and not own["attention_mask"].has_data
    if value == 0 and not (named.get("use_causal_mask") or is_shown):
        raise Unstreamable(
            operation,
            f"may look ahead, {where}. Pass `use_causal_mask=True`, or an `attention_mask` that "
            "positions alone decide. If it attends to a memory, give that its own label in `axes=`",
        )
    return "cross" if value is None else "self"
