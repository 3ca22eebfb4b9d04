"""Batches are laid out as their model takes them, or refuse to feed it."""

import keras
import numpy as np
import pytest
from helpers import assert_close, host, marked, sequences

import keras_varlen as kv
from keras_varlen.data import Batches, bucket

LENGTHS = [9, 1, 5, 2, 3]
ROWS = sequences(LENGTHS, 2)
MEANS = np.stack([row.mean(0) for row in ROWS])
SUMS = [row.cumsum(0) for row in ROWS]
L = kv.layers


def functional(*layers, width=None, rows=None, lengths=True):
    inputs = [keras.Input((width, 2), rows), keras.Input((), rows, "int32")][: 1 + lengths]
    x = layers[0](*inputs)
    for layer in layers[1:]:
        x = layer(x)
    return keras.Model(inputs if lengths else inputs[0], x)


def sequential(*layers, **_):
    return keras.Sequential(layers)


def running_sum():
    ones = keras.initializers.Identity()
    options = {"kernel_initializer": ones, "recurrent_initializer": ones, "return_sequences": True}
    return L.SimpleRNN(2, activation=None, engine="loop", **options)


MODELS = {
    "left": lambda make, last: make(L.SequenceMask(side="left"), last),
    "value": lambda make, last: make(keras.layers.Masking(-1), last, lengths=False),
    "NaN": lambda make, last: make(L.SequenceMask(infer_from=np.nan), last, lengths=False),
    "fixed": lambda make, last: make(L.SequenceMask(), last, width=12, rows=2),
}


def dataset(*columns):
    import tensorflow as tf

    def convert(x):
        return x if isinstance(x, np.ndarray) else tf.ragged.constant(x, ragged_rank=1)

    return tf.data.Dataset.from_tensor_slices(tuple(map(convert, columns)))


@pytest.mark.parametrize("make", [functional, sequential])
@pytest.mark.parametrize("name", marked(MODELS, torch=["left", "fixed"], oldest=["fixed"]))
def test_batches_follow_the_model(name, make):
    model = MODELS[name](make, running_sum())
    model.compile(loss=kv.losses.Masked("mse"), run_eagerly=True)
    batches = Batches(ROWS, SUMS, model=model, batch_size=2)
    assert model.evaluate(batches, verbose=0) < 1e-10
    for y, expected in zip(model.predict(batches, verbose=0), SUMS, strict=True):
        assert_close(y[-len(expected) :] if name == "left" else y[: len(expected)], expected)


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", ["left", "value", "fixed"])
def test_bucket_follows_the_model(name):
    model = MODELS[name](functional, running_sum())
    model.compile(loss=kv.losses.Masked("mse"), run_eagerly=True)
    assert model.evaluate(bucket(dataset(ROWS, SUMS), model=model, batch_size=2), verbose=0) < 1e-10


@pytest.mark.tensorflow
def test_two_levels_on_the_left():
    import tensorflow as tf

    inputs = [keras.Input(shape, dtype="int32") for shape in [(None, None), (), (None,)]]
    model = keras.Model(inputs, L.SequenceMask(side="left")(inputs[0], tuple(inputs[1:])))
    words = [[[1, 2], [3]], [[4, 5, 6]]]
    examples = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(words))
    expected = [[[0, 1, 2], [0, 0, 3]], [[0, 0, 0], [4, 5, 6]]], [2, 1], [[2, 1], [0, 3]]
    for make, data in (Batches, words), (bucket, examples):
        [(found,)] = make(data, model=model, shuffle=False)
        assert tuple(np.asarray(x).tolist() for x in found) == expected


@pytest.mark.parametrize(
    ("name", "make", "options", "problem"),
    [
        ("left", sequential, {}, "on the right"),
        ("left", functional, {}, "on the right"),
        ("value", sequential, {"with_lengths": False}, "takes -1.* for padding"),
        ("value", functional, {"with_lengths": False}, "takes -1.* for padding"),
        ("value", sequential, {}, "takes none"),
        ("value", functional, {}, "takes none"),
        ("left", sequential, {"with_lengths": False}, "needs lengths"),
        ("fixed", functional, {"with_lengths": False}, "takes lengths"),
        ("fixed", functional, {"batch_size": 2}, "takes 2 rows"),
        ("fixed", functional, {"batch_size": 2, "fill": True}, "12 steps"),
    ],
)
@pytest.mark.portable
@pytest.mark.oldest
def test_a_contradiction_raises_before_the_first_step(name, make, options, problem):
    model = MODELS[name](make, L.GlobalAveragePooling1D())
    model.compile(loss="mse", run_eagerly=True)
    for method in (model.fit, model.evaluate, model.predict):
        with pytest.raises(ValueError, match=f"contradict model.*{problem}.*Pass `model=`"):
            method(Batches(ROWS, MEANS, **options), verbose=0)
    assert model.evaluate(Batches(ROWS, MEANS, model=model, **options), verbose=0) < 1e-10


