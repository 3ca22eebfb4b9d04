"""Traces a call at one number of rows and one width for each axis of time."""

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend import target
from keras_varlen._backend.programs import tracer
from keras_varlen._backend.programs.values import Value, behind
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import pure
from keras_varlen._core.values import dtype_of, sizes_agree
from keras_varlen._keras import (
    get_mask,
    has_logits,
    hooks,
    operations_in,
    own_call,
    pending_losses,
    set_mask,
)
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading.stand_ins import Given, StandIns, current

_UNKNOWN_SIZE, _MODEST_WIDTH = 16, 1024
_WIDTHS = 12, 64, 1024, 20_480
OWN_STATE = "a variable of the backend's own"


class Spec(NamedTuple):
    """An argument of a call. Axis 0 holds the rows, unless `has_rows` is off."""

    shape: Shape
    dtype: str
    mask_rank: int = 0
    # From axis 1 on, those of time have a number. Equal numbers mean equal widths.
    axes: tuple[int | None, ...] = ()
    is_zeroed: bool = True  # Whether its padding holds zeros
    length_of: int | None = None  # The axis of time whose valid steps it counts
    is_mask: bool = False  # Whether its values are the mask of its axis
    has_rows: bool = True
    sentinel: Any = None  # The value that marks the padding, in a model's input
    has_logits: bool = False  # Whether it is an output that may come from a softmax or a sigmoid

    @classmethod
    def of(cls, x: Tensor, mask: Tensor | None) -> "Spec":
        """With a mask, the tensor is a sequence, of two levels if the mask has three axes."""
        shape = tuple(size if isinstance(size, int) else None for size in x.shape)
        return cls(shape, dtype_of(x)).masked(0 if mask is None else len(mask.shape))

    def masked(self, rank: int) -> "Spec":
        return self._replace(mask_rank=rank, axes=(0, 1)[: max(rank - 1, 0)])

    def free(self) -> keras.KerasTensor:
        """A symbol with any number of rows and steps."""
        count = min(len(self.shape), 1 + bool(self.axes))
        return keras.KerasTensor((None,) * count + self.shape[count:], self.dtype)

    @property
    def time_axes(self) -> dict[int, int]:
        """The number of each of its axes that has one."""
        return {axis: time for axis, time in enumerate(self.axes, 1) if time is not None}

    def sized(self, rows: int, widths: Sequence[int]) -> list[int]:
        own = {axis: widths[time] for axis, time in self.time_axes.items()}
        own |= {0: rows} if self.has_rows else {}
        return [own.get(a, _UNKNOWN_SIZE if n is None else n) for a, n in enumerate(self.shape)]


