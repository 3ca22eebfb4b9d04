"""Small random models of keras-hub give, through each tool, what they give on each row alone."""

import functools

import keras
import keras_hub
import numpy as np
import pytest
from helpers import assert_close, host, marked, randomize
from keras import tree
from keras_hub import models

import keras_varlen as kv
from keras_varlen.layers._wrapper import unpadded_layers

ROWS = [np.random.default_rng(n).integers(1, 20, n) for n in (7, 2, 5)]
SIZES = {"vocabulary_size": 20, "num_layers": 2, "hidden_dim": 32, "intermediate_dim": 128}
TABLE = {"num_heads": 2, "max_sequence_length": 24, "dropout": 0.0, **SIZES}
BACKBONES = {
    "BERT": lambda: models.BertBackbone(**TABLE),
    "DistilBERT": lambda: models.DistilBertBackbone(**TABLE),
    "GPT-2": lambda: models.GPT2Backbone(**TABLE),
    "Llama": lambda: models.LlamaBackbone(num_query_heads=4, num_key_value_heads=2, **SIZES),
}
PLACES = {"right": [0, 1, 2, 3, 4, 5, 6], "left": range(3, 10), "holes": [1, 2, 4, 5, 6, 8, 9]}


def ready(model):
    randomize(model, 0.2)
    return model


@functools.cache
def pair(name):
    model = ready(BACKBONES[name]())
    return model, kv.convert(model, skip_padding=True)


def data(model, rows=ROWS):
    both = {"token_ids": rows, "segment_ids": [row % 2 for row in rows]}
    return {name: both[name] for name in both if name in model.input}


def alone(model, rows=ROWS):
    def one(row):
        x = {name: np.array(part) for name, part in data(model, [row]).items()}
        y = model({**x, "padding_mask": np.ones((1, len(row)), "int32")})
        return tree.map_structure(lambda each: each[0], host(y))

    return list(map(one, rows))


def by_row(results):
    if not isinstance(results, dict):
        return list(results)
    return [dict(zip(results, row, strict=True)) for row in zip(*results.values(), strict=True)]


def assert_right_anywhere(copy, model):
    for places in PLACES.values():
        mask = np.array([np.isin(range(10), places[: len(row)]) for row in ROWS])
        x = {"padding_mask": mask.astype("int32")}
        for name, rows in data(model).items():
            x[name] = np.ones(mask.shape, "int32")
            x[name][mask] = np.concatenate(rows)
        found = [
            tree.map_structure(lambda y, valid=valid: y[valid] if y.ndim > 1 else y, row)
            for row, valid in zip(by_row(host(copy(x))), mask, strict=True)
        ]
        assert_close(found, alone(model), 1e-4)


@pytest.mark.parametrize("name", marked(BACKBONES, jax=["Llama"], torch=["BERT", "GPT-2"]))
def test_a_copy_is_right_wherever_the_padding_is(name, tmp_path):
    model, copy = pair(name)
    assert copy.input.keys() == model.input.keys()
    assert sum(isinstance(layer, kv.layers.SkipPadding) for layer in copy.layers) == 1
    assert_right_anywhere(copy, model)
    assert_close(by_row(kv.predict(copy, data(model), verbose=0)), alone(model), 1e-4)
    copy.save(tmp_path / "copy.keras")
    assert_right_anywhere(keras.saving.load_model(tmp_path / "copy.keras"), model)


@pytest.mark.parametrize("name", BACKBONES)
def test_the_check_fails_a_table_of_positions_and_passes_each_copy(name):
    model, copy = pair(name)
    kv.testing.assert_padding_invariant(copy, data(model, ROWS[:2]))
    if name == "Llama":  # Its positions are relative, so a shift changes nothing.
        kv.testing.assert_padding_invariant(model, data(model, ROWS[:2]))
    else:
        with pytest.raises(AssertionError, match=r"position_embedding.* padded on the left"):
            kv.testing.assert_padding_invariant(model, data(model, ROWS[:2]))


