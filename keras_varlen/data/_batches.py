"""Batches from sequences in memory, or from a source that is read batch by batch."""

import copy
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_varlen._core.values import check_count
from keras_varlen.data import _cost, _padded
from keras_varlen.data._plan import Batching, Slot
from keras_varlen.data._source import Source, Transform
from keras_varlen.data._supply import MEASURED, Supply
from keras_varlen.data._table import ColumnOptions, Parts


class Order(NamedTuple):
    epoch: int
    slots: list[Slot]
    examples: np.ndarray  # A slot has those from its `start` to its `stop`.


class Served(keras.utils.PyDataset):
    """The batches of a supply, in an order for each epoch."""

    _supply: Supply
    _is_lazy = False  # Whether making a batch runs the user's code

    def __init__(self, shuffle: bool, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_count("seed", seed, 0)
        self._shuffle, self._seed = shuffle, random.getrandbits(63) if seed is None else seed

    @property
    def padding_share(self) -> float | None:
        """The share of the inputs' steps that are padding, with empty rows, on all shards.

        It is None if the `lengths` leave that open, and does not follow a `transform`.
        """
        return self._supply.padding_share

    def on_epoch_end(self) -> None:
        """Moves on to the next epoch. `fit` calls this."""
        self._turn_to(self._order.epoch + 1)

    def __len__(self) -> int:
        return len(self._supply.plan.slots)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        order = self._order
        return self._supply.item(self._parts(order.slots[index], order))

    def _turn_to(self, epoch: int, is_chosen: bool = False) -> None:
        """An epoch that `is_chosen` overrides `initial_epoch`."""
        self._order = self._order_of(epoch)  # One assignment, since threads read it
        self._is_chosen = is_chosen

    def _order_of(self, epoch: int) -> Order:
        rng = np.random.default_rng([self._seed, epoch]) if self._shuffle else None
        return Order(epoch, *self._dealt(rng))

    def _dealt(self, rng: np.random.Generator | None) -> tuple[list[Slot], np.ndarray]:
        raise NotImplementedError

    def _parts(self, slot: Slot, order: Order) -> Parts:
        raise NotImplementedError

    def _sample(self) -> Iterator[Parts]:
        count = min(len(self), MEASURED) if self._is_lazy else len(self)
        chosen, order = np.linspace(0, len(self) - 1, count).round().astype(int), self._order_of(0)
        return (self._parts(self._supply.plan.slots[index], order) for index in chosen)


class Batches(Served):
    """Batches of `((x, valid_length), y, sample_weight)`, in a few fixed shapes.

    Sequences of similar length share a bucket, and the buckets have the widths that
    pad least. An epoch holds each example once. The rows that a bucket has left over
    move up to a wider one, so at most one batch is short, but an outlier gets a batch of its
    own. The weights make each row or step count once in an epoch, however large its batch is.
    Without targets, an item is `((x, valid_length),)`.

    Args:
        sequences: Sequences in any form that `kv.pad` takes, except a tuple: several
            inputs come in dicts and tuples. An input that has one shape throughout,
            beside one that varies, is a value for each example. A padded array loses the padding
            that the model, `padding_value` or `lengths` shows.
        targets: A target for each example or for each step, nested likewise. Padded
            labels have weight zero.
        batch_size: The number of rows in a batch, or with `max_tokens` the most. It is 32 if
            neither is given.
        max_tokens: The limit on rows times width, so that short rows form large batches.
        max_shapes: The limit on buckets. By default it is 4, or fewer where XLA compiles each
            shape and that takes longer than the padding which it saves.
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
            `sequences` may be `(x, y)` or `(x, y, sample_weight)`. Beside a padded array, they
            say where its rows end.
        transform: A function `(row, rng)` that returns a changed item of `sequences`, which may
            be shorter. Its NumPy generator depends on `seed`, the epoch and the example.
        max_length: Cuts longer rows at their end, with their labels and weights.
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
        max_shapes: int | None = None,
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
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(shuffle, seed, **kwargs)
        batching = Batching(batch_size, max_tokens, max_shapes, num_shards, shard_index, fill)
        batching.check_seed(shuffle or transform is not None, seed)
        check_count("max_length", max_length, 1)
        given = padding_value, per_step, shared_lengths, axes, with_lengths, target_padding_value
        options = ColumnOptions(*given, batch_size)
        data = _padded.unpadded((sequences, targets, sample_weight), lengths, options, model)
        self._source = Source(data, lengths, transform, self._seed, max_length, options, model)
        self._is_lazy, table = self._source.is_lazy, self._source.table
        if model is not None:
            _padded.refuse_padded_labels(table, model)
        batching = _cost.for_model(batching, table, model)
        self._arrange(np.arange(len(self._source)), batching, model, class_weight)

    def _arrange(
        self, examples: np.ndarray, batching: Batching, model: keras.Model | None, class_weight: Any
    ) -> None:
        """Plans the batches of these examples."""
        source, table, ones = self._source, self._source.table, np.ones_like(examples)
        longest, steps = source.lengths(examples)
        lengths = np.stack([longest.get(axis, ones) for axis in table.axes], axis=1)
        plan = batching.plan(lengths, ones, table.outer, table.fixed)
        # Labels for the steps of a strided output must keep their proportion to the input.
        shrinks = source.is_transformed and not any(x.per_step for x in table.fields.values())
        axes = ((i, axis in longest) for i, axis in enumerate(table.axes) if i not in table.fixed)
        free = {index: is_known for index, is_known in axes if shrinks or not is_known}
        self._examples = examples
        self._supply = Supply(
            table, plan, steps, self._sample, model, class_weight, free, source.is_transformed
        )
        self._turn_to(0)
        if class_weight is not None and not self._is_lazy:
            next(self._sample())  # Labels that are no classes raise now.

    def _split(self, count: int, batch_size: int | None, model: keras.Model) -> "Batches":
        """Keeps the first examples, and returns the batches of the others, for validation."""
        held, batching = copy.copy(self), self._supply.plan.batching
        held._shuffle, sized = (
            False,
            replace(batching, batch_size=batch_size or batching.batch_size),
        )
        held._arrange(self._examples[count:], sized, model, None)
        self._arrange(self._examples[:count], batching, model, self._supply.class_weight)
        return held

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The `(rows, width)` that the first input has in the batches, narrowest first."""
        found = {(width, rows) for rows, width, *_ in self._supply.plan.shapes}
        return [(rows, width) for width, rows in sorted(found)]

    def indices(self, index: int) -> np.ndarray:
        """The examples in the rows of batch `index`. Any empty rows follow them."""
        _, slots, examples = self._order
        return examples[slots[index].start : slots[index].stop][self._supply.plan.batching.own_rows]

    def set_epoch(self, epoch: int) -> None:
        """Takes the order of that epoch, counted from 0. The next `fit` starts with it."""
        self._turn_to(epoch, is_chosen=True)

    def to_dataset(self) -> Any:
        """The same batches as a `tf.data.Dataset`. Each whole pass moves it to the next epoch."""
        from keras_varlen.data._datasets import batches_of

        epoch = self._order.epoch

        def one_pass() -> Iterator[Parts]:
            nonlocal epoch
            order = self._order_of(epoch)
            for count, slot in enumerate(order.slots, 1):
                epoch = order.epoch + (count == len(self))
                yield self._parts(slot, order)

        return batches_of(self._supply, one_pass)

    def _dealt(self, rng: np.random.Generator | None) -> tuple[list[Slot], np.ndarray]:
        slots, places = self._supply.plan.order(rng)
        return slots, self._examples[places]

    def _parts(self, slot: Slot, order: Order) -> Parts:
        examples = order.examples[slot.start : slot.stop].tolist()
        return self._supply.parts(self._source.entries(examples, order.epoch), slot)

    def _by_example(self, batches: Sequence[np.ndarray]) -> list[np.ndarray]:
        """An output of the first batches, as its rows in the order of their examples."""
        rows = {
            i: y[at, ...] for n, y in enumerate(batches) for at, i in enumerate(self.indices(n))
        }
        return [rows[example] for example in sorted(rows)]
