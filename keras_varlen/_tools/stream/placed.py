"""Streams a call that knows positions or attends, such as a Transformer's block.

The call runs as it was written, on rows of the full width that hold the chunk's steps at their
places. So each table, rotation and mask that it derives from positions is the true one. The inner
calls that its plan names get the chunk alone, and the earlier steps come from buffers.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import limits, masking, pure
from keras_varlen._core.checks import checked_rows
from keras_varlen._core.values import dtype_of, is_float, to_numpy
from keras_varlen._engine.recurrent.segments import noting_flags
from keras_varlen._keras import get_mask, hooks, own_call, set_mask
from keras_varlen._reading import Call, origin
from keras_varlen._reading.stand_ins import by_name
from keras_varlen._tools.check.advice import summary
from keras_varlen._tools.stream.choice import refuse
from keras_varlen._tools.stream.places import InPlace, Places
from keras_varlen._tools.stream.plan import SEQUENCES
from keras_varlen._tools.stream.sites import Site, Sites
from keras_varlen._tools.stream.steps import Result, Step
from keras_varlen._tools.stream.survey import Survey, Unstreamable, window_of
from keras_varlen.layers._base import with_mask

_MASKS = "attention_mask", "query_mask", "value_mask", "key_mask"


class Placed(Step):
    """Its arguments are the tensors of `call`. Its state has each row's position, and buffers."""

    def __init__(
        self, operation: Any, outputs: Nest, call: Call, survey: Survey, compares: bool
    ) -> None:
        super().__init__(operation, outputs)
        self.call, self.survey, self.width = call, survey, 0
        self.operations = call.operations
        self._compares = compares  # Whether one of its masks is only a test of an input's values
        self.projected: dict[Site, Nest] | None = None  # The keys and values of each memory
        self._buffers: list[tuple[Any, str]] = []

    def sized(self, max_length: int | None) -> Step:
        if self.survey.is_stepwise:
            return self
        if max_length is None:
            raise Unstreamable(
                "knows positions or reads any earlier step, so it needs `max_length`, the most "
                "steps that a row may have"
            )
        if self.survey.plan.has_pairs and max_length > limits.MASKED_STEPS:
            raise Unstreamable(f"builds a mask, so its limit is {limits.MASKED_STEPS:,} steps")
        new = copy.copy(self)
        new.width = max_length
        new._buffers = pure.outside_traces(new._rehearse)
        return new

    def _rehearse(self) -> list[tuple[Any, str]]:
        """Runs one step, which shows the buffers and the masks at the full width."""
        run = _Rehearsal(
            self, Places(ops.zeros((1,), "int32"), ops.ones((1, 1), "bool"), self.width)
        )
        tensors = [ops.ones(spec.sized(1, [1]), spec.dtype) for spec in self.call.specs]
        for x, spec in zip(tensors, self.call.specs, strict=True):
            set_mask(x, ops.ones(x.shape[: spec.mask_rank], "bool") if spec.mask_rank else None)
        try:
            with keras.StatelessScope(), noting_flags() as flags:
                run(tensors)
        except Exception as error:  # Each backend refuses in its own way.
            problem = f"does not take {self.width} steps. Its table of positions may be shorter"
            raise Unstreamable(f"{problem} ({summary(error).rstrip('.')})") from error
        if flags and self._compares:
            raise Unstreamable(
                "has `resets`, and takes a `not_equal` that may be those or a mask. Make flags "
                "with `keras.ops.cast`"
            )
        if run.ahead:
            raise Unstreamable(
                f"looks ahead, as the `attention_mask` of {run.ahead!r} lets a step read a later "
                "one, or none and so all"
            )
        return [(tuple(x.shape[1:]), dtype_of(x)) for x in run.buffers]

    def for_one_memory(self) -> Step:
        new = copy.copy(self)
        new.projected = {}
        return new

    def initial_state(self, batch: Size) -> Nest:
        if self.survey.is_stepwise:
            return ()
        buffers = [ops.zeros((batch, *shape), dtype) for shape, dtype in self._buffers]
        return ops.zeros((batch,), "int32"), buffers

    def __call__(self, args: Any, kwargs: Any, mask: Tensor, state: Nest) -> Result:
        if self.survey.is_stepwise:
            return Result(_Run(self, InPlace())(args), mask)
        seen, buffers = state
        places = Places(seen, mask, self.width)
        total, run = seen + places.count, _Run(self, places, buffers)
        problem = f"steps, more than max_length={self.width}. Reset the row, or raise that."
        total = checked_rows(total, total <= self.width, "The stream", "has had", total, problem)
        fits = places.positions < ops.expand_dims(ops.minimum(total, self.width), 1)

        def shown(y: Tensor) -> Tensor:
            y = places.chunk(y)
            return masking.fill(y, fits | ~mask, math.nan) if is_float(y.dtype) else y

        outputs = run(args)
        found = (get_mask(y) for y in tree.flatten(outputs))
        own = [places.chunk(masking.steps_of(each)) for each in found if each is not None]
        valid = functools.reduce(ops.logical_and, own, mask)
        return Result(tree.map_structure(shown, outputs), valid, (total, run.buffers))


