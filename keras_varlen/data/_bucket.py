"""Batches from a `tf.data.Dataset` that need not fit in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_varlen._core.values import check_count, scalar
from keras_varlen.data import _layout
from keras_varlen.data._plan import Batching, Plan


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
    fill: bool = True,
    padding_value: Any = None,
    per_step: Any = None,
    shared_lengths: bool = True,
    num_shards: int = 1,
    shard_index: int | None = None,
) -> Any:
    """Does for a `tf.data.Dataset` what `Batches` does, holding few examples in memory.

    It reads the dataset once, now, to plan the buckets. A later pass raises if it meets
    a row that fits no bucket, or another number of rows.

    Args:
        dataset: Single examples `x`, `(x, y)` or `(x, y, sample_weight)`, dense or
            ragged, and nested in dicts and tuples. A sequence is a tensor whose first
            axis has no static size.
        batch_size: The rows of a batch. With `max_tokens`, their limit. With neither, 32.
        max_tokens: The limit on rows times width.
        max_shapes: The limit on buckets.
        boundaries: The widths of the buckets, for all sequences of an example. They
            spare the first pass, and suit a dataset that is endless or that changes.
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

    Returns:
        A dataset of `((x, valid_length), y, sample_weight)`, or of `((x, valid_length),)`.
        Its `padding_share` is as in `Batches`, or None with `boundaries`.

    Examples:
        >>> import tensorflow as tf
        >>> rows = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[1], [2, 3], [4] * 9]))
        >>> batches = kv.data.bucket(rows, batch_size=2, max_shapes=2)
        >>> sorted(tuple(x.shape) for ((x, valid_length),) in batches)
        [(2, 2), (2, 9)]
    """
    import tensorflow as tf

    from keras_varlen.data import _pipeline

    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"`dataset` must be a `tf.data.Dataset`. Received a {type(dataset).__name__}. "
            "For sequences in memory, use `kv.data.Batches`."
        )
    batching = Batching(batch_size, max_tokens, max_shapes, num_shards, shard_index)
    batching.check_seed(shuffle, seed)
    check_count("buffer_size", buffer_size, 1)
    examples, layout = _pipeline.as_columns(dataset, per_step, shared_lengths)
    values = _layout.for_each(padding_value, layout.inputs, "padding_value")
    fillers = {
        name: _filler(values.get(name) if name in layout.timed else None, spec)
        for name, spec in examples.element_spec.items()
    }
    if boundaries is None:
        lengths, counts = _pipeline.count_lengths(examples, layout)
        plan, inputs = batching.plan(lengths, counts), len(layout.sequences)
        share = batching.padding_share(plan, np.sum(counts @ lengths[:, :inputs]), inputs, fill)
        examples = examples.apply(tf.data.experimental.assert_cardinality(counts.sum()))
    else:
        plan, share = _given_plan(boundaries, batching, len(layout.timed)), None
    if shuffle:
        examples = examples.shuffle(buffer_size, seed)
    batches = _pipeline.batches(examples, layout, plan, batching, fillers, fill)
    batches.padding_share = share
    return batches


def _filler(value: Any, spec: Any) -> Any:
    if value is None:
        value = "" if spec.dtype.name == "string" else 0
    return scalar(value, spec.dtype.name)


def _given_plan(boundaries: Sequence[int], batching: Batching, columns: int) -> Plan:
    for width in boundaries:
        check_count("boundaries", width, 1)
    widths = np.array(boundaries, "int64")
    if not len(widths) or (np.diff(widths) <= 0).any():
        raise ValueError(f"`boundaries` must be ascending widths. Received: {boundaries!r}")
    return Plan(widths, batching.sizes(widths), np.repeat(widths[:, None], columns, axis=1))
