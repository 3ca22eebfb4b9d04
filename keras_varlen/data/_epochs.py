"""Follows Keras through its epochs, for a data set whose order depends on a number."""

import threading

import keras

from keras_varlen._backend import heap
from keras_varlen._keras import feeding


class Epochs(keras.utils.PyDataset):
    """Moves to the next order after each pass of `fit`, and at no other call from Keras."""

    _shuffle: bool
    _epoch = 0
    _is_chosen = False  # Whether the user has set this epoch, which overrides `initial_epoch`
    _is_used = False  # Whether `fit` has trained on this order
    _waiting_thread: int | None = None  # The thread that TensorFlow is feeding, if any

    def set_epoch(self, epoch: int) -> None:
        """Takes the order of that epoch, counted from 0. The next `fit` starts with it."""
        self._arrange(epoch)
        self._epoch, self._is_chosen, self._is_used = epoch, True, False

    def on_epoch_begin(self) -> None:
        """Starts a pass. `fit` calls this, and a loop of your own need not."""
        if (feed := feeding.find(self)) is None:
            return
        if feed.is_dealt_out:
            raise ValueError(
                "This distribution gives each process other batches, whose widths differ, so the "
                "processes would wait for each other for ever. Create it with "
                "`auto_shard_dataset=False`, and give `Batches` a `seed`, `num_shards` and this "
                "process's `shard_index`."
            )
        feed.stop_autotuning()
        if feed.method != "predict" and heap.may_tune():
            self._waiting_thread = threading.get_ident()
        if feed.is_between_passes:
            feed.start_pass(keep_order=self._shuffle)
        if feed.epoch is not None:
            if feed.epoch == feed.initial_epoch > 0 and not self._is_chosen:
                self.set_epoch(feed.epoch // feed.epochs_per_pass)
            self._is_chosen, self._is_used = False, True

    def on_epoch_end(self) -> None:
        """Moves on to the next epoch. `fit` calls this."""
        self._waiting_thread = None
        feed = feeding.find(self)
        # A used order outside an epoch is one that an earlier `fit` left unfinished.
        if feed is None or (
            feed.method == "fit" and feed.is_between_passes and (feed.is_in_epoch or self._is_used)
        ):
            self.set_epoch(self._epoch + 1)
            self._is_chosen = False

    def _arrange(self, epoch: int) -> None:
        raise NotImplementedError

    def _tune_heap(self) -> None:
        """Runs for each batch, since TensorFlow changes the heap after `on_epoch_begin`."""
        # TensorFlow reads on threads of its own. The waiting one is a callback's or the user's.
        if self._waiting_thread not in (None, threading.get_ident()):
            heap.keep_freed_memory()
