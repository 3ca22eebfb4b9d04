"""What a layer or function does along time: as it declares, or else as measured.

A layer declares it with the attribute `time_behaviour`, which is one of `BEHAVIOURS`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import target
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.pure import isolated, random_values
from keras_varlen._core.values import (
    allowing_for_rounding,
    check_choice,
    dtype_of,
    host,
    is_float,
    to_tensor,
)
from keras_varlen._keras import get_mask, set_mask

BEHAVIOURS = ("stepwise", "causal", "window", "reduction", "global")
FILLERS = ("zero", "lowest", "highest", "one", "mean", "last")
_WIDTH, _NARROW = 7, 5


def declared(operation: Any) -> str | None:
    found = getattr(operation, "time_behaviour", None)
    check_choice("time_behaviour", found, (None, *BEHAVIOURS))
    return found


def constant_fillers(dtype: str) -> dict[str, float]:
    """The value of each of `FILLERS` that is a constant in this dtype."""
    if not is_float(dtype):
        return {"zero": 0, "one": 1}
    huge = 6e4 if dtype == "float16" else 1e30
    return {"zero": 0, "one": 1, "lowest": -huge, "highest": huge}


class Probe:
    """Runs a function of flat tensors on random inputs, outside training.

    `timed` says which inputs have time on axis 1. The trainable ones of `variables` are
    random too, since zeros and dead units would hide that steps are mixed.
    """

    def __init__(
        self,
        function: Callable[[list[Tensor]], Nest],
        specs: Sequence[Any],
        timed: Sequence[bool],
        variables: Sequence[keras.Variable] = (),
    ) -> None:
        self._function, self._timed, self._variables = function, list(timed), variables
        self._specs = [
            ([size if isinstance(size, int) else None for size in x.shape], dtype_of(x))
            for x in specs
        ]
        self._tolerance = allowing_for_rounding(1e-4, [dtype for _, dtype in self._specs], 3e-2)

    def behaviour(self, any_width: bool = False) -> str | None:
        """One of `BEHAVIOURS`, or None if the function does not run on made-up input.

        A function that fails at the probe's widths is tried at the width of `specs`, unless
        `any_width` is set.
        """
        own = next(shape[1] for (shape, _), t in zip(self._specs, self._timed, strict=True) if t)
        return isolated(lambda: self._behaviour(_WIDTH, _NARROW)) or (
            isolated(lambda: self._behaviour(own, None)) if own and not any_width else None
        )

    def honours_masks(self) -> bool:
        """Whether it skips the steps that attached masks hide, and hands a mask on."""
        return bool(isolated(self._honours_masks))

    def neutral_filler(self) -> tuple[str, list[bool]] | None:
        """The one of `FILLERS` with which trailing padding changes nothing, if any does.

        It comes with a flag for each output, which says whether that has the input's steps.
        """
        return isolated(self._neutral_filler)

    def agrees_with(self, other: Callable[[list[Tensor]], Nest]) -> bool:
        """Whether another function gives the same results, at any width that both take."""

        def agree(width: int) -> bool:
            x = self._inputs(width)
            return self._same(self._run(x), self._run(x, function=other))

        widths = {shape[1] for (shape, _), t in zip(self._specs, self._timed, strict=True) if t}
        return any(isolated(lambda w=w: agree(w or _WIDTH)) for w in widths or [None])  # type: ignore[misc]

    def _behaviour(self, width: int, narrow: int | None) -> str:
        x, steps = self._inputs(width), np.unique(np.linspace(0, width - 1, 4).astype(int))
        y = self._run(x)
        shorter = y if narrow is None else self._run(self._each(x, lambda part: part[:, :narrow]))
        keeps = [
            (a.shape[1:2], b.shape[1:2]) == ((width,), (narrow or width,))
            for a, b in zip(y, shorter, strict=True)
        ]
        if not all(keeps):
            fixed = all(a.shape == b.shape for a, b in zip(y, shorter, strict=True))
            return "reduction" if fixed and not any(keeps) else "global"
        reach = set()  # From each step that was changed to each output that moved
        for step in steps:
            for a, b in zip(self._run(self._each(x, _changed, step)), y, strict=True):
                moved = np.moveaxis(~self._close(a, b), 1, 0).reshape(width, -1).any(axis=1)
                reach.update((np.flatnonzero(moved) - step).tolist())
        if min(reach, default=0) < 0 or not self._same([a[:, :narrow] for a in y], shorter):
            return "window" if 0 < max(map(abs, reach), default=0) < width - 1 else "global"
        rolled = self._run(self._each(x, np.roll, 1, 1))
        in_place = reach <= {0} and self._same(rolled, [np.roll(a, 1, 1) for a in y])
        return "stepwise" if in_place else "causal"  # A step's place is a part of its past.

    def _honours_masks(self) -> bool:
        x, valid = self._inputs(_WIDTH), np.array([0, 1, 0, 1, 1, 1, 0], bool)
        masks: list[Any] = []
        padded = self._run(x, mask=np.tile(valid, (len(x[0]), 1)), masks=masks)
        alone = self._run(self._each(x, lambda part: part[:, valid]))
        kept = [y if m is None else y[:, m[0]] for y, m in zip(padded, masks, strict=True)]
        return self._same(kept, alone)

    def _neutral_filler(self) -> tuple[str, list[bool]] | None:
        x = self._inputs(_NARROW)
        alone = self._run(x)
        for name in FILLERS:
            padded = self._run(self._each(x, _extended, name))
            pairs = list(zip(padded, alone, strict=True))
            timed = [(a.shape[1:2], b.shape[1:2]) == ((_WIDTH,), (_NARROW,)) for a, b in pairs]
            if self._same(
                [a[:, :_NARROW] if t else a for a, t in zip(padded, timed, strict=True)], alone
            ):
                return name, timed
        return None

    def _inputs(self, width: int) -> list[np.ndarray]:
        """Three rows: of either sign, positive and negative. Ids are 0 and 1."""
        rng, found = np.random.default_rng(0), []
        for (shape, dtype), timed in zip(self._specs, self._timed, strict=True):
            sizes = [3, *(size or 3 for size in shape[1:])]
            sizes[1:2] = [width] if timed else sizes[1:2]
            x = rng.normal(size=sizes)
            x[1:] = np.abs(x[1:]) * np.reshape([1, -1], [2] + [1] * (x.ndim - 1))
            found.append(
                x.astype("float32") if is_float(dtype) else (rng.random(sizes) < 0.7).astype(dtype)
            )
        return found

    def _each(
        self, x: list[np.ndarray], change: Callable[..., np.ndarray], *args: Any
    ) -> list[Any]:
        return [change(part, *args) if t else part for part, t in zip(x, self._timed, strict=True)]

    def _run(
        self,
        x: list[np.ndarray],
        mask: np.ndarray | None = None,
        masks: list[Any] | None = None,
        function: Callable[[list[Tensor]], Nest] | None = None,
    ) -> list[np.ndarray]:
        tensors = [
            ops.cast(to_tensor(part), dtype)
            for part, (_, dtype) in zip(x, self._specs, strict=True)
        ]
        for tensor, timed in zip(tensors, self._timed, strict=True):
            set_mask(tensor, to_tensor(mask) if timed and mask is not None else None)
        with keras.StatelessScope(random_values(self._variables)), target.running_on("loop"):
            outputs = tree.flatten((function or self._function)(tensors))
        if masks is not None:
            masks += [host(get_mask(y)) for y in outputs]
        return [host(ops.stop_gradient(y)).astype("float64") for y in outputs]

    def _close(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.isclose(a, b, self._tolerance, self._tolerance, equal_nan=True)

    def _same(self, one: list[np.ndarray], other: list[np.ndarray]) -> bool:
        pairs = zip(one, other, strict=True)
        return all(a.shape == b.shape and self._close(a, b).all() for a, b in pairs)


def _changed(x: np.ndarray, step: int) -> np.ndarray:
    x = x.copy()
    x[:, step] = x[:, step] * -3 + 1 if is_float(x.dtype) else x[:, step] == 0
    return x


def _extended(x: np.ndarray, filler: str) -> np.ndarray:
    constants = constant_fillers(x.dtype.name)
    own = x.mean(1, keepdims=True) if filler == "mean" and is_float(x.dtype) else x[:, -1:]
    step = np.full_like(own, constants[filler]) if filler in constants else own
    return np.concatenate([x, *[step] * (_WIDTH - _NARROW)], axis=1)
