"""Checks a data set against a model, and gives each batch the weighting for that model's losses."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import compiled, hooks
from keras_varlen._tools.fit import readings
from keras_varlen._tools.fit.loss_weighting import TARGETS, install, number
from keras_varlen.data import _cost, _model
from keras_varlen.data._supply import Supply, origin_of
from keras_varlen.data._table import Parts, join, product
from keras_varlen.data._weighing import Mean, means_of, with_class_weights
from keras_varlen.layers import _inner
from keras_varlen.losses._base import MaskedLoss


class Weigher:
    """Serves one call of a model, which it hooks for steps of this `kind`.

    `changed` is the `x` of a batch, or its spec, if code of the user's may have changed that. A
    weigher holds no model, so it can go to other processes.
    """

    def __init__(
        self, model: keras.Model, kind: str, class_weight: Any, supply: Supply, changed: Nest = None
    ) -> None:
        table, training = supply.table, kind == "train"
        _check(model, kind, supply, changed)
        added = readings.added_means(model, supply, training) if model.built else []
        self._supply, self._class_weight, self._full = supply, class_weight, {}
        if model.built and changed is None and _cost.compiles(model) and not added:
            full = _full_rows(supply)
            self._full = (
                full if full and readings.takes_repeated_rows(model, table, training) else {}
            )
        self._added = {_key(mean): mean for mean in (Mean("rows"), *(mean for _, mean in added))}
        means = [*means_of(table, model), *self._added.values()]
        self._typical = supply.typical(means, class_weight)
        supply.typical(supply.means)  # Before any workers start, each of which would count
        keys: dict[keras.Layer, list[str]] = {each: [] for each in readings.own_layers(model)}
        for layer, mean in added:
            keys.setdefault(layer, []).append(_key(mean))
        install(model).scopes[kind] = functools.partial(_scope, keys, _cost.is_snug(supply))

    def __call__(self, item: tuple[Any, ...]) -> tuple[Any, ...]:
        if (origin := origin_of(item)) is None or _form(origin.supply) != _form(self._supply):
            raise ValueError(
                "The first batch had the weights that `Batches` gave it, but a later one has "
                "others, so they cannot be weighed alike. Make one `Batches` of all examples, and "
                "give it their `sample_weight`."
            )
        return self.weighted(item, origin.parts)

    def weighted(self, item: tuple[Any, ...], parts: Parts) -> tuple[Any, ...]:
        """The item with its weighting. A short batch may be filled up with rows of weight 0."""
        table, batching = self._supply.table, self._supply.plan.batching
        labels = tree.flatten(item[1:2])
        if batching.shard_index is None and len(labels) == len(table.target_names):
            parts = parts._replace(y=dict(zip(table.target_names, labels, strict=True)))
        parts = whole = with_class_weights(parts._replace(x=()), table, self._class_weight)
        data, count = item[:2], len(parts.real)
        if self._full and (more := self._full[parts.bucket[0]] - count):
            # The shortest row is repeated, as an empty one would not suit all layers.
            shortest = np.where(parts.real > 0, parts.steps.sum(axis=1), np.inf).argmin()
            index = np.append(np.arange(count), [shortest] * more)
            data, whole = tree.map_structure(
                lambda x: x[index] if isinstance(x, np.ndarray) else ops.take(x, index, axis=0),
                (data, parts),
            )
        return *data, tree.map_structure(lambda x: x[batching.own_rows], self._of(parts, whole))

    def _of(self, parts: Parts, whole: Parts) -> dict[str, Nest]:
        """The weighting of a batch. `whole` has its repeated rows too."""
        table, rows = self._supply.table, len(whole.real)
        has_empty_rows = self._supply.plan.batching.has_empty_rows or bool(self._full)
        is_first = (np.arange(rows) < len(parts.real)).astype("float32")
        weights = {name: product(each, is_first) for name, each in whole.weights.items()}
        whole = whole._replace(weights=weights)

        def share(mean: Mean, count: float) -> np.ndarray:
            return np.full(rows, count / self._typical[mean], "float32")

        def scale(mean: Mean) -> np.ndarray:
            return share(mean, mean.units(whole, table, with_empty=True))

        def target(name: str, mean: Mean) -> dict[str, np.ndarray]:
            has_steps, own = table.fields[name].loss_depth, share(mean, mean.units(parts, table))
            found = {"scale": scale(mean), "share": own, "unit": share(mean, 1)}
            if has_steps or has_empty_rows:
                found["valid"] = product(whole.valid[name], is_first)
            if has_steps:
                found["steps"] = whole.valid[name]
            if has_steps and mean.over in ("steps", "weights"):
                found["over_steps"] = is_first
            if has_empty_rows and mean.over == "rows":
                filled = mean._replace(over="filled").units(whole, table)
                found["scale_if_masked"] = share(mean, filled)
            return found | ({} if table.fields[name].filler is None else {"marked": is_first})

        found = {
            TARGETS: tuple(map(target, table.target_names, self._typical)),
            "added": {key: scale(mean) for key, mean in self._added.items()},
        }
        found |= {"weights": join(table.targets, weights)} if weights else {}
        return found | ({"real": whole.real * is_first} if has_empty_rows else {})


def _check(model: keras.Model, kind: str, supply: Supply, changed: Nest) -> None:
    table = supply.table
    for loss in compiled.losses_by_target(model, table.targets).values():
        if _model.is_ctc(loss) and not isinstance(loss, MaskedLoss) and supply.padding_share != 0:
            raise ValueError("Keras' CTC loss would align the padding too. Use `kv.losses.CTC()`.")
    if not compiled.is_stock(model, f"{kind}_step"):  # It may do anything to a batch.
        return
    if changed is not None or table.options.resets:  # Chunks have a check of their own.
        return _model.build(model, table, changed)
    _model.check(model, table, supply.plan.shapes)
    if readings.holds_our_layers(model):
        readings.refuse_leak(model, supply)


def _form(supply: Supply) -> tuple[Any, ...]:
    """What must be equal for the batches of two supplies to share a weigher."""
    table, batching = supply.table, supply.plan.batching
    depths = [table.fields[name].loss_depth for name in table.target_names]
    return table.axes, depths, batching.has_empty_rows, batching.own_rows


def _full_rows(supply: Supply) -> dict[int, int]:
    """The rows of each bucket's largest batch, if a short batch would add a shape."""
    batching = supply.plan.batching
    if batching.fill is not None or batching.shard_index is not None or supply.free:
        return {}
    kinds = sorted({(slot.bucket, slot.rows) for slot in supply.plan.slots})
    return dict(kinds) if len(dict(kinds)) < len(kinds) else {}


