"""The `tf.data` stages of `bucket`. Importing this needs TensorFlow."""

import collections
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend.types import Tensor
from keras_varlen.data import _layout
from keras_varlen.data._layout import Layout
from keras_varlen.data._plan import Batching, Plan

Columns = dict[str, Tensor]
_plain = tf.autograph.experimental.do_not_convert


def as_columns(dataset: Any, per_step: Any, shared_lengths: bool) -> tuple[Any, Layout]:
    """A dataset of checked, dense columns by name, and their layout."""
    layout = None

    @_plain
    def convert(*parts: Any) -> Columns:
        nonlocal layout
        if len(parts) > 3:
            raise ValueError(
                "The elements of `dataset` must be `x`, `(x, y)` or `(x, y, sample_weight)`. "
                f"Received tuples of {len(parts)}. Nest several inputs in a dict."
            )
        inputs, x = _layout.split(parts[0], "x")
        targets, y = _layout.split((*parts, None)[1], "y")
        columns, weights = {name: _dense(value, name) for name, value in (x | y).items()}, {}
        given = _layout.for_each((*parts, None, None)[2], targets, "sample_weight")
        for target, value in given.items():
            if value is not None:
                name = weights[target] = f"sample_weight of {target}"
                columns[name] = tf.cast(_dense(value, name), "float32")
        modes = _layout.for_each(per_step, targets, "per_step")
        steps = [n for n in y if modes[n] or (modes[n] is None and _varies(columns[n]))]
        arrays = [name for name in tree.flatten(inputs) if columns[name].shape.rank]
        timed = [name for name in arrays if _varies(columns[name])] or arrays
        timed = timed if shared_lengths else tree.flatten(inputs)
        for name in y:
            size = columns[name].shape[:1].as_list()
            if (
                modes[name] is None
                and name not in steps
                and any(columns[n].shape[:1].as_list() == size != [] for n in timed)
            ):
                raise ValueError(_layout.unclear_targets(name, *size))
        timed += [name for name in y if name in steps or _varies(columns[name])]
        timed += [name for name in weights.values() if columns[name].shape.rank]
        for name in timed if arrays else x:
            if not columns[name].shape.rank:
                raise TypeError(f"{name} of `dataset` holds single values, not sequences.")
        layout = Layout(inputs, targets, weights, timed, steps, shared_lengths)
        with tf.control_dependencies(_length_checks(columns, layout, modes)):
            return {name: tf.identity(value) for name, value in columns.items()}

    examples = dataset.map(convert)
    assert layout is not None
    return _with_static_steps(examples, layout), layout


def _varies(value: Tensor) -> bool:
    return bool(value.shape.rank) and value.shape[0] is None


def _dense(value: Any, name: str) -> Tensor:
    if value.shape.rank is None:
        raise ValueError(f"{name} of `dataset` has no known rank. Set it with `tf.ensure_shape`.")
    if not isinstance(value, tf.RaggedTensor):
        return tf.convert_to_tensor(value)
    dense = value.to_tensor()
    message = f"Only the first axis of {name} may vary. If `dataset` holds batches, unbatch it."
    with tf.control_dependencies(
        [tf.debugging.Assert(tf.size(dense) == tf.size(value), [message])]
    ):
        return tf.identity(dense)


def _length_checks(columns: Columns, layout: Layout, modes: dict[str, Any]) -> list[Any]:
    def like_any(name: str, others: list[str], message: str) -> Any:
        own, *theirs = (tf.shape(columns[n])[0] for n in (name, *others))
        return tf.debugging.Assert(tf.reduce_any(own == tf.stack(theirs)), [message, own, *theirs])

    first, *others = layout.sequences
    checks = [
        like_any(name, [first], _layout.unequal_inputs(name, first))
        for name in (others if layout.shared_lengths else ())
    ]
    for name in layout.per_step:
        if modes[name] is None:
            checks.append(like_any(name, layout.sequences, _layout.unequal_targets(name)))
    for target, name in layout.weights.items():
        if name in layout.timed:
            if target not in layout.per_step or columns[name].shape.rank > 1:
                raise ValueError(_layout.unequal_weights(name, target))
            checks.append(like_any(name, [target], _layout.unequal_weights(name, target)))
    return checks


