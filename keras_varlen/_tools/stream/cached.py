"""Streams a call that knows positions or attends, such as a Transformer's block.

The call runs as it was written, on rows of the full width that hold the chunk's steps at their
positions. So each table, rotation and mask that it derives from positions is the true one. The
inner calls that its plan names get the chunk alone, and the earlier steps come from buffers.
"""

import copy
import math
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import limits, masking, pure
from keras_varlen._core.checks import checked_rows
from keras_varlen._core.values import dtype_of, is_float, to_numpy
from keras_varlen._engine.recurrent.segments import noting_flags
from keras_varlen._keras import get_mask, hooks, own_call, set_mask
from keras_varlen._reading import Call, origin
from keras_varlen._reading.nodes import Node
from keras_varlen._tools.check.advice import summary
from keras_varlen._tools.stream.attention_plan import SEQUENCES, AttentionPlan, sliding_window
from keras_varlen._tools.stream.sites import Inner, Site, Sites
from keras_varlen._tools.stream.steps import Advanced, Step, Unstreamable
from keras_varlen.layers._base import with_mask

_MASKS = "attention_mask", "query_mask", "value_mask", "key_mask"


class Cached(Step):
    """Its node has the tensors of `call`. Its state has each row's position, and buffers."""

    def __init__(self, node: Node, call: Call, plan: AttentionPlan, compares: bool) -> None:
        super().__init__(node)
        self.call, self.operations, self.plan = call, call.operations, plan
        self.projected: dict[Site, Nest] = {}  # The keys and values of each memory
        self._width = 0
        self._buffers: list[tuple[Any, str]] = []  # The shape of a row of each, and its dtype
        self._compares = compares  # Whether one of its masks is only a test of an input's values

    @property
    def looks_back(self) -> bool:
        return not self.plan.is_stepwise

    def sized(self, max_length: int | None) -> Step:
        if self.plan.is_stepwise:
            return self
        if max_length is None:
            raise Unstreamable(
                self.operation,
                "knows positions or reads any earlier step, so it needs `max_length`, the most "
                "steps that a row may have",
            )
        if self.plan.has_pairs and max_length > limits.MASKED_STEPS:
            problem = f"builds a mask, so its limit is {limits.MASKED_STEPS:,} steps"
            raise Unstreamable(self.operation, problem)
        new = copy.copy(self)
        new._width = max_length
        new._buffers = pure.outside_traces(lambda: self._rehearse(max_length))
        return new

    def _rehearse(self, width: int) -> list[tuple[Any, str]]:
        """Runs one step, which shows the buffers and the masks at the full width."""
        first = _Positions(ops.zeros((1,), "int32"), ops.ones((1, 1), "bool"), width)
        rehearsal = _Rehearsal(self.for_one_memory(), first)
        tensors = [ops.ones(spec.sized(1, [1]), spec.dtype) for spec in self.call.specs]
        for x, spec in zip(tensors, self.call.specs, strict=True):
            set_mask(x, ops.ones(x.shape[: spec.mask_rank], "bool") if spec.mask_rank else None)
        try:
            with keras.StatelessScope(), noting_flags() as flags:
                rehearsal(tensors)
        except Exception as error:  # Each backend refuses the user's code in its own way.
            cause = f"Its table of positions may be shorter ({summary(error).rstrip('.')})"
            raise Unstreamable(self.operation, f"does not take {width} steps. {cause}") from error
        if flags and self._compares:
            raise Unstreamable(
                self.operation,
                "has `resets`, and takes a `not_equal` that may be those or a mask. Make flags "
                "with `keras.ops.cast`",
            )
        if rehearsal.ahead:
            raise Unstreamable(
                self.operation,
                f"looks ahead, as the `attention_mask` of {rehearsal.ahead!r} lets a step read a "
                "later one, or none and so all",
            )
        return [(tuple(x.shape[1:]), dtype_of(x)) for x in rehearsal.buffers]

    def for_one_memory(self) -> "Cached":
        new = copy.copy(self)
        new.projected = {}
        return new

    def initial_state(self, batch: Size) -> Nest:
        if self.plan.is_stepwise:
            return ()
        buffers = [ops.zeros((batch, *shape), dtype) for shape, dtype in self._buffers]
        return ops.zeros((batch,), "int32"), buffers

    def run(self, call: Node, mask: Tensor, state: Nest) -> Advanced:
        if self.plan.is_stepwise:
            return _OnChunk(self, None)(call.args), mask, ()
        (seen, buffers), width = state, self._width
        positions = _Positions(seen, mask, width)
        total, on_chunk = seen + masking.count(mask), _OnChunk(self, positions, buffers)
        problem = f"steps, more than max_length={width}. Reset the row, or raise that."
        total = checked_rows(total, total <= width, "The stream", "has had", total, problem)
        fits = positions.of_chunk < ops.expand_dims(ops.minimum(total, width), 1)

        def shown(y: Tensor) -> Tensor:
            y = positions.chunk(y)
            return masking.fill(y, fits | ~mask, math.nan) if is_float(y.dtype) else y

        outputs = on_chunk(call.args)
        valid = _lengths.one_mask([mask, *map(positions.chunk, self._masks_of(outputs))])
        return tree.map_structure(shown, outputs), valid, (total, on_chunk.buffers)


