"""The *entry* that stands for `sample_weight` in a batch of `fit` or `evaluate`, and its parts.

An entry is a dict. Each number in it is repeated for each row, as replicas split it.

    ENTRY       for each flat target, the fields of a `Part` but its weights
    "weights"   the plain weights, nested like the targets
    "added"     the scales for the losses of layers, by what those are a mean over
    "real"      0 at the empty rows, if there can be any
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import running
from keras_varlen.data._layout import Layout, Parts, expand
from keras_varlen.data._weighing import Mean

ENTRY = "varlen_targets"

_scored_apart: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Part:
    """One target's part of an entry. Keras routes it to that target's loss."""

    weights: Tensor
    scale: Tensor  # What its loss divides by, over the mean count of a batch
    share: Tensor  # The same without the empty rows
    steps: Tensor | None = None  # The valid ones, if it has a loss at each
    filled_steps: Any = None  # The same, with those of the rows that fill the batch up
    unit: Tensor | None = None  # If it is a mean over steps or their weights, the share of one
    rows: Tensor | None = None  # Without `steps`, the real rows, if some can be empty
    scale_if_masked: Tensor | None = None  # A mask leaves empty rows out of a mean over rows.
    marked: Tensor | None = None  # It is there if the user chose the value that pads the labels.


@dataclass
class Book(running.ModelStep):
    """A running step with its entry, if it has one, and what its losses have come to."""

    entry: Mapping[str, Nest] | None = None
    y: Nest = ()
    added: list[Tensor] = field(default_factory=list)  # The losses that depend on the batch
    fixed: Tensor = 0.0  # The sum of the penalties on weights
    share: Tensor | None = None  # Of the last loss. Without an entry, it is that loss's count.
    shares: list[Tensor] = field(default_factory=list)
    outputs: list[tuple[Tensor, ...]] = field(default_factory=list)  # See `report.track`.

    @functools.cached_property
    def given(self) -> Nest:
        """The scaled weights that the model's own code holds in place of the entry."""
        return self._each(lambda part: part.weights * number(part.scale, part.weights.dtype))

    def parts(self, sample_weight: Nest) -> Nest:
        """The parts that these weights stand for, unless the model's own code has changed them."""
        return self._each(lambda part: part) if is_same(sample_weight, self.given) else None

    def _each(self, function: Callable[[Part], Any]) -> Nest:
        if self.entry is None or not self.entry[ENTRY]:
            return None
        pairs = zip(tree.flatten(self.entry["weights"]), self.entry[ENTRY], strict=True)
        found = [function(Part(weights, **rest)) for weights, rest in pairs]
        return tree.pack_sequence_as(self.entry["weights"], found)


def is_same(a: Nest, b: Nest) -> bool:
    return list(map(id, tree.flatten(a))) == list(map(id, tree.flatten(b)))


def current() -> Book | None:
    return step if isinstance(step := running.current.get(), Book) else None


def number(repeated: Tensor, dtype: Any = "float32") -> Tensor:
    return ops.cast(ops.max(repeated, initial=0), dtype)  # A replica may get no row.


def require_apart(score: Any, values: Callable[[], Tensor], part: Part) -> bool:
    """Weights can keep padding and empty rows only out of values that are not yet added up.

    It is False for a function that is said to leave the padding out itself.
    """
    if score in _scored_apart or (part.steps is None and part.rows is None):
        return True
    rank = len(ops.convert_to_tensor(values()).shape)
    if rank >= (1 if part.steps is None else 2):
        _scored_apart.add(score)
    elif rank and part.steps is not None and part.steps.shape[1] == 1:
        return True  # Keras' accuracy drops an axis of one step.
    elif part.steps is None:
        raise ValueError(
            f"{score.name!r} returns one number for the batch, in which its empty rows would "
            "count. Have it return a value for each row, as with `axis=-1` in its mean."
        )
    elif rank or part.marked is None:
        kind = "losses" if isinstance(score, keras.losses.Loss) else "metrics"
        raise ValueError(
            f"{score.name!r} returns no value for each step, so the padding would count in it. "
            f"Wrap it in `kv.{kind}.Masked`, and have a function of yours reduce only its last "
            "axis. If it returns one number and leaves out padded labels itself, pass their value "
            "as `target_padding_value`."
        )
    return score in _scored_apart


def entry(
    parts: Parts,
    rows: int,
    layout: Layout,
    typical: Mapping[Mean, float],
    added: Mapping[str, Mean],
    has_empty_rows: bool,
) -> dict[str, Nest]:
    """The entry for a batch, which is filled up to `rows` with rows of weight 0.

    `typical` has the mean of each target, in order, and then those of the `added` losses.
    """
    is_first = (np.arange(rows) < len(parts.real)).astype("float32")
    whole = filled_up(parts._replace(x=(), row_weights={}, shape=()), parts, rows)

    def once(x: np.ndarray) -> np.ndarray:
        return x * expand(is_first, x.ndim)

    def share(mean: Mean, parts: Parts, with_empty: bool) -> np.ndarray:
        return np.full(rows, mean.count(parts, layout, with_empty) / typical[mean], "float32")

    def part(name: str, mean: Mean) -> dict[str, np.ndarray]:
        found = {"scale": share(mean, whole, True), "share": share(mean, parts, False)}
        if layout.loss_depths[name] or has_empty_rows:
            found["steps" if layout.loss_depths[name] else "rows"] = once(whole.valid[name])
        if layout.loss_depths[name]:
            found["filled_steps"] = whole.valid[name]
        if layout.loss_depths[name] and mean.over in ("steps", "weights"):
            found["unit"] = np.full(rows, 1 / typical[mean], "float32")
        if has_empty_rows and mean.over == "rows":
            filled = replace(mean, over="filled").count(whole, layout) / typical[mean]
            found["scale_if_masked"] = np.full(rows, filled, "float32")
        return found | ({"marked": is_first} if name in layout.fillers else {})

    whole = whole._replace(weights=tree.map_structure(once, whole.weights))
    found = {
        ENTRY: tuple(map(part, layout.target_names, typical)),
        "added": {name: share(mean, whole, True) for name, mean in added.items()},
    }
    if layout.targets is not None:
        found["weights"] = tree.map_structure(whole.weights.get, layout.targets)
    return found | ({"real": once(whole.real)} if has_empty_rows else {})


def filled_up(nest: Nest, parts: Parts, rows: int) -> Nest:
    """Repeats a batch's shortest row up to so many rows. An empty one would not suit all layers."""
    if (count := len(parts.real)) == rows:
        return nest
    shortest = np.where(parts.real > 0, parts.steps.sum(axis=1), np.inf).argmin()
    index = np.append(np.arange(count), [shortest] * (rows - count))
    return tree.map_structure(
        lambda x: x[index] if isinstance(x, np.ndarray) else ops.take(x, index, axis=0), nest
    )
