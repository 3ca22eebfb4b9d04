"""Points 1 to 3 of the contract with `training=True`."""

import numpy as np

from keras_varlen.testing._samples import LENGTHS, Batch, Samples
from keras_varlen.testing._subject import Run, Subject
from keras_varlen.testing._values import arrays, padding_is_not_read, padding_is_zero


def check_training(subject: Subject, samples: Samples, batches: list[Batch]) -> None:
    """Checks the batches with `training=True`.

    Every run starts from the same variables, so that seeded noise repeats.
    """
    batches = [batch._replace(name=f"{batch.name} in training") for batch in batches]
    runs = [subject.run(batch, training=True) for batch in batches]
    repeats = _agree(subject, runs[0], subject.run_anew(batches[0], training=True))
    pairs = list(zip(batches, runs, strict=True))
    for batch, run in pairs:
        has_nan = any(np.isnan(a).any() for a in arrays(subject, run))
        subject.require(not has_nan, 1, f"with {batch.name}, finite inputs give NaN")

    # Noise depends on the shape of the batch, so other shapes are no reference for it.
    is_noisy = not repeats or _draws_noise(subject, runs[0])
    if not is_noisy and not all(_agree(subject, run, subject.run(batch)) for batch, run in pairs):
        _check_statistics(subject, samples, pairs)

    for batch, run in pairs:
        padding_is_zero(subject, batch, run)
        if repeats:
            padding_is_not_read(subject, batch, run, training=True)
        else:  # The noise comes from a generator that is not the subject's own.
            poisoned = arrays(subject, subject.run(batch.poisoned(), training=True))
            has_nan = any(np.isnan(a).any() for a in poisoned)
            subject.require(not has_nan, 2, f"with {batch.name}, it reads the padding")


def _agree(subject: Subject, a: Run, b: Run) -> bool:
    return all(map(subject.close, arrays(subject, a), arrays(subject, b)))


def _draws_noise(subject: Subject, run: Run) -> bool:
    """Whether a seed advanced. Seeds are the variables that are not weights."""
    weights = set(map(id, subject.layer.weights))
    return any(
        id(variable) not in weights and not np.array_equal(variable.numpy(), value)
        for variable, value in zip(
            subject.layer.non_trainable_variables, run.variables, strict=True
        )
    )


def _check_statistics(subject: Subject, samples: Samples, pairs: list[tuple[Batch, Run]]) -> None:
    """A row alone has other statistics than its batch, so the references are whole batches."""
    for batch, run in pairs[1:]:
        _same_steps(subject, run, pairs[0][1], f"{batch.name} differs from {pairs[0][0].name}")

    # Rows of one length need no padding, and empty rows must not count.
    padded = subject.run(samples.of_lengths([5, 0, 5, 5, 0]), training=True)
    unpadded = subject.run(samples.unpadded([0, 2, 3], 5), training=True)
    what = "in training, padded rows of one length differ from the same rows unpadded"
    _same_steps(subject, padded, unpadded, what, rows=[0, 2, 3])

    # A layer that treats steps one by one cannot tell the rows from one long row of them.
    batch, run = pairs[0]
    joined = Batch("one row", batch.x[None, batch.mask], [], None, [0])
    if _pools_rows(subject, batch, run) and _is_stepwise(subject, batch, joined):
        what = "in training, its statistics are not those of all valid steps"
        _same_steps(subject, run, subject.run(joined, training=True), what)


def _pools_rows(subject: Subject, batch: Batch, run: Run) -> bool:
    """Whether the first row's results depend on another row."""
    x = batch.x.copy()
    x[LENGTHS.argmax()] = 1
    other = subject.run(batch._replace(x=x), training=True)
    return not all(map(subject.close, _steps(other, [0]), _steps(run, [0])))


def _is_stepwise(subject: Subject, batch: Batch, joined: Batch) -> bool:
    run = subject.run(batch)
    assert batch.mask is not None
    keeps_mask = all(mask is not None and np.array_equal(mask, batch.mask) for mask in run.masks)
    if subject.is_cell or not keeps_mask:
        return False
    return all(map(subject.close, _steps(run), _steps(subject.run(joined))))


def _steps(run: Run, rows: list[int] | None = None) -> list[np.ndarray]:
    """Each result with the valid parts of its rows laid end to end."""
    chosen = range(len(run.results[0])) if rows is None else rows
    return [
        np.concatenate([np.ravel(run.valid(index, row)) for row in chosen])
        for index in range(len(run.results))
    ]


def _same_steps(
    subject: Subject, run: Run, reference: Run, what: str, rows: list[int] | None = None
) -> None:
    for part, actual, expected in (
        ("results", _steps(run, rows), _steps(reference)),
        ("moving statistics", run.variables, reference.variables),
        ("weight gradients", run.d_weights, reference.d_weights),
    ):
        for a, e in zip(actual, expected, strict=True):
            subject.same(a, e, 1, f"{what}, as its {part} show")
