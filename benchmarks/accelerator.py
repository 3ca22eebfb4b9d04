"""Checks, then times, on whatever accelerator there is: `python -m benchmarks.accelerator`.

For a host with JAX but no TensorFlow, first run this with `--write-programs DIR` where
TensorFlow is installed, then there with `--programs DIR`.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault(
    "KERAS_BACKEND", "tensorflow" if importlib.util.find_spec("tensorflow") else "jax"
)
# Three libraries share the device, so none may claim all its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

import keras
import numpy as np
import torch

import keras_varlen as kv
from benchmarks import timing, workloads
from benchmarks.contenders import Case, Contender
from keras_varlen._backend import native, xla

# GPUs multiply float32 in TF32, with the mantissa of float16.
TOLERANCES = {"float32": 1e-2, "float16": 2e-2, "bfloat16": 1e-1}


def program_path(folder: Path, case: Case, train: bool) -> Path:
    name = f"{case.model}-{case.workload.name}-{case.dtype}-{'train' if train else 'infer'}"
    return folder / f"{name}.mlir"


def program_inputs(case: Case, train: bool) -> list[np.ndarray]:
    """The arguments of a program, after the lengths."""
    return [case.x, *case.weights, *([case.dy] if train else [])]


def tensorflow_program(case: Case, train: bool) -> str:
    """What TensorFlow hands to XLA for one call of our layer, as StableHLO."""
    import tensorflow as tf

    run, variables = case.function(kv.layers)

    @tf.function(jit_compile=True, autograph=False)
    def step(lengths: Any, x: Any, *rest: Any) -> list[Any]:
        weights = rest[: len(variables)]
        with keras.StatelessScope(list(zip(variables, weights, strict=True))):
            if not train:
                return [run(x, lengths)]
            with tf.GradientTape() as tape:
                tape.watch([x, *weights])
                y = run(x, lengths)
        return tape.gradient(y, [x, *weights], rest[-1])

    arrays = np.ones(case.workload.batch, "int32"), *program_inputs(case, train)
    return step.experimental_get_compiler_ir(*map(tf.constant, arrays))(stage="stablehlo")


def load_program(path: Path, case: Case, train: bool) -> Contender:
    import jax
    import jax.extend

    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    program = jax.extend.backend.get_backend().compile_and_load(
        path.read_text(), jax.devices()[:1], options
    )
    inputs = jax.device_put(program_inputs(case, train))
    return lambda n: jax.block_until_ready(program.execute([jax.device_put(n), *inputs]))


def measure(case: Case, train: bool, programs: Path | None, rounds: int) -> None:
    """Prints a row for each contender. The first mode of Keras and of ours is what users get."""
    libraries = {
        "Keras": case.stock(train),
        "ours": case.ours(train),
        "PyTorch": case.pytorch(train, "cuda" if torch.cuda.is_available() else "cpu"),
    }
    layer = getattr(kv.layers, case.model)(1, engine="vendor", dtype=case.policy)
    with contextlib.suppress(ValueError):  # It refuses what it lacks, such as a GRU on JAX.
        kv.which_engine(layer, np.ones((1, 1, 1), "float32"), valid_length=[1])
        if keras.backend.backend() != "tensorflow":  # There the default mode is the same.
            [libraries["ours"]["vendor"]] = case.ours(train, engine="vendor").values()
    if programs:
        libraries["ours"]["TensorFlow's program"] = load_program(
            program_path(programs, case, train), case, train
        )
    contenders = {(name, mode): f for name, modes in libraries.items() for mode, f in modes.items()}
    times = timing.race(contenders, case.workload, rounds, TOLERANCES[case.dtype])
    stock = next(iter(times.values()))
    for key, time in times.items():
        labels = case.model, case.workload.name, case.dtype, "train" if train else "infer"
        timing.row(*labels, ", ".join(key), time, f"{stock.median / time.median:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["LSTM", "GRU"], choices=["LSTM", "GRU"])
    default = [w.name for w in (*workloads.MAIN, workloads.LARGE)]
    parser.add_argument("--workloads", nargs="+", default=default, choices=workloads.BY_NAME)
    parser.add_argument("--dtypes", nargs="+", default=list(TOLERANCES), choices=TOLERANCES)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--write-programs", type=Path, metavar="DIR")
    parser.add_argument("--programs", type=Path, metavar="DIR")
    args = parser.parse_args()

    if args.write_programs:
        args.write_programs.mkdir(parents=True, exist_ok=True)
    else:
        on_gpu = torch.cuda.is_available() if native.xla_obstacle() else xla.on_accelerator()
        where = "an accelerator" if on_gpu else "the CPU"
        peer = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
        print(f"Keras runs {keras.backend.backend()} on {where}; PyTorch runs on {peer}.")
        timing.table("Model", "Workload", "Type", "Pass", "Contender", "ms", "vs stock Keras")
    # Use the accelerator's schedule even where there is none.
    with mock.patch.object(xla, "on_accelerator", return_value=True, create=True):
        for model, name, dtype in itertools.product(args.models, args.workloads, args.dtypes):
            case = Case(model, workloads.BY_NAME[name], dtype=dtype)
            for train in (True, False):
                if args.write_programs:
                    path = program_path(args.write_programs, case, train)
                    path.write_text(tensorflow_program(case, train))
                else:
                    measure(case, train, args.programs, args.rounds)


if __name__ == "__main__":
    main()