def _key(mean: Mean) -> str:
    return mean.over if mean.axis is None else str(mean.axis)


@contextlib.contextmanager
def _scope(keys: Mapping[keras.Layer, list[str]], is_snug: bool, step: Any) -> Iterator[None]:
    """Keeps empty rows out of statistics, and scales the losses that are no mean over rows.

    `keys` names the scale of each loss that a layer was read to add.
    """
    step.is_snug, weighting = is_snug, step.weighting
    turns = {layer: itertools.cycle(own) for layer, own in keys.items()}

    def scaled(layer: keras.Layer, add: Callable[[Tensor], None], loss: Nest) -> None:
        if not keys[layer]:
            raise ValueError(
                f"Layer {layer.name!r} adds a loss, but it is open what that is a mean over, as "
                "the model is not built or that layer cannot be traced. Call the model on one "
                "batch first, or make that value an output which has a loss."
            )
        for each, key in zip(tree.flatten(loss), turns[layer], strict=False):
            if key != "rows":  # Every loss gets the scale of the rows later.
                own, rows = (number(weighting["added"][name]) for name in (key, "rows"))
                each = ops.cast(each, "float32") * ops.divide_no_nan(own, rows)
            add(each)

    real = weighting.get("real")
    counting = contextlib.nullcontext() if real is None else _inner.counting(step.model, real > 0)
    with counting, hooks.hooking(list(keys), "add_loss", scaled):
        yield
