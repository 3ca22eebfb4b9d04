"""What `resets=` costs a recurrent layer: `python -m benchmarks.resets`."""

import argparse

from benchmarks import timing, workloads
from benchmarks.any_layer import CellCase
from benchmarks.contenders import MODELS, Case

CELL = "Layer-norm LSTM"


def measure(model: str, workload: workloads.Workload, train: bool, rounds: int) -> None:
    kind, contenders = CellCase if model == CELL else Case, {}
    for resets in (False, True):
        default_mode, *_ = kind(model, workload, resets=resets).ours(train).values()
        contenders["ours", f"resets={resets}"] = default_mode
    plain, flagged = timing.race(contenders, workload, rounds, tolerance=None, warm_up=2).values()
    ratio = f"{flagged.median / plain.median:.2f}"
    timing.row(model, workload.name, "train" if train else "infer", plain, flagged, ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=["LSTM", "BiLSTM x2", CELL], choices=[*MODELS, CELL]
    )
    parser.add_argument("--workloads", nargs="+", default=["text"], choices=workloads.BY_NAME)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    timing.table("Layer", "Workload", "Pass", "Without, ms", "With resets, ms", "Ratio")
    for model in args.models:
        for name in args.workloads:
            for train in (True, False):
                measure(model, workloads.BY_NAME[name], train, args.rounds)


if __name__ == "__main__":
    main()
