"""Batches from a `tf.data.Dataset` that need not fit in memory."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_varlen._core import limits
from keras_varlen._core.values import check_count
from keras_varlen._keras.feeding import Feed
from keras_varlen.data import _datasets, _model
from keras_varlen.data._layout import Layout
from keras_varlen.data._options import Options
from keras_varlen.data._plan import Batching, Plan
from keras_varlen.data._weighing import Use, Weighing, for_feed


def bucket(
    dataset: Any,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    max_shapes: int = 4,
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
        max_shapes: The limit on buckets.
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

    from keras_varlen.data import _examples, _pipeline

    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"`dataset` must be a `tf.data.Dataset`. Received a {type(dataset).__name__}. "
            "For sequences in memory, use `kv.data.Batches`. For a generator, give "
            "`tf.data.Dataset.from_generator` a function that makes it."
        )
    batching = Batching(batch_size, max_tokens, max_shapes, num_shards, shard_index, fill)
    batching.check_seed(shuffle, seed)
    check_count("buffer_size", buffer_size, 1)
    options = Options(
        padding_value,
        per_step,
        shared_lengths,
        axes,
        class_weight,
        with_lengths,
        target_padding_value,
    )
    examples, fillers, layout = _examples.read(dataset, options, model)
    batching = batching.with_rows(layout.options.rows)
    if boundaries is None:
        lengths, counts, steps = _pipeline.count_lengths(examples, layout)
        plan = batching.plan(lengths, counts, layout.outer, layout.fixed)
        own = sum(steps[name] for name in layout.sequences)
        share = batching.padding_share(plan, own, layout.areas(plan.widths))
        examples = examples.apply(tf.data.experimental.assert_cardinality(counts.sum()))
    else:
        plan, share = _given_plan(boundaries, batching, layout, _pipeline.free_axes(layout)), None
    shapes = batching.shapes(plan)
    if model is not None:
        _model.check(model, layout, shapes)
    if shuffle:
        examples = examples.shuffle(buffer_size, seed)
    padded = _pipeline.parts(examples, layout, plan, batching, fillers)

    def batches(model: keras.Model | None, use: Use) -> Any:
        weighing = Weighing.of(layout, model, use, batching.has_empty_rows)
        if plan.counts is None:
            typical = None if weighing.means and use != "plain" else [1.0]
            return _pipeline.weighed(padded, weighing, typical, batching.own_rows()).prefetch(2)
        count = int(np.sum(-(-batching.served(plan) // plan.sizes)))
        typical = weighing.typical(plan.counts.sum(), steps, count)
        found = _pipeline.weighed(padded, weighing, typical, batching.own_rows())
        return found.apply(tf.data.experimental.assert_cardinality(count)).prefetch(2)

    def remake(feed: Feed, is_intact: bool) -> Any:
        taker, use = for_feed(feed, layout, shapes, is_intact)
        return batches(taker or model, use)

    result = _datasets.followed(_datasets.scaled(batches(model, "scaled")), remake)
    result.padding_share = share
    return result


def _given_plan(boundaries: Sequence[int], batching: Batching, layout: Layout, free: Any) -> Plan:
    for width in boundaries:
        check_count("boundaries", width, 1)
    widths = np.array(boundaries, "int64")
    if not len(widths) or (np.diff(widths) <= 0).any():
        raise ValueError(f"`boundaries` must be ascending widths. Received: {boundaries!r}")
    own = [np.full_like(widths, limits.STEPS) if axis in free else widths for axis in layout.axes]
    for axis, width in layout.fixed.items():
        own[axis] = np.full_like(widths, width)
    return Plan(widths, batching.sizes(widths), np.stack(own, axis=1))
