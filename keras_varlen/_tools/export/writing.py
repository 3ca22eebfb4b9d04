"""Writes an artefact aside, compares it with its model, and only then puts it in place."""

import contextlib
import os
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_varlen._backend import target
from keras_varlen._backend.types import Nest
from keras_varlen._core.values import difference
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.examples import Batch, Examples
from keras_varlen._tools.check.alone import EAGER_STEPS, Alone, change, quickest_engine
from keras_varlen._tools.check.direct import HostTensor, tolerance_of
from keras_varlen._tools.check.state import stateful_layers, untouched
from keras_varlen._tools.export.endpoints import Endpoint, Runner, Service, Trial, named

gfile = tf.io.gfile  # A SavedModel's path may be remote.

_DEFAULT = "serving_default"
# What a model raises for a batch that it cannot take, such as one with too long a row
_REFUSALS = ValueError, IndexError, tf.errors.InvalidArgumentError
# The model runs about ten times. Beyond this width, a compile is quicker than the eager loop.
_EAGER_WIDTH = 20
_TIES = (
    " Rounding can also settle a near tie in an argmax or a search either way, above all in a "
    "model that is hardly trained. Then pass other `examples`, or `verify=False`."
)


class _NeedsXla(Exception):
    """The model runs, but not in the plain operations of `serving_default`."""


def write(service: Service, writer: Any, path: str, format: str, xla: bool, verify: bool) -> None:
    """`writer` is the format's module. With `xla`, only `serving_default` does without that."""

    def attempt() -> None:
        with _replacing(path, directory=format == "saved_model") as staged:
            with target.running_on("xla" if xla else format):
                writer.write(service, staged)
            if verify:
                with untouched(service.model):
                    _compare(service, writer.load(staged), format)

    def without_xla(*inputs: Nest) -> Nest:
        with target.running_on("saved_model"):
            outputs = service.main(*inputs)
        # This process would compile such an operation by itself, so no trial run shows it.
        graph = tf.compat.v1.get_default_graph().as_graph_def()
        for node in (*graph.node, *(n for f in graph.library.function for n in f.node_def)):
            if node.op.startswith("Xla"):
                raise _NeedsXla(f"Only XLA has the operation {node.op}.")
        return outputs

    if xla:
        main, *_ = service.endpoints.values()
        service.endpoints[_DEFAULT] = Endpoint(without_xla, main.specs)
    try:
        attempt()
    except _NeedsXla as error:
        warnings.warn(
            f"Model {service.model.name!r} does not run without XLA, so `serving_default` uses "
            f"it too. Start TensorFlow Serving with --xla_cpu_compilation_enabled=true. {error}",
            stacklevel=3,
        )
        del service.endpoints[_DEFAULT]
        attempt()


def leak_error(model: keras.Model, leak: str) -> ValueError:
    return ValueError(
        f"Padding can change the results of {model.name!r}, and so of its artefact: {leak}. "
        "`kv.convert` mends most leaks. To export the model as it is, pass `verify=False`."
    )


def _compare(service: Service, run: Runner, format: str) -> None:
    """Raises unless each endpoint agrees with the model, at several sizes and on rows alone."""
    probes, refusals = list(_probes(service.examples)), []
    widest = max(max(b.widths(service.signature).values(), default=0) for _, b in probes)
    for probe, batch in probes:
        try:
            # A CPU refuses an index out of range, as an artefact does. A GPU would read zeros.
            with tf.device("CPU"), quickest_engine(widest, _EAGER_WIDTH):
                trials = list(service.trials(probe, batch))
        except _REFUSALS as error:
            refusals.append(error)
            continue
        if _DEFAULT in service.endpoints:
            main = next(trial for trial in trials if trial.whole_rows)
            trials.append(Trial(_DEFAULT, main.args, main.expected))
        steps = " and ".join(f"{n} steps" for n in batch.widths(service.signature).values())
        size = f"{len(probe)} rows of {steps}" if steps else f"{len(probe)} rows"
        for trial in trials:
            problem = f"The {format} artefact was not written: on {size}, its {trial.endpoint!r}"
            actual = _tried(service, run, trial, problem)
            # A stateful model's rows have no results of their own.
            if trial.whole_rows and not stateful_layers(service.model):
                _against_rows_alone(service.model, probe, actual)
    if len(refusals) == len(probes):
        raise ValueError("The model itself does not run on `examples`.") from refusals[0]


