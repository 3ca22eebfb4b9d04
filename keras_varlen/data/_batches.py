"""Batches from sequences that are in memory."""

import itertools
import random
from typing import Any, NamedTuple

import numpy as np

from keras_varlen._backend import native
from keras_varlen.data import _table
from keras_varlen.data._epochs import Epochs
from keras_varlen.data._plan import Batching


class _Slot(NamedTuple):
    """The place of a batch in every epoch. Only the examples in it change."""

    bucket: int
    start: int
    stop: int
    rows: int


class Batches(Epochs):
    """Batches of `((x, valid_length), y, sample_weight)`, in a few fixed shapes.

    Sequences of similar length share a bucket, and the buckets have the widths that
    pad least. An epoch holds each example once. The rows that a bucket has left over
    move up to a wider one, so at most one batch is short. Without targets, an item is
    `((x, valid_length),)`.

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._batching = Batching(batch_size, max_tokens, max_shapes, num_shards, shard_index, fill)
        self._batching.check_seed(shuffle, seed)
        self._shuffle = shuffle
        self._seed = random.getrandbits(63) if seed is None else seed
        self._columns, self._formats, self._layout = _table.read(
            sequences,
            targets,
            sample_weight,
            padding_value=padding_value,
            per_step=per_step,
            shared_lengths=shared_lengths,
            axes=axes,
            class_weight=class_weight,
            with_lengths=with_lengths,
            target_padding_value=target_padding_value,
        )
        longest = [self._columns[name].longest(level) for name, level in self._layout.axes]
        lengths = np.stack(longest, axis=1)
        keys = self._layout.keys(lengths)
        self._plan = self._batching.plan(keys, lengths, np.ones(len(keys)))
        self._buckets = np.searchsorted(self._plan.boundaries, keys)
        self._slots, self._places = self._cut_into_slots()
        self._unlike = self._choose_unlike_pair()
        self._arrange(0)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The `(rows, width)` that the first input has in the batches, narrowest first."""
        own = self._batching.own_rows()
        found = {
            (int(self._plan.widths[s.bucket, 0]), len(range(s.rows)[own])) for s in self._slots
        }
        return [(rows, width) for width, rows in sorted(found)]

    @property
    def padding_share(self) -> float:
        """The share of the inputs' steps that are padding, with empty rows, on all shards."""
        steps = sum(self._columns[name].steps for name in self._layout.sequences)
        areas = self._layout.areas(self._plan.widths)
        return self._batching.padding_share(self._plan, steps, areas)

    def indices(self, index: int) -> np.ndarray:
        """The examples in the rows of batch `index`. Any empty rows follow them."""
        return self._locate(index)[1].copy()

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        self._tune_heap()
        slot, examples = self._locate(index)
        rows = len(range(slot.rows)[self._batching.own_rows()])
        widths = self._layout.by_column(self._plan.widths[slot.bucket].tolist())
        padded, lengths = {}, {}
        for name, column in self._columns.items():
            x, lengths[name] = column.take(examples, widths[name], rows=rows, **self._formats[name])
            padded[name] = native.from_strings(x) if column.is_text else x
        real = (np.arange(rows) < len(examples)).astype("float32")

        def step_weights(name: str, level: int) -> np.ndarray:
            steps = np.arange(widths[name][level])
            return (steps < lengths[name][level][..., None]).astype("float32")

        return self._layout.batch(
            padded, lengths, step_weights, real, slot.rows / (slot.stop - slot.start)
        )

    def _arrange(self, epoch: int) -> None:
        examples, order = np.arange(len(self._buckets)), np.arange(len(self._slots))
        if self._shuffle:
            rng = np.random.default_rng([self._seed, epoch])
            examples, order = rng.permutation(examples), rng.permutation(order)
        slots = [self._slots[i] for i in order]
        for place, shape in enumerate(self._unlike):
            found = next(i for i, s in enumerate(slots) if self._kind(s) == shape)
            slots.insert(place, slots.pop(found))
        by_bucket = examples[np.argsort(self._buckets[examples], kind="stable")]
        self._order = slots, by_bucket[self._places]  # One assignment, since threads read it

    def _cut_into_slots(self) -> tuple[list[_Slot], np.ndarray]:
        """The slots, and for each of their rows its place among the examples sorted by bucket."""
        plan, batching = self._plan, self._batching
        left, taken = batching.leftovers(plan)
        own = np.split(np.arange(len(self._buckets)), plan.counts.cumsum()[:-1])
        staying = plan.counts - left
        queue = np.concatenate([rows[count:] for rows, count in zip(own, staying, strict=True)])
        slots, places, first = [], [], 0
        for bucket, moved in enumerate(np.split(queue, taken.cumsum()[:-1])):
            places += [own[bucket][: staying[bucket]], moved]
            size, end = int(plan.sizes[bucket]), first + int(staying[bucket]) + len(moved)
            for start in range(first, end, size):
                stop = min(start + size, end)
                rows = size if batching.fill else batching.whole_shards(stop - start)
                slots.append(_Slot(bucket, start, stop, rows))
            first = end
        return slots, np.concatenate(places)

    def _locate(self, index: int) -> tuple[_Slot, np.ndarray]:
        slots, examples = self._order
        slot = slots[index]
        return slot, examples[slot.start : slot.stop][self._batching.own_rows()]

    def _kind(self, slot: _Slot) -> tuple[int, int]:
        """Its bucket and rows. By default only real rows count, so shards keep the order."""
        return slot.bucket, slot.stop - slot.start if self._batching.fill is None else slot.rows

    def _choose_unlike_pair(self) -> tuple[tuple[int, int], ...]:
        """The `(bucket, rows)` of two batches that differ in every axis that varies.

        Keras takes its signature from items 0 and 1, and freezes the axes that are
        equal in them. So these two lead each epoch.
        """
        widths = self._plan.widths

        def unlikeness(pair: Any) -> tuple[int, ...]:
            (a, a_rows), (b, b_rows) = pair
            axes = np.sum(widths[a] != widths[b])
            if self._batching.fill is None:  # These widths ascend, so some pair shows them all.
                return axes, a_rows != b_rows
            return a != b, a_rows != b_rows, axes

        kinds = sorted(set(map(self._kind, self._slots)))
        pair = max(itertools.combinations(kinds, 2), key=unlikeness, default=())
        if pair and self._batching.fill is not None:
            # With unrelated lengths no pair may suffice. The column then gets one width.
            frozen = widths[pair[0][0]] == widths[pair[1][0]]
            widths[:] = np.where(frozen, widths.max(axis=0), widths)
        return pair
