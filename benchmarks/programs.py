"""Takes TensorFlow's XLA programs to a GPU host that has only JAX.

`python -m benchmarks.programs DIR` writes them, with the accelerator's schedule.
`python -m benchmarks.accelerator --programs DIR` then checks and times them.
"""

import argparse
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

import keras_varlen as kv
from benchmarks import workloads
from benchmarks.contenders import Case, Contender
from keras_varlen._backend import native


def path_of(folder: Path, case: Case) -> Path:
    return folder / f"{case.model}-{case.workload.name}-{case.dtype}.mlir"


def write(folder: Path, case: Case) -> None:
    """Saves what TensorFlow hands to XLA for the gradients of our layer, as StableHLO."""
    import tensorflow as tf

    run, variables = case.function(kv.layers)

    @tf.function(jit_compile=True, autograph=False)
    def step(lengths: Any, dy: Any, x: Any, *weights: Any) -> list[Any]:
        scope = keras.StatelessScope(list(zip(variables, weights, strict=True)))
        with scope, tf.GradientTape() as tape:
            tape.watch([x, *weights])
            y = run(x, lengths)
        return tape.gradient(y, [x, *weights], dy)

    arrays = np.ones(case.workload.batch, "int32"), case.dy, case.x, *case.weights
    with mock.patch.object(native, "on_accelerator", return_value=True):
        text = step.experimental_get_compiler_ir(*map(tf.constant, arrays))(stage="stablehlo")
    path_of(folder, case).write_text(text)


def load(folder: Path, case: Case) -> Contender:
    import jax
    import jax.extend

    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    program = jax.extend.backend.get_backend().compile_and_load(
        path_of(folder, case).read_text(), jax.devices()[:1], options
    )
    inputs = jax.device_put([case.dy, case.x, *case.weights])
    return lambda n: jax.block_until_ready(program.execute([jax.device_put(n), *inputs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--workload", default="text", choices=workloads.BY_NAME)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for dtype in ("float32", "bfloat16"):
        write(args.folder, Case("LSTM", workloads.BY_NAME[args.workload], dtype=dtype))


if __name__ == "__main__":
    main()
