"""Whole training epochs of a BiLSTM or Transformer tagger on HKCanCor."""

import argparse
import collections
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import pycantonese
import tensorflow as tf
import torch
from torch.nn.utils import rnn

import keras_varlen as kv
from benchmarks.models import TransformerBlock
from benchmarks.timing import row, seconds, table

Rows = list[np.ndarray]


class Task(NamedTuple):
    words: Rows  # 0 is padding, and 1 a word seen at most once
    tags: Rows
    test_words: Rows
    vocabulary: int
    classes: int
    batch_size: int
    units: int
    transformer: bool


class Trainer(NamedTuple):
    epoch: Callable[[], float]  # Trains, and returns the seconds
    scores: Callable[[np.ndarray, np.ndarray], np.ndarray]  # From a padded batch


def load(
    sentences: int | None, batch_size: int, units: int, transformer: bool
) -> tuple[Task, Rows]:
    """The task, and the tags of its held-out tenth."""
    corpus = pycantonese.hkcancor().tokens(by_utterance=True)
    corpus = [corpus[i] for i in np.random.default_rng(0).permutation(len(corpus))[:sentences]]
    held = len(corpus) // 10
    counts = collections.Counter(token.word for sentence in corpus[held:] for token in sentence)
    ids = {word: i for i, word in enumerate((w for w, n in counts.items() if n > 1), 2)}
    classes = {tag: i for i, tag in enumerate(sorted({t.pos for s in corpus for t in s}))}
    words = [np.array([ids.get(t.word, 1) for t in s], "int32") for s in corpus]
    tags = [np.array([classes[t.pos] for t in s], "int32") for s in corpus]
    sizes = len(ids) + 2, len(classes), batch_size, units, transformer
    return Task(words[held:], tags[held:], words[:held], *sizes), tags[:held]


class Places(keras.Layer):
    """Adds a learned vector for each place of a row that is padded on the right."""

    def build(self, shape: Any) -> None:
        self.supports_masking = True
        self.table = self.add_weight(shape=(512, shape[-1]), initializer="uniform")

    def call(self, x: Any) -> Any:
        return x + self.table[: keras.ops.shape(x)[1]]


def keras_tagger(task: Task, layers: Any, loss: Any, jit: bool) -> keras.Sequential:
    model = keras.Sequential([kv.layers.SequenceMask()] if layers is kv.layers else [])
    model.add(layers.Embedding(task.vocabulary, task.units, mask_zero=layers is keras.layers))
    head = keras.layers.Dense(task.classes)
    if task.transformer:
        rest = [Places(), TransformerBlock(task.units), TransformerBlock(task.units), head]
        rest = [kv.layers.SkipPadding(keras.Sequential(rest))] if layers is kv.layers else rest
    else:
        rest = [layers.Bidirectional(layers.LSTM(task.units, return_sequences=True)), head]
    for layer in rest:
        model.add(layer)
    model.compile(keras.optimizers.Adam(1e-3 if task.transformer else 3e-3), loss, jit_compile=jit)
    return model


def timed_fit(model: keras.Model, batches: Any) -> float:
    """The seconds until the last step ends.

    `fit` may then idle for as long again: tf.data's autotuner sometimes sleeps through
    the end of its iterator, whatever the model.
    """
    ends = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    start = time.perf_counter()
    model.fit(batches, shuffle=False, callbacks=[clock], verbose=0)
    return ends[-1] - start


