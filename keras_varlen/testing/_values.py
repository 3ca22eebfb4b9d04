"""Points 1 to 5 of the contract: what padded batches must give."""

import numpy as np
from keras import tree

from keras_varlen.testing._samples import LENGTHS, Batch, Samples
from keras_varlen.testing._subject import Run, Subject


def check_values(subject: Subject, samples: Samples, batches: list[Batch]) -> None:
    """Compares each batch with its rows run alone.

    One fault often breaks several points, so the comparisons go from cause to effect: a lost
    mask also spoils the results, and wrong results spoil the gradients.
    """
    runs = [subject.run(batch) for batch in batches]
    alone = []
    for row, length in enumerate(LENGTHS):
        with subject.blaming(4 if length < 2 else 1, f"it fails on {length} steps with no mask"):
            alone.append(subject.run(samples.unpadded([row], length)))
    batches = [*batches, samples.one_step()]
    with subject.blaming(4, "it fails on a batch of one step"):
        runs.append(subject.run(batches[-1]))

    pairs = list(zip(batches, runs, strict=True))
    for batch, run in pairs:
        _mask_goes_on(subject, batch, run, alone)
        _empty_rows(subject, batch, run)
        _results_equal_rows_alone(subject, batch, run, alone)
    for batch, run in pairs:
        padding_is_zero(subject, batch, run)
        _gradients_equal_rows_alone(subject, batch, run, alone)
        padding_is_not_read(subject, batch, run)
    _empty_axes(subject, samples)
    if samples.steps.dtype.kind == "f":
        _nan_stays_in_its_row(subject, *pairs[0])


def _mask_goes_on(subject: Subject, batch: Batch, run: Run, alone: list[Run]) -> None:
    for index, (y, mask) in enumerate(zip(run.results, run.masks, strict=True)):
        has_steps = any(row.results[index].shape[1:] != y.shape[1:] for row in alone)
        subject.require(mask is not None or not has_steps, 5, "it drops the mask")
        for place, row in enumerate(batch.rows):
            steps, expected = run.valid(index, place), alone[row].valid(index, 0)
            subject.require(
                mask is None or steps.shape[:1] == expected.shape[:1],
                5,
                f"with {batch.name}, its mask for row {place} does not mark as many steps as "
                "the row gives alone",
            )


def _empty_rows(subject: Subject, batch: Batch, run: Run) -> None:
    empty = LENGTHS[batch.rows] == 0
    first_state = len(run.results) - len(batch.state)
    for y, mask in zip(run.results[:first_state], run.masks, strict=False):
        if mask is None:
            subject.same(y[empty], 0, 4, "an empty row does not give zeros")
    for state, initial in zip(run.results[first_state:], batch.state, strict=True):
        subject.same(state[empty], initial[empty], 4, "an empty row changes its state")


def _results_equal_rows_alone(subject: Subject, batch: Batch, run: Run, alone: list[Run]) -> None:
    for place, row in enumerate(batch.rows):
        what = f"with {batch.name}, row {place} differs from itself alone"
        for index in range(len(run.results)):
            subject.same(run.valid(index, place), alone[row].valid(index, 0), 1, what)


def _gradients_equal_rows_alone(subject: Subject, batch: Batch, run: Run, alone: list[Run]) -> None:
    assert batch.mask is not None
    for place, row in enumerate(batch.rows):
        what = f"with {batch.name}, row {place} differs from itself alone in its gradient"
        if run.d_x is not None:
            subject.same(run.d_x[None, place, batch.mask[place]], alone[row].d_x, 1, what)
        for d, expected in zip(run.d_state, alone[row].d_state, strict=True):
            if d is not None:
                subject.same(d[None, place], expected, 1, what)
    for index, d in enumerate(run.d_weights):
        total = sum(alone[row].d_weights[index] for row in batch.rows)
        subject.same(d, total, 1, f"with {batch.name}, weight gradients are not the rows' sum")


def padding_is_zero(subject: Subject, batch: Batch, run: Run) -> None:
    assert batch.mask is not None
    value = getattr(subject.layer, "padding_value", 0)
    what = f"with {batch.name}, padded outputs are not {value}"
    for y, mask in zip(run.results, run.masks, strict=True):
        if mask is not None and np.isnan(value):
            subject.require(np.isnan(y[~mask]).all(), 3, what)
        elif mask is not None:
            subject.same(y[~mask], value, 3, what)
    if run.d_x is not None:
        subject.same(run.d_x[~batch.mask], 0, 3, f"with {batch.name}, padding has a gradient")


def padding_is_not_read(subject: Subject, batch: Batch, run: Run, training: bool = False) -> None:
    what = f"with {batch.name}, it reads the padding"
    with subject.blaming(2, what):
        poisoned = subject.run(batch.poisoned(), training)
    for actual, expected in zip(arrays(subject, poisoned), arrays(subject, run), strict=True):
        subject.same(actual, expected, 2, what)


def arrays(subject: Subject, run: Run) -> list[np.ndarray]:
    """All that a run gave, with zeros for padded outputs that are meant to be NaN."""
    return [a for a in tree.flatten(run._replace(results=_results(subject, run))) if a is not None]


def _results(subject: Subject, run: Run) -> list[np.ndarray]:
    if not np.isnan(getattr(subject.layer, "padding_value", 0)):
        return run.results
    results = [y.copy() for y in run.results]
    for y, mask in zip(results, run.masks, strict=True):
        if mask is not None:
            y[~mask] = 0
    return results


def _empty_axes(subject: Subject, samples: Samples) -> None:
    for batch in (samples.no_rows(), samples.no_steps()):
        with subject.blaming(4, f"it fails on a batch with {batch.name}"):
            run = subject.run(batch)
        for y in run.results:
            subject.same(len(y), len(batch.x), 4, f"with {batch.name}, the number of rows changes")
        for d in run.d_weights:
            subject.same(d, 0, 4, f"a batch with {batch.name} has a weight gradient")
        _empty_rows(subject, batch, run)


def _nan_stays_in_its_row(subject: Subject, batch: Batch, clean: Run) -> None:
    assert batch.mask is not None
    x = batch.x.copy()
    x[0, np.flatnonzero(batch.mask[0])[:2]] = np.nan
    dirty = subject.run(batch._replace(x=x))
    by_row = ([*_results(subject, run), run.d_x, *run.d_state] for run in (dirty, clean))
    for actual, expected in zip(*by_row, strict=True):
        if actual is not None and expected is not None:
            subject.same(actual[1:], expected[1:], 2, "a NaN in one row reaches another")
