"""`kv.data.bucket`, against literal batches and on the datasets that only it can meet."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close

import keras_varlen as kv
from keras_varlen.data import bucket
from tests.data.test_batches import LENGTHS, ROWS, numbered, small_model

pytestmark = pytest.mark.tensorflow
STEPS = tf.TensorSpec([None, 3])
IDS = tf.TensorSpec([None], "int64")


def generated(examples, signature):
    return tf.data.Dataset.from_generator(lambda: iter(examples), output_signature=signature)


def listed(batches):
    return [keras.tree.map_structure(lambda x: np.asarray(x).tolist(), b) for b in batches]


@pytest.mark.parametrize(
    ("options", "share", "expected"),
    [
        (
            {"batch_size": 2, "max_shapes": 2, "padding_value": -1},
            1 - 9 / 11,
            [
                (([[1, -1], [3, -1]], [1, 1]), [0, 2], [1, 3]),
                (([[4, 4], [5, 5]], [2, 2]), [3, 4], [4, 5]),
                (([[2, 2, 2]], [3]), [1], [2]),
            ],
        ),
        (
            {"batch_size": 3, "boundaries": [1, 3], "fill": True},
            None,
            [
                (([[2, 2, 2], [4, 4, 0], [5, 5, 0]], [3, 2, 2]), [1, 3, 4], [2.4, 4.8, 6]),
                (([[1], [3], [0]], [1, 1, 0]), [0, 2, 0], [1.2, 3.6, 0]),
            ],
        ),
        (
            {"max_tokens": 4, "max_shapes": 3},
            0,
            [
                (([[2, 2, 2]], [3]), [1], [1.2]),
                (([[1], [3]], [1, 1]), [0, 2], [1.2, 3.6]),
                (([[4, 4], [5, 5]], [2, 2]), [3, 4], [4.8, 6]),
            ],
        ),
        (
            {"batch_size": 4, "max_shapes": 1, "num_shards": 2, "shard_index": 1},
            1 - 9 / 18,
            [
                (([[2, 2, 2], [4, 4, 0]], [3, 2]), [1, 3], [3.2, 6.4]),
                (([[0, 0, 0]], [0]), [0], [0]),
            ],
        ),
    ],
)
def test_its_batches(options, share, expected):
    rows = [row.tolist() for row in numbered([1, 3, 1, 2, 2])]
    batches = bucket(sliced((rows, list(range(5)), [1, 2, 3, 4, 5])), shuffle=False, **options)
    assert batches.padding_share == pytest.approx(share)
    assert share is None or len(batches) == len(expected)
    for (x, y, weights), wanted in zip(listed(batches), expected, strict=True):
        assert (x, y, weights) == (*wanted[:2], pytest.approx(wanted[2]))


@pytest.mark.parametrize("ragged_rank", [1, 2])
def test_ragged_rows(ragged_rank):
    rows = [[], [[1.0, 2]], [[3, 4], [5, 6]]]
    dataset = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows, ragged_rank=ragged_rank))
    batches = bucket(dataset, batch_size=2, shuffle=False)
    assert batches.element_spec[0][0].shape[2] == 2
    assert listed(batches) == [(([[[0, 0]], [[1, 2]]], [0, 1]),), (([[[3, 4], [5, 6]]], [2]),)]


def test_strings_with_lengths_of_their_own():
    source, target = [["a"] * 4, ["b"]], [[1], [2, 3]]
    ragged = tuple(map(tf.ragged.constant, (source, target)))
    dataset = tf.data.Dataset.from_tensor_slices((ragged, ragged[1]))
    [((x, n), _, weight)] = bucket(
        dataset, batch_size=3, max_shapes=1, shuffle=False, fill=True, shared_lengths=False
    )
    assert x[0].numpy().tolist() == [[b"a"] * 4, [b"b", b"", b"", b""], [b""] * 4]
    assert [part.numpy().tolist() for part in n] == [[4, 1, 0], [1, 2, 0]]
    assert weight.numpy().tolist() == [[1, 0], [1, 1], [0, 0]]


WORDS = [[[1, 2], [3]], [], [[4, 5, 6]], [[7], [], [8, 9]], [[]]]
TAGS = [[len(word) % 2 for word in row] for row in WORDS]


def sliced(nest):
    """A dataset of the columns in nested dicts and tuples."""

    def convert(part):
        if isinstance(part, dict):
            return {key: convert(value) for key, value in part.items()}
        return tuple(map(convert, part)) if isinstance(part, tuple) else tf.ragged.constant(part)

    return tf.data.Dataset.from_tensor_slices(convert(nest))


def test_two_levels_several_axes_and_class_weights():
    x = {"letters": WORDS[::2][:2], "title": [[1], [2, 3, 4]], "age": [7, 8]}
    options = {"padding_value": {"letters": -2, "title": -3, "age": None}, "shuffle": False}
    [((x, lengths), y, weights)] = listed(
        bucket(
            sliced((x, (TAGS[::2][:2], x["letters"], [0, 2]), ([[1, 2], [3]], [1, 2], [1, 4]))),
            axes={"letters": ("t", "c"), "title": "u"},
            class_weight=({1: 3}, {2: 5}, {2: 0.5}),
            **options,
        )
    )
    assert x == {
        "age": [7, 8],
        "letters": [[[1, 2, -2], [3, -2, -2]], [[4, 5, 6], [-2, -2, -2]]],
        "title": [[1, -3, -3], [2, 3, 4]],
    }
    assert lengths == {"letters": ([2, 1], [[2, 1], [3, 0]]), "title": [1, 3]}
    assert y == ([[0, 1], [1, 0]], [[[1, 2, 0], [3, 0, 0]], [[4, 5, 6], [0, 0, 0]]], [0, 2])
    assert weights == ([[1, 6], [9, 0]], [[[1, 5, 0], [1, 0, 0]], [[2, 2, 2], [0, 0, 0]]], [1, 2])


@pytest.mark.oldest
def test_rows_without_any_step_move_up():
    batches = bucket(sliced(WORDS), axes=("t", "c"), batch_size=2, shuffle=False)
    rows = [row for (inputs,) in batches for row in kv.unpad(*inputs)]
    assert sorted([word.tolist() for word in row] for row in rows) == sorted(WORDS)


def test_more_examples_than_one_block_and_none_for_weights():
    examples = tf.data.Dataset.range(1, 601).map(lambda n: (tf.fill([n % 7 + 1], n), n, None))
    found = {}
    for (x, lengths), y, _ in listed(bucket(examples, batch_size=50)):
        found |= {label: row[:n] for row, n, label in zip(x, lengths, y, strict=True)}
    assert found == {n: [n] * (n % 7 + 1) for n in range(1, 601)}


def test_an_inner_level_gets_a_power_of_two_between_given_boundaries():
    options = {"axes": ("t", "c"), "batch_size": 5, "shuffle": False}
    [((x, (_, inner)),)] = bucket(sliced(WORDS), boundaries=[4, 50], **options)
    assert_close((x, inner), keras.tree.flatten(kv.pad(WORDS, depth=2, max_length=(4, 4)))[::2])


def test_a_fixed_horizon_is_weighed_by_row():
    examples = [(row, np.ones((4, 2)), 3.0) for row in ROWS[:2]]
    dataset = generated(examples, (STEPS, tf.TensorSpec([4, 2]), tf.TensorSpec([])))
    [(_, _, weight)] = bucket(dataset)
    assert weight.numpy().tolist() == [[3], [3]]


def test_errors_show_the_axes_that_settle_them():
    error = ValueError
    with pytest.raises(error, match=r"axes=.*x.*\(.*t.*c.*\)"):
        bucket(sliced(WORDS))
    with pytest.raises(error, match=r"b varies[\s\S]*axes=.*b.*u"):
        bucket(sliced({"a": [[1], [2]], "b": [[1], [2, 3]]}), axes={"a": "t", "b": None})
    with pytest.raises(error, match=r"per_step=.{1,2}outer"):
        bucket(sliced(([[[1], [2]]], [[[1, 0], [1]]])), axes=("t", "c"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole number"):
        list(bucket(sliced(([[1]], [0.5])), class_weight={0: 2}))


def test_epochs_differ_and_repeat_by_seed():
    def epochs(seed):
        batches = bucket(generated(numbered(range(1, 30)), IDS), batch_size=4, seed=seed)
        return [[int(n) for ((_, lengths),) in batches for n in lengths if n] for _ in range(2)]

    first, second = epochs(1)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(1, 30))
    assert epochs(1) == [first, second]


def test_an_endless_dataset_needs_boundaries():
    dataset = tf.data.Dataset.range(1, 6).map(tf.range).repeat()
    with pytest.raises(ValueError, match="endless"):
        bucket(dataset)
    batches = bucket(dataset, max_tokens=12, boundaries=[2, 6])
    assert {tuple(x.shape) for ((x, _),) in itertools.islice(batches, 20)} == {(6, 2), (2, 6)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        # The buckets hold 4, 4, 2, 1 and 0 rows, so the widest is never used.
        ({"batch_size": 3}, [(2, 17), (3, 2), (3, 4), (3, 9)]),
        ({"batch_size": 4, "num_shards": 2}, [(4, 2), (4, 4), (4, 17)]),
        ({"max_tokens": 20}, [(1, 17), (2, 9), (3, 4), (5, 4)]),
    ],
)
def test_leftovers_move_up_between_given_boundaries(options, expected):
    dataset = generated(numbered(LENGTHS), IDS)
    found = [inputs for (inputs,) in bucket(dataset, boundaries=[2, 4, 9, 17, 20], **options)]
    assert sorted(tuple(x.shape) for x, _ in found) == expected
    rows = [row.tolist() for inputs in found for row in kv.unpad(*inputs) if len(row)]
    assert sorted(rows) == [row.tolist() for row in numbered(LENGTHS) if len(row)]


def test_no_example_is_dropped_silently():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"fits no bucket.*17"):
        list(bucket(generated(ROWS, STEPS), boundaries=[4, 16]))
    with pytest.raises(ValueError, match="read only once"):
        bucket(generated(iter(ROWS), STEPS))
    rows = list(ROWS)
    batches = bucket(generated(rows, STEPS))
    rows.pop()
    with pytest.raises(tf.errors.OpError, match="11 elements"):
        list(batches)


def test_bad_input():
    with pytest.raises(TypeError, match="Batches"):
        bucket(ROWS)
    with pytest.raises(TypeError, match="single values"):
        bucket(tf.data.Dataset.range(3))
    with pytest.raises(ValueError, match="per_step=True or"):
        bucket(tf.data.Dataset.from_tensor_slices((np.ones((2, 3)), np.ones((2, 3)))))
    with pytest.raises(ValueError, match="ascending"):
        bucket(generated(ROWS, STEPS), boundaries=[4, 2])
    with pytest.raises(ValueError, match="is empty"):
        bucket(generated([], STEPS))
    with pytest.raises(ValueError, match="per_step=True"):
        bucket(generated([([1, 2], [1])], (IDS, IDS)))
    with pytest.raises(ValueError, match="shared_lengths=False"):
        bucket(generated([{"a": [1, 2], "b": [1]}], {"a": IDS, "b": IDS}))
    with pytest.raises(ValueError, match="Only the first axis"):
        bucket(generated(numbered([1, 2]), IDS).ragged_batch(2))


def test_fit_equals_the_unfilled_batch():
    rows = ROWS[:3]
    targets = [row[0, :1] for row in rows]
    dataset = generated(list(zip(rows, targets, strict=True)), (STEPS, tf.TensorSpec([1])))
    filled, plain = small_model(False, jit_compile=True), small_model(False)
    filled.fit(bucket(dataset, batch_size=8, max_shapes=1, fill=True), epochs=2, verbose=0)
    plain.fit(kv.pad(rows), np.stack(targets), epochs=2, verbose=0)
    assert_close(filled.get_weights(), plain.get_weights())