class _Positions:
    """Where the valid steps of a chunk lie in rows of `width` steps, which have `seen` some.

    For a row that has seen 2 steps, with `.` for padding:

        chunk      a . b
        spread     a a a b b b
        written    x y a b b b      into the buffer x y y y y y

    Steps that have yet to come thus hold a valid one, where zeros might make a NaN.
    """

    def __init__(self, seen: Tensor, mask: Tensor, width: int) -> None:
        self.width, self.of_chunk = width, ops.expand_dims(seen, 1) + masking.rank(mask)
        offset = ops.arange(width, dtype="int32") - ops.expand_dims(seen, 1)
        nearest = ops.maximum(ops.minimum(offset, ops.expand_dims(masking.count(mask), 1) - 1), 0)
        self._is_new = offset >= 0
        self._source = native.take_steps(masking.valid_first(mask), nearest)

    def spread(self, x: Tensor, axis: int = 1) -> Tensor:
        """A new tensor, into which code on torch may write."""
        if x.shape[axis] == 1:  # A compiler sees through this, and computes the one step alone.
            shape = ops.shape(x)
            return ops.copy(ops.broadcast_to(x, (*shape[:axis], self.width, *shape[axis + 1 :])))
        return _taken(x, self._source, axis)

    def written(self, x: Tensor, buffer: Tensor) -> Tensor:
        return masking.select(self._is_new, x if x.shape[1] == 1 else self.spread(x), buffer)

    def chunk(self, full: Tensor, axis: int = 1) -> Tensor:
        return _taken(full, ops.clip(self.of_chunk, 0, self.width - 1), axis)


def _taken(x: Tensor, steps: Tensor, axis: int) -> Tensor:
    x = x if axis == 1 else ops.swapaxes(x, 1, axis)
    is_shared = x.shape[0] == 1  # As a mask may be, by all rows
    x = ops.take(x[0], steps, 0) if is_shared else native.take_steps(x, steps)
    return x if axis == 1 else ops.swapaxes(x, 1, axis)


