"""Recurrent layers against stock Keras and PyTorch: `python -m benchmarks.layers`."""

import argparse

import keras
import numpy as np

from benchmarks import timing, workloads
from benchmarks.contenders import MODELS, Case


def measure(case: Case, train: bool, rounds: int, rate: float) -> dict[str, float]:
    """Prints one row, and returns each library's median."""
    modes = {"ours": case.ours(train), "Keras": case.stock(train), "PyTorch": case.pytorch(train)}
    contenders = {(name, mode): f for name in modes for mode, f in modes[name].items()}
    times = timing.race(contenders, case.workload, rounds)
    # Ours counts in its default mode, and each peer in its faster one.
    keys = [next(iter(contenders)), *(timing.fastest(times, peer) for peer in ("Keras", "PyTorch"))]
    ours, *peers = (times[key] for key in keys)
    rng = np.random.default_rng(0)
    samples = [case.workload.lengths(rng) for _ in range(rounds + 1)][1:]
    timing.row(
        case.model,
        case.workload.name,
        "train" if train else "infer",
        ours,
        *([times["ours", "XLA"]] if len(modes["ours"]) > 1 else []),
        *(" / ".join(str(times[name, m]) for m in modes[name]) for name in ("Keras", "PyTorch")),
        *(f"{peer.median / ours.median:.2f}" for peer in peers),
        f"{1e3 * np.median([case.flop(n, train) for n in samples]) / rate:.3g}",
        " / ".join(f"{times[key].first:.1f}" for key in keys[:2]),
        " / ".join(f"{timing.peak_megabytes(contenders[k], samples[0]):.0f}" for k in keys),
    )
    return {key[0]: times[key].median for key in keys}


def draw(results: dict[tuple[str, bool], dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained", sharey=True)
    colours = {"Keras": "#b8b8b8", "PyTorch": "#e8a15c", "ours": "#2166ac"}
    for axis, train in zip(axes, (True, False), strict=True):
        rows = {name: times for (name, mode), times in results.items() if mode == train}
        for offset, (library, colour) in enumerate(colours.items(), -1):
            bars = axis.barh(
                np.arange(len(rows)) + 0.27 * offset,
                [times[library] for times in rows.values()],
                0.27,
                color=colour,
                label="keras_varlen" if library == "ours" else library,
            )
            axis.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        axis.set_yticks(range(len(rows)), list(rows))
        axis.set(
            title="Forward and backward" if train else "Inference", xlabel="ms, one LSTM layer"
        )
        axis.spines[["top", "right"]].set_visible(False)
        axis.margins(x=0.1)
    axes[0].invert_yaxis()
    axes[1].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument(
        "--workloads", nargs="+", default=["main"], choices=["main", "other", *workloads.BY_NAME]
    )
    parser.add_argument("--passes", nargs="+", default=["train", "infer"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", help="where to draw the first model's results")
    args = parser.parse_args()
    groups = {"main": workloads.MAIN, "other": workloads.OTHER}
    chosen = [w for name in args.workloads for w in groups.get(name) or [workloads.BY_NAME[name]]]

    rate, backend = timing.matmul_rate(), keras.backend.backend()
    print(f"Keras {keras.__version__} on {backend}; matmul rate {rate / 1e9:.0f} GFLOP/s")
    timing.table(
        *("Model", "Workload", "Pass", "Ours, ms"),
        *(["Ours, all XLA"] if backend == "tensorflow" else []),
        "Keras: plain / XLA" if backend == "tensorflow" else "Keras",
        *("PyTorch: packed / padded", "vs Keras", "vs PyTorch", "Floor, ms"),
        *("First call, s: ours / Keras", "Peak MB: ours / Keras / PyTorch"),
    )
    for model in args.models:
        results = {
            (workload.name, train): measure(Case(model, workload), train, args.rounds, rate)
            for workload in chosen
            for train in (each == "train" for each in args.passes)
        }
        if args.chart and model == args.models[0]:
            draw(results, args.chart)


if __name__ == "__main__":
    main()
