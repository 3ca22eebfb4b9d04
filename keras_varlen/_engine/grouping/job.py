"""One call of a function on a padded batch, in a form that runs on any group of its rows."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import masking, pure
from keras_varlen._core.masking import Prefix
from keras_varlen._core.values import dtype_of
from keras_varlen._engine.grouping.whole import filled, lent, valid_steps
from keras_varlen._keras import get_mask, logits_of, set_mask, with_logits
from keras_varlen._reading import Reading, own_mask
from keras_varlen._reading.reading import Place


class UnfitError(ValueError):
    """The function would not give its own results on groups of rows."""


def refuse_updates(effects: pure.Effects, losses: bool = True) -> None:
    """Raises for what a call does besides giving its result, as a group is not the batch."""
    if effects.updated:
        raise UnfitError(
            f"it updates {effects.updated[0]}, which would see one group of rows at a time. "
            "Keep a `BatchNormalization` or a stateful layer outside the wrapper, or freeze it"
        )
    if effects.losses and losses:
        raise UnfitError(
            "its activity penalty or its `add_loss` would see one group of rows at a time. "
            "Keep that outside the wrapper"
        )


class Job:
    """A call of a function, which can be repeated on any group of the batch's rows.

    In a group, each row's valid steps come first, whatever its mask was.

    Attributes:
        operands: The tensors, followed by the masks that say more than their axis' lengths do.
        axes: The time axis of each operand, or None for a value for each row.
        places: The `Place` of each result. The results are the outputs and their logits, followed
            by the masks of those with steps. Booleans travel as int32, which every scatter takes.
        key: Equal for the jobs of one model that treat a group alike.
        overhead: About how many steps could be computed in the time that a call takes to start.
    """

    def __init__(
        self,
        function: Callable[[list[Tensor], bool | None], Nest],
        tensors: Sequence[Tensor],
        masks: Sequence[Tensor | None],
        reading: Reading,
        variables: Sequence[keras.Variable],
        overhead: int,
        training: bool | None,
    ) -> None:
        self._function, self._training = function, training
        self._reading, self.overhead = reading, overhead
        borrowed = {id(v): v for each in reading.effects for v in each.borrowed}
        self.variables = [*variables, *borrowed.values()]
        self._axes, places = reading.numbered()
        self._logits = Logits([each.has_logits for each in reading.outputs])
        self._outputs = self._logits.described(reading.outputs)
        places = self._logits.described(places)
        self._seeds: list[keras.Variable] = []
        pairs = zip(self._axes, masks, strict=True)
        self._sizes: dict[Place, Any] = {a: ops.shape(m)[:2] for a, m in pairs if m is not None}
        tensors, masks = _never_empty(tensors, masking.merged(masks))
        steps = [m if m is None or len(m.shape) == 2 else masking.steps_of(m) for m in masks]
        self._valid = valid_steps(steps, self._axes)
        self._own_masks = [
            index
            for index, axis in enumerate(self._axes)
            if axis is not None and masks[index] is not self._valid[axis]
        ]
        self.key = id(reading), training, tuple(self._own_masks)
        self.operands = [*tensors, *(masks[index] for index in self._own_masks)]
        self.axes = [*self._axes, *(self._axes[index] for index in self._own_masks)]
        self.prefixes = list(map(Prefix.forwards, self._valid.values()))
        self.batch = ops.shape(self._valid[0])[0]
        self.widths = [ops.shape(mask)[1] for mask in self._valid.values()]
        timed = [place for place in places if place is not None]
        self.places: list[Place] = [*places, *timed]
        self.dtypes = [_carried(each.dtype) for each in self._outputs] + ["int32"] * len(timed)

    def __call__(
        self,
        operands: Sequence[Tensor],
        lengths: Sequence[Tensor],
        values: Sequence[Tensor],
        turn: Size,
    ) -> list[Tensor]:
        """The results for a group, zero at padding. `values` are those of the variables."""
        count, valid = len(self._axes), {}
        for x, axis in zip(operands, self.axes, strict=True):
            if axis is not None and axis not in valid:
                valid[axis] = masking.first_steps(lengths[axis], ops.shape(x)[1])
        own = dict(zip(self._own_masks, operands[count:], strict=True))
        tensors, handed = list(operands[:count]), [None] * count
        for index, axis in enumerate(self._axes):
            if axis is not None:
                mask = masking.fill(own[index], valid[axis]) if index in own else valid[axis]
                x = masking.fill(tensors[index], mask) if index in own else tensors[index]
                is_deep = len(mask.shape) > 2
                tensors[index] = filled(x, mask if is_deep else valid[axis], self._reading.filler)
                handed[index] = mask if self._reading.specs[index].mask_rank else None
        has_steps = reduce(ops.logical_or, (n > 0 for n in lengths))
        if is_lent := self._reading.lends_rows:
            tensors, handed = lent((tensors, handed), has_steps)
        for x, mask, axis in zip(tensors, handed, self._axes, strict=True):
            if axis is not None:
                set_mask(x, mask)
        function = partial(self._function, tensors, self._training)
        outputs, effects = pure.call(function, self.variables, values, turn)
        refuse_updates(effects)
        if effects.borrowed:
            raise UnfitError(f"it reads {effects.borrowed[0].path}, which none of its layers holds")
        self._seeds = effects.seeds

        results, masks = [], []
        for y, place in zip(self._logits.beside(tree.flatten(outputs)), self.places, strict=False):
            if place is None:
                results.append(masking.fill(y, has_steps) if is_lent else y)
                continue
            mask = valid[int(place)] if (mask := own_mask(y)) is None else mask
            masks.append(masking.fill(mask, has_steps) if is_lent else mask)
            results.append(masking.fill(y, masks[-1]))
        return [ops.cast(y, _carried(dtype_of(y))) for y in (*results, *masks)]

    def follow(self, other: "Job") -> None:
        """Takes over what was learnt in the calls of a job with the same `key`."""
        self._seeds, self._logits = other._seeds, other._logits

    def values(self) -> list[Tensor]:
        return list(map(native.read, self.variables))

    def positions(self, axis: int) -> Tensor:
        """For each row's steps, valid ones first, `row * time + step`."""
        source, time = self.prefixes[axis].source, self.widths[axis]
        steps = ops.arange(time, dtype="int32") if source is None else source
        return ops.expand_dims(ops.arange(self.batch, dtype="int32") * time, 1) + steps

    def whole(self) -> list[Tensor]:
        """The results from one call on all rows, at the padded width."""
        pairs = zip(self.operands, self.axes, strict=True)
        operands = [x if axis is None else self.prefixes[axis].to_front(x) for x, axis in pairs]
        results = self(operands, [each.lengths for each in self.prefixes], self.values(), 0)
        return [
            masking.fill(self.prefixes[place].to_places(y), self._valid[place])
            if isinstance(place, int) and self.prefixes[place].place is not None
            else y
            for y, place in zip(results, self.places, strict=True)
        ]

    def finish(self, results: Sequence[Tensor]) -> Nest:
        """The function's outputs with their masks, from the results for the whole batch."""
        pure.advance(self._seeds)
        sizes = (self._sizes.get(place, self._sizes[0][:1]) for place in self.places)
        results = list(map(masking.crop, results, sizes))  # This undoes `_never_empty`.
        outputs, masks = [], iter(results[len(self._outputs) :])
        for y, output in zip(results, self._outputs, strict=False):
            outputs.append(ops.cast(y, output.dtype))
            set_mask(outputs[-1], None if output.place is None else ops.cast(next(masks), "bool"))
        return tree.pack_sequence_as(self._reading.structure, self._logits.attached(outputs))


