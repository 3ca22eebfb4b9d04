"""The sizes and length distributions that are measured."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    time: int
    features: int
    units: int
    median: float  # Of the log-normal lengths
    sigma: float | None  # None: uniform lengths instead
    width: int | None = None  # Padded width, if more than `time`
    shortest: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.width or self.time, self.features

    def lengths(self, rng: np.random.Generator) -> np.ndarray:
        """New lengths from `shortest` to `time`, with one row at full length."""
        if self.sigma is None:
            lengths = rng.integers(self.shortest, self.time + 1, self.batch)
        else:
            lengths = np.rint(rng.lognormal(np.log(self.median), self.sigma, self.batch))
        lengths[rng.integers(self.batch)] = self.time
        return lengths.clip(self.shortest, self.time).astype("int32")


MAIN = [
    Workload("text", 64, 128, 256, 256, 24, 0.7),
    Workload("short", 256, 24, 64, 128, 7, 0.3),
    Workload("long", 32, 512, 80, 256, 150, 0.6),
    Workload("full", 64, 64, 256, 256, 64, 0),
]
# Sizes that the schedule was not designed on, and those least in its favour.
OTHER = [
    Workload("uniform", 48, 100, 100, 200, 50, None),
    Workload("wide", 20, 60, 300, 512, 20, 0.5),
    Workload("one long row", 64, 200, 64, 128, 2, 0.3),
    Workload("batch 1", 1, 128, 256, 256, 128, 0),
    Workload("32 units", 32, 64, 32, 32, 24, 0.5),
    Workload("32 units, full", 32, 64, 32, 32, 64, 0),
    Workload("32 units, batch 1", 1, 64, 32, 32, 64, 0),
]
LARGE = Workload("large", 256, 128, 1024, 1024, 24, 0.7)
BERT = Workload("BERT", 64, 512, 768, 768, 110, 0.7)
ONE_ROW = Workload("one row", 1, 100, 40, 96, 100, 0)
SPEECH = Workload("speech", 16, 400, 80, 256, 350, None, shortest=300)  # One bucket
TINY = Workload("tiny", 4, 6, 8, 8, 3, 0.7)
# For a Transformer block, whose features are its units
BLOCKS = [
    MAIN[0],
    Workload("long", 16, 512, 256, 256, 150, 0.6),
    MAIN[3],
    Workload("short", 256, 24, 128, 128, 7, 0.3),
    Workload("uniform", 48, 100, 192, 192, 50, None),
]
BY_NAME = {w.name: w for w in (*MAIN, *OTHER, LARGE, BERT, ONE_ROW, SPEECH, TINY)}