def _with_static_steps(examples: Any, layout: Layout) -> Any:
    """Fixes the shape of a step, which layers need and ragged tensors may not state."""
    specs = examples.element_spec
    loose = [name for name in layout.timed if not specs[name].shape[1:].is_fully_defined()]
    steps = {}
    for name in loose:
        filled = examples.filter(_plain(lambda columns, name=name: tf.size(columns[name]) > 0))
        for columns in filled.take(1):
            steps[name] = columns[name].shape[1:].as_list()

    @_plain
    def fix(columns: Columns) -> Columns:
        columns = dict(columns)
        for name, step in steps.items():
            x = columns[name]
            empty = tf.shape(x)[0] == 0
            x = tf.reshape(x, tf.where(empty, [0, *step], tf.shape(x)))
            columns[name] = tf.ensure_shape(x, [None, *step])
        return columns

    return examples.map(fix) if steps else examples


def _lengths(columns: Columns, layout: Layout) -> Tensor:
    return tf.stack([tf.shape(columns[name], "int64")[0] for name in layout.timed])


def count_lengths(examples: Any, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The distinct lengths of the timed columns, and how many examples have them."""
    if examples.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("`dataset` is endless. Repeat the batches instead, or pass `boundaries`.")
    counts: collections.Counter[tuple[int, ...]] = collections.Counter()
    for lengths in examples.map(_plain(lambda columns: _lengths(columns, layout))).batch(4096):
        counts.update(map(tuple, lengths.numpy().tolist()))
    if not counts:
        raise ValueError("`dataset` is empty.")
    return np.array(list(counts)), np.array(list(counts.values()))


def batches(
    examples: Any, layout: Layout, plan: Plan, batching: Batching, fillers: Columns, fill: bool
) -> Any:
    """Groups examples by bucket, and pads each group to its bucket's shape."""
    fillers = {n: tf.constant(fillers[n], spec.dtype) for n, spec in examples.element_spec.items()}
    sizes, widths = tf.constant(plan.sizes, "int64"), tf.constant(plan.widths, "int64")

    @_plain
    def assign(columns: Columns) -> tuple[Tensor, Tensor, Columns]:
        lengths = _lengths(columns, layout)
        # An example that the plan did not see moves up to a bucket that all of it fits.
        fits = tf.reduce_all(lengths <= widths, axis=1)
        fits &= tf.reduce_max(lengths) <= tf.constant(plan.boundaries, "int64")
        message = "An example fits no bucket. Pass wider `boundaries`. Its lengths, and theirs:"
        with tf.control_dependencies(
            [tf.debugging.Assert(tf.reduce_any(fits), [message, lengths, widths[-1]])]
        ):
            return tf.argmax(tf.cast(fits, "int32")), tf.cast(lengths, "int32"), columns

    @_plain
    def group(key: Tensor, window: Any) -> Any:
        values = tf.constant(0, "int64"), 0, fillers
        return window.padded_batch(sizes[key], padding_values=values)

    @_plain
    def finish(keys: Tensor, lengths: Tensor, columns: Columns) -> tuple[Any, ...]:
        count = tf.shape(keys, "int64")[0]
        rows = sizes[keys[0]] if fill else batching.whole_shards(count)
        width = dict(zip(layout.timed, tf.unstack(widths[keys[0]]), strict=True))
        padded = {
            name: _widen(x, [rows, width[name]] if name in width else [rows], fillers[name])
            for name, x in columns.items()
        }
        valid = dict(zip(layout.timed, tf.unstack(_widen(lengths, [rows], 0), axis=1), strict=True))
        batch = layout.batch(
            padded,
            valid,
            lambda name: tf.sequence_mask(valid[name], width[name], "float32"),
            tf.sequence_mask(count, rows, "float32"),
            tf.cast(rows / count, "float32"),
        )
        return tree.map_structure(lambda x: x[batching.own_rows()], batch)

    dataset = (
        examples.map(assign)
        .group_by_window(
            _plain(lambda key, *_: key), group, window_size_func=_plain(lambda key: sizes[key])
        )
        .map(finish)
    )
    if plan.counts is not None:
        steps = np.sum(-(-plan.counts // plan.sizes))
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
    return dataset.prefetch(2)


def _widen(x: Tensor, sizes: list[Tensor], value: Any) -> Tensor:
    """Pads the leading axes up to `sizes`."""
    shape = tf.shape(x, "int64")
    extra = tf.concat([tf.stack(sizes), shape[len(sizes) :]], axis=0) - shape
    padded = tf.pad(x, tf.stack([0 * extra, extra], axis=1), constant_values=value)
    return tf.ensure_shape(padded, [None] * len(sizes) + x.shape[len(sizes) :].as_list())
