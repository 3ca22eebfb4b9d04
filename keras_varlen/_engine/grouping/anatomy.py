"""Measures how a function's outputs follow from the steps of its inputs."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native, target, xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking, pure
from keras_varlen._core.values import (
    allowing_for_rounding,
    dtype_of,
    host,
    is_float,
    sizes_agree,
    to_tensor,
)
from keras_varlen._keras import get_mask, set_mask

Function = Callable[[list[Tensor], bool | None], Nest]  # Of the tensors, and `training`
Place = int | Literal["front"] | None
"""Where a tensor's steps are: on the axis of that index, on one of its own with each row's
valid steps first, or nowhere, as it holds a value for each row."""

_VALID, _WIDTH, _UNKNOWN_SIZE = (1, 2, 4, 5), 6, 16
# A dilated window reaches only padding that is far away, so one run has much of it. `_WIDER` lists
# the extra steps to try in turn, because a layer may limit the width.
_WIDER, _MOST_VALUES = (256, 56, 10), 2**20


class Spec(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: str
    mask_rank: int  # 0 for a value for each row

    @classmethod
    def of(cls, x: Tensor, mask: Tensor | None) -> "Spec":
        shape = tuple(size if isinstance(size, int) else None for size in x.shape)
        return cls(shape, dtype_of(x), 0 if mask is None else len(mask.shape))

    def free(self) -> keras.KerasTensor:
        """A symbol with any number of rows and steps."""
        count = min(len(self.shape), 2 if self.mask_rank else 1)
        return keras.KerasTensor((None,) * count + self.shape[count:], self.dtype)


class Output(NamedTuple):
    place: Place
    dtype: str
    mask_rank: int


class Anatomy(NamedTuple):
    axes: tuple[int | None, ...]  # Each input's time axis, or None for a value for each row
    outputs: list[Output]
    structure: Nest
    borrowed: list[keras.Variable]  # What the function reads besides the variables given
    training: pure.Effects


class UnfitError(ValueError):
    """The function would not give its own results on groups of rows."""


def measure(
    function: Function, specs: Sequence[Spec], variables: Sequence[keras.Variable]
) -> Anatomy:
    """Runs the function on a few made-up rows: with holes, padded on the right, and cropped."""
    return pure.outside_traces(lambda: _Experiment(function, specs, variables).anatomy())


def own_mask(y: Tensor) -> Tensor | None:
    """A tensor's mask, unless a layer passed on one that no longer describes it."""
    mask = get_mask(y)
    fits = mask is not None and 2 <= len(mask.shape) <= len(y.shape)
    return ops.cast(mask, "bool") if fits and sizes_agree(mask.shape, y.shape) else None


class _Run(NamedTuple):
    outputs: Nest
    values: list[np.ndarray]
    masks: list[np.ndarray | None]  # Of the steps
    mask_ranks: list[int]
    effects: pure.Effects


class _Experiment:
    """Calls a function on made-up batches, to find its `Anatomy`.

    Time axis `k` has `_WIDTH + k` steps, so the width of an output shows whose steps it has.
    """

    def __init__(
        self, function: Function, specs: Sequence[Spec], variables: Sequence[keras.Variable]
    ) -> None:
        self._function, self._specs, self._variables = function, specs, variables
        drawn = {id(v): value for v, value in pure.random_values(variables)}
        self._values = [
            to_tensor(drawn[id(v)]) if id(v) in drawn else native.read(v) for v in variables
        ]
        self._effects: dict[bool, pure.Effects] = {}
        # One compile for each shape is quicker than one for each operation.
        stage = xla.jit if native.COMPILES_EAGER_OPS else lambda call: call
        self._calls = {each: stage(functools.partial(self._call, each)) for each in (False, True)}

    def anatomy(self) -> Anatomy:
        axes, holed = self._finest_axes()
        padded, alone = (self._explained(axes, layout) for layout in ("right", "alone"))
        outputs = []
        for index, y in enumerate(tree.flatten(holed.outputs)):
            place, mask_rank = _place(index, axes, holed, alone), holed.mask_ranks[index]
            outputs.append(Output(place, dtype_of(y), 0 if place is None else mask_rank))
        if not holed.effects.seeds:  # Noise differs with the shape of a batch.
            dtypes = [x.dtype for x in self._specs] + [y.dtype for y in outputs]
            for run in (padded, *self._wide(axes)):
                _compare(outputs, run, alone, allowing_for_rounding(1e-3, dtypes, 5e-2))
        structure = tree.map_structure(lambda _: 0, holed.outputs)
        training = self._explained(axes, "right", training=True).effects
        borrowed = {id(v): v for v in (*holed.effects.borrowed, *training.borrowed)}
        return Anatomy(axes, outputs, structure, list(borrowed.values()), training)

    def _finest_axes(self) -> tuple[tuple[int | None, ...], _Run]:
        """Sequences share an axis only if the function fails when their widths differ."""
        *finer, shared = sorted(_ways_to_share(self._specs), key=lambda axes: -len(set(axes)))
        for axes in finer:
            with contextlib.suppress(Exception):  # Each backend has its own error for that.
                return axes, self._run(axes, "holes")
        return shared, self._explained(shared, "holes")

    def _wide(self, axes: tuple[int | None, ...]) -> list[_Run]:
        """The first two rows with as much padding as the function takes, if it takes any more."""
        step = max(math.prod(n or _UNKNOWN_SIZE for n in spec.shape[2:]) for spec in self._specs)
        for extra in (n for n in _WIDER if n * step <= _MOST_VALUES):
            with contextlib.suppress(Exception):
                return [self._run(axes, "alone", extra=extra)]
        return []

    def _explained(self, axes: tuple[int | None, ...], layout: str, training: bool = False) -> _Run:
        try:
            return self._run(axes, layout, training)
        except Exception as error:
            raise UnfitError(
                "it does not run on a few short rows. It must take any number of rows and steps, "
                "as with `keras.Input((None, features))`. An argument that has no mask is taken "
                "for a value for each row, and is not cropped"
            ) from error

    def _run(
        self, axes: tuple[int | None, ...], layout: str, training: bool = False, extra: int = 0
    ) -> _Run:
        rng = np.random.default_rng(0)
        tensors = [
            _made_up(spec, axis, layout, extra, rng)
            for spec, axis in zip(self._specs, axes, strict=True)
        ]
        with target.running_on("loop"):
            outputs, masks = self._calls[training](self._values, tensors, [*map(get_mask, tensors)])
        values = [host(ops.stop_gradient(y)) for y in tree.flatten(outputs)]
        steps = [None if m is None else host(masking.steps_of(m)) for m in masks]
        ranks = [2 if m is None else len(m.shape) for m in masks]
        return _Run(outputs, values, steps, ranks, self._effects[training])

    def _call(self, training: bool, values: Nest, tensors: Nest, masks: Nest) -> Nest:
        for x, mask in zip(tensors, masks, strict=True):
            set_mask(x, mask)
        outputs, self._effects[training] = pure.call(
            lambda: self._function(tensors, training), self._variables, values, 0
        )
        return outputs, list(map(own_mask, tree.flatten(outputs)))


