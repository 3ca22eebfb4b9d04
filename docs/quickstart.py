"""Identifies nine speakers from utterances of 7 to 29 frames, then serves the model.

The data are JapaneseVowels, by Mineichi Kudo, Jun Toyama and Masaru Shimbo, as the
`aeon` package ships them.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf
from aeon.datasets import load_japanese_vowels

import keras_varlen as kv


def load(split):
    utterances, speakers = load_japanese_vowels(split=split)
    return [u.T.astype("float32") for u in utterances], speakers.astype("int32") - 1


keras.utils.set_random_seed(0)
(train, train_labels), (test, test_labels) = load("train"), load("test")

stack = kv.cells.StackedCell()
stack.add(kv.cells.BidirectionalCell(keras.layers.LSTMCell(32), keras.layers.LSTMCell(32)))
stack.add(kv.cells.DropoutCell(0.3))
stack.add(kv.cells.ResidualCell(keras.layers.GRUCell(64)))

standardize = kv.layers.Normalization()
standardize.adapt(train)

model = keras.Sequential()
model.add(kv.layers.SequenceMask())  # Takes the pair (x, valid_length).
model.add(standardize)
model.add(kv.layers.RNN(stack, return_sequences=True, engine="fused"))
model.add(kv.layers.GlobalAveragePooling1D())
model.add(keras.layers.Dense(9, "softmax"))

model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
kv.fit(model, train, train_labels, batch_size=30, epochs=20)

with tempfile.TemporaryDirectory() as folder:
    kv.export(model, folder, examples=train[:3])
    served = tf.saved_model.load(folder)

unpadded = np.concatenate([served.serve(row[None], [len(row)]) for row in test])
padded = served.serve(*kv.pad(test, np.nan, max_length=200)).numpy()
print(f"Test accuracy, unpadded:               {np.mean(unpadded.argmax(1) == test_labels):.1%}")
print(f"Test accuracy, padded to 200 with NaN: {np.mean(padded.argmax(1) == test_labels):.1%}")
print(f"Largest change in a probability:       {np.abs(padded - unpadded).max():.1e}")
