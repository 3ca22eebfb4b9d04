"""`kv.data.Batches`: its plan, its items, and what `fit` makes of them."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, sequences
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_varlen as kv
from keras_varlen.data import Batches

LENGTHS = [3, 1, 9, 4, 4, 0, 17, 2, 8, 3, 1]
ROWS = sequences(LENGTHS)


def numbered(lengths):
    return [np.full(n, i + 1) for i, n in enumerate(lengths)]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=14), st.integers(1, 5))
def test_the_widths_pad_least(lengths, shapes):
    def steps(widths):
        return sum(min(w for w in widths if w >= n) for n in lengths)

    choices = itertools.combinations_with_replacement(set(lengths), shapes - 1)
    least = min(steps([*widths, max(lengths)]) for widths in choices)
    batches = Batches(numbered(lengths), batch_size=3, max_shapes=shapes, fill=False)
    assert sum(x.size for ((x, _),) in batches) == least
    assert batches.padding_share == pytest.approx(1 - sum(lengths) / least)


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=30),
    st.sampled_from(
        [{}, {"batch_size": 4}, {"max_tokens": 45}, {"batch_size": 2, "max_tokens": 40}]
    ),
    st.sampled_from([None, True, False]),
    st.integers(0, 99),
)
def test_each_epoch_has_each_example_once(lengths, sizes, fill, seed):
    rows = numbered(lengths)
    batches = Batches(rows, np.arange(len(rows)), max_shapes=3, fill=fill, seed=seed, **sizes)
    for _ in range(2):
        seen, shapes = [], []
        for index, ((x, n), y, weight) in enumerate(batches):
            assert y[weight > 0].tolist() == batches.indices(index).tolist()
            assert [r.tolist() for r in kv.unpad(x, n)] == [
                rows[i].tolist() if w else [] for i, w in zip(y, weight, strict=True)
            ]
            # Keras' report weighs a batch by its rows, and the gradient weighs all alike.
            in_all = sum(len(each) for (each, _), *_ in batches)
            scale = len(x) * len(batches) if "max_tokens" in sizes else in_all
            assert weight[weight > 0] == pytest.approx(scale / len(rows))
            assert len(x) <= sizes.get("batch_size", 45)
            assert x.size <= sizes.get("max_tokens", 32 * 20)
            seen += y[weight > 0].tolist()
            shapes.append(x.shape)
        assert sorted(seen) == list(range(len(rows)))
        assert set(shapes) == set(batches.shapes)
        assert not fill or len(set(shapes)) <= 3
        batches.on_epoch_end()


@given(st.lists(st.integers(1, 40), min_size=1, max_size=14), st.integers(1, 4))
def test_moving_up_pads_no_more_than_the_best_widths_for_sorted_batches(lengths, shapes):
    def steps(widths):
        ascending = sorted(lengths)
        groups = [ascending[start : start + 3] for start in range(0, len(lengths), 3)]
        return sum(len(rows) * min(w for w in widths if w >= rows[-1]) for rows in groups)

    choices = itertools.combinations_with_replacement(set(lengths), shapes - 1)
    least = min(steps([*widths, max(lengths)]) for widths in choices)
    batches = Batches(numbered(lengths), batch_size=3, max_shapes=shapes)
    padded = sum(x.size for ((x, _),) in batches)
    assert padded <= least  # It is less if the short batch need not move to the widest bucket.
    assert batches.padding_share == pytest.approx(1 - sum(lengths) / padded)


def test_shards_do_not_change_the_order():
    one, two = (Batches(ROWS, batch_size=4, max_shapes=2, seed=0, num_shards=n) for n in (1, 2))
    assert all(one.indices(i).tolist() == two.indices(i).tolist() for i in range(len(one)))


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=30),
    st.sampled_from([{"batch_size": 6}, {"max_tokens": 40}, {"batch_size": 6, "max_tokens": 40}]),
    st.integers(1, 3),
)
def test_by_default_only_shards_need_empty_rows(lengths, sizes, shards):
    inputs = tuple(numbered(column) for column in zip(*lengths, strict=True))
    batches = Batches(inputs, shared_lengths=False, max_shapes=3, num_shards=shards, **sizes)
    items = [item for (item,) in batches]
    found = [pair for _, n in items for pair in zip(*n, strict=True)]
    assert sorted(found) == [(0, 0)] * (-len(lengths) % shards) + sorted(lengths)
    shapes = [(len(a), a.shape[1], b.shape[1]) for (a, b), _ in items]
    assert len({shape[1:] for shape in shapes}) <= 3
    assert len(set(shapes)) <= 4
    for rows, *widths in shapes:
        assert rows % shards == 0
        assert rows <= sizes.get("batch_size", 40)
        assert rows * max(widths) <= sizes.get("max_tokens", 6 * 12)
    for widths in list(zip(*shapes, strict=True))[1:]:  # The first two show each axis that varies.
        assert len(set(widths[:2])) == min(len(set(widths)), 2)
    padded = sum(rows * (a + b) for rows, a, b in shapes)
    assert batches.padding_share == pytest.approx(1 - np.sum(lengths) / padded)


def test_a_batch_of_only_empty_rows_keeps_its_features():
    batches = Batches([[], [[1.0, 2.0]] * 3], batch_size=1)
    assert sorted(x.shape for ((x, _),) in batches) == [(1, 1, 2), (1, 3, 2)]


def test_epochs_differ_and_repeat_by_seed():
    def epochs(**options):
        batches = Batches(numbered(range(40)), batch_size=4, **options)
        orders = []
        for _ in range(2):
            orders.append([batches.indices(i).tolist() for i in range(len(batches))])
            batches.on_epoch_end()
        batches.set_epoch(1)
        assert batches.indices(3).tolist() == orders[1][3]
        return orders

    first, second = epochs(seed=1)
    assert sorted(map(sorted, first)) != sorted(map(sorted, second))
    assert epochs(seed=1) == [first, second] != epochs(seed=2)
    assert len({str(order) for order in epochs(shuffle=False)}) == 1
    drawn = []
    for seed in (3, 3, 4):
        keras.utils.set_random_seed(seed)
        drawn.append(epochs())
    assert drawn[0] == drawn[1] != drawn[2]


def test_a_million_sequences_of_many_lengths():
    lengths = np.random.default_rng(0).integers(1, 100_000, 10**6)
    steps = np.zeros(100_000, "int8")
    batches = Batches([steps[:n] for n in lengths], lengths, max_shapes=4)
    widths = [width for _, width in batches.shapes]
    np.testing.assert_allclose(widths, [25e3, 50e3, 75e3, 100e3], rtol=0.03)
    assert batches.padding_share == pytest.approx(0.2, abs=0.002)


def test_nested_inputs_targets_and_weights():
    inputs = {"words": pd.Series([["a", "b"], ["c"]]), "more": ([[1.5, 2], [3]], np.array([7, 8]))}
    targets = {"tags": [[1, 2], [3]], "label": pd.DataFrame([[0, 1, 0], [1, 0, 0]])}
    [((x, n), y, weight)] = Batches(
        inputs,
        targets,
        batch_size=3,
        max_shapes=1,
        fill=True,
        shuffle=False,
        padding_value={"words": "<pad>", "more": (-1, None)},
        sample_weight={"tags": [[1, 2], [4]], "label": [1, 2]},
    )
    assert n.tolist() == [2, 1, 0]
    assert np.array(x["words"]).astype(str).tolist() == [
        ["a", "b"],
        ["c", "<pad>"],
        ["<pad>", "<pad>"],
    ]
    assert [part.tolist() for part in x["more"]] == [[[1.5, 2], [3, -1], [-1, -1]], [7, 8, 0]]
    assert y["tags"].tolist() == [[1, 2], [3, 0], [0, 0]]
    assert y["label"].tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
    assert weight["tags"].tolist() == [[1, 2], [4, 0], [0, 0]]
    assert weight["label"].tolist() == [1.5, 3, 0]


def test_inputs_and_targets_with_their_own_lengths():
    source, target = [[1] * 5, [2]], [[3], [4, 4]]
    options = {"batch_size": 2, "max_shapes": 1, "shuffle": False}
    [((x, n), _, weight)] = Batches((source, target), target, shared_lengths=False, **options)
    assert [part.shape for part in x] == [(2, 5), (2, 2)]
    assert [part.tolist() for part in n] == [[5, 1], [1, 2]]
    assert weight.tolist() == [[1, 0], [1, 1]]
    [(_, labels, weight)] = Batches(source, target, per_step=False, **options)
    assert (labels.tolist(), weight.tolist()) == ([[3, 0], [4, 4]], [1, 1])


@pytest.mark.tensorflow
@given(st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=2, max_size=12), st.booleans())
@settings(max_examples=20)
def test_tensorflow_is_told_of_every_axis_that_varies(lengths, fill):
    inputs = tuple(numbered(column) for column in zip(*lengths, strict=True))
    batches = Batches(inputs, batch_size=2, shared_lengths=False, fill=fill)
    [(specs, _)] = batches.to_dataset().element_spec
    for index, spec in enumerate(specs):
        widths = {x[index].shape[1] for ((x, _),) in batches}
        assert spec.shape[1] == (None if len(widths) > 1 else min(widths))


def test_a_subclass_changes_what_keras_reads():
    class Shifted(Batches):
        def __getitem__(self, index):
            x, y, weight = super().__getitem__(index)
            return x, y + 3, weight

    model = small_model(False, lambda y, _: y)
    batches = Shifted(ROWS, np.zeros(len(ROWS)), batch_size=4)
    assert model.evaluate(batches, verbose=0) == pytest.approx(3)


@pytest.mark.parametrize("fill", [None, True, False])
def test_shards_split_each_batch(fill):
    options = {"max_tokens": 70, "num_shards": 2, "seed": 0, "fill": fill}
    whole, *shards = (Batches(ROWS, LENGTHS, shard_index=i, **options) for i in (None, 0, 1))
    for all_rows, *parts in zip(whole, *shards, strict=True):
        for x, a, b in zip(*map(keras.tree.flatten, (all_rows, *parts)), strict=True):
            assert a.shape == b.shape
            np.testing.assert_array_equal(x, np.stack([a, b], axis=1).reshape(x.shape))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (([],), {}, "is empty"),
        ((ROWS, [1]), {}, "one entry for each example.*11.*1"),
        ((([1, 2], [3, 4]),), {}, "put the sequences of one input in a list"),
        (({"a": [[1], [2, 3]], "b": [[1, 2], [3]]},), {}, "shared_lengths=False.*row 0"),
        (([[1], [2, 3]], [[1], [2, 3, 4]]), {}, "per_step=True.*row 1 they have 3 and 2"),
        ((np.ones((2, 3)), np.ones((2, 3))), {}, "per_step=True or per_step=False"),
        ((ROWS, LENGTHS), {"per_step": True}, "one value for each example"),
        ((ROWS, LENGTHS), {"sample_weight": numbered(LENGTHS)}, "one weight for each"),
        (([[1], [2]], [[[1]], [[1, 2]]]), {}, "Row 1 of `targets`"),
        (([[1] * 17],), {"max_tokens": 16}, "17 steps does not fit"),
        ((ROWS,), {"batch_size": 0}, "batch_size"),
        ((ROWS,), {"batch_size": 3, "num_shards": 2}, "multiple of num_shards"),
        ((ROWS,), {"num_shards": 2, "shard_index": 1}, "same `seed`"),
        ((ROWS,), {"num_shards": 2, "shard_index": 2}, "must be below"),
        (([[1]],), {"padding_value": 0.5}, "cannot hold"),
    ],
)
def test_bad_input(args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Batches(*args, **options)


def small_model(per_step, loss="mse", **options):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    x = kv.layers.Conv1D(2, 3, padding="same")(kv.layers.SequenceMask()(*inputs))
    y = keras.layers.Dense(1)(x if per_step else kv.layers.GlobalMaxPooling1D()(x))
    model = keras.Model(inputs, y)
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["rows", "steps", "masked steps"])
@pytest.mark.portable
def test_empty_rows_change_neither_loss_nor_gradient(kind):
    rows, per_step = ROWS[:3], kind != "rows"
    targets = [row[:, :1] if per_step else row[0, :1] for row in rows]
    loss = kv.losses.Masked("mse") if kind == "masked steps" else "mse"
    filled, plain = small_model(per_step, loss), small_model(per_step, loss)
    batches = Batches(rows, targets, batch_size=8, max_shapes=1, fill=True, padding_value=np.nan)
    actual = filled.fit(batches, verbose=0).history["loss"]
    expected = plain.fit(kv.pad(rows), kv.pad(targets)[0], verbose=0).history["loss"]
    assert_close(np.array(actual), np.array(expected))
    assert_close(filled.get_weights(), plain.get_weights())


@pytest.mark.parametrize("name", ["ctc", "dice"])
@pytest.mark.torch
def test_masked_losses_for_each_row_do_not_see_empty_rows(name):
    rows = [np.abs(row) for row in sequences([6, 4])]
    targets, loss = (
        ([[1, 2], [1]], "ctc") if name == "ctc" else (rows, keras.losses.Dice(axis=(1, 2)))
    )
    options = {"batch_size": 8, "max_shapes": 1, "fill": True, "per_step": name == "dice"}
    [(x, y, weight)] = Batches(rows, targets, **options)
    loss, mask = kv.losses.Masked(loss), kv.layers.SequenceMask()
    assert_close(loss(y, mask(x), weight), loss(kv.pad(targets)[0], mask(kv.pad(rows))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"batch_size": 2}, marks=pytest.mark.oldest),
        {"max_tokens": 20},
        {"fill": False},
    ],
)
def test_fit_under_any_seed(options):
    mean_label = kv.metrics.Masked(lambda y, _: y[:, 0], name="label")
    model = small_model(True, kv.losses.Masked("mae"), metrics=[mean_label])
    targets = [np.full((n, 1), float(n)) for n in LENGTHS]
    for seed in range(6):
        batches = Batches(ROWS, targets, seed=seed, max_shapes=2, **options)
        history = model.fit(batches, validation_data=batches, epochs=2, verbose=0).history
        expected = np.average(LENGTHS, weights=LENGTHS)
        assert history["label"] + history["val_label"] == pytest.approx([expected] * 4)


@pytest.mark.tensorflow
def test_fit_on_strings_with_workers():
    lookup = keras.layers.StringLookup(vocabulary=["a", "bb"], mask_token="")
    inputs = keras.Input((None,), dtype="string"), keras.Input((), dtype="int32")
    x = kv.layers.SequenceMask()(keras.layers.Embedding(4, 1)(lookup(inputs[0])), inputs[1])
    model = keras.Model(inputs, kv.layers.GlobalAveragePooling1D()(x))
    model.compile(keras.optimizers.SGD(0.3), "mse")
    words = [["a"], ["bb", "bb"], ["a"] * 5]
    batches = Batches(words, [1.0, -1.0, 1.0], batch_size=2, fill=True, workers=2)
    model.fit(batches, epochs=8, verbose=0)
    assert_close(kv.predict(model, words, verbose=0), [[1], [-1], [1]], 1e-2)
