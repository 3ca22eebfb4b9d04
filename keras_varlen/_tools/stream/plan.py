"""Proves which inner calls need only a chunk's steps, and which results a stream must keep."""

import collections
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen import layers
from keras_varlen._backend.programs.values import Value
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import pure
from keras_varlen._keras import get_mask, set_mask
from keras_varlen._reading import Call, is_reading, origin, stand_in, tracing
from keras_varlen._reading.stand_ins import by_name
from keras_varlen._tools.stream.needs import Need, Walk
from keras_varlen._tools.stream.sites import HEADED, Site, Sites

# Primes, so that no other axis is likely to be as long. A table of positions may be short.
_ROWS, _WIDTHS = 3, (13, 17, 19, 11, 7)
SEQUENCES = "query", "value", "key"


class Narrow(NamedTuple):
    """The axes on which a call takes and gives the chunk in the place of all steps."""

    operands: dict[int, int]  # By their places among its flat arguments
    result: int


class Plan(NamedTuple):
    narrow: dict[Site, Narrow]
    kept: Collection[Site | int]  # The sites and the inputs whose earlier steps are needed
    turns: dict[Site, int]  # How often it makes the calls that are narrow or kept
    has_pairs: bool  # Whether it has a value for each pair of steps
    # The sites with results or arguments that it takes for the stream's steps, by their shapes
    assumed: dict[Site, list[str]]