def test_advice_that_would_fail_gives_way_to_the_cause():
    model = keras.Sequential([keras.layers.GlobalAveragePooling1D()])
    model.compile(loss="mse")
    with pytest.raises(ValueError, match=r"masks no value.*`kv\.convert`"):
        model.evaluate(Batches(ROWS, MEANS))
    copy = kv.convert(model)
    copy.compile(loss="mse")
    assert copy.evaluate(Batches(ROWS, MEANS), verbose=0) < 1e-10


@pytest.mark.tensorflow
def test_datasets_and_validation_data_are_checked_too():
    model = MODELS["left"](functional, L.GlobalAveragePooling1D())
    model.compile(loss="mse")
    wrong = Batches(ROWS, MEANS)
    for data in bucket(dataset(ROWS, MEANS)).repeat(2), wrong.to_dataset():
        with pytest.raises(ValueError, match="contradict"):
            model.fit(data, verbose=0)
    with pytest.raises(ValueError, match="contradict"):
        model.fit(Batches(ROWS, MEANS, model=model), validation_data=wrong)
    assert not host(model.optimizer.iterations)


def test_labels_are_padded_as_the_loss_takes_them():
    model, labels = functional(L.SequenceMask()), [[0, 0], [0], [0], [0], [0, 0]]
    loss = kv.losses.CTC(blank=-1, padding_id=-1)
    model.compile(loss=loss, run_eagerly=True)
    alone = [
        loss(np.array([y]), model([x[None], np.array([len(x)])]))
        for x, y in zip(ROWS, labels, strict=True)
    ]
    found = model.evaluate(Batches(ROWS, labels, model=model), verbose=0)
    assert found == pytest.approx(np.mean(host(alone)), 1e-5)
    with pytest.raises(ValueError, match=r"takes -1 for the padding.*`model=`"):
        model.evaluate(Batches(ROWS, labels, per_step=False))


@pytest.mark.portable
@pytest.mark.oldest
def test_predict_keeps_the_order_of_the_input():
    model = sequential(L.SequenceMask(), L.GlobalAveragePooling1D())
    for options in {"workers": 2}, {"fill": True, "max_shapes": 2}:
        assert_close(model.predict(Batches(ROWS, batch_size=2, **options), verbose=0), MEANS)
    with pytest.raises(ValueError, match="steps=1"):
        model.predict(Batches(ROWS, batch_size=2), steps=1)


def test_inputs_go_where_the_model_has_them():
    inputs = {
        name: keras.Input(shape, name=name) for name, shape in [("b", (None, 2)), ("a", (2,))]
    }
    n = keras.Input((), dtype="int32")
    mean = L.GlobalAveragePooling1D()(L.SequenceMask()(inputs["b"], n))
    model = keras.Model([n, *inputs.values()], keras.layers.Subtract()([mean, inputs["a"]]))
    batches = Batches({"a": MEANS, "b": ROWS}, model=model)
    assert_close(model.predict(batches, verbose=0), 0)
    with pytest.raises(ValueError, match="takes data for the inputs"):
        Batches(ROWS, model=model)


def test_what_a_model_cannot_take():
    fixed = MODELS["fixed"](functional, running_sum())
    with pytest.raises(ValueError, match="takes 12 steps, but a row has 13"):
        Batches(sequences([13, 1], 2), model=fixed)
    with pytest.raises(ValueError, match="exactly 2 rows"):
        Batches(ROWS, model=fixed, batch_size=3)
    with pytest.raises(ValueError, match="leave out `padding_value`"):
        Batches(ROWS, model=MODELS["value"](functional, running_sum()), padding_value=3)
    for make in functional, sequential:
        scaled = make(keras.layers.Rescaling(2), keras.layers.Masking(-2), lengths=False)
        with pytest.raises(ValueError, match="masks no value of that input"):
            Batches(ROWS, model=scaled)
        [(x,)] = Batches(ROWS, model=scaled, padding_value=-1, max_shapes=1, shuffle=False)
        assert x[1, -1, 0] == -1
    with pytest.raises(ValueError, match="Call it on one batch"):
        Batches((ROWS, ROWS), model=type("Own", (keras.Model,), {})())


@pytest.mark.tensorflow
def test_to_dataset_has_the_same_epochs():
    batches = Batches(ROWS, np.arange(5), batch_size=2, seed=0)
    converted = batches.to_dataset()
    for _ in range(2):
        assert_close(keras.tree.flatten(list(converted)), keras.tree.flatten(list(batches)))
        batches.on_epoch_end()