def _ways_to_share(specs: Sequence[Spec]) -> Iterator[tuple[int | None, ...]]:
    """Each way to give the sequences their axes, which are numbered as they first appear."""
    if not specs:
        yield ()
        return
    for earlier in _ways_to_share(specs[:-1]):
        choices = range(len(set(earlier) - {None}) + 1) if specs[-1].mask_rank else [None]
        yield from ((*earlier, axis) for axis in choices)


def _steps(axis: int, layout: str) -> np.ndarray:
    """The mask of three rows. Alone, there are only the first two, which have equal lengths."""
    if layout == "alone":
        return np.ones((2, len(_VALID)), bool)
    step = np.arange(_WIDTH + axis)
    short = np.isin(step, _VALID) if layout == "holes" else step < len(_VALID)
    return np.stack([short, short, step >= 0])


def _made_up(
    spec: Spec, axis: int | None, layout: str, extra: int, rng: np.random.Generator
) -> Tensor:
    """Row 1 is negative, so that a maximum over zero padding shows. Ids are 1."""
    shape = [3, *(_UNKNOWN_SIZE if size is None else size for size in spec.shape[1:])]
    shape[1:2] = shape[1:2] if axis is None else [_WIDTH + axis]
    x = rng.normal(size=shape).astype("float32")
    x[1] = -np.abs(x[1])
    x = (x if is_float(spec.dtype) else np.ones(shape, spec.dtype))[: 2 if layout == "alone" else 3]
    if axis is None:
        return ops.cast(to_tensor(x), spec.dtype)
    steps = _steps(axis, layout)
    x = x[:, : steps.shape[1]] * steps.reshape(steps.shape + (1,) * (x.ndim - 2))
    x, steps = (np.pad(a, [(0, extra * (i == 1)) for i in range(a.ndim)]) for a in (x, steps))
    mask = steps.reshape(steps.shape + (1,) * (spec.mask_rank - 2))
    tensor = ops.cast(to_tensor(x), spec.dtype)
    set_mask(tensor, to_tensor(np.broadcast_to(mask, x.shape[: spec.mask_rank]).copy()))
    return tensor


def _place(index: int, axes: tuple[int | None, ...], holed: _Run, alone: _Run) -> Place:
    wide, narrow, mask = holed.values[index].shape, alone.values[index].shape, holed.masks[index]
    if (wide[:1], narrow[:1]) != ((3,), (2,)):
        raise UnfitError(f"its output {index} does not have the rows of the batch on axis 0")
    if wide[2:] != narrow[2:]:
        raise UnfitError(f"its output {index} has time on another axis than 1")
    if mask is None and wide[1:] == narrow[1:]:
        return None
    for axis in {axis for axis in axes if axis is not None}:
        steps = _steps(axis, "holes")
        if wide[1] == steps.shape[1] and (mask is None or np.array_equal(mask, steps)):
            return axis
    if mask is None:
        raise UnfitError(
            f"its output {index} has steps of its own, and no mask that says which are valid. "
            "Use the namesakes in `kv.layers`, or `kv.convert`"
        )
    if (mask[:, 1:] > mask[:, :-1]).any():
        raise UnfitError(f"the places of the steps of its output {index} depend on the padding")
    return "front"


def _compare(outputs: list[Output], padded: _Run, alone: _Run, tolerance: float) -> None:
    def valid(run: _Run, index: int) -> np.ndarray:
        y, mask = run.values[index][:2].astype("float64"), run.masks[index]
        if outputs[index].place is None:
            return y
        return y[mask[:2]] if mask is not None else np.concatenate(y[:, : len(_VALID)])

    for index in range(len(outputs)):
        got, expected = valid(padded, index), valid(alone, index)
        limit = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if got.shape != expected.shape or not np.allclose(got, expected, 0, limit, equal_nan=True):
            raise UnfitError(
                "its results change with the padding or with the other rows of the batch. "
                "`kv.convert(model, skip_padding=True)` repairs a leak before it skips"
            )
