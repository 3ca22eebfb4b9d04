"""Tells a `PyDataset` why Keras calls its hooks.

`on_epoch_begin` and `on_epoch_end` take no arguments. Keras calls them around each epoch,
but also around a peek at one batch, before the first epoch, and in the middle of a pass
that `steps_per_epoch` cuts up. Only the callers' frames tell these apart.
"""

import inspect
import math
import traceback
from dataclasses import dataclass
from typing import Any

from keras_varlen._backend import NAME
from keras_varlen._keras.assumptions import relies_on

_METHODS = ("fit", "evaluate", "predict")


@dataclass(frozen=True)
class Feed:
    """A running call of `fit`, `evaluate` or `predict`. A pass reads each batch once."""

    method: str
    epoch: int | None  # None outside the epochs of `fit`
    initial_epoch: int
    iterator: Any  # Keras' `EpochIterator`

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


def find(dataset: Any) -> Feed | None:
    """The call from which Keras is running a hook of `dataset`, or None if a user is."""
    relies_on("epoch")
    relies_on("on_epoch_begin")
    iterator = None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if iterator is None and module == "keras.src.trainers.epoch_iterator":
            iterator = frame.f_locals.get("self")
        elif module.startswith("keras.src.") and frame.f_code.co_name in _METHODS:
            if getattr(getattr(iterator, "data_adapter", None), "py_dataset", None) is not dataset:
                return None
            found = frame.f_locals
            return Feed(
                frame.f_code.co_name, found.get("epoch"), found.get("initial_epoch", 0), iterator
            )
    return None
