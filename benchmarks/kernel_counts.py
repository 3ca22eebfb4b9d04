"""Counts the kernels that a step launches on an H100: `python -m benchmarks.kernel_counts`.

It compiles a layer's gradient for that GPU with none present, and needs the `cuda` extra.
Counts are not times. They show the launches of each step, and the waits for the host.
"""

import importlib.util
import os
import re
from unittest import mock

_CUDA = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0]
os.environ.update(
    KERAS_BACKEND="jax",
    JAX_PLATFORMS="cpu",
    JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
    XLA_FLAGS=f"--xla_gpu_cuda_data_dir={_CUDA} --xla_gpu_autotune_level=0",
)

import jax  # noqa: E402
import keras  # noqa: E402
from jax.experimental import topologies  # noqa: E402

import keras_varlen as kv  # noqa: E402
from benchmarks import timing  # noqa: E402

BATCH, TIME, FEATURES, UNITS = 64, 128, 128, 256
# NVIDIA's figures for the H100 SXM, in the fields of XLA's `GpuTargetConfigProto`
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
H100 = (
    f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in _LIMITS.items())} }} "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info { major: 9 minor: 10 }"
)


def compile_gradient(layer: keras.Layer, resets: bool = False) -> str:
    """The optimised program for the gradients of a masked layer's input and weights."""
    layer.build((BATCH, TIME, FEATURES))
    seeds = [v.numpy() for v in layer.non_trainable_variables]
    [gpu] = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1").devices

    def loss(weights: list[jax.Array], x: jax.Array, mask: jax.Array) -> jax.Array:
        given = {"mask": mask} | ({"resets": x[:, :, 0] > 2} if resets else {})
        return jax.numpy.square(layer.stateless_call(weights, seeds, x, **given)[0]).sum()

    def on_gpu(shape: tuple[int, ...], dtype: str = "float32") -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.sharding.SingleDeviceSharding(gpu))

    weights = [on_gpu(v.shape) for v in layer.trainable_variables]
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(
            weights, on_gpu((BATCH, TIME, FEATURES)), on_gpu((BATCH, TIME), "bool")
        )
    return traced.lower().compile().as_text()


def group_loops(program: str) -> list[tuple[int, int]]:
    """For each outermost loop, its launches and its waits for the host in one turn."""
    blocks = (block.strip() for block in program.split("\n}"))
    bodies = {m[1]: b for b in blocks if (m := re.search(r"^%?([\w.\-]+) \(.*\{$", b, re.M))}

    def loops(text: str) -> list[tuple[str, int | None]]:
        found = (line for line in text.splitlines() if " while(" in line)
        return [
            (
                bodies[re.search(r"body=%?([\w.\-]+)", line)[1]],
                int(m[1]) if (m := re.search(r'known_trip_count":\{"n":"(\d+)', line)) else None,
            )
            for line in found
        ]

    def launches(body: str) -> int:
        own = sum(body.count(f" {kind}(") for kind in ("fusion", "custom-call", "copy"))
        return own + sum(turns * launches(inner) for inner, turns in loops(body))

    return [(launches(body), turns is None) for body, turns in loops(program.split("ENTRY")[1])]


def main() -> None:
    headings = "Launches a step: forward + backward", "Waits in 16 steps", "Compile, s"
    timing.table("Layer", "Contender", *headings)
    compile_gradient(keras.layers.SimpleRNN(1))  # The first compile also loads the compiler.
    for kind in ("LSTM", "GRU", "BiLSTM"):
        for name, module in (("Keras", keras.layers), ("Ours", kv.layers), ("Resets", kv.layers)):
            layer = getattr(module, kind.removeprefix("Bi"))(UNITS, return_sequences=True)
            layer = module.Bidirectional(layer) if kind == "BiLSTM" else layer
            seconds, program = timing.seconds(compile_gradient, layer, name == "Resets")
            launches, waits = zip(*group_loops(program), strict=True)
            steps = 16 if module is kv.layers else 1  # In one turn
            each = " + ".join(f"{n / steps:.2g}" for n in launches)
            total = f"{sum(launches) / steps:.2g} = {each}"
            timing.row(kind, name, total, sum(waits) * 16 // steps, f"{seconds:.1f}")


if __name__ == "__main__":
    main()
