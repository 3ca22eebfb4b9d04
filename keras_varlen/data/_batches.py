"""Batches from sequences in memory, or from a source that is read batch by batch."""

import copy
import functools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._keras import callers, feeding, hub
from keras_varlen.data import _datasets, _model, _table
from keras_varlen.data._epochs import Epochs
from keras_varlen.data._fed import Fed
from keras_varlen.data._layout import Parts
from keras_varlen.data._options import Options
from keras_varlen.data._plan import Batching
from keras_varlen.data._schedule import Order, Schedule, Slot
from keras_varlen.data._source import InMemory, Source, Transform
from keras_varlen.data._weighing import MEASURED, Arrays, Weighing, for_feed

_NUMPY = Arrays(lambda x: np.sum(x, dtype="float32"), lambda x: np.asarray(x, "float32"))


class Batches(Epochs):
    """Batches of `((x, valid_length), y, sample_weight)`, in a few fixed shapes.

    Sequences of similar length share a bucket, and the buckets have the widths that
    pad least. An epoch holds each example once. The rows that a bucket has left over
    move up to a wider one, so at most one batch is short, but an outlier gets a batch of its
    own. The weights make each row or step count once in an epoch, however large its batch is.
    Without targets, an item is `((x, valid_length),)`.

    Args:
        sequences: Sequences in any form that `kv.pad` takes, except a tuple: several
            inputs come in dicts and tuples. An input that has one shape throughout,
            beside one that varies, is a value for each example.
        targets: A target for each example or for each step, nested likewise. Padded
            labels have weight zero.
        batch_size: The number of rows in a batch, or with `max_tokens` the most. It is 32 if
            neither is given.
        max_tokens: The limit on rows times width, so that short rows form large batches.
        max_shapes: The limit on buckets. XLA compiles once for each, and for a short batch.
        shuffle: Whether each epoch has new batches, in a new order.
        seed: Decides the order of all epochs. By default it is drawn from the seed
            that `keras.utils.set_random_seed` sets.
        fill: With True, leftover rows stay in their bucket, and empty rows of weight zero
            fill their batch. With False they stay too, in a short batch for each bucket.
        padding_value: What pads the inputs, or a nest of such. By default 0 or `""`.
        sample_weight: A weight for each example or each step, or a nest like `targets`.
        per_step: Whether the loss has a value at each step of the targets, or a nest of
            such. By default it does if the targets are as long as the sequences. With two
            levels of input, `"outer"` and `"inner"` say which steps are meant.
        shared_lengths: With False, each input has its own lengths and widths, as a
            source and its translation do, and `valid_length` is nested like `x`.
        num_shards: The replicas or workers that share each batch. Sizes count the rows
            of all of them, and are multiples of this.
        shard_index: Keep only this worker's rows of each batch.
        axes: What each input is: a label such as `"t"` for a sequence, a pair of labels
            for two levels, or None for a value for each row. Inputs with the same label
            share their lengths. It is a dict by name, or a tuple in the inputs' order.
        class_weight: A dict from classes to weights, or a nest of such like `targets`.
            Labels are integers or one-hot. It multiplies `sample_weight`.
        with_lengths: With False, items are `(x, y, sample_weight)`, for a model that
            tells padding by its value, as with `mask_zero`.
        target_padding_value: What pads the targets, or a nest of such. By default 0. Use -1
            for labels of their own length among which 0 is a class, as in some CTC models.
        model: The model that the batches are for. They are then laid out as it and its compiled
            loss take them: with lengths or without, on which side and with which values they
            are padded, and with any fixed width or number of rows.
        lengths: The length of each sequence. `sequences` and `targets` then need only `__len__`
            and `__getitem__`, and are read batch by batch. Without `targets`, an item of
            `sequences` may be `(x, y)` or `(x, y, sample_weight)`.
        transform: A function `(row, rng)` that returns a changed item of `sequences`, which may
            be shorter. Its NumPy generator depends on `seed`, the epoch and the example.
        **kwargs: Those of `keras.utils.PyDataset`, such as `workers`.

    Examples:
        >>> batches = kv.data.Batches([[1], [2, 3], [4] * 9], [0, 1, 0], batch_size=2, max_shapes=2)
        >>> batches.shapes, round(batches.padding_share, 2)
        ([(2, 2), (1, 9)], 0.08)
    """

    def __init__(
        self,
        sequences: Any,
        targets: Any = None,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        max_shapes: int = 4,
        shuffle: bool = True,
        seed: int | None = None,
        fill: bool | None = None,
        padding_value: Any = None,
        sample_weight: Any = None,
        per_step: Any = None,
        shared_lengths: bool = True,
        num_shards: int = 1,
        shard_index: int | None = None,
        axes: Any = None,
        class_weight: Any = None,
        with_lengths: bool = True,
        target_padding_value: Any = None,
        model: keras.Model | None = None,
        lengths: Any = None,
        transform: Transform | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        hub.let_tasks_take(Batches)
        batching = Batching(batch_size, max_tokens, max_shapes, num_shards, shard_index, fill)
        batching.check_seed(shuffle or transform is not None, seed)
        self._shuffle, self._may_shorten = shuffle, transform is not None
        self._seed = random.getrandbits(63) if seed is None else seed
        data = sequences, targets, sample_weight
        options = Options(
            padding_value,
            per_step,
            shared_lengths,
            axes,
            class_weight,
            with_lengths,
            target_padding_value,
        )
        if lengths is None and transform is None:
            self._source = InMemory(_table.read(*data, options, model))
        else:
            self._source = Source(data, lengths, transform, self._seed, options, model)
        layout = self._layout = self._source.table.layout
        self._batching = batching.with_rows(layout.options.rows)
        unknown = np.ones_like(next(iter(self._source.lengths.values())))
        longest = np.stack(
            [self._source.lengths.get(axis, unknown) for axis in layout.axes], axis=1
        )
        self._plan = self._batching.plan(longest, unknown, layout.outer, layout.fixed)
        self._schedule = Schedule(self._plan, self._batching, self._seed if shuffle else None)
        self._arrange(0)
        if model is not None:
            _model.check(model, layout, self._batching.shapes(self._plan))
        self._typical: dict[Any, list[float]] = {}
        self._weighing = Weighing.of(layout, model, "scaled", self._batching.has_empty_rows)
        self._is_view = False

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The `(rows, width)` that the first input has in the batches, narrowest first."""
        found = {(width, rows) for rows, width, *_ in self._batching.shapes(self._plan)}
        return [(rows, width) for width, rows in sorted(found)]

    @property
    def padding_share(self) -> float | None:
        """The share of the inputs' steps that are padding, with empty rows, on all shards.

        It is None if the `lengths` leave that open, and does not follow a `transform`.
        """
        if not set(self._layout.sequences) <= set(self._source.steps):
            return None
        steps = sum(self._source.steps[name] for name in self._layout.sequences)
        areas = self._layout.areas(self._plan.widths)
        return self._batching.padding_share(self._plan, steps, areas)

    def indices(self, index: int) -> np.ndarray:
        """The examples in the rows of batch `index`. Any empty rows follow them."""
        slot = self._order.slots[index]
        return self._order.examples[slot.start : slot.stop][self._batching.own_rows()].copy()

    def to_dataset(self) -> Any:
        """The same batches as a `tf.data.Dataset`. Each whole pass moves it to the next epoch."""
        import tensorflow as tf

        epoch = self._order.epoch

        def dataset(weighing: Weighing | None) -> Any:
            def items() -> Iterator[Any]:
                nonlocal epoch
                order = self._schedule.order(epoch)
                for index in range(len(self)):
                    item = self._item(weighing or self._for_reader(), index, order)
                    epoch = order.epoch + (index == len(self) - 1)
                    yield item

            spec = self._spec(weighing or self._weighing)
            found = tf.data.Dataset.from_generator(items, output_signature=spec)
            return found.apply(tf.data.experimental.assert_cardinality(len(self)))

        return _datasets.followed(
            dataset(None), lambda feed, intact: dataset(self._weighing_for(feed, intact))
        )

    def __len__(self) -> int:
        return len(self._schedule.slots)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self._item(self._weighing if self._is_view else self._for_reader(), index)

    def _for_reader(self) -> Weighing:
        """The weighing for code that hands the batches on, of which Keras tells nothing."""
        is_plain = callers.evaluates_through_wrapper(self)
        return replace(self._weighing, use="plain") if is_plain else self._weighing

    @property
    def num_batches(self) -> int:
        """The number of batches in an epoch."""
        # This is the first thing that Keras asks, and so the time to look at its model.
        if (feed := feeding.find(self)) is not None and feed.reads(self):
            self._stand_in(feed)
        return len(self)

    def _stand_in(self, feed: feeding.Feed) -> None:
        """Gives a call of Keras a view of these batches, weighed for its model and its purpose."""
        is_intact = type(self).__getitem__ is Batches.__getitem__  # A subclass may change them.
        view = copy.copy(self)
        view._weighing, view._is_view = self._weighing_for(feed, is_intact), True
        item = functools.partial(self._item_of, view)  # Workers in processes may pickle it.

        def spec() -> Any:
            if is_intact:
                return self._spec(view._weighing)
            kinds = {slot.bucket: index for index, slot in enumerate(self._order.slots)}
            return feeding.get_tensor_spec(list(map(item, kinds.values())))

        fed = Fed(self, item, self._layout.side(self._layout.sequences[0]))
        if feed.method == "predict":
            rows = [len(range(slot.rows)[self._batching.own_rows()]) for slot in self._order.slots]
            fed.expect_predictions(rows, feed.iterator.steps_per_epoch)
        feed.read_instead(fed, spec)
        if isinstance(held := feed.caller.names.get("validation_data"), Batches):
            _model.check_feed(feed, held._layout, held._batching.shapes(held._plan))

    def _item_of(self, view: "Batches", index: int) -> Any:
        view._order, view._waiting_thread = self._order, self._waiting_thread
        return view[index]

    def _weighing_for(self, feed: feeding.Feed, is_intact: bool) -> Weighing:
        model, use = for_feed(feed, self._layout, self._batching.shapes(self._plan), is_intact)
        weighing = Weighing.of(self._layout, model, use, self._batching.has_empty_rows)
        self._typical_counts(weighing)  # Before any workers start, each of which would count
        return weighing

    def _item(self, weighing: Weighing, index: int, order: Order | None = None) -> tuple[Any, ...]:
        self._tune_heap()
        order = order or self._order
        parts = self._parts(order.slots[index], order)
        item = weighing.item(parts, self._typical_counts(weighing), _NUMPY)
        if self._batching.shard_index is None:
            return item
        return tree.map_structure(lambda x: x[self._batching.own_rows()], item)

    def _parts(self, slot: Slot, order: Order) -> Parts:
        """A batch with the rows of all shards, which must agree on its widths and its counts."""
        table, places = self._source.chosen(order.examples[slot.start : slot.stop], order.epoch)
        widths = self._plan.widths[slot.bucket].tolist()
        for index in self._free_axes():
            name, level = axis = self._layout.axes[index]
            own = 2 ** max(int(table.columns[name].longest(level).max() - 1).bit_length(), 2)
            widths[index] = min(own, widths[index]) if axis in self._source.lengths else own
        return table.parts(places, widths, slot.rows)

    def _free_axes(self) -> list[int]:
        """Those that get a power of two in each batch, as their lengths show only when it is read.

        Labels for the steps of a strided output must keep their proportion to the input.
        """
        layout = self._layout
        shrinks = self._may_shorten and not any(layout.modes.values())
        axes = (
            (index, axis) for index, axis in enumerate(layout.axes) if index not in layout.fixed
        )
        return [index for index, axis in axes if shrinks or axis not in self._source.lengths]

    def _typical_counts(self, weighing: Weighing) -> list[float]:
        if weighing.use == "plain" or not weighing.means:
            return []
        if weighing.means not in self._typical:
            steps = {} if self._may_shorten else self._source.steps
            found = weighing.typical(len(self._plan.buckets), steps, len(self))
            if found is None:
                chosen = np.unique(np.linspace(0, len(self) - 1, MEASURED).round().astype(int))
                order = self._schedule.order(0)
                counts = [
                    weighing.counts(self._parts(self._schedule.slots[i], order), _NUMPY)
                    for i in chosen
                ]
                found = np.mean(counts, axis=0).tolist()
            self._typical[weighing.means] = list(np.array(found, "float32"))
        return self._typical[weighing.means]

    def _spec(self, weighing: Weighing) -> Any:
        """TensorFlow's description of an item, from two empty ones that differ where any do."""
        widths = self._plan.widths
        varies = (widths != widths[0]).any(axis=0)
        varies[self._free_axes()] = True
        sizes = [np.where(varies, size, widths[0]).tolist() for size in (1, 2)]
        parts = (
            self._source.table.parts(np.arange(0), own, rows) for rows, own in enumerate(sizes, 1)
        )
        ones = np.ones(len(weighing.means) + 1, "float32")
        return feeding.get_tensor_spec([weighing.item(each, list(ones), _NUMPY) for each in parts])

    def _arrange(self, epoch: int) -> None:
        self._order = self._schedule.order(epoch)  # One assignment, since threads read it