class _Run(Sites):
    """One call on a chunk."""

    def __init__(self, step: Placed, places: Places | InPlace, old: Nest = ()) -> None:
        self._plan = step.survey.plan
        super().__init__(step.operations, sees_functions=bool(self._plan.turns))
        self._step, self._old = step, iter(old)
        self._places: Any = places
        self._inside: Callable[..., Nest] | None = None  # While Keras' own attention runs
        self.buffers: list[Tensor] = []

    def __call__(self, tensors: list[Tensor]) -> Nest:
        call = self._step.call
        timed = [index for index, spec in enumerate(call.specs) if spec.axes]
        tensors = [self._wide(n, x) if n in timed else x for n, x in enumerate(tensors)]
        with (
            own_call(False),
            hooks.quiet_about_masks(),
            hooks.watching(self._step.operations, self.watch),
            self.hooked(tensors[timed[0]]),
        ):
            outputs = call.function(tensors, False)
        if any(self.turns[group] != count for group, count in self._plan.turns.items()):
            raise refuse(self._step.operation, "calls other layers than it did when it was read")
        return outputs

    def _kept(self, x: Tensor) -> Tensor:
        """All steps so far of a tensor, of which these are the chunk's."""
        old = next(self._old)
        self.buffers.append(self._places.written(ops.cast(x, old.dtype), old))
        return self.buffers[-1]

    def _wide(self, site: Site | int, x: Tensor, axis: int = 1) -> Tensor:
        is_kept = site in self._plan.kept
        return ops.copy(self._kept(x)) if is_kept else self._places.spread(x, axis)

    def _narrow(self, x: Tensor, axis: int = 1) -> Tensor:
        chunk = self._places.chunk(x, axis)
        return chunk if get_mask(chunk) is None else with_mask(ops.copy(chunk), None)

    def visit(
        self, site: Site, callee: Any, call: Callable[..., Nest], args: Any, kwargs: Any
    ) -> Nest:
        if site in self._step.survey.attention:
            return self._attention(site, callee, call, by_name(call, args, kwargs))
        if narrow := self._plan.narrow.get(site):
            flat = tree.flatten((args, kwargs))
            for place, axis in narrow.operands.items():
                flat[place] = self._narrow(flat[place], axis)
            args, kwargs = tree.pack_sequence_as((args, kwargs), flat)
            return self._wide(site, call(*args, **kwargs), narrow.result)
        y = call(*args, **kwargs)
        if site in self._plan.kept:
            return with_mask(self._wide(site, self._places.chunk(y)), get_mask(y))
        return y

    def _attention(
        self, site: Site, layer: keras.Layer, call: Callable[..., Nest], named: dict[str, Any]
    ) -> Tensor:
        if (kind := self._step.survey.attention[site]) == "fixed":
            return self._within(None, call, named)
        allowed = self._allowed(layer, kind, named)
        given = {name: named[name] for name in SEQUENCES if named.get(name) is not None}
        for name in ["query"] if kind == "cross" else given:
            given[name] = self._narrow(given[name])
        y = self._within(functools.partial(self._attend, site, layer, allowed), call, given)
        if origin(layer) == "keras_varlen" and allowed is not None:
            y = masking.fill(y, ops.any(allowed, axis=(3, 1)))  # As in `MaskedAttention`
        y = self._wide(site, y)
        set_mask(y, get_mask(named["query"]))
        return y

    def _within(self, attend: Any, call: Callable[..., Nest], named: dict[str, Any]) -> Nest:
        self._inside, masks = attend, [(x, get_mask(x)) for x in named.values() if ops.is_tensor(x)]
        outputs, self._inside = call(**named), None
        for x, mask in masks:  # Keras has taken them off, but a later layer may attend to `x` too.
            set_mask(x, mask)
        return outputs

    def between_projections(
        self, site: Site, layer: keras.Layer, call: Callable[..., Nest], named: dict[str, Any]
    ) -> Nest:
        q, v, k = (named[name] for name in SEQUENCES)
        if self._inside is not None:
            return self._inside(call, q, k, v)
        if (kind := self._step.survey.attention.get(site, "fixed")) == "fixed":
            return call(**named)
        if kind == "self":  # A subclass has computed them at the full width.
            k, v = self._narrow(k), self._narrow(v)
        allowed = self._allowed(layer, kind, named)
        y, _ = self._attend(site, layer, allowed, call, self._narrow(q), k, v)
        return self._wide(site, y), None

    def _attend(
        self, site: Site, layer: keras.Layer, allowed: Any, own: Callable[..., Nest], *qkv: Tensor
    ) -> Nest:
        """The chunk's queries, with the keys and values of all steps so far or of a memory."""
        (q, k, v), projected = qkv, self._step.projected
        if self._step.survey.attention[site] == "cross":
            k, v = (k, v) if projected is None else projected.setdefault(site, (k, v))
        elif origin(layer) != "user" and (times := getattr(layer, "num_repeats", 1)) > 1:
            k, v = (ops.repeat(self._kept(x[:, :, ::times]), times, 2) for x in (k, v))
        else:
            k, v = self._kept(k), self._kept(v)
        return own(q, k, v, attention_mask=allowed, training=False)

    def _allowed(self, layer: keras.Layer, kind: str, named: dict[str, Any]) -> Tensor | None:
        """Which keys each of the chunk's queries may read: `(batch, heads or 1, queries, keys)`."""
        places, parts = self._places, []
        if kind == "self":
            distance = ops.expand_dims(places.positions, 2) - ops.arange(
                places.width, dtype="int32"
            )
            near = (distance >= 0) & (distance < (window_of(layer) or places.width))
            parts.append(ops.expand_dims(near, 1))
        for name in (name for name in _MASKS if named.get(name) is not None):
            mask = ops.convert_to_tensor(named[name])
            if name != "attention_mask":
                mask = ops.expand_dims(mask, 2 if name == "query_mask" else 1)
            while len(mask.shape) < 4:
                mask = ops.expand_dims(mask, -3)
            parts.append(ops.cast(mask if mask.shape[2] == 1 else places.chunk(mask, 2), "bool"))
        return functools.reduce(ops.logical_and, parts) if parts else None


class _Rehearsal(_Run):
    """A run that makes its own buffers, and notes attention whose mask is not causal."""

    ahead: str | None = None

    def _kept(self, x: Tensor) -> Tensor:
        self._old = iter([ops.zeros_like(self._places.spread(x))])
        return super()._kept(x)

    def _allowed(self, layer: keras.Layer, kind: str, named: dict[str, Any]) -> Tensor | None:
        if kind == "self" and named.get("attention_mask") is not None:
            width, mask = self._places.width, to_numpy(named["attention_mask"]).astype(bool)
            mask = np.broadcast_to(mask, (*mask.shape[:-2], width, width))
            reads_later = not named.get("use_causal_mask") and np.triu(mask, 1).any()
            is_made_up = self._plan.kept and named.get("use_causal_mask")  # Data may decide it.
            if reads_later or not (is_made_up or np.tril(mask).any(axis=-1).all()):
                self.ahead = layer.name
        return super()._allowed(layer, kind, named)
