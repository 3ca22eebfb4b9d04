"""Points 1 to 5 of the contract: what padded batches must give, in inference and in training."""

import numpy as np

from keras_varlen.testing._subject import LENGTHS, WIDTH, Outcome, Sample, Subject


def check_values(subject: Subject, batches: list[Sample]) -> None:
    """Compares each batch with its rows run alone.

    One fault often breaks several points, so the comparisons go from cause to effect: a lost
    mask also spoils the results, and wrong results spoil the gradients.
    """
    runs, alone = list(map(subject.run, batches)), []
    for row, length in enumerate(LENGTHS):
        with subject.blaming(4 if length < 2 else 1, f"it fails on {length} steps with no mask"):
            alone.append(subject.run(subject.unpadded([row], length)))
    batches = [*batches, subject.sample("one step", np.array([[True], [False]]), [4, 1])]
    with subject.blaming(4, "it fails on a batch of one step"):
        runs.append(subject.run(batches[-1]))

    for batch, run in zip(batches, runs, strict=True):
        _mask_goes_on(subject, batch, alone)
        _empty_rows(subject, batch)
        for place, row in enumerate(batch.rows):
            what = f"with {batch.name}, row {place} differs from itself alone"
            subject.same(run.valid(place), alone[row].valid(0), 1, what)
    for batch in batches:
        _padding_is_zero(subject, batch)
        _gradients_equal_rows_alone(subject, batch, alone)
        _padding_is_not_read(subject, batch)
    _empty_axes(subject)
    if batches[0].x.dtype.kind == "f":
        _nan_stays_in_its_row(subject, batches[0])


def _mask_goes_on(subject: Subject, batch: Sample, alone: list[Outcome]) -> None:
    run = subject.run(batch)
    for index, (y, mask) in enumerate(zip(run.results, run.masks, strict=True)):
        has_steps = any(row.results[index].shape[1:] != y.shape[1:] for row in alone)
        subject.require(mask is not None or not has_steps, 5, "it drops the mask")
        for place, row in enumerate(batch.rows if mask is not None else ()):
            subject.require(
                run.valid(place)[index].shape[:1] == alone[row].valid(0)[index].shape[:1],
                5,
                f"with {batch.name}, its mask for row {place} does not mark as many steps as "
                "the row gives alone",
            )


def _empty_rows(subject: Subject, batch: Sample) -> None:
    run, empty = subject.run(batch), LENGTHS[batch.rows] == 0
    first_state = len(run.results) - len(batch.state)
    for y, mask in zip(run.results[:first_state], run.masks, strict=False):
        if mask is None:
            subject.same(y[empty], 0, 4, "an empty row does not give zeros")
    for state, initial in zip(run.results[first_state:], batch.state, strict=True):
        subject.same(state[empty], initial[empty], 4, "an empty row changes its state")


def _gradients_equal_rows_alone(subject: Subject, batch: Sample, alone: list[Outcome]) -> None:
    run = subject.run(batch)
    for place, row in enumerate(batch.rows):
        what = f"with {batch.name}, row {place} differs from itself alone in its gradient"
        d_x = None if run.d_x is None else run.d_x[None, place, batch.mask[place]]
        d_state = [None if d is None else d[None, place] for d in run.d_state]
        subject.same([d_x, d_state], [alone[row].d_x, alone[row].d_state], 1, what)
    totals = list(map(sum, zip(*(alone[row].d_weights for row in batch.rows), strict=True)))
    what = f"with {batch.name}, weight gradients are not the rows' sum"
    subject.same(run.d_weights, totals, 1, what)


def _padding_is_zero(subject: Subject, batch: Sample) -> None:
    run = subject.run(batch)
    what = f"with {batch.name}, padded outputs are not {subject.padding_value}"
    for y, mask in zip(run.results, run.masks, strict=True):
        if mask is not None:
            subject.same(y[~mask], 0, 3, what)
    if run.d_x is not None:
        subject.same(run.d_x[~batch.mask], 0, 3, f"with {batch.name}, padding has a gradient")


def _padding_is_not_read(subject: Subject, batch: Sample, repeats: bool = True) -> None:
    """Unless a run `repeats`, only a NaN can show that."""
    what = f"with {batch.name}, it reads the padding"
    with subject.blaming(2, what):
        poisoned = subject.run(batch.poisoned()).arrays
    subject.same(poisoned, subject.run(batch).arrays if repeats else poisoned, 2, what)


