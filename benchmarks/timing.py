"""Checks that contenders agree, then times them interleaved."""

import contextlib
import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from benchmarks.contenders import Contender
from benchmarks.workloads import Workload

Key = tuple[str, str]  # Library, mode
# A call this short would mostly measure the caches that the last library left cold.
_WARM_UP_BELOW_MS = 50


class Timing(NamedTuple):
    median: float  # Milliseconds
    spread: float  # Interquartile range over the median
    first: float  # Seconds, with tracing and compiling

    @classmethod
    def of(cls, times: list[float], first: float) -> "Timing":
        low, middle, high = np.percentile(times, [25, 50, 75])
        return cls(middle, (high - low) / middle, first)

    def __str__(self) -> str:
        median = f"{self.median:.3g}" if self.median < 100 else f"{self.median:.0f}"
        return f"{median} ±{self.spread / 2:.0%}"


def seconds(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def race(
    contenders: dict[Key, Contender],
    workload: Workload,
    rounds: int,
    tolerance: float | None = 1e-3,
    warm_up: int = 0,
    size: Callable[[np.ndarray], float] = lambda x: np.abs(x).max(),
    wait: Callable[[], None] = lambda: None,
) -> dict[Key, Timing]:
    """Each round draws new lengths, and runs every contender on them in a new order.

    Before that, ours get `warm_up` calls on other lengths, as the first steps of training are.
    `wait` returns once the machine is free for the rounds.
    """
    rng = np.random.default_rng(0)
    lengths, first, reference = workload.lengths(rng), {}, None
    for key, contender in contenders.items():
        first[key], results = seconds(contender, lengths)
        # PyTorch lays its weights out differently, so only its first result compares.
        results = [_host(r) for r in results[: 1 if key[0] == "PyTorch" else None]]
        reference = reference or results
        for actual, expected in zip(results, reference, strict=False) if tolerance else ():
            # A gradient that is 0 in theory, as that of attention's key bias, holds only rounding.
            error = size(actual - expected) / max(size(expected), 1e-2 * size(reference[0]))
            if not error <= tolerance:
                raise AssertionError(f"{key} is off by {error:.1e} on {workload.name}")

    keys, times = list(contenders), {key: [] for key in contenders}
    spare = np.random.default_rng(1)
    for key in [key for key in keys if key[0] == "ours"] * warm_up:
        contenders[key](workload.lengths(spare))
    wait()
    for _ in range(rounds):
        lengths = workload.lengths(rng)
        for index in rng.permutation(len(keys)):
            key = keys[index]
            if times[key] and times[key][-1] < _WARM_UP_BELOW_MS:
                contenders[key](workload.lengths(spare))
            times[key].append(1e3 * seconds(contenders[key], lengths)[0])
            if key[0] == "PyTorch":
                time.sleep(0.02)  # Its threads go on spinning, at the next one's cost.
    return {key: Timing.of(times[key], first[key]) for key in keys}


def _host(x: Any) -> np.ndarray:
    return x.detach().float().cpu().numpy() if hasattr(x, "detach") else np.asarray(x, "float32")


def fastest(timings: dict[Key, Timing], library: str) -> Key:
    return min((key for key in timings if key[0] == library), key=lambda k: timings[k].median)


def peak_megabytes(contender: Contender, lengths: np.ndarray) -> float:
    """How far one call raises the memory that the process uses. Needs Linux and glibc."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    def pool(field: str) -> int:
        """With oneDNN, TensorFlow takes tensors from a pool that stays resident."""
        if keras.backend.backend() != "tensorflow":
            return 0
        import tensorflow as tf

        with contextlib.suppress(ValueError):  # Without oneDNN there is no pool.
            found = tf.config.experimental.get_memory_info("CPU:0")[field]
            tf.config.experimental.reset_memory_stats("CPU:0")
            return found // 1024
        return 0

    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident, pooled = status("VmRSS"), pool("current")
    contender(lengths)
    return max(status("VmHWM") - resident, pool("peak") - pooled) / 1024


def matmul_rate() -> float:
    """The best float32 rate of a large matmul, in operations a second."""
    from keras import ops

    from keras_varlen._backend import native, xla

    def square(x: Any) -> Any:
        return ops.matmul(x, x)

    matmul, x = square if native.xla_obstacle() else xla.jit(square), ops.ones((2048, 2048))
    return 2 * 2048**3 / min(seconds(lambda: float(matmul(x)[0, 0]))[0] for _ in range(8))


def table(*headings: str) -> None:
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")


def row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
