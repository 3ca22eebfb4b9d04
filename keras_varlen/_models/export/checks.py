"""Compares a loaded artefact with its model."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from keras_varlen._backend import sublayers, target
from keras_varlen._core.values import is_float
from keras_varlen._models.export.endpoints import ModelService, Runner, named, on_host

_LONG = 200  # Up to this many steps, the eager loop is quicker than compiling.


def compare(service: ModelService, run: Runner, format: str) -> None:
    """Raises unless every endpoint gives what the model gives, at several sizes."""
    model = service.feeder.model
    halves = any("float16" in layer.compute_dtype for layer in sublayers(model))
    refusals = []
    with _keeping_state(model):
        for x, lengths in (probes := _probes(service)):
            try:
                with target.plain_ops("saved_model" if lengths.max() <= _LONG else None):
                    calls = list(service.calls(x, lengths))
                    expected = [_eagerly(service, *call) for call in calls]
            except (ValueError, IndexError, tf.errors.InvalidArgumentError) as error:
                refusals.append(error)  # As by a model with a longest or shortest row
                continue
            size = f"{len(lengths)} rows of {x[0].shape[1]} steps"
            for (name, args), wanted in zip(calls, expected, strict=True):
                problem = f"The {format} artefact was not written: on {size}, its {name!r}"
                try:
                    actual = run(name, service.endpoints[name].feed(args))
                except Exception as error:
                    raise ValueError(f"{problem} fails where the model runs. {error}") from error
                for key, y in wanted.items():
                    if difference := _difference(actual[key], y, 5e-2 if halves else 1e-3):
                        raise ValueError(
                            f"{problem} gives {key!r} {difference}. Look in the model for "
                            "Python code that depends on a size or on chance."
                        )
    if len(refusals) == len(probes):
        raise ValueError("The model itself does not run on `examples`.") from refusals[0]


def _probes(service: ModelService) -> list[tuple[list[np.ndarray], np.ndarray]]:
    """Batches of several sizes, cut from the steps of the examples."""
    valid = np.arange(service.examples[0].shape[1]) < service.lengths[:, None]
    steps = [x[valid] for x in service.examples]
    given = service.lengths[service.lengths > 0]
    short, long = int(given.min()), int(given.max())
    middle = min(long, max(short, _LONG))
    probes = []
    for lengths, width, padding in (
        ([short], short, 0),
        ([short, middle, (short + middle) // 2], middle, 0),
        ([middle, 0, 1, middle], middle + 2, np.nan),
        ([2, middle + 5, 3], middle + 5, 0),
    ):
        counts = np.array(lengths, "int32")
        source = (np.arange(width) + np.cumsum(counts)[:, None] - counts[:, None]) % len(steps[0])
        x = [part[source] for part in steps]
        for part in filter(lambda part: is_float(part.dtype), x):
            part[np.arange(width) >= counts[:, None]] = padding
        probes.append((x, counts))
    return probes


def _eagerly(service: ModelService, name: str, args: list) -> dict[str, np.ndarray]:
    results = service.endpoints[name].function(*keras.tree.map_structure(tf.constant, args))
    return on_host(named(results))


def _difference(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    actual = np.asarray(actual)
    if actual.shape != expected.shape:
        return f"the shape {actual.shape}, and the model {expected.shape}"
    if not is_float(expected.dtype):
        if expected.dtype == object:
            actual, expected = (
                np.vectorize(tf.compat.as_bytes, "O")(y) for y in (actual, expected)
            )
        wrong = np.sum(actual != expected)
        return f"{wrong} other values than the model" if wrong else None
    # Runtimes differ in what they make of a NaN that the model itself lets in.
    finite = np.isfinite(expected.astype("float64"))
    actual, expected = actual[finite].astype("float64"), expected[finite].astype("float64")
    error = np.abs(actual - expected).max(initial=0)
    if error <= tolerance * np.abs(expected).max(initial=1e-3):
        return None
    return f"values that are up to {error:.2g} from the model's"


@contextlib.contextmanager
def _keeping_state(model: keras.Model) -> Iterator[None]:
    """Undoes what calls do to seeds and stateful layers."""
    saved = [(v, tf.identity(v.value)) for v in model.non_trainable_variables]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)