@pytest.mark.parametrize("name", BACKBONES)
def test_a_step_of_training_is_the_mean_of_the_rows_alone(name):
    tf = pytest.importorskip("tensorflow")
    model, copy = pair(name)
    before, first = model.get_weights(), lambda y: tree.flatten(y)[-1]
    with tf.GradientTape() as tape:
        rows = []
        for row in ROWS:
            x = {key: np.array(part) for key, part in data(model, [row]).items()}
            rows.append(first(model({**x, "padding_mask": np.ones((1, len(row)), "int32")}))[0])
        loss = tf.reduce_mean((tf.concat(rows, 0) - 1) ** 2)
    gradients = tape.gradient(loss, [w.value for w in model.weights], unconnected_gradients="zero")
    expected = [w - host(tf.convert_to_tensor(g)) for w, g in zip(before, gradients, strict=True)]

    trainer = keras.Model(copy.input, first(copy.output))
    trainer.compile(keras.optimizers.SGD(1.0), kv.losses.Masked("mse"))
    targets = [np.ones((len(row), 32)) for row in ROWS]
    trainer.fit(kv.data.Batches(data(model), targets, model=trainer, max_shapes=1), verbose=0)
    tuned = BACKBONES[name]()
    kv.copy_weights(copy, tuned)
    kv.copy_weights(model, copy)
    assert_close(tuned.get_weights(), expected, 1e-4)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("name", "format"),
    [("BERT", "onnx"), ("DistilBERT", "litert"), ("GPT-2", "saved_model"), ("Llama", "onnx")],
)
def test_an_artefact_takes_lengths_and_no_mask(name, format, tmp_path):
    model, copy = pair(name)
    kv.export(copy, tmp_path / "model", examples=data(model), format=format, plain_ops=True)
    if format == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model")
        *names, last = (each.name for each in session.get_inputs())
        x = [kv.pad(rows, 1, dtype="int32")[0] for _, rows in sorted(data(model).items())]
        feed = {**dict(zip(names, x, strict=True)), last: np.int32(list(map(len, ROWS)))}
        found = kv.unpad(session.run(None, feed)[-1], feed[last])
        assert_close(found, [tree.flatten(row)[-1] for row in alone(model)], 1e-4)
    assert (tmp_path / "model").exists()


@pytest.mark.torch
def test_a_task_takes_batches_and_gets_its_copys_weights_back():
    task = ready(models.BertTextClassifier(BACKBONES["BERT"](), 3, dropout=0.0))
    labels, loss = np.array([2, 0, 1]), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    copy, logits = kv.convert(task), np.stack(alone(task))
    for model in (task, copy):
        model.compile(keras.optimizers.SGD(0.1), loss, jit_compile=False)
    batches = kv.data.Batches(data(task), labels, model=task, max_shapes=1)
    assert_close(task.predict(batches, verbose=0), logits, 1e-4)
    assert_close(kv.predict(task, data(task), verbose=0), logits, 1e-4)
    for model in (task, copy):
        logs = model.fit(batches, validation_data=batches, verbose=0).history
        assert_close(np.array(logs["loss"][0]), host(loss(labels, logits)), 1e-4)
    assert logs["val_loss"] < logs["loss"]
    tuned = task.get_weights()
    kv.copy_weights(copy, ready(task))
    assert_close(task.get_weights(), tuned, 1e-4)
    expected = host(loss(labels, np.stack(alone(task))))
    assert_close(np.ravel(kv.evaluate(task, data(task), labels, verbose=0))[0], expected, 1e-4)
    logs = kv.fit(task, data(task), labels, verbose=0).history
    assert_close(np.array(logs["loss"][0]), expected, 1e-4)
    with pytest.raises(ValueError, match=r"takes a mask.* `model=`"):
        task.fit(kv.data.Batches(data(task), labels), verbose=0)


def test_a_backbone_with_lora_converts():
    model = BACKBONES["GPT-2"]()
    model.enable_lora(2)
    copy = kv.convert(ready(model))
    assert len(copy.trainable_weights) == len(model.trainable_weights) == 12
    assert_right_anywhere(copy, model)


