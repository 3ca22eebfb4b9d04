"""Reads the examples of a `tf.data.Dataset` in blocks, each of which is a table."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen.data import _table
from keras_varlen.data._layout import Options, split
from keras_varlen.data._table import Table

_ROWS = 256


def first_table(dataset: Any, options: Options, model: keras.Model | None) -> Table:
    """The first examples, which show what each column is."""
    specs = _arguments(dataset.element_spec)
    named = split(specs[0], "sequences")[1] | split(specs[1], "targets")[1]
    for name, each in named.items():
        if each.shape.rank is None:
            raise ValueError(
                f"`{name}` of `dataset` has no known rank. Set it with `tf.ensure_shape`."
            )
    if (first := next(_blocks(dataset), None)) is None:
        raise ValueError("`dataset` is empty.")
    varying = {name for name, each in named.items() if each.shape.as_list()[:1] == [None]}
    return _table.read(*first, options, model, varying)


def tables(dataset: Any, like: Table) -> Iterator[Table]:
    return (_table.read_like(like, *block) for block in _blocks(dataset))


def _blocks(dataset: Any) -> Iterator[tuple[Nest, Nest, Nest]]:
    import tensorflow as tf

    plain = tf.autograph.experimental.do_not_convert
    present = dataset.map(plain(lambda *parts: tuple(x for x in parts if x is not None)))
    for block in present.ragged_batch(_ROWS):
        yield _arguments(tree.map_structure(_rows, block))


def _arguments(element: Any) -> tuple[Nest, Nest, Nest]:
    parts: Any = element if type(element) is tuple else (element,)
    if len(parts) > 3:
        raise ValueError(
            "The elements of `dataset` must be `x`, `(x, y)` or `(x, y, sample_weight)`. "
            f"Received tuples of {len(parts)}. Nest several inputs in a dict."
        )
    # TensorFlow 2.20 does not export the spec of None.
    parts = [None if type(part).__name__ == "NoneTensorSpec" else part for part in parts]
    x, y, weights = (*parts, None, None)[:3]
    return x, y, weights


def _rows(x: Any) -> Any:
    """A dense tensor as an array, and a ragged one as a list of its rows."""
    if not hasattr(x, "row_splits"):
        return np.asarray(x)
    values, ends = _rows(x.values), x.row_splits.numpy().tolist()
    return [values[start:stop].copy() for start, stop in itertools.pairwise(ends)]
