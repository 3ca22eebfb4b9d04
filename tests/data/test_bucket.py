"""`kv.data.bucket`, against `Batches` and on the datasets that only it can meet."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close

import keras_varlen as kv
from keras_varlen.data import Batches, bucket
from tests.data.test_batches import LENGTHS, ROWS, numbered, small_model

pytestmark = pytest.mark.tensorflow
STEPS = tf.TensorSpec([None, 3])
IDS = tf.TensorSpec([None], "int64")


def generated(examples, signature):
    return tf.data.Dataset.from_generator(lambda: iter(examples), output_signature=signature)


def contents(batches):
    """Each batch with its structure, in an order that does not depend on the source's."""
    items = (keras.tree.map_structure(lambda x: np.asarray(x).tolist(), b) for b in batches)
    return sorted(map(repr, items))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "padding_value": -1, "fill": True},
        {"max_tokens": 20, "max_shapes": 2, "fill": True},
        {"max_tokens": 20, "batch_size": 4},
        {"batch_size": 4, "fill": False},
        {"batch_size": 4, "num_shards": 2, "shard_index": 1},
    ],
)
def test_it_makes_the_same_batches(options):
    tags, labels = numbered(LENGTHS), np.arange(len(ROWS))
    weights = [np.linspace(1, 2, n, dtype="float32") for n in LENGTHS]
    examples = [
        ({"a": x, "b": i}, (t, i), (w, 2.0))
        for x, t, i, w in zip(ROWS, tags, labels, weights, strict=True)
    ]
    number = tf.TensorSpec([], "int64")
    signature = {"a": STEPS, "b": number}, (IDS, number), (tf.TensorSpec([None]), tf.TensorSpec([]))
    actual = bucket(generated(examples, signature), shuffle=False, **options)
    expected = Batches(
        {"a": ROWS, "b": labels},
        (tags, labels),
        sample_weight=(weights, np.full(len(ROWS), 2.0)),
        shuffle=False,
        **options,
    )
    assert (len(actual), actual.padding_share) == (len(expected), expected.padding_share)
    assert contents(actual) == contents(expected)


@pytest.mark.parametrize("ragged_rank", [1, 2])
def test_ragged_rows(ragged_rank):
    rows = [[], [[1.0, 2]], [[3, 4], [5, 6]]]
    dataset = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows, ragged_rank=ragged_rank))
    batches = bucket(dataset, batch_size=2, shuffle=False)
    assert batches.element_spec[0][0].shape[2] == 2
    assert contents(batches) == contents(Batches(rows, batch_size=2, shuffle=False))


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


@pytest.mark.parametrize(
    ("x", "y", "weights", "options"),
    [
        (
            {"words": TAGS, "letters": WORDS, "title": [[1], [2, 3], [4], [], [5]], "age": [1] * 5},
            (TAGS, WORDS, [0, 1, 2, 1, 0]),
            (TAGS, WORDS, [1, 2, 3, 4, 5]),
            {
                "axes": {"letters": ("t", "c"), "title": "u"},
                "padding_value": {"words": -1, "letters": -2, "title": -3, "age": None},
                "class_weight": ({1: 3}, {0: 9, 2: 5}, {2: 0.5}),
            },
        ),
        (
            [[[[n, -n] for n in word] for word in row] for row in WORDS],
            [[[1 - tag, tag] for tag in row] for row in TAGS],
            [1, 2, 3, 4, 5],
            {
                "axes": ("t", "c"),
                "per_step": "outer",
                "class_weight": {0: 2},
                "with_lengths": False,
            },
        ),
    ],
    ids=["several axes", "features"],
)
def test_two_levels_and_class_weights_make_the_same_batches(x, y, weights, options):
    options = {"batch_size": 2, "shuffle": False, **options}
    actual = bucket(sliced((x, y, weights)), **options)
    expected = Batches(x, y, sample_weight=weights, **options)
    assert (len(actual), actual.padding_share) == (len(expected), expected.padding_share)
    assert contents(actual) == contents(expected)


@pytest.mark.oldest
def test_rows_without_any_step_move_up():
    options = {"axes": ("t", "c"), "batch_size": 2, "shuffle": False}
    assert contents(bucket(sliced(WORDS), **options)) == contents(Batches(WORDS, **options))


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
    error = tf.errors.InvalidArgumentError
    with pytest.raises(error, match=r"axes=.*x.*\(.*t.*c.*\)"):
        bucket(sliced(WORDS))
    with pytest.raises(error, match=r"No axis of[\s\S]*axes=.*b.*u"):
        bucket(sliced({"a": [[1], [2]], "b": [[1], [2, 3]]}), axes={"a": "t", "b": None})
    with pytest.raises(error, match=r"per_step=.{1,2}outer"):
        bucket(sliced(([[[1]]], [[[1, 0]]])), axes=("t", "c"))
    with pytest.raises(error, match="whole number"):
        bucket(sliced(([[1]], [0.5])), class_weight={0: 2})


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
    with pytest.raises(tf.errors.InvalidArgumentError, match="per_step=True"):
        bucket(generated([([1, 2], [1])], (IDS, IDS)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="shared_lengths=False"):
        bucket(generated([{"a": [1, 2], "b": [1]}], {"a": IDS, "b": IDS}))
    with pytest.raises(tf.errors.InvalidArgumentError, match="unbatch"):
        bucket(generated(numbered([1, 2]), IDS).ragged_batch(2))


def test_fit_equals_the_unfilled_batch():
    rows = ROWS[:3]
    targets = [row[0, :1] for row in rows]
    dataset = generated(list(zip(rows, targets, strict=True)), (STEPS, tf.TensorSpec([1])))
    filled, plain = small_model(False, jit_compile=True), small_model(False)
    filled.fit(bucket(dataset, batch_size=8, max_shapes=1, fill=True), epochs=2, verbose=0)
    plain.fit(kv.pad(rows), np.stack(targets), epochs=2, verbose=0)
    assert_close(filled.get_weights(), plain.get_weights())
