"""Weighs batches so that each row, or each step, counts once in an epoch.

A loss is a mean over one batch, so a step in a batch of short rows would count for more than one
in a batch of long rows. Each batch is therefore scaled by what its loss divides by, over what a
typical batch has. The mean of an epoch's losses is then the loss of one batch of all rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import keras
from keras import tree

from keras_varlen import losses
from keras_varlen._backend.types import Tensor
from keras_varlen._keras import compiled, ledger, training
from keras_varlen._keras.feeding import Feed
from keras_varlen.data._layout import Layout, Parts, expand
from keras_varlen.data._model import check_feed, is_ctc
from keras_varlen.losses._base import MaskedLoss
from keras_varlen.losses._targets import OVERLAPS

MEASURED = 64
"""The batches from which a typical count is taken, where the lengths do not give it."""

Use = Literal["scaled", "plain", "booked"]
"""Where the scale goes: into `sample_weight`, nowhere, or beside it in an entry of the ledger."""


class Mean(NamedTuple):
    """What a loss divides by. `"filled"` rows are those that have steps."""

    over: Literal["rows", "filled", "steps", "weights", "nothing"]
    ignored: int | None = None  # The class of labels that it leaves out


class Arrays(NamedTuple):
    """The operations that NumPy and TensorFlow spell differently."""

    total: Callable[[Tensor], Tensor]
    floats: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Weighing:
    layout: Layout
    means: tuple[Mean, ...]  # Of each flat target
    use: Use
    has_empty_rows: bool

    @classmethod
    def of(
        cls, layout: Layout, model: keras.Model | None, use: Use, has_empty_rows: bool
    ) -> "Weighing":
        given = {} if model is None else compiled.losses_by_target(model, layout.targets)
        means = tuple(_mean(given.get(name), layout, name) for name in layout.target_names)
        return cls(layout, means, use, has_empty_rows)

    def typical(self, rows: int, steps: Mapping[str, int], batches: int) -> list[float] | None:
        """The mean of `counts` over an epoch, if the rows and the `steps` of columns tell it."""
        totals: list[int | None] = []
        for name, mean in zip(self.layout.target_names, self.means, strict=True):
            known = {"rows": rows, "filled": rows, "steps": steps.get(name), "nothing": batches}
            totals.append(known.get(mean.over) if mean.ignored is None else None)
        return None if None in totals else [(total or 0) / batches for total in (*totals, rows)]

    def counts(self, parts: Parts, arrays: Arrays) -> list[Tensor]:
        """What counts in a batch, for each target's loss and then for the losses of layers."""
        return [count for _, count in self._counted(parts, arrays)]

    def item(self, parts: Parts, typical: Sequence[Tensor], arrays: Arrays) -> tuple[Any, ...]:
        """A batch as `(x, y, sample_weight)`, or as `(x,)` if there are no targets."""
        layout, names = self.layout, self.layout.target_names
        if layout.targets is None:
            return (parts.x,)
        divisors, counts = zip(*self._counted(parts, arrays), strict=True)
        usual = counts if self.use == "plain" else typical
        usual = [n + arrays.floats(n == 0) for n in usual]
        scales = [n / each for n, each in zip(divisors, usual, strict=True)]
        y = tree.map_structure(parts.y.get, layout.targets)
        if self.use != "booked":
            scaled = map(self._scaled, [parts] * len(names), names, self.means, scales)
            return parts.x, y, tree.pack_sequence_as(layout.targets, list(scaled))

        ones = parts.real * 0 + 1
        has_steps = {index for index, name in enumerate(names) if layout.loss_depths[name]}
        valid = dict(enumerate(map(parts.valid.get, names)))
        booked = ledger.entry(
            tree.map_structure(parts.weights.get, layout.targets),
            [ones * scale for scale in scales[:-1]],
            [ones * n / each for n, each in zip(counts[:-1], usual, strict=False)],
            ones * scales[-1],
            {index: valid[index] for index in has_steps},
            {
                index: x
                for index, x in valid.items()
                if self.has_empty_rows and index not in has_steps
            },
        )
        return parts.x, y, booked

    def _scaled(self, parts: Parts, name: str, mean: Mean, scale: Tensor) -> Tensor:
        """A loss for each row refuses scaled steps, as it cannot tell by what they were scaled."""
        by_row = mean.over == "filled" and self.layout.loss_depths[name] and self.use == "scaled"
        if by_row and not any(self.layout.depths[key] for key in self.layout.weights[name]):
            return expand(parts.row_weights[name], 2) * scale
        return parts.weights[name] * scale

    def _counted(self, parts: Parts, arrays: Arrays) -> list[tuple[Tensor, Tensor]]:
        """What each loss divides by, and the same without empty rows."""
        total, found = arrays.total, []
        rows = total(parts.real * 0 + 1), total(parts.real)
        for name, mean in zip(self.layout.target_names, self.means, strict=True):
            counted = {"filled": parts.filled, "weights": parts.weights[name]}
            units = counted.get(mean.over, parts.valid[name])
            if mean.ignored is not None:
                kept = arrays.floats(arrays.floats(parts.y[name]) != mean.ignored)
                units = expand(units, len(kept.shape)) * kept
            count = total(parts.real * 0) + 1 if mean.over == "nothing" else total(units)
            found.append(rows if mean == Mean("rows") else (count, count))
        return [*found, rows]


def for_feed(
    feed: Feed, layout: Layout, shapes: set[tuple[int, ...]], is_intact: bool
) -> tuple[keras.Model | None, Use]:
    """Checks batches against a call of Keras. Gives the model whose losses get them, and how.

    After a map, the loss of a target is known only if there is one of each.
    """
    model = feed.caller.model
    if is_intact:
        check_feed(feed, layout, shapes)
    is_known = is_intact or len(layout.target_names) == 1 == compiled.count_losses(model)
    return model if is_known else None, _use(feed, is_intact)


def _use(feed: Feed, is_intact: bool) -> Use:
    """Only Keras' own steps take an entry, and only if no map has changed the batches since."""
    model = feed.caller.model
    if feed.step == "predict_step":
        return "plain"
    if is_intact and compiled.is_stock(model, feed.step, "compute_loss", "compute_metrics"):
        ledger.install(model)
        return "booked"
    return "scaled" if feed.step == "train_step" else "plain"


def _mean(loss: Any, layout: Layout, name: str) -> Mean:
    """Without a loss to read, the shape of the target says."""
    reduction = getattr(loss, "reduction", "mean")
    inner = loss.loss if isinstance(loss, losses.Masked) else loss
    if reduction in ("sum", "none", None) or (isinstance(inner, OVERLAPS) and inner.axis is None):
        return Mean("nothing")
    is_ours, has_steps = isinstance(loss, MaskedLoss), layout.loss_depths[name] > 0
    pools = is_ours and has_steps and isinstance(inner, OVERLAPS) and 1 in tree.flatten(inner.axis)
    if (
        (is_ours and loss._by_row)
        or pools
        or (loss is None and layout.depths[name] and not has_steps)
    ):
        return Mean("filled")
    is_object = isinstance(inner, keras.losses.Loss)
    ignored = training.loss_options(inner).get("ignore_class") if is_object else None
    if reduction == "mean_with_sample_weight":
        return Mean("weights", ignored)
    return Mean("steps" if has_steps and not is_ctc(loss) else "rows", ignored)
