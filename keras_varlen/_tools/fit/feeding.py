"""Finds our batches in the data of a call, and gives Keras what it should read in their place."""

import collections
import itertools
import math
import multiprocessing
import types
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

import keras
from keras import tree

from keras_varlen._backend import READS_TF_DATA, deals_out_batches
from keras_varlen._backend.types import Nest
from keras_varlen._keras import get_tensor_spec, sharing_masks
from keras_varlen._tools.fit.batch_weighting import Weigher
from keras_varlen.data import Chunks
from keras_varlen.data._batches import Served
from keras_varlen.data._supply import Supply, origin_of

MakeWeigher = Callable[[Supply, Nest], Weigher]
"""Makes the weigher of a call, from a supply and the `x` of a batch that may be changed."""

_read_in_worker: Callable[[int], Any]


def fed(data: Any, make: MakeWeigher) -> tuple[Any, bool]:
    """What Keras should read in place of `data`, and whether its batches have weightings."""
    if followed := getattr(data, "_varlen_followed", None):
        changed = None if followed.is_intact else data.element_spec[0]
        return _from_dataset(followed, make(followed.supply, changed)), True
    if isinstance(data, Served) and is_intact(data):
        return _from_batches(data, make(data._supply, None)), True
    if isinstance(data, types.GeneratorType):
        first = list(itertools.islice(data, 1))
        origin = origin_of(first[0]) if first else None
        _refuse_loose_chunks(bool(origin and origin.supply.table.options.resets))
        change = make(origin.supply, first[0][0]) if origin else lambda item: item
        return (change(item) for item in itertools.chain(first, data)), origin is not None
    held = [data, *vars(data).values()] if isinstance(data, keras.utils.PyDataset) else []
    if any(isinstance(each, Served) for each in held):
        _refuse_loose_chunks(
            not isinstance(data, Served) and any(isinstance(x, Chunks) for x in held)
        )
        origin = origin_of(item := data[0])
        weigher = origin and make(origin.supply, item[0])
        if isinstance(data, Served):
            return _from_batches(data, weigher), weigher is not None
        return (_Weighted(data, weigher), True) if weigher else (data, False)
    return data, False


def _refuse_loose_chunks(are_loose: bool) -> None:
    if are_loose:
        raise ValueError(
            "These data pass on the batches of a `Chunks`, so nothing keeps them in order. Give "
            "the `Chunks` itself. To change its items, override `__getitem__` in a subclass."
        )


def is_intact(batches: Served) -> bool:
    return type(batches).__getitem__ is Served.__getitem__


def _blanks(supply: Supply, weigher: Weigher) -> list[Any]:
    return [weigher.weighted(supply.item(parts), parts) for parts in supply.blanks()]


def _from_dataset(followed: Any, weigher: Weigher) -> Any:
    from keras_varlen.data._datasets import in_python, plain, shaped

    blanks = _blanks(followed.supply, weigher)
    item_spec = followed.pairs.element_spec[0]
    spec = get_tensor_spec(blanks) if followed.is_intact else None
    spec = spec or (*item_spec[:2], get_tensor_spec([blank[-1] for blank in blanks]))
    return followed.pairs.map(plain(lambda *x: shaped(in_python(weigher.weighted, x, spec), spec)))


def _from_batches(batches: Served, weigher: Weigher | None) -> Any:
    if deals_out_batches():
        raise ValueError(
            "This distribution gives each process other batches, whose widths differ, so the "
            "processes would wait for each other for ever. Create it with "
            "`auto_shard_dataset=False`, and give `Batches` a `seed`, `num_shards` and this "
            "process's `shard_index`."
        )
    read = batches.__getitem__ if weigher is None else _Weighted(batches, weigher).__getitem__
    if not READS_TF_DATA:
        return _InOrder(batches, read)
    from keras_varlen.data._datasets import dataset_of

    # Keras would take the spec from two batches, and freeze each axis on which they agree.
    if weigher is not None and is_intact(batches):
        items = _blanks(batches._supply, weigher)
    else:
        kinds = {slot.bucket: index for index, slot in enumerate(batches._order.slots)}
        items = list(map(read, kinds.values()))
    spec = get_tensor_spec(tree.lists_to_tuples(items))
    return dataset_of(lambda: ahead(batches, read, range(len(batches))), spec, len(batches))


class _Weighted(keras.utils.PyDataset):
    """A `PyDataset` that passes our batches on, with their weightings."""

    def __init__(self, data: keras.utils.PyDataset, weigher: Weigher) -> None:
        super().__init__(data.workers, data.use_multiprocessing, data.max_queue_size)
        self._data, self._weigher = data, weigher
        self.on_epoch_begin, self.on_epoch_end = data.on_epoch_begin, data.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._data.num_batches

    def __getitem__(self, index: int) -> Any:
        return self._weigher(self._data[index])


class _InOrder(keras.utils.PyDataset):
    """Keras' own workers would serve what they made earlier in place of a pass's last batches."""

    def __init__(self, batches: Served, read: Callable[[int], Any]) -> None:
        super().__init__()
        self._batches, self._read = batches, read
        self._next = -1
        self._items: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        if index != self._next:
            self._items = ahead(self._batches, self._read, range(index, len(self)))
        self._next = index + 1
        return next(self._items)


def ahead(batches: Served, read: Callable[[int], Any], indices: Iterable[int]) -> Iterator[Any]:
    """The batches at these indices, in order, from as many workers as `batches` asks for."""
    if batches.workers <= (0 if batches.use_multiprocessing else 1):
        yield from map(read, indices)
        return
    if batches.use_multiprocessing:
        pool, read = multiprocessing.Pool(batches.workers, _start_worker, (read,)), _work
    else:
        pool = ThreadPool(batches.workers, sharing_masks())
    with pool:
        asked = (pool.apply_async(read, (index,)) for index in indices)
        queue = collections.deque(itertools.islice(asked, max(batches.max_queue_size, 1)))
        while queue:
            queue.extend(itertools.islice(asked, 1))
            yield queue.popleft().get()


def _start_worker(read: Callable[[int], Any]) -> None:
    global _read_in_worker
    _read_in_worker = read


def _work(index: int) -> Any:
    return _read_in_worker(index)


class Epochs(keras.callbacks.Callback):
    """Moves batches to their next order after each pass of `fit`, which may span several epochs."""

    def __init__(self, batches: Served) -> None:
        super().__init__()
        self._batches, self._is_first = batches, True
        self._left = 0  # The epochs that remain of the running pass

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._left:
            at_once = self.model.steps_per_execution
            steps = math.ceil(self.params["steps"] / at_once) * at_once
            self._left = math.ceil(len(self._batches) / steps)
            if self._is_first and epoch and not self._batches._is_chosen:
                self._batches._turn_to(epoch // self._left)
            self._is_first = False
            self._batches.on_epoch_begin()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._left -= 1
        if not self._left:
            self._batches.on_epoch_end()

    def close(self) -> None:
        """An unfinished order is not served again."""
        if self._left:
            self._batches.on_epoch_end()