class CutOut(Sites):
    """A trace in which blanks stand for the results of Keras' attention."""

    def attention(self, site: Site, layer: keras.Layer, named: dict[str, Any], y: Tensor) -> Tensor:
        raise NotImplementedError

    def other(
        self, site: Site, callee: Any, call: Callable[..., Nest], args: Any, kwargs: Any
    ) -> Nest:
        raise NotImplementedError

    def _called(self, name: str, call: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        if not is_reading():  # Keras is working out the shapes of a stand-in.
            return call(*args, **kwargs)
        return super()._called(name, call, *args, **kwargs)

    def visit(
        self, site: Site, callee: Any, call: Callable[..., Nest], args: Any, kwargs: Any
    ) -> Nest:
        if isinstance(callee, HEADED) and origin(callee) != "user":
            named = by_name(call, args, kwargs)
            shape = callee.compute_output_shape(*(tuple(named[n].shape) for n in SEQUENCES[:2]))
            return self._blank(site, callee, named, shape)
        if isinstance(callee, layers.PositionEmbedding) and origin(callee) != "user":
            call = _with_places
        return self.other(site, callee, call, args, kwargs)

    def between_projections(
        self, site: Site, layer: keras.Layer, call: Callable[..., Nest], named: dict[str, Any]
    ) -> Nest:
        if not is_reading():
            return call(**named)
        shape = *named["query"].shape[:-1], named["value"].shape[-1]
        return self._blank(site, layer, named, shape), None

    def _blank(self, site: Site, layer: keras.Layer, named: dict[str, Any], shape: Any) -> Tensor:
        y = stand_in(keras.KerasTensor(tuple(shape), layer.compute_dtype), ())
        set_mask(y, get_mask(named["query"]))
        return self.attention(site, layer, named, y)


def _with_places(*args: Any, **kwargs: Any) -> Tensor:
    """A table of positions, as far as a reader is concerned."""
    x = (*args, *kwargs.values())[0]
    places = ops.cast(ops.arange(x.shape[1]), x.dtype)
    return x + ops.reshape(places, (-1, *[1] * (len(x.shape) - 2)))


def plan_of(call: Call) -> Plan | None:
    """Gives None if the calls inside cannot be told apart in a trace, as in a compiled loop."""
    sizes = {n for x in (*call.variables, *call.specs) for n in x.shape}
    for width in sorted(_WIDTHS, key=sizes.__contains__):
        marks = _Marks(call, width)
        marked = replace(call, function=marks.run, watcher=marks.watch)
        trace = pure.outside_traces(lambda: tracing.trace(marked, _ROWS, [width], False))  # noqa: B023
        if isinstance(trace, tracing.Trace):
            return None if marks.writes_arguments else marks.plan(trace.outputs)
    return None


class _Visit(NamedTuple):
    """The numbers are those of marks."""

    operands: dict[int, int]  # By their places among the flat arguments
    result: int
    may_narrow: bool
    is_layer: bool


class _Marks(CutOut):
    """Gives each sequence that enters or leaves an inner call a value of its own in the trace."""

    def __init__(self, call: Call, width: int) -> None:
        super().__init__(call.operations)
        self._call, self._sizes = call, (_ROWS, width)
        self._marks: list[Tensor] = []
        self._inputs: dict[int, int] = {}
        self._roots: dict[int, bool] = {}  # Whether the chunk's steps of each are enough
        self._visits: dict[Site, _Visit] = {}
        self._assumed: dict[Site, list[str]] = collections.defaultdict(list)
        self.writes_arguments = False

    def run(self, tensors: list[Tensor], training: bool) -> list[Tensor]:
        tensors = list(tensors)
        for index in (n for n, spec in enumerate(self._call.specs) if spec.axes):
            self._inputs[index], tensors[index] = self._marked(tensors[index])
        with self.hooked(tensors[min(self._inputs)]):
            outputs = tree.flatten(self._call.function(tensors, training))
        for y in (*outputs, *map(get_mask, outputs)):
            if y is not None:
                self._roots[self._marked(y)[0]] = self._has_steps(y)
        return self._marks

    def _marked(self, x: Tensor) -> tuple[int, Tensor]:
        self._marks.append(ops.where(True, x, x))
        copy = ops.copy(self._marks[-1])  # On torch, code may write into what it is given.
        set_mask(copy, get_mask(x))
        return len(self._marks) - 1, copy

    def _has_steps(self, x: Tensor | Value) -> bool:
        return tuple(x.shape[:2]) == self._sizes

    def _widths(self, x: Any) -> int:
        return list(x.shape).count(self._sizes[1]) if ops.is_tensor(x) else 0

    def attention(self, site: Site, layer: keras.Layer, named: dict[str, Any], y: Tensor) -> Tensor:
        for name, x in ((name, x) for name, x in named.items() if ops.is_tensor(x)):
            is_narrowed = name in SEQUENCES and self._has_steps(x)
            self._roots[self._marked(x)[0]] = is_narrowed
            self._assumed[site] += [name] * is_narrowed
        result, y = self._marked(y)
        self._visits[site] = _Visit({}, result, False, True)
        return y

    def other(
        self, site: Site, callee: Any, call: Callable[..., Nest], args: Any, kwargs: Any
    ) -> Nest:
        flat, operands = tree.flatten((args, kwargs)), {}
        for place in (place for place, x in enumerate(flat) if self._widths(x)):
            operands[place], flat[place] = self._marked(flat[place])
        writes = [getattr(flat[place], "_version", 0) for place in operands]
        args, kwargs = tree.pack_sequence_as((args, kwargs), flat)
        y = call(*args, **kwargs)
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

    def plan(self, values: list[Value]) -> Plan:
        width = self._sizes[1]
        keepable: dict[Value, Site | int] = {values[n]: i for i, n in self._inputs.items()}
        for site, visit in self._visits.items():
            y = values[visit.result]
            if self._has_steps(y) and width not in y.shape[2:]:
                keepable[y] = site
        roots = [
            (values[n], Need.along(values[n]) if is_narrowed else Need())
            for n, is_narrowed in self._roots.items()
        ]
        walk = Walk(self._sizes, roots, lambda y, need: Need.along(y) if y in keepable else need)
        kept = {at for y, at in keepable.items() if walk.needs.get(y) not in (None, Need.along(y))}
        sites = [site for site in kept if not isinstance(site, int)]
        walk.needs |= {y: Need.along(y) for y in keepable}  # As much as must be computed

        narrow: dict[Site, Narrow] = {}
        for site, visit in sorted(self._visits.items(), key=lambda each: len(each[0])):
            is_inner = any(site[:n] in narrow for n in range(len(site)))
            holds_kept = any(other[: len(site)] == site != other for other in sites)
            is_open = visit.may_narrow and not is_inner and not holds_kept
            if is_open and (found := self._narrow(visit, values, walk)):
                narrow[site] = found
        for site in sites:
            self._assumed[site].append("result")
        turns = {site[:-1]: self.turns[site[:-1]] for site in (*narrow, *sites)}
        has_pairs = any(math.prod(y.shape) % width**2 == 0 for y in walk.needs)
        return Plan(narrow, kept, turns, has_pairs, self._assumed)

    def _narrow(self, visit: _Visit, values: list[Value], whole: Walk) -> Narrow | None:
        """The axes, if the needed steps follow from those steps alone, wherever they are."""
        y, operands = values[visit.result], {n: values[m] for n, m in visit.operands.items()}
        if (axis := whole.axis(y)) is None:
            return None
        given = set(operands.values())
        walk = Walk(self._sizes, [(y, whole.needs[y])], lambda x, n: None if x in given else n)
        axes = {}
        for place, x in operands.items():
            need = walk.needs.get(x)
            if need != whole.needs.get(x):  # The call hands something out on the side.
                return None
            if own := walk.axis(x) or (need is None and self._has_steps(x) and visit.is_layer):
                axes[place] = int(own)
            elif visit.is_layer or (need and need.step):
                return None
        return Narrow(axes, axis) if axes and not walk.knows_places else None
