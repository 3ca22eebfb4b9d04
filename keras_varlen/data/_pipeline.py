"""The `tf.data` stages that group and pad examples. Importing this needs TensorFlow."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend.types import Tensor
from keras_varlen.data import _dense
from keras_varlen.data._dense import Columns, plain
from keras_varlen.data._layout import Layout
from keras_varlen.data._plan import Batching, Plan, move_up


def _lengths(columns: Columns, layout: Layout) -> Tensor:
    """The longest sequence on each of the layout's axes."""
    return tf.stack([tf.shape(columns[name], "int64")[level] for name, level in layout.axes])


def count_lengths(examples: Any, layout: Layout) -> tuple[np.ndarray, np.ndarray, int]:
    """The distinct lengths of examples, how many have each, and the steps of all inputs."""
    if examples.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("`dataset` is endless. Repeat the batches instead, or pass `boundaries`.")

    @plain
    def measure(columns: Columns) -> tuple[Tensor, Tensor]:
        own = [_dense.lengths(columns, name, layout.depths[name] - 1) for name in layout.sequences]
        return _lengths(columns, layout), sum(map(tf.reduce_sum, own))

    counts: collections.Counter[tuple[int, ...]] = collections.Counter()
    total = 0
    for lengths, steps in examples.map(measure).batch(4096):
        counts.update(map(tuple, lengths.numpy().tolist()))
        total += int(steps.numpy().sum(dtype="int64"))
    if not counts:
        raise ValueError("`dataset` is empty.")
    return np.array(list(counts)), np.array(list(counts.values())), total


def batches(examples: Any, layout: Layout, plan: Plan, batching: Batching, fillers: Columns) -> Any:
    """Groups examples by bucket, and pads each group to its bucket's shape."""
    sizes, widths = tf.constant(plan.sizes, "int64"), tf.constant(plan.widths, "int64")
    boundaries = tf.constant(plan.boundaries, "int64")

    @plain
    def assign(columns: Columns) -> tuple[Tensor, Tensor, Columns]:
        lengths = _lengths(columns, layout)
        # An example that the plan did not see moves up to a bucket that all of it fits.
        fits = tf.reduce_all(lengths <= widths, axis=1)
        fits &= tf.reduce_max(tf.gather(lengths, layout.outer)) <= boundaries
        message = "An example fits no bucket. Pass wider `boundaries`. Its lengths, and theirs:"
        with tf.control_dependencies(
            [tf.debugging.Assert(tf.reduce_any(fits), [message, lengths, widths[-1]])]
        ):
            return tf.argmax(tf.cast(fits, "int32")), tf.cast(lengths, "int32"), columns

    def grouped(assigned: Any) -> Any:
        values = tf.constant(0, "int64"), 0, fillers
        return assigned.group_by_window(
            plain(lambda key, *_: key),
            plain(lambda key, window: window.padded_batch(sizes[key], padding_values=values)),
            window_size_func=plain(lambda key: sizes[key]),
        )

    @plain
    def finish(keys: Tensor, lengths: Tensor, columns: Columns) -> tuple[Any, ...]:
        count = tf.shape(keys, "int64")[0]
        rows = sizes[keys[0]] if batching.fill else batching.whole_shards(count)
        width = layout.by_column(tf.unstack(widths[keys[0]]))
        longest = layout.by_column(tf.unstack(_widen(lengths, [rows], 0), axis=1))
        padded, valid = {}, {}
        for name, depth in layout.depths.items():
            valid[name] = longest[name][:1]
            if depth == 2:
                inner = columns[_dense.inner_name(name)]
                valid[name].append(_widen(inner, [rows, width[name][0]], 0))
                if plan.counts is None:
                    holds = boundaries >= tf.shape(columns[name], "int64")[2]
                    width[name][1] = tf.reduce_min(boundaries[holds])
            padded[name] = _widen(columns[name], [rows, *width[name]], fillers[name])
        batch = layout.batch(
            padded,
            valid,
            lambda name, level: tf.sequence_mask(valid[name][level], width[name][level], "float32"),
            tf.sequence_mask(count, rows, "float32"),
            tf.cast(rows / count, "float32"),
        )
        return tree.map_structure(lambda x: x[batching.own_rows()], batch)

    groups = grouped(examples.map(assign))
    if batching.fill is None and len(plan.sizes) > 1:
        groups = _move_leftovers_up(groups, sizes, grouped)
    dataset = groups.map(finish)
    if plan.counts is not None:
        steps = np.sum(-(-batching.served(plan) // plan.sizes))
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
    return dataset.prefetch(2)


def _move_leftovers_up(groups: Any, sizes: Tensor, grouped: Callable[[Any], Any]) -> Any:
    """Lets whole batches pass, and regroups the short ones, which come when the data end."""
    buckets = len(sizes)

    @plain
    def is_short(keys: Tensor, *_: Any) -> Tensor:
        return tf.cast(tf.size(keys, "int64") < sizes[keys[0]], "int64")

    def regroup(short: Any) -> Any:
        @plain
        def count(left: Tensor, group: tuple[Any, ...]) -> Tensor:
            return left + tf.math.bincount(group[0], minlength=buckets, dtype="int64")

        @plain
        def of_bucket(bucket: Tensor) -> Any:
            return short.filter(plain(lambda keys, *_: keys[0] == bucket)).unbatch()

        @plain
        def reassign(place: Tensor, example: tuple[Any, ...]) -> tuple[Any, ...]:
            return tf.reduce_sum(tf.cast(ends <= place, "int64")), *example[1:]

        ends = tf.stack(move_up(short.reduce(tf.zeros(buckets, "int64"), count), sizes))
        queue = tf.data.Dataset.range(buckets).flat_map(of_bucket)
        return grouped(queue.enumerate().map(reassign))

    @plain
    def route(short: Tensor, window: Any) -> Any:
        return tf.cond(short == 1, lambda: regroup(window), lambda: window)

    return groups.group_by_window(
        is_short, route, window_size_func=plain(lambda short: 1 + short * buckets)
    )


def _widen(x: Tensor, sizes: list[Tensor], value: Any) -> Tensor:
    """Pads the leading axes up to `sizes`."""
    shape = tf.shape(x, "int64")
    extra = tf.concat([tf.stack(sizes), shape[len(sizes) :]], axis=0) - shape
    padded = tf.pad(x, tf.stack([0 * extra, extra], axis=1), constant_values=value)
    return tf.ensure_shape(padded, [None] * len(sizes) + x.shape[len(sizes) :].as_list())
