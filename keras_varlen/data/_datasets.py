"""Batches that Python makes, as a `tf.data.Dataset`. Importing this needs TensorFlow."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._keras import get_tensor_spec
from keras_varlen.data._supply import Supply
from keras_varlen.data._table import Parts

plain = tf.autograph.experimental.do_not_convert

_MOST_PASSES = 8  # Nothing tells of an iterator that is dropped, so older passes are let go.
_KEEPING = "cache", "prefetch", "repeat", "shard", "shuffle", "skip", "take", "with_options"


class Followed(NamedTuple):
    """What a dataset of batches holds for `fit` and `evaluate`."""

    supply: Supply
    pairs: Any  # A dataset of the same batches, each with its `Parts`
    is_intact: bool  # Whether no map has changed them


def in_python(function: Callable[..., Nest], args: Nest, spec: Nest) -> Nest:
    """Calls a function of arrays from a dataset's graph."""

    def flat(*arrays: np.ndarray) -> list[np.ndarray]:
        return list(map(np.asarray, tree.flatten(function(*tree.pack_sequence_as(args, arrays)))))

    dtypes = [each.dtype for each in tree.flatten(spec)]
    return tree.pack_sequence_as(spec, tf.numpy_function(flat, tree.flatten(args), dtypes))


def shaped(nest: Nest, spec: Nest) -> Nest:
    return tree.map_structure(lambda x, own: tf.ensure_shape(x, own.shape), nest, spec)


def dataset_of(start: Callable[[], Iterator[Nest]], spec: Nest, count: int | None) -> Any:
    """Like `Dataset.from_generator`, which would have glibc return freed memory at once.

    Each step of training would then fault its tensors in anew, which can double its time.
    """
    passes: dict[int, Iterator[Nest]] = {}
    keys = itertools.count()
    blank = tree.map_structure(lambda each: np.zeros(0, each.dtype.as_numpy_dtype), spec)

    def begin() -> np.int64:
        passes[key := next(keys)] = start()
        for old in list(passes)[:-_MOST_PASSES]:
            del passes[old]
        return np.int64(key)

    def take(key: np.ndarray) -> tuple[bool, Nest]:
        if int(key) not in passes:
            raise ValueError(f"These batches have more than {_MOST_PASSES} iterators at once.")
        if (item := next(passes[int(key)], None)) is None:
            del passes[int(key)]
        return item is not None, blank if item is None else item

    @plain
    def one_pass(_: Any) -> Any:
        steps = tf.data.Dataset.from_tensors(in_python(begin, (), tf.TensorSpec((), "int64")))
        flagged = tf.TensorSpec((), "bool"), spec
        items = steps.repeat().map(plain(lambda key: in_python(take, (key,), flagged)))
        items = items.take_while(plain(lambda goes_on, _: tf.ensure_shape(goes_on, ())))
        return items.map(plain(lambda _, item: shaped(item, spec)))

    found = tf.data.Dataset.range(1).flat_map(one_pass)
    if count is not None:
        found = found.apply(tf.data.experimental.assert_cardinality(count))
    # The autotuner sleeps for ever longer periods, and closing an iterator waits for it to wake.
    options = tf.data.Options()
    options.autotune.enabled = False
    return found.prefetch(2).with_options(options)


def batches_of(supply: Supply, start: Callable[[], Iterable[Parts]]) -> Any:
    """A supply's batches, of which `start` makes one pass."""

    def pair(parts: Parts) -> tuple[Any, Parts]:
        return supply.item(parts), parts._replace(x=())

    count = None if supply.plan.counts is None else len(supply.plan.slots)
    spec = get_tensor_spec(list(map(pair, supply.blanks())))
    return _followed(supply, True, dataset_of(lambda: map(pair, start()), spec, count))


def _followed(supply: Supply, is_intact: bool, pairs: Any) -> Any:
    """The batches alone. Its methods take the parts along, so a cache serves any reader."""

    def keeping(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return _followed(supply, is_intact, getattr(pairs, name)(*args, **kwargs))

    def filtered(predicate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return keeping("filter", lambda item, _: predicate(*item), *args, **kwargs)

    def mapped(map_func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        keeps_weights = []

        def change(item: Any, parts: Parts) -> tuple[Any, Parts]:
            new = map_func(*item)
            keeps_weights.append(_keeps_weights(item, new))
            return tuple(new) if isinstance(new, list) else new, parts

        changed = pairs.map(change, *args, **kwargs)
        if all(keeps_weights):
            return _followed(supply, False, changed)
        return changed.map(plain(lambda item, _: item))

    dataset = pairs.map(plain(lambda item, _: item))
    own = {name: functools.partial(keeping, name) for name in _KEEPING}
    vars(dataset).update(own, filter=filtered, map=mapped)
    vars(dataset)["_varlen_followed"] = Followed(supply, pairs, is_intact)
    return dataset


@plain
def _keeps_weights(item: tuple[Any, ...], new: Any) -> bool:
    if not isinstance(new, tuple | list) or len(new) != len(item):
        return False
    is_dense = all(isinstance(x, tf.Tensor) for x in tree.flatten(new))
    return is_dense and [*map(id, tree.flatten(new[2:]))] == [*map(id, tree.flatten(item[2:]))]
