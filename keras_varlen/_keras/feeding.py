"""Lets a data set see the call of Keras that reads it, and change how that call reads.

`on_epoch_begin` and `on_epoch_end` take no arguments. Keras calls them around each epoch,
but also around a peek at one batch, before the first epoch, and in the middle of a pass
that `steps_per_epoch` cuts up. Only the caller tells these apart.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops, tree
from keras.src.trainers.data_adapters.data_adapter_utils import get_tensor_spec
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from keras_varlen._backend import NAME
from keras_varlen._keras import callers
from keras_varlen._keras.assumptions import relies_on

__all__ = ["Feed", "before_evaluating", "find", "get_tensor_spec"]


@dataclass(frozen=True)
class Feed:
    """A running call of `fit`, `evaluate` or `predict`. A pass reads each batch once."""

    caller: callers.Caller
    iterator: Any  # Keras' `EpochIterator`

    @property
    def method(self) -> str:
        return self.caller.method

    @property
    def epoch(self) -> int | None:
        """None outside the epochs of `fit`."""
        return self.caller.names.get("epoch")

    @property
    def initial_epoch(self) -> int:
        return self.caller.names.get("initial_epoch", 0)

    @property
    def step(self) -> str:
        """The method that gets the batches of a new iterator. One made in an epoch validates."""
        if self.method == "fit" and self.epoch is None:
            return "train_step"
        return "predict_step" if self.method == "predict" else "test_step"

    @property
    def is_between_passes(self) -> bool:
        return self.iterator._current_iterator is None or self.iterator._steps_seen == 0

    @property
    def is_in_epoch(self) -> bool:
        """False also when Keras ends an epoch a second time, having run out of batches."""
        return self.epoch is not None and self.iterator.data_adapter._within_epoch

    @property
    def epochs_per_pass(self) -> int:
        batches, at_once = self.iterator.data_adapter.num_batches, self.iterator.steps_per_execution
        steps = math.ceil((self.iterator.steps_per_epoch or batches) / at_once) * at_once
        return math.ceil(batches / steps)

    @property
    def is_dealt_out(self) -> bool:
        """Whether Keras gives each process of a distribution other batches of the data set."""
        return getattr(self.iterator.data_adapter, "_num_data_shards", 1) > 1

    def reads(self, dataset: Any) -> bool:
        """Whether the iterator has this very data set, and not yet one that stands for it."""
        return self.iterator.data_adapter.py_dataset is dataset

    def read_instead(self, dataset: Any, signature: Callable[[], Any] | None = None) -> None:
        """Swaps the data set of a new iterator. TensorFlow needs a `PyDataset`'s `signature`.

        Keras would take that from two batches, and freeze each axis on which they agree.
        """
        adapter = self.iterator.data_adapter
        if signature is None:
            adapter._dataset = dataset
            return
        relies_on("_output_signature")
        adapter.py_dataset = dataset
        adapter._output_signature = signature() if NAME == "tensorflow" else None
        if adapter.enqueuer is not None:
            adapter.enqueuer.py_dataset = dataset

    def join_predictions(self, join: Callable[[list[np.ndarray]], np.ndarray]) -> bool:
        """Puts `join(its batches)` in place of each output that `predict` has collected, if any."""
        if (collected := self.caller.names.get("outputs")) is None:
            return False

        def replace(batches: list[Any]) -> None:
            joined = join(list(map(ops.convert_to_numpy, batches)))
            batches[:] = [ops.convert_to_tensor(joined) if NAME == "tensorflow" else joined]

        tree.map_structure_up_to(self.caller.names["batch_outputs"], replace, collected)
        return True

    def stop_autotuning(self) -> None:
        """Turns off the autotuner of the `tf.data` pipeline that Keras reads the data set through.

        It has nothing to tune there. It sleeps for ever longer periods, and closing an iterator
        waits for it to wake, which can take as long as the epoch did.
        """
        if NAME != "tensorflow" or hasattr(self.iterator, "_varlen_is_untuned"):
            return
        import tensorflow as tf

        relies_on("_distributed_dataset")
        options = tf.data.Options()
        options.autotune.enabled = False
        dataset = self.iterator.data_adapter.get_tf_dataset().with_options(options)
        strategy = self.iterator._distribute_strategy
        self.iterator._distributed_dataset = strategy.experimental_distribute_dataset(dataset)
        self.iterator._varlen_is_untuned = True

    def start_pass(self, keep_order: bool) -> None:
        """Makes Keras read each batch once, and with `keep_order` by ascending index."""
        adapter = self.iterator.data_adapter
        adapter.shuffle = adapter.shuffle and not keep_order
        if (workers := adapter.enqueuer) is None:
            return
        # Keras would serve what its workers made earlier in place of this pass's last batches.
        workers.stop()
        workers.shuffle = adapter.shuffle
        for stale in (workers.ready_queue, workers.future_queue):
            while not stale.empty():
                stale.get()
        if self.method == "fit" and self.epochs_per_pass > 1:
            adapter.enqueuer = None  # The workers would start the pass anew in each epoch.


@functools.cache
def before_evaluating(check: Callable[[list[Any]], None]) -> None:
    """From now on, shows `check` each `tf.data.Dataset` that Keras evaluates, then its sources."""
    start = TFDatasetAdapter.__init__

    @functools.wraps(start)
    def checked(adapter: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        if callers.is_evaluating():
            found = [dataset]
            for each in found:
                found += each._inputs() if hasattr(each, "_inputs") else []
            check(found)
        start(adapter, dataset, *args, **kwargs)

    TFDatasetAdapter.__init__ = checked


def find(dataset: Any) -> Feed | None:
    """The call for which Keras is asking `dataset` something, or None if a user is."""
    if (found := callers.reading()) is None:
        return None
    adapter = found[1].data_adapter
    read = getattr(adapter, "py_dataset", getattr(adapter, "_dataset", None))
    return (
        Feed(*found)
        if any(each is dataset for each in (read, getattr(read, "_of", None)))
        else None
    )
