"""Calls a function once for each distinct length, on the valid steps alone.

No call sees padding, so the results are exact whatever the function does:

    a a a .      call 0: b          a a a .
    . b . .      call 1: a a a      . b . .
    c c . c              c c c      c c . c

The calls' results are laid end to end, and one gather puts each into its padded shape.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend import native, target
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import masking, pure
from keras_varlen._core.masking import Prefix
from keras_varlen._core.values import is_float
from keras_varlen._engine.grouping.job import Logits, UnfitError, refuse_updates, true_places
from keras_varlen._keras import in_symbolic_scope, set_mask
from keras_varlen._reading import Call, own_mask, read
from keras_varlen._reading.shapes import ResultShape, Shapes, shapes_of


class ExactPlan(NamedTuple):
    shapes: Shapes
    by_row: bool  # Whether each row needs a call of its own
    borrowed: list[keras.Variable]  # What the function reads besides its layer's variables

    @classmethod
    def of(cls, call: Call, hands_masks: bool) -> "ExactPlan":
        """The specs have the ranks of the wrapper's masks, which the function may not want."""
        specs = [spec._replace(mask_rank=spec.mask_rank * hands_masks) for spec in call.specs]
        shapes = shapes_of(replace(call, specs=specs))
        if not all(each.has_rows for each in shapes.results):
            raise UnfitError("it has an output without the rows of the batch on axis 0")
        found = read(replace(call, specs=shapes.specs), steps=False)
        adds_loss = any(each.losses for each in found.effects)
        by_row = bool(found.problem) or found.is_declared or adds_loss
        borrowed = {id(v): v for each in found.effects for v in each.borrowed}
        return cls(shapes, by_row, list(borrowed.values()))

    def mask_rank(self, result: ResultShape) -> int:
        is_deep = any(spec.axes[1:2] and (spec.axes[1] or 0) % 2 for spec in self.shapes.specs)
        return 0 if 1 not in result.free else 3 if is_deep and 2 in result.free else 2