def ours(task: Task, jit: bool) -> Trainer:
    loss = kv.losses.Masked(keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model = keras_tagger(task, kv.layers, loss, jit)
    batches = kv.data.Batches(task.words, task.tags, batch_size=task.batch_size)
    return Trainer(lambda: timed_fit(model, batches), lambda x, n: model((x, n)))


def ours_on_random_batches(task: Task) -> Trainer:
    """With the batches of Keras' `padded_batch`, each as wide as its longest row."""
    loss = kv.losses.Masked(keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model = keras_tagger(task, kv.layers, loss, False)
    examples = shuffled(task, lambda x, y: ((x, tf.shape(x)[0]), y))
    batches = examples.padded_batch(task.batch_size).prefetch(2)
    return Trainer(lambda: timed_fit(model, batches), lambda x, n: model((x, n)))


def shuffled(task: Task, arrange: Callable[..., Any]) -> tf.data.Dataset:
    ragged = tuple(tf.ragged.constant(rows, "int32") for rows in (task.words, task.tags))
    return tf.data.Dataset.from_tensor_slices(ragged).map(arrange).cache().shuffle(len(task.words))


def stock(task: Task, bucketed: bool, jit: bool) -> Trainer:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = keras_tagger(task, keras.layers, loss, jit)
    # Keras' recurrent layers may drop the mask, so weights keep padding out of the loss.
    examples = shuffled(task, lambda x, y: (x, y, tf.ones_like(y, "float32")))
    if bucketed:  # With our own boundaries, which are the best that four buckets can have
        limits = [width + 1 for _, width in kv.data.Batches(task.words).shapes]
        batches = examples.bucket_by_sequence_length(
            lambda x, *_: tf.shape(x)[0],
            limits,
            [task.batch_size] * (len(limits) + 1),
            pad_to_bucket_boundary=jit,
        )
    else:
        batches = examples.padded_batch(task.batch_size)
    batches = batches.prefetch(2)
    return Trainer(lambda: timed_fit(model, batches), lambda x, _: model(x))


def pytorch(task: Task) -> Trainer:
    torch.set_flush_denormal(True)  # As TensorFlow does. Adam's moments of rare words decay.
    embed = torch.nn.Embedding(task.vocabulary, task.units)
    torch.nn.init.uniform_(embed.weight, -0.05, 0.05)  # As in Keras
    lstm = torch.nn.LSTM(task.units, task.units, bidirectional=True)
    head = torch.nn.Linear(2 * task.units, task.classes)
    optimizer = torch.optim.Adam(
        torch.nn.ModuleList([embed, lstm, head]).parameters(), 3e-3, fused=True
    )
    pairs = [
        torch.tensor(np.stack(pair, 1)).long() for pair in zip(task.words, task.tags, strict=True)
    ]

    def logits(packed: rnn.PackedSequence, words: torch.Tensor) -> torch.Tensor:
        return head(lstm(packed._replace(data=embed(words)))[0].data)

    def epoch() -> None:
        for chosen in torch.randperm(len(pairs)).split(task.batch_size):
            packed = rnn.pack_sequence([pairs[i] for i in chosen.tolist()], enforce_sorted=False)
            words, tags = packed.data.unbind(1)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits(packed, words), tags).backward()
            optimizer.step()

    @torch.no_grad()
    def scores(x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        packed = rnn.pack_padded_sequence(torch.tensor(x), torch.tensor(lengths), True, False)
        return rnn.pad_packed_sequence(packed._replace(data=logits(packed, packed.data)), True)[0]

    return Trainer(lambda: seconds(epoch)[0], scores)


CONTENDERS = {
    "Ours": lambda task: ours(task, jit=False),
    "Ours, all XLA": lambda task: ours(task, jit=True),
    "Keras, `padded_batch`": lambda task: stock(task, bucketed=False, jit=False),
    "Keras, `bucket_by_sequence_length`": lambda task: stock(task, bucketed=True, jit=False),
    "Keras, the same under XLA": lambda task: stock(task, bucketed=True, jit=True),
    "PyTorch, packed": pytorch,
}
TRANSFORMERS = {
    "Ours, `padded_batch`": ours_on_random_batches,
    "Ours, `Batches`": CONTENDERS["Ours"],
    **{name: make for name, make in CONTENDERS.items() if name.startswith("Keras, `")},
}


_worker: dict[str, Any] = {}  # Each contender has a process, with its own threads and heap.


def _prepare(name: str, task: Task) -> None:
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    _worker["trainer"] = (TRANSFORMERS if task.transformer else CONTENDERS)[name](task)


def _time_epoch() -> float:
    return _worker["trainer"].epoch()


def _guess(words: Rows) -> np.ndarray:
    x, lengths = kv.pad(words)
    scores = np.asarray(_worker["trainer"].scores(x, lengths))
    return np.concatenate(kv.unpad(scores.argmax(-1), lengths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--sentences", type=int)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--units", type=int, default=128)
    parser.add_argument("--transformer", action="store_true")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of contenders' names")
    options = parser.parse_args()
    task, answers = load(options.sentences, options.batch_size, options.units, options.transformer)
    contenders = TRANSFORMERS if task.transformer else CONTENDERS
    names = [name for name in contenders if any(part in name for part in options.only)]
    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in names}
    for ready in [workers[name].submit(_prepare, name, task) for name in names]:
        ready.result()
    times, rng = collections.defaultdict(list), np.random.default_rng(0)
    for _ in range(options.epochs):
        for name in rng.permutation(names):
            times[name].append(workers[name].submit(_time_epoch).result())

    table("Contender", "First epoch, s", "Later epochs, s", "Over ours", "Held-out accuracy")
    for name in names:
        first, *later = times[name]
        guesses = workers[name].submit(_guess, task.test_words).result()
        workers[name].shutdown()
        row(
            name,
            f"{first:.1f}",
            f"{np.median(later):.1f} ({min(later):.1f} to {max(later):.1f})",
            f"{np.median(later) / np.median(times[names[0]][1:]):.2f}",
            f"{np.mean(guesses == np.concatenate(answers)):.1%}",
        )


if __name__ == "__main__":
    main()
