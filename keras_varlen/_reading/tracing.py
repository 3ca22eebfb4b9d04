"""Traces a call at one number of rows and one width for each axis of time."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend import target
from keras_varlen._backend.programs import tracer
from keras_varlen._backend.programs.values import Value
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
from keras_varlen._reading.sources import Given
from keras_varlen._reading.stand_ins import StandIns, reading_with

_UNKNOWN_SIZE, _MODEST_WIDTH = 16, 1024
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
    # It may replace any inner call, as in `hooks.watching`.
    watcher: hooks.Hook = lambda _, call, /, *args, **kwargs: call(*args, **kwargs)

    @property
    def variables(self) -> list[keras.Variable]:
        own = (v for owner in self.owners for v in getattr(owner, "variables", []))
        return list({id(v): v for v in (*own, *self.held)}.values())

    @property
    def operations(self) -> list[Any]:
        return [each for owner in self.owners for each in operations_in(owner)]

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
        times = [time for spec in self.specs for time in spec.time_axes.values()]
        times += [spec.length_of or 0 for spec in self.specs]
        return [width + time * (width // 4 * 2 + 2) for time in range(1 + max(times, default=0))]


class Trace(NamedTuple):
    rows: int
    widths: list[int]
    structure: Nest  # Of the outputs, each of which is a `Spec` here
    outputs: list[Value]
    losses: list[Value]  # Without activity penalties
    calls: list[tuple[tuple[Any, ...], list[Value]]]  # Each operation, inside others, as it ends
    effects: pure.Effects
    hands_masks: bool
    is_thin: bool
    added: list[tuple[Any, Value]]  # All losses, each with the operation that adds it
    writes: list[Value]  # What it puts into variables
    kept: dict[Any, Value]  # What its layers put into attributes that they had before
    gradients: list[Value]  # What the gradients that it defines give
    masked: set[int]  # The places in `calls` of those that take or give a tensor with a mask


class Untraceable(NamedTuple):
    """The call raises at this size. That tells nothing of other sizes."""

    error: Exception
    path: tuple[Any, ...]  # The operation that raised, after those that it is inside


class _Boxed:
    """Keeps `tree` from looking into an output's `Spec`."""

    def __init__(self, y: Tensor) -> None:
        self.spec = Spec.of(y, own_mask(y))._replace(has_logits=has_logits(y))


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
        usual = functools.wraps(own)(lambda *a, **k: stand_ins(operation, own, a, k))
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
        shape, is_data = spec.sized(rows, widths), not spec.is_mask and spec.length_of is None
        # A string is a blank like any other, so any number may stand for one.
        padding = float(spec.sentinel) if isinstance(spec.sentinel, numbers.Real) else 0
        given = Given(
            padding=padding
            if spec.is_zeroed or spec.is_mask or spec.sentinel is not None
            else None,
            is_mask=spec.is_mask,
            length_of=None if spec.length_of is None else widths[spec.length_of],
            is_raw=spec.sentinel is not None,
            is_input=is_data,
            steps=tuple(spec.time_axes),
        )
        x = stand_ins.blank(shape, spec.dtype, given)
        if spec.mask_rank:
            given = Given(padding=0, is_mask=True, steps=tuple(range(1, spec.mask_rank)))
            set_mask(x, stand_ins.blank(shape[: spec.mask_rank], "bool", given))
        return x

    def run() -> list[Tensor]:
        variables, tensors = call.variables, list(map(argument, call.specs))
        state = [
            stand_ins.blank(v.shape, v.dtype, Given(is_seed=pure.is_seed(v))) for v in variables
        ]
        with (
            unchanged(call.owners) as kept,
            own_call(training),
            hooks.watching(call.operations, watched),
        ):
            outputs, effects = pure.call(
                lambda: call.function(tensors, training), variables, state, 0
            )
        outputs = tree.map_structure(ops.convert_to_tensor, outputs)
        found["structure"] = tree.map_structure(_Boxed, outputs)
        found["effects"] = effects._replace(losses=[None] * len(effects.losses), written=())
        losses = list(map(ops.convert_to_tensor, effects.losses))
        blanks = [[each.tensor, *each.operands] for each in stand_ins.definitions]
        left = list(effects.written), {str(k): x for k, x in kept.items() if ops.is_tensor(x)}
        found["tensors"] = tree.flatten(outputs), losses, [each for _, each in ended], blanks, left
        return tree.flatten(found["tensors"])

    count = len(call.variables)
    try:  # Weights that a layer makes now get their values as this scope ends, outside the trace.
        with (
            keras.StatelessScope(),
            hooks.quiet_about_masks(),
            target.running_on("loop"),
            reading_with(stand_ins),
        ):
            program = tracer.trace(run, gradients)
    except Exception as error:  # A user's code may raise anything.
        return Untraceable(error, tuple(running))
    if len(call.variables) > count:
        return trace(call, rows, widths, training, gradients)
    flat, effects = iter(program.outputs), found["effects"]
    if program.writes:
        effects = effects._replace(updated=[*effects.updated, OWN_STATE])
    outputs, losses, results, blanks, state = tree.map_structure(
        lambda _: next(flat), found["tensors"]
    )
    for (value, *operands), definition in zip(blanks, stand_ins.definitions, strict=True):
        value.name, value.kind, value.detail = "given", "given", definition.given
        value.op, value.settings, value.labels, value.is_stored = "", None, (), False
        value.dtype = dtype_of(definition.tensor)
        value.operands, value.routes = operands, definition.routes
    calls = [(path, values) for (path, _), values in zip(ended, results, strict=True)]
    return Trace(
        rows,
        widths,
        found["structure"],
        outputs,
        [loss for index, loss in enumerate(losses) if index not in penalties],
        calls,
        effects,
        stand_ins.hands_masks,
        stand_ins.is_thin,
        list(zip(adders, losses, strict=False)),
        [*state[0], *program.writes],
        state[1],
        program.gradients,
        masked,
    )


def specs_of(trace: Trace) -> list[Spec]:
    return [each.spec for each in tree.flatten(trace.structure)]


def own_mask(y: Tensor) -> Tensor | None:
    """A tensor's mask, unless a layer passed on one that no longer describes it."""
    mask = get_mask(y)
    fits = mask is not None and 2 <= len(mask.shape) <= len(y.shape)
    return ops.cast(mask, "bool") if fits and sizes_agree(mask.shape, y.shape) else None
