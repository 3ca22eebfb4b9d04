"""Batches from a `tf.data.Dataset` that need not fit in memory."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._core import limits
from keras_varlen._core.values import check_count
from keras_varlen.data import _columns, _cost
from keras_varlen.data._columns import Data
from keras_varlen.data._plan import Batching, Plan, Slot
from keras_varlen.data._supply import MEASURED, Supply
from keras_varlen.data._table import Axis, ColumnOptions, Entries, Parts, Table, split

_BLOCK = 256  # The examples that are read and checked at once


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
    table = _first_table(dataset, ColumnOptions(*given, batch_size), model)
    batching = _cost.for_model(batching, table, model)
    steps: dict[Axis, int] = {}
    free: dict[int, bool] = {}
    if boundaries is None:
        plan, steps = _planned(dataset, table, batching)
    else:
        plan, free = _given_plan(boundaries, table, batching)
    # The sample has a shuffle of its own, so that taking it does not move the epochs on.
    examples, sampled = (dataset.shuffle(buffer_size, seed) if shuffle else dataset for _ in "ab")

    def sample() -> Iterable[Parts]:
        return itertools.islice(_grouped(sampled, supply), MEASURED)

    supply = Supply(table, plan, steps, sample, model, class_weight, free)
    result = batches_of(supply, lambda: _grouped(examples, supply))
    result.padding_share = supply.padding_share
    return result


def _first_table(dataset: Any, options: ColumnOptions, model: keras.Model | None) -> Table:
    """The first examples show what each column is."""
    x, y, _ = _as_data(dataset.element_spec)
    specs = split(x, "sequences")[1] | split(y, "targets")[1]
    for name in (name for name, each in specs.items() if each.shape.rank is None):
        raise ValueError(f"`{name}` of `dataset` has no known rank. Set it with `tf.ensure_shape`.")
    if (first := next(_blocks(dataset), None)) is None:
        raise ValueError("`dataset` is empty.")
    varying = {name for name, each in specs.items() if each.shape.as_list()[:1] == [None]}
    return _columns.read(first, options, model, varying)


def _checked(dataset: Any, table: Table) -> Iterator[tuple[Entries, np.ndarray]]:
    """Each block of examples, and the width that each example needs on each axis."""
    for block in _blocks(dataset):
        entries = _columns.entries_like(table, _columns.read_like(table, block))
        yield entries, np.stack([*table.measure(entries).values()], axis=1)


def _blocks(dataset: Any) -> Iterator[Data]:
    from keras_varlen.data._datasets import plain

    present = dataset.map(plain(lambda *parts: tuple(x for x in parts if x is not None)))
    return (_as_data(tree.map_structure(_rows, block)) for block in present.ragged_batch(_BLOCK))


def _as_data(element: Any) -> Data:
    parts: Any = element if type(element) is tuple else (element,)
    if len(parts) > 3:
        raise ValueError(
            "The elements of `dataset` must be `x`, `(x, y)` or `(x, y, sample_weight)`. "
            f"Received tuples of {len(parts)}. Nest several inputs in a dict."
        )
    # TensorFlow 2.20 does not export the spec of None.
    parts = tuple(None if type(part).__name__ == "NoneTensorSpec" else part for part in parts)
    return keras.utils.unpack_x_y_sample_weight(parts)


def _rows(x: Any) -> Any:
    """A dense tensor as an array, and a ragged one as a list of its rows."""
    if not hasattr(x, "row_splits"):
        return np.asarray(x)
    values, ends = _rows(x.values), x.row_splits.numpy().tolist()
    return [values[start:stop].copy() for start, stop in itertools.pairwise(ends)]


def _planned(dataset: Any, table: Table, batching: Batching) -> tuple[Plan, dict[Axis, int]]:
    """A plan for the lengths of all examples, and their steps on each axis."""
    counts: collections.Counter[tuple[int, ...]] = collections.Counter()
    steps: collections.Counter[Axis] = collections.Counter()
    for entries, longest in _checked(dataset, table):
        counts.update(map(tuple, longest.tolist()))
        steps.update({axis: n.sum() for axis, n in table.measure(entries, sum).items()})
    if not counts or not list(dataset.take(1)):
        raise ValueError(
            "`dataset` can be read only once, and planning the buckets has used it up. Give "
            "`from_generator` a function that makes a new generator at each call."
        )
    lengths, totals = np.array(list(counts)), np.array(list(counts.values()))
    return batching.plan(lengths, totals, table.outer, table.fixed), steps


def _given_plan(
    boundaries: Sequence[int], table: Table, batching: Batching
) -> tuple[Plan, dict[int, bool]]:
    """A plan, and the axes that it leaves free: inner ones, and labels of their own length."""
    for width in boundaries:
        check_count("boundaries", width, 1)
    if not len(boundaries) or (np.diff(boundaries) <= 0).any():
        raise ValueError(f"`boundaries` must be ascending widths. Received: {boundaries!r}")
    labels = [name for name in table.target_names if not table.fields[name].loss_depth]
    free = [index for index, (name, level) in enumerate(table.axes) if level or name in labels]
    widths = np.repeat(np.array(boundaries, "int64")[:, None], len(table.axes), axis=1)
    widths[:, free], widths[:, list(table.fixed)] = limits.STEPS, list(table.fixed.values())
    sizes = batching.sizes(np.delete(widths, free, axis=1).max(axis=1))
    return Plan(batching, sizes, widths), {i: False for i in free if i not in table.fixed}


def _grouped(dataset: Any, supply: Supply) -> Iterator[Parts]:
    """One pass. Each bucket gives a batch when it has enough rows, and the rest come last."""
    plan, count = supply.plan, 0
    waiting: list[list[Any]] = [[] for _ in plan.sizes]

    def batch(slot: Slot, examples: list[Any]) -> Parts:
        columns = zip(supply.table.fields, zip(*examples, strict=True), strict=True)
        return supply.parts(dict(columns), slot)

    full = plan.slots_for(plan.sizes)
    for entries, lengths in _checked(dataset, supply.table):
        count += len(lengths)
        # An example that the plan did not see moves up to a bucket that all of it fits.
        fits = np.all(lengths[:, None] <= plan.widths, axis=2)
        if not (is_placed := fits.any(axis=1)).all():
            raise ValueError(
                f"An example fits no bucket. Its lengths are {lengths[is_placed.argmin()]}, and "
                f"the widest has {plan.widths[-1]}. Pass wider `boundaries`."
            )
        for bucket, *example in zip(fits.argmax(axis=1), *entries.values(), strict=True):
            waiting[bucket].append(example)
            if len(waiting[bucket]) == plan.sizes[bucket]:
                yield batch(full[bucket], waiting[bucket])
                waiting[bucket] = []
    if plan.counts is not None and count != plan.counts.sum():
        raise ValueError(
            f"`dataset` had {plan.counts.sum()} elements, but now has {count}. For a dataset that "
            "changes, pass `boundaries`."
        )
    queue = list(itertools.chain(*waiting))
    for slot in plan.slots_for(np.array(list(map(len, waiting)))):
        yield batch(slot, queue[slot.start : slot.stop])
