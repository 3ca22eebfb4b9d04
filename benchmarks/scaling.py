"""How cost grows with padding, length and batch: `python -m benchmarks.scaling`."""

from dataclasses import replace

import numpy as np

from benchmarks import timing, workloads
from benchmarks.contenders import Case

TEXT = workloads.BY_NAME["text"]
SMALL = replace(TEXT, batch=32, time=64)
CHANGES = {
    "4x the padding, final state only": (TEXT, replace(TEXT, width=4 * TEXT.time), False),
    "10x the length": (SMALL, replace(SMALL, time=640, median=240), True),
    "10x the batch": (SMALL, replace(SMALL, batch=320), True),
}


def main() -> None:
    timing.table("Change", "Pass", "Mode", "Before, ms", "After, ms", "Time ratio", "Peak MB")
    for name, (*pair, sequences) in CHANGES.items():
        for train in (True, False):
            contenders = {}
            for when, workload in zip(("before", "after"), pair, strict=True):
                for mode, run in Case("LSTM", workload, sequences).ours(train).items():
                    # The two workloads need lengths of their own, from equal seeds.
                    rng = np.random.default_rng(1)
                    contenders[when, mode] = lambda _, f=run, w=workload, r=rng: f(w.lengths(r))
            times = timing.race(contenders, pair[0], rounds=9, tolerance=None)
            for mode in dict.fromkeys(mode for _, mode in times):
                keys = ("before", mode), ("after", mode)
                before, after = (times[key] for key in keys)
                memory = " to ".join(
                    f"{timing.peak_megabytes(contenders[k], None):.0f}" for k in keys
                )
                ratio = f"{after.median / before.median:.2f}"
                timing.row(name, "train" if train else "infer", mode, before, after, ratio, memory)


if __name__ == "__main__":
    main()
