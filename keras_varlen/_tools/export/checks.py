"""Compares a loaded artefact with its model."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from keras_varlen._backend import target
from keras_varlen._core.values import difference
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.examples import Batch, Examples
from keras_varlen._tools.check.direct import EAGER_STEPS, HostTensor, call_directly, tolerance_of
from keras_varlen._tools.check.state import stateful_layers, untouched
from keras_varlen._tools.check.verdict import judge
from keras_varlen._tools.export.endpoints import Runner, named
from keras_varlen._tools.export.services import DEFAULT, Call, NeedsXla, Service

# What a model raises for a batch that it cannot take, such as one with too long a row
_REFUSALS = ValueError, IndexError, tf.errors.InvalidArgumentError
# The model runs about ten times. Beyond this width, a compile is quicker than the eager loop.
_EAGER_WIDTH = 20
_TIES = (
    " Rounding can also settle a near tie in an argmax or a search either way, above all in a "
    "model that is hardly trained. Then pass other `examples`, or `verify=False`."
)


def compare(service: Service, run: Runner, format: str) -> None:
    """Raises unless each endpoint agrees with the model, at several sizes and on rows alone."""
    tolerance, refusals = tolerance_of(service.model), []
    probes = list(_probes(service.examples))
    widest = max(max(b.widths(service.signature).values(), default=0) for _, b in probes)
    engine = "loop" if widest <= _EAGER_WIDTH else None
    with untouched(service.model):
        for probe, batch in probes:
            widths = batch.widths(service.signature).values()
            try:
                with _on_the_cpu(engine):
                    calls = _calls(service, probe, batch)
            except _REFUSALS as error:
                refusals.append(error)
                continue
            size = " and ".join(f"{width} steps" for width in widths)
            size = f"{len(probe)} rows of {size}" if size else f"{len(probe)} rows"
            for call in calls:
                problem = f"The {format} artefact was not written: on {size}, its {call.endpoint!r}"
                try:
                    actual = run(call.endpoint, service.endpoints[call.endpoint].feed(call.args))
                except Exception as error:
                    if call.endpoint == DEFAULT:
                        raise NeedsXla(str(error)) from error
                    raise ValueError(f"{problem} fails where the model runs. {error}") from error
                for key, y in call.expected.items():
                    if found := difference(actual[key], y.array, tolerance):
                        raise ValueError(
                            f"{problem} changes {key!r} {found}. Look in the model for "
                            "Python code that depends on a size or on chance."
                            + (_TIES if y.array.dtype.kind in "iu" else "")
                        )
                with _on_the_cpu(engine):
                    if leak := _against_rows_alone(service, probe, call, actual, tolerance):
                        raise _refusal(service.model, f"a padded batch changes {leak}")
    if len(refusals) == len(probes):
        raise ValueError("The model itself does not run on `examples`.") from refusals[0]


def refuse_leaks(model: keras.Model, examples: Examples) -> None:
    if leak := judge(model, examples.signature, attach=True).leak:
        raise _refusal(model, leak)


def _refusal(model: keras.Model, leak: str) -> ValueError:
    return ValueError(
        f"Padding can change the results of {model.name!r}, and so of its artefact: {leak}. "
        "`kv.convert` mends most leaks. To export the model as it is, pass `verify=False`."
    )


@contextlib.contextmanager
def _on_the_cpu(runtime: str | None) -> Iterator[None]:
    """A CPU refuses an index out of range, as an artefact does. A GPU would read zeros."""
    with tf.device("CPU"), target.running_on(runtime):
        yield


def _calls(service: Service, probe: Examples, batch: Batch) -> list[Call]:
    calls, main = list(service.calls(probe, batch)), next(iter(service.endpoints))
    if DEFAULT not in service.endpoints:
        return calls
    twin = next(call for call in calls if call.endpoint == main)
    return [*calls, Call(DEFAULT, twin.args, twin.expected)]


def _against_rows_alone(
    service: Service, probe: Examples, call: Call, actual: dict[str, np.ndarray], tolerance: float
) -> str | None:
    """How the artefact's valid outputs differ from the model's on each row alone, if they do."""
    if not call.whole_rows or stateful_layers(service.model):
        return None  # A stateful model's rows have no results of their own.
    for row in probe.filled():
        try:
            alone = named(call_directly(service.model, probe, [row]))
        except _REFUSALS:
            continue
        for key, y in alone.items():
            array, mask = np.asarray(actual[key]), call.expected[key].mask
            if array.shape[:1] == (len(probe),) and y.shape[:1] == (1,):
                own = HostTensor(array[row, None], None if mask is None else mask[row, None])
                if found := own.change(
                    [HostTensor.of(y)], service.signature.pads_left, tolerance, array
                ):
                    return f"{key!r} {found}"
    return None


def _probes(examples: Examples) -> Iterator[tuple[Examples, Batch]]:
    """Batches of several sizes, cut from the steps of the examples."""
    outer = {a: n[n > 0] for a, n in examples.longest.items() if len(a) == 1}
    for case, rows in enumerate((1, 3, 4, 3)):
        lengths: dict[Axes, list[int]] = {}
        for level, given in outer.items():
            short, long = int(given.min()), int(given.max())
            middle = min(long, max(short, EAGER_STEPS))
            own = [
                [short],
                [short, middle, (short + middle) // 2],
                [middle, 0, 1, middle],
                [2, middle + 5, 3],
            ][case]
            # Axes that differ in the examples are longest in different rows.
            turn = [np.array_equal(given, other) for other in outer.values()].index(True) % rows
            lengths[level] = own[turn:] + own[:turn]
        probe = (
            _with_flags(examples.cut(rows, lengths)) if case % 2 else examples.cut(rows, lengths)
        )
        yield probe, probe.repadded(range(rows), *((2, np.nan) if case == 2 else (0, 0)))


def _with_flags(examples: Examples) -> Examples:
    """Makes some steps of each boolean sequence true, as the examples may have no reset."""
    rows = [column.rows for column in examples.columns]
    for place, each in enumerate(examples.signature.data):
        if each.dtype == "bool" and len(each.shape) == len(each.axes) == 1:
            rows[place] = [np.logical_or(x, np.arange(len(x)) % 3 == 1) for x in rows[place]]
    return examples.with_rows(rows)