class _OnChunk(Sites):
    """One call on a chunk. Where no position matters, it has none, and the chunk stays as it is."""

    def __init__(self, step: Cached, positions: _Positions | None, old: Nest = ()) -> None:
        super().__init__(step.call, step.operations, sees_functions=bool(step.plan.turns))
        self._step, self._plan, self._old = step, step.plan, iter(old)
        self._positions: Any = positions
        self.buffers: list[Tensor] = []

    def __call__(self, tensors: list[Tensor]) -> Nest:
        tensors = [self._wide(n, x) if n in self._timed else x for n, x in enumerate(tensors)]
        watching = hooks.watching(self._operations, self.watch)
        with own_call(False), hooks.quiet_about_masks(), watching:
            outputs = self.run(tensors, False)
        if any(self.turns[group] != count for group, count in self._plan.turns.items()):
            problem = "calls other layers than it did when it was read"
            raise Unstreamable(self._step.operation, problem)
        return outputs

    def _kept(self, x: Tensor) -> Tensor:
        """All steps so far of a tensor, of which these are the chunk's."""
        old = next(self._old)
        self.buffers.append(self._positions.written(ops.cast(x, old.dtype), old))
        return self.buffers[-1]

    def _wide(self, site: Site | int, x: Tensor, axis: int = 1) -> Tensor:
        if site in self._plan.kept:
            return ops.copy(self._kept(x))
        return self._positions.spread(x, axis) if self._positions else x

    def _narrow(self, x: Tensor, axis: int = 1) -> Tensor:
        """The chunk's steps of a tensor, without its mask."""
        x = self._positions.chunk(x, axis) if self._positions else x
        return x if get_mask(x) is None else with_mask(ops.copy(x), None)

    def other(self, site: Site, callee: Any, call: Inner, args: Any, kwargs: Any) -> Nest:
        if narrow := self._plan.narrow.get(site):
            flat = tree.flatten((args, kwargs))
            for place, axis in narrow.operands.items():
                flat[place] = self._narrow(flat[place], axis)
            args, kwargs = tree.pack_sequence_as((args, kwargs), flat)
            return self._wide(site, call(*args, **kwargs), narrow.result)
        y = call(*args, **kwargs)
        if site in self._plan.kept:
            return with_mask(self._wide(site, self._narrow(y)), get_mask(y))
        return y

    def attention(self, site: Site, layer: keras.Layer, call: Inner, named: dict[str, Any]) -> Nest:
        if (kind := self._plan.attention[site]) == "fixed":
            return _keeping_masks(call, named)
        allowed = self._allowed(layer, kind, named)
        given = {name: named[name] for name in SEQUENCES if named.get(name) is not None}
        for name in given if kind == "self" else ["query"]:
            given[name] = self._narrow(given[name])

        def attend(_: Any, own: Inner, query: Any, key: Any, value: Any, *a: Any, **k: Any) -> Nest:
            key, value = self._all_keys(site, layer, key, value)
            return own(query, key, value, attention_mask=allowed, training=False)

        if origin(layer) == "user":  # It has projected them itself.
            return self._wide(site, attend(layer, call, **given))
        with hooks.attending([layer], attend):
            y = _keeping_masks(call, given)
        if origin(layer) == "keras_varlen" and allowed is not None:
            y = masking.fill(y, ops.any(allowed, axis=(3, 1)))  # As in `MaskedAttention`
        return with_mask(self._wide(site, y), get_mask(named["query"]))

    def _all_keys(self, site: Site, layer: keras.Layer, key: Tensor, value: Tensor) -> Nest:
        """The keys and values of all steps so far, or of a memory."""
        if self._plan.attention[site] == "cross":
            return self._step.projected.setdefault(site, (key, value))
        if origin(layer) != "user" and (times := getattr(layer, "num_repeats", 1)) > 1:
            return [ops.repeat(self._kept(x[:, :, ::times]), times, 2) for x in (key, value)]
        return self._kept(key), self._kept(value)

    def _allowed(self, layer: keras.Layer, kind: str, named: dict[str, Any]) -> Tensor | None:
        """Which keys each of the chunk's queries may read: `(batch, heads or 1, queries, keys)`."""
        parts = []
        if kind == "self":
            width, queries = self._positions.width, ops.expand_dims(self._positions.of_chunk, 2)
            distance = queries - ops.arange(width, dtype="int32")
            near = (distance >= 0) & (distance < (sliding_window(layer) or width))
            parts.append(ops.expand_dims(near, 1))
        for name in (name for name in _MASKS if named.get(name) is not None):
            mask = ops.convert_to_tensor(named[name])
            if name != "attention_mask":
                mask = ops.expand_dims(mask, 2 if name == "query_mask" else 1)
            while len(mask.shape) < 4:
                mask = ops.expand_dims(mask, -3)
            parts.append(ops.cast(mask if mask.shape[2] == 1 else self._narrow(mask, 2), "bool"))
        return _lengths.one_mask(parts)


def _keeping_masks(call: Inner, named: dict[str, Any]) -> Nest:
    """Keras' attention takes the masks off its inputs, but a later layer may attend to them too."""
    masks = [(x, get_mask(x)) for x in named.values() if ops.is_tensor(x)]
    outputs = call(**named)
    for x, mask in masks:
        set_mask(x, mask)
    return outputs


class _Rehearsal(_OnChunk):
    """A call that makes its own buffers, and notes attention whose mask is not causal."""

    ahead: str | None = None

    def _kept(self, x: Tensor) -> Tensor:
        self.buffers.append(self._positions.spread(x))
        return self.buffers[-1]

    def _allowed(self, layer: keras.Layer, kind: str, named: dict[str, Any]) -> Tensor | None:
        if kind == "self" and named.get("attention_mask") is not None:
            width, mask = self._positions.width, to_numpy(named["attention_mask"]).astype(bool)
            mask = np.broadcast_to(mask, (*mask.shape[:-2], width, width))
            reads_later = not named.get("use_causal_mask") and np.triu(mask, 1).any()
            is_made_up = self._plan.kept and named.get("use_causal_mask")  # Data may decide it.
            if reads_later or not (is_made_up or np.tril(mask).any(axis=-1).all()):
                self.ahead = layer.name
        return super()._allowed(layer, kind, named)
