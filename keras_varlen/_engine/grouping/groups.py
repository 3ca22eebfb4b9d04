"""Groups of any shape, for TensorFlow outside XLA and for torch. Autodiff gives the gradient.

Rows are sorted by length, and a new group starts once the padding in the last would cost
more than another call. One gather lays all groups end to end, and one scatter undoes that:

    a a a a a a      group 0: a a a a a a
    b b . . . .      group 1: c c c  b b .
    c c c . . .
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._engine.grouping.job import Job, fold, true_places, unfold
from keras_varlen._keras import running


def _ladder(rungs: int) -> np.ndarray:
    """Sizes from 1 up, with this many for each doubling."""
    return np.unique(np.ceil(np.outer(2.0 ** np.arange(-2, 27), np.arange(rungs, 2 * rungs))))


# oneDNN, which TensorFlow uses on many CPUs, generates code for each new shape of a matmul.
# With arbitrary shapes that takes a third of the time, so groups have few shapes.
_WIDTHS, _ROWS = _ladder(4), _ladder(2)


class _Grouping(NamedTuple):
    order: Tensor  # (batch,): the rows, longest first
    group: Tensor  # (batch,): the group of each row in `order`
    rows: Tensor  # (groups,)
    widths: Tensor  # (groups, axes)


def run(job: Job) -> list[Tensor]:
    whole = job.batch * sum(job.widths)
    if isinstance(whole, int) and whole <= 2 * job.overhead:  # A second group could not pay.
        return job.whole()
    plan = _plan(job)
    widths = ops.unstack(plan.widths, len(job.widths), axis=1)
    slots = [_slots(plan, job.positions(axis), width) for axis, width in enumerate(widths)]
    lengths = [(prefix.lengths, None) for prefix in job.prefixes]
    given = [*zip(job.operands, job.axes, strict=True), *lengths]
    fronts = [index for index, place in enumerate(job.places) if place == "front"]

    packed = [
        native.gather_rows(x, plan.order)
        if axis is None
        else native.gather_rows(fold(x), slots[axis])
        for x, axis in given
    ]
    first, loop = _loop_for(job)
    results = loop(packed, plan.rows, widths, job.values())
    job.follow(first)
    own_widths = dict(zip(fronts, results[len(job.places) :], strict=True))

    def restore(index: int) -> Tensor:
        if (place := job.places[index]) is None:
            return native.scatter_rows(results[index], plan.order, job.batch)
        if isinstance(place, str):  # At the front
            time = own_widths[index][0]
            positions = unfold(ops.arange(job.batch * time, dtype="int32"), job.batch, time)
            where = _slots(plan, positions, own_widths[index])
        else:
            time, where = job.widths[place], slots[place]
        return unfold(native.scatter_rows(results[index], where, job.batch * time), job.batch, time)

    return list(map(restore, range(len(job.places))))


def _loop_for(job: Job) -> tuple[Job, Callable[..., list[Tensor]]]:
    """Keras traces a step up to three times. They share the loop of the first trace's job."""
    loop = functools.partial(_each_group, job)
    is_eager = native.is_concrete(job.prefixes[0].lengths)
    if is_eager or (shared := running.shared_by_traces()) is None:
        return job, loop
    return shared.setdefault(job.key, (job, xla.traced_once(loop, (1, 1, 1, 0))))


def _each_group(
    job: Job, packed: list[Tensor], rows: Tensor, widths: list[Tensor], values: list[Tensor]
) -> list[Tensor]:
    """The results of all groups end to end, then the widths of those at the front."""
    axes = [*job.axes, *[None] * len(widths)]
    fronts = [index for index, place in enumerate(job.places) if place == "front"]

    def call(index: Tensor, pieces: list[Tensor]) -> list[Tensor]:
        tensors = [
            x if axis is None else unfold(x, rows[index], widths[axis][index])
            for x, axis in zip(pieces, axes, strict=True)
        ]
        results = job(tensors[: len(job.axes)], tensors[len(job.axes) :], values, index)
        own_widths = [ops.full((1,), ops.shape(results[i])[1], "int32") for i in fronts]
        pairs = zip(results, job.places, strict=True)
        return [*(y if place is None else fold(y) for y, place in pairs), *own_widths]

    sizes = [rows if axis is None else rows * widths[axis] for axis in axes]
    return native.map_pieces(call, packed, sizes, job.dtypes + ["int32"] * len(fronts))


def _plan(job: Job) -> _Grouping:
    padded = ops.stack([ops.cast(width, "int32") for width in job.widths])
    lengths = ops.stack([prefix.lengths for prefix in job.prefixes], axis=1)
    lengths = ops.minimum(_round_up(lengths, _WIDTHS), padded)
    order = ops.cast(ops.argsort(-ops.sum(lengths, axis=1)), "int32")
    lengths, index = native.gather_rows(lengths, order), ops.arange(job.batch, dtype="int32")
    if "front" in job.places:  # Only a call at the padded width shows such an output's width.
        lengths = ops.where(ops.expand_dims(index == 0, 1), padded, lengths)
    size = ops.sum(lengths, axis=1)

    def add_group(start: Tensor, rows: Tensor, widths: Tensor) -> Nest:
        padding = ops.cumsum(ops.where(index >= start, size[start] - size, 0))
        count = ops.sum(ops.cast((index >= start) & (padding <= job.overhead), "int32"))
        count = ops.minimum(_round_up(count, _ROWS), job.batch - start)
        inside = (index >= start) & (index < start + count)
        width = ops.max(ops.where(ops.expand_dims(inside, 1), lengths, 0), axis=0)
        here = index == start
        widths = ops.where(ops.expand_dims(here, 1), width, widths)
        return start + count, ops.where(here, count, rows), widths

    # A group's size and widths are noted at its first row.
    empty = ops.zeros((), "int32"), ops.zeros_like(index), ops.zeros_like(lengths)
    _, rows, widths = ops.while_loop(lambda start, *_: start < job.batch, add_group, empty)
    starts = true_places(rows > 0)
    group = ops.cumsum(ops.cast(rows > 0, "int32")) - 1
    rows, widths = native.gather_rows(rows, starts), native.gather_rows(widths, starts)
    return _Grouping(order, group, rows, widths)


def _slots(plan: _Grouping, positions: Tensor, widths: Tensor) -> Tensor:
    """The `(batch, time)` positions that lie inside the groups, in the order of the groups."""
    step = ops.arange(ops.shape(positions)[1], dtype="int32")
    inside = step < ops.expand_dims(native.gather_rows(widths, plan.group), 1)
    positions = fold(native.gather_rows(positions, plan.order))
    return native.gather_rows(positions, true_places(fold(inside)))


def _round_up(sizes: Tensor, ladder: np.ndarray) -> Tensor:
    rungs = ops.convert_to_tensor(ladder.astype("int32"))
    return ops.min(ops.where(rungs >= ops.expand_dims(sizes, -1), rungs, 2**31 - 1), axis=-1)
