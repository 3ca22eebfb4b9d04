"""Checks and times training on whatever accelerator there is: `python -m benchmarks.accelerator`.

Each race has its own process. All compile side by side, and then take turns on the device.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import workloads

# GPUs multiply float32 in TF32, with the mantissa of float16.
TOLERANCES = {"float32": 2e-2, "bfloat16": 1e-1}
_ENVIRONMENT = {
    # Many processes share the device and the cores, so none may claim all of either.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "OMP_NUM_THREADS": "1",
}


class Race(NamedTuple):
    backend: str
    model: str
    workload: str
    dtype: str


def all_races(backend: str) -> list[Race]:
    both = [
        *((backend, "LSTM", name) for name in ("text", "short", "long", "full")),
        *((backend, name, "text") for name in ("GRU", "SimpleRNN", "BiLSTM x2", "user's cell")),
        (backend, "resets", "text"),
        (backend, "SkipPadding", "BERT"),
        *(("torch", name, "text") for name in ("LSTM", "GRU")),
        ("torch", "SkipPadding", "BERT"),
    ]
    never_in_16_bits = ("CRF", "text"), ("CTC", "text"), ("CTC", "speech")
    return [
        *(Race(*each, dtype) for each in both for dtype in TOLERANCES),
        *(Race(backend, *each, "float32") for each in never_in_16_bits),
    ]


def libraries_for(race: Race, folder: Path | None) -> dict[str, dict[str, Any]]:
    """The contenders of each library. The first mode of ours is what users get."""
    # Keras fixes its backend on import, so only a race's own process imports it.
    import keras
    import torch

    from benchmarks import any_layer, contenders, labelling, programs

    workload = workloads.BY_NAME[race.workload]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if race.model == "CRF":
        return labelling.crf(workload, 17, True, device)
    if race.model == "CTC":
        return labelling.ctc(workload, 29, device)
    keras.config.set_dtype_policy("float32" if race.dtype == "float32" else f"mixed_{race.dtype}")
    if race.model == "resets":  # No peer has them, so the loop engine checks the results.
        case = contenders.Case("LSTM", workload, dtype=race.dtype, resets=True)
        on_the_loop, *_ = case.ours(True, engine="loop").values()
        return {"ours": case.ours(True) | {"loop engine": on_the_loop}}
    kinds = {"user's cell": any_layer.CellCase, "SkipPadding": any_layer.BlockCase}
    case = kinds.get(race.model, contenders.Case)(race.model, workload, dtype=race.dtype)
    ours = case.ours(True)
    if device == "cuda" and race.model in contenders.MODELS:  # The engine that is not the default
        if race.backend == "torch":
            ours["vendor"] = case.ours(True, engine="vendor")["plain"]
        elif race.backend == "jax" and race.model != "GRU" and race.dtype == "float32":
            ours["vendor"] = case.ours(True, engine="vendor")["XLA"]
    if folder and race.backend == "jax" and programs.path_of(folder, case).exists():
        ours["TensorFlow's program"] = programs.load(folder, case)
    return {"Keras": case.stock(True), "ours": ours, "PyTorch": case.pytorch(True, device)}


def _measure(
    race: Race, make: Callable[..., Any], folder: Path | None, rounds: int, parent: Connection
) -> None:
    import numpy as np

    from benchmarks import timing
    from keras_varlen._backend import native

    def wait() -> None:
        parent.send("compiled")
        parent.recv()

    libraries = make(race, folder)
    contenders = {(name, mode): f for name in libraries for mode, f in libraries[name].items()}
    workload, tolerance = workloads.BY_NAME[race.workload], TOLERANCES[race.dtype]
    times = timing.race(contenders, workload, rounds, tolerance, 3, np.linalg.norm, wait)
    peers = [
        times[timing.fastest(times, name)] if libraries.get(name) else None
        for name in ("Keras", "PyTorch")
    ]
    for mode in libraries["ours"]:
        own = times["ours", mode]
        timing.row(
            f"{race.backend}, {mode}, {'GPU' if native.on_accelerator() else 'CPU'}",
            *race[1:],
            *(each or "-" for each in (own, *peers)),
            *(f"{peer.median / own.median:.2f}" if peer else "-" for peer in peers),
            " / ".join(f"{each.first:.0f}" for each in (own, peers[0]) if each),
        )


def run(
    races: list[Race], folder: Path | None, rounds: int, make: Callable[..., Any] = libraries_for
) -> list[Race]:
    """Prints the rows of each race, and returns the races that failed."""
    context, started = multiprocessing.get_context("spawn"), []
    for race in races:
        os.environ.update(_ENVIRONMENT, KERAS_BACKEND=race.backend)
        own, other = context.Pipe()
        process = context.Process(target=_measure, args=(race, make, folder, rounds, other))
        process.start()
        other.close()
        started.append((race, process, own))
    for _, _, connection in started:
        connection.poll(None)  # Until it has compiled or failed
    print(
        "| Backend | Model | Workload | Type | Ours, ms | Keras | PyTorch | vs Keras | vs PyTorch "
        f"| First call, s: ours / Keras |\n|{'---|' * 10}",
        flush=True,
    )
    for _, process, connection in started:
        with contextlib.suppress(BrokenPipeError):  # It has failed, and has printed why.
            connection.send("go")
        process.join()
    return [race for race, process, _ in started if process.exitcode]


def main() -> None:
    usual = "tensorflow" if importlib.util.find_spec("tensorflow") else "jax"
    known = all_races(os.environ.get("KERAS_BACKEND", usual))
    parser = argparse.ArgumentParser(description=__doc__)
    for field in Race._fields:
        choices = list(dict.fromkeys(getattr(race, field) for race in known))
        parser.add_argument(f"--{field}s", nargs="+", default=choices, choices=choices)
    parser.add_argument("--tiny", action="store_true", help="a tiny workload, only to check")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--programs", type=Path, metavar="DIR", help="see benchmarks/programs.py")
    args, start = parser.parse_args(), time.perf_counter()
    races = [r for r in known if all(v in vars(args)[f"{k}s"] for k, v in r._asdict().items())]
    if args.tiny:
        races = list(dict.fromkeys(race._replace(workload="tiny") for race in races))
    failed = run(races, args.programs, args.rounds)
    print(f"\nThe whole run took {time.perf_counter() - start:.0f} s.")
    if failed:
        sys.exit(f"These failed: {failed}")


if __name__ == "__main__":
    main()
