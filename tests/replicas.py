"""The ways to train one model. As a script, it saves the results of the way that it is given."""

import json
import os
import re
import sys

import keras
import numpy as np
import pytest
from helpers import BACKEND, sequences, two_replicas

import keras_varlen as kv

# Replicas get unequal numbers of steps, and in the last batch of real rows too. One shape is one
# trace: `test_accelerator.py` gives two replicas several.
ROWS = sequences([7, 2, 1, 0, 9, 3, 8, 1, 6, 2, 3])
TAGS = [(row > 0).sum(1) % 3 for row in ROWS]
LABELS = [tags[::2] + 1 for tags in TAGS]
TARGETS = [row[:, :2] for row in ROWS], np.arange(len(ROWS)) % 2, TAGS, LABELS


def batches(**options):
    options |= {"per_step": (True, False, True, False), "shuffle": False}
    return kv.data.Batches(ROWS, TARGETS, batch_size=4, max_shapes=1, fill=True, **options)


def make_model():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 3)), keras.Input((), dtype="int32")
    # On JAX a sharded array stands for the whole batch, and Keras refuses the flag.
    normalize = kv.layers.BatchNormalization(synchronized=BACKEND != "jax")
    x = normalize(kv.layers.SequenceMask()(*inputs))
    steps, state = kv.layers.GRU(2, return_sequences=True, return_state=True)(x)
    steps = kv.layers.SimpleRNN(2, return_sequences=True, engine="loop")(steps)
    summary = keras.layers.Dense(1, "sigmoid")(state)
    tags, logits = kv.layers.CRF(3)(steps), keras.layers.Dense(4)(steps)
    model = keras.Model(inputs, (steps, summary, tags, logits))
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(size=weight.shape).astype("float32") / 2)
    model.compile(
        keras.optimizers.SGD(0.2),
        (kv.losses.Masked("mse"), "binary_crossentropy", kv.losses.CRF(), kv.losses.CTC()),
        metrics=(
            kv.metrics.Masked("mse", "token_loss"),
            None,
            kv.metrics.SpanF1(["O", "B", "I"]),
            kv.metrics.ErrorRate("ctc"),
        ),
    )
    return model, model.get_weights()


def fit(model, data):
    model.fit(data, epochs=2, shuffle=False, verbose=0)


def assert_work_is_split():
    """Each device's program must hold half the rows, and exchange only weights' gradients."""
    import jax

    layer, rows = kv.layers.LSTM(5, return_sequences=True, go_backwards=True, dropout=0.1), 34
    layer.build((rows, 40, 3))
    weights, seeds = (
        [v.value for v in vs] for vs in (layer.weights, layer.non_trainable_variables)
    )
    mesh = weights[0].sharding.mesh
    by_row = jax.NamedSharding(mesh, jax.P(mesh.axis_names[0]))

    def loss(weights, x, mask):
        return layer.stateless_call(weights, seeds, x, mask=mask, training=True)[0].sum()

    batch = jax.device_put((np.ones((rows, 40, 3), "float32"), np.ones((rows, 40), bool)), by_row)
    text = jax.jit(jax.grad(loss, (0, 1))).lower(weights, *batch).compile().as_text()
    assert f"f32[{rows // 2},20]" in text  # A step's gates
    assert not re.search(rf"= f32\[{rows},|all-gather|all-to-all|collective-permute", text)
    for shapes in re.findall(r"= (.*?) all-reduce(?:-start)?\(", text):
        assert set(re.findall(r"\[(.*?)\]", shapes)) <= {
            "",
            "20",
            "3,20",
            "5,20",
            "20,3",
            "20,5",
        }, shapes


def alone():
    model, before = make_model()
    model.run_eagerly = True
    fit(model, batches())
    return results(model, before)


def mirrored():
    with two_replicas().scope():
        model, before = make_model()
    fit(model, batches(num_shards=2, workers=2))
    return results(model, before)


def data_parallel():
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    assert keras.distribution.distribution().num_model_replicas == 2
    model, before = make_model()
    fit(model, batches(num_shards=2))
    assert_work_is_split()
    return results(model, before)


def processes():
    import jax

    config = json.loads(os.environ["TF_CONFIG"])
    first, index = config["cluster"]["worker"][0], config["task"]["index"]
    jax.distributed.initialize(first, 2, index, coordinator_bind_address=first)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    with pytest.raises(ValueError, match="auto_shard_dataset=False"):
        fit(make_model()[0], batches(num_shards=2))
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    model, before = make_model()
    fit(model, batches(num_shards=2, shard_index=index))
    return results(model, before, predicts=False)  # A process has only its own rows of a result.


def workers():
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, before = make_model()
        model.optimizer.build(model.trainable_variables)  # Else the step is traced twice.
    own = batches(num_shards=2, shard_index=strategy.cluster_resolver.task_id, model=model)

    @tf.function(reduce_retracing=True, autograph=False)
    def step(batch):
        return strategy.run(model.train_step, (batch,))

    for _ in range(2):
        model.reset_metrics()
        for batch in own:
            step(batch)
        own.on_epoch_end()
    return results(model, before)


def results(model, before, predicts=True):
    """The weights' changes, the exact metrics, and the predictions."""
    metrics = model.get_metrics_result()
    changes = [after - start for after, start in zip(model.get_weights(), before, strict=True)]
    exact = [
        next(value for name, value in metrics.items() if name.endswith(end))
        for end in ("token_loss", "span_f1", "error_rate")
    ]
    assert all(exact)
    found = [*map(np.ravel, changes), exact]
    if predicts:
        found.append(kv.predict(model, ROWS, batch_size=4, max_shapes=1, verbose=0)[1][:, 0])
    return np.concatenate(found)


if __name__ == "__main__":
    way, path = sys.argv[1:]
    np.save(path, globals()[way]())