def _empty_axes(subject: Subject) -> None:
    for name, shape in ("no rows", (0, WIDTH)), ("no steps", (2, 0)):
        batch = subject.sample(name, np.ones(shape, bool), [1] * shape[0])
        with subject.blaming(4, f"it fails on a batch with {name}"):
            run = subject.run(batch)
        for y in run.results:
            subject.require(len(y) == shape[0], 4, f"with {name}, the number of rows changes")
        for d in run.d_weights:
            subject.same(d, 0, 4, f"a batch with {name} has a weight gradient")
        _empty_rows(subject, batch)


def _nan_stays_in_its_row(subject: Subject, batch: Sample) -> None:
    x = batch.x.copy()
    x[0, np.flatnonzero(batch.mask[0])[:2]] = np.nan
    dirty, clean = (
        [y[1:] for y in (*run.results, run.d_x, *run.d_state) if y is not None]
        for run in map(subject.run, (batch._replace(x=x), batch))
    )
    subject.same(dirty, clean, 2, "a NaN in one row reaches another")


def check_training(subject: Subject, batches: list[Sample]) -> None:
    """Points 1 to 3. Every run starts from the same variables, so that seeded noise repeats."""
    trained = [batch.in_training() for batch in batches]
    runs = list(map(subject.run, trained))
    for batch, run in zip(trained, runs, strict=True):
        has_nan = any(np.isnan(a).any() for a in run.arrays)
        subject.require(not has_nan, 1, f"with {batch.name}, finite inputs give NaN")

    # Noise does not repeat if it comes from a generator that is not the subject's own.
    repeats = subject.close(runs[0].arrays, subject.run_anew(trained[0]).arrays)
    # Noise depends on the shape of the batch, so other shapes are no reference for it.
    if repeats and not _draws_noise(subject, runs[0]):
        pairs = zip(runs, map(subject.run, batches), strict=True)
        if not all(subject.close(run.arrays, inference.arrays) for run, inference in pairs):
            _check_statistics(subject, trained)
    for batch in trained:
        _padding_is_zero(subject, batch)
        _padding_is_not_read(subject, batch, repeats)


def _draws_noise(subject: Subject, run: Outcome) -> bool:
    """Whether a seed advanced. Seeds are the variables that are not weights."""
    weights = set(map(id, subject.layer.weights))
    pairs = zip(subject.layer.non_trainable_variables, run.variables, strict=True)
    return any(id(v) not in weights and not np.array_equal(v.numpy(), new) for v, new in pairs)


def _check_statistics(subject: Subject, batches: list[Sample]) -> None:
    """A row alone has other statistics than its batch, so the references are whole batches."""

    def compare(batch: Sample, reference: Sample, what: str, rows: list[int] | None = None) -> None:
        run, other = subject.run(batch), subject.run(reference)
        subject.same(_steps(run, rows), _steps(other), 1, f"{what}, as its results show")
        subject.same(run.variables, other.variables, 1, f"{what}, as its moving statistics show")
        subject.same(run.d_weights, other.d_weights, 1, f"{what}, as its weight gradients show")

    first, *others = batches
    for batch in others:
        compare(batch, first, f"{batch.name} differs from {first.name}")

    # Rows of one length need no padding, and empty rows must not count.
    padded, unpadded = subject.of_lengths([5, 0, 5, 5, 0]), subject.unpadded([0, 2, 3], 5)
    what = "in training, padded rows of one length differ from the same rows unpadded"
    compare(padded.in_training(), unpadded.in_training(), what, unpadded.rows)

    # A layer that treats steps one by one cannot tell the rows from one long row of them.
    joined = Sample("one row", first.x[None, first.mask], [], None, [0])
    if _pools_rows(subject, first) and _is_stepwise(subject, first, joined):
        what = "in training, its statistics are not those of all valid steps"
        compare(first, joined.in_training(), what)


def _pools_rows(subject: Subject, batch: Sample) -> bool:
    """Whether the first row's results depend on another row."""
    x = batch.x.copy()
    x[LENGTHS.argmax()] = 1
    return not subject.close(subject.run(batch._replace(x=x)).valid(0), subject.run(batch).valid(0))


def _is_stepwise(subject: Subject, batch: Sample, joined: Sample) -> bool:
    run = subject.run(batch._replace(training=False))
    if subject.is_cell or not all(np.array_equal(mask, batch.mask) for mask in run.masks):
        return False
    return subject.close(_steps(run), _steps(subject.run(joined)))


def _steps(run: Outcome, rows: list[int] | None = None) -> list[np.ndarray]:
    """Each result with the valid parts of its rows laid end to end."""
    parts = map(run.valid, rows or range(len(run.results[0])))
    return [np.concatenate(same, axis=None) for same in zip(*parts, strict=True)]