def fold(x: Tensor) -> Tensor:
    """`(rows, steps, ...)` as `(rows * steps, ...)`."""
    shape = ops.shape(x)
    return ops.reshape(x, (math.prod(shape[:2]), *shape[2:]))


def unfold(x: Tensor, rows: Size, steps: Size) -> Tensor:
    return ops.reshape(x, (rows, steps, *ops.shape(x)[1:]))


def true_places(flags: Tensor) -> Tensor:
    return ops.cast(ops.nonzero(flags)[0], "int32")


def _never_empty(tensors: Sequence[Tensor], masks: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """Appends an empty row or a padded step where there is none."""
    longer = {id(m): masking.never_empty(m) for m in masks if m is not None}
    return [
        masking.extend(x, masking.shortfall(ops.shape(x)[0]), 0)
        if mask is None
        else masking.never_empty(x)
        for x, mask in zip(tensors, masks, strict=True)
    ], [longer.get(id(mask)) for mask in masks]


def _carried(dtype: str) -> str:
    return "int32" if dtype == "bool" else dtype


Entry = TypeVar("Entry")


class Logits:
    """Lets logits travel as further outputs, each described like the output that owns it."""

    def __init__(self, may_have: Sequence[bool]) -> None:
        self._count = len(may_have)
        self._owners = [index for index, flag in enumerate(may_have) if flag]
        self._found: set[int] = set()  # The owners that have any in the real call

    def described(self, entries: Sequence[Entry]) -> list[Entry]:
        return [*entries, *(entries[index] for index in self._owners)]

    def beside(self, outputs: list[Tensor]) -> list[Tensor]:
        """The flat outputs of one call, followed by their logits."""
        self._found = {index for index in self._owners if logits_of(outputs[index]) is not None}

        def own(index: int) -> Tensor:
            y = outputs[index]
            logits = ops.copy(ops.cast(logits_of(y), y.dtype)) if index in self._found else y
            set_mask(logits, get_mask(y))
            return logits

        return [*outputs, *map(own, self._owners)]

    def attached(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Undoes `beside`, for the whole batch."""
        outputs = list(results[: self._count])
        for index, logits in zip(self._owners, results[self._count :], strict=True):
            if index in self._found:
                y, mask = with_logits(outputs[index], logits), get_mask(outputs[index])
                outputs[index] = y if mask is None else masking.fill_output(y, mask)
                set_mask(outputs[index], mask)
        return outputs
