"""One example of a `tf.data.Dataset` as dense tensors. Importing this needs TensorFlow."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_varlen._backend.types import Tensor
from keras_varlen.data import _targets

Columns = dict[str, Tensor]
plain = tf.autograph.experimental.do_not_convert


def inner_name(name: str) -> str:
    """The column that holds the inner lengths of a column of two levels."""
    return f"inner lengths of {name}"


def lengths(columns: Mapping[str, Tensor], name: str, level: int) -> Tensor:
    """The length of a column, or at level 1 that of each of its steps."""
    return columns[inner_name(name)] if level else tf.shape(columns[name])[0]


def are_equal(a: Tensor, b: Tensor) -> Tensor:
    a, b = tf.reshape(a, [-1]), tf.reshape(b, [-1])
    return (tf.size(a) == tf.size(b)) & tf.reduce_all(a[: tf.size(b)] == b[: tf.size(a)])


def densify(x: Any, name: str, depth: int, filler: Tensor, problem: str) -> Columns:
    """A dense column, and with two levels its inner lengths. No other axis may be ragged."""
    if not isinstance(x, tf.RaggedTensor):
        x = tf.convert_to_tensor(x)
        if depth < 2:
            return {name: x}
        return {name: x, inner_name(name): tf.fill(tf.shape(x)[:1], tf.shape(x)[1])}
    columns = {name: x.to_tensor(filler)}
    expected = tf.size(columns[name])
    if depth == 2:
        inner = columns[inner_name(name)] = tf.cast(x.row_lengths(), "int32")
        expected = tf.reduce_sum(inner) * tf.reduce_prod(tf.shape(columns[name])[2:])
    with tf.control_dependencies([tf.debugging.Assert(tf.size(x) == expected, [problem])]):
        return {key: tf.identity(value) for key, value in columns.items()}


def with_static_steps(examples: Any, depths: Mapping[str, int], problems: Mapping[str, str]) -> Any:
    """Fixes the shape of a step, which layers need and ragged tensors may not state.

    `problems` has the error for each column to fix.
    """
    steps = {}
    for name in problems:
        depth = depths[name]
        if not examples.element_spec[name].shape[depth:].is_fully_defined():
            filled = examples.filter(plain(lambda columns, name=name: tf.size(columns[name]) > 0))
            for columns in filled.take(1):
                steps[name] = columns[name].shape[depth:].as_list()

    @plain
    def fix(columns: Columns) -> Columns:
        columns = dict(columns)
        for name, step in steps.items():
            shape, depth = tf.shape(columns[name]), depths[name]
            empty = tf.reduce_any(shape[:depth] == 0)
            expected = tf.concat([shape[:depth], step], axis=0)
            check = tf.debugging.Assert(empty | are_equal(shape, expected), [problems[name]])
            with tf.control_dependencies([check]):
                x = tf.reshape(columns[name], expected)
            columns[name] = tf.ensure_shape(x, [None] * depth + step)
        return columns

    return examples.map(fix) if steps else examples


def class_weights(columns: Columns, name: str, depth: int, table: Mapping[int, float]) -> Columns:
    """The column that `_targets.weigh` would make of a target with `depth` time axes."""
    labels, shape = tf.cast(columns[name], "float64"), tuple(columns[name].shape[depth:])
    if _targets.is_one_hot(shape, table, name):
        valid = abs(tf.reduce_sum(labels, axis=-1) - 1) <= _targets.ONE_HOT_TOLERANCE
        valid &= tf.reduce_all(labels >= 0, axis=-1)
        classes = tf.cast(tf.argmax(labels, axis=-1), "float64")
    else:
        classes = labels[..., 0] if shape else labels
        valid = classes % 1 == 0
    key, found = f"class_weight of {name}", {}
    if depth == 2:
        inner = found[inner_name(key)] = lengths(columns, name, 1)
        valid = tf.boolean_mask(valid, tf.sequence_mask(inner, tf.shape(valid)[1]))
    matches = classes[..., None] == tf.constant(list(table), "float64")
    weights = tf.where(matches, tf.constant(list(table.values()), "float32"), 1.0)
    check = tf.debugging.Assert(tf.reduce_all(valid), [_targets.no_classes(name)])
    with tf.control_dependencies([check]):
        return found | {key: tf.reduce_prod(weights, axis=-1)}
