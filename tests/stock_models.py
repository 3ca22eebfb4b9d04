"""Stock models whose converted copies have weights in `tests/saved`.

Run with a release on the path, and its format version as the argument, this writes those files.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import keras_varlen as kv


def nested():
    inner = keras.Sequential([layers.Conv1D(4, 3, padding="same"), layers.Dense(4)])
    head = [layers.Dense(4), layers.GlobalMaxPooling1D(), layers.Dense(4)]
    return keras.Sequential([keras.Input((None, 4)), inner, layers.Dense(4), *head])


def wrapped():
    x, inner = keras.Input((None, 4)), keras.Input((None, 4))
    block = keras.Model(inner, layers.Dense(4)(layers.Dense(4)(inner)))
    y = block(layers.EinsumDense("btf,fg->btg", (None, 4))(x))
    y = layers.AdditiveAttention()([y, layers.Dense(4)(y)])
    return keras.Model(x, layers.GlobalAveragePooling1D()(layers.LayerNormalization()(y)))


WEIGHTED = {"nested": nested, "wrapped": wrapped}

if __name__ == "__main__":
    rng, folder = np.random.default_rng(0), Path(__file__).with_name("saved")
    rows = [rng.normal(size=(n, 4)).astype("float32") for n in (7, 3, 4)]
    for name, make in WEIGHTED.items():
        copy = kv.convert(make())
        copy.set_weights([rng.normal(size=weight.shape) for weight in copy.weights])
        copy.save_weights(folder / f"{name}_{sys.argv[1]}.weights.h5")
        results = [ops.convert_to_numpy(copy(kv.pad([row])))[0] for row in rows]
        np.save(folder / f"{name}_{sys.argv[1]}.npy", results)
