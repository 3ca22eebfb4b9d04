"""Sources that are read batch by batch, transforms, and outliers."""

import h5py
import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, sequences

import keras_varlen as kv
from keras_varlen.data import Batches, bucket

LENGTHS = np.random.default_rng(0).integers(1, 30, 50)
ROWS = sequences(LENGTHS)
TAGS = [np.arange(n) % 3 for n in LENGTHS]
OPTIONS = {"batch_size": 4, "seed": 0}


class Counting:
    def __init__(self, items):
        self.items, self.reads = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads += 1
        return self.items[index]


def flat(batches):
    return keras.tree.flatten(list(batches))


@pytest.mark.parametrize("form", ["columns", "pairs", "dicts"])
def test_a_source_gives_the_batches_of_a_list(form):
    x = {"a": ROWS, "n": list(LENGTHS)} if form == "dicts" else ROWS
    items = [{"a": row, "n": len(row)} for row in ROWS] if form == "dicts" else ROWS
    source = Counting(list(zip(items, TAGS, strict=True)) if form == "pairs" else items)
    targets = None if form == "pairs" else Counting(TAGS)
    options = OPTIONS | {"class_weight": {1: 2}}
    lazy, eager = Batches(source, targets, lengths=LENGTHS, **options), Batches(x, TAGS, **options)
    assert (source.reads, lazy.padding_share) == (16, eager.padding_share)
    assert_close(flat(lazy), flat(eager), 0)
    assert source.reads == 16 + len(ROWS)


