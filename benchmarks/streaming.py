"""What `Batches` costs on large data: `python -m benchmarks.streaming`.

It plans a million rows, and then trains on recordings that are written to a temporary HDF5 file.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import h5py
import keras
import numpy as np

import keras_varlen as kv
from benchmarks import timing

FEATURES = 80


def plan(count: int) -> None:
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(3, 0.7, count), 1, 512).astype(int)
    arrays = np.split(rng.integers(30_000, size=lengths.sum()), lengths.cumsum()[:-1])
    labels = rng.integers(2, size=count)
    forms = {
        "Arrays": lambda: (arrays, {}),
        "Lists of integers": lambda: ([row.tolist() for row in arrays], {}),
        "A source with `lengths`": lambda: (arrays, {"lengths": lengths}),
    }
    timing.table(f"{count:,} rows", "Seconds to the first batch")
    for name, form in forms.items():
        rows, options = form()
        start = time.perf_counter()
        kv.data.Batches(rows, labels, **options)[0]
        print(f"| {name} | {time.perf_counter() - start:.1f} |")


class Recordings:
    """Rows that lie end to end in one HDF5 dataset."""

    def __init__(self, frames: h5py.Dataset, lengths: np.ndarray) -> None:
        self.frames, self.starts = frames, np.append(0, lengths.cumsum())

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.frames[self.starts[index] : self.starts[index + 1]]


def resident() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def stream(gigabytes: float, folder: str) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(100, 1500, max(int(gigabytes * 1e9 / (800 * FEATURES * 4)), 64))
    labels, block = rng.random(len(lengths)), rng.random((2**14, FEATURES), "float32")
    model = keras.Sequential(
        [kv.layers.SequenceMask(), kv.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    model.fit(kv.data.Batches([block[:1], block[:2]], [0.0, 0.0], batch_size=1), verbose=0)
    with h5py.File(Path(folder, "recordings.h5"), "w") as file:
        frames = file.create_dataset("frames", (lengths.sum(), FEATURES), "float32")
        for first in range(0, len(frames), len(block)):
            frames[first : first + len(block)] = block[: len(frames) - first]
        seen, start = [resident()], time.perf_counter()
        watch = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: seen.append(resident())
        )
        batches = kv.data.Batches(Recordings(frames, lengths), labels, lengths=lengths, workers=2)
        model.fit(batches, callbacks=[watch], verbose=0)
        timing.table("Streamed, GB", "Seconds for an epoch", "Most memory added, MB")
        seconds = time.perf_counter() - start
        print(f"| {frames.nbytes / 1e9:.1f} | {seconds:.0f} | {max(seen) - seen[0]:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--gigabytes", type=float, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stream(options.gigabytes, folder)  # First, as freed memory would hide what it adds
    plan(options.rows)


if __name__ == "__main__":
    main()