class ExactCall:
    """The tensors of a call, and the mask of each of their axes of time."""

    def __init__(self, plan: ExactPlan, tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
        self._plan, self._tensors = plan, tensors
        self._own = [{} if mask is None else _by_axis(mask) for mask in masks]
        self._by_time: dict[int | None, Tensor] = {}
        for own, spec in zip(self._own, plan.shapes.specs, strict=True):
            for axis, mask in own.items():
                self._by_time.setdefault(spec.time_axes[axis], mask)
        for own, spec in zip(self._own, plan.shapes.specs, strict=True):
            own.update({a: self._by_time[t] for a, t in spec.time_axes.items() if a not in own})
        self._masks = list({id(m): m for own in self._own for m in own.values()}.values())
        self._rows = ops.shape(self._masks[0])[0]

    def run(
        self, function: Callable[[list[Tensor]], Nest], variables: Sequence[keras.Variable]
    ) -> tuple[Nest, Tensor | None]:
        """The padded outputs with their masks, and the loss that the calls add, if they do."""
        if in_symbolic_scope():
            return self._shaped(function), None
        is_compiled = native.shapes_are_static() and not native.is_concrete(self._masks[0])
        if is_compiled or target.runtime() in ("xla", "onnx", "litert"):
            raise UnfitError(
                "it runs once for each length, which a compiled program cannot. Compile the model "
                "with `jit_compile=False`"
            )
        logits = Logits([each.has_logits for each in self._plan.shapes.results])
        results = logits.described(self._plan.shapes.results)
        variables = [*variables, *self._plan.borrowed]
        values, seen = list(map(native.read, variables)), []
        lengths, order, counts = self._groups()

        def call(turn: Size, pieces: list[Tensor]) -> list[Tensor]:
            tensors, rows = self._cropped(pieces[:-1], pieces[-1][0]), ops.shape(pieces[-1])[0]
            outputs, effects = pure.call(lambda: function(tensors), variables, values, turn)
            refuse_updates(effects, losses=not self._plan.by_row)
            seen.append(effects)
            loss = ops.zeros((rows,), "float32")
            if effects.losses:  # A batch of such rows has its loss, be that a sum or a mean.
                first = ops.zeros((self._rows,), "int32")
                copies = [native.gather_rows(x, first) for x in pieces[:-1]]
                tensors = self._cropped(copies, pieces[-1][0])
                losses = pure.call(lambda: function(tensors), variables, values, turn)[1].losses
                loss = loss + sum(ops.sum(ops.cast(each, "float32")) for each in losses)
            pairs = zip(logits.beside(tree.flatten(outputs)), results, strict=True)
            return [*(part for pair in pairs for part in _flattened(*pair)), loss]

        packed = [native.gather_rows(x, order) for x in (*self._fronted(), lengths)]
        dtypes = [each for result in results for each in (result.dtype, "bool", "int32")]
        *flat, losses = native.map_pieces(
            call, packed, [counts] * len(packed), [*dtypes, "float32"]
        )
        pure.advance(seen[-1].seeds)

        turns = ops.arange(1, ops.shape(order)[0] + 1, dtype="int32")
        turn = native.scatter_rows(turns, order, self._rows + 1)[:-1]  # 0 for an empty row
        parts = zip(flat[::3], flat[1::3], flat[2::3], results, strict=True)
        outputs = logits.attached([self._padded(*each, turn) for each in parts])
        total = ops.sum(masking.fill(losses, order < self._rows))
        loss = total / ops.cast(ops.maximum(self._rows, 1), "float32")
        outputs = tree.pack_sequence_as(self._plan.shapes.structure, outputs)
        return outputs, loss if any(each.losses for each in seen) else None

    def _shaped(self, function: Callable[[list[Tensor]], Nest]) -> Nest:
        """Outputs of the right shapes, where Keras wants no values."""
        outputs = tree.map_structure(ops.copy, function(list(map(ops.copy, self._tensors))))
        for y, result in zip(tree.flatten(outputs), self._plan.shapes.results, strict=True):
            rank = self._plan.mask_rank(result)
            set_mask(y, ops.ones(ops.shape(y)[:rank], "bool") if rank else None)
        return outputs

    def _groups(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's lengths, the rows that are not empty by length, and the size of each group.

        If all are empty, a spare row after the last stands in, since shapes come from a call.
        """
        widths = [ops.cast(ops.maximum(ops.shape(m)[1], 1), "int32") for m in self._masks]
        lengths = ops.stack(list(map(masking.count, self._masks)), axis=1)
        filled = ops.any(lengths > 0, axis=1)
        lengths = ops.concatenate([lengths, ops.stack(widths)[None]])
        order = true_places(ops.concatenate([filled, ops.logical_not(ops.any(filled))[None]]))
        keys = ops.sum(lengths * ops.arange(1, len(widths) + 1, dtype="int32") ** 3, axis=1)
        order = native.gather_rows(order, ops.argsort(native.gather_rows(keys, order)))
        own = native.gather_rows(lengths, order)
        changes = ops.logical_or(ops.any(own[1:] != own[:-1], axis=1), self._plan.by_row)
        bounds = true_places(ops.concatenate([ops.ones(1, "bool"), changes, ops.ones(1, "bool")]))
        return lengths, order, bounds[1:] - bounds[:-1]

    def _fronted(self) -> list[Tensor]:
        """The tensors with their valid steps first, and with the spare row."""
        found = []
        for x, own in zip(self._tensors, self._own, strict=True):
            for axis, mask in own.items():
                x = ops.swapaxes(Prefix.forwards(mask).to_front(ops.swapaxes(x, 1, axis)), 1, axis)
                x = masking.extend(x, masking.shortfall(ops.shape(x)[axis]), axis)
            x = masking.extend(x, 1, axis=0)
            is_real = ops.arange(self._rows + 1, dtype="int32") < self._rows
            found.append(masking.fill(x, is_real, 1) if is_float(x.dtype) else x)
        return found

    def _cropped(self, pieces: list[Tensor], lengths: Tensor) -> list[Tensor]:
        sizes = {id(mask): _size(lengths[index]) for index, mask in enumerate(self._masks)}
        found = []
        for x, own, spec in zip(pieces, self._own, self._plan.shapes.specs, strict=True):
            stops = (sizes[id(own[a])] if a in own else None for a in range(len(x.shape)))
            found.append(x[tuple(map(slice, stops))] if own else x)
            if spec.mask_rank:
                set_mask(found[-1], ops.ones(ops.shape(found[-1])[: spec.mask_rank], "bool"))
        return found

    def _padded(
        self, flat: Tensor, kept: Tensor, sizes: Tensor, result: ResultShape, turn: Tensor
    ) -> Tensor:
        """One output, from `_flattened` of all calls. `turn` is each row's place there, from 1."""
        totals = ops.prod(sizes, axis=1)
        starts, sizes = (
            native.gather_rows(ops.concatenate([ops.zeros_like(each[:1]), each]), turn)
            for each in (ops.cumsum(totals) - totals, sizes)
        )
        index, inside = ops.zeros_like(turn), turn > 0
        for axis in range(1, max(result.free, default=0) + 1):
            size = sizes[:, axis]
            if (mask := self._by_time.get(result.free.get(axis))) is not None:
                fits = size <= masking.count(mask)
                size = _checked(size, fits, "it gives a long row more steps than it gives others")
                mask = mask & (masking.running_count(mask) <= size[:, None])
            elif axis in result.free:
                mask = masking.first_steps(size, _size(ops.max(size, initial=0)))
            else:
                mask = masking.first_steps(size, result.shape[axis])
            shape = self._rows, *[1] * (axis - 1), ops.shape(mask)[1]
            index = index[..., None] * masking.to_rank(size, axis + 1)
            index = index + ops.reshape(masking.rank(mask), shape)
            inside = inside[..., None] & ops.reshape(mask, shape)
        index = masking.fill(index + masking.to_rank(starts, len(index.shape)), inside)

        def gathered(x: Tensor) -> Tensor:
            taken = native.gather_rows(masking.extend(x, 1, axis=0), ops.reshape(index, (-1,)))
            return ops.reshape(taken, (*ops.shape(index), *x.shape[1:]))

        inside = inside & gathered(kept)
        y, rank = masking.fill(gathered(flat), inside), self._plan.mask_rank(result)
        inner = tuple(range(rank, len(inside.shape)))
        set_mask(y, None if not rank else ops.any(inside, axis=inner) if inner else inside)
        return y


def _flattened(y: Tensor, result: ResultShape) -> tuple[Tensor, Tensor, Tensor]:
    """An output's entries along one axis, which its own mask keeps, and each row's sizes."""
    depth, shape, mask = max(result.free, default=0) + 1, ops.shape(y), own_mask(y)
    kept = ops.ones(shape[:depth], "bool")
    if mask is not None and len(mask.shape) <= depth:
        kept = kept & masking.to_rank(mask, depth)
    kept = ops.reshape(kept, (-1,))
    flat = ops.reshape(ops.cast(y, result.dtype), (ops.shape(kept)[0], *result.shape[depth:]))
    sizes = ops.stack([ops.cast(n, "int32") for n in (1, *shape[1:depth])])
    return flat, kept, ops.broadcast_to(sizes, (shape[0], depth))


def _by_axis(mask: Tensor) -> dict[int, Tensor]:
    if len(mask.shape) == 2:
        return {1: mask}
    if len(mask.shape) > 3:
        raise UnfitError(f"it is given a mask of {len(mask.shape)} axes")
    outer, inner = ops.any(mask, axis=2), ops.any(mask, axis=1)
    problem = (
        "the inner sequences of a row differ in length, so the row has no form without padding. "
        "Run the layer on each of them, with `kv.layers.TimeDistributed`"
    )
    return {1: _checked(outer, mask == (outer[:, :, None] & inner[:, None]), problem), 2: inner}


def _checked(x: Tensor, ok: Tensor, problem: str) -> Tensor:
    if in_symbolic_scope():
        return x
    if native.is_concrete(ok) and not ops.all(ok):
        raise UnfitError(problem)
    return native.checked(x, ok, lambda: [problem])


def _size(n: Tensor) -> Size:
    return int(n) if native.is_concrete(n) else n