def test_h5py_datasets_are_read_batch_by_batch(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        stored = [file.create_dataset(str(i), data=row) for i, row in enumerate(ROWS)]
        reads, read = [], h5py.Dataset.__array__
        monkeypatch.setattr(
            h5py.Dataset, "__array__", lambda *a, **k: reads.append(1) or read(*a, **k)
        )
        batches = Batches(stored, LENGTHS, **OPTIONS)
        assert not reads
        assert_close(flat(batches), flat(Batches(ROWS, LENGTHS, **OPTIONS)), 0)
        assert len(reads) == len(ROWS)


@pytest.mark.portable
def test_workers_read_labels_of_unknown_length():
    labels = [np.ones(1 + n // 3, "int32") for n in LENGTHS]
    source = Counting(list(zip(ROWS, labels, strict=True)))
    batches = Batches(source, lengths=LENGTHS, per_step=False, workers=2, batch_size=25)
    assert {y.shape[1] for _, y, _ in batches} <= {4, 8, 16}

    def count(y_true, y_pred, mask):
        return keras.ops.sum(y_true, axis=1)

    model = keras.Sequential([kv.layers.SequenceMask()])
    model.compile(loss=kv.losses.Masked(count, per_step=False))
    assert model.evaluate(batches, verbose=0) == pytest.approx(np.mean(list(map(len, labels))))


def test_a_row_of_another_length_or_shape_raises():
    for example in np.argmin(LENGTHS), np.argmax(LENGTHS):  # The longest is not read at once.
        stated = LENGTHS + (np.arange(50) == example)
        with pytest.raises(ValueError, match=f"Example {example} has .* but `lengths` says"):
            list(Batches(Counting(ROWS), lengths=stated))
    rows = [np.ones((n, 3 + (n == LENGTHS.max()))) for n in LENGTHS]
    with pytest.raises(ValueError, match=r"steps of shape \(4,\)"):
        list(Batches(Counting(rows), lengths=LENGTHS, batch_size=1))
    with pytest.raises(ValueError, match="one entry for each example"):
        Batches(Counting(ROWS), lengths=LENGTHS[1:])
    with pytest.raises(TypeError, match="__getitem__"):
        Batches(iter(ROWS), lengths=LENGTHS)


def test_a_transform_is_new_in_each_epoch_and_repeats_by_seed():
    def noisy(row, rng):
        row += rng.uniform(1, 2)
        return row[:5]

    def epoch(number, **options):
        batches = Batches(ROWS, np.arange(50), transform=noisy, **OPTIONS | options)
        batches.set_epoch(number)
        assert max(x.shape[1] for (x, _), _, _ in batches) == 8
        found = {i: row for x, y, _ in batches for i, row in zip(y, kv.unpad(*x), strict=True)}
        return np.concatenate([found[i] - ROWS[i][:5] for i in range(50)])

    first = epoch(0)
    assert ((first > 0.99) & (first < 2.01)).all()
    assert_close(ROWS, sequences(LENGTHS), 0)
    assert_close(epoch(0, batch_size=7, shuffle=False), first)
    assert not np.allclose(epoch(1), first)
    assert not np.allclose(epoch(0, seed=1), first)


def overwrite(row, _):
    row[0][0] = 9
    return row


@pytest.mark.torch
@pytest.mark.parametrize("form", ["lists", "arrays", "objects", *["tensor"] * (BACKEND == "torch")])
def test_a_transform_cannot_write_into_the_source(form):
    make = {
        "lists": np.ndarray.tolist,
        "arrays": list,
        "objects": lambda row: np.fromiter(row, object),
        "tensor": keras.ops.convert_to_tensor,
    }[form]
    source = [make(np.ones((n, 1), "float32")) for n in (1, 2)]
    [((x, _),)] = Batches(source, lengths=[1, 2], transform=overwrite, shuffle=False, max_shapes=1)
    assert x.tolist() == [[[9], [0]], [[9], [1]]]
    assert [float(row[0][0]) for row in source] == [1, 1]


def test_a_filtered_source_is_refused():
    for example in 0, np.argmax(LENGTHS):  # The longest is not read at once.
        source = Counting([None if i == example else row for i, row in enumerate(ROWS)])
        with pytest.raises(ValueError, match=f"Example {example} of `sequences` is None.*filter"):
            list(Batches(source, lengths=LENGTHS))


def test_a_transform_cuts_a_row_together_with_its_labels():
    pairs = list(zip(ROWS, TAGS, strict=True))
    cut = Batches(pairs, lengths=LENGTHS, transform=lambda x, _: (x[0][:3], x[1][:3]), **OPTIONS)
    steps, loss = np.concatenate([tags[:3] for tags in TAGS]), kv.losses.Masked("mse")
    found = [loss(y, kv.layers.SequenceMask()(0 * x[..., :1], n), w) for (x, n), y, w in cut]
    rows = [len(y) for _, y, _ in cut]
    assert_close(np.average(found, weights=rows), np.mean(steps**2))
    with pytest.raises(ValueError, match="transform each pair"):
        Batches(ROWS, TAGS, transform=lambda row, _: row[:3])
    with pytest.raises(ValueError, match="after `transform`, more than"):
        Batches(ROWS, transform=lambda row, _: np.tile(row, (2, 1)))


@pytest.mark.parametrize("options", [{}, {"max_tokens": 256}, {"num_shards": 2, "fill": True}])
def test_a_long_outlier_is_alone(options):
    rows = [np.ones(n, "int8") for n in [*LENGTHS, 200_000, *LENGTHS]]
    batches = Batches(rows, **options)
    *usual, last = sorted((x.shape for ((x, _),) in batches), key=lambda shape: shape[1])
    assert (usual[-1][1], last) == (LENGTHS.max(), (options.get("num_shards", 1), 200_000))
    assert sorted(np.concatenate(list(map(batches.indices, range(len(batches)))))) == [*range(101)]


@pytest.mark.tensorflow
def test_a_long_word_widens_only_its_own_batch():
    import tensorflow as tf

    words = [[[1] * 3] * n for n in LENGTHS] + [[[1], [2] * 5000]]
    examples = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(words))
    for make, data in (Batches, words), (bucket, examples):
        shapes = [tuple(x.shape) for ((x, _),) in make(data, axes=("t", "c"), batch_size=4)]
        assert [shape for shape in shapes if shape[2] > 3] == [(1, 2, 5000)]


@pytest.mark.tensorflow
def test_labels_keep_their_own_width_between_given_boundaries():
    import tensorflow as tf

    columns = tf.ragged.constant([[0.5] * 900, [0.5]]), tf.ragged.constant([[1] * 8, [2]])
    examples = tf.data.Dataset.from_tensor_slices(columns)
    [((x, _), y, _)] = bucket(examples, boundaries=[32_000], per_step=False)
    assert (x.shape, y.shape) == ((2, 32_000), (2, 8))
