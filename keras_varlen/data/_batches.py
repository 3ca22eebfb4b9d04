"""Batches from sequences that are in memory."""

import itertools
import random
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_varlen._backend import heap
from keras_varlen.data import _table
from keras_varlen.data._plan import Batching, bucket_key


class _Slot(NamedTuple):
    """The place of a batch in every epoch. Only the examples in it change."""

    bucket: int
    start: int
    stop: int
    rows: int


class Batches(keras.utils.PyDataset):
    """Batches of `((x, valid_length), y, sample_weight)`, in a few fixed shapes.

    Sequences of similar length share a bucket, and the buckets have the widths that
    pad least. An epoch holds each example once. A bucket's last batch is filled with
    empty rows, and the weights make a mean loss and its gradient equal to those of
    the batch without them. Without targets, an item is `((x, valid_length),)`.

    Args:
        sequences: Sequences in any form that `kv.pad` takes, except a tuple: several
            inputs come in dicts and tuples. An input that has one shape throughout,
            beside one that varies, is a value for each example.
        targets: A target for each example or for each step, nested likewise. Padded
            labels are zero, and have weight zero.
        batch_size: The rows of a batch. With `max_tokens`, their limit. With neither, 32.
        max_tokens: The limit on rows times width, so that short rows form large batches.
        max_shapes: The limit on buckets. XLA compiles once for each.
        shuffle: Whether each epoch has new batches, in a new order.
        seed: Decides the order of all epochs. By default it is drawn from the seed
            that `keras.utils.set_random_seed` sets.
        fill: With False, last batches are smaller instead, which adds shapes.
        padding_value: What pads the inputs, or a nest of such. By default 0 or `""`.
        sample_weight: A weight for each example or each step, or a nest like `targets`.
        per_step: Whether the loss has a value at each step of the targets, or a nest of
            such. By default it has if the targets are as long as the sequences.
        shared_lengths: With False, each input has its own lengths and widths, as a
            source and its translation do, and `valid_length` is nested like `x`.
        num_shards: The replicas or workers that share each batch. Sizes count the rows
            of all of them, and are multiples of this.
        shard_index: Keep only this worker's rows of each batch.
        **kwargs: Those of `keras.utils.PyDataset`, such as `workers`.

    Examples:
        >>> batches = kv.data.Batches([[1], [2, 3], [4] * 9], [0, 1, 0], batch_size=2, max_shapes=2)
        >>> batches.shapes, round(batches.padding_share, 2)
        ([(2, 2), (2, 9)], 0.45)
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
        fill: bool = True,
        padding_value: Any = None,
        sample_weight: Any = None,
        per_step: Any = None,
        shared_lengths: bool = True,
        num_shards: int = 1,
        shard_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._batching = Batching(batch_size, max_tokens, max_shapes, num_shards, shard_index)
        self._batching.check_seed(shuffle, seed)
        self._shuffle = shuffle
        self._seed = random.getrandbits(63) if seed is None else seed
        self._columns, self._layout = _table.read(
            sequences,
            targets,
            sample_weight,
            padding_value=padding_value,
            per_step=per_step,
            shared_lengths=shared_lengths,
        )
        lengths = np.stack([self._columns[name].lengths for name in self._layout.timed], axis=1)
        plan = self._batching.plan(lengths, np.ones(len(lengths)))
        self._plan, self._fill = plan, fill
        self._buckets = np.searchsorted(plan.boundaries, bucket_key(lengths))
        self._slots = []
        ends = np.bincount(self._buckets).cumsum().tolist()
        for bucket, (first, end) in enumerate(itertools.pairwise([0, *ends])):
            size = int(plan.sizes[bucket])
            for start in range(first, end, size):
                stop = min(start + size, end)
                rows = size if fill else self._batching.whole_shards(stop - start)
                self._slots.append(_Slot(bucket, start, stop, rows))
        self._unlike = self._choose_unlike_pair()
        self.set_epoch(0)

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
        names = self._layout.sequences
        steps = sum(int(self._columns[name].lengths.sum()) for name in names)
        return self._batching.padding_share(self._plan, steps, len(names), self._fill)

    def indices(self, index: int) -> np.ndarray:
        """The examples in the rows of batch `index`. Empty rows follow them."""
        return self._locate(index)[1].copy()

    def set_epoch(self, epoch: int) -> None:
        """Takes the order of that epoch, as when training resumes."""
        examples, order = np.arange(len(self._buckets)), np.arange(len(self._slots))
        if self._shuffle:
            rng = np.random.default_rng([self._seed, epoch])
            examples, order = rng.permutation(examples), rng.permutation(order)
        slots = [self._slots[i] for i in order]
        for place, shape in enumerate(self._unlike):
            found = next(i for i, s in enumerate(slots) if (s.bucket, s.rows) == shape)
            slots.insert(place, slots.pop(found))
        self._epoch = epoch
        # In one assignment, since other threads read it.
        self._order = slots, examples[np.argsort(self._buckets[examples], kind="stable")]

    def on_epoch_end(self) -> None:
        """Moves on to the next epoch. `fit` calls this."""
        self.set_epoch(self._epoch + 1)

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        heap.keep_freed_memory()  # TensorFlow's change comes after `on_epoch_begin`.
        slot, examples = self._locate(index)
        rows = len(range(slot.rows)[self._batching.own_rows()])
        widths = dict(zip(self._layout.timed, self._plan.widths[slot.bucket].tolist(), strict=True))
        padded, lengths = {}, {}
        for name, column in self._columns.items():
            padded[name] = column.take(examples, rows, widths.get(name))
            lengths[name] = np.zeros(rows, "int32")
            lengths[name][: len(examples)] = column.lengths[examples]
        real = (np.arange(rows) < len(examples)).astype("float32")

        def step_weights(name: str) -> np.ndarray:
            return (np.arange(widths[name]) < lengths[name][:, None]).astype("float32")

        return self._layout.batch(
            padded, lengths, step_weights, real, slot.rows / (slot.stop - slot.start)
        )

    def _locate(self, index: int) -> tuple[_Slot, np.ndarray]:
        slots, examples = self._order
        slot = slots[index]
        return slot, examples[slot.start : slot.stop][self._batching.own_rows()]

    def _choose_unlike_pair(self) -> tuple[tuple[int, int], ...]:
        """The `(bucket, rows)` of two batches that differ in every axis that varies.

        Keras takes its signature from items 0 and 1, and freezes the axes that are
        equal in them. So these two lead each epoch.
        """

        widths = self._plan.widths

        def unlikeness(pair: Any) -> tuple[bool, bool, int]:
            (a, a_rows), (b, b_rows) = pair
            return a != b, a_rows != b_rows, np.sum(widths[a] != widths[b])

        kinds = sorted({(slot.bucket, slot.rows) for slot in self._slots})
        pair = max(itertools.combinations(kinds, 2), key=unlikeness, default=())
        if pair:
            # With unrelated lengths no pair may suffice. The column then gets one width.
            frozen = widths[pair[0][0]] == widths[pair[1][0]]
            widths[:] = np.where(frozen, widths.max(axis=0), widths)
        return pair