GROUPED = {"num_query_heads": 4, "num_key_value_heads": 2, **SIZES}
CAUSAL = {
    "GPT-2": lambda: models.GPT2CausalLM(BACKBONES["GPT-2"]()),
    "Llama": lambda: models.LlamaCausalLM(BACKBONES["Llama"]()),
    "Qwen": lambda: models.QwenCausalLM(models.QwenBackbone(**GROUPED)),
    "Gemma": lambda: models.GemmaCausalLM(models.GemmaBackbone(head_dim=8, **GROUPED)),
    "Gemma 2": lambda: models.GemmaCausalLM(
        models.GemmaBackbone(
            head_dim=8,
            attention_logit_soft_cap=5,
            final_logit_soft_cap=3,
            use_post_attention_norm=True,
            use_sliding_window_attention=True,
            sliding_window_size=4,
            **GROUPED,
        )
    ),
}
if keras.backend.backend() == "tensorflow":  # There its window is computed from the width.
    del CAUSAL["Gemma 2"]


@functools.cache
def causal_pair(name):
    task = CAUSAL[name]()
    randomize(task, 0.4)
    return task, kv.convert(task, skip_padding=name in ("GPT-2", "Qwen"))


@pytest.mark.parametrize("name", marked(CAUSAL, jax=["Llama"], torch=["GPT-2", "Llama", "Gemma 2"]))
def test_a_causal_model_and_its_copy_generate_with_a_cache(name):
    (task, copy), expected = causal_pair(name), [list(row) for row in ROWS]
    for _ in range(5):
        for row, y in zip(expected, alone(task, list(map(np.array, expected))), strict=True):
            row.append(y[-1].argmax())
    assert not unpadded_layers(copy)
    for model in (task, copy):
        found = kv.decoding.generate(model, ROWS, max_new_tokens=5)
        assert [row.tolist() for row in found] == [row[-5:] for row in expected]


@pytest.mark.parametrize("name", marked(list(CAUSAL)[1:], torch=["Llama"]))
def test_attention_by_hand_streams_and_keeps_only_keys_and_values(name):
    task, _ = causal_pair(name)
    stream, (x, lengths) = kv.stream(task, max_length=9), kv.pad(ROWS, dtype="int32")
    first, state = stream.step(x[:, :2], stream.initial_state(3))
    second, state = stream.step(x[:, 2:], state, lengths - 2)
    found = kv.unpad(np.concatenate(host([first, second]), axis=1), lengths)
    assert_close(found, alone(task), 1e-4)
    assert [tuple(x.shape) for x in state.values() if len(x.shape) > 1] == [(3, 9, 2, 8)] * 4


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("name", "format"), [("Llama", "saved_model"), ("Qwen", "onnx"), ("Gemma", "onnx")]
)
def test_attention_by_hand_exports_whole_and_as_a_stream(name, format, tmp_path):
    """`export` raises unless the artefact's results equal the model's on rows alone."""
    task, copy = causal_pair(name)
    for file, model in (("copy", copy), ("stream", kv.stream(task, max_length=14))):
        kv.export(model, tmp_path / file, examples=data(task), format=format)
        assert (tmp_path / file).exists()


def test_what_cannot_stream_is_named():
    backbone = BACKBONES["BERT"]()
    with pytest.raises(ValueError, match="transformer_layer_0"):
        kv.stream(keras.Model(backbone.input, backbone.output["sequence_output"]), max_length=8)


@pytest.mark.parametrize("side", ["pre", "post"])
def test_tokens_and_positions_under_mask_zero(side):
    embedding = keras_hub.layers.TokenAndPositionEmbedding(3, 4, 1, mask_zero=True)
    layers = [embedding, keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    model.set_weights([np.ones((3, 1)), np.arange(4)[:, None]])
    x = keras.utils.pad_sequences([[1, 2]], 4, padding=side)
    assert_close(kv.convert(model)(x), [[1.5]])
