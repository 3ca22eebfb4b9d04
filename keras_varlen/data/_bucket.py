"""Batches from a `tf.data.Dataset` that need not fit in memory."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_varlen._core import limits
from keras_varlen._core.values import check_count
from keras_varlen._keras import running
from keras_varlen.data import _blocks, _conflicts, _cost, _weighing
from keras_varlen.data._layout import Axis, Layout, Options, Parts
from keras_varlen.data._plan import Batching, Plan, move_up
from keras_varlen.data._supply import MEASURED, Supply
from keras_varlen.data._table import Table


def bucket(
    dataset: Any,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    max_shapes: int | None = None,
    boundaries: Sequence[int] | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    buffer_size: int = 1024,
    fill: bool | None = None,
    padding_value: Any = None,
    per_step: Any = None,
    shared_lengths: bool = True,
    num_shards: int = 1,
    shard_index: int | None = None,
    axes: Any = None,
    class_weight: Any = None,
    with_lengths: bool = True,
    target_padding_value: Any = None,
    model: keras.Model | None = None,
) -> Any:
    """Does for a `tf.data.Dataset` what `Batches` does, holding few examples in memory.

    It reads the dataset once, now, to plan the buckets. A later pass raises if it meets
    a row that fits no bucket, or another number of rows.

    Args:
        dataset: Single examples `x`, `(x, y)` or `(x, y, sample_weight)`, dense or
            ragged, and nested in dicts and tuples. A sequence is a tensor whose first
            axis has no static size.
        batch_size: As in `Batches`.
        max_tokens: The limit on rows times width.
        max_shapes: As in `Batches`.
        boundaries: The widths of the buckets, for all sequences of an example. They
            spare the first pass, and suit a dataset that is endless or that changes. An inner
            level, and labels of their own length, get a power of two, batch by batch.
        shuffle: Whether to shuffle the examples anew in each epoch.
        seed: Decides the order of all epochs, together with TensorFlow's global seed.
        buffer_size: The examples among which it shuffles.
        fill: As in `Batches`.
        padding_value: As in `Batches`.
        per_step: As in `Batches`.
        shared_lengths: As in `Batches`.
        num_shards: As in `Batches`.
        shard_index: As in `Batches`. Each worker must read all examples in the same
            order, so all need the same global seed, or none.
        axes: As in `Batches`. An input of two levels is a ragged tensor.
        class_weight: As in `Batches`.
        with_lengths: As in `Batches`.
        target_padding_value: As in `Batches`.
        model: As in `Batches`.

    Returns:
        A dataset of `((x, valid_length), y, sample_weight)`, or of `((x, valid_length),)`.
        Its `padding_share` is as in `Batches`, or None with `boundaries`.

    Examples:
        >>> import tensorflow as tf
        >>> rows = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[1], [2, 3], [4] * 9]))
        >>> batches = kv.data.bucket(rows, batch_size=2, max_shapes=2)
        >>> sorted(tuple(x.shape) for ((x, valid_length),) in batches)
        [(1, 9), (2, 2)]
    """
    import tensorflow as tf

    from keras_varlen.data._datasets import batches_of

    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"`dataset` must be a `tf.data.Dataset`. Received a {type(dataset).__name__}. "
            "For sequences in memory, use `kv.data.Batches`. For a generator, give "
            "`tf.data.Dataset.from_generator` a function that makes it."
        )
    batching = Batching(batch_size, max_tokens, max_shapes, num_shards, shard_index, fill)
    batching.check_seed(shuffle, seed)
    check_count("buffer_size", buffer_size, 1)
    if boundaries is None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("`dataset` is endless. Repeat the batches instead, or pass `boundaries`.")
    given = padding_value, per_step, shared_lengths, axes, with_lengths, target_padding_value
    first = _blocks.first_table(dataset, Options(*given, batch_size), model)
    layout, batching = first.layout, _cost.for_model(batching, first, model)
    if boundaries is None:
        free, (plan, steps) = {}, _planned(dataset, first, batching)
    else:
        free, steps = dict.fromkeys(_free_axes(layout), False), {}
        plan = _given_plan(boundaries, batching, layout, free)
    # The sample has a shuffle of its own, so that taking it does not move the epochs on.
    examples, sampled = (dataset.shuffle(buffer_size, seed) if shuffle else dataset for _ in "ab")

    def sample() -> Iterable[Parts]:
        return itertools.islice(_grouped(sampled, supply), MEASURED)

    means = _weighing.means_of(first, model)
    supply = Supply(first, batching, plan, free, steps, sample, means, class_weight)
    if model is not None:
        _conflicts.check(model, first, supply.shapes)
    running.include_hub_tasks()
    result = batches_of(supply, lambda: _grouped(examples, supply))
    result.padding_share = supply.padding_share
    return result


def _longest(table: Table) -> np.ndarray:
    """(examples, axes): the width that each example needs on each axis."""
    return np.stack([table.columns[n].longest(level) for n, level in table.layout.axes], axis=1)


def _planned(dataset: Any, like: Table, batching: Batching) -> tuple[Plan, dict[Axis, int]]:
    """A plan for the lengths of all examples, and their steps on each axis."""
    counts: collections.Counter[tuple[int, ...]] = collections.Counter()
    layout, steps = like.layout, dict.fromkeys(like.layout.axes, 0)
    for table in _blocks.tables(dataset, like):
        counts.update(map(tuple, _longest(table).tolist()))
        for name, level in steps:
            column = table.columns[name]
            steps[name, level] += column.steps if level else int(column.lengths.sum())
    if not counts or not list(dataset.take(1)):
        raise ValueError(
            "`dataset` can be read only once, and planning the buckets has used it up. Give "
            "`from_generator` a function that makes a new generator at each call."
        )
    lengths, totals = np.array(list(counts)), np.array(list(counts.values()))
    return batching.plan(lengths, totals, layout.outer, layout.fixed), steps


def _free_axes(layout: Layout) -> list[int]:
    """Those that given boundaries do not describe: inner ones, and labels of their own length."""
    labels = [name for name, steps in layout.loss_depths.items() if not steps]
    axes = ((index, *axis) for index, axis in enumerate(layout.axes) if index not in layout.fixed)
    return [index for index, name, level in axes if level or name in labels]


def _given_plan(boundaries: Sequence[int], batching: Batching, layout: Layout, free: Any) -> Plan:
    for width in boundaries:
        check_count("boundaries", width, 1)
    widths = np.array(boundaries, "int64")
    if not len(widths) or (np.diff(widths) <= 0).any():
        raise ValueError(f"`boundaries` must be ascending widths. Received: {boundaries!r}")
    own = np.repeat(widths[:, None], len(layout.axes), axis=1)
    own[:, list(free)], own[:, list(layout.fixed)] = limits.STEPS, list(layout.fixed.values())
    return Plan(widths, batching.sizes(widths), own)


def _grouped(dataset: Any, supply: Supply) -> Iterator[Parts]:
    """One pass. Each bucket gives a batch when it has enough rows, and the rest come last."""
    plan, names = supply.plan, list(supply.table.columns)
    outer = [index for index in supply.layout.outer if index not in supply.free]
    waiting: list[list[Any]] = [[] for _ in plan.sizes]

    def batch(bucket: int, examples: list[Any]) -> Parts:
        rows = dict(zip(names, zip(*examples, strict=True), strict=True))
        return supply.parts(supply.table.with_rows(rows), bucket)

    count = 0
    for table in _blocks.tables(dataset, supply.table):
        count += len(table)
        # An example that the plan did not see moves up to a bucket that all of it fits.
        lengths = _longest(table)
        fits = (lengths[:, None] <= plan.widths).all(axis=2)
        fits &= lengths[:, outer].max(axis=1, keepdims=True) <= plan.boundaries
        if not (is_placed := fits.any(axis=1)).all():
            raise ValueError(
                f"An example fits no bucket. Its lengths are {lengths[is_placed.argmin()]}, and "
                f"the widest has {plan.widths[-1]}. Pass wider `boundaries`."
            )
        columns = (table.columns[name].rows for name in names)
        for bucket, *example in zip(fits.argmax(axis=1), *columns, strict=True):
            waiting[bucket].append(example)
            if len(waiting[bucket]) == plan.sizes[bucket]:
                yield batch(bucket, waiting[bucket])
                waiting[bucket] = []
    if plan.counts is not None and count != plan.counts.sum():
        raise ValueError(
            f"`dataset` had {plan.counts.sum()} elements, but now has {count}. For a dataset that "
            "changes, pass `boundaries`."
        )
    left, queue = np.array(list(map(len, waiting))), list(itertools.chain(*waiting))
    ends = move_up(left, plan.sizes) if supply.batching.fill is None else left.cumsum().tolist()
    for bucket, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        for first in range(start, end, plan.sizes[bucket]):
            yield batch(bucket, queue[first : min(first + plan.sizes[bucket], end)])