def _tried(service: Service, run: Runner, trial: Trial, problem: str) -> dict[str, HostTensor]:
    """The artefact's outputs, which must be as expected, with the model's masks."""
    try:
        actual = run(trial.endpoint, service.endpoints[trial.endpoint].feed(trial.args))
    except Exception as error:  # Each runtime has errors of its own.
        if trial.endpoint == _DEFAULT:
            raise _NeedsXla(str(error)) from error
        raise ValueError(f"{problem} fails where the model runs. {error}") from error
    for key, y in trial.expected.items():
        if found := difference(actual[key], y.array, tolerance_of(service.model)):
            raise ValueError(
                f"{problem} changes {key!r} {found}. Look in the model for Python code that "
                "depends on a size or on chance." + _TIES * (y.array.dtype.kind in "iu")
            )
    return {key: HostTensor(np.asarray(actual[key]), y.mask) for key, y in trial.expected.items()}


def _against_rows_alone(model: keras.Model, probe: Examples, actual: dict[str, HostTensor]) -> None:
    with tf.device("CPU"):
        alone = Alone(model, probe, probe.filled(), eager_steps=_EAGER_WIDTH).results
    rows, expected = list(alone), list(map(named, alone.values()))
    for key in expected[0] if rows else ():
        if (y := actual[key]).array.shape[:1] == (len(probe),):
            y = HostTensor(y.array[rows], None if y.mask is None else y.mask[rows])
            own = [row[key] for row in expected]
            if found := change(y, own, probe.signature.pads_left, tolerance_of(model)):
                raise leak_error(model, f"a padded batch changes {key!r} {found[1]}")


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
        probe = examples.cut(rows, lengths)
        probe = _with_flags(probe) if case % 2 else probe
        yield probe, probe.repadded(range(rows), *((2, np.nan) if case == 2 else (0, 0)))


def _with_flags(examples: Examples) -> Examples:
    """Makes some steps of each boolean sequence true, as the examples may have no reset."""
    rows = [column.rows for column in examples.columns]
    for place, each in enumerate(examples.signature.data):
        if each.dtype == "bool" and len(each.shape) == len(each.axes) == 1:
            rows[place] = [np.logical_or(x, np.arange(len(x)) % 3 == 1) for x in rows[place]]
    return examples.with_rows(rows)


@contextlib.contextmanager
def _replacing(path: str, directory: bool) -> Iterator[str]:
    """Yields a path to write, and moves that to `path` unless something raised."""
    path = path.rstrip("/") or path
    exists = gfile.exists(path)
    if exists and gfile.isdir(path) != directory:
        wanted, found = ("directory", "file") if directory else ("file", "directory")
        raise ValueError(f"This format is a {wanted}, but {path!r} is a {found}.")
    parent = path if exists and directory else os.path.dirname(path)
    scratch = os.path.join(parent, f".export-{uuid.uuid4().hex}")
    staged, backup = os.path.join(scratch, "new"), os.path.join(scratch, "old")
    gfile.makedirs(backup)
    try:
        yield staged
        if exists and directory:
            _swap_files(staged, path, backup)
        else:
            gfile.rename(staged, path, overwrite=True)
    except BaseException:
        if not gfile.listdir(backup):  # Else it is the only copy of the earlier artefact.
            gfile.rmtree(scratch)
        raise
    gfile.rmtree(scratch)


def _swap_files(staged: str, path: str, backup: str) -> None:
    """Replaces all of the artefact's files or none. Other files in `path` stay."""
    with contextlib.ExitStack() as undo:
        for folder, _, names in list(gfile.walk(staged)):
            destination = path + folder.removeprefix(staged)
            gfile.makedirs(destination)
            for name in names:
                new, final = os.path.join(folder, name), os.path.join(destination, name)
                if gfile.exists(final):
                    old = os.path.join(backup, uuid.uuid4().hex + name)
                    gfile.rename(final, old)
                    undo.callback(gfile.rename, old, final)
                gfile.rename(new, final)
                undo.callback(gfile.rename, final, new)
        undo.pop_all()
