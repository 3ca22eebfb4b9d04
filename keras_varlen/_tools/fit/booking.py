"""Gives the batches of one data set their entries, for one call of a model."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import compiled, hooks, running
from keras_varlen._tools.fit import entries, ledger, readings
from keras_varlen.data import _conflicts, _cost, _model, _targets, _weighing
from keras_varlen.data._layout import Parts
from keras_varlen.data._supply import Supply, origin_of
from keras_varlen.data._weighing import Mean
from keras_varlen.layers import _inner
from keras_varlen.losses._base import MaskedLoss


class Booking:
    """Checks a supply against a model, and hooks that model for steps of this `kind`.

    `changed` is the `x` of a batch, or its spec, if code of the user's may have changed that. A
    booking holds no model, so it can go to other processes.
    """

    def __init__(
        self, model: keras.Model, kind: str, class_weight: Any, supply: Supply, changed: Nest = None
    ) -> None:
        layout, training, is_intact = supply.layout, kind == "train", changed is None
        added, self._full = [], {}
        if compiled.is_stock(model, f"{kind}_step"):  # Any other may do anything to a batch.
            if is_intact and not layout.options.resets:  # Chunks have a check of their own.
                _conflicts.check(model, supply.table, supply.shapes)
            _model.build(model, supply.table, changed)
        for loss in compiled.losses_by_target(model, layout.targets).values():
            if (
                _model.is_ctc(loss)
                and not isinstance(loss, MaskedLoss)
                and supply.padding_share != 0
            ):
                raise ValueError(
                    "Keras' CTC loss would align the padding too. Use `kv.losses.CTC()`."
                )
        if model.built:
            added = readings.added_means(model, layout, training)
            short = _short_batches(supply) if is_intact and _cost.compiles(model) else {}
            if short and not added and readings.takes_repeated_rows(model, layout, training):
                self._full = short
        self._added = {_key(mean): mean for mean in (Mean("rows"), *(mean for _, mean in added))}
        if not model.built and readings.has_own_code(model):
            self._added["unread"] = Mean("rows")
        means = [*_weighing.means_of(supply.table, model), *self._added.values()]
        self._typical = supply.typical(means, class_weight)
        supply.typical(supply.means)  # Before any workers start, each of which would count
        self._supply, self._class_weight = supply, class_weight
        scope = functools.partial(_scope, model, added, _cost.is_snug(supply))
        ledger.install(model).scopes[kind] = scope

    def __call__(self, item: tuple[Any, ...]) -> tuple[Any, ...]:
        if (origin := origin_of(item)) is None or _form(origin.supply) != _form(self._supply):
            raise ValueError(
                "The first batch had the weights that `Batches` gave it, but a later one has "
                "others, so they cannot be weighed alike. Make one `Batches` of all examples, and "
                "give it their `sample_weight`."
            )
        return self.booked(item, origin.parts)

    def booked(self, item: tuple[Any, ...], parts: Parts) -> tuple[Any, ...]:
        layout, batching = self._supply.layout, self._supply.batching
        labels = tree.flatten(item[1:2])
        if batching.shard_index is None and len(labels) == len(layout.target_names):
            parts = parts._replace(y=dict(zip(layout.target_names, labels, strict=True)))
        parts = _targets.with_class_weights(parts, layout, self._class_weight)
        rows = self._full.get(tuple(parts.shape), len(parts.real))
        has_empty_rows = batching.has_empty_rows or bool(self._full)
        entry = entries.entry(parts, rows, layout, self._typical, self._added, has_empty_rows)
        data = entries.filled_up(item[:2], parts, rows)
        return *data, tree.map_structure(lambda x: x[batching.own_rows()], entry)


def _form(supply: Supply) -> tuple[Any, ...]:
    """What must be equal for the batches of two supplies to share a booking."""
    layout, batching = supply.layout, supply.batching
    return layout.axes, layout.loss_depths, batching.has_empty_rows, batching.own_rows()


def _short_batches(supply: Supply) -> dict[tuple[int, ...], int]:
    """For each shape that only a short batch has, the rows of the others with its widths."""
    if supply.batching.fill is not None or supply.batching.shard_index is not None or supply.free:
        return {}
    most = {shape[1:]: shape[0] for shape in sorted(supply.shapes)}
    return {shape: most[shape[1:]] for shape in supply.shapes if shape[0] < most[shape[1:]]}


def _key(mean: Mean) -> str:
    return mean.over if mean.axis is None else str(mean.axis)


@contextlib.contextmanager
def _scope(
    model: keras.Model,
    added: list[tuple[keras.Layer, Mean]],
    is_snug: bool,
    entry: Mapping[str, Nest],
) -> Iterator[None]:
    """Keeps empty rows out of statistics, and scales the losses that are no mean over rows."""
    if step := running.current.get():
        step.is_snug = is_snug
    scales = {key: entries.number(scale) for key, scale in entry["added"].items()}

    def scaled(keys: Iterator[str], _: Any, add: Callable[[Tensor], None], loss: Nest) -> None:
        for each in tree.flatten(loss):  # The ledger gives every loss the scale of the rows.
            factor = keras.ops.divide_no_nan(scales[next(keys)], scales["rows"])
            add(keras.ops.cast(each, "float32") * factor)

    with contextlib.ExitStack() as stack:
        if "real" in entry:
            stack.enter_context(_inner.counting(model, entry["real"] > 0))
        for layer in dict.fromkeys(layer for layer, mean in added if mean.over != "rows"):
            keys = itertools.cycle([_key(mean) for adder, mean in added if adder is layer])
            stack.enter_context(hooks.hooking([layer], "add_loss", functools.partial(scaled, keys)))
        yield
