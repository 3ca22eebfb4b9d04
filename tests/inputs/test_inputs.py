"""Models with several kinds of input, from lists through `fit`, `kv.predict` and export."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, host, randomize, sequences
from keras import layers as stock
from keras import tree

import keras_varlen as kv
from keras_varlen import layers
from tests.tools.export.test_formats import load

pytestmark = [
    pytest.mark.tensorflow,
    pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning"),
]
FORMATS = ["saved_model", "onnx", "litert"]
LOOP = {"engine": "loop"}
SENTENCES = [[[1, 2, 3], [4]], [[2, 2]], [[3], [1, 4, 4, 2, 1], [2, 3]], [[4, 1], [1]]]
WORDS = [[1, 2], [3], [4, 1, 2], [2, 2]]


def lengths(name, inner=False):
    return keras.Input((None,) if inner else (), dtype="int32", name=name)


def ids(name, depth=1):
    return keras.Input((None,) * depth, dtype="int32", name=name)


def vitals():
    x = {
        "vitals": keras.Input((None, 3), name="vitals"),
        "static": keras.Input((2,), name="static"),
    }
    n = lengths("n")
    state = stock.Dense(3)(x["static"])
    summary = layers.GRU(3, **LOOP)(layers.SequenceMask()(x["vitals"], n), initial_state=[state])
    model = keras.Model((x, n), stock.Dense(1)(stock.Concatenate()([summary, x["static"]])))
    rows = [row.tolist() for row in sequences([5, 1, 3, 2])]
    data = {"vitals": rows, "static": [[6, 1], [4, 0], [7, 1], [2, 0]]}
    padded, counts = kv.pad(rows, np.nan, max_length=7, dtype="float32")
    feed = {"vitals": padded, "static": np.array(data["static"], "float32"), "valid_length": counts}

    def alone(i):
        row = {"vitals": np.array(rows[i : i + 1]), "static": feed["static"][i : i + 1]}
        return model((row, counts[i : i + 1]))

    return model, "mse", data, [0.0, 1, 1, 0], {}, feed, alone


def pair():
    x, n = (ids("title"), ids("body")), (lengths("a"), lengths("b"))
    embed = layers.Embedding(5, 2)
    title, body = (embed(layers.SequenceMask()(*each)) for each in zip(x, n, strict=True))
    attended = layers.GlobalMaxPooling1D()(layers.MultiHeadAttention(1, 2)(title, body))
    model = keras.Model((x, n), stock.Dense(1)(attended))
    data = WORDS, [[4], [1, 2, 3, 4, 1], [2, 2], [3, 1, 1]]
    (a, a_length), (b, b_length) = (kv.pad(rows, 99, dtype="int32") for rows in data)
    feed = {"title": a, "body": b, "title_length": a_length, "body_length": b_length}

    def alone(i):
        return model(tuple(zip(*(kv.pad(rows[i : i + 1]) for rows in data), strict=True)))

    return model, "mse", data, [0.5, 1, 0, 0.2], {"axes": ("t", "u")}, feed, alone


def tagger():
    x = {"words": ids("words"), "characters": ids("characters", 2)}
    n = {"words": lengths("a"), "characters": (lengths("b"), lengths("c", inner=True))}
    words, letters = (layers.Embedding(5, 2)(layers.SequenceMask()(x[key], n[key])) for key in x)
    encoder = keras.Sequential([layers.Conv1D(2, 2, padding="same"), layers.GlobalMaxPooling1D()])
    joined = layers.KeepMask(stock.Concatenate())([words, layers.TimeDistributed(encoder)(letters)])
    model = keras.Model(
        (x, n), stock.Dense(3, "softmax")(layers.GRU(2, return_sequences=True, **LOOP)(joined))
    )
    data = {"words": WORDS, "characters": SENTENCES}
    padded, (outer, inner) = kv.pad(SENTENCES, 99, depth=2, max_length=(4, 8), dtype="int32")
    feed = {"words": kv.pad(WORDS, 99, max_length=4, dtype="int32")[0], "characters": padded}
    feed |= {"words_length": outer, "characters_inner_length": inner}

    def alone(i):
        (w, w_length), (c, c_length) = (
            kv.pad(WORDS[i : i + 1]),
            kv.pad(SENTENCES[i : i + 1], depth=2),
        )
        return model(({"words": w, "characters": c}, {"words": w_length, "characters": c_length}))

    tags, axes = (
        [[word % 3 for word in row] for row in WORDS],
        {"characters": ("t", "c"), "words": "t"},
    )
    return model, kv.losses.Masked("crossentropy"), data, tags, {"axes": axes}, feed, alone


@pytest.mark.slow
@pytest.mark.parametrize("make", [vitals, pair, tagger])
def test_from_lists_to_every_format(make, tmp_path):
    model, loss, data, targets, options, feed, alone = make()
    randomize(model)
    model.compile(keras.optimizers.Adam(0.02), loss)
    batches = kv.data.Batches(data, targets, batch_size=4, max_shapes=1, **options)
    losses = model.fit(batches, epochs=6, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    expected = [host(alone(i))[0] for i in range(4)]
    assert_close(list(kv.predict(model, data, batch_size=3, verbose=0)), expected)
    kv.testing.assert_padding_invariant(model, data)
    for format in FORMATS:
        kv.export(model, tmp_path / format, examples=data, format=format)
        served = load(tmp_path / format, format)(**feed)["output_0"]
        assert_close([y[: len(own)] for y, own in zip(served, expected, strict=True)], expected)


def test_stock_models_convert_with_lengths_nested_as_batches_give_them():
    x = {"words": ids("words"), "characters": ids("characters", 2), "title": ids("title")}
    x["age"], embed = keras.Input((1,), name="age"), stock.Embedding(5, 2)
    encoder = keras.Sequential([stock.Conv1D(2, 2, padding="same"), stock.GlobalAveragePooling1D()])
    letters = stock.TimeDistributed(encoder)(embed(x["characters"]))
    steps = stock.Concatenate()([embed(x["words"]), letters]), embed(x["title"])
    pooled = [stock.GlobalAveragePooling1D()(each) for each in steps]
    model = keras.Model(x, stock.Concatenate()([*pooled, x["age"]]))
    randomize(model)
    data = {"words": [[1, 2], [3]], "characters": [[[1, 2], [3, 4]], [[2, 2, 1]]]}
    data |= {"title": [[1], [4, 2, 3]], "age": [[30.0], [40.0]]}
    expected = [
        model({key: np.array(rows[i : i + 1]) for key, rows in data.items()}) for i in (0, 1)
    ]
    with pytest.raises(AssertionError, match="Padding changes"):
        kv.testing.assert_padding_invariant(model, data)
    axes = {"words": "t", "characters": ("t", "c"), "title": "u", "age": None}
    [(batch,)] = kv.data.Batches(data, axes=axes, shuffle=False, max_shapes=1)
    for options in ({"examples": data}, {"axes": {"characters": ("t", "c")}}):
        converted = kv.convert(model, **options)
        assert_close(converted(batch), np.concatenate(expected))
    kv.testing.assert_padding_invariant(converted, data)


def test_the_check_varies_the_inner_padding():
    x = ids("x", 2)
    encoder = keras.Sequential([stock.Embedding(5, 2), stock.GlobalAveragePooling1D()])
    model = keras.Model(x, stock.TimeDistributed(encoder)(x))
    with pytest.raises(AssertionError, match="Padding changes"):
        kv.testing.assert_padding_invariant(model, [[[1, 2], [3]]])


def text_model(mask_zero, vectorize=None):
    vectorize = vectorize or stock.TextVectorization()
    vectorize.adapt(["b a a", "a b a"])
    embed = stock.Embedding(4, 1, mask_zero=mask_zero, weights=[np.arange(4.0)[:, None]])
    text = keras.Input((), dtype="string")
    return keras.Sequential([text, vectorize, embed, stock.GlobalAveragePooling1D()])


def test_raw_strings(tmp_path):
    model, texts, expected = text_model(True), ["a b", "b", "a a a a"], [[2.5], [3], [2]]
    assert_close(kv.predict(model, texts, verbose=0), expected)
    kv.testing.assert_padding_invariant(model, texts)
    kv.export(model, tmp_path / "model", examples=texts[:2])
    assert_close(load(tmp_path / "model", "saved_model")(x=texts)["output_0"], expected)
    for format in FORMATS[1:]:
        with pytest.raises(ValueError, match="cannot express"):
            kv.export(model, tmp_path / format, examples=texts, format=format)

    with pytest.raises(AssertionError, match="Padding changes"):
        kv.testing.assert_padding_invariant(text_model(False), texts)
    for options in ({}, {"infer_from": 0}):
        assert_close(kv.convert(text_model(False), **options)(tf.constant(texts)), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_a_sequential_of_string_tokens(format, tmp_path):
    lookup = stock.StringLookup(vocabulary=["a", "b"], mask_token="<pad>")
    embed = layers.Embedding(4, 1, mask_zero=True, weights=[np.arange(4.0)[:, None]])
    model = keras.Sequential([lookup, embed, layers.GlobalAveragePooling1D()])
    model(tf.constant([["a"]]))
    kv.export(model, tmp_path / "model", examples=[["a", "b"], ["b"]], format=format)
    x, counts = kv.pad([["b", "?", "b", "b"], ["a"]], "b")
    served = load(tmp_path / "model", format)(
        x=x.astype(object if format != "litert" else "S"), valid_length=counts
    )
    assert_close(served["output_0"], [[2.5], [2]])


def test_string_tokens_convert():
    lookup = stock.StringLookup()
    lookup.adapt(["a", "a", "b"])
    embed = stock.Embedding(3, 1, weights=[np.arange(3.0)[:, None]])
    tokens = keras.Input((None,), dtype="string")
    model = kv.convert(keras.Sequential([tokens, lookup, embed, stock.GlobalAveragePooling1D()]))
    assert_close(kv.predict(model, [["a", "b"], ["b"]], max_shapes=1, verbose=0), [[1.5], [2]])


@pytest.mark.slow
def test_dtypes_and_free_axes_come_from_the_model(tmp_path):
    model = keras.Sequential([keras.Input((None, 1)), layers.GlobalAveragePooling1D()])
    kv.export(model, tmp_path / "floats", examples=[[[1], [2]]])
    assert_close(tf.saved_model.load(tmp_path / "floats").serve([[[0.9], [1.9]]], [2]), [[1.4]])

    x = ids("x", 2)
    letters = layers.Embedding(9, 1, mask_zero=True, weights=[np.arange(9.0)[:, None]])(x)
    model = keras.Model(x, layers.TimeDistributed(layers.GlobalMaxPooling1D())(letters))
    kv.export(model, tmp_path / "words", examples=[[[1, 2], [3, 4]]])
    loaded = tf.saved_model.load(tmp_path / "words")
    assert_close(loaded.serve([[[1, 2, 0, 0, 5]]], [1]), [[[5]]])


@pytest.mark.parametrize("format", FORMATS)
def test_output_lengths(format, tmp_path):
    inputs = keras.Input((None, 3)), lengths("n")
    x = layers.SequenceMask()(*inputs)
    outputs = {"halved": layers.MaxPooling1D(2)(x), "unmasked": keras.ops.negative(x)}
    model = keras.Model(inputs, outputs | {"pooled": layers.GlobalMaxPooling1D()(x)})
    kv.export(
        model, tmp_path / "model", examples=sequences([5, 2]), format=format, output_lengths=True
    )
    padded, counts = kv.pad(sequences([7, 1, 4]))
    served = load(tmp_path / "model", format)(x=padded, valid_length=counts)
    found = {key: y.tolist() for key, y in served.items() if key.endswith("_length")}
    assert found == {"halved_length": [3, 0, 2], "unmasked_length": [7, 1, 4]}


def test_a_fault_in_the_feeding_is_found(tmp_path, monkeypatch):
    model = keras.Sequential(
        [keras.Input((None, 3)), stock.Masking(-1.0), layers.GlobalAveragePooling1D()]
    )
    monkeypatch.setattr("keras_varlen._inputs.feeder.Feeder._present", lambda self, each, x, *_: x)
    with pytest.raises(ValueError, match="not written"):
        kv.export(model, tmp_path, examples=sequences([5, 2]))


def test_exporting_a_model_that_leaks_raises(tmp_path):
    inputs = keras.Input((None, 3)), lengths("valid_length")
    model = keras.Model(inputs, keras.ops.mean(layers.SequenceMask()(*inputs), axis=1))
    with pytest.raises(ValueError, match=r"operation 'mean.*kv.convert"):
        kv.export(model, tmp_path, examples=sequences([5, 2]))
    assert not list(tmp_path.iterdir())


def test_a_stream_with_an_initial_state_exports(tmp_path):
    model, _, data, _, _, feed, alone = vitals()
    kv.export(kv.stream(model), tmp_path, examples=data)
    live = tf.saved_model.load(tmp_path)
    state, counts = live.initial_state(4), feed["valid_length"]
    for start in (0, 3):
        chunk = feed["vitals"][:, start : start + 3]
        results = live.step(feed["static"], chunk, state, np.clip(counts - start, 0, 3))
        state = {name: results[name] for name in state}
    assert_close(results["output_0"], np.concatenate(tree.map_structure(alone, [0, 1, 2, 3])))
