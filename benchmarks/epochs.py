"""Whole training runs, each in a new process: `python -m benchmarks.epochs`.

The clock runs from before the model is made until `fit` returns, so it counts tracing,
compiling and idling.
"""

import argparse
import functools
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import numpy as np

import keras_varlen as kv
from benchmarks import tasks
from benchmarks.tasks import Task
from benchmarks.timing import row, table

Scorer = Callable[[np.ndarray, np.ndarray], Any]  # From a padded batch and its lengths
Trainer = Callable[[Task, int, Callable[[], None]], Scorer]  # It calls back as an epoch begins.


def _ours(task: Task, epochs: int, begin: Callable[[], None]) -> Scorer:
    model, clock = tasks.model_for(task, True), _clock(begin)
    options = {"batch_size": task.batch_size, "seed": 0, "callbacks": [clock], "verbose": 0}
    kv.fit(model, task.words, task.labels, epochs=epochs, **options)
    return lambda x, lengths: model.predict_on_batch((x, lengths))


def _keras(batches: Callable[[Task], Any]) -> Trainer:
    def train(task: Task, epochs: int, begin: Callable[[], None]) -> Scorer:
        model = tasks.model_for(task, False)
        model.fit(batches(task), epochs=epochs, shuffle=False, callbacks=[_clock(begin)], verbose=0)
        return lambda x, _: model.predict_on_batch(x)

    return train


def _clock(begin: Callable[[], None]) -> keras.callbacks.Callback:
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: begin())


def _bucketed(task: Task, **options: Any) -> kv.data.Batches:
    options |= {"batch_size": task.batch_size, "with_lengths": False, "seed": 0}
    return kv.data.Batches(task.words, task.labels, **options)


def _random_batches(task: Task) -> Any:
    """What `tf.data` makes of a tagger's rows: each batch is as wide as its longest."""
    import tensorflow as tf

    def arrange(x: Any, y: Any) -> Any:
        # Keras' recurrent layers may drop the mask, so weights keep padding out of the loss.
        return x, y, tf.ones_like(y, "float32")

    ragged = tuple(tf.ragged.constant(rows, "int32") for rows in (task.words, task.labels))
    rows = tf.data.Dataset.from_tensor_slices(ragged).map(arrange).cache()
    options = tf.data.Options()
    options.autotune.enabled = False  # As for `Batches`, so that no contender idles.
    batches = rows.shuffle(len(task.words)).padded_batch(task.batch_size)
    return batches.prefetch(2).with_options(options)


def _pytorch(task: Task, epochs: int, begin: Callable[[], None]) -> Scorer:
    """The BiLSTM tagger, on packed rows."""
    import torch
    from torch.nn.utils import rnn

    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # As TensorFlow does. Adam's moments of rare words decay.
    embed = torch.nn.Embedding(task.vocabulary, task.units)
    torch.nn.init.uniform_(embed.weight, -0.05, 0.05)  # As in Keras
    lstm = torch.nn.LSTM(task.units, task.units, bidirectional=True)
    head = torch.nn.Linear(2 * task.units, task.classes)
    optimizer = torch.optim.Adam(
        torch.nn.ModuleList([embed, lstm, head]).parameters(), 3e-3, fused=True
    )
    pairs = [torch.tensor(np.stack(p, 1)).long() for p in zip(task.words, task.labels, strict=True)]

    def logits(packed: rnn.PackedSequence, words: torch.Tensor) -> torch.Tensor:
        return head(lstm(packed._replace(data=embed(words)))[0].data)

    for _ in range(epochs):
        begin()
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

    return scores


def _contenders(task: Task) -> dict[str, Trainer]:
    """Where each shape is a compile, stock Keras tries several numbers, with no short batch."""
    found = {"Keras": _keras(_bucketed)}
    if keras.backend.backend() == "jax":
        shapes = {n: functools.partial(_bucketed, max_shapes=n, fill=True) for n in (2, 3, 4, 6)}
        found = {f"Keras, `max_shapes={n}`": _keras(batches) for n, batches in shapes.items()}
    found["Ours"] = _ours
    if task.name == "BiLSTM tagger" and keras.backend.backend() == "tensorflow":
        found |= {
            "Keras, `padded_batch`": _keras(_random_batches),
            "PyTorch, packed": _pytorch,
        }
    return found


def _run(task: Task, name: str, epochs: int) -> tuple[np.ndarray, float]:
    """The seconds of each epoch, and the accuracy on the held-out rows."""
    keras.utils.set_random_seed(0)
    start, marks = time.perf_counter(), []
    scores = _contenders(task)[name](task, epochs, lambda: marks.append(time.perf_counter()))
    seconds = np.diff([start, *marks[1:], time.perf_counter()])

    x, lengths = kv.pad(task.test_words)
    guesses = np.asarray(scores(x, lengths)).argmax(-1)
    if guesses.ndim == 2:
        guesses = kv.unpad(guesses, lengths)
    return seconds, float(np.mean(np.hstack(guesses) == np.hstack(task.test_labels)))


def measure(task: Task, only: list[str], epochs: int, repeats: int) -> None:
    names = [name for name in _contenders(task) if not only or name in only]
    runs: dict[str, list[tuple[np.ndarray, float]]] = {name: [] for name in names}
    for name in names * repeats:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name].append(process.submit(_run, task, name, epochs).result())

    def figures(name: str) -> np.ndarray:
        seconds = np.array([each for each, _ in runs[name]])
        return np.array([*map(np.median, (seconds[:, 0], seconds[:, 1:], seconds.sum(1)))])

    bucketed = [name for name in names if name == "Keras" or "max_shapes" in name] or names[:1]
    best = np.min(list(map(figures, bucketed)), axis=0)
    for name in names:
        pairs = zip(figures(name), best, strict=True)
        cells = (f"{own:.2f} ({own / stock:.2f})" for own, stock in pairs)
        row(task.name, name, *cells, f"{runs[name][0][1]:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=tasks.NAMES, choices=tasks.NAMES)
    parser.add_argument("--only", nargs="+", default=[], help="names of contenders")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=1)
    for size in ("--rows", "--batch-size", "--units"):
        parser.add_argument(size, type=int)
    args = parser.parse_args()
    print(f"On {keras.backend.backend()}, in seconds and (over Keras' best on buckets)")
    whole = f"{args.epochs} epochs"
    table("Task", "Contender", "First epoch", "A later epoch", whole, "Held-out accuracy")
    for name in args.tasks:
        task = tasks.load(name, args.rows, args.batch_size, args.units)
        measure(task, args.only, args.epochs, args.repeats)


if __name__ == "__main__":
    main()
