"""What the other layers cost beside their Keras namesakes: `python -m benchmarks.overhead`.

Both run forward and backward on rows without padding, in TensorFlow.
"""

import keras
import numpy as np
import tensorflow as tf

import keras_varlen as kv
from benchmarks import timing, workloads

SIZES = workloads.Workload("overhead", 64, 128, 128, 128, 128, 0)
LAYERS = {
    "Conv1D": lambda m: m.Conv1D(128, 3, padding="same"),
    "SeparableConv1D": lambda m: m.SeparableConv1D(128, 3, padding="same"),
    "DepthwiseConv1D": lambda m: m.DepthwiseConv1D(3, 2, padding="same"),
    "Conv1DTranspose": lambda m: m.Conv1DTranspose(128, 3, 2),
    "MaxPooling1D": lambda m: m.MaxPooling1D(),
    "AveragePooling1D": lambda m: m.AveragePooling1D(2),
    "UpSampling1D": lambda m: m.UpSampling1D(),
    "GlobalMaxPooling1D": lambda m: m.GlobalMaxPooling1D(),
    "GlobalAveragePooling1D": lambda m: m.GlobalAveragePooling1D(),
    "BatchNormalization": lambda m: m.BatchNormalization(),
    "GroupNormalization": lambda m: m.GroupNormalization(),
    "Normalization": lambda m: m.Normalization(mean=1, variance=2),
    "Embedding": lambda m: m.Embedding(1000, 128),
    "MultiHeadAttention": lambda m: m.MultiHeadAttention(4, 32),
    "TimeDistributed": lambda m: m.TimeDistributed(keras.layers.Dense(128)),
}


def contender(layer: keras.Layer, x: tf.Tensor, masked: bool):
    attends = isinstance(layer, keras.layers.MultiHeadAttention)
    dy = tf.random.normal((layer(x, x) if attends else layer(x)).shape, seed=0)

    @tf.function(autograph=False)
    def step(x, lengths, dy):
        mask = kv.ops.length_to_mask(lengths, x.shape[1])  # As `SequenceMask` makes it
        masks = dict.fromkeys(("query_mask", "value_mask") if attends else ("mask",), mask)
        sources = [x] * x.dtype.is_floating + [w.value for w in layer.trainable_weights]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = layer(*[x] * (1 + attends), training=True, **(masks if masked else {}))
        return y, tape.gradient(y, sources, dy)

    return lambda lengths: step(x, tf.constant(lengths), dy)[:1]


def main() -> None:
    rng = np.random.default_rng(0)
    floats = tf.constant(rng.standard_normal(SIZES.shape, "float32"))
    ids = tf.constant(rng.integers(1000, size=SIZES.shape[:2], dtype="int32"))
    timing.table("Layer", "Keras, ms", "Ours over Keras, no mask", "With a mask, all valid")
    for name, make in LAYERS.items():
        x, stock, ours = ids if name == "Embedding" else floats, make(keras.layers), make(kv.layers)
        contenders = {
            ("Keras", "no mask"): contender(stock, x, False),
            ("ours", "no mask"): contender(ours, x, False),
            ("ours", "mask"): contender(ours, x, True),
        }
        ours.set_weights(stock.get_weights())
        first, *others = timing.race(contenders, SIZES, rounds=15).values()
        timing.row(name, first, *(f"{other.median / first.median:.2f}" for other in others))


if __name__ == "__main__":
    main()
