"""The data sets and models whose whole training `epochs.py` times."""

import collections
from typing import Any, NamedTuple

import keras
import numpy as np

import keras_varlen as kv
from benchmarks.models import TransformerBlock

Rows = list[np.ndarray]
NAMES = ("classifier", "BiLSTM tagger", "Transformer tagger")


class Task(NamedTuple):
    name: str
    words: Rows  # 0 is padding
    labels: Any  # One for each word, or for each row
    test_words: Rows
    test_labels: Any
    vocabulary: int
    classes: int
    batch_size: int
    units: int


def load(name: str, rows: int | None, batch_size: int | None, units: int | None) -> Task:
    """A task with a tenth of its rows held out. None stands for the task's own size."""
    if name == "classifier":
        words, labels, *sizes = _random_rows(rows or 1444)
        defaults = 48, 96
    else:
        words, labels, *sizes = _hkcancor(rows)
        defaults = 64, 128
    held = len(words) // 10
    parts = words[held:], labels[held:], words[:held], labels[:held]
    return Task(name, *parts, *sizes, batch_size or defaults[0], units or defaults[1])


def _random_rows(count: int) -> tuple[Rows, np.ndarray, int, int]:
    """Rows of log-normal lengths, each of which draws half its words from those of its class."""
    rng, classes, own = np.random.default_rng(0), 4, 500
    labels = rng.integers(classes, size=count).astype("int32")
    lengths = np.rint(rng.lognormal(np.log(30), 0.7, count)).clip(1, 200).astype(int)
    kinds = [
        np.where(rng.random(n) < 0.5, label, rng.integers(classes, size=n))
        for n, label in zip(lengths, labels, strict=True)
    ]
    words = [(1 + kind * own + rng.integers(own, size=len(kind))).astype("int32") for kind in kinds]
    return words, labels, 1 + classes * own, classes


def _hkcancor(count: int | None) -> tuple[Rows, Rows, int, int]:
    """Words and parts of speech. Id 1 is a word that the training rows hold at most once."""
    import pycantonese

    corpus = pycantonese.hkcancor().tokens(by_utterance=True)
    corpus = [corpus[i] for i in np.random.default_rng(0).permutation(len(corpus))[:count]]
    seen = collections.Counter(t.word for sentence in corpus[len(corpus) // 10 :] for t in sentence)
    ids = {word: i for i, word in enumerate((w for w, n in seen.items() if n > 1), 2)}
    classes = {tag: i for i, tag in enumerate(sorted({t.pos for s in corpus for t in s}))}
    words = [np.array([ids.get(t.word, 1) for t in s], "int32") for s in corpus]
    tags = [np.array([classes[t.pos] for t in s], "int32") for s in corpus]
    return words, tags, len(ids) + 2, len(classes)


class Places(keras.Layer):
    """Adds a learned vector for each place of a row that is padded on the right."""

    def build(self, shape: Any) -> None:
        self.supports_masking = True
        self.table = self.add_weight(shape=(512, shape[-1]), initializer="uniform")

    def call(self, x: Any) -> Any:
        return x + keras.ops.take(self.table, keras.ops.arange(keras.ops.shape(x)[1]), axis=0)


def model_for(task: Task, is_ours: bool) -> keras.Sequential:
    """The task's model after a plain `compile`, from this package's layers or from Keras'."""
    layers, units = kv.layers if is_ours else keras.layers, task.units
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    head = keras.layers.Dense(task.classes)
    if task.name == "classifier":
        both_ways = layers.Bidirectional(layers.GRU(units, return_sequences=True))
        rest = [both_ways, layers.LSTM(units * 5 // 6), head]
    elif task.name == "BiLSTM tagger":
        rest = [layers.Bidirectional(layers.LSTM(units, return_sequences=True)), head]
    else:
        rest = [Places(), TransformerBlock(units), TransformerBlock(units), head]
        rest = [kv.layers.SkipPadding(keras.Sequential(rest))] if is_ours else rest
    model = keras.Sequential([kv.layers.SequenceMask()] if is_ours else [])
    for layer in (layers.Embedding(task.vocabulary, units, mask_zero=not is_ours), *rest):
        model.add(layer)
    model.compile(
        keras.optimizers.Adam(1e-3 if task.name == "Transformer tagger" else 3e-3),
        kv.losses.Masked(loss) if is_ours and task.name != "classifier" else loss,
    )
    return model
