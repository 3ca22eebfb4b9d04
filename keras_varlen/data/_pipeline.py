"""The `tf.data` stages that group and pad examples. Importing this needs TensorFlow."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend.types import Tensor
from keras_varlen.data import _dense
from keras_varlen.data._dense import Columns, plain
from keras_varlen.data._layout import Axis, Layout, Parts
from keras_varlen.data._plan import Batching, Plan, move_up
from keras_varlen.data._weighing import MEASURED, Arrays, Weighing

_TENSORS = Arrays(tf.reduce_sum, lambda x: tf.cast(x, "float32"))


def _lengths(columns: Columns, layout: Layout) -> Tensor:
    """The longest sequence on each of the layout's axes."""
    return tf.stack([tf.shape(columns[name], "int64")[level] for name, level in layout.axes])


def count_lengths(examples: Any, layout: Layout) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """The distinct lengths of examples, how many have each, and the steps of each column."""
    if examples.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("`dataset` is endless. Repeat the batches instead, or pass `boundaries`.")

    @plain
    def measure(columns: Columns) -> tuple[Tensor, Columns]:
        own = {
            n: _dense.lengths(columns, n, depth - 1) for n, depth in layout.depths.items() if depth
        }
        return _lengths(columns, layout), {name: tf.reduce_sum(n) for name, n in own.items()}

    counts: collections.Counter[tuple[int, ...]] = collections.Counter()
    totals: collections.Counter[str] = collections.Counter()
    for lengths, steps in examples.map(measure).batch(4096):
        counts.update(map(tuple, lengths.numpy().tolist()))
        totals.update({name: int(n.numpy().sum(dtype="int64")) for name, n in steps.items()})
    if not counts:
        raise ValueError("`dataset` is empty.")
    if not list(examples.take(1)):
        raise ValueError(
            "`dataset` can be read only once, and planning the buckets has used it up. Give "
            "`from_generator` a function that makes a new generator at each call."
        )
    return np.array(list(counts)), np.array(list(counts.values())), dict(totals)


def parts(examples: Any, layout: Layout, plan: Plan, batching: Batching, fillers: Columns) -> Any:
    """Groups examples by bucket, and pads each group to its bucket's shape."""
    sizes, widths = tf.constant(plan.sizes, "int64"), tf.constant(plan.widths, "int64")
    boundaries = tf.constant(plan.boundaries, "int64")
    free = free_axes(layout) if plan.counts is None else set()
    outer = [index for index in layout.outer if layout.axes[index] not in free]

    @plain
    def assign(columns: Columns) -> tuple[Tensor, Tensor, Columns]:
        lengths = _lengths(columns, layout)
        # An example that the plan did not see moves up to a bucket that all of it fits.
        fits = tf.reduce_all(lengths <= widths, axis=1)
        fits &= tf.reduce_max(tf.gather(lengths, outer)) <= boundaries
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
    def pad(keys: Tensor, lengths: Tensor, columns: Columns) -> Parts:
        count = tf.shape(keys, "int64")[0]
        rows = batching.rows(count, sizes[keys[0]])
        width = layout.by_column(tf.unstack(widths[keys[0]]))
        longest = layout.by_column(tf.unstack(_widen(lengths, [rows], 0), axis=1))
        padded, valid = {}, {}
        for name, depth in layout.depths.items():
            for level in (level for level in range(depth) if (name, level) in free):
                width[name][level] = _power_of_two(tf.shape(columns[name], "int64")[1 + level])
            valid[name] = longest[name][:1]
            if depth == 2:
                inner = columns[_dense.inner_name(name)]
                valid[name].append(_widen(inner, [rows, width[name][0]], 0))
            padded[name] = _widen(columns[name], [rows, *width[name]], fillers[name])
            if depth and layout.side(name) == "left":
                valid[name][1:] = [_to_left(inner, valid[name][0]) for inner in valid[name][1:]]
                padded[name] = functools.reduce(_to_left, valid[name], padded[name])

        def valid_steps(name: str, level: int, dtype: str) -> Tensor:
            weights = tf.sequence_mask(valid[name][level], width[name][level], dtype)
            return tf.reverse(weights, [-1]) if layout.side(name) == "left" else weights

        filled = tf.reduce_any([valid[name][0] > 0 for name in layout.sequences], axis=0)
        real = tf.sequence_mask(count, rows, "float32")
        return layout.parts(padded, valid, valid_steps, real, tf.cast(filled, "float32"))

    groups = grouped(examples.map(assign))
    if batching.fill is None and len(plan.sizes) > 1:
        groups = _move_leftovers_up(groups, sizes, grouped)
    return groups.map(pad)