@dataclass(frozen=True)
class Call:
    """A function of flat tensors and `training`, which calls the layers or operations `owners`."""

    function: Callable[[list[Tensor], bool], Nest]
    specs: Sequence[Spec]
    owners: Sequence[Any] = ()
    held: Sequence[keras.Variable] = ()  # The variables that it uses besides the owners'
    watcher: hooks.Hook = hooks.unhooked  # It may replace any inner call.

    @property
    def variables(self) -> list[keras.Variable]:
        own = (v for owner in self.owners for v in getattr(owner, "variables", []))
        return list({id(v): v for v in (*own, *self.held)}.values())

    @property
    def operations(self) -> list[Any]:
        return [each for owner in self.owners for each in operations_in(owner)]

    @property
    def own_widths(self) -> dict[int, int | None]:
        """The width that the specs give each axis of time."""
        return {time: x.shape[axis] for x in self.specs for axis, time in x.time_axes.items()}

    def may_need(self, width: int) -> bool:
        """Whether to try such a width after narrower ones have failed.

        A call that fails has not shown what it builds for each pair of steps. So only a
        waveform, or a width that is declared, goes beyond a thousand steps.
        """

        def is_long(spec: Spec) -> bool:
            is_wave = "float" in spec.dtype and math.prod(n or 1 for n in spec.shape[2:]) < 3
            return bool(spec.axes) and (is_wave or (spec.shape[1] or 0) > _MODEST_WIDTH)

        return width <= _MODEST_WIDTH or any(map(is_long, self.specs))

    def widths(self, width: int) -> list[int]:
        """A width of its own for each axis of time, from `width` up."""
        times = [*self.own_widths, *(spec.length_of or 0 for spec in self.specs)]
        return [width + time * (width // 4 * 2 + 2) for time in range(1 + max(times, default=0))]


class Trace(NamedTuple):
    rows: int
    widths: list[int]
    specs: list[Spec]  # Of the outputs
    structure: Nest  # Their nesting
    effects: pure.Effects
    outputs: list[Value]
    losses: list[Value]  # Without activity penalties
    added: list[tuple[Any, Value]]  # All losses, each with the operation that adds it
    calls: list[tuple[tuple[Any, ...], list[Value]]]  # Each operation, inside others, as it ends
    masked: set[int]  # The places in `calls` of those that take or give a tensor with a mask
    writes: list[Value]  # What it puts into variables
    kept: dict[Any, Value]  # What its layers put into attributes that they had before
    gradients: list[Value]  # What the gradients that it defines give
    hands_masks: bool
    is_thin: bool


class Untraceable(NamedTuple):
    """The call raises at this size. That tells nothing of other sizes."""

    error: Exception
    path: tuple[Any, ...]  # The operation that raised, after those that it is inside


def trace(
    call: Call, rows: int, widths: list[int], training: bool, gradients: bool = False
) -> Trace | Untraceable:
    stand_ins = StandIns(widths)
    running: list[Any] = []
    ended: list[tuple[tuple[Any, ...], list[Tensor]]] = []
    penalties: set[int] = set()
    masked: set[int] = set()
    adders: list[Any] = []
    found: dict[str, Any] = {}

    def watched(operation: Any, own: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        adders.extend(running[-1:] * (len(pending_losses()) - len(adders)))
        running.append(operation)
        usual = hooks.in_place_of(own, stand_ins, operation)
        outputs = call.watcher(operation, usual, *args, **kwargs)
        tensors = [y for y in tree.flatten(outputs) if ops.is_tensor(y)]
        if any(get_mask(x) is not None for x in (*tree.flatten(args)[:1], *tensors)):
            masked.add(len(ended))
        ended.append((tuple(running), tensors))
        adders.extend([operation] * (len(pending_losses()) - len(adders)))
        if getattr(running.pop(), "activity_regularizer", None) is not None:  # Those come next.
            penalties.update(len(pending_losses()) + index for index in range(len(tensors)))
            adders.extend([operation] * len(tensors))
        return outputs

    def argument(spec: Spec) -> Tensor:
        shape, is_raw = spec.sized(rows, widths), spec.sentinel is not None
        # A string is a blank like any other, so any number may stand for one.
        padding = float(spec.sentinel) if isinstance(spec.sentinel, numbers.Real) else 0
        given = Given(
            padding=padding if spec.is_zeroed or spec.is_mask or is_raw else None,
            is_mask=spec.is_mask,
            length_of=None if spec.length_of is None else widths[spec.length_of],
            is_raw=is_raw,
            is_input=not spec.is_mask and spec.length_of is None,
            steps=tuple(spec.time_axes),
        )
        x = stand_ins.blank(shape, spec.dtype, given)
        if spec.mask_rank:
            given = Given(padding=0, is_mask=True, steps=tuple(range(1, spec.mask_rank)))
            set_mask(x, stand_ins.blank(shape[: spec.mask_rank], "bool", given))
        return x

    def run() -> list[Tensor]:
        function = functools.partial(call.function, list(map(argument, call.specs)), training)
        state = [stand_ins.blank(v.shape, v.dtype, Given(is_seed=pure.is_seed(v))) for v in held]
        watching = hooks.watching(call.operations, watched)
        with unchanged(call.owners) as kept, own_call(training), watching:
            nest, effects = pure.call(function, held, state, 0)
        outputs = list(map(ops.convert_to_tensor, tree.flatten(nest)))
        losses = list(map(ops.convert_to_tensor, effects.losses))
        specs = [Spec.of(y, own_mask(y))._replace(has_logits=has_logits(y)) for y in outputs]
        found["results"] = specs, tree.map_structure(lambda _: 0, nest), effects
        blanks = [[x, *meant.operands] for x, meant in stand_ins.definitions]
        left = list(effects.written), {str(k): x for k, x in kept.items() if ops.is_tensor(x)}
        found["tensors"] = outputs, losses, [each for _, each in ended], blanks, *left
        return tree.flatten(found["tensors"])

    held = call.variables
    try:  # Weights that a layer makes now get their values as this scope ends, outside the trace.
        with (
            keras.StatelessScope(),
            hooks.quiet_about_masks(),
            target.running_on("loop"),
            hooks.setting(current, stand_ins),
        ):
            program = tracer.trace(run, gradients)
    except Exception as error:  # A user's code may raise anything.
        return Untraceable(error, tuple(running))
    if len(call.variables) > len(held):
        return trace(call, rows, widths, training, gradients)
    specs, structure, effects = found["results"]
    values = tree.pack_sequence_as(found["tensors"], program.outputs)
    outputs, losses, results, blanks, written, kept = values
    for (value, *operands), (_, meant) in zip(blanks, stand_ins.definitions, strict=True):
        # The values that read a blank hold this very object.
        vars(value).update(vars(meant), operands=operands, shape=value.shape)
    updated = effects.updated + [OWN_STATE] * bool(program.writes)
    return Trace(
        *(rows, widths, specs, structure),
        effects=effects._replace(updated=updated, losses=[None] * len(losses), written=()),
        outputs=outputs,
        losses=[loss for index, loss in enumerate(losses) if index not in penalties],
        added=list(zip(adders, losses, strict=False)),
        calls=[(path, each) for (path, _), each in zip(ended, results, strict=True)],
        masked=masked,
        writes=[*written, *program.writes],
        kept=kept,
        gradients=program.gradients,
        hands_masks=stand_ins.hands_masks,
        is_thin=stand_ins.is_thin,
    )


def widening(call: Call, training: bool, gradients: bool = False) -> Iterator[Trace]:
    """The traces of five rows that succeed: at the widths of the specs, and then ever wider."""
    own = [call.own_widths.get(time) or n for time, n in enumerate(call.widths(_WIDTHS[0]))]
    for widths in (own, *map(call.widths, filter(call.may_need, _WIDTHS[1:]))):
        if isinstance(found := trace(call, 5, widths, training, gradients), Trace):
            yield found


def own_mask(y: Tensor) -> Tensor | None:
    """A tensor's mask, unless a layer passed on one that no longer describes it."""
    mask = get_mask(y)
    fits = mask is not None and 2 <= len(mask.shape) <= len(y.shape)
    return ops.cast(mask, "bool") if fits and sizes_agree(mask.shape, y.shape) else None


def narrowed(trace: Trace) -> Trace:
    """Makes a trace look narrower, for a call that takes only one width, as with a whole table.

    Every axis that the steps can reach loses an entry.
    """
    reached: dict[Value, set[int]] = {}
    inner = (y for _, results in trace.calls for y in results)
    for y in behind([*trace.outputs, *trace.losses, *trace.writes, *inner]):
        reached[y] = set(y.detail.steps if y.kind == "given" else ())
        count = len(y.detail.masked) if y.kind == "given" else None  # A stand-in's masks follow.
        for x, routes in zip(y.operands[:count], y.routes, strict=False):
            for axis in reached[x]:
                if (route := routes[axis]) is None:
                    reached[y].update(_unrouted(x, axis, y))
                elif y.shape[to := (route if isinstance(route, int) else route.axis)] > 1:
                    reached[y].add(to)
    for y, axes in reached.items():
        y.shape = [size - (axis in axes) for axis, size in enumerate(y.shape)]
    return trace._replace(widths=[width - 1 for width in trace.widths])


def _unrouted(x: Value, axis: int, y: Value) -> list[int]:
    """Where steps may be after an operation that does not carry them straight."""
    if y.kind == "reshape":
        spans = (math.prod(y.shape[a:]) for a in range(len(y.shape)))
        wanted = x.shape[axis], math.prod(x.shape[axis:])
        return [a for a, pair in enumerate(zip(y.shape, spans, strict=True)) if pair == wanted]
    is_alike = list(y.shape[axis : axis + 1]) == [x.shape[axis]]
    if y.kind == "given":  # A stand-in may change their number.
        is_masked = y.detail.padding is not None and len(y.shape) > axis
        is_sequence = len(y.shape) > axis + 1 and y.shape[axis] > 1
        return [axis] * (is_masked or is_sequence or (is_alike and len(x.shape) == len(y.shape)))
    return [axis] * (is_alike and len(x.shape) == len(y.shape))