def free_axes(layout: Layout) -> set[Axis]:
    """Those that given boundaries do not describe: inner ones, and labels of their own length."""
    labels = [name for name, steps in layout.loss_depths.items() if not steps]
    axes = (axis for index, axis in enumerate(layout.axes) if index not in layout.fixed)
    return {(name, level) for name, level in axes if level or name in labels}


def weighed(padded: Any, weighing: Weighing, typical: list[float] | None, own_rows: slice) -> Any:
    """The batches that a model takes. Without `typical` counts, the first ones give them."""

    @plain
    def finish(usual: Tensor, each: Parts) -> tuple[Any, ...]:
        item = weighing.item(each, tf.unstack(usual), _TENSORS)
        return tree.map_structure(lambda x: x[own_rows], item)

    if typical is not None:
        return padded.map(plain(lambda each: finish(tf.constant(typical), each)))
    nothing = tf.zeros(len(weighing.means) + 2)  # The counts, and that of the batches

    @plain
    def with_mean(key: Tensor, window: Any) -> Any:
        @plain
        def add(total: Tensor, each: tuple[Tensor, Parts]) -> Tensor:
            return total + tf.stack([*weighing.counts(each[1], _TENSORS), 1.0])

        total = tf.cond(key == 0, lambda: window.reduce(nothing, add), lambda: nothing)
        mean = tf.math.divide_no_nan(total[:-1], total[-1])
        return window.map(plain(lambda _, each: (mean, each)))

    @plain
    def carry(first: Tensor, each: tuple[Tensor, Parts]) -> tuple[Tensor, Any]:
        first = tf.maximum(first, each[0])
        return first, finish(first, each[1])

    windows = padded.enumerate().group_by_window(
        plain(lambda index, _: tf.cast(index >= MEASURED, "int64")),
        with_mean,
        window_size_func=plain(lambda key: MEASURED - key * (MEASURED - 1)),
    )
    return windows.scan(nothing[1:], carry)


def _power_of_two(size: Tensor) -> Tensor:
    powers = 2 ** tf.range(2, 31, dtype="int64")
    return tf.reduce_min(powers[powers >= size])


def _to_left(x: Tensor, lengths: Tensor) -> Tensor:
    """Turns each row of the axis after those of `lengths` until its padding comes first."""
    axis = len(lengths.shape)
    width = tf.shape(x)[axis]
    source = (tf.range(width) + lengths[..., None]) % width
    return tf.ensure_shape(tf.gather(x, source, axis=axis, batch_dims=axis), x.shape)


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
            return short.filter(plain(lambda keys, *_: keys[0] == bucket)).flat_map(_rows)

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


@plain
def _rows(*group: Any) -> Any:
    """`unbatch`, which in TensorFlow 2.20 crashes on a batch without any step."""
    indices = tf.data.Dataset.range(tf.size(group[0], "int64"))
    return indices.map(plain(lambda index: tf.nest.map_structure(lambda x: x[index], group)))


def _widen(x: Tensor, sizes: list[Tensor], value: Any) -> Tensor:
    """Pads the leading axes up to `sizes`."""
    shape = tf.shape(x, "int64")
    extra = tf.concat([tf.stack(sizes), shape[len(sizes) :]], axis=0) - shape
    padded = tf.pad(x, tf.stack([0 * extra, extra], axis=1), constant_values=value)
    return tf.ensure_shape(padded, [None] * len(sizes) + x.shape[len(sizes) :].as_list())
